"""The α-Rényi bound."""

import math
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from .joint import Joint, Program
from .loop import Noise, run_particles, totals
from .objective import Objective, Schedule
from .potential import PotentialProposal
from .sensitivities import with_forward_gradient


def or_impossible(log_weights: Tensor) -> Tensor:
    """A log-weight that is not finite comes from a diverged path, and counts for nothing."""
    return log_weights.nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def renyi_mean(log_weights: Tensor, alpha: float) -> Tensor:
    """``log mean exp((1 − α) log w) / (1 − α)`` over the last axis, with its limits at 1 and ∞."""
    if alpha == 1:
        return log_weights.mean(-1)
    if alpha == math.inf:
        return log_weights.amin(-1)
    peak = (log_weights.amax(-1) if alpha < 1 else log_weights.amin(-1)).detach()
    # expm1 and log1p keep the digits that dividing by a small 1 − α would magnify.
    excess = ((1 - alpha) * (log_weights - peak[..., None]).double()).expm1().mean(-1)
    return peak + (excess.log1p() / (1 - alpha)).to(peak.dtype)


class RenyiELBO(Objective):
    """``log mean_k w_k^(1 − α) / (1 − α)`` for each series, over independent paths ``k``.

    ``w`` is the likelihood times the complete prior-to-guide ratio (Yudin 2020, equation 29). It is
    a lower bound for every α, and its gradient is unbiased.

    Args:
        alpha: 0 is the importance-weighted bound and the tightest, 1 the ELBO, and ``math.inf`` the
            worst particle's log-weight.
        num_particles: Paths for each series.
        beta: See ``Objective``.
        gradient: ``"backprop"`` through the solver. ``"dreg"`` is doubly reparameterised (Tucker
            et al. 2019): the same in expectation, with less noise for a good guide. It applies to
            guides with a potential, at finite α and β = 1, and is backpropagation elsewhere.
            ``"forward"`` gives backpropagation's result by forward sensitivities; it is not
            compiled, and suits only models with few parameters.
    """

    def __init__(
        self,
        alpha: float = 0.0,
        num_particles: int = 8,
        beta: float | Schedule = 1.0,
        gradient: Literal["backprop", "dreg", "forward"] = "backprop",
    ) -> None:
        if not alpha >= 0:
            raise ValueError(
                f"alpha must be from 0 to math.inf, not {alpha}: below 0 there is no bound."
            )
        if gradient not in ("backprop", "dreg", "forward"):
            raise ValueError(f"gradient must be 'backprop', 'dreg' or 'forward', not {gradient!r}.")
        super().__init__(num_particles, beta)
        self.alpha, self.gradient = alpha, gradient

    def __repr__(self) -> str:
        return f"RenyiELBO(alpha={self.alpha:g}, num_particles={self.num_particles})"

    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        is_doubly = self.gradient == "dreg" and beta == 1 and self.alpha < math.inf
        shares = None
        if is_doubly and isinstance(proposal, PotentialProposal) and torch.is_grad_enabled():
            shares = _scale_gradients(proposal, len(path.data), self.num_particles, path.dtype)
        noise = Noise.draw(path, self.num_particles)
        log_weights = run_particles(path, proposal, noise, digest=totals).log_weights(beta).sum(0)
        if shares is not None:
            weights = ((1 - self.alpha) * log_weights.detach()).softmax(-1)
            shares.copy_(self.alpha + (1 - self.alpha) * weights)
        return renyi_mean(log_weights, self.alpha)

    def _evaluate(
        self, beta: float, model: Program, guide: Program, args: Any, kwargs: Any
    ) -> tuple[Tensor, Joint[Tensors]]:
        evaluate = partial(super()._evaluate, beta, model, guide, args, kwargs)
        if self.gradient != "forward" or not torch.is_grad_enabled():
            return evaluate()
        if getattr(guide, "differentiates_model", False):
            raise ValueError(
                "gradient='forward' cannot pass through a guide that takes derivatives itself. Use "
                "another guide, or gradient='backprop'."
            )
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            joint = evaluate()[1]  # finds the parameters
        parameters = joint.parameters()
        return with_forward_gradient(
            lambda: evaluate()[0], parameters
        ) if parameters else evaluate()[0], joint


def _scale_gradients(
    proposal: PotentialProposal, series: int, particles: int, dtype: torch.dtype
) -> Tensor:
    """Give each particle its own copy of the potentials.

    Returns ``[series, particle]``, to be filled with what each copy's gradient is multiplied by.
    """
    shares = torch.ones(series, particles, dtype=dtype)

    def scaled(copies: Tensor, by: Tensor) -> Tensor:
        by = by.view(*by.shape, *[1] * (copies.dim() - by.dim()))
        copies.register_hook(lambda grad: None if grad is None else grad * by)
        return copies

    for key, x in proposal.inputs.items():
        if x.requires_grad:
            proposal.inputs[key] = scaled(x.expand(-1, -1, particles, *x.shape[3:]), shares[None])
    for key, x in proposal.start.items():
        copies = x.expand(particles, *x.shape)
        proposal.start[key] = scaled(copies, shares.T) if x.requires_grad else copies
    proposal.detaches_density = True
    return shares
