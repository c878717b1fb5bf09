"""A kernel for normal numbers: Threefry-2x32 (Salmon et al. 2011), then Box–Muller.

Each number is a function of its place, so any part of an array can be made alone, on any thread.
torch's generator is serial, and slower than the step of a small model.
"""

import math

from .builder import Builder, Vector
from .functions import FUNCTIONS, polynomial
from .kernel import SIGNATURE, Source

ARGUMENTS = ("key", "first_time", "series", "labels", "width", "out")
LANES = 16  # on every processor, so that the numbers are the same
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 20


def source() -> Source:
    """Fills float32 ``[time, series, width]``. Its blocks are the rows of the first two axes."""
    lanes = LANES
    code, words = Builder(32, lanes), f"<{lanes} x i32>"
    mask_type = f"<{lanes} x i1>"
    code.declarations |= {
        f"declare {words} @llvm.fshl.v{lanes}i32({words}, {words}, {words})",
        f"declare void @llvm.masked.store.v{lanes}f32.p0({code.vec}, ptr, i32, {mask_type})",
    }

    def word(instruction: str, left: str, right: str | int) -> str:
        right = right if isinstance(right, str) else f"splat (i32 {right})"
        return code.pure(f"{instruction} {words} {left}, {right}")

    def spread(value: str) -> str:
        return code.splat(code.pure(f"trunc i64 {value} to i32"), "i32")

    def fraction(bits: str) -> Vector:
        """In (0, 1]."""
        return (code.vector(f"sitofp {words} {word('lshr', bits, 1)} to {code.vec}") + 0.5) * 2**-31

    key, first_time, series, labels, width, out = (
        code.read(
            code.advance("%arguments", "i64", i), "ptr" if name in ("labels", "out") else "i64"
        )
        for i, name in enumerate(ARGUMENTS)
    )
    counting = f"<{', '.join(f'i32 {i}' for i in range(lanes))}>"
    with code.loop("%first", "%stop") as row:
        time = code.linear((code.integer("udiv", row, series), 1), (first_time, 1))
        label = code.read(code.advance(labels, "i64", code.integer("urem", row, series)), "i64")
        keys = [spread(code.integer("lshr", key, 32)), spread(code.integer("add", key, time))]
        keys.append(word("xor", word("xor", *keys), _PARITY))
        with code.loop(0, width, 2 * lanes) as start:
            places = word("add", spread(start), counting)
            a, b = word("add", spread(label), keys[0]), word("add", places, keys[1])
            for i in range(_ROUNDS):
                a, turn = word("add", a, b), f"{words} splat (i32 {_ROTATIONS[i % 8]})"
                b = code.pure(
                    f"call {words} @llvm.fshl.v{lanes}i32({words} {b}, {words} {b}, {turn})"
                )
                b = word("xor", a, b)
                if i % 4 == 3:
                    n = i // 4 + 1
                    a, b = (
                        word("add", a, keys[n % 3]),
                        word("add", word("add", b, n), keys[(n + 1) % 3]),
                    )
            radius = (FUNCTIONS["log"](fraction(a)) * -2).intrinsic("sqrt")
            for half, value in enumerate(_on_circle(fraction(b))):
                is_inside = word("icmp slt", word("add", places, half * lanes), spread(width))
                place = code.advance(out, "float", code.linear((row, width)), start, half * lanes)
                code.lines.append(
                    f"call void @llvm.masked.store.v{lanes}f32.p0({code.vec} "
                    f"{(radius * value).name}, ptr {place}, i32 4, {mask_type} {is_inside})"
                )
    return Source(code.module(SIGNATURE), [], 1, 0, [], [])


def _on_circle(turn: Vector) -> tuple[Vector, Vector]:
    """The cosine and sine of ``2π (turn − ½)``, from those of half that angle."""
    x = (turn - 0.5) * math.pi
    cosine, sine = (
        polynomial(x * x, [(-1) ** k / math.factorial(2 * k + odd) for k in range(7)])
        for odd in (0, 1)
    )
    sine = sine * x
    return (cosine - sine) * (cosine + sine), sine * cosine * 2
