"""The only operations by which a step may look across the rows of one ensemble.

They are torch operators, so a record of the step shows them by name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_size: ContextVar[int] = ContextVar("ensemble_size")
_library = torch.library.Library("pyro_sde", "DEF")
ops = torch.ops.pyro_sde


@contextmanager
def ensembles_of(size: int | None) -> Iterator[None]:
    """Treat each run of ``size`` consecutive rows as one ensemble."""
    if size is None:
        yield
        return
    token = _size.set(size)
    try:
        yield
    finally:
        _size.reset(token)


def ensemble_sum(x: Tensor) -> Tensor:
    """The sum of ``x`` ``[row, ...]`` over each row's ensemble, given to every row."""
    return ops.sum(x, _size.get(), False)


def ensemble_max(x: Tensor) -> Tensor:
    """The maximum of ``x`` ``[row, ...]`` over each row's ensemble, without gradient."""
    return ops.max(x.detach(), _size.get())


def ensemble_take(x: Tensor, member: Tensor) -> Tensor:
    """For each row, ``x`` ``[row, ...]`` of the ensemble's member number ``member`` ``[row]``."""
    return ops.take(x, member.detach(), _size.get())


def ensemble_search(share: Tensor, target: Tensor) -> Tensor:
    """The first member at which the running sum of ``share`` passes each row's ``target``.

    Both are ``[row]``, and targets must not fall within an ensemble. NaN names the row itself.
    """
    return ops.search(share.detach(), target.detach(), _size.get())


def _search(share: Tensor, target: Tensor, size: int) -> Tensor:
    running, target = share.reshape(-1, size).cumsum(1), target.reshape(-1, size).contiguous()
    found = (torch.searchsorted(running, target, right=True) * ~running.isnan()).clamp(max=size - 1)
    itself = torch.arange(size, device=share.device)
    return torch.where(target.isnan(), itself, found).flatten().to(share.dtype)


def _sum(x: Tensor, size: int, adjoint: bool) -> Tensor:
    return x.unflatten(0, (-1, size)).sum(1).repeat_interleave(size, 0)


def _max(x: Tensor, size: int) -> Tensor:
    return x.unflatten(0, (-1, size)).amax(1).repeat_interleave(size, 0)


def _rows(member: Tensor, size: int) -> Tensor:
    first = torch.arange(len(member), device=member.device) // size * size
    return first + member.long().clamp(0, size - 1)


def _take(x: Tensor, member: Tensor, size: int) -> Tensor:
    return x.index_select(0, _rows(member, size))


def _put(x: Tensor, member: Tensor, size: int) -> Tensor:
    return x.new_zeros(x.shape).index_add_(0, _rows(member, size), x)


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


for _schema, _function in {
    "sum(Tensor x, int size, bool adjoint) -> Tensor": _sum,
    "max(Tensor x, int size) -> Tensor": _max,
    "take(Tensor x, Tensor member, int size) -> Tensor": _take,
    "search(Tensor share, Tensor target, int size) -> Tensor": _search,
    "put(Tensor x, Tensor member, int size) -> Tensor": _put,
}.items():
    _library.impl(_library.define(_schema), _function, "CompositeExplicitAutograd")

torch.library.register_autograd(
    "pyro_sde::sum",
    lambda ctx, grad: (ops.sum(grad, ctx.arguments[0], True), None, None),
    setup_context=_keep_arguments,
    lib=_library,
)
torch.library.register_autograd(
    "pyro_sde::take",
    lambda ctx, grad: (ops.put(grad, *ctx.arguments), None, None),
    setup_context=_keep_arguments,
    lib=_library,
)
