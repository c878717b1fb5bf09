"""Try a model's functions on a few states, to learn their shapes and catch silent mistakes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .engine import Tensors, first_rows
from .inputs import Bound
from .laws import Law, unvalidated
from .plate import Lineage
from .trust import is_trusted


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that define a function's result."""
    if isinstance(value, Distribution):
        return [x for part in vars(value).values() for x in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _offsets(rows: int, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    offsets = torch.arange(rows * size, dtype=dtype).view(rows, 1, size).sin()
    return 1 + 0.05 * offsets, 0.01 * offsets.abs()


class Probe:
    """States near the initial one, in a batch whose size is that of no other axis."""

    def __init__(
        self, initial: Law, step: Tensors, lineage: Lineage, sizes: set[int], resolves_time: bool
    ) -> None:
        self.rows = next(n for n in (3, 5, 7, 11) if n not in sizes)
        with torch.no_grad():
            stretch, shift = _offsets(self.rows, initial.mean.shape[1], initial.mean.dtype)
            self.z = initial.transform(torch.addcmul(shift, initial.mean, stretch))[:, 0]
        self.step = first_rows(step, 3, self.rows)
        self.lineage, self.resolves_time = lineage, resolves_time
        self.is_trusted = is_trusted()
        if not self.is_trusted:
            lineage.forget([self.z, *self.step.values()])

    def __call__(self, function: Bound) -> Any:
        """The function's result, once it is known to be fit for the particle loop."""
        z = self.z.clone()
        result = self._evaluate(function, z, self.step)
        if not self.is_trusted and (site := self.lineage.site_of(tensors_in(result))):
            raise ValueError(
                f"{function.what} captures {site!r}, which has one value for each series and would "
                f"be mixed up with the state axis. Pass it as path(..., inputs={{{site!r}: ...}}) "
                "and take it as a keyword argument, or if it is shared, sample it (or read a "
                "PyroSample) before the plate."
            )
        if not self.resolves_time:
            later = self._evaluate(function, self.z, self.step | {"t": self.step["t"] * 1.37 + 1})
            pairs = zip(tensors_in(result), tensors_in(later), strict=True)
            if not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs):
                raise ValueError(
                    f"{function.what} reads t, but in {z.dtype} times as large as these cannot "
                    "tell one step from the next. Subtract an origin from the times, or use "
                    "float64."
                )
        if not self.is_trusted and not torch.equal(z.nan_to_num(), self.z.nan_to_num()):
            raise ValueError(f"{function.what} changes z in place; work on z.clone().")
        return result

    def check_rowwise(
        self,
        function: Bound,
        summarise: Callable[[Any, Tensor], Tensor],
        result: Any,
        least: float = 0.01,
    ) -> None:
        """Refuse a function whose ``result`` for one state depends on the others, or on chance."""
        if self.is_trusted:
            return
        alone = self._evaluate(function, self.z[-1:], {k: x[-1:] for k, x in self.step.items()})
        with torch.no_grad(), unvalidated():
            expected = (together := summarise(result, self.z))[-1].nan_to_num()
            found = summarise(alone, self.z[-1:])[-1].nan_to_num()
            # A result near zero may be a difference of large terms, and have their rounding.
            size = together.nan_to_num(0, 0, 0).abs().max() + least
            limit = torch.finfo(found.dtype).eps ** 0.5 * size
            if expected.shape != found.shape or ((expected - found).abs() > limit).any():
                raise ValueError(
                    f"{function.what} gives another result for a state alone than in a batch. It "
                    "must not be random, and must index and reduce only the last axis of z, as in "
                    "z[..., 0] and z.sum(-1, keepdim=True)."
                )

    def _evaluate(self, function: Bound, z: Tensor, step: Tensors) -> Any:
        try:
            with torch.no_grad(), unvalidated():
                return function(z, step)
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"{function.what} failed on z of shape [batch, state] = {list(z.shape)} and t of "
                f"shape [batch, 1]: {error}\nIndex the state as z[..., i], branch with "
                "torch.where, and pass per-series values through path(..., inputs=)."
            ) from error

    def refuse_shape(self, function: Bound, shape: tuple[int, ...], wanted: str) -> ValueError:
        return ValueError(
            f"{function.what} gave shape {list(shape)} for z of shape [batch, state] = "
            f"{list(self.z.shape)}, but must give {wanted}. z[..., i:i+1] keeps the last axis; "
            "per-series values go through path(..., inputs=)."
        )
