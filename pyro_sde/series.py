"""``TimeSeries``: a set of series, each with its own times, length and missing cells."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import extras
from .arrays import check_cells, pad_times, pad_values, per_series
from .clock import Clock, on_clock
from .engine import opaque
from .extras import Covariates, PerTime, map_timed
from .plate import SeriesPlate
from .scales import Scales

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@dataclass
class Derived:
    """What takes a while to work out from the data, and is wanted at every training step."""

    stamp: Hashable
    observed: Tensor | None = None
    grids: dict[Hashable, Any] = field(default_factory=dict)
    memories: dict[str, Any] = field(default_factory=dict)  # each grid's


class TimeSeries:
    """Series of measurements, with NaN for each missing cell.

    Args:
        times: ``[time]``, ``[series, time]``, or a list with one array for each series. Sorted
            numbers, dates or durations; a repeated time is a repeated measurement.
        values: ``[series, time, channel]``, or a list with one ``[time, channel]`` array for each
            series. ``[time]`` is one series of one channel.
        mask: Shaped like ``values``; false marks a cell as missing, whatever it holds.
        channels: A name for each channel.
        ids: A label for each series.
        covariates: By name, ``[series, ...]`` or a ``PerTime``.
        events: By name, amounts ``[series, time]``, with 0 or NaN for none; see ``with_events``.
        censoring: Shaped like ``values``: -1 where the truth is below the value, 1 where above.
        unit: In which dates or durations are counted; see ``Clock``.

    Attributes:
        times: ``[series, time]`` in float64. A short series repeats its last time.
        values: ``[series, time, channel]``. A short series is padded with NaN.
        lengths: ``[series]``.
        starts: ``[series]``, the time of each series' first observation or event.
        clock: What turned dates or durations into ``times``, if anything did.
        layout: How the table that these came from was read, if there was one.
        unread: Its columns or variables that were given no role.
        indices: ``[series]``, each series' position in the data set of ``population`` series
            that it was taken from. The plate gives these.
        stands_for: How many series a loss on these is scaled up to.
    """

    watched = ("derived",)  # by a snapshot, which cannot see a tensor's values change

    def __init__(
        self,
        times: Any,
        values: Any,
        *,
        mask: Any = None,
        channels: Sequence[Hashable] | None = None,
        ids: Sequence[Hashable] | None = None,
        covariates: Mapping[str, Any] | None = None,
        events: Mapping[str, Any] | None = None,
        censoring: Any = None,
        unit: str | None = None,
    ) -> None:
        cells, lengths = pad_values(values)
        self._set_axes(times, len(cells), cells.shape[-1], channels, ids, unit)
        if not torch.equal(lengths, self.lengths):
            i = int((lengths != self.lengths).nonzero()[0])
            raise ValueError(
                f"Series {self.ids[i]!r} has {self.lengths[i]} times but {lengths[i]} rows of "
                "values. values must be [series, time, channel], with one row for each time."
            )
        if mask is not None:
            kept, kept_lengths = pad_values(mask, "mask")
            if not torch.equal(kept_lengths, lengths) or kept.shape[-1] not in (1, cells.shape[-1]):
                raise ValueError(
                    f"mask has shape {tuple(kept.shape)}; give it that of values, "
                    f"{tuple(cells.shape)}."
                )
            cells = cells.masked_fill(kept == 0, torch.nan)
        self.values = cells.to(torch.get_default_dtype())
        if self.values.isinf().any():
            i, j, k = self.values.isinf().nonzero()[0].tolist()
            raise ValueError(
                f"values must be finite in {self.values.dtype}, but series {self.ids[i]!r} has "
                f"{cells[i, j, k]} in channel {self.channels[k]!r} at time "
                f"{self.show(self.times[i, j])}. Use NaN for a missing value."
            )
        _check_precision(cells, self)
        self.events = {k: extras.check_events(k, x, self) for k, x in (events or {}).items()}
        if not (has_rows := (self.observed | self.eventful).any(1)).all():
            raise ValueError(
                f"values of series {self.ids[int(has_rows.int().argmin())]!r} are all missing. "
                "Remove that empty series; to simulate, use TimeSeries.unobserved(times)."
            )
        self.censoring = None if censoring is None else extras.check_censoring(censoring, self)
        self._summarise(covariates)

    def _set_axes(
        self,
        times: Any,
        series: int | None,
        width: int,
        channels: Sequence[Hashable] | None,
        ids: Sequence[Hashable] | None,
        unit: str | None,
    ) -> None:
        self.clock = Clock.of(times, unit)
        self.times, self.lengths = pad_times(
            self.clock.numbers(times) if self.clock else times, series
        )
        check_cells(len(self), self.times.shape[1], width)
        self.channels = _labels(channels, width, "channels")
        self.ids = _labels(ids, len(self), "ids")
        self.indices, self.population = torch.arange(len(self)), len(self)
        self.stands_for, self.is_blank = len(self), False
        self.covariates: Covariates = {}
        self.layout: dict[str, Any] = {}
        self.unread: tuple[Hashable, ...] = ()
        self._derived = Derived(())

    def _summarise(self, covariates: Mapping[str, Any] | None) -> None:
        for name, given in (covariates or {}).items():
            self.covariates[name] = extras.check_covariate(name, given, self)
        begun = self.listed if self.is_blank else self.observed | self.eventful
        self.starts = self.times.masked_fill(~begun, torch.inf).amin(1)
        sizes = {name: amounts[amounts != 0] for name, amounts in self.events.items()} | {
            name: x.values[self.listed] if isinstance(x, PerTime) else x
            for name, x in self.covariates.items()
        }
        self.scales = Scales.of(self.times, self.values, sizes)

    @classmethod
    def unobserved(
        cls,
        times: Any,
        channels: int | Sequence[Hashable] = 1,
        series: int | None = None,
        *,
        covariates: Mapping[str, Any] | None = None,
        unit: str | None = None,
    ) -> TimeSeries:
        """Series with times but no values, on which a model simulates."""
        data = cls.__new__(cls)
        names = range(channels) if isinstance(channels, int) else channels
        data._set_axes(times, series, len(names), names, None, unit)
        data.values = torch.full((*data.times.shape, len(names)), torch.nan)
        data.is_blank, data.events, data.censoring = True, {}, None
        data._summarise(covariates)
        return data

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        time: Hashable,
        series: Hashable | None = None,
        channels: Sequence[Hashable] | None = None,
        **layout: Any,
    ) -> TimeSeries:
        """Read a wide or long table whose rows are in any order; see ``Layout``."""
        from .tables import Layout, from_frame

        return from_frame(frame, Layout(time, series, channels, **layout))

    @classmethod
    def from_xarray(
        cls,
        source: xr.Dataset | xr.DataArray,
        time: Hashable = "time",
        series: Hashable | None = None,
        channels: Sequence[Hashable] | None = None,
        **layout: Any,
    ) -> TimeSeries:
        """As ``from_frame``. Channels are a dataset's variables, or an array's third dimension."""
        from .tables import Layout, from_xarray

        return from_xarray(source, Layout(time, series, channels, **layout))

    def with_events(self, name: str, times: Any, amounts: Any = 1.0) -> TimeSeries:
        """A copy with more events, at any times.

        ``times`` and ``amounts`` are ``[event]``, or have one array for each series.
        """
        changed = self.replace(**extras.insert_events(self, name, times, amounts))
        changed._summarise(None)
        return changed

    def rescaled(self) -> TimeSeries:
        """A copy whose ``scales`` are its own, and not those of the data it was taken from."""
        own = self[:]
        own._summarise(None)
        # The step of a Markov process must still divide the gaps of the other series.
        return own.replace(scales=own.scales._replace(smallest_gap=self.scales.smallest_gap))

    def ahead(self, count: int, step: float | None = None) -> Any:
        """``[series, count]``: times after each series' last observation, ``step`` apart.

        By default that is the median gap, and dates that skip weekends go on doing so.
        """
        if not 1 <= count <= 1_000_000 or not (step is None or 0 < step < torch.inf):
            raise ValueError("count must be from 1 to 1,000,000, and step a positive number.")
        last = self.ends
        times = last[:, None] + (step or self.scales.typical_gap) * torch.arange(1, count + 1).to(
            last
        )
        if self.clock is None:
            return times
        working = None if step else self.clock.working_days(self.times, last, count)
        return self.clock.moments(times) if working is None else working

    def time_of(self, count: Tensor) -> Tensor:
        """``[series]``: the time of each series' observation number ``count``, from 1."""
        rows = (self.observed.cumsum(1) < count[:, None]).sum(1, keepdim=True)
        return self.times.gather(1, rows.minimum(self.lengths[:, None] - 1))[:, 0]

    def as_times(self, times: Any) -> Any:
        """Dates or durations as the numbers that ``self.times`` would hold."""
        return on_clock(times, self.clock)

    def show(self, time: Tensor | float) -> str:
        """One of ``self.times``, as the user gave it."""
        return f"{time:g}" if self.clock is None else str(self.clock.moments(float(time)).item())

    def __len__(self) -> int:
        return len(self.times)

    def __repr__(self) -> str:
        events = "".join(f", {int(x.count_nonzero())} {k!r} events" for k, x in self.events.items())
        return (
            f"TimeSeries({len(self)} series, up to {self.times.shape[1]} times, "
            f"{len(self.channels)} channels, {int(self.mask.sum())} observed cells{events})"
        )

    @property
    def mask(self) -> Tensor:
        """``[series, time, channel]``: which cells were observed."""
        return ~self.values.isnan()

    @property
    def derived(self) -> Derived:
        """Forgotten if the times or values are changed, even in place."""
        stamp = tuple((id(x), x.is_inference() or x._version) for x in (self.times, self.values))
        if stamp != self._derived.stamp:
            self._derived = Derived(stamp)
        return self._derived

    @property
    def observed(self) -> Tensor:
        """``[series, time]``: where any channel was observed."""
        if (derived := self.derived).observed is None:
            derived.observed = self.values.isnan().view(torch.uint8).amin(-1) == 0  # any() is slow
        return derived.observed

    @property
    def ends(self) -> Tensor:
        """``[series]``: the time of each series' last observation, or without one, its start."""
        return self.times.where(self.observed, self.starts[:, None]).amax(1)

    @property
    def eventful(self) -> Tensor:
        """``[series, time]``: where any event happens."""
        nowhere = torch.zeros_like(self.times, dtype=torch.bool)
        return torch.stack([nowhere, *(x != 0 for x in self.events.values())]).any(0)

    @property
    def has_timed_extras(self) -> bool:
        """Whether rows without measurements can matter, for their events or covariates."""
        return bool(self.events) or any(isinstance(x, PerTime) for x in self.covariates.values())

    @property
    def listed(self) -> Tensor:
        """``[series, time]``: false on the padding of short series."""
        return torch.arange(self.times.shape[1]) < self.lengths[:, None]

    def replace(self, **changes: Any) -> TimeSeries:
        """A copy with some attributes changed, unchecked."""
        changed = copy.copy(self)
        vars(changed).update(changes, _derived=Derived(()))
        return changed

    def plate(self) -> SeriesPlate:
        """The ``pyro.plate`` over series, which scales a minibatch up to what it stands for."""
        return SeriesPlate(self.population, self.indices, self.stands_for / len(self))

    def blank(self) -> TimeSeries:
        """The same series with no values, on which a model simulates."""
        return self.replace(
            values=torch.full_like(self.values, torch.nan), censoring=None, is_blank=True
        )

    def minibatch(self, index: Any) -> TimeSeries:
        """Some of the series, standing in for all of them in a loss."""
        return self._select(index, self.stands_for)

    def _select(self, index: Any, stands_for: int | None) -> TimeSeries:
        index = torch.arange(len(self))[index].reshape(-1)
        if not len(index):
            raise ValueError("index selects no series; choose at least one.")
        chosen = self.replace(
            times=self.times[index],
            values=self.values[index],
            censoring=None if self.censoring is None else self.censoring[index],
            events={name: x[index] for name, x in self.events.items()},
            covariates={
                name: PerTime(x.values[index], x.use) if isinstance(x, PerTime) else x[index]
                for name, x in self.covariates.items()
            },
            lengths=self.lengths[index],
            starts=self.starts[index],
            indices=self.indices[index],
            stands_for=stands_for or len(index),
            ids=tuple(self.ids[i] for i in index.tolist()),
        )
        return chosen._trimmed()

    def room_for(self, counts: Tensor) -> int:
        """The largest. Where they differ, a minibatch rounds it up, to share shapes with others."""
        return _largest(counts, self.stands_for > len(self))

    def _trimmed(self) -> TimeSeries:
        """Without the rows that no series needs."""
        rows = self.room_for(self.lengths)
        return self.replace(
            times=self.times[:, :rows].contiguous(),
            values=self.values[:, :rows],
            censoring=None if self.censoring is None else self.censoring[:, :rows],
            events={name: x[:, :rows] for name, x in self.events.items()},
            covariates=map_timed(self.covariates, lambda x: x[:, :rows]),
        )

    def minibatches(self, size: int) -> Iterator[TimeSeries]:
        """One pass over the series in random order."""
        if size < 1:
            raise ValueError(f"The minibatch size must be at least 1, not {size}.")
        return (self.minibatch(index) for index in torch.randperm(len(self)).split(size))

    def __getitem__(self, index: Any) -> TimeSeries:
        """Some of the series, as a data set of their own."""
        return self._select(index, None)

    def until(self, origin: Any, keep_times: bool = False) -> TimeSeries:
        """The data known at time ``origin``: a number, or one for each series.

        With ``keep_times``, later rows stay, with their covariates and events but no values.
        """
        origin = per_series(self.as_times(origin), len(self), "origin")
        past = self.listed & (self.times <= origin[:, None])
        known = self.observed & past
        if not (has_begun := (known | self.eventful & past).any(1)).all():
            i = int(has_begun.int().argmin())
            raise ValueError(
                f"Series {self.ids[i]!r} has no observation up to the origin "
                f"{self.show(origin[i])}. Choose a later origin, or leave that series out."
            )
        cut = self.replace(values=self.values.masked_fill(~known[..., None], torch.nan))
        if keep_times:
            return cut
        positions = torch.arange(self.times.shape[1])
        last = ((past if self.has_timed_extras else known) * positions).amax(1, keepdim=True)
        return cut.replace(
            times=self.times.gather(1, positions.minimum(last)),
            events={name: x * past for name, x in self.events.items()},
            lengths=last[:, 0] + 1,
        )._trimmed()


@opaque
def _largest(counts: Tensor, rounds: bool) -> int:
    found = int(counts.max().clamp(1, 2**62))
    unit = 1 << max(0, found.bit_length() - 4) if rounds and counts.min() < found else 1
    return -(-found // unit) * unit


def _check_precision(cells: Tensor, data: TimeSeries) -> None:
    """Refuse a channel whose movements rounding would swamp, unless they are rounding too."""
    rounding, changes = (
        x.square().nanmean((0, 1)).sqrt() for x in (cells - data.values, cells.diff(dim=1))
    )
    if (
        lost := (rounding > 0.05 * changes) & (changes > 1e-11 * cells.abs().nanmean((0, 1)))
    ).any():
        raise ValueError(
            f"Channel {data.channels[int(lost.int().argmax())]!r} changes too little, beside its "
            f"size, for {data.values.dtype}. Subtract a baseline from it, or first call "
            "torch.set_default_dtype(torch.float64)."
        )


def _labels(labels: Sequence[Hashable] | None, count: int, argument: str) -> tuple[Hashable, ...]:
    if labels is None:
        return tuple(range(count))
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(labels) != count or len(set(labels)) != count:
        raise ValueError(f"{argument} must hold {count} different labels, but is {labels}.")
    return tuple(labels)
