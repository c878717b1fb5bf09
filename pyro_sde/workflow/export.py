"""Write tables, so that a spreadsheet takes their text as text."""

import io
from os import PathLike
from pathlib import Path

import pandas as pd

from .files import write_atomically


def _duration(time: pd.Timedelta) -> str:
    """As ``h:mm:ss``, which spreadsheets and ``read_table`` take."""
    if pd.isna(time):
        return ""
    minutes, seconds = divmod(abs(time.total_seconds()), 60)
    text = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}".rstrip("0").rstrip(".")
    return "-" * (time.value < 0) + text


def as_csv(table: pd.DataFrame, separator: str = ",") -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def guard(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = {x: table[x].astype(object).map(guard) for x in table if table[x].dtype.kind == "O"}
    text |= {x: table[x].map(_duration) for x in table if table[x].dtype.kind == "m"}
    # Draws support few digits, but times and measurements need all of theirs.
    rounded = {
        x: table[x].map("{:.7g}".format, na_action="ignore")
        for x in table
        if table[x].dtype.kind == "f" and x not in ("series", "time", "value")
    }
    table = pd.DataFrame(dict(table.items()) | text | rounded)
    return table.to_csv(index=False, sep=separator, lineterminator="\n", float_format="%.15g")


def write_table(table: pd.DataFrame, path: str | PathLike[str]) -> None:
    """As ``.xlsx``, ``.parquet``, ``.tsv``, or with any other suffix, CSV. Text stays text."""
    suffix, buffer = Path(path).suffix.lower(), io.BytesIO()
    if suffix in (".parquet", ".pq"):
        mixed = [x for x in table if table[x].dropna().map(type).nunique() > 1]
        table.astype(dict.fromkeys(mixed, "string")).to_parquet(buffer, index=False)
    elif suffix == ".xlsx":
        zoned = table.select_dtypes("datetimetz").columns  # which a workbook cannot hold
        with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
            table.astype(dict.fromkeys(zoned, "string")).to_excel(writer, index=False)
            for row in writer.book.active.iter_rows():
                for cell, kind in zip(row, table.dtypes, strict=True):
                    cell.number_format = "[h]:mm:ss" if kind.kind == "m" else cell.number_format
                    cell.data_type = "s" if cell.data_type in ("f", "e") else cell.data_type
    else:
        buffer.write(as_csv(table, "\t" if suffix == ".tsv" else ",").encode())
    write_atomically(path, buffer.getvalue())
