"""Find the series and time at which a loss, or its gradient, stops being finite."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from .loop import Noise, run_particles

_MAX_TRACED = 20_000_000  # numbers of noise whose gradient is looked at


class Culprit(NamedTuple):
    series: Hashable
    description: str


def find(path: Path, proposal: Proposal, particles: int, suspects: Tensor) -> list[Culprit]:
    """Run independent paths. ``suspects`` ``[series]`` marks those whose bound is not finite."""
    noise = Noise.draw(path, particles)
    is_traced = not suspects.any() and 0 < path.grid.dt.numel() * particles < _MAX_TRACED
    if is_traced:
        steps = noise.steps if isinstance(noise.steps, Tensor) else noise.steps.whole()
        noise = Noise(noise.initial.requires_grad_(), steps.requires_grad_())
    with torch.set_grad_enabled(is_traced):
        weights = run_particles(path, proposal, noise).log_weights()
    lost = (~weights.isfinite()).cummax(0).values.sum(-1)  # [step, series]
    # Where most paths are lost, since an objective may outlive the loss of a few.
    step = (lost == lost[-1]).int().argmax(0)
    is_located = lost[-1] > 0
    if is_traced and weights.requires_grad and path.dynamics.noise_size:
        [slope] = torch.autograd.grad(weights.sum(), [steps], materialize_grads=True)
        spoilt = (~slope.isfinite()).flatten(2).any(-1).sum(0)  # from its origin back
        step, suspects = torch.where(is_located, step, spoilt - 1), is_located | (spoilt > 0)
        is_located = suspects
    found = []
    for i in suspects.nonzero()[:3, 0].tolist():
        time = f" at time {path.data.show(path.grid.times[i, step[i]])}" if is_located[i] else ""
        found.append(
            Culprit(path.data.ids[i], f"{path.name!r} of series {path.data.ids[i]!r}{time}")
        )
    return found
