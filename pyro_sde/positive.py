"""Solver steps that keep chosen coordinates of the state above zero."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from .laws import Law


def _floor(z: Tensor) -> float:
    """Small enough to stand for zero, and large enough for its square's reciprocal to exist."""
    return torch.finfo(z.dtype).tiny ** 0.4


class Positive(Transform):
    """``exp`` on the coordinates where ``flags`` ``[state]`` holds, and the identity elsewhere."""

    domain = codomain = constraints.real
    bijective = True

    def __init__(self, flags: Tensor) -> None:
        super().__init__()
        self.flags = flags

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Positive) and torch.equal(self.flags, other.flags)

    def _call(self, x: Tensor) -> Tensor:
        return torch.where(self.flags, (x * self.flags).exp(), x)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.where(self.flags, self._size(y).log(), y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x * self.flags

    def _size(self, z: Tensor) -> Tensor:
        return torch.where(self.flags, z.clamp(min=_floor(z)), 1)

    def move(self, z: Tensor, change: Tensor) -> Tensor:
        """``z + change``, unless that loses over half of ``z``; from there, it decays smoothly."""
        size = self._size(z)
        decayed = size / 2 * (2 * change.clamp(max=0) / size + 1).exp()
        return torch.where(self.flags & (change < -size / 2), decayed, z + change)

    def law(self, plain: Law) -> Law:
        """The log-normal step with the mean and variances of ``plain``.

        Unlike Euler's step for ``log z``, it does not explode where the diffusion over ``z`` does.
        """
        if plain.factor is None:
            return Law(self.inv(plain.mean), None, self)
        size = self._size(plain.mean)
        relative = plain.factor / (size.unsqueeze(-1) if plain.is_matrix else size)
        ratio = ((relative**2).sum(-1) if plain.is_matrix else relative**2) * self.flags
        ratio = ratio + _floor(size)
        variance = ratio.log1p()
        shrink = (variance / ratio).sqrt()
        factor = relative * (shrink.unsqueeze(-1) if plain.is_matrix else shrink)
        return Law(self.inv(plain.mean) - variance * self.flags / 2, factor, self)
