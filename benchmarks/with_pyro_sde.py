"""The benchmark's training step in pyro-sde, through ``pyro.infer.SVI``."""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from problem import DT, NOISE, Size, make

import pyro_sde as sde
from pyro_sde.inference import BackwardGRU, Objective, RenyiELBO


def training_step(
    size: Size, objective: Objective | None = None, adam: Callable | None = None
) -> Callable[[], float]:
    nets, times, values, lengths = make(size)
    data = sde.TimeSeries(
        [times[:n] for n in lengths], [x[:n] for x, n in zip(values, lengths, strict=True)]
    )
    encoder = BackwardGRU(size.channels, size.encoder)
    weights = nets.gru.weight_ih_l0, nets.gru.bias_ih_l0, nets.gru.weight_hh_l0, nets.gru.bias_hh_l0
    encoder.read.weight, encoder.read.bias, encoder.recur.weight, encoder.recur.bias = weights
    generative = torch.nn.ModuleList([nets.prior, nets.diffusion, nets.decoder])
    recognition = torch.nn.ModuleList([encoder, nets.context, nets.start, nets.posterior])

    def model(data: sde.TimeSeries) -> None:
        pyro.module("model", generative)
        process = sde.SDE(
            drift=lambda t, z: nets.prior(z),
            diffusion=lambda t, z: nets.diffusion(z).sigmoid(),
            initial=dist.Normal(torch.zeros(size.state), 1.0).to_event(1),
        )
        with data.plate():
            z = sde.path("z", process, data, dt=DT)
            sde.observe("x", z, lambda t, z: dist.Normal(nets.decoder(z), NOISE), data)

    def guide(data: sde.TimeSeries) -> None:
        pyro.module("guide", recognition)
        hidden = encoder(data.values.nan_to_num(), data.observed)
        loc, log_scale = nets.start(hidden[:, 0]).chunk(2, -1)
        process = sde.SDE(
            drift=lambda t, z, context: nets.posterior(torch.cat([z, context], -1)),
            initial=dist.Normal(loc, log_scale.exp()).to_event(1),
        )
        context = sde.PerTime(nets.context(hidden), use="next")
        with data.plate():
            sde.path("z", process, data, dt=DT, inputs={"context": context})

    svi = pyro.infer.SVI(
        model,
        guide,
        (adam or pyro.optim.Adam)({"lr": 1e-3}),
        objective or RenyiELBO(0, size.particles),
    )
    return lambda: svi.step(data)
