"""A quantity that keeps returning to a level."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_sde as sde

from .parts import around, covariate_width, standardised


@dataclass(frozen=True)
class OrnsteinUhlenbeck:
    """``dz = rate (level − z) dt + sigma dW`` and ``x ~ N(z, noise)``, for each channel separately.

    Each covariate moves the level, by its row of ``effects`` for each of its standard deviations.
    """

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        scales, gap, names = data.scales, data.scales.typical_gap, data.channels
        broad = dist.Normal(scales.mean, 2 * scales.spread).to_event(1)
        rate = around("rate", torch.full_like(scales.mean, (gap * scales.span) ** -0.5), 1.5, names)
        level = pyro.sample("level", broad, infer={"labels": [names]})
        sigma = around("sigma", scales.change / gap**0.5, 1.5, names)
        noise = around("noise", scales.change / 3, 1.0, names)
        if width := covariate_width(data):
            prior = dist.Normal(0, scales.spread.expand(width, -1))
            effects = pyro.sample(
                "effects", prior.to_event(2), infer={"labels": [data.covariates, names]}
            )

        def drift(t: Tensor, z: Tensor, /, **given: Tensor) -> Tensor:
            shift = torch.cat(standardised(given, data), -1) @ effects if given else 0
            return rate * (level + shift - z)

        process = sde.SDE(drift, sigma, broad)
        with data.plate():
            z = sde.path("z", process, data, t0=data.times[:, 0], inputs=data.covariates)
            return sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)
