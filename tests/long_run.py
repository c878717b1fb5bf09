"""A fit as a user's script would make it, for the tests that start, share and kill processes.

long_run.py OUT [STEP at which the last process is killed]
"""

import os
import signal
import sys

import pyro
import pyro.distributions as dist
import torch

import pyro_sde as sde
from pyro_sde.inference import FIVO, GRUGuide, ranks


def model(data):
    """With a parameter, a global site and a random effect."""
    noise = pyro.param("noise", torch.tensor(0.5), constraint=dist.constraints.positive)
    rate = pyro.sample("rate", dist.LogNormal(0.0, 0.3))
    with data.plate():
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        initial = dist.Normal(level[:, None], 1.0).to_event(1)
        process = sde.SDE(lambda t, z, level: rate * (level - z), 0.5, initial)
        z = sde.path("z", process, data, dt=0.5, inputs={"level": level})
        sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)


def series():
    """Seven, which two processes cannot share evenly; in batches of 3, the last has only one."""
    generator, lengths = torch.Generator().manual_seed(0), [5, 9, 3, 7, 4, 8, 6]
    values = [torch.randn(n, generator=generator, dtype=torch.float64) for n in lengths]
    return sde.TimeSeries([torch.arange(n) for n in lengths], values)


def gradients():
    torch.manual_seed(0)
    guide = GRUGuide(model)
    with pyro.get_param_store().scope(), ranks.together():
        loss = FIVO(4).loss_and_grads(model, guide, series())
        return loss, {
            name: x.grad
            for name, x in pyro.get_param_store().named_parameters()
            if x.grad is not None and x.grad.any()
        }


def fit(each_step=lambda step: 1.0, **options):
    objective = FIVO(4, beta=each_step)
    options = {"guide": GRUGuide, "batch_size": 3, "steps": 12, "method": "svi"} | options
    return sde.fit(model, series(), objective=objective, seed=0, progress=False, **options)


def main(out, fatal_step=-1):
    rank, last = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)) - 1

    def each_step(step):
        if step == int(fatal_step) and rank == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return 1.0

    torch.set_default_dtype(torch.float64)
    torch.save(gradients(), f"{out}.gradients{rank}")
    torch.manual_seed(rank)  # without a seed of its own, a fit must still be the same everywhere
    neural = sde.fit(sde.models.LatentSDE(latent_dim=1), series(), steps=2, progress=False)
    torch.save(neural.params, f"{out}.neural{rank}")
    fit(each_step, checkpoint=f"{out}.checkpoint", checkpoint_every=0).save(f"{out}.fit{rank}")


if __name__ == "__main__":
    main(*sys.argv[1:])
