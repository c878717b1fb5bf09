"""Coordinates that are observed without noise. The step that ends there is made to hit them."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .laws import LOG_ROOT_TWO_PI, Law, cholesky, matvec, solve_lower
from .proposals import Tilt, Tilted, apply_tilt

if TYPE_CHECKING:
    from .paths import Path


class Targets(NamedTuple):
    """States, with NaN in the coordinates that are free."""

    start: Tensor  # [series, state]
    steps: Tensor  # [series, step, state]; only steps that take time have any


def pinned(tilt: Tilt | None, target: Tensor) -> Tilt:
    """Condition the noise on reaching ``target`` ``[..., state]``, and only then apply ``tilt``.

    The weight gains the density of the target.
    """

    def draw(law: Law, noise: Tensor) -> Tilted:
        assert law.factor is not None
        fixed = ~target.isnan()
        reached = torch.where(fixed, target, law.transform(law.mean).detach())
        free = law.transform.inv(reached)
        gap = torch.where(fixed, free - law.mean, 0)
        if law.is_matrix:
            rows = law.factor * fixed.unsqueeze(-1)
            root = cholesky(rows @ rows.mT + (~fixed).to(gap).diag_embed())
            basis = torch.linalg.solve_triangular(root, rows, upper=False)
            white, pivots = solve_lower(root, gap), root.diagonal(dim1=-2, dim2=-1)
            keep = torch.eye(law.noise_size, dtype=gap.dtype) - basis.mT @ basis
            forced, factor = matvec(basis.mT, white), law.factor @ keep * ~fixed.unsqueeze(-1)
        else:
            pivots = torch.where(fixed, law.factor.abs(), 1)
            white = forced = gap / torch.where(fixed, law.factor, 1)
            keep, factor = (~fixed).to(gap).diag_embed(), law.factor * ~fixed
        given = replace(law, mean=law.mean + law.shift(forced), factor=factor, given=(forced, keep))
        found = apply_tilt(tilt, given, noise)
        stretch = law.transform.log_abs_det_jacobian(free, reached)
        cost = torch.where(fixed, white**2 / 2 + pivots.log() + LOG_ROOT_TWO_PI + stretch, 0)
        return found._replace(
            noise=forced + matvec(keep, found.noise), log_ratio=found.log_ratio - cost.sum(-1)
        )

    return draw


def exact_states(path: "Path") -> Tensor | None:
    """``[series, time, state]``: what the exact emissions say, and NaN elsewhere."""
    if not (exact := [e for e in path.emissions if e.coordinates is not None]):
        return None
    states = torch.full((*path.data.times.shape, path.state_size), torch.nan, dtype=path.dtype)
    coordinates = [i for emission in exact for i in emission.coordinates or ()]
    if len(set(coordinates)) < len(coordinates):
        raise ValueError(f"Two channels observe one coordinate of {path.name!r} exactly; keep one.")
    states[..., coordinates] = torch.cat([emission.values for emission in exact], -1)
    return states


def targets(path: "Path") -> Targets | None:
    if (states := exact_states(path)) is None:
        return None
    grid, seen = path.grid, ~states.isnan()
    _check_noisy(path, seen.flatten(0, 1).any(0))
    # Rows of one time share a state: that of the last step that took time, or the start.
    moved = ((grid.dt > 0) * torch.arange(1, grid.dt.shape[1] + 1)).cummax(1).values
    index, values = moved[..., None].expand(-1, -1, path.state_size), grid.spread(states)
    nodes = values.new_full((len(values), values.shape[1] + 1, path.state_size), -torch.inf)
    nodes = nodes.scatter_reduce(1, index, values.nan_to_num(-torch.inf), "amax")
    nodes = nodes.masked_fill(nodes.isinf(), torch.nan)

    def refuse(wrong: Tensor, problem: str) -> None:
        if (wrong := wrong & ~values.isnan()).any():
            i, j, k = wrong.nonzero()[0].tolist()
            raise ValueError(
                f"Series {path.data.ids[i]!r} has the exact value {values[i, j, k]:g} at time "
                f"{path.data.show(grid.times[i, j])}, {problem}, or allow measurement noise."
            )

    refuse(nodes.gather(1, index) != values, "and another one too. Keep one of them")
    transform = path.dynamics.transform
    is_possible = torch.isclose(transform(transform.inv(values)), values, 1e-3, 0)
    refuse(~is_possible & (values <= 0), "which its process cannot reach. Mark it missing")
    if path.initial is None:
        is_known = torch.isclose(values, path.initial_law.mean[:, None])
        refuse((index == 0) & ~is_known, "but a known initial state that differs. Correct that")
    return Targets(nodes[:, 0], nodes[:, 1:])


def _check_noisy(path: "Path", coordinates: Tensor) -> None:
    if not path.has_noise_in(coordinates):
        raise ValueError(
            f"A coordinate of {path.name!r} that is observed exactly needs noise of its own, or no "
            "step could hit its values. Give it diffusion, or allow measurement noise."
        )
