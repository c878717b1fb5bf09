"""Learn a neuron's dynamics from its voltage alone, and forecast series not seen in training."""

import time

import numpy as np
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from torch import Tensor

import pyro_sde as sde
from pyro_sde.inference import EnKO, RenyiELBO

from .ownership import seeded
from .plots import fan

_TIMES = torch.arange(120, dtype=torch.float64) * 0.15
_KNOWN = 80  # times before the forecast
_TRAINING, _HELD_OUT, _SHOWN = 64, 32, 3


def _fitzhugh_nagumo(data: sde.TimeSeries) -> Tensor:
    def drift(t: Tensor, z: Tensor) -> Tensor:
        v, w = z.unbind(-1)
        return torch.stack([v - v**3 / 3 - w + 1, 0.56 + v - 0.056 * w], -1)

    process = sde.SDE(drift, 0.05, dist.Normal(torch.zeros(2), 1.5).to_event(1))
    with data.plate():
        z = sde.path("z", process, data, dt=0.01)
        return sde.observe("x", z, lambda t, z: dist.Normal(z[..., :1], 0.1), data)


def _simulate(series: int) -> tuple[sde.TimeSeries, Tensor]:
    """Data that lack 30% of their values and one long stretch each, and the values in full."""
    values = _fitzhugh_nagumo(sde.TimeSeries.unobserved(_TIMES, series=series))
    since_gap = torch.arange(len(_TIMES))[:, None] - torch.randint(10, 50, (series, 1, 1))
    kept = (torch.rand(values.shape) > 0.3) & ((since_gap < 0) | (since_gap >= 15))
    return sde.TimeSeries(_TIMES, values, mask=kept, channels=["voltage"]), values


def run(steps: int, seed: int) -> tuple[str, Figure]:
    """A table of scores on held-out series, and a picture of their forecasts."""
    with seeded(seed):
        (training, _), (held_out, complete) = _simulate(_TRAINING), _simulate(_HELD_OUT)
    past, future = held_out.until(_TIMES[_KNOWN - 1]), complete[:, _KNOWN:].numpy()
    last = past.values[torch.arange(len(past)), past.lengths - 1][:, None].numpy()

    def error_of(guess: np.ndarray | float) -> str:
        return f"{np.sqrt(np.mean((future - guess) ** 2)):14.3f}"

    rows = [
        f"{'':18}{'forecast RMSE':>14}{'90% band covers':>17}{'log evidence':>14}{'fit time':>10}",
        f"{'hold last value':18}{error_of(last)}",
        f"{'training mean':18}{error_of(float(training.scales.mean))}",
    ]
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    panels = figure.subplots(_SHOWN, 2, sharex=True, sharey=True, squeeze=False)
    objectives = {"Rényi, α = 0": RenyiELBO(0, num_particles=8), "EnKO": EnKO(num_particles=8)}
    for (name, objective), column, color in zip(
        objectives.items(), panels.T, ("C0", "C1"), strict=True
    ):
        start = time.perf_counter()
        model = sde.models.LatentSDE(num_channels=1, latent_dim=2, decoder="linear")
        fit = sde.fit(model, training, objective=objective, steps=steps, batch_size=16, seed=seed)
        seconds = time.perf_counter() - start
        forecast = fit.forecast(held_out, _TIMES[_KNOWN:]).x
        low, high = forecast.quantile([0.05, 0.95], "draw").to_numpy()
        error = error_of(forecast.mean("draw").to_numpy())
        covered = np.mean((low <= future) & (future <= high))
        evidence = fit.log_evidence(held_out) / len(held_out)
        rows.append(f"{name:18}{error}{covered:17.0%}{evidence:14.1f}{seconds:8.0f} s")

        filled = fit.smooth(past[:_SHOWN], _TIMES[:_KNOWN]).x
        for i, axes in enumerate(column):
            fan(axes, filled[:, i, :, 0], "grey", "filled in")
            fan(axes, forecast[:, i, :, 0], color, "forecast, 50% and 90%")
            axes.plot(past.times[i], past.values[i], "k.", markersize=4, label="given")
            axes.plot(_TIMES[_KNOWN:], future[i], "kx", markersize=3, label="withheld")
        column[0].set_title(name)
        column[-1].set_xlabel("time")
        column[0].legend(fontsize="small", ncols=4, loc="upper center", frameon=False)
    panels[0, 0].set_ylim(-3.5, 4.5)
    figure.supylabel("voltage of three held-out series", fontsize="medium")
    note = f"\nMeans over {_HELD_OUT} held-out series. Noise alone gives an RMSE of 0.1."
    return "\n".join([*rows, note]), figure
