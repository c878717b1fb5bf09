"""Move values between torch's row-major tensors and a block's SIMD lanes."""

from collections.abc import Callable, Iterator

from .builder import Integer
from .graph import Node
from .layout import READ_ROW, SEGMENT, SERIES, WRITE_ROW, Packing
from .loops import Loops


class Transfer:
    """Reads and writes ``[row, feature]`` memory for the block whose table is at ``table``."""

    def __init__(self, loops: Loops, packing: Packing, table: str) -> None:
        self.loops, self.code, self.packing, self.table = loops, loops.code, packing, table

    def width(self, node: Node) -> int:
        return node.size // self.packing.chunks

    def _entries(self, column: int, chunk: Integer) -> str:
        first = column * self.packing.chunks * self.packing.lanes
        return self.code.advance(
            self.table, "i64", self.code.linear((chunk, self.packing.lanes)), first
        )

    def _chunks(self, node: Node) -> Iterator[tuple[Integer, str]]:
        for [chunk] in self.loops.points([self.packing.chunks]):
            start = self.code.linear((chunk.counter, self.width(node)))
            yield chunk.counter, self.code.advance(self.loops.buffer(node), self.code.vec, start)

    def _features(
        self, node: Node, vectors: str, memory: str, row: str
    ) -> Iterator[tuple[str, str]]:
        code = self.code
        memory = code.advance(memory, code.real, code.linear((row, self.width(node))))
        for tile in self.loops.tiles([self.width(node)], [4]):
            for [index] in tile:
                yield (
                    code.advance(vectors, code.vec, *index),
                    code.advance(memory, code.real, *index),
                )

    def _move(
        self, node: Node, memory: str, column: int, move: Callable[[str, str, str], None]
    ) -> None:
        """Call ``move(in_lanes, in_memory, type)`` for the lanes that a column uses."""
        code = self.code
        for chunk, vectors in self._chunks(node):
            entries, is_scattered = self._entries(column, chunk), "true"
            if (
                self.width(node) == 1
                and column != SEGMENT
                and self.packing.width in (1, code.lanes)
            ):
                # One number from each of consecutive rows is a vector as it lies.
                first, last = (
                    code.read(code.advance(entries, "i64", i), "i64") for i in (0, code.lanes - 1)
                )
                is_scattered = code.integer(
                    "icmp ne", code.integer("sub", last, first), code.lanes - 1
                )
                with code.when(code.pure(f"xor i1 {is_scattered}, true")):
                    move(vectors, code.advance(memory, code.real, first), code.vec)
            with code.when(is_scattered), code.loop(0, code.lanes) as lane:
                row = code.read(code.advance(entries, "i64", lane), "i64")
                with code.when(code.integer("icmp sge", row, 0)):
                    for places in self._features(
                        node, code.advance(vectors, code.real, lane), memory, row
                    ):
                        move(*places, code.real)

    def read_rows(self, node: Node, memory: str, zero_spare: bool = False) -> None:
        code = self.code
        if zero_spare:
            self.loops.copy(node.whole, node.graph.lift(0).expand(node.shape))
        column = WRITE_ROW if zero_spare else READ_ROW
        self._move(
            node,
            memory,
            column,
            lambda lane, cell, kind: code.write(lane, kind, code.read(cell, kind)),
        )

    def read_series(self, node: Node, memory: str) -> None:
        """Broadcast each series' values over its lanes."""
        code, kind = self.code, f"<{self.code.lanes} x i64>"
        for chunk, vectors in self._chunks(node):
            entries = self._entries(SERIES, chunk)
            first, last = (
                code.read(code.advance(entries, "i64", i), "i64") for i in (0, code.lanes - 1)
            )
            with code.loop(first, code.integer("add", last, 1)) as series:
                wanted = code.emit(f"insertelement {kind} poison, i64 {series}, i32 0")
                wanted = code.emit(
                    f"shufflevector {kind} {wanted}, {kind} poison, <{code.lanes} x i32> "
                    "zeroinitializer"
                )
                mask = code.emit(f"icmp eq {kind} {code.read(entries, kind)}, {wanted}")
                for vector, cell in self._features(node, vectors, memory, series):
                    value = code.broadcast(code.read(cell, code.real))
                    code.store(vector, code.select(mask, value, code.load(vector)))

    def write_rows(self, node: Node, memory: str) -> None:
        code = self.code
        self._move(
            node,
            memory,
            WRITE_ROW,
            lambda lane, cell, kind: code.write(cell, kind, code.read(lane, kind)),
        )

    def add_segments(self, node: Node, memory: str) -> None:
        code = self.code
        self._move(
            node,
            memory,
            SEGMENT,
            lambda lane, cell, kind: code.add_scalar(cell, code.read(lane, kind)),
        )
