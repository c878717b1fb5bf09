"""Turn a record into a graph, with its gradient taken by torch's own autograd.

The record is replayed under a mode that mirrors each storage as a node. Views then need no rules:
a tensor is its storage's node, with the tensor's own shape, strides and offset.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from . import rearranging  # noqa: F401  (adds its rules)
from .graph import Graph, Node, Operand, Varies, View
from .record import DispatchMode, Recording, Unsupported, replay
from .rules import RULES

_BOOLEAN = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}


class Lowered(NamedTuple):
    """One step. Sources are the carry, inputs, captures and packed numbers, in that order."""

    graph: Graph
    sources: list[Node]
    results: list[View]
    cotangents: list[Node | None]  # for each result
    gradients: list[View | None]  # for each source


class _Mirror(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.contents: dict[int, Node] = {}
        self.read_only: set[int] = set()
        self.alive: list[Tensor] = []  # so that storage addresses are not reused
        self.decomposing: list[Any] = []

    def declare(self, tensor: Tensor, kind: str, varies: Varies) -> Node:
        node = self.graph.add(kind, tuple(tensor.shape), (), len(self.alive), varies).node
        self.contents[_storage(tensor)] = node
        self.read_only.add(_storage(tensor))
        self.alive.append(tensor)
        return node

    def read(self, tensor: Tensor) -> View:
        if _storage(tensor) not in self.contents:
            if tensor.dim():
                raise Unsupported("a derivative uses a tensor that the step did not")
            return self.table(tensor)  # a constant of a derivative's formula
        node = self.contents[_storage(tensor)]
        view = View(node, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        return -view if tensor.is_neg() else view

    def write(self, tensor: Tensor, value: Operand) -> None:
        storage = _storage(tensor)
        if storage in self.read_only:
            raise Unsupported("the step changes one of its arguments or captured tensors in place")
        view = self.graph.lift(value).expand(tuple(tensor.shape))
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.numel() == size:
            view = view.permute(sorted(range(tensor.dim()), key=lambda i: -tensor.stride()[i]))
            view = view if view == view.node.whole else view.apply("copy")
        else:
            before = (
                self.contents.get(storage) or self.graph.lift(0).expand((size,)).apply("copy").node
            )
            parts = [
                (View(before, (size,), (1,)), (1,), 0),
                (view, tensor.stride(), int(tensor.storage_offset())),
            ]
            view = self.graph.assemble((size,), parts)
        self.contents[storage] = view.node
        self.alive.append(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        name = func.overloadpacket.__name__
        if (
            name == "lift_fresh" and _storage(args[0]) not in self.contents
        ):  # a constant of a decomposition
            self.write(args[0], self.table(args[0]))
            return args[0]
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"):
            result = func(*args, **kwargs)
            # Some, such as reshape, may copy; then they are lowered like any other operator.
            if all(_storage(x) == _storage(args[0]) for x in tree_leaves(result)):
                return result
        if func.namespace == "prims":
            with self:
                return func.impl_aten(*args, **kwargs)
        views = tree_map_only(Tensor, self.read, (args, kwargs))
        result = func(*args, **kwargs)
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if any(x.numel() == 0 or x.is_complex() for x in results):
            raise Unsupported(f"{func} gives an empty or complex tensor")
        if not results and result is not None:
            # A number read from captured tensors is read again when the next call is recorded.
            if any(self.read(x).node.varies != Varies.NEVER for x in tensors):
                raise Unsupported(
                    "Python reads a value that depends on the state (if, item, float)"
                )
            return result
        values = self.translate(func, args, kwargs, views, results)
        converts = name in ("_to_copy", "copy_")
        for tensor, value in zip(results, values, strict=True):
            if tensor.dtype == torch.bool and (converts or name in ("add", "add_")):
                value = self.graph.map("ne", value, 0)
            elif converts and not tensor.is_floating_point():
                value = self.graph.map("trunc", value)
            self.write(tensor, value)
        return result

    def translate(
        self, func: Any, args: Any, kwargs: Any, views: Any, results: list[Tensor]
    ) -> list[Operand]:
        name = func.overloadpacket.__name__.removesuffix("_")
        if func.namespace != "aten":
            name = f"{func.namespace}::{name}"
        elif name in _BOOLEAN and results[0].dtype == torch.bool:
            name = _BOOLEAN[name]
        if name.startswith(("index", "_index")) and isinstance(args[1], list | tuple):
            masks = [x for x in args[1] if x is not None and x.dtype == torch.bool]
            if masks and name == "index_put" and len(args[1]) == 1 and not args[2].dim():
                x, [mask], value = views[0][:3]
                extra = (1,) * (len(x.shape) - len(mask.shape))
                return [
                    mask.reshape(mask.shape + extra).where(
                        value + x if args[3:] == (True,) else value, x
                    )
                ]
            if masks:
                raise Unsupported("indexing with a mask has no compiled form; torch.where has")
        if name in ("arange", "linspace", "eye"):
            return [self.table(results[0])]
        if name in RULES and "out" not in kwargs:
            values = RULES[name](*views[0], **views[1])
            return list(values) if isinstance(values, tuple) else [values]
        if func in self.decomposing or func._schema.is_mutable:
            raise Unsupported(f"{func} has no compiled form")
        self.decomposing.append(func)
        with self:
            parts = decomposition_table.get(func, func.decompose)(*args, **kwargs)
        self.decomposing.pop()
        if parts is NotImplemented:
            raise Unsupported(f"{func} has no compiled form")
        pairs = zip(tree_leaves(parts), tree_leaves(func(*args, **kwargs)), strict=True)
        return [self.read(part) for part, wanted in pairs if wanted is not None]

    def table(self, tensor: Tensor) -> View:
        """A tensor made from Python numbers alone, which the record's key already holds."""
        if not tensor.dim():
            return self.graph.lift(tensor.item())
        parts = [(self.graph.lift(x), (), i) for i, x in enumerate(tensor.flatten().tolist()) if x]
        zeros = self.graph.lift(0).expand((tensor.numel(),))
        return self.graph.assemble(tuple(tensor.shape), [(zeros, (1,), 0), *parts])


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


