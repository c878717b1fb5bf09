"""Draws as tidy tables of quantiles."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from pyro_sde.parameters import is_network
from pyro_sde.series import TimeSeries

from .datasets import measured, of_sites

if TYPE_CHECKING:
    from .results import Fit

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_KEYS = ("site", "series", "time", "name")


def tidy(draws: xr.Dataset | xr.DataArray, quantiles: Sequence[float] = QUANTILES) -> pd.DataFrame:
    """A row for each site, series, time and ``name``, which is a channel or an index.

    The other columns are ``mean``, ``sd``, and one such as ``q0.05`` for each quantile.
    """
    if not all(0 <= q <= 1 for q in quantiles):
        raise ValueError(f"quantiles must be from 0 to 1, not {list(quantiles)}.")
    sites = draws.values() if isinstance(draws, xr.Dataset) else [draws]
    tables = [_summarise(site, quantiles) for site in sites]
    if not tables:
        return pd.DataFrame(columns=["site", "mean", "sd"])
    keys = [key for key in _KEYS if any(key in table for table in tables)]
    # As objects, so that a whole-number label does not become a float beside rows that have none.
    labels = {"name": object, "series": object}
    table = pd.concat([x.astype({k: labels[k] for k in labels if k in x}) for x in tables])
    return table[[*keys, *(x for x in table if x not in keys)]].reset_index(drop=True)


def _summarise(site: xr.DataArray, quantiles: Sequence[float]) -> pd.DataFrame:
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
    if "zone" in site.attrs and "time" in table:
        table["time"] = (
            table["time"]
            .dt.tz_localize(site.held_in, np.ones(len(table), bool), "shift_forward")
            .dt.tz_convert(site.zone)
        )
    return table[table["time"].notna()] if "time" in table else table


def parameters(fit: "Fit", quantiles: Sequence[float] = QUANTILES) -> pd.DataFrame:
    """The global sites, and then the ``pyro.param`` values unless those are a network's."""
    tables, own = [tidy(fit.posterior(), quantiles)], fit.model_params
    if own and not is_network(list(own.values())):
        tables.append(tidy(of_sites({k: x[None] for k, x in own.items()}), []).drop(columns="sd"))
    table = pd.concat([x for x in tables if len(x)] or tables, ignore_index=True)
    return table[sorted(table, key=lambda name: name not in _KEYS)]


def imputed(
    smoothed: xr.Dataset, data: TimeSeries, quantiles: Sequence[float] = QUANTILES
) -> pd.DataFrame:
    """A row for each cell of ``data`` but those in rows of events, from ``smooth`` at its times.

    A measured cell keeps its ``value``. Any other is ``imputed``, with the summaries of its draws
    and their median as its ``value``; for a censored one, of those beyond its limit.
    """
    draws = measured(smoothed)
    columns = [data.channels.index(name) for name in draws.channel.to_numpy().tolist()]
    values = data.values[..., columns].numpy()
    sides = (
        np.zeros(values.shape) if data.censoring is None else data.censoring[..., columns].numpy()
    )
    table = tidy(draws, quantiles).drop(columns="site").rename(columns={"name": "channel"})
    listed = data.listed.numpy()
    values, sides = values[listed].ravel(), sides[listed].ravel()
    drawn = draws.to_numpy()[:, listed].reshape(draws.sizes["draw"], -1).astype(float)
    summaries, middle = list(table.columns[3:]), np.median(drawn, 0)
    for i in np.flatnonzero(sides * ~np.isnan(values)):
        beyond = drawn[sides[i] * (drawn[:, i] - values[i]) > 0, i]
        beyond = beyond if len(beyond) else values[i : i + 1]
        table.loc[i, summaries] = [beyond.mean(), beyond.std(), *np.quantile(beyond, quantiles)]
        middle[i] = np.median(beyond)
    is_imputed = np.isnan(values) | (sides != 0)
    table.loc[~is_imputed, summaries] = np.nan
    # Through text, so that 0.1 in float32 comes back as 0.1.
    table.insert(3, "value", np.where(is_imputed, middle, values.astype(str).astype(float)))
    table.insert(4, "imputed", is_imputed)
    only_events = (data.eventful & ~data.observed).numpy()[listed]
    return table[~only_events.repeat(len(columns))].reset_index(drop=True)
