"""States that explain single observations, so that a guide starts near the data in any units."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.engine import Tensors, eager
from pyro_sde.exact import exact_states
from pyro_sde.grid import grid_beyond
from pyro_sde.laws import jacobian, matvec, unvalidated
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.sites import rows_at

from .latents import robust_location_scale
from .linearization import expand_likelihood, in_pieces
from .loop import Noise

_MAX_ROWS = 1000
_LOST = 30.0  # the log-likelihood's slope, in units of a step's noise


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
        # Where the cost is not convex, a move can be too long by any factor.
        shares = (
            0,
            1e-3,
            0.03,
            0.3,
            1,
            *(x / move.norm(dim=1, keepdim=True).clamp(min=x) for x in (2, 10)),
        )
        options = torch.stack([point - share * move for share in shares])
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


def towards_data(path: Path, means: Tensor) -> Tensor:
    """``[series, step, state]``, moved by one step's noise where an observation pulls hard.

    A filter has lost its series there, and the likelihood's expansion so far off would mislead.
    """
    transform = path.dynamics.transform

    def move(series: Tensor, steps: Tensor) -> tuple[Tensor]:
        x, inputs = means[series, steps], rows_at(path.inputs, series, steps)
        times = path.grid.row[series, steps]
        at_start = path.initial_law.matrix[series] * (inputs["dt"] == 0)[..., None]
        factor = torch.cat(
            [path.dynamics.law(transform(x), inputs).matrix, at_start], -1
        ).nan_to_num(0, 0, 0)

        def fit(rows: Tensor | slice, noise: Tensor) -> Tensor:
            z = transform(x[rows] + matvec(factor[rows], noise))
            given = {key: part[rows] for key, part in inputs.items()}
            return path.log_likelihood(z, given, series[rows], times[rows])

        noise = torch.zeros_like(factor[:, 0])
        pull = jacobian(lambda noise: fit(slice(None), noise)[:, None], noise)[1][:, 0]
        if (is_lost := pull.norm(dim=-1) > _LOST).any():
            noise[is_lost] = newton(partial(fit, is_lost), noise[is_lost])[0]
        return (x + matvec(factor, noise),)

    observed = path.grid.observed.nonzero(as_tuple=True)
    with unvalidated():
        return means.index_put(observed, in_pieces(move, *observed)[0])
