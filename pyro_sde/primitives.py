"""``path`` and ``observe``, and the handler by which inference takes a path over."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import apply_stack
from torch import Tensor
from torch.distributions import Distribution

from . import sites
from .emission import Emission
from .inputs import Bound
from .paths import Path
from .plate import NAME
from .processes import SDE, Markov
from .series import TimeSeries


def announce(kind: str, **details: Any) -> dict[str, Any]:
    """Send a message up Pyro's stack, and return ``details`` as the handlers have left them."""
    message = {
        "type": kind,
        "name": None,
        "fn": None,
        "args": (),
        "kwargs": details,
        "value": None,
        "infer": {},
        "scale": 1.0,
        "mask": None,
        "cond_indep_stack": (),
        "is_observed": False,
        "done": True,
        "stop": False,
        "continuation": None,
    }
    apply_stack(message)
    frames: Any = message["cond_indep_stack"]
    if others := [frame.name for frame in frames if frame.name != NAME]:
        raise NotImplementedError(
            f"A path cannot lie in the plate {others[0]!r}, only in data.plate(). If that plate is "
            "an algorithm's, pass it vectorize_particles=False or parallel=False."
        )
    return details


class Defer(Messenger):
    """Makes a model only declare its paths. ``run`` gets each one, complete with its emissions."""

    def __init__(self, run: Callable[[Path], object] = lambda path: None) -> None:
        super().__init__()
        self.run = run

    def _pyro_sde_path(self, msg: dict[str, Any]) -> None:
        msg["kwargs"].setdefault("run", self.run)


def path(
    name: str,
    process: SDE | Markov,
    data: TimeSeries,
    *,
    dt: float | Tensor | None = None,
    t0: Any = None,
    inputs: Mapping[str, Any] | None = None,
    jump: Callable[..., Tensor] | None = None,
) -> Path:
    """Declare a latent path for each series. Call it inside ``with data.plate():``.

    Args:
        name: The site's name.
        process: What the path follows.
        data: Gives each series' times.
        dt: The longest solver step, by default a quarter of the data's median gap. For a
            ``Markov``, the time between two states, by default the smallest gap.
        t0: When ``process.initial`` holds: a number, or one for each series. By default, each
            series' first observation or event.
        inputs: Values of shape ``[series, ...]``, or ``PerTime`` ones. The process's and the
            emissions' functions get those that they name, as keyword arguments aligned with ``z``.
        jump: Gives the state just after an event, from ``(t, z)`` and, by keyword, the amounts of
            the data's events that it names. An observation at the same time comes first.

    Returns:
        A handle for ``observe``.
    """
    if not isinstance(data, TimeSeries):
        raise TypeError(f"data must be a TimeSeries, not {type(data).__name__}.")
    context = announce("sde_path")
    if "plate" not in context or context["plate"].subsample_size != len(data):
        raise ValueError(f"path({name!r}, ...) must be called inside `with data.plate():`.")
    declared = Path(name, process, data, context["plate"], dt, t0, inputs or {}, jump)
    declared.plate.deferred.append(declared.check_inputs_are_read)
    if "run" in context:
        declared.scale = _reserve([name, *sites.site_names(declared)], declared)
        declared.plate.deferred.append(lambda: context["run"](declared))
    elif declared.has_memory:  # which is fed its emission, so observe() solves it
        declared.is_waiting = True
        declared.plate.deferred.append(lambda: _check_solved(declared))
    else:
        _check_default_step(declared)
        declared.states = sites.sample_path(declared)
    return declared


def observe(
    name: str,
    z: Path,
    emission: Callable[..., Distribution],
    data: TimeSeries,
    *,
    channels: Hashable | Sequence[Hashable] | slice | None = None,
) -> Tensor:
    """Declare how channels of the data arise from a path. Missing cells are left out.

    Args:
        name: The site's name.
        z: What ``path`` returned.
        emission: A function of ``(t, z)`` that gives a distribution over ``[batch, channel]``.
            A ``Delta`` of some coordinates observes them without noise.
        data: The data that ``path`` was given.
        channels: Names or positions of the channels; by default all.

    Returns:
        The values, ``[series, time, channel]``. On blank data they are simulated.
    """
    if not isinstance(z, Path):
        raise TypeError(f"z must be what path() returned, not {type(z).__name__}.")
    if announce("sde_path").get("plate") is not z.plate or data is not z.data:
        raise ValueError(
            f"observe({name!r}, ...) must be in the same `with data.plate():` block as its path, "
            "and be given the same data."
        )
    if not callable(emission) or isinstance(emission, Distribution):
        raise TypeError("emission must be a function, such as lambda t, z: dist.Normal(z, 0.1).")
    function = Bound(emission, z.given_inputs, f"The emission of {name!r}")
    declared = Emission(name, function, data, channels, z.dynamics)
    z.add(declared)
    if z.is_waiting:
        z.states = sites.sample_path(z)
    if z.states is not None:
        return sites.sample_emission(z, declared, z.states)
    if _reserve([name], z) != z.scale:
        raise NotImplementedError(f"{name!r} is scaled apart from its path; scale the whole plate.")
    return declared.values


def _check_solved(declared: Path) -> None:
    if declared.states is None:
        raise NotImplementedError(
            f"Under Pyro's own algorithms, {declared.name!r} has a memory and so needs an "
            "observe(). For a hand-written guide, use an objective of pyro_sde.inference."
        )


def _check_default_step(declared: Path) -> None:
    """``fit`` refines the step by itself, but a bare simulation has nothing that would."""
    if declared.chose_dt and declared.data.is_blank:
        probe = declared.dynamics.probe
        if (stiffness := float(declared.stiffness(probe.z, probe.step).median())) > 1:
            raise ValueError(
                f"The default step of {declared.name!r}, {declared.dt:g}, is too long for its "
                f"drift. Pass path() a dt of {0.1 * declared.dt / stiffness:.2g} or less."
            )


def _reserve(names: list[str], declared: Path) -> Any:
    """Show handlers the deferred sites, so that what they do to them cannot be silently lost.

    Returns the scale that they were given.
    """
    nothing = dist.Unit(torch.zeros(len(declared.data)), validate_args=False)
    placeholder = nothing.sample()
    for name in names:
        value = pyro.sample(name, nothing, obs=placeholder, infer=sites.marks(declared))
        if value is not placeholder or declared.plate.sites[name]["mask"] is not None:
            raise NotImplementedError(
                f"The objectives of pyro_sde cannot condition or mask {name!r}. Put observations "
                "in the TimeSeries, with NaN for those to leave out, and pass a known first state "
                "as initial=."
            )
    return declared.plate.sites[names[0]]["scale"]
