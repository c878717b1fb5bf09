"""The ensemble Kalman variational objective."""

from typing import Literal

import pyro
import torch
from torch import Tensor

from pyro_sde import limits
from pyro_sde.engine import Tensors, ensemble_sum
from pyro_sde.inputs import for_scan
from pyro_sde.laws import moments
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from .kalman import Inflation, displacement, inflate
from .loop import Interaction, Noise, Observation, Weighed, run_particles, totals
from .objective import Objective, Schedule
from .renyi import renyi_mean


class EnKO(Objective):
    """Particles are moved by an ensemble Kalman update, ``u = z + K (x − y)`` (Ishizone et al.).

    The next state is proposed from ``u``. An SDE's proposal gets there gradually, by extra drift
    over the next gap. The gradient is unbiased for either form.

    Args:
        num_particles: Paths for each series.
        form: ``"path"`` is ``log mean_i Π_t w``, with the model's density starting at ``z``: a
            lower bound, whatever the update. ``"stepwise"`` is the paper's equation 1,
            ``Σ_t log mean_i w`` with the density starting at ``u``. That is no bound, and it can
            exceed the log evidence.
        inflation: ``"rtpp"``, ``"rtps"`` or None.
        inflation_factor: How much of the ensemble's anomalies or spread to restore.
        gain_scale: The share of ``u − z`` that is applied. By default the path form learns it,
            starting from 1, since a guide that looks ahead has used ``x`` already; the stepwise
            form uses 1.
        beta: See ``Objective``.
    """

    def __init__(
        self,
        num_particles: int = 16,
        form: Literal["path", "stepwise"] = "path",
        inflation: Inflation | None = "rtpp",
        inflation_factor: float = 0.1,
        gain_scale: float | None = None,
        beta: float | Schedule = 1.0,
    ) -> None:
        super().__init__(num_particles, beta)
        if num_particles < 2:
            raise ValueError("num_particles must be at least 2, to give the ensemble a covariance.")
        if form not in ("path", "stepwise"):
            raise ValueError(f"form must be 'path' or 'stepwise', not {form!r}.")
        if inflation not in ("rtpp", "rtps", None):
            raise ValueError(f"inflation must be 'rtpp', 'rtps' or None, not {inflation!r}.")
        for name, share in {"inflation_factor": inflation_factor, "gain_scale": gain_scale}.items():
            if share is not None and not 0 <= share <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {share}.")
        self.form, self.gain_scale = form, gain_scale
        self.inflation, self.inflation_factor = inflation, inflation_factor

    def __repr__(self) -> str:
        return f"EnKO(num_particles={self.num_particles}, form={self.form!r})"

    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        noise = Noise.draw(path, self.num_particles)
        # Without noise, no proposal can reach a displaced state.
        can_move = path.dynamics.noise_size or self.form == "stepwise"
        update = EnsembleUpdate(self, path) if can_move and path.emissions else None
        if self.form == "path":
            found = run_particles(path, proposal, noise, update, digest=totals)
            return renyi_mean(found.log_weights(beta).sum(0), 0)
        log_weights = run_particles(path, proposal, noise, update).log_weights(beta)
        # One term for each observation, from the steps that lead up to it.
        upcoming = path.grid.upcoming.T
        term = upcoming.masked_fill(upcoming < 0, len(upcoming))[..., None].expand(
            log_weights.shape
        )
        terms = log_weights.new_zeros(len(upcoming) + 1, *log_weights.shape[1:])
        return renyi_mean(terms.scatter_add(0, term, log_weights), 0).sum(0)


def _learned_scale(path: Path) -> Tensor:
    scale = pyro.param(f"{path.name}_gain_scale", lambda: torch.ones((), dtype=path.dtype))
    # Projected, not squashed: a sigmoid could not start at 1 and still move.
    scale.data.clamp_(0, 1)
    return scale


class EnsembleUpdate(Interaction):
    def __init__(self, options: EnKO, path: Path) -> None:
        super().__init__()
        self.options, self.dynamics, self.transform = (
            options,
            path.dynamics,
            path.dynamics.transform,
        )
        self.ensemble = self.size = options.num_particles
        grid, rows = path.grid, (len(path.data), self.size)
        limits.STATES.check(rows[0] * self.size**2, "EnKO's ensembles hold", "Use fewer particles.")
        channels = sum(len(emission.channels) for emission in path.emissions)
        self.inputs = {
            "identity": torch.eye(self.size, dtype=path.dtype).expand(1, *rows, -1),
            "perturbation": path.normal(grid.dt.shape[1], self.size, channels),
        }
        self.scale: Tensor | float = 1.0 if options.gain_scale is None else options.gain_scale
        if options.form == "path":
            self.scale = _learned_scale(path) if options.gain_scale is None else self.scale
            self.carry = {"pending": torch.zeros(*rows, path.state_size, dtype=path.dtype)}
            # The share of what is pending that each step takes; a Markov step takes all of it.
            share = (grid.dt > 0) * 1.0 if path.is_discrete else grid.dt / (grid.dt + grid.wait)
            share = share.nan_to_num() * (grid.upcoming >= 0)
            self.inputs["share"] = for_scan(share[..., None].to(path.dtype))

    def nudge(self, carry: Tensors, step: Tensors) -> Tensor | None:
        return carry["pending"] * step["share"] if "pending" in carry else None

    def update(self, carry: Tensors, step: Tensors, weighed: Weighed) -> tuple[Tensors, Tensors]:
        state, options = weighed.draw.state, self.options
        z = self.transform.inv(self.dynamics.unpack(state, step)[0])
        parts = zip(*map(self._whiten, weighed.observations), strict=True)
        predicted, error, spread = (torch.cat(part, -1) for part in parts)
        u = z + displacement(z, predicted, error - spread * step["perturbation"], step["identity"])
        if options.inflation:
            u = inflate(z, u, self.size, options.inflation, options.inflation_factor)
        move = self.scale * (u - z)
        if "pending" not in carry:
            return {"z": torch.cat([self.transform(z + move), state[:, z.shape[1] :]], -1)}, {}
        pending = torch.where(step["observed"], move, carry["pending"] * (1 - step["share"]))
        return {"z": state, "pending": pending}, {}

    def _whiten(self, observation: Observation) -> tuple[Tensor, Tensor, Tensor]:
        """The emission's mean, error and spread, over its typical spread; 0 where missing."""
        emission, distribution, cells = observation
        values = emission.uncensored(cells)
        mean, variance = (emission.as_channels(x, len(values)) for x in moments(distribution))
        missing = values.isnan() | (emission.coordinates is not None)  # which all particles hit
        variance = variance + torch.finfo(mean.dtype).tiny ** 0.5
        weight = torch.where(missing, 0, (ensemble_sum(variance) / self.size).rsqrt())
        error = torch.where(missing, 0, values) - mean
        return mean * weight, error * weight, variance.sqrt() * weight
