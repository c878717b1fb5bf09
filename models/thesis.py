"""The latent SDE of Yudin's thesis (2020), equation 23, as written."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import pyro_sde as sde


class ThesisSDE(nn.Module):
    """``z(0) ~ N(0, I)``, ``dz = f(z, t) dt + G(z, t) dB``, and a normal network decoder.

    ``G`` is diagonal, with a network for each coordinate. Time is counted so that a series lasts 1,
    and values are not scaled. ``sde.thesis.fit`` trains it as the thesis does.

    Args:
        latent_dim: The size of the state.
        hidden_size: The width of each network.
        diffusion: False for the variant with ``G = 0``.
    """

    def __init__(self, latent_dim: int = 6, hidden_size: int = 32, diffusion: bool = True) -> None:
        super().__init__()
        self.latent_dim, self.hidden_size, self.diffusion = latent_dim, hidden_size, diffusion

    def forward(self, data: sde.TimeSeries) -> Tensor:
        if not hasattr(self, "field"):  # not in __init__, so that the seed of a fit covers it
            self._set_up(len(data.channels))
        sde.register("thesis", self)
        span = data.scales.span

        def drift(t: Tensor, z: Tensor, start: Tensor) -> Tensor:
            return self.field(torch.cat([z, (t - start) / span], -1)) / span

        def diffusion(t: Tensor, z: Tensor, start: Tensor) -> Tensor:
            # All the coordinates' networks at once: [..., state, hidden].
            of_state, of_time, bias, outgoing = self.spread
            hidden = softplus(
                z[..., None] * of_state + ((t - start) / span)[..., None] * of_time + bias
            )
            return ((hidden * outgoing).sum(-1) + self.spread_bias).sigmoid() / span**0.5

        def emission(t: Tensor, z: Tensor) -> dist.Normal:
            mean, scale = self.decoder(z).chunk(2, -1)
            return dist.Normal(mean, softplus(scale) + 1e-4)

        initial = dist.Normal(torch.zeros(self.latent_dim), 1.0).to_event(1)
        process = sde.SDE(drift, diffusion if self.diffusion else None, initial, method="euler")
        with data.plate():
            start, dt = data.times[:, 0], data.scales.typical_gap
            z = sde.path("z", process, data, dt=dt, t0=start, inputs={"start": start})
            return sde.observe("x", z, emission, data)

    def _set_up(self, channels: int) -> None:
        size, hidden = self.latent_dim, self.hidden_size
        self.field = nn.Sequential(
            nn.Linear(size + 1, hidden), nn.Softplus(), nn.Linear(hidden, size)
        )
        self.decoder = nn.Sequential(
            nn.Linear(size, hidden),
            nn.Softplus(),
            nn.Linear(hidden, hidden),
            nn.Softplus(),
            nn.Linear(hidden, 2 * channels),
        )
        if self.diffusion:
            limits = torch.tensor([2.0, 2.0, 2.0, hidden]).rsqrt()[:, None, None]  # as nn.Linear's
            self.spread = nn.Parameter((2 * torch.rand(4, size, hidden) - 1) * limits)
            self.spread_bias = nn.Parameter(torch.zeros(size))
