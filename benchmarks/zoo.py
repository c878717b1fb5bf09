"""Drifts and emissions as users write them, each beside the same model in JAX.

Paths come from the prior, with four Euler steps for each observation, so that both libraries
compute the same importance-weighted bound, or run the same bootstrap filter.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
import with_jax
from jax.scipy import stats

import pyro_sde as sde
from pyro_sde.inference import FIVO, PriorGuide, RenyiELBO

SERIES, PARTICLES, TIMES, SUBSTEPS, DT, HIDDEN = 32, 16, 100, 4, 1 / 64, 32


def neuron(xp, w, z, **inputs):
    v, u = z[..., 0], z[..., 1]
    return xp.stack([v - v**3 / 3 - u + w["a"][0], w["a"][1] * (v + 0.7 - 0.8 * u)], -1)


def threshold(xp, w, z):
    return xp.where(z > 0.2, -w["a"] * z, 0.3 - z)


def hill(xp, w, z):
    return 1 / (1 + (z**2 + 0.1) ** (1 + w["a"])) - z * (z**2 + 0.1) ** 0.3


def pendulum(xp, w, z):
    return xp.stack([z[..., 1], -w["a"][0] * xp.sin(z[..., 0]) - xp.cos(z[..., 1]) ** 2], -1)


def normalised(xp, w, z):
    return F.silu(F.layer_norm(z @ w["in"], [HIDDEN], w["gain"], w["shift"])) @ w["out"]


def normalised_in_jax(xp, w, z):
    return jax.nn.silu(jax.nn.standardize(z @ w["in"]) * w["gain"] + w["shift"]) @ w["out"]


class Case(NamedTuple):
    """``drift`` takes torch or ``jax.numpy``. Emissions take the parameters and ``z[..., :1]``."""

    drift: Callable
    emission: Callable = lambda w, y: dist.Normal(y, w["a"][0])
    log_density: Callable = lambda w, y, x: stats.norm.logpdf(x, y, w["a"][0])
    is_per_series: bool = False


CASES = {
    "indexing and stack": Case(neuron),
    "where": Case(threshold),
    "powers": Case(hill),
    "trigonometry": Case(pendulum),
    "LayerNorm and SiLU": Case(normalised),
    "per-series parameters": Case(lambda xp, w, z, rate: -rate * z, is_per_series=True),
    "Poisson": Case(
        neuron,
        lambda w, y: dist.Poisson(y.exp()),
        lambda w, y, x: stats.poisson.logpmf(x, jnp.exp(y)),
    ),
    "StudentT": Case(
        neuron,
        lambda w, y: dist.StudentT(4.0, y, w["a"][0]),
        lambda w, y, x: stats.t.logpdf(x, 4.0, y, w["a"][0]),
    ),
    "Gamma": Case(
        neuron,
        lambda w, y: dist.Gamma(y.exp(), w["a"][0]),
        lambda w, y, x: stats.gamma.logpdf(x, jnp.exp(y), scale=1 / w["a"][0]),
    ),
    "NegativeBinomial": Case(
        neuron,
        lambda w, y: dist.NegativeBinomial(w["a"][0], logits=y),
        lambda w, y, x: stats.nbinom.logpmf(x, w["a"][0], jax.nn.sigmoid(-y)),
    ),
}


def problem(series: int, times: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """First parameters, and counts ``[series, time, 1]`` that every emission can give."""
    torch.manual_seed(0)
    weights = {
        "a": torch.tensor([0.8, 0.3]),
        "rate": torch.ones(series, 1),
        "in": torch.randn(2, HIDDEN),
        "gain": torch.ones(HIDDEN),
        "shift": torch.zeros(HIDDEN),
        "out": torch.randn(HIDDEN, 2) / HIDDEN,
    }
    return weights, torch.randint(1, 3, (series, times, 1)).float()


def in_pyro_sde(case: Case, series: int, times: int) -> tuple[Callable, sde.TimeSeries]:
    weights, values = problem(series, times)
    drift, emission, _, is_per_series = case
    names = ["in", "gain", "shift", "out"] * (drift is normalised)

    def model(data: sde.TimeSeries) -> None:
        w = {name: pyro.param(name, weights[name]) for name in ["a", *names]}
        process = sde.SDE(
            lambda t, z, **inputs: drift(torch, w, z, **inputs),
            0.3,
            dist.Normal(torch.zeros(2), 1.0).to_event(1),
        )
        with data.plate():
            inputs = (
                {"rate": pyro.param("rate", weights["rate"], event_dim=1)} if is_per_series else {}
            )
            z = sde.path("z", process, data, dt=DT, inputs=inputs)
            sde.observe("x", z, lambda t, z: emission(w, z[..., :1]), data)

    return model, sde.TimeSeries(torch.arange(times) * DT * SUBSTEPS, values)


def our_training_step(case: Case) -> Callable[[], float]:
    model, data = in_pyro_sde(case, SERIES, TIMES)
    adam = pyro.optim.Adam({"lr": 1e-3})
    return partial(
        pyro.infer.SVI(model, PriorGuide(model), adam, RenyiELBO(0, PARTICLES)).step, data
    )


def our_filter(particles: int, times: int) -> Callable[[], float]:
    model, data = in_pyro_sde(Case(neuron), 1, times)
    return partial(FIVO(particles).loss, model, PriorGuide(model), data)


def _gap(case: Case, w: dict, z: jax.Array, noise: jax.Array) -> jax.Array:
    inputs = {"rate": w["rate"][:, None]} if case.is_per_series else {}
    drift = normalised_in_jax if case.drift is normalised else case.drift
    for part in noise:
        z = z + drift(jnp, w, z, **inputs) * DT + 0.3 * DT**0.5 * part
    return z


def _in_jax(series: int, times: int) -> tuple[dict, jax.Array]:
    weights, values = problem(series, times)
    return jax.tree.map(lambda x: jnp.asarray(x.numpy()), (weights, values.transpose(0, 1)))


def _noise(key: jax.Array, times: int, *rows: int) -> tuple[jax.Array, jax.Array]:
    first, later = jax.random.split(key)
    shape = (*rows, 2)
    return jax.random.normal(first, shape), jax.random.normal(later, (times - 1, SUBSTEPS, *shape))


def jax_training_step(case: Case) -> Callable[[], float]:
    def loss(w, key, values):
        first, noise = _noise(key, TIMES, SERIES, PARTICLES)
        z = jax.lax.scan(lambda z, noise: (_gap(case, w, z, noise),) * 2, first, noise)[1]
        y = jnp.concatenate([first[None], z])[..., 0]
        return -with_jax.log_mean_exp(case.log_density(w, y, values).sum(0)).sum()

    return with_jax.adam_step(loss, *_in_jax(SERIES, TIMES))


def jax_filter(particles: int, times: int) -> Callable[[], float]:
    case, (w, values) = Case(neuron), _in_jax(1, times)

    def resample(z, log_weight, offset):
        ends = jnp.ceil(jnp.exp(log_weight).cumsum() - offset).astype(int)
        ancestors = jnp.zeros(particles, int).at[ends[:-1]].add(1, mode="drop").cumsum()
        return z[ancestors], jnp.zeros(particles)

    def weigh(z, log_weight, x, offset):
        log_weight += case.log_density(w, z[:, 0], x[0])
        normaliser = with_jax.log_mean_exp(log_weight)
        log_weight -= normaliser
        needed = jnp.exp(2 * log_weight).mean() > 2
        return jax.lax.cond(needed, resample, lambda *x: x[:2], z, log_weight, offset), normaliser

    @jax.jit
    def run(key, values):
        (first, noise), offsets = _noise(key, times, particles), jax.random.uniform(key, [times])
        carry, start = weigh(first, jnp.zeros(particles), values[0], offsets[0])

        def step(carry, inputs):
            return weigh(_gap(case, w, carry[0], inputs[0]), carry[1], *inputs[1:])

        return -start - jax.lax.scan(step, carry, (noise, values[1:], offsets[1:]))[1].sum()

    return lambda: float(run(jax.random.key(0), values))
