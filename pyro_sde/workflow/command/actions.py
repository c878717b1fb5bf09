"""What each command does, in terms of the public functions."""

import inspect
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

import pyro_sde as sde
from pyro_sde.clock import UNITS
from pyro_sde.inference import ranks
from pyro_sde.tables.dates import read_times
from pyro_sde.workflow import archive
from pyro_sde.workflow.datasets import measured
from pyro_sde.workflow.export import as_csv, write_table
from pyro_sde.workflow.ownership import default_dtype
from pyro_sde.workflow.tidy import imputed, parameters

from .names import model_named, objective_named, options_of, split

_LISTS = ("channels", "covariates", "events", "censored")


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {k: split(x) if k in _LISTS else x for k, x in options.items() if x is not None}


def _say(note: str, quiet: bool) -> None:
    if not quiet and os.environ.get("RANK", "0") == "0":
        print(note, file=sys.stderr)


def _give(table: pd.DataFrame, out: Path | None) -> None:
    if ranks.is_follower():
        return
    if out is None:
        sys.stdout.write(as_csv(table))
    else:
        write_table(table, out)


def _times(at: list[str], data: sde.TimeSeries) -> Tensor:
    """Spelt as in a table, and sorted."""
    found = read_times(pd.Series(split(at), name="--at"), ".", None)
    return torch.tensor(np.sort(data.as_times(found)), dtype=torch.float64)


def _spacing(every: str | None, data: sde.TimeSeries) -> float | None:
    if every is None:
        return None
    found = re.fullmatch(rf"([\d.]+) ?({'|'.join(UNITS)})?", every)
    if not found or bool(found[2]) != bool(data.clock):
        example = f"with a unit ({', '.join(UNITS)}), such as 4h" if data.clock else "such as 0.5"
        raise ValueError(f"every= must be a number {example}, not {every!r}.")
    return float(found[1]) * (UNITS[found[2]][1] / UNITS[data.clock.unit][1] if data.clock else 1)


def _quantiles(text: str) -> list[float]:
    found = sorted(pd.to_numeric(pd.Series(split([text])), errors="coerce"))
    if not all(0 <= q <= 1 for q in found):
        raise ValueError(f"quantiles= must be numbers from 0 to 1, such as 0.05,0.95, not {text}.")
    return found


def _read(table: Path, reading: dict[str, Any]) -> sde.TimeSeries:
    """In float32, which is quicker, if that holds each value with digits to spare."""
    with default_dtype(torch.float64):
        data = sde.read_table(table, **reading)
    values = data.values.nan_to_num().numpy()
    is_short = (values.astype(np.float32).astype(str).astype(float) == values).all()
    if not is_short or (data.scales.mean.abs() > 1e3 * data.scales.change).any():
        return data
    with default_dtype(torch.float32):
        return sde.read_table(table, **reading)


def _open(
    saved: Path, table: Path | None, model: str | None, seed: int, reading: dict[str, Any]
) -> tuple[sde.Fit, sde.TimeSeries]:
    program = None
    if model:  # the tensors that its file makes must be of the fit's kind
        with default_dtype(archive.read(saved)["data"]["values"].dtype):
            program = model_named(model)
    found = sde.load(saved, program, device=reading.pop("device"))
    found.seed, layout = seed, found.data.layout
    if table is None:
        return found, found.data
    if not layout:
        raise ValueError(f"{saved} was fitted to arrays, so it knows no layout for {table}.")
    # How one file spells its numbers and dates says nothing about another.
    layout = layout | {"decimal": None, "date_format": None} | _given(reading)
    data = _read(table, layout | {"censored": layout["channels"]})
    if data.unread:
        print(f"These parts of {table} were not read: {list(data.unread)}.", file=sys.stderr)
    return found, data


def fit(
    table: Path,
    out: Path,
    model: str,
    objective: str | None,
    method: Any,
    steps: int | None,
    device: str,
    quantiles: str,
    seed: int,
    quiet: bool,
    **reading: Any,
) -> None:
    levels, chosen = _quantiles(quantiles), objective_named(objective) if objective else None
    data = _read(table, _given(reading))
    with default_dtype(data.values.dtype):
        program = model_named(model)
    _say(f"Read {data!r}.", quiet)
    checkpoint = (
        out.with_name(out.name + ".checkpoint") if out.is_file() or not out.exists() else None
    )
    options: dict[str, Any] = {"method": method, "steps": steps, "seed": seed, "device": device}
    found = sde.fit(
        program, data, objective=chosen, progress=not quiet, checkpoint=checkpoint, **options
    )
    if ranks.is_follower():
        return
    if found.was_interrupted and checkpoint and checkpoint.exists():
        print(
            f"The fit so far is in {checkpoint}. The same command goes on from it.", file=sys.stderr
        )
    found.finished().save(out)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    _say(f"Saved the fit in {out}.", quiet)
    if len(table_of_parameters := parameters(found, levels)):
        _give(table_of_parameters, None)


def _summary(draws: xr.Dataset, quantiles: list[float], states: bool) -> pd.DataFrame:
    table = sde.tidy(draws if states else measured(draws), quantiles)
    return table if states else table.drop(columns="site").rename(columns={"name": "channel"})


def forecast(
    saved: Path,
    table: Path | None,
    horizon: int,
    every: str | None,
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
    times = _times(at, data) if at else data.ahead(horizon, _spacing(every, data))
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
    drawn = found.smooth(data, _times(at, data) if at else None, draws=draws)
    _give(_summary(drawn, levels, states) if at or states else imputed(drawn, data, levels), out)


def compare(
    table: Path,
    model: list[str],
    objective: list[str] | None,
    out: Path | None,
    quiet: bool,
    **others: Any,
) -> None:
    names = ("method", "steps", "train", "origins", "horizon", "draws", "seed", "device")
    options = {name: others.pop(name) for name in names}
    objectives = [objective_named(text) for text in objective or ()]
    data = _read(table, _given(others))
    with default_dtype(data.values.dtype):
        programs = {text: model_named(text) for text in model}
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
