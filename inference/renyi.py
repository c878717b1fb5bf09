"""The α-Rényi bound."""

import math

from torch import Tensor

from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal

from .loop import Noise, run_particles
from .objective import Objective, Schedule


def renyi_mean(log_weights: Tensor, alpha: float) -> Tensor:
    """``log mean exp((1 − α) log w) / (1 − α)`` over the last axis, with its limits at 1 and ∞."""
    if alpha == 1:
        return log_weights.mean(-1)
    if alpha == math.inf:
        return log_weights.amin(-1)
    peak = (log_weights.amax(-1) if alpha < 1 else log_weights.amin(-1)).detach()
    # expm1 and log1p keep the digits that dividing by a small 1 − α would magnify.
    excess = ((1 - alpha) * (log_weights - peak[..., None]).double()).expm1().mean(-1)
    return peak + (excess.log1p() / (1 - alpha)).to(peak.dtype)


class RenyiELBO(Objective):
    """``log mean_k w_k^(1 − α) / (1 − α)`` for each series, over independent paths ``k``.

    ``w`` is the likelihood times the complete prior-to-guide ratio (Yudin 2020, equation 29). It is
    a lower bound for every α, and its gradient is unbiased.

    Args:
        alpha: 0 is the importance-weighted bound and the tightest, 1 the ELBO, and ``math.inf`` the
            worst particle's log-weight.
        num_particles: Paths for each series.
        beta: See ``Objective``.
    """

    def __init__(
        self, alpha: float = 0.0, num_particles: int = 8, beta: float | Schedule = 1.0
    ) -> None:
        if not alpha >= 0:
            raise ValueError(
                f"alpha must be from 0 to math.inf, not {alpha}: below 0 there is no bound."
            )
        super().__init__(num_particles, beta)
        self.alpha = alpha

    def __repr__(self) -> str:
        return f"RenyiELBO(alpha={self.alpha:g}, num_particles={self.num_particles})"

    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        particles = run_particles(path, proposal, Noise.draw(path, self.num_particles))
        return renyi_mean(particles.log_weights(beta).sum(0), self.alpha)
