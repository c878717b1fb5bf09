"""The particle filter proper, whose state at each time has seen no later data."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.paths import Path

from .fivo import Resampling
from .linearization import Linearization, Reference
from .linearized_guide import InformationProposal, uninformed
from .loop import Noise, run_particles

_REFINEMENTS = 2  # fixed, since stopping on convergence would let later data act on earlier times


class Filtered(NamedTuple):
    """Valid at the steps that end in an observation."""

    states: Tensor  # [step, series, particle, state]
    weights: Tensor  # [step, series, particle], normalised
    log_evidence: Tensor  # [step, series], of the data so far

    def choose(self, count: int) -> Tensor:
        """``[step, series, count, state]``: particles drawn by weight, anew at each step."""
        running = self.weights.nan_to_num().cumsum(-1)
        chosen = torch.searchsorted(running, torch.rand(*running.shape[:2], count).to(running))
        return self.states.take_along_dim(chosen.clamp(max=running.shape[-1] - 1)[..., None], 2)


def causal_filter(path: Path, particles: int) -> Filtered:
    """Start as a bootstrap filter; then look ahead to the next observation, and no further.

    The model is linearised around the previous pass's filtered means.
    """
    proposal = uninformed(path)
    for remaining in reversed(range(1 if path.has_memory else _REFINEMENTS + 1)):
        resampling = Resampling(path, particles, keeps_weights=True)
        found = run_particles(path, proposal, Noise.draw(path, particles), resampling, True)
        states, weights = found.steps["state"], found.steps["log_weight"].softmax(-1)
        if remaining:
            free = path.dynamics.transform.inv(states).nan_to_num(0, 0, 0)
            means = (weights[..., None] * free).sum(2).transpose(0, 1)
            first = (weights[0, ..., None] * found.start.noise).sum(1) * (path.initial is not None)
            unused = torch.zeros_like(found.steps["noise"][:, :, 0]).transpose(0, 1)
            linear = Linearization.of(path, Reference(first, means, unused))
            start, steps, _ = linear.look_ahead(forgets=path.grid.observed)
            proposal = InformationProposal(start, steps, means, twists=False)
    return Filtered(states, weights, found.steps["normaliser"][..., 0].double().cumsum(0))
