"""An optimiser for ``pyro.infer.SVI`` whose cost does not grow with the number of parameters."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor


class Adam(PyroOptim):
    """As ``pyro.optim.Adam``, but one fused call moves all the parameters, not one call each.

    Args:
        optim_args: For ``torch.optim.Adam``, the same for every parameter.
    """

    def __init__(self, optim_args: dict[str, Any]) -> None:
        if not isinstance(optim_args, dict):
            raise TypeError(
                'optim_args must be a dictionary, such as {"lr": 0.01}. For options that differ '
                "between parameters, use pyro.optim.Adam."
            )
        super().__init__(torch.optim.Adam, {"fused": True} | optim_args)
        self._joint = torch.optim.Adam([{"params": []}], **self.pt_optim_args)

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        # Pyro's own optimisers take each parameter's first step, and keep its state for saving.
        known, new = list[Tensor](), list[Tensor]()
        for x in params:
            (known if x in self.optim_objs else new).append(x)
        super().__call__(new)
        for x in known:
            self._joint.state[x] = self.optim_objs[x].state[x]
        self._joint.param_groups[0]["params"] = known
        self._joint.step()
