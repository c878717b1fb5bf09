"""Label draws as xarray datasets, and group those for ArviZ."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_sde.inference.joint import ordinary_sites
from pyro_sde.series import TimeSeries

from .draws import Draws


def _index(labels: Sequence[Hashable]) -> np.ndarray:
    return pd.Index(list(labels), tupleize_cols=False).to_numpy()


def _time_coordinates(times: Tensor, listed: Tensor) -> dict[str, Any]:
    """Real times if all series share them; otherwise positions, with the times in ``times``."""
    longest = times[listed.sum(1).argmax()]
    if ((times == longest) | ~listed).all():
        return {"time": longest.numpy()}
    return {"times": (("series", "time"), times.masked_fill(~listed, torch.nan).numpy())}


def to_dataset(found: Draws, data: TimeSeries, times: Tensor, lengths: Tensor) -> xr.Dataset:
    listed = torch.arange(times.shape[1]) < lengths[:, None]
    coords = {"draw": np.arange(len(found.log_weight)), "series": _index(data.ids)}
    coords |= _time_coordinates(times, listed)
    variables: dict[str, Any] = {}

    def add(name: str, axis: str, labels: Sequence[Hashable]) -> None:
        coords[axis] = _index(labels)
        values = found.values[name].masked_fill(~listed[..., None], torch.nan)
        variables[name] = (("draw", "series", "time", axis), values.numpy())

    paths = [path for path, _ in found.example.paths]
    for path in paths:
        add(path.name, "state" if len(paths) == 1 else f"{path.name}_state", range(path.state_size))
        for e in path.emissions:
            add(
                e.name,
                "channel" if e.channels == data.channels else f"{e.name}_channel",
                e.channels,
            )
    for name, site in ordinary_sites(found.example.model_trace).items():
        if name in found.values:
            values, batch = found.values[name], len(site["fn"].batch_shape)
            axes = [f"{name}_dim_{i}" for i in range(values.dim() - 1)]
            for frame in site["cond_indep_stack"]:
                if frame.vectorized and values.shape[1 + batch + frame.dim] == frame.size:
                    axes[batch + frame.dim] = frame.name
                elif (
                    frame.vectorized and site["is_observed"] and values.shape[2:3] == (frame.size,)
                ):
                    # pyro.deterministic counts every axis as an event axis.
                    values, axes = values[:, 0], [frame.name, *axes[2:]]
            variables[name] = (("draw", *axes), values.numpy())
    return xr.Dataset(variables, coords)


def to_arviz(found: Draws, data: TimeSeries) -> Any:
    """An ``InferenceData`` for ArviZ 0.x, and a ``DataTree`` for 1.x.

    There is one chain: the draws are independent, and R-hat would say nothing about them.
    """
    import arviz as az

    everything = to_dataset(found, data, data.times, data.lengths).expand_dims(chain=[0])
    emissions = [e for path, _ in found.example.paths for e in path.emissions]
    names = [emission.name for emission in emissions]
    observed = everything[names].isel(chain=0, draw=0, drop=True)
    groups = {
        "posterior": everything[[name for name in everything.data_vars if name not in names]],
        "posterior_predictive": everything[names],
        "observed_data": observed.copy(data={e.name: e.values.numpy() for e in emissions}),
    }
    if int(az.__version__.split(".")[0]) < 1:
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
