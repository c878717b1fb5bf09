"""The executor for a GPU: the step's record is replayed there, as a CUDA graph.

Everything else stays on the CPU, so a model needs no change. As in the compiled executor, only the
carry is saved, and the backward pass recomputes each step.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .ensemble import ensembles_of
from .recall import recall_step
from .record import Record, Slot, Step, Tensors, Unsupported, replay


class _Graph:
    """A function of tensors that stay in place, which is all that a CUDA graph can be."""

    def __init__(self, function: Callable[[], list[Tensor]], device: torch.device) -> None:
        self.function = function
        self.graph: torch.cuda.CUDAGraph | None = None
        self.results = function()
        if device.type == "cuda":
            try:
                self._capture(device)
            except RuntimeError as error:
                warnings.warn(f"This step runs without a CUDA graph: {error}", stacklevel=2)

    def _capture(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # libraries must make their handles before the capture
                self.function()
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                results = self.function()
        self.graph, self.results = graph, results

    def __call__(self) -> list[Tensor]:
        """The results, until the next call overwrites them."""
        if self.graph is None:
            _copy(self.results, self.function())
        else:
            self.graph.replay()
        return self.results


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


class _Graphs:
    """One step, forward and backward. Sources are the carry, inputs, captures and numbers."""

    @torch.inference_mode(False)
    def __init__(self, record: Record, device: torch.device, wanted: tuple[int, ...]) -> None:
        signatures = [*record.carry, *record.inputs, *(x for _, x in record.captures)]
        signatures += [((record.numbers + 1,), torch.float64)]  # type: ignore[list-item]
        self.sources = [torch.zeros(shape, dtype=kind, device=device) for shape, kind in signatures]

        def forward() -> list[Tensor]:
            with torch.no_grad():
                return [x.clone() for x in replay(record, self.sources, device)]

        def backward() -> list[Tensor]:
            with torch.enable_grad():
                sources = [
                    x.detach().requires_grad_(i in wanted) for i, x in enumerate(self.sources)
                ]
                pairs = zip(replay(record, sources, device), self.cotangents, strict=True)
                torch.set_grad_enabled(True)
                # The zero ties each wanted source in, so that each gets a gradient.
                tied = torch.stack([sources[i].flatten()[:0].sum() for i in wanted]).sum()
                total = sum(((y * weight).sum() for y, weight in pairs if y.requires_grad), tied)
                return [x.clone() for x in torch.autograd.grad(total, [sources[i] for i in wanted])]

        self.forward = _Graph(forward, device)
        self.cotangents = [torch.zeros_like(x) for x in self.forward.results]
        self.backward = _Graph(backward, device) if wanted else None


_graphs = functools.lru_cache(maxsize=16)(_Graphs)


def _check_replayable(record: Record) -> None:
    varying = set(range(len(record.carry) + len(record.inputs)))

    def varies(item: Any) -> bool:
        if isinstance(item, Slot):
            return item.dtype is None and item.position in varying
        return isinstance(item, tuple) and any(map(varies, item))

    for operator, arguments, keywords, results, _ in record.calls:
        name = operator.overloadpacket.__name__
        if not varies((arguments, keywords)):
            continue
        if (not results and name != "_linalg_check_errors") or name in ("nonzero", "masked_select"):
            raise Unsupported("Python reads a value that depends on the state (if, item, float)")
        varying.update(results)


class Replayed:
    """Runs a step over any stretch of times. Raises ``Unsupported`` before any work is done."""

    def __init__(
        self,
        step: Step,
        carry: Tensors,
        inputs: Tensors,
        ensemble: int | None,
        reverse: bool,
        device: torch.device,
    ) -> None:
        self.rows, self.device, self.reverse = next(iter(carry.values())).shape[:2], device, reverse

        def example(x: Tensor) -> Tensor:
            return x.detach().expand(*self.rows, *x.shape[2:]).flatten(0, 1).clone()

        examples = (
            {k: example(x) for k, x in carry.items()},
            {k: example(x[0]) for k, x in inputs.items()},
        )
        with ensembles_of(ensemble):
            self.recording = recording = recall_step(step, *examples)
        sources = [*carry.values(), *inputs.values(), *recording.captures]
        wanted = [i for i, x in enumerate(sources) if x.requires_grad and torch.is_grad_enabled()]
        if wanted and recording.record.overrides_gradient:
            raise Unsupported("the step uses a custom autograd.Function")
        _check_replayable(recording.record)
        self.carries, self.rowwise = len(carry), len(carry) + len(inputs)
        self.wanted = tuple(sorted({*range(len(carry)), *wanted})) if wanted else ()
        self.graphs = _graphs(recording.record, device, self.wanted)

    def __call__(self, carry: Tensors, inputs: Tensors, steps: int) -> tuple[Tensors, Tensors]:
        numbers = torch.tensor([*self.recording.numbers, 0.0], dtype=torch.float64)
        sources = [
            *(x[None] for x in carry.values()),
            *inputs.values(),
            *self.recording.captures,
            numbers,
        ]
        results = [x.cpu() for x in _Scan.apply(self, steps, *(x.to(self.device) for x in sources))]
        return (
            dict(zip(carry, results, strict=False)),
            dict(zip(self.recording.outputs, results[len(carry) :], strict=True)),
        )

    def by_series(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x.unflatten(0, self.rows) for x in tensors]

    def times(self, steps: int) -> range:
        return range(steps)[:: -1 if self.reverse else 1]

    def load(self, sources: Sequence[Tensor]) -> Callable[[int], None]:
        """Put in place what does not change. Gives what puts a time's inputs there."""
        places, rowwise = self.graphs.sources, self.rowwise
        _copy(places[rowwise:], sources[rowwise:])
        pairs = list(zip(self.by_series(places[:rowwise]), sources, strict=False))
        _copy([place for place, _ in pairs], [x[0] for _, x in pairs])
        moving = [(place, x) for place, x in pairs if len(x) > 1]
        return lambda time: _copy([place for place, _ in moving], [x[time] for _, x in moving])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Replayed, steps: int, *sources: Tensor) -> Any:
        graphs, count, load = run.graphs, run.carries, run.load(sources)
        carry, results = graphs.sources[:count], graphs.forward.results
        noted = [*results[count:], *(carry if run.wanted else ())]
        records = [x.new_empty(steps, *x.shape) for x in noted]
        for time in run.times(steps):
            load(time)
            graphs.forward()
            _copy([x[time] for x in records], noted)
            _copy(carry, results[:count])
        outputs, history = records[: len(results) - count], records[len(results) - count :]
        ctx.run, ctx.steps = run, steps
        ctx.save_for_backward(*history, *sources)
        return *(x.clone() for x in run.by_series(carry)), *(
            x.unflatten(1, run.rows).detach() for x in outputs
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *arriving: Tensor) -> Any:
        run: Replayed = ctx.run
        graphs, count, saved = run.graphs, run.carries, ctx.saved_tensors
        history, sources = saved[:count], saved[count:]
        load, cotangents = run.load(sources), run.by_series(graphs.cotangents)
        _copy(cotangents[:count], arriving[:count])
        assert graphs.backward is not None
        gradients = {i: torch.zeros_like(sources[i]) for i in run.wanted}
        for time in run.times(ctx.steps)[::-1]:
            load(time)
            _copy(graphs.sources[:count], [x[time] for x in history])
            _copy(cotangents[count:], [x[time] for x in arriving[count:]])
            found = graphs.backward()
            _copy(graphs.cotangents[:count], found[:count])
            for i, part in list(zip(run.wanted, found, strict=True))[count:]:
                total = gradients[i] if i >= run.rowwise else gradients[i][time % len(gradients[i])]
                total += (
                    part
                    if i >= run.rowwise
                    else part.unflatten(0, run.rows).sum_to_size(total.shape)
                )
        for i in range(count):
            gradients[i] += cotangents[i].sum_to_size(sources[i].shape[1:])
        return None, None, *(gradients.get(i) for i in range(len(sources)))
