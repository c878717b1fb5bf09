"""What several of the ready-made models share."""

from collections.abc import Hashable, Mapping, Sequence

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyro_sde as sde


def around(
    name: str, size: Tensor | float, width: float = 1.0, labels: Sequence[Hashable] = ()
) -> Tensor:
    """A positive site with the median ``size``, and ``width`` as the spread of its logarithm."""
    centre = torch.as_tensor(size).log()
    return pyro.sample(
        name, dist.LogNormal(centre, width).to_event(centre.dim()), infer={"labels": [labels]}
    )


def expect_channels(data: sde.TimeSeries, *meanings: str) -> None:
    if len(data.channels) != len(meanings):
        raise ValueError(
            f"This model needs {len(meanings)} of the channels {data.channels}, for "
            f"{' and '.join(meanings)}. Choose with channels=."
        )


def standardised(given: Mapping[str, Tensor], data: sde.TimeSeries) -> list[Tensor]:
    """Covariates, as a model's function gets them, in units of their spread."""
    scales = data.scales.extras
    return [(given[name] - scales[name][0]) / scales[name][1] for name in data.covariates]


def covariate_width(data: sde.TimeSeries) -> int:
    """The width of ``standardised``'s results together."""
    covariates = data.covariates.values()
    return sum((x.values[0, 0] if isinstance(x, sde.PerTime) else x[0]).numel() for x in covariates)


def network(inputs: int, hidden: int, layers: int, outputs: int) -> nn.Sequential:
    """Bounded by its tanh units, and zero at first."""
    sizes = [inputs] + [hidden] * layers
    body = [m for n in sizes[:-1] for m in (nn.Linear(n, hidden), nn.Tanh())]
    last = nn.Linear(hidden, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*body, last)
