"""Pictures of draws."""

import xarray as xr
from matplotlib.axes import Axes


def fan(axes: Axes, draws: xr.DataArray, color: str, label: str | None = None) -> None:
    """The median of ``draws`` ``(draw, time)``, with its 50% and 90% bands."""
    low, lower, median, higher, high = draws.quantile([0.05, 0.25, 0.5, 0.75, 0.95], "draw")
    axes.fill_between(draws.time, low, high, color=color, alpha=0.2, linewidth=0)
    axes.fill_between(draws.time, lower, higher, color=color, alpha=0.3, linewidth=0)
    axes.plot(draws.time, median, color=color, label=label)
