"""One step of a process: its law, and a weighted draw from a proposal."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.transforms import identity_transform

from .engine import Tensors
from .exact import pinned
from .inputs import MEMORY, Bound
from .laws import Law, log_normal_ratio, unvalidated
from .positive import Positive
from .probe import Probe
from .processes import SDE, Markov
from .proposals import Draw, Proposal, Tilt, apply_tilt, draw_by_density, guide_inputs

if TYPE_CHECKING:
    from .paths import Path


class Dynamics(ABC):
    """A process whose shapes are known. ``z`` is ``[row, state]`` and ``step`` holds its inputs.

    Attributes:
        noise_size: Standard normal numbers used by one step.
        transform: From the space in which steps are Gaussian to the state.
    """

    noise_size: int
    transform: Transform = identity_transform

    def __init__(self, probe: Probe, jump: Bound | None) -> None:
        self.probe, self.jump = probe, jump
        if jump is not None:
            found = probe(jump)
            if not isinstance(found, Tensor) or found.shape != probe.z.shape:
                shape = getattr(found, "shape", ())
                raise probe.refuse_shape(jump, shape, "the state after the event, [batch, state]")
            probe.check_rowwise(jump, lambda moved, z: moved, found)

    def begin(self, z: Tensor, inputs: Tensors) -> Tensor:
        """The particles for first states ``[series, particle, state]``; see ``Recurrent``."""
        return z

    def unpack(self, state: Tensor, step: Tensors) -> tuple[Tensor, Tensors]:
        """From particles, what the model's functions take."""
        return state, step

    def drawn(self, state: Tensor) -> Tensor | None:
        """The emission's draws, if particles hold them."""
        return None

    def jumped(self, z: Tensor, step: Tensors) -> Tensor:
        """The state after any events at the step's start."""
        return z if self.jump is None else torch.where(step["jumps"], self.jump(z, step), z)

    def law(self, z: Tensor, step: Tensors) -> Law:
        """The model's law of the next state."""
        return self.flow(self.jumped(z, step), step)

    @abstractmethod
    def flow(self, z: Tensor, step: Tensors) -> Law:
        """The same, from a state that has jumped already."""

    @abstractmethod
    def advance(
        self, z: Tensor, step: Tensors, proposal: Proposal, nudge: Tensor | None = None
    ) -> Draw:
        """Propose a state from ``step["noise"]``, displaced by ``nudge`` ``[row, state]``."""

    def check_can_guide(self, path: "Path") -> None:
        model = path.dynamics
        if not isinstance(model, type(self)) or self.probe.z.shape[1] != path.state_size:
            raise ValueError(
                f"The guide's process for {path.name!r} must be of the model's kind "
                f"({type(path.process).__name__}), with a state of size {path.state_size}."
            )


def _tilt(proposal: Proposal, z: Tensor, step: Tensors) -> Tilt | None:
    tilt = proposal.tilt(z, step)
    return pinned(tilt, step["exact"]) if "exact" in step else tilt


def _like(value: Any, z: Tensor) -> Tensor:
    return value.to(z.dtype) if isinstance(value, Tensor) else z.new_full((), value)


