"""Turn a square of numbers, so that what lay along rows in memory lies across the lanes."""

import functools

from .builder import Builder, Integer, Vector

_PARAMETERS = "ptr %vectors, ptr %cells, i64 %stride, ptr %rows"


def transpose(
    code: Builder, vectors: str, cells: str, stride: Integer, rows: str | None, writes: bool
) -> None:
    """Between ``lanes`` consecutive vectors and as many numbers of each lane's row.

    ``rows`` points to the row of each lane, which is ``stride`` numbers for each from ``cells``. A
    lane with a negative row is not written, and reads zeros. Without ``rows``, lane i has row i.
    """
    name, text = _function(code.bits, code.lanes, writes, rows is not None)
    code.declarations.add(text)
    code.lines.append(
        f"call void {name}(ptr {vectors}, ptr {cells}, i64 {stride}, ptr {rows or 'null'})"
    )


def _turned(rows: list[Vector]) -> list[Vector]:
    lanes, half = len(rows), len(rows) // 2
    zipped = [[first + i // 2 + i % 2 * lanes for i in range(lanes)] for first in (0, half)]
    for _ in range(half.bit_length()):  # that many perfect shuffles swap row and column
        rows = [rows[i].shuffle(order, rows[i + half]) for i in range(half) for order in zipped]
    return rows


@functools.cache
def _function(bits: int, lanes: int, writes: bool, has_rows: bool) -> tuple[str, str]:
    code, name = Builder(bits, lanes), f"@transpose.{writes:d}{has_rows:d}"
    spare = code.emit(f"alloca {code.vec}")
    code.store(spare, code.lift(0))

    def row(lane: int) -> str:
        if not has_rows:
            return code.advance("%cells", code.real, code.linear(("%stride", lane)))
        number = code.read(code.advance("%rows", "i64", lane), "i64")
        place = code.pure(
            f"getelementptr {code.real}, ptr %cells, i64 {code.linear((number, '%stride'))}"
        )
        return code.pure(
            f"select i1 {code.integer('icmp slt', number, 0)}, ptr {spare}, ptr {place}"
        )

    ends = [
        [code.advance("%vectors", code.vec, i) for i in range(lanes)],
        [*map(row, range(lanes))],
    ]
    sources, targets = ends if writes else ends[::-1]
    values = _turned([Vector(code, code.read(x, code.vec)) for x in sources])
    for target, value in zip(targets, values, strict=True):
        code.write(target, code.vec, value.name)
    return name, code.module(f"{name}({_PARAMETERS})")
