"""Exact answers, computed without the library: dense Gaussian algebra and quadrature."""

import math
from dataclasses import dataclass, field

import numpy as np
import pyro.distributions as dist
import torch
from scipy import stats

import pyro_sde as sde


def euler_steps(gap, dt):
    count = math.ceil(gap / dt - 1e-9)
    return [gap / count] * count if count else []


@dataclass
class Linear:
    """``dz = A z dt + G dW`` and ``x ~ N(C z, noise²)``, discretised by Euler–Maruyama."""

    A: np.ndarray = field(default_factory=lambda: np.array([[-0.5, 0.8], [-0.6, -0.3]]))
    G: np.ndarray = field(default_factory=lambda: np.array([[0.6, 0.0], [0.2, 0.5]]))
    C: np.ndarray = field(default_factory=lambda: np.array([[1.0, 0.0], [0.5, -1.0]]))
    noise: float = 0.7
    dt: float = 0.25
    start: float = 0.3
    discrete: bool = False

    def model(self, data):
        A, G, C = (
            torch.tensor(x, dtype=torch.get_default_dtype()) for x in (self.A, self.G, self.C)
        )
        initial = dist.Normal(torch.full((len(A),), self.start), 1.0).to_event(1)
        if self.discrete:
            process = sde.Markov(
                lambda t, z: dist.MultivariateNormal(z + z @ A.T * self.dt, G @ G.T * self.dt),
                initial,
            )
        else:
            is_diagonal = G.shape == A.shape and torch.equal(G, G.diag().diag())
            process = sde.SDE(lambda t, z: z @ A.T, G.diag() if is_diagonal else G, initial)
        with data.plate():
            z = sde.path("z", process, data, dt=self.dt)
            return sde.observe("x", z, lambda t, z: dist.Normal(z @ C.T, self.noise), data)

    def states(self, times):
        """The joint mean and covariance of the states at ``times``, flattened."""
        size = len(self.A)
        mean, loading, means, loadings = np.full(size, self.start), np.eye(size), [], []
        for gap in np.diff(times, prepend=times[0]):
            for h in euler_steps(gap, self.dt):
                move = np.eye(size) + self.A * h
                mean, loading = move @ mean, np.hstack([move @ loading, self.G * h**0.5])
            means.append(mean)
            loadings.append(loading)
        full = np.vstack(
            [np.pad(x, [(0, 0), (0, loading.shape[1] - x.shape[1])]) for x in loadings]
        )
        return np.concatenate(means), full @ full.T

    def condition(self, times, values):
        """The log evidence, and the states' posterior mean and covariance."""
        times, x = np.asarray(times), np.asarray(values, dtype=float).reshape(-1)
        mean, covariance = self.states(times)
        reading = np.kron(np.eye(len(times)), self.C)[~np.isnan(x)]
        x = x[~np.isnan(x)]
        spread = reading @ covariance @ reading.T + self.noise**2 * np.eye(len(x))
        gain = np.linalg.solve(spread, reading @ covariance).T
        return (
            stats.multivariate_normal(reading @ mean, spread).logpdf(x),
            (mean + gain @ (x - reading @ mean)).reshape(len(times), -1),
            covariance - gain @ reading @ covariance,
        )

    def log_evidence(self, data):
        rows = zip(data.times, data.values, data.lengths, strict=True)
        return sum(self.condition(t[:n], x[:n])[0] for t, x, n in rows)


def quadrature(grid, first, kernels, likelihoods):
    """The log evidence of a scalar chain.

    ``kernels[i]`` lists the ``[from, to]`` densities of the steps before observation ``i``.
    """
    width = np.gradient(grid)
    mass, total = first * width, 0.0
    for steps, likelihood in zip(kernels, likelihoods, strict=True):
        for kernel in steps:
            mass = mass @ kernel * width
        mass = mass * likelihood
        total, mass = total + np.log(mass.sum()), mass / mass.sum()
    return total


def euler_kernel(grid, drift, diffusion, h):
    z = grid[:, None]
    return stats.norm.pdf(grid, z + drift(z) * h, diffusion(z) * h**0.5)


def assert_mean(samples, expected, precision):
    """Within four standard errors, which must themselves be below ``precision``."""
    samples = np.asarray(samples, dtype=float)
    error = samples.std(0, ddof=1) / len(samples) ** 0.5
    assert np.all(error < precision), f"too noisy to tell: standard error {error.max()}"
    assert np.all(np.abs(samples.mean(0) - expected) <= 4 * error + 1e-6), (
        samples.mean(0),
        expected,
        error,
    )


def bounds(objective, model, guide, data):
    """The objective's bound for each series."""
    from pyro_sde.inference.joint import run_joint

    with torch.no_grad():
        return run_joint(model, guide, lambda p, q: objective.bound(p, q, 1.0), data).paths[0][1]


def copies(data, count):
    """``count`` copies of the first series, which an objective treats independently."""
    return data[torch.zeros(count, dtype=torch.long)]


TIMES = np.array([0.0, 0.4, 0.5, 1.3, 2.0])
LATTICE = np.array([0.0, 0.5, 0.75, 1.25, 2.0])
VALUES = np.array([[0.9, 0.2], [np.nan, 1.1], [np.nan, np.nan], [-0.4, 0.3], [0.1, np.nan]])


def gappy(times=TIMES):
    return sde.TimeSeries(times, VALUES[None])
