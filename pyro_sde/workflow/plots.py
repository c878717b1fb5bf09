"""Pictures of fits and draws. Each function gives a matplotlib ``Figure``, and needs no display."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyro_sde.series import TimeSeries

from .datasets import measured

if TYPE_CHECKING:
    from .diagnostics import Diagnosis
    from .results import Fit

__all__ = ["fan_chart", "phase_portrait", "skeletons", "training_curve", "weights"]

_MAX_SERIES, _MAX_CHANNELS = 6, 4
STYLE = {
    "text.parse_math": False,  # a name with dollar signs is still a name
    "text.usetex": False,
    "date.converter": "concise",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
Arguments = ParamSpec("Arguments")


def _styled(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    @wraps(draw)
    def styled(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        with mpl.rc_context(STYLE):  # type: ignore[arg-type]
            return draw(*args, **kwargs)

    return styled


def _shown_times(data: TimeSeries) -> np.ndarray:
    return data.times.numpy() if data.clock is None else data.clock.moments(data.times)


def _on_axis(times: np.ndarray) -> np.ndarray:
    return times / np.timedelta64(1, "h") if times.dtype.kind == "m" else times


def _time_label(data: TimeSeries | None) -> str:
    if data is not None and data.clock is not None and data.clock.origin is None:
        return "hours"
    return str(data.layout.get("time", "time")) if data is not None else "time"


def fan(axes: Axes, draws: xr.DataArray, color: str, label: str | None = None) -> None:
    """The median of ``draws`` ``(draw, time)``, with its 50% and 90% bands."""
    times = _on_axis(draws["times" if "times" in draws.coords else "time"].to_numpy())
    low, lower, median, higher, high = np.quantile(draws, [0.05, 0.25, 0.5, 0.75, 0.95], 0)
    axes.fill_between(times, low, high, color=color, alpha=0.2, linewidth=0)
    axes.fill_between(times, lower, higher, color=color, alpha=0.3, linewidth=0)
    axes.plot(times, median, color=color, label=label)


def _dots(axes: Axes, data: TimeSeries, series: int, channel: int) -> None:
    times, values = _on_axis(_shown_times(data)[series]), data.values[series, :, channel].numpy()
    sides = 0 * values if data.censoring is None else data.censoring[series, :, channel].numpy()
    marks = {0: (".", "measured"), -1: ("v", "below this"), 1: ("^", "above this")}
    for side, (marker, label) in marks.items():
        if (chosen := (sides == side) & ~np.isnan(values)).any():
            size = 5 if chosen.sum() < 100 else 2.5
            axes.plot(times[chosen], values[chosen], "k" + marker, markersize=size, label=label)
    for time in times[data.eventful[series].numpy()]:
        axes.axvline(time, color="C2", linewidth=0.8, linestyle=":", label="event")


@_styled
def fan_chart(data: TimeSeries | None = None, **draws: xr.Dataset) -> Figure:
    """The first 6 series and 4 channels of some queries' results, labelled by their keywords."""
    if not draws:
        raise TypeError("Pass some draws by name, as in fan_chart(data, forecast=...).")
    found = {label: measured(x) for label, x in draws.items()}
    first = next(iter(found.values()))
    ids = first.series.to_numpy().tolist()[:_MAX_SERIES]
    channels = first.channel.to_numpy().tolist()[:_MAX_CHANNELS]
    cells = [(i, j) for i in range(len(ids)) for j in range(len(channels))]
    columns = len(channels) if len(ids) > 1 < len(channels) else 2 if len(cells) > 2 else 1
    rows = -(-len(cells) // columns)
    figure = Figure(figsize=(10, 0.9 + (3 if rows == 1 else 2.1) * rows))
    legend: Any = {}
    for place, (i, j) in enumerate(cells, 1):
        axes = figure.add_subplot(rows, columns, place)
        for color, (label, x) in enumerate(found.items()):
            fan(axes, x.isel(series=i, channel=j), f"C{color}", f"{label}: median, 50%, 90%")
        if data is not None:
            _dots(axes, data, data.ids.index(ids[i]), data.channels.index(channels[j]))
        axes.set(ylabel=str(channels[j]), title=f"series {ids[i]}" if len(ids) > 1 else "")
        legend |= {label: x for x, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.supxlabel(_time_label(data), fontsize="medium")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
    return figure


@_styled
def phase_portrait(
    fit: Fit, smoothed: xr.Dataset, coordinates: tuple[int, int] = (0, 1), path: str = "z"
) -> Figure:
    """The fitted drift of the first series over two coordinates, under the paths in ``smoothed``.

    Other coordinates are held at their means. For a state of one coordinate, the drift is a curve.
    """
    states, figure = smoothed[path].median("draw").to_numpy(), Figure(figsize=(6.5, 4.8))
    axes, visited = figure.add_subplot(), states[np.isfinite(states).all(-1)]
    low, high = visited.min(0), visited.max(0)
    margin = 0.08 * np.where(high > low, high - low, 1)
    # A positive state stays so.
    low, high = np.where(low > 0, np.maximum(low - margin, low / 2), low - margin), high + margin
    options: Any = {"t": float(fit.data.starts[0]), "path": path}
    if states.shape[-1] == 1:
        z = np.linspace(low, high, 60)
        drift = fit.drift(z, **options)[..., 0].assign_coords(times=("point", z[:, 0]))
        fan(axes, drift, "C0", "median, 50%, 90%")
        axes.axhline(0, color="grey", linewidth=0.8)
        axes.set(xlabel="state", ylabel="drift")
        axes.legend()
        return figure
    pair = list(coordinates)
    x, y = np.meshgrid(*(np.linspace(low[i], high[i], 24) for i in pair))
    z = np.tile(visited.mean(0), (x.size, 1))
    z[:, pair] = np.stack([x.ravel(), y.ravel()], -1)
    u, v = fit.drift(z, draws=20, **options).mean("draw")[:, pair].to_numpy().T.reshape(2, *x.shape)
    axes.streamplot(x, y, u, v, color="0.7", linewidth=0.7, arrowsize=0.8)
    for line in states[:_MAX_SERIES, :, pair]:
        [drawn] = axes.plot(*line.T, linewidth=1.4)
        axes.plot(*line[np.isfinite(line).all(-1)][0], "o", color=drawn.get_color())
    axes.set(xlabel=f"state {pair[0]}", ylabel=f"state {pair[1]}")
    return figure


@_styled
def training_curve(fit: Fit) -> Figure:
    """The loss at each step, and its running median."""
    figure, losses = Figure(figsize=(6.5, 3)), xr.DataArray(fit.losses, dims="step")
    axes, window = figure.add_subplot(), max(1, len(losses) // 25)
    axes.plot(losses, color="C0", alpha=0.35, linewidth=0.7)
    axes.plot(losses.rolling(step=window, center=True, min_periods=1).median(), color="C0")
    low, high = np.nanquantile(losses, [0, 0.95])  # the first steps would flatten the rest
    if high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))
    axes.set(xlabel="step", ylabel="loss")
    return figure


@_styled
def weights(fit: Fit, diagnosis: Diagnosis) -> Figure:
    """How many particles count at each observation, and the parameters' weights or chains."""
    found, figure = fit.corrected, Figure(figsize=(10 if fit.corrected else 6.5, 3))
    panels = figure.subplots(1, 2 if found else 1, squeeze=False)[0]
    for shares in diagnosis.diversity.values():
        for row in shares:
            panels[0].plot(row[~np.isnan(row)], ".-", color="C0", alpha=0.5, markersize=2, lw=0.7)
    panels[0].axhline(0.2, color="C3", linewidth=0.8, linestyle="--")
    panels[0].set(ylim=(0, 1.05), xlabel="observation", ylabel="effective share of particles")
    if found and found.is_mcmc:
        panels[1].plot(found.stats["lp"].T, linewidth=0.6)
        panels[1].set(xlabel="MCMC step", ylabel="log-density of each chain")
    elif found:
        heaviest = found.log_weights.flatten().softmax(0).sort(descending=True).values
        panels[1].plot(heaviest * len(heaviest))
        panels[1].axhline(1, color="grey", linewidth=0.8)
        panels[1].set(xlabel="parameter draws, heaviest first", ylabel="weight over its mean")
    return figure


@_styled
def skeletons(parents: Sequence[int], **motions: Any) -> Figure:
    """A row of poses for each motion ``[frame, joint · 3]``, with y up, from one point of view."""
    poses = {name: np.asarray(x).reshape(-1, len(parents), 3) for name, x in motions.items()}
    first = next(iter(poses.values()))
    # Seen across the way that the first motion is widest.
    across = np.linalg.svd((first - first[:, :1])[..., [0, 2]].reshape(-1, 2), False)[2][0]
    figure = Figure(figsize=(1.5 * len(first) + 0.5, 2.4 * len(poses)))
    panels = figure.subplots(len(poses), len(first), sharex="col", sharey=True, squeeze=False)
    for color, (row, (name, frames)) in enumerate(zip(panels, poses.items(), strict=True)):
        for axes, pose in zip(row, frames, strict=True):
            flat = np.stack([pose[:, [0, 2]] @ across, pose[:, 1]], -1)
            bones = flat[[[i, parent] for i, parent in enumerate(parents) if parent >= 0]]
            axes.plot(*bones.T, color=f"C{color}", linewidth=1.5)
            axes.set(aspect="equal", xticks=[])
            if color == 0:
                axes.set_xlim(flat[0, 0] - 0.7, flat[0, 0] + 0.7)
        row[0].set_ylabel(name)
    return figure
