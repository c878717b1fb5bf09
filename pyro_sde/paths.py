"""``Path``: all that a model has declared about one latent process."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from . import limits
from .arrays import per_series
from .dynamics import Chain, Diffusion, Dynamics
from .emission import Emission
from .engine import Normal, Tensors, scan
from .exact import pinned
from .grid import Grid, grid_through
from .inputs import Bound, check_inputs, event_inputs, fed_inputs, step_inputs
from .laws import Law, jacobian, unvalidated
from .memory import Recurrent
from .plate import Lineage, SeriesPlate
from .probe import Probe, tensors_in
from .processes import SDE, Markov
from .proposals import Draw, Proposal, draw_by_density
from .series import TimeSeries


def _initial(
    given: Distribution | Tensor, series: int, lineage: Lineage
) -> tuple[Distribution | None, Law]:
    """The distribution of the first ``[series, state]``, unless that is known, and its law."""
    if isinstance(given, dist.Delta):
        given = given.v
    shape = given.shape if isinstance(given, Tensor) else given.batch_shape + given.event_shape
    if len(shape) == 1 and series > 1 and (site := lineage.site_of(tensors_in(given))):
        raise ValueError(
            f"initial comes from {site!r}, which has one value for each series, but has no state "
            f"axis. Make it [series, state], for instance with {site}[:, None]."
        )
    if isinstance(given, Tensor):
        if given.dim() > 2 or given.shape[:-1] not in ((), (1,), (series,)):
            raise ValueError(
                f"initial has shape {list(given.shape)}; give [state] or [series, state]."
            )
        given = given if given.is_floating_point() else given.to(torch.get_default_dtype())
        return None, Law(torch.atleast_1d(given).expand(series, -1), None)
    if not given.batch_shape and not given.event_shape:
        given = cast(Distribution, dist.Independent(given.expand([1]), 1))
    if len(given.event_shape) != 1 or given.batch_shape not in ((), (1,), (series,)):
        raise ValueError(
            f"initial has batch shape {list(given.batch_shape)} and event shape "
            f"{list(given.event_shape)}, but needs event shape [state], and no batch shape but "
            "[series]. Mark the state axis with .to_event(1)."
        )
    return given.expand([series]), Law.of(given, torch.Size([series, *given.event_shape]))


class Path:
    """The handle that ``path`` returns, to be passed to ``observe``.

    Attributes:
        initial: The distribution of the first state, unless that is known.
        inputs: What each solver step reads, as ``scan`` takes it.
        places: ``[series]``, the position of each in the path that was declared.
        scale: What a minibatch's log-density is multiplied by.
        states: ``[series, time, state]``, once the path has been solved outside an objective.
        is_waiting: Whether that is to happen when its emission is declared.
    """

    def __init__(
        self,
        name: str,
        process: SDE | Markov,
        data: TimeSeries,
        plate: SeriesPlate,
        dt: float | Tensor | None,
        t0: Any,
        inputs: Mapping[str, Any],
        jump: Callable[..., Tensor] | None,
    ) -> None:
        if not isinstance(process, SDE | Markov):
            raise TypeError(f"process must be an SDE or a Markov, not {type(process).__name__}.")
        self.name, self.process, self.data, self.plate = name, process, data, plate
        self.is_discrete, self.places = isinstance(process, Markov), torch.arange(len(data))
        self.chose_dt = dt is None
        if dt is None:
            dt = data.scales.smallest_gap if self.is_discrete else data.scales.step
        self.dt = float(dt) / (1 if self.is_discrete else data.scales.refinement)
        if not 0 < self.dt < math.inf:
            raise ValueError(f"dt must be a positive number, not {dt}.")
        self.starts = (
            data.starts
            if t0 is None
            else per_series(data.clock.numbers(t0) if data.clock else t0, len(data), "t0")
        )
        self.grid = grid_through(data, self.starts, self.dt, self.is_discrete)
        assert process.initial is not None
        with unvalidated():
            self.initial, self.initial_law = _initial(process.initial, len(data), plate.lineage)
        if self.initial is None and t0 is None and (data.starts > data.times[:, 0]).any():
            raise ValueError(
                f"{name!r} has a known initial state, but some series start with missing values, "
                "so it is unclear when that state holds. Pass t0=, for instance t0=data.times[:, "
                "0]."
            )
        self.dtype, self.state_size = self.initial_law.mean.dtype, self.initial_law.mean.shape[-1]
        first_memory = process.initial_memory if isinstance(process, Markov) else None
        self.has_memory = first_memory is not None
        if first_memory is not None:
            self._check_can_remember(inputs)
            inputs = {**inputs, "h": first_memory.expand(len(data), -1)}
        self.given_inputs = check_inputs(inputs, data)
        jumping = None if jump is None else Bound(jump, {**inputs, **data.events}, "jump")
        self.events = [] if jumping is None else self._events_of(jumping)
        self.inputs = self.inputs_on(self.grid)
        sizes = {self.state_size, len(data), len(data.channels)}
        resolves = bool(self.grid.times.abs().max() < 0.1 * self.dt / torch.finfo(self.dtype).eps)
        probe = Probe(self.initial_law, self.inputs, plate.lineage, sizes, resolves)
        self.dynamics: Dynamics = (
            Diffusion(
                process, inputs, probe, jumping, data.scales.method if self.chose_dt else "euler"
            )
            if isinstance(process, SDE)
            else (Recurrent if self.has_memory else Chain)(process, inputs, probe, jumping)
        )
        if isinstance(self.dynamics, Diffusion) and self.dynamics.positive:
            self._check_starts_positive(self.dynamics.positive.flags)
        self.emissions: list[Emission] = []
        self.scale: float | Tensor = 1.0
        self.states: Tensor | None = None
        self.is_waiting = False

    def _events_of(self, jump: Bound) -> list[str]:
        data = self.data
        names = [name for name in jump.names if name in data.events]
        if not names or set(names) & set(self.given_inputs):
            raise ValueError(
                "jump must take an event of the data, and not of inputs=, by keyword, as in lambda "
                f"t, z, dose: z + dose. The data's events are {list(data.events)}; add some with "
                "events= or with_events()."
            )
        for name in names:
            if (early := (data.events[name] != 0) & (data.times < self.starts[:, None])).any():
                i = int(early.any(1).int().argmax())
                raise ValueError(
                    f"Series {data.ids[i]!r} has the event {name!r} before t0. Pass an earlier t0."
                )
        return names

    def _check_can_remember(self, inputs: Mapping[str, Any]) -> None:
        data = self.data
        repeats = (data.times.diff() == 0) & data.listed[:, 1:]
        if "h" in inputs or repeats.any() or self.grid.dt[:, 0].any() or data.censoring is not None:
            raise ValueError(
                f"The memory of {self.name!r} needs one uncensored row for each time, a t0 that is "
                "a time of the data, and no input named h."
            )

    def add(self, emission: Emission) -> None:
        self.emissions.append(emission)
        if isinstance(self.dynamics, Recurrent):
            if len(self.emissions) > 1 or emission.channels != self.data.channels:
                raise ValueError(
                    f"The memory of {self.name!r} needs one observe() of all channels."
                )
            self.dynamics.emission = emission

    def _check_starts_positive(self, flags: Tensor) -> None:
        law = self.initial_law
        with torch.no_grad():
            lowest = law.transform(law.mean - (0 if self.initial is None else 1e30))
        if (lowest[:, flags] < 0).any():
            raise ValueError(
                f"{self.name!r} is positive, but its initial allows negative states. Use a "
                "positive value, or a distribution such as LogNormal."
            )

    @property
    def is_random(self) -> bool:
        """Whether the path is uncertain, given the ordinary sites."""
        return bool(self.dynamics.noise_size) or self.initial is not None

    def inputs_on(self, grid: Grid) -> Tensors:
        found = step_inputs(self.given_inputs, self.data, grid, self.dtype)
        if self.events:
            found |= event_inputs(self.events, self.data, grid, self.dtype)
        return found | (fed_inputs(self.data, grid, self.dtype) if self.has_memory else {})

    def refined(self, factor: int) -> "Path":
        """The same SDE, with a step that is ``factor`` times shorter."""
        other = copy.copy(self)
        other.dt = self.dt / factor
        other.grid = grid_through(self.data, self.starts, other.dt, False)
        other.inputs = other.inputs_on(other.grid)
        return other

    def has_noise_in(self, coordinates: Tensor | slice = slice(None)) -> bool:
        """Whether a step's noise reaches every direction among these coordinates of the state."""
        probe = self.dynamics.probe
        dt = torch.full_like(probe.step["dt"], self.dt)
        with torch.no_grad(), unvalidated():
            law = self.dynamics.flow(probe.z, probe.step | {"dt": dt, "root_dt": dt.sqrt()})
        rows = law.matrix[:, coordinates].nan_to_num()
        rows = torch.nn.functional.normalize(rows, dim=-1, eps=1e-30)
        return bool(torch.linalg.matrix_rank(rows).max() >= rows.shape[1])

    def normal(self, steps: int, *shape: int) -> Normal:
        """Noise ``[step, series, *shape]``, which for a series does not depend on the others."""
        limits.STATES.check(
            len(self.data) * math.prod(shape),
            f"The particles of {self.name!r} hold",
            "Use fewer particles, draws or series at once.",
        )
        return Normal.draw((steps, len(self.data), *shape), self.dtype, self.places)

    def uniform(self, steps: int, *shape: int) -> Tensor:
        return torch.special.ndtr(self.normal(steps, *shape).whole())

    def check_can_keep(self, particles: int, width: int) -> None:
        limits.KEPT.check(
            self.grid.dt.numel() * particles * width,
            f"Whole paths of {self.name!r} take",
            "Use fewer particles or series at once, or a larger dt.",
        )

    def draw_noise(
        self, particles: int, grid: Grid | None = None, simulates: bool = False
    ) -> Tensor | Normal:
        """``[step, series, particle, noise]``; for an ODE, a stand-in that takes no memory.

        A memory needs more, for the values that it is fed, if it ``simulates`` or any are missing.
        """
        size = self.dynamics.noise_size
        if self.has_memory:
            lacks = self.grid.spread(self.data.values).isnan().any(-1) & (self.grid.dt > 0)
            lacks[:, 0] = self.data.values[:, 0].isnan().any(-1)
            size += len(self.data.channels) * bool(simulates or grid or lacks.any())
        if not self.dynamics.noise_size:
            return torch.zeros(1, len(self.data), 1, 1, dtype=self.dtype)
        return self.normal((grid or self.grid).dt.shape[1], particles, size)

    def start(self, proposal: Proposal, noise: Tensor, target: Tensor | None = None) -> Draw:
        """First states ``[series, particle, state]``, from standard normal noise of that shape.

        ``target`` ``[series, state]`` holds the coordinates that were observed exactly.
        """
        prior = self.initial_law
        base = proposal.initial or prior
        noise = noise.transpose(0, 1)  # particles lead, so that distributions broadcast over them
        if prior.factor is not None and base.factor is not None:
            tilt = proposal.initial_tilt()
            tilt = tilt if target is None else pinned(tilt, target)
            with unvalidated():
                draw = draw_by_density(prior, base, tilt, noise)
            return Draw(*(None if x is None else x.transpose(0, 1) for x in draw))  # type: ignore[arg-type]
        if prior.factor is not base.factor or not torch.allclose(prior.mean, base.mean):
            raise ValueError(
                f"The guide's initial for {self.name!r} must be a distribution if the model's is "
                "one, and otherwise the same known value."
            )
        noise = noise.transpose(0, 1)
        return Draw(prior.mean[:, None].expand(noise.shape), torch.zeros_like(noise[..., 0]), noise)

    def solve(
        self,
        first: Tensor,
        noise: Tensor | Normal,
        proposal: Proposal | None = None,
        grid: Grid | None = None,
        restarts: Tensor | None = None,
        is_blind: bool = False,
    ) -> Tensors:
        """Run from ``first`` ``[series, particle, state]`` without looking at any data.

        After a step where ``restarts``, shaped like the result's states, is not NaN, the path goes
        on from there. A memory is fed the data, or if it ``is_blind``, only those at restarts.
        Returns the fields of each step's ``Draw``, as ``[step, series, particle, ...]``.
        """
        proposal = proposal or Proposal()

        def step(carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
            draw = self.dynamics.advance(carry["z"], inputs, proposal)
            z = draw.state
            if restarts is not None:
                z = torch.where(inputs["restart"][:, :1].isnan(), z, inputs["restart"])
            return {"z": z}, {k: x for k, x in draw._asdict().items() if x is not None}

        inputs = self.inputs if grid is None else self.inputs_on(grid)
        inputs = inputs if restarts is None else inputs | {"restart": restarts}
        if is_blind and self.has_memory and restarts is not None:
            is_later = restarts[:, :, :1, :1].isnan().roll(1, 0)
            inputs = inputs | {"fed": inputs["fed"].masked_fill(is_later, torch.nan)}
        with unvalidated():
            _, draws = scan(
                step,
                {"z": self.dynamics.begin(first, inputs)},
                {**inputs, **proposal.inputs, "noise": noise},
            )
        self.check_reachable(draws.get("unreachable"))
        return draws

    def log_likelihood(
        self,
        z: Tensor,
        step: Tensors,
        series: Tensor,
        times: Tensor,
        likeness: Callable[[Distribution, Tensor], Distribution] = lambda found, values: found,
    ) -> Tensor:
        """``[row]``: of the data at ``series`` and ``times``, given ``z`` ``[row, state]``."""
        total = torch.zeros_like(z[:, 0])
        for emission in self.emissions:
            cells, values = emission.cells[series, times], emission.values[series, times]
            seen = values[:, 0] if emission.is_scalar else values
            found = likeness(emission.distribution(z, step, cells), seen)
            total = total + emission.log_likelihood(found, cells)
        return total

    def stiffness(self, z: Tensor, step: Tensors) -> Tensor:
        """``[row]``: the drift's fastest rate at ``z`` ``[row, state]``, times ``dt``."""
        dynamics = self.dynamics
        if not isinstance(dynamics, Diffusion):
            return torch.zeros_like(z[:, 0])
        with torch.no_grad(), unvalidated():
            slopes = jacobian(lambda z: dynamics.velocity(z, step), z)[1].nan_to_num(0, 0, 0)
        return torch.linalg.eigvals(slopes).abs().amax(-1) * self.dt

    def check_inputs_are_read(self) -> None:
        functions = [e.function for e in self.emissions] + list(vars(self.dynamics).values())
        read = {name for f in functions if isinstance(f, Bound) for name in f.names}
        if unread := sorted(set(self.given_inputs) - read - ({"h"} if self.has_memory else set())):
            raise ValueError(
                f"No function of {self.name!r} takes the inputs {unread}. Add them as keyword "
                "arguments, as in lambda t, z, rate: ..., or leave them out."
            )

    def check_reachable(self, unreachable: Tensor | None, first_step: int = 0) -> None:
        if unreachable is not None and unreachable.any():
            step, series, _ = unreachable.nonzero()[0].tolist()
            raise ValueError(
                f"The guide's drift for {self.name!r} leaves the range of the diffusion, in series "
                f"{self.data.ids[series]!r} at time "
                f"{self.data.show(self.grid.times[series, first_step + step])}: no noise could "
                "move the state that way. Keep the model's drift in directions without noise, for "
                "instance as drift + diffusion * u."
            )

    def _refuse_arithmetic(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "path() returns a handle, not a tensor, because inference needs the emission before "
            "the path exists. Move this computation into the emission: "
            "observe(name, z, lambda t, z: ..., data)."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _refuse_arithmetic
    __neg__ = __abs__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse_arithmetic
    __getitem__ = __array__ = __float__ = _refuse_arithmetic

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        cls._refuse_arithmetic(cls)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            self._refuse_arithmetic()
        raise AttributeError(name)
