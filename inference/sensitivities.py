"""Gradients by forward sensitivities (Yudin 2020, theorem 1)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pyro_sde.engine import eager
from pyro_sde.parameters import zero_with_gradient


class Substitute(TorchFunctionMode):
    """Makes torch read other tensors in place of some that functions have captured."""

    def __init__(self, captured: Sequence[Tensor], substitutes: Sequence[Tensor]) -> None:
        super().__init__()
        self.table = {id(x): y for x, y in zip(captured, substitutes, strict=True)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda x: self.table.get(id(x), x), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def with_forward_gradient(loss: Callable[[], Tensor], parameters: Sequence[Tensor]) -> Tensor:
    """``loss()``, with a gradient that is carried forwards beside the state.

    Each solver step also advances ``∂z/∂θ`` by its own Jacobian, which is the theorem's equation
    20 under the same scheme. Nothing is kept for a backward pass, but the cost grows with the
    number of parameters.
    """

    def of(*values: Tensor) -> tuple[Tensor, Tensor]:
        with Substitute(parameters, values):
            value = loss()
        return value, value

    with torch.no_grad(), eager():
        every = tuple(range(len(parameters)))
        differentiate = torch.func.jacfwd(of, every, has_aux=True, randomness="same")
        gradients, value = differentiate(*(x.detach() for x in parameters))
    return value + zero_with_gradient(gradients, parameters)
