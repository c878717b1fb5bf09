"""``Fit``: a fitted model, and the questions it answers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyro
import torch
from torch import Tensor

from pyro_sde.arrays import pad_times, per_series
from pyro_sde.inference import Guide, Objective, RenyiELBO
from pyro_sde.inference.joint import Program, is_per_series, ordinary_sites, trace_guide
from pyro_sde.inference.renyi import renyi_mean
from pyro_sde.series import TimeSeries

from . import draws as sampling
from .optimise import optimise
from .ownership import Parameters, seeded

if TYPE_CHECKING:
    import xarray as xr


@dataclass(eq=False)
class Fit:
    """What ``fit`` returns.

    A query takes any series with the fitted channels. ``times`` is ``[time]``, or one array for
    each series. Each of its ``draws`` is one path from a filter of ``particles`` particles. It is
    random unless it or the fit has a ``seed``.

    Attributes:
        model: The fitted model; a copy, if it is a module.
        guide: Likewise.
        objective: What was optimised.
        data: The training data.
        losses: At each step; NaN where a step was not finite and was skipped.
    """

    model: Program = field(repr=False)
    guide: Program = field(repr=False)
    objective: Objective
    data: TimeSeries
    _parameters: Parameters = field(repr=False)
    losses: list[float] = field(repr=False)
    seed: int | None

    def scope(self) -> AbstractContextManager[None]:
        """Inside this, ``pyro.param`` and the model's networks hold the fitted values."""
        return self._parameters.scope()

    @property
    def params(self) -> dict[str, Tensor]:
        """A copy of every fitted ``pyro.param``, constrained."""
        with self.scope():
            return {name: x.detach().clone() for name, x in pyro.get_param_store().items()}

    def smooth(
        self,
        data: TimeSeries,
        times: Any = None,
        *,
        draws: int = 200,
        particles: int = 16,
        seed: int | None = None,
    ) -> xr.Dataset:
        """Draws of every site at ``times``, by default the data's own, given all of the data."""
        from .datasets import to_dataset

        data = self._adopt(data)
        grid, lengths = (data.times, data.lengths) if times is None else pad_times(times, len(data))
        return to_dataset(self._posterior(data, grid, draws, particles, seed), data, grid, lengths)

    def forecast(
        self,
        data: TimeSeries,
        times: Any,
        *,
        origin: Any = None,
        draws: int = 200,
        particles: int = 16,
        seed: int | None = None,
    ) -> xr.Dataset:
        """Draws of every site at ``times``, given only the data up to ``origin``.

        ``origin`` is a number, or one for each series. By default it is just before the first of
        ``times``. Later data are cut off before anything reads them.
        """
        data = self._adopt(data)
        first = pad_times(times, len(data))[0][:, 0]
        # A time computed in float32, or in another way, may fall just after the row it means.
        rounding = (4e-7 * first.abs()).clamp(max=0.1 * data.scales.smallest_gap)
        latest = first - rounding.clamp(min=1e-6 * data.scales.smallest_gap)
        origin = latest if origin is None else per_series(origin, len(data), "origin")
        if (origin > first).any():
            raise ValueError("times must not be before origin. For earlier times, use smooth().")
        return self.smooth(data.until(origin), times, draws=draws, particles=particles, seed=seed)

    def simulate(
        self, times: Any, *, series: int | None = None, draws: int = 200, seed: int | None = None
    ) -> xr.Dataset:
        """Draws of new series that start at the first of ``times``; by default, of one series."""
        from .datasets import to_dataset

        blank = TimeSeries.unobserved(times, self.data.channels, series)
        blank = blank.replace(scales=self.data.scales)
        with self._query(seed):
            found = sampling.new_series(self.model, self.guide, self.data, blank, draws)
        return to_dataset(found, blank, blank.times, blank.lengths)

    def log_evidence(
        self, data: TimeSeries, *, draws: int = 32, particles: int = 64, seed: int | None = None
    ) -> float:
        """An estimate of ``log p(data)``, with every latent site integrated over its prior.

        It is the log of an unbiased estimate, so on average it is too low.
        """
        found = self._posterior(self._adopt(data), None, draws, particles, seed)
        if found.log_weight.any():
            return float(renyi_mean(found.log_weight + found.log_likelihood.sum(1), 0))
        return float(renyi_mean(found.log_likelihood.T, 0).sum())

    def to_arviz(
        self,
        data: TimeSeries | None = None,
        *,
        draws: int = 200,
        particles: int = 16,
        seed: int | None = None,
    ) -> Any:
        """The posterior for ``data``, by default the training data, as ArviZ reads it."""
        from .datasets import to_arviz

        data = self._adopt(self.data if data is None else data)
        return to_arviz(self._posterior(data, data.times, draws, particles, seed), data)

    def _adopt(self, data: TimeSeries) -> TimeSeries:
        """``data`` with the channels in the fitted order, and the fitted scales."""
        if not isinstance(data, TimeSeries) or data.is_blank:
            raise TypeError(
                "data must be a TimeSeries with values. For new series, use simulate()."
            )
        fitted, numbers = self.data.channels, tuple(range(len(self.data.channels)))
        values = data.values
        if set(data.channels) == set(fitted):
            values = values[..., [data.channels.index(name) for name in fitted]]
        elif len(data.channels) != len(fitted) or numbers not in (data.channels, fitted):
            raise ValueError(f"data has the channels {data.channels}, but the fit has {fitted}.")
        return data[:].replace(values=values, channels=fitted, scales=self.data.scales)

    @contextmanager
    def _query(self, seed: int | None) -> Iterator[None]:
        with seeded(self.seed if seed is None else seed), self.scope():
            yield

    def _posterior(
        self, data: TimeSeries, times: Tensor | None, draws: int, particles: int, seed: int | None
    ) -> sampling.Draws:
        with self._query(seed), self._effects_for(data):
            return sampling.posterior(self.model, self.guide, data, times, draws, particles)

    @contextmanager
    def _effects_for(self, data: TimeSeries) -> Iterator[None]:
        """Fitted random effects describe the training series in full; other data need their own."""
        guide = self.guide
        if _same(data, self.data):
            yield
        elif isinstance(guide, Guide) and guide.effects is not None:
            fitted, guide.effects = guide.effects, copy.deepcopy(guide.effects)
            guide.effects.reset(len(data))
            parameters = list(guide.effects.parameters())
            try:
                optimise(
                    RenyiELBO(),
                    self.model,
                    guide,
                    data,
                    lambda: parameters,
                    steps=300,
                    learning_rate=0.1,
                    batch_size=len(data),
                    progress=False,
                )
                yield
            finally:
                guide.effects = fitted
                self._parameters.forget(parameters)
        else:
            with torch.no_grad():
                sites = ordinary_sites(trace_guide(guide, self.data)[0])
            if names := [name for name, site in sites.items() if is_per_series(site)]:
                raise NotImplementedError(
                    f"This guide's {names} were fitted to the whole of the training series, and do "
                    "not hold for other data. Fit with the default guide, which infers them anew."
                )
            yield


def _same(first: TimeSeries, second: TimeSeries) -> bool:
    return (
        torch.equal(first.times, second.times)
        and torch.equal(first.mask, second.mask)
        and torch.equal(first.values.nan_to_num(), second.values.nan_to_num())
    )
