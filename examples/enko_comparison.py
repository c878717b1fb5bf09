"""The EnKO paper's comparison of objectives, on its sequential VAEs.

    python examples/enko_comparison.py DATA [--data fhn lorenz allen] [--model SVO VRNN SRNN]

Scores are k steps ahead. The smoothed ones start from states that have seen their targets, as the
paper's do, so they are not forecasts. Diversity is the effective number of the 16 particles: by the
weights of one step, and among the first states of whole paths.
"""

import itertools
import time
from functools import partial

import experiments
import torch

import pyro_sde as sde
from pyro_sde.inference import FIVO, PSVO, EnKO, RenyiELBO
from pyro_sde.inference.enko import EnsembleUpdate
from pyro_sde.inference.fivo import Resampling
from pyro_sde.inference.joint import run_joint
from pyro_sde.inference.loop import WEIGHTS, Noise, run_particles

PARTICLES = 16
OBJECTIVES = {
    "IWAE": RenyiELBO(0, PARTICLES),
    "FIVO": FIVO(PARTICLES),
    "EnKO": EnKO(PARTICLES, gain_scale=1.0),
    "EnKO-eq1": EnKO(PARTICLES, form="stepwise"),
    "PSVO": PSVO(PARTICLES),
}


def diversity(fit: sde.Fit, data: sde.TimeSeries) -> dict:
    def run(path, proposal) -> dict:
        objective, interaction = fit.objective, None
        if isinstance(objective, EnKO):
            interaction = EnsembleUpdate(objective, path)
        elif isinstance(objective, FIVO | PSVO):
            interaction = Resampling(path, PARTICLES)
        keep = (*WEIGHTS, "ancestor") if isinstance(interaction, Resampling) else WEIGHTS
        found = run_particles(path, proposal, Noise.draw(path, PARTICLES), interaction, keep)
        steps, roots = found.log_weights(), torch.arange(PARTICLES).expand(len(data), -1)
        for ancestors in found.steps.get("ancestor", ()):
            roots = roots.gather(1, ancestors.long())
        last = found.last.get("log_weight", steps.sum(0)).softmax(-1)
        shares = {"step": steps.softmax(-1), "path": (0 * last).scatter_add(1, roots, last)}
        return {f"diversity_{k}": (1 / x.square().sum(-1)).mean() for k, x in shares.items()}

    with fit.scope(), torch.no_grad():
        return run_joint(fit.model, fit.guide, run, data).paths[0][1]


def run(sets: tuple, name: str, kind: str, objective: str, steps: int, seed: int) -> dict:
    model, start = getattr(sde.models, kind)(2 if name == "fhn" else 3), time.perf_counter()
    options = {"steps": steps, "batch_size": 8, "learning_rate": 0.01, "seed": seed}
    fit = sde.fit(
        model, sets[0], guide=model.guide, objective=OBJECTIVES[objective], **options
    ).finished()
    found, score = {"seconds": time.perf_counter() - start}, "r2" if name == "allen" else "mse"
    for label, causal in {"causal": True, "smoothed": False}.items():
        # One particle: the guide's own draws, which the paper's scores start from.
        scores = fit.k_step(sets[1], first=20, causal=causal, particles=256 if causal else 1)
        found |= {f"{label}_{score}_{k}": scores.loc[k, score] for k in (10, 20)}
    return found | diversity(fit, sets[1])


def main() -> None:
    parser = experiments.parser(__doc__)
    parser.add_argument("--data", nargs="+", default=["fhn", "lorenz", "allen"])
    parser.add_argument("--model", nargs="+", default=["SVO"])
    parser.add_argument("--objective", nargs="+", default=list(OBJECTIVES))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    for name in options.data:
        sets = experiments.load(options.folder, name, options.split)
        cells = itertools.product(options.model, options.objective, range(options.seeds))
        experiments.show(
            [
                experiments.cell(
                    options.out / f"enko-{options.split}-{options.steps}",
                    partial(run, sets, name, kind, objective, options.steps, seed),
                    data=name,
                    model=kind,
                    objective=objective,
                    seed=seed,
                )
                for kind, objective, seed in cells
                if objective != "PSVO" or kind == "SVO"
            ]
        )


if __name__ == "__main__":
    main()
