"""The latent processes that a model can declare."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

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
        method: By default Euler–Maruyama, and RK4 where there is no noise.
    """

    drift: Callable[..., Tensor]
    diffusion: Callable[..., Tensor | float] | Tensor | float | None = None
    initial: Distribution | Tensor | None = None
    method: Literal["euler", "rk4"] | None = None

    def __post_init__(self) -> None:
        _check(self.drift, "drift", self.initial)
        if self.method not in (None, "euler", "rk4"):
            raise ValueError(f"method must be 'euler' or 'rk4', not {self.method!r}.")


@dataclass(frozen=True)
class Markov:
    """The discrete-time chain ``z' ~ transition(t, z)``, with one step every ``dt``.

    Args:
        transition: Gives a continuous distribution over the next ``[batch, state]``.
        initial: As for ``SDE``.
    """

    transition: Callable[..., Distribution]
    initial: Distribution | Tensor

    def __post_init__(self) -> None:
        _check(self.transition, "transition", self.initial)


def _check(function: object, argument: str, initial: object) -> None:
    if not callable(function) or isinstance(function, Distribution):
        raise TypeError(f"{argument} must be a function of (t, z), not {type(function).__name__}.")
    if not isinstance(initial, Distribution | Tensor):
        raise TypeError(
            "initial must be a distribution over the first state, or a tensor, not "
            f"{type(initial).__name__}; for instance dist.Normal(torch.zeros(2), 1.0).to_event(1)."
        )
