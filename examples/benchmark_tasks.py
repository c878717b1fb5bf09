"""LatentSDE on the two papers' tasks and on the walking benchmark, beside trivial baselines.

    python examples/benchmark_tasks.py DATA [--task fhn lorenz ...] [--seeds 3]

Every setting that is not a default is in SETTINGS, and was chosen without the test series.
"""

import time
from functools import partial
from pathlib import Path

import experiments
import numpy as np

import pyro_sde as sde
from pyro_sde.inference import RenyiELBO
from pyro_sde.workflow.k_step import k_step_scores

# For each task: its data, and the options of LatentSDE and of fit.
SETTINGS = {
    "fhn": ("fhn", {}, {}),
    "fhn-quick": ("fhn", {}, {"steps": 2200, "batch_size": 8}),
    "fhn-long": ("fhn", {}, {"steps": 8000, "batch_size": 8}),
    "lorenz": ("lorenz", {}, {}),
    "allen": ("allen", {}, {"steps": 1500, "batch_size": 8}),
    "allen-tempered": (
        "allen",
        {"latent_dim": 4, "hidden_size": 48},
        {"steps": 5000, "batch_size": 16, "objective": RenyiELBO(1, 2, beta=10)},
    ),
    "allen-coarse": (
        "allen",
        {"latent_dim": 4, "hidden_size": 64, "noise_floor": 0.8},
        {
            "steps": 30000,
            "batch_size": 16,
            "learning_rate": 0.01,
            "objective": RenyiELBO(1, 2),
        },
    ),
    "walking": ("walking", {}, {"steps": 1000, "batch_size": 8}),
    "walking-tempered": (
        "walking",
        {"latent_dim": 10, "decoder": "linear"},
        {"steps": 1000, "batch_size": 8, "objective": RenyiELBO(1, 2, beta=10)},
    ),
    "cmu": ("cmu", {}, {"steps": 1000}),
}
HORIZON, FIRST, LAGS, KEPT = 20, 20, 10, 0.25
WINDOWS = {"allen-tempered": 250, "allen-coarse": 250}  # rows; shorter series make quicker steps
PACES = np.arange(0.8, 1.11, 0.02)


def regression(training: np.ndarray, values: np.ndarray) -> np.ndarray:
    """``[k, series, origin, channel]``: least squares on the last ten values, for each ``k``."""

    def lagged(x: np.ndarray) -> np.ndarray:
        padded = np.pad(x, [(0, 0), (LAGS - 1, 0), (0, 0)], "edge")
        lags = np.lib.stride_tricks.sliding_window_view(padded, LAGS, 1).reshape(*x.shape[:2], -1)
        return np.concatenate([lags, np.ones_like(x[..., :1])], -1)

    pairs = [(lagged(training)[:, LAGS:-k], training[:, LAGS + k :]) for k in range(1, HORIZON + 1)]
    return np.stack([lagged(values) @ np.linalg.lstsq(*map(np.concatenate, x))[0] for x in pairs])


def windows(data: sde.TimeSeries, rows: int) -> sde.TimeSeries:
    """Each overlaps the next by half."""
    values = data.values.unfold(1, rows, rows // 2).permute(1, 0, 3, 2).flatten(0, 1)
    return sde.TimeSeries(data.times[0, :rows], values)


def k_steps(fit: sde.Fit, data: sde.TimeSeries, name: str) -> dict:
    values, (score, ks) = (
        data.values.numpy(),
        ("r2", (5, 10, 20)) if name == "allen" else ("mse", (20,)),
    )
    tables = {
        "causal": fit.k_step(data, HORIZON, first=FIRST, draws=64, particles=2048),
        "smoothed": fit.k_step(data, HORIZON, first=FIRST, causal=False),
        # From the guide's own draws, as the EnKO paper's scores are.
        "encoded": fit.k_step(data, HORIZON, first=FIRST, causal=False, particles=1),
        "regression": k_step_scores(regression(fit.data.values.numpy(), values), values, FIRST),
    }
    return {f"{label}_{score}_{k}": x.loc[k, score] for label, x in tables.items() for k in ks}


def walks(fit: sde.Fit, data: sde.TimeSeries, validation: sde.TimeSeries) -> dict:
    """Also with the model's clock run at the pace that best suits the validation walks.

    And at the pace that best suits each walk, which is no forecast: it shows what error is left.
    """

    def errors(data: sde.TimeSeries, pace: float) -> np.ndarray:
        paced = sde.TimeSeries(pace * data.times, data.values)
        return fit.forecast(paced, paced.times[0, 3:]).x.to_numpy() - data.values[:, 3:].numpy()

    pace = min(PACES, key=lambda x: np.mean(errors(validation, x).mean(0) ** 2))
    found = {"zero": data.values[:, 3:].square().mean(), "pace": pace}
    for label, x in {"": errors(data, 1), "_paced": errors(data, pace)}.items():
        found[f"mse_of_mean{label}"], found[f"mse_of_draws{label}"] = (
            np.mean(x.mean(0) ** 2),
            np.mean(x**2),
        )
    by_pace = [np.mean(errors(data, x).mean(0) ** 2, (1, 2)) for x in PACES]
    return found | {"mse_at_own_pace": np.min(by_pace, 0).mean()}


def poses(fit: sde.Fit, data: sde.TimeSeries, seed: int, folder: Path, out: Path) -> dict:
    masked = sde.thesis.mask(data, KEPT, 100 + seed)
    truth, hidden = data.values.numpy(), ~masked.observed.numpy()
    guesses = {"smooth": fit.smooth(masked, draws=50).x.mean("draw").to_numpy()}
    frames = np.flatnonzero(hidden[3])[5::14]
    parents = np.load(folder / "cmu_mocap" / "subject_01.npz")["parents"]
    shown = {"true": truth[3, frames], "predicted": guesses["smooth"][3, frames]}
    sde.plots.skeletons(parents, **shown).savefig(out / f"skeletons-{seed}.png")
    guesses["interpolation"] = experiments.interpolated(masked)
    return {f"rmse_{k}": np.mean((x - truth)[hidden] ** 2) ** 0.5 for k, x in guesses.items()}


def run(task: str, seed: int, folder: Path, split: str, out: Path) -> dict:
    name, of_model, of_fit = SETTINGS[task]
    (training, held_out), start = experiments.load(folder, name, split), time.perf_counter()
    training = sde.thesis.mask(training, KEPT, seed) if name == "cmu" else training
    shown = windows(training, WINDOWS[task]) if task in WINDOWS else training
    fit = sde.fit(sde.models.LatentSDE(**of_model), shown, seed=seed, **of_fit).finished()
    found = {"steps": len(fit.losses), "seconds": time.perf_counter() - start}
    # How far new series stray over ten times the length of the fitted ones.
    far = fit.simulate(
        np.arange(10 * training.times.shape[1]) * training.scales.typical_gap, draws=20
    )
    found["range_ratio"] = np.ptp(far.x.to_numpy()) / np.ptp(training.values[training.mask].numpy())
    if name == "cmu":
        return found | poses(fit, held_out, seed, folder, out)
    if name == "walking":
        return found | walks(fit, held_out, experiments.load(folder, name, "val")[1])
    return found | k_steps(fit, held_out, name)


def main() -> None:
    parser = experiments.parser(__doc__)
    parser.add_argument("--task", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    out = options.out / f"tasks-{options.split}"
    for task in options.task:
        cells = {
            x: partial(run, task, x, options.folder, options.split, out)
            for x in range(options.seeds)
        }
        experiments.show([experiments.cell(out, f, task=task, seed=x) for x, f in cells.items()])


if __name__ == "__main__":
    main()
