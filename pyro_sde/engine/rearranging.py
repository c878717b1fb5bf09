"""Rules for the operators that join, embed and index arrays."""

import math
from collections.abc import Sequence
from typing import Any

from .graph import Operand, Shape, View, dense_strides
from .record import Unsupported
from .rules import RULES, rule


@rule("cat")
def _concatenate(parts: Sequence[View], dim: int = 0) -> View:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    strides = dense_strides(tuple(shape))
    starts = [sum(part.shape[dim] for part in parts[:i]) for i in range(len(parts))]
    places = [(part, strides, i * strides[dim]) for part, i in zip(parts, starts, strict=True)]
    return parts[0].graph.assemble(tuple(shape), places)


@rule("stack")
def _stack(parts: Sequence[View], dim: int = 0) -> View:
    return _concatenate([part.unsqueeze(dim) for part in parts], dim)


@rule("repeat")
def _repeat(x: View, counts: Sequence[int]) -> View:
    x = x.expand((1,) * (len(counts) - len(x.shape)) + x.shape)
    pairs = list(zip(counts, x.shape, strict=True))
    tiled = View(x.node, sum(pairs, ()), sum(((0, s) for s in x.strides), ()), x.offset)
    return tiled.reshape(tuple(count * n for count, n in pairs))


@rule("flip")
def _flip(x: View, dims: Sequence[int]) -> View:
    strides, offset = list(dense_strides(x.shape)), 0
    for dim in dims:
        offset += (x.shape[dim] - 1) * strides[dim]
        strides[dim] *= -1
    return x.graph.assemble(x.shape, [(x, tuple(strides), offset)])


@rule("linalg_cross")
def _cross(x: View, y: View, dim: int = -1) -> View:
    def turned(v: View, by: int) -> View:
        twice = _concatenate([v, v], dim)
        return View(twice.node, v.shape, twice.strides, by * twice.strides[dim])

    return turned(x, 1) * turned(y, 2) - turned(x, 2) * turned(y, 1)


@rule("slice_backward")
def _embed_slice(x: View, shape: Shape, dim: int, start: int, end: int, step: int) -> View:
    shape = tuple(shape)
    strides = list(dense_strides(shape))
    offset = slice(start, end).indices(shape[dim])[0] * strides[dim]
    zeros = (x.graph.lift(0).expand(shape), tuple(strides), 0)
    strides[dim] *= step
    return x.graph.assemble(shape, [zeros, (x, tuple(strides), offset)])


@rule("select_backward")
def _embed_element(x: View, shape: Shape, dim: int, index: int) -> View:
    return _embed_slice(x.unsqueeze(dim), shape, dim, index, shape[dim], 1)


@rule("diagonal_backward")
def _embed_diagonal(x: View, shape: Shape, offset: int, first: int, second: int) -> View:
    shape = tuple(shape)
    strides, axes = dense_strides(shape), (first % len(shape), second % len(shape))
    diagonal = (
        *(s for i, s in enumerate(strides) if i not in axes),
        strides[first] + strides[second],
    )
    start = offset * strides[second] if offset > 0 else -offset * strides[first]
    zeros = (x.graph.lift(0).expand(shape), strides, 0)
    return x.graph.assemble(shape, [zeros, (x, diagonal, start)])


@rule("diag_embed")
def _diagonal_matrix(x: View, offset: int = 0, first: int = -2, second: int = -1) -> View:
    shape = list(x.shape[:-1])
    for axis in sorted((first % (len(shape) + 2), second % (len(shape) + 2))):
        shape.insert(axis, x.shape[-1] + abs(offset))
    return _embed_diagonal(x, tuple(shape), offset, first, second)


# Each lane may hold another index, so indexing compares with every position.


def _matches(index: View, size: int) -> View:
    """``[..., size]``: which position each index, possibly negative, names."""
    index = index.apply("lt", 0).where(index + size, index)
    return index.unsqueeze(-1).apply("eq", index.graph.iota(size))


@rule("gather")
def _gather(x: View, dim: int, index: View, sparse_grad: bool = False) -> View:
    index = index.move(dim, -1)
    x = x.move(dim, -1).expand((*index.shape[:-1], x.shape[dim]))
    found = _matches(index, x.shape[-1])
    picked = found.where(x.unsqueeze(-2), 0).reduce("add", [-1])
    return found.reduce("maximum", [-1]).where(picked, math.nan).move(-1, dim)


@rule("scatter_add")
def _scatter_add(x: View, dim: int, index: View, source: View) -> View:
    index, source = index.move(dim, -1), source.expand(index.shape).move(dim, -1)
    if index.shape[:-1] != x.move(dim, -1).shape[:-1]:
        raise Unsupported("scatter_add covers only part of its target")
    added = _matches(index, x.shape[dim]).where(source.unsqueeze(-1), 0).reduce("add", [-2])
    return x + added.move(-1, dim)


@rule("scatter")
def _scatter(x: View, dim: int, index: View, source: Operand) -> View:
    zeros = x.graph.lift(0).expand(x.shape)
    written = _scatter_add(zeros, dim, index, x.graph.lift(1))
    return written.where(_scatter_add(zeros, dim, index, x.graph.lift(source)) / written, x)


def _along(index: View, x: View, dim: int) -> View:
    """A flat index as ``gather`` takes it."""
    flat = index.reshape((math.prod(index.shape),))
    return flat.expand((*x.move(dim, -1).shape[:-1], *flat.shape)).move(-1, dim)


RULES["index_select"] = lambda x, dim, index: _gather(x, dim, _along(index, x, dim))
RULES["index_add"] = lambda x, dim, index, source, alpha=1: _scatter_add(
    x, dim, _along(index, x, dim), source * alpha
)


def _as_one_index(x: View, indices: Sequence[View | None]) -> tuple[View, int, View, Shape]:
    """``x`` with its indexed axes merged; that axis; the index into it; and the result's shape."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    (first, flat), last = given[0], given[-1][0]
    if last - first >= len(given):
        raise Unsupported("indexing axes that are not adjacent has no compiled form")
    for dim, index in given[1:]:
        flat = flat * x.shape[dim] + index.apply("lt", 0).where(index + x.shape[dim], index)
    before, after = x.shape[:first], x.shape[last + 1 :]
    x = x.reshape((*before, math.prod(x.shape[first : last + 1]), *after))
    return x, first, _along(flat, x, first), (*before, *flat.shape, *after)


@rule("index")
def _index(x: View, indices: Sequence[View | None]) -> View:
    x, dim, index, shape = _as_one_index(x, indices)
    return _gather(x, dim, index).reshape(shape)


@rule("index_put", "_index_put_impl")
def _index_put(
    x: View, indices: Sequence[View | None], values: View, accumulate: bool = False, *_: Any
) -> View:
    merged, dim, index, shape = _as_one_index(x, indices)
    put = _scatter_add if accumulate else _scatter
    return put(merged, dim, index, values.expand(shape).reshape(index.shape)).reshape(x.shape)
