"""The ``pyro-sde`` command."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Learn stochastic dynamics from irregular, noisy, gappy time series."""


@app.command()
def demo(
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder for the picture.")] = Path(
        "demo"
    ),
    steps: Annotated[int, typer.Option(min=1, help="Training steps for each objective.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="For the data and the fits.")] = 0,
) -> None:
    """Simulate FitzHugh–Nagumo with gaps, fit it under Rényi and EnKO, and forecast."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise typer.BadParameter(
            f"cannot make {out}: {error.strerror}.", param_hint="--out"
        ) from error

    from .demo import run

    table, figure = run(steps, seed)
    typer.echo(table)
    figure.savefig(out / "forecasts.png", dpi=130)
    typer.echo(f"\nForecasts drawn in {out / 'forecasts.png'}")
