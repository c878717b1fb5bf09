"""The stages of a fit: training, refining the solver's step, and correcting the posterior."""

import itertools
import math
import sys
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_sde.inference import Guide, NonFiniteError
from pyro_sde.inference.joint import trace_guide
from pyro_sde.paths import Path
from pyro_sde.series import TimeSeries

from . import stepsize
from .checkpoints import Journal
from .likelihood import Likelihood, parts
from .optimise import Pace, train
from .ownership import Parameters
from .posterior import first_shapes, importance_sample, metropolis
from .results import Fit


class Stages:
    """Fills in a ``Fit``, inside its scope."""

    def __init__(
        self, result: Fit, parameters: Parameters, own: list[Tensor], pace: Pace, journal: Journal
    ) -> None:
        self.fit, self.parameters, self.own, self.pace = result, parameters, own, pace
        self.journal, self.refinable = journal, list[Path]()

    def say(self, note: str) -> None:
        self.fit.notes.append(note)
        if self.pace.progress:
            print(note, file=sys.stderr)

    def _train_on(self, data: TimeSeries, pace: Pace) -> tuple[list[float], bool, int]:
        """The losses, whether they settled, and how often training went back."""
        fit, journal = self.fit, self.journal

        def run() -> tuple[list[float], bool, int]:
            done = journal.resume(data, pace.batch_size)
            if done.losses and pace.progress:
                print(f"Resuming from {journal.path}.", file=sys.stderr)
            programs = fit.objective, fit.model, fit.guide
            try:
                with journal.deferring_interrupts():
                    train(
                        *programs,
                        data,
                        self.parameters.trainable,
                        pace,
                        done,
                        partial(journal.after_step, data, done),
                    )
            except KeyboardInterrupt:
                fit.losses += done.losses
                raise
            journal.write(data, done)  # the next stage may be long, and writes none of its own
            if isinstance(fit.guide, Guide) and fit.guide.autoguide and fit.guide.shared:
                _match_autoguide(fit.guide, data)
            return done.losses, done.has_settled, done.retreats

        return journal.remembered(f"training for {pace.steps} steps", run)

    def train(self, pace: Pace) -> None:
        losses, settled, retreats = self._train_on(self.fit.data, pace)
        self.fit.losses += losses
        if not pace.steps:
            self.fit.has_settled = settled
            outcome = "settled" if settled else "was still falling"
            self.say(f"The loss {outcome} after {len(losses)} steps.")
        if skipped := sum(map(math.isnan, losses)):
            self.say(
                f"{skipped} steps were not finite, and were skipped. Training went back to earlier "
                f"parameters {retreats} times."
            )

    def approach(self, paths: list[Path]) -> None:
        """Fit ever longer beginnings first: an ODE over many cycles has a mode for each phase."""
        data = self.fit.data
        counts = data.observed.sum(1)
        is_long = counts.median() >= 16
        if self.pace.steps or not is_long or all(path.dynamics.noise_size for path in paths):
            return
        for share in (0.3, 0.6):
            beginning = data.until(data.time_of((share * counts).ceil()))
            self._train_on(beginning, replace(self.pace, steps=4 * self.pace.window))

    @property
    def step(self) -> float:
        return self.fit.data.scales.step / self.fit.data.scales.refinement

    def refine(self, excess: float, most: float = torch.inf) -> int:
        """Shorten the step by what removes a first-order ``excess``, and say by how much."""
        size = (
            sum(path.grid.dt.numel() for path in self.refinable) * self.fit.data.scales.refinement
        )
        factor = stepsize.factor_for(excess, min(most, stepsize.MAX_STEPS / size))
        if factor > 1:
            self.fit.data = stepsize.refined(self.fit.data, factor)
        return factor

    def train_and_refine(self, paths: list[Path], will_correct: bool) -> None:
        fit, pace, refine, self.refinable = self.fit, self.pace, self.refine, paths
        refine(
            self.journal.remembered("stiffness", lambda: max(map(stepsize.stiffness, paths))) / 0.5
        )
        order = min(getattr(path.dynamics, "order", 1) for path in paths)
        self.approach(paths)
        for attempt in itertools.count():
            try:
                self.train(pace)
                error = self.journal.remembered(
                    "step", partial(stepsize.step_error, fit.model, fit.guide, fit.data, self.own)
                )
            except NonFiniteError:  # perhaps a stiffer drift than at the start
                if attempt >= 2 or refine(8) == 1:
                    raise
                continue
            factor = refine((error / stepsize.TOLERANCE) ** (1 / order), most=16)
            is_correctable = will_correct and error < 3 and not self.own and parts(fit.guide)[0]
            if factor == 1 or is_correctable:
                break
            pace = replace(pace, learning_rate=self.pace.learning_rate * (1 if error > 10 else 0.3))
        self.say(
            f"Solver step {self.step:.3g}, which moves the answer by about "
            f"{error / factor**order:.2g} standard deviations."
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
        shapes = first_shapes(fit.model, fit.guide, fit.data)
        # A step that suits the centre can cut short a tail in which the drift is stiffer.
        while self.refinable and (tail := [shape.mean for shape in shapes[2:]]):
            stiffness = stepsize.stiffness_at(fit.model, fit.guide, fit.data, tail)
            if self.refine(stiffness / 0.25, most=4) == 1:
                break
            self.say(f"Solver step {self.step:.3g}, for a tail of the posterior.")
            shapes = first_shapes(fit.model, fit.guide, fit.data)
        shape = shapes[0]
        likelihood, noise = Likelihood(fit.model, fit.guide, fit.data).tuned(shape.mean)
        if noise > 2.5 and not always_mcmc:
            self.say(
                f"The log-likelihood's estimate varies by {noise:.1f}, too much to correct the "
                "variational posterior, which may be too narrow."
            )
            return
        if not always_mcmc:
            fit.corrected, shape = importance_sample(likelihood, shapes, self.pace.progress)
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
