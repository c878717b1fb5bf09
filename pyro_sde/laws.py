"""Distributions over a state, written as functions of standard normal noise."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution, Transform, biject_to
from torch.distributions.transforms import ComposeTransform, identity_transform

from .parameters import scratch

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@contextmanager
def unvalidated() -> Iterator[None]:
    """Skip torch's argument checks, which branch on values and so cannot be compiled."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def unwrap(distribution: Distribution) -> Distribution:
    """Undo ``to_event``."""
    while isinstance(distribution, dist.Independent):
        distribution = distribution.base_dist
    return distribution


def moments(distribution: Distribution) -> tuple[Tensor, Tensor]:
    """The mean and variance or, for heavy tails that may have none, their stand-ins."""
    if isinstance(distribution, dist.StudentT | dist.Cauchy):
        return distribution.loc, distribution.scale**2
    if isinstance(distribution, dist.HalfCauchy):
        return distribution.scale, distribution.scale**2
    return distribution.mean, distribution.variance


def matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-2)).sum(-1)


def cholesky(matrix: Tensor) -> Tensor:
    """NaN, not an exception, for a matrix that is not positive definite."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return torch.where(failed[..., None, None] == 0, factor, torch.nan)


def solve_lower(factor: Tensor, vector: Tensor, transpose: bool = False) -> Tensor:
    matrix = factor.mT if transpose else factor
    return torch.linalg.solve_triangular(matrix, vector.unsqueeze(-1), upper=transpose).squeeze(-1)


def solve_gram(gram: Tensor, vector: Tensor) -> Tensor:
    """Solve with a positive semi-definite matrix, nudged so that it may be singular."""
    info = torch.finfo(gram.dtype)
    nudge = gram.diagonal(dim1=-2, dim2=-1) * 100 * info.eps + info.tiny**0.5
    factor = cholesky(gram + nudge.diag_embed())
    return solve_lower(factor, solve_lower(factor, vector), transpose=True)


def jacobian(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """``[row, out]`` and ``[row, out, in]`` of a function that treats the rows of ``x`` apart."""
    keep = torch.is_grad_enabled()
    with torch.enable_grad():
        x = x.view_as(x) if x.requires_grad else scratch(x)
        y = function(x)
        y = y if y.requires_grad else y + 0 * x.sum(-1, True)
        rows = [
            torch.autograd.grad(part.sum(), x, None, True, keep, materialize_grads=True)[0]
            for part in y.unbind(-1)
        ]
    return y if keep else y.detach(), torch.stack(rows, 1)


def log_normal_ratio(noise: Tensor, other: Tensor) -> Tensor:
    """``log N(noise; 0, I) − log N(other; 0, I)``, without subtracting two large sums."""
    return -0.5 * ((noise - other) * (noise + other)).sum(-1)


@dataclass(frozen=True)
class Law:
    """``state = transform(mean + factor · noise)``.

    Attributes:
        mean: ``[..., state]``.
        factor: ``[..., state]`` if diagonal, ``[..., state, noise]``, or None without noise.
        distribution: What this stands for, where that has a density.
        exact: Whether this is that distribution, or only a Gaussian likeness of it.
        given: If this was conditioned, its noise ``ε`` stands for ``given[0] + given[1] · ε``.
    """

    mean: Tensor
    factor: Tensor | None
    transform: Transform = field(default_factory=lambda: identity_transform)
    distribution: Distribution | None = None
    exact: bool = True
    given: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, distribution: Distribution, shape: torch.Size) -> Law:
        """For a distribution whose draws broadcast to ``shape``, ``[..., state]``."""
        distribution = base = unwrap(distribution)
        transform: Transform = identity_transform
        if isinstance(base, dist.TransformedDistribution) and all(
            part.bijective and part.domain.event_dim == 0 for part in base.transforms
        ):
            transform, base = ComposeTransform(base.transforms), unwrap(base.base_dist)
        if isinstance(base, dist.Normal):
            return cls(base.loc.expand(shape), base.scale.expand(shape), transform, distribution)
        if isinstance(distribution, dist.MultivariateNormal):
            factor = distribution.scale_tril.expand(*shape, shape[-1])
            return cls(distribution.loc.expand(shape), factor, distribution=distribution)
        transform = _unconstrain(distribution)
        try:
            mean, variance = moments(distribution)
        except NotImplementedError:
            mean, variance = transform(torch.zeros(shape)), torch.full(shape, torch.nan)
        centre = transform.inv(mean).nan_to_num(0, 0, 0)
        scale = variance.sqrt() * (-transform.log_abs_det_jacobian(centre, mean)).exp()
        scale = scale.nan_to_num(1, 1)
        return cls(centre.expand(shape), scale.expand(shape), transform, distribution, exact=False)

    @property
    def is_matrix(self) -> bool:
        return self.factor is not None and self.factor.dim() > self.mean.dim()

    @property
    def noise_size(self) -> int:
        return 0 if self.factor is None else self.factor.shape[-1]

    @property
    def matrix(self) -> Tensor:
        """The factor as ``[..., state, noise]``; without noise, one column of zeros."""
        if self.factor is None:
            return torch.zeros_like(self.mean).unsqueeze(-1)
        return self.factor if self.is_matrix else self.factor.diag_embed()

    def shift(self, noise: Tensor) -> Tensor:
        """How far ``noise`` moves the mean."""
        if self.factor is None:
            return torch.zeros_like(self.mean)
        return matvec(self.factor, noise) if self.is_matrix else self.factor * noise

    def at(self, noise: Tensor) -> Tensor:
        return self.transform(self.mean + self.shift(noise))

    def noise_for(self, shift: Tensor) -> Tensor:
        """The noise that comes nearest to moving the mean by ``shift``."""
        assert self.factor is not None
        if not self.is_matrix:
            silent = self.factor == 0
            return torch.where(silent, 0, shift / torch.where(silent, 1, self.factor))
        # Rows of equal size keep coordinates in small units from being lost in rounding.
        size = self.factor.detach().abs().amax(-1)
        size = torch.where(size == 0, 1, size)
        factor = self.factor / size.unsqueeze(-1)
        return solve_gram(factor.mT @ factor, matvec(factor.mT, shift / size))

    def log_density(self, state: Tensor) -> Tensor:
        """Of the distribution this stands for."""
        assert self.distribution is not None
        log_prob = self.distribution.log_prob(state)
        return log_prob if self.distribution.event_shape else log_prob.sum(-1)

    def log_density_at(self, noise: Tensor) -> Tensor:
        """Of ``self.at(noise)`` under this law itself. A matrix factor must be triangular."""
        assert self.factor is not None
        scale = self.factor.diagonal(dim1=-2, dim2=-1) if self.is_matrix else self.factor
        free = self.mean + self.shift(noise)
        stretch = self.transform.log_abs_det_jacobian(free, self.transform(free))
        return -(0.5 * noise**2 + LOG_ROOT_TWO_PI + scale.log() + stretch).sum(-1)


def _unconstrain(distribution: Distribution) -> Transform:
    support = distribution.support
    while isinstance(support, dist.constraints.independent):
        support = support.base_constraint
    if support is None or support.is_discrete or support.event_dim or not distribution.has_rsample:
        raise ValueError(
            f"A state cannot follow a {type(distribution).__name__}: initial and transition must "
            "be continuous and reparameterisable, with no constraint that ties coordinates "
            "together. Keep the state continuous, and put counts or classes in observe()."
        )
    return biject_to(support)
