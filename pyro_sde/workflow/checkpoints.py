"""Write a fit's progress as it goes, and take it up again.

A resumed fit runs its stages from the start. Those that had finished give their recorded results at
once, and the one under way gets back its parameters, its optimiser and its random numbers.
"""

import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pyro_sde.inference import NonFiniteError, ranks
from pyro_sde.series import TimeSeries

from . import archive, saving
from .adoption import is_same
from .files import remove_leftovers
from .optimise import Progress
from .results import Fit

_MOST_SHARE = 0.05  # of the time, that writing may take


def _anywhere(*flags: bool) -> list[bool]:
    """Whether each holds in some process."""
    return ranks.mean(torch.tensor(flags).float()).bool().tolist()


class Journal:
    """Used inside the fit's scope. Without a ``path``, it only handles Ctrl-C.

    Args:
        fit: The one being made.
        path: Of the checkpoint.
        every: Seconds between two.
        settings: What else must be the same for a fit to resume.
    """

    def __init__(
        self, fit: Fit, path: str | os.PathLike[str] | None, every: float, settings: dict[str, Any]
    ) -> None:
        self.fit, self.path, self.every, self.settings = fit, path, every, settings
        self.results: list[dict[str, Any]] = []
        self.due, self.is_interrupted = time.monotonic() + every, False
        self.saved = ranks.agreed(self._read() if path and not ranks.rank() else None)

    def _read(self) -> dict[str, Any] | None:
        assert self.path is not None
        if not os.access(Path(self.path).resolve().parent, os.W_OK):
            raise ValueError(f"The checkpoint {self.path} must be in a folder that can be written.")
        remove_leftovers(self.path)
        if not Path(self.path).exists():
            return None
        saved = archive.read(self.path)
        if "progress" not in saved:
            raise self._refusal("it is a finished fit")
        if not is_same(saving.unpack_data(saved["data"]), self.fit.data):
            raise self._refusal("its data differ")
        for name, value in self.settings.items():
            if (before := saved["progress"]["settings"].get(name)) != value:
                raise self._refusal(f"its {name} is {before}, not {value}")
        return saved

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.path} is no checkpoint of this fit: {cause}. To start afresh, delete or move "
            "it."
        )

    def remembered(self, stage: str, compute: Callable[[], Any]) -> Any:
        """The result of a stage, on which all processes agree."""
        earlier = self.saved["progress"]["results"] if self.saved else []
        if len(self.results) < len(earlier):
            if (found := earlier[len(self.results)])["stage"] != stage:
                raise self._refusal("its model took other stages")
        else:
            try:
                found = {"value": compute()}
            except NonFiniteError as error:
                found = {"error": str(error)}
            found = ranks.agreed(found) | {"stage": stage}
        self.results.append(found)
        if "error" in found:
            raise NonFiniteError(found["error"])
        return found["value"]

    def resume(self, data: TimeSeries, batch_size: int) -> Progress:
        """Where training on ``data`` stands."""
        if self.saved is None:
            return Progress()
        fit, saved, self.saved = self.fit, self.saved, None
        fit.objective.loss(
            fit.model, fit.guide, data.minibatch(slice(batch_size))
        )  # makes the parameters
        try:
            saving.restore(saved, fit.model, fit.guide, saving.unpack_data(saved["data"]))
        except (ValueError, RuntimeError, LookupError) as error:
            raise self._refusal(str(error).rstrip(".")) from error
        progress = saved["progress"]
        data.derived.grids.clear()
        data.derived.memories = progress["memories"][ranks.rank() % len(progress["memories"])]
        fit.objective.steps_taken = progress["steps_taken"]
        torch.set_rng_state(progress["chance"])
        return Progress(**progress["loop"])

    def after_step(self, data: TimeSeries, done: Progress) -> None:
        stops, is_due = _anywhere(self.is_interrupted, time.monotonic() >= self.due)
        if stops or is_due:
            self.write(data, done)
        if stops:
            raise KeyboardInterrupt

    def write(self, data: TimeSeries, done: Progress) -> None:
        start, self.due = time.monotonic(), math.inf
        memories = ranks.gathered(data.derived.memories) if self.path else []
        if self.path is None or ranks.rank():
            return
        progress = {
            "settings": self.settings,
            "results": self.results,
            "loop": vars(done),
            "memories": memories,
            "steps_taken": self.fit.objective.steps_taken,
            "chance": torch.get_rng_state(),
        }
        losses = self.fit.losses + done.losses
        notes = [*self.fit.notes, f"A checkpoint after {len(losses)} steps."]
        try:
            content = saving.pack(replace(self.fit, losses=losses, notes=notes))
            archive.write(self.path, content | {"progress": progress})
        except (OSError, TypeError) as error:  # no reason to lose the fit that is still in memory
            warnings.warn(f"The fit goes on without a new checkpoint: {error}", stacklevel=2)
        taken = time.monotonic() - start
        self.due = start + (max(self.every, taken / _MOST_SHARE) if self.every else 0)

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Let the first Ctrl-C wait for the end of the step."""
        is_ours = threading.current_thread() is threading.main_thread()
        if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return

        def note(*details: object) -> None:
            self.is_interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
