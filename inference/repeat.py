"""Run a model again and again without its Python, for as long as nothing that it can reach changes.

The result is always the one that the Python would have given, to the last bit. A tape
(``engine/tape.py``) checks what the run read from tensors, a snapshot (``engine/snapshot.py``)
checks the Python's own state, and now and then both ways are run and compared.
"""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import pyro
import torch
from pyro import poutine
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from pyro_sde.engine import Snapshot, Tape, Unrepeatable, is_compiling, record_tape
from pyro_sde.series import TimeSeries
from pyro_sde.trust import Trust, trusting

from . import ranks

Result = TypeVar("Result")

_MAX_KINDS, _MAX_TAPES = 16, 4
_LONGEST = 0.2  # seconds for a run, beyond which its Python hardly counts
_CHECKED_FROM = 32  # a tape's first use is compared, then this one, and each that doubles it
_BY_VALUE = (bool, int, float, str, type(None))
_PER_SERIES = (
    "times",
    "values",
    "censoring",
    "events",
    "covariates",
    "lengths",
    "starts",
    "indices",
)


def _is_unobserved() -> bool:
    """Whether nothing but an optimiser's search for parameters is watching the run."""
    return (
        is_compiling()
        and ranks.count() == 1
        and all(getattr(handler, "param_only", False) for handler in _PYRO_STACK)
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._len_torch_function_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch.jit.is_tracing()
        and not torch.is_anomaly_enabled()
        and not torch.is_autocast_enabled("cpu")
        and not torch.is_inference_mode_enabled()
    )


def _is_new(argument: object) -> bool:
    """A minibatch, from which nothing has been derived yet. Others of its shape will follow."""
    return isinstance(argument, TimeSeries) and not argument.derived.grids


class _Arguments:
    """A run's arguments, as its tape sees them.

    Attributes:
        inputs: The tensors that may differ from one run to the next.
        roots: The objects that must be the same.
        key: Equal for runs that can share a tape.
    """

    def __init__(self, arguments: list[Any]) -> None:
        self.inputs: list[Tensor] = []
        self.roots: list[object] = []
        self.key = tuple(map(self._describe, arguments))

    def _describe(self, x: Any) -> object:
        if type(x) in _BY_VALUE:
            return type(x), x
        if type(x) is Tensor and not x.requires_grad and x.layout == torch.strided:
            self.inputs.append(x)
            return x.shape, x.stride(), x.dtype, x.device
        if _is_new(x):
            leaves, structure = tree_flatten([getattr(x, name) for name in _PER_SERIES])
            rest = (
                y for name, y in vars(x).items() if name not in (*_PER_SERIES, "ids", "_derived")
            )
            return type(x), structure, *map(self._describe, [*leaves, *rest])
        self.roots.append(x)
        return id(x)


def _stand_in(x: Any) -> Any:
    """With tensors of its own, so that a tape tells an input from a closure that also holds it."""
    if not _is_new(x):
        return x.detach() if type(x) is Tensor and not x.requires_grad else x
    found = x.replace(**tree_map(_stand_in, {name: getattr(x, name) for name in _PER_SERIES}))
    del found.ids  # which differ in each minibatch, and so must not be read
    return found


def _is_same(first: Any, second: Any) -> bool:
    if not isinstance(first, Tensor) or first is second:
        return first is second or first == second
    is_alike = isinstance(second, Tensor) and first.shape == second.shape
    is_alike = is_alike and not (second.requires_grad and second.is_leaf)  # which must be itself
    return is_alike and bool(((first == second) | (first.isnan() & second.isnan())).all())


@dataclass
class _Branch:
    """One way that the run has gone."""

    tape: Tape
    parameters: list[str]
    hits: int = 0
    misses: int = 0


@dataclass
class _Kind:
    """What is known of the runs with one key."""

    roots: list[object]  # held, so that their ids stay their own
    branches: list[_Branch] = field(default_factory=list)
    snapshot: Snapshot | None = None
    runs: int = 0  # of the Python
    next_try: int = 2
    pause: int = 2  # doubles with each try, so that tries that fail cost little


