"""Ready-made models. Each uses only the public interface, so each is an example to copy.

Their priors are centred on the sizes in ``data.scales``, so they suit any units.
"""

from typing import Any

from .ckls import CKLS
from .fitzhugh_nagumo import FitzHughNagumo
from .latent_sde import LatentSDE
from .local_level import LocalLevel
from .lorenz import Lorenz
from .lotka_volterra import LotkaVolterra
from .neural_correction import NeuralCorrection
from .one_compartment import OneCompartment
from .ornstein_uhlenbeck import OrnsteinUhlenbeck
from .sequential_vaes import SRNN, SVO, VRNN
from .sir import SIR
from .stochastic_volatility import StochasticVolatility
from .thesis import ThesisSDE

# As the command and saved fits name them.
BUILT_IN: dict[str, Any] = {
    "local-level": LocalLevel,
    "ornstein-uhlenbeck": OrnsteinUhlenbeck,
    "ckls": CKLS,
    "stochastic-volatility": StochasticVolatility,
    "lotka-volterra": LotkaVolterra,
    "sir": SIR,
    "one-compartment": OneCompartment,
    "fitzhugh-nagumo": FitzHughNagumo,
    "lorenz": Lorenz,
    "latent-sde": LatentSDE,
    "thesis-sde": ThesisSDE,
}

__all__ = [
    "BUILT_IN",
    "CKLS",
    "SIR",
    "SRNN",
    "SVO",
    "VRNN",
    "FitzHughNagumo",
    "LatentSDE",
    "LocalLevel",
    "Lorenz",
    "LotkaVolterra",
    "NeuralCorrection",
    "OneCompartment",
    "OrnsteinUhlenbeck",
    "StochasticVolatility",
    "ThesisSDE",
]
