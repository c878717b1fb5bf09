"""The training loop: when it stops, and how it recovers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_sde.inference import Guide, NonFiniteError, Objective
from pyro_sde.inference.joint import Program
from pyro_sde.series import TimeSeries

_MAX_FAILURES = 20  # in a row, of all steps or of those with one series
_RETREAT_AFTER, _MAX_RETREATS = 5, 8
_REMEMBER_EVERY = 20  # steps
_CLIP = 2.0  # times the recent gradient norm
_LARGEST_NORM = 1e18  # whose square float32 still holds
_MAX_WINDOWS = 30
_DECAY = 0.35


@dataclass(frozen=True)
class Pace:
    """How to train.

    Attributes:
        learning_rate: Adam's, at its peak.
        batch_size: Series in each step.
        steps: How many to take along a cosine decay, or None to go on until the loss settles.
        window: Steps between two looks at the loss.
        tolerance: The least fall between two windows that counts as progress.
        progress: Whether to show a bar.
        schedule: The rate at each step, for plain Adam without clipping.
        decay: Of the ready-made networks' weights, as in AdamW.
    """

    learning_rate: float
    batch_size: int
    steps: int | None
    window: int
    tolerance: float
    progress: bool
    schedule: Callable[[int], float] | None = None
    decay: float = 0.0

    @property
    def limit(self) -> int:
        return self.steps or _MAX_WINDOWS * self.window


@dataclass
class Progress:
    """All that a run of the loop has come to, beside the parameters themselves."""

    losses: list[float] = field(default_factory=list)  # NaN for a step that was skipped
    has_settled: bool = False
    order: Tensor = field(default_factory=lambda: torch.arange(0))  # the rest of this pass
    sizes: list[float] = field(default_factory=list)  # of each parameter, at first
    moments: list[dict[str, Tensor]] = field(default_factory=list)  # Adam's
    usual_norm: float = math.inf
    decays: int = 0
    stalls: int = 0
    failures: int = 0  # in a row
    blamed: dict[str, int] = field(default_factory=dict)  # the same, for each series
    good: list[list[Tensor]] = field(default_factory=list)  # earlier parameters that worked
    retreats: int = 0
    caution: float = 1.0  # what they have made of the rate


def _watch_plateau(done: Progress, pace: Pace, batches: int) -> None:
    """Lower the rate when the loss stops falling, and end when even that does not help."""
    # Means over whole passes do not vary with how the series fell into batches.
    group = batches if pace.window >= 4 * batches else 1
    window, losses = pace.window // group * group, done.losses
    if len(losses) % window or len(losses) < 2 * window:
        return
    pair = np.array(losses[-2 * window :]).reshape(2, -1, group).mean(-1)
    pair = np.nan_to_num(pair, nan=np.nanmax(losses))
    low, middle, high = np.quantile(pair, [0.25, 0.5, 0.75], axis=1)
    error = 0.93 * (high - low)[1] * math.sqrt(2 / pair.shape[1])  # of the medians' difference
    done.stalls = 0 if middle[0] - middle[1] > max(error, pace.tolerance) else done.stalls + 1
    done.decays += bool(done.stalls)
    done.has_settled = done.stalls >= 2 and done.decays >= 4


def _next_batch(data: TimeSeries, size: int, done: Progress) -> TimeSeries:
    if size >= len(data):
        return data
    order = done.order if len(done.order) else torch.randperm(len(data))
    done.order = order[size:]
    return data.minibatch(order[:size])


def _adam(parameters: Sequence[Tensor], pace: Pace, done: Progress) -> torch.optim.Adam:
    """Adam moves by about its rate whatever the units, so a large parameter gets a larger one."""
    done.sizes = done.sizes or [max(1.0, float(x.detach().abs().mean()) / 10) for x in parameters]
    done.moments = done.moments or [{} for _ in parameters]
    groups: dict[float, list[Tensor]] = {}
    for parameter, size in zip(parameters, done.sizes, strict=False):
        groups.setdefault(size, []).append(parameter)
    memory = 1000 if pace.schedule else pace.window // 2
    optimiser = torch.optim.Adam(
        [{"params": members, "size": size} for size, members in groups.items()],
        betas=(0.9 if memory > 50 else 0.8, 1 - 1 / memory),
        fused=True,
    )
    optimiser.state.update(zip(parameters, done.moments, strict=False))
    return optimiser


def _shrinking(*programs: Program) -> list[Tensor]:
    """The weights that a ready-made model or guide offers for decay."""
    networks = (x for program in programs for x in getattr(program, "decaying", list)())
    return [
        x for network in networks for x in network.parameters() if x.dim() > 1 and x.requires_grad
    ]


def _descend(
    optimiser: torch.optim.Adam,
    parameters: Sequence[Tensor],
    shrinking: Sequence[Tensor],
    pace: Pace,
    done: Progress,
) -> None:
    step = len(done.losses) - 1
    if not done.good or step % _REMEMBER_EVERY == 0:
        done.good = [*done.good[-1:], [x.detach().clone() for x in parameters]]
    # A loss is a sum over series and times, so only a relative limit suits all data.
    is_first = done.usual_norm == math.inf
    most = min(_LARGEST_NORM, math.inf if pace.schedule else _CLIP * done.usual_norm)
    norm = min(most, float(torch.nn.utils.clip_grad_norm_(parameters, most, foreach=True)))
    done.usual_norm = (norm or math.inf) if is_first else 0.9 * done.usual_norm + 0.1 * norm
    cosine = 0.01 + 0.495 * (1 + math.cos(math.pi * step / pace.limit))
    rate = (
        (cosine if pace.steps else _DECAY**done.decays)
        * pace.learning_rate
        * min(1, (step + 1) / 10)
    )
    for group in optimiser.param_groups:
        group["lr"] = done.caution * (
            pace.schedule(step) if pace.schedule else rate * group["size"]
        )
    optimiser.step()
    if shrinking and pace.decay and not pace.schedule:
        with torch.no_grad():
            torch._foreach_mul_(list(shrinking), 1 - min(0.5, done.caution * rate * pace.decay))
    optimiser.zero_grad()


@torch.no_grad()
def _recover(
    error: NonFiniteError, parameters: Sequence[Tensor], pace: Pace, done: Progress
) -> None:
    """Skip a failed step. After several, go back to parameters that worked, at half the rate."""
    done.failures += 1
    for series in map(repr, error.series):
        done.blamed[series] = done.blamed.get(series, 0) + 1
    if done.good and done.failures >= _RETREAT_AFTER and done.retreats < _MAX_RETREATS:
        for parameter, earlier in zip(parameters, done.good[0], strict=False):
            parameter.copy_(earlier)
        for moments in done.moments:
            moments.clear()
        done.good, done.failures, done.blamed = done.good[:1], 0, {}
        done.retreats, done.caution = done.retreats + 1, done.caution / 2
    elif (count := max([done.failures, *done.blamed.values()])) >= min(_MAX_FAILURES, pace.limit):
        raise NonFiniteError(f"{count} steps in a row failed. {error}") from error


def train(
    objective: Objective,
    model: Program,
    guide: Program,
    data: TimeSeries,
    trainable: Callable[[], Sequence[Tensor]],
    pace: Pace,
    done: Progress,
    after_step: Callable[[], None] = lambda: None,
) -> None:
    """Run Adam on ``trainable()``, going on from ``done``, which is kept up to date."""
    if isinstance(guide, Guide):
        guide.detaches_density = True
    optimiser, name = None, type(objective).__name__
    with tqdm(
        total=pace.steps,
        initial=len(done.losses),
        desc=name,
        disable=not pace.progress,
        mininterval=0.5,
    ) as bar:
        while len(done.losses) < pace.limit and not done.has_settled:
            batch = _next_batch(data, pace.batch_size, done)
            try:
                done.losses.append(objective.loss_and_grads(model, guide, batch))
            except NonFiniteError as error:
                done.losses.append(math.nan)
                _recover(error, trainable(), pace, done)
            else:
                done.failures = 0
                for series in map(repr, batch.ids) if done.blamed else ():
                    done.blamed.pop(series, None)
                if not (parameters := trainable()):
                    done.has_settled = True
                    return
                if optimiser is None:
                    optimiser, shrinking = (
                        _adam(parameters, pace, done),
                        _shrinking(model, guide),
                    )
                _descend(optimiser, parameters, shrinking, pace, done)
                beta = objective.beta
                if not pace.steps and (
                    not callable(beta) or beta(objective.steps_taken) == beta(10**9)
                ):
                    _watch_plateau(done, pace, math.ceil(len(data) / pace.batch_size))
            bar.set_postfix_str(f"loss {done.losses[-1]:.6g}", refresh=False)
            bar.update()
            after_step()
