"""``scan`` and its compiler. Knows nothing of SDEs or Pyro; see docs/architecture.md."""

from .compiled import first_rows
from .ensemble import ensemble_max, ensemble_search, ensemble_sum, ensemble_take
from .noise import Normal
from .record import captured_by
from .scan import Digest, EagerFallbackWarning, Tensors, eager, is_compiling, on_device, scan
from .snapshot import Snapshot, Unrepeatable
from .tape import Tape, opaque, record_tape

__all__ = [
    "Digest",
    "EagerFallbackWarning",
    "Normal",
    "Snapshot",
    "Tape",
    "Tensors",
    "Unrepeatable",
    "captured_by",
    "eager",
    "ensemble_max",
    "ensemble_search",
    "ensemble_sum",
    "ensemble_take",
    "first_rows",
    "is_compiling",
    "on_device",
    "opaque",
    "record_tape",
    "scan",
]
