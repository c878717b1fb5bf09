"""Nodes with loops of their own: triangular algebra, and ensemble operations."""

import math
from collections.abc import Callable
from typing import cast

from .builder import Integer, Vector
from .functions import FUNCTIONS
from .graph import Node, View
from .layout import Packing
from .loops import Index, Loops, Point


def _subtract_products(
    loops: Loops, start: Vector, count: Integer, product: Callable[[Index], Vector], spill: str
) -> Vector:
    """``start`` less ``product(k)`` for k below ``count``, which may be 0."""
    code = loops.code
    code.store(spill, start)
    with code.when(code.integer("icmp sgt", count, 0)):
        total = [start]
        for [k] in loops.points([count], total):
            total[0] = total[0] - product(k)
        code.store(spill, total[0])
    return code.load(spill)


def cholesky(loops: Loops, node: Node, packing: Packing) -> None:
    code, factor, size = loops.code, node.whole, node.shape[-1]

    def entry(batch: Point, i: Index, j: Index) -> Vector:
        return _subtract_products(
            loops,
            loops.value(node.args[0], (*batch, i, j)),
            j.counter,
            lambda k: loops.value(factor, (*batch, i, k)) * loops.value(factor, (*batch, j, k)),
            loops.address(factor, (*batch, i, j)),
        )

    for point in loops.points(node.shape[:-1]):
        batch, j = point[:-1], point[-1]
        square = entry(batch, j, j)
        pivot = square.test("ogt", 0).where(square.intrinsic("sqrt"), math.nan)
        code.store(loops.address(factor, (*batch, j, j)), pivot)
        inverse, below = 1 / pivot, code.integer("add", j.counter, 1)
        with code.when(code.integer("icmp slt", below, size)), code.loop(below, size) as row:
            i = Index(row)
            code.store(loops.address(factor, (*batch, i, j)), entry(batch, i, j) * inverse)
            code.store(loops.address(factor, (*batch, j, i)), code.lift(0))


def solve(loops: Loops, node: Node, packing: Packing) -> None:
    """Forward substitution; an upper triangle is a lower one read from the far corner."""

    def flip(view: View, axis: int) -> View:
        strides = list(view.strides)
        strides[axis] *= -1
        offset = view.offset + (view.shape[axis] - 1) * view.strides[axis]
        return View(view.node, view.shape, tuple(strides), offset)

    (matrix, right), result = node.args, node.whole
    if node.detail:
        matrix, right, result = flip(flip(matrix, -1), -2), flip(right, -2), flip(result, -2)

    def entry(batch: Point, i: Index, j: Index) -> Vector:
        return _subtract_products(
            loops,
            loops.value(right, (*batch, i, j)),
            i.counter,
            lambda k: loops.value(matrix, (*batch, i, k)) * loops.value(result, (*batch, k, j)),
            loops.address(result, (*batch, i, j)),
        )

    for point in loops.points(node.shape[:-1]):
        batch, i = point[:-1], point[-1]
        inverse = 1 / loops.value(matrix, (*batch, i, i))
        for [j] in loops.points(node.shape[-1:]):
            loops.code.store(loops.address(result, (*point, j)), entry(batch, i, j) * inverse)


def pool(loops: Loops, node: Node, packing: Packing) -> None:
    """Reduce over an ensemble: across its vectors, then across lanes by a butterfly."""
    code = loops.code
    function, is_adjoint = cast(tuple[str, bool], node.detail)
    combine, identity = FUNCTIONS[function], 0.0 if function == "add" else -math.inf

    def members(chunk: Index) -> Vector:
        return code.load(code.advance("%members", code.vec, chunk.counter))

    for point in loops.points(node.shape[1:]):
        total = [code.lift(identity)]
        for [chunk] in loops.points(node.shape[:1], total):
            term = members(chunk).where(loops.value(node.args[0], (chunk, *point)), identity)
            total[0] = combine(total[0], term) if packing.chunks > 1 else term
        result = total[0]
        for level in range(packing.width.bit_length() - 1):
            result = combine(result, result.shuffle([i ^ 2**level for i in range(code.lanes)]))
        for [chunk] in loops.points(node.shape[:1]):
            # Spare lanes shadow a real row's values, but must never carry its gradient.
            value = members(chunk).where(result, 0) if is_adjoint else result
            code.store(loops.address(node.whole, (chunk, *point)), value)


def exchange(loops: Loops, node: Node, packing: Packing) -> None:
    """Give each lane another member's values, or as the adjoint, add its values to theirs."""
    code, (source, member) = loops.code, node.args
    if node.detail:
        loops.copy(node.whole, node.graph.lift(0).expand(node.shape))
    for [chunk] in loops.points(node.shape[:1]):
        wanted = loops.value(member, (chunk,))
        wanted = wanted.test("ogt", 0).where(wanted, 0)
        last = packing.chunks * packing.width - 1
        wanted = wanted.test("olt", last).where(wanted, last)
        with code.loop(0, code.lanes) as lane:
            number = code.emit(f"extractelement {code.vec} {wanted.name}, i64 {lane}")
            first = code.integer("and", lane, -packing.width)
            slot = code.integer("add", first, code.emit(f"fptosi {code.real} {number} to i64"))
            mine = (chunk, lane)
            theirs = (
                Index(code.integer("udiv", slot, code.lanes)),
                code.integer("urem", slot, code.lanes),
            )
            origin, target = (mine, theirs) if node.detail else (theirs, mine)
            for point in loops.points(node.shape[1:]):
                read = code.advance(
                    loops.address(source, (origin[0], *point)), code.real, origin[1]
                )
                written = code.advance(
                    loops.address(node.whole, (target[0], *point)), code.real, target[1]
                )
                if node.detail:
                    code.add_scalar(written, code.read(read, code.real))
                else:
                    code.write(written, code.real, code.read(read, code.real))


ROUTINES = {"cholesky": cholesky, "solve": solve, "pool": pool, "exchange": exchange}
