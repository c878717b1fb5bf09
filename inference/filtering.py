"""The particle filter proper, whose state at each time has seen no later data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from .calibration import towards_data
from .fivo import Resampling
from .linearization import Linearization, Reference
from .linearized_guide import InformationProposal, uninformed

_WEIGHTED = ("state", "log_weight")
_REFINEMENTS = 2  # fixed, since stopping on convergence would let later data act on earlier times


@dataclass
class Filtered:
    """The particles at each row of the data.

    Attributes:
        at_rows: ``[step, series]``: which steps end at one.
        states: ``[row, particle, state]``.
        running: ``[row, particle]``, the running sum of their weights; None if they are draws.
        log_evidence: ``[step, series]``, of the data so far.
    """

    at_rows: Tensor
    states: Tensor
    running: Tensor | None
    log_evidence: Tensor

    def take(self, count: int) -> Tensor:
        """``[step, series, count, state]``: further draws, anew at each row, with NaN between."""
        found = self.states.new_full((*self.at_rows.shape, count, self.states.shape[-1]), torch.nan)
        if self.running is None:
            found[self.at_rows], self.states = self.states[:, :count], self.states[:, count:]
        else:
            found[self.at_rows] = _by_weight(self.states, self.running, count)
        return found


def _by_weight(states: Tensor, running: Tensor, count: int) -> Tensor:
    chosen = torch.searchsorted(running, torch.rand(len(running), count, dtype=running.dtype))
    return states.take_along_dim(chosen.clamp(max=running.shape[1] - 1)[..., None], 1)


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
        means = towards_data(path, found.steps["mean"].transpose(0, 1))
        reference = Reference(first * (path.initial is not None), means, unused)
    return reference


def _proposal(path: Path, reference: Reference | None) -> Proposal:
    """Looks ahead to the next observation, and no further."""
    if reference is None:
        return uninformed(path)
    start, steps, _ = Linearization.of(path, reference).look_ahead(forgets=path.grid.observed)
    return InformationProposal(start, steps, reference.states, twists=False)


def causal_filter(path: Path, particles: int, draws: int, reference: Reference | None) -> Filtered:
    """Keeps the particles, or the ``draws`` that will be taken if those are fewer."""
    at_rows = (path.grid.row >= 0).T

    def choose(outputs: Tensors, steps: slice) -> Tensors:
        states, log_weights = (outputs[key][at_rows[steps]] for key in _WEIGHTED)
        running = log_weights.softmax(-1).nan_to_num().cumsum(-1)
        if draws <= particles:
            return {"states": _by_weight(states, running, draws)}
        return {"states": states, "running": running}

    found = Resampling(path, particles).run(_proposal(path, reference), _WEIGHTED, choose).steps
    log_evidence = found["normaliser"][..., 0].double().cumsum(0)
    return Filtered(at_rows, found["states"], found.get("running"), log_evidence)
