"""Learn stochastic dynamics from irregular, noisy, gappy time series, in Pyro."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import inference, models
    from .engine import eager, on_device
    from .extras import PerTime
    from .parameters import register
    from .primitives import observe, path
    from .processes import SDE, Markov
    from .series import TimeSeries
    from .tables import Layout, Skeleton, read_csv, read_mocap, read_table
    from .workflow import plots, thesis
    from .workflow.backtest import compare
    from .workflow.export import write_table
    from .workflow.results import Fit
    from .workflow.saving import load
    from .workflow.tidy import tidy
    from .workflow.training import fit

__version__ = "0.1.0"
__all__ = [
    "SDE",
    "Fit",
    "Layout",
    "Markov",
    "PerTime",
    "Skeleton",
    "TimeSeries",
    "compare",
    "eager",
    "fit",
    "inference",
    "load",
    "models",
    "observe",
    "on_device",
    "path",
    "plots",
    "read_csv",
    "read_mocap",
    "read_table",
    "register",
    "thesis",
    "tidy",
    "write_table",
]

_HOMES = {
    "SDE": "processes",
    "Fit": "workflow.results",
    "Layout": "tables",
    "Markov": "processes",
    "PerTime": "extras",
    "Skeleton": "tables",
    "TimeSeries": "series",
    "compare": "workflow.backtest",
    "eager": "engine",
    "fit": "workflow.training",
    "load": "workflow.saving",
    "observe": "primitives",
    "on_device": "engine",
    "path": "primitives",
    "read_csv": "tables",
    "read_mocap": "tables",
    "read_table": "tables",
    "register": "parameters",
    "tidy": "workflow.tidy",
    "write_table": "workflow.export",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command's help does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES.get(name, f"workflow.{name}" if name in ("plots", "thesis") else name)
    module = importlib.import_module(f".{home}", __name__)
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
