"""Put other data in a fit's terms: its channels, clock, covariates, events and scales."""

from typing import Any

import torch
from torch import Tensor

from pyro_sde.arrays import pad_times
from pyro_sde.extras import Covariates, PerTime, values_of
from pyro_sde.series import TimeSeries


def adopt(data: TimeSeries, fitted: TimeSeries) -> TimeSeries:
    if not isinstance(data, TimeSeries):
        raise TypeError(f"data must be a TimeSeries, not {type(data).__name__}.")
    data, wanted, dtype = data[:], fitted.channels, fitted.values.dtype
    order, spelling = list(range(len(wanted))), [*wanted, *fitted.events, *fitted.covariates]
    known: Any = {str(x).casefold(): x for x in spelling} | {x: x for x in spelling}

    def respelt(name: Any) -> Any:
        return known.get(name, known.get(str(name).casefold(), name))

    data = data.replace(
        channels=tuple(map(respelt, data.channels)),
        events={respelt(name): x for name, x in data.events.items()},
        covariates={respelt(name): x for name, x in data.covariates.items()},
    )
    if data.is_blank:
        data = data.replace(values=torch.full((*data.times.shape, len(wanted)), torch.nan))
    elif set(data.channels) == set(wanted):
        order = [data.channels.index(name) for name in wanted]
    elif len(data.channels) != len(wanted) or tuple(order) not in (data.channels, wanted):
        raise ValueError(f"data has the channels {data.channels}, but the fit has {wanted}.")
    if set(data.events) != set(fitted.events):
        raise ValueError(
            f"data has the events {list(data.events)}, but the fit has {list(fitted.events)}. Give "
            "it those with events= or with_events(), whose times may be an empty list."
        )
    return data.replace(
        times=rebase(data.times, data, fitted),
        starts=rebase(data.starts, data, fitted),
        clock=fitted.clock,
        values=data.values[..., order].to(dtype),
        censoring=None if data.censoring is None else data.censoring[..., order],
        channels=wanted,
        events={name: data.events[name].to(dtype) for name in fitted.events},
        covariates=_covariates(data, fitted),
        scales=fitted.scales,
    )


def adopt_times(times: Any, data: TimeSeries, fitted: TimeSeries) -> tuple[Tensor, Tensor]:
    """Times that a user gave for ``data``, padded and on the fit's clock, and their lengths."""
    padded, lengths = pad_times(data.as_times(times), len(data))
    return rebase(padded, data, fitted), lengths


def rebase(times: Tensor, data: TimeSeries, fitted: TimeSeries) -> Tensor:
    """From the clock of ``data`` to that of ``fitted``."""
    if data.clock == fitted.clock:
        return times
    if _kind(data) != _kind(fitted):
        raise ValueError(f"The times of data are {_kind(data)}, but the fit's are {_kind(fitted)}.")
    assert data.clock and fitted.clock
    import pandas as pd

    moments = pd.Index(data.clock.moments(times).ravel())
    if data.clock.zone:
        moments = pd.DatetimeIndex(moments).tz_localize(data.clock.counted_in)
    return torch.tensor(fitted.clock.numbers(moments)).view_as(times)


def _kind(data: TimeSeries) -> str:
    if data.clock is None or data.clock.origin is None:
        return "numbers" if data.clock is None else "durations"
    return "dates with a time zone" if data.clock.zone else "dates"


def _covariates(data: TimeSeries, fitted: TimeSeries) -> Covariates:
    def columns(of: TimeSeries) -> set[str]:
        return {name.partition("=")[0] for name in of.covariates}

    if lacking := columns(fitted) - columns(data):
        raise ValueError(f"data lacks the covariates {sorted(lacking)}. Give them in covariates=.")
    for name in set(data.covariates) - set(fitted.covariates):
        if name.partition("=")[0] in columns(fitted) and values_of(data.covariates[name]).any():
            raise ValueError(
                f"The fit has never seen {name!r}, only {list(fitted.covariates)}. Recode it."
            )
    found: Covariates = {}
    for name in fitted.covariates:
        given = data.covariates.get(name, torch.zeros(len(data)))  # a level that no series has
        values = values_of(given).to(fitted.values.dtype)
        found[name] = PerTime(values, given.use) if isinstance(given, PerTime) else values
    return found


def contents(data: TimeSeries) -> list[Tensor]:
    extras = [*data.events.values(), *map(values_of, data.covariates.values())]
    extras += [] if data.censoring is None else [data.censoring * data.mask]
    return [data.times, data.indices, data.mask, data.values.nan_to_num(), *extras]


def is_same(first: TimeSeries, second: TimeSeries) -> bool:
    a, b = contents(first), contents(second)
    return len(a) == len(b) and all(map(torch.equal, a, b))
