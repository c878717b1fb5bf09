"""The particle loop that every objective and query runs: propose, weigh, interact."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_sde.emission import Emission
from pyro_sde.engine import Digest, Normal, Tensors, scan
from pyro_sde.exact import targets
from pyro_sde.inputs import for_scan
from pyro_sde.laws import unvalidated
from pyro_sde.paths import Path
from pyro_sde.proposals import Draw, Proposal

WEIGHTS, PATHS = ("log_ratio", "log_likelihood"), ("state", "noise")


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
        self.inputs: dict[str, Tensor | Normal] = {}

    def nudge(self, carry: Tensors, step: Tensors) -> Tensor | None:
        """How far ``[row, state]`` to displace this step's proposal."""
        return None

    def update(self, carry: Tensors, step: Tensors, weighed: Weighed) -> tuple[Tensors, Tensors]:
        """The next carry, with the states under ``"z"``, and further outputs."""
        return {"z": weighed.draw.state}, {}


class Noise(NamedTuple):
    """The standard normal numbers behind a set of particles."""

    initial: Tensor  # [series, particle, state]
    steps: Tensor | Normal  # [step, series, particle, noise]

    @classmethod
    def draw(cls, path: Path, particles: int) -> "Noise":
        return cls(
            path.normal(1, particles, path.state_size).whole()[0], path.draw_noise(particles)
        )

    @classmethod
    def none(cls, path: Path, particles: int) -> "Noise":
        series, size = len(path.data), max(1, path.dynamics.noise_size)
        shapes = (series, particles, path.state_size), (1, series, 1, size)
        return cls(*(torch.zeros(shape, dtype=path.dtype) for shape in shapes))


@dataclass(frozen=True)
class Particles:
    """A run of the loop.

    Attributes:
        start: The first states, ``[series, particle, ...]``.
        steps: ``[step, series, particle, ...]``, what was kept; or its digest.
        last: The interaction's last carry.
    """

    start: Draw
    steps: Tensors
    last: Tensors

    def log_weights(self, beta: float = 1.0) -> Tensor:
        """``[step, series, particle]``, with the prior-to-guide ratio raised to ``beta``."""
        return torch.add(self.steps["log_likelihood"], self.steps["log_ratio"], alpha=beta)


def totals(outputs: Tensors, steps: slice) -> Tensors:
    """A digest for those who need only the sums over steps."""
    return {key: x.sum(0, keepdim=True) for key, x in outputs.items()}


def run_particles(
    path: Path,
    proposal: Proposal,
    noise: Noise,
    interaction: Interaction | None = None,
    keep: Sequence[str] = WEIGHTS,
    digest: Digest | None = None,
) -> Particles:
    """Run the loop.

    ``keep`` names what is wanted of each step: ``log_ratio`` (prior to guide; the first step's
    includes the start's), ``log_likelihood``, ``state``, ``noise``, and the interaction's outputs.
    ``digest`` reduces those, as in ``scan``.
    """
    interaction, grid = interaction or Interaction(), path.grid
    if digest is None:
        path.check_can_keep(noise.initial.shape[1], width_of(path, keep))
    exact = targets(path)
    start = path.start(proposal, noise.initial, exact and exact.start)
    if "flags" not in grid.cache:
        is_first = (torch.arange(grid.dt.shape[1]) == 0).expand(grid.dt.shape)
        flags = {"observed": grid.observed[..., None], "first": is_first}
        grid.cache["flags"] = {key: for_scan(x) for key, x in flags.items()}
    inputs = path.inputs | proposal.inputs | grid.cache["flags"]
    inputs |= {"exact": for_scan(exact.steps)} if exact else {}
    for emission in path.emissions:
        if (key := (emission.channels, path.dtype)) not in grid.cache:
            grid.cache[key] = for_scan(grid.spread(emission.cells))
        inputs[f"values.{emission.name}"] = grid.cache[key]
    inputs["start_ratio"] = start.log_ratio[None]

    def step(carry: Tensors, inputs: Tensors) -> tuple[Tensors, Tensors]:
        draw = path.dynamics.advance(carry["z"], inputs, proposal, interaction.nudge(carry, inputs))
        draw = draw._replace(
            log_ratio=draw.log_ratio + inputs["start_ratio"].where(inputs["first"], 0)
        )
        seen = [(e, inputs[f"values.{e.name}"]) for e in path.emissions]
        observations = [Observation(e, e.distribution(draw.state, inputs, x), x) for e, x in seen]
        terms = [e.log_likelihood(distribution, cells) for e, distribution, cells in observations]
        log_likelihood = sum(terms[1:], terms[0]) if terms else torch.zeros_like(draw.log_ratio)
        carry, found = interaction.update(
            carry, inputs, Weighed(draw, observations, log_likelihood)
        )
        found |= draw._asdict() | {"log_likelihood": log_likelihood}
        return carry, {key: found[key] for key in (*keep, "unreachable") if found[key] is not None}

    def checked(outputs: Tensors, steps: slice) -> Tensors:
        path.check_reachable(outputs.pop("unreachable", None), steps.start)
        return digest(outputs, steps) if digest else outputs

    with unvalidated():
        last, steps = scan(
            step,
            {"z": path.dynamics.begin(start.state, inputs)} | interaction.carry,
            {**inputs, **interaction.inputs, "noise": noise.steps},
            interaction.ensemble,
            digest=checked,
        )
    return Particles(start, steps, last)


def width_of(path: Path, keep: Sequence[str]) -> int:
    return sum(path.state_size if key in PATHS else 1 for key in keep)
