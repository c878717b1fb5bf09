"""The latent SDE that every library is timed on.

It is the model of torchsde's latent-SDE example: a backward GRU gives a context at each time, a
posterior drift reads it, and the prior drift and a diagonal diffusion are networks of the state.
The loss is the importance-weighted bound with complete Girsanov weights, solved by Euler–Maruyama
with one step for each observation. Every library gets these weights and these data.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn

DT = 1 / 64  # exact in binary, so that every solver takes the same steps
NOISE = 0.5


@dataclass(frozen=True)
class Size:
    series: int
    particles: int
    steps: int
    state: int
    hidden: int
    channels: int
    encoder: int


SIZES = {
    "thesis": Size(series=5, particles=10, steps=316, state=6, hidden=32, channels=93, encoder=32),
    "wide": Size(series=256, particles=1, steps=200, state=4, hidden=128, channels=3, encoder=128),
}
CONTEXT = 8


def mlp(*sizes: int) -> nn.Sequential:
    layers = [m for n, k in pairwise(sizes) for m in (nn.Linear(n, k), nn.Softplus())]
    return nn.Sequential(*layers[:-1])


class Networks(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        state, hidden = size.state, size.hidden
        self.gru = nn.GRU(size.channels, size.encoder, batch_first=True)
        self.context = nn.Linear(size.encoder, CONTEXT)
        self.start = nn.Linear(size.encoder, 2 * state)
        self.posterior = mlp(state + CONTEXT, hidden, hidden, state)
        self.prior = mlp(state, hidden, hidden, state)
        self.diffusion = mlp(state, hidden, state)
        self.decoder = mlp(state, hidden, size.channels)


def make(size: Size) -> tuple[Networks, torch.Tensor, torch.Tensor]:
    """The networks, the times, and values ``[series, time, channel]``."""
    torch.manual_seed(0)
    times = torch.arange(size.steps, dtype=torch.float64) * DT
    phase = 6 * torch.rand(size.series, 1, size.channels)
    return Networks(size), times, torch.sin(3 * times.float()[:, None] + phase)
