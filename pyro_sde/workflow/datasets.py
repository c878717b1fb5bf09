"""Label draws as xarray datasets, and group those for ArviZ."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from pyro_sde.clock import Clock
from pyro_sde.engine import Tensors
from pyro_sde.inference.joint import Site, ordinary_sites
from pyro_sde.series import TimeSeries

from .draws import Draws


def _index(labels: Sequence[Hashable]) -> np.ndarray:
    return pd.Index(list(labels), tupleize_cols=False).to_numpy()


def _time_coordinates(times: Tensor, listed: Tensor, clock: Clock | None) -> dict[str, Any]:
    """Real times if all series share them; otherwise positions, with the times in ``times``."""
    longest, show = times[listed.sum(1).argmax()], clock.moments if clock else np.asarray
    if ((times == longest) | ~listed).all():
        return {"time": show(longest.numpy())}
    return {"times": (("series", "time"), show(times.masked_fill(~listed, torch.nan).numpy()))}


def measured(draws: xr.Dataset) -> xr.DataArray:
    """All that a query drew for the data's channels, as ``(draw, series, time, channel)``."""
    sites = [x for x in draws.values() if "time" in x.dims and str(x.dims[-1]).endswith("channel")]
    if not sites:
        raise ValueError("The model observes no channel. Call observe() in it.")
    parts = [x.rename({x.dims[-1]: "channel"}) for x in sites]
    joined = xr.concat(parts, "channel", coords="minimal", compat="override", join="override")
    return joined.drop_duplicates("channel").rename("x").assign_attrs(draws.attrs)


def to_dataset(found: Draws, data: TimeSeries, times: Tensor, lengths: Tensor) -> xr.Dataset:
    listed = torch.arange(times.shape[1]) < lengths[:, None]
    coords = {"draw": np.arange(len(found.log_likelihood)), "series": _index(data.ids)}
    coords |= _time_coordinates(times, listed, data.clock)
    variables: dict[str, Any] = {}

    def add(name: str, axis: str, labels: Sequence[Hashable]) -> None:
        coords[axis] = _index(labels)
        values = found.values[name].masked_fill_(~listed[..., None], torch.nan)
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
    coords |= _site_labels(ordinary_sites(found.example.model_trace))
    clock = data.clock
    attributes = {"zone": clock.zone, "held_in": clock.counted_in} if clock and clock.zone else {}
    return xr.Dataset({k: (*x, attributes) for k, x in variables.items()}, coords, attributes)


def _site_labels(sites: dict[str, Site]) -> dict[str, Any]:
    """Coordinates from each site's ``infer={"labels": [labels of each axis]}``."""
    return {
        f"{name}_dim_{i}": _index(labels)
        for name, site in sites.items()
        for i, (labels, size) in enumerate(
            zip(site["infer"].get("labels", ()), site["value"].shape, strict=False)
        )
        if len(labels) == size
    }


def of_sites(values: Tensors, sites: dict[str, Site] | None = None) -> xr.Dataset:
    """From ``[draw, ...]`` for each site."""
    variables = {
        name: (("draw", *(f"{name}_dim_{i}" for i in range(x.dim() - 1))), x.numpy())
        for name, x in values.items()
    }
    return xr.Dataset(variables, _site_labels(sites or {}))


def to_arviz(posterior: Draws, prior: Draws, stats: Tensors, data: TimeSeries, chains: int) -> Any:
    """An ``InferenceData`` for ArviZ 0.x, and a ``DataTree`` for 1.x.

    Without MCMC there is one chain, since R-hat would say nothing about such draws.
    """
    import arviz as az

    def in_chains(found: xr.Dataset, count: int) -> xr.Dataset:
        size = found.sizes["draw"] // count
        cut = [
            found.isel(draw=slice(i * size, (i + 1) * size)).assign_coords(draw=np.arange(size))
            for i in range(count)
        ]
        return xr.concat(
            cut, pd.Index(range(count), name="chain"), coords="minimal", compat="override"
        )

    emissions = [e for path, _ in posterior.example.paths for e in path.emissions]
    names, groups = [emission.name for emission in emissions], {}
    for group, draws, count in (("prior", prior, 1), ("posterior", posterior, chains)):
        found = in_chains(to_dataset(draws, data, data.times, data.lengths), count)
        groups[group] = found[[name for name in found.data_vars if name not in names]]
        groups[f"{group}_predictive"] = found[names]
    observed = found[names].isel(chain=0, draw=0, drop=True)
    groups["observed_data"] = observed.copy(data={e.name: e.values.numpy() for e in emissions})
    # One term for each series, with its path and random effects integrated out, as LOO needs.
    terms = (("draw", "series"), posterior.log_likelihood.numpy())
    name = names[0] if len(names) == 1 else "data"
    groups["log_likelihood"] = in_chains(
        xr.Dataset({name: terms}, {"series": found.series.to_numpy()}), chains
    )
    stats = stats | {"log_likelihood_estimate": posterior.log_likelihood.sum(1)}
    groups["sample_stats"] = in_chains(of_sites(stats), chains)
    if int(az.__version__.split(".")[0]) < 1:
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
