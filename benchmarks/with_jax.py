"""The benchmark's training step in JAX: through diffrax, or as a bare ``jax.lax.scan``.

The whole step, Adam included, is one jitted function. diffrax is set up as its documentation
advises for speed with fixed steps: ``UnsafeBrownianPath`` needs ``DirectAdjoint``, which is slow to
differentiate, so the Brownian path is drawn up front, and every step is checkpointed.
"""

from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import lineax
import optax
from jax.scipy.stats import norm
from problem import DT, NOISE, Size, make


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def mlp(weights, name, x):
    layers = sorted({key.rsplit(".", 1)[0] for key in weights if key.startswith(f"{name}.")})
    for layer in layers[:-1]:
        x = jax.nn.softplus(linear(weights, layer, x))
    return linear(weights, layers[-1], x)


def encode(weights, values):
    def cell(h, read):
        new = jnp.split(read, 3, -1)
        old = jnp.split(h @ weights["gru.weight_hh_l0"].T + weights["gru.bias_hh_l0"], 3, -1)
        reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
        h = (1 - keep) * jnp.tanh(new[2] + reset * old[2]) + keep * h
        return h, h

    read = values @ weights["gru.weight_ih_l0"].T + weights["gru.bias_ih_l0"]
    first = jnp.zeros((values.shape[1], weights["gru.weight_hh_l0"].shape[1]))
    return jax.lax.scan(cell, first, read, reverse=True)[1]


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


def training_step(size: Size, solve: Callable) -> Callable[[], float]:
    nets, _, values = make(size)
    values = jnp.asarray(values.transpose(0, 1).numpy())  # [time, series, channel]
    rows, optimiser = size.series * size.particles, optax.adam(1e-3)

    def loss(weights, key):
        keys = jax.random.split(key)
        hidden = encode(weights, values)
        context = jnp.repeat(linear(weights, "context", hidden[1:]), size.particles, 1)
        start = jnp.repeat(linear(weights, "start", hidden[0]), size.particles, 0)
        loc, log_scale = jnp.split(start, 2, -1)
        first = loc + jnp.exp(log_scale) * jax.random.normal(keys[0], loc.shape)
        increments = jax.random.normal(keys[1], (size.steps - 1, rows, size.state)) * DT**0.5
        z, drift, scale = solve(weights, first, context, increments)
        # What does not feed back into the path is computed for all times at once.
        u = (drift - mlp(weights, "prior", z[:-1])) / scale
        ratio = (norm.logpdf(first) - norm.logpdf(first, loc, jnp.exp(log_scale))).sum(-1)
        ratio -= (0.5 * u**2 * DT + u * increments).sum((0, 2))
        mean = mlp(weights, "decoder", z).reshape(size.steps, size.series, size.particles, -1)
        fit = norm.logpdf(values[:, :, None], mean, NOISE).sum((0, 3))
        return -(
            jax.nn.logsumexp(fit + ratio.reshape(fit.shape), 1) - jnp.log(size.particles)
        ).sum()

    @jax.jit
    def update(weights, moments, key):
        key, used = jax.random.split(key)
        value, gradient = jax.value_and_grad(loss)(weights, used)
        change, moments = optimiser.update(gradient, moments)
        return value, (optax.apply_updates(weights, change), moments, key)

    weights = {name: jnp.asarray(x.numpy()) for name, x in nets.state_dict().items()}
    state = weights, optimiser.init(weights), jax.random.key(0)

    def step() -> float:
        nonlocal state
        value, state = jax.block_until_ready(update(*state))
        return float(value)

    return step
