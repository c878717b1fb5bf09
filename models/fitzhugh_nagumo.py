"""A neuron's voltage, and the slow recovery that is not measured."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_sde as sde

from .parts import around, expect_channels


@dataclass(frozen=True)
class FitzHughNagumo:
    """``dv = speed (v − v³/3 − w) dt`` and ``dw = speed epsilon (v + a − b w) dt``.

    Both get ``sigma dW``, and ``x ~ N(offset + gain v, noise)``. A constant current is part of
    ``w``.
    """

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        expect_channels(data, "the voltage")
        scales, spread = data.scales, data.scales.spread[0]
        usual_speed = scales.change[0] / spread / scales.typical_gap
        speed, epsilon = around("speed", usual_speed), around("epsilon", 0.2)
        a, b = pyro.sample("a", dist.Normal(0.0, 0.7)), around("b", 0.4)
        offset = pyro.sample("offset", dist.Normal(scales.mean[0], spread / 2))
        gain = around("gain", spread / 1.3, 0.3)
        sigma = around("sigma", 0.1 * usual_speed.sqrt())
        noise = around("noise", scales.change[0] / 3)

        def drift(t: Tensor, z: Tensor) -> Tensor:
            v, w = z.unbind(-1)
            return speed * torch.stack([v - v**3 / 3 - w, epsilon * (v + a - b * w)], -1)

        process = sde.SDE(drift, sigma, dist.Normal(torch.zeros(2), 1.5).to_event(1))
        with data.plate():
            z = sde.path("z", process, data, t0=data.times[:, 0])
            return sde.observe(
                "x", z, lambda t, z: dist.Normal(offset + gain * z[..., :1], noise), data
            )
