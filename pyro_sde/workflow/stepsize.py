"""Choose the solver's step, and check it by halving."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyro_sde.inference.calibration import calibrate
from pyro_sde.inference.joint import Program, trace_guide, trace_model
from pyro_sde.inference.latents import setting
from pyro_sde.laws import matvec
from pyro_sde.paths import Path
from pyro_sde.series import TimeSeries

from .laplace import Laplace, inverse_root
from .likelihood import parts
from .ownership import seeded

TOLERANCE = 0.1  # posterior standard deviations
MAX_STEPS = 400_000  # over all series, up to which a step is refined unasked
_MAX_PARAMETERS = 20


def refined(data: TimeSeries, factor: int) -> TimeSeries:
    return data.replace(scales=data.scales._replace(refinement=data.scales.refinement * factor))


def factor_for(excess: float | Tensor, most: float) -> int:
    """The power of two that removes a first-order ``excess``, within ``most``."""
    wanted = math.ceil(math.log2(min(max(float(excess), 1), 2**30)))
    return 2 ** max(0, min(wanted, math.floor(math.log2(max(most, 1)))))


def stiffness(path: Path) -> float:
    """The drift's fastest rate, near the data, times the step."""
    found = calibrate(path)
    return float(path.stiffness(path.dynamics.transform(found.states), found.inputs).quantile(0.9))


@torch.no_grad()
def stiffness_at(model: Program, guide: Program, data: TimeSeries, points: list[Tensor]) -> float:
    """The greatest ``stiffness`` of a path with noise, over some values of the global sites."""
    found = [0.0]
    for point in points:
        with setting(parts(guide)[0], pinned=point):
            joint = trace_model(model, trace_guide(guide, data)[0], stiffness, data)
        found += [value for path, value in joint.paths if path.dynamics.noise_size]
    return max(found)


def step_error(
    model: Program, guide: Program, data: TimeSeries, parameters: Sequence[Tensor]
) -> float:
    """How far the solver's step moves the answer, in posterior standard deviations.

    Halving the step changes the gradient, and a Newton step turns that into a shift, which is half
    of a first-order error. A model with no parameters, or with a network's many, is judged by its
    log evidence, in units of 2 nats.
    """
    gaussians = [x for x in parts(guide) if x is not None]
    parameters = parameters if sum(x.numel() for x in parameters) <= _MAX_PARAMETERS else []
    shared = parts(guide)[0]
    point = None if shared is None else shared.loc.detach().clone().requires_grad_()
    leaves = [point if x is shared and point is not None else x.loc for x in gaussians] + list(
        parameters
    )
    if data.scales.method == "midpoint":
        # That step allows for the drift's curvature across the noise. The most likely path has no
        # such spread, and would take the allowance for an error.
        data = data.replace(scales=data.scales._replace(method="tangent"))
    halved, seed = refined(data, 2), int(torch.randint(2**31, ()))

    def measure(data: TimeSeries) -> list[Tensor]:
        with seeded(seed), setting(shared, pinned=point):
            if not leaves:
                return [torch.tensor([Laplace().loss(model, guide, data) / 2])]
            loss = Laplace().differentiable_loss(model, guide, data)
        if not loss.requires_grad:
            return [torch.zeros_like(x) for x in leaves]
        return list(torch.autograd.grad(loss, leaves, materialize_grads=True))

    def in_deviations(root: Tensor, gradient: Tensor) -> Tensor:
        return (matvec(root, matvec(root.mT, gradient)) / root.norm(dim=-1)).flatten()

    roots = [x.moments()[1].detach() for x in gaussians]
    # The first passes also bring the linearisation close to its fixed point.
    for _ in range(2):
        changes = [a - b for a, b in zip(measure(data), measure(halved), strict=True)]
    if not leaves:
        return 2 * abs(float(changes[0]))
    if parameters:
        roots.append(_laplace_root(lambda: _flat(measure(data)[len(gaussians) :]), parameters))
        changes = [*changes[: len(gaussians)], _flat(changes[len(gaussians) :])]
    shifts = torch.cat(list(map(in_deviations, roots, changes)))
    return 2 * float(shifts.abs().max().nan_to_num(torch.inf))


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in tensors])


def _laplace_root(gradient: Callable[[], Tensor], parameters: Sequence[Tensor]) -> Tensor:
    """A factor of the inverse Hessian, from differences of the gradient."""
    centre, columns = gradient(), []
    for cell in (cell for x in parameters for cell in x.data.view(-1, 1)):
        before, move = cell.clone(), 0.01 * max(1.0, abs(float(cell)))
        cell += move
        try:
            columns.append((gradient() - centre) / move)
        finally:
            cell.copy_(before)
    return inverse_root(torch.stack(columns))
