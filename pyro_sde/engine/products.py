"""A weight's gradient, which is the sum of an outer product over all rows and steps.

Several steps are queued and added at once, as a matrix product that is limited by arithmetic and
not by memory. One factor is transposed, so that the lanes hold features, and the sum takes no more
room than the weight.
"""

import math
from collections.abc import Callable

from .builder import Integer
from .graph import Node, Shape, View
from .loops import Loops
from .transpose import transpose

QUEUED_STEPS = 4
_LEAST_SIZE = 256  # below which transposing costs more than it saves


def is_product(term: View) -> bool:
    node = term.node
    is_matrix = node.kind == "matmul" and len(node.shape) == 2 and node.size >= _LEAST_SIZE
    return is_matrix and min(node.shape) > 2 and term in (node.whole, node.whole.move(0, 1))


class Product:
    """``term``, summed.

    Attributes:
        factors: Both ``[k, feature]``. They must be computed at every step.
    """

    def __init__(self, term: View, lanes: int) -> None:
        self.lanes, (left, right) = lanes, term.node.args
        sides = [left.permute([2, 0]), right.permute([2, 1])]
        # The side that fills whole vectors better is the one to transpose, and comes second.
        waste = [-x.shape[1] % lanes / x.shape[1] for x in sides]
        swaps = (waste[0], sides[0].shape) < (waste[1], sides[1].shape)
        self.factors = [term.graph.per_step(x) for x in (sides[::-1] if swaps else sides)]
        self.is_transposed = swaps != (term != term.node.whole)
        (self.k, self.n), (_, self.m) = (x.shape for x in self.factors)
        self.vectors = math.ceil(self.m / lanes)

    def place(self, buffer: Callable[[Shape], Node]) -> None:
        self.scalars = buffer((QUEUED_STEPS, self.k, self.n))
        self.columns = buffer((QUEUED_STEPS, self.k, self.lanes, self.vectors))

    def place_sum(self, buffer: Callable[[Shape], Node]) -> tuple[Node, Shape, Shape]:
        """Its buffer, and the term's shape and strides there, in numbers."""
        self.total = buffer((self.n, self.vectors))
        term = View(self.total, (self.n, self.m), (self.vectors * self.lanes, 1))
        term = term.move(0, 1) if self.is_transposed else term
        return self.total, term.shape, term.strides

    def enqueue(self, loops: Loops, place: Integer) -> None:
        code, lanes = loops.code, self.lanes
        first, second = map(loops.buffer, self.factors)
        slot = code.advance(
            loops.buffer(self.scalars), code.vec, code.linear((place, self.k * self.n))
        )
        for [i] in loops.points([self.k * self.n]):
            code.store(
                code.advance(slot, code.vec, *i), code.load(code.advance(first, code.vec, *i))
            )
        # The last square may read past the factor, but only into the padding of the sum.
        for k, j in loops.points([self.k, self.vectors]):
            source = code.linear((k.counter, self.m), (j.counter, lanes))
            row = code.linear((place, self.k), (k.counter, 1))
            target = code.linear((row, lanes * self.vectors), (j.counter, 1))
            vectors = code.advance(second, code.vec, source)
            cells = code.advance(loops.buffer(self.columns), code.vec, target)
            transpose(code, vectors, cells, self.vectors * lanes, None, writes=True)

    def add(self, loops: Loops, steps: Integer, used_lanes: Integer) -> None:
        """Add the queued ``steps`` to the sum."""
        cells, lanes = loops.as_numbers(self.scalars), self.lanes
        shape = (self.vectors, self.n, QUEUED_STEPS * self.k, lanes)
        factors = [
            View(cells, shape, (0, lanes, self.n * lanes, 1)),
            View(self.columns, shape, (1, 0, lanes * self.vectors, self.vectors)),
        ]
        over = [loops.code.linear((steps, self.k)), used_lanes]
        loops.contract(self.total.whole.move(0, 1), "add", factors, over, accumulate=True)
