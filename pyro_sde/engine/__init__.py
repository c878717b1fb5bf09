"""``scan`` and its compiler. Knows nothing of SDEs or Pyro; see docs/architecture.md."""

from .compiled import first_rows
from .ensemble import ensemble_max, ensemble_search, ensemble_sum, ensemble_take
from .noise import Normal
from .record import captured_by
from .scan import Digest, EagerFallbackWarning, Tensors, eager, on_device, scan

__all__ = [
    "Digest",
    "EagerFallbackWarning",
    "Normal",
    "Tensors",
    "captured_by",
    "eager",
    "ensemble_max",
    "ensemble_search",
    "ensemble_sum",
    "ensemble_take",
    "first_rows",
    "on_device",
    "scan",
]
