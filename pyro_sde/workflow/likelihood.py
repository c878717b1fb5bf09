"""Unbiased estimates of the likelihood of the global sites."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.inference import Guide
from pyro_sde.inference.fivo import Resampling
from pyro_sde.inference.joint import InGroups, Joint, Program, is_per_series, run_joint
from pyro_sde.inference.latents import GaussianSites, setting
from pyro_sde.inference.renyi import or_impossible, renyi_mean
from pyro_sde.inference.repeat import Repeat
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries

_MAX_WORK = 4_000_000  # particle steps in one estimate
_FREE_WORK = 600_000  # as many as take the time of running the model itself
_REPLICAS = 32


def parts(guide: Program) -> tuple[GaussianSites | None, GaussianSites | None]:
    """A ready-made guide's Gaussians for the global sites and for the random effects."""
    return (guide.shared, guide.effects) if isinstance(guide, Guide) else (None, None)


@contextmanager
def at_centre(guide: Program, data: TimeSeries) -> Iterator[None]:
    """Hold the ordinary sites at the centres of their Gaussians."""
    shared, effects = parts(guide)
    with (
        setting(shared, pinned=shared and shared.loc.detach()),
        setting(effects, pinned=effects and effects.loc.detach()[data.indices]),
    ):
        yield


def holding(guide: Program) -> AbstractContextManager[None]:
    """Propose each path once, if there is no site whose draws would change the proposal."""
    is_fixed = isinstance(guide, Guide) and not (any(parts(guide)) or guide.autoguide)
    return setting(guide if is_fixed else None, held={})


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
    point: Tensor | None = None  # [coordinate], the global sites
    effects: Tensor | None = None  # [replica · series, coordinate]

    @property
    def log_likelihood(self) -> Tensor:
        """``[series]``."""
        return or_impossible(renyi_mean(self.log_weights.T, 0))

    @property
    def log_joint(self) -> float:
        return float(or_impossible(self.log_prior + self.log_likelihood.sum()))

    def draw_effects(self) -> Tensor | None:
        """``[series, coordinate]``: one of the replicas, by weight."""
        if self.effects is None:
            return None
        chosen = self.log_weights.T.softmax(-1).nan_to_num(1).multinomial(1)[:, 0]
        return self.effects.unflatten(0, self.log_weights.shape)[chosen, torch.arange(len(chosen))]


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
    repeat: Repeat = field(default_factory=Repeat)

    def __post_init__(self) -> None:
        self.replicas = 1 if parts(self.guide)[1] is None else self.replicas
        self.repeated = self.data[torch.arange(len(self.data)).repeat(self.replicas)]

    @torch.no_grad()
    def __call__(self, point: Tensor | None) -> Estimate:
        """At ``point`` of the global coordinates, or with None, at a draw of the guide's."""
        return self.repeat(self._estimate, point)

    def _estimate(self, point: Tensor | None) -> Estimate:
        def run(path: Path, proposal: Proposal) -> Tensors:
            size = self.particles if path.is_random else 1
            found = (resampling := Resampling(path, size)).run(proposal)
            # A diverged path's terms are vast and cancel, so their rounding can pass for a fit.
            rounding = found.steps["normaliser"][..., 0].amax(0) * torch.finfo(path.dtype).eps
            estimate = resampling.log_evidence(found)[:, 0].masked_fill(rounding > 0.01, -torch.inf)
            return {"estimate": estimate, "work": size * path.grid.lengths}

        shared, effects = parts(self.guide)
        with setting(shared, pinned=point), setting(effects, degrees=4):
            joint = run_joint(self.model, self.guide, InGroups(run, self.particles), self.repeated)
        log_prior, log_weights = site_weights(joint, len(self.repeated))
        log_weights = log_weights + sum(found["estimate"] for _, found in joint.paths)
        work = sum(int(found["work"].sum()) for _, found in joint.paths)
        log_weights = or_impossible(log_weights).view(self.replicas, -1)
        drawn = (None if x is None else x.latest for x in (shared, effects))
        return Estimate(log_prior, log_weights, work, *drawn)

    def far_out(self, point: Tensor) -> Estimate:
        """For proposals from heavy tails, which a model may reject as impossible."""
        try:
            return self(point)
        except ValueError:
            nothing = torch.full((1, len(self.data)), -torch.inf, dtype=torch.float64)
            return Estimate(nothing[0, 0], nothing, 0)

    def tuned(self, point: Tensor | None) -> tuple["Likelihood", float]:
        """With enough particles for a standard deviation below 1, if affordable; and that.

        A few estimates can look steadier than they are, so while particles cost little it asks
        more.
        """
        estimates = [self(point) for _ in range(8)]
        spread = float(torch.tensor([x.log_joint for x in estimates]).std().nan_to_num(torch.inf))
        work = estimates[0].work
        enough = 0.3 if 2 * work <= _FREE_WORK else 0.9
        if spread < enough or 4 * work > _MAX_WORK or self.particles >= 1024:
            return self, spread
        return replace(self, particles=2 * self.particles, replicas=2 * self.replicas).tuned(point)
