"""Nodes with loops of their own: triangular algebra, and ensemble operations."""

import math
from collections.abc import Callable
from typing import cast

from .builder import Builder, Integer, Vector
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


def _own_number(code: Builder, packing: Packing, chunk: Index) -> Vector:
    """Each lane's place in its ensemble."""
    places = ", ".join(f"{code.real} {lane % packing.width}.0" for lane in range(code.lanes))
    return Vector(code, f"<{places}>") + code.to_real(code.linear((chunk.counter, code.lanes)))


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
        # Most steps of a filter resample nothing, and then a lane keeps its own values.
        own = _own_number(code, packing, chunk)
        moves = code.any(code.masks[wanted.test("une", own).name])
        with code.when(code.pure(f"xor i1 {moves}, true")):
            for point in loops.points(node.shape[1:]):
                place, value = (
                    loops.address(node.whole, (chunk, *point)),
                    loops.value(source, (chunk, *point)),
                )
                code.store(place, code.load(place) + value if node.detail else value)
        with code.when(moves), code.loop(0, code.lanes) as lane:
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


# Merges the sorted targets of one ensemble with the running sum of its shares.
_SEARCH = """
define internal void @search(ptr %shares, ptr %targets, ptr %members, ptr %out, i64 %span) {{
start:
  %first = load {real}, ptr %shares
  br label %look
look:
  %i = phi i64 [0, %start], [%i, %pass], [%next.i, %give]
  %j = phi i64 [0, %start], [%next.j, %pass], [%j, %give]
  %sum = phi {real} [%first, %start], [%next.sum, %pass], [%sum, %give]
  %at.target = getelementptr {real}, ptr %targets, i64 %i
  %target = load {real}, ptr %at.target
  %next.j = add i64 %j, 1
  %is.short = fcmp ole {real} %sum, %target
  %has.room = icmp slt i64 %next.j, %span
  %may.pass = and i1 %is.short, %has.room
  br i1 %may.pass, label %check, label %give
check:
  %at.member = getelementptr {real}, ptr %members, i64 %next.j
  %member = load {real}, ptr %at.member
  %is.member = fcmp one {real} %member, 0.0
  br i1 %is.member, label %pass, label %give
pass:
  %at.share = getelementptr {real}, ptr %shares, i64 %next.j
  %share = load {real}, ptr %at.share
  %next.sum = fadd {real} %sum, %share
  br label %look
give:
  %is.itself = fcmp uno {real} %target, 0.0
  %found = select i1 %is.itself, i64 %i, i64 %j
  %number = sitofp i64 %found to {real}
  %at.out = getelementptr {real}, ptr %out, i64 %i
  store {real} %number, ptr %at.out
  %next.i = add i64 %i, 1
  %more = icmp slt i64 %next.i, %span
  br i1 %more, label %look, label %done
done:
  ret void
}}"""


def search(loops: Loops, node: Node, packing: Packing) -> None:
    code, span = loops.code, packing.width * packing.chunks
    code.declarations.add(_SEARCH.format(real=code.real))
    arrays = [*(loops.buffer(arg.node) for arg in node.args), "%members", loops.buffer(node)]
    wanted = [code.lift(0)]
    for [chunk] in loops.points(node.shape, wanted):  # most steps of a filter resample nothing
        target = loops.value(node.args[1], (chunk,))
        wanted[0] = wanted[0] + target.test("ord", target)
        code.store(loops.address(node.whole, (chunk,)), _own_number(code, packing, chunk))
    is_wanted = code.any(code.masks[wanted[0].test("ogt", 0).name])
    with code.when(is_wanted), code.loop(0, packing.lanes * packing.chunks, span) as first:
        pointers = ", ".join(f"ptr {code.advance(x, code.real, first)}" for x in arrays)
        code.lines.append(f"call void @search({pointers}, i64 {span})")


ROUTINES = {
    "cholesky": cholesky,
    "solve": solve,
    "pool": pool,
    "exchange": exchange,
    "search": search,
}
