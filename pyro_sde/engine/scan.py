"""``scan``: run a step function over time, compiled where possible and eagerly otherwise."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from . import noise
from .compiled import Compiled
from .ensemble import ensembles_of
from .record import Step, Tensors, Traced, Unsupported
from .replayed import Replayed

_LINK_EVERY = 10  # steps
Digest = Callable[[Tensors, slice], Tensors]

_eager: ContextVar[bool] = ContextVar("eager", default=False)
_device: ContextVar[torch.device | None] = ContextVar("device", default=None)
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


@contextmanager
def on_device(device: str | torch.device) -> Iterator[None]:
    """Run every loop over time on a GPU. Models, data and results stay on the CPU."""
    try:
        found = torch.device(device)
    except RuntimeError:
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or such as 'cuda:1', not {device!r}.")
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"torch finds {torch.cuda.device_count()} GPUs, so device={str(device)!r} is not "
            "there. Use device='cpu', or install a build of torch for CUDA."
        )
    token = _device.set(found if found.type == "cuda" else None)
    try:
        yield
    finally:
        _device.reset(token)


def is_compiling() -> bool:
    """Whether scans run as kernels on the CPU, where they can."""
    return not _eager.get() and not _device.get()


def scan(
    step: Step,
    carry: Tensors,
    inputs: Mapping[str, Tensor | noise.Normal],
    ensemble: int | None = None,
    *,
    reverse: bool = False,
    digest: Digest | None = None,
) -> tuple[Tensors, Tensors]:
    """Apply ``carry, outputs = step(carry, inputs)`` at each time, differentiably.

    The step sees series and particles flattened into one leading ``row`` axis. It must be
    deterministic, and treat rows separately except through the ``ensemble_*`` functions.

    A large scan runs in stretches of time. For the gradient, only the carry between them is kept,
    and each is run again.

    Args:
        step: Maps ``[row, ...]`` tensors to the next carry and this time's outputs.
        carry: Floating-point ``[series, particle, ...]`` tensors.
        inputs: ``[time | 1, series, particle | 1, ...]`` tensors.
        ensemble: How many consecutive particles of a series interact; divides ``particle``.
        reverse: Whether to start at the last time.
        digest: What to keep of a stretch's outputs, given them and its times.

    Returns:
        The last carry, and the outputs as ``[time, series, particle, ...]``; or their digests,
        joined along the first axis.
    """
    deferred = {name: x for name, x in inputs.items() if isinstance(x, noise.Normal)}
    tensors = {name: x if isinstance(x, Tensor) else x.stand_in for name, x in inputs.items()}
    steps = _check_shapes(carry, tensors, ensemble)
    run, digest = _executor(step, carry, tensors, ensemble, reverse), digest or (lambda x, _: x)
    width = sum(x.numel() for x in carry.values())
    width += sum(math.prod(x.shape[1:]) for x in deferred.values())
    length = max(1, noise.AT_ONCE // width)

    def stretch(carry: Tensors, given: Tensors, start: int) -> tuple[Tensors, Tensors]:
        count = min(length, steps - start)
        drawn = {name: x.stretch(start, count) for name, x in deferred.items()}
        carry, outputs = run(carry, given | drawn, count)
        return carry, digest(outputs, slice(start, start + count))

    if length >= steps:
        return stretch(carry, tensors, 0)
    # An eager step cannot be run again later: what it reads may have changed by then.
    can_repeat = torch.is_grad_enabled() and not isinstance(run, _Eager)
    pieces = {name: x.split(length) for name, x in tensors.items() if len(x) > 1}
    found, order = [], slice(None, None, -1 if reverse else 1)
    for start in range(0, steps, length)[order]:
        arguments = carry, tensors | {k: x[start // length] for k, x in pieces.items()}, start
        if can_repeat:
            carry, kept = checkpoint(stretch, *arguments, use_reentrant=False)
        else:
            carry, kept = stretch(*arguments)
        found.append(kept)
    return carry, {key: torch.cat([x.pop(key) for x in found[order]]) for key in list(found[0])}


def _check_shapes(carry: Tensors, inputs: Tensors, ensemble: int | None) -> int:
    """The kernels read raw memory, so this is not left to broadcasting. Gives the steps."""
    shapes = {name: x.shape for name, x in inputs.items()}
    steps, (series, particles) = max(x[0] for x in shapes.values()), _rows(carry)
    for name, shape in [*((name, (1, *x.shape)) for name, x in carry.items()), *shapes.items()]:
        if shape[0] not in (1, steps) or shape[1:3] not in ((series, 1), (series, particles)):
            raise ValueError(
                f"{name!r} has shape {tuple(shape)}, but must start with "
                f"[{steps} | 1, {series}, {particles} | 1] (time, series, particle)."
            )
    if particles % (ensemble or 1):
        raise ValueError(f"ensemble={ensemble} must divide the {particles} particles.")
    return steps


def _rows(carry: Tensors) -> torch.Size:
    return next(iter(carry.values())).shape[:2]


def _executor(
    step: Step, carry: Tensors, inputs: Tensors, ensemble: int | None, reverse: bool
) -> Callable[[Tensors, Tensors, int], tuple[Tensors, Tensors]]:
    if not _eager.get() and next(iter(carry.values())).is_cpu:
        try:
            if device := _device.get():
                return Replayed(step, carry, inputs, ensemble, reverse, device)
            return Compiled(step, carry, inputs, ensemble, reverse)
        except Traced:
            pass
        except Unsupported as cause:
            if str(cause) not in _reported:
                _reported.add(str(cause))
                warnings.warn(
                    f"This model runs uncompiled, with the same result but more slowly: {cause}.",
                    EagerFallbackWarning,
                    stacklevel=3,
                )
    return _Eager(step, ensemble, reverse)


def _linked(carry: Tensors, earlier: list[object]) -> list[object]:
    """Let the carry's autograd nodes hold some earlier ones through a list, and give them.

    torch frees nodes that Python has seen by recursion, which in a long graph overflows the stack.
    Python puts off the freeing of deeply nested lists.
    """
    nodes = [x.grad_fn for x in carry.values() if x.grad_fn and x.grad_fn not in earlier]
    for node in nodes:
        node.metadata.setdefault("earlier", earlier)  # type: ignore[attr-defined]
    return [*nodes]


@dataclass
class _Eager:
    step: Step
    ensemble: int | None
    reverse: bool

    def __call__(self, carry: Tensors, inputs: Tensors, steps: int) -> tuple[Tensors, Tensors]:
        rows, order = _rows(carry), slice(None, None, -1 if self.reverse else 1)

        def flatten(x: Tensor) -> Tensor:
            return x.expand(*rows, *x.shape[2:]).flatten(0, 1)

        carry = {name: flatten(x) for name, x in carry.items()}
        fixed = {name: flatten(x[0]) for name, x in inputs.items() if len(x) == 1}
        # One unbind has one backward node; indexing at each time would be quadratic.
        moving = {name: x.unbind() for name, x in inputs.items() if len(x) > 1}
        history, earlier = [], list[object]()
        with ensembles_of(self.ensemble):
            for time in range(steps)[order]:
                now = {name: flatten(x[time]) for name, x in moving.items()}
                carry, outputs = self.step(carry, fixed | now)
                history.append(outputs)
                if len(history) % _LINK_EVERY == 0:
                    earlier = _linked(carry, earlier)
        return (
            {name: x.unflatten(0, rows) for name, x in carry.items()},
            {k: torch.stack([y[k] for y in history[order]]).unflatten(1, rows) for k in outputs},
        )
