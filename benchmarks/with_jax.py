"""The benchmark's training step in JAX: through diffrax, or as a bare ``jax.lax.scan``.

The whole step, Adam included, is one jitted function. diffrax is set up as its documentation
advises for speed with fixed steps: ``UnsafeBrownianPath`` needs ``DirectAdjoint``, which is slow to
differentiate, so the Brownian path is drawn up front, and every step is checkpointed.
"""

from collections.abc import Callable
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import lineax
import optax
from jax.scipy.stats import norm
from problem import DT, NOISE, Size, make


def linear(weights, name, x):
    rows = x.reshape(-1, x.shape[-1]) @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
    return rows.reshape(*x.shape[:-1], -1)


def mlp(weights, name, x):
    layers = sorted({key.rsplit(".", 1)[0] for key in weights if key.startswith(f"{name}.")})
    for layer in layers[:-1]:
        x = jax.nn.softplus(linear(weights, layer, x))
    return linear(weights, layers[-1], x)


def encode(weights, values, present):
    def cell(h, inputs):
        new = jnp.split(inputs[0], 3, -1)
        old = jnp.split(h @ weights["gru.weight_hh_l0"].T + weights["gru.bias_hh_l0"], 3, -1)
        reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
        h = (1 - keep) * jnp.tanh(new[2] + reset * old[2]) + keep * h
        h = h if present is None else h * inputs[1][:, None]
        return h, h

    read = values @ weights["gru.weight_ih_l0"].T + weights["gru.bias_ih_l0"]
    first = jnp.zeros((values.shape[1], weights["gru.weight_hh_l0"].shape[1]))
    return jax.lax.scan(cell, first, (read, present), reverse=True)[1]


def fields(weights, z, context):
    drift = mlp(weights, "posterior", jnp.concatenate([z, context], -1))
    return drift, jax.nn.sigmoid(mlp(weights, "diffusion", z))


def solve_with_scan(weights, first, context, increments):
    def step(z, inputs):
        drift, scale = fields(weights, z, inputs[0])
        z = z + drift * DT + scale * inputs[1]
        return z, (z, drift, scale)

    z, drift, scale = jax.lax.scan(step, first, (context, increments))[1]
    return jnp.concatenate([first[None], z]), drift, scale


class Increments(diffrax.AbstractPath):
    values: jax.Array
    t0, t1 = 0.0, jnp.inf

    def evaluate(self, t0, t1=None, left=True, **options):
        return self.values[jnp.round(t0 / DT).astype(int)]


def solve_with_diffrax(weights, first, context, increments):
    def drift(t, z, args):
        return fields(weights, z, context[jnp.round(t / DT).astype(int)])[0]

    def diffusion(t, z, args):
        return lineax.DiagonalLinearOperator(fields(weights, z, context[0])[1])

    steps = len(increments)
    terms = diffrax.ODETerm(drift), diffrax.ControlTerm(diffusion, Increments(increments))
    z = diffrax.diffeqsolve(
        diffrax.MultiTerm(*terms),
        diffrax.Euler(),
        t0=0.0,
        t1=steps * DT,
        dt0=DT,
        y0=first,
        saveat=diffrax.SaveAt(t0=True, steps=True),
        max_steps=steps,
        adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=steps),
    ).ys
    # The posterior drift is read back from the path, which is cheaper than evaluating it again.
    scale = fields(weights, z[:-1], context)[1]
    return z, (z[1:] - z[:-1] - scale * increments) / DT, scale


def log_mean_exp(x):
    return jax.nn.logsumexp(x, -1) - jnp.log(x.shape[-1])


def log_fit(weights, z, values):
    """For ``z`` ``[..., series, particle, state]``."""
    return norm.logpdf(values[..., None, :], mlp(weights, "decoder", z), NOISE).sum(-1)


def girsanov(u, increments):
    return -(0.5 * u**2 * DT + u * increments).sum(-1)


def renyi(solve, weights, first, ratio, context, increments, values, present, key):
    z, drift, scale = solve(weights, first, context, increments)
    # What does not feed back into the path is computed for all times at once.
    ratios = girsanov((drift - mlp(weights, "prior", z[:-1])) / scale, increments)
    terms = log_fit(weights, z, values) + jnp.concatenate([ratio[None], ratios])
    return log_mean_exp((terms if present is None else terms * present[..., None]).sum(0))


