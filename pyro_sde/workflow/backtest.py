"""``compare``: backtest models and objectives from rolling origins."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from pyro_sde.inference import Objective
from pyro_sde.inference.joint import Program
from pyro_sde.series import TimeSeries

from .scores import baselines, rolling, score
from .training import fit


def compare(
    models: Program | Mapping[str, Program],
    data: TimeSeries,
    *,
    objectives: Sequence[Objective] | None = None,
    train: float = 0.6,
    origins: int = 10,
    horizon: int = 1,
    draws: int = 200,
    **options: Any,
) -> pd.DataFrame:
    """Fit to the beginning of each series, and forecast the rest from rolling origins.

    Parameters are fitted once. Each forecast then sees its series up to its origin, and no further.

    Args:
        models: A model, or several by name.
        data: The series.
        objectives: Each is tried with each model. By default, the one that ``fit`` chooses.
        train: The share of each series' observations that is fitted.
        origins: How many, spread evenly over the rest.
        horizon: Observations forecast from each.
        draws: Of each forecast.
        options: For ``fit``.

    Returns:
        A row for each model, objective and channel, and for two baselines: the last value, and a
        line through the last five. ``evidence`` is the log-density of all the held-out values given
        the fitted ones, divided by their number.
    """
    if not 0 < train < 1:
        raise ValueError(f"train must lie between 0 and 1, not {train}.")
    first = (train * data.observed.sum(1)).floor().long().clamp(min=1)
    tasks, training = rolling(data, first, origins, horizon), data.until(data.time_of(first))
    held_out = int(data.mask.sum() - training.mask.sum())
    if not isinstance(models, Mapping):
        models = {getattr(models, "__name__", type(models).__name__): models}
    tables = []
    choices: list[Any] = list(objectives or ()) or [None]
    for model, objective in itertools.product(models.values(), choices):
        # One step of each first, so that a refusal of the last does not waste the others.
        trial: Any = options | {"steps": 1, "method": "svi", "progress": False}
        fit(model, training, objective=objective, **trial).finished()
    for (name, model), objective in itertools.product(models.items(), choices):
        if options.get("progress", True):
            print(f"Backtesting {name}.", file=sys.stderr)
        found = fit(model, training, objective=objective, **options).finished()
        table = score(tasks, [task.forecast(found, draws) for task in tasks])
        evidence = (found.log_evidence(data) - found.log_evidence(training)) / held_out
        tables.append(table.assign(model=name, objective=repr(found.objective), evidence=evidence))
    columns = ["model", "objective", "channel", "n", "rmse", "crps", "coverage", "evidence"]
    return pd.concat([*tables, baselines(tasks)], ignore_index=True)[columns]
