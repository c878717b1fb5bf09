"""The command's options. Nothing here imports torch, so that help is quick."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


def _table(text: str, metavar: str = "COLUMN") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Table", show_default=False)


def _fitting(text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Fitting", show_default=False, **limits)


class Method(StrEnum):
    auto = "auto"
    svi = "svi"
    pmmh = "pmmh"


_FILE: dict[str, Any] = {"exists": True, "dir_okay": False, "show_default": False}
Table = Annotated[Path, typer.Argument(help="CSV, TSV, xlsx or Parquet.", **_FILE)]
Saved = Annotated[Path, typer.Argument(metavar="FIT", help="What fit wrote.", **_FILE)]
OtherTable = Annotated[
    Path | None,
    typer.Argument(help="Other data, laid out like the fitted table. By default, that.", **_FILE),
]

Time = Annotated[str, _table("Times: numbers, dates or durations.")]
Series = Annotated[str | None, _table("Series labels, if there are several series.")]
Channels = Annotated[list[str] | None, _table("Measurements. By default, the rest.", "A,B")]
Covariates = Annotated[list[str] | None, _table("Values that the model is given.", "A,B")]
Events = Annotated[list[str] | None, _table("Amounts of events, such as doses.", "A,B")]
Censored = Annotated[list[str] | None, _table("Channels with limits such as <0.1.", "A,B")]
Variable = Annotated[str | None, _table("In a long table, what each row holds.")]
Value = Annotated[str | None, _table("In a long table, the values.")]
Decimal = Annotated[str | None, _table("The decimal mark, if that is ambiguous.", ".|,")]
DateFormat = Annotated[str | None, _table("Such as %d/%m/%Y, if that is ambiguous.", "FORMAT")]
Unit = Annotated[str | None, _table("Of dates or durations, in rates.", "s|min|h|d|w|mo|y")]
Sheet = Annotated[str | None, _table("Of a workbook, if several would do.", "NAME")]
Encoding = Annotated[str | None, _table("Of a text file that is not UTF-8.", "NAME")]

_MODEL = (
    "A name from `pyro-sde models`, with any options (sir:population=763), or file.py:function."
)
_OBJECTIVE = "renyi, enko, fivo or psvo, with any options (renyi:alpha=0.5). By default, chosen."
Model = Annotated[str, _fitting(_MODEL)]
Models = Annotated[list[str], _fitting(_MODEL + " Repeat it for several.")]
OwnModel = Annotated[
    str | None, typer.Option(metavar="FILE.py:NAME", help="The model, if it is your own.")
]
Objective = Annotated[str | None, _fitting(_OBJECTIVE)]
Objectives = Annotated[list[str] | None, _fitting(_OBJECTIVE + " Repeat it for several.")]
FitMethod = Annotated[Method, _fitting("After training: correct the draws, nothing, or MCMC.")]
Steps = Annotated[int | None, _fitting("Training steps. By default, until settled.", min=1)]
Device = Annotated[str, typer.Option(metavar="cpu|cuda", help="Where the loops over time run.")]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of all random draws.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]

Draws = Annotated[int, typer.Option(min=2, help="From which the quantiles are taken.")]
Quantiles = Annotated[str, typer.Option(metavar="Q,Q", help="To report.")]
States = Annotated[bool, typer.Option("--states", help="Give hidden states and parameters too.")]
OutTable = Annotated[
    Path | None,
    typer.Option("--out", "-o", help="CSV, TSV, xlsx or Parquet. By default, standard output."),
]
QUANTILES = "0.05,0.25,0.5,0.75,0.95"
