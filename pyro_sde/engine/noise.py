"""Noise for a scan. Where it would fill the memory, it is drawn a stretch of times at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from . import machine

AT_ONCE = 1 << 24  # numbers in the carry or in the noise, over a stretch


@dataclass(frozen=True)
class Deferred:
    """Standard normal ``[time, ...]``, the same whenever the same stretch is asked for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    seed: int

    @property
    def stand_in(self) -> Tensor:
        return torch.zeros((), dtype=self.dtype).expand(self.shape)

    def stretch(self, start: int, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed + start)
        return machine.allocate((length, *self.shape[1:]), self.dtype).normal_(generator=generator)


def normal(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | Deferred:
    """Standard normal numbers ``[time, series, particle, ...]``, as an input of ``scan``."""
    if math.prod(shape) > AT_ONCE and shape[0] > 1:
        return Deferred(shape, dtype, int(torch.randint(2**62, ())))
    return machine.allocate(shape, dtype).normal_()
