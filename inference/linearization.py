"""A model made linear and Gaussian around a reference path, and exact filters on that.

States here are in the space where the process is Gaussian, and δ is their offset from the
reference. The filters run in float64, since they subtract nearly equal precisions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributions as dist
from torch.distributions import Distribution

from pyro_sde.engine import Tensors, scan
from pyro_sde.exact import targets
from pyro_sde.inputs import for_scan
from pyro_sde.laws import cholesky, jacobian, matvec, unvalidated
from pyro_sde.paths import Path
from pyro_sde.sites import rows_at

from .potential import Conditional

_ROWS_AT_ONCE = 20_000
_SHARPNESS = 1e8  # of an exact observation, relative to the noise of one step


class Reference(NamedTuple):
    """One path for each series, and the noise that leads to it."""

    first_noise: Tensor  # [series, state]
    states: Tensor  # [series, step, state]
    noise: Tensor  # [series, step, noise]


def _tamed(found: Distribution, values: Tensor) -> Distribution:
    """A Gaussian in place of a sharp peak with heavy tails, whose own curvature is too confident.

    It widens with the residual, so that an outlier pulls little.
    """
    if not isinstance(found, dist.StudentT | dist.Cauchy | dist.Laplace):
        return found
    residual = (values.nan_to_num() - found.loc).detach() / found.scale
    if isinstance(found, dist.Laplace):
        return dist.Normal(found.loc, found.scale * (2 + residual.abs()).sqrt())
    df = found.df if isinstance(found, dist.StudentT) else 1
    return dist.Normal(found.loc, found.scale * ((df + 6 + residual**2) / (df + 1)).sqrt())


def expand_likelihood(
    log_likelihood: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Tensor, Tensor]:
    """The slope ``[row, state]`` of ``log_likelihood`` ``[row]``, and its curvature if concave."""
    slope, hessian = jacobian(
        lambda x: jacobian(lambda x: log_likelihood(x)[:, None], x)[1][:, 0], x
    )
    slope, curvature = slope.nan_to_num(0, 0, 0).double(), -hessian.nan_to_num(0, 0, 0).double()
    with torch.no_grad():
        values, vectors = torch.linalg.eigh(curvature)
        mend = vectors * values.clamp(max=0).neg()[:, None] @ vectors.mT
    return slope, curvature + mend


def in_pieces(function: Callable[..., tuple[Tensor, ...]], *rows: Tensor) -> Sequence[Tensor]:
    """So that a network's activations are not held for all rows at once."""
    if len(rows[0]) <= _ROWS_AT_ONCE:
        return function(*rows)
    found = map(function, *(x.split(_ROWS_AT_ONCE) for x in rows))
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