@torch.inference_mode(False)
def lower(
    recording: Recording,
    moving: Sequence[bool],
    wanted: Sequence[bool] | None = None,
    seeded: Sequence[bool] = (),
) -> Lowered:
    """Lower a step and, with ``wanted``, its vector-Jacobian product.

    Args:
        recording: The step.
        moving: For each carry and input, whether it changes with time.
        wanted: For each carry, input and capture, whether its gradient is needed.
        seeded: For each result, whether a cotangent arrives.
    """
    numbers = torch.tensor([*recording.numbers, 0.0], dtype=torch.float64, device="cpu")
    sources = [
        x.detach().clone(memory_format=torch.contiguous_format)
        for x in (*recording.examples, *recording.captures, numbers)
    ]
    mirror = _Mirror()
    nodes = [
        mirror.declare(x, "input", Varies.BY_STEP if moving[i] else Varies.BY_ROW)
        if i < len(moving)
        else mirror.declare(x, "capture", Varies.NEVER)
        for i, x in enumerate(sources)
    ]
    leaves = [x.requires_grad_() for x, want in zip(sources, wanted or (), strict=False) if want]
    with torch.enable_grad(), mirror:
        results = replay(recording.record, sources)
    views = [mirror.read(x) for x in results]
    if wanted is None:
        return Lowered(mirror.graph, nodes, views, [], [])

    seeds = [
        torch.ones(y.shape, dtype=y.dtype) if s else None
        for y, s in zip(results, seeded, strict=True)
    ]
    cotangents = [None if s is None else mirror.declare(s, "input", Varies.BY_STEP) for s in seeds]
    live = [
        (y, s) for y, s in zip(results, seeds, strict=True) if s is not None and y.requires_grad
    ]
    with mirror:
        # The engine's own entry: torch.autograd.grad would import sympy to compare shapes.
        found = (
            torch.autograd.graph._engine_run_backward(
                tuple(y for y, _ in live),
                tuple(s for _, s in live),
                False,
                False,
                tuple(leaves),
                True,
                accumulate_grad=False,
            )
            if live
            else [None] * len(leaves)
        )
    by_leaf = {id(x): mirror.read(g) for x, g in zip(leaves, found, strict=True) if g is not None}
    return Lowered(mirror.graph, nodes, views, cotangents, [by_leaf.get(id(x)) for x in sources])
