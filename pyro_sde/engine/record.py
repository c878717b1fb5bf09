"""Record the torch operations of one step.

Every call of ``scan`` records its step afresh, and the record is the key of the compiled kernel.
The tensors and Python numbers that the step captured are the kernel's arguments, so none of them
can go stale.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Tensors = dict[str, Tensor]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


class Unsupported(Exception):
    """The step cannot be compiled; the message says why."""


class Traced(Unsupported):
    """Something else is watching the step's operations, and must see them all."""


class Slot(NamedTuple):
    """A tensor of the record, or with ``dtype`` a Python number passed at run time."""

    position: int
    dtype: torch.dtype | None = None


# An operator, its arguments and keywords with slots for tensors, the slots of its results, and
# whether autograd saw it.
Call = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...], tuple[int, ...], bool]


class Signature(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Record:
    """All that determines a kernel. Slots count the carry, then the inputs, then the rest."""

    carry: tuple[Signature, ...]
    inputs: tuple[Signature, ...]
    captures: tuple[tuple[int, Signature], ...]
    numbers: int
    calls: tuple[Call, ...]
    results: tuple[int, ...]  # the next carry, then the outputs
    overrides_gradient: bool

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.carry, self.inputs, self.captures, self.calls, self.results))


class Recording(NamedTuple):
    """A record with this call's values."""

    record: Record
    examples: list[Tensor]
    captures: list[Tensor]
    numbers: list[float]
    outputs: Tensors


_FILLS = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}
# Where an operator takes a number that a 0-d tensor can stand in for.
_NUMBER_POSITIONS: dict[Any, tuple[int, ...]] = {
    getattr(torch.ops.aten, name): positions
    for names, positions in {
        "add add_ sub sub_ rsub mul mul_ div div_ remainder pow": (0, 1),
        "lt le gt ge eq ne clamp_min clamp_max fill_ full full_like": (1,),
        "clamp masked_fill masked_fill_": (1, 2),
        "new_full lerp": (2,),
        "scalar_tensor": (0,),
    }.items()
    for name in names.split()
}


