"""From a variational fit to the posterior of the global sites, by importance sampling or MCMC."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from pyro.distributions import MultivariateStudentT
from pyro.ops.stats import effective_sample_size, fit_generalized_pareto, split_gelman_rubin
from torch import Tensor
from tqdm.auto import tqdm

from pyro_sde.inference import LinearizedGuide
from pyro_sde.inference.joint import Program
from pyro_sde.inference.renyi import or_impossible
from pyro_sde.laws import solve_lower
from pyro_sde.series import TimeSeries

from .laplace import ridges
from .likelihood import Likelihood, parts

_DEGREES = 5  # of freedom: the best Gaussian can be far too narrow
_ROUND, _MAX_DRAWS = 128, 2048
_WANTED, _LEAST = 160, 100  # effective draws
_CHAINS, _WARMUP, _BLOCK, _MAX_BLOCKS = 4, 150, 250, 6


def effective_number(log_weights: Tensor) -> float:
    return float((1 / log_weights.flatten().softmax(0).square().sum()).nan_to_num(0))


def pareto_smooth(log_weights: Tensor) -> tuple[Tensor, float]:
    """Log-weights with a fitted tail in place of their own, and its shape (Vehtari et al. 2024).

    The shape is −∞ where they have no tail, and ∞ where none can be fitted.
    """
    ordered, order = log_weights.flatten().double().sort()
    weights, count = (ordered - ordered[-1]).exp(), int(min(len(order) / 5, 3 * len(order) ** 0.5))
    excess = weights[-count:] - weights[-count - 1]
    # A fit to weights that hardly differ would describe only their rounding.
    if weights.mean() > 1 / 3:
        return log_weights, -math.inf
    if not excess[max(0, round(count / 4) - 1)] > 0:  # all but a few are nothing, or NaN
        return log_weights, math.inf
    shape, scale = fit_generalized_pareto(excess)
    if not math.isfinite(shape):
        return log_weights, math.inf
    beyond = 1 - (torch.arange(count, dtype=weights.dtype) + 0.5) / count
    tail = weights[-count - 1] + scale / shape * (-shape * beyond.log()).expm1()
    smooth = log_weights.flatten().clone()
    smooth[order[-count:]] = (tail.clamp(max=1).log() + ordered[-1]).to(smooth)
    return smooth.view_as(log_weights), shape


def pareto_k(log_weights: Tensor) -> float:
    return pareto_smooth(log_weights)[1]


@dataclass(frozen=True)
class Posterior:
    """Weighted points of the global coordinates.

    Attributes:
        points: ``[chain, draw, coordinate]``.
        log_weights: ``[chain, draw]``, smoothed.
        stats: ``[chain, draw]`` each. Importance sampling's ``log_weight`` is unsmoothed, so that
            its mean estimates the evidence.
    """

    points: Tensor
    log_weights: Tensor
    stats: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_mcmc(self) -> bool:
        return len(self.points) > 1

    @property
    def effective_draws(self) -> float:
        if self.is_mcmc:
            return float(effective_sample_size(self.points.double()).min().nan_to_num(0))
        return effective_number(self.log_weights)

    @property
    def r_hat(self) -> float:
        return float(split_gelman_rubin(self.points.double()).max().nan_to_num(torch.inf))

    @property
    def pareto_k(self) -> float:
        return pareto_k(self.stats["log_weight"])

    @property
    def is_reliable(self) -> bool:
        settled = self.r_hat < 1.05 if self.is_mcmc else self.pareto_k < 0.7
        return settled and self.effective_draws >= _LEAST

    def choose(self, count: int) -> Tensor:
        """Equally weighted draws, as indices into the flattened chains."""
        # Systematic resampling, over sorted points, adds little noise of its own.
        order = torch.arange(self.log_weights.numel())
        order = order if self.is_mcmc else self.points[0, :, 0].argsort()
        running = self.log_weights.flatten()[order].softmax(0).cumsum(0)
        targets = (torch.arange(count) + torch.rand(())).to(running) / count
        chosen = order[torch.searchsorted(running, targets).clamp(max=len(order) - 1)]
        return chosen if self.is_mcmc else chosen[torch.randperm(count)]


class Shape(NamedTuple):
    """A heavy-tailed proposal."""

    mean: Tensor
    root: Tensor

    def log_density(self, points: Tensor) -> Tensor:
        return (
            MultivariateStudentT(_DEGREES, self.mean, self.root, validate_args=False)
            .log_prob(points)
            .double()
        )

    def draw(self, count: int) -> Tensor:
        """Scrambled Sobol points: each is a true draw, and together they cover it more evenly."""
        seed, size = int(torch.randint(2**31, ())), len(self.mean)
        uniform = torch.quasirandom.SobolEngine(size + _DEGREES, True, seed).draw(
            count, dtype=torch.float64
        )
        normal = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).to(self.mean)
        return (
            self.mean
            + normal[:, :size] @ self.root.T * normal[:, size:].square().mean(1, True).rsqrt()
        )

    def refitted(self, points: Tensor, log_weights: Tensor) -> "Shape":
        """To weighted points, flattened as far as it takes for enough of them to count."""
        if log_weights.isfinite().sum() < 2 * (enough := 10 + 3 * len(self.mean)):
            return self
        while effective_number(log_weights) < enough:
            log_weights = 0.7 * log_weights
        weights = log_weights.softmax(0)
        covariance = points.double().T.cov(aweights=weights).reshape(self.root.shape)
        root = torch.linalg.cholesky(covariance + 0.02 * (self.root @ self.root.T).double())
        return Shape((weights @ points.double()).to(points), root.to(points))


def _spread_error(values: Tensor, log_weights: Tensor) -> float:
    """The largest relative error of a standard deviation of ``values`` ``[draw, i]``."""
    weights = log_weights.softmax(0)
    values, weights = values[weights > 0].double(), weights[weights > 0]
    squares = (values - weights @ values) ** 2
    return float(
        (weights**2 @ (squares / (weights @ squares) - 1) ** 2).sqrt().max().nan_to_num(1) / 2
    )


def first_shapes(model: Program, guide: Program, data: TimeSeries) -> list[Shape]:
    """The guide's, a wider one in case that is too narrow, and some along any long tails."""
    shared = parts(guide)[0]
    assert shared is not None
    shape = Shape(*(x.detach() for x in shared.moments()))
    found = [shape, Shape(shape.mean, 2 * shape.root)]
    if isinstance(guide, LinearizedGuide) and guide.effects is None:
        for mean, covariance in ridges(model, guide, data, *shape):
            root, failed = torch.linalg.cholesky_ex(covariance)
            found += [] if failed else [Shape(mean, root)]
    return found


