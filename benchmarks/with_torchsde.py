"""The benchmark's training step in torchsde, written as its latent-SDE example is.

Its ``logqp`` leaves out Girsanov's ``u · dW``, so this does slightly less work than the others.
"""

import math
from collections.abc import Callable

import torch
import torchsde
from problem import DT, NOISE, Networks, Size, make
from torch import Tensor
from torch.distributions import Normal


class Latent(torch.nn.Module):
    sde_type, noise_type = "ito", "diagonal"

    def __init__(self, nets: Networks, times: Tensor, context: Tensor) -> None:
        super().__init__()
        self.nets, self.times, self.context = nets, times, context

    def f(self, t: Tensor, z: Tensor) -> Tensor:
        i = min(int(torch.searchsorted(self.times, t, right=True)), len(self.times) - 1)
        return self.nets.posterior(torch.cat([z, self.context[i]], -1))

    def h(self, t: Tensor, z: Tensor) -> Tensor:
        return self.nets.prior(z)

    def g(self, t: Tensor, z: Tensor) -> Tensor:
        return self.nets.diffusion(z).sigmoid()


def training_step(size: Size) -> Callable[[], float]:
    nets, times, values, _ = make(size)
    times, optimiser = times.float(), torch.optim.Adam(nets.parameters(), 1e-3)

    def step() -> float:
        hidden = nets.gru(values.flip(1))[0].flip(1).repeat_interleave(size.particles, 0)
        loc, log_scale = nets.start(hidden[:, 0]).chunk(2, -1)
        start = Normal(loc, log_scale.exp())
        first = start.rsample()
        latent = Latent(nets, times, nets.context(hidden).transpose(0, 1))
        z, divergence = torchsde.sdeint(latent, first, times, dt=DT, logqp=True, method="euler")
        mean = nets.decoder(z).unflatten(1, (size.series, size.particles))
        fit = Normal(mean, NOISE).log_prob(values.transpose(0, 1)[:, :, None]).sum((0, 3))
        ratio = (Normal(0.0, 1.0).log_prob(first) - start.log_prob(first)).sum(-1) - divergence.sum(
            0
        )
        loss = -((fit + ratio.view(fit.shape)).logsumexp(1) - math.log(size.particles)).sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step