@dataclass(frozen=True)
class Linearization:
    """``δ' = gain · δ + offset + factor · ε``, seen through ``slope · δ − ½ δ · curvature · δ``.

    Attributes:
        first: ``[series, state]``, the reference's start.
        first_factor: ``[series, state, state]``: the start is ``first + first_factor · (ε − ε̂)``.
        steps: ``[series, step, ...]``, by the names above; and ``pin``, the precision with which
            exact observations hold δ at ``miss``.
    """

    reference: Reference
    first: Tensor
    first_factor: Tensor
    steps: Tensors

    @classmethod
    def of(cls, path: Path, reference: Reference) -> "Linearization":
        transform, grid, size = path.dynamics.transform, path.grid, path.state_size
        shape = grid.dt.shape

        def step(before: Tensor, series: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
            rows, factors = rows_at(path.inputs, series, steps), []

            def next_mean(x: Tensor) -> Tensor:
                law = path.dynamics.law(transform(x), rows)
                factors.append(law.matrix * (rows["dt"] > 0)[..., None])
                return torch.where(rows["dt"] > 0, law.mean, x)

            mean, gain = jacobian(next_mean, before)
            return mean, gain, factors[0] if torch.is_grad_enabled() else factors[0].detach()

        def observation(series: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
            inputs, times = rows_at(path.inputs, series, steps), grid.row[series, steps]
            return expand_likelihood(
                lambda x: path.log_likelihood(transform(x), inputs, series, times, _tamed),
                reference.states[series, steps],
            )

        with unvalidated():
            first, first_factor = jacobian(
                lambda x: transform.inv(path.initial_law.at(x)), reference.first_noise
            )
            before = torch.cat([first[:, None], reference.states[:, :-1]], 1).flatten(0, 1)
            every = torch.arange(len(before))
            mean, gain, factor = in_pieces(step, before, every // shape[1], every % shape[1])
            series, steps = grid.observed.nonzero(as_tuple=True)
            slope, curvature = in_pieces(observation, series, steps)
        found = {
            "gain": gain.unflatten(0, shape),
            "offset": mean.unflatten(0, shape) - reference.states,
            "factor": factor.unflatten(0, shape),
            "slope": slope.new_zeros(*shape, size).index_put((series, steps), slope),
            "curvature": slope.new_zeros(*shape, size, size).index_put((series, steps), curvature),
        }
        if exact := targets(path):
            fixed, spread = ~exact.steps.isnan(), found["factor"].detach().double().square().sum(-1)
            found["pin"] = torch.where(fixed & (spread > 0), _SHARPNESS / spread, 0)
            found["miss"] = torch.where(fixed, transform.inv(exact.steps) - reference.states, 0)
        return cls(
            reference, first, first_factor.double(), {k: x.double() for k, x in found.items()}
        )

    def look_ahead(self, forgets: Tensor | None = None) -> tuple[Tensors, Tensors, Tensor]:
        """The backward information filter: each step's ψ for its own and all later observations.

        Args:
            forgets: ``[series, step]``: where to drop the observations after that step.

        Returns:
            ``precision`` and ``pull`` of the start's ψ, in its noise; those of each step's, in δ;
            and ``[series]``, by how much a move to this model's mode would raise the log density.
        """

        def step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            precision = carry["precision"] * x["keeps"][..., None] + x["curvature"]
            pull = carry["pull"] * x["keeps"] + x["slope"]
            potential = {"precision": precision, "pull": pull}
            if "pin" in x:  # the step itself hits the values, so only earlier ones need this
                precision, pull = precision + x["pin"].diag_embed(), pull + x["pin"] * x["miss"]
            factor, gain = x["factor"], x["gain"]
            reach = factor.mT @ precision
            noise = Conditional(reach @ factor, matvec(factor.mT, pull))
            absorbed = torch.linalg.solve_triangular(noise.root, reach, upper=False)
            left = precision - absorbed.mT @ absorbed
            left_pull = pull - matvec(absorbed.mT, noise.white_mean) - matvec(left, x["offset"])
            earlier = gain.mT @ left @ gain
            gained = 0.5 * ((noise.white_mean - noise.solve(x["noise"])) ** 2).sum(-1)
            following = {
                "precision": (earlier + earlier.mT) / 2,
                "pull": matvec(gain.mT, left_pull),
                "gained": carry["gained"] + gained,
            }
            return following, potential

        slope, reference = self.steps["slope"], self.reference
        keeps = torch.ones_like(slope[..., :1]) if forgets is None else ~forgets[..., None] * 1.0
        inputs = self.steps | {"noise": reference.noise.double(), "keeps": keeps.double()}
        carry = {
            "precision": torch.zeros_like(self.first_factor[:, None]),
            "pull": torch.zeros_like(slope[:, :1]),
            "gained": torch.zeros_like(slope[:, :1, 0]),
        }
        last, found = scan(step, carry, {k: for_scan(x) for k, x in inputs.items()}, reverse=True)
        factor, used = self.first_factor, reference.first_noise.double()
        precision, pull = (
            factor.mT @ last["precision"][:, 0] @ factor,
            matvec(factor.mT, last["pull"][:, 0]),
        )
        gained = last["gained"][:, 0] + 0.5 * (
            Conditional(precision, pull - used).white_mean ** 2
        ).sum(-1)
        start = {"precision": precision, "pull": pull + matvec(precision, used)}
        return (
            start,
            {key: x.squeeze(2).transpose(0, 1) for key, x in found.items()},
            gained.detach(),
        )

    def look_back(self) -> tuple[Tensor, Tensor]:
        """The Kalman filter's means, and factors of its covariances, at the start and each step."""

        def step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            mean, moved = matvec(x["gain"], carry["mean"]) + x["offset"], x["gain"] @ carry["root"]
            spread = moved @ moved.mT + x["factor"] @ x["factor"].mT
            root = cholesky(spread + 1e-150 * torch.eye(mean.shape[-1], dtype=mean.dtype))
            pull = matvec(root.mT, x["slope"] - matvec(x["curvature"], mean))
            seen = Conditional(root.mT @ x["curvature"] @ root, pull)
            root = torch.linalg.solve_triangular(seen.root, root.mT, upper=False).mT
            found = {"mean": mean + matvec(root, seen.white_mean), "root": root}
            return found, dict(found)

        root = self.first_factor
        carry = {
            "mean": -matvec(root, self.reference.first_noise.double())[:, None],
            "root": root[:, None],
        }
        _, found = scan(step, carry, {key: for_scan(x) for key, x in self.steps.items()})
        mean, root = (
            torch.cat([carry[k], found[k].squeeze(2).transpose(0, 1)], 1) for k in ("mean", "root")
        )
        return mean + torch.cat([self.first[:, None], self.reference.states], 1), root
