"""The base of the ready-made guides."""

from collections.abc import Callable, Hashable
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.infer.autoguide.initialization import InitMessenger
from torch import Tensor, nn

from pyro_sde import sites as path_sites
from pyro_sde.grid import Grid
from pyro_sde.parameters import register
from pyro_sde.paths import Path
from pyro_sde.plate import SeriesPlate
from pyro_sde.primitives import Defer, announce
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries

from .joint import Program, get_trace, is_per_series, ordinary_sites
from .latents import GaussianSites, start_at_median
from .loop import Noise


class Declaring:
    """A model that only declares its paths, which is how an autoguide should see it."""

    def __init__(self, model: Program) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with Defer():
            return self.model(*args, **kwargs)


def prototype(
    model: Program, visit: Callable[[Path], object], *args: Any, **kwargs: Any
) -> poutine.Trace:
    """Run a model with its latent sites at their prior medians, showing each path to ``visit``."""
    with Defer(visit), InitMessenger(start_at_median):
        return get_trace(model, *args, **kwargs)


class Guide(nn.Module):
    """Samples a model's ordinary latent sites, and proposes its paths.

    It is called as the model is, with a ``TimeSeries`` first, and sizes itself on its first call.

    Args:
        model: The model.
        sites: Makes the guide for the ordinary sites from the model, as Pyro's autoguide classes
            do. By default, one full-covariance Gaussian covers the global sites, and one for each
            series its random effects.

    Attributes:
        detaches_density: Whether those Gaussians' gradients leave out the score term. That has mean
            zero, and is all of their noise once they are exact (Roeder et al. 2017).
        held: While nothing changes between runs, a place to keep the proposals.
    """

    def __init__(self, model: Program, sites: Callable[[Program], Program] | None = None) -> None:
        super().__init__()
        self._model = (model,)  # in a tuple, so that its parameters do not become the guide's
        self._make_autoguide = sites
        self._autoguide: tuple[Program | None] = (None,)
        self.shared: GaussianSites | None = None
        self.effects: GaussianSites | None = None
        self.held: dict[Hashable, tuple[Grid, Proposal]] | None = None
        self.is_set_up = self.detaches_density = False

    @property
    def model(self) -> Program:
        return self._model[0]

    @property
    def autoguide(self) -> Program | None:
        """Made on first use, and again after copying, which makes Pyro's forget their model."""
        [found] = self._autoguide
        if self._make_autoguide and (found is None or getattr(found, "_model", ()) is None):
            self._autoguide = (self._make_autoguide(Declaring(self.model)),)
        return self._autoguide[0]

    def set_up(self, path: Path) -> None:
        """Make what ``propose`` needs for this path."""

    def propose(self, path: Path) -> Proposal:
        raise NotImplementedError

    def _propose(self, path: Path) -> Proposal:
        if self.held is None:
            return self.propose(path)
        if (key := (path.name, id(path.grid))) not in self.held:
            self.held[key] = path.grid, self.propose(path)  # the grid, so that its id stays its own
        return self.held[key][1]

    def forward(self, data: TimeSeries, *args: Any, **kwargs: Any) -> None:
        if not self.is_set_up:
            self._set_up(data, *args, **kwargs)
        register("guide", self)
        taken = announce("sde_guide", propose=self._propose).get("taken")
        plate = data.plate()  # Pyro allows one plate of a name, entered many times
        with poutine.trace() as tracer:
            if self.autoguide and (self.shared is None or self.shared.pinned is None):
                if isinstance(self.autoguide, AutoGuide):
                    self.autoguide.create_plates = lambda *args, **kwargs: plate
                self.autoguide(data, *args, **kwargs)
            else:
                noise = None if self.shared is None else self.shared(plate, self.detaches_density)
                if self.effects is not None:
                    self.effects(plate, self.detaches_density, noise)
        if not taken:
            self._publish(tracer.trace, plate, data, *args, **kwargs)

    def _set_up(self, data: TimeSeries, *args: Any, **kwargs: Any) -> None:
        with poutine.block():
            trace = prototype(self.model, self.set_up, data, *args, **kwargs)
        latent = [site for site in ordinary_sites(trace).values() if not site["is_observed"]]
        shared = [site for site in latent if not is_per_series(site)]
        effects = [site for site in latent if is_per_series(site)]
        # Beside an autoguide, `shared` only lends its coordinates to importance sampling and MCMC.
        if shared and not (self.autoguide and effects):
            self.shared = GaussianSites(shared).requires_grad_(not self.autoguide)
        if effects and not self.autoguide:
            given = sum(self.shared.sizes) if self.shared else 0
            self.effects = GaussianSites(effects, data.population, given)
        self.is_set_up = True

    def _publish(
        self, trace: poutine.Trace, plate: SeriesPlate, data: TimeSeries, *args: Any, **kwargs: Any
    ) -> None:
        """For Pyro's own algorithms: draw one path, and give its noise as the sites' values."""
        found: list[tuple[str, Tensor, Tensor, Path]] = []

        def draw(path: Path) -> None:
            proposal, noise = self.propose(path), Noise.draw(path, 1)
            start = path.start(proposal, noise.initial)
            first, (initial_name, steps_name) = start.state[:, 0], path_sites.site_names(path)
            if path.initial is not None:
                found.append(
                    (
                        initial_name,
                        first,
                        path.initial.log_prob(first) - start.log_ratio[:, 0],
                        path,
                    )
                )
            if path.dynamics.noise_size:
                draws = path.solve(start.state, noise.steps, proposal)
                value = draws["state" if path.is_discrete else "noise"][:, :, 0].transpose(0, 1)
                prior = path_sites.steps_distribution(path, first).log_prob(value)
                found.append((steps_name, value, prior - draws["log_ratio"].sum(0)[:, 0], path))

        with poutine.block(), Defer(draw):
            poutine.replay(self.model, trace)(data, *args, **kwargs)
        with plate:
            for name, value, log_density, path in found:
                path_sites.sample(name, path_sites.drawn(value, log_density), path)


class PriorGuide(Guide):
    """Proposes paths from the model itself. With ``FIVO`` this is the bootstrap filter."""

    def propose(self, path: Path) -> Proposal:
        return Proposal()
