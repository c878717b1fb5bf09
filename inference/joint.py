"""Run a guide and then its model, handing each path to the particle loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.parameters import behind
from pyro_sde.paths import Path
from pyro_sde.plate import NAME
from pyro_sde.primitives import Defer
from pyro_sde.proposals import Proposal
from pyro_sde.subsets import by_length, is_divisible, part_of

from . import ranks

Program = Callable[..., Any]
Site = dict[str, Any]
Result = TypeVar("Result")


def get_trace(program: Program, *args: Any, **kwargs: Any) -> poutine.Trace:
    """Pyro's, but a ``ValueError`` comes without the table of shapes that would bury its text."""
    try:
        return poutine.trace(program).get_trace(*args, **kwargs)
    except ValueError as error:
        if isinstance(error.__cause__, ValueError) and "Trace Shapes:" in str(error):
            raise error.__cause__ from error.__cause__.__cause__
        raise


def ordinary_sites(trace: poutine.Trace) -> dict[str, Site]:
    """The sample sites that are neither a plate's nor a path's."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample"
        and not site_is_subsample(site)
        and "pyro_sde" not in site["infer"]
    }


def is_per_series(site: Site) -> bool:
    return any(frame.name == NAME for frame in site["cond_indep_stack"])


@dataclass(frozen=True)
class Joint(Generic[Result]):
    """One run of a guide and its model, with a result for each path."""

    guide_trace: poutine.Trace
    model_trace: poutine.Trace
    paths: list[tuple[Path, Result]]

    def parameters(self) -> list[Tensor]:
        """The unconstrained tensors behind every ``pyro.param`` that either program read."""
        sites = [*self.model_trace.nodes.values(), *self.guide_trace.nodes.values()]
        found = {
            id(x): x for site in sites if site["type"] == "param" for x in behind(site["value"])
        }
        return list(found.values())

    def site_terms(self, beta: float = 1.0) -> list[tuple[Site, Tensor]]:
        """Each ordinary site's term of the bound, scaled and masked, with its batch shape."""
        terms = []
        for sign, trace in ((1, self.model_trace), (-1, self.guide_trace)):
            sites = ordinary_sites(trace)
            trace.compute_log_prob(lambda name, site, sites=sites: name in sites)
            for site in sites.values():
                is_data = site["is_observed"] and trace is self.model_trace
                terms.append((site, site["log_prob"] * (1 if is_data else sign * beta)))
        return terms


class _Proposals(Messenger):
    """Collects what a guide offers for the model's paths."""

    def __init__(self) -> None:
        super().__init__()
        self.written: dict[str, Path] = {}
        self.propose: Callable[[Path], Proposal] | None = None

    def _pyro_sde_guide(self, msg: dict[str, Any]) -> None:
        self.propose, msg["kwargs"]["taken"] = msg["kwargs"]["propose"], True

    def add(self, path: Path) -> None:
        self.written[path.name] = path

    def can_divide(self, path: Path) -> bool:
        return is_divisible(path) and is_divisible(self.written.get(path.name, path))

    def __call__(self, path: Path) -> Proposal:
        if source := self.written.get(path.name):
            is_part = len(path.data) < len(source.data)
            return Proposal.following(part_of(source, path.places) if is_part else source, path)
        if self.propose is None:
            raise ValueError(
                f"The guide proposes nothing for the path {path.name!r}. Use GRUGuide(model), with "
                f"any autoguide as its sites=, or call path({path.name!r}, ...) in the guide."
            )
        return self.propose(path)


@dataclass(frozen=True)
class InGroups:
    """A ``run`` that treats series apart, so that long and short ones can take it separately.

    Attributes:
        run: Gives ``[series, ...]`` tensors.
        particles: About how many it uses for each series.
        is_shared: Whether each process takes only its share. The others' series get zeros, and its
            own as many times their value as there are processes, so that the mean is the whole.
    """

    run: Callable[[Path, Proposal], Tensors]
    particles: int
    is_shared: bool = False

    def __call__(self, path: Path, proposal: Proposal) -> Tensors:
        return self.run(path, proposal)

    def over(self, path: Path, proposals: _Proposals) -> Tensors:
        groups, count = by_length(path, self.particles), ranks.count() if self.is_shared else 1
        if len(groups) == count == 1 or not proposals.can_divide(path):
            return self.run(path, proposals(path))
        found: Tensors = {}
        for group in groups:
            index, weight = ranks.share(group) if count > 1 else group, count
            # With no series of its own, a process still needs the group's parameters and draws.
            index, weight = (index, weight) if len(index) else (group[:1], 0)
            part = path if len(index) == len(path.data) else part_of(path, index)
            for key, x in self.run(part, proposals(part)).items():
                before = found[key] if key in found else x.new_zeros(len(path.data), *x.shape[1:])
                found[key] = before.index_copy(0, index, x if weight == 1 else x * weight)
        return found


def trace_guide(guide: Program, *args: Any, **kwargs: Any) -> tuple[poutine.Trace, _Proposals]:
    proposals = _Proposals()
    with proposals, Defer(proposals.add):
        return get_trace(guide, *args, **kwargs), proposals


def trace_model(
    model: Program,
    guide_trace: poutine.Trace,
    run: Callable[[Path], Result],
    *args: Any,
    **kwargs: Any,
) -> Joint[Result]:
    paths = []
    with Defer(lambda path: paths.append((path, run(path)))):
        model_trace = get_trace(poutine.replay(model, guide_trace), *args, **kwargs)
    return Joint(guide_trace, model_trace, paths)


def run_joint(
    model: Program,
    guide: Program,
    run: Callable[[Path, Proposal], Result],
    *args: Any,
    **kwargs: Any,
) -> Joint[Result]:
    guide_trace, proposals = trace_guide(guide, *args, **kwargs)

    def solve(path: Path) -> Any:
        return (
            run.over(path, proposals) if isinstance(run, InGroups) else run(path, proposals(path))
        )

    joint = trace_model(model, guide_trace, solve, *args, **kwargs)
    guessed = {
        name
        for name, site in ordinary_sites(guide_trace).items()
        if not site["is_observed"] and not site["infer"].get("is_auxiliary")
    }
    latent = {
        name for name, site in ordinary_sites(joint.model_trace).items() if not site["is_observed"]
    }
    if unmatched := (guessed ^ latent) | (
        set(proposals.written) - {path.name for path, _ in joint.paths}
    ):
        raise ValueError(
            f"The guide must sample exactly the model's latent sites, but {sorted(unmatched)} "
            "appear in only one of them."
        )
    return joint
