"""How a model's functions get their arguments, at once or later in the particle loop."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .engine import Tensors
from .extras import PerTime
from .grid import Grid, first_from, take
from .series import TimeSeries

PREFIX = "input."
MEMORY = PREFIX + "h"  # a recurrent chain's, which its functions take like an input


def check_inputs(inputs: Mapping[str, Any], data: TimeSeries) -> dict[str, Tensor | PerTime]:
    """Give each input a last axis, so that it broadcasts against ``z``."""
    checked: dict[str, Tensor | PerTime] = {}
    for name, given in inputs.items():
        timed = isinstance(given, PerTime)
        values = torch.as_tensor(given.values if timed else given)
        leading = tuple(data.times.shape[: 1 + timed])
        if timed and values.dim() > 1:  # a subset of the data is cut to its longest series
            values = values[:, : leading[1]]
        if values.shape[: len(leading)] != leading:
            raise ValueError(
                f"inputs[{name!r}] has shape {tuple(values.shape)}, but must start with {leading} "
                f"({'series, time' if timed else 'series'}). Index per-series values with what "
                "`with data.plate() as index` gives; a value shared by all series needs no input."
            )
        if timed and given.use not in ("previous", "next"):
            raise ValueError(f"PerTime's use must be 'previous' or 'next', not {given.use!r}.")
        values = values[..., None] if values.dim() == len(leading) else values
        checked[name] = PerTime(values, given.use) if timed else values
    return checked


def _rows_held(use: str, data: TimeSeries, grid: Grid) -> tuple[Tensor, Tensor]:
    """``[series, step]``: the row whose value holds during each step, and at its end."""
    if use == "next":
        row = take(grid.row, first_from(grid.row >= 0), -1)
        row = torch.where(row < 0, data.lengths[:, None] - 1, row)
        return row, row
    passed = torch.searchsorted(data.times, grid.times - grid.dt / 2, right=True) - 1
    row = passed.minimum(data.lengths[:, None] - 1)
    return row, torch.where(grid.row >= 0, grid.row, row)


def _opening_rows(data: TimeSeries, grid: Grid) -> Tensor:
    """``[series, step]``: the last row at the time from which each step sets out, or -1."""
    row = _rows_held("previous", data, grid)[0]
    return row.masked_fill(
        (grid.dt == 0) | (grid.times - take(data.times, row) > 1.5 * grid.dt), -1
    )


def fed_inputs(data: TimeSeries, grid: Grid, dtype: torch.dtype) -> Tensors:
    """The values at each step's start, for a memory."""
    return {"fed": for_scan(take(data.values.to(dtype), _opening_rows(data, grid), torch.nan))}


def event_inputs(names: list[str], data: TimeSeries, grid: Grid, dtype: torch.dtype) -> Tensors:
    """The amounts of the events at each step's start, and whether there are any."""
    key = ("events", *names, dtype)
    if key not in grid.cache:
        row = _opening_rows(data, grid)
        amounts = {PREFIX + name: take(data.events[name], row, 0).to(dtype) for name in names}
        amounts["jumps"] = torch.stack(list(amounts.values())).any(0)
        grid.cache[key] = {key: for_scan(x[..., None]) for key, x in amounts.items()}
    return grid.cache[key]


def for_scan(per_step: Tensor) -> Tensor:
    """``[series, step, ...]`` as the engine takes it, ``[step, series, 1, ...]``."""
    return per_step.transpose(0, 1).unsqueeze(2)


def step_inputs(
    inputs: Mapping[str, Tensor | PerTime], data: TimeSeries, grid: Grid, dtype: torch.dtype
) -> Tensors:
    """Times and inputs for each step; keys starting with ``end.`` hold at its end."""

    def ready(x: Tensor) -> Tensor:
        return for_scan(x.to(dtype) if x.is_floating_point() else x)

    if dtype not in grid.cache:
        starts, lengths = grid.times - grid.dt, grid.dt
        times = {"t": starts, "end.t": grid.times, "dt": lengths, "root_dt": lengths.sqrt()}
        grid.cache[dtype] = {key: ready(x[..., None]).contiguous() for key, x in times.items()}
    found = dict(grid.cache[dtype])
    for name, given in inputs.items():
        if not isinstance(given, PerTime):
            found[PREFIX + name] = ready(given[:, None])
            continue
        if given.use not in grid.cache:
            grid.cache[given.use] = _rows_held(given.use, data, grid)
        during, at_end = grid.cache[given.use]
        found[PREFIX + name] = ready(take(given.values, during))
        if at_end is not during:
            found[f"end.{PREFIX}{name}"] = ready(take(given.values, at_end))
    return found


class Bound:
    """A user's function of ``(t, z)``, called with those of the path's inputs that it names."""

    def __init__(
        self, function: Callable[..., Any], inputs: Mapping[str, object], what: str
    ) -> None:
        self.function, self.what = _freeze(function, {}), what
        self.names = list(inputs)
        if inputs:
            target = function.forward if isinstance(function, torch.nn.Module) else function
            parameters = inspect.signature(target).parameters
            if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
                self.names = [name for name in inputs if name in parameters]

    def __call__(self, z: Tensor, step: Tensors, at_end: bool = False) -> Any:
        def get(key: str) -> Tensor:
            return step["end." + key] if at_end and "end." + key in step else step[key]

        return self.function(get("t"), z, **{name: get(PREFIX + name) for name in self.names})


def _freeze(function: Any, seen: dict[int, Any]) -> Any:
    """A closure with its variables as they are now.

    The particle loop runs after the model has moved on, and a function made in a ``for`` loop would
    by then see only the last value of the loop's variable.
    """
    if not isinstance(function, types.FunctionType) or not function.__closure__:
        return function
    if id(function) not in seen:
        cells = tuple(types.CellType() for _ in function.__closure__)
        frozen = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
        )
        frozen.__kwdefaults__, frozen.__dict__ = function.__kwdefaults__, function.__dict__
        seen[id(function)] = frozen
        for cell, original in zip(cells, function.__closure__, strict=True):
            if original != types.CellType():  # unless the variable is not assigned yet
                cell.cell_contents = _freeze(original.cell_contents, seen)
    return seen[id(function)]
