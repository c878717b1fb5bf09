"""Lotka–Volterra rates from the Hudson's Bay Company's pelts.

    python examples/lynx_hare.py lynx_hare.csv

The table has the columns year, lynx and hare, for 1900 to 1920 (Howard 2009).
"""

import pandas as pd
from real_tables import from_arguments

import pyro_sde as sde

# Posterior means in Carpenter's Stan case study.
PUBLISHED = {"alpha": 0.55, "beta": 0.028, "gamma": 0.80, "delta": 0.024}


def fit(table: pd.DataFrame) -> sde.Fit:
    data = sde.TimeSeries.from_frame(table, "year", channels=["hare", "lynx"])
    return sde.fit(sde.models.LotkaVolterra(prey="hare"), data, seed=0)


if __name__ == "__main__":
    summary = sde.tidy(fit(from_arguments(__doc__)).posterior(), [0.05, 0.95])
    print(summary.assign(published=summary.site.map(PUBLISHED)).to_string(index=False, na_rep=""))
