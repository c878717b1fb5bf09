"""What all objectives share: Pyro's ``ELBO`` interface, β annealing, and guards on training."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from pyro.infer import ELBO
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from pyro_sde.engine import Tensors
from pyro_sde.parameters import leaves
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from . import culprits, ranks
from .joint import InGroups, Joint, Program, ordinary_sites, run_joint
from .repeat import Repeat

Schedule = Callable[[int], float]


class NonFiniteError(FloatingPointError):
    """A loss or its gradient was NaN or infinite. No gradient was left on any parameter.

    Attributes:
        series: The labels of some series at fault, if that is known.
    """

    series: Sequence[Hashable] = ()


def linear_warmup(steps: int) -> Schedule:
    """A ``beta`` that rises linearly to 1 over ``steps`` training steps."""
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")
    return lambda step: min(1.0, (step + 1) / steps)


class Objective(ELBO):
    """Minus a bound on the log evidence, summed over series.

    Ordinary sites are drawn once for all of a series' particles, and their terms stay outside the
    reduction over particles. A minibatch is scaled up after that reduction.

    Args:
        num_particles: Paths for each series.
        beta: The power of the prior-to-guide ratio, or a function of the training step that gives
            it. The likelihood is never tempered. Only at 1 is the result a bound.

    Attributes:
        steps_taken: How many differentiable losses have been computed.
    """

    unwatched = ("steps_taken",)

    def __init__(self, num_particles: int, beta: float | Schedule) -> None:
        if not isinstance(num_particles, int) or num_particles < 1:
            raise ValueError(
                f"num_particles must be a whole number from 1 up, not {num_particles}."
            )
        if not callable(beta) and not 0 <= beta < torch.inf:
            raise ValueError(
                f"beta must be a number from 0 up, or a function of the step, not {beta}."
            )
        super().__init__(num_particles=num_particles)
        self.beta, self.steps_taken, self._repeat = beta, 0, Repeat()

    @abstractmethod
    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        """``[series]``, given the ordinary sites."""

    def _get_trace(self, model: Program, guide: Program, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError("A pair of traces cannot hold this objective's particles.")

    def _beta(self, steps: int = 0) -> float:
        """This run's, which then counts as so many ``steps``."""
        beta = self.beta(self.steps_taken) if callable(self.beta) else self.beta
        self.steps_taken += steps
        return beta

    def _evaluate(
        self, beta: float, model: Program, guide: Program, args: Any, kwargs: Any
    ) -> tuple[Tensor, Joint[Tensors]]:
        run = InGroups(lambda p, q: {"bound": self.bound(p, q, beta)}, self.num_particles, True)
        joint = run_joint(model, guide, run, *args, **kwargs)
        ranks.agree_on_chance()
        terms = [path.scale * found["bound"] for path, found in joint.paths]
        terms += [term for _, term in joint.site_terms(beta)]
        if not terms:
            raise ValueError("The model has no path or sample site to fit.")
        return -torch.stack([term.sum() for term in terms]).sum(), joint

    def _differentiate(
        self, beta: float, model: Program, guide: Program, args: Any, kwargs: Any
    ) -> tuple[Tensor, list[Tensor], Callable[[str], NonFiniteError]]:
        """The loss, its parameters, and what explains a failure."""
        chance = torch.get_rng_state()
        loss, joint = self._evaluate(beta, model, guide, args, kwargs)
        for name, site in ordinary_sites(joint.guide_trace).items():
            if not site["is_observed"] and not site["fn"].has_rsample:
                raise ValueError(
                    f"The guide's site {name!r} cannot be reparameterised, so it would get no "
                    "gradient. Use a continuous distribution, or Pyro's Trace_ELBO."
                )

        def explain(problem: str) -> NonFiniteError:
            suspects = {path.name: ~found["bound"].isfinite() for path, found in joint.paths}

            def look(path: Path, proposal: Proposal) -> list[culprits.Culprit]:
                return culprits.find(path, proposal, self.num_particles, suspects[path.name])

            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(chance)
                own = [
                    x
                    for _, found in run_joint(model, guide, look, *args, **kwargs).paths
                    for x in found
                ]
            found = list(dict.fromkeys(x for part in ranks.gathered(own) for x in part))
            places = "".join(f", in {x.description}" for x in found)
            error = NonFiniteError(f"{problem}{places}. {_REMEDY}")
            error.series = [x.series for x in found]
            return error

        if not (value := ranks.mean(loss.detach())).abs() < torch.inf:
            raise explain(f"The loss is {float(value)}")
        return loss, _registered(list(leaves(loss)), joint), explain

    def _value(
        self, beta: float, model: Program, guide: Program, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        return ranks.mean(self._evaluate(beta, model, guide, args, kwargs)[0])

    def _gradient(
        self, beta: float, model: Program, guide: Program, /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, list[Tensor]]:
        """The gradients and then the loss, in one vector; and the parameters."""
        loss, parameters, explain = self._differentiate(beta, model, guide, args, kwargs)
        gradients = (
            torch.autograd.grad(loss, parameters, materialize_grads=True) if parameters else ()
        )
        packed = ranks.mean(_flatten_dense_tensors([*gradients, loss.detach()]))
        if not packed.abs().max() < torch.inf:
            raise explain("The loss is finite, but its gradient is not")
        return packed, parameters

    def loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return float(self._repeat(self._value, self._beta(), model, guide, *args, **kwargs))

    def differentiable_loss(
        self, model: Program, guide: Program, *args: Any, **kwargs: Any
    ) -> Tensor:
        # In one process, since its gradient would be only this process's share.
        with ranks.together(False), self._repeat.trust(model, guide):
            return self._differentiate(self._beta(1), model, guide, args, kwargs)[0]

    def loss_and_grads(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        packed, parameters = self._repeat(
            self._gradient, self._beta(1), model, guide, *args, **kwargs
        )
        *means, mean_loss = _unflatten_dense_tensors(packed, [*parameters, packed[-1]])
        for parameter, g in zip(parameters, means, strict=True):
            # Fused optimisers take a gradient to lie in memory as its parameter does.
            if g.dtype != parameter.dtype or not parameter.is_contiguous():
                g = torch.empty_like(parameter).copy_(g)
            parameter.grad = g if parameter.grad is None else parameter.grad + g
        return float(mean_loss)


_REMEDY = (
    "Try a smaller dt or learning rate, and check that scales stay positive and that log and sqrt "
    "get positive arguments."
)


def _registered(parameters: list[Tensor], joint: Joint[Tensors]) -> list[Tensor]:
    """Among several processes, each lists all that were declared, in the same order."""
    declared = joint.parameters()
    known = set(map(id, declared))
    strangers = [x for x in parameters if isinstance(x, nn.Parameter) and id(x) not in known]
    if shapes := [list(x.shape) for x in strangers]:
        raise ValueError(
            f"A network with parameters of shapes {shapes} is not registered with Pyro, so it "
            "would never train. Call pyro.module(name, network) in the model, or use it in the "
            "forward of a PyroModule, or freeze it with requires_grad_(False). If it is "
            "registered, another network holds its name: call pyro.clear_param_store()."
        )
    return parameters if ranks.count() == 1 else [x for x in declared if x.requires_grad]
