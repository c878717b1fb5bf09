"""Find the size of a model's state, so that a guide starts near the data in any units."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.engine import eager
from pyro_sde.grid import grid_beyond
from pyro_sde.laws import unvalidated
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.sites import rows_at

from .latents import robust_location_scale
from .loop import Noise

_MAX_ROWS = 1000


class Calibration(NamedTuple):
    """States that explain single observations, in the space where the process is Gaussian."""

    series: Tensor  # [row]
    times: Tensor  # [row], positions in the data
    states: Tensor  # [row, state]
    variance: Tensor  # [state], of a state given one observation


def _prior_spread(path: Path) -> tuple[Tensor, Tensor]:
    particles = max(1, 256 // len(path.data))
    first = path.start(Proposal(), Noise.draw(path, particles).initial).state
    grid = grid_beyond(path.starts, path.starts + 20 * path.dt, path.dt)
    with eager():  # too short to be worth compiling
        states = path.solve(first, path.draw_noise(particles, grid), grid=grid)["state"]
    return robust_location_scale(path.dynamics.transform.inv(states.flatten(0, 2)))


def _newton(cost: Callable[[Tensor], Tensor], point: Tensor) -> tuple[Tensor, Tensor]:
    """Minimise ``cost`` ``[row]`` in each row of ``point``; also give the inverse Hessians."""
    for _ in range(10):
        with torch.enable_grad():
            x = point.clone().requires_grad_()
            [slope] = torch.autograd.grad(cost(x).sum(), x, create_graph=True)
            rows = [
                torch.autograd.grad(part.sum(), x, retain_graph=True)[0]
                for part in slope.unbind(-1)
            ]
        values, vectors = torch.linalg.eigh(torch.stack(rows, -1).nan_to_num(0, 0, 0).double())
        # The prior alone has curvature 1, so less than that comes from a likelihood's wiggles.
        covariance = (vectors / values.clamp(min=1)[:, None] @ vectors.mT).to(point.dtype)
        move = (covariance @ slope.detach().nan_to_num(0, 0, 0)[..., None])[..., 0]
        options = torch.stack([point - share * move for share in (0, 1e-3, 0.03, 0.3, 1)])
        best = torch.stack([cost(option) for option in options]).nan_to_num(torch.inf).argmin(0)
        point = options[best, torch.arange(len(point))]
        if ((options[0] - point).abs() < 0.1 * covariance.diagonal(0, -2, -1).sqrt()).all():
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

    def cost(standard: Tensor) -> Tensor:
        z = path.dynamics.transform(centre + spread * standard)
        fits = [
            e.log_likelihood(e.distribution(z, inputs), e.values[series, times])
            for e in path.emissions
        ]
        return 0.5 * (standard**2).sum(-1) - sum(fits)

    with unvalidated():
        standard, covariance = _newton(cost, centre.new_zeros(len(series), path.state_size))
    variance = covariance.diagonal(0, -2, -1).median(0).values * spread**2
    return Calibration(series, times, centre + spread * standard, variance)
