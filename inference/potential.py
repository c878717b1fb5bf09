"""Tilt a Gaussian step by a Gaussian potential ψ, in closed form."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.inputs import for_scan
from pyro_sde.laws import Law, cholesky, log_normal_ratio, matvec, solve_lower
from pyro_sde.proposals import GUIDE, Proposal, Tilt, Tilted, guide_inputs


class Conditional:
    """``q(ε) ∝ N(ε; 0, I) ψ``, with ``log ψ = level + pull · ε − ½ ε · precision · ε``.

    Args:
        precision: ``[..., noise, noise]``, or ``[..., noise]`` if diagonal.
        pull: ``[..., noise]``.
        level: ``[...]``, or None if ψ is not to twist resampling.
    """

    def __init__(self, precision: Tensor, pull: Tensor, level: Tensor | None = None) -> None:
        self.precision, self.pull, self.level = precision, pull, level
        self.is_diagonal = precision.dim() == pull.dim()
        if self.is_diagonal:
            self.root = (1 + precision).sqrt()
        else:
            self.root = cholesky(precision + torch.eye(pull.shape[-1], dtype=pull.dtype))
        self.white_mean = self.solve(pull)

    @classmethod
    def of_residual(cls, residual: Tensor, effect: Tensor) -> "Conditional":
        """For ``log ψ = −½ |residual − effect · ε|²``; ``effect`` is a matrix or a diagonal."""
        level = -0.5 * (residual**2).sum(-1)
        if effect.dim() == residual.dim():
            return cls(effect**2, effect * residual, level)
        return cls(effect.mT @ effect, matvec(effect.mT, residual), level)

    def solve(self, vector: Tensor, transpose: bool = False) -> Tensor:
        return vector / self.root if self.is_diagonal else solve_lower(self.root, vector, transpose)

    def at(self, noise: Tensor) -> Tensor:
        return self.solve(self.white_mean + noise, transpose=True)

    def weigh(self, drawn: Tensor, noise: Tensor | None = None) -> Tilted:
        """``noise``, if known, is what ``at`` made ``drawn`` from."""
        times = torch.mul if self.is_diagonal else matvec
        if noise is None:
            noise = times(self.root if self.is_diagonal else self.root.mT, drawn) - self.white_mean
        pivots = self.root if self.is_diagonal else self.root.diagonal(dim1=-2, dim2=-1)
        log_ratio = log_normal_ratio(drawn, noise) - pivots.log().sum(-1)
        if self.level is None:
            return Tilted(drawn, log_ratio, None)
        slope = self.pull - 0.5 * times(self.precision, drawn)
        return Tilted(drawn, log_ratio, self.level + (slope * drawn).sum(-1))


class PotentialProposal(Proposal, ABC):
    """A proposal that is a function of some tensors, and holds no parameters of its own.

    Args:
        start: The start's potential, ``[series, ...]``.
        steps: Each step's potential, ``[series, step, ...]``.

    Attributes:
        detaches_density: Whether gradients reach the potentials only through the draws.
    """

    def __init__(self, start: Tensors, steps: Tensors) -> None:
        super().__init__(inputs={GUIDE + key: for_scan(x) for key, x in steps.items()})
        self.start, self.detaches_density = start, False

    @abstractmethod
    def condition_start(self, potential: Tensors, law: Law) -> Conditional: ...

    @abstractmethod
    def condition_step(self, potential: Tensors, law: Law, z: Tensor) -> Conditional: ...

    def initial_tilt(self) -> Tilt:
        return self._tilt(self.start, self.condition_start)

    def tilt(self, z: Tensor, step: Tensors) -> Tilt:
        return self._tilt(guide_inputs(step), lambda found, law: self.condition_step(found, law, z))

    def _tilt(self, potential: Tensors, condition: Callable[[Tensors, Law], Conditional]) -> Tilt:
        def draw(law: Law, noise: Tensor) -> Tilted:
            conditional = condition(potential, law)
            if not self.detaches_density:
                return conditional.weigh(conditional.at(noise), noise)
            frozen = condition({key: x.detach() for key, x in potential.items()}, law)
            return frozen.weigh(conditional.at(noise))

        return draw
