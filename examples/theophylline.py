"""Population pharmacokinetics of theophylline, and a repeated-dose simulation.

    python examples/theophylline.py [theophylline.csv]

The table is R's datasets::Theoph (R. Upton; Boeckmann, Sheiner and Beal 1994).
"""

import numpy as np
import pandas as pd
from real_tables import from_arguments

import pyro_sde as sde

# By maximum likelihood, with random effects on log ka and log Cl, and additive noise.
REFERENCE = {"log_ka": 0.481, "log_ke": -2.459, "log_cl": -3.227}
DOSE, DOSE_TIMES = 4.0, np.arange(0.0, 72, 12)


def fit(table: pd.DataFrame) -> sde.Fit:
    table = table.assign(Dose=table.Dose.where(table.Time == 0))  # one event for each subject
    data = sde.TimeSeries.from_frame(table, "Time", "Subject", ["conc"], events=["Dose"])
    return sde.fit(sde.models.OneCompartment(), data, seed=0)


def repeated_doses(fitted: sde.Fit) -> tuple[np.ndarray, np.ndarray]:
    """Concentrations ``[draw, time]`` of new subjects: as simulated, and in closed form."""
    plan = sde.TimeSeries.unobserved(np.arange(0.5, 96, 1.5)).with_events("Dose", DOSE_TIMES, DOSE)
    draws = fitted.simulate(plan).isel(series=0)
    ka, ke, cl = np.exp(draws.subject.to_numpy()).T[..., None]
    since = (draws.time.to_numpy() - DOSE_TIMES[:, None, None]).clip(0)
    exact = DOSE * ke * ka / (cl * (ka - ke)) * (np.exp(-ke * since) - np.exp(-ka * since)).sum(0)
    return draws.z.sel(state=1).to_numpy() * ke / cl, exact


if __name__ == "__main__":
    fitted = fit(from_arguments(__doc__, "datasets", "Theoph"))
    summary = sde.tidy(fitted.posterior(), [0.05, 0.95])
    print(summary.assign(reference=summary.site.map(REFERENCE)).to_string(index=False, na_rep=""))
    simulated, exact = repeated_doses(fitted)
    worst = (np.abs(simulated - exact).max(1) / exact.max(1)).max()
    print(f"Six doses: the largest error of any simulated subject is {worst:.2%} of their peak.")
