"""Some of a path's series, as a path of their own."""

import copy
from typing import TYPE_CHECKING

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from .extras import PerTime
from .laws import Law, unvalidated

if TYPE_CHECKING:
    from .paths import Path

_LEAST_SAVING = 150_000  # particle steps, which take about as long as one more run's Python


def by_length(path: "Path", particles: int) -> list[Tensor]:
    """Groups of series, such that none is padded far beyond its own length."""

    def split(order: Tensor) -> list[Tensor]:
        lengths = path.grid.lengths[order]
        saving, last = ((lengths[-1] - lengths) * torch.arange(1, len(order) + 1)).max(0)
        if saving * particles < _LEAST_SAVING or 5 * saving < lengths[-1] * len(order):
            return [order]
        return [*split(order[: last + 1]), *split(order[last + 1 :])]

    key = ("groups", particles)
    if key not in path.grid.cache:
        path.grid.cache[key] = [
            x.sort().values for x in split(path.grid.lengths.argsort(stable=True))
        ]
    return path.grid.cache[key]


def is_divisible(path: "Path") -> bool:
    """Not if each series has its own initial distribution, of a kind that cannot be indexed."""
    law = path.initial_law
    if _is_shared(law):
        return True
    return law.exact and law.transform(law.mean[:1]).shape == law.mean[:1].shape


def _is_shared(law: Law) -> bool:
    found = law.distribution
    return found is None or (found.batch_shape + found.event_shape)[:-1] in ((), (1,))


def _initial(law: Law, index: Tensor) -> tuple[Distribution | None, Law]:
    mean, found = law.mean[index], law.distribution
    if law.factor is None or found is None:
        return None, Law(mean, None)
    factor = law.factor[index]
    if law.is_matrix:
        found = dist.MultivariateNormal(mean, scale_tril=factor)
    elif not _is_shared(law):
        found = dist.TransformedDistribution(dist.Normal(mean, factor), law.transform)
    whole = found.expand(mean.shape[:1] if found.event_shape else mean.shape)
    part = Law(mean, factor, law.transform, found, law.exact)
    return whole if found.event_shape else dist.Independent(whole, 1), part


def part_of(path: "Path", index: Tensor) -> "Path":
    """The series at ``index``, without the steps that only pad them."""
    label = hash(tuple(index.tolist()))
    if ("part", label) not in path.grid.cache:
        path.grid.cache["part", label] = path.data.minibatch(index), path.grid.part(index, label)
    part = copy.copy(path)
    part.data, part.grid = path.grid.cache["part", label]
    part.starts, part.places, rows = path.starts[index], index, part.data.times.shape[1]
    with unvalidated():
        part.initial, part.initial_law = _initial(path.initial_law, index)
    part.given_inputs = {
        name: PerTime(x.values[index, :rows], x.use) if isinstance(x, PerTime) else x[index]
        for name, x in path.given_inputs.items()
    }
    part.inputs, part.emissions = part.inputs_on(part.grid), list(map(copy.copy, path.emissions))
    for emission in part.emissions:
        emission.values, emission.cells = (
            emission.values[index, :rows],
            emission.cells[index, :rows],
        )
    return part
