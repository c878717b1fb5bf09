"""Record all the operators of a run, forward and backward, to repeat them without its Python.

Whatever the run read from a tensor into Python is checked at each repeat, so a tape never follows a
branch that the Python would not have taken. That the Python's own state is the same is for
``snapshot.py`` to tell.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .recall import EXPORTS, READS
from .record import DispatchMode
from .snapshot import Unrepeatable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Beyond these, a run's Python is a small part of its time, or it is an uncompiled loop.
_MAX_CALLS, _MAX_BYTES = 20_000, 1 << 28
_active: ContextVar["_Recorder | None"] = ContextVar("tape", default=None)


class Value(NamedTuple):
    """A tensor of the tape, and the memory that it shares with its views."""

    name: str
    storage: int


@dataclass
class Call:
    """One line of a tape."""

    function: Callable[..., Any]
    arguments: str  # as Python
    reads: list[Value]
    writes: set[int]  # storages
    target: str  # what its result is unpacked into
    results: list[Value]
    check: str  # true if the run would have gone another way from here
    is_pure: bool
    is_view: bool


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if "batch_norm" in operator.__name__:  # whose schema does not own up to its running means
        return [x for x in args[3:5] if isinstance(x, Tensor)]
    places = enumerate(operator._schema.arguments)
    changed = [(i, x.name) for i, x in places if x.alias_info and x.alias_info.is_write]
    found = tree_leaves([args[i] if i < len(args) else kwargs.get(name) for i, name in changed])
    return [x for x in found if x is not None]


class _Recorder(DispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []  # also keeps their ids from being reused
        self.values: dict[int, Value] = {}
        self.given = [self.add(x) for x in inputs]
        self.constants: dict[str, Any] = {}
        self.outside: dict[Value, Tensor] = {}
        self.foreign, self.own = {x.storage for x in self.given}, set[int]()
        self.calls: list[Call] = []
        self.size, self.literals, self.is_paused = 0, 0, False
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # from outside, with what each held

    def add(self, tensor: Tensor) -> Value:
        self.values[id(tensor)] = value = Value(f"x{len(self.tensors)}", _storage(tensor))
        self.tensors.append(tensor)
        return value

    def value(self, tensor: Tensor) -> Value:
        if id(tensor) not in self.values:
            value = self.add(tensor)
            if value.storage in self.own:
                raise Unrepeatable("a tensor was made from another outside torch's operators")
            self.outside[value] = self.constants[value.name] = tensor
            self.foreign.add(value.storage)
        return self.values[id(tensor)]

    def constant(self, item: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = item
        return name

    def spell(self, item: Any, reads: list[Value]) -> str:
        if isinstance(item, Tensor):
            reads.append(self.value(item))
            return reads[-1].name
        if type(item) in (list, tuple) and any(isinstance(x, Tensor) for x in item):
            return f"[{', '.join(self.spell(x, reads) for x in item)}]"
        if isinstance(item, torch.Generator):
            raise Unrepeatable("the run has a generator of its own")
        return self.constant(item)

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """``function`` is an operator, or else makes new tensors from its arguments alone."""
        is_operator = isinstance(function, torch._ops.OpOverload)
        parts = list(result) if isinstance(result, list | tuple) else [result]
        tensors = [x for x in tree_leaves((args, kwargs, parts)) if isinstance(x, Tensor)]
        if any(type(x) not in (Tensor, torch.nn.Parameter) or x.is_sparse for x in tensors):
            raise Unrepeatable("a tensor is of a special kind")
        reads = list[Value]()
        arguments = [self.spell(x, reads) for x in args]
        arguments += [f"{key}={self.spell(x, reads)}" for key, x in kwargs.items()]
        writes = set(map(_storage, _written(function, args, kwargs))) if is_operator else set()
        results = [
            self.add(x) if isinstance(x, Tensor) and id(x) not in self.values else None
            for x in parts
        ]
        made = {value: x for value, x in zip(results, parts, strict=True) if value}
        for value, x in made.items():
            if value.storage not in self.own and value.storage not in self.foreign:
                self.own.add(value.storage)
                self.size += x.untyped_storage().nbytes()
        tags, check = function.tags if is_operator else (), ""
        target = "".join(f"{x.name if x else '_'}, " for x in results)
        target = target if isinstance(result, list | tuple) else target[:-2]
        if not any(isinstance(x, Tensor) for x in parts):
            target, check = "_", f"_ != {self.constant(result)}"
        elif torch.Tag.dynamic_output_shape in tags and not _has_fixed_shape(function, args):
            check = " or ".join(
                f"{value.name}.shape != {self.constant(x.shape)}" for value, x in made.items()
            )
        is_pure = torch.Tag.nondeterministic_seeded not in tags
        function, is_view = (function._op, function.is_view) if is_operator else (function, False)
        self.calls.append(
            Call(
                function,
                ", ".join(arguments),
                reads,
                writes,
                target,
                [*made],
                check,
                is_pure,
                is_view,
            )
        )
        if len(self.calls) > _MAX_CALLS or self.size > _MAX_BYTES:
            raise Unrepeatable("the run is too large")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            # The run may go on to write to this, so each repeat needs one of its own.
            self.note(torch.ops.aten.clone.default, (args[0].clone(),), {}, args[0])
            self.literals += 1
            return args[0]
        for x in _written(func, args, kwargs):
            if _storage(x) in {value.storage for value in self.given}:
                raise Unrepeatable("the run writes to its input")
            if _storage(x) not in self.own:
                self.overwritten.append((x.detach(), x.clone()))
        self.note(func, args, kwargs, result := func(*args, **kwargs))
        return result


def _has_fixed_shape(operator: Any, args: Any) -> bool:
    is_index = operator is torch.ops.aten.index.Tensor
    return is_index and all(x is None or x.dtype == torch.int64 for x in args[1])


class _Exports(TorchFunctionMode):
    """Sees the values that leave a tensor without passing an operator."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, recorder, kwargs = getattr(func, "__name__", ""), self.recorder, kwargs or {}
        if recorder.is_paused or name == "tolist" or name in READS:
            return opaque(func)(*args, **kwargs)
        is_gradient = getattr(func, "__self__", None) is Tensor.grad
        if is_gradient or name in {*EXPORTS, "__repr__", "__set__"}:
            raise Unrepeatable(f"Tensor.{name} is no operator")
        before, result = recorder.literals, func(*args, **kwargs)
        if recorder.literals > before:  # as in torch.tensor([a, b]), which reads a and b unseen
            lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
            for x in tree_leaves(lists):
                if isinstance(x, Tensor):
                    opaque(Tensor.tolist)(x)
        return result


