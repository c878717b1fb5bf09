"""Forecasts from every row to each of the next ones, and the EnKO paper's scores of them."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyro_sde.inference.filtering import causal_filter, filtered_means
from pyro_sde.inference.joint import Program, run_joint
from pyro_sde.laws import moments, unvalidated
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries
from pyro_sde.sites import rows_at

from .draws import smoothed_paths
from .likelihood import at_centre

if TYPE_CHECKING:
    import pandas as pd

_ROWS_AT_ONCE = 8000


@torch.no_grad()
def predict(
    model: Program,
    guide: Program,
    data: TimeSeries,
    horizon: int,
    causal: bool,
    draws: int,
    particles: int,
) -> Tensor:
    """As ``_forecasts``, from states given the data up to each origin, or else all of them."""

    def run(path: Path, proposal: Proposal) -> Tensor:
        if causal:
            found = causal_filter(path, particles, draws, filtered_means(path, particles))
            return _forecasts(path, found.take(draws), horizon, is_random=True)
        states = smoothed_paths(path, proposal, draws, particles)[0].states
        return _forecasts(path, states, horizon, is_random=False)

    rows, found = data.times.shape[1], []
    with at_centre(guide, data):
        for index in torch.arange(len(data)).split(max(1, _ROWS_AT_ONCE // rows)):
            paths = run_joint(model, guide, run, data[index]).paths
            means = torch.stack([x for _, x in paths]).nanmean(0)
            found.append(torch.nn.functional.pad(means, (0, 0, 0, rows - means.shape[2])))
    return torch.cat(found, 1)


def _forecasts(path: Path, states: Tensor, horizon: int, is_random: bool) -> Tensor:
    """``[k, series, origin, channel]``: the mean of the row ``k + 1`` after each origin's row.

    One pass of the solver restarts at every ``horizon``-th row, and so serves all those origins.
    """
    grid, data, draws = path.grid, path.data, states.shape[2]
    series, steps = (grid.row >= 0).nonzero(as_tuple=True)
    rows, inputs = grid.row[series, steps], rows_at(path.inputs, series, steps)
    inputs = {key: x.repeat_interleave(draws, 0) for key, x in inputs.items()}
    found = states.new_full((horizon, *data.values.shape), torch.nan)
    for phase in range(horizon):
        restarts = (grid.row >= 0) & (grid.row % horizon == phase)
        noise = path.draw_noise(draws, simulates=True)
        solved = path.solve(
            states[0],
            noise if is_random else states.new_zeros(()).expand(noise.shape),
            restarts=states.masked_fill(~restarts.T[..., None, None], torch.nan),
            is_blind=True,
        )["state"][steps, series]
        k = (rows - phase - 1) % horizon
        kept = rows - k - 1 >= 0
        for emission in path.emissions:
            with unvalidated():
                mean = moments(emission.distribution(solved.flatten(0, 1), inputs))[0]
            mean = emission.as_channels(mean, len(rows) * draws).unflatten(0, (-1, draws)).mean(1)
            columns = torch.tensor([data.channels.index(name) for name in emission.channels])
            found[k[kept, None], series[kept, None], (rows - k - 1)[kept, None], columns] = mean[
                kept
            ]
    return found


def k_step_scores(predicted: np.ndarray, values: np.ndarray, first: int = 0) -> "pd.DataFrame":
    """Equations 4 and 5 of the EnKO paper, over the observed origins from row ``first`` on.

    Args:
        predicted: As ``predict`` gives it.
        values: ``[series, time, channel]``.

    Returns:
        For each ``k``, ``mse``, summed over channels, and ``r2``, against each series' own mean.
    """
    import pandas as pd

    rows = {}
    for k, guesses in enumerate(predicted, 1):
        is_origin = ~np.isnan(values[:, first:-k]).all(-1, keepdims=True)
        truth: Any = np.ma.masked_invalid(np.where(is_origin, values[:, first + k :], np.nan))
        errors = np.where(truth.mask, 0, (truth.data - guesses[:, first:-k]) ** 2)
        spread = ((truth - truth.mean(1, keepdims=True)) ** 2).sum()
        mse = (errors.sum((0, 1)) / truth.count((0, 1)).clip(1)).sum()
        rows[k] = {"mse": mse, "r2": 1 - errors.sum() / spread}
    return pd.DataFrame.from_dict(rows, "index").rename_axis("k")
