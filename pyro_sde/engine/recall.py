"""Recognise a step that was recorded before, which is several times quicker than recording it.

The step still runs at every call, but only its calls of torch's Python functions are noted. Those
determine the operators beneath them, so equal notes mean an equal record.
"""

from collections.abc import Hashable, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .record import Record, Recording, Slot, Step, Tensors, Traced, Unsupported, record_step

_MAX_KNOWN = 256
_PLAIN = {bool, int, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.memory_format}
READS = {"item", "__float__", "__int__", "__index__", "__bool__"}
# A record would take whatever comes back from these for a constant.
EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "apply_"}


class _Known(NamedTuple):
    record: Record
    captures: list[int | Tensor]  # a place among the watcher's tensors, or a constant
    numbers: list[float]


_known: dict[Hashable, _Known | None] = {}  # None if the notes leave something out
_steady: set[Hashable] = set()  # the steps that were known when they last ran


class _Watcher(TorchFunctionMode):
    def __init__(self, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []  # also keeps their ids from being reused
        self.places: dict[int, int] = {}
        self.notes: list[Any] = [torch.get_default_dtype(), torch.is_inference_mode_enabled()]
        self.reads, self.is_complete = 0, True
        self.encode(examples)

    def add(self, tensor: Tensor) -> int:
        self.places[id(tensor)] = place = len(self.tensors)
        self.tensors.append(tensor)
        return place

    def encode(self, value: Any) -> Any:
        if (place := self.places.get(id(value))) is not None:
            return place
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if isinstance(value, float):
            return value.hex()
        if isinstance(value, tuple | list):
            return kind, *map(self.encode, value)
        if isinstance(value, Tensor):
            self.notes.append((kind, value.shape, value.dtype))
            return self.add(value)
        if kind is slice:
            return kind, *map(self.encode, (value.start, value.stop, value.step))
        self.is_complete = False
        return kind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in EXPORTS:
            raise Unsupported(f"Tensor.{name} takes values out of torch")
        result = func(*args, **kwargs) if kwargs else func(*args)
        is_tensor = isinstance(result, Tensor)
        if name in ("__get__", "dim", "size") and not is_tensor:
            return result
        arguments = (*map(self.encode, args), (kwargs and self.encode([*kwargs.items()])) or None)
        self.notes.append((func, arguments, torch.is_grad_enabled(), _is_fwd_grad_enabled()))
        if is_tensor:
            self.add(result)
        elif name in READS:
            self.reads += 1
            self.notes.append(self.encode(result))
        elif isinstance(result, tuple | list):
            for part in result:
                if isinstance(part, Tensor):
                    self.add(part)
        return result

    def summary(self, recording: Recording) -> _Known | None:
        record, captures = recording.record, list[int | Tensor]()
        calls = [(call[0].overloadpacket.__name__, call[1], call[3]) for call in record.calls]
        reads = sum(not results and name != "_linalg_check_errors" for name, _, results in calls)
        literals = [args[0] for name, args, _ in calls if name == "lift_fresh"]
        for (slot, _), tensor in zip(record.captures, recording.captures, strict=True):
            if id(tensor) not in self.places and Slot(slot) not in literals:
                return None
            captures.append(self.places.get(id(tensor), tensor))
        is_told = self.is_complete and reads == self.reads
        return _Known(record, captures, recording.numbers) if is_told else None


_is_fwd_grad_enabled = torch._C._is_fwd_grad_enabled


def recall_step(step: Step, carry: Tensors, inputs: Tensors) -> Recording:
    """As ``record_step``."""
    examples, identity = [*carry.values(), *inputs.values()], getattr(step, "__code__", None)
    if torch.jit.is_tracing() or any(type(x) is not Tensor for x in examples):
        raise Traced
    watcher, key = _Watcher(examples), None

    def watched(carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        nonlocal key
        with watcher:
            following, outputs = step(carry, inputs)
        results = [*(following[name] for name in carry), *outputs.values()]
        key = (len(carry), watcher.encode(results), *watcher.notes)
        return following, outputs

    if identity in _steady:
        outputs = watched(carry, inputs)[1]
        if known := _known.get(key):
            captures = [watcher.tensors[x] if isinstance(x, int) else x for x in known.captures]
            return Recording(known.record, examples, captures, known.numbers, outputs)
        watcher = _Watcher(examples)
    recording = record_step(watched, carry, inputs)
    if _known.get(key):
        _steady.add(identity)
    else:
        _steady.discard(identity)
        if len(_known) >= _MAX_KNOWN:
            del _known[next(iter(_known))]
        _known[key] = watcher.summary(recording)
    return recording
