"""Noise for a scan. Where it would fill the memory, it is drawn a stretch of times at a time."""

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from . import jit, machine, threefry
from .tape import opaque

AT_ONCE = 1 << 24  # numbers in the carry and the noise, over a stretch


@functools.cache
def _kernel() -> jit.Kernel:
    return jit.load_or_compile("threefry", threefry.source)


@dataclass(frozen=True)
class Normal:
    """Standard normal ``[time, series, ...]``. A series' numbers depend on its label alone."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    labels: Tensor  # [series]
    key: Tensor  # []

    @classmethod
    def draw(cls, shape: tuple[int, ...], dtype: torch.dtype, labels: Tensor) -> "Normal":
        """With a key from torch's generator."""
        assert labels.shape == shape[1:2]
        return cls(shape, dtype, labels, torch.randint(2**62, ()))

    @property
    def stand_in(self) -> Tensor:
        return torch.zeros((), dtype=self.dtype).expand(self.shape)

    def whole(self) -> Tensor:
        return self.stretch(0, self.shape[0])

    def stretch(self, start: int, length: int) -> Tensor:
        return _numbers(self.key, self.labels, start, (length, *self.shape[1:])).to(self.dtype)


@opaque
def _numbers(key: Tensor, labels: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    (length, series, *rest), listed = shape, labels.tolist()
    places = (ctypes.c_int64 * series)(*listed)
    arguments = [int(key), start, series, ctypes.addressof(places), math.prod(rest)]
    with torch._C._DisableFuncTorch():  # whose tensors have no memory of their own
        found = machine.allocate(shape, torch.float32)
        if found.numel():
            _kernel()(
                [*arguments, found.data_ptr()], length * series, threefry.LANES, torch.float32
            )
    return found
