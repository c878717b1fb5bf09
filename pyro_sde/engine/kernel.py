"""Wrap a lowered step in its loops over blocks of rows and over time.

A kernel is ``kernel(arguments, scratch, first_block, stop_block)``. ``arguments`` holds the items
of ``HEADER``, then an address and the strides of time and of rows for each source, and for what
``forward`` and ``backward`` name. The forward kernel saves only the carry; the backward one
recomputes each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .builder import Builder, Integer
from .few_rows import WideLayer, is_wide_layer
from .graph import Node, Shape, Varies, View
from .layout import Packing
from .loops import ACCUMULATE, Loops
from .lower import Lowered
from .products import QUEUED_STEPS, Product, is_product
from .routines import ROUTINES
from .schedule import Schedule
from .transfer import Memory, Transfer

HEADER = ("steps", "used_lanes", "table", "members", "history")
_STEPS_AHEAD = 3
SIGNATURE = "@kernel(ptr noalias %arguments, ptr noalias %scratch, i64 %first, i64 %stop)"


class Plan(NamedTuple):
    """What a kernel depends on beside its record."""

    bits: int
    packing: Packing
    carries: int
    moving: tuple[bool, ...]  # for each carry and input: does it change with time,
    shared: tuple[bool, ...]  # and do the particles of a series share it?
    saves_history: bool
    few_rows: int  # how many, if wide layers are to be computed for them alone


class Source(NamedTuple):
    """A kernel's text, and what its caller needs to know."""

    text: str
    imports: list[str]
    scratch: int  # vectors for each thread
    summed: int  # how many of them, at the end, hold parts of the captures' gradients
    # Each part's source, shape, strides and offset among those numbers, and whether it has a last
    # axis of lanes that is still to be summed.
    parts: list[tuple[int, Shape, Shape, int, bool]]
    written: list[int]  # the carries and inputs that have a gradient


class _Frame:
    """What the two kernels have in common."""

    def __init__(self, step: Lowered, plan: Plan, outputs: list[Node], direction: int) -> None:
        self.step, self.plan, self.direction = step, plan, direction
        self.code = code = Builder(plan.bits, plan.packing.lanes)
        self.schedule = Schedule(step.graph, outputs)
        self.steps, self.used_lanes = (self.argument(i, "i64") for i in (0, 1))
        self.table, members, self.history = (self.argument(i, "ptr") for i in (2, 3, 4))
        code.lines.append(f"%members = getelementptr i8, ptr {members}, i64 0")
        captures = {x: self.at(i).start for i, x in enumerate(step.sources) if x.kind == "capture"}
        self.loops = Loops(code, self.schedule, captures)
        self.carry = step.sources[: plan.carries]
        self.wide = {
            node: WideLayer(self.loops, node, plan.few_rows, self.buffer)
            for node in self.schedule.order
            if plan.few_rows and is_wide_layer(self.loops, node)
        }

    def argument(self, index: int, kind: str) -> str:
        return self.code.read(self.code.advance("%arguments", "i64", index), kind)

    def at(self, index: int, time: Integer = 0) -> Memory:
        first, code = len(HEADER) + 3 * index, self.code
        later = self.argument(first + 1, "i64")
        start = code.advance(self.argument(first, "ptr"), code.real, code.linear((time, later)))
        ahead = 0 if time == 0 else code.linear((later, self.direction * _STEPS_AHEAD))
        return Memory(start, self.argument(first + 2, "i64"), ahead)

    def buffer(self, shape: Shape) -> Node:
        """Scratch memory that lasts from step to step."""
        node = self.step.graph.add("input", shape, (), ("buffer", self.schedule.size)).node
        self.schedule.offsets[node] = self.schedule.reserve(node.size)
        return node

    def clear(self, node: Node) -> None:
        self.loops.copy(node.whole, self.step.graph.lift(0).expand(node.shape))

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
            if self.plan.moving[i] == moving and node in self.schedule.used:
                read = self.transfer.read_series if self.plan.shared[i] else self.transfer.read_rows
                read(node, self.at(i, time))
        for node in self.schedule.order:
            if (node.varies == Varies.BY_STEP) != moving:
                continue
            if node.kind in ROUTINES:
                ROUTINES[node.kind](self.loops, node, self.plan.packing)
            elif node in self.wide:
                self.wide[node].compute()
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

    def source(self, summed: int, parts: list, written: list[int]) -> Source:
        text, imports = self.code.module(SIGNATURE), sorted(self.code.imports)
        return Source(text, imports, self.schedule.size, summed, parts, written)


