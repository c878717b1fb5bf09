"""The commands, and their exit codes. Each hands its arguments to ``actions``."""

import importlib
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from . import options as o

BAD_INPUT, DIVERGED, CHECKS_FAILED, INTERRUPTED = 3, 4, 5, 130
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback(
    epilog="Exit codes: 0 done; 2 wrong usage; 3 a table, model or file that cannot be used; "
    "4 the fit diverged; 5 a check failed, under report --strict; 130 Ctrl-C."
)
def main() -> None:
    """Learn stochastic dynamics from irregular, noisy, gappy time series."""


def _as_flags(message: str, names: set[str]) -> str:
    """The library's remedies name keyword arguments, which are options here."""

    def flag(found: re.Match[str]) -> str:
        if found[1] not in names:
            return found[0]
        return " ".join(filter(None, ["--" + found[1].replace("_", "-"), found[2] or found[3]]))

    return re.sub(r"(?<![\w:,])(\w+)=(?:\[('[^']*')\]|('[^']*'))?", flag, message)


def _run(action: str, arguments: dict[str, Any]) -> Any:
    out = arguments.get("out")
    if out and action != "demo":  # before any work that would then be lost
        inputs = [x for key, x in arguments.items() if key != "out" and isinstance(x, Path)]
        if out.is_dir() or not out.resolve().parent.is_dir():
            raise typer.BadParameter("must be a file in a folder that exists.", param_hint="--out")
        if out.exists() and any(map(out.samefile, inputs)):
            raise typer.BadParameter("would overwrite an input.", param_hint="--out")
    try:
        return getattr(importlib.import_module(".actions", __package__), action)(**arguments)
    except BrokenPipeError:
        raise
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    except (ValueError, OSError, NotImplementedError, FloatingPointError) as error:
        typer.echo(f"Error: {_as_flags(str(error), set(arguments))}", err=True)
        raise typer.Exit(DIVERGED if isinstance(error, FloatingPointError) else BAD_INPUT) from None


@app.command()
def fit(
    table: o.Table,
    out: Annotated[Path, typer.Option("--out", "-o", help="Where to save the fit.")],
    time: o.Time,
    model: o.Model,
    series: o.Series = None,
    channels: o.Channels = None,
    covariates: o.Covariates = None,
    events: o.Events = None,
    censored: o.Censored = None,
    variable: o.Variable = None,
    value: o.Value = None,
    decimal: o.Decimal = None,
    date_format: o.DateFormat = None,
    unit: o.Unit = None,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    objective: o.Objective = None,
    method: o.FitMethod = o.Method.auto,
    steps: o.Steps = None,
    quantiles: o.Quantiles = o.QUANTILES,
    device: o.Device = "cpu",
    seed: o.Seed = 0,
    quiet: o.Quiet = False,
) -> None:
    """Fit a model to a table, save the fit, and print its parameters."""
    _run("fit", locals())


@app.command()
def forecast(
    saved: o.Saved,
    table: o.OtherTable = None,
    horizon: Annotated[int, typer.Option(min=1, help="Times after each series' last value.")] = 10,
    every: Annotated[
        str | None,
        typer.Option(help="Their spacing, such as 0.5, or for dates 4h. By default, the usual."),
    ] = None,
    at: Annotated[
        list[str] | None,
        typer.Option(metavar="T,T", help="These times instead, from the data before the first."),
    ] = None,
    out: o.OutTable = None,
    model: o.OwnModel = None,
    quantiles: o.Quantiles = o.QUANTILES,
    draws: o.Draws = 400,
    states: o.States = False,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    decimal: o.Decimal = None,
    date_format: o.DateFormat = None,
    device: o.Device = "cpu",
    seed: o.Seed = 0,
    quiet: o.Quiet = False,
) -> None:
    """Forecast each series. Rows without measurements can hold planned doses and covariates."""
    _run("forecast", locals())


@app.command()
def impute(
    saved: o.Saved,
    table: o.OtherTable = None,
    at: Annotated[
        list[str] | None, typer.Option(metavar="T,T", help="These times, and not the table's.")
    ] = None,
    out: o.OutTable = None,
    model: o.OwnModel = None,
    quantiles: o.Quantiles = o.QUANTILES,
    draws: o.Draws = 400,
    states: o.States = False,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    decimal: o.Decimal = None,
    date_format: o.DateFormat = None,
    device: o.Device = "cpu",
    seed: o.Seed = 0,
    quiet: o.Quiet = False,
) -> None:
    """Fill in missing values, from the data on both sides of them."""
    _run("impute", locals())


@app.command()
def compare(
    table: o.Table,
    time: o.Time,
    model: o.Models,
    series: o.Series = None,
    channels: o.Channels = None,
    covariates: o.Covariates = None,
    events: o.Events = None,
    censored: o.Censored = None,
    variable: o.Variable = None,
    value: o.Value = None,
    decimal: o.Decimal = None,
    date_format: o.DateFormat = None,
    unit: o.Unit = None,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    objective: o.Objectives = None,
    method: o.FitMethod = o.Method.auto,
    steps: o.Steps = None,
    train: Annotated[float, typer.Option(help="The share of each series that is fitted.")] = 0.6,
    origins: Annotated[int, typer.Option(min=1, help="Spread over the rest.")] = 10,
    horizon: Annotated[int, typer.Option(min=1, help="Observations forecast from each.")] = 1,
    draws: o.Draws = 200,
    out: o.OutTable = None,
    device: o.Device = "cpu",
    seed: o.Seed = 0,
    quiet: o.Quiet = False,
) -> None:
    """Backtest models or objectives from rolling origins, beside two simple baselines."""
    _run("compare", locals())


@app.command()
def report(
    saved: o.Saved,
    out: Annotated[Path, typer.Option("--out", "-o", help="The HTML file.")],
    table: o.OtherTable = None,
    model: o.OwnModel = None,
    title: Annotated[str | None, typer.Option(help="By default, the fit's file name.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 5 if a check fails.")] = False,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    decimal: o.Decimal = None,
    date_format: o.DateFormat = None,
    device: o.Device = "cpu",
    seed: o.Seed = 0,
    quiet: o.Quiet = False,
) -> None:
    """Write one self-contained page: pictures, parameters and checks."""
    if not _run("report", locals()) and strict:
        raise typer.Exit(CHECKS_FAILED)


@app.command()
def models() -> None:
    """List the built-in models and their options."""
    _run("models", {})


@app.command()
def demo(
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder to write.")] = Path("demo"),
    steps: Annotated[int, typer.Option(min=1, help="Training steps for each objective.")] = 1000,
    seed: o.Seed = 0,
) -> None:
    """Simulate FitzHugh–Nagumo with gaps, fit it under Rényi and EnKO, and forecast."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise typer.BadParameter(
            f"cannot make {out}: {error.strerror}.", param_hint="--out"
        ) from error
    _run("demo", locals())
