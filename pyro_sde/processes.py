"""The latent processes that a model can declare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution


@dataclass(frozen=True)
class SDE:
    """The Itô equation ``dz = drift(t, z) dt + diffusion(t, z) dW``.

    ``z`` is ``[batch, state]`` and ``t`` is ``[batch, 1]``.

    Args:
        drift: Gives ``[batch, state]``.
        diffusion: A constant or a function. A number, ``[state]`` or ``[batch, state]`` is
            diagonal; ``[state, noise]`` or ``[batch, state, noise]`` is a matrix. None or the
            number 0 makes an ordinary differential equation.
        initial: The first state: a distribution with event shape ``[state]``, or a known value.
            Either may have a leading ``series`` axis.
        method: By default Euler–Maruyama, and RK4 where there is no noise. ``"midpoint"`` is of
            weak order 2 for a constant diffusion; ``fit`` takes it when it also chooses the step.
        positive: Whether the state stays above zero: one flag for all coordinates, or one each.
            Their steps are then log-normal, with the mean and variance of Euler's.
    """

    drift: Callable[..., Tensor]
    diffusion: Callable[..., Tensor | float] | Tensor | float | None = None
    initial: Distribution | Tensor | None = None
    method: Literal["euler", "midpoint", "rk4"] | None = None
    positive: bool | Sequence[bool] = False

    def __post_init__(self) -> None:
        _check(self.drift, "drift", self.initial)
        if self.method not in (None, "euler", "midpoint", "rk4"):
            raise ValueError(f"method must be 'euler', 'midpoint' or 'rk4', not {self.method!r}.")

    @classmethod
    def from_torchsde(cls, equation: Any, initial: Distribution | Tensor) -> "SDE":
        """From an object with torchsde's ``f``, ``g`` and ``sde_type``, Itô or Stratonovich."""
        kind = getattr(equation, "sde_type", None)
        if kind not in ("ito", "stratonovich") or not all(hasattr(equation, x) for x in "fg"):
            raise TypeError("equation needs f, g, and an sde_type of 'ito' or 'stratonovich'.")

        # torchsde gives a whole batch one time, so each row is a batch of its own.
        def diffusion(t: Tensor, z: Tensor) -> Tensor:
            return equation.g(t[0], z[None])[0]

        def drift(t: Tensor, z: Tensor) -> Tensor:
            value = equation.f(t[0], z[None])[0]
            if kind == "ito":
                return value
            scale, slopes = diffusion(t, z), torch.func.jacrev(diffusion, 1)(t, z)
            if scale.dim() == 1:
                return value + 0.5 * scale * slopes.diagonal()
            return value + 0.5 * (slopes * scale.T).sum((1, 2))

        return cls(torch.vmap(drift), torch.vmap(diffusion), initial)


@dataclass(frozen=True)
class Markov:
    """The discrete-time chain ``z' ~ transition(t, z)``, with one step every ``dt``.

    Args:
        transition: Gives a continuous distribution over the next ``[batch, state]``.
        initial: As for ``SDE``.
        memory: Gives the next ``h`` from ``(h, z, x)``, just before each transition. ``x`` holds
            all
            channels: as observed, and drawn from the emission where missing and in forecasts. The
            transition and the emission take ``h`` by keyword.
        initial_memory: The first ``h``, ``[memory]``.
    """

    transition: Callable[..., Distribution]
    initial: Distribution | Tensor
    memory: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    initial_memory: Tensor | None = None

    def __post_init__(self) -> None:
        _check(self.transition, "transition", self.initial)
        if (self.memory is None) != (getattr(self.initial_memory, "ndim", 0) != 1):
            raise ValueError(
                "memory and initial_memory, a [memory] tensor, must be given together."
            )


def _check(function: object, argument: str, initial: object) -> None:
    if not callable(function) or isinstance(function, Distribution):
        raise TypeError(f"{argument} must be a function of (t, z), not {type(function).__name__}.")
    if not isinstance(initial, Distribution | Tensor):
        raise TypeError(
            "initial must be a distribution over the first state, or a tensor, not "
            f"{type(initial).__name__}; for instance dist.Normal(torch.zeros(2), 1.0).to_event(1)."
        )
