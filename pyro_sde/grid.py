"""Solver grids. Each series has its own, which lands on every one of its times."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from . import limits
from .series import TimeSeries

# In steps. Keeps rounding in the times from adding a step, whatever their unit and origin.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Grid:
    """Steps of each series, all ``[series, step]``.

    A step of length 0 leaves the state alone. Such steps hold an observation at the start or at a
    repeated time, and pad short series.

    Attributes:
        times: When each step ends.
        dt: Its length.
        row: The row of the data at which it ends, or -1.
        observed: Whether that row holds an observation.
        cache: What others derive from the grid and its data, kept from one training step to the
            next.
        memory: What a training step leaves for the next, and a checkpoint must keep.
    """

    times: Tensor
    dt: Tensor
    row: Tensor
    observed: Tensor
    cache: dict[Hashable, Any] = field(default_factory=dict)
    memory: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def lengths(self) -> Tensor:
        """``[series]``: the steps before the padding."""
        return ((self.row >= 0) * torch.arange(1, self.row.shape[1] + 1)).amax(1).clamp(min=1)

    @cached_property
    def _is_rows(self) -> bool:
        return bool((self.row == torch.arange(self.row.shape[1])).all())

    def part(self, index: Tensor, label: int) -> Grid:
        steps = int(self.lengths[index].max())
        times, dt, row, observed = (x[index, :steps] for x in self._tables)
        return Grid(times, dt, row, observed, memory=self.memory.setdefault(f"part {label}", {}))

    @property
    def _tables(self) -> tuple[Tensor, ...]:
        return self.times, self.dt, self.row, self.observed

    @cached_property
    def upcoming(self) -> Tensor:
        """The first step, from each one on, that ends in an observation; -1 after the last."""
        return first_from(self.observed)

    @cached_property
    def wait(self) -> Tensor:
        """The time from the end of each step to the upcoming observation; 0 after the last."""
        return (self.times.gather(1, self.upcoming.clamp(min=0)) - self.times).clamp(min=0)

    def followed_by(self, more: Grid) -> Grid:
        times, dt, row, observed = (
            torch.cat(x, 1) for x in zip(self._tables, more._tables, strict=True)
        )
        return Grid(times, dt, row, observed)

    def spread(self, per_row: Tensor) -> Tensor:
        """``[series, time, ...]`` on the steps that end at each row, with NaN on the others."""
        if self._is_rows:
            return per_row[:, : self.row.shape[1]]
        return take(per_row, self.row, torch.nan)

    def collect(self, per_step: Tensor, rows: int) -> Tensor:
        """The reverse of ``spread``: NaN in the rows that no step ends at."""
        series, steps = (self.row >= 0).nonzero(as_tuple=True)
        step = self.row.new_full((len(self.row), rows), -1)
        step[series, self.row[series, steps]] = steps
        return take(per_step, step, torch.nan)


def first_from(flags: Tensor) -> Tensor:
    """The first position along axis 1, from each one on, where ``flags`` holds; else -1."""
    size = flags.shape[1]
    positions = torch.arange(size).view(size, *[1] * (flags.dim() - 2))
    found = torch.where(flags, positions, size).flip(1).cummin(1).values.flip(1)
    return found.masked_fill(found == size, -1)


def take(table: Tensor, index: Tensor, missing: float | None = None) -> Tensor:
    """``table[series, index[series, i]]``, with ``missing`` where the index is -1."""
    rows = index.clamp(min=0) + torch.arange(len(table))[:, None] * table.shape[1]
    found = table.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, index.shape)
    if missing is None:
        return found
    return found.masked_fill((index < 0).view(*index.shape, *[1] * (table.dim() - 2)), missing)


def _checked(steps: float, series: int, dt: float) -> int:
    limits.STEPS.check(
        steps * series,
        f"With dt={dt:g}, {series} series as long as the longest take",
        "Pass a larger dt to path(), or use fewer series at once.",
    )
    return max(1, int(steps))


def check_whole_steps(spans: Tensor, dt: float) -> None:
    off = (spans / dt - (spans / dt).round()).abs() > 10 * TOLERANCE
    if off.any():
        raise ValueError(
            f"A Markov process moves in whole steps of dt={dt:g}, but the times include a span of "
            f"{spans[off][0]:g}. Pass path() a dt that divides every gap, or use an SDE."
        )


def grid_through(data: TimeSeries, starts: Tensor, dt: float, whole_steps: bool) -> Grid:
    """Cut each gap from ``starts`` ``[series]`` on into equal steps of at most ``dt``."""
    key, derived = (dt, whole_steps), data.derived
    if key in derived.grids and torch.equal(derived.grids[key][0], starts):
        return derived.grids[key][1]
    observed, early = data.observed, data.times < starts[:, None] - TOLERANCE * dt
    if (observed & early).any():
        i = int((observed & early).any(1).int().argmax())
        raise ValueError(
            f"t0={data.show(starts[i])} is after the first observation of series {data.ids[i]!r}, "
            f"at {data.show(data.starts[i])}. Pass an earlier t0."
        )
    ends = data.times.maximum(starts[:, None])
    gaps = ends.diff(prepend=starts[:, None])
    if whole_steps:
        check_whole_steps(gaps, dt)
    counts = (gaps / dt).round() if whole_steps else (gaps / dt - TOLERANCE).ceil()
    counts = counts.clamp(min=1) * (data.listed & ~early)
    steps = torch.arange(_checked(data.room_for(counts.sum(1)), len(data), dt))
    steps = steps.expand(len(data), -1).contiguous()
    totals = counts.long().cumsum(1)
    row = torch.searchsorted(totals, steps, right=True).clamp(max=ends.shape[1] - 1)
    to_go = totals.gather(1, row) - 1 - steps
    lengths = (gaps / counts.clamp(min=1)).gather(1, row) * (to_go >= 0)
    landing = row.masked_fill(to_go != 0, -1)
    times = ends.gather(1, row) - to_go * lengths
    if len(derived.grids) > 3 or key in derived.grids:  # a changing dt or t0 must not pile them up
        derived.grids.clear()
        derived.memories.clear()
    memory = derived.memories.setdefault(repr(key), {})
    grid = Grid(times, lengths, landing, observed.gather(1, row) & (to_go == 0), memory=memory)
    derived.grids[key] = starts, grid
    return grid


def grid_beyond(starts: Tensor, stops: Tensor, dt: float) -> Grid:
    """Steps of ``dt`` from ``starts`` that reach ``stops``, both ``[series]``."""
    counts = ((stops - starts) / dt - TOLERANCE).ceil().clamp(min=0)
    steps = torch.arange(1, _checked(float(counts.max()), len(counts), dt) + 1, dtype=starts.dtype)
    moving = steps <= counts[:, None]
    times = starts[:, None] + steps.minimum(counts[:, None]) * dt
    return Grid(times, moving.to(times) * dt, torch.full(times.shape, -1), torch.zeros_like(moving))
