"""Fit a local level to the Nile's flow by maximum likelihood, under each objective.

    python examples/nile.py PATH/TO/nile.csv

The table has the columns year and flow. Durbin and Koopman (2001) give 15099 for the variance of
the observations, and 1469.1 for that of the level.
"""

import argparse
import time

import pyro
import pyro.distributions as dist
import torch

import pyro_sde as sde
from pyro_sde.inference import FIVO, PSVO, EnKO, RenyiELBO


def local_level(data: sde.TimeSeries) -> None:
    level, noise = (
        pyro.param(name, torch.tensor(1000.0), constraint=dist.constraints.positive).sqrt()
        for name in ("level_variance", "noise_variance")
    )
    process = sde.SDE(lambda t, z: torch.zeros_like(z), level, dist.Normal(1000.0, 10_000.0))
    with data.plate():
        z = sde.path("z", process, data)
        sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)


def variances(data: sde.TimeSeries, objective=None, seed: int = 0) -> tuple[float, float]:
    found = sde.fit(local_level, data, objective=objective, seed=seed, progress=False).params
    return float(found["noise_variance"]), float(found["level_variance"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data = sde.read_csv(options.table, time="year", channels=["flow"])
    for objective in (None, RenyiELBO(), EnKO(), FIVO(), PSVO()):
        start = time.perf_counter()
        noise, level = variances(data, objective, options.seed)
        seconds = time.perf_counter() - start
        print(f"{objective or 'default'!s:42}{noise:8.0f}{level:8.0f}{seconds:6.1f} s")


if __name__ == "__main__":
    main()
