"""The distribution of some channels given the state, with missing cells left out exactly."""

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import pyro
import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, constraints, transform_to

from .censoring import log_beyond
from .engine import Tensors
from .inputs import Bound
from .laws import LOG_ROOT_TWO_PI, Law, cholesky, solve_lower, unvalidated, unwrap
from .probe import Probe
from .series import TimeSeries

if TYPE_CHECKING:
    from .dynamics import Dynamics


def _columns(channels: Hashable | Sequence[Hashable] | slice | None, data: TimeSeries) -> list[int]:
    every = list(range(len(data.channels)))
    if channels is None or isinstance(channels, slice):
        return every[channels or slice(None)]
    wanted = [channels] if isinstance(channels, str | int) else list(channels)  # type: ignore[call-overload]
    known = [name in data.channels or name in every for name in wanted]
    if not wanted or not all(known):
        raise ValueError(f"channels={channels!r} must name or number some of {data.channels}.")
    return [data.channels.index(name) if name in data.channels else int(name) for name in wanted]


class Emission:
    """One ``observe`` site.

    Attributes:
        values: ``[series, time, channel]``, for this site's channels.
        cells: What the likelihood reads: ``values``, and if any is censored, then their sides.
        coordinates: For an emission without noise, which coordinate of the state each channel is.
    """

    def __init__(
        self,
        name: str,
        function: Bound,
        data: TimeSeries,
        channels: Hashable | Sequence[Hashable] | slice | None,
        dynamics: "Dynamics",
    ) -> None:
        self.name, self.function, self.dynamics, probe = name, function, dynamics, dynamics.probe
        columns = _columns(channels, data)
        self.channels = tuple(data.channels[i] for i in columns)
        self.values = (data.values if channels is None else data.values[..., columns]).to(probe.z)
        self.cells, self.highest_limit = self.values, 0
        if data.censoring is not None and (sides := data.censoring[..., columns]).any():
            self.cells = torch.cat([self.values, sides + 0 * self.values], -1)
            self.highest_limit = int((self.values * sides.abs()).nan_to_num().max())
        found = probe(function)
        if not isinstance(found, Distribution):
            raise TypeError(
                f"{function.what} must give a distribution, not {type(found).__name__}; for "
                "instance dist.Normal(z, 0.1)."
            )
        found, width = unwrap(found), len(columns)
        shape = tuple(found.batch_shape + found.event_shape)
        self.is_joint = bool(found.event_shape)
        self.is_scalar = width == 1 and shape == (probe.rows,)
        if not self.is_scalar and shape not in ((probe.rows, width), (width,), ()):
            wanted = f"a distribution over [batch, channel] with {width} channels (see channels=)"
            raise probe.refuse_shape(function, shape, wanted)
        self.coordinates = None
        if isinstance(found, pyro.distributions.Delta):
            self.coordinates = self._coordinates(found.v, probe.z)
        with torch.no_grad(), unvalidated():
            self._check_values(found, data)
            self._check_censoring(found)
            self.filler = self._filler(found, probe)
            fits = self._log_density(found, self.filler.expand(probe.rows, -1))
        # Where nothing was observed, the emission is evaluated at these and then masked. Its slope
        # must be finite there, since zero times infinity would still make the gradient NaN.
        self.safe_state = probe.z[fits.isfinite().all(-1).int().flip(0).argmax().neg() - 1]
        probe.check_rowwise(
            function,
            lambda d, z: self._log_density(unwrap(d), self.filler.expand(len(z), -1)),
            found,
            least=1.0,
        )

    def _coordinates(self, point: Tensor, z: Tensor) -> list[int]:
        same = (self.as_channels(point, len(z))[:, :, None] == z[:, None]).all(0)
        if not same.any(1).all():
            raise ValueError(
                f"The Delta of {self.name!r} must be of coordinates of the state, as in "
                "Delta(z[..., :1]). Make the observed quantity a coordinate, or allow noise."
            )
        return same.int().argmax(1).tolist()

    def _check_censoring(self, found: Distribution) -> None:
        if self.cells is self.values:
            return
        limit = self.values.new_ones(())
        try:
            if self.is_joint or self.coordinates is not None:
                raise NotImplementedError
            log_beyond(found, limit, limit, self.highest_limit)
        except NotImplementedError:
            raise ValueError(
                f"Some values of {self.name!r} are censored, but a {type(found).__name__} has no "
                "tail probability here. Use a Normal, LogNormal, StudentT or count distribution, "
                "or one with a cdf."
            ) from None

    def _filler(self, found: Distribution, probe: Probe) -> Tensor:
        """``[channel]``, values that the distribution can produce."""
        shape = (probe.rows,) if self.is_scalar else (probe.rows, len(self.channels))
        if not isinstance(found, dist.Normal):
            cells = self.values.flatten(0, 1)
            if self.is_joint and len(whole := cells[~cells.isnan().any(-1)]):
                return whole[0]
            if (
                least := cells.nan_to_num(torch.inf).amin(0)
            ).isfinite().all() and not self.is_joint:
                return least
        try:
            filler = transform_to(found.support)(probe.z.new_zeros(shape))
        except NotImplementedError:  # discrete, or unknown
            filler = torch.as_tensor(getattr(found.support, "lower_bound", 0))
        return filler.to(probe.z).expand(shape)[0].reshape(-1).clone()

    def _check_values(self, found: Distribution, data: TimeSeries) -> None:
        support = found.support
        if support is constraints.real or isinstance(found, dist.MultivariateNormal):
            return
        missing = self.values.isnan()
        if self.is_joint and (missing.any(-1) & ~missing.all(-1)).any():
            raise ValueError(
                f"Some rows of {self.name!r} are partly missing, which a {type(found).__name__} "
                "cannot describe. Mark those rows as wholly missing, or observe channels "
                "separately."
            )
        if support is None or constraints.is_dependent(support):
            return
        if _moves(support):  # so only the kind of number can be checked here
            support = constraints.nonnegative_integer if support.is_discrete else constraints.real
        possible = support.check(self.values)
        outside = ~(possible if possible.dim() == 3 else possible[..., None]) & ~missing
        if outside.any():
            i, j, k = outside.nonzero()[0].tolist()
            raise ValueError(
                f"Series {data.ids[i]!r} has {self.values[i, j, k]:g} in channel "
                f"{self.channels[k]!r} at time {data.show(data.times[i, j])}, which the "
                f"{type(found).__name__} of {self.name!r} cannot produce. Choose another "
                "distribution, or mark the value missing with NaN."
            )

    def distribution(self, z: Tensor, step: Tensors, values: Tensor | None = None) -> Distribution:
        """With ``values`` ``[row, channel]``, it means nothing in rows where all are missing."""
        z, step = self.dynamics.unpack(z, step)
        if values is not None:
            z = torch.where(values.isnan().all(-1, True), self.safe_state, z)
        return unwrap(self.function(z, step, at_end=True))

    def as_channels(self, values: Tensor, rows: int) -> Tensor:
        """A draw or a moment of ``distribution``, as ``[row, channel]``."""
        values = values.unsqueeze(-1) if self.is_scalar else values
        return values.expand(rows, len(self.channels))

    def draw(self, z: Tensor, step: Tensors, noise: Tensor) -> Tensor:
        """``[row, channel]``: from standard normal ``noise`` where it can be, which compiles."""
        found, shape = self.distribution(z, step), (noise[:, 0] if self.is_scalar else noise).shape
        if found.has_rsample and not self.is_scalar and (law := Law.of(found, shape)).exact:
            return law.at(noise)
        found = found.expand(shape[:1] if self.is_joint else shape)
        return self.as_channels(
            found.rsample() if found.has_rsample else found.sample(), len(z)
        ).to(z)

    def sample(self, z: Tensor, step: Tensors) -> Tensor:
        """``[row, channel]``, with NaN for a state that gives no valid distribution."""
        if (drawn := self.dynamics.drawn(z)) is not None and not drawn.isnan().all():
            return drawn
        z, step = self.dynamics.unpack(z, step)
        usable = (z * 0).sum(-1) == 0
        with unvalidated():
            distribution = self.distribution(z, step)
            for valid in _conditions(distribution):
                usable = usable & self.as_channels(valid, len(z)).all(-1)
            if usable.all():
                shape = (
                    (len(z),) if self.is_scalar or self.is_joint else (len(z), len(self.channels))
                )
                return self.as_channels(distribution.expand(shape).sample(), len(z)).to(z)
        found = z.new_full((len(z), len(self.channels)), torch.nan)
        if usable.any():
            found[usable] = self.sample(z[usable], {key: x[usable] for key, x in step.items()})
        return found

    def uncensored(self, cells: Tensor) -> Tensor:
        """``[..., channel]``: the values among ``cells``, with NaN in place of limits."""
        if cells.shape[-1] == len(self.channels):
            return cells
        values, sides = cells.chunk(2, -1)
        return torch.where(sides == 0, values, torch.nan)

    def log_likelihood(self, distribution: Distribution, cells: Tensor) -> Tensor:
        """``[row]``, for rows of ``cells``. A step's own weight holds that of exact values."""
        values = self.uncensored(cells)
        missing = values.isnan()
        filled = torch.where(missing, self.filler, values)
        if isinstance(distribution, dist.MultivariateNormal):
            return _marginal_normal(distribution, filled, missing)
        missing = missing[:, :1] if self.is_joint else missing
        terms = torch.where(missing, 0, self._log_density(distribution, filled))
        if values is not cells:
            limits, sides = cells.chunk(2, -1)
            is_limit = sides.abs() == 1
            parts = torch.where(is_limit, limits, self.filler), torch.where(is_limit, sides, 1)
            limits, sides = (x[:, 0] if self.is_scalar else x for x in parts)
            tails = log_beyond(distribution, limits, sides, self.highest_limit)
            terms = torch.where(is_limit, self.as_channels(tails, len(cells)), terms)
        return terms.sum(-1)

    def _log_density(self, distribution: Distribution, values: Tensor) -> Tensor:
        if self.coordinates is not None:
            return torch.zeros_like(values)
        values = values[:, 0] if self.is_scalar else values
        log_prob = distribution.log_prob(values).to(values.dtype)
        for possible in _conditions(distribution, values):
            log_prob = torch.where(possible, log_prob, -torch.inf)
        return log_prob.unsqueeze(-1) if self.is_scalar or self.is_joint else log_prob


