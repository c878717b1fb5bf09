"""What each command does, in terms of the public functions."""

import inspect
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

import pyro_sde as sde
from pyro_sde.workflow.datasets import measured
from pyro_sde.workflow.export import as_csv, write_table
from pyro_sde.workflow.tidy import imputed, parameters

from .names import model_named, objective_named, options_of, split

_LISTS = ("channels", "covariates", "events", "censored")


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {k: split(x) if k in _LISTS else x for k, x in options.items() if x is not None}


def _say(note: str, quiet: bool) -> None:
    if not quiet:
        print(note, file=sys.stderr)


def _give(table: pd.DataFrame, out: Path | None) -> None:
    if out is None:
        sys.stdout.write(as_csv(table))
    else:
        write_table(table, out)


def _numbers(items: list[str]) -> list[Any]:
    try:
        return sorted(map(float, items))
    except ValueError:
        return sorted(items)


def _quantiles(text: str) -> list[float]:
    found = _numbers(split([text]))
    if not all(isinstance(q, float) and 0 <= q <= 1 for q in found):
        raise ValueError(f"quantiles= must be numbers from 0 to 1, such as 0.05,0.95, not {text}.")
    return found


def _open(
    saved: Path, table: Path | None, model: str | None, seed: int, reading: dict[str, Any]
) -> tuple[sde.Fit, sde.TimeSeries]:
    found = sde.load(saved, model_named(model) if model else None)
    found.seed, layout = seed, found.data.layout
    if table is None:
        return found, found.data
    if not layout:
        raise ValueError(f"{saved} was fitted to arrays, so it knows no layout for {table}.")
    # How one file spells its numbers and dates says nothing about another.
    layout = layout | {"decimal": None, "date_format": None} | _given(reading)
    return found, sde.read_table(table, **layout)


def fit(
    table: Path,
    out: Path,
    model: str,
    objective: str | None,
    method: Any,
    steps: int | None,
    quantiles: str,
    seed: int,
    quiet: bool,
    **reading: Any,
) -> None:
    levels, chosen = _quantiles(quantiles), objective_named(objective) if objective else None
    program, data = model_named(model), sde.read_table(table, **_given(reading))
    _say(f"Read {data!r}.", quiet)
    found = sde.fit(
        program, data, objective=chosen, method=method, steps=steps, seed=seed, progress=not quiet
    )
    found.save(out)
    _say(f"Saved the fit in {out}.", quiet)
    _give(parameters(found, levels), None)


def _summary(draws: xr.Dataset, quantiles: list[float], states: bool) -> pd.DataFrame:
    table = sde.tidy(draws if states else measured(draws), quantiles)
    return table if states else table.drop(columns="site").rename(columns={"name": "channel"})


def forecast(
    saved: Path,
    table: Path | None,
    horizon: int,
    every: float | None,
    at: list[str] | None,
    out: Path | None,
    model: str | None,
    quantiles: str,
    draws: int,
    states: bool,
    seed: int,
    quiet: bool,
    **reading: Any,
) -> None:
    levels, (found, data) = _quantiles(quantiles), _open(saved, table, model, seed, reading)
    times = _numbers(split(at)) if at else data.ahead(horizon, every)
    _say(f"Forecasting {len(data)} series.", quiet)
    _give(_summary(found.forecast(data, times, draws=draws), levels, states), out)


def impute(
    saved: Path,
    table: Path | None,
    at: list[str] | None,
    out: Path | None,
    model: str | None,
    quantiles: str,
    draws: int,
    states: bool,
    seed: int,
    quiet: bool,
    **reading: Any,
) -> None:
    levels, (found, data) = _quantiles(quantiles), _open(saved, table, model, seed, reading)
    _say(f"Filling in {len(data)} series.", quiet)
    drawn = found.smooth(data, _numbers(split(at)) if at else None, draws=draws)
    _give(_summary(drawn, levels, states) if at or states else imputed(drawn, data, levels), out)


def compare(
    table: Path,
    model: list[str],
    objective: list[str] | None,
    out: Path | None,
    quiet: bool,
    **others: Any,
) -> None:
    names = ("method", "steps", "train", "origins", "horizon", "draws", "seed")
    options = {name: others.pop(name) for name in names}
    programs = {text: model_named(text) for text in model}
    objectives = [objective_named(text) for text in objective or ()]
    data = sde.read_table(table, **_given(others))
    _give(sde.compare(programs, data, objectives=objectives, progress=not quiet, **options), out)


def report(
    saved: Path,
    out: Path,
    table: Path | None,
    model: str | None,
    title: str | None,
    strict: bool,
    seed: int,
    quiet: bool,
    **reading: Any,
) -> bool:
    """Whether all checks pass."""
    found, data = _open(saved, table, model, seed, reading)
    _say("Checking the fit, and drawing it.", quiet)
    checks = found.report(out, data, title=title or saved.stem)
    _say(f"{checks!r}\nWrote {out}.", quiet and checks.ok)
    return checks.ok


def models() -> None:
    for name, kind in sde.models.BUILT_IN.items():
        summary = inspect.getdoc(sys.modules[kind.__module__])
        print(f"{name}:{options_of(kind)}".rstrip(":"), f"    {summary}", sep="\n")


def demo(out: Path, steps: int, seed: int) -> None:
    from .demo import run

    print(run(out, steps, seed))
    print(f"\nSee {out / 'report.html'} and {out / 'forecasts.png'}")
