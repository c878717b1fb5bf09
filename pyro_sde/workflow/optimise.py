"""The training loop, and when it stops."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_sde.inference import Guide, NonFiniteError, Objective
from pyro_sde.inference.joint import Program
from pyro_sde.series import TimeSeries

_MAX_FAILURES = 20  # in a row
_CLIP = 2.0  # times the recent gradient norm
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
    """

    learning_rate: float
    batch_size: int
    steps: int | None
    window: int
    tolerance: float
    progress: bool
    schedule: Callable[[int], float] | None = None


class _Plateaus:
    """Lowers the rate when the loss stops falling, and ends when even that does not help."""

    def __init__(self, pace: Pace, batches: int) -> None:
        # Means over whole passes do not vary with how the series fell into batches.
        self.group = batches if pace.window >= 4 * batches else 1
        self.window, self.tolerance = pace.window // self.group * self.group, pace.tolerance
        self.rate, self.stalls, self.decays = 1.0, 0, 0

    def has_settled(self, losses: list[float]) -> bool:
        if len(losses) % self.window or len(losses) < 2 * self.window:
            return False
        pair = np.array(losses[-2 * self.window :]).reshape(2, -1, self.group).mean(-1)
        pair = np.nan_to_num(pair, nan=np.nanmax(losses))
        low, middle, high = np.quantile(pair, [0.25, 0.5, 0.75], axis=1)
        error = 0.93 * (high - low)[1] * math.sqrt(2 / pair.shape[1])  # of the medians' difference
        self.stalls = 0 if middle[0] - middle[1] > max(error, self.tolerance) else self.stalls + 1
        if self.stalls:
            self.rate, self.decays = self.rate * _DECAY, self.decays + 1
        return self.stalls >= 2 and self.decays >= 4


def _batches(data: TimeSeries, size: int) -> Iterator[TimeSeries]:
    while True:
        yield from data.minibatches(size) if size < len(data) else [data]


def _adam(parameters: Sequence[Tensor], memory: int) -> torch.optim.Adam:
    """Adam moves by about its rate whatever the units, so a large parameter gets a larger one."""
    groups: dict[float, list[Tensor]] = {}
    for parameter in parameters:
        size = float(parameter.detach().abs().mean())
        groups.setdefault(max(1.0, size / 10), []).append(parameter)
    sized = [{"params": members, "size": size} for size, members in groups.items()]
    return torch.optim.Adam(sized, betas=(0.9 if memory > 50 else 0.8, 1 - 1 / memory), fused=True)


def train(
    objective: Objective,
    model: Program,
    guide: Program,
    data: TimeSeries,
    trainable: Callable[[], Sequence[Tensor]],
    pace: Pace,
) -> tuple[list[float], bool]:
    """Run Adam on ``trainable()``.

    Returns each step's loss, NaN for a step that was skipped, and whether the loss settled.
    """
    if isinstance(guide, Guide):
        guide.detaches_density = True
    losses: list[float] = []
    plateaus = _Plateaus(pace, math.ceil(len(data) / pace.batch_size))
    limit = pace.steps or _MAX_WINDOWS * pace.window
    optimiser, usual_norm, failures = None, math.inf, 0
    with tqdm(
        total=pace.steps, desc=type(objective).__name__, disable=not pace.progress, mininterval=0.5
    ) as bar:
        for step, batch in enumerate(itertools.islice(_batches(data, pace.batch_size), limit)):
            bar.update()
            try:
                losses.append(objective.loss_and_grads(model, guide, batch))
            except NonFiniteError as error:
                losses.append(math.nan)
                failures += 1
                if failures == min(_MAX_FAILURES, limit):
                    raise NonFiniteError(f"{failures} steps in a row failed. {error}") from error
                continue
            failures, parameters = 0, trainable()
            if not parameters:
                return losses, True
            # A loss is a sum over series and times, so only a relative limit suits all data.
            most = math.inf if pace.schedule else _CLIP * usual_norm
            norm = min(most, float(torch.nn.utils.clip_grad_norm_(parameters, most, foreach=True)))
            usual_norm = 0.9 * usual_norm + 0.1 * norm if most < math.inf else norm or math.inf
            rate = (
                0.01 + 0.495 * (1 + math.cos(math.pi * step / limit))
                if pace.steps
                else plateaus.rate
            )
            optimiser = optimiser or _adam(parameters, 1000 if pace.schedule else pace.window // 2)
            rate *= pace.learning_rate * min(1, (step + 1) / 10)
            for group in optimiser.param_groups:
                group["lr"] = pace.schedule(step) if pace.schedule else rate * group["size"]
            optimiser.step()
            optimiser.zero_grad()
            bar.set_postfix_str(f"loss {losses[-1]:.6g}", refresh=False)
            is_annealed = not callable(objective.beta) or objective.beta(
                objective.steps_taken
            ) == objective.beta(10**9)
            if not pace.steps and is_annealed and plateaus.has_settled(losses):
                return losses, True
    return losses, False
