"""Score forecasts of held-out observations, and make the simple ones that a model should beat."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_sde.grid import take
from pyro_sde.series import TimeSeries

from .datasets import measured

if TYPE_CHECKING:
    from .results import Fit

_LINE = 5  # observations through which the linear baseline is drawn


class Task(NamedTuple):
    """To forecast some rows of each series from its origin."""

    data: TimeSeries
    origin: Tensor  # [series]
    rows: Tensor  # [series, horizon], padded with -1

    @classmethod
    def after(cls, data: TimeSeries, origin: Tensor, horizon: int) -> "Task":
        """The next observations, of those series that have any."""
        later = data.observed & (data.times > origin[:, None])
        rows = (~later).int().argsort(dim=1, stable=True)[:, :horizon]
        rows = rows.masked_fill(~later.gather(1, rows), -1)
        kept = later.any(1)
        return cls(data[kept], origin[kept], rows[kept, : int(later.sum(1).max())])

    def truth(self) -> np.ndarray:
        """``[series, horizon, channel]``: NaN where missing, censored, or new to its series."""
        data = self.data
        values = data.values.masked_fill(~self.known().any(1, keepdim=True), torch.nan)
        if data.censoring is not None:
            values = values.masked_fill(data.censoring != 0, torch.nan)
        return take(values, self.rows, torch.nan).double().numpy()

    def known(self) -> Tensor:
        """``[series, time, channel]``."""
        return self.data.mask & (self.data.times <= self.origin[:, None])[..., None]

    def forecast(self, fit: "Fit", draws: int) -> np.ndarray:
        """``[draw, series, horizon, channel]``, NaN for a channel that the model leaves out."""
        times = take(self.data.times, self.rows.cummax(1).values)
        found = fit.forecast(self.data, times, origin=self.origin, draws=draws)
        return measured(found).reindex(channel=list(self.data.channels)).to_numpy()

    def line(self, count: int) -> np.ndarray:
        """``[1, series, horizon, channel]``: least squares through the last ``count`` values."""
        known, values = self.known(), self.data.values.double().nan_to_num()
        used = known & (known.flip(1).cumsum(1).flip(1) <= count)
        share = used.double() / used.sum(1, keepdim=True)
        times = (self.data.times - self.origin[:, None])[..., None]
        centre, level = ((share * x).sum(1, keepdim=True) for x in (times, values))
        spread = (share * (times - centre) ** 2).sum(1, keepdim=True)
        slope = (share * (times - centre) * values).sum(1, keepdim=True) / spread
        slope = slope.masked_fill(spread < (1e-6 * self.data.scales.typical_gap) ** 2, 0)
        return (level + slope * (take(times, self.rows) - centre))[None].numpy()


def rolling(data: TimeSeries, first: Tensor, origins: int, horizon: int) -> list[Task]:
    """Up to ``origins`` origins, spread from each series' observation number ``first`` on."""
    if min(origins, horizon) < 1:
        raise ValueError(f"origins and horizon must be at least 1, not {origins} and {horizon}.")
    room = (data.observed.sum(1) - horizon - first).clamp(min=0)
    tasks, previous = [], torch.full((len(data),), -torch.inf)
    for share in torch.linspace(0, 1, min(origins, int(room.max()) + 1)):
        origin = data.time_of(first + (share * room).round())
        # A short series has fewer origins, and none is counted twice.
        fresh, previous = origin.masked_fill(origin == previous, torch.inf), origin
        if (data.observed & (data.times > fresh[:, None])).any():
            tasks.append(Task.after(data, fresh, horizon))
    if not tasks:
        raise ValueError("No series has a second time to forecast. Backtests need longer series.")
    return tasks


def baselines(tasks: list[Task]) -> pd.DataFrame:
    lines = {"hold last": 1, "linear": _LINE}
    return pd.concat(
        score(tasks, [task.line(count) for task in tasks]).assign(model=name)
        for name, count in lines.items()
    )


def crps(draws: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """``E|X − x| − ½ E|X − X'|``, without bias; for a single draw, its absolute error."""
    count = len(draws)
    weights = (2 * np.arange(count) + 1 - count) / max(1, count * (count - 1))
    return np.abs(draws - truth).mean(0) - np.tensordot(weights, np.sort(draws, 0), 1)


def score(tasks: list[Task], forecasts: list[np.ndarray]) -> pd.DataFrame:
    """A row for each channel: ``n`` targets, ``rmse``, ``crps`` and the 90% ``coverage``."""
    channels, rows = tasks[0].data.channels, []
    truths = np.concatenate([task.truth().reshape(-1, len(channels)) for task in tasks])
    drawn = np.concatenate([x.reshape(len(x), -1, len(channels)) for x in forecasts], 1)
    for i, channel in enumerate(channels):
        if not (seen := ~np.isnan(truths[:, i])).any():
            continue
        truth, draws = truths[seen, i], drawn[:, seen, i].astype(float)
        # At these positions among the draws, a calibrated forecast covers exactly 90%.
        low, high = np.quantile(draws, [0.05, 0.95], 0, method="weibull")
        covered = np.where(np.isnan(low), np.nan, (low <= truth) & (truth <= high))
        rows.append(
            {
                "channel": channel,
                "n": len(truth),
                "rmse": np.sqrt(np.mean((draws.mean(0) - truth) ** 2)),
                "crps": crps(draws, truth).mean(),
                "coverage": covered.mean() if len(draws) > 1 else np.nan,
            }
        )
    return pd.DataFrame(rows)
