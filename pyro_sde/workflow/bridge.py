"""Read solved paths at any times: past their grid by solving on, inside a step by a bridge."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.grid import TOLERANCE, Grid, check_whole_steps, grid_beyond, take
from pyro_sde.laws import unvalidated
from pyro_sde.paths import Path
from pyro_sde.sites import rows_at

_ROWS_AT_ONCE = 30_000  # so that a decoder's activations stay small


class Solved(NamedTuple):
    """Whole paths on a grid."""

    first: Tensor  # [series, draw, state]
    states: Tensor  # [step, series, draw, state]
    noise: Tensor  # [step, series, draw, noise]


def _extend(path: Path, solved: Solved, stops: Tensor) -> tuple[Grid, Solved]:
    """Go on under the model alone. Steps keep their length, whichever times were asked for."""
    grid = path.grid
    if (stops <= grid.times[:, -1] + TOLERANCE * path.dt).all():
        return grid, solved
    more = grid_beyond(grid.times[:, -1], stops, path.dt)
    draws = path.solve(solved.states[-1], path.draw_noise(solved.first.shape[1], more), grid=more)
    joined = grid.followed_by(more)
    states, noise = (
        torch.cat([solved.states, draws["state"]]),
        torch.cat([solved.noise, draws["noise"]]),
    )
    return joined, Solved(solved.first, states, noise)


def _brownian_bridge(fraction: Tensor, step: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Standard bridges, one for each step, at sorted ``fraction``s ``[series, time]`` below 1.

    A bridge is ``(1 − θ) B(θ / (1 − θ))`` for a Brownian motion ``B``. Gives ``[series, time,
    *shape]``.
    """
    clock = fraction / (1 - fraction)
    opens = step.diff(prepend=step[:, :1] - 1) != 0
    elapsed = torch.where(opens, clock, clock.diff(prepend=clock[:, :1])).clamp(min=0)
    increments = elapsed.sqrt()[..., None, None] * torch.randn(*fraction.shape, *shape)
    total = increments.cumsum(1)
    opening = (opens * torch.arange(step.shape[1])).cummax(1).values
    return (1 - fraction)[..., None, None] * (total - take(total - increments, opening))


def read_at(path: Path, solved: Solved, times: Tensor) -> Tensors:
    """The path and a draw of each emission at sorted ``times`` ``[series, time]``.

    Each is ``[series, draw, time, state | channel]``, with NaN before the series starts.
    """
    times = times.contiguous()
    started = times >= path.starts[:, None] - TOLERANCE * path.dt
    if path.is_discrete:
        check_whole_steps((times - path.starts[:, None])[started], path.dt)
    grid, solved = _extend(path, solved, times[:, -1])
    slack = (10 if path.is_discrete else 1) * TOLERANCE * path.dt
    step = torch.searchsorted(grid.times, times - slack).clamp(max=grid.dt.shape[1] - 1)
    # The second of a repeated time is the data's second row at that time, and so on.
    repeat = torch.arange(times.shape[1]) - torch.searchsorted(times, times)
    rows_so_far = (grid.row >= 0).cumsum(1)
    later = torch.searchsorted(rows_so_far, rows_so_far.gather(1, step) + repeat).clamp(
        max=grid.dt.shape[1] - 1
    )
    step = torch.where(
        (repeat > 0) & (grid.times.gather(1, later) <= times + slack), later.maximum(step), step
    )
    early, dt = grid.times.gather(1, step) - times, grid.dt.gather(1, step)
    inside = started & (early > slack) & (dt > 0)
    draws = solved.first.shape[1]
    z = take(solved.states.transpose(0, 1), step)  # [series, time, draw, state]
    all_inputs = path.inputs_on(grid)

    def inputs_at(chosen: Tensor) -> Tensors:
        found = rows_at(all_inputs, chosen.nonzero()[:, 0], step[chosen])
        for key in [key for key in found if key.startswith("end.")]:  # not reached inside a step
            found[key] = torch.where(
                _column(inside[chosen], found[key]), found[key[4:]], found[key]
            )
        found["end.t"] = times[chosen][:, None].to(path.dtype)
        return found

    def for_each_draw(inputs: Tensors) -> Tensors:
        return {key: x.repeat_interleave(draws, 0) for key, x in inputs.items()}

    if inside.any():
        fraction = torch.where(inside, 1 - early / dt, 0).clamp(min=1e-12)
        whole = take(solved.noise.transpose(0, 1), step)
        partial = fraction[..., None, None] * whole + _brownian_bridge(
            fraction, step, whole.shape[2:]
        )
        noise = (partial / fraction.sqrt()[..., None, None])[inside].flatten(0, 1).to(path.dtype)
        before = take(torch.cat([solved.first[None], solved.states]).transpose(0, 1), step)
        length = (fraction * dt)[inside][:, None].to(path.dtype)
        inputs = for_each_draw(inputs_at(inside) | {"dt": length, "root_dt": length.sqrt()})
        with unvalidated():
            law = path.dynamics.law(before[inside].flatten(0, 1), inputs)
        z[inside] = law.at(noise).unflatten(0, (-1, draws))

    z[~started] = torch.nan
    found, inputs, known = {path.name: z[..., : path.state_size]}, inputs_at(started), z[started]
    size = max(1, _ROWS_AT_ONCE // draws)
    for emission in path.emissions:
        drawn = z.new_empty(len(known), draws, len(emission.channels))
        for piece in (slice(i, i + size) for i in range(0, len(known), size)):
            given = for_each_draw({key: x[piece] for key, x in inputs.items()})
            drawn[piece] = emission.sample(known[piece].flatten(0, 1), given).unflatten(
                0, (-1, draws)
            )
        found[emission.name] = z.new_full((*z.shape[:3], len(emission.channels)), torch.nan)
        found[emission.name][started] = drawn
    return {name: x.transpose(1, 2) for name, x in found.items()}


def _column(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1))
