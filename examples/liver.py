"""Forecast each next visit of held-out patients with primary biliary cirrhosis.

    python examples/liver.py [pbcseq.csv]

The table is R's survival::pbcseq (Murtaugh et al. 1994; Therneau and Grambsch 2000). Scores are of
the logarithms of the laboratory values.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from real_tables import from_arguments

import pyro_sde as sde

LABS = ["bili", "albumin", "platelet", "protime"]


def model(data: sde.TimeSeries) -> None:
    """Each value drifts at a rate that depends on all of them, and has heavy-tailed errors."""
    scales, size, positive = data.scales, len(LABS), dist.constraints.positive
    trend = pyro.param("trend", torch.zeros(size))
    coupling = pyro.param("coupling", torch.zeros(size, size))
    sigma = pyro.param("sigma", scales.change / 2, constraint=positive)
    noise = pyro.param("noise", scales.change / 2, constraint=positive)

    def drift(t, z):
        return 0.1 * scales.spread * (trend + (z - scales.mean) / scales.spread @ coupling)

    process = sde.SDE(drift, sigma, dist.Normal(scales.mean, scales.spread).to_event(1))
    with data.plate():
        z = sde.path("z", process, data, dt=1.0)
        sde.observe("x", z, lambda t, z: dist.StudentT(4.0, z, noise), data)


def next_visits(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(year=table.day / 365.25, **np.log(table[LABS]))
    data = sde.TimeSeries.from_frame(table, "year", "id", LABS)
    is_held_out = np.random.default_rng(0).random(len(data)) < 0.3
    fitted = sde.fit(model, data[~is_held_out], seed=0)
    return fitted.backtest(data[is_held_out])


if __name__ == "__main__":
    print(
        next_visits(from_arguments(__doc__, "survival", "pbcseq")).round(3).to_string(index=False)
    )
