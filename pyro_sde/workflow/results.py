"""``Fit``: a fitted model, and the questions it answers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

import pyro
import torch
from torch import Tensor

from pyro_sde import limits
from pyro_sde.arrays import per_series
from pyro_sde.dynamics import Diffusion
from pyro_sde.engine import on_device
from pyro_sde.inference import Objective
from pyro_sde.inference.joint import Program
from pyro_sde.inference.latents import setting
from pyro_sde.inference.renyi import renyi_mean
from pyro_sde.parameters import is_network
from pyro_sde.series import TimeSeries

from . import diagnostics
from .adoption import adopt, adopt_times, is_same, rebase
from .draws import Sampler
from .fields import Field, diffusion_matrix, draw_field
from .likelihood import Likelihood, holding, parts
from .ownership import Parameters, seeded
from .posterior import Posterior, first_shapes, importance_sample
from .proposing import better_guide
from .refitting import refitted
from .stepsize import step_error

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@dataclass(eq=False)
class Fit:
    """What ``fit`` returns.

    A query takes any series with the fitted channels. ``times`` is ``[time]``, or one array for
    each series, of numbers or dates as in the data. Each of its ``draws`` is one path from a filter
    of ``particles`` particles. It is random unless it or the fit has a ``seed``.

    Attributes:
        model: The fitted model; a copy, if it is a module.
        guide: Likewise.
        objective: What was optimised.
        data: The training data.
        losses: At each step; NaN where a step was not finite and was skipped.
        notes: What ``fit`` chose and found.
        corrected: The global sites' draws from importance sampling or MCMC, if either ran.
        has_settled: Whether the loss stopped falling; None if the steps were given.
        reads_later_inputs: Whether a forecast must keep later rows for their ``PerTime`` inputs.
        was_interrupted: Whether Ctrl-C ended the fit early.
        device: Where queries run their loops.
    """

    model: Program
    guide: Program
    objective: Objective
    data: TimeSeries
    _parameters: Parameters
    _model_parameters: list[Tensor]
    seed: int | None
    losses: list[float] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    corrected: Posterior | None = None
    has_settled: bool | None = None
    reads_later_inputs: bool = False
    was_interrupted: bool = False
    device: str = "cpu"

    def __repr__(self) -> str:
        return "\n  ".join([f"Fit to {self.data!r}", *self.notes])

    def finished(self) -> Fit:
        """This fit, unless Ctrl-C ended it; that is then passed on, to stop a loop over fits."""
        if self.was_interrupted:
            raise KeyboardInterrupt
        return self

    def scope(self) -> AbstractContextManager[None]:
        """Inside this, ``pyro.param`` and the model's networks hold the fitted values."""
        return self._parameters.scope()

    @property
    def params(self) -> dict[str, Tensor]:
        """A copy of every fitted ``pyro.param``, constrained."""
        with self.scope():
            return {name: x.detach().clone() for name, x in pyro.get_param_store().items()}

    @property
    def model_params(self) -> dict[str, Tensor]:
        """Those of ``params`` that are the model's, and not the guide's."""
        own = set(map(id, self._model_parameters))
        stored = self._parameters.store["params"]
        return {name: x for name, x in self.params.items() if id(stored[name]) in own}

    def posterior(self, draws: int = 1000, *, seed: int | None = None) -> xr.Dataset:
        """Draws of the global sites alone, which is quick."""
        from .datasets import of_sites

        with self._query(seed):
            return of_sites(*self._sampler(draws).global_sites(self.data))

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

        data, grid, lengths = self._adopt_times(data, times)
        with self._query(seed), self._refitted(data):
            found = self._sampler(draws, particles, data).smooth(data, grid, particles)
        return to_dataset(found, data, grid, lengths)

    def filter(
        self,
        data: TimeSeries,
        times: Any = None,
        *,
        draws: int = 200,
        particles: int = 512,
        seed: int | None = None,
    ) -> xr.Dataset:
        """Draws at each of ``times``, given the data up to and at that time.

        Each time's draws come from one filter, and are independent of those at other observations.
        """
        from .datasets import to_dataset

        data, grid, lengths = self._adopt_times(data, times)
        with self._query(seed):
            found = self._sampler(draws, particles).filter(self.data, data, grid, particles)
        return to_dataset(found, data, grid, lengths)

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

        ``origin`` is a time, or one for each series. By default it is just before the first of
        ``times``. Later data are cut off before anything reads them, but later covariates and
        events count as known.
        """
        from .datasets import to_dataset

        given, (data, grid, lengths) = data, self._adopt_times(data, times)
        if origin is not None:
            origin = per_series(given.as_times(origin), len(data), "origin")
            origin = rebase(origin, given, self.data)
        first = grid[:, 0]
        # A time computed in float32, or in another way, may fall just after the row it means.
        rounding = (4e-7 * first.abs()).clamp(max=0.1 * data.scales.smallest_gap)
        latest = first - rounding.clamp(min=1e-6 * data.scales.smallest_gap)
        origin = latest if origin is None else origin
        if (origin > first).any():
            raise ValueError("times must not be before origin. For earlier times, use smooth().")
        data = data.until(origin, keep_times=self.reads_later_inputs or data.has_timed_extras)
        with self._query(seed), self._refitted(data):
            found = self._sampler(draws, particles, data).smooth(data, grid, particles)
        return to_dataset(found, data, grid, lengths)

    def simulate(
        self, times: Any, *, series: int | None = None, draws: int = 200, seed: int | None = None
    ) -> xr.Dataset:
        """Draws of new series that start at the first of ``times``; by default, of one series.

        For covariates or events, pass a ``TimeSeries`` that has them; its values are not read.
        """
        from .datasets import to_dataset

        if not isinstance(times, TimeSeries):
            times = TimeSeries.unobserved(self.data.as_times(times), 1, series)
            times = times.replace(clock=self.data.clock)
        blank = adopt(times.blank(), self.data)
        with self._query(seed):
            found = self._sampler(draws).simulate(self.data, blank)
        return to_dataset(found, blank, blank.times, blank.lengths)

    def log_evidence(
        self, data: TimeSeries, *, draws: int = 32, particles: int = 64, seed: int | None = None
    ) -> float:
        """An estimate of ``log p(data)``, with every latent site integrated over its prior.

        It is the log of an unbiased estimate, so on average it is too low. With global sites it
        takes as many draws as importance sampling needs, and for the training data reuses the
        fit's.
        """
        data = self._adopt(data)
        _check_counts(draws, particles)
        with self._query(seed), self._refitted(data, also_shared=True):
            guide, shared = better_guide(self.guide, data), parts(self.guide)[0]
            likelihood = Likelihood(self.model, guide, data, particles)
            if shared is not None:
                found = self.corrected
                if found is None or found.is_mcmc or not is_same(data, self.data):
                    found, _ = importance_sample(
                        likelihood, first_shapes(self.model, self.guide, data), False
                    )
                return float(renyi_mean(found.stats["log_weight"][0], 0))
            with holding(guide):
                estimates = [likelihood(None) for _ in range(draws)]
        if len({float(x.log_prior) for x in estimates}) > 1:
            return float(renyi_mean(torch.tensor([x.log_joint for x in estimates]), 0))
        each = renyi_mean(torch.stack([x.log_likelihood for x in estimates], 1), 0)
        return float(each.sum() + estimates[0].log_prior)

    def backtest(
        self, data: TimeSeries, *, origins: int = 20, horizon: int = 1, draws: int = 200
    ) -> pd.DataFrame:
        """Score forecasts of held-out series from rolling origins, as ``compare`` does."""
        import pandas as pd

        from .scores import baselines, rolling, score

        tasks = rolling(self._adopt(data), torch.ones(len(data)), origins, horizon)
        own = score(tasks, [task.forecast(self, draws) for task in tasks])
        own.insert(0, "model", "fit")
        return pd.concat([own, baselines(tasks)], ignore_index=True)

    def k_step(
        self,
        data: TimeSeries,
        horizon: int = 20,
        *,
        first: int = 0,
        causal: bool = True,
        draws: int = 32,
        particles: int | None = None,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """``mse`` and ``r2`` of mean forecasts ``k`` rows ahead of each row from ``first`` on.

        The error is summed over channels, and R² is against each series' own mean. Unless
        ``causal``, forecasts start from smoothed states, which have seen their targets, and go on
        without noise: that is the EnKO paper's score, and no test of forecasting. Global sites are
        held at their centre.
        """
        from .k_step import k_step_scores, predict

        data = self._adopt(data)
        if parts(self.guide)[1] or horizon < 1 or not 0 <= first < data.times.shape[1] - horizon:
            raise ValueError(
                "k_step needs a model without random effects, and more rows than first + horizon. "
                "Otherwise use backtest()."
            )
        particles = particles or (512 if causal else 16)
        _check_counts(draws, particles)
        with self._query(seed):
            guide = self._guide_for(None if causal else data, particles)
            found = predict(self.model, guide, data, horizon, causal, draws, particles)
        return k_step_scores(found.numpy(), data.values.numpy(), first)

    def drift(self, z: Any, t: float = 0.0, **options: Any) -> xr.DataArray:
        """The drift at the states ``z`` ``[point, state]``, for each of the user's units of time.

        Options: ``path``, the name of one; ``series``, the position of the training series whose
        inputs to use, by default 0; ``draws``; ``seed``.
        """
        return self._field(Diffusion.velocity, ("state",), z, t, **options)

    def diffusion(self, z: Any, t: float = 0.0, **options: Any) -> xr.DataArray:
        """As ``drift``, for the diffusion as a ``[state, noise]`` matrix."""
        return self._field(diffusion_matrix, ("state", "noise"), z, t, **options)

    def to_arviz(
        self,
        data: TimeSeries | None = None,
        *,
        draws: int = 200,
        particles: int = 16,
        seed: int | None = None,
    ) -> Any:
        """The posterior for ``data``, by default the training data, as ArviZ reads it.

        After MCMC, each chain is thinned to ``draws``.
        """
        from .datasets import to_arviz

        data, found = self._adopt(self.data if data is None else data), self.corrected
        chains = 1 if found is None else len(found.points)
        _check_counts(draws, particles)
        with self._query(seed), self._refitted(data):
            prior = Sampler(self.model, self.guide, draws, None).simulate(None, data.blank())
            points, stats = None, {}
            if found is not None:
                chosen = found.choose(chains * draws)
                points = found.points.flatten(0, 1)[chosen]
                stats = {name: x.flatten()[chosen] for name, x in found.stats.items()}
            sampler = Sampler(self.model, self._guide_for(data, particles), chains * draws, points)
            return to_arviz(sampler.smooth(data, data.times, particles), prior, stats, data, chains)

    def diagnose(
        self, data: TimeSeries | None = None, *, seed: int | None = None
    ) -> diagnostics.Diagnosis:
        """Check the guide, the parameters' draws, the intervals and the solver's step.

        The guide and the intervals are checked on up to 16 series of ``data``, by default the
        training data.
        """
        data = self._adopt(self.data if data is None else data)
        some = data[torch.linspace(0, len(data) - 1, min(len(data), 16)).long()]
        with self._query(seed):
            with self._refitted(data):
                found = diagnostics.check_paths(self.model, better_guide(self.guide, some), some)
            if parts(self.guide)[0] is not None:
                found.checks.update(diagnostics.check_parameters(self.corrected))
            predicted = self._sampler(59).filter(self.data, some, some.times, 256, ahead=True)
            found.checks["interval coverage"] = diagnostics.check_coverage(predicted)
            has_sde = not all(path.is_discrete for path, _ in predicted.example.paths)
            if has_sde and not is_network(self._model_parameters):
                error = step_error(self.model, self.guide, self.data, self._model_parameters)
                found.checks["solver step"] = diagnostics.check_step(error)
        if self.has_settled is not None:
            advice = "Pass more steps=, or better first values for the parameters."
            found.checks["convergence"] = diagnostics.Check(
                len(self.losses), self.has_settled, "steps", advice
            )
        return found

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit, with its training data, to one safetensors file; see ``load``."""
        from . import archive, saving

        archive.write(path, saving.pack(self))

    def report(
        self, path: str | PathLike[str], data: TimeSeries | None = None, *, title: str = "Fit"
    ) -> diagnostics.Diagnosis:
        """Write one self-contained HTML page about the fit, with pictures of ``data``.

        That is by default the training data. Returns the checks that the page shows.
        """
        from .report import describe, write_page

        blocks, checks = describe(self, self._adopt(self.data if data is None else data))
        write_page(path, title, blocks)
        return checks

    def _field(
        self,
        function: Field,
        axes: tuple[str, ...],
        z: Any,
        t: float,
        *,
        path: str | None = None,
        series: int = 0,
        draws: int = 100,
        seed: int | None = None,
    ) -> xr.DataArray:
        import xarray as xr

        values = []
        with self._query(seed):
            points = self._sampler(draws).points
            for i in range(draws):
                with setting(parts(self.guide)[0], pinned=None if points is None else points[i]):
                    values.append(
                        draw_field(self.model, self.guide, self.data, function, z, t, path, series)
                    )
        return xr.DataArray(torch.stack(values).numpy(), dims=("draw", "point", *axes))

    def _sampler(self, draws: int, particles: int = 1, data: TimeSeries | None = None) -> Sampler:
        _check_counts(draws, particles)
        found = self.corrected
        points = None if found is None else found.points.flatten(0, 1)[found.choose(draws)]
        return Sampler(self.model, self._guide_for(data, particles), draws, points)

    def _guide_for(self, data: TimeSeries | None, particles: int) -> Program:
        """For paths given all of ``data``, if any. A single particle is the guide's own draw."""
        return self.guide if data is None or particles == 1 else better_guide(self.guide, data)

    def _adopt_times(self, data: TimeSeries, times: Any) -> tuple[TimeSeries, Tensor, Tensor]:
        own = self._adopt(data)
        if times is None:
            return own, own.times, own.lengths
        return own, *adopt_times(times, data, self.data)

    def _adopt(self, data: TimeSeries) -> TimeSeries:
        if getattr(data, "is_blank", False):
            raise TypeError(
                "data must be a TimeSeries with values. For new series, use simulate()."
            )
        return adopt(data, self.data)

    @contextmanager
    def _query(self, seed: int | None) -> Iterator[None]:
        with seeded(self.seed if seed is None else seed), self.scope(), on_device(self.device):
            yield

    def _refitted(
        self, data: TimeSeries, also_shared: bool = False
    ) -> AbstractContextManager[None]:
        return refitted(self.model, self.guide, self.data, data, self._parameters, also_shared)


def _check_counts(draws: int, particles: int) -> None:
    if draws < 1 or particles < 1:
        raise ValueError(f"draws and particles must be at least 1, not {draws} and {particles}.")
    limits.DRAWS.check(draws, "You asked for", "Ask for fewer draws.")
