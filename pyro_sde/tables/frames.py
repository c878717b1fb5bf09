"""From a wide or a long table to a ``TimeSeries``."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyro_sde.extras import PerTime
from pyro_sde.series import TimeSeries

from .cells import as_text, decimal_mark, find, fold, measurements, numbers, refuse, try_numbers
from .dates import read_times

if TYPE_CHECKING:
    import xarray as xr

_SUMMARY = r"(grand |sub)?totals?:?|sum|mean|average"
_MAX_LEVELS = 50
Names = Sequence[Hashable]
Column = tuple[pd.Series, np.ndarray]  # cells, and their rows in the table


@dataclass(frozen=True)
class Layout:
    """What a table's columns mean. Names match whatever their letter case and spacing.

    Args:
        time: The column of times: numbers, dates or durations.
        series: The column of series labels, if there is more than one series.
        channels: The measured columns; by default, all that have no other role.
        covariates: Columns that the model is given. Text becomes one 0/1 covariate for each
            level, such as ``"sex=f"``.
        events: Columns of amounts, such as doses. A cell that is empty or 0 is no event.
        censored: Channels whose cells may be limits, such as ``<0.1``.
        variable: In a long table, the column that says what each row holds. Its entries can be
            named wherever columns can.
        value: In a long table, the column of values.
        decimal: ``"."`` or ``","``; by default, whichever the cells use.
        date_format: As for ``strptime``; needed only where the dates are ambiguous.
        unit: In which a model sees dates (by default ``"d"``, or ``"mo"`` if they are
            whole months apart) or durations (``"h"``).
    """

    time: Hashable
    series: Hashable | None = None
    channels: Names | None = None
    covariates: Names = ()
    events: Names = ()
    censored: Names = ()
    variable: Hashable | None = None
    value: Hashable | None = None
    decimal: str | None = None
    date_format: str | None = None
    unit: str | None = None

    def __post_init__(self) -> None:
        for role in ("channels", "covariates", "events", "censored"):
            if (names := getattr(self, role)) is not None:
                object.__setattr__(self, role, [names] if isinstance(names, str) else list(names))
        if (self.variable is None) != (self.value is None):
            raise ValueError("A long table needs both variable= and value=.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")

    @property
    def keys(self) -> dict[str, Hashable]:
        """The columns that say where a value belongs, by role."""
        roles = ("time", "series", "variable", "value")
        return {role: getattr(self, role) for role in roles if getattr(self, role) is not None}


class _Rows:
    """Where each row of a table lies among the series' rows, which are laid end to end."""

    def __init__(self, series: np.ndarray, times: pd.Index, repeats: np.ndarray) -> None:
        keys = pd.DataFrame({"series": series, "time": times, "repeat": repeats})
        self.slots = keys.groupby(list(keys.columns)).ngroup().to_numpy()
        firsts = np.unique(self.slots, return_index=True)[1]
        self.series, self.times = series[firsts], times[firsts]
        self.bounds = np.concatenate([[0], np.bincount(self.series).cumsum()])

    def place(self, cells: pd.Series, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """One column's ``values``, from the table's ``rows``, with NaN in the other places."""
        placed, given = np.full(len(self.series), np.nan), ~np.isnan(values)
        placed[self.slots[rows][given]] = values[given]
        problem = "disagrees with another row of the same series and time. Correct one of them."
        refuse(cells, given & (placed[self.slots[rows]] != values), problem)
        return placed

    def split(self, placed: Any) -> list[Any]:
        return [placed[i:j] for i, j in zip(self.bounds, self.bounds[1:], strict=False)]

    def is_static(self, placed: np.ndarray) -> bool:
        return bool((pd.Series(placed).groupby(self.series).nunique() <= 1).all())


def _labels(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Sorted, so that the order of the rows does not matter."""
    refuse(column, column.isna() | (column == ""), "names no series. Give every row its series.")
    column = column.astype(object).map(lambda x: x.strip() if isinstance(x, str) else x)
    codes, found = column.factorize(sort=True)
    is_summary = as_text(pd.Series(found)).str.casefold().str.fullmatch(_SUMMARY).to_numpy(bool)
    is_summary = (is_summary & (np.bincount(codes) == 1))[codes]
    refuse(column, is_summary, "looks like a summary of the rows. Delete it, or rename it.")
    return codes, found.tolist()


def _variables(names: pd.Series, values: pd.Series) -> dict[Hashable, Column]:
    """Each variable of a long table."""
    text = names.astype("string").fillna("").str.strip()
    refuse(names, text == "", "names no variable. Say in each row what was measured.")
    groups = text.reset_index(drop=True).groupby(text.map(fold).to_numpy())
    return {
        min(group): (values.iloc[group.index].rename(min(group)), group.index.to_numpy())
        for _, group in groups
    }


def _covariates(cells: pd.Series, decimal: str) -> dict[str, np.ndarray]:
    found, other = try_numbers(cells, decimal)
    if np.isfinite(found).any() or not other.any():
        return {"": numbers(cells, decimal, "A covariate holds only numbers, or only text.")}
    text = as_text(cells).map(fold)
    if len(levels := sorted(set(text) - {""})) > _MAX_LEVELS:
        refuse(cells, other, f"is one of over {_MAX_LEVELS} different texts. Recode the column.")
    return {f"={level}": np.where(text == "", np.nan, text == level) for level in levels}


def from_frame(frame: pd.DataFrame, layout: Layout, expects_comma: bool = False) -> TimeSeries:
    lacking = set(map(fold, layout.keys.values())) - set(map(fold, frame.columns))
    if levels := [x for x in frame.index.names if x is not None and fold(x) in lacking]:
        frame = frame.reset_index(levels)
    frame = frame.dropna(how="all")
    if frame.columns.has_duplicates:
        raise ValueError(
            f"Two columns share a name, in {list(frame.columns)}. Give them different labels."
        )
    keys = {role: frame[find(name, frame.columns, role)] for role, name in layout.keys.items()}
    every, taken = np.arange(len(frame)), [column.name for column in keys.values()]
    beside: dict[Hashable, Column] = {
        name: (frame[name], every) for name in frame.columns if name not in taken
    }
    listed = _variables(keys["variable"], keys["value"]) if "variable" in keys else beside
    columns = beside | listed
    roles = {
        role: {name: find(name, columns, role) for name in getattr(layout, role) or ()}
        for role in ("channels", "covariates", "events", "censored")
    }
    given = [*roles["covariates"].values(), *roles["events"].values()]
    if layout.channels is None:
        roles["channels"] = {name: name for name in listed if name not in given}
    if frame.empty or not roles["channels"]:
        raise ValueError("The table needs at least one row, and a column of measurements.")
    if strays := set(roles["censored"].values()) - set(roles["channels"].values()):
        raise ValueError(f"censored= must name channels, but {sorted(map(str, strays))} are not.")
    used = [columns[name][0] for name in (*roles["channels"].values(), *given)]
    decimal = layout.decimal or decimal_mark([keys["time"], *used], expects_comma)

    times = read_times(keys["time"], decimal, layout.date_format)
    codes, ids = _labels(keys["series"]) if "series" in keys else (0 * every, [0])
    kinds = keys["variable"].map(fold).to_numpy() if "variable" in keys else 0 * every
    repeats = pd.Series(every).groupby([codes, times.factorize()[0], kinds]).cumcount()
    rows = _Rows(codes, times, repeats.to_numpy())

    cells = []
    for name in roles["channels"].values():
        found = measurements(columns[name][0], decimal, name in roles["censored"].values())
        cells.append([rows.place(*columns[name], x) for x in found])
    values, sides = np.array(cells).transpose(1, 2, 0)
    covariates: dict[str, Any] = {}
    for label, name in roles["covariates"].items():
        for level, parsed in _covariates(columns[name][0], decimal).items():
            placed = rows.place(*columns[name], parsed)
            static = pd.Series(placed).groupby(rows.series).first().to_numpy()
            timed: Any = rows.split(placed)
            covariates[f"{label}{level}"] = static if rows.is_static(placed) else PerTime(timed)
    events = {}
    for label, name in roles["events"].items():
        placed = rows.place(*columns[name], numbers(columns[name][0], decimal))
        events[str(label)] = rows.split(placed)
    data = TimeSeries(
        rows.split(rows.times),
        rows.split(values),
        channels=list(roles["channels"]),
        ids=ids,
        covariates=covariates,
        events=events,
        censoring=rows.split(sides) if layout.censored else None,
        unit=layout.unit,
    )
    data.layout = asdict(layout) | {"channels": list(data.channels)}
    data.unread = tuple(
        name for name in columns if name not in [*roles["channels"].values(), *given]
    )
    return data


def from_xarray(source: xr.Dataset | xr.DataArray, layout: Layout) -> TimeSeries:
    keys = [find(name, {*source.dims, *source.coords}, role) for role, name in layout.keys.items()]
    axes = {axis for key in keys for axis in source[key].dims}
    others = [axis for axis in source.dims if axis not in axes]
    if hasattr(source, "data_vars"):
        table = source
    elif len(others) == 1:
        table, others = source.to_dataset(others[0]), []
    else:
        table = source.to_dataset(name=source.name or "value")
    if others:
        raise ValueError(
            f"The dimensions {others} are neither time nor series. Name one as series=, select "
            "from them, or pass a DataArray whose one further dimension holds the channels."
        )
    frame = table.to_dataframe().reset_index()
    wanted = {fold(x) for x in (*(layout.channels or ()), *layout.covariates, *layout.events)}
    kept = [x for x in frame if x in keys or x in table.data_vars or fold(x) in wanted]
    timed = [x for x in table.data_vars if set(table[x].dims) == axes]
    is_padding = frame[[keys[0], *timed]].isna().all(axis=1)
    return from_frame(frame.loc[~is_padding, kept], layout)
