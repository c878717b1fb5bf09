"""A wide layer for so few rows that most lanes would idle: here the lanes hold its outputs."""

import math
from collections.abc import Callable

from .graph import Node, Shape, Varies, View
from .loops import Loops
from .transpose import transpose

LEAST_SIZE = 64 * 64  # weights, below which moving the results costs more than is saved


def is_wide_layer(loops: Loops, node: Node) -> bool:
    if node.kind != "matmul" or node.detail != "add" or node.varies != Varies.BY_STEP:
        return False
    x, weight = node.args
    is_layer = weight.node.kind == "capture" and x.node in loops.schedule.offsets
    is_one_row = node.size == node.shape[-1] and not x.strides[-2]
    is_wide = node.size >= loops.code.lanes and math.prod(x.shape) >= LEAST_SIZE
    return is_layer and is_one_row and is_wide


class WideLayer:
    """``node``, in the first ``rows`` lanes. The others get zeros."""

    def __init__(
        self, loops: Loops, node: Node, rows: int, buffer: Callable[[Shape], Node]
    ) -> None:
        self.loops, self.node, self.rows = loops, node, rows
        code, weight = loops.code, node.args[1]
        self.n, self.k = weight.shape[-2:]
        self.vectors = math.ceil(self.n / code.lanes)
        self.stride = self.vectors | 1  # a power of two would crowd a few sets of the cache
        self.weights, self.results = (
            buffer((self.k, self.stride)),
            buffer((code.lanes, self.vectors)),
        )
        for x in (self.weights, self.results):
            loops.copy(x.whole, node.graph.lift(0).expand(x.shape))
        source = View(weight.node, (self.k, self.n), weight.strides[:-3:-1], weight.offset)
        target = View(self.weights, source.shape, (self.stride * code.lanes, 1))
        for point in loops.points(source.shape):
            cell, place = (
                code.advance(start, code.real, *loops.position(view, point))
                for start, view in (
                    (loops.captures[source.node], source),
                    (loops.buffer(self.weights), target),
                )
            )
            code.write(place, code.real, code.read(cell, code.real))

    def compute(self) -> None:
        loops, code, x = self.loops, self.loops.code, self.node.args[0]
        lanes, shape = code.lanes, (self.rows, self.vectors, self.k)
        factors = [
            View(loops.as_numbers(x.node), shape, (1, 0, x.strides[-1] * lanes), x.offset * lanes),
            View(self.weights, shape, (0, 1, self.stride)),
        ]
        loops.contract(View(self.results, shape[:2], (self.vectors, 1)), "add", factors, [self.k])
        with code.loop(0, self.n, lanes) as counter:
            start = code.minimum(counter, self.n - lanes)  # the last square overlaps
            vectors = code.advance(loops.buffer(self.node), code.vec, start)
            cells = code.advance(loops.buffer(self.results), code.real, start)
            transpose(code, vectors, cells, self.vectors * lanes, None, writes=False)
