"""``TimeSeries``: a set of series, each with its own times, length and missing cells."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import pad_times, pad_values, per_series
from .plate import SeriesPlate

if TYPE_CHECKING:
    import pandas as pd


class Scales(NamedTuple):
    """Summaries of a whole data set. Its subsets keep them, and a fit freezes them."""

    typical_gap: float
    smallest_gap: float  # or where all gaps are whole numbers, their greatest common divisor
    mean: Tensor  # [channel]
    spread: Tensor  # [channel]
    step: float  # the solver's, unless a model gives its own
    refinement: int = 1  # what every solver step is divided by

    @classmethod
    def of(cls, times: Tensor, values: Tensor) -> Scales:
        gaps = times.diff()
        gaps = gaps[gaps > 0] if (gaps > 0).any() else gaps.new_ones(1)
        cells = values.flatten(0, 1).double()
        mean = cells.nanmean(0).nan_to_num()
        spread = (cells - mean).square().nanmean(0).sqrt().nan_to_num()
        # A channel is constant if it varies by no more than rounding, or by next to nothing beside
        # both its own size and the other channels. Scaling that up would make a signal of it.
        constant = spread <= torch.finfo(values.dtype).eps * mean.abs()
        constant |= (spread < 1e-3 * mean.abs()) & (spread < 1e-9 * spread.max())
        others = spread[~constant].median() if not constant.all() else (mean == 0) * 100.0
        spread = torch.where(constant, 1e-2 * mean.abs().maximum(others), spread)
        # Bursts of close times must not force tiny steps across the long gaps between them.
        step = float(max(gaps.median() / 4, gaps.mean() / 16))
        smallest = np.gcd.reduce(gaps.long().numpy()) if (gaps % 1 == 0).all() else gaps.min()
        return cls(float(gaps.median()), float(smallest), mean.to(values), spread.to(values), step)


class TimeSeries:
    """Series of measurements, with NaN for each missing cell.

    Args:
        times: ``[time]``, ``[series, time]``, or a list with one array for each series. Sorted; a
            repeated time is a repeated measurement.
        values: ``[series, time, channel]``, or a list with one ``[time, channel]`` array for each
            series. ``[time]`` is one series of one channel.
        mask: Shaped like ``values``; false marks a cell as missing, whatever it holds.
        channels: A name for each channel.
        ids: A label for each series.

    Attributes:
        times: ``[series, time]`` in float64. A short series repeats its last time.
        values: ``[series, time, channel]``. A short series is padded with NaN.
        lengths: ``[series]``.
        starts: ``[series]``, the time of each series' first observation.
        indices: ``[series]``, each series' position in the data set of ``population`` series
            that it was taken from. The plate gives these.
        stands_for: How many series a loss on these is scaled up to.
    """

    def __init__(
        self,
        times: Any,
        values: Any,
        *,
        mask: Any = None,
        channels: Sequence[Hashable] | None = None,
        ids: Sequence[Hashable] | None = None,
    ) -> None:
        cells, lengths = pad_values(values)
        self._set_axes(*pad_times(times, len(cells)), cells.shape[-1], channels, ids)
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
                f"{cells[i, j, k]} in channel {self.channels[k]!r} at time {self.times[i, j]:g}. "
                "Use NaN for a missing value."
            )
        observed = self.observed
        if not observed.any(1).all():
            raise ValueError(
                f"values of series {self.ids[int(observed.any(1).int().argmin())]!r} are all "
                "missing. Remove that empty series; to simulate, use TimeSeries.unobserved(times)."
            )
        self.starts = self.times.masked_fill(~observed, torch.inf).amin(1)
        self.scales = Scales.of(self.times, self.values)

    def _set_axes(
        self,
        times: Tensor,
        lengths: Tensor,
        width: int,
        channels: Sequence[Hashable] | None,
        ids: Sequence[Hashable] | None,
    ) -> None:
        self.times, self.lengths = times, lengths
        self.channels = _labels(channels, width, "channels")
        self.ids = _labels(ids, len(times), "ids")
        self.indices, self.population = torch.arange(len(times)), len(times)
        self.stands_for, self.is_blank = len(times), False
        self.grids: dict[Hashable, Any] = {}  # solver grids, which take a while to lay out

    @classmethod
    def unobserved(
        cls, times: Any, channels: int | Sequence[Hashable] = 1, series: int | None = None
    ) -> TimeSeries:
        """Series with times but no values, on which a model simulates."""
        data = cls.__new__(cls)
        names = range(channels) if isinstance(channels, int) else channels
        data._set_axes(*pad_times(times, series), len(names), names, None)
        data.values = torch.full((*data.times.shape, len(names)), torch.nan)
        data.starts, data.scales = data.times[:, 0], Scales.of(data.times, data.values)
        data.is_blank = True
        return data

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        time: Hashable,
        series: Hashable | None = None,
        channels: Sequence[Hashable] | None = None,
    ) -> TimeSeries:
        """Read a table with one row for each series and time, in any order.

        Args:
            frame: The table.
            time: The column of times.
            series: The column of series labels, if there is more than one series.
            channels: The measured columns; by default all the others.
        """
        from .tables import from_frame

        return from_frame(frame, time, series, channels)

    def __len__(self) -> int:
        return len(self.times)

    def __repr__(self) -> str:
        return (
            f"TimeSeries({len(self)} series, up to {self.times.shape[1]} times, "
            f"{len(self.channels)} channels, {int(self.mask.sum())} observed cells)"
        )

    @property
    def mask(self) -> Tensor:
        """``[series, time, channel]``: which cells were observed."""
        return ~self.values.isnan()

    @property
    def observed(self) -> Tensor:
        """``[series, time]``: where any channel was observed."""
        return self.mask.any(-1)

    @property
    def listed(self) -> Tensor:
        """``[series, time]``: false on the padding of short series."""
        return torch.arange(self.times.shape[1]) < self.lengths[:, None]

    def replace(self, **changes: Any) -> TimeSeries:
        """A copy with some attributes changed, unchecked."""
        changed = copy.copy(self)
        vars(changed).update(changes, grids={})
        return changed

    def plate(self) -> SeriesPlate:
        """The ``pyro.plate`` over series, which scales a minibatch up to what it stands for."""
        return SeriesPlate(self.population, self.indices, self.stands_for / len(self))

    def blank(self) -> TimeSeries:
        """The same series with no values, on which a model simulates."""
        return self.replace(values=torch.full_like(self.values, torch.nan), is_blank=True)

    def minibatch(self, index: Any) -> TimeSeries:
        """Some of the series, standing in for all of them in a loss."""
        index = torch.arange(len(self))[index].reshape(-1)
        if not len(index):
            raise ValueError("index selects no series; choose at least one.")
        longest = int(self.lengths[index].max())
        return self.replace(
            times=self.times[index, :longest],
            values=self.values[index, :longest],
            lengths=self.lengths[index],
            starts=self.starts[index],
            indices=self.indices[index],
            ids=tuple(self.ids[i] for i in index.tolist()),
        )

    def minibatches(self, size: int) -> Iterator[TimeSeries]:
        """One pass over the series in random order."""
        if size < 1:
            raise ValueError(f"The minibatch size must be at least 1, not {size}.")
        return (self.minibatch(index) for index in torch.randperm(len(self)).split(size))

    def __getitem__(self, index: Any) -> TimeSeries:
        """Some of the series, as a data set of their own."""
        part = self.minibatch(index)
        return part.replace(stands_for=len(part))

    def until(self, origin: Any, keep_times: bool = False) -> TimeSeries:
        """The data known at time ``origin``: a number, or one for each series.

        With ``keep_times``, later rows stay, without their values.
        """
        origin = per_series(origin, len(self), "origin")
        known = self.observed & (self.times <= origin[:, None])
        if not known.any(1).all():
            i = int(known.any(1).int().argmin())
            raise ValueError(
                f"Series {self.ids[i]!r} has no observation up to the origin {origin[i]:g}. "
                "Choose a later origin, or leave that series out."
            )
        if keep_times:
            return self.replace(values=self.values.masked_fill(~known[..., None], torch.nan))
        positions = torch.arange(self.times.shape[1])
        last = (known * positions).amax(1, keepdim=True)
        positions = positions[: int(last.max()) + 1]
        return self.replace(
            times=self.times.gather(1, positions.minimum(last)),
            values=self.values[:, positions].masked_fill((positions > last)[..., None], torch.nan),
            lengths=last[:, 0] + 1,
        )


def _labels(labels: Sequence[Hashable] | None, count: int, argument: str) -> tuple[Hashable, ...]:
    if labels is None:
        return tuple(range(count))
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(labels) != count or len(set(labels)) != count:
        raise ValueError(f"{argument} must hold {count} different labels, but is {labels}.")
    return tuple(labels)
