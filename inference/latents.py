"""The default guide for a model's ordinary latent sites."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pyro
import torch
from pyro.distributions import MultivariateStudentT
from torch import Tensor, nn
from torch.distributions import biject_to

from pyro_sde.laws import LOG_ROOT_TWO_PI, matvec, solve_lower
from pyro_sde.plate import NAME, SeriesPlate
from pyro_sde.sites import drawn

from .joint import Site, is_per_series

_FIRST_SCALE = 0.1
_COUPLING = 0.3  # the unit of a random effect's dependence on the global sites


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
        self.labels = site["infer"].get("labels", ())  # replaying a guide replaces the model's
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
        if self.series_axis is None:  # a vague prior overstates how far the optimiser should step
            spread = (spread * spread.minimum(centre.abs().clamp(min=1))).sqrt()
        self.register_buffer("spread", spread)

    def free(self, standard: Tensor) -> Tensor:
        return self.centre + self.spread * standard.reshape(standard.shape[:-1] + self.centre.shape)

    def standardise(self, value: Tensor) -> Tensor:
        return ((self.transform.inv(value) - self.centre) / self.spread).flatten()

    def sample(self, standard: Tensor, log_density: Tensor) -> None:
        """Run the site at ``standard`` ``[..., coordinate]``, of ``log_density`` ``[...]``."""
        free = self.free(standard)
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
            pyro.sample(self.name, drawn(value, share - stretch), infer={"labels": self.labels})


class GaussianSites(nn.Module):
    """A full-covariance Gaussian over some sites, in standardised, unconstrained coordinates.

    Args:
        sites: Either global sites, or sites in the plate over series.
        population: For the latter, how many series there are. Each gets a Gaussian of its own.
        given: And how many global coordinates there are, on which its mean depends linearly.

    Attributes:
        pinned: A point to give in place of a draw, with log-density 0.
        degrees: If set, draws have the heavier tails of a Student t, for importance sampling.
        latest: The last point given.
    """

    unwatched = ("latest",)

    def __init__(self, sites: list[Site], population: int | None = None, given: int = 0) -> None:
        super().__init__()
        coordinates = [_Coordinates(site) for site in sites]
        self.sites: Any = nn.ModuleList(coordinates)
        self.sizes, self.given = [site.centre.numel() for site in coordinates], given
        self.pinned: Tensor | None = None
        self.degrees: int | None = None
        self.latest = torch.empty(0)
        self.reset(population)

    def reset(self, population: int | None) -> None:
        shape = (*(() if population is None else (population,)), sum(self.sizes))
        self.loc = nn.Parameter(torch.zeros(shape, dtype=next(self.buffers()).dtype))
        self.log_scale = nn.Parameter(torch.full_like(self.loc, math.log(_FIRST_SCALE)))
        # Beside the lower triangle, the columns for the global coordinates.
        self.correlation = nn.Parameter(self.loc.new_zeros(*shape, shape[-1] + self.given))

    def moments(self, index: Any = ..., noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean given the global coordinates' standard ``noise``, and a covariance factor."""
        size, mixing = sum(self.sizes), self.correlation[index]
        mean, scale = self.loc[index], self.log_scale[index].exp()
        if noise is not None:
            mean = mean + _COUPLING * matvec(mixing[..., size:], noise)
        return mean, scale[..., None] * (mixing[..., :size].tril(-1) + torch.eye(size).to(scale))

    def values(self, points: Tensor) -> dict[str, Tensor]:
        """Each site's values at ``points`` ``[..., coordinate]``."""
        parts = zip(self.sites, points.split(self.sizes, -1), strict=True)
        return {site.name: site.transform(site.free(part)) for site, part in parts}

    def forward(
        self, plate: SeriesPlate, detaches_density: bool, given: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the sites. Gives the point's standard noise: as drawn, and as the density sees it."""
        with ExitStack() as stack:
            index = ...
            if self.loc.dim() > 1:
                if plate.size != len(self.loc):
                    raise ValueError(
                        f"This guide has random effects for {len(self.loc)} series, but the data "
                        f"has {plate.size}. Use data.minibatch(index) for some of the same series."
                    )
                index = stack.enter_context(plate)
            mean, root = self.moments(index, given and given[0])
            identity = torch.eye(mean.shape[-1], dtype=mean.dtype)
            tails = self.degrees and MultivariateStudentT(self.degrees, 0 * identity[0], identity)
            if self.pinned is not None:
                point, noise = self.pinned, solve_lower(root, self.pinned - mean)
            else:
                noise = torch.randn_like(mean) if not tails else tails.rsample(mean.shape[:-1])
                point = mean + matvec(root, noise)
            seen = noise
            if detaches_density and point.requires_grad:
                mean, root = mean.detach(), root.detach()
                if given:
                    coupling = _COUPLING * self.correlation[index][..., sum(self.sizes) :].detach()
                    mean = mean + matvec(coupling, given[1] - given[1].detach())
                seen = solve_lower(root, point - mean)
            density = -0.5 * seen**2 - LOG_ROOT_TWO_PI
            if tails:
                density = tails.log_prob(seen).unsqueeze(-1) / len(identity)
            density = density - root.diagonal(0, -2, -1).log()
            density = density if self.pinned is None else torch.zeros_like(density)
            for site, *parts in zip(
                self.sites, point.split(self.sizes, -1), density.split(self.sizes, -1), strict=True
            ):
                site.sample(parts[0], parts[1].sum(-1))
        self.latest = point.detach()
        return noise, seen


@contextmanager
def setting(target: object | None, **attributes: Any) -> Iterator[None]:
    """Change some attributes for a while."""
    before = {name: getattr(target, name) for name in attributes} if target is not None else {}
    try:
        for name in before:
            setattr(target, name, attributes[name])
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)
