"""A path and its emissions as ordinary Pyro sites, for handlers that know nothing of them.

A path ``z`` has the latent sites ``z_initial`` and ``z_noise`` (for a ``Markov``, ``z_steps``), and
the deterministic site ``z``, which holds the states at the times of the data.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from .emission import Emission
from .engine import Tensors
from .laws import unvalidated
from .paths import Path
from .proposals import Proposal


class Custom(dist.TorchDistribution):
    """A distribution given by two functions. Its support is unknown, so autoguides refuse it."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.dependent

    def __init__(
        self,
        draw: Callable[[], Tensor],
        score: Callable[[Tensor], Tensor],
        shape: tuple[int, ...],
        event_dim: int,
        has_rsample: bool = True,
    ) -> None:
        split = len(shape) - event_dim
        super().__init__(torch.Size(shape[:split]), torch.Size(shape[split:]), validate_args=False)
        self.draw, self.score, self.has_rsample = draw, score, has_rsample

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return self if tuple(batch_shape) == self.batch_shape else super().expand(batch_shape)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        if sample_shape:
            raise NotImplementedError("Paths are drawn one at a time; use sequential particles.")
        return self.draw()

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape != self.shape():
            raise ValueError(
                f"Expected a value of shape {list(self.shape())}, not {list(value.shape)}."
            )
        return self.score(value)


def drawn(value: Tensor, log_density: Tensor) -> Custom:
    """A guide's site, for a value that it has drawn already.

    Not a ``Delta``, whose registered KL divergence ignores its density.
    """

    def score(other: Tensor) -> Tensor:
        if other is not value:
            raise NotImplementedError(
                "This guide can score only its own draws. Use it with Trace_ELBO, Predictive, or "
                "an objective of pyro_sde.inference."
            )
        return log_density

    return Custom(lambda: value, score, value.shape, value.dim() - log_density.dim())


def sample(name: str, distribution: Distribution, path: Path, obs: Tensor | None = None) -> Tensor:
    """``pyro.sample``, marked as belonging to ``path``."""
    return pyro.sample(name, distribution, obs=obs, infer={"pyro_sde": path})


def site_names(path: Path) -> tuple[str, str]:
    return f"{path.name}_initial", f"{path.name}_{'steps' if path.is_discrete else 'noise'}"


def rows_at(inputs: Tensors, series: Tensor, steps: Tensor) -> Tensors:
    """The inputs of the given series at the given steps, both ``[row]``."""
    return {key: x[steps.clamp(max=len(x) - 1), series, 0] for key, x in inputs.items()}


def steps_distribution(path: Path, first: Tensor) -> Distribution:
    """The prior of a path's second latent site, ``[series, step, noise | state]``."""
    shape = (*path.grid.dt.shape, path.dynamics.noise_size)
    if not path.is_discrete:
        return dist.Normal(first.new_zeros(()), 1.0).expand(shape).to_event(2)

    first = path.dynamics.begin(first[:, None], path.inputs)[:, 0]
    shape = (*shape[:2], first.shape[1])

    def draw() -> Tensor:
        return path.solve(first[:, None], path.draw_noise(1))["state"][:, :, 0].transpose(0, 1)

    def score(states: Tensor) -> Tensor:
        series, steps = (path.grid.dt > 0).nonzero(as_tuple=True)
        before = torch.cat([first[:, None], states], 1)[series, steps]
        with unvalidated():
            law = path.dynamics.law(before, rows_at(path.inputs, series, steps))
            terms = law.log_density(states[series, steps, : path.state_size])
        return terms.new_zeros(shape[0]).index_add(0, series, terms)

    return Custom(draw, score, shape, 2)


def _replayed_guide(path: Path) -> Path | None:
    """The hand-written guide, if any, whose draws a stock algorithm has replayed into ``path``."""
    messages = [path.plate.sites[name] for name in site_names(path) if name in path.plate.sites]
    origins = [message["infer"].get("pyro_sde") for message in messages]
    return next((x for x in origins if x is not None and x is not path and not x.emissions), None)


def sample_path(path: Path) -> Tensor:
    """Run the path's sites, and return the states at the times of the data."""
    initial_name, steps_name = site_names(path)
    first = path.initial_law.mean
    if path.initial is not None:
        first = sample(initial_name, path.initial, path).expand(first.shape)
    noise = path.draw_noise(1) if not path.dynamics.noise_size else None
    if noise is None:
        prior = steps_distribution(path, first)
        states = sample(steps_name, prior, path)
        if states.shape != prior.batch_shape + prior.event_shape:
            raise ValueError(
                f"{steps_name!r} was given shape {list(states.shape)}, but this grid needs "
                f"{list(prior.batch_shape + prior.event_shape)}. Use the same times, dt and t0."
            )
        noise = states.transpose(0, 1).unsqueeze(2)
    if not path.is_discrete:
        source = _replayed_guide(path)
        if source and (
            source.dynamics.noise_size != path.dynamics.noise_size
            or not torch.equal(source.grid.times, path.grid.times)
        ):
            raise ValueError(
                f"Under Pyro's own algorithms, the guide's path {path.name!r} needs the model's "
                "diffusion, dt and t0. Give it those, or use pyro_sde.inference.RenyiELBO."
            )
        draws = path.solve(
            first[:, None], noise, Proposal.following(source, path) if source else None
        )
        if source:
            weight = dist.Unit(draws["log_ratio"].sum(0)[:, 0])
            sample(f"{path.name}_girsanov", weight, path, obs=weight.sample())
        states = draws["state"][:, :, 0].transpose(0, 1)
    states = path.grid.collect(states, path.data.times.shape[1])
    z = states[..., : path.state_size]
    nothing = dist.Delta(z, event_dim=2, validate_args=False).mask(False)
    return torch.cat(
        [pyro.sample(path.name, nothing, obs=z, infer=marks(path)), states[..., path.state_size :]],
        -1,
    )


def marks(path: Path) -> dict[str, Any]:
    """The ``infer`` of a site of ``path`` that adds nothing to the log-density."""
    return {"pyro_sde": path, "_deterministic": True, "is_auxiliary": True}


def sample_emission(path: Path, emission: Emission, states: Tensor) -> Tensor:
    """Observe the emission's values or, on blank data, draw them."""
    shape = emission.values.shape
    series, steps = (path.grid.row >= 0).nonzero(as_tuple=True)
    times = path.grid.row[series, steps]

    def draw() -> Tensor:
        values = emission.sample(states[series, times], rows_at(path.inputs, series, steps))
        return torch.full_like(emission.values, torch.nan).index_put((series, times), values)

    def score(values: Tensor) -> Tensor:
        if emission.coordinates is not None and not path.data.is_blank:
            raise NotImplementedError(
                f"Pyro's own algorithms cannot make a path hit {emission.name!r}, which has no "
                "noise. Use an objective of pyro_sde.inference."
            )
        values = emission.cells if values is emission.values else values
        seen = ~values[series, times].isnan().all(-1)
        cells, step = (series[seen], times[seen]), rows_at(path.inputs, series[seen], steps[seen])
        with unvalidated():
            terms = emission.log_likelihood(
                emission.distribution(states[cells], step, values[cells]), values[cells]
            )
        return terms.new_zeros(shape[0]).index_add(0, cells[0], terms)

    distribution = Custom(draw, score, shape, 2, has_rsample=False)
    return sample(
        emission.name, distribution, path, None if path.data.is_blank else emission.values
    )
