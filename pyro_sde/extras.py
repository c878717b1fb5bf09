"""What a data set holds beside its measurements: covariates, events and censoring."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from .arrays import as_numbers, is_ragged, pad_values
from .clock import on_clock

if TYPE_CHECKING:
    from .series import TimeSeries


@dataclass(frozen=True)
class PerTime:
    """Marks a covariate, or one of a path's ``inputs``, as changing with time.

    Args:
        values: ``[series, time]`` or ``[series, time, ...]``, at the times of the data.
        use: Which value holds between two times: the ``"previous"`` one, as for a covariate, or
            the ``"next"``, as for an encoder's summary of the data to come.
    """

    values: Tensor
    use: Literal["previous", "next"] = "previous"


Covariates = dict[str, Tensor | PerTime]


def values_of(covariate: Tensor | PerTime) -> Tensor:
    return covariate.values if isinstance(covariate, PerTime) else covariate


def map_timed(covariates: Covariates, change: Callable[[Tensor], Tensor]) -> Covariates:
    return {
        name: PerTime(change(x.values), x.use) if isinstance(x, PerTime) else x
        for name, x in covariates.items()
    }


def per_row(given: Any, data: TimeSeries, argument: str) -> Tensor:
    """``[series, time, column]``, from an array with a row for each time of ``data``."""
    is_flat = not is_ragged(given) and np.ndim(given) == 2
    cells, lengths = pad_values(list(as_numbers(given, argument)) if is_flat else given, argument)
    if cells.shape[:2] != data.times.shape or (lengths < data.lengths).any():
        raise ValueError(
            f"{argument} has shape {tuple(cells.shape)}, but needs a row for each time of each "
            f"series: {tuple(data.times.shape)}."
        )
    return cells.masked_fill(~data.listed[..., None], torch.nan)


def check_covariate(name: str, given: Any, data: TimeSeries) -> Tensor | PerTime:
    """A missing value of one that changes is the value before it."""
    argument, is_timed = f"The covariate {name!r}", isinstance(given, PerTime)
    if is_timed:
        cells = per_row(given.values, data, argument)
        rows = torch.arange(cells.shape[1])[:, None] * ~cells.isnan()
        values = cells.gather(1, rows.cummax(1).values).squeeze(-1)
    else:
        values = as_numbers(given, argument)
        if values.shape[:1] != (len(data),):
            raise ValueError(
                f"{argument} has shape {tuple(values.shape)}, but needs a value for each of the "
                f"{len(data)} series. Mark one that changes with time as PerTime(values)."
            )
    values = values.to(torch.get_default_dtype())
    if not values.isfinite().all():
        series = data.ids[int((~values.isfinite()).nonzero()[0, 0])]
        raise ValueError(
            f"{argument} needs a finite value from the first time of series {series!r} on. Fill it "
            "in, or model it as a channel, which may have gaps."
        )
    return PerTime(values, given.use) if is_timed else values


def check_events(name: str, given: Any, data: TimeSeries) -> Tensor:
    """``[series, time]``, with each event in the last row of its time, and 0 for none."""
    amounts = per_row(given, data, f"The event {name!r}").squeeze(-1)
    if amounts.dim() != 2 or amounts.isinf().any():
        raise ValueError(f"The event {name!r} needs one finite amount, or 0 or NaN, for each time.")
    amounts = amounts.nan_to_num().to(torch.get_default_dtype())
    last = torch.searchsorted(data.times, data.times, right=True).minimum(data.lengths[:, None]) - 1
    counts = torch.zeros_like(amounts).scatter_add(1, last, (amounts != 0).to(amounts))
    if (counts > 1).any():
        i, j = (counts > 1).nonzero()[0].tolist()
        raise _twice(name, data, i, float(data.times[i, j]))
    return torch.zeros_like(amounts).scatter_add(1, last, amounts)


def _twice(name: str, data: TimeSeries, series: int, time: float) -> ValueError:
    return ValueError(
        f"Series {data.ids[series]!r} has the event {name!r} twice at time {data.show(time)}. Give "
        "it once, with the whole amount."
    )


def check_censoring(given: Any, data: TimeSeries) -> Tensor | None:
    sides = per_row(given, data, "censoring").nan_to_num()
    if sides.shape != data.values.shape or (sides != sides.sign()).any():
        raise ValueError(
            "censoring must be shaped like values, and hold -1 where the truth is below the value "
            "given, 1 where it is above, and 0 elsewhere."
        )
    return (sides * data.mask).to(torch.int8) if sides.any() else None


def insert_events(data: TimeSeries, name: str, times: Any, amounts: Any) -> dict[str, Any]:
    """The attributes of ``data`` that change when it gains these events, and rows for them."""
    times = on_clock(times, data.clock)
    columns = [
        [as_numbers(row, "times and amounts") for row in given]
        if is_ragged(given) or np.ndim(given) == 2
        else [as_numbers(given, "times and amounts")] * len(data)
        for given in (times, amounts)
    ]
    if any(len(column) != len(data) for column in columns):
        raise ValueError(f"times and amounts must be [event], or have {len(data)} rows of events.")
    sources, rows, added = [], [], []
    for i, (when, size) in enumerate(zip(*columns, strict=True)):
        when, own = when.reshape(-1), data.times[i, : data.lengths[i]]
        if (
            size.numel() not in (1, len(when))
            or not torch.cat([when, size.flatten()]).isfinite().all()
        ):
            raise ValueError("Each event needs a finite time and a finite amount.")
        merged, source = torch.cat([own, when[~when[:, None].eq(own).any(1)]]).sort(stable=True)
        positions = torch.searchsorted(merged, when, right=True) - 1
        if (counts := positions.bincount(minlength=1)).max() > 1:
            raise _twice(name, data, i, float(merged[counts.argmax()]))
        sources.append(source.masked_fill(source >= len(own), -1))
        rows.append(merged)
        added.append(torch.zeros_like(merged).index_put((positions,), size.reshape(-1)))
    pad = torch.nn.utils.rnn.pad_sequence
    source, series = pad(sources, True, -1), torch.arange(len(data))[:, None]
    held, new = source.cummax(1).values.clamp(min=0), source < 0
    events = {key: x[series, held].masked_fill(new, 0) for key, x in data.events.items()}
    amount, before = pad(added, True).to(data.values), events.get(name, torch.zeros(()))
    if (both := (amount != 0) & (before != 0)).any():
        i, j = both.nonzero()[0].tolist()
        raise _twice(name, data, i, float(rows[i][j]))
    return {
        "times": pad(rows, True, -torch.inf).cummax(1).values,
        "lengths": torch.tensor([len(row) for row in rows]),
        "values": data.values[series, held].masked_fill(new[..., None], torch.nan),
        "censoring": None if data.censoring is None else data.censoring[series, held],
        "covariates": map_timed(data.covariates, lambda x: x[series, held]),
        "events": events | {name: amount + before},
    }
