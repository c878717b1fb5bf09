"""The particle loop that every objective and query runs: propose, weigh, interact."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_sde.emission import Emission
from pyro_sde.engine import Tensors, scan
from pyro_sde.exact import targets
from pyro_sde.inputs import for_scan
from pyro_sde.laws import unvalidated
from pyro_sde.paths import Path
from pyro_sde.proposals import Draw, Proposal


class Observation(NamedTuple):
    """One emission at one step."""

    emission: Emission
    distribution: Distribution
    cells: Tensor  # rows of the emission's


class Weighed(NamedTuple):
    """The particles after a step, before they interact."""

    draw: Draw
    observations: list[Observation]
    log_likelihood: Tensor  # [row]


class Interaction:
    """What the particles of an ensemble do to each other. In this base class, nothing.

    Attributes:
        ensemble: How many particles interact.
        carry: Further state, ``[series, particle, ...]``.
        inputs: Further inputs, as ``scan`` takes them.
    """

    def __init__(self) -> None:
        self.ensemble: int | None = None
        self.carry: Tensors = {}
        self.inputs: Tensors = {}

    def nudge(self, carry: Tensors, step: Tensors) -> Tensor | None:
        """How far ``[row, state]`` to displace this step's proposal."""
        return None

    def update(self, carry: Tensors, step: Tensors, weighed: Weighed) -> tuple[Tensors, Tensors]:
        """The next carry, with the states under ``"z"``, and further outputs."""
        return {"z": weighed.draw.state}, {}


class Noise(NamedTuple):
    """The standard normal numbers behind a set of particles."""

    initial: Tensor  # [series, particle, state]
    steps: Tensor  # [step, series, particle, noise]

    @classmethod
    def draw(cls, path: Path, particles: int) -> "Noise":
        initial = torch.randn(len(path.data), particles, path.state_size, dtype=path.dtype)
        return cls(initial, path.draw_noise(particles))


@dataclass(frozen=True)
class Particles:
    """A run of the loop.

    Attributes:
        start: The first states, ``[series, particle, ...]``.
        steps: ``[step, series, particle, ...]``: ``log_ratio`` (prior to guide; the first step's
            includes the start's), ``log_likelihood``, the interaction's outputs, and if they were
            kept, ``state`` and ``noise``.
        last: The interaction's last carry.
    """

    start: Draw
    steps: Tensors
    last: Tensors

    def log_weights(self, beta: float = 1.0) -> Tensor:
        """``[step, series, particle]``, with the prior-to-guide ratio raised to ``beta``."""
        return self.steps["log_likelihood"] + beta * self.steps["log_ratio"]


def run_particles(
    path: Path,
    proposal: Proposal,
    noise: Noise,
    interaction: Interaction | None = None,
    keep_paths: bool = False,
) -> Particles:
    interaction = interaction or Interaction()
    exact = targets(path)
    start = path.start(proposal, noise.initial, exact and exact.start)
    inputs = path.inputs | proposal.inputs | interaction.inputs
    inputs |= {"exact": for_scan(exact.steps)} if exact else {}
    inputs |= {f"values.{e.name}": for_scan(path.grid.spread(e.cells)) for e in path.emissions}
    inputs |= {
        "noise": noise.steps,
        "observed": for_scan(path.grid.observed[..., None]),
        "first": (torch.arange(path.grid.dt.shape[1]) == 0)
        .view(-1, 1, 1)
        .expand(-1, len(path.data), 1),
        "start_ratio": start.log_ratio[None],
    }

    def step(carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        draw = path.dynamics.advance(carry["z"], inputs, proposal, interaction.nudge(carry, inputs))
        draw = draw._replace(
            log_ratio=draw.log_ratio + torch.where(inputs["first"], inputs["start_ratio"], 0)
        )
        seen = [(e, inputs[f"values.{e.name}"]) for e in path.emissions]
        observations = [Observation(e, e.distribution(draw.state, inputs, x), x) for e, x in seen]
        terms = [e.log_likelihood(distribution, cells) for e, distribution, cells in observations]
        log_likelihood = sum(terms[1:], terms[0]) if terms else torch.zeros_like(draw.log_ratio)
        carry, outputs = interaction.update(
            carry, inputs, Weighed(draw, observations, log_likelihood)
        )
        outputs |= {"log_ratio": draw.log_ratio, "log_likelihood": log_likelihood}
        if keep_paths:
            outputs |= {"state": draw.state, "noise": draw.noise}
        if draw.unreachable is not None:
            outputs["unreachable"] = draw.unreachable
        return carry, outputs

    with unvalidated():
        last, steps = scan(
            step,
            {"z": path.dynamics.begin(start.state, inputs)} | interaction.carry,
            inputs,
            interaction.ensemble,
        )
    path.check_reachable(steps.get("unreachable"))
    return Particles(start, steps, last)
