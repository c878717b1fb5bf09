"""One HTML page about a fit, with its pictures inside it."""

from __future__ import annotations

import base64
import io
import warnings
from importlib import resources
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2
import matplotlib as mpl
import pandas as pd
import torch
from matplotlib.figure import Figure

from pyro_sde import __version__
from pyro_sde.inference.guide import prototype
from pyro_sde.paths import Path
from pyro_sde.series import TimeSeries

from . import plots
from .files import write_atomically
from .tidy import parameters

if TYPE_CHECKING:
    from .diagnostics import Diagnosis
    from .results import Fit

_SHOWN, _DRAWS, _TIMES, _MAX_ROWS = 6, 300, 80, 60


class Block(NamedTuple):
    """A section of the page. All of its text is escaped."""

    heading: str
    text: str
    content: Figure | pd.DataFrame | list[str]


def describe(fit: Fit, data: TimeSeries) -> tuple[list[Block], Diagnosis]:
    paths: list[Path] = []
    with fit.scope(), torch.random.fork_rng(devices=[]):
        prototype(fit.model, paths.append, data[:1])
    diagnosis, some = fit.diagnose(data), data[:_SHOWN]
    is_discrete = any(path.is_discrete for path in paths)
    smoothed = fit.smooth(some, None if is_discrete else _between(some), draws=_DRAWS)
    step = paths[0].dt if is_discrete else data.scales.span / 200
    ahead = some.ahead(min(50, max(1, round(data.scales.span / 4 / step))), step)
    forecast = fit.forecast(some, ahead, draws=_DRAWS)
    name = getattr(fit.model, "__name__", type(fit.model).__name__)
    size = f"{len(fit.data)} series with {int(fit.data.mask.sum())} measurements"
    failed = [name for name, check in diagnosis.checks.items() if not check.ok]
    blocks = [
        Block("Model", f"{name}, fitted to {size} of {_listed(fit.data.channels)}.", fit.notes),
        Block(
            "Fit and forecast",
            f"{len(some)} of {len(data)} series. The bands are for a new measurement.",
            plots.fan_chart(some, fitted=smoothed, forecast=forecast),
        ),
        Block(
            "Parameters",
            "Posterior summaries; a value with no spread is a maximum-likelihood estimate."
            if len(table := parameters(fit, [0.05, 0.5, 0.95]))
            else "The model has none to list, apart from its networks' weights.",
            table,
        ),
        Block(
            "Checks",
            f"Failed: {_listed(failed)}." if failed else "All checks pass.",
            _checks(diagnosis),
        ),
    ]
    blocks += [
        Block(
            "Dynamics",
            f"The fitted drift of {path.name}"
            + (", and the median paths, which start at the dots." if path.state_size > 1 else "."),
            plots.phase_portrait(fit, smoothed, path=path.name),
        )
        for path in paths
        if not path.is_discrete
    ]
    blocks += [
        Block(
            "Training", "The loss is minus a bound on the log evidence.", plots.training_curve(fit)
        ),
        Block(
            "Weights",
            "Below the dashed line, few particles carry the answer.",
            plots.weights(fit, diagnosis),
        ),
    ]
    return blocks, diagnosis


def _listed(names: Any) -> str:
    names = list(map(str, names))
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def _between(data: TimeSeries) -> list[torch.Tensor]:
    """Each series' own times up to its last observation, and enough others for a smooth curve."""
    return [
        torch.cat(
            [own[own <= last], torch.linspace(own[0], last, _TIMES, dtype=own.dtype)]
        ).unique()
        for own, last in zip(data.times, data.ends, strict=True)
    ]


def _checks(diagnosis: Diagnosis) -> pd.DataFrame:
    rows = [
        (name, "ok" if x.ok else "FAIL", float(x.value), x.meaning, "" if x.ok else x.advice)
        for name, x in diagnosis.checks.items()
    ]
    table = pd.DataFrame(rows, columns=["check", "result", "value", "meaning", "what to do"])
    return table.iloc[:, :-1] if diagnosis.ok else table


def _render(content: Figure | pd.DataFrame | list[str]) -> dict[str, Any]:
    if isinstance(content, list):
        return {"lines": content}
    if isinstance(content, Figure):
        buffer = io.BytesIO()
        # As text, which the browser can set in any script; and in an <img>, which runs nothing.
        style: Any = plots.STYLE | {"svg.fonttype": "none", "svg.hashsalt": ""}
        with mpl.rc_context(style), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            content.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        return {"image": base64.b64encode(buffer.getvalue()).decode()}
    numeric = [content[x].dtype.kind in "if" for x in content]
    rows = [
        ["" if pd.isna(x) else f"{x:.4g}" if isinstance(x, float) else x for x in row]
        for row in content[:_MAX_ROWS].itertuples(index=False)
    ]
    return {"header": content.columns, "numeric": numeric, "rows": rows, "total": len(content)}


def write_page(path: str | PathLike[str], title: str, blocks: list[Block]) -> None:
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    rendered = [block._asdict() | _render(block.content) for block in blocks]
    write_atomically(
        path, template.render(title=title, blocks=rendered, version=__version__).encode()
    )
