"""A guide whose potential comes from the model itself, linearised around its smoothed path."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pyro_sde.engine import Tensors
from pyro_sde.laws import Law, matvec
from pyro_sde.paths import Path
from pyro_sde.proposals import GUIDE, Proposal

from .calibration import towards_data
from .fivo import LINEAGES, Resampling
from .guide import Guide
from .linearization import Linearization, Reference
from .loop import PATHS, Noise, Particles, run_particles
from .potential import Conditional, PotentialProposal
from .renyi import or_impossible

_SHARES = (1.0, 0.6, 0.3, 0.1, 0.03, 0.01, 0.001, 0.0)  # of a Newton step, tried side by side
_MAX_ITERATIONS = 30
_SCOUTS = 64


class LinearizedGuide(Guide):
    """Proposes each step's noise from ``N(0, I) ψ``, where ψ stands for the observations to come.

    ψ is a backward information filter's, on the model linearised around its most likely path. The
    derivatives are automatic, and emissions need not be Gaussian. Nothing is learned, and on a
    linear Gaussian model the guide is exact. See ``Guide`` for the arguments.
    """

    differentiates_model = True

    def propose(self, path: Path) -> Proposal:
        return linearized_proposal(path)


def linearized_proposal(path: Path) -> Proposal:
    """A path that its sites determine has nothing to propose, and is not linearised."""
    return linearize(path) if path.is_random else Proposal()


class InformationProposal(PotentialProposal):
    """``log ψ = pull · δ − ½ δ · precision · δ``, for the offset δ from ``centre``."""

    def __init__(self, start: Tensors, steps: Tensors, centre: Tensor, twists: bool = True) -> None:
        start, steps = ({k: x.to(centre.dtype) for k, x in part.items()} for part in (start, steps))
        super().__init__(start, steps | {"centre": centre})
        self.twists = twists

    def condition_start(self, potential: Tensors, law: Law) -> Conditional:
        precision, pull = potential["precision"], potential["pull"]
        if law.given is not None:
            forced, keep = law.given
            precision, pull = (
                keep @ precision @ keep,
                matvec(keep, pull - matvec(precision, forced)),
            )
        return Conditional(precision, pull)

    def condition_step(self, potential: Tensors, law: Law, z: Tensor) -> Conditional:
        offset, factor, pull = law.mean - potential["centre"], law.matrix, potential["pull"]
        pull = pull * potential["share"] if "share" in potential else pull
        resisted = matvec(potential["precision"], offset)
        level = ((pull - resisted / 2) * offset).sum(-1) if self.twists else None
        pull = matvec(factor.mT, pull - resisted)
        pull = (
            pull + (1 - potential["share"]) * potential["noise"] if "share" in potential else pull
        )
        return Conditional(factor.mT @ potential["precision"] @ factor, pull, level)


def _reference(path: Path, first_noise: Tensor, states: Tensor, noise: Tensor) -> Reference:
    """From ``[series, state]`` and ``[step, series, ...]``."""
    noise = noise.transpose(0, 1) * (path.grid.dt > 0)[..., None]
    first_noise = first_noise * (path.initial is not None)
    return Reference(first_noise, path.dynamics.transform.inv(states.transpose(0, 1)), noise)


def uninformed(path: Path) -> InformationProposal:
    """The prior, or if that is not Gaussian, its likeness; this one compiles for every process."""
    zeros = torch.zeros(len(path.data), 1, path.state_size, path.state_size, dtype=path.dtype)
    steps = {"precision": zeros, "pull": zeros[..., 0]}
    return InformationProposal({k: x[:, 0] for k, x in steps.items()}, steps, zeros[..., 0], False)


def _scout(path: Path) -> Reference:
    """A bootstrap filter's best path, which Newton's method alone might not find."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        # A long series gets fewer, since their whole paths are kept.
        resampling = Resampling(path, _SCOUTS if path.grid.dt.shape[1] < 100_000 else _SCOUTS // 4)
        found = resampling.run(uninformed(path), LINEAGES)
    reference = best_lineage(resampling, found)
    return reference._replace(states=towards_data(path, reference.states))


@torch.no_grad()
def best_lineage(resampling: Resampling, found: Particles) -> Reference:
    """The path of the particle that ends with the most weight, in a run that kept ``LINEAGES``."""
    best = resampling.log_weights(found).nan_to_num(-torch.inf).argmax(-1)
    start, states, noise = resampling.trace_back(found, best)
    return _reference(resampling.path, start.noise[:, 0], states[:, :, 0], noise[:, :, 0])


def _improve(
    path: Path, reference: Reference, start: Tensors, steps: Tensors
) -> tuple[Reference, Tensor]:
    """Follow ψ without noise, with a line search. Also says which series moved, or NaN if lost."""
    series, shares = torch.arange(len(path.data)), torch.tensor(_SHARES, dtype=path.dtype)
    held = reference.first_noise + matvec(start["precision"], reference.first_noise.double())
    start = {
        "precision": start["precision"][None],
        "pull": torch.lerp(held, start["pull"], shares.double()[:, None, None]),
    }
    proposal = InformationProposal(
        start, steps | {"noise": reference.noise}, reference.states, False
    )
    proposal.inputs[GUIDE + "share"] = shares[:, None].expand(1, len(series), -1, -1)
    still = Noise.none(path, len(shares))
    found = run_particles(path, proposal, still, keep=(*PATHS, "log_likelihood"))
    effort = (found.steps["noise"] ** 2).sum(-1) * (path.grid.dt > 0).T[..., None]
    fit = (found.steps["log_likelihood"] - effort / 2).sum(0) - (found.start.noise**2).sum(-1) / 2
    highest, best = or_impossible(fit).max(1)
    chosen = (found.steps[key][:, series, best] for key in ("state", "noise"))
    gain = torch.where(highest.isfinite(), (highest - fit[:, -1]).nan_to_num(torch.inf), torch.nan)
    return _reference(path, found.start.noise[series, best], *chosen), gain


def check_no_memory(path: Path) -> None:
    if path.has_memory:
        raise ValueError(
            "LinearizedGuide and PSVO need a state that holds all of the past, but "
            f"{path.name!r} has a memory. Use GRUGuide, with another objective."
        )


def linearize(path: Path) -> InformationProposal:
    """Iterate to the most likely path.

    Training starts from the path it found last on the same data. Nothing else moves that start, so
    a likelihood estimate does not depend on the ones before it, as MCMC requires.
    """
    check_no_memory(path)
    key = f"smoothed {path.name} {path.dtype} {path.state_size} {path.dynamics.noise_size}"
    known = path.grid.memory.get(key)
    # Offsets far below the posterior's own spread at each observation do not matter.
    enough = 0.3 + 0.01 * path.grid.observed.sum(1)
    for iteration in range(_MAX_ITERATIONS):
        with torch.no_grad():
            reference, gain = (
                _improve(path, Reference(*known[0]), *known[1:])
                if known
                else (_scout(path), enough)
            )
            if iteration == 0 and gain.isnan().any():
                reference = _scout(path)
        start, steps, promised = Linearization.of(path, reference).look_ahead()
        known = reference, *({k: x.detach() for k, x in part.items()} for part in (start, steps))
        # The first move follows an old ψ, so only a later one can show that nothing is to gain.
        worth_trying = (promised > enough) & (gain > enough / 10 if iteration else True)
        if not worth_trying.any():
            break
    if key not in path.grid.memory:
        with torch.inference_mode(False):
            path.grid.memory[key] = tree_map(lambda x: x.new_empty(x.shape).copy_(x), known)
    elif torch.is_grad_enabled():  # in place, so that a repeated run can do the same
        torch._foreach_copy_(tree_leaves(path.grid.memory[key]), tree_leaves(known))
    return InformationProposal(start, steps, reference.states)
