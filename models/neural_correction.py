"""A known drift, and a network for what it leaves out."""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyro_sde as sde

from .parts import covariate_width, network, standardised


class NeuralCorrection(nn.Module):
    """``dz = (known(t, z) + network(z, covariates)) dt + sigma dW``, and ``x ~ N(z, noise)``.

    The state is the channels, in their own units. The network starts at zero and is bounded, and a
    penalty on its weights keeps it there unless the data disagree.

    Args:
        known: The drift so far: a function, or a module whose parameters are then fitted too.
        hidden_size: The network's width.
    """

    def __init__(self, known: Callable[[Tensor, Tensor], Tensor], hidden_size: int = 32) -> None:
        super().__init__()
        self.known, self.hidden_size = known, hidden_size

    def forward(self, data: sde.TimeSeries) -> Tensor:
        scales, size = data.scales, len(data.channels)
        if not hasattr(self, "correction"):  # not in __init__, so that the seed of a fit covers it
            self.correction = network(size + covariate_width(data), self.hidden_size, 1, size)
            self.log_sigma = nn.Parameter(torch.full((size,), -1.0))
            self.log_noise = nn.Parameter(torch.full((size,), -1.0))
        sde.register("neural_correction", self)
        pyro.factor("penalty", -sum(x.square().sum() for x in self.correction.parameters()) / 2)
        speed = scales.change / scales.typical_gap
        sigma = self.log_sigma.exp() * speed * scales.typical_gap**0.5
        noise = (self.log_noise.exp() + 1e-3) * scales.change

        def drift(t: Tensor, z: Tensor, /, **given: Tensor) -> Tensor:
            features = [(z - scales.mean) / scales.spread, *standardised(given, data)]
            return self.known(t, z) + speed * self.correction(torch.cat(features, -1))

        process = sde.SDE(drift, sigma, dist.Normal(scales.mean, 2 * scales.spread).to_event(1))
        with data.plate():
            z = sde.path("z", process, data, t0=data.times[:, 0], inputs=data.covariates)
            return sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)
