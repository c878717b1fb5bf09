"""All the Python state that some functions can reach, and whether any of it has changed.

It errs on one side only: whatever it cannot see into, or might have an effect outside Python and
torch, is refused.
"""

import builtins
import dis
import enum
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MAX_OBJECTS, _MAX_ARRAY_BYTES = 10_000, 1 << 20
# Libraries whose functions depend only on their arguments and on torch's generator.
_PURE = {"torch", "pyro", "pyro_sde", "torchsde", "numpy", "math", "operator", "_operator"}
_PURE |= {"functools", "_functools", "itertools", "collections", "contextlib", "typing", "abc"}
_PURE |= {"builtins", "dataclasses", "types", "enum"}
_IMPURE = {"random", "load", "save", "loadtxt", "savetxt", "genfromtxt", "fromfile", "from_file"}
_IMPURE |= {"print", "open", "input", "breakpoint", "eval", "exec", "globals", "__import__"}
_IMPURE |= {"seed", "manual_seed", "set_rng_seed", "set_rng_state", "fork_rng"}
_ATOMS: tuple[type, ...] = (
    *(bool, int, float, complex, str, bytes, range, enum.Enum),
    *(types.NoneType, types.EllipsisType, types.NotImplementedType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(np.generic, np.dtype, np.ufunc, torch.dtype, torch.device),
)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_LAYOUT = operator.attrgetter("shape", "dtype", "requires_grad", "_backward_hooks")
_ABSENT = object()


class Unrepeatable(Exception):
    """Only running the Python again can tell what it does; the message says why."""


def _is_pure(module: object) -> bool:
    parts = str(module).split(".")
    return parts[0] in _PURE and _IMPURE.isdisjoint(parts)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


class Snapshot:
    """Raises ``Unrepeatable``. The values inside tensors are not part of it.

    A class may list, as ``unwatched``, attributes that no run depends on; and as ``watched``,
    properties that tell of a change.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._collections: list[Any] = []
        self._entries: list[tuple[Mapping[str, Any], str]] = []
        self._attributes: list[tuple[object, str]] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        self._modules: list[types.ModuleType] = []
        self._names: set[str] = set()  # of attributes, in code that is not a library's
        seen, self._pending = dict[int, object](), list(roots)
        while self._pending:
            if id(item := self._pending.pop()) not in seen:
                seen[id(item)] = item
                self._visit(item)
            if len(seen) + len(self._pending) > _MAX_OBJECTS:
                raise Unrepeatable("the functions reach too many objects")
            if not self._pending:
                self._pending = [x for x in self._module_parts() if id(x) not in seen]
        self._entries += [(vars(x), k) for x in self._modules for k in self._names & vars(x).keys()]
        # A network has a dozen empty dictionaries of hooks for each layer.
        self._empty = [x for x in self._collections if not x]
        self._collections = [x for x in self._collections if x]
        self._collections += [x.values() for x in self._collections if isinstance(x, dict)]
        self._objects, self._values = self._look()
        if any(x._backward_hooks is not None for x in self._tensors):
            raise Unrepeatable("a tensor has a hook")

    def has_changed(self) -> bool:
        try:
            objects, values = self._look()
        except ValueError:  # a closure's variable was deleted
            return True
        is_same = values == self._values and all(map(operator.is_, objects, self._objects))
        return not is_same or any(self._empty)

    def _look(self) -> tuple[list[object], list[object]]:
        """What must stay the same object, and what must stay equal."""
        objects = [
            *itertools.chain.from_iterable(self._collections),
            *[holder.get(key, _ABSENT) for holder, key in self._entries],
            *[getattr(holder, name, _ABSENT) for holder, name in self._attributes],
        ]
        values = [
            *map(len, self._collections),
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.stride, self._tensors),
            *map(_LAYOUT, self._tensors),
            *[(x.shape, x.tobytes()) for x in self._arrays],
        ]
        return objects, values

    def _module_parts(self) -> list[object]:
        if self._modules and not {"getattr", "vars", "__dict__"}.isdisjoint(self._names):
            raise Unrepeatable("a module's attributes may be read by computed names")
        return [vars(x)[key] for x in self._modules for key in self._names & vars(x).keys()]

    def _watch(self, holder: Mapping[Any, Any]) -> None:
        self._collections.append(holder)
        self._pending += [*holder, *holder.values()]

    def _visit(self, item: Any) -> None:
        if isinstance(item, _ATOMS) or type(item) is object:
            return
        if isinstance(item, types.ModuleType):
            self._modules += [] if _is_pure(item.__name__) else [item]
        elif isinstance(item, type):
            self._visit_class(item)
        elif isinstance(item, types.FunctionType):
            self._visit_function(item)
        elif isinstance(item, types.BuiltinFunctionType):
            if item.__name__ in _IMPURE or not _is_pure(item.__module__ or "builtins"):
                raise Unrepeatable(f"the functions may call {item.__name__}")
            self._pending += [] if item.__module__ else [item.__self__]
        elif isinstance(item, weakref.ref):
            self._pending.append(item())
        elif isinstance(item, np.ndarray):
            if item.nbytes > _MAX_ARRAY_BYTES or item.dtype.hasobject:
                raise Unrepeatable("the functions reach a large NumPy array")
            self._arrays.append(item)
        elif type(item) in _PARTS:
            self._pending += [getattr(item, name) for name in _PARTS[type(item)]]
        else:
            self._visit_instance(item)

    def _visit_instance(self, item: Any) -> None:
        kind = type(item)
        if isinstance(item, Tensor):
            if item.layout != torch.strided or type(item) not in (Tensor, torch.nn.Parameter):
                raise Unrepeatable("a tensor is of a special kind")
            self._tensors.append(item)
        elif isinstance(item, dict):
            self._watch(item)
        elif isinstance(item, list | set | tuple | frozenset):
            self._collections += [item] * isinstance(item, list | set)
            self._pending += item
        elif kind is not types.SimpleNamespace and not all(
            base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
            and isinstance(vars(base).get("__new__", staticmethod(len)), staticmethod)
            for base in kind.__mro__[:-1]
            if base.__module__ != "typing"
        ):
            raise Unrepeatable(f"the state of a {kind.__name__} is hidden")
        self._pending.append(kind)
        members = (x for base in kind.__mro__ for x in vars(base).values())
        slots = [x.__name__ for x in members if isinstance(x, types.MemberDescriptorType)]
        for name in (*slots, *getattr(kind, "watched", ())):
            self._attributes.append((item, name))
            self._pending.append(getattr(item, name, None))
        own = vars(item) if kind.__dictoffset__ else {}
        if skipped := getattr(kind, "unwatched", ()):
            self._entries += [(own, key) for key in own if key not in skipped]
            self._pending += [x for key, x in own.items() if key not in skipped]
        elif kind.__dictoffset__:
            self._watch(own)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _is_pure(base.__module__):
                continue
            if base.__flags__ & _IMMUTABLE_TYPE:
                raise Unrepeatable(f"the state of a {base.__name__} is hidden")
            self._collections.append(vars(base))
            for key, x in vars(base).items():
                is_bookkeeping = key.startswith(("__", "_abc_")) and not callable(x)
                if not is_bookkeeping and type(x).__name__ != "_tuplegetter":
                    self._entries.append((vars(base), key))
                    self._pending.append(x)

    def _visit_function(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._attributes.append((cell, "cell_contents"))
            self._pending.append(cell.cell_contents)
        self._pending += [function.__defaults__, function.__kwdefaults__]
        if _is_pure(function.__globals__.get("__name__")):
            if function.__name__ in _IMPURE:
                raise Unrepeatable(f"the functions may call {function.__name__}")
            return
        self._attributes += [(function, x) for x in ("__code__", "__defaults__")]
        self._watch(vars(function))
        for instruction in _instructions(function.__code__):
            name = instruction.argval
            if instruction.opcode not in dis.hasname:
                continue
            self._names.add(name)
            if name in _IMPURE or instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                raise Unrepeatable(f"{function.__name__} uses {name}")
            if instruction.opname == "IMPORT_NAME" and not _is_pure(name):
                raise Unrepeatable(f"{function.__name__} imports {name}")
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._entries.append((function.__globals__, name))
                self._pending.append(function.__globals__.get(name, getattr(builtins, name, None)))