@contextmanager
def off_tape() -> Iterator[None]:
    """For work whose result does not depend on the values of tensors."""
    recorder = _active.get()
    if recorder is None or recorder.is_paused:
        yield
        return
    recorder.is_paused = True
    try:
        yield
    finally:
        recorder.is_paused = False


def opaque(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function one line of a tape, so that it may use raw memory or NumPy.

    It must draw no random numbers, read tensors only through its arguments, write to none of those,
    and give a tensor or a flat list of them.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        recorder = _active.get()
        if recorder is None or recorder.is_paused:
            return function(*args, **kwargs)
        with off_tape():
            result = function(*args, **kwargs)
            recorder.note(function, args, kwargs, result)
        return result

    return call


def _needed(recorder: _Recorder, results: list[Value]) -> list[Call]:
    """Without the calls that nothing depends on, such as those that only tried a function out."""
    values, storages, kept = set(results), {x.storage for x in results} | recorder.foreign, []
    for call in reversed(recorder.calls):
        if call.check or not call.is_pure or call.writes & storages or values & {*call.results}:
            kept.append(call)
            values.update(call.reads)
            storages.update(x.storage for x in call.reads)
    return kept[::-1]


def _settled(recorder: _Recorder, calls: list[Call], results: list[Value]) -> list[Call]:
    """Without the calls that give the same at every repeat. Their results become constants."""
    changing = {x.storage for x in results}.union(*(call.writes for call in calls))
    fixed, held, kept = set[Value](), set(recorder.outside), []
    for call in calls:
        is_fixed = call.is_pure and not call.writes and fixed.issuperset(call.reads)
        # A view of a tensor from outside shows that tensor's values as they are at the time.
        is_held = call.is_view and held.issuperset(call.reads)
        if (is_fixed or is_held) and changing.isdisjoint(x.storage for x in call.results):
            (fixed if is_fixed else held).update(call.results)
        else:
            kept.append(call)
    for value in (fixed | held) & {x for call in kept for x in call.reads} - {*recorder.outside}:
        recorder.constants[value.name] = recorder.tensors[int(value.name[1:])].detach()
    return kept


def _source(recorder: _Recorder, calls: list[Call], results: list[Value]) -> str:
    """Only names that the recorder made up appear in it."""
    last_use = {x: call for call in calls for x in (*call.results, *call.reads)}
    lines = [f"def repeat({', '.join(x.name for x in recorder.given)}):"]
    for call in calls:
        lines.append(f"{call.target} = {recorder.constant(call.function)}({call.arguments})")
        lines += [f"if {call.check}: return None"] * bool(call.check)
        used = {x for x in (*call.results, *call.reads) if last_use[x] is call} - {*results}
        lines += [f"del {x.name}" for x in used if x.name not in recorder.constants]
    return "\n    ".join([*lines, f"return [{', '.join(x.name for x in results)}]"])


class Tape:
    """The operators of one run.

    Attributes:
        written: The tensors that it changes in place, and did not make.
    """

    def __init__(self, recorder: _Recorder, result: Any) -> None:
        self._leaves, self._structure = tree_flatten(result)
        self._places = [i for i, x in enumerate(self._leaves) if isinstance(x, Tensor)]
        results = [recorder.value(self._leaves[i]) for i in self._places]
        calls = _settled(recorder, _needed(recorder, results), results)
        self.written = [x for x, _ in recorder.overwritten]
        source, names = _source(recorder, calls, results), dict(recorder.constants)
        exec(compile(source, "<tape>", "exec"), names)
        self._repeat = names.pop("repeat")
        self._leaves = [None if isinstance(x, Tensor) else x for x in self._leaves]

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        """The run's result, without autograd's graph. None if it would go another way, or fail."""
        try:
            with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
                found = self._repeat(*inputs)
        except (RuntimeError, ValueError, IndexError):  # for the Python to explain
            return None
        if found is None:
            return None
        torch.autograd.graph.increment_version(self.written)
        leaves = list(self._leaves)
        for place, x in zip(self._places, found, strict=True):
            leaves[place] = x
        return tree_unflatten(leaves, self._structure)


def record_tape(run: Callable[[], object], inputs: Sequence[Tensor]) -> Tape:
    """Raises ``Unrepeatable``. Tensors and torch's generator are left as they were."""
    recorder = _Recorder(inputs)
    token = _active.set(recorder)
    try:
        with torch.random.fork_rng(devices=[]), _Exports(recorder), recorder:
            result = run()
    finally:
        _active.reset(token)
        for x, before in reversed(recorder.overwritten):
            x.data.copy_(before)
    return Tape(recorder, result)
