"""``scan`` and its compiler. Knows nothing of SDEs or Pyro; see docs/architecture.md."""

from .ensemble import ensemble_max, ensemble_sum, ensemble_take
from .scan import EagerFallbackWarning, Tensors, eager, scan

__all__ = [
    "EagerFallbackWarning",
    "Tensors",
    "eager",
    "ensemble_max",
    "ensemble_sum",
    "ensemble_take",
    "scan",
]