def importance_sample(
    likelihood: Likelihood, shapes: list[Shape], progress: bool
) -> tuple[Posterior, Shape]:
    """Adaptive multiple importance sampling (Cornuet et al. 2012) from a mixture.

    Also gives one shape for the whole posterior.
    """
    shared = parts(likelihood.guide)[0]
    assert shared is not None
    shape, used, size = shapes[0], list[tuple[Shape, int]](), float(_ROUND)
    shares = torch.tensor([4.0 + len(shapes) / 2] + [1.0] * (len(shapes) - 1))
    points, log_joint = shape.mean.new_empty(0, len(shape.mean)), list[float]()
    with tqdm(desc="Importance sampling", disable=not progress, mininterval=0.5) as bar:
        while len(points) < _MAX_DRAWS:
            shares = 0.9 * shares / shares.sum() + 0.1 / len(shapes)
            plan = list(zip(shapes, (size * shares).ceil().int().tolist(), strict=True))
            used, points = used + plan, torch.cat([points, *(x.draw(count) for x, count in plan)])
            for point in points[len(log_joint) :]:
                log_joint.append(likelihood.far_out(point).log_joint)
                bar.update()
            mixture = [x.log_density(points) + math.log(count / len(points)) for x, count in used]
            lp = torch.tensor(log_joint, dtype=torch.float64)
            log_weights = lp - torch.stack(mixture).logsumexp(0)
            found = Posterior(
                points[None],
                pareto_smooth(log_weights)[0][None],
                {"lp": lp[None], "log_weight": log_weights[None]},
            )
            values = torch.cat(
                [x.reshape(len(points), -1) for x in shared.values(points).values()], 1
            )
            wanted = _WANTED if _spread_error(values, found.log_weights[0]) < 0.07 else 3 * _WANTED
            is_precise = found.effective_draws >= wanted
            is_hopeless = len(points) >= 4 * _ROUND and found.effective_draws < 0.04 * len(points)
            if (is_precise and found.is_reliable) or is_hopeless or not lp.isfinite().any():
                break
            lacking = len(points) * (wanted / max(found.effective_draws, 1) - 1)
            size = min(_ROUND, max(_ROUND / 4, lacking)) if lacking > 0 else _ROUND
            # Each shape moves to its own part of the posterior, and is given draws by how much that
            # part adds to the variance. The wide one stays as it is.
            owned = or_impossible(torch.stack(mixture[-len(shapes) :]).log_softmax(0) + log_weights)
            distance = solve_lower(shape.root, points - shape.mean).square().mean(1)
            shares = (owned + 0.5 * distance.log1p()).logsumexp(1).softmax(0).float()
            shapes = [
                x.refitted(points, own)
                if i == 0 or (i > 1 and effective_number(own) > 10 + 3 * len(x.mean))
                else x
                for i, (x, own) in enumerate(zip(shapes, owned, strict=True))
            ]
    return found, shape.refitted(points, log_weights)


