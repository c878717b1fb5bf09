"""Each objective's gradient against Kalman's, for table 1 of the EnKO paper.

    python examples/gradient_bias.py

The model is z' ~ N(a z, 1) and x ~ N(z, 1), with 20 observations, and the proposal is its own
transition. For the derivative by a, this prints each estimator's mean; its bias, which is that less
the slope of the objective's own mean; and its distance from the slope of the exact log evidence.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_sde as sde
from pyro_sde.inference import FIVO, PSVO, EnKO, PriorGuide, RenyiELBO

AT, NUDGE, COPIES, BATCHES = 0.5, 0.01, 2000, 25
OBJECTIVES = {
    "IWAE": RenyiELBO(0, 16),
    "FIVO": FIVO(16),
    "PSVO": PSVO(16),
    "EnKO": EnKO(16, gain_scale=1.0),
    "EnKO, equation 1": EnKO(16, form="stepwise"),
}


def model(data: sde.TimeSeries, shift: float = 0.0) -> torch.Tensor:
    a = pyro.param("a", torch.tensor(AT)) + shift
    start = dist.Normal(torch.zeros(1), 1.0).to_event(1)
    with data.plate():
        z = sde.path("z", sde.Markov(lambda t, z: dist.Normal(a * z, 1.0), start), data)
        return sde.observe("x", z, lambda t, z: dist.Normal(z, 1.0), data)


def kalman(values: np.ndarray, a: float) -> float:
    mean, variance, total = 0.0, 1.0, 0.0
    for x in values:
        total -= (np.log(variance + 1) + (x - mean) ** 2 / (variance + 1)) / 2
        gain = variance / (variance + 1)
        mean, variance = a * (mean + gain * (x - mean)), a**2 * gain + 1
    return total


def slopes(objective: sde.inference.Objective, data: sde.TimeSeries, seed: int) -> list[float]:
    """The gradient estimate, and a difference quotient with the same random numbers."""
    guide, losses = PriorGuide(model), []
    for shift in (-NUDGE, NUDGE, 0.0):
        pyro.set_rng_seed(seed)
        losses.append(objective.differentiable_loss(model, guide, data, shift) / len(data))
    [gradient] = torch.autograd.grad(losses[2], pyro.param("a"))
    return [-gradient.item(), (losses[0] - losses[1]).item() / (2 * NUDGE)]


def main() -> None:
    pyro.set_rng_seed(0)
    values = model(sde.TimeSeries.unobserved(np.arange(20)), 0.3).detach()
    data, series = (
        sde.TimeSeries(np.arange(20), values.expand(COPIES, -1, -1)),
        values.numpy().ravel(),
    )
    exact, rows = (kalman(series, AT + 1e-3) - kalman(series, AT - 1e-3)) / 2e-3, {}
    for name, objective in OBJECTIVES.items():
        gradient, own = np.array([slopes(objective, data, seed) for seed in range(BATCHES)]).T
        rows[name] = {
            "mean": gradient.mean(),
            "bias": (gradient - own).mean(),
            "its s.e.": (gradient - own).std(ddof=1) / BATCHES**0.5,
            "less Kalman's": gradient.mean() - exact,
        }
    print(f"Kalman: {exact:.2f}", pd.DataFrame(rows).T.round(2), sep="\n")


if __name__ == "__main__":
    main()
