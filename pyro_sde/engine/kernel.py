"""Wrap a lowered step in its loops over blocks of rows and over time.

A kernel is ``kernel(arguments, scratch, first_block, stop_block)``. ``arguments`` holds the sizes
and tables of ``HEADER``, then the address of each source, then the addresses that ``forward`` and
``backward`` name. The forward kernel saves only the carry; the backward one recomputes each step.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .builder import Builder, Integer
from .graph import Node, Varies, View, dense_strides
from .layout import Packing
from .loops import Loops
from .lower import Lowered
from .routines import ROUTINES
from .schedule import Schedule
from .transfer import Transfer

HEADER = ("steps", "rows", "series", "segments", "table", "members", "history")
_PARAMETERS = "ptr noalias %arguments, ptr noalias %scratch, i64 %first, i64 %stop"
# A weight's gradient is an outer product at each step. Adding several steps at once makes it a
# matrix product, which is limited by arithmetic and not by memory.
_DEFERRED_STEPS = 8


class Plan(NamedTuple):
    """What a kernel depends on beside its record."""

    bits: int
    packing: Packing
    carries: int
    moving: tuple[bool, ...]  # for each carry and input: does it change with time,
    shared: tuple[bool, ...]  # and do the particles of a series share it?
    saves_history: bool


class Source(NamedTuple):
    """A kernel's text, and what its caller needs to know."""

    text: str
    scratch: int  # vectors for each thread
    summed: int  # how many of them, at the end, hold parts of gradients
    parts: list[tuple[int, tuple[int, ...], tuple[int, ...], int]]  # source, shape, strides, offset


