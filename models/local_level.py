"""A level that wanders, seen through noise."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_sde as sde

from .parts import around


@dataclass(frozen=True)
class LocalLevel:
    """``dz = sigma dW`` and ``x ~ N(z, noise)``, for each channel separately."""

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        scales = data.scales
        sigma = around("sigma", scales.change / (4 * scales.typical_gap) ** 0.5, 1.5, data.channels)
        noise = around("noise", scales.change / 2, 1.5, data.channels)
        initial = dist.Normal(scales.mean, 3 * scales.spread).to_event(1)
        process = sde.SDE(lambda t, z: torch.zeros_like(z), sigma, initial)
        with data.plate():
            # Without drift, a step of any length is exact.
            z = sde.path("z", process, data, dt=scales.typical_gap, t0=data.times[:, 0])
            return sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)
