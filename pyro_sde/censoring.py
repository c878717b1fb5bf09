"""The probability that a value lies beyond a limit, in operations that compile."""

import math

import numpy as np
import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from .laws import LOG_ROOT_TWO_PI

MAX_COUNT = 64  # the highest limit on a count, whose probabilities are summed one by one
_NODES, _WEIGHTS = (x.tolist() for x in np.polynomial.legendre.leggauss(24))


def _log_normal_cdf(x: Tensor) -> Tensor:
    near, far = x.clamp(min=-8), x.clamp(max=-8)
    series = (-1 / far**2 + 3 / far**4 - 15 / far**6 + 105 / far**8).log1p()
    tail = series - far**2 / 2 - (-far).log() - LOG_ROOT_TWO_PI
    return torch.where(x < -8, tail, (torch.erfc(-near / math.sqrt(2)) / 2).log())


def _log_student_cdf(x: Tensor, df: Tensor) -> Tensor:
    """By quadrature of the tail beyond ``|x|``, on an axis stretched to that tail's length."""
    size = torch.where(x < 0, -x, x)
    length = (df + size**2) / ((df + 1) * (size + 1))
    standard, total = dist.StudentT(df), torch.zeros_like(size)
    height = standard.log_prob(size)
    for node, weight in zip(_NODES, _WEIGHTS, strict=True):
        rest = (1 - node) / 2
        relative = standard.log_prob(size + length * (rest**-2 - 1)) - height
        total = total + weight * rest**-3 * relative.exp()
    tail = height + (length * total).log()
    return torch.where(x < 0, tail, (-tail.exp()).log1p())


def log_beyond(found: Distribution, limit: Tensor, side: Tensor, highest: int) -> Tensor:
    """``log P(x < limit)`` where ``side`` is -1, and ``log P(x > limit)`` where it is 1.

    ``highest`` is the greatest limit, which counts need.
    """
    if isinstance(found, dist.TransformedDistribution):
        for transform in reversed(found.transforms):
            limit, side = transform.inv(limit), side * transform.sign
        return log_beyond(found.base_dist, limit, side, highest)
    if isinstance(found, dist.Normal):
        return _log_normal_cdf(side * (found.loc - limit) / found.scale)
    if isinstance(found, dist.StudentT):
        return _log_student_cdf(side * (found.loc - limit) / found.scale, found.df)
    if found.support is None or not found.support.is_discrete:
        below = found.cdf(limit)
        return (
            torch.where(side < 0, below, 1 - below).clamp(min=torch.finfo(limit.dtype).tiny).log()
        )
    if highest > MAX_COUNT:
        raise ValueError(f"A count can be censored at up to {MAX_COUNT}, not at {highest}.")
    counts = [torch.full_like(limit, k) for k in range(highest + 1)]
    terms = [
        torch.where((k < limit) | (k == limit) & (side > 0), found.log_prob(k), -1e30)
        for k in counts
    ]
    below = torch.stack(terms, -1).logsumexp(-1)
    return torch.where(side < 0, below, (-below.clamp(max=-1e-7).expm1()).log())
