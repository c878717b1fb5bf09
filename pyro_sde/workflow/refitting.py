"""Lend a fitted guide the Gaussians that other data need."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pyro_sde.inference import FIVO
from pyro_sde.inference.joint import Program, is_per_series, ordinary_sites, trace_guide
from pyro_sde.inference.latents import setting
from pyro_sde.series import TimeSeries

from .adoption import is_same
from .likelihood import parts
from .optimise import Pace, Progress, train
from .ownership import Parameters


@contextmanager
def refitted(
    model: Program,
    guide: Program,
    fitted: TimeSeries,
    data: TimeSeries,
    store: Parameters,
    also_shared: bool,
) -> Iterator[None]:
    """Fitted random effects describe the training series in full; other data need their own."""
    shared, effects = parts(guide)
    if is_same(data, fitted):
        yield
        return
    if effects is None:
        with torch.no_grad():
            sites = ordinary_sites(trace_guide(guide, fitted)[0])
        if names := [name for name, site in sites.items() if is_per_series(site)]:
            raise NotImplementedError(
                f"This guide's {names} were fitted to the whole of the training series, and do "
                "not hold for other data. Fit with the default guide, which infers them anew."
            )
    fresh: dict[str, Any] = {}
    if effects is not None:
        fresh["effects"] = copy.deepcopy(effects)
        fresh["effects"].reset(data.population)
    if shared is not None and also_shared:
        fresh |= {
            "shared": copy.deepcopy(shared).requires_grad_(),
            "_autoguide": (None,),
            "_make_autoguide": None,
        }
    parameters = [
        x for key in ("shared", "effects") if key in fresh for x in fresh[key].parameters()
    ]
    try:
        with setting(guide, **fresh):
            if fresh:
                pace = Pace(0.1, len(data), None, window=25, tolerance=0.1, progress=False)
                train(FIVO(), model, guide, data, lambda: parameters, pace, Progress())
            yield
    finally:
        store.forget(parameters)