def metropolis(likelihood: Likelihood, shape: Shape, progress: bool) -> Posterior:
    """Particle marginal Metropolis–Hastings (Andrieu et al. 2010), in several chains.

    Steps alternate between a random walk and independent draws. Both adapt only during warm-up.
    """
    points = list(shape.draw(_CHAINS))
    log_joints = [likelihood.far_out(point).log_joint for point in points]
    stride = 2.38 / len(shape.mean) ** 0.5

    def advance(count: int, bar: tqdm) -> list[Tensor]:
        """Points, their log-densities and whether each was a move, all ``[chain, count, ...]``."""
        rows = []
        for step in range(count):
            for chain, point in enumerate(points):
                if step % 2:
                    new = shape.draw(1)[0]
                    bias = float(shape.log_density(point) - shape.log_density(new))
                else:
                    new, bias = point + stride * shape.root @ torch.randn_like(point), 0.0
                log_joint = likelihood.far_out(new).log_joint
                moves = float(torch.rand(()).log()) < log_joint - log_joints[chain] + bias
                if moves:
                    points[chain], log_joints[chain] = new, log_joint
                rows.append(
                    (
                        points[chain],
                        torch.tensor(log_joints[chain], dtype=torch.float64),
                        torch.tensor(moves),
                    )
                )
            bar.update()
        return [
            torch.stack(x).unflatten(0, (count, -1)).transpose(0, 1)
            for x in zip(*rows, strict=True)
        ]

    with tqdm(desc="Particle MCMC", disable=not progress, mininterval=0.5) as bar:
        for _ in range(3):
            visited = advance(_WARMUP // 3, bar)[0][:, 10:].flatten(0, 1)
            shape = shape.refitted(visited, torch.zeros(len(visited), dtype=torch.float64))
        blocks = []
        for _ in range(_MAX_BLOCKS):
            blocks.append(advance(_BLOCK, bar))
            drawn, lp, accepted = (torch.cat(x, 1) for x in zip(*blocks, strict=True))
            found = Posterior(drawn, torch.zeros_like(lp), {"lp": lp, "accepted": accepted})
            if found.r_hat < 1.02 and found.effective_draws >= 300:
                break
    return found
