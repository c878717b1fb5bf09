"""How a guide proposes a path. The base class proposes from the model itself."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .engine import Tensors
from .laws import Law

if TYPE_CHECKING:
    from .paths import Path

GUIDE = "guide."


class Tilted(NamedTuple):
    """Noise drawn from ``q ∝ N(0, I) ψ``."""

    noise: Tensor  # [..., noise]
    log_ratio: Tensor  # [...]: log N(noise; 0, I) − log q(noise)
    log_potential: Tensor | None  # [...]: log ψ, up to a constant


class Draw(NamedTuple):
    """A proposed state."""

    state: Tensor  # [..., state]
    log_ratio: Tensor  # [...]: log prior − log proposal
    noise: Tensor  # [..., noise]: for an SDE, the model's noise that leads to the state
    log_potential: Tensor | None = None
    unreachable: Tensor | None = None  # [...]: whether no noise gives the guide's drift


Tilt = Callable[[Law, Tensor], Tilted]


class Proposal:
    """The prior, or a hand-written guide.

    Attributes:
        source: A hand-written guide's own path, whose process is followed in place of the model's.
        inputs: What the proposal reads at each step, as ``scan`` takes it.
        initial: The law of the first state, if that is not the model's.
    """

    def __init__(
        self,
        source: "Path | None" = None,
        inputs: Tensors | None = None,
        initial: Law | None = None,
    ) -> None:
        self.source, self.inputs, self.initial = source, inputs or {}, initial

    @classmethod
    def following(cls, source: "Path", path: "Path") -> "Proposal":
        source.dynamics.check_can_guide(path)
        inputs = source.inputs if source.grid is path.grid else source.inputs_on(path.grid)
        return cls(source, {GUIDE + key: x for key, x in inputs.items()}, source.initial_law)

    def initial_tilt(self) -> Tilt | None:
        return None

    def tilt(self, z: Tensor, step: Tensors) -> Tilt | None:
        return None


def guide_inputs(step: Tensors) -> Tensors:
    return {key.removeprefix(GUIDE): x for key, x in step.items() if key.startswith(GUIDE)}


def apply_tilt(tilt: Tilt | None, law: Law, noise: Tensor) -> Tilted:
    return tilt(law, noise) if tilt else Tilted(noise, torch.zeros_like(noise[..., 0]), None)


def draw_by_density(prior: Law, base: Law, tilt: Tilt | None, noise: Tensor) -> Draw:
    """Propose from ``base``, tilted, and weigh against ``prior``."""
    if tilt is None and not base.exact:
        assert base.distribution is not None
        event = len(base.distribution.event_shape)
        state = base.distribution.expand(noise.shape[: noise.dim() - event]).rsample()
        return Draw(state, prior.log_density(state) - base.log_density(state), noise)
    noise, log_ratio, log_potential = apply_tilt(tilt, base, noise)
    state = base.at(noise)
    if base is not prior or not prior.exact:
        log_ratio = log_ratio + prior.log_density(state) - base.log_density_at(noise)
    return Draw(state, log_ratio, noise, log_potential)
