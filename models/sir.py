"""An epidemic in a closed population, seen through counts of the ill."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_sde as sde

from .parts import around, expect_channels


@dataclass(frozen=True)
class SIR:
    """Infections at the rate ``beta S I / population``, and recoveries at ``gamma I``.

    The state is ``(S, I)``, with the noise that chance gives to both flows. The channel counts
    those ill at each time, not new cases: it is negative binomial, with the mean ``I``.

    Args:
        population: Who can be infected; nearly all of them are susceptible at first.
    """

    population: float

    def __call__(self, data: sde.TimeSeries) -> Tensor:
        expect_channels(data, "the number ill")
        if (highest := float(data.values.nan_to_num().max())) >= self.population:
            raise ValueError(f"population must exceed the highest count, {highest:g}.")
        scales = data.scales
        gamma = around("gamma", 5 / scales.span)
        beta = pyro.deterministic("beta", gamma * around("r0", 2.5, 0.6))
        dispersion = around("dispersion", 20.0, 1.5)

        def flows(z: Tensor) -> tuple[Tensor, Tensor]:
            return beta * z[..., 0] * z[..., 1] / self.population, gamma * z[..., 1]

        def drift(t: Tensor, z: Tensor) -> Tensor:
            infections, recoveries = flows(z)
            return torch.stack([-infections, infections - recoveries], -1)

        def diffusion(t: Tensor, z: Tensor) -> Tensor:
            a, b = (flow.sqrt() for flow in flows(z))
            return torch.stack([torch.stack([-a, 0 * b], -1), torch.stack([a, -b], -1)], -2)

        def count(t: Tensor, z: Tensor) -> dist.NegativeBinomial:
            return dist.NegativeBinomial(dispersion, logits=(z[..., 1:] / dispersion).log())

        first = torch.tensor([self.population, 1 + 0.02 * float(scales.mean)])
        initial = dist.LogNormal(first.log(), torch.tensor([1e-3, 1.5])).to_event(1)
        with data.plate():
            process = sde.SDE(drift, diffusion, initial, positive=True)
            z = sde.path("z", process, data, t0=data.times[:, 0])
            return sde.observe("x", z, count, data)