class _Frame:
    """What the two kernels have in common."""

    def __init__(self, step: Lowered, plan: Plan, outputs: list[Node]) -> None:
        self.step, self.plan = step, plan
        self.code = code = Builder(plan.bits, plan.packing.lanes)
        self.schedule = Schedule(step.graph, outputs)
        self.steps, self.rows, self.series, self.segments = (
            code.read(code.advance("%arguments", "i64", i), "i64") for i in range(4)
        )
        self.table, members, self.history = (self.pointer(i - 3) for i in range(3))
        code.lines.append(f"%members = getelementptr i8, ptr {members}, i64 0")
        captures = {x: self.pointer(i) for i, x in enumerate(step.sources) if x.kind == "capture"}
        self.loops = Loops(code, self.schedule, captures)
        self.carry = step.sources[: plan.carries]

    def pointer(self, index: int) -> str:
        return self.code.read(self.code.advance("%arguments", "i64", len(HEADER) + index), "ptr")

    def at(self, index: int, node: Node, time: Integer, rows: str) -> str:
        """The address of one time of a ``[time, rows, feature]`` argument."""
        stride = self.code.linear((rows, node.size // self.plan.packing.chunks))
        return self.code.advance(
            self.pointer(index), self.code.real, self.code.linear((time, stride))
        )

    def buffer(self, shape: tuple[int, ...]) -> Node:
        """Scratch memory that lasts from step to step."""
        node = self.step.graph.add("input", shape, (), ("buffer", self.schedule.size)).node
        self.schedule.offsets[node] = self.schedule.reserve(node.size)
        return node

    @contextmanager
    def blocks(self) -> Iterator[Transfer]:
        code, packing = self.code, self.plan.packing
        with code.loop("%first", "%stop") as self.block:
            start = code.linear((self.block, 4 * packing.chunks * packing.lanes))
            self.transfer = Transfer(self.loops, packing, code.advance(self.table, "i64", start))
            self.compute(0, moving=False)
            yield self.transfer

    def compute(self, time: Integer, moving: bool) -> None:
        """Read the inputs and compute the nodes that change with time, or those that do not."""
        for i in range(self.plan.carries, len(self.plan.moving)):
            node = self.step.sources[i]
            if self.plan.moving[i] != moving or node not in self.schedule.used:
                continue
            if self.plan.shared[i]:
                self.transfer.read_series(node, self.at(i, node, time, self.series))
            else:
                self.transfer.read_rows(node, self.at(i, node, time, self.rows))
        for node in self.schedule.order:
            if (node.varies == Varies.BY_STEP) != moving:
                continue
            if node.kind in ROUTINES:
                ROUTINES[node.kind](self.loops, node, self.plan.packing)
            else:
                self.loops.compute(node)

    def saved_carry(self, time: Integer) -> Iterator[tuple[str, str]]:
        """Each vector of the carry, with its place in the history."""
        code, size = self.code, sum(node.size for node in self.carry)
        start = code.linear((code.linear((self.block, self.steps), (time, 1)), size))
        saved = code.advance(self.history, code.vec, start)
        for node in self.carry:
            for [i] in self.loops.points([node.size]):
                yield (
                    code.advance(self.loops.buffer(node), code.vec, *i),
                    code.advance(saved, code.vec, *i),
                )
            saved = code.advance(saved, code.vec, node.size)


def _store(value: View) -> Node:
    """A buffer written at every step, and distinct from every input."""
    place = ((dense_strides(value.shape), 0),)
    return value.graph.add("assemble", value.shape, (value,), place, Varies.BY_STEP).node


def forward(step: Lowered, plan: Plan) -> Source:
    """Further arguments: where to write each result."""
    results = [_store(view) for view in step.results]
    frame = _Frame(step, plan, results)
    code, first = frame.code, len(step.sources)
    with frame.blocks() as transfer:
        for i, node in enumerate(frame.carry):
            transfer.read_rows(node, frame.pointer(i))
        with code.loop(0, frame.steps) as time:
            for vector, saved in frame.saved_carry(time) if plan.saves_history else ():
                code.store(saved, code.load(vector))
            frame.compute(time, moving=True)
            for i, node in list(enumerate(results))[plan.carries :]:
                transfer.write_rows(node, frame.at(first + i, node, time, frame.rows))
            for node, result in zip(frame.carry, results, strict=False):
                frame.loops.copy(node.whole, result.whole)
        for i, node in enumerate(frame.carry):
            transfer.write_rows(node, frame.pointer(first + i))
    return Source(code.module(_PARAMETERS), frame.schedule.size, 0, [])


def _terms(gradient: View) -> list[View]:
    """Split a sum, so that each matrix product in it can be deferred."""
    if gradient.node.kind == "map" and gradient.node.detail in ("add", "copy"):
        terms = [term for arg in gradient.arguments() or () for term in _terms(arg)]
        if any(map(_is_product, terms)):
            return terms
    return [gradient]


def _is_product(term: View) -> bool:
    return term.node.kind == "matmul" and len(term.node.shape) == 2 and term.node.size >= 64


def backward(step: Lowered, plan: Plan) -> Source:
    """Further arguments: each result's cotangent, then each carry's and input's gradient.

    An input's gradient is by segment if particles share the input, and otherwise by row.
    """
    zero, rowwise = step.graph.lift(0), len(plan.moving)
    gradients = {
        i: _store(zero.expand(source.shape) if gradient is None else gradient)
        for i, (source, gradient) in enumerate(
            zip(step.sources[:rowwise], step.gradients, strict=False)
        )
        if gradient is not None or i < plan.carries
    }
    # Each part of a capture's gradient: the source, the term, and the buffers it is made from.
    parts: list[tuple[int, View, list[Node]]] = []
    for i, gradient in list(enumerate(step.gradients))[rowwise:]:
        for term in _terms(gradient) if gradient else ():
            if _is_product(term):
                left, right = term.node.args  # both [n, m, k]; stored as [k, n] and [k, m]
                parts.append(
                    (i, term, [_store(left.permute([2, 0])), _store(right.permute([2, 1]))])
                )
            else:
                stored = _store(term)
                parts.append((i, stored.whole, [stored]))
    frame = _Frame(step, plan, [*gradients.values(), *(x for *_, made in parts for x in made)])
    code, loops = frame.code, frame.loops
    queues = {
        factor: frame.buffer((_DEFERRED_STEPS, *factor.shape))
        for _, term, made in parts
        for factor in made
        if _is_product(term)
    }
    totals = {i: frame.buffer(x.shape) for i, x in gradients.items() if not plan.moving[i]}
    start_of_sums = frame.schedule.size
    sums = [frame.buffer(term.node.shape) for _, term, _ in parts]
    first_cotangent = len(step.sources)
    first_gradient = first_cotangent + len(step.results)

    def write_gradient(i: int, node: Node, time: Integer) -> None:
        if plan.shared[i]:
            frame.transfer.add_segments(
                node, frame.at(first_gradient + i, node, time, frame.segments)
            )
        else:
            frame.transfer.write_rows(node, frame.at(first_gradient + i, node, time, frame.rows))

    def read_cotangents(indices: range, time: Integer) -> None:
        for i in indices:
            if node := step.cotangents[i]:
                memory = frame.at(first_cotangent + i, node, time, frame.rows)
                frame.transfer.read_rows(node, memory, zero_spare=True)

    def one_step(time: Integer, place: str) -> None:
        for vector, saved in frame.saved_carry(time):
            code.store(vector, code.load(saved))
        read_cotangents(range(plan.carries, len(step.results)), time)
        frame.compute(time, moving=True)
        for i, node in gradients.items():
            if i < plan.carries:
                loops.copy(carried[i].whole, node.whole)
            elif i in totals:
                loops.copy(totals[i].whole, node.whole, accumulate=True)
            else:
                write_gradient(i, node, time)
        for factor, queue in queues.items():
            slot = code.advance(loops.buffer(queue), code.vec, code.linear((place, factor.size)))
            for [j] in loops.points([factor.size]):
                value = code.load(code.advance(loops.buffer(factor), code.vec, *j))
                code.store(code.advance(slot, code.vec, *j), value)
        for (_, term, _), total in zip(parts, sums, strict=True):
            if not _is_product(term):
                loops.copy(total.whole, term, accumulate=True)

    def add_products(count: Integer) -> None:
        for (_, term, made), total in zip(parts, sums, strict=True):
            if _is_product(term):
                (n, m), k = total.shape, made[0].shape[0]
                left = View(queues[made[0]], (n, m, _DEFERRED_STEPS * k), (1, 0, n))
                right = View(queues[made[1]], left.shape, (0, 1, m))
                loops.contract(total.whole, "add", [left, right], [code.linear((count, k))], True)

    carried = [node for node in step.cotangents[: plan.carries] if node]
    with frame.blocks() as transfer:
        read_cotangents(range(plan.carries), 0)
        for total in totals.values():
            loops.copy(total.whole, zero.expand(total.shape))
        with code.loop(0, frame.steps, _DEFERRED_STEPS) as done:
            remaining = code.integer("sub", frame.steps, done)
            count = code.minimum(remaining, _DEFERRED_STEPS)
            with code.loop(0, count) as place:
                one_step(code.linear((remaining, 1), (place, -1), (-1, 1)), place)
            add_products(count)
        for i, node in enumerate(carried):
            transfer.write_rows(node, frame.pointer(first_gradient + i))
        for i, total in totals.items():
            write_gradient(i, total, 0)
    found = [
        (i, term.shape, term.strides, term.offset + frame.schedule.offsets[total] - start_of_sums)
        for (i, term, _), total in zip(parts, sums, strict=True)
    ]
    summed = sum(math.prod(total.shape) for total in sums)
    return Source(code.module(_PARAMETERS), frame.schedule.size, summed, found)
