"""``fit``, and what it chooses."""

import copy
import hashlib
from collections import UserDict
from collections.abc import Callable, Iterator
from os import PathLike
from typing import Literal

from torch import nn

from pyro_sde.engine import on_device
from pyro_sde.extras import Covariates, PerTime
from pyro_sde.inference import (
    FIVO,
    GRUGuide,
    Guide,
    LinearizedGuide,
    Objective,
    RenyiELBO,
    TorchsdeELBO,
    ranks,
)
from pyro_sde.inference.guide import prototype
from pyro_sde.inference.joint import Program
from pyro_sde.parameters import is_network
from pyro_sde.paths import Path
from pyro_sde.series import TimeSeries

from .adoption import contents
from .checkpoints import Journal
from .optimise import Pace
from .ownership import Parameters, seeded
from .results import Fit
from .stages import Stages

# Beyond these, linearising every series at each step costs more than learning an encoder.
_MAX_STATE, _MAX_SERIES = 12, 512
_DECAY_ROWS = 1500  # beyond which weight decay falls, as a prior's pull would


class _Watched(UserDict):
    """Covariates that know which of them were read."""

    def __init__(self, covariates: Covariates) -> None:
        super().__init__(covariates)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> object:
        self.read.add(name)
        return super().__getitem__(name)


def _remarks(data: TimeSeries, paths: list[Path], read: set[str]) -> Iterator[str]:
    """How the data are taken, where a user might have meant something else."""
    if data.clock:
        yield f"Time is in {data.clock}, and rates are in that unit."
    observed = {name for path in paths for e in path.emissions for name in e.channels}
    for text, names in {
        "These parts of the table were not read:": list(data.unread),
        "The model does not use the covariates": [x for x in data.covariates if x not in read],
        "The model does not observe the channels": [x for x in data.channels if x not in observed],
        "Each row counts as a separate event of": [
            name for name, amounts in data.events.items() if amounts[data.listed].all()
        ],
    }.items():
        if names:
            yield f"{text} {names}."
    for path in paths:
        if path.is_discrete and (count := round(data.scales.typical_gap / path.dt)) > 1:
            yield f"{path.name!r} moves every {path.dt:g}, so {count} times in a typical gap."


def _suits_midpoint(paths: list[Path], guide: Program, objective: Objective | None) -> bool:
    """Its cost grows with the number of noises, and torchsde has solvers of its own."""
    is_ours = isinstance(guide, Guide) and not isinstance(objective, TorchsdeELBO)
    return is_ours and all(path.dynamics.noise_size <= 4 for path in paths)


def _pace(
    model: Program,
    data: TimeSeries,
    is_exact: bool,
    steps: int | None,
    rate: float | Callable[[int], float] | None,
    batch_size: int | None,
    progress: bool,
) -> Pace:
    """A guide that ``is_exact`` has nothing to learn, so fewer and bolder steps will do."""
    decay = _DECAY_ROWS / max(_DECAY_ROWS, int(data.observed.sum()))
    return Pace(
        (None if callable(rate) else rate) or (0.1 if is_exact else 0.02),
        batch_size or (len(data) if is_exact else 32),
        steps,
        window=25 if is_exact else 200,
        tolerance=0.002 if is_exact else 0.1 + 0.002 * float(data.mask.sum()),
        progress=progress,
        schedule=rate if callable(rate) else None,
        decay=decay if hasattr(model, "decaying") else 0.0,
    )


def _check_same_everywhere(data: TimeSeries) -> None:
    if ranks.count() == 1:
        return
    digest = hashlib.sha256(b"".join(x.numpy().tobytes() for x in contents(data))).digest()
    if len(set(ranks.gathered(digest))) > 1:
        raise ValueError(
            "The processes hold different data. Give each all of it, with a seed if it is "
            "simulated; or for separate fits, pass distributed=False."
        )


