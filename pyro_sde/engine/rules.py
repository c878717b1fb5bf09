"""How torch's arithmetic operators are written in the graph.

To add an operator, add a rule. A rule takes the operator's arguments, with views for tensors. Views
and in-place forms need no rule, nor do operators that torch decomposes into the ones here.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from .functions import FUNCTIONS
from .graph import Operand, Varies, View

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _elementwise(function: str, *args: Operand) -> View:
    return next(arg for arg in args if isinstance(arg, View)).graph.map(function, *args)


RULES.update({name: partial(_elementwise, name) for name in FUNCTIONS})
RULES.update(
    {
        "add": lambda x, y, alpha=1: _elementwise("add", x, y * alpha),
        "sub": lambda x, y, alpha=1: _elementwise("sub", x, y * alpha),
        "rsub": lambda x, y, alpha=1: y - x * alpha,
        "addcmul": lambda x, y, z, value=1: x + y * z * value,
        "reciprocal": lambda x: 1 / x,
        "exp2": lambda x: (x * math.log(2)).apply("exp"),
        "signbit": lambda x: (x + 1 / x).apply("lt", 0),
        "rsqrt": lambda x: 1 / x.apply("sqrt"),
        "gt": lambda x, y: _elementwise("lt", y, x),
        "ge": lambda x, y: _elementwise("le", y, x),
        "isnan": lambda x: x.apply("ne", x),
        "logical_not": lambda x: x.apply("eq", 0),
        "logical_and": lambda x, y: x.where(x.graph.lift(y).apply("ne", 0), 0),
        "logical_or": lambda x, y: x.where(1, x.graph.lift(y).apply("ne", 0)),
        "logical_xor": lambda x, y: x.apply("ne", 0).apply("ne", x.graph.lift(y).apply("ne", 0)),
        "masked_fill": lambda x, mask, value: mask.where(value, x),
        "clamp_min": lambda x, low: x.apply("maximum", low),
        "clamp_max": lambda x, high: x.apply("minimum", high),
        "relu": lambda x: x.apply("maximum", 0),
        "threshold_backward": lambda grad, x, limit: x.apply("le", limit).where(0, grad),
        "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
        "tanh_backward": lambda grad, y: grad * (1 - y * y),
        "silu": lambda x: x * RULES["sigmoid"](x),
        "xlogy": lambda x, y: (x.apply("eq", 0) * y.apply("eq", y)).where(0, x * y.apply("log")),
        "mm": lambda x, y: x @ y,
        "bmm": lambda x, y: x @ y,
        "mv": lambda x, y: (x * y).reduce("add", [1]),
        "dot": lambda x, y: (x * y).reduce("add", [0]),
        "addmm": lambda bias, x, y, beta=1, alpha=1: (x @ y) * alpha + (bias * beta if beta else 0),
        "_linalg_check_errors": lambda *args, **kwargs: (),
    }
)
RULES["sgn"] = RULES["sign"] = lambda x: RULES["gt"](x, 0) - x.apply("lt", 0)
# The caller broadcasts a result and converts it to the type that torch gave.
rule("clone", "_to_copy", "lift_fresh_copy")(lambda x, **options: x)
rule("copy", "fill")(lambda x, value, non_blocking=False: value)
rule("full", "full_like")(lambda like, value, **options: value)
rule("new_full")(lambda like, shape, value, **options: value)
rule("scalar_tensor")(lambda value, **options: value)
rule("ones", "ones_like", "new_ones")(lambda *args, **options: 1.0)
rule("zero", "zeros", "zeros_like", "new_zeros", "_efficientzerotensor")(lambda *a, **options: 0.0)
rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")(RULES["zeros"])


@rule("div")
def _divide(x: Operand, y: Operand, rounding_mode: str | None = None) -> View:
    ratio = _elementwise("div", x, y)
    return ratio.apply(rounding_mode) if rounding_mode else ratio


@rule("remainder")
def _remainder(x: View, y: Operand) -> View:
    rest = x.apply("fmod", y)
    return (rest * RULES["sign"](x.graph.lift(y))).apply("lt", 0).where(rest + y, rest)


@rule("pow")
def _power(x: Operand, exponent: Operand) -> Operand:
    if isinstance(exponent, View) or abs(exponent) > 16 or (2 * exponent) % 1:
        return _elementwise("pow", x, exponent)
    assert isinstance(x, View)
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent <= 1:
        return x if exponent == 1 else x.apply("sqrt") if exponent else 1.0
    return x * _power(x, exponent - 1)


@rule("clamp")
def _clamp(x: View, low: Operand | None = None, high: Operand | None = None) -> View:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


@rule("sigmoid")
def _sigmoid(x: View) -> View:
    return x.apply("lt", 0).where(x.apply("decay"), 1) / (x.apply("decay") + 1)


@rule("softplus")
def _softplus(x: View, beta: float = 1, threshold: float = 20) -> View:
    scaled = x * beta
    smooth = scaled.apply("lt", 0).where(0, scaled) + scaled.apply("decay").apply(
        "log1p_of_fraction"
    )
    return scaled.apply("le", threshold).where(smooth / beta, x)


@rule("softplus_backward")
def _softplus_backward(grad: View, x: View, beta: float, threshold: float) -> View:
    return (x * beta).apply("le", threshold).where(grad * _sigmoid(x * beta), grad)


def _reduce(
    function: str, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> View:
    axes = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return x.reduce(function, axes, keepdim)


RULES["sum"] = partial(_reduce, "add")
RULES["prod"] = partial(_reduce, "mul")
RULES["amax"] = partial(_reduce, "maximum")
RULES["amin"] = partial(_reduce, "minimum")
RULES["any"] = lambda x, *args: _reduce("add", x.apply("ne", 0), *args).apply("ne", 0)
RULES["all"] = lambda x, *args: _reduce("add", x.apply("eq", 0), *args).apply("eq", 0)


@rule("mean")
def _mean(x: View, *args: Any, **options: Any) -> View:
    total = _reduce("add", x, *args, **options)
    return total / (math.prod(x.shape) / math.prod(total.shape))


@rule("var")
def _variance(
    x: View, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> View:
    centred = x - _mean(x, dim, True)
    total = _reduce("add", centred * centred, dim, keepdim)
    count = math.prod(x.shape) / math.prod(total.shape)
    return total / (count - (1 if correction is None else correction))


def _extreme(function: str, x: View, dim: int | None = None, keepdim: bool = False) -> Any:
    value = _reduce(function, x, dim, keepdim)
    if dim is None:
        return value
    found = RULES["logical_or"](x.apply("eq", _reduce(function, x, dim, True)), x.apply("ne", x))
    return value, _reduce("minimum", found.where(_positions(x, dim), math.inf), dim, keepdim)


RULES["max"] = partial(_extreme, "maximum")
RULES["min"] = partial(_extreme, "minimum")
RULES["argmax"] = lambda x, dim, keepdim=False: _extreme("maximum", x, dim, keepdim)[1]
RULES["argmin"] = lambda x, dim, keepdim=False: _extreme("minimum", x, dim, keepdim)[1]


@rule("searchsorted")
def _search_sorted(knots: View, x: View, right: bool = False, side: str | None = None) -> View:
    knots = knots.unsqueeze(-2) if len(knots.shape) > 1 else knots
    is_beyond = x.unsqueeze(-1).apply("lt" if right or side == "right" else "le", knots)
    return (1 - is_beyond).reduce("add", [-1])


def _positions(x: View, axis: int) -> View:
    """Each element's index along ``axis``."""
    return x.graph.iota(x.shape[axis]).expand(x.move(axis, -1).shape).move(-1, axis)


