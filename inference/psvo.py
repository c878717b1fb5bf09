"""The particle smoothing variational objective."""

import math

import torch
from torch import Tensor

from pyro_sde.engine import (
    Tensors,
    captured_by,
    ensemble_max,
    ensemble_search,
    ensemble_sum,
    ensemble_take,
    scan,
)
from pyro_sde.inputs import for_scan
from pyro_sde.laws import Law, cholesky, matvec, solve_lower, unvalidated
from pyro_sde.parameters import is_network, leaves, zero_with_gradient
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.sites import rows_at

from .fivo import LINEAGES, Resampling
from .linearization import Linearization, Reference
from .linearized_guide import best_lineage, check_no_memory
from .loop import Particles
from .objective import Objective, Schedule
from .potential import Conditional
from .renyi import renyi_mean


class PSVO(Objective):
    """Backward simulation through a particle filter (Moretti et al. 2020).

    ``log mean_k p(z^k, x) / Π_t (M ω r)``. At each solver step, each path draws ``M`` candidates
    from a reverse proposal ``r``, and picks one with probability ``ω``, which weighs it by the
    filter's particles, the emission and the step that follows. ``r`` is the Kalman filter times
    the transition, of the model linearised along the filter's best path. This is a lower bound. It
    needs a diffusion of full rank.

    The gradient holds the choices and ``ω`` fixed. That is biased in general, but exact for a
    linear Gaussian model, whereas a gradient through ``ω`` inflates the diffusion. Where the
    dynamics are a network, it holds ``r`` fixed too, since the gradient of a linearisation is then
    erratic. The guide is trained on its filter's own bound.

    Args:
        num_particles: Of the forward filter, and paths for each series.
        num_candidates: ``M``.
        beta: See ``Objective``.
    """

    def __init__(
        self, num_particles: int = 16, num_candidates: int = 4, beta: float | Schedule = 1.0
    ) -> None:
        super().__init__(num_particles, beta)
        if not isinstance(num_candidates, int) or num_candidates < 1:
            raise ValueError(
                f"num_candidates must be a whole number from 1 up, not {num_candidates}."
            )
        self.num_candidates = num_candidates

    def __repr__(self) -> str:
        return f"PSVO(num_particles={self.num_particles}, num_candidates={self.num_candidates})"

    def bound(self, path: Path, proposal: Proposal, beta: float) -> Tensor:
        check_no_memory(path)
        _check_full_rank(path)
        path.check_can_keep(self.num_particles, 8 * (path.state_size**2 + self.num_candidates))
        resampling = Resampling(path, self.num_particles)
        forward = resampling.run(proposal, (*LINEAGES, "log_weight"))
        reference = best_lineage(resampling, forward)
        with unvalidated():
            with torch.set_grad_enabled(torch.is_grad_enabled() and not _is_neural(path)):
                inputs = _reverse_proposal(path, reference)
            inputs |= _predictions(path, forward)
            paths, size = self.num_particles, self.num_candidates
            bound = renyi_mean(_simulate_backwards(path, inputs, paths, size, beta), 0)
        return bound + _only_for_guide(resampling.log_evidence(forward).mean(), bound)


def _only_for_guide(filtered: Tensor, bound: Tensor) -> Tensor | float:
    """Zero, with the gradient of ``filtered`` for the parameters that ``bound`` does not have."""
    shared = set(map(id, leaves(bound)))
    if not (own := [x for x in leaves(filtered) if id(x) not in shared]):
        return 0.0
    gradients = torch.autograd.grad(filtered, own, retain_graph=True, materialize_grads=True)
    return zero_with_gradient(gradients, own)


def _check_full_rank(path: Path) -> None:
    if any(emission.coordinates is not None for emission in path.emissions):
        raise ValueError(
            "PSVO needs measurement noise, since its candidates must have a density in every "
            "direction. Use FIVO for exact observations."
        )
    if not path.has_noise_in():
        raise ValueError(
            f"PSVO needs noise in every direction of {path.name!r}, or no candidate could lead to "
            "the state after it. Use FIVO for a zero or rank-deficient diffusion."
        )


