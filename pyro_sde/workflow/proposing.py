"""Choose how a query proposes paths.

An encoder knows only series like those it was trained on, and on others its draws can be far from
the posterior. Linearising the model needs no training. Both are tried, and the evidence decides.
"""

import torch
from torch import Tensor

from pyro_sde.inference import GRUGuide, Guide, LinearizedGuide
from pyro_sde.inference.fivo import Resampling
from pyro_sde.inference.joint import Program, run_joint
from pyro_sde.inference.linearized_guide import linearized_proposal
from pyro_sde.inference.renyi import or_impossible
from pyro_sde.paths import Path
from pyro_sde.proposals import Proposal
from pyro_sde.series import TimeSeries

from .likelihood import at_centre

_SERIES, _FILTERS, _PARTICLES = 4, 8, 16  # of the trial
_NOISY = 2.0  # nats between filters, below which the encoder does well enough
_MAX_WORK = 20_000_000  # steps times the square of the state's size


def _linearizing(guide: Guide) -> LinearizedGuide:
    """With the same Gaussians for the ordinary sites."""
    other = LinearizedGuide(guide.model)
    other.shared, other.effects, other.is_set_up = guide.shared, guide.effects, True
    return other


def _evidence(path: Path, proposal: Proposal) -> Tensor:
    """``[series, filter]``."""
    resampling = Resampling(path, _PARTICLES, _FILTERS)
    return or_impossible(resampling.log_evidence(resampling.run(proposal)))


@torch.no_grad()
def better_guide(guide: Program, data: TimeSeries) -> Program:
    """``guide``, unless linearising explains some of ``data`` clearly better."""
    if not isinstance(guide, GRUGuide) or guide.autoguide:
        return guide
    some = data[torch.linspace(0, len(data) - 1, min(len(data), _SERIES)).long()]

    def gain(path: Path, proposal: Proposal) -> float:
        work = path.grid.dt.shape[1] * len(data) * path.state_size**2
        if path.has_memory or work > _MAX_WORK:
            return -torch.inf
        own = _evidence(path, proposal)
        if own.std(1).max() < _NOISY:
            return 0.0
        other = _evidence(path, linearized_proposal(path))
        return float((other.median(1).values - own.median(1).values).nan_to_num(0).mean())

    with at_centre(guide, some):
        gains = [found for _, found in run_joint(guide.model, guide, gain, some).paths]
    return _linearizing(guide) if sum(gains) > _NOISY else guide
