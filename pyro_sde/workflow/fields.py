"""Evaluate a fitted drift or diffusion."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyro_sde.arrays import as_numbers
from pyro_sde.dynamics import Diffusion
from pyro_sde.engine import Tensors
from pyro_sde.inference.joint import Program, trace_guide, trace_model
from pyro_sde.laws import Law, unvalidated
from pyro_sde.paths import Path
from pyro_sde.series import TimeSeries
from pyro_sde.sites import rows_at

Field = Callable[[Diffusion, Tensor, Tensors], Tensor]


def diffusion_matrix(dynamics: Diffusion, z: Tensor, step: Tensors) -> Tensor:
    return Law(z, dynamics.scale(z, step)).matrix


def _evaluate(found: Path, function: Field, z: Any, t: float, series: int) -> Tensor:
    assert isinstance(found.dynamics, Diffusion)
    states = as_numbers(z, "z").to(found.dtype)
    states = states[:, None] if states.dim() == 1 == found.state_size else torch.atleast_2d(states)
    if states.shape[1:] != (found.state_size,):
        raise ValueError(f"z must be [point, {found.state_size}], not {list(states.shape)}.")
    step = (found.grid.times[series] < t).sum().clamp(max=found.grid.dt.shape[1] - 1)
    inputs = rows_at(found.inputs, torch.full((len(states),), series), step.expand(len(states)))
    with unvalidated():
        return function(found.dynamics, states, inputs | {"t": torch.full_like(inputs["t"], t)})


@torch.no_grad()
def draw_field(
    model: Program,
    guide: Program,
    data: TimeSeries,
    function: Field,
    z: Any,
    t: float,
    name: str | None,
    series: int,
) -> Tensor:
    """``[point, ...]``, under one draw of the guide's sites."""
    values = []

    def visit(path: Path) -> None:
        if name in (None, path.name) and not path.is_discrete:
            values.append(_evaluate(path, function, z, t, series))

    trace_model(model, trace_guide(guide, data)[0], visit, data)
    if len(values) != 1:
        raise ValueError(f"path={name!r} must name one SDE of the model.")
    return values[0]
