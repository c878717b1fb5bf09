"""Tilt a Gaussian step by a Gaussian potential ψ, in closed form."""

import torch
from torch import Tensor

from pyro_sde.laws import cholesky, log_normal_ratio, matvec, solve_lower
from pyro_sde.proposals import Tilted


def tilt(residual: Tensor, effect: Tensor, noise: Tensor) -> Tilted:
    """Draw ``ε ∝ N(ε; 0, I) ψ``, with ``log ψ = −½ |residual − effect · ε|²``.

    Args:
        residual: ``[..., k]``.
        effect: ``[..., k, noise]``, or ``[..., k]`` if diagonal.
        noise: ``[..., noise]``, standard normal.
    """
    if effect.dim() == residual.dim():
        root = (1 + effect**2).sqrt()
        drawn = (effect * residual / root + noise) / root
        explained = effect * drawn
    else:
        factor = cholesky(effect.mT @ effect + torch.eye(effect.shape[-1], dtype=effect.dtype))
        root = factor.diagonal(dim1=-2, dim2=-1)
        whitened = solve_lower(factor, matvec(effect.mT, residual)) + noise
        drawn = solve_lower(factor, whitened, transpose=True)
        explained = matvec(effect, drawn)
    log_ratio = log_normal_ratio(drawn, noise) - root.log().sum(-1)
    return Tilted(drawn, log_ratio, -0.5 * ((residual - explained) ** 2).sum(-1))
