"""The ensemble Kalman update, written for one row of an ensemble."""

from typing import Literal

import torch
from torch import Tensor

from pyro_sde.engine import ensemble_sum
from pyro_sde.laws import matvec, solve_gram

Inflation = Literal["rtpp", "rtps"]


def _anomaly(x: Tensor, size: int) -> Tensor:
    return x - ensemble_sum(x) / size


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return ensemble_sum(left.unsqueeze(-1) * right.unsqueeze(-2))


def displacement(z: Tensor, predicted: Tensor, innovation: Tensor, identity: Tensor) -> Tensor:
    """``K (x − y)``, solved in the smallest of observation, state and ensemble space.

    In state space the emission's mean is regressed on the state, which changes nothing if it is
    linear.

    Args:
        z: ``[row, state]``.
        predicted: ``[row, channel]``, the emission's mean in units of its standard deviation.
        innovation: ``[row, channel]``, ``x − y`` in the same units.
        identity: ``[row, member]``, 1 at the row's own place in its ensemble.
    """
    size, states, channels = identity.shape[-1], z.shape[-1], predicted.shape[-1]
    a, b = (_anomaly(x, size) / (size - 1) ** 0.5 for x in (z, predicted))
    if channels <= min(states, size):
        gram = _outer(b, b) + torch.eye(channels, dtype=z.dtype)
        return matvec(_outer(a, b), solve_gram(gram, innovation))
    if states < size:
        spread, cross = _outer(a, a), _outer(a, b)
        return matvec(spread, solve_gram(spread + cross @ cross.mT, matvec(cross, innovation)))
    members = _outer(identity, b)
    gram = _outer(identity, matvec(members, b) + identity)
    return matvec(_outer(a, identity), solve_gram(gram, matvec(members, innovation)))


def inflate(before: Tensor, after: Tensor, size: int, method: Inflation, factor: float) -> Tensor:
    """Relax the updated ensemble's anomalies (RTPP) or spread (RTPS) to those before the update."""
    old, new = _anomaly(before, size), _anomaly(after, size)
    if method == "rtpp":
        return after + factor * (old - new)
    tiny = torch.finfo(before.dtype).tiny ** 0.5
    ratio = ((ensemble_sum(old**2) + tiny) / (ensemble_sum(new**2) + tiny)).sqrt()
    return after + factor * (ratio - 1) * new