def fit(
    model: Program,
    data: TimeSeries,
    *,
    guide: Program | Callable[[Program], Guide] | None = None,
    objective: Objective | None = None,
    method: Literal["auto", "svi", "pmmh"] = "auto",
    steps: int | None = None,
    learning_rate: float | Callable[[int], float] | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_every: float = 30.0,
    device: str = "cpu",
    distributed: bool = True,
) -> Fit:
    """Fit a model. What is left out is chosen from the model and the data; see ``Fit.notes``.

    The arguments are left as they were: the result owns all that was learned. Ctrl-C returns the
    fit so far.

    Args:
        model: A Pyro model that takes a ``TimeSeries``.
        data: The series to learn from.
        guide: A guide or a guide class.
        objective: One of ``pyro_sde.inference``'s.
        method: What follows variational inference, for the global sites. ``"auto"``: importance
            sampling, and MCMC if too few draws count. ``"pmmh"``: MCMC. ``"svi"``: nothing.
        steps: Of Adam. By default, until the loss settles.
        learning_rate: Its peak. Or a function of the step, which is then followed exactly, with
            plain Adam; that needs ``steps``.
        batch_size: Series in each step.
        seed: Makes the fit, and its queries, repeatable.
        progress: Whether to show progress and the choices made, on standard error.
        checkpoint: A file to write the progress to, which ``load`` opens. If it is there already,
            the fit goes on from it, to the result that it would have had without the stop.
        checkpoint_every: Seconds between two checkpoints; 0 for one after each step.
        device: ``"cuda"`` runs the loops over time on a GPU, for the queries too.
        distributed: Whether the processes that ``torchrun`` starts share this fit. Only the first
            of them then writes files.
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
        "learning_rate": None if callable(learning_rate) else learning_rate,
        "batch_size": batch_size,
    }.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, not {value}.")
    if callable(learning_rate) and not steps:
        raise ValueError("A learning_rate that is a function needs steps=.")
    model, guide, objective = copy.deepcopy((model, guide, objective))
    data = data.rescaled()  # a subset's own, so that nothing held out reaches the fit
    parameters, paths = Parameters(data.values.dtype), list[Path]()
    with ranks.together(distributed), seeded(seed), parameters.scope(), on_device(device):
        progress, covariates = progress and not ranks.rank(), _Watched(data.covariates)
        _check_same_everywhere(data)
        ranks.agree_on_chance()
        prototype(model, paths.append, data.replace(covariates=covariates))
        buffers = model.state_dict().values() if isinstance(model, nn.Module) else ()
        ranks.agree_on([*parameters.trainable(), *buffers])
        if ignored := set(data.events) - {name for path in paths for name in path.events}:
            raise ValueError(
                f"The data has the events {sorted(ignored)}, but the model never jumps at them. "
                "Give its path() a jump= that takes them, or read the data without events=."
            )
        own = parameters.trainable()
        is_small = not is_network(own)
        if guide is None:
            suits = (
                is_small
                and len(data) <= _MAX_SERIES
                and all(p.state_size <= _MAX_STATE and not p.has_memory for p in paths)
            )
            guide = LinearizedGuide if suits else GRUGuide
        chosen: Program = guide(model) if isinstance(guide, type) else guide
        solved = [path for path in paths if not path.is_discrete]
        chooses_step = is_small and bool(solved) and all(path.chose_dt for path in solved)
        if chooses_step and _suits_midpoint(solved, chosen, objective):
            data, paths = data.replace(scales=data.scales._replace(method="midpoint")), []
            prototype(model, paths.append, data)
            solved = [path for path in paths if not path.is_discrete]
        is_exact = isinstance(chosen, LinearizedGuide)
        objective = objective or (FIVO() if is_exact else RenyiELBO())
        pace = _pace(model, data, is_exact, steps, learning_rate, batch_size, progress)
        result = Fit(model, chosen, objective, data[:], parameters, own, seed, device=device)
        result.reads_later_inputs = any(
            isinstance(x, PerTime) for p in paths for x in p.given_inputs.values()
        )
        name = getattr(chosen, "__name__", type(chosen).__name__)
        settings = {"guide": name, "objective": repr(objective), "seed": seed, "steps": steps}
        settings |= {"learning_rate": pace.learning_rate, "batch_size": pace.batch_size}
        settings["beta"] = "a schedule" if callable(objective.beta) else objective.beta
        journal = Journal(result, checkpoint, checkpoint_every, settings)
        stages = Stages(result, parameters, own, pace, journal)
        stages.say(f"Fitting with {name} and {objective!r}.")
        for note in _remarks(data, paths, covariates.read):
            stages.say(note)
        try:
            if chooses_step:
                stages.train_and_refine(solved, will_correct=method != "svi")
            else:
                stages.approach(paths if is_small else [])
                stages.train(pace)
            if method != "svi":
                stages.correct(always_mcmc=method == "pmmh")
        except KeyboardInterrupt:
            if not result.losses:  # the guide may be half made
                raise
            result.was_interrupted, result.has_settled = True, bool(result.has_settled)
            stages.say(f"Interrupted after {len(result.losses)} steps: this fit is unfinished.")
        parameters.keep(model, chosen)
    return result
