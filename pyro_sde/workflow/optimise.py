"""The training loop."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from pyro_sde.inference import NonFiniteError, Objective
from pyro_sde.inference.joint import Program
from pyro_sde.series import TimeSeries

_MAX_FAILURES = 20  # in a row
_CLIP = 2.0  # times the recent gradient norm


def _batches(data: TimeSeries, size: int) -> Iterator[TimeSeries]:
    while True:
        yield from data.minibatches(size) if size < len(data) else [data]


def _rate(step: int, steps: int) -> float:
    """A short warm-up, then a cosine down to 1%."""
    return min(1, (step + 1) / 20) * (0.01 + 0.99 * (1 + math.cos(math.pi * step / steps)) / 2)


def optimise(
    objective: Objective,
    model: Program,
    guide: Program,
    data: TimeSeries,
    trainable: Callable[[], Sequence[Tensor]],
    *,
    steps: int,
    learning_rate: float,
    batch_size: int,
    progress: bool,
) -> list[float]:
    """Run Adam on ``trainable()``, and give each step's loss; NaN for a step that was skipped."""
    losses: list[float] = []
    optimiser, usual_norm, failures = None, math.inf, 0
    with tqdm(
        total=steps, desc=type(objective).__name__, disable=not progress, mininterval=0.5
    ) as bar:
        for step, batch in zip(range(steps), _batches(data, batch_size), strict=False):
            bar.update()
            try:
                losses.append(objective.loss_and_grads(model, guide, batch))
            except NonFiniteError as error:
                losses.append(math.nan)
                failures += 1
                if failures == min(_MAX_FAILURES, steps):
                    raise NonFiniteError(f"{failures} steps in a row failed. {error}") from error
                continue
            failures, parameters = 0, trainable()
            if not parameters:
                break
            optimiser = optimiser or torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
            # A loss is a sum over series and times, so only a relative limit suits all data.
            norm = float(
                torch.nn.utils.clip_grad_norm_(parameters, _CLIP * usual_norm, foreach=True)
            )
            norm = min(norm, _CLIP * usual_norm)
            usual_norm = (
                0.9 * usual_norm + 0.1 * norm if 0 < usual_norm < math.inf else norm or math.inf
            )
            optimiser.param_groups[0]["lr"] = learning_rate * _rate(step, steps)
            optimiser.step()
            optimiser.zero_grad()
            bar.set_postfix_str(f"loss {losses[-1]:.6g}", refresh=False)
    return losses