def _moves(constraint: constraints.Constraint) -> bool:
    """Whether a constraint's bounds are tensors, and so may depend on the state."""
    parts = vars(constraint).values()
    return any(
        _moves(x) if isinstance(x, constraints.Constraint) else isinstance(x, Tensor) for x in parts
    )


def _conditions(distribution: Distribution, values: Tensor | None = None) -> Iterator[Tensor]:
    """What torch's validation would check: without it, a negative rate has a finite density."""
    if isinstance(distribution, dist.Normal | dist.MultivariateNormal):
        return
    for name, constraint in distribution.arg_constraints.items():
        is_bounded = hasattr(constraint, "lower_bound") and not distribution.event_shape
        if (
            is_bounded
            and not constraint.is_discrete
            and isinstance(vars(distribution).get(name), Tensor)
        ):
            yield constraint.check(vars(distribution)[name])
    support = distribution.support
    if (
        values is not None
        and support is not None
        and hasattr(support, "lower_bound")
        and _moves(support)
    ):
        yield support.check(values)


def _marginal_normal(normal: dist.MultivariateNormal, values: Tensor, missing: Tensor) -> Tensor:
    """Missing coordinates are made independent standard normals at 0, and then not counted."""
    either = missing.unsqueeze(-1) | missing.unsqueeze(-2)
    identity = torch.eye(values.shape[-1], dtype=values.dtype)
    factor = cholesky(torch.where(either, identity, normal.covariance_matrix))
    white = solve_lower(factor, torch.where(missing, 0, values - normal.loc))
    terms = 0.5 * white**2 + factor.diagonal(dim1=-2, dim2=-1).log() + LOG_ROOT_TWO_PI
    return -torch.where(missing, 0, terms).sum(-1)
