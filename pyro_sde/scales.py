"""Summaries of a data set, from which guides and ready-made models take their units."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Scales(NamedTuple):
    """Summaries of a whole data set. Its subsets keep them, and a fit freezes them."""

    typical_gap: float
    smallest_gap: float  # or where all gaps are whole numbers, their greatest common divisor
    span: float  # the median length of a series, in time
    mean: Tensor  # [channel]
    spread: Tensor  # [channel]
    change: Tensor  # [channel]: the spread of the change over a typical gap
    extras: dict[str, tuple[float, float]]  # the mean and spread of each covariate and event
    step: float  # the solver's, unless a model gives its own
    refinement: int = 1  # what every solver step is divided by
    method: str = "euler"  # for an SDE with noise, unless a model gives its own step or method

    @classmethod
    def of(cls, times: Tensor, values: Tensor, extras: dict[str, Tensor]) -> Scales:
        gaps = times.diff()
        gaps = gaps[gaps > 0] if (gaps > 0).any() else gaps.new_ones(1)
        gap, cells = float(gaps.median()), values.flatten(0, 1).double()
        mean = cells.nanmean(0).nan_to_num()
        spread = (cells - mean).square().nanmean(0).sqrt().nan_to_num()
        # A channel is constant if it varies by no more than rounding, or by next to nothing beside
        # both its own size and the other channels. Scaling that up would make a signal of it.
        constant = spread <= torch.finfo(values.dtype).eps * mean.abs()
        constant |= (spread < 1e-3 * mean.abs()) & (spread < 1e-9 * spread.max())
        others = spread[~constant].median() if not constant.all() else (mean == 0) * 100.0
        spread = torch.where(constant, 1e-2 * mean.abs().maximum(others), spread)
        # Bursts of close times must not force tiny steps across the long gaps between them.
        step = float(max(gaps.median() / 4, gaps.mean() / 16))
        smallest = np.gcd.reduce(gaps.long().numpy()) if (gaps % 1 == 0).all() else gaps.min()
        change = torch.stack([_change(times / gap, x) for x in values.unbind(-1)])
        return cls(
            gap,
            float(smallest),
            max(gap, float((times[:, -1] - times[:, 0]).median())),
            mean.to(values),
            spread.to(values),
            torch.where((change > 0) & ~constant, change, spread).to(values),
            {name: _summary(x.double()) for name, x in extras.items()},
            step,
        )


def _change(times: Tensor, values: Tensor) -> Tensor:
    """Of one channel ``[series, time]``, over a time of 1, as if it were a random walk."""
    series, rows = (~values.isnan()).nonzero(as_tuple=True)
    squares = values[series, rows].double().diff() ** 2 / times[series, rows].diff().clamp(min=1)
    return squares[series.diff() == 0].mean().sqrt()


def _summary(values: Tensor) -> tuple[float, float]:
    mean = values.mean().nan_to_num()
    spread = (values - mean).square().mean().sqrt().nan_to_num()
    return float(mean), float(spread if spread > 1e-6 * mean.abs() else mean.abs()) or 1.0
