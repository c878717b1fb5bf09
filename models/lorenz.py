"""Lorenz's convection equations."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_sde as sde

from .parts import around, expect_channels


@dataclass(frozen=True)
class Lorenz:
    """``dx = sigma (y − x) dt``, ``dy = (x (rho − z) − y) dt`` and ``dz = (x y − beta z) dt``.

    Each also gets ``diffusion dW``, and is measured with normal ``noise``. The equations fix the
    units of time and state.
    """

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        expect_channels(data, "x", "y", "z")
        scales = data.scales
        speed = (scales.change / scales.spread).mean() / scales.typical_gap
        sigma, beta = around("sigma", speed), around("beta", speed / 3)
        rho = around("rho", 1 + scales.mean[2].abs(), 0.5)
        diffusion = around("diffusion", 0.05 * scales.spread.mean() * speed.sqrt())
        noise = around("noise", scales.change.mean() / 5)

        def drift(t: Tensor, state: Tensor) -> Tensor:
            x, y, z = state.unbind(-1)
            return torch.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], -1)

        process = sde.SDE(drift, diffusion, dist.Normal(scales.mean, 2 * scales.spread).to_event(1))
        with data.plate():
            z = sde.path("z", process, data, t0=data.times[:, 0])
            return sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)