class Repeat:
    """Calls a function that gives tensors, in any nesting. They may come without autograd's graph.

    Attributes:
        trust: For the runs of the Python.
        repeats: How many runs did without it.
        obstacle: The latest reason why one could not.
    """

    unwatched = ("trust", "repeats", "obstacle", "_kinds", "_seconds")

    def __init__(self) -> None:
        self.trust, self.repeats, self.obstacle = Trust(), 0, ""
        self._kinds: dict[Hashable, _Kind] = {}
        self._seconds = 0.0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Repeat, ()  # a copy has seen nothing, and holds no model

    def __call__(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        run, programs = partial(function, *args, **kwargs), filter(callable, (function, *args))
        if _is_unobserved():
            arguments = _Arguments([*args, *kwargs.values()])
            kind = self._kind(function, arguments, list(kwargs))
            if kind.snapshot and kind.snapshot.has_changed():
                kind.snapshot, kind.branches = None, []
                self.obstacle = "something that the run can reach has changed"
            for branch in sorted(kind.branches, key=lambda x: -x.hits):
                if (found := self._follow(kind, branch, arguments.inputs, run)) is not None:
                    return found
            kind.branches = [x for x in kind.branches if x.misses < 8 + 4 * x.hits]
            kind.runs += 1
            if kind.runs >= kind.next_try and self._seconds < _LONGEST:
                self._prepare(kind, function, args, kwargs)
        start = time.perf_counter()
        with self.trust(*programs):
            found = run()
        self._seconds = time.perf_counter() - start
        return found

    def _kind(self, function: Callable[..., Any], arguments: _Arguments, names: list[str]) -> _Kind:
        modes = torch.is_grad_enabled(), torch.get_default_dtype(), Distribution._validate_args
        key = (function, arguments.key, *names, *modes, id(pyro.get_param_store()._params))
        # The most recent goes last, and the first is the one to forget.
        self._kinds[key] = kind = self._kinds.pop(key, None) or _Kind([function, *arguments.roots])
        if len(self._kinds) > _MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        return kind

    def _prepare(self, kind: _Kind, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Take a snapshot; or record, if one has outlasted a run, which so changes nothing."""
        hooks = [x for name, x in vars(torch.nn.modules.module).items() if name.endswith("_hooks")]
        is_watched = kind.snapshot is not None
        kind.next_try, kind.pause = kind.runs + kind.pause, 2 * kind.pause
        try:
            if not is_watched:
                kind.snapshot = Snapshot([*kind.roots, pyro.get_param_store(), *hooks])
            elif len(kind.branches) < _MAX_TAPES:
                kind.branches.append(_record(function, args, kwargs))
        except Exception as cause:  # if the fault is the model's, its own run is about to say so
            self.obstacle = str(cause)

    def _follow(self, kind: _Kind, branch: _Branch, inputs: list[Tensor], run: Any) -> Any:
        """The result, if the run goes this way."""
        written = branch.tape.written
        before = torch.get_rng_state(), [x.clone() for x in written]
        found = branch.tape(inputs)
        if found is None:
            branch.misses += 1
            _restore(written, *before)
            return None
        branch.hits += 1
        if branch.hits > 1 and (branch.hits < _CHECKED_FROM or branch.hits.bit_count() > 1):
            self.repeats += 1
            if any(isinstance(handler, TraceMessenger) for handler in _PYRO_STACK):
                for name in branch.parameters:
                    pyro.param(name)
            return found
        repeated = tree_leaves((found, torch.get_rng_state(), [x.clone() for x in written]))
        _restore(written, *before)
        branches, kind.branches = kind.branches, []  # and so it stays, if the run raises
        with trusting(False):
            found = run()
        expected = tree_leaves((found, torch.get_rng_state(), written))
        if len(repeated) == len(expected) and all(map(_is_same, repeated, expected)):
            kind.branches = branches
            kind.pause = 2 if branch.hits > 1 else kind.pause  # the tries have paid
        else:
            self.obstacle, kind.next_try = "a repeat differed from the run", 1 << 62
        return found


def _restore(written: list[Tensor], chance: Tensor, values: list[Tensor]) -> None:
    torch.set_rng_state(chance)
    for x, value in zip(written, values, strict=True):
        x.data.copy_(value)


def _record(function: Callable[..., Any], args: Any, kwargs: Any) -> _Branch:
    args, kwargs = [*map(_stand_in, args)], {key: _stand_in(x) for key, x in kwargs.items()}
    inputs = _Arguments([*args, *kwargs.values()]).inputs
    with poutine.trace(param_only=True) as tracer, trusting(True):
        tape = record_tape(partial(function, *args, **kwargs), inputs)
    if not set(names := list(tracer.trace.nodes)) <= set(pyro.get_param_store().keys()):
        raise Unrepeatable("a parameter is not in Pyro's store")
    return _Branch(tape, names)
