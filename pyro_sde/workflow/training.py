"""``fit``: what it chooses, and the stages it goes through."""

import copy
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from pyro_sde.inference import (
    FIVO,
    GRUGuide,
    Guide,
    LinearizedGuide,
    NonFiniteError,
    Objective,
    RenyiELBO,
)
from pyro_sde.inference.guide import prototype
from pyro_sde.inference.joint import Program, trace_guide
from pyro_sde.inputs import PerTime
from pyro_sde.paths import Path
from pyro_sde.series import TimeSeries

from . import stepsize
from .likelihood import Likelihood, parts
from .optimise import Pace, train
from .ownership import Parameters, seeded
from .posterior import Shape, importance_sample, metropolis
from .results import Fit

# Beyond these, linearising every series at each step costs more than learning an encoder.
_MAX_NUMBERS, _MAX_STATE, _MAX_SERIES = 64, 12, 512


def fit(
    model: Program,
    data: TimeSeries,
    *,
    guide: Program | Callable[[Program], Guide] | None = None,
    objective: Objective | None = None,
    method: Literal["auto", "svi", "pmmh"] = "auto",
    steps: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Fit:
    """Fit a model. What is left out is chosen from the model and the data; see ``Fit.notes``.

    The arguments are left as they were: the result owns all that was learned.

    Args:
        model: A Pyro model that takes a ``TimeSeries``.
        data: The series to learn from.
        guide: A guide or a guide class.
        objective: One of ``pyro_sde.inference``'s.
        method: What follows variational inference, for the global sites. ``"auto"``: importance
            sampling, and MCMC if too few draws count. ``"pmmh"``: MCMC. ``"svi"``: nothing.
        steps: Of Adam. By default, until the loss settles.
        learning_rate: Its peak.
        batch_size: Series in each step.
        seed: Makes the fit, and its queries, repeatable.
        progress: Whether to show progress and the choices made, on standard error.
    """
    if not isinstance(data, TimeSeries) or data.is_blank:
        raise TypeError("data must be a TimeSeries with values; see TimeSeries and read_csv.")
    if objective is not None and not isinstance(objective, Objective):
        raise TypeError(
            "objective must be an instance of one of pyro_sde.inference's, such as EnKO(), not "
            f"{objective!r}. Pyro's own objectives run under pyro.infer.SVI."
        )
    if method not in ("auto", "svi", "pmmh"):
        raise ValueError(f"method must be 'auto', 'svi' or 'pmmh', not {method!r}.")
    for name, value in {
        "steps": steps,
        "learning_rate": learning_rate,
        "batch_size": batch_size,
    }.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, not {value}.")
    model, guide, objective = copy.deepcopy((model, guide, objective))
    parameters, paths = Parameters(), list[Path]()
    with seeded(seed), parameters.scope():
        prototype(model, paths.append, data[:])
        own = parameters.trainable()
        is_small = sum(x.numel() for x in own) <= _MAX_NUMBERS
        if guide is None:
            suits = (
                is_small
                and len(data) <= _MAX_SERIES
                and all(p.state_size <= _MAX_STATE for p in paths)
            )
            guide = LinearizedGuide if suits else GRUGuide
        chosen: Program = guide(model) if isinstance(guide, type) else guide
        is_exact = isinstance(chosen, LinearizedGuide)
        objective = objective or (FIVO() if is_exact else RenyiELBO())
        pace = Pace(
            learning_rate or (0.1 if is_exact else 0.02),
            batch_size or (len(data) if is_exact else 32),
            steps,
            window=25 if is_exact else 200,
            tolerance=0.002 if is_exact else 0.1 + 0.005 * float(data.mask.sum()),
            progress=progress,
        )
        result = Fit(model, chosen, objective, data[:], parameters, own, seed)
        result.reads_later_inputs = any(
            isinstance(x, PerTime) for p in paths for x in p.given_inputs.values()
        )
        stages = _Stages(result, parameters, own, pace)
        stages.say(
            f"Fitting with {getattr(chosen, '__name__', type(chosen).__name__)} and {objective!r}."
        )
        # A network learns the dynamics of the step it is given, so its step is left alone.
        solved = [path for path in paths if not path.is_discrete]
        if is_small and solved and all(path.chose_dt for path in solved):
            stages.train_and_refine(solved, will_correct=method != "svi")
        else:
            stages.approach(paths if is_small else [])
            stages.train(pace)
        if method != "svi":
            stages.correct(always_mcmc=method == "pmmh")
        copies = [part for part in (model, chosen) if isinstance(part, nn.Module)]
        parameters.keep([parameter for part in copies for parameter in part.parameters()])
    return result


class _Stages:
    def __init__(self, result: Fit, parameters: Parameters, own: list[Tensor], pace: Pace) -> None:
        self.fit, self.parameters, self.own, self.pace = result, parameters, own, pace

    def say(self, note: str) -> None:
        self.fit.notes.append(note)
        if self.pace.progress:
            print(note, file=sys.stderr)

    def train(self, pace: Pace) -> None:
        fit = self.fit
        losses, settled = train(
            fit.objective, fit.model, fit.guide, fit.data, self.parameters.trainable, pace
        )
        fit.losses += losses
        if not pace.steps:
            fit.has_settled = settled
            self.say(
                f"The loss {'settled' if settled else 'was still falling'} after {len(losses)} "
                "steps."
            )
        if isinstance(fit.guide, Guide) and fit.guide.autoguide and fit.guide.shared:
            _match_autoguide(fit.guide, fit.data)

    def approach(self, paths: list[Path]) -> None:
        """Fit ever longer beginnings first: an ODE over many cycles has a mode for each phase."""
        fit, data = self.fit, self.fit.data
        counts = data.observed.cumsum(1)
        is_long = counts[:, -1].median() >= 16
        if self.pace.steps or not is_long or all(path.dynamics.noise_size for path in paths):
            return
        for share in (0.3, 0.6):
            rows = (counts < (share * counts[:, -1:]).ceil()).sum(1, keepdim=True)
            beginning = data.until(data.times.gather(1, rows)[:, 0])
            pace = replace(self.pace, steps=4 * self.pace.window)
            train(fit.objective, fit.model, fit.guide, beginning, self.parameters.trainable, pace)

    def train_and_refine(self, paths: list[Path], will_correct: bool) -> None:
        fit, pace, size = self.fit, self.pace, sum(path.grid.dt.numel() for path in paths)

        def refine(excess: float, most: float = torch.inf) -> int:
            factor = stepsize.factor_for(
                excess, min(most, stepsize.MAX_STEPS / size / fit.data.scales.refinement)
            )
            fit.data = stepsize.refined(fit.data, factor) if factor > 1 else fit.data
            return factor

        refine(max(map(stepsize.stiffness, paths)) / 0.5)
        self.approach(paths)
        while True:
            try:
                self.train(pace)
                error = stepsize.step_error(fit.model, fit.guide, fit.data, self.own)
            except NonFiniteError:  # perhaps a stiffer drift than at the start
                if refine(4) == 1:
                    raise
                continue
            # RK4's error falls sixteen-fold with each halving.
            order = 4 if all(getattr(path.dynamics, "is_rk4", False) for path in paths) else 1
            factor = refine((error / stepsize.TOLERANCE) ** (1 / order), most=16)
            is_correctable = will_correct and error < 3 and not self.own and parts(fit.guide)[0]
            if factor == 1 or is_correctable:
                break
            pace = replace(pace, learning_rate=self.pace.learning_rate * (1 if error > 10 else 0.3))
        self.say(
            f"Solver step {fit.data.scales.step / fit.data.scales.refinement:.3g}, which moves the "
            f"answer by about {error / factor**order:.2g} standard deviations."
        )

    def correct(self, always_mcmc: bool) -> None:
        fit, shared = self.fit, parts(self.fit.guide)[0]
        if shared is None:
            if always_mcmc:
                raise ValueError(
                    "method='pmmh' needs global pyro.sample sites, and a ready-made guide. With "
                    "random effects, leave that guide's sites= at its default."
                )
            return
        shape = Shape(*(x.detach() for x in shared.moments()))
        likelihood, noise = Likelihood(fit.model, fit.guide, fit.data).tuned(shape.mean)
        if noise > 2.5 and not always_mcmc:
            self.say(
                f"The log-likelihood's estimate varies by {noise:.1f}, too much to correct the "
                "variational posterior, which may be too narrow."
            )
            return
        if not always_mcmc:
            fit.corrected, shape = importance_sample(likelihood, shape, self.pace.progress)
            self.say(
                f"Importance sampling: {fit.corrected.effective_draws:.0f} effective draws of "
                f"{fit.corrected.log_weights.numel()}, with {likelihood.particles} particles."
            )
        if fit.corrected is None or not fit.corrected.is_reliable:
            fit.corrected = metropolis(likelihood, shape, self.pace.progress)
            self.say(
                f"Particle MCMC: {fit.corrected.effective_draws:.0f} effective draws, R-hat "
                f"{fit.corrected.r_hat:.3f}."
            )


@torch.no_grad()
def _match_autoguide(guide: Guide, data: TimeSeries) -> None:
    """Give the guide's own Gaussian the moments of its autoguide's draws."""
    shared = guide.shared
    assert shared is not None
    traces = (trace_guide(guide, data)[0].nodes for _ in range(100 + 10 * sum(shared.sizes)))
    points = torch.stack(
        [
            torch.cat([x.standardise(nodes[x.name]["value"]) for x in shared.sites])
            for nodes in traces
        ]
    )
    covariance = points.T.cov().reshape(points.shape[1], -1)
    # A point estimate has no spread, and importance sampling must then find it.
    root = torch.linalg.cholesky(
        covariance + torch.where(covariance.diagonal() > 1e-12, 0, 0.01).diag()
    )
    shared.loc.copy_(points.mean(0))
    shared.log_scale.copy_(root.diagonal().log())
    shared.correlation.copy_(root / root.diagonal()[:, None])
