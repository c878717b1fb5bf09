"""Learn human walking from motion capture with half of the frames hidden, under both objectives.

    python examples/walking.py PATH/TO/mocap35

The folder holds mocap35.npz, with the arrays train, val and test, each [walk, 300, 50]: walks of
subject 35 from mocap.cs.cmu.edu, a database created with funding from NSF EIA-0196217.
"""

import argparse
import time
from pathlib import Path

import arviz as az
import numpy as np

import pyro_sde as sde
from pyro_sde.inference import EnKO, RenyiELBO

TIMES = 0.1 * np.arange(300)
GIVEN = 3  # frames before a forecast; these are never hidden


def hide_half(walks: np.ndarray, rng: np.random.Generator) -> tuple[sde.TimeSeries, np.ndarray]:
    kept = rng.random(walks.shape[:2]) < 0.5
    kept[:, :GIVEN] = True
    return sde.TimeSeries(TIMES, walks, mask=kept[..., None]), kept


def baselines(walks: np.ndarray, kept: np.ndarray) -> dict[str, float]:
    latest = np.maximum.accumulate(np.where(kept, np.arange(len(TIMES)), 0), axis=1)
    held = np.take_along_axis(walks, latest[..., None], axis=1)
    lines = np.array(
        [
            [np.interp(TIMES, TIMES[k], x[k]) for x in walk.T]
            for walk, k in zip(walks, kept, strict=True)
        ]
    ).transpose(0, 2, 1)
    return {
        "filled: last frame held": np.mean((held - walks)[~kept] ** 2),
        "filled: linear interpolation": np.mean((lines - walks)[~kept] ** 2),
        "forecast: zero": np.mean(walks[:, GIVEN:] ** 2),
    }


def scores(
    fit: sde.Fit, walks: np.ndarray, data: sde.TimeSeries, kept: np.ndarray
) -> dict[str, float]:
    filled = fit.smooth(data).x.mean("draw").to_numpy()
    forecast = fit.forecast(data, TIMES[GIVEN:]).x.to_numpy()
    return {
        "filled: mean of draws": np.mean((filled - walks)[~kept] ** 2),
        "forecast: mean of draws": np.mean((forecast.mean(0) - walks[:, GIVEN:]) ** 2),
        "forecast: each draw": np.mean((forecast - walks[:, GIVEN:]) ** 2),
    }


def report(title: str, found: dict[str, float]) -> None:
    print(title, *(f"  MSE, {name:30}{value:8.2f}" for name, value in found.items()), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--split", choices=["val", "test"], default="test", help="the walks to score"
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not (options.folder / "mocap35.npz").is_file():
        parser.error(f"{options.folder} holds no mocap35.npz")
    arrays, rng = np.load(options.folder / "mocap35.npz"), np.random.default_rng(options.seed)
    training, _ = hide_half(arrays["train"], rng)
    walks = arrays[options.split]
    data, kept = hide_half(walks, rng)
    report("Baselines", baselines(walks, kept))
    for objective in (RenyiELBO(alpha=0, num_particles=4), EnKO(num_particles=4)):
        model, start = (
            sde.models.LatentSDE(num_channels=50, latent_dim=28, decoder="linear"),
            time.perf_counter(),
        )
        fit = sde.fit(
            model,
            training,
            objective=objective,
            steps=options.steps,
            batch_size=8,
            seed=options.seed,
        )
        report(f"{objective}, {time.perf_counter() - start:.0f} s", scores(fit, walks, data, kept))
    print(
        az.summary(fit.to_arviz(data[:1]).posterior.isel(time=[150], state=[0, 1, 2]), kind="stats")
    )


if __name__ == "__main__":
    main()
