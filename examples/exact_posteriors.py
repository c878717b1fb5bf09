"""Compare ``fit``, with its defaults, to exact posteriors of the continuous-time models.

    python examples/exact_posteriors.py [ou | well | calibration] [--seeds 5]

``ou`` and ``well`` print each site's error in exact standard deviations, and the ratio of standard
deviations. ``calibration`` draws parameters and data from the prior, and counts how often the
90% intervals hold the truth, beside the exact posterior's.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import linalg, stats

import pyro_sde as sde

WELL_NOISE, WELL_GAP = 0.3, 0.25
OU_PRIORS = {"rate": (0.0, 1.0), "sigma": (0.0, 1.0), "noise": (-1.5, 1.5)}  # log-normal
WELL_PRIORS = {"depth": (0.0, 1.0), "sigma": (0.0, 1.0)}
START = dist.Normal(torch.zeros(1), 1.0).to_event(1)


def ornstein_uhlenbeck(data: sde.TimeSeries) -> None:
    rate, sigma, noise = (pyro.sample(k, dist.LogNormal(*x)) for k, x in OU_PRIORS.items())
    with data.plate():
        z = sde.path("z", sde.SDE(lambda t, z: -rate * z, sigma, START), data)
        sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)


def double_well(data: sde.TimeSeries) -> None:
    depth, sigma = (pyro.sample(k, dist.LogNormal(*x)) for k, x in WELL_PRIORS.items())
    with data.plate():
        z = sde.path("z", sde.SDE(lambda t, z: depth * z * (1 - z**2), sigma, START), data)
        sde.observe("x", z, lambda t, z: dist.Normal(z, WELL_NOISE), data)


def simulate_ou(rng, count: int, rate: float, sigma: float, noise: float) -> sde.TimeSeries:
    gaps, z = rng.uniform(0.1, 0.5, count), [rng.normal()]
    for kept in np.exp(-rate * gaps[1:]):
        z.append(rng.normal(kept * z[-1], sigma * np.sqrt((1 - kept**2) / (2 * rate))))
    return sde.TimeSeries(gaps.cumsum(), rng.normal(z, noise))


def simulate_well(rng, count: int = 400, depth: float = 1.3, sigma: float = 0.8) -> sde.TimeSeries:
    z, dt = [rng.normal()], WELL_GAP / 200
    for push in rng.normal(0, sigma * dt**0.5, 200 * (count - 1)):
        z.append(z[-1] + depth * z[-1] * (1 - z[-1] ** 2) * dt + push)
    return sde.TimeSeries(WELL_GAP * np.arange(count), rng.normal(z[::200], WELL_NOISE))


def kalman(
    data: sde.TimeSeries, rate: np.ndarray, sigma: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    times, mean, variance, total = data.times[0].numpy(), 0.0, 1.0, 0.0
    for gap, x in zip(
        np.diff(times, prepend=times[0]), data.values.flatten().tolist(), strict=True
    ):
        kept = np.exp(-rate * gap)
        mean, variance = kept * mean, kept**2 * variance + sigma**2 * (1 - kept**2) / (2 * rate)
        spread = variance + noise**2
        total = total - 0.5 * (np.log(spread) + (x - mean) ** 2 / spread)
        mean, variance = mean + variance / spread * (x - mean), variance * noise**2 / spread
    return total


@np.vectorize(excluded={0})
def quadrature(data: sde.TimeSeries, depth: float, sigma: float) -> float:
    """The Fokker–Planck equation on a grid, with Scharfetter–Gummel rates between its cells."""
    z, width = np.linspace(-2.8, 2.8, 141, retstep=True)
    rise = np.diff(depth * (z**4 / 4 - z**2 / 2)) * 2 / sigma**2 + 1e-12
    rates = np.diag(rise / np.expm1(rise), 1) + np.diag(-rise / np.expm1(-rise), -1)
    kernel = linalg.expm((rates - np.diag(rates.sum(1))) * sigma**2 / (2 * width**2) * WELL_GAP)
    mass, total = stats.norm.pdf(z), 0.0
    for fit in stats.norm.pdf(data.values[0].numpy(), z, WELL_NOISE):
        mass = mass * fit
        total, mass = total + np.log(mass.sum()), mass @ kernel / mass.sum()
    return total


def exact_grid(data: sde.TimeSeries, log_likelihood: Callable, priors: dict, size: int) -> tuple:
    """The sites' logs, and their posterior weights, on a grid that closes in on the mass."""
    limits = [(loc - 5 * scale, loc + 3.5 * scale) for loc, scale in priors.values()]
    limits = limits if log_likelihood is kalman else [(-1.5, 1.5), (-1.0, 0.7)]
    for _ in range(2):
        logs = np.meshgrid(*(np.linspace(*x, size) for x in limits), indexing="ij")
        density = log_likelihood(data, *np.exp(logs))
        density += sum(stats.norm.logpdf(x, *p) for x, p in zip(logs, priors.values(), strict=True))
        held = density > density.max() - 12
        pads = [(high - low) / size for low, high in limits]
        limits = [(x[held].min() - p, x[held].max() + p) for x, p in zip(logs, pads, strict=True)]
    weights = np.exp(density - density.max()) / np.exp(density - density.max()).sum()
    return logs, weights


