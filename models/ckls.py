"""The short interest rate of Chan, Karolyi, Longstaff and Sanders."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
from torch import Tensor

import pyro_sde as sde

from .parts import around, expect_channels


@dataclass(frozen=True)
class CKLS:
    """``dr = rate (level − r) dt + sigma r^gamma dW``, observed without noise.

    ``gamma`` is 0 for Vasicek's model and ½ for that of Cox, Ingersoll and Ross.
    """

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        expect_channels(data, "a positive rate")
        scales, usual = data.scales, data.scales.mean.abs()
        rate = around("rate", 3 / scales.span, 1.5)
        level = around("level", usual[0], 0.7)
        gamma = pyro.sample("gamma", dist.Uniform(0.0, 2.0))
        # The data fix the diffusion at the usual rate whatever gamma is, unlike sigma.
        volatility = around("volatility", scales.change[0] / scales.typical_gap**0.5)
        pyro.deterministic("sigma", volatility / usual[0] ** gamma)
        process = sde.SDE(
            drift=lambda t, r: rate * (level - r),
            diffusion=lambda t, r: volatility * (gamma * (r / usual).log()).exp(),
            initial=dist.LogNormal(usual.log(), 1.5).to_event(1),
            positive=True,
        )
        with data.plate():
            z = sde.path("z", process, data, t0=data.times[:, 0])
            return sde.observe("x", z, lambda t, r: dist.Delta(r), data)
