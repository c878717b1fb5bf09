"""Guides, and the objectives that train them. Any guide goes with any objective."""

from .encoder import BackwardGRU
from .enko import EnKO
from .fivo import FIVO
from .gru_guide import GRUGuide
from .guide import Guide, PriorGuide
from .objective import NonFiniteError, Objective, linear_warmup
from .renyi import RenyiELBO

__all__ = [
    "FIVO",
    "BackwardGRU",
    "EnKO",
    "GRUGuide",
    "Guide",
    "NonFiniteError",
    "Objective",
    "PriorGuide",
    "RenyiELBO",
    "linear_warmup",
]
