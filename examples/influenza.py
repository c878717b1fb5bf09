"""An SIR model of the 1978 influenza outbreak in a boarding school, and a predictive check.

    python examples/influenza.py influenza_1978.csv

The table has the columns date and in_bed, for 763 boys (Anonymous 1978, BMJ 1:578).
"""

import numpy as np
import pandas as pd
from real_tables import from_arguments

import pyro_sde as sde

STATISTICS = {
    "highest count": lambda x: x.max(-1),
    "days in bed": lambda x: x.sum(-1),
    "days with over 100": lambda x: (x > 100).sum(-1),
    "roughness": lambda x: np.abs(np.diff(np.sqrt(x), 2)).mean(-1),
}


def fit(table: pd.DataFrame) -> sde.Fit:
    data = sde.TimeSeries.from_frame(table, "date", channels=["in_bed"])
    return sde.fit(sde.models.SIR(population=763), data, seed=0)


def predictive_check(fitted: sde.Fit) -> pd.DataFrame:
    """Each statistic of the counts, beside its range over replicates of this outbreak."""
    seen = fitted.data.values[0, :, 0].numpy()
    replicates = fitted.smooth(fitted.data, draws=400).x[:, 0, :, 0].to_numpy()
    rows = {k: [f(seen), *np.quantile(f(replicates), [0.05, 0.95])] for k, f in STATISTICS.items()}
    return pd.DataFrame.from_dict(rows, "index", columns=["observed", "q0.05", "q0.95"])


if __name__ == "__main__":
    fitted = fit(from_arguments(__doc__))
    print(sde.tidy(fitted.posterior(), [0.05, 0.95]).to_string(index=False))
    print(predictive_check(fitted), fitted.diagnose(), sep="\n")