def _is_neural(path: Path) -> bool:
    first = torch.zeros(1, dtype=torch.int64)
    rows = rows_at(path.inputs, first, first)
    state = path.initial_law.mean[:1].detach()
    read = captured_by(lambda z: path.dynamics.law(z, rows), state)
    return is_network([x for x in read if x.requires_grad])


def _square_root(factor: Tensor, moves: Tensor) -> Tensor:
    """A triangular factor with the same covariance, or the identity where nothing ``moves``."""
    identity = torch.eye(factor.shape[-2], dtype=factor.dtype)
    return cholesky(torch.where(moves[..., None], factor @ factor.mT, identity))


def _log_normal(offset: Tensor, root: Tensor) -> Tensor:
    white = solve_lower(root, offset)
    return Law(white, root).log_density_at(white)


def _pad(per_step: Tensor, at_start: bool, fill: float = 0) -> Tensor:
    """From ``[step, ...]`` to nodes, which are the start and the end of each step."""
    extra = torch.full_like(per_step[:1], fill)
    return torch.cat([extra, per_step] if at_start else [per_step, extra])


def _reverse_proposal(path: Path, around: Reference) -> Tensors:
    """At each node, the Kalman filter's Gaussian and the linearised step that follows."""
    linear = Linearization.of(path, around)
    (mean, root), steps, moves = linear.look_back(), linear.steps, (path.grid.dt > 0)[..., None]
    reference = torch.cat([linear.first[:, None], linear.reference.states], 1)
    noise = _square_root(steps["factor"], moves)
    whiten = moves[..., None] * torch.linalg.solve_triangular(
        noise, torch.eye(path.state_size).to(noise), upper=False
    )
    following = {
        "whiten": whiten,
        "expected": reference[:, 1:]
        + steps["offset"]
        + matvec(steps["gain"], (mean - reference)[:, :-1]),
        "effect": whiten @ steps["gain"] @ root[:, :-1],
    }
    found = {key: _pad(for_scan(x), at_start=False) for key, x in following.items()}
    found |= {"mean": for_scan(mean), "root": for_scan(root)}
    found["log_scale"] = for_scan(
        torch.linalg.slogdet(root + 1e-150 * torch.eye(path.state_size).to(root))[1]
    )
    return {key: x.to(path.dtype) for key, x in found.items()}


@torch.no_grad()
def _predictions(path: Path, found: Particles) -> Tensors:
    """At each node, the filter's prediction of it: a Gaussian for each particle, and its weight."""
    before = torch.cat([found.start.state[None], found.steps["state"][:-1]])
    log_weights = torch.cat([found.start.log_ratio[None], found.steps["log_weight"][:-1]])
    shape = before.shape[:3]
    rows = {key: x.expand(*shape, *x.shape[3:]).flatten(0, 2) for key, x in path.inputs.items()}
    law = path.dynamics.law(before.flatten(0, 2), rows)
    mixture = {
        "centres": law.mean.unflatten(0, shape),
        "roots": _square_root(law.matrix, rows["dt"] > 0).unflatten(0, shape),
        "log_weights": log_weights.log_softmax(-1),
    }
    return {key: torch.cat([x[:1], x]).unsqueeze(2) for key, x in mixture.items()}


