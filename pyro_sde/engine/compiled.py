"""The compiled executor: record the step, find its kernels, and join them to autograd."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import few_rows, jit, kernel, machine
from .ensemble import ensembles_of
from .layout import Packing, lay_out, members
from .lower import lower
from .recall import recall_step
from .record import Step, Tensors, Unsupported
from .tape import off_tape, opaque

_MAX_KERNELS = 256
_kernels: dict[Hashable, jit.Kernel | str] = {}  # or the reason why there is none


def _find(key: Hashable, write_source: Callable[[], kernel.Source]) -> jit.Kernel:
    def attempt() -> kernel.Source:
        try:
            return write_source()
        except (RuntimeError, TypeError) as error:
            # The step has just run in torch, so the fault is the compiler's and eager is right.
            raise Unsupported(f"the compiler could not follow the step ({error})") from error

    found = _kernels.get(key)
    if found is None:
        try:
            with off_tape():
                found = jit.load_or_compile(repr(key), attempt)
        except Unsupported as cause:
            found = str(cause)
        if len(_kernels) >= _MAX_KERNELS:
            del _kernels[next(iter(_kernels))]
        _kernels[key] = found
    if isinstance(found, str):
        raise Unsupported(found)
    return found


def first_rows(tensors: Tensors, leading: int, count: int) -> Tensors:
    """Copies of the first row, so that a step that writes to them harms nothing."""
    with torch.no_grad():
        return {
            name: torch.as_strided_copy(x, (count, *x.shape[leading:]), (0, *x.stride()[leading:]))
            for name, x in tensors.items()
        }


def _addressable(x: Tensor) -> Tensor:
    """``[time, series, particle, ...]``, with evenly spaced rows that are each dense."""
    shape, strides, size = x.shape, x.stride(), 1
    for extent, stride in zip(shape[:2:-1], strides[:2:-1], strict=True):
        if extent > 1 and stride != size:
            return x.contiguous()
        size *= extent
    is_even = 1 in shape[1:3] or strides[1] == shape[2] * strides[2]
    return x if is_even else x.contiguous()


class Compiled:
    """Runs a step over any stretch of times. Raises ``Unsupported`` before any work is done."""

    def __init__(
        self, step: Step, carry: Tensors, inputs: Tensors, ensemble: int | None, reverse: bool
    ) -> None:
        self.rows = series, particles = next(iter(carry.values())).shape[:2]
        dtypes = {x.dtype for x in carry.values()}
        if not dtypes <= {torch.float32, torch.float64}:
            raise Unsupported("only float32 and float64 states are compiled")
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        bits, self.reverse = 8 * self.dtype.itemsize, reverse
        packing = Packing.of(ensemble or 1, machine.host().vector_bits // bits)
        with off_tape():
            self.layout = lay_out(series, particles, ensemble or 1, packing)
            self.members = members(ensemble or 1, packing, self.dtype)
        self.used_lanes = min(packing.lanes, series * particles // (ensemble or 1) * packing.width)
        examples = first_rows(carry, 2, packing.chunks), first_rows(inputs, 3, packing.chunks)
        with ensembles_of(ensemble and packing.chunks):
            self.recording = recording = recall_step(step, *examples)
        record, sources = recording.record, [*carry.values(), *inputs.values(), *recording.captures]
        if not all(x.is_cpu for x in recording.captures):
            raise Unsupported("the step reads a tensor that is not on the CPU")
        with off_tape():
            self.numbers = torch.tensor([*recording.numbers, 0.0], dtype=self.dtype, device="cpu")
        differentiating = torch.is_grad_enabled() and any(x.requires_grad for x in sources)
        if differentiating and record.overrides_gradient:
            raise Unsupported("the step uses a custom autograd.Function")
        has_wide_layer = any(x.numel() >= few_rows.LEAST_SIZE for x in recording.captures)
        is_few = has_wide_layer and 2 * self.used_lanes <= packing.lanes
        self.plan = plan = kernel.Plan(
            bits,
            packing,
            len(carry),
            moving=(*[True] * len(carry), *(len(x) > 1 for x in inputs.values())),
            shared=(*[False] * len(carry), *(x.shape[2] < particles for x in inputs.values())),
            saves_history=differentiating,
            few_rows=is_few << (self.used_lanes - 1).bit_length(),
        )
        self.forward = _find(
            (record, plan), lambda: kernel.forward(lower(recording, plan.moving), plan)
        )
        # Built now, while a step whose gradient is unsupported can still run eagerly.
        if differentiating:
            wanted = tuple(i < len(carry) or x.requires_grad for i, x in enumerate(sources))
            outputs = recording.outputs.values()
            seeded = (*[True] * len(carry), *(y.is_floating_point() for y in outputs))
            self.backward = _find(
                (record, plan, wanted, seeded),
                lambda: kernel.backward(lower(recording, plan.moving, wanted, seeded), plan),
            )

    def __call__(self, carry: Tensors, inputs: Tensors, steps: int) -> tuple[Tensors, Tensors]:
        first = (x.expand(1, *self.rows, *x.shape[2:]) for x in carry.values())
        results = _Scan.apply(self, steps, *first, *inputs.values(), *self.recording.captures)
        outputs = zip(self.recording.outputs.items(), results[len(carry) :], strict=True)
        return (
            {name: y.to(x.dtype) for (name, x), y in zip(carry.items(), results, strict=False)},
            {name: y.to(example.dtype) for (name, example), y in outputs},
        )

    def converted(self, x: Tensor) -> Tensor:
        return x if x.dtype == self.dtype and not x.is_neg() else x.to(self.dtype).resolve_neg()

    def by_row(self, steps: int, series: int, particles: int, *shape: int) -> Tensor:
        """Memory to write to. Wide rows lie by series, as the encoders' layers will want them."""
        if particles == 1 and math.prod(shape) >= 16:
            return machine.allocate((series, steps, 1, *shape), self.dtype).transpose(0, 1).detach()
        return machine.allocate((steps, series, particles, *shape), self.dtype)

    def describe(self, x: Tensor | None) -> tuple[int, int, int]:
        """The address and strides of ``[time, series, particle, ...]``, as a kernel takes them."""
        if x is None:
            return 0, 0, 0
        (times, _, particles, *_), (later, series, particle, *_) = x.shape, x.stride()
        start, rows = x.data_ptr(), particle if particles > 1 else series
        if self.reverse:
            return start + (times - 1) * later * self.dtype.itemsize, -later, rows
        return start, later, rows

    def launch(
        self,
        code: jit.Kernel,
        steps: int,
        history: Tensor,
        memory: Sequence[Tensor],
        more: Sequence[Tensor | None],
    ) -> Tensor:
        table, rowwise = self.layout.table, len(self.plan.moving)
        arguments = [
            steps,
            self.used_lanes,
            *(x.data_ptr() for x in (table, self.members, history)),
        ]
        for i, x in enumerate([*memory, *more]):
            is_capture = rowwise <= i < len(memory)
            arguments += (memory[i].data_ptr(), 0, 0) if is_capture else self.describe(x)
        return code(arguments, len(table), self.plan.packing.lanes, self.dtype)

    def memory_of(self, sources: Sequence[Tensor]) -> list[Tensor]:
        rowwise = len(self.plan.moving)
        return [
            *(_addressable(self.converted(x)) for x in sources[:rowwise]),
            *(self.converted(x).contiguous() for x in sources[rowwise:]),
            self.numbers,
        ]

    @opaque
    def run_forward(self, steps: int, sources: Sequence[Tensor]) -> list[Tensor]:
        """The history of the carry, the last carry, and the outputs."""
        plan, recording = self.plan, self.recording
        last = [machine.allocate(x.shape[1:], self.dtype) for x in sources[: plan.carries]]
        outputs = [self.by_row(steps, *self.rows, *y.shape[1:]) for y in recording.outputs.values()]
        size = sum(x.numel() for x in recording.examples[: plan.carries]) * plan.packing.lanes
        history = machine.allocate(
            (len(self.layout.table) * steps * size * plan.saves_history,), self.dtype
        )
        results = [*(x[None] for x in last), *outputs]
        self.launch(self.forward, steps, history, self.memory_of(sources), results)
        return [history, *last, *outputs]

    @opaque
    def run_backward(
        self,
        steps: int,
        history: Tensor,
        sources: Sequence[Tensor],
        arriving: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """The gradient of each source."""
        plan, source = self.plan, self.backward.source
        examples = [*self.recording.examples[: plan.carries], *self.recording.outputs.values()]
        cotangents = []
        for i, (x, example) in enumerate(zip(arriving, examples, strict=True)):
            shape = (1 if i < plan.carries else steps, *self.rows, *example.shape[1:])
            x = history.new_zeros(shape[3:]) if x is None else self.converted(x)
            cotangents.append(_addressable(x.expand(shape)))
        segments, gradients = self.layout.segments, list[Tensor | None]([None] * len(sources))
        for i in source.written:
            times, series, *rest = sources[i].shape
            gradients[i] = found = self.by_row(
                times, len(segments) if plan.shared[i] else series, *rest
            )
            if plan.shared[i]:
                found.zero_()
        more = [*cotangents, *gradients[: len(plan.shared)]]
        sums = self.launch(self.backward, steps, history, self.memory_of(sources), more).sum(0)
        for i in source.written if len(segments) > self.rows[0] else ():
            if plan.shared[i] and (split := gradients[i]) is not None:
                gradients[i] = split.new_zeros(sources[i].shape).index_add_(1, segments, split)
        over_lanes = sums[:, : self.used_lanes].sum(1)
        for i, shape, strides, offset, has_lanes in source.parts:
            part = (over_lanes if has_lanes else sums).as_strided(shape, strides, offset)
            gradients[i] = part if (before := gradients[i]) is None else before + part
        return gradients


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Compiled, steps: int, *sources: Tensor) -> Any:
        history, *results = run.run_forward(steps, sources)
        ctx.run, ctx.steps = run, steps
        ctx.save_for_backward(history, *sources)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *arriving: Tensor | None) -> Any:
        history, *sources = ctx.saved_tensors
        return None, None, *ctx.run.run_backward(ctx.steps, history, sources, arriving)
