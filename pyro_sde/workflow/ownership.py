"""Give a fit parameters of its own, apart from Pyro's global store and from the user's networks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyro_sde.parameters import behind


class Parameters(Messenger):
    """A private parameter store.

    A network that a model function closes over cannot be copied, so its fitted values are kept here
    and lent to it only inside ``scope``. There, new tensors have the fit's ``dtype``.
    """

    param_only = True  # as Pyro's trace calls it: a repeated run may pass this handler by

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.store: dict[str, Any] = {"params": {}, "constraints": {}}
        self.other_values: dict[Tensor, Tensor] = {}  # inside the scope, the user's; outside, ours
        self.is_open = False

    def _pyro_post_param(self, msg: dict[str, Any]) -> None:
        for leaf in behind(msg["value"]):
            if leaf not in self.other_values:
                self.other_values[leaf] = leaf.detach().clone()

    def trainable(self) -> list[Tensor]:
        return [leaf for leaf in self.other_values if leaf.requires_grad]

    @torch.no_grad()
    def _swap(self) -> None:
        for leaf, other in self.other_values.items():
            self.other_values[leaf] = leaf.detach().clone()
            leaf.copy_(other)
            leaf.grad = None

    def keep(self, *copies: object) -> None:
        """Leave the fit's own modules at their current values outside the scope too."""
        for leaf in (
            x for part in copies if isinstance(part, nn.Module) for x in part.parameters()
        ):
            if leaf in self.other_values:
                self.other_values[leaf] = leaf.detach().clone()

    def forget(self, passing: Iterable[Tensor]) -> None:
        for leaf in passing:
            self.other_values.pop(leaf, None)

    @contextmanager
    def scope(self) -> Iterator[None]:
        if self.is_open:
            yield
            return
        self.is_open = True
        self._swap()
        try:
            with pyro.get_param_store().scope(self.store), self, default_dtype(self.dtype):
                yield
        finally:
            self._swap()
            self.is_open = False


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """With a seed, draw from it and leave torch's global generator as it was."""
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
