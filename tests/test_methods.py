"""``LinearizedGuide``, PSVO, and the other ways to a gradient."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import LATTICE, Linear, assert_mean, bounds, copies, euler_kernel, gappy, quadrature
from scipy import stats
from test_exactness import DIFFUSIONS, everything_model, scrambled, steering, three_series

import pyro_sde as sde
from pyro_sde.inference import (
    FIVO,
    PSVO,
    LinearizedGuide,
    PriorGuide,
    RenyiELBO,
    TorchsdeELBO,
)
from pyro_sde.inference.joint import run_joint
from pyro_sde.inference.loop import Noise, run_particles

pytestmark = pytest.mark.usefixtures("float64")


def log_weights(model, guide, data, particles=50):
    def run(path, proposal):
        return run_particles(path, proposal, Noise.draw(path, particles)).log_weights().sum(0)

    with torch.no_grad():
        return run_joint(model, guide, run, data).paths[0][1]


@pytest.mark.parametrize("process", [*DIFFUSIONS, "markov", "zero"])
def test_linearized_guide_is_exact_on_linear_models(process):
    G = np.zeros((2, 2)) if process == "zero" else DIFFUSIONS.get(process, Linear().G)
    linear = Linear(G=G, C=np.array([[1.0, 0], [2, 0]]), noise=0.05, discrete=process == "markov")
    data = gappy(LATTICE) if linear.discrete else three_series()
    found = log_weights(linear.model, LinearizedGuide(linear.model), data)
    exact = torch.tensor([linear.log_evidence(data[i]) for i in range(len(data))])
    torch.testing.assert_close(found, exact[:, None].expand(found.shape), rtol=1e-8, atol=1e-7)


def test_linearized_guide_gives_the_exact_gradient_without_noise():
    def model(data):
        sigma, rate = pyro.param("sigma", torch.tensor(0.8)), pyro.param("rate", torch.tensor(0.5))
        process = sde.SDE(
            lambda t, z: -rate * z, sigma, dist.Normal(torch.full((2,), 0.3), 1.0).to_event(1)
        )
        with data.plate():
            sde.observe(
                "x", sde.path("z", process, data, dt=0.25), lambda t, z: dist.Normal(z, 0.7), data
            )

    def exact(sigma, rate):
        return Linear(A=-rate * np.eye(2), G=sigma * np.eye(2), C=np.eye(2)).log_evidence(gappy())

    FIVO(4).loss_and_grads(model, LinearizedGuide(model), gappy())
    expected = [
        exact(0.8 - 1e-5, 0.5) - exact(0.8 + 1e-5, 0.5),
        exact(0.8, 0.5 - 1e-5) - exact(0.8, 0.5 + 1e-5),
    ]
    found = [float(pyro.param(name).grad) for name in ("sigma", "rate")]
    assert found == pytest.approx(np.array(expected) / 2e-5, rel=1e-6)


EMISSIONS = {
    "poisson": lambda t, z: dist.Poisson((2 + z).exp()),
    "volatility": lambda t, z: dist.Normal(0.0, z.exp()),
    "student": lambda t, z: dist.StudentT(4.0, z, 0.1),
    "laplace": lambda t, z: dist.Laplace(z, 0.1),
    "binary": lambda t, z: dist.Bernoulli(logits=3 * z),
}


@pytest.mark.parametrize("name", EMISSIONS)
def test_linearized_guide_on_a_nonlinear_model(name):
    def model(data):
        with data.plate():
            process = sde.SDE(lambda t, z: z.sin() - 1.5 * z, 0.7, dist.Normal(0.0, 1.0))
            return sde.observe("x", sde.path("z", process, data, dt=0.25), EMISSIONS[name], data)

    times = torch.arange(20) / 2
    data = sde.TimeSeries(times, model(sde.TimeSeries.unobserved(times)))
    grid = np.linspace(-6, 6, 2401)
    kernel = euler_kernel(grid, lambda z: np.sin(z) - 1.5 * z, lambda z: 0.7, 0.25)
    likelihoods = EMISSIONS[name](0, torch.tensor(grid)).log_prob(data.values[0]).exp().numpy()
    exact = quadrature(grid, stats.norm.pdf(grid), [[]] + [[kernel] * 2] * 19, likelihoods)
    found, prior = (
        bounds(FIVO(16), model, guide(model), copies(data, 2000)) - exact
        for guide in (LinearizedGuide, PriorGuide)
    )
    assert_mean(found.exp(), 1, precision=0.08)
    assert found.std() < 0.8 * prior.std()


@pytest.mark.parametrize("guide", [PriorGuide, LinearizedGuide])
@pytest.mark.parametrize("process", ["diagonal", "rectangular", "markov"])
def test_psvo_is_unbiased(guide, process):
    G = np.array([[1.0, 0, 0.5], [0, 1, 0.5]]) if process == "rectangular" else np.diag([1.2, 1])
    linear = Linear(G=G, discrete=process == "markov")
    series = gappy(LATTICE)[[0, 0, 0]] if linear.discrete else three_series()
    data = series[torch.arange(3).repeat(2000 if guide is PriorGuide else 700)]
    exact = torch.tensor([linear.log_evidence(series[i]) for i in range(3)])
    found = bounds(
        PSVO(96 if guide is PriorGuide else 16, 2), linear.model, guide(linear.model), data
    ).view(-1, 3)
    assert_mean((found - exact).exp(), 1, precision=0.03)


@pytest.mark.parametrize(
    "initial", [torch.ones(1), dist.LogNormal(0.0, 0.3)], ids=["known", "positive"]
)
@pytest.mark.parametrize("discrete", [False, True])
def test_psvo_agrees_with_importance_sampling_from_a_later_start(initial, discrete):
    def model(data):
        process = sde.SDE(lambda t, z: 1 - z * z.cos(), 0.6, initial)
        if discrete:
            process = sde.Markov(lambda t, z: dist.Gamma(9.0, 9.0 / z.sqrt()), initial)
        with data.plate():
            z = sde.path("z", process, data, dt=0.5, t0=-1)
            sde.observe("x", z, lambda t, z: dist.Normal(z, 0.5), data)

    data = sde.TimeSeries([0, 0.5, 0.5, 1], [1.5, 1.0, 1.4, 2.0])
    guide = LinearizedGuide(model)
    exact = -RenyiELBO(0, 200_000).loss(model, guide, data)
    assert_mean((bounds(PSVO(), model, guide, copies(data, 2000)) - exact).exp(), 1, precision=0.02)


def gradient(objective, model, guide, data, seed):
    torch.manual_seed(seed)
    loss = objective.differentiable_loss(model, guide, data)
    leaves = [x for _, x in sorted(pyro.get_param_store().named_parameters())]
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, leaves, materialize_grads=True)]
    )


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
def test_doubly_reparameterised_gradient_has_the_same_mean_and_less_noise(alpha):
    linear, data = Linear(), copies(gappy(), 600)
    guide = scrambled(linear.model, data)
    plain, doubly = (
        torch.stack(
            [
                gradient(RenyiELBO(alpha, 8, gradient=kind), linear.model, guide, data, seed)
                for seed in range(80)
            ]
        )
        for kind in ("backprop", "dreg")
    )
    assert not torch.allclose(plain, doubly)
    size = float(plain.mean(0).abs().max())
    assert_mean((doubly - plain) / size, 0, precision=0.03)
    assert alpha > 0 or doubly.var(0).sum() < 0.3 * plain.var(0).sum()


def test_forward_sensitivities_equal_backpropagation():
    data = three_series()
    guide = scrambled(everything_model, data)
    found = [
        gradient(RenyiELBO(0.5, 3, gradient=kind), everything_model, guide, data, 0)
        for kind in ("forward", "backprop")
    ]
    torch.testing.assert_close(*found)


def drift_pair(dt):
    def process(name):
        rate = pyro.param(name, torch.tensor(0.8 if name == "model" else 1.3))
        sigma = pyro.param("sigma", torch.tensor(0.5))
        level = sigma * rate  # a captured tensor made from two others
        initial = dist.Normal(pyro.param(f"{name} start", torch.ones(2)), 0.3).to_event(1)
        return sde.SDE(
            lambda t, z: level * t.cos() - rate * z,
            lambda t, z: sigma * (1 + 0.3 * z.sin()),
            initial,
        )

    def model(data):
        with data.plate():
            sde.observe(
                "x",
                sde.path("z", process("model"), data, dt=dt),
                lambda t, z: dist.Normal(z, 1.0),
                data,
            )

    def guide(data):
        with data.plate():
            sde.path("z", process("guide"), data, dt=dt)

    return model, guide


def test_the_adjoint_agrees_with_backpropagation():
    model, guide = drift_pair(0.02)
    data = three_series()
    direct, adjoint = (
        gradient(TorchsdeELBO("milstein", x, 50), model, guide, data, 0) for x in (False, True)
    )
    torch.testing.assert_close(adjoint, direct, rtol=0.04, atol=0.1)
    ours = torch.stack(
        [gradient(RenyiELBO(1, 2000), model, guide, data, seed) for seed in range(20)]
    )
    theirs = gradient(TorchsdeELBO("euler", True, 2000), model, guide, data, 0)
    assert ((theirs - ours.mean(0)).abs() < 4 * ours.std(0) + 0.03 * theirs.abs()).all()


@pytest.mark.parametrize(
    "options",
    [{"method": "srk"}, {"method": "milstein", "adaptive": True, "rtol": 1e-2, "atol": 1e-2}],
)
def test_torchsde_solvers_reach_the_limit_in_long_steps(options):
    def elbo(objective, dt):
        return bounds(objective, *drift_pair(dt), copies(gappy(), 50))

    limit, euler = (float(elbo(RenyiELBO(1, 300), dt).mean()) for dt in (0.004, 0.4))
    found = elbo(TorchsdeELBO(num_particles=100, **options), 0.4)
    assert abs(float(found.mean()) - limit) < 5 * found.std() / 50**0.5 + 0.15 * abs(euler - limit)


def test_torchsde_takes_a_matrix_diffusion_with_euler_only():
    linear, data = Linear(dt=0.1), copies(gappy(LATTICE), 50)
    guide = steering(linear)
    exact = float(bounds(RenyiELBO(1, 4000), linear.model, guide, data).mean())
    assert_mean(bounds(TorchsdeELBO(num_particles=100), linear.model, guide, data), exact, 0.15)
    with pytest.raises(ValueError, match="needs a diagonal diffusion"):
        TorchsdeELBO("srk").loss(linear.model, guide, data)


@pytest.mark.parametrize("noise_type", ["diagonal", "scalar", "general"])
@pytest.mark.parametrize("sde_type", ["ito", "stratonovich"])
def test_a_torchsde_object_is_a_process(noise_type, sde_type):
    class Growth(torch.nn.Module):
        def f(self, t, y):
            return y * torch.stack([t, t])

        def g(self, t, y):
            weights = {"diagonal": 0.5, "scalar": [0.5], "general": [0.3, 0.4]}[noise_type]
            return (y if noise_type == "diagonal" else y[..., None]) * torch.tensor(weights)

    equation, data = Growth(), sde.TimeSeries.unobserved([0, 1], series=5000)
    equation.noise_type, equation.sde_type = noise_type, sde_type
    with data.plate():
        z = sde.path("z", sde.SDE.from_torchsde(equation, torch.ones(2)), data, dt=0.004).states
    assert_mean(z[:, 1].log(), 0.5 - 0.125 * (sde_type == "ito"), precision=0.01)
