"""``scan``: run a step function over time, compiled where possible and eagerly otherwise."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from .compiled import run_compiled
from .ensemble import ensembles_of
from .record import Step, Tensors, Traced, Unsupported

_eager: ContextVar[bool] = ContextVar("eager", default=False)
_reported: set[str] = set()


class EagerFallbackWarning(UserWarning):
    """A step could not be compiled. It gives the same result, more slowly."""


@contextmanager
def eager() -> Iterator[None]:
    """Run every step as plain torch, so that prints and debuggers work inside it."""
    token = _eager.set(True)
    try:
        yield
    finally:
        _eager.reset(token)


def scan(
    step: Step, carry: Tensors, inputs: Tensors, ensemble: int | None = None
) -> tuple[Tensors, Tensors]:
    """Apply ``carry, outputs = step(carry, inputs)`` at each time, differentiably.

    The step sees series and particles flattened into one leading ``row`` axis. It must be
    deterministic, and treat rows separately except through the ``ensemble_*`` functions.

    Args:
        step: Maps ``[row, ...]`` tensors to the next carry and this time's outputs.
        carry: Floating-point ``[series, particle, ...]`` tensors.
        inputs: ``[time | 1, series, particle | 1, ...]`` tensors.
        ensemble: How many consecutive particles of a series interact; divides ``particle``.

    Returns:
        The last carry, and the outputs as ``[time, series, particle, ...]``.
    """
    steps = max(len(x) for x in inputs.values())
    first = next(iter(carry.values()))
    series, particles = first.shape[:2]
    # The kernels read raw memory, so shapes are checked here and not left to broadcasting.
    for name, x in [*((name, x[None]) for name, x in carry.items()), *inputs.items()]:
        if len(x) not in (1, steps) or x.shape[1:3] not in ((series, 1), (series, particles)):
            raise ValueError(
                f"{name!r} has shape {tuple(x.shape)}, but must start with "
                f"[{steps} | 1, {series}, {particles} | 1] (time, series, particle)."
            )
    if particles % (ensemble or 1):
        raise ValueError(f"ensemble={ensemble} must divide the {particles} particles.")
    if not _eager.get() and first.is_cpu:
        try:
            return run_compiled(step, carry, inputs, steps, ensemble)
        except Traced:
            pass
        except Unsupported as cause:
            if str(cause) not in _reported:
                _reported.add(str(cause))
                warnings.warn(
                    f"This model runs uncompiled, with the same result but more slowly: {cause}.",
                    EagerFallbackWarning,
                    stacklevel=2,
                )
    with ensembles_of(ensemble):
        return _run_eagerly(step, carry, inputs, steps)


def _run_eagerly(
    step: Step, carry: Tensors, inputs: Tensors, steps: int
) -> tuple[Tensors, Tensors]:
    rows = next(iter(carry.values())).shape[:2]

    def flatten(x: Tensor) -> Tensor:
        return x.expand(*rows, *x.shape[2:]).flatten(0, 1)

    carry = {name: flatten(x) for name, x in carry.items()}
    fixed = {name: flatten(x[0]) for name, x in inputs.items() if len(x) == 1}
    # One unbind has one backward node; indexing at each time would be quadratic.
    moving = {name: x.unbind() for name, x in inputs.items() if len(x) > 1}
    history = []
    for time in range(steps):
        carry, outputs = step(carry, fixed | {name: flatten(x[time]) for name, x in moving.items()})
        history.append(outputs)
    return (
        {name: x.unflatten(0, rows) for name, x in carry.items()},
        {name: torch.stack([y[name] for y in history]).unflatten(1, rows) for name in history[0]},
    )
