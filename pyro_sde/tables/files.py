"""Read tables from files: delimited text, spreadsheets and Parquet."""

import csv
import io
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_sde import limits
from pyro_sde.series import TimeSeries

from .cells import find, fold
from .frames import Layout, from_frame

_SPLIT = "Split it into smaller files, or leave out the columns that are not needed."
Lines = Iterable[tuple[int, list[str]]]


def read_table(
    path: str | PathLike[str],
    time: str,
    series: str | None = None,
    channels: Sequence[str] | None = None,
    *,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
    **layout: Any,
) -> TimeSeries:
    """Read ``.xlsx``, ``.parquet``, or with any other suffix, delimited text.

    The header is the first row that holds ``time`` and ``series``. ``sheet`` is needed only if
    several sheets have such a row. For the other arguments, see ``Layout``.
    """
    suffix, wanted = Path(path).suffix.lower(), Layout(time, series, channels, **layout)
    if suffix in (".parquet", ".pq"):
        import pyarrow.parquet

        with _whole(path, "Parquet file"):
            shape = pyarrow.parquet.read_metadata(path)
        limits.CELLS.check(shape.num_rows * shape.num_columns, f"{path} holds", _SPLIT)
        with _whole(path, "Parquet file"):
            frame = pd.read_parquet(path)
        return from_frame(frame, wanted)
    if suffix in (".xlsx", ".xlsm"):
        return from_frame(_sheet(path, sheet, wanted), wanted)
    return read_csv(path, time, series, channels, encoding=encoding, **layout)


def read_csv(
    path: str | PathLike[str],
    time: str,
    series: str | None = None,
    channels: Sequence[str] | None = None,
    *,
    encoding: str = "utf-8-sig",
    **layout: Any,
) -> TimeSeries:
    """As ``read_table``, for text separated by commas, semicolons, bars or tabs."""
    wanted = Layout(time, series, channels, **layout)
    remedy = "Save it as CSV in UTF-8, or pass encoding=, such as 'cp1252' or 'utf-16'."
    limits.TEXT.check(Path(path).stat().st_size, f"{path} holds", _SPLIT)
    try:
        text = Path(path).read_text(encoding)
        for separator in ",;\t|":
            frame = _below_header(_lines(text, separator), wanted, path, "line")
            if frame is not None:
                return from_frame(frame, wanted, expects_comma=separator == ";")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        column = error.start - error.object.rfind(b"\n", 0, error.start)
        raise ValueError(
            f"{path}, line {line}, character {column}: not {encoding} text. {remedy}"
        ) from error
    except (csv.Error, LookupError) as error:
        raise ValueError(f"{path} is not delimited {encoding} text ({error}). {remedy}") from error
    raise ValueError(
        f"{path} has no header row with the columns {list(wanted.keys.values())}; it starts with "
        f"{text[:80]!r}. Check those names, and separate columns by , ; | or tabs."
    )


@contextmanager
def _whole(path: str | PathLike[str], kind: str) -> Iterator[None]:
    """The libraries meet a damaged file with errors of any type."""
    Path(path).open("rb").close()  # for the system's own reason, if it cannot be read
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is not a whole {kind} ({error}). Save it again.") from error


def _lines(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader)


def _sheet(path: str | PathLike[str], name: str | None, layout: Layout) -> pd.DataFrame:
    import openpyxl

    with _whole(path, "xlsx workbook"), zipfile.ZipFile(path) as packed:
        size = sum(x.file_size for x in packed.infolist())
    limits.WORKBOOK.check(size, f"Unpacked, {path} holds", "Save it as CSV or Parquet.")
    with _whole(path, "xlsx workbook"):
        values, formulas = (openpyxl.load_workbook(path, data_only=x) for x in (True, False))

    def text(cell: Any) -> str:
        if isinstance(cell.value, timedelta):
            return str(pd.Timedelta(cell.value))
        written = formulas[cell.parent.title][cell.coordinate]
        # A formula that was never calculated has no value, which must not pass for a missing one.
        if cell.value is None and cell.data_type == "n" and written.data_type == "f":
            return str(written.value)
        return "" if cell.value is None else str(cell.value)

    found = {}
    for sheet in values.worksheets:
        if name is None or fold(sheet.title) == fold(name):
            cells, remedy = (
                sheet.max_row * sheet.max_column,
                "Delete any stray cells far outside the table.",
            )
            limits.SHEET.check(cells, f"The sheet {sheet.title!r} of {path} spans", remedy)
            rows = enumerate(([text(cell) for cell in row] for row in sheet.iter_rows()), 1)
            if (frame := _below_header(rows, layout, path, "row")) is not None:
                found[sheet.title] = frame
    if len(found) != 1:
        raise ValueError(
            f"One sheet of {path} must have the columns {list(layout.keys.values())}, but of "
            f"{values.sheetnames}, {list(found) or 'none'} do. Check those names, or pass sheet=."
        )
    return found.popitem()[1]


def _below_header(lines: Lines, layout: Layout, path: object, word: str) -> pd.DataFrame | None:
    """The cells as text, indexed by their line; None if no line is the header."""
    wanted = set(map(fold, layout.keys.values()))
    lines = iter(lines)
    # A header has a second column, whereas a title may be just the word "time".
    stripped = ([cell.strip() for cell in row] for _, row in lines)
    candidates = (row for row in stripped if sum(map(bool, row)) > 1)
    header = next((row for row in candidates if wanted <= set(map(fold, row))), None)
    if header is None:
        return None
    width, named = len(header), [i for i, name in enumerate(header) if name]
    is_chosen = layout.channels is not None or layout.variable is not None
    nameless = [] if is_chosen else [i for i, name in enumerate(header) if not name]
    numbers, cells = [], []  # one flat list, which the garbage collector need not walk row by row
    for line, row in lines:
        if not any(row := list(map(str.strip, row))) or row == header:
            continue
        if len(row) != width:
            if len(row) <= named[-1] or any(row[width:]):
                raise ValueError(
                    f"{path}, {word} {line}: {len(row)} cells under a header of {width}. Give the "
                    "row one cell for each column, or delete it if it is a note."
                )
            row = (row + [""] * width)[:width]
        if nameless and any(row[i] for i in nameless):
            raise ValueError(
                f"{path}, {word} {line}: a column with values has no name. Name it, or list the "
                "columns to read in channels=."
            )
        numbers.append(line)
        cells += row
    columns = {i: cells[i::width] for i in named}
    frame = pd.DataFrame(columns, pd.Index(numbers, name=word), dtype="string")
    frame.columns = pd.Index([header[i] for i in named])
    if layout.series is not None:
        name = find(layout.series, frame.columns, "series")
        # Whole numbers become numbers, unless that would merge labels such as 01 and 1.
        if frame[name].str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all():
            frame[name] = frame[name].astype(int)
    return frame
