"""A predator and its prey."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_sde as sde

from .parts import around, expect_channels


@dataclass(frozen=True)
class LotkaVolterra:
    """``du = (alpha − beta v) u dt`` for the prey, and ``dv = (delta u − gamma) v dt``.

    Each is measured with log-normal ``noise``.

    Args:
        prey: Which of the two channels that is.
        stochastic: Whether growth rates fluctuate too, by ``sigma dW``.
    """

    prey: str | int
    stochastic: bool = True

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        expect_channels(data, "the prey", "the predator")
        names, wanted = [str(name).casefold() for name in data.channels], str(self.prey).casefold()
        if wanted not in names:
            raise ValueError(f"prey must be one of {data.channels}, not {self.prey!r}.")
        scales, prey = data.scales, names.index(wanted)
        speed = (scales.change / scales.mean.abs()).mean() / scales.typical_gap
        alpha, gamma = around("alpha", speed), around("gamma", speed)
        beta = around("beta", speed / scales.mean[1 - prey].abs())
        delta = around("delta", speed / scales.mean[prey].abs())
        noise = around("noise", torch.full((2,), 0.2), 0.7, data.channels)
        sigma = around("sigma", 0.15 * speed.sqrt(), 0.7) if self.stochastic else None

        def drift(t: Tensor, z: Tensor) -> Tensor:
            growth = [alpha - beta * z[..., 1 - prey], delta * z[..., prey] - gamma]
            return z * torch.stack(growth[::-1] if prey else growth, -1)

        initial = dist.LogNormal(scales.mean.abs().log(), 1.5).to_event(1)
        diffusion = None if sigma is None else lambda t, z: sigma * z
        with data.plate():
            process = sde.SDE(drift, diffusion, initial, positive=True)
            z = sde.path("z", process, data, t0=data.times[:, 0])
            return sde.observe("x", z, lambda t, z: dist.LogNormal(z.log(), noise), data)