def _simulate_backwards(path: Path, inputs: Tensors, paths: int, size: int, beta: float) -> Tensor:
    """``[series, path]``. The ``size`` candidates of a path are one ensemble."""
    grid, transform, series = path.grid, path.dynamics.transform, len(path.data)
    nodes, moves = grid.dt.shape[1] + 1, for_scan(grid.dt > 0)
    for key, x in path.inputs.items():
        inputs["into." + key] = x if len(x) == 1 < nodes - 1 else torch.cat([x[:1], x])
        inputs["next." + key] = x if len(x) == 1 < nodes - 1 else torch.cat([x, x[-1:]])
    for emission in path.emissions:
        values = for_scan(grid.spread(emission.cells))
        inputs["values." + emission.name] = _pad(values, at_start=True, fill=torch.nan)
    inputs |= {
        "entered": _pad(moves, at_start=True),
        "leaves": _pad(moves, at_start=False),
        # A node that no time separates from the next one has that one's state.
        "draws": _pad(moves, at_start=False, fill=1),
        "known": (_pad(moves, at_start=True).cumsum(0) == 0) & (path.initial is None),
        "known_state": transform.inv(path.initial_law.mean)[None, :, None],
        "offset": path.uniform(nodes, paths).repeat_interleave(size, 2),
        "noise": path.normal(nodes, paths * size, path.state_size).whole(),
    }

    def step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
        into, onward = (
            {k[5:]: v for k, v in x.items() if k.startswith(p)} for p in ("into.", "next.")
        )
        after, chooses = carry["z"], x["draws"] & ~x["known"]
        reverse = Conditional.of_residual(matvec(x["whiten"], after - x["expected"]), x["effect"])
        drawn, log_ratio, _ = reverse.weigh(reverse.at(x["noise"]), x["noise"])
        log_proposal = (
            Law(drawn, torch.ones_like(drawn)).log_density_at(drawn) - log_ratio - x["log_scale"]
        )
        free = torch.where(
            x["known"][:, None], x["known_state"], x["mean"] + matvec(x["root"], drawn)
        )
        free = torch.where(x["draws"][:, None], free, after)
        z = transform(free)

        law = path.dynamics.law(z, onward)
        if path.is_discrete:
            log_step = law.log_density(transform(after)) + _log_stretch(path, after)
        else:
            log_step = _log_normal(after - law.mean, _square_root(law.matrix, x["leaves"][:, None]))
        log_step = torch.where(x["leaves"], log_step, 0)
        log_fit = torch.zeros_like(log_step)
        for e in path.emissions:
            values = x["values." + e.name]
            log_fit = log_fit + e.log_likelihood(e.distribution(z, into, values), values)

        predicted = (
            x["log_weights"] + _log_normal(free[:, None] - x["centres"], x["roots"])
        ).logsumexp(-1)
        merit = torch.where(
            chooses & x["entered"], predicted + log_fit + log_step - log_proposal, 0
        )
        merit = merit.detach() - ensemble_max(merit)
        merit = merit - ensemble_sum(merit.exp()).log()
        picked = ensemble_search(merit.exp(), x["offset"])
        log_pick = torch.where(chooses, merit + math.log(size) + log_proposal, 0)
        log_weight = carry["log_weight"] + ensemble_take(
            log_fit + beta * (log_step - log_pick), picked
        )
        return {"z": ensemble_take(free, picked), "log_weight": log_weight}, {}

    carry = {
        "z": inputs["mean"][-1].detach().expand(-1, paths * size, -1),
        "log_weight": torch.zeros(series, paths * size, dtype=path.dtype),
    }
    last, _ = scan(step, carry, inputs, size, reverse=True)
    log_weight, free = last["log_weight"][:, ::size], last["z"][:, ::size].transpose(0, 1)
    if path.initial is None:
        return log_weight
    assert path.initial.support is not None
    possible = path.initial.support.check(transform(free))
    first = torch.where(
        possible[..., None], transform(free), path.initial_law.at(0 * free).detach()
    )
    log_first = torch.where(possible, path.initial.log_prob(first), -torch.inf) + _log_stretch(
        path, free
    )
    return log_weight + beta * log_first.T


def _log_stretch(path: Path, free: Tensor) -> Tensor:
    transform = path.dynamics.transform
    return transform.log_abs_det_jacobian(free, transform(free)).sum(-1)