@rule("tril")
def _lower_triangle(x: View, diagonal: int = 0) -> View:
    return _positions(x, -1).apply("le", _positions(x, -2) + diagonal).where(x, 0)


@rule("triu")
def _upper_triangle(x: View, diagonal: int = 0) -> View:
    return _lower_triangle(x.move(-1, -2), -diagonal).move(-1, -2)


@rule("cumsum")
def _cumulative_sum(x: View, dim: int, dtype: Any = None) -> View:
    last = x.move(dim, -1)
    square = last.unsqueeze(-2).expand((*last.shape, last.shape[-1]))
    return _lower_triangle(square).reduce("add", [-1]).move(-1, dim)


@rule("linalg_cholesky_ex")
def _cholesky(x: View, upper: bool = False, check_errors: bool = False) -> tuple[View, View]:
    factor = x.graph.add("cholesky", x.shape, (x.move(-1, -2) if upper else x,))
    # A failed pivot leaves NaN in every later one.
    corner = View(factor.node, x.shape[:-2], factor.strides[:-2], x.shape[-1] ** 2 - 1)
    return factor.move(-1, -2) if upper else factor, corner.apply("ne", corner)


@rule("linalg_solve_triangular")
def _solve_triangular(
    a: View, b: View, upper: bool, left: bool = True, unitriangular: bool = False
) -> View:
    if not left:
        transposed = _solve_triangular(
            a.move(-1, -2), b.move(-1, -2), not upper, True, unitriangular
        )
        return transposed.move(-1, -2)
    a = (_positions(a, -1).apply("eq", _positions(a, -2)).where(1, a)) if unitriangular else a
    batch = (a.reduce("add", [-1, -2]) + b.reduce("add", [-1, -2])).shape
    a, b = a.expand((*batch, *a.shape[-2:])), b.expand((*batch, *b.shape[-2:]))
    return a.graph.add("solve", b.shape, (a, b), upper)


def _across_ensemble(kind: str, detail: Any, x: View, *others: View) -> View:
    return x.graph.add(kind, x.shape, (x, *others), detail, varies=Varies.BY_ROW)


RULES["pyro_sde::sum"] = lambda x, size, adjoint: _across_ensemble("pool", ("add", adjoint), x)
RULES["pyro_sde::max"] = lambda x, size: _across_ensemble("pool", ("maximum", False), x)
RULES["pyro_sde::search"] = lambda share, target, size: _across_ensemble(
    "search", None, *(x.graph.store(x).whole for x in (share, target))
)
for _name, _is_adjoint in {"pyro_sde::take": False, "pyro_sde::put": True}.items():
    RULES[_name] = lambda x, member, size, adjoint=_is_adjoint: _across_ensemble(
        "exchange", adjoint, x.graph.store(x).whole, member
    )
