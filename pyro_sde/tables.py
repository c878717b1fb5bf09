"""Read a ``TimeSeries`` from a table with one row for each series and time."""

from __future__ import annotations

import csv
import io
from collections.abc import Hashable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .series import TimeSeries

if TYPE_CHECKING:
    import pandas as pd

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_SUMMARY = r"(grand |sub)?totals?:?|sum|mean|average"
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234: a thousand, or just over one?


def _fold(name: Hashable) -> str:
    return " ".join(str(name).split()).casefold()


def _find(wanted: Hashable, columns: Iterable[Hashable], argument: str) -> int:
    """The position of a column, whatever its letter case and spacing."""
    names = list(columns)
    found = [i for i, name in enumerate(names) if name == wanted]
    found = found or [i for i, name in enumerate(names) if _fold(name) == _fold(wanted)]
    if len(found) != 1:
        raise ValueError(
            f"{argument}={wanted!r} must name exactly one column, but the columns are {names}."
        )
    return found[0]


def _refuse(column: pd.Series, bad: pd.Series | np.ndarray, problem: str) -> None:
    if bad.any():
        cells = column[bad]
        place = f"{column.index.name or 'row'} {cells.index[0]}"
        raise ValueError(f"Column {column.name!r}, {place}: {str(cells.iloc[0])!r} {problem}")


def _numbers(column: pd.Series, decimal: str) -> np.ndarray:
    import pandas as pd

    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    text = column.astype("string").fillna("").str.strip().str.replace("\N{MINUS SIGN}", "-")
    missing = text.str.casefold().isin(_MISSING)
    text = text.str.translate(str.maketrans(",.", ".,")) if decimal == "," else text
    _refuse(
        column,
        pd.to_numeric(text.mask(missing), errors="coerce").isna() & ~missing,
        f"is not a plain number with {decimal!r} as its decimal mark. Correct the cell, give dates "
        "as numbers (days since the first, say), or list the columns to read in channels=.",
    )
    return np.array([float(cell) for cell in text.mask(missing, "nan")])


def from_frame(
    frame: pd.DataFrame,
    time: Hashable,
    series: Hashable | None,
    channels: Sequence[Hashable] | None,
    decimal: str = ".",
) -> TimeSeries:
    keys = [_find(time, frame.columns, "time")]
    keys += [] if series is None else [_find(series, frame.columns, "series")]
    channels = [channels] if isinstance(channels, str) else channels
    if channels is None:
        positions = [i for i in range(frame.shape[1]) if i not in keys]
        channels = [frame.columns[i] for i in positions]
    else:
        positions = [_find(name, frame.columns, "channels") for name in channels]
    frame = frame.dropna(how="all")
    if not positions or frame.empty:
        raise ValueError("The table needs at least one row, and a column of measurements.")
    times = _numbers(frame.iloc[:, keys[0]], decimal)
    _refuse(frame.iloc[:, keys[0]], ~np.isfinite(times), "is not a finite time. Correct that row.")
    values = np.stack([_numbers(frame.iloc[:, i], decimal) for i in positions], -1)
    codes: np.ndarray = np.zeros(len(frame), int)
    ids: list[Any] = [0]
    if series is not None:
        labels = frame.iloc[:, keys[1]]
        _refuse(labels, labels.isna(), "names no series. Give every row its series.")
        codes, found = labels.factorize()
        alone = np.bincount(codes)[codes] == 1
        is_summary = alone & labels.astype("string").str.casefold().str.fullmatch(_SUMMARY)
        _refuse(labels, is_summary, "looks like a summary of the rows. Delete it, or rename it.")
        ids = found.tolist()
    rows = np.split(np.lexsort((times, codes)), np.bincount(codes).cumsum()[:-1])
    return TimeSeries(
        [times[i] for i in rows], [values[i] for i in rows], channels=channels, ids=ids
    )


def _split(
    text: str, wanted: set[str], path: object
) -> tuple[str, list[str], dict[int, list[str]]]:
    """The separator, the header, and the rows below it by line number."""
    for separator in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        for header in reader:
            if wanted <= set(map(_fold, header)):
                rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
                return separator, [name.strip() for name in header], dict(rows)
    raise ValueError(
        f"{path} has no header row with the columns {sorted(wanted)}; it starts with "
        f"{text[:80]!r}. Check time= and series=, and separate columns by , ; | or tabs."
    )


def _decimal_mark(cells: pd.DataFrame, separator: str) -> str:
    text = cells.stack()
    commas = text[text.str.fullmatch(r"[+-]?\d*,\d+([eE][+-]?\d+)?")]
    points = text[text.str.fullmatch(r"[+-]?\d*\.\d+([eE][+-]?\d+)?")]
    marked, mark = (commas, ",") if len(commas) > len(points) else (points, ".")
    # A point is read as usual, except beside semicolons, which suggest the other convention.
    if len(marked) and (mark == "," or separator == ";") and marked.str.fullmatch(_GROUPED).all():
        line, name = marked.index[0]
        raise ValueError(
            f"Column {name!r}, line {line}: {mark!r} in {marked.iloc[0]!r} could mark decimals or "
            f"thousands. Pass decimal={mark!r}, or save the file without thousands separators."
        )
    return mark


def read_csv(
    path: str | PathLike[str],
    time: str,
    series: str | None = None,
    channels: Sequence[str] | None = None,
    *,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> TimeSeries:
    """Read a delimited text file, as ``TimeSeries.from_frame`` reads a table.

    The header is the first row that holds ``time`` and ``series``. The separator, and unless
    ``decimal`` is given the decimal mark, are taken from the file.
    """
    import pandas as pd

    try:
        text = Path(path).read_text(encoding)
        wanted = {_fold(name) for name in (time, series) if name is not None}
        separator, header, rows = _split(text, wanted, path)
    except (UnicodeError, csv.Error) as error:
        raise ValueError(
            f"{path} is not delimited {encoding} text ({error}). Save it as CSV in UTF-8, or pass "
            "encoding=."
        ) from error
    rows = {line: row for line, row in rows.items() if any(row) and row != header}
    named = [i for i, name in enumerate(header) if name]
    for line, row in rows.items():
        if len(row) <= named[-1] or any(row[len(header) :]):
            raise ValueError(
                f"{path}, line {line}: {len(row)} cells under a header of {len(header)}. Give the "
                "row one cell for each column, or delete it if it is a note."
            )
        if channels is None and any(x for x, name in zip(row, header, strict=False) if not name):
            raise ValueError(
                f"{path}, line {line}: a column with values has no name. Name it, or list the "
                "columns to read in channels=."
            )
    frame = pd.DataFrame(
        [[row[i] for i in named] for row in rows.values()],
        index=pd.Index(list(rows), name="line"),
        columns=[header[i] for i in named],
        dtype="string",
    )
    if frame.columns.has_duplicates:
        raise ValueError(
            f"{path} has two columns of one name, in {header}. Give them different labels."
        )
    numeric = frame
    if series is not None:
        position = _find(series, frame.columns, "series")
        numeric = frame.drop(columns=frame.columns[position])
        labels = frame.iloc[:, position]
        # Whole numbers become numbers, unless that would merge labels such as 01 and 1.
        whole = labels.str.fullmatch(r"0|-?[1-9]\d{0,17}").all()
        frame[frame.columns[position]] = labels.astype(int) if whole else labels.mask(labels == "")
    return from_frame(frame, time, series, channels, decimal or _decimal_mark(numeric, separator))
