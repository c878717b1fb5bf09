"""The default guide for a model's ordinary latent sites."""

import math
from contextlib import ExitStack
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import biject_to

from pyro_sde.plate import NAME, SeriesPlate
from pyro_sde.sites import drawn

from .joint import Site, is_per_series

_FIRST_SCALE = 0.1


def robust_location_scale(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The median along axis 0, and the standard deviation that the quartiles suggest, or 1."""
    low, middle, high = draws.detach().nanquantile(draws.new_tensor([0.25, 0.5, 0.75]), 0)
    spread = (high - low) / 1.349
    return middle.nan_to_num(0, 0, 0), torch.where((spread > 0) & spread.isfinite(), spread, 1)


def start_at_median(site: Site) -> Tensor:
    """A site's first value."""
    support = site["fn"].support
    if support.is_discrete:
        raise ValueError(
            f"The site {site['name']!r} is discrete, but guides here are continuous. Sum it out, "
            "for instance with dist.MixtureSameFamily."
        )
    transform = biject_to(support)
    return transform(transform.inv(site["fn"].sample((255,))).median(0).values)


class _Coordinates(nn.Module):
    """Standardised, unconstrained coordinates for one site."""

    centre: Tensor
    spread: Tensor

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.name, self.event_dim = site["name"], site["fn"].event_dim
        self.transform = biject_to(site["fn"].support)
        self.frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
        if any(frame.name != NAME and frame.size != frame.full_size for frame in self.frames):
            raise ValueError(
                f"{self.name!r} is in a subsampled plate; give the guide sites=AutoNormal."
            )
        draws = self.transform.inv(site["fn"].sample((255,)))
        self.series_axis = None
        if is_per_series(site):  # all series start alike
            self.series_axis = len(site["fn"].batch_shape) - 1
            draws = draws.movedim(self.series_axis + 1, 1)[:, :16].flatten(0, 1)
        centre, spread = robust_location_scale(draws)
        self.register_buffer("centre", centre)
        # A vague prior says nothing of how far the optimiser should step.
        self.register_buffer("spread", spread.minimum(centre.abs().clamp(min=1)))

    def sample(self, standard: Tensor, log_density: Tensor) -> None:
        """Run the site at ``standard`` ``[..., coordinate]``, of ``log_density`` ``[...]``."""
        free = self.centre + self.spread * standard.reshape(standard.shape[:-1] + self.centre.shape)
        free = free if self.series_axis is None else free.movedim(0, self.series_axis)
        value = self.transform(free)
        batch_shape = value.shape[: value.dim() - self.event_dim]
        stretch = self.transform.log_abs_det_jacobian(free, value).reshape(*batch_shape, -1).sum(-1)
        # Spread evenly over the site's batch, since only the sum over it is ever used.
        share = (log_density - self.spread.log().sum()) * (
            log_density.numel() / batch_shape.numel()
        )
        with ExitStack() as plates:
            for frame in self.frames:
                if frame.name != NAME:
                    plates.enter_context(pyro.plate(frame.name, frame.size, dim=frame.dim))
            pyro.sample(self.name, drawn(value, share - stretch))


class GaussianSites(nn.Module):
    """A full-covariance Gaussian over some sites, in unconstrained space.

    Args:
        sites: Either global sites, or sites in the plate over series.
        population: For the latter, how many series there are. Each gets a Gaussian of its own.
    """

    def __init__(self, sites: list[Site], population: int | None = None) -> None:
        super().__init__()
        coordinates = [_Coordinates(site) for site in sites]
        self.sites: Any = nn.ModuleList(coordinates)
        self.sizes = [site.centre.numel() for site in coordinates]
        self.reset(population)

    def reset(self, population: int | None) -> None:
        shape = (*(() if population is None else (population,)), sum(self.sizes))
        self.loc = nn.Parameter(torch.zeros(shape, dtype=next(self.buffers()).dtype))
        self.log_scale = nn.Parameter(torch.full_like(self.loc, math.log(_FIRST_SCALE)))
        self.correlation = nn.Parameter(self.loc.new_zeros(*shape, shape[-1]))

    def forward(self, plate: SeriesPlate) -> None:
        parameters: list[Tensor] = [self.loc, self.log_scale, self.correlation]
        with ExitStack() as stack:
            if self.loc.dim() > 1:
                if plate.size != len(self.loc):
                    raise ValueError(
                        f"This guide has random effects for {len(self.loc)} series, but the data "
                        f"has {plate.size}. Use data.minibatch(index) for some of the same series."
                    )
                indices = stack.enter_context(plate)
                parameters = [x[indices] for x in parameters]
            loc, log_scale, correlation = parameters
            noise = torch.randn_like(loc)
            mixed = noise + (correlation.tril(-1) @ noise[..., None])[..., 0]
            values = (loc + log_scale.exp() * mixed).split(self.sizes, -1)
            densities = (-0.5 * noise**2 - 0.5 * math.log(2 * math.pi) - log_scale).split(
                self.sizes, -1
            )
            for site, value, log_density in zip(self.sites, values, densities, strict=True):
                site.sample(value, log_density.sum(-1))