def forward(step: Lowered, plan: Plan) -> Source:
    """Further arguments: where to write each result."""
    results = [step.graph.per_step(view) for view in step.results]
    frame = _Frame(step, plan, results, 1)
    code, first = frame.code, len(step.sources)
    with frame.blocks() as transfer:
        for i, node in enumerate(frame.carry):
            transfer.read_rows(node, frame.at(i))
        with code.loop(0, frame.steps) as time:
            for vector, saved in frame.saved_carry(time) if plan.saves_history else ():
                code.store(saved, code.load(vector))
            frame.compute(time, moving=True)
            for i, node in list(enumerate(results))[plan.carries :]:
                transfer.write_rows(node, frame.at(first + i, time))
            for node, result in zip(frame.carry, results, strict=False):
                frame.loops.copy(node.whole, result.whole)
        for i, node in enumerate(frame.carry):
            transfer.write_rows(node, frame.at(first + i))
    return frame.source(0, [], [])


def _terms(gradient: View) -> list[View]:
    """Split a sum, so that each matrix product in it can be deferred."""
    if gradient.node.kind == "map" and gradient.node.detail in ("add", "copy"):
        terms = [term for arg in gradient.arguments() or () for term in _terms(arg)]
        if any(map(is_product, terms)):
            return terms
    return [gradient]


def _accumulator(term: View) -> View:
    """``term``, summed over the steps in each lane."""
    node, add = term.node, term.graph.add
    if node.kind != "matmul":
        return add("reduce", term.shape, (term,), ACCUMULATE, Varies.BY_STEP)
    total = add("matmul", node.shape, node.args, ACCUMULATE, Varies.BY_STEP).node
    return View(total, term.shape, term.strides, term.offset)


def backward(step: Lowered, plan: Plan) -> Source:
    """Further arguments: each result's cotangent, then each carry's and input's gradient.

    An input's gradient is by segment if particles share the input, and otherwise by row.
    """
    graph, rowwise, lanes = step.graph, len(plan.moving), plan.packing.lanes
    gradients = {
        i: graph.per_step(graph.lift(0).expand(step.sources[i].shape) if x is None else x)
        for i, x in enumerate(step.gradients[:rowwise])
        if x is not None or i < plan.carries
    }
    captured = list(enumerate(step.gradients))[rowwise:]
    terms = [(i, term) for i, x in captured if x is not None for term in _terms(x)]
    products = [(i, Product(term, lanes)) for i, term in terms if is_product(term)]
    sums = [(i, _accumulator(term)) for i, term in terms if not is_product(term)]
    factors = [x for _, product in products for x in product.factors]
    frame = _Frame(step, plan, [*gradients.values(), *factors, *(x.node for _, x in sums)], -1)
    code, loops, schedule = frame.code, frame.loops, frame.schedule
    totals = {i: frame.buffer(x.shape) for i, x in gradients.items() if not plan.moving[i]}
    for _, product in products:
        product.place(frame.buffer)

    start, parts = schedule.size, []
    for i, product in products:
        total, shape, strides = product.place_sum(frame.buffer)
        parts.append((i, shape, strides, (schedule.offsets[total] - start) * lanes, False))
    for node in dict.fromkeys(x.node for _, x in sums):
        schedule.offsets[node] = schedule.reserve(node.size)
    for i, x in sums:
        parts.append((i, x.shape, x.strides, x.offset + schedule.offsets[x.node] - start, True))
    summed = graph.add("input", (schedule.size - start,), (), "sums").node
    schedule.offsets[summed] = start

    first_cotangent = len(step.sources)
    first_gradient = first_cotangent + len(step.results)

    def write_gradient(i: int, node: Node, time: Integer = 0) -> None:
        write = frame.transfer.add_segments if plan.shared[i] else frame.transfer.write_rows
        write(node, frame.at(first_gradient + i, time))

    def read_cotangents(indices: range, time: Integer) -> None:
        for i in indices:
            if (node := step.cotangents[i]) and (i < plan.carries or node in schedule.used):
                frame.transfer.read_rows(node, frame.at(first_cotangent + i, time), zero_spare=True)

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
        for _, product in products:
            product.enqueue(loops, place)

    carried = [node for node in step.cotangents[: plan.carries] if node]
    if summed.size:
        frame.clear(summed)
    # A particle of little weight has subnormal gradients.
    with code.flushing(), frame.blocks():
        read_cotangents(range(plan.carries), 0)
        for total in totals.values():
            frame.clear(total)
        with code.loop(0, frame.steps, QUEUED_STEPS) as done:
            remaining = code.integer("sub", frame.steps, done)
            count = code.minimum(remaining, QUEUED_STEPS)
            with code.loop(0, count) as place:
                one_step(code.linear((remaining, 1), (place, -1), (-1, 1)), place)
            for _, product in products:
                product.add(loops, count, frame.used_lanes)
        for i, node in [*enumerate(carried), *totals.items()]:
            write_gradient(i, node)
    return frame.source(summed.size, parts, list(gradients))
