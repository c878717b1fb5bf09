"""The plate over series, inside which a model declares its paths."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .trust import is_trusted

NAME = "series"


class Lineage(TorchFunctionMode):
    """Knows which tensors were computed from a plated site."""

    def __init__(self) -> None:
        super().__init__()
        self.sites = WeakIdKeyDictionary()

    def site_of(self, values: Any) -> str | None:
        tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
        return next((self.sites[x] for x in tensors if x in self.sites), None)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.sites.pop(tensor, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        written = args[0] if func is torch.Tensor.__setitem__ else result
        if isinstance(written, Tensor | tuple | list) and (site := self.site_of((args, kwargs))):
            self.sites.update({x: site for x in tree_leaves(written) if isinstance(x, Tensor)})
        return result


class SeriesPlate(pyro.plate):
    """A ``pyro.plate`` that runs its deferred paths when it closes.

    By then their emissions are declared, and a ``PyroModule`` still holds this call's samples.
    """

    def __init__(self, population: int, indices: Tensor, scale: float) -> None:
        super().__init__(NAME, population, subsample=indices, dim=-1)
        if self._indices is not indices and not torch.equal(self._indices, indices):
            raise ValueError(
                "The guide's plate holds other series than the data. Use data.plate() in the "
                "guide; for an autoguide, pass create_plates=lambda data: data.plate()."
            )
        self.scale = scale
        self.sites: dict[str, dict[str, Any]] = {}
        self.deferred: list[Callable[[], None]] = []
        self.lineage = Lineage()
        self._tracking: ExitStack | None = None

    def _process_message(self, msg: dict[str, Any]) -> None:
        scale = msg["scale"]
        super()._process_message(msg)
        msg["scale"] = scale * self.scale
        if msg["type"] == "sde_path":
            msg["kwargs"]["plate"] = self

    def _postprocess_message(self, msg: dict[str, Any]) -> None:
        super()._postprocess_message(msg)
        if msg["kwargs"].get("event_dim") is not None and self.subsample_size >= self.size:
            # Pyro subsamples only a shorter batch, but one of full length may be reordered.
            axis, value = -1 - msg["kwargs"]["event_dim"], msg["value"]
            if value.dim() >= -axis and value.shape[axis] == self.size > 1:
                msg["value"] = value.index_select(axis, self._indices)
                if hasattr(value, "unconstrained"):
                    msg["value"].unconstrained = value.unconstrained
        if msg["type"] == "sample":
            self.sites[msg["name"]] = msg
        per_series = msg["type"] == "sample" or msg["kwargs"].get("event_dim") is not None
        if (
            per_series
            and not is_trusted()
            and "pyro_sde" not in msg["infer"]
            and isinstance(msg["value"], Tensor)
        ):
            self.lineage.sites[msg["value"]] = msg["name"]
            if self._tracking is None:  # most models have no such site, and need not pay for this
                self._tracking = ExitStack()
                self._tracking.enter_context(self.lineage)

    def __exit__(self, exc_type: Any, *details: Any) -> None:
        if self._tracking is not None:
            self._tracking.close()
        super().__exit__(exc_type, *details)
        deferred, self.deferred, self._tracking = self.deferred, [], None
        for run in deferred if exc_type is None else ():
            run()
