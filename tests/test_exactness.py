"""Weights and bounds against exact answers."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    LATTICE,
    TIMES,
    Linear,
    assert_mean,
    bounds,
    copies,
    euler_kernel,
    euler_steps,
    gappy,
    quadrature,
)
from scipy import stats

import pyro_sde as sde
from pyro_sde.engine import scan
from pyro_sde.inference import FIVO, EnKO, GRUGuide, PriorGuide, RenyiELBO, linear_warmup
from pyro_sde.inference.joint import run_joint
from pyro_sde.inference.kalman import displacement, inflate
from pyro_sde.inference.loop import Noise, run_particles
from pyro_sde.inference.renyi import renyi_mean

pytestmark = pytest.mark.usefixtures("float64")

DIFFUSIONS = {
    "diagonal": np.diag([0.6, 0.5]),
    "full": np.array([[0.6, 0.0], [0.2, 0.5]]),
    "one noise": np.array([[0.3], [0.7]]),
    "three noises": np.array([[0.3, 0.4, 0.0], [0.7, 0.0, 0.2]]),
    "rank deficient": np.array([[0.3, 0.3], [0.5, 0.5]]),
    "one silent": np.diag([0.0, 0.7]),
}
UNBIASED = {
    "renyi": RenyiELBO(0, 8),
    "enko": EnKO(8),
    "enko rtps": EnKO(8, inflation="rtps", inflation_factor=0.5),
    "fivo": FIVO(8),
}


def steering(linear):
    """A hand-written guide that knows nothing of the data."""
    A, G = torch.tensor(linear.A), torch.tensor(linear.G)

    def guide(data):
        initial = dist.Normal(torch.zeros(2), 1.3).to_event(1)
        if linear.discrete:
            process = sde.Markov(
                lambda t, z: dist.MultivariateNormal(0.7 * z + 0.1, 0.33 * G @ G.T), initial
            )
        else:
            push = torch.ones(2, G.shape[1])
            process = sde.SDE(lambda t, z: z @ A.T + 0.5 * (z @ push + t).sin() @ G.T, G, initial)
        with data.plate():
            sde.path("z", process, data, dt=linear.dt)

    return guide


def scrambled(model, data):
    """A GRU guide with random weights."""
    guide = GRUGuide(model, hidden_size=4)
    guide(data)
    with torch.no_grad():
        for parameter in guide.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        for encoder in guide.encoders:  # wide enough for the weights to have a small variance
            encoder.first_error.mul_(2.5)
    return guide


def poor_guide(kind, linear, data):
    if kind == "steered":
        return steering(linear)
    return PriorGuide(linear.model) if kind == "prior" else scrambled(linear.model, data)


def assert_unbiased(objective, model, guide, data, log_evidence):
    found = bounds(objective, model, guide, copies(data, 50_000))
    assert_mean((found - log_evidence).exp(), 1, precision=0.015)
    assert found.mean() < log_evidence


@pytest.mark.parametrize("diffusion", DIFFUSIONS)
def test_girsanov_weights_average_to_one(diffusion):
    linear = Linear(G=DIFFUSIONS[diffusion])

    def run(path, proposal):
        return run_particles(path, proposal, Noise.draw(path, 200_000)).steps["log_ratio"].sum(0)[0]

    log_weights = run_joint(linear.model, steering(linear), run, gappy()).paths[0][1]
    assert log_weights.std() > 0.5
    assert_mean(log_weights.exp(), 1, precision=0.006)


@pytest.mark.parametrize("objective", UNBIASED)
@pytest.mark.parametrize("guide", ["steered", "prior", "gru"])
@pytest.mark.parametrize("process", ["diagonal", "one noise", "markov"])
def test_evidence_of_a_linear_model(objective, guide, process):
    # The weights' variance is finite only if the ensemble moves less than the noise of a gap does.
    G = 3 * DIFFUSIONS.get(process, Linear().G)
    linear = Linear(A=Linear().A - np.eye(2), G=G, noise=2.5, discrete=process == "markov")
    data = sde.TimeSeries(LATTICE if linear.discrete else TIMES, 4 * gappy().values)
    guide = poor_guide(guide, linear, data)
    assert_unbiased(UNBIASED[objective], linear.model, guide, data, linear.log_evidence(data))


@pytest.mark.parametrize("objective", UNBIASED)
def test_evidence_of_a_quadratic_emission(objective):
    def model(data):
        process = sde.SDE(
            lambda t, z: z.sin() - 2 * z, lambda t, z: 1.5 + 0.3 * z.sin(), dist.Normal(0.2, 1.0)
        )
        with data.plate():
            z = sde.path("z", process, data, dt=0.2)
            sde.observe("x", z, lambda t, z: dist.Normal(z**2, 3.0), data)

    grid, values = np.linspace(-8, 8, 1201), np.array([0.5, 4.4, 5.1, -2.0, 3.7])
    kernels = [
        [
            euler_kernel(grid, lambda z: np.sin(z) - 2 * z, lambda z: 1.5 + 0.3 * np.sin(z), h)
            for h in euler_steps(gap, 0.2)
        ]
        for gap in np.diff(TIMES, prepend=0)
    ]
    likelihoods = stats.norm.pdf(values[:, None], grid**2, 3.0)
    exact = quadrature(grid, stats.norm.pdf(grid, 0.2), kernels, likelihoods)
    data = sde.TimeSeries(TIMES, values)
    assert_unbiased(UNBIASED[objective], model, scrambled(model, data), data, exact)


@pytest.mark.filterwarnings("ignore:.*draws random numbers")
@pytest.mark.parametrize("objective", ["renyi", "enko"])
@pytest.mark.parametrize("guide", ["prior", "gru"])
@pytest.mark.parametrize("family", ["gamma", "log_normal"])
def test_evidence_of_a_positive_chain_with_counts(objective, guide, family):
    def transition(t, z):
        if family == "gamma":
            return dist.Gamma(8.0, 8.0 / (1 + 0.6 * z))
        return dist.LogNormal((1 + 0.6 * z).log(), 0.3)

    def model(data):
        with data.plate():
            z = sde.path("z", sde.Markov(transition, dist.Gamma(9.0, 4.0)), data)
            sde.observe("x", z, lambda t, z: dist.Poisson(z / 2), data)

    grid, counts = np.linspace(0.005, 20, 2000), np.array([1, 2, 0])
    centre = 1 + 0.6 * grid[:, None]
    kernel = (
        stats.gamma.pdf(grid, 8, scale=centre / 8)
        if family == "gamma"
        else stats.lognorm.pdf(grid, 0.3, scale=centre)
    )
    likelihoods = stats.poisson.pmf(counts[:, None], grid / 2)
    exact = quadrature(
        grid, stats.gamma.pdf(grid, 9, scale=0.25), [[], [kernel], [kernel] * 2], likelihoods
    )
    data = sde.TimeSeries([0, 1, 3], counts)
    guide = PriorGuide(model) if guide == "prior" else scrambled(model, data)
    assert_unbiased(UNBIASED[objective], model, guide, data, exact)


def test_a_partly_missing_multivariate_emission_is_marginalised():
    covariance = torch.tensor([[1.0, 0.6], [0.6, 2.0]])

    def model(data):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: 0 * z, None, torch.tensor([0.5, -1.0])), data)
            sde.observe("x", z, lambda t, z: dist.MultivariateNormal(z, covariance), data)

    data = gappy()
    exact = sum(
        stats.multivariate_normal(
            np.array([0.5, -1.0])[seen], covariance.numpy()[seen][:, seen]
        ).logpdf(x[seen])
        for x, seen in zip(data.values[0].numpy(), data.mask[0].numpy(), strict=True)
        if seen.any()
    )
    assert RenyiELBO().loss(model, PriorGuide(model), data) == pytest.approx(-exact)


@pytest.mark.parametrize("discrete", [False, True])
def test_stepwise_enko_is_the_ensemble_kalman_filter(discrete):
    """With the prior as guide and a linear model, a large ensemble's estimate is Kalman's."""
    linear = Linear(discrete=discrete)
    data = gappy(LATTICE)
    objective = EnKO(512, form="stepwise", inflation=None)
    found = bounds(objective, linear.model, PriorGuide(linear.model), copies(data, 20))
    assert_mean(found, linear.log_evidence(data), precision=0.03)


@pytest.mark.parametrize(("states", "channels", "size"), [(3, 2, 6), (2, 9, 6), (7, 9, 4)])
def test_each_space_gives_the_textbook_gain(states, channels, size):
    z, innovation = torch.randn(size, states), torch.randn(size, channels)
    predicted = z @ torch.randn(states, channels)
    joint = torch.cat([z, predicted], 1).T.cov()
    gain = joint[:states, states:] @ (joint[states:, states:] + torch.eye(channels)).inverse()

    def step(carry, x):
        return {"z": displacement(carry["z"], x["h"], x["v"], x["i"])}, {}

    inputs = {"h": predicted, "v": innovation, "i": torch.eye(size)}
    found, _ = scan(step, {"z": z[None]}, {k: x[None, None] for k, x in inputs.items()}, size)
    torch.testing.assert_close(found["z"][0], innovation @ gain.T)


def test_inflation():
    before, after = torch.randn(2, 6, 3)

    def step(carry, x):
        return carry, {m: inflate(x["before"], carry["z"], 6, m, 0.25) for m in ("rtpp", "rtps")}

    _, found = scan(step, {"z": after[None]}, {"before": before[None, None]}, 6)
    rtpp, rtps = found["rtpp"][0, 0], found["rtps"][0, 0]
    torch.testing.assert_close(
        rtpp, 0.75 * after + 0.25 * (before - before.mean(0) + after.mean(0))
    )
    torch.testing.assert_close(rtps.mean(0), after.mean(0))
    torch.testing.assert_close(rtps.std(0), 0.75 * after.std(0) + 0.25 * before.std(0))


def seeded_loss(objective, model, guide, data):
    torch.manual_seed(1)
    return objective.loss(model, guide, data)


@pytest.mark.parametrize("discrete", [False, True])
def test_the_ensemble_update_is_all_that_parts_enko_from_renyi(discrete):
    linear, data = Linear(discrete=discrete), gappy(LATTICE)
    guide = scrambled(linear.model, data)
    renyi, still, moved = (
        seeded_loss(objective, linear.model, guide, data)
        for objective in (RenyiELBO(0, 8), EnKO(8, gain_scale=0), EnKO(8))
    )
    assert still == pytest.approx(renyi)
    assert abs(moved - renyi) > 0.01


def test_without_noise_enko_is_renyi():
    def model(data):
        with data.plate():
            process = sde.SDE(lambda t, z: -z, 0, dist.Normal(torch.zeros(2), 1.0).to_event(1))
            sde.observe("x", sde.path("z", process, data), lambda t, z: dist.Normal(z, 1.0), data)

    guide = scrambled(model, gappy())
    assert seeded_loss(EnKO(8), model, guide, gappy()) == seeded_loss(
        RenyiELBO(0, 8), model, guide, gappy()
    )


@given(st.lists(st.floats(-300, 300), min_size=1, max_size=9), st.floats(0, 50), st.floats(0, 50))
def test_renyi_mean_falls_with_alpha(log_weights, first, second):
    log_weights = torch.tensor(log_weights, dtype=torch.float64)
    alphas = sorted([0, 1, first, second, math.inf])
    found = np.array([renyi_mean(log_weights, alpha) for alpha in alphas])
    assert np.all(np.diff(found) < 1e-9)
    assert found[0] == pytest.approx(log_weights.logsumexp(0) - math.log(len(log_weights)))
    assert found[-1] == log_weights.min()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bounds_are_ordered_in_alpha_and_continuous_at_one(dtype):
    torch.set_default_dtype(dtype)
    linear, data = Linear(), gappy()
    guide = PriorGuide(linear.model)

    def loss(alpha):
        return seeded_loss(RenyiELBO(alpha, 8), linear.model, guide, data)

    assert np.all(np.diff([loss(alpha) for alpha in (0, 0.5, 1, 2, 20, math.inf)]) > 0)
    assert loss(1 - 1e-7) == pytest.approx(loss(1), abs=1e-4)
    assert loss(1 + 1e-7) == pytest.approx(loss(1), abs=1e-4)
    assert loss(1e7) == pytest.approx(loss(math.inf), abs=1e-4)


def test_beta_tempers_only_the_ratio():
    linear, data = Linear(), gappy()

    def loss(beta, guide):
        return seeded_loss(RenyiELBO(1, 64, beta), linear.model, guide, data)

    assert loss(0.2, PriorGuide(linear.model)) == loss(1, PriorGuide(linear.model))
    guide = steering(linear)
    assert abs(loss(0, guide) - loss(1, guide)) > 0.1
    assert loss(0.25, guide) == pytest.approx(0.75 * loss(0, guide) + 0.25 * loss(1, guide))
    annealed, found = RenyiELBO(1, 64, linear_warmup(2)), []
    for _ in range(3):
        torch.manual_seed(1)
        found.append(annealed.loss_and_grads(linear.model, guide, data))
    assert found == pytest.approx([loss(0.5, guide), loss(1, guide), loss(1, guide)])


def everything_model(data):
    """Has a parameter in each place that one can be."""
    rate = pyro.sample("rate", dist.LogNormal(0.0, 0.3))
    sigma = pyro.param("sigma", torch.tensor([0.5, 0.7]), constraint=dist.constraints.positive)
    mix, noise = pyro.param("mix", torch.eye(2) + 0.1), pyro.param("noise", torch.tensor(0.8))
    initial = dist.Normal(pyro.param("start", torch.zeros(2)), 1.0).to_event(1)
    process = sde.SDE(
        lambda t, z, level: level - rate * (z @ mix).tanh(),
        lambda t, z: sigma * (1 + 0.1 * z.cos()),
        initial,
    )
    with data.plate():
        level = pyro.sample("level", dist.Normal(0.0, 0.3))
        z = sde.path("z", process, data, dt=0.3, inputs={"level": level})
        sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)


def three_series():
    times = [TIMES, TIMES[:3] + 5, TIMES[1:]]
    return sde.TimeSeries(times, [gappy().values[0, : len(t)] + i for i, t in enumerate(times)])


@pytest.mark.parametrize(
    "objective",
    [
        RenyiELBO(0, 4),
        RenyiELBO(0.5, 4),
        RenyiELBO(1, 4),
        RenyiELBO(math.inf, 4),
        EnKO(4),
        EnKO(4, "stepwise", "rtps"),
        FIVO(4),
    ],
    ids=repr,
)
def test_gradients_match_finite_differences(objective):
    data, store = three_series(), pyro.get_param_store()
    guide = scrambled(everything_model, data)
    if isinstance(objective, EnKO) and objective.form == "path":
        pyro.param("z_gain_scale", torch.tensor(0.6))
    torch.manual_seed(1)
    objective.loss_and_grads(everything_model, guide, data)
    assert len(store.keys()) > 15
    for name, parameter in store.named_parameters():
        direction, losses = torch.randn_like(parameter), []
        for move in (1e-6, -2e-6, 1e-6):
            parameter.data += move * direction
            losses.append(seeded_loss(objective, everything_model, guide, data))
        expected = (losses[0] - losses[1]) / 2e-6
        assert float((parameter.grad * direction).sum()) == pytest.approx(
            expected, rel=1e-4, abs=1e-6
        ), name


@pytest.mark.parametrize(
    "objective", [RenyiELBO(0.5, 4), EnKO(5), EnKO(4, "stepwise"), FIVO(5)], ids=repr
)
def test_compiled_objective_equals_eager(objective):
    data = three_series()
    guide = scrambled(everything_model, data)

    def evaluate():
        torch.manual_seed(1)
        loss = objective.differentiable_loss(everything_model, guide, data)
        leaves = [x for _, x in pyro.get_param_store().named_parameters()]
        return loss, torch.autograd.grad(loss, leaves)

    compiled = evaluate()
    with sde.eager():
        torch.testing.assert_close(compiled, evaluate())


@pytest.mark.parametrize("objective", [RenyiELBO(0, 4), RenyiELBO(2, 4), EnKO(4)], ids=repr)
def test_minibatch_losses_average_to_the_full_loss(objective):
    data = three_series()[torch.arange(3).repeat_interleave(1500)]
    guide = scrambled(everything_model, data)
    differences = []
    for seed in range(30):
        losses = []
        for batch in (data, *data.minibatches(1500)):
            torch.manual_seed(seed)  # the same global site for all
            losses.append(objective.loss(everything_model, guide, batch))
        differences.append(np.mean(losses[1:]) / losses[0])
    assert_mean(differences, 1, precision=0.003)


def test_a_minibatch_is_scaled_after_the_reduction_over_particles():
    linear, data = Linear(), three_series()
    guide = PriorGuide(linear.model)
    alone, scaled = (
        seeded_loss(RenyiELBO(0, 8), linear.model, guide, x) for x in (data[1], data.minibatch(1))
    )
    assert scaled == pytest.approx(3 * alone)
