"""What a model's functions give at a few points, by which a saved fit knows its own model."""

import torch
from pyro import poutine
from torch import Tensor

from pyro_sde.engine import Tensors
from pyro_sde.inference.joint import Program, get_trace, ordinary_sites
from pyro_sde.laws import unvalidated
from pyro_sde.paths import Path
from pyro_sde.primitives import Defer
from pyro_sde.series import TimeSeries
from pyro_sde.sites import rows_at

_ROWS = 32


def _some(flags: Tensor) -> tuple[Tensor, ...]:
    found = flags.nonzero()
    return found[torch.linspace(0, len(found) - 1, min(len(found), _ROWS)).long()].unbind(1)


@torch.no_grad()
def evaluate(model: Program, data: TimeSeries, points: Tensors) -> Tensors:
    """By a description of each part. ``points`` has the sites' values, and gains some states."""
    found: Tensors = {}

    def visit(path: Path) -> None:
        near = points.setdefault(path.name, path.dynamics.probe.z)
        if near.shape[1:] != (path.state_size,):
            raise ValueError(f"its state has {path.state_size} coordinates")

        def record(part: str, value: Tensor) -> None:
            found[f"the {part} of {path.name!r}"] = value

        def states(count: int) -> Tensor:
            return near[torch.arange(count) % len(near)]

        record("initial state", path.initial_law.at(torch.ones_like(near[0]))[:_ROWS])
        record("solver grid", path.grid.dt.sum(1) / (path.grid.dt > 0).sum(1).clamp(min=1))
        series, steps = _some(path.grid.dt > 0)
        z, inputs = states(len(series)), rows_at(path.inputs, series, steps)
        if len(z):
            law = path.dynamics.flow(z, inputs)
            record("drift", law.mean - law.transform.inv(z))
            record("diffusion", law.matrix)
        if path.events and (jumps := path.inputs["jumps"][:, :, 0, 0].T).any():
            inputs = rows_at(path.inputs, *_some(jumps))
            record("jump", path.dynamics.jumped(states(len(inputs["t"])), inputs))
        series, steps = _some(path.grid.observed)
        inputs, rows = rows_at(path.inputs, series, steps), path.grid.row[series, steps]
        record("emissions", path.log_likelihood(states(len(series)), inputs, series, rows))

    with unvalidated(), Defer(visit), _Given(points):
        trace = get_trace(model, data)
    for name, site in ordinary_sites(trace).items():
        if not site["is_observed"]:
            found[f"the prior of {name!r}"] = site["fn"].log_prob(site["value"])
    return found


class _Given(poutine.messenger.Messenger):
    def __init__(self, points: Tensors) -> None:
        super().__init__()
        self.points = points

    def _pyro_sample(self, msg: dict) -> None:
        if not msg["is_observed"] and not poutine.util.site_is_subsample(msg):
            msg["value"] = self.points.get(msg["name"])


def difference(saved: Tensors, found: Tensors, points: Tensors) -> str | None:
    """The first part that differs by more than rounding."""
    for name in [*saved, *found]:
        if name not in saved or name not in found or saved[name].shape != found[name].shape:
            return name
        size = float(saved[name].nan_to_num(0, 0, 0).abs().max())
        # A drift is a difference of two states, and has their rounding.
        states = points[name.split("'")[1]] if name.startswith("the drift") else torch.zeros(1)
        slack = 1e-4 * size + 4 * torch.finfo(states.dtype).eps * float(states.abs().max())
        if not torch.allclose(found[name].to(saved[name]), saved[name], 1e-3, slack, True):
            return name
    return None
