"""Noise for a scan. Where it would fill the memory, it is drawn a stretch of times at a time."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from . import jit, machine, threefry

AT_ONCE = 1 << 24  # numbers in the carry and the noise, over a stretch


@functools.cache
def _kernel() -> jit.Kernel:
    return jit.load_or_compile("threefry", threefry.source)


@dataclass(frozen=True)
class Normal:
    """Standard normal ``[time, series, ...]``. A series' numbers depend on its label alone."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    labels: list[int]  # for each series
    key: int

    @classmethod
    def draw(cls, shape: tuple[int, ...], dtype: torch.dtype, labels: Tensor) -> "Normal":
        """With a key from torch's generator."""
        assert labels.shape == shape[1:2]
        return cls(shape, dtype, labels.tolist(), int(torch.randint(2**62, ())))

    @property
    def stand_in(self) -> Tensor:
        return torch.zeros((), dtype=self.dtype).expand(self.shape)

    def whole(self) -> Tensor:
        return self.stretch(0, self.shape[0])

    def stretch(self, start: int, length: int) -> Tensor:
        series, width = self.shape[1], math.prod(self.shape[2:])
        with torch._C._DisableFuncTorch():  # whose tensors have no memory of their own
            found = machine.allocate((length, *self.shape[1:]), torch.float32)
            labels = torch.tensor(self.labels, device="cpu")
            arguments = [self.key, start, series, labels.data_ptr(), width, found.data_ptr()]
            if found.numel():
                _kernel()(arguments, length * series, threefry.LANES, torch.float32)
        return found.to(self.dtype)
