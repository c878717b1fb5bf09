"""Turn what users pass as times and values into checked, padded tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import limits


def as_numbers(array: Any, argument: str) -> Tensor:
    """A float64 copy of ``array``."""
    if isinstance(array, Tensor):
        return array.detach().to("cpu", torch.float64, copy=True)
    try:
        if np.asarray(array).dtype.kind in "mM":
            raise TypeError("found dates")
        return torch.tensor(np.ma.filled(np.ma.array(array, dtype=np.float64), np.nan).copy())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument} must be a rectangular array of numbers: {error}.") from error


def is_ragged(array: Any) -> bool:
    """Whether ``array`` is a list with one array for each series."""
    return isinstance(array, list | tuple) and len(array) > 0 and np.ndim(array[0]) > 0


def check_cells(series: int, longest: int, channels: int = 1) -> None:
    limits.CELLS.check(
        series * longest * channels,
        f"{series:,} series of up to {longest:,} times and {channels:,} channels take",
        "Use fewer series at once, or cut the longest into pieces.",
    )


def pad_times(
    times: Any, series: int | None = None, argument: str = "times"
) -> tuple[Tensor, Tensor]:
    """``[series, time]`` with each row's last time repeated, and each row's length."""
    if is_ragged(times):
        rows = [as_numbers(row, argument) for row in times]
    else:
        table = as_numbers(times, argument)
        check_cells(series or 1, table.numel() if table.dim() < 2 else 1)
        rows = list(table) if table.dim() > 1 else [table.reshape(-1)] * (series or 1)
    if any(row.dim() != 1 for row in rows) or len(rows) != (series or len(rows) or 1):
        raise ValueError(
            f"{argument} must be [time], or hold one row of times for each of the "
            f"{series or 'one or more'} series; got {len(rows)} rows."
        )
    lengths = torch.tensor([len(row) for row in rows])
    if not lengths.all():
        raise ValueError(
            f"{argument} of series {int(lengths.argmin())} is empty; remove that series."
        )
    check_cells(len(rows), int(lengths.max()))
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    padded = padded.gather(1, torch.arange(padded.shape[1]).minimum(lengths[:, None] - 1))
    if not padded.isfinite().all():
        i, j = (~padded.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"{argument} must be finite, but series {i} has {padded[i, j]} at position {j}. Drop "
            "that row; series of different lengths can be given as a list of arrays."
        )
    if (padded.diff() < 0).any():
        i, j = (padded.diff() < 0).nonzero()[0].tolist()
        raise ValueError(
            f"{argument} must be sorted, but series {i} goes from {padded[i, j]:g} to "
            f"{padded[i, j + 1]:g} at position {j + 1}. Sort the rows by time."
        )
    return padded, lengths


def pad_values(values: Any, argument: str = "values") -> tuple[Tensor, Tensor]:
    """``[series, time, channel]`` padded with NaN, and each series' length."""
    if is_ragged(values):
        rows = [as_numbers(row, argument) for row in values]
        rows = [row[:, None] if row.dim() == 1 else row for row in rows]
    else:
        table = as_numbers(values, argument)
        if table.dim() not in (1, 3) or not len(table):
            raise ValueError(
                f"{argument} must be [series, time, channel], but has shape {tuple(table.shape)}. "
                f"Use {argument}[None] for one series, or {argument}[..., None] for one channel."
            )
        rows = list(table) if table.dim() == 3 else [table[:, None]]
    shapes = {tuple(row.shape[1:]) for row in rows}
    if len(shapes) > 1 or rows[0].dim() != 2:
        raise ValueError(
            f"Each series of {argument} must be [time, channel] with the same channels, but their "
            f"shapes end in {sorted(shapes)}. Fill a channel that a series lacks with NaN."
        )
    check_cells(len(rows), max(map(len, rows)), rows[0].shape[1])
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=torch.nan)
    return padded, torch.tensor([len(row) for row in rows])


def per_series(value: Any, series: int, argument: str) -> Tensor:
    """One finite time for each series, from a number or an array."""
    times = as_numbers(value, argument)
    if times.shape not in ((), (1,), (series,)) or not times.isfinite().all():
        raise ValueError(
            f"{argument} must be a finite number, or one for each of the {series} series."
        )
    return times.expand(series)
