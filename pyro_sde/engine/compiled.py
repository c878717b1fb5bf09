"""The compiled executor: record the step, find its kernels, and join them to autograd."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import jit, kernel
from .ensemble import ensembles_of
from .layout import Packing, lay_out, members
from .lower import lower
from .record import ExportGuard, Recording, Step, Tensors, Unsupported, record_step

_MAX_KERNELS = 256
_kernels: dict[Hashable, jit.Kernel | str] = {}  # or the reason why there is none


def _find(key: Hashable, build: Callable[[], jit.Kernel]) -> jit.Kernel:
    found = _kernels.get(key)
    if found is None:
        try:
            found = build()
        except Unsupported as cause:
            found = str(cause)
        if len(_kernels) >= _MAX_KERNELS:
            del _kernels[next(iter(_kernels))]
        _kernels[key] = found
    if isinstance(found, str):
        raise Unsupported(found)
    return found


def _load(key: Hashable, write_source: Callable[[], kernel.Source]) -> jit.Kernel:
    def attempt() -> kernel.Source:
        try:
            return write_source()
        except (RuntimeError, TypeError) as error:
            # The step has just run in torch, so the fault is the compiler's and eager is right.
            raise Unsupported(f"the compiler could not follow the step ({error})") from error

    return jit.load_or_compile(repr(key), attempt)


@dataclass
class _Run:
    """One call of ``scan``."""

    recording: Recording
    plan: kernel.Plan
    dtype: torch.dtype
    steps: int
    rows: tuple[int, int]  # series, particle
    ensemble: int
    wanted: tuple[bool, ...]  # for each carry, input and capture

    def forward_kernel(self, check: Callable[[], object]) -> jit.Kernel:
        key = (self.recording.record, self.plan)

        def build() -> jit.Kernel:
            check()
            return _load(
                key, lambda: kernel.forward(lower(self.recording, self.plan.moving), self.plan)
            )

        return _find(key, build)

    def backward_kernel(self, seeded: tuple[bool, ...]) -> jit.Kernel:
        key = (self.recording.record, self.plan, self.wanted, seeded)

        def write_source() -> kernel.Source:
            step = lower(self.recording, self.plan.moving, self.wanted, seeded)
            return kernel.backward(step, self.plan)

        return _find(key, lambda: _load(key, write_source))

    def launch(self, code: jit.Kernel, history: Tensor, memory: Sequence[Tensor | None]) -> Tensor:
        packing, (series, particles) = self.plan.packing, self.rows
        layout = lay_out(series, particles, self.ensemble, packing)
        tables = layout.table, members(self.ensemble, packing, self.dtype), history
        sizes = [self.steps, series * particles, series, len(layout.segments)]
        addresses = [0 if x is None else x.data_ptr() for x in (*tables, *memory)]
        return code(sizes + addresses, len(layout.table), packing.lanes, self.dtype)

    def dense(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).resolve_neg().contiguous()


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, kernels: list[jit.Kernel], *sources: Tensor) -> Any:
        plan = run.plan
        numbers = torch.tensor([*run.recording.numbers, 0.0], dtype=run.dtype, device="cpu")
        memory = [*map(run.dense, sources), numbers]
        carry, outputs = memory[: plan.carries], run.recording.outputs.values()
        results = [torch.empty_like(x) for x in carry]
        results += [numbers.new_empty(run.steps, *run.rows, *y.shape[1:]) for y in outputs]
        blocks = len(lay_out(*run.rows, run.ensemble, plan.packing).table)
        size = sum(x.numel() for x in run.recording.examples[: plan.carries]) * plan.packing.lanes
        history = numbers.new_empty(blocks * run.steps * size if plan.saves_history else 0)
        run.launch(kernels[0], history, memory + results)
        ctx.run, ctx.kernel, ctx.history, ctx.memory = run, kernels[-1], history, memory
        ctx.save_for_backward(*sources)  # so that autograd notices later changes in place
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        run: _Run = ctx.run
        plan, sources = run.plan, ctx.saved_tensors
        segments = lay_out(*run.rows, run.ensemble, plan.packing).segments
        gradients: list[Tensor | None] = [None] * len(sources)
        for i, shared in enumerate(plan.shared):
            if run.wanted[i]:
                shape = sources[i].shape
                shape = (shape[0], len(segments), *shape[2:]) if shared else shape
                gradients[i] = ctx.history.new_zeros(shape)
        memory = [*ctx.memory, *map(run.dense, cotangents), *gradients[: len(plan.shared)]]
        sums = run.launch(ctx.kernel, ctx.history, memory)
        for i, shared in enumerate(plan.shared):
            if shared and (found := gradients[i]) is not None:
                gradients[i] = found.new_zeros(sources[i].shape).index_add_(1, segments, found)
        for i, shape, strides, offset in ctx.kernel.source.parts:
            part, before = sums.as_strided(shape, strides, offset), gradients[i]
            gradients[i] = part if before is None else before + part
        return None, None, *gradients


def run_compiled(
    step: Step, carry: Tensors, inputs: Tensors, steps: int, ensemble: int | None
) -> tuple[Tensors, Tensors]:
    """As ``scan``, or raises ``Unsupported`` before any work is done."""
    first = next(iter(carry.values()))
    series, particles = first.shape[:2]
    dtypes = {x.dtype for x in carry.values()}
    if not dtypes <= {torch.float32, torch.float64}:
        raise Unsupported("only float32 and float64 states are compiled")
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    bits = torch.finfo(dtype).bits
    packing = Packing.of(ensemble or 1, jit.host().vector_bits // bits)

    def examples(tensors: Tensors, leading: int) -> Tensors:
        """Copies of the first row, so that a step that writes to them harms nothing."""
        with torch.no_grad():
            return {
                name: x.as_strided(
                    (packing.chunks, *x.shape[leading:]), (0, *x.stride()[leading:])
                ).clone()
                for name, x in tensors.items()
            }

    def record() -> Recording:
        rows = examples(carry, 2), examples(inputs, 3)
        with ensembles_of(ensemble and packing.chunks):
            return record_step(step, *rows)

    def check_exports() -> None:
        with ExportGuard():
            record()

    recording = record()
    sources = [
        *(x.expand(series, particles, *x.shape[2:]) for x in carry.values()),
        *inputs.values(),
        *recording.captures,
    ]
    differentiating = torch.is_grad_enabled() and any(x.requires_grad for x in sources)
    if differentiating and recording.record.overrides_gradient:
        raise Unsupported("the step uses a custom autograd.Function")
    plan = kernel.Plan(
        bits,
        packing,
        len(carry),
        moving=(*[True] * len(carry), *(len(x) > 1 for x in inputs.values())),
        shared=(*[False] * len(carry), *(x.shape[2] < particles for x in inputs.values())),
        saves_history=differentiating,
    )
    wanted = tuple(i < len(carry) or x.requires_grad for i, x in enumerate(sources))
    run = _Run(recording, plan, dtype, steps, (series, particles), ensemble or 1, wanted)
    # Both kernels are built now, while a step whose gradient is unsupported can still run eagerly.
    kernels = [run.forward_kernel(check_exports)]
    if differentiating:
        seeded = (
            *[True] * len(carry),
            *(y.is_floating_point() for y in recording.outputs.values()),
        )
        kernels.append(run.backward_kernel(seeded))
    results = _Scan.apply(run, kernels, *sources)
    outputs = zip(recording.outputs.items(), results[len(carry) :], strict=True)
    return (
        {name: y.to(x.dtype) for (name, x), y in zip(carry.items(), results, strict=False)},
        {name: y.to(example.dtype) for (name, example), y in outputs},
    )
