"""Draws from a fitted model, as tensors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.inference.fivo import Resampling
from pyro_sde.inference.joint import (
    Joint,
    Program,
    is_per_series,
    ordinary_sites,
    run_joint,
    trace_guide,
    trace_model,
)
from pyro_sde.inference.loop import Noise, run_particles
from pyro_sde.inference.objective import NonFiniteError
from pyro_sde.paths import Path
from pyro_sde.plate import NAME
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries

from .bridge import Solved, read_at

_BUDGET = 20_000_000  # numbers that one run of the loop may hold
MAX_VALUES = 1_000_000_000  # in one result

# For each path: its sites' values, and its log evidence ``[draw, series]``.
Run = Joint[tuple[Tensors, Tensor]]


class Draws(NamedTuple):
    """Attributes:
    values: For each site, ``[draw, ...]``.
    log_likelihood: ``[draw, series]``: of each series given that draw's global sites, with its
        path and random effects integrated out by importance sampling.
    log_weight: ``[draw]``: the global sites' prior-to-guide ratio.
    example: One of the runs, for its sites' shapes and names.
    """

    values: Tensors
    log_likelihood: Tensor
    log_weight: Tensor
    example: Run


def _trace_back(ancestors: Tensor, chosen: Tensor) -> Tensor:
    """``[step, series, filter, 1]``: the member that each chosen particle was at each step."""
    lineage, member = ancestors.numpy().astype(int), chosen.numpy()
    found = torch.empty(len(lineage), *chosen.shape, dtype=torch.long)
    for step in reversed(range(len(lineage))):
        member = np.take_along_axis(lineage[step], member, -1)
        found[step] = torch.from_numpy(member)
    return found


def _filter(
    path: Path, proposal: Proposal, count: int, particles: int, times: Tensor | None
) -> tuple[Tensors, Tensor]:
    resampling = Resampling(path, particles, count)
    noise = Noise.draw(path, count * particles)
    found = run_particles(path, proposal, noise, resampling, keep_paths=times is not None)
    log_evidence = resampling.log_evidence(found).T
    if not log_evidence.isfinite().all():
        series = path.data.ids[int((~log_evidence.isfinite()).any(0).int().argmax())]
        raise NonFiniteError(
            f"No path of {path.name!r} explains series {series!r}: the solver diverged, or the "
            "model rules out one of its values. Try a smaller dt, or more particles."
        )
    if times is None:
        return {}, log_evidence
    weights = resampling.log_weights(found).softmax(-1)
    chosen = weights.flatten(0, 1).multinomial(1).view(-1, count, 1)
    members = _trace_back(found.steps["ancestor"].unflatten(2, (count, -1)), chosen)

    def pick(x: Tensor, member: Tensor) -> Tensor:
        return x.unflatten(-2, (count, -1)).take_along_dim(member[..., None], -2).squeeze(-2)

    solved = Solved(
        pick(found.start.state, members[0]),
        pick(found.steps["state"], members),
        pick(found.steps["noise"], members),
    )
    return read_at(path, solved, times), log_evidence


def posterior(
    model: Program,
    guide: Program,
    data: TimeSeries,
    times: Tensor | None,
    draws: int,
    particles: int,
) -> Draws:
    """Each draw is one path of a particle filter of its own, so draws are independent."""

    def run(count: int) -> Run:
        return run_joint(model, guide, lambda p, q: _filter(p, q, count, particles, times), data)

    return _collect(run, len(data), draws, particles)


def new_series(
    model: Program, guide: Program, fitted: TimeSeries, blank: TimeSeries, draws: int
) -> Draws:
    """Simulations with the global sites as the guide has them for ``fitted``."""

    def simulate(path: Path, count: int) -> tuple[Tensors, Tensor]:
        noise = Noise.draw(path, count)
        first = path.start(Proposal(), noise.initial).state
        found = path.solve(first, noise.steps)
        values = read_at(path, Solved(first, found["state"], found["noise"]), blank.times)
        return values, first.new_zeros(count, len(blank))

    def run(count: int) -> Run:
        trace, _ = trace_guide(guide, fitted)
        for name, site in list(trace.nodes.items()):
            if name == NAME or (site["type"] == "sample" and is_per_series(site)):
                trace.remove_node(name)
        return trace_model(model, trace, lambda path: simulate(path, count), blank)

    return _collect(run, len(blank), draws, 1)


def _affordable(joint: Run, particles: int) -> int:
    held = sum(
        path.grid.dt.numel() * particles * (3 * path.state_size + 5)
        + 8 * sum(x[0].numel() for x in values.values())
        for path, (values, _) in joint.paths
    )
    return max(1, _BUDGET // max(1, held))


@torch.no_grad()
def _collect(run: Callable[[int], Run], series: int, draws: int, particles: int) -> Draws:
    """Run the guide and the model until there are enough draws."""
    if draws < 1 or particles < 1:
        raise ValueError(f"draws and particles must be at least 1, not {draws} and {particles}.")
    parts: list[Draws] = []
    done, count = 0, 1
    while done < draws:
        joint = run(count)
        sites = ordinary_sites(joint.model_trace)
        shown = {
            k: s
            for k, s in sites.items()
            if not s["is_observed"] or s["infer"].get("_deterministic")
        }
        values = {
            name: s["value"].detach().expand(count, *s["value"].shape) for name, s in shown.items()
        }
        log_likelihood, log_weight = (
            torch.zeros(count, series).double(),
            torch.zeros(count).double(),
        )
        for _, (found, log_evidence) in joint.paths:
            values |= found
            log_likelihood += log_evidence
        for site, term in joint.site_terms():
            if is_per_series(site):
                log_likelihood += term.reshape(-1, series).sum(0)
            else:
                log_weight += term.sum()
        if not parts and draws * sum(x.numel() for x in values.values()) > MAX_VALUES:
            raise ValueError(
                f"{draws} draws would hold over {MAX_VALUES:,} numbers. Ask for fewer draws, "
                "series or times."
            )
        parts.append(
            Draws(values, log_likelihood, log_weight, parts[0].example if parts else joint)
        )
        done += count
        # Draws can share a run only if they need not differ in any ordinary site.
        if all(site["is_observed"] for site in sites.values()):
            count = min(_affordable(joint, particles), draws - done)
    return Draws(
        {name: torch.cat([part.values[name] for part in parts]) for name in parts[0].values},
        torch.cat([part.log_likelihood for part in parts]),
        torch.cat([part.log_weight for part in parts]),
        parts[0].example,
    )
