"""Several processes that fit one model together, on ``torch.distributed``.

Each runs the whole model and guide with the same random numbers, and the particle loop for its own
share of the series. A series' noise does not depend on that share, so the sum is one process's.
"""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

Value = TypeVar("Value")
_place: ContextVar[tuple[int, int]] = ContextVar("place", default=(0, 1))
_has_followed = False


@contextmanager
def together(wanted: bool = True) -> Iterator[None]:
    """Share the work among the processes that ``torchrun`` started, if it started several."""
    global _has_followed
    is_open = distributed.is_available() and distributed.is_initialized()
    if wanted and not is_open and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("gloo")
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
        is_open = True
    is_shared = wanted and is_open
    token = _place.set(
        (distributed.get_rank(), distributed.get_world_size()) if is_shared else (0, 1)
    )
    _has_followed |= rank() > 0
    try:
        yield
    finally:
        _place.reset(token)


def rank() -> int:
    return _place.get()[0]


def count() -> int:
    return _place.get()[1]


def is_follower() -> bool:
    """Whether this process has helped another with a fit, and so leaves the writing to that."""
    return _has_followed


def share(series: Tensor) -> Tensor:
    return series[rank() :: count()]


def gathered(value: Value) -> list[Value]:
    """Each process's."""
    found = [value] * count()
    if count() > 1:
        distributed.all_gather_object(found, value)
    return found


def agreed(value: Value) -> Value:
    """The first process's."""
    box = [value]
    if count() > 1:
        distributed.broadcast_object_list(box)
    return box[0]


@torch.no_grad()
def agree_on(tensors: Sequence[Tensor]) -> None:
    """Give these the first process's values."""
    if count() > 1:
        for own, first in zip(tensors, agreed([x.detach() for x in tensors]), strict=True):
            own.copy_(first)


def agree_on_chance() -> None:
    """Let torch's generator go on as the first process's does."""
    if count() > 1:
        distributed.broadcast(state := torch.get_rng_state(), 0)
        torch.set_rng_state(state)


def mean(values: Tensor) -> Tensor:
    if count() == 1:
        return values
    distributed.all_reduce(values := values / count())
    return values
