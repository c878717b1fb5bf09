"""Returns whose variance wanders."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
from torch import Tensor

import pyro_sde as sde

from .parts import around, expect_channels


@dataclass(frozen=True)
class StochasticVolatility:
    """``dh = rate (level − h) dt + sigma dW``, and each return ``x ~ N(mean, exp(h / 2))``."""

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        expect_channels(data, "returns")
        scales, spread = data.scales, data.scales.spread[0]
        if scales.change < 0.6 * spread:
            raise ValueError(
                f"{data.channels[0]!r} changes little from one time to the next, as a price does. "
                "This model takes returns: the differences of the price's logarithm."
            )
        mean = pyro.sample("mean", dist.Normal(scales.mean[0], spread / 4))
        level = pyro.sample("level", dist.Normal(2 * spread.log(), 1.0))
        rate = around("rate", 0.04 / scales.typical_gap)
        sigma = around("sigma", 0.2 / scales.typical_gap**0.5, 0.7)
        stationary = dist.Normal(level[None], sigma / (2 * rate).sqrt()).to_event(1)
        process = sde.SDE(lambda t, h: rate * (level - h), sigma, stationary)
        with data.plate():
            z = sde.path("z", process, data, dt=scales.typical_gap, t0=data.times[:, 0])
            return sde.observe("x", z, lambda t, h: dist.Normal(mean, (h / 2).exp()), data)