def fivo(weights, first, ratio, context, increments, values, present, key):
    size = first.shape[1]

    def resample(z, log_weight, offset):
        normaliser = log_mean_exp(log_weight)
        log_weight -= normaliser[:, None]
        share = jax.lax.stop_gradient(jnp.exp(log_weight)) / size
        needed = ((share**2).sum(1) * size > 2)[:, None]
        targets = (jnp.arange(size) + offset) / size
        found = (share.cumsum(1)[:, None, :-1] <= targets[..., None]).sum(-1)
        z = jnp.take_along_axis(z, jnp.where(needed, found, jnp.arange(size))[..., None], 1)
        return (z, jnp.where(needed, 0, log_weight)), normaliser

    def step(carry, inputs):
        (z, log_weight), (context, increment, seen, offset) = carry, inputs
        drift, scale = fields(weights, z, context)
        log_weight += girsanov((drift - mlp(weights, "prior", z)) / scale, increment)
        z = z + drift * DT + scale * increment
        return resample(z, log_weight + log_fit(weights, z, seen), offset)

    offsets = jax.random.uniform(key, (*values.shape[:2], 1))
    carry, start = resample(first, ratio + log_fit(weights, first, values[0]), offsets[0])
    return start + jax.lax.scan(step, carry, (context, increments, values[1:], offsets[1:]))[1].sum(
        0
    )


def enko(weights, first, ratio, context, increments, values, present, key):
    """The path form with RTPP, for one channel."""

    def update(z, seen, perturbation):
        mean = mlp(weights, "decoder", z)
        a, b = z - z.mean(1, keepdims=True), mean - mean.mean(1, keepdims=True)
        count = z.shape[1] - 1
        gain = (a * b).sum(1, keepdims=True) / ((b * b).sum(1, keepdims=True) + count * NOISE**2)
        move = gain * (seen[:, None] - mean - NOISE * perturbation)
        move -= 0.1 * (move - move.mean(1, keepdims=True))
        return (z, weights["gain"] * move), norm.logpdf(seen[:, None], mean, NOISE).sum(-1)

    def step(carry, inputs):
        (z, pending), (context, increment, *seen) = carry, inputs
        drift, scale = fields(weights, z, context)
        drift += pending / DT
        carry, fit = update(z + drift * DT + scale * increment, *seen)
        return carry, (z, drift, scale, fit)

    noise = jax.random.normal(key, (len(values), *first.shape[:2], 1))
    carry, start = update(first, values[0], noise[0])
    z, drift, scale, fit = jax.lax.scan(step, carry, (context, increments, values[1:], noise[1:]))[
        1
    ]
    ratios = girsanov((drift - mlp(weights, "prior", z)) / scale, increments)
    return log_mean_exp(ratio + start + (fit + ratios).sum(0))


BOUNDS = {
    "jax.lax.scan": partial(renyi, solve_with_scan),
    "diffrax": partial(renyi, solve_with_diffrax),
    "FIVO": fivo,
    "EnKO": enko,
}


def training_step(size: Size, bound: str = "jax.lax.scan") -> Callable[[], float]:
    nets, _, values, lengths = make(size)
    values = jnp.asarray(values.transpose(0, 1).numpy())  # [time, series, channel]
    present = jnp.arange(size.steps)[:, None] < lengths.numpy() if size.is_ragged else None

    def loss(weights, key, values):
        keys, shape = jax.random.split(key, 3), (size.series, size.particles, size.state)
        hidden = encode(weights, values, present)[:, :, None]
        context = jnp.repeat(linear(weights, "context", hidden[1:]), size.particles, 2)
        loc, log_scale = jnp.split(linear(weights, "start", hidden[0]), 2, -1)
        first = loc + jnp.exp(log_scale) * jax.random.normal(keys[0], shape)
        increments = jax.random.normal(keys[1], (size.steps - 1, *shape)) * DT**0.5
        ratio = (norm.logpdf(first) - norm.logpdf(first, loc, jnp.exp(log_scale))).sum(-1)
        return -BOUNDS[bound](
            weights, first, ratio, context, increments, values, present, keys[2]
        ).sum()

    weights = {name: jnp.asarray(x.numpy()) for name, x in nets.state_dict().items()}
    return adam_step(loss, weights | {"gain": jnp.ones(())}, values)


def adam_step(loss: Callable, weights: dict, values: jax.Array) -> Callable[[], float]:
    optimiser = optax.adam(1e-3)

    @jax.jit
    def update(values, weights, moments, key):
        key, used = jax.random.split(key)
        value, gradient = jax.value_and_grad(loss)(weights, used, values)
        change, moments = optimiser.update(gradient, moments)
        return value, (optax.apply_updates(weights, change), moments, key)

    state = weights, optimiser.init(weights), jax.random.key(0)

    def step() -> float:
        nonlocal state
        value, state = jax.block_until_ready(update(values, *state))
        return float(value)

    return step
