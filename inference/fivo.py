"""The filtering variational objective, and the resampling behind it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_sde.engine import (
    Digest,
    Tensors,
    ensemble_max,
    ensemble_search,
    ensemble_sum,
    ensemble_take,
    opaque,
)
from pyro_sde.grid import take
from pyro_sde.paths import Path
from pyro_sde.proposals import Draw, Proposal

from .loop import PATHS, Interaction, Noise, Particles, Weighed, run_particles, width_of
from .objective import Objective, Schedule
from .renyi import renyi_mean

LINEAGES = (*PATHS, "ancestor")  # what tracing paths back needs


class FIVO(Objective):
    """The log of a particle filter's estimate of the evidence (Maddison et al. 2017).

    Particles are resampled, systematically, when their effective number falls below half. Where the
    guide has a potential, the resampling weights are twisted by it. This is a lower bound. Its
    gradient leaves out the choice of ancestors, and so is biased.

    Args:
        num_particles: Paths for each series.
        beta: See ``Objective``.
    """

    def __init__(self, num_particles: int = 16, beta: float | Schedule = 1.0) -> None:
        super().__init__(num_particles, beta)

    def __repr__(self) -> str:
        return f"FIVO(num_particles={self.num_particles})"

    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        resampling = Resampling(path, self.num_particles, beta=beta)
        return resampling.log_evidence(resampling.run(proposal))[:, 0]


class Resampling(Interaction):
    """Adaptive systematic resampling, in ``filters`` independent filters for each series."""

    def __init__(self, path: Path, size: int, filters: int = 1, beta: float = 1.0) -> None:
        super().__init__()
        self.path, self.ensemble, self.size = path, size, size
        self.noise = Noise.draw(path, filters * size)
        # Without noise, copies of a particle would never part again.
        self.beta, self.threshold = beta, size / 2 if path.dynamics.noise_size else 0.0
        series, steps = path.grid.dt.shape
        member = torch.arange(size, dtype=path.dtype).repeat(filters)
        offset = path.uniform(steps, filters)
        self.carry = {"log_weight": torch.zeros(series, filters * size, dtype=path.dtype)}
        self.inputs = {
            "member": member.expand(1, series, -1),
            "offset": offset.repeat_interleave(size, 2) if filters > 1 else offset,
        }

    def run(
        self, proposal: Proposal, keep: Sequence[str] = (), digest: Digest | None = None
    ) -> Particles:
        """As ``run_particles``. Also keeps each filter's ``normaliser``, and no more by default.

        Beside the loop's outputs there are ``ancestor``, ``log_weight`` and ``effective``.
        """
        if keep and digest is None:
            self.path.check_can_keep(self.noise.initial.shape[1], width_of(self.path, keep))

        def reduced(outputs: Tensors, steps: slice) -> Tensors:
            normaliser = outputs.pop("normaliser")[:, :, :: self.size].contiguous()
            return (digest(outputs, steps) if digest else outputs) | {"normaliser": normaliser}

        return run_particles(self.path, proposal, self.noise, self, (*keep, "normaliser"), reduced)

    def update(self, carry: Tensors, step: Tensors, weighed: Weighed) -> tuple[Tensors, Tensors]:
        draw = weighed.draw
        log_weight = carry["log_weight"] + weighed.log_likelihood + self.beta * draw.log_ratio
        log_weight = torch.where(log_weight.isnan(), -torch.inf, log_weight)  # a diverged particle
        allowed, twist = step["observed"][:, 0], torch.zeros_like(log_weight)
        if draw.log_potential is not None:
            # ψ stands for this observation and all later ones, so it takes the likelihood's place.
            allowed = allowed & (step["dt"][:, 0] > 0)
            twist = torch.where(allowed, self.beta * draw.log_potential - weighed.log_likelihood, 0)
            twist = twist.nan_to_num(0, 0, 0)
        peak = ensemble_max(log_weight + twist)
        weight = (log_weight + twist - peak).exp()
        total = ensemble_sum(weight)
        share = weight.detach() / total.detach()
        effective = 1 / ensemble_sum(share**2)
        resample = allowed & (effective < self.threshold)
        target = torch.where(resample, (step["member"] + step["offset"]) / self.size, torch.nan)
        ancestor = ensemble_search(share, target)
        # Taking the normaliser out at each step keeps the carried weights small.
        normaliser = peak + (total / self.size).log()
        outputs = {"ancestor": ancestor, "normaliser": normaliser}
        outputs |= {"log_weight": log_weight, "effective": effective}
        log_weight = torch.where(resample, -ensemble_take(twist, ancestor), log_weight - normaliser)
        return {"z": ensemble_take(draw.state, ancestor), "log_weight": log_weight}, outputs

    def trace_back(self, particles: Particles, chosen: Tensor) -> tuple[Draw, Tensor, Tensor]:
        """The start, states and noise of each filter's member ``chosen`` ``[series, filter]``."""
        rows = _lineages(particles.steps["ancestor"].flatten(1), chosen.flatten(), self.size)
        states, noise = (
            take(particles.steps[key].flatten(1, 2), rows[1:]).unflatten(1, chosen.shape)
            for key in ("state", "noise")
        )
        start = (x.flatten(0, 1)[rows[0]].unflatten(0, chosen.shape) for x in particles.start[:3])
        return Draw(*start), states, noise

    def log_weights(self, particles: Particles) -> Tensor:
        """``[series, filter, member]``, at the end."""
        return particles.last["log_weight"].unflatten(1, (-1, self.size))

    def log_evidence(self, particles: Particles) -> Tensor:
        """``[series, filter]``."""
        normalisers = particles.steps["normaliser"].sum(0)
        return normalisers + renyi_mean(self.log_weights(particles), 0)


@opaque
def _lineages(ancestor: Tensor, chosen: Tensor, size: int) -> Tensor:
    """``[1 + step, filter]``: the row that each ``chosen`` member was, from the start on."""
    ancestors, first = ancestor.numpy().astype(np.int32), np.arange(len(chosen)) * size
    rows, row = np.empty((1 + len(ancestors), len(chosen)), int), first + chosen.numpy()
    changes = (ancestors != np.arange(ancestors.shape[1]) % size).any(1).nonzero()[0]
    later = len(rows)
    for step in changes[::-1]:
        rows[step + 2 : later], later = row, step + 2
        row = first + ancestors[step, row]
    rows[:later] = row
    return torch.from_numpy(rows)
