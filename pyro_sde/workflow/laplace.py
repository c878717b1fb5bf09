"""The linearised model's evidence: approximate, but smooth and free of Monte Carlo noise."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyro_sde.inference import NonFiniteError, Objective
from pyro_sde.inference.joint import Program
from pyro_sde.inference.latents import setting
from pyro_sde.inference.linearized_guide import linearized_proposal
from pyro_sde.inference.loop import Noise, run_particles
from pyro_sde.inference.repeat import Repeat
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries

from .likelihood import parts

_DEPTH = 6.0  # nats below the peak, down to which a ridge is followed
_MAX_NODES = 12


class Laplace(Objective):
    """The weight of the most likely path, whatever the guide proposes."""

    def __init__(self) -> None:
        super().__init__(1, 1.0)

    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        still = Noise.none(path, 1)
        return run_particles(path, linearized_proposal(path), still).log_weights().sum(0)[:, 0]


def inverse_root(hessian: Tensor) -> Tensor:
    """A factor of the inverse of a Hessian from finite differences, made positive definite."""
    scale = hessian.diagonal().abs().clamp(min=1e-6).rsqrt()
    values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2 * scale * scale[:, None])
    return scale[:, None] * vectors * values.clamp(min=0.005).rsqrt()


def ridges(
    model: Program, guide: Program, data: TimeSeries, mean: Tensor, root: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Means and covariances of Gaussians along the global sites' long tails, if they have any.

    A noise scale near zero, say, can leave a thin, curved ridge that random search never finds.
    """
    data = data[:]  # with a grid of its own, so that the fit's linearisation stays at the centre

    repeat = Repeat()

    def differentiate(point: Tensor) -> tuple[Tensor, Tensor]:
        point = point.detach().requires_grad_()
        with setting(parts(guide)[0], pinned=point):
            loss = Laplace().differentiable_loss(model, guide, data)
        return loss.detach(), torch.autograd.grad(loss, point)[0].nan_to_num(0, 0, 0)

    def cost(point: Tensor) -> tuple[float, Tensor]:
        try:
            loss, slope = repeat(differentiate, point)
        except (NonFiniteError, ValueError):
            return torch.inf, torch.zeros_like(point)
        return float(loss), slope

    limit, covariance = cost(mean)[0] + _DEPTH, root @ root.T
    return [
        node
        for axis in range(len(mean))
        for sign in (-1, 1)
        for node in _profile(cost, limit, mean, covariance, axis, sign)
    ]


def _profile(
    cost: Callable[[Tensor], tuple[float, Tensor]],
    limit: float,
    point: Tensor,
    covariance: Tensor,
    axis: int,
    sign: int,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Step along one coordinate, minimising over the others, while the cost is below ``limit``."""
    move = sign * covariance[axis] / covariance[axis, axis].sqrt()
    across, move = covariance - move.outer(move), 2 * move
    others, scales = [i for i in range(len(point)) if i != axis], covariance.diagonal().sqrt()
    for node in range(_MAX_NODES):
        new = point + move
        value, slope = cost(new)
        if node > 1 and others:  # by now the curvature is no longer the centre's
            nudges = 0.2 * torch.minimum(scales, across.diagonal().abs().sqrt()).diag()[others]
            hessian = torch.stack([(cost(new + x)[1] - slope)[others] / x.sum() for x in nudges])
            factor = point.new_zeros(len(point), len(others))
            factor[others] = inverse_root(hessian.nan_to_num(0, 0, 0))
            across = factor @ factor.T
        share = 1.0
        for _ in range(3):
            if share * float(slope @ across @ slope) < 0.5:
                break
            trial = new - share * across @ slope
            found = cost(trial)
            new, (value, slope), share = (
                (trial, found, share) if found[0] < value else (new, (value, slope), share / 3)
            )
        if not value < limit:
            return
        point, move = new, new - point
        if node:
            yield point - move / 4, across + move.outer(move) / 4
            move = 1.25 * move
