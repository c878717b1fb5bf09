"""``fit``."""

import copy
from collections.abc import Callable

from torch import nn

from pyro_sde.inference import GRUGuide, Guide, Objective, RenyiELBO
from pyro_sde.inference.joint import Program
from pyro_sde.series import TimeSeries

from .optimise import optimise
from .ownership import Parameters, seeded
from .results import Fit


def fit(
    model: Program,
    data: TimeSeries,
    *,
    guide: Program | Callable[[Program], Guide] | None = None,
    objective: Objective | None = None,
    steps: int = 1000,
    learning_rate: float = 0.02,
    batch_size: int = 32,
    seed: int | None = None,
    progress: bool = True,
) -> Fit:
    """Fit a model by stochastic variational inference.

    The arguments are left as they were: the result owns all that was learned.

    Args:
        model: A Pyro model that takes a ``TimeSeries``.
        data: The series to learn from.
        guide: A guide or a guide class; by default ``GRUGuide``.
        objective: By default ``RenyiELBO(alpha=0, num_particles=8)``.
        steps: Of Adam.
        learning_rate: Its peak, from which it decays along a cosine.
        batch_size: Series in each step.
        seed: Makes the fit, and its queries, repeatable.
        progress: Whether to show a progress bar on standard error.
    """
    if not isinstance(data, TimeSeries) or data.is_blank:
        raise TypeError("data must be a TimeSeries with values; see TimeSeries and read_csv.")
    if objective is not None and not isinstance(objective, Objective):
        raise TypeError(
            f"objective must be an instance of one of pyro_sde.inference's, such as EnKO(), not "
            f"{objective!r}. Pyro's own objectives run under pyro.infer.SVI."
        )
    for name, value in {
        "steps": steps,
        "learning_rate": learning_rate,
        "batch_size": batch_size,
    }.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}.")
    model, guide, objective = copy.deepcopy((model, guide or GRUGuide, objective or RenyiELBO()))
    data, parameters = data[:], Parameters()
    with seeded(seed), parameters.scope():
        fitted_guide: Program = guide(model) if isinstance(guide, type) else guide
        losses = optimise(
            objective,
            model,
            fitted_guide,
            data,
            parameters.trainable,
            steps=steps,
            learning_rate=learning_rate,
            batch_size=batch_size,
            progress=progress,
        )
        copies = [part for part in (model, fitted_guide) if isinstance(part, nn.Module)]
        parameters.keep([parameter for part in copies for parameter in part.parameters()])
    return Fit(model, fitted_guide, objective, data, parameters, losses, seed)
