"""Write one LLVM function as text, which is many times quicker than building its objects."""

from __future__ import annotations

import struct
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from . import machine

_FLUSH_TO_ZERO = 0x8000
Integer = str | int  # an i64 value or literal


@dataclass(frozen=True)
class Vector:
    """A floating-point SIMD value."""

    code: Builder
    name: str

    def _binary(self, instruction: str, other: Vector | float, swap: bool = False) -> Vector:
        names = [self.name, self.code.lift(other).name][:: -1 if swap else 1]
        return self.code.vector(f"{instruction} {self.code.vec} {names[0]}, {names[1]}")

    def __add__(self, other: Vector | float) -> Vector:
        return self._binary("fadd contract", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._binary("fsub contract", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._binary("fmul contract", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Vector:
        return self._binary("fdiv", other, swap=True)

    def __neg__(self) -> Vector:
        return self.code.vector(f"fneg {self.code.vec} {self.name}")

    def test(self, predicate: str, other: Vector | float) -> Vector:
        """1 where LLVM's ``fcmp`` predicate holds, else 0."""
        mask = self._binary(f"fcmp {predicate}", other).name
        result = self.code.select(mask, 1.0, 0.0)
        self.code.masks[result.name] = mask
        return result

    def where(self, yes: Vector | float, no: Vector | float) -> Vector:
        masks = self.code.masks
        return self.code.select(masks.get(self.name) or masks[self.test("une", 0).name], yes, no)

    def intrinsic(self, name: str) -> Vector:
        return self.call(f"llvm.{name}.v{self.code.lanes}f{self.code.bits}")

    def total(self) -> str:
        """The sum of the lanes, as a scalar."""
        code = self.code
        symbol = f"{code.real} @llvm.vector.reduce.fadd.v{code.lanes}f{code.bits}"
        code.declarations.add(f"declare {symbol}({code.real}, {code.vec})")
        return code.emit(f"call reassoc {symbol}({code.real} -0.0, {code.vec} {self.name})")

    def call(self, name: str, *others: Vector) -> Vector:
        code = self.code
        symbol = f"{code.vec} @{name}"
        code.declarations.add(f"declare {symbol}({', '.join([code.vec] * (1 + len(others)))})")
        args = ", ".join(f"{code.vec} {x.name}" for x in (self, *others))
        return code.vector(f"call {symbol}({args})")

    def on_bits(self, *steps: tuple[str, int]) -> Vector:
        """Apply integer instructions, each with a constant, to the bit pattern."""
        code, kind = self.code, f"<{self.code.lanes} x i{self.code.bits}>"
        name = code.pure(f"bitcast {code.vec} {self.name} to {kind}")
        for instruction, constant in steps:
            name = code.pure(f"{instruction} {kind} {name}, splat (i{code.bits} {constant})")
        return code.vector(f"bitcast {kind} {name} to {code.vec}")

    def shuffle(self, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        """The given lanes, counting through this vector and then ``other``."""
        code, second = self.code, other.name if other else "poison"
        return code.vector(
            f"shufflevector {code.vec} {self.name}, {code.vec} {second}, {lane_list(lanes)}"
        )


def lane_list(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


class Builder:
    def __init__(self, bits: int, lanes: int) -> None:
        self.bits, self.lanes = bits, lanes
        self.imports: set[str] = set()  # of torch's library
        self.real = {32: "float", 64: "double"}[bits]
        self.vec = f"<{lanes} x {self.real}>"
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.masks: dict[str, str] = {}
        self.known: ChainMap[str, str] = ChainMap()  # pure values that dominate this point
        self.block = "entry"
        self.count = 0

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def emit(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        if instruction not in self.known:
            self.known[instruction] = self.emit(instruction)
        return self.known[instruction]

    def vector(self, instruction: str) -> Vector:
        return Vector(self, self.pure(instruction))

    def lift(self, value: Vector | float) -> Vector:
        if isinstance(value, Vector):
            return value
        with np.errstate(over="ignore"):
            rounded = float(np.float32(value)) if self.bits == 32 else value
        return Vector(self, f"splat ({self.real} 0x{struct.pack('>d', rounded).hex()})")

    def select(self, mask: str, yes: Vector | float, no: Vector | float) -> Vector:
        options = ", ".join(f"{self.vec} {self.lift(x).name}" for x in (yes, no))
        return self.vector(f"select <{self.lanes} x i1> {mask}, {options}")

    def any(self, mask: str) -> str:
        bits = self.pure(f"bitcast <{self.lanes} x i1> {mask} to i{self.lanes}")
        return self.pure(f"icmp ne i{self.lanes} {bits}, 0")

    def splat(self, scalar: str, kind: str) -> str:
        vector = f"<{self.lanes} x {kind}>"
        first = self.pure(f"insertelement {vector} poison, {kind} {scalar}, i32 0")
        return self.pure(
            f"shufflevector {vector} {first}, {vector} poison, {lane_list([0] * self.lanes)}"
        )

    def broadcast(self, scalar: str) -> Vector:
        return Vector(self, self.splat(scalar, self.real))

    def to_real(self, value: Integer) -> Vector:
        return self.broadcast(self.pure(f"sitofp i64 {value} to {self.real}"))

    def integer(self, instruction: str, left: Integer, right: Integer) -> str:
        return self.pure(f"{instruction} i64 {left}, {right}")

    def linear(self, *terms: tuple[Integer, Integer]) -> Integer:
        """The sum of the products of pairs."""
        total: Integer = 0
        for left, right in terms:
            if left != 0 and right != 0:
                term = left if right == 1 else self.integer("mul nsw", left, right)
                total = term if total == 0 else self.integer("add nsw", total, term)
        return total

    def minimum(self, left: Integer, right: Integer) -> str:
        less = self.integer("icmp slt", left, right)
        return self.pure(f"select i1 {less}, i64 {left}, i64 {right}")

    def advance(self, pointer: str, kind: str, *offsets: Integer) -> str:
        for offset in offsets:
            if offset != 0:
                pointer = self.pure(f"getelementptr inbounds {kind}, ptr {pointer}, i64 {offset}")
        return pointer

    def read(self, pointer: str, kind: str) -> str:
        return self.emit(f"load {kind}, ptr {pointer}, align 4")

    def write(self, pointer: str, kind: str, value: str) -> None:
        self.lines.append(f"store {kind} {value}, ptr {pointer}, align 4")

    def load(self, pointer: str) -> Vector:
        return Vector(self, self.emit(f"load {self.vec}, ptr {pointer}"))

    def store(self, pointer: str, value: Vector) -> None:
        self.lines.append(f"store {self.vec} {value.name}, ptr {pointer}")

    def add_scalar(self, pointer: str, value: str) -> None:
        total = self.emit(f"fadd {self.real} {self.read(pointer, self.real)}, {value}")
        self.write(pointer, self.real, total)

    def _enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        inside, after = self.fresh(), self.fresh()
        self.lines.append(f"br i1 {condition}, label %{inside}, label %{after}")
        self._enter(inside)
        with self._scope():
            yield
        self.lines.append(f"br label %{after}")
        self._enter(after)

    @contextmanager
    def loop(
        self, start: Integer, stop: Integer, stride: int = 1, carried: list[Vector] | None = None
    ) -> Iterator[str]:
        """A loop that runs at least once. The body replaces the items of ``carried``."""
        carried = [] if carried is None else carried
        before, label, counter = self.block, self.fresh(), f"%{self.fresh()}"
        self.lines.append(f"br label %{label}")
        self._enter(label)
        header, first = len(self.lines), list(carried)
        carried[:] = current = [Vector(self, f"%{self.fresh()}") for _ in first]
        with self._scope():
            yield counter
        following = self.emit(f"add nsw i64 {counter}, {stride}")
        again, after = self.emit(f"icmp slt i64 {following}, {stop}"), self.fresh()
        self.lines[header:header] = [
            f"{counter} = phi i64 [{start}, %{before}], [{following}, %{self.block}]",
            *(
                f"{now.name} = phi {self.vec} [{old.name}, %{before}], [{new.name}, %{self.block}]"
                for now, old, new in zip(current, first, carried, strict=True)
            ),
        ]
        self.lines.append(f"br i1 {again}, label %{label}, label %{after}")
        self._enter(after)

    def per_lane(self, name: str, *args: Vector) -> Vector:
        """Call a function of the C maths library on each lane."""
        symbol = f"{self.real} @{name}{'f' if self.bits == 32 else ''}"
        self.declarations.add(f"declare {symbol}({', '.join([self.real] * len(args))})")
        result = [args[0]]
        with self.loop(0, self.lanes, carried=result) as lane:
            scalars = [self.emit(f"extractelement {self.vec} {x.name}, i64 {lane}") for x in args]
            value = self.emit(f"call {symbol}({', '.join(f'{self.real} {x}' for x in scalars)})")
            result[0] = self.vector(
                f"insertelement {self.vec} {result[0].name}, {self.real} {value}, i64 {lane}"
            )
        return result[0]

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """On x86, make subnormal results zero. Each can take as long as a hundred others."""
        if not machine.host().extension:
            yield
            return
        self.declarations |= {f"declare void @llvm.x86.sse.{x}mxcsr(ptr)" for x in ("st", "ld")}
        before, during = self.emit("alloca i32"), self.emit("alloca i32")
        self.lines.append(f"call void @llvm.x86.sse.stmxcsr(ptr {before})")
        self.write(during, "i32", self.emit(f"or i32 {self.read(before, 'i32')}, {_FLUSH_TO_ZERO}"))
        self.lines.append(f"call void @llvm.x86.sse.ldmxcsr(ptr {during})")
        yield
        self.lines.append(f"call void @llvm.x86.sse.ldmxcsr(ptr {before})")

    def module(self, signature: str) -> str:
        width = self.bits * self.lanes
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        head = f"define internal void {signature} {attributes} {{\nentry:"
        return "\n".join([*sorted(self.declarations), head, *self.lines, "ret void\n}"])


Function = Callable[..., Vector]
