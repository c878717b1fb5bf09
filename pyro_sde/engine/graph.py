"""The compiler's graph: arrays of SIMD vectors, and strided views of them.

Each vector lane is one row of the scan, so no operation here knows about rows. Booleans and
integers are held as floating-point numbers.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

import numpy as np

Shape = tuple[int, ...]


class Varies(IntEnum):
    NEVER = 0
    BY_ROW = 1
    BY_STEP = 2


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(eq=False)
class Node:
    """A dense array.

    ``kind`` is one of: ``input`` and ``capture`` (``detail`` names it), ``constant``, ``iota``,
    ``map`` (``detail`` is the function), ``reduce``, ``matmul``, ``assemble`` (``detail`` says
    where each argument is written), or a routine of ``routines.py``.
    """

    graph: Graph = field(repr=False)
    kind: str
    shape: Shape
    args: tuple[View, ...] = field(repr=False)
    detail: Hashable
    varies: Varies

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> View:
        return View(self, self.shape, dense_strides(self.shape))


@dataclass(frozen=True)
class View:
    """Elements of a node, addressed as torch addresses a storage."""

    node: Node
    shape: Shape
    strides: Shape
    offset: int = 0

    def __post_init__(self) -> None:
        # One spelling for each view, so that equal views compare equal.
        strides = tuple(s if n != 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @property
    def graph(self) -> Graph:
        return self.node.graph

    @property
    def repeats(self) -> bool:
        return any(s == 0 and n > 1 for n, s in zip(self.shape, self.strides, strict=True))

    def expand(self, shape: Shape) -> View:
        return replace(
            self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides
        )

    def permute(self, axes: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def move(self, source: int, target: int) -> View:
        axes = list(range(len(self.shape)))
        axes.insert(target % len(axes), axes.pop(source))
        return self.permute(axes)

    def unsqueeze(self, axis: int) -> View:
        return self.expand((1, *self.shape)).move(0, axis)

    def reshape(self, shape: Shape) -> View:
        dense = View(self.node, self.shape, dense_strides(self.shape), self.offset)
        source = self if self == dense else self.apply("copy")
        return View(source.node, shape, dense_strides(shape), source.offset)

    def arguments(self) -> tuple[View, ...] | None:
        """The arguments of an elementwise node, seen through this view.

        None if an axis of the view runs across axes of the node.
        """

        def digits(flat: int) -> list[int]:
            return [
                flat // s % n for n, s in zip(node.shape, dense_strides(node.shape), strict=True)
            ]

        def address(arg: View, index: list[int]) -> int:
            return sum(i * s for i, s in zip(index, arg.strides, strict=True))

        node = self.node
        start, moves = digits(self.offset), [digits(s) for s in self.strides]
        for axis, extent in enumerate(node.shape):
            travel = sum((n - 1) * move[axis] for n, move in zip(self.shape, moves, strict=True))
            if start[axis] + travel >= extent:
                return None
        return tuple(
            View(
                arg.node,
                self.shape,
                tuple(address(arg, move) for move in moves),
                arg.offset + address(arg, start),
            )
            for arg in node.args
        )

    def apply(self, function: str, *others: Operand) -> View:
        return self.graph.map(function, self, *others)

    def where(self, yes: Operand, no: Operand) -> View:
        return self.apply("where", yes, no)

    def reduce(self, function: str, axes: Sequence[int], keep: bool = False) -> View:
        axes = sorted(axis % len(self.shape) for axis in axes) if self.shape else []
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        moved = self.permute([*kept, *(axis for axis in axes if self.shape[axis] != 1)])
        if len(moved.shape) > len(kept):
            moved = self.graph.add("reduce", moved.shape[: len(kept)], (moved,), function)
        for axis in axes if keep else ():
            moved = moved.unsqueeze(axis)
        return moved

    def __matmul__(self, other: View) -> View:
        shape = (*self.shape[:-1], other.shape[-1])
        full = (*shape, self.shape[-1])
        factors = self.unsqueeze(-2).expand(full), other.move(-1, -2).unsqueeze(-3).expand(full)
        return self.graph.add("matmul", shape, factors, "add")

    def __add__(self, other: Operand) -> View:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> View:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> View:
        return self.graph.map("sub", other, self)

    def __mul__(self, other: Operand) -> View:
        return self if other == 1 else self.apply("mul", other)

    def __truediv__(self, other: Operand) -> View:
        return self if other == 1 else self.apply("div", other)

    def __rtruediv__(self, other: float) -> View:
        return self.graph.map("div", other, self)

    def __neg__(self) -> View:
        return self.apply("neg")


Operand = View | float


class Graph:
    """Nodes in the order they can be computed. Equal nodes are made once."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}

    def add(
        self,
        kind: str,
        shape: Shape,
        args: tuple[View, ...] = (),
        detail: Hashable = None,
        varies: Varies = Varies.NEVER,
    ) -> View:
        key = (kind, shape, args, repr(detail))
        if key not in self.nodes:
            varies = max([varies, *(arg.node.varies for arg in args)])
            self.nodes[key] = Node(self, kind, shape, args, detail, varies)
        return self.nodes[key].whole

    def lift(self, value: Operand) -> View:
        return value if isinstance(value, View) else self.add("constant", (), (), float(value))

    def iota(self, size: int) -> View:
        return self.add("iota", (size,))

    def map(self, function: str, *operands: Operand) -> View:
        args = [self.lift(operand) for operand in operands]
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        args = [arg.expand(shape) for arg in args]
        if function == "copy":
            return self.add("map", shape, tuple(args), function)
        # Compute once along the axes where every argument only repeats.
        core = tuple(n if any(arg.strides[i] for arg in args) else 1 for i, n in enumerate(shape))
        return self.add("map", core, tuple(arg.expand(core) for arg in args), function).expand(
            shape
        )

    def assemble(self, shape: Shape, parts: Sequence[tuple[View, Shape, int]]) -> View:
        """An array made by writing each ``(value, strides, offset)`` in turn."""
        places = tuple((strides, offset) for _, strides, offset in parts)
        return self.add("assemble", shape, tuple(value for value, _, _ in parts), places)

    def store(self, value: View, varies: Varies = Varies.NEVER) -> Node:
        """A node that holds ``value`` in a buffer of its own."""
        place = ((dense_strides(value.shape), 0),)
        return self.add("assemble", value.shape, (value,), place, varies).node

    def per_step(self, value: View) -> Node:
        """A buffer written at every step, and distinct from every input."""
        return self.store(value, Varies.BY_STEP)
