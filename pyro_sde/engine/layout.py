"""Which row of the scan each SIMD lane holds."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Packing(NamedTuple):
    """A block is ``chunks`` vectors. An ensemble takes ``width`` adjacent lanes of each."""

    lanes: int
    width: int
    chunks: int

    @classmethod
    def of(cls, ensemble: int, lanes: int) -> "Packing":
        return cls(lanes, min(lanes, 1 << (ensemble - 1).bit_length()), math.ceil(ensemble / lanes))


class Layout(NamedTuple):
    """Tables for the kernel.

    A spare lane repeats a real row, so it stays finite if that does, and it writes nothing.

    Attributes:
        table: ``[block, 4, slot]``: the row to read, the row to write, the series, and the
            segment to write; -1 for no writing.
        segments: ``[segment]``: the series of each. A segment is the part of a series in one
            block, so no two threads add to the same one.
    """

    table: Tensor
    segments: Tensor


READ_ROW, WRITE_ROW, SERIES, SEGMENT = range(4)


@functools.lru_cache(maxsize=32)
def lay_out(series: int, particles: int, ensemble: int, packing: Packing) -> Layout:
    groups = series * particles // ensemble
    span, slots = packing.width * packing.chunks, packing.lanes * packing.chunks
    blocks = math.ceil(groups * span / slots)
    group, member = np.divmod(np.arange(blocks * slots).reshape(blocks, slots), span)
    real = (group < groups) & (member < ensemble)
    row = np.minimum(group, groups - 1) * ensemble + np.minimum(member, ensemble - 1)
    owner = row // particles
    starts = np.diff(owner, axis=1, prepend=-1) != 0
    segment = starts.cumsum().reshape(owner.shape) - 1
    table = np.stack([row, np.where(real, row, -1), owner, np.where(real, segment, -1)], axis=1)
    return Layout(torch.from_numpy(table.astype(np.int64)), torch.from_numpy(owner[starts]))


@functools.lru_cache(maxsize=32)
def members(ensemble: int, packing: Packing, dtype: torch.dtype) -> Tensor:
    """``[slot]``: 1 for the lanes of a block that count in an ensemble's sums."""
    slots = torch.arange(packing.lanes * packing.chunks, device="cpu")
    return (slots % (packing.width * packing.chunks) < ensemble).to(dtype)
