"""A neural SDE in a latent space, seen through a neural decoder."""

import math
from typing import Literal

import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyro_sde as sde

from .parts import covariate_width, network, standardised

_RADIUS = 5.0  # the data lie within a few units of the origin
# Many mechanisms have products of states, which tanh units learn slowly. In a state larger than
# this, such terms overfit, and carry long forecasts away. Behind one channel, the other coordinates
# are arbitrary, and their products only make the filter lose its way.
_PRODUCTS_UP_TO = 8
_LIMIT = 10.0  # on those terms, in units of the data's usual speed


class LatentSDE(nn.Module):
    """``dz = f(z) dt + g(z) dW`` and ``x ~ N(decoder(z), σ)``, with everything learned.

    The first data it sees fix its units of time and of each channel, and start the decoder at their
    principal components. It then takes and gives values in the user's units. The drift is bounded
    near the data and pulls back from beyond them, so forecasts cannot run away. Covariates enter
    the drift, and an event moves the state by a learned vector times its amount.

    Args:
        num_channels: Of the data, if that is to be checked.
        latent_dim: The size of the state; by default two more than the channels, and up to 32.
        hidden_size: The width of the drift and decoder networks.
        diffusion: Diagonal, and ``"constant"`` or dependent on the ``"state"``; None for an ODE.
        decoder: ``"linear"``, or ``"neural"`` to add a network to that.
        steps_per_gap: Solver steps in the data's median gap.
        noise_floor: The least observation noise, as a share of each channel's spread. It keeps a
            constant channel from dominating the fit. A large one gives a state that follows the
            data's broad course and not their detail.
    """

    mean: Tensor  # [channel]
    spread: Tensor
    gap: Tensor  # the median one
    speed: Tensor  # how far the standardised data move in that time

    def __init__(
        self,
        num_channels: int | None = None,
        latent_dim: int | None = None,
        hidden_size: int = 32,
        diffusion: Literal["constant", "state"] | None = "constant",
        decoder: Literal["linear", "neural"] = "neural",
        steps_per_gap: int = 1,
        noise_floor: float = 1e-3,
    ) -> None:
        super().__init__()
        if any(
            x is not None and x < 1 for x in (num_channels, latent_dim, hidden_size, steps_per_gap)
        ):
            raise ValueError(
                "num_channels, latent_dim, hidden_size and steps_per_gap must be at least 1."
            )
        if diffusion not in ("constant", "state", None):
            raise ValueError(f"diffusion must be 'constant', 'state' or None, not {diffusion!r}.")
        if decoder not in ("linear", "neural"):
            raise ValueError(f"decoder must be 'linear' or 'neural', not {decoder!r}.")
        if not 0 <= noise_floor < math.inf:
            raise ValueError(f"noise_floor must be a number from 0 up, not {noise_floor}.")
        self.num_channels, self.latent_dim, self.hidden_size = num_channels, latent_dim, hidden_size
        self.steps_per_gap, self.noise_floor = steps_per_gap, noise_floor
        self.options = {"diffusion": diffusion, "decoder": decoder}
        self.is_set_up = False

    def forward(self, data: sde.TimeSeries) -> Tensor:
        if self.num_channels not in (None, len(data.channels)):
            raise ValueError(
                f"num_channels is {self.num_channels}, but the data has {len(data.channels)} "
                f"channels: {data.channels}."
            )
        if not self.is_set_up:  # not in __init__, so that the seed of a fit covers it
            self._set_up(data)
        sde.register("latent_sde", self)
        initial = dist.Normal(self.initial_loc, self.initial_log_scale.exp()).to_event(1)

        def drift(t: Tensor, z: Tensor, /, **given: Tensor) -> Tensor:
            return self.drift(t, z, *standardised(given, data))

        def jump(t: Tensor, z: Tensor, /, **given: Tensor) -> Tensor:
            amounts = [given[k] / math.hypot(*data.scales.extras[k]) for k in data.events]
            return z + torch.cat(amounts, -1) @ self.kicks

        process = sde.SDE(drift, self.diffusion if self.options["diffusion"] else None, initial)
        with data.plate():
            # From the first listed time, so that missing values there can be filled in too.
            z = sde.path(
                "z",
                process,
                data,
                dt=self.gap / self.steps_per_gap,
                t0=data.times[:, 0],
                inputs=data.covariates,
                jump=jump if data.events else None,
            )
            return sde.observe("x", z, self.emission, data)

    def drift(self, t: Tensor, z: Tensor, *covariates: Tensor) -> Tensor:
        """``[..., latent]``, for each of the user's units of time."""
        features, inside = (
            torch.cat([z, *covariates], -1) if covariates else z,
            z.clamp(-_RADIUS, _RADIUS),
        )
        # The decay brings a path that strays from the data back to their mean.
        learned = self.field(features) - self.logit_decay.sigmoid() * z
        if self.has_products:
            left, right = self.factors(inside).chunk(2, -1)
            learned = (
                learned
                + _LIMIT * (self.mixture(torch.cat([inside, left * right], -1)) / _LIMIT).tanh()
            )
        outside = z - inside
        return (self.speed * learned - 0.5 * outside) / float(self.gap)

    def diffusion(self, t: Tensor, z: Tensor) -> Tensor:
        log_scale = self.log_diffusion
        if self.options["diffusion"] == "state":
            log_scale = log_scale + self.roughness(z)
        return log_scale.exp() * (self.speed / float(self.gap) ** 0.5)

    def emission(self, t: Tensor, z: Tensor) -> dist.Normal:
        standard = (
            self.readout(z) + self.bend(z)
            if self.options["decoder"] == "neural"
            else self.readout(z)
        )
        noise = self.log_noise.exp() + self.noise_floor
        return dist.Normal(self.mean + self.spread * standard, self.spread * noise)

    def decaying(self) -> list[nn.Module]:
        """The networks whose weights ``fit`` shrinks, so that few data give a simple model."""
        return [x for name, x in self.named_children() if name in ("field", "bend", "roughness")]

    def _set_up(self, data: sde.TimeSeries) -> None:
        self.num_channels = channels = len(data.channels)
        self.latent_dim = size = self.latent_dim or min(channels + 2, 32)
        hidden, scales = self.hidden_size, data.scales
        self.register_buffer("mean", scales.mean)
        self.register_buffer("spread", scales.spread)
        self.register_buffer("gap", torch.tensor(scales.typical_gap, dtype=torch.float64))
        values = (data.values - self.mean) / self.spread
        self.register_buffer("speed", self._speed(data, values))

        self.field = network(size + covariate_width(data), hidden, 2, size)
        if data.events:
            self.kicks = nn.Parameter(torch.zeros(len(data.events), size))
        self.has_products = channels > 1 and size <= _PRODUCTS_UP_TO
        if self.has_products:
            self.factors, self.mixture = (
                nn.Linear(size, 4 * size),
                nn.Linear(3 * size, size, bias=False),
            )
            nn.init.zeros_(self.mixture.weight)
        self.logit_decay = nn.Parameter(torch.full((size,), -0.5))
        self.readout = nn.Linear(size, channels)
        if self.options["decoder"] == "neural":
            self.bend = network(size, hidden, 1, channels)
        if self.options["diffusion"]:
            self.log_diffusion = nn.Parameter(torch.full((size,), -1.0))
        if self.options["diffusion"] == "state":
            self.roughness = network(size, hidden, 1, size)
        self.log_noise = nn.Parameter(torch.full((channels,), -1.5))
        self.initial_loc = nn.Parameter(torch.zeros(size))
        self.initial_log_scale = nn.Parameter(torch.zeros(size))
        if not data.is_blank:
            self._start_at_principal_components(values[data.observed].nan_to_num())
        self.is_set_up = True

    def _speed(self, data: sde.TimeSeries, values: Tensor) -> Tensor:
        series, rows = data.observed.nonzero(as_tuple=True)
        gaps = (data.times[series, rows].diff() / self.gap).clamp(min=1).to(values)
        changes = (values[series, rows].diff(dim=0) / gaps[:, None])[series.diff() == 0]
        return changes.square().nanmean().sqrt().nan_to_num(0.3).clamp(0.05, 1)

    @torch.no_grad()
    def _start_at_principal_components(self, rows: Tensor) -> None:
        variances, axes = torch.linalg.eigh(rows.T.double() @ rows.double() / len(rows))
        count = min(self.readout.weight.shape)
        loadings = (axes * variances.clamp(min=0).sqrt()).flip(1)[:, :count]
        self.readout.bias.zero_()
        self.readout.weight.mul_(0.1)
        self.readout.weight[:, :count] = loadings
