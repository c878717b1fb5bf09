"""Guides, and the objectives that train them. Any guide goes with any objective."""

from pyro_sde.encoder import BackwardGRU

from .adam import Adam
from .drift_guide import DriftGuide
from .enko import EnKO
from .fivo import FIVO
from .gru_guide import GRUGuide
from .guide import Guide, PriorGuide
from .linearized_guide import LinearizedGuide
from .objective import NonFiniteError, Objective, linear_warmup
from .psvo import PSVO
from .renyi import RenyiELBO
from .torchsde_elbo import TorchsdeELBO

__all__ = [
    "FIVO",
    "PSVO",
    "Adam",
    "BackwardGRU",
    "DriftGuide",
    "EnKO",
    "GRUGuide",
    "Guide",
    "LinearizedGuide",
    "NonFiniteError",
    "Objective",
    "PriorGuide",
    "RenyiELBO",
    "TorchsdeELBO",
    "linear_warmup",
]
