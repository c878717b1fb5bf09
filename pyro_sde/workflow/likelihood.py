"""Unbiased estimates of the likelihood of the global sites."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.inference import Guide
from pyro_sde.inference.fivo import Resampling
from pyro_sde.inference.joint import Joint, Program, is_per_series, run_joint
from pyro_sde.inference.latents import GaussianSites, setting
from pyro_sde.inference.loop import Noise, run_particles
from pyro_sde.inference.renyi import renyi_mean
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries

_MAX_WORK = 4_000_000  # particle steps in one estimate
_REPLICAS = 32


def parts(guide: Program) -> tuple[GaussianSites | None, GaussianSites | None]:
    """A ready-made guide's Gaussians for the global sites and for the random effects."""
    return (guide.shared, guide.effects) if isinstance(guide, Guide) else (None, None)


def site_weights(joint: Joint, series: int) -> tuple[Tensor, Tensor]:
    """The ordinary sites' log-weights: the global ones' sum, and ``[series]``."""
    shared, own = torch.zeros((), dtype=torch.float64), torch.zeros(series, dtype=torch.float64)
    for site, term in joint.site_terms():
        if is_per_series(site):
            own += term.reshape(-1, series).sum(0)
        else:
            shared += term.sum()
    return shared, own


class Estimate(NamedTuple):
    log_prior: Tensor  # of the point in its coordinates; for a guide's own draw, less the guide's
    log_weights: Tensor  # [replica, series]
    work: int  # particle steps

    @property
    def log_likelihood(self) -> Tensor:
        """``[series]``."""
        return renyi_mean(self.log_weights.T, 0).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    @property
    def log_joint(self) -> float:
        return float(
            (self.log_prior + self.log_likelihood.sum()).nan_to_num(
                -torch.inf, -torch.inf, -torch.inf
            )
        )


@dataclass
class Likelihood:
    """Paths are integrated out by a particle filter, and random effects by importance sampling.

    Each series is repeated, so that one run of the model tries many values of its effects.
    """

    model: Program
    guide: Program
    data: TimeSeries
    particles: int = 16
    replicas: int = _REPLICAS
    repeated: TimeSeries = field(init=False)

    def __post_init__(self) -> None:
        self.replicas = 1 if parts(self.guide)[1] is None else self.replicas
        self.repeated = self.data[torch.arange(len(self.data)).repeat(self.replicas)]

    @torch.no_grad()
    def __call__(self, point: Tensor | None) -> Estimate:
        """At ``point`` of the global coordinates, or with None, at a draw of the guide's."""

        def run(path: Path, proposal: Proposal) -> tuple[Tensor, int]:
            is_random = path.dynamics.noise_size or path.initial is not None
            size = self.particles if is_random else 1
            resampling = Resampling(path, size)
            found = run_particles(path, proposal, Noise.draw(path, size), resampling)
            return resampling.log_evidence(found)[:, 0], size * path.grid.dt.numel()

        shared, effects = parts(self.guide)
        with setting(shared, pinned=point), setting(effects, widening=1.25):
            joint = run_joint(self.model, self.guide, run, self.repeated)
        log_prior, log_weights = site_weights(joint, len(self.repeated))
        log_weights = log_weights + sum(found for _, (found, _) in joint.paths)
        log_weights = log_weights.nan_to_num(-torch.inf, -torch.inf, -torch.inf).view(
            self.replicas, -1
        )
        return Estimate(log_prior, log_weights, sum(work for _, (_, work) in joint.paths))

    def far_out(self, point: Tensor) -> Estimate:
        """For proposals from heavy tails, which a model may reject as impossible."""
        try:
            return self(point)
        except ValueError:
            nothing = torch.full((1, len(self.data)), -torch.inf, dtype=torch.float64)
            return Estimate(nothing[0, 0], nothing, 0)

    def draw_effects(self, estimate: Estimate) -> Tensor | None:
        """``[series, coordinate]``: one of the replicas of the estimate just made, by weight."""
        effects = parts(self.guide)[1]
        if effects is None:
            return None
        chosen = estimate.log_weights.T.softmax(-1).nan_to_num(1).multinomial(1)[:, 0]
        return effects.latest.unflatten(0, (self.replicas, -1))[chosen, torch.arange(len(chosen))]

    def tuned(self, point: Tensor | None) -> tuple["Likelihood", float]:
        """With enough particles for a standard deviation below 1, if affordable; and that."""
        estimates = [self(point) for _ in range(8)]
        spread = float(torch.tensor([x.log_joint for x in estimates]).std().nan_to_num(torch.inf))
        if spread < 0.9 or 4 * estimates[0].work > _MAX_WORK or self.particles >= 1024:
            return self, spread
        return replace(self, particles=2 * self.particles, replicas=2 * self.replicas).tuned(point)
