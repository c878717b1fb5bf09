"""Learn stochastic dynamics from irregular, noisy, gappy time series, in Pyro."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import inference, models
    from .engine import eager
    from .inputs import PerTime
    from .parameters import register
    from .primitives import observe, path
    from .processes import SDE, Markov
    from .series import TimeSeries
    from .tables import read_csv
    from .workflow.results import Fit
    from .workflow.training import fit

__version__ = "0.1.0"
__all__ = [
    "SDE",
    "Fit",
    "Markov",
    "PerTime",
    "TimeSeries",
    "eager",
    "fit",
    "inference",
    "models",
    "observe",
    "path",
    "read_csv",
    "register",
]

_HOMES = {
    "SDE": "processes",
    "Fit": "workflow.results",
    "Markov": "processes",
    "PerTime": "inputs",
    "TimeSeries": "series",
    "eager": "engine",
    "fit": "workflow.training",
    "observe": "primitives",
    "path": "primitives",
    "read_csv": "tables",
    "register": "parameters",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command's help does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