class Diffusion(Dynamics):
    """``z' = Φ(z) + G(z) √dt ε``, in which a guide proposes the noise ``ε``."""

    def __init__(
        self,
        process: SDE,
        inputs: Mapping[str, object],
        probe: Probe,
        jump: Bound | None,
        usual_method: str,
    ) -> None:
        super().__init__(probe, jump)
        rows, size = probe.z.shape
        self.positive = None
        if process.positive is not False:
            flags = torch.as_tensor(process.positive)
            if flags.dtype != torch.bool or flags.shape not in ((), (size,)):
                raise ValueError(
                    f"positive must be True, or {size} flags, one for each coordinate."
                )
            self.transform = self.positive = Positive(flags.expand(size))
        self.drift = Bound(process.drift, inputs, "drift")
        drift = self._probe_tensor(self.drift)
        if drift.shape not in ((rows, size), (size,), ()):
            raise probe.refuse_shape(self.drift, drift.shape, "[batch, state]")
        probe.check_rowwise(self.drift, lambda f, z: _like(f, z).expand(z.shape), drift)

        given = process.diffusion
        constant = 0 if given is None else given
        self.diffusion = Bound(
            given if callable(given) else lambda t, z: constant, inputs, "diffusion"
        )
        scale = self._probe_tensor(self.diffusion)
        shape = tuple(torch.as_tensor(scale).shape)
        self.is_matrix = len(shape) > 1 and shape[:-1] in ((size,), (rows, size))
        if not self.is_matrix and shape not in ((), (1,), (size,), (rows, 1), (rows, size)):
            raise probe.refuse_shape(
                self.diffusion, shape, "[batch, state] or [batch, state, noise]"
            )
        is_zero = not isinstance(scale, Tensor) and scale == 0
        self.noise_size = 0 if is_zero else shape[-1] if self.is_matrix else size
        probe.check_rowwise(self.diffusion, self._expand, scale)

        if process.method == "rk4" and self.noise_size:
            raise ValueError(
                "method='rk4' is only for zero diffusion: with noise it is less accurate than "
                "Euler–Maruyama. Use method='midpoint', or a smaller dt."
            )
        self.method = process.method or (usual_method if self.noise_size else "rk4")

    @property
    def order(self) -> int:
        """The power of ``dt`` by which the solver's error falls."""
        if self.method != "midpoint":
            return 4 if self.method == "rk4" else 1
        with torch.no_grad(), unvalidated():
            scale = self.scale(self.probe.z, self.probe.step)
        return 2 if self.positive is None and (scale == scale[0]).all() else 1

    def _probe_tensor(self, function: Bound) -> Any:
        result = self.probe(function)
        if not isinstance(result, Tensor | int | float):
            raise TypeError(
                f"{function.what} must give a tensor, not {type(result).__name__}; join "
                "coordinates with torch.stack([...], -1)."
            )
        return result if function.what == "diffusion" else torch.as_tensor(result)

    def _expand(self, scale: Any, z: Tensor) -> Tensor:
        return _like(scale, z).expand((*z.shape, self.noise_size) if self.is_matrix else z.shape)

    def scale(self, z: Tensor, step: Tensors) -> Tensor:
        """``[row, state]`` if diagonal, else ``[row, state, noise]``."""
        return self._expand(self.diffusion(z, step), z)

    def velocity(self, z: Tensor, step: Tensors) -> Tensor:
        return _like(self.drift(z, step), z).expand(z.shape)

    def flow(self, z: Tensor, step: Tensors, velocity: Tensor | None = None) -> Law:
        dt, slope = step["dt"], self.velocity(z, step) if velocity is None else velocity
        factor = None
        if self.method == "rk4":
            slope = self._runge_kutta(z, step, slope)
        elif self.method in ("midpoint", "tangent"):
            slope, factor = self._midpoint(z, step, slope)
        elif self.noise_size:
            factor = self._factor(z, step)
        law = Law(self._move(z, slope * dt), factor)
        return law if self.positive is None else self.positive.law(law)

    def _move(self, z: Tensor, change: Tensor) -> Tensor:
        return z + change if self.positive is None else self.positive.move(z, change)

    def _factor(self, z: Tensor, step: Tensors) -> Tensor:
        root_dt = step["root_dt"].unsqueeze(-1) if self.is_matrix else step["root_dt"]
        return self.scale(z, step) * root_dt

    def _runge_kutta(self, z: Tensor, step: Tensors, slope: Tensor) -> Tensor:
        # Just short of the end, where a forcing such as `t < 1` may already have switched.
        dt, last = step["dt"], step["end.t"] - 4 * torch.finfo(z.dtype).eps * step["end.t"].abs()
        middle, end = step | {"t": step["t"] + dt / 2}, step | {"t": last}
        second = self.velocity(self._move(z, dt / 2 * slope), middle)
        third = self.velocity(self._move(z, dt / 2 * second), middle)
        return (slope + 2 * (second + third) + self.velocity(self._move(z, dt * third), end)) / 6

    def _midpoint(self, z: Tensor, step: Tensors, slope: Tensor) -> tuple[Tensor, Tensor | None]:
        """The drift's mean at half time, and the noise as the drift carries it on from there.

        Both come from a pair of points for each noise, which together have the state's covariance.
        For "tangent" they lie so close that they see only the drift's slope.
        """
        dt, size = step["dt"], self.noise_size
        half, middle = self._move(z, dt / 2 * slope), step | {"t": step["t"] + dt / 2}
        if not size:
            return self.velocity(half, middle), None
        factor, reach = Law(z, self._factor(half, middle)).matrix, (size / 2) ** 0.5
        reach *= 0.05 if self.method == "tangent" else 1
        ahead, behind = (
            torch.stack([self.velocity(self._move(half, x), middle) for x in arms.unbind(-1)], -1)
            for arms in (factor * reach, factor * -reach)
        )
        factor = factor + (ahead - behind) * (dt / (4 * reach)).unsqueeze(-1)
        is_scalar = factor.shape[1:] == (1, 1)
        return (ahead + behind).mean(-1) / 2, factor[..., 0] if is_scalar else factor

    def advance(
        self, z: Tensor, step: Tensors, proposal: Proposal, nudge: Tensor | None = None
    ) -> Draw:
        z = self.jumped(z, step)
        velocity = self.velocity(z, step)
        law, unreachable, push = self.flow(z, step, velocity), None, None
        if proposal.source is not None:
            assert isinstance(proposal.source.dynamics, Diffusion)
            wanted = proposal.source.dynamics.velocity(z, guide_inputs(step))
            # A positive coordinate moves on the scale of its logarithm.
            unit = 1 if self.positive is None else (-law.mean * self.positive.flags).exp()
            push, unreachable = self.steer(law, unit * velocity, unit * wanted, step["dt"])
        if not self.noise_size:
            state = law.transform(law.mean)
            return Draw(state, torch.zeros_like(z[:, 0]), step["noise"], None, unreachable)
        if nudge is not None:
            push = law.noise_for(nudge) if push is None else push + law.noise_for(nudge)
        base = law if push is None else replace(law, mean=law.mean + law.shift(push))
        own, log_ratio, log_potential = apply_tilt(_tilt(proposal, z, step), base, step["noise"])
        noise = own
        if push is not None:
            # With push = u √dt this is Girsanov's −½ |u|² dt − u · dW.
            noise = own + push
            log_ratio = log_ratio + log_normal_ratio(noise, own)
        return Draw(base.at(own), log_ratio, noise, log_potential, unreachable)

    def steer(
        self, law: Law, velocity: Tensor, wanted: Tensor, dt: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """The noise that turns ``velocity`` into ``wanted``, and ``[row]``, where none does."""
        extra = (wanted - velocity) * dt
        push = law.noise_for(extra) if self.noise_size else torch.zeros_like(extra)
        slack = 1e-2 * extra.abs() + 1e-4 * (wanted.abs() + velocity.abs()) * dt
        missed = (extra - law.shift(push)).abs() > slack + 1e-6 * extra.abs().amax(-1, True)
        return push, missed.any(-1)

    def check_can_guide(self, path: "Path") -> None:
        super().check_can_guide(path)
        model, z = path.dynamics, path.dynamics.probe.z
        assert isinstance(model, Diffusion)
        if model.method == "midpoint" and model.noise_size < path.state_size:
            raise ValueError(
                "A hand-written guide needs method='euler' where some directions have no noise."
            )
        if not self.noise_size or self.probe.is_trusted:
            return
        step = {key: x[-1:].expand(len(z), *x.shape[1:]) for key, x in self.probe.step.items()}
        with torch.no_grad():
            mine = Law(z, self.scale(z, step)).matrix
            theirs = Law(z, model.scale(z, model.probe.step)).matrix
        if mine.shape != theirs.shape or not torch.allclose(mine, theirs, 1e-4, 0, equal_nan=True):
            raise ValueError(
                f"The guide's diffusion for {path.name!r} differs from the model's, which makes "
                "their paths incomparable. Give the guide the same diffusion, or leave it out."
            )


class Chain(Dynamics):
    """Discrete time, weighed by the transition's density."""

    def __init__(
        self, process: Markov, inputs: Mapping[str, object], probe: Probe, jump: Bound | None
    ) -> None:
        super().__init__(probe, jump)
        self.transition = Bound(process.transition, inputs, "transition")
        found = probe(self.transition)
        if not isinstance(found, Distribution):
            raise TypeError(
                f"transition must give a distribution, not {type(found).__name__}; for instance "
                "dist.Normal(mean, scale)."
            )
        shape = found.batch_shape + found.event_shape
        if shape not in (probe.z.shape, probe.z.shape[1:]):
            raise probe.refuse_shape(self.transition, shape, "a distribution over [batch, state]")
        with unvalidated():
            self.transform, self.noise_size = Law.of(found, probe.z.shape).transform, shape[-1]
        probe.check_rowwise(self.transition, lambda d, z: Law.of(d, z.shape).at(z.sign()), found)

    def flow(self, z: Tensor, step: Tensors) -> Law:
        return Law.of(self.transition(z, step), z.shape)

    def recall(self, z: Tensor, step: Tensors) -> Tensors:
        """``step``, with the memory that the transition from ``z`` reads."""
        return step

    def advance(
        self, z: Tensor, step: Tensors, proposal: Proposal, nudge: Tensor | None = None
    ) -> Draw:
        z = self.jumped(z, step)
        prior = base = self.flow(z, recalled := self.recall(z, step))
        origin = z
        if nudge is not None:
            origin = self.transform(self.transform.inv(z) + nudge)
            recalled = self.recall(origin, step)
        if proposal.source is not None:
            memory = {key: x for key, x in recalled.items() if key == MEMORY}
            base = proposal.source.dynamics.flow(origin, guide_inputs(step) | memory)
        elif nudge is not None:
            base = self.flow(origin, recalled)
        draw = draw_by_density(prior, base, _tilt(proposal, origin, step), step["noise"])
        moves = step["dt"] > 0
        return draw._replace(
            state=torch.where(moves, draw.state, z),
            log_ratio=torch.where(moves[:, 0], draw.log_ratio, 0),
        )
