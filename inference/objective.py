"""What all objectives share: Pyro's ``ELBO`` interface, β annealing, and guards on training."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from pyro.infer import ELBO
from torch import Tensor, nn

from pyro_sde.parameters import leaves
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from .joint import Joint, Program, ordinary_sites, run_joint

Schedule = Callable[[int], float]


class NonFiniteError(FloatingPointError):
    """A loss or its gradient was NaN or infinite. No gradient was left on any parameter."""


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
        self.beta, self.steps_taken = beta, 0

    @abstractmethod
    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        """``[series]``, given the ordinary sites."""

    def _get_trace(self, model: Program, guide: Program, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError("A pair of traces cannot hold this objective's particles.")

    def _evaluate(
        self, model: Program, guide: Program, args: Any, kwargs: Any
    ) -> tuple[Tensor, Joint[Tensor]]:
        beta = self.beta(self.steps_taken) if callable(self.beta) else self.beta
        joint = run_joint(model, guide, lambda p, q: self.bound(p, q, beta), *args, **kwargs)
        terms = [path.scale * bound for path, bound in joint.paths]
        terms += [term for _, term in joint.site_terms(beta)]
        if not terms:
            raise ValueError("The model has no path or sample site to fit.")
        return -torch.stack([term.sum() for term in terms]).sum(), joint

    def _differentiate(
        self, model: Program, guide: Program, args: Any, kwargs: Any
    ) -> tuple[Tensor, list[Tensor]]:
        loss, joint = self._evaluate(model, guide, args, kwargs)
        self.steps_taken += 1
        for name, site in ordinary_sites(joint.guide_trace).items():
            if not site["is_observed"] and not site["fn"].has_rsample:
                raise ValueError(
                    f"The guide's site {name!r} cannot be reparameterised, so it would get no "
                    "gradient. Use a continuous distribution, or Pyro's Trace_ELBO."
                )
        if not loss.isfinite():
            raise NonFiniteError(f"The loss is {float(loss.detach())}{_culprits(joint)}. {_REMEDY}")
        parameters = list(leaves(loss))
        _check_registered(parameters, joint)
        return loss, parameters

    def loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return float(self._evaluate(model, guide, args, kwargs)[0])

    def differentiable_loss(
        self, model: Program, guide: Program, *args: Any, **kwargs: Any
    ) -> Tensor:
        return self._differentiate(model, guide, args, kwargs)[0]

    def loss_and_grads(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        loss, parameters = self._differentiate(model, guide, args, kwargs)
        if parameters:
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            if not torch.cat([g.flatten() for g in gradients]).isfinite().all():
                raise NonFiniteError(f"The loss is finite, but its gradient is not. {_REMEDY}")
            for parameter, g in zip(parameters, gradients, strict=True):
                parameter.grad = g.clone() if parameter.grad is None else parameter.grad + g
        return float(loss.detach())


_REMEDY = (
    "Try a smaller dt or learning rate, and check that scales stay positive and that log and sqrt "
    "get positive arguments."
)


def _culprits(joint: Joint[Tensor]) -> str:
    for path, bound in joint.paths:
        if failed := [path.data.ids[i] for i in (~bound.isfinite()).nonzero()[:5, 0].tolist()]:
            return f" for the path {path.name!r} of series {failed}"
    return ""


def _check_registered(parameters: list[Tensor], joint: Joint[Tensor]) -> None:
    known = set(map(id, joint.parameters()))
    strangers = [x for x in parameters if isinstance(x, nn.Parameter) and id(x) not in known]
    if shapes := [list(x.shape) for x in strangers]:
        raise ValueError(
            f"A network with parameters of shapes {shapes} is not registered with Pyro, so it "
            "would never train. Call pyro.module(name, network) in the model, or use it in the "
            "forward of a PyroModule, or freeze it with requires_grad_(False). If it is "
            "registered, another network holds its name: call pyro.clear_param_store()."
        )
