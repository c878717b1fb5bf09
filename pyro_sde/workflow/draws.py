"""Draws from a fitted model, as tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from pyro import poutine
from torch import Tensor

from pyro_sde import limits
from pyro_sde.engine import Tensors, opaque
from pyro_sde.grid import TOLERANCE, take
from pyro_sde.inference import NonFiniteError
from pyro_sde.inference.filtering import causal_filter, filtered_means
from pyro_sde.inference.fivo import LINEAGES, Resampling
from pyro_sde.inference.guide import prototype
from pyro_sde.inference.joint import (
    InGroups,
    Joint,
    Program,
    Site,
    is_per_series,
    ordinary_sites,
    run_joint,
    trace_guide,
    trace_model,
)
from pyro_sde.inference.latents import setting
from pyro_sde.inference.loop import Noise
from pyro_sde.inference.repeat import Repeat
from pyro_sde.paths import Path
from pyro_sde.plate import NAME
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries
from pyro_sde.sites import rows_at

from .bridge import Solved, read_at
from .likelihood import Likelihood, holding, parts, site_weights
from .stepsize import MAX_STEPS, factor_for

_BUDGET = 30_000_000  # numbers that one run of the loop may hold
_FILTER_REPLICAS = 128

_EVIDENCE = "log evidence"

# For each path: its sites' values and its log evidence, as ``[series, draw, ...]``.
Run = Joint[Tensors]


class Draws(NamedTuple):
    """What a query found.

    Attributes:
        values: For each site, ``[draw, ...]``.
        log_likelihood: ``[draw, series]``: of each series given that draw's global sites.
        example: One of the runs, for its sites' shapes and names.
    """

    values: Tensors
    log_likelihood: Tensor
    example: Run


def _reported(trace: poutine.Trace) -> dict[str, Site]:
    sites = ordinary_sites(trace).items()
    return {k: x for k, x in sites if not x["is_observed"] or x["infer"].get("_deterministic")}


def _draws_of(joint: Run, count: int, log_likelihood: Tensor) -> Draws:
    values = {
        name: site["value"].detach().expand(count, *site["value"].shape)
        for name, site in _reported(joint.model_trace).items()
    }
    for _, found in joint.paths:
        values |= {key: x.transpose(0, 1) for key, x in found.items() if key != _EVIDENCE}
    return Draws(values, log_likelihood.expand(count, -1), joint)


def _check_explained(path: Path, log_evidence: Tensor) -> None:
    if not log_evidence.isfinite().all():
        series = path.data.ids[int((~log_evidence.isfinite()).any(0).int().argmax())]
        raise NonFiniteError(
            f"No path of {path.name!r} explains series {series!r}: the solver diverged, or the "
            "model rules out one of its values. Try a smaller dt, or more particles."
        )


def smoothed_paths(
    path: Path, proposal: Proposal, count: int, particles: int
) -> tuple[Solved, Tensor]:
    """One path from each of ``count`` filters, and their log evidence ``[count, series]``."""
    resampling = Resampling(path, particles, count)
    found = resampling.run(proposal, LINEAGES)
    log_evidence = resampling.log_evidence(found).T
    _check_explained(path, log_evidence)
    chosen = resampling.log_weights(found).softmax(-1).flatten(0, 1).multinomial(1)
    start, states, noise = resampling.trace_back(found, chosen.view(-1, count))
    return Solved(start.state, states, noise), log_evidence


def _resolved(path: Path) -> Path:
    """With a shorter step, if these values of the sites make the drift too stiff for its own."""
    if not path.chose_dt:
        return path
    series, law = torch.arange(len(path.data)), path.initial_law
    stiffness = path.stiffness(law.transform(law.mean), rows_at(path.inputs, series, 0 * series))
    factor = opaque(factor_for)(stiffness.max() / 0.5, min(64, MAX_STEPS / path.grid.dt.numel()))
    return path if factor == 1 else path.refined(factor)


def _simulate(
    path: Path, count: int, times: Tensor, restarts: Tensor | None = None, ahead: bool = False
) -> Tensors:
    noise = Noise.draw(path, count)
    first = path.start(Proposal(), noise.initial).state
    found = path.solve(first, noise.steps, restarts=restarts)
    states = found["state"]
    if restarts is not None and not ahead:
        states = torch.where(restarts[..., :1].isnan(), states, restarts)
    return read_at(path, Solved(first, states, found["noise"]), times)


class Sampler:
    """Makes ``draws`` draws for each query.

    Args:
        points: ``[draw, coordinate]``: the global sites of each draw; None to ask the guide.
    """

    def __init__(self, model: Program, guide: Program, draws: int, points: Tensor | None) -> None:
        self.model, self.guide, self.draws, self.points = model, guide, draws, points

    @torch.no_grad()
    def global_sites(self, fitted: TimeSeries) -> tuple[Tensors, dict[str, Site]]:
        """Draws of the latent ones and of those derived from them, and an example of each."""

        def run(point: Tensor | None) -> dict[str, Site]:
            trace = self._shared_trace(fitted, point)
            joint = trace_model(self.model, trace, lambda path: None, one)
            sites = _reported(joint.model_trace)
            return {name: x for name, x in sites.items() if not is_per_series(x)}

        shared, one = parts(self.guide)[0], fitted[:1]
        first = run(None)
        if shared is not None and self.points is not None and len(first) == len(shared.sites):
            return shared.values(self.points), first
        points = [None] * self.draws if self.points is None else self.points
        found = [run(point) for point in points] if first else []
        return {name: torch.stack([x[name]["value"] for x in found]) for name in first}, first

    def smooth(self, data: TimeSeries, times: Tensor, particles: int) -> Draws:
        """Each draw is one path of a particle filter of its own, so draws are independent."""
        shared, effects = parts(self.guide)
        likelihood = Likelihood(self.model, self.guide, data, particles)

        def one_path(path: Path, proposal: Proposal, count: int) -> Tensors:
            solved, log_evidence = smoothed_paths(path, proposal, count, particles)
            return read_at(path, solved, times[path.places]) | {_EVIDENCE: log_evidence.T}

        def run(count: int, point: Tensor | None) -> Draws:
            estimate = likelihood(point) if effects else None
            point = estimate.point if estimate else point
            with (
                setting(shared, pinned=point),
                setting(effects, pinned=estimate and estimate.draw_effects()),
            ):
                solve = InGroups(partial(one_path, count=count), count * particles)
                joint = run_joint(self.model, self.guide, solve, data)
            own = site_weights(joint, len(data))[1] + sum(x[_EVIDENCE].T for _, x in joint.paths)
            return _draws_of(joint, count, estimate.log_likelihood if estimate else own)

        with holding(self.guide):
            return self._collect(run, data, times, particles)

    def simulate(self, fitted: TimeSeries | None, blank: TimeSeries) -> Draws:
        """With the global sites as they are for ``fitted`` or, without that, from the prior."""

        def run(count: int, point: Tensor | None) -> Draws:
            trace = poutine.Trace() if fitted is None else self._shared_trace(fitted, point)
            joint = trace_model(
                self.model,
                trace,
                lambda path: _simulate(_resolved(path), count, blank.times),
                blank,
            )
            return _draws_of(joint, count, torch.zeros(len(blank)))

        return self._collect(run, blank, blank.times, 1)

    def filter(
        self,
        fitted: TimeSeries,
        data: TimeSeries,
        times: Tensor,
        particles: int,
        ahead: bool = False,
    ) -> Draws:
        """Each time's own marginal. With ``ahead``, before that time's observation is seen.

        Random effects come from the prior, and are weighed by the evidence up to each time.
        """
        latent = list(
            map(is_per_series, ordinary_sites(trace_guide(self.guide, fitted)[0]).values())
        )
        has_effects = any(latent)
        replicas, series = _FILTER_REPLICAS if has_effects else 1, torch.arange(len(data))
        repeated, times = data[series.repeat(replicas)], times.repeat(replicas, 1)

        size = max(4, particles // replicas * 2) if has_effects else particles
        # Any reference will do, so the first draw's serves all. Without sites, so does its filter.
        references, filters = {}, {}

        def one_path(path: Path, count: int) -> Tensors:
            key = (path.name, path.grid.dt.shape, path.state_size)
            if key not in references and not has_effects:
                references[key] = filtered_means(path, size)
            reference = filtered_means(path, size) if has_effects else references[key]
            if key not in filters and not latent:
                filters[key] = causal_filter(path, size, self.draws, reference)
            found = causal_filter(path, size, count, reference) if latent else filters[key]
            if not has_effects:
                _check_explained(path, found.log_evidence[-1:])
            observed = path.grid.observed
            restarts = found.take(count).masked_fill_(~observed.T[..., None, None], torch.nan)
            slack = TOLERANCE * path.dt * (-1 if ahead else 1)
            reached = torch.searchsorted(path.grid.times, times + slack, right=True) - 1
            latest = torch.where(observed, torch.arange(observed.shape[1]), -1).cummax(1).values
            so_far = take(found.log_evidence.T, take(latest, reached, -1), 0)
            return _simulate(path, count, times, restarts, ahead) | {_EVIDENCE: so_far}

        def run(count: int, point: Tensor | None) -> Draws:
            trace = self._shared_trace(fitted, point)
            joint = trace_model(self.model, trace, lambda path: one_path(path, count), repeated)
            found = _draws_of(joint, count, torch.zeros(len(data)))
            if not has_effects:
                return found
            so_far = sum(x[_EVIDENCE] for _, x in joint.paths).nan_to_num(-1e300, -1e300, -1e300)  # type: ignore[union-attr]
            weights = so_far.view(replicas, -1).T.softmax(-1)
            rows = weights.multinomial(1).view(len(data), -1) * len(data) + series[:, None]
            sites = ordinary_sites(joint.model_trace)
            values = {
                k: x for k, x in found.values.items() if k in sites and not is_per_series(sites[k])
            }
            values |= {
                k: x.take_along_dim(rows[None, ..., None], 1)
                for k, x in found.values.items()
                if k not in sites
            }
            return found._replace(values=values)

        return self._collect(run, data, times, 1)

    def _shared_trace(self, fitted: TimeSeries, point: Tensor | None) -> poutine.Trace:
        with setting(parts(self.guide)[0], pinned=point):
            trace, _ = trace_guide(self.guide, fitted)
        for name, site in list(trace.nodes.items()):
            if name == NAME or (site["type"] == "sample" and is_per_series(site)):
                trace.remove_node(name)
        return trace

    @torch.no_grad()
    def _collect(
        self,
        run: Callable[[int, Tensor | None], Draws],
        data: TimeSeries,
        times: Tensor,
        particles: int,
    ) -> Draws:
        """Make the draws, as many at a time as the memory allows."""
        paths = list[Path]()
        sites = ordinary_sites(prototype(self.model, paths.append, data)).values()
        width = sum(p.state_size + sum(len(e.channels) for e in p.emissions) for p in paths)
        size = len(data) * times.shape[1] * width
        limits.KEPT.check(
            self.draws * size, f"{self.draws:,} draws hold", "Ask for fewer draws, series or times."
        )
        held = 8 * size
        for path in paths:
            beyond = (times[: len(data), -1] - path.grid.times[:, -1]).max().clamp(min=0) / path.dt
            steps = particles * int(path.grid.lengths.sum()) + int(beyond) * len(data)
            held += (steps + path.grid.dt.numel()) * (2 * path.state_size + 1)
        # Draws can share a run only if they need not differ in any ordinary site. Fewer than fill
        # the lanes would save little memory, and cost much time.
        count = max(math.ceil(8 / particles), _BUDGET // (1 + held))
        count = count if all(site["is_observed"] for site in sites) else 1
        count = math.ceil(self.draws / math.ceil(self.draws / count))
        points = [None] * self.draws if self.points is None else self.points
        first, repeat = run(count, points[0]), Repeat()
        if count == self.draws:
            return first

        def further(count: int, point: Tensor | None) -> tuple[Tensors, Tensor]:
            return run(count, point)[:2]

        values = {k: x.new_empty(self.draws, *x.shape[1:]) for k, x in first.values.items()}
        log_likelihood = torch.empty(self.draws, len(data), dtype=torch.float64)
        for done in range(0, self.draws, count):
            part = repeat(further, min(count, self.draws - done), points[done]) if done else first
            log_likelihood[done : done + count] = part[1]
            for name, x in part[0].items():
                values[name][done : done + count] = x
        return Draws(values, log_likelihood, first.example)
