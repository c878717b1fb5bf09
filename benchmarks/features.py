"""Work that has no peer in JAX: each objective with each guide, the queries, and the interfaces."""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch

import pyro_sde as sde
from pyro_sde import inference

GUIDES = ["GRUGuide", "LinearizedGuide", "DriftGuide", "PriorGuide"]
OBJECTIVES = ["RenyiELBO", "EnKO", "FIVO", "PSVO"]
QUERIES = ["filter", "smooth", "forecast", "simulate", "log_evidence", "to_arviz"]
# A model, and how many series, times and channels it is given.
PROBLEMS = {
    "one series, global sites": (sde.models.OrnsteinUhlenbeck, 1, 100, 1),
    "64 series, neural": (sde.models.LatentSDE, 64, 200, 3),
}
_folder = tempfile.TemporaryDirectory()


def waves(lengths: list[int], channels: int) -> sde.TimeSeries:
    """Noisy, at irregular times."""
    random = np.random.default_rng(0)
    times = [random.uniform(0.5, 1.5, n).cumsum() for n in lengths]
    values = [np.sin(t[:, None] / 3 + random.uniform(0, 6, channels)) for t in times]
    return sde.TimeSeries(times, [random.normal(x, 0.1) for x in values])


def svi_step(
    model: Callable, data: sde.TimeSeries, guide: str, objective: str
) -> Callable[[], float]:
    guide, objective = getattr(inference, guide)(model), getattr(inference, objective)()
    return partial(
        pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), objective).step, data
    )


def pairing(guide: str, objective: str) -> Callable[[], float]:
    return svi_step(sde.models.LatentSDE(latent_dim=2), waves([100] * 8, 1), guide, objective)


def ragged(lengths: list[int]) -> Callable[[], float]:
    return svi_step(sde.models.LatentSDE(), waves(lengths, 2), "GRUGuide", "RenyiELBO")


@functools.cache
def _fitted(problem: str) -> sde.Fit:
    model, series, times, channels = PROBLEMS[problem]
    return sde.fit(model(), waves([times] * series, channels), steps=100, seed=0, progress=False)


def query(problem: str, name: str) -> Callable[[], object]:
    fit = _fitted(problem)
    data = fit.data.until(0.9 * fit.data.ends)  # new data, so that nothing of the fit's is reused
    arguments = {"forecast": (data, data.ahead(20)), "simulate": (torch.arange(200),)}
    return partial(getattr(fit, name), *arguments.get(name, (data,)))


def table(series: int, times: int, channels: int) -> Path:
    data, path = waves([times] * series, channels), Path(_folder.name) / f"{series}.csv"
    frame = pd.DataFrame(data.values.flatten(0, 1), columns=[f"x{i}" for i in range(channels)])
    frame.assign(t=data.times.flatten(), id=np.arange(series).repeat(times)).to_csv(
        path, index=False
    )
    return path


def reading(series: int, times: int, channels: int) -> Callable[[], object]:
    return partial(sde.read_csv, table(series, times, channels), time="t", series="id")


def interfaces(series: int, times: int, channels: int, steps: int) -> dict[str, float]:
    """Seconds for each further step through each interface, and for the command's start."""
    path = table(series, times, channels)
    data = sde.read_csv(path, time="t", series="id")

    def by_svi(steps: int) -> None:
        pyro.clear_param_store()
        step = svi_step(sde.models.LatentSDE(), data, "GRUGuide", "RenyiELBO")
        for _ in range(steps):
            step()

    def by_fit(steps: int) -> None:
        sde.fit(sde.models.LatentSDE(), data, steps=steps, progress=False)

    def by_command(steps: int) -> None:
        options = f"--time t --series id --model latent-sde --steps {steps}".split()
        command = [Path(sys.executable).with_name("pyro-sde"), "fit", path, *options]
        subprocess.run(
            [*command, "--out", path.with_suffix(".fit")], check=True, capture_output=True
        )

    found = {}
    for name, run in {"SVI": by_svi, "fit": by_fit, "the command": by_command}.items():
        marks = [time.perf_counter()]
        for count in (2, 2, 2 + steps):
            run(count)
            marks.append(time.perf_counter())
        _, short, long = np.diff(marks)
        found[name] = (long - short) / steps
    return found | {"the command, without its steps": short}
