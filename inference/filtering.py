"""The particle filter proper, whose state at each time has seen no later data."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from .fivo import Resampling
from .linearization import Linearization, Reference
from .linearized_guide import InformationProposal, uninformed

_WEIGHTED = ("state", "log_weight")
_REFINEMENTS = 2  # fixed, since stopping on convergence would let later data act on earlier times


class Filtered(NamedTuple):
    draws: Tensor  # [step, series, draw, state]; NaN at the steps that end at no row of the data
    log_evidence: Tensor  # [step, series], of the data so far


def filtered_means(path: Path, particles: int) -> Reference | None:
    """Where to linearise: a bootstrap filter's means, and then a better filter's.

    A model with a memory cannot be linearised.
    """
    transform, reference = path.dynamics.transform, None

    def average(outputs: Tensors, steps: slice) -> Tensors:
        weights = outputs["log_weight"].softmax(-1)
        free = transform.inv(outputs["state"]).nan_to_num(0, 0, 0)
        return {"mean": (weights[..., None, :] @ free)[:, :, 0], "first": weights[:1].clone()}

    for _ in range(0 if path.has_memory else _REFINEMENTS):
        found = Resampling(path, particles).run(_proposal(path, reference), _WEIGHTED, average)
        first = (found.steps["first"][0, ..., None] * found.start.noise).sum(1)
        unused = torch.zeros(
            *path.grid.dt.shape, max(1, path.dynamics.noise_size), dtype=path.dtype
        )
        means = found.steps["mean"].transpose(0, 1)
        reference = Reference(first * (path.initial is not None), means, unused)
    return reference


def _proposal(path: Path, reference: Reference | None) -> Proposal:
    """Looks ahead to the next observation, and no further."""
    if reference is None:
        return uninformed(path)
    start, steps, _ = Linearization.of(path, reference).look_ahead(forgets=path.grid.observed)
    return InformationProposal(start, steps, reference.states, twists=False)


def causal_filter(path: Path, particles: int, draws: int, reference: Reference | None) -> Filtered:
    """Particles are drawn by weight, anew at each row of the data."""

    def choose(outputs: Tensors, steps: slice) -> Tensors:
        states, at_rows = outputs["state"], (path.grid.row[:, steps] >= 0).T
        running = outputs["log_weight"][at_rows].softmax(-1).nan_to_num().cumsum(-1)
        chosen = torch.searchsorted(running, torch.rand(len(running), draws, dtype=running.dtype))
        found = states.new_full((*at_rows.shape, draws, states.shape[-1]), torch.nan)
        found[at_rows] = states[at_rows].take_along_dim(
            chosen.clamp(max=particles - 1)[..., None], 1
        )
        return {"draws": found}

    path.check_can_keep(draws, path.state_size)
    found = Resampling(path, particles).run(_proposal(path, reference), _WEIGHTED, choose)
    return Filtered(found.steps["draws"], found.steps["normaliser"][..., 0].double().cumsum(0))
