"""Learn a neuron's dynamics from its voltage alone, and forecast series not seen in training."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from torch import Tensor

import pyro_sde as sde
from pyro_sde.inference import EnKO, RenyiELBO
from pyro_sde.workflow import plots
from pyro_sde.workflow.ownership import seeded
from pyro_sde.workflow.plots import fan
from pyro_sde.workflow.report import Block, write_page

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


def run(out: Path, steps: int, seed: int) -> str:
    """Write a report and a picture of the forecasts, and give the scores on held-out series."""
    with seeded(seed):
        (training, _), (held_out, complete) = _simulate(_TRAINING), _simulate(_HELD_OUT)
    past, future = held_out.until(_TIMES[_KNOWN - 1]), complete[:, _KNOWN:].numpy()
    last = past.values[torch.arange(len(past)), past.lengths - 1][:, None].numpy()

    def error_of(guess: np.ndarray | float) -> dict[str, float]:
        return {"forecast RMSE": float(np.sqrt(np.mean((future - guess) ** 2)))}

    rows = {
        "hold last value": error_of(last),
        "training mean": error_of(float(training.scales.mean)),
    }
    blocks = []
    figure = Figure(figsize=(11, 6.5), layout="constrained")
    panels = figure.subplots(_SHOWN, 2, sharex=True, sharey=True, squeeze=False)
    objectives = {"Rényi, α = 0": RenyiELBO(0, num_particles=8), "EnKO": EnKO(num_particles=8)}
    for (name, objective), column, color in zip(
        objectives.items(), panels.T, ("C0", "C1"), strict=True
    ):
        start = time.perf_counter()
        model = sde.models.LatentSDE(num_channels=1, latent_dim=2, decoder="linear")
        fit = sde.fit(
            model, training, objective=objective, steps=steps, batch_size=16, seed=seed
        ).finished()
        seconds = time.perf_counter() - start
        forecast = fit.forecast(held_out, _TIMES[_KNOWN:]).x
        low, high = forecast.quantile([0.05, 0.95], "draw").to_numpy()
        rows[name] = error_of(forecast.mean("draw").to_numpy()) | {
            "90% band covers": float(np.mean((low <= future) & (future <= high))),
            "log evidence": fit.log_evidence(held_out) / len(held_out),
            "fit time, s": seconds,
        }

        smoothed = fit.smooth(past[:_SHOWN], _TIMES[:_KNOWN])
        filled = smoothed.x
        blocks += [
            Block(
                f"{name}: dynamics",
                "The learned drift of the hidden state, and the paths of those three series.",
                plots.phase_portrait(fit, smoothed),
            ),
            Block(f"{name}: training", "The loss at each step.", plots.training_curve(fit)),
        ]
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
    figure.savefig(out / "forecasts.png", dpi=130)
    scores = pd.DataFrame(rows).T
    note = f"Means over {_HELD_OUT} held-out series. Noise alone gives an RMSE of 0.1."
    setting = (
        f"A neural SDE learned from the voltages of {_TRAINING} simulated FitzHugh–Nagumo neurons, "
        "with about 40% of the values missing, and forecasts others."
    )
    first = [
        Block("Forecasts", setting, figure),
        Block("Scores", note, scores.reset_index(names="")),
    ]
    write_page(out / "report.html", "pyro-sde demo", first + blocks)
    return f"{scores.to_string(na_rep='', float_format='{:.3g}'.format)}\n\n{note}"
