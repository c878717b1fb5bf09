"""Draws as tidy tables of quantiles, and those as files."""

import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from .files import write_atomically

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_KEYS = ("site", "name", "series", "time")


def tidy(draws: xr.Dataset | xr.DataArray, quantiles: Sequence[float] = QUANTILES) -> pd.DataFrame:
    """A row for each site, ``name`` (its channel or index), series and time.

    The other columns are ``mean``, ``sd``, and one such as ``q0.05`` for each quantile.
    """
    if not all(0 <= q <= 1 for q in quantiles):
        raise ValueError(f"quantiles must be from 0 to 1, not {list(quantiles)}.")
    sites = draws.values() if isinstance(draws, xr.Dataset) else [draws]
    tables = [_summarise(site, quantiles, draws.attrs.get("zone")) for site in sites]
    if not tables:
        return pd.DataFrame(columns=["site", "mean", "sd"])
    keys = [key for key in _KEYS if any(key in table for table in tables)]
    # As objects, so that a whole-number label does not become a float beside rows that have none.
    labels = {"name": object, "series": object}
    table = pd.concat([x.astype({k: labels[k] for k in labels if k in x}) for x in tables])
    return table[[*keys, *(x for x in table if x not in keys)]].reset_index(drop=True)


def _summarise(site: xr.DataArray, quantiles: Sequence[float], zone: str | None) -> pd.DataFrame:
    leading = [axis for axis in ("series", "time") if axis in site.dims]
    site = site.transpose("draw", *leading, ...)
    cell, values = site.isel(draw=0, drop=True), site.to_numpy().astype(float)
    values = values.reshape(len(values), -1)

    def labels(name: object) -> np.ndarray:
        return cell[name].broadcast_like(cell).transpose(*cell.dims).to_numpy().ravel()

    table = pd.DataFrame({"site": [site.name] * values.shape[1]})
    if others := [labels(axis) for axis in cell.dims if axis not in leading]:
        joined = (",".join(map(str, x)) for x in zip(*others, strict=True))
        table["name"] = others[0] if len(others) == 1 else list(joined)
    for axis in leading:
        table[axis] = labels("times" if axis == "time" and "times" in cell.coords else axis)
    table["mean"], table["sd"] = values.mean(0), values.std(0)
    for q, column in zip(quantiles, np.quantile(values, quantiles, 0), strict=True):
        table[f"q{q:g}"] = column
    if zone and "time" in table:
        table["time"] = table["time"].dt.tz_localize("UTC").dt.tz_convert(zone)
    return table[table["time"].notna()] if "time" in table else table


def as_csv(table: pd.DataFrame, separator: str = ",") -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def guard(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        return f"'{cell}" if is_formula else cell

    text = {x: table[x].astype(object).map(guard) for x in table if table[x].dtype.kind == "O"}
    # Draws support few digits, but times need all of theirs.
    rounded = {
        x: table[x].map("{:.7g}".format, na_action="ignore")
        for x in table
        if table[x].dtype.kind == "f" and x not in _KEYS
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
                for cell in row:
                    cell.data_type = "s" if cell.data_type in ("f", "e") else cell.data_type
    else:
        buffer.write(as_csv(table, "\t" if suffix == ".tsv" else ",").encode())
    write_atomically(path, buffer.getvalue())
