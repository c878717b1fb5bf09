"""What the compiler knows of this computer: its processor, torch's library, and its memory."""

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
import torch
from torch import Tensor

_HUGE = 1 << 22  # bytes, from which NumPy asks for huge pages
_ALIGNMENT = 64


class Target(NamedTuple):
    cpu: str
    features: str

    @property
    def extension(self) -> str:
        """The x86 extension whose vectors kernels use, as SLEEF names it; empty for others."""
        if "+avx512vl" in self.features:
            return "avx512f"
        return "avx2" if "+avx2" in self.features and "+fma," in self.features + "," else ""

    @property
    def vector_bits(self) -> int:
        return 512 if self.extension == "avx512f" else 256


@functools.cache
def host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Target(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@functools.cache
def torch_library() -> ctypes.CDLL:
    files = (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*")
    return ctypes.CDLL(str(next(x for x in files if x.suffix in (".so", ".dylib", ".dll"))))


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """As ``torch.empty``. Faulting in torch's small pages can take longer than a kernel runs."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size].view(f"f{dtype.itemsize}").reshape(shape))
