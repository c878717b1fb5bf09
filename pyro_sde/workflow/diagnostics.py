"""Checks on a fit, each with what to do if it fails."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_sde.inference.fivo import Resampling
from pyro_sde.inference.joint import Program, run_joint
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries

from .draws import Draws
from .likelihood import at_centre
from .posterior import Posterior, effective_number, pareto_k

_FILTERS, _PARTICLES = 128, 16
_BETTER_GUIDE = "Use LinearizedGuide; train GRUGuide for longer; or give queries more particles."


class Check(NamedTuple):
    value: float
    ok: bool
    meaning: str
    advice: str


@dataclass(frozen=True)
class Diagnosis:
    """What ``Fit.diagnose`` found; print it.

    Attributes:
        checks: By name.
        diversity: For each path, ``[series, time]``: the particles' effective share at each
            observation, before resampling.
    """

    checks: dict[str, Check]
    diversity: dict[str, np.ndarray]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks.values())

    def __repr__(self) -> str:
        return "\n".join(
            f"{'ok  ' if x.ok else 'FAIL'} {name:22}{x.value:8.3g}  {x.meaning}"
            + ("" if x.ok else f"\n     {x.advice}")
            for name, x in self.checks.items()
        )


@torch.no_grad()
def check_paths(model: Program, guide: Program, data: TimeSeries) -> Diagnosis:
    """Run many independent filters, at the centre of the ordinary sites' Gaussians."""

    def run(path: Path, proposal: Proposal) -> tuple[Tensor, Tensor]:
        chunk = max(1, min(_FILTERS, 200_000 // path.grid.dt.numel()))
        evidence, effective = [], []
        for _ in range(0, _FILTERS, chunk):
            resampling = Resampling(path, _PARTICLES, chunk)
            found = resampling.run(proposal, ["effective"])
            evidence.append(resampling.log_evidence(found).nan_to_num(-torch.inf))
            effective.append(found.steps["effective"].nan_to_num(1).mean(-1).T / _PARTICLES)
        shares = path.grid.collect(torch.stack(effective).mean(0), data.times.shape[1])
        return torch.cat(evidence, 1), shares.masked_fill(~data.observed, torch.nan)

    with at_centre(guide, data):
        paths = run_joint(model, guide, run, data).paths
    weights = [row for _, (found, _) in paths for row in found]
    share = float(np.median([effective_number(row) / len(row) for row in weights]))
    shape = float(np.quantile([pareto_k(row) for row in weights], 0.5, method="lower"))
    diversity = {path.name: found.numpy() for path, (_, found) in paths}
    low = min(float(np.nanquantile(found, 0.1)) for found in diversity.values())
    checks = {
        "path weight ESS": Check(
            share, share > 0.1, "effective share of filters, median series", _BETTER_GUIDE
        ),
        "path Pareto k": Check(
            shape, shape < 0.7 or share > 0.15, "tail of their weights", _BETTER_GUIDE
        ),
        "particle diversity": Check(
            low, low > 0.2, "effective share of particles, worst tenth of times", _BETTER_GUIDE
        ),
    }
    return Diagnosis(checks, diversity)


def check_parameters(found: Posterior | None) -> dict[str, Check]:
    if found is None:
        advice = (
            "Fit with method='auto' or 'pmmh', and a guide good enough to pass the checks above."
        )
        return {
            "parameter ESS": Check(np.nan, False, "variational only, so perhaps too narrow", advice)
        }
    advice = "Tighten vague priors or reparameterise" + (
        "." if found.is_mcmc else ", or use method='pmmh'."
    )
    effective = found.effective_draws
    checks = {"parameter ESS": Check(effective, effective >= 100, "effective draws", advice)}
    if found.is_mcmc:
        return checks | {
            "R-hat": Check(found.r_hat, found.r_hat < 1.05, "agreement of chains", advice)
        }
    shape = found.pareto_k
    return checks | {"parameter Pareto k": Check(shape, shape < 0.7, "tail of the weights", advice)}


def check_coverage(predicted: Draws) -> Check:
    """Of one-step-ahead intervals. Ties are broken at random, so that counts are judged fairly."""
    ranks = []
    for emission in (e for path, _ in predicted.example.paths for e in path.emissions):
        seen = ~emission.uncensored(emission.cells).isnan()
        values = emission.values[seen]
        if len(seen) != predicted.values[emission.name].shape[1]:  # repeated for random effects
            seen = seen[: predicted.values[emission.name].shape[1]]
            values = values[: int(seen.sum())]
        draws = predicted.values[emission.name][:, seen]
        ties = 1 + (draws == values).sum(0)
        ranks.append(((draws < values).sum(0) + ties * torch.rand(len(values))) / (len(draws) + 1))
    inside = (torch.cat(ranks) - 0.5).abs() < 0.45
    covered, slack = float(inside.float().mean()), 0.03 + 3 * (0.09 / len(inside)) ** 0.5
    advice = (
        "Intervals are too narrow: allow more noise, heavier tails or richer dynamics."
        if covered < 0.9
        else "Intervals are too wide: look for a noise fixed too high, or for outliers."
    )
    return Check(covered, abs(covered - 0.9) < slack, "of one-step-ahead 90% intervals", advice)


def check_step(error: float) -> Check:
    meaning = "standard deviations by which the step moves the answer"
    return Check(
        error,
        error < 0.3,
        meaning,
        f"Pass path() a dt about {min(error / 0.1, 1000):.0f} times smaller.",
    )
