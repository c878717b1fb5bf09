"""Keep networks and Pyro's parameter store in step."""

from collections.abc import Iterator, Sequence

import pyro
from torch import Tensor, nn


def register(name: str, module: nn.Module) -> None:
    """As ``pyro.module``, but always with the module's own parameters.

    The store would otherwise hand a second model or guide the tensors of the first.
    """
    store = pyro.get_param_store()
    stored = dict(store.named_parameters())
    for part, parameter in module.named_parameters(name):
        if parameter.requires_grad:
            if stored.get(part, parameter) is not parameter:
                del store[part]
            pyro.param(part, parameter)


def is_network(parameters: Sequence[Tensor]) -> bool:
    """Whether a model has enough parameters to learn the dynamics of any step it is given."""
    return sum(x.numel() for x in parameters) > 64


def scratch(x: Tensor) -> Tensor:
    """A copy to differentiate by, which is no parameter."""
    found = x.detach().requires_grad_()
    found.is_scratch = True  # type: ignore[attr-defined]
    return found


def leaves(output: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass from ``output`` would give a gradient."""
    seen, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            if hasattr(node, "variable") and not hasattr(node.variable, "is_scratch"):
                yield node.variable


def behind(value: Tensor) -> list[Tensor]:
    """What an optimiser moves to change the value of a ``pyro.param``."""
    if hasattr(value, "unconstrained"):
        return [value.unconstrained()]
    return [value] if value.is_leaf else list(leaves(value))


def zero_with_gradient(gradients: Sequence[Tensor], parameters: Sequence[Tensor]) -> Tensor | float:
    """A term that adds nothing to a loss, and ``gradients`` to those of ``parameters``."""
    return sum((g * (x - x.detach())).sum() for g, x in zip(gradients, parameters, strict=True))
