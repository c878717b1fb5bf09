"""The double well's posterior in dynestyx, by its extended Kalman filter and NUTS.

Reads times and values as JSON on standard input, and prints the seconds taken and the draws.
"""

import json
import sys
import time

import dynestyx as dsx
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from dynestyx.inference.configs.filter import ContinuousTimeEKFConfig
from dynestyx.models import LinearGaussianObservation
from numpyro.infer import MCMC, NUTS


def model(times, values, noise):
    depth = numpyro.sample("depth", dist.LogNormal(0.0, 1.0))
    sigma = numpyro.sample("sigma", dist.LogNormal(0.0, 1.0))
    dynamics = dsx.DynamicalModel(
        initial_condition=dist.MultivariateNormal(jnp.zeros(1), jnp.eye(1)),
        state_evolution=dsx.ContinuousTimeStateEvolution(
            drift=lambda z, u, t: depth * z * (1 - z**2),
            diffusion=dsx.FullDiffusion(sigma * jnp.eye(1)),
        ),
        observation_model=LinearGaussianObservation(H=jnp.eye(1), R=noise**2 * jnp.eye(1)),
    )
    with dsx.Filter(ContinuousTimeEKFConfig()):
        dsx.sample("z", dynamics, obs_times=times, obs_values=values)


if __name__ == "__main__":
    times, values, noise = json.load(sys.stdin)
    start = time.perf_counter()
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0), jnp.array(times), jnp.array(values), noise)
    draws = {name: mcmc.get_samples()[name].tolist() for name in ("depth", "sigma")}
    print(json.dumps([time.perf_counter() - start, draws]))
