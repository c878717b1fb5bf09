"""Yudin's thesis (2020) as written: its training procedure, its masking and its scores."""

import math
from typing import Any, Literal, NamedTuple

import torch

from pyro_sde.inference import DriftGuide, RenyiELBO
from pyro_sde.models import ThesisSDE
from pyro_sde.series import TimeSeries

from . import training
from .adoption import adopt
from .datasets import measured
from .ownership import seeded
from .results import Fit

__all__ = ["evaluate", "fit", "mask"]

Mode = Literal["interpolation", "extrapolation"]
_BATCH, _PARTICLES, _GIVEN = 5, 10, 3


class Scores(NamedTuple):
    rmse: float  # over the draws, which hold the decoder's noise
    rmse_of_mean: float
    log_likelihood: float  # of the kept values, for each series


def mask(data: TimeSeries, kept: float, seed: int | None = None) -> TimeSeries:
    """Keep each row with the probability ``kept``, and always the first three."""
    if not 0 <= kept <= 1:
        raise ValueError(f"kept must be from 0 to 1, not {kept}.")
    with seeded(seed):
        hidden = torch.rand(data.times.shape) >= kept
    hidden[:, :_GIVEN] = False
    return data.replace(values=data.values.masked_fill(hidden[..., None], torch.nan))


def fit(
    data: TimeSeries,
    alpha: float = 1.0,
    mode: Mode = "interpolation",
    diffusion: bool = True,
    epochs: int = 400,
    **options: Any,
) -> Fit:
    """Algorithm 4: ``ThesisSDE`` and ``DriftGuide``, on 5 series of 10 paths at a time.

    β rises from 0 to 1 over the first half of the epochs, and Adam's rate falls from 0.01 by
    0.99425 an epoch; for fewer than 400 epochs, as far in all.

    Args:
        data: The masked series.
        alpha: Of the Rényi bound.
        mode: For ``"extrapolation"``, the guide encodes only the first half of the observations.
        diffusion: False for the variant without.
        epochs: Passes over the series.
        options: ``seed`` and ``progress``.
    """
    if mode not in ("interpolation", "extrapolation"):
        raise ValueError(f"mode must be 'interpolation' or 'extrapolation', not {mode!r}.")
    model, batches = ThesisSDE(diffusion=diffusion), math.ceil(len(data) / _BATCH)

    def beta(step: int) -> float:
        return min(1.0, step // batches / max(1, epochs / 2 - 1))

    return training.fit(
        model,
        data,
        guide=DriftGuide(model, reads=1.0 if mode == "interpolation" else 0.5),
        objective=RenyiELBO(alpha, _PARTICLES, beta),
        steps=epochs * batches,
        learning_rate=lambda step: 0.01 * 0.99425 ** (step // batches * 400 / epochs),
        batch_size=_BATCH,
        **options,
    )


def evaluate(fitted: Fit, masked: TimeSeries, complete: TimeSeries, draws: int = 100) -> Scores:
    """Table 4, in the mode that the fit was trained for.

    The error is of the guide's own unweighted draws: at the masked rows for interpolation, and at
    the second half of the kept ones for extrapolation. The log-likelihood is importance-sampled.
    """
    masked, complete = adopt(masked, fitted.data), adopt(complete, fitted.data)
    counts, reads = masked.observed.cumsum(1), getattr(fitted.guide, "reads", 1.0)
    is_unread = masked.observed & (counts > (reads * counts[:, -1:]).floor())
    scored = (complete.mask & (is_unread if reads < 1 else ~masked.observed)[..., None]).numpy()
    drawn = measured(fitted.smooth(masked, draws=draws, particles=1)).to_numpy()[:, scored]
    errors = drawn - complete.values.numpy()[scored]
    with seeded(fitted.seed), fitted.scope():
        loss = RenyiELBO(0, draws).loss(fitted.model, fitted.guide, masked)
    rmse, of_mean = (float((x**2).mean() ** 0.5) for x in (errors, errors.mean(0)))
    return Scores(rmse, of_mean, -loss / len(masked))
