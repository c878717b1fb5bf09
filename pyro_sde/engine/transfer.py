"""Move values between torch's row-major tensors and a block's SIMD lanes."""

from collections.abc import Iterator
from typing import NamedTuple

from .builder import Integer, lane_list
from .graph import Node
from .layout import READ_ROW, SEGMENT, SERIES, WRITE_ROW, Packing
from .loops import Loops
from .transpose import transpose

_LINE = 64  # bytes of a cache line
_SHUFFLED_UP_TO = 8  # features


class Memory(NamedTuple):
    """One time of a tensor, as ``[row, feature]``."""

    start: str
    stride: str  # between rows
    ahead: Integer  # to the time that will be wanted soon; 0 for none


class Transfer:
    """Reads and writes memory for the block whose table is at ``table``."""

    def __init__(self, loops: Loops, packing: Packing, table: str) -> None:
        self.loops, self.code, self.packing, self.table = loops, loops.code, packing, table

    def _width(self, node: Node) -> int:
        return node.size // self.packing.chunks

    def _entries(self, column: int, chunk: Integer) -> tuple[str, str, str]:
        """Where a vector's entries of the table are, and the first and last of them."""
        code, lanes = self.code, self.packing.lanes
        place = code.advance(
            self.table, "i64", code.linear((chunk, lanes)), column * self.packing.chunks * lanes
        )
        return (
            place,
            code.read(place, "i64"),
            code.read(code.advance(place, "i64", lanes - 1), "i64"),
        )

    def _chunks(self, node: Node) -> Iterator[tuple[Integer, str]]:
        for [chunk] in self.loops.points([self.packing.chunks]):
            start = self.code.linear((chunk.counter, self._width(node)))
            yield chunk.counter, self.code.advance(self.loops.buffer(node), self.code.vec, start)

    def _row(self, memory: Memory, row: str) -> str:
        return self.code.advance(
            memory.start, self.code.real, self.code.linear((row, memory.stride))
        )

    def _prefetch(self, memory: Memory, row: str, count: int) -> None:
        """Times lie too far apart in memory for the processor to foresee the next."""
        code = self.code
        if memory.ahead != 0:
            code.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
            with code.loop(0, count, _LINE * 8 // code.bits) as i:
                offset = code.linear((row, memory.stride), (memory.ahead, 1), (i, 1))
                place = code.pure(f"getelementptr {code.real}, ptr {memory.start}, i64 {offset}")
                code.lines.append(f"call void @llvm.prefetch.p0(ptr {place}, i32 0, i32 2, i32 1)")

    def _features(self, node: Node, vectors: str, cells: str) -> Iterator[tuple[str, str]]:
        code = self.code
        for tile in self.loops.tiles([self._width(node)], [2]):
            for [index] in tile:
                yield (
                    code.advance(vectors, code.vec, *index),
                    code.advance(cells, code.real, *index),
                )

    def _move(self, node: Node, memory: Memory, column: int, writes: bool) -> None:
        """Wide rows go by squares, narrow and adjacent ones by a shuffle, and others singly."""
        code, width = self.code, self._width(node)
        for chunk, vectors in self._chunks(node):
            (entries, first, _), is_scattered = self._entries(column, chunk), "true"
            if width >= code.lanes:
                with code.loop(0, code.lanes) as lane:
                    self._prefetch(
                        memory, code.read(code.advance(entries, "i64", lane), "i64"), width
                    )
                with code.loop(0, width, code.lanes) as counter:
                    start = code.minimum(counter, width - code.lanes)  # the last square overlaps
                    cells = code.advance(memory.start, code.real, start)
                    transpose(
                        code,
                        code.advance(vectors, code.vec, start),
                        cells,
                        memory.stride,
                        entries,
                        writes,
                    )
                continue
            if width <= _SHUFFLED_UP_TO:
                kind, order = (
                    f"<{code.lanes} x i64>",
                    ", ".join(f"i64 {i}" for i in range(code.lanes)),
                )
                steps = code.emit(
                    f"sub {kind} {code.read(entries, kind)}, {code.splat(first, 'i64')}"
                )
                is_apart = code.any(code.emit(f"icmp ne {kind} {steps}, <{order}>"))
                has_gaps = code.integer("icmp ne", memory.stride, width)
                is_scattered = code.pure(f"or i1 {is_apart}, {has_gaps}")
                with code.when(code.pure(f"xor i1 {is_scattered}, true")):
                    self._prefetch(memory, first, width * code.lanes)
                    self._shuffle(vectors, self._row(memory, first), width, writes)
            with code.when(is_scattered), code.loop(0, code.lanes) as lane:
                row = code.read(code.advance(entries, "i64", lane), "i64")
                with code.when(code.integer("icmp sge", row, 0)):
                    in_lane = code.advance(vectors, code.real, lane)
                    for places in self._features(node, in_lane, self._row(memory, row)):
                        source, target = places if writes else places[::-1]
                        code.write(target, code.real, code.read(source, code.real))

    def _shuffle(self, vectors: str, cells: str, width: int, writes: bool) -> None:
        code = self.code
        source, target, rows = (vectors, cells, width) if writes else (cells, vectors, code.lanes)
        size = width * code.lanes
        kind, order = (
            f"<{size} x {code.real}>",
            [i % rows * (size // rows) + i // rows for i in range(size)],
        )
        value = code.emit(
            f"shufflevector {kind} {code.read(source, kind)}, {kind} poison, {lane_list(order)}"
        )
        code.write(target, kind, value)

    def _runs(self, node: Node, memory: Memory, column: int) -> Iterator[tuple[str, str, str]]:
        """For each series in a vector and each feature: its lanes, the vector, and its cell."""
        code, kind, width = self.code, f"<{self.code.lanes} x i64>", self._width(node)
        for chunk, vectors in self._chunks(node):
            (_, low, high), (entries, first, _) = (
                self._entries(x, chunk) for x in (SERIES, column)
            )
            with code.loop(first, code.linear((first, 1), (high, 1), (low, -1), (1, 1))) as row:
                if width > _SHUFFLED_UP_TO:
                    self._prefetch(memory, row, width)
                mask = code.emit(
                    f"icmp eq {kind} {code.read(entries, kind)}, {code.splat(row, 'i64')}"
                )
                for vector, cell in self._features(node, vectors, self._row(memory, row)):
                    yield mask, vector, cell

    def read_rows(self, node: Node, memory: Memory, zero_spare: bool = False) -> None:
        if zero_spare and self._width(node) < self.code.lanes:
            self.loops.copy(node.whole, node.graph.lift(0).expand(node.shape))
        self._move(node, memory, WRITE_ROW if zero_spare else READ_ROW, writes=False)

    def write_rows(self, node: Node, memory: Memory) -> None:
        self._move(node, memory, WRITE_ROW, writes=True)

    def read_series(self, node: Node, memory: Memory) -> None:
        """Broadcast each series' values over its lanes."""
        code = self.code
        for mask, vector, cell in self._runs(node, memory, SERIES):
            value = code.broadcast(code.read(cell, code.real))
            code.store(vector, code.select(mask, value, code.load(vector)))

    def add_segments(self, node: Node, memory: Memory) -> None:
        code = self.code
        for mask, vector, cell in self._runs(node, memory, SEGMENT):
            code.add_scalar(cell, code.select(mask, code.load(vector), 0.0).total())
