"""Find the size of a model's state, so that a guide starts near the data in any units."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.engine import Tensors, eager
from pyro_sde.exact import exact_states
from pyro_sde.grid import grid_beyond
from pyro_sde.laws import matvec, unvalidated
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.sites import rows_at

from .latents import robust_location_scale
from .linearization import expand_likelihood
from .loop import Noise

_MAX_ROWS = 1000


class Calibration(NamedTuple):
    """States that explain single observations, in the space where the process is Gaussian."""

    series: Tensor  # [row]
    times: Tensor  # [row], positions in the data
    inputs: Tensors  # [row, ...], of the steps that end there
    states: Tensor  # [row, state]
    variance: Tensor  # [state], of a state given one observation


def _prior_spread(path: Path) -> tuple[Tensor, Tensor]:
    particles = max(1, 256 // len(path.data))
    first = path.start(Proposal(), Noise.draw(path, particles).initial).state
    grid = grid_beyond(path.starts, path.starts + 20 * path.dt, path.dt)
    with eager():  # too short to be worth compiling
        states = path.solve(first, path.draw_noise(particles, grid), grid=grid)["state"]
    states = states[..., : path.state_size]
    return robust_location_scale(path.dynamics.transform.inv(states.flatten(0, 2)))


def newton(log_likelihood: Callable[[Tensor], Tensor], point: Tensor) -> tuple[Tensor, Tensor]:
    """The mode and covariance of each row of ``point``, under a standard normal prior."""

    def cost(x: Tensor) -> Tensor:
        return 0.5 * (x**2).sum(-1) - log_likelihood(x)

    is_moving = torch.ones(len(point), dtype=torch.bool)  # so that no row depends on the others
    for _ in range(10):
        slope, curvature = expand_likelihood(log_likelihood, point)
        covariance = torch.linalg.pinv(curvature + torch.eye(point.shape[1]), hermitian=True).to(
            point
        )
        move = matvec(covariance, point - slope.to(point))
        options = torch.stack([point - share * move for share in (0, 1e-3, 0.03, 0.3, 1)])
        best = torch.stack([cost(option) for option in options]).nan_to_num(torch.inf).argmin(0)
        point = options[best * is_moving, torch.arange(len(point))]
        is_moving &= (
            (options[0] - point).abs() >= 0.1 * covariance.diagonal(0, -2, -1).sqrt()
        ).any(1)
        if not is_moving.any():
            break
    return point, covariance


@torch.no_grad()
def calibrate(path: Path) -> Calibration:
    """Fit a state to each of some observations, under a prior as wide as a short simulation."""
    centre, spread = _prior_spread(path)
    series, steps = path.grid.observed.nonzero(as_tuple=True)
    chosen = torch.linspace(0, len(series) - 1, min(len(series), _MAX_ROWS)).long()
    series, steps = series[chosen], steps[chosen]
    times = path.grid.row[series, steps]
    inputs = rows_at(path.inputs, series, steps)

    def fit(standard: Tensor) -> Tensor:
        return path.log_likelihood(
            path.dynamics.transform(centre + spread * standard), inputs, series, times
        )

    with unvalidated():
        standard, covariance = newton(fit, centre.new_zeros(len(series), path.state_size))
    variance = covariance.diagonal(0, -2, -1).median(0).values * spread**2
    states = centre + spread * standard
    if (exact := exact_states(path)) is not None:
        known = path.dynamics.transform.inv(exact[series, times])
        states = torch.where(known.isnan(), states, known)
        variance = torch.where(
            known.isnan().any(0), variance, states.var(0, False) + 1e-6 * variance
        )
    return Calibration(series, times, inputs, states, variance)