@functools.cache
def _number_positions(operator: Any) -> tuple[int, ...]:
    if torch.Tag.nondeterministic_seeded in operator.tags:
        raise Unsupported(f"{operator} draws random numbers")
    return _NUMBER_POSITIONS.get(operator.overloadpacket, ())


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not spend a second importing dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class _Recorder(DispatchMode):
    def __init__(self, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = list(examples)  # also keeps their ids from being reused
        self.slots = {id(x): Slot(i) for i, x in enumerate(examples)}
        self.examples, self.captured = len(examples), list[int]()
        self.numbers: list[float] = []
        self.calls: list[Call] = []
        self.overrides_gradient = False

    def add(self, tensor: Tensor) -> int:
        position = len(self.tensors)
        self.slots[id(tensor)] = Slot(position)
        self.tensors.append(tensor)
        return position

    def encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self.slots:
                self.captured.append(self.add(value))
            return self.slots[id(value)]
        if isinstance(value, (list, tuple)):
            return tuple([self.encode(item) for item in value])
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        number_positions = _number_positions(func)
        if "linalg" in func.__name__ and not self.varies((args, kwargs)):
            return func(*args, **(kwargs or {}))  # once, by torch; the result becomes a capture
        is_ours = func.namespace == "pyro_sde"
        # Only the inside of a custom autograd.Function has forward-mode differentiation off.
        self.overrides_gradient |= not is_ours and not torch._C._is_fwd_grad_enabled()
        encoded = [self.encode(arg) for arg in args]
        keywords = tuple([(k, self.encode(v)) for k, v in kwargs.items()]) if kwargs else ()
        result = func(*args, **kwargs) if kwargs else func(*args)
        for position in number_positions:
            if position < len(args) and type(args[position]) in (int, float):
                encoded[position] = self.lift(func, args, position, result)
        parts = result if isinstance(result, (list, tuple)) else (result,)
        results = tuple([self.add(x) for x in parts if isinstance(x, Tensor)])
        self.calls.append(
            (func, tuple(encoded), keywords, results, is_ours or torch.is_grad_enabled())
        )
        return result

    def varies(self, arguments: Any) -> bool:
        """Whether these were made from the carry or the inputs."""

        def storages(item: Any) -> set[int]:
            if isinstance(item, Slot):
                return set() if item.dtype else storages(self.tensors[item.position])
            if isinstance(item, Tensor):
                return {item.untyped_storage()._cdata}
            parts = item.values() if isinstance(item, dict) else item
            return (
                set().union(*map(storages, parts))
                if isinstance(item, tuple | list | dict)
                else set()
            )

        varying = storages(self.tensors[: self.examples])
        for _, args, keywords, results, _ in self.calls:
            if storages((args, keywords)) & varying:
                varying |= storages([self.tensors[i] for i in results])
        return bool(storages(arguments) & varying)

    def lift(self, func: Any, args: Any, position: int, result: Tensor) -> Any:
        number = args[position]
        like = args[0] if result.dtype == torch.bool and isinstance(args[0], Tensor) else result
        # Small whole and half powers compile to products and roots.
        is_simple_power = (
            func.overloadpacket is torch.ops.aten.pow
            and position == 1
            and abs(number) <= 8
            and (2 * number) % 1 == 0
        )
        if is_simple_power or not like.is_floating_point():
            return number
        self.numbers.append(number)
        return Slot(len(self.numbers) - 1, like.dtype)


def signature(tensor: Tensor) -> Signature:
    return Signature(tuple(tensor.shape), tensor.dtype)


def record_step(step: Step, carry: Tensors, inputs: Tensors) -> Recording:
    """Run ``step`` once on example rows."""
    examples = [*carry.values(), *inputs.values()]
    with _Recorder(examples) as recorder:
        following, outputs = step(carry, inputs)
    results = [*(following[name] for name in carry), *outputs.values()]
    if any(type(x) is not Tensor for x in results):
        raise Traced
    for name, x in carry.items():
        if following[name].shape != x.shape:
            raise ValueError(
                f"The step changed the shape of {name!r} from {tuple(x.shape)} to "
                f"{tuple(following[name].shape)}."
            )
        if following[name].dtype != x.dtype:
            raise Unsupported(f"the step turns {x.dtype} into {following[name].dtype}")
    slots = tuple(recorder.encode(x).position for x in results)
    captures = [recorder.tensors[i] for i in recorder.captured]
    record = Record(
        carry=tuple(map(signature, carry.values())),
        inputs=tuple(map(signature, inputs.values())),
        captures=tuple(zip(recorder.captured, map(signature, captures), strict=True)),
        numbers=len(recorder.numbers),
        calls=tuple(recorder.calls),
        results=slots,
        overrides_gradient=recorder.overrides_gradient,
    )
    return Recording(record, examples, captures, recorder.numbers, outputs)


def captured_by(function: Callable[[Tensor], object], argument: Tensor) -> list[Tensor]:
    """The tensors that ``function`` reads beside its argument."""
    with _Recorder([argument]) as recorder:
        function(argument)
    return [recorder.tensors[i] for i in recorder.captured]


def replay(
    record: Record, sources: list[Tensor], device: torch.device | None = None
) -> list[Tensor]:
    """The step's results, from its carry, inputs, captures and packed numbers."""
    count = len(record.carry) + len(record.inputs)
    values = dict(enumerate(sources[:count]))
    values.update(
        (slot, x) for (slot, _), x in zip(record.captures, sources[count:-1], strict=True)
    )

    def decode(item: Any) -> Any:
        if isinstance(item, Slot):
            return (
                sources[-1][item.position].to(item.dtype) if item.dtype else values[item.position]
            )
        if isinstance(item, torch.device):
            return device or item
        return [decode(part) for part in item] if isinstance(item, tuple) else item

    for operator, encoded, keywords, slots, is_tracked in record.calls:
        if device and not slots:  # a check, or a number that the record holds already
            continue
        torch.set_grad_enabled(is_tracked)  # the caller's block restores it
        args = decode(encoded)
        kwargs = {key: decode(value) for key, value in keywords}
        name = operator.overloadpacket.__name__
        numbers = [i for i, arg in enumerate(encoded) if isinstance(arg, Slot) and arg.dtype]
        if name.startswith("as_strided"):
            raise Unsupported(f"{operator} has no compiled form")
        if numbers and name in _FILLS:
            number, args[_FILLS[name]] = args[_FILLS[name]], 1
            result = operator(*args, **kwargs) * number
        else:
            result = (operator.overloadpacket if numbers else operator)(*args, **kwargs)
        tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        values.update(zip(slots, tensors, strict=True))
    return [values[slot] for slot in record.results]