def exact_ranks(data: sde.TimeSeries, truth: dict) -> list[float]:
    """The exact posterior probability below each true value of the Ornstein–Uhlenbeck model."""
    logs, weights = exact_grid(data, kalman, OU_PRIORS, 60)
    below = (
        (np.log(v) - x) / np.diff(np.unique(x))[0] + 0.5
        for x, v in zip(logs, truth.values(), strict=True)
    )
    return [(weights * share.clip(0, 1)).sum() for share in below]


def exact_moments(data: sde.TimeSeries, log_likelihood: Callable, priors: dict, size: int) -> dict:
    """Each site's posterior mean and standard deviation."""
    logs, weights = exact_grid(data, log_likelihood, priors, size)
    means = [(weights * np.exp(x)).sum() for x in logs]
    spreads = [
        np.sqrt((weights * (np.exp(x) - m) ** 2).sum()) for x, m in zip(logs, means, strict=True)
    ]
    return dict(zip(priors, zip(means, spreads, strict=True), strict=True))


def errors(draws, exact: dict) -> dict[str, tuple[float, float]]:
    return {
        k: ((np.mean(draws[k]).item() - m) / s, np.std(draws[k]).item() / s)
        for k, (m, s) in exact.items()
    }


def show(label: str, seconds: float, draws, exact: dict) -> None:
    cells = (
        f"{k} {shift:+.2f} s.d., x{ratio:.2f}" for k, (shift, ratio) in errors(draws, exact).items()
    )
    print(f"{label}: {seconds:5.1f} s", *cells, sep="  ", flush=True)


def report(label: str, model: Callable, data: sde.TimeSeries, exact: dict, seed: int) -> None:
    start = time.perf_counter()
    draws = sde.fit(model, data, seed=seed, progress=False).posterior()
    show(f"{label}, seed {seed}", time.perf_counter() - start, draws, exact)


def calibrate(seeds: range) -> None:
    ranks = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        truth = {name: rng.lognormal(*prior) for name, prior in OU_PRIORS.items()}
        data = simulate_ou(rng, 40, **truth)
        draws = sde.fit(ornstein_uhlenbeck, data, seed=seed, progress=False).posterior()
        ranks.append(
            [[float((draws[k] < x).mean()) for k, x in truth.items()], exact_ranks(data, truth)]
        )
        ours, exact = (np.abs(np.array(ranks) - 0.5) <= 0.45).mean(0).round(2)
        print(f"{len(ranks)} data sets, {list(truth)}: {ours}, exactly {exact}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=["ou", "well", "calibration"])
    parser.add_argument("--seeds", type=int, help="by default 5, or 100 for calibration")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    count = options.seeds or (100 if options.study == "calibration" else 5)
    seeds = range(options.first, options.first + count)
    if options.study == "calibration":
        return calibrate(seeds)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        if options.study == "well":
            data = simulate_well(rng)
            report(
                "double well",
                double_well,
                data,
                exact_moments(data, quadrature, WELL_PRIORS, 20),
                seed,
            )
        for noise in (0.01, 0.1, 1.0) if options.study == "ou" else ():
            data = simulate_ou(
                rng, 200, rate=1.0, sigma=2**0.5, noise=noise
            )  # signal of variance 1
            report(
                f"noise {noise:4.0%}",
                ornstein_uhlenbeck,
                data,
                exact_moments(data, kalman, OU_PRIORS, 60),
                seed,
            )


if __name__ == "__main__":
    main()
