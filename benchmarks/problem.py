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
    is_ragged: bool = False


SIZES = {
    "thesis": Size(series=5, particles=10, steps=316, state=6, hidden=32, channels=93, encoder=32),
    "wide": Size(series=256, particles=1, steps=200, state=4, hidden=128, channels=3, encoder=128),
    "ensemble": Size(20, 16, 200, 2, 32, 1, 32),
    "tiny": Size(1, 8, 100, 1, 16, 1, 16),
    "long": Size(1, 8, 5000, 1, 16, 1, 16),
    "channels": Size(16, 8, 200, 8, 64, 100, 64),
    "256-wide": Size(32, 4, 100, 8, 256, 10, 256),
    "256-wide, one series": Size(1, 8, 200, 8, 256, 10, 256),
    "1,024 particles": Size(1, 1024, 200, 3, 32, 3, 32),
    "10,000 ragged series": Size(10_000, 2, 40, 3, 32, 3, 32, is_ragged=True),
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


def make(size: Size) -> tuple[Networks, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The networks, the times, values ``[series, time, channel]``, and each series' length."""
    torch.manual_seed(0)
    times = torch.arange(size.steps, dtype=torch.float64) * DT
    phase = 6 * torch.rand(size.series, 1, size.channels)
    nets, lengths = Networks(size), torch.full((size.series,), size.steps)
    if size.is_ragged:
        lengths = torch.randint(2, size.steps + 1, (size.series,))
    return nets, times, torch.sin(3 * times.float()[:, None] + phase), lengths
