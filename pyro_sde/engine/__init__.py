"""``scan`` and its compiler. Knows nothing of SDEs or Pyro; see docs/architecture.md."""

from .ensemble import ensemble_max, ensemble_search, ensemble_sum, ensemble_take
from .noise import Deferred, normal
from .record import captured_by
from .scan import Digest, EagerFallbackWarning, Tensors, eager, scan

__all__ = [
    "Deferred",
    "Digest",
    "EagerFallbackWarning",
    "Tensors",
    "captured_by",
    "eager",
    "ensemble_max",
    "ensemble_search",
    "ensemble_sum",
    "ensemble_take",
    "normal",
    "scan",
]
