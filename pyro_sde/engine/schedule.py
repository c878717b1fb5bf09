"""Decide which nodes get a buffer, and which buffers can share memory."""

from collections import defaultdict
from collections.abc import Sequence

from .graph import Graph, Node, Varies, View

_GENERATED = ("constant", "iota", "capture")


class Schedule:
    """Fuses each elementwise node into its reader's loop, if that computes it only once.

    Attributes:
        order: The nodes to compute, each in a loop of its own.
        offsets: Where each buffer starts in the scratch memory, in vectors.
        size: The scratch memory used so far, in vectors.
    """

    def __init__(self, graph: Graph, outputs: Sequence[Node]) -> None:
        self.order: list[Node] = []
        self.offsets: dict[Node, int] = {}
        self.size = 0
        # Each use of a node: the loop that reads it, and through which view.
        uses: dict[Node, set[tuple[Node, int, View]]] = defaultdict(set)
        for node in reversed(graph.nodes.values()):
            if node.kind in _GENERATED or node.kind == "input":
                continue
            if _fuses(node, uses[node]):
                for reader, part, view in uses[node]:
                    for arg in view.arguments() or ():
                        uses[arg.node].add((reader, part, arg))
            elif uses[node] or node in outputs:
                self.order.append(node)
                for part, arg in enumerate(node.args):
                    uses[arg.node].add((node, part if node.kind == "assemble" else 0, arg))
        self.order.reverse()
        self.used = {node for node, found in uses.items() if found}
        self._allocate(graph, outputs, uses)

    def reserve(self, size: int) -> int:
        self.size += size
        return self.size - size

    def _allocate(
        self, graph: Graph, outputs: Sequence[Node], uses: dict[Node, set[tuple[Node, int, View]]]
    ) -> None:
        for node in graph.nodes.values():
            if node.kind == "input":
                self.offsets[node] = self.reserve(node.size)
        position = {node: i for i, node in enumerate(self.order)}
        expiring: dict[int, list[Node]] = defaultdict(list)
        free: dict[int, list[int]] = defaultdict(list)
        for i, node in enumerate(self.order):
            transient = node.varies == Varies.BY_STEP
            reusable = free[node.size] if transient else []
            self.offsets[node] = reusable.pop() if reusable else self.reserve(node.size)
            if transient and node not in outputs:
                expiring[max(position[reader] for reader, _, _ in uses[node])].append(node)
            for dead in expiring[i]:
                free[dead.size].append(self.offsets[dead])


def _fuses(node: Node, uses: set[tuple[Node, int, View]]) -> bool:
    if node.kind != "map" or any(view.arguments() is None for _, _, view in uses):
        return False
    readers = {reader.kind for reader, _, _ in uses}
    if node.detail == "copy":
        return readers <= {"map", "reduce", "assemble", "matmul"}
    if node.detail in ("lt", "le", "eq", "ne") and node.args[1].node.kind == "constant":
        return readers <= {"map", "reduce", "assemble"}  # cheaper to repeat than to store
    if len(uses) != 1:
        return False
    [(reader, _, view)] = uses
    leaves_time_loop = node.varies < reader.varies == Varies.BY_STEP
    return readers <= {"map", "reduce", "assemble"} and not view.repeats and not leaves_time_loop
