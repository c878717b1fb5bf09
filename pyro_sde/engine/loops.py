"""Emit the loop nest that computes a node, with its fused arguments inlined."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from .builder import Builder, Integer, Vector
from .functions import FUNCTIONS
from .graph import Node, Shape, View
from .schedule import Schedule

ACCUMULATE = "accumulate"  # in place of a reduction's function: add to what the buffer holds
_IDENTITY = {"add": 0.0, "mul": 1.0, "maximum": -math.inf, "minimum": math.inf}


class Index(NamedTuple):
    """A position along one axis: a loop's counter, or 0, plus a constant."""

    counter: Integer
    shift: int = 0


Point = tuple[Index, ...]


class Loops:
    def __init__(self, code: Builder, schedule: Schedule, captures: dict[Node, str]) -> None:
        self.code, self.schedule, self.captures = code, schedule, captures
        self.values: dict[tuple[View, Point], Vector] = {}  # loads must not outlive a store

    def buffer(self, node: Node) -> str:
        return self.code.advance("%scratch", self.code.vec, self.schedule.offsets[node])

    def as_numbers(self, node: Node) -> Node:
        """Its buffer, as ``[vector · lane]`` numbers that are broadcast when they are read."""
        found = node.graph.add("capture", (node.size * self.code.lanes,), (), id(node)).node
        self.captures[found] = self.buffer(node)
        return found

    def position(self, view: View, point: Point) -> tuple[Integer, int]:
        """The flat position of an element, as a run-time part and a constant."""
        pairs = list(zip(point, view.strides, strict=True))
        moving = self.code.linear(*((index.counter, stride) for index, stride in pairs))
        return moving, view.offset + sum(index.shift * stride for index, stride in pairs)

    def address(self, view: View, point: Point) -> str:
        moving, constant = self.position(view, point)
        constant += self.schedule.offsets[view.node]
        return self.code.advance("%scratch", self.code.vec, moving, constant)

    def value(self, view: View, point: Point) -> Vector:
        point = tuple(i if s else Index(0) for i, s in zip(point, view.strides, strict=True))
        if (view, point) not in self.values:
            self.values[view, point] = self._evaluate(view, point)
        return self.values[view, point]

    def _evaluate(self, view: View, point: Point) -> Vector:
        code, node = self.code, view.node
        if node in self.schedule.offsets:
            return code.load(self.address(view, point))
        if node.kind == "constant":
            return code.lift(cast(float, node.detail))
        if node.kind == "iota":
            return code.to_real(code.integer("add", *self.position(view, point)))
        if node.kind == "capture":
            pointer = code.advance(self.captures[node], code.real, *self.position(view, point))
            return code.broadcast(code.read(pointer, code.real))
        return self._map(node, view.arguments() or (), point)

    def _map(self, node: Node, args: Sequence[View], point: Point) -> Vector:
        return FUNCTIONS[str(node.detail)](*(self.value(arg, point) for arg in args))

    def tiles(
        self, shape: Sequence[Integer], widths: Sequence[int], carried: list[Vector] | None = None
    ) -> Iterator[list[Point]]:
        """Open loops over ``shape``, and give the points of a tile inside the innermost."""
        self.values = {}
        if not shape:
            yield [()]
            return
        for indices in self._axis(shape[0], widths[0], carried):
            for rest in self.tiles(shape[1:], widths[1:], carried):
                yield [(index, *point) for index in indices for point in rest]
        self.values = {}

    def _axis(
        self, extent: Integer, width: int, carried: list[Vector] | None
    ) -> Iterator[list[Index]]:
        whole = extent - extent % width if isinstance(extent, int) else extent
        if whole == width:
            yield [Index(0, i) for i in range(width)]
        elif whole:
            with self.code.loop(0, whole, width, carried) as counter:
                yield [Index(counter, i) for i in range(width)]
        if whole != extent:
            yield [Index(0, i) for i in range(int(whole), int(extent))]

    def points(
        self, shape: Sequence[Integer], carried: list[Vector] | None = None
    ) -> Iterator[Point]:
        for [point] in self.tiles(shape, [1] * len(shape), carried):
            yield point

    def copy(self, target: View, source: View, accumulate: bool = False) -> None:
        for point in self.points(source.shape):
            value, pointer = self.value(source, point), self.address(target, point)
            self.code.store(pointer, self.code.load(pointer) + value if accumulate else value)

    def contract(
        self,
        target: View,
        function: str,
        factors: Sequence[View],
        over: Sequence[Integer],
        accumulate: bool = False,
    ) -> None:
        """Reduce the product of ``factors`` over their last axes, a tile of results at a time."""
        widths = self._tile(target.shape, factors) if len(factors) > 1 else [1] * len(target.shape)
        for tile in self.tiles(target.shape, widths):
            pointers = [self.address(target, point) for point in tile]
            totals = [
                self.code.load(pointer) if accumulate else self.code.lift(_IDENTITY[function])
                for pointer in pointers
            ]
            for inner in self.points(over, totals):
                for i, point in enumerate(tile):
                    term, *others = (self.value(factor, point + inner) for factor in factors)
                    totals[i] = FUNCTIONS[function](totals[i], math.prod(others, start=term))
            for pointer, total in zip(pointers, totals, strict=True):
                self.code.store(pointer, total)

    def _tile(self, shape: Shape, factors: Sequence[View]) -> list[int]:
        """The tile that fits the registers with the least loading and waiting."""
        registers = 24 if self.code.bits * self.code.lanes == 512 else 12

        def cost(widths: tuple[int, ...]) -> float:
            loads = sum(
                math.prod(
                    w for w, s in zip(widths, factor.strides[len(shape) - 2 :], strict=False) if s
                )
                for factor in factors
            )
            count = math.prod(math.ceil(n / w) for n, w in zip(shape[-2:], widths, strict=True))
            # Below eight independent sums, each waits for the one before.
            return count * (max(loads, math.prod(widths), 8) + 2 + loads / 64)

        options = itertools.product(*(range(1, min(n, registers, 16) + 1) for n in shape[-2:]))
        best = min((w for w in options if math.prod(w) <= registers), key=cost)
        return [*[1] * (len(shape) - 2), *best]

    def compute(self, node: Node) -> None:
        if node.kind == "map":
            for point in self.points(node.shape):
                self.code.store(self.address(node.whole, point), self._map(node, node.args, point))
        elif node.kind == "assemble":
            places = cast(Sequence[tuple[Shape, int]], node.detail)
            for part, (strides, offset) in zip(node.args, places, strict=True):
                self.copy(View(node, part.shape, strides, offset), part)
        else:
            over = node.args[0].shape[len(node.shape) :]
            adds_to = node.detail == ACCUMULATE
            function = "add" if adds_to else str(node.detail)
            self.contract(node.whole, function, node.args, over, adds_to)
