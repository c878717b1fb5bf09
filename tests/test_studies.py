"""Events, covariates, censoring, exact values and positive states, against exact answers."""

from dataclasses import dataclass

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
    VALUES,
    Linear,
    assert_mean,
    bounds,
    copies,
    euler_kernel,
    euler_steps,
    quadrature,
)
from scipy import stats

import pyro_sde as sde
from pyro_sde.censoring import log_beyond
from pyro_sde.inference import (
    FIVO,
    PSVO,
    EnKO,
    GRUGuide,
    LinearizedGuide,
    PriorGuide,
    RenyiELBO,
    TorchsdeELBO,
)

NAN = np.nan
START = dist.Normal(torch.zeros(1), 1.0).to_event(1)
OBJECTIVES = [RenyiELBO(0, 16), EnKO(16, gain_scale=0.2), FIVO(16), PSVO(16)]
pytestmark = pytest.mark.usefixtures("float64")


def untrained(model, data, **options):
    return sde.fit(model, data, steps=1, seed=0, progress=False, **options)


def assert_unbiased(objective, model, guide, data, log_evidence):
    estimates = bounds(objective, model, guide, copies(data, 3000))
    assert_mean((estimates - log_evidence).exp(), 1, precision=0.06)


# One scalar model with all that a study may have: a dose, a covariate, and four kinds of channel.
STUDY_TIMES, TEMPERATURE = [0.0, 0.5, 0.75, 1.25], [0.5, -0.5, -0.5, 1.0]
STUDY = np.array([[0.4, 1, NAN, 1], [0.1, NAN, 0.6, 0], [NAN] * 4, [1.5, 3, 2.5, 1]])


def study(data):
    rate = pyro.param("rate", torch.tensor(0.6))
    process = sde.SDE(lambda t, z, heat: heat - rate * z, 0.7, START)
    with data.plate():
        z = sde.path(
            "z", process, data, dt=0.25, inputs=data.covariates, jump=lambda t, z, dose: z + dose
        )
        sde.observe("a", z, lambda t, z, gain: dist.Normal(gain * z, 0.8), data, channels=0)
        sde.observe("b", z, lambda t, z: dist.Poisson((z / 2).exp()), data, channels=1)
        sde.observe("c", z, lambda t, z: dist.StudentT(3.0, z, 1.0), data, channels=2)
        sde.observe("d", z, lambda t, z: dist.Bernoulli(logits=z), data, channels=3)


def study_data():
    sides = np.zeros((1, 4, 4))
    sides[0, 1, 0], sides[0, 3, 1], sides[0, 3, 2] = -1, -1, 1
    covariates = {"gain": [1.2], "heat": sde.PerTime(np.array([TEMPERATURE]))}
    data = sde.TimeSeries(STUDY_TIMES, STUDY[None], covariates=covariates, censoring=sides)
    return data.with_events("dose", [0.5, 0.75], [0.4, 0.6])


def study_evidence(rate=0.6):
    z = np.linspace(-7, 8, 600)
    on, mean = 1 / (1 + np.exp(-z)), np.exp(z / 2)

    def kernel(heat, dose=0.0):
        start = z[:, None] + dose
        return stats.norm.pdf(z, start + (heat - rate * start) / 4, 0.35)

    kernels = [[], [kernel(0.5)] * 2, [kernel(-0.5, 0.4), kernel(-0.5, 0.6), kernel(-0.5)]]
    likelihoods = [
        stats.norm.pdf(0.4, 1.2 * z, 0.8) * stats.poisson.pmf(1, mean) * on,
        stats.norm.cdf(0.1, 1.2 * z, 0.8) * stats.t.pdf(0.6, 3, z) * (1 - on),
        stats.norm.pdf(1.5, 1.2 * z, 0.8) * stats.poisson.cdf(2, mean) * stats.t.sf(2.5, 3, z) * on,
    ]
    return quadrature(z, stats.norm.pdf(z), kernels, likelihoods)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=repr)
@pytest.mark.parametrize("guide", [LinearizedGuide, GRUGuide])
def test_a_whole_study_under_each_objective(objective, guide):
    made = guide(study)
    assert_unbiased(objective, study, made, study_data(), study_evidence())
    objective.loss_and_grads(study, made, copies(study_data(), 2000))
    slope = (study_evidence(0.61) - study_evidence(0.59)) / 0.02
    assert -pyro.param("rate").grad / 2000 == pytest.approx(slope, abs=0.15)


def test_a_whole_study_under_pyros_own_sites():
    data = copies(study_data(), 20_000)
    trace = pyro.poutine.trace(study).get_trace(data)
    trace.compute_log_prob()
    weights = sum(trace.nodes[name]["log_prob"] for name in "abcd").detach()
    assert_mean((weights - study_evidence()).exp(), 1, precision=0.03)


def test_the_linearized_guide_stays_exact_across_jumps():
    linear, kick = Linear(), np.array([2.0, -1.0])
    response, shifted = np.zeros(2), VALUES.copy()
    for i, gap in enumerate(np.diff(TIMES), 1):
        response = response + kick * (TIMES[i - 1] in (0.0, 0.5))
        for h in euler_steps(gap, linear.dt):
            response = response + linear.A @ response * h
        shifted[i] += linear.C @ response

    def model(data):
        A, G, C, move = map(torch.tensor, (linear.A, linear.G, linear.C, kick))
        process = sde.SDE(
            lambda t, z: z @ A.T, G, dist.Normal(torch.full((2,), 0.3), 1).to_event(1)
        )
        with data.plate():
            z = sde.path("z", process, data, dt=0.25, jump=lambda t, z, kick: z + kick * move)
            sde.observe("x", z, lambda t, z: dist.Normal(z @ C.T, 0.7), data)

    data = sde.TimeSeries(TIMES, shifted[None]).with_events("kick", [0.0, 0.5])
    found = bounds(RenyiELBO(1, 1), model, LinearizedGuide(model), copies(data, 5))
    np.testing.assert_allclose(found, linear.condition(TIMES, VALUES)[0], atol=1e-7)


def decay(data):
    process = sde.SDE(lambda t, z: -0.3 * z, None, torch.zeros(1))
    with data.plate():
        z = sde.path("z", process, data, dt=0.1, t0=0, jump=lambda t, z, dose: z + dose)
        sde.observe("x", z, lambda t, z: dist.Normal(z, 0.1), data)


@given(st.lists(st.integers(0, 40), max_size=5, unique=True), st.integers(0, 9))
def test_doses_add_up_on_or_off_the_observation_times(quarters, seed):
    doses, amounts = (
        np.array(quarters) / 4,
        np.random.default_rng(seed).uniform(1, 2, len(quarters)),
    )
    data = sde.TimeSeries.unobserved(np.arange(11.0)).with_events("dose", doses, amounts)
    since = data.times[0].numpy()[:, None] - doses
    states = pyro.poutine.trace(decay).get_trace(data).nodes["z"]["value"]
    np.testing.assert_allclose(
        states[0, :, 0], (np.exp(-0.3 * since) * (since > 0)) @ amounts, 1e-6
    )


def test_a_forecast_takes_planned_doses_and_one_at_the_last_row():
    data = sde.TimeSeries([1.0, 2.0], [0.7, 0.5]).with_events("dose", [0, 2, 5], [1, 2, 4])
    found = untrained(decay, data).forecast(data, [2.05, 5.0, 6.0], draws=1).z.squeeze()
    since = np.array([2.05, 5, 6])[:, None] - [0, 2, 5]
    np.testing.assert_allclose(found, (np.exp(-0.3 * since) * (since > 0)) @ [1, 2, 4], 1e-6)


def test_covariates_follow_their_series_into_subsets_and_other_data():
    def model(data):
        process = sde.SDE(lambda t, z, speed: speed, None, torch.zeros(1))
        with data.plate():
            z = sde.path("z", process, data, t0=0, inputs=data.covariates)
            sde.observe("x", z, lambda t, z, base: dist.Normal(base + z, 1e-6), data)

    def make(speeds, bases):
        covariates = {"speed": sde.PerTime(speeds), "base": bases}
        return sde.TimeSeries([0, 1, 3], np.ones((len(bases), 3, 1)), covariates=covariates)

    still = sde.TimeSeries([0, 1], [1.0, 1.0], covariates={"speed": [1], "base": [0]})
    fit = untrained(model, still)  # so that only the other data's speed changes
    other = make([[1, 2, 3], [5, NAN, -1]], [10, 20])
    found = fit.forecast(other[[1, 0]], [2.0, 4.0], draws=1).x.squeeze()
    np.testing.assert_allclose(found, [[30, 34], [13, 18]], atol=1e-4)
    with pytest.raises(ValueError, match=r"lacks the covariates \['base', 'speed'\]"):
        fit.simulate([0, 1])


def test_nothing_that_the_data_hold_is_ignored_in_silence():
    plain = sde.TimeSeries([0, 1], np.ones((1, 2, 2)), covariates={"age": [3]})
    assert "covariates ['age']" in untrained(Linear().model, plain).notes[1]
    with pytest.raises(ValueError, match="never jumps"):
        untrained(Linear().model, plain.with_events("dose", [0.5]))
    data = sde.TimeSeries([1, 2], [0.7, 0.5])
    with pytest.raises(ValueError, match="jump must take an event"):
        decay(data)
    with pytest.raises(ValueError, match="before t0"):
        decay(data.with_events("dose", [-1]))
    with pytest.raises(ValueError, match="twice at time 1"):
        data.with_events("dose", [1]).with_events("dose", [1])
    with pytest.raises(ValueError, match="data has the events"):
        untrained(decay, data.with_events("dose", [0])).smooth(data)
    with pytest.raises(ValueError, match="cannot jump"):
        TorchsdeELBO().loss(study, PriorGuide(study), study_data())


ONE = torch.ones((), dtype=torch.float64)


@pytest.mark.parametrize(
    ("ours", "theirs", "limits"),
    [
        (dist.Normal(ONE, 2), stats.norm(1, 2), [-200, -15.1, -14.9, 0, 3, 40]),
        (dist.LogNormal(ONE, 0.5), stats.lognorm(0.5, 0, np.e), [1e-4, 1, 50]),
        (dist.StudentT(ONE, 1, 2), stats.t(1, 1, 2), [-1e4, -3, 1, 2, 90]),
        (dist.StudentT(2.5 * ONE, 1, 2), stats.t(2.5, 1, 2), [-1e4, -3, 1, 2, 90]),
        (dist.StudentT(80 * ONE, 1, 2), stats.t(80, 1, 2), [-60, -3, 1, 2, 20]),
        (dist.Laplace(ONE, 2), stats.laplace(1, 2), [-9, 0, 7]),
        (dist.Weibull(2 * ONE, 1.5), stats.weibull_min(1.5, 0, 2), [0.1, 2, 5]),
        (dist.Poisson(4 * ONE), stats.poisson(4), [1, 5, 9]),
    ],
)
def test_tail_probabilities(ours, theirs, limits):
    at, strict = torch.tensor(limits, dtype=ONE.dtype), isinstance(ours, dist.Poisson)
    below, above = (log_beyond(ours, at, side * torch.ones_like(at), 9) for side in (-1, 1))
    np.testing.assert_allclose(below, theirs.logcdf(at - 1 * strict), atol=1e-4)
    np.testing.assert_allclose(above, theirs.logsf(at), atol=1e-4)


def test_a_censored_value_needs_a_tail_probability():
    def model(data):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: -z, 1.0, START), data)
            sde.observe("x", z, lambda t, z: dist.Beta(z.exp(), 1.0), data)

    with pytest.raises(ValueError, match="censored, but a Beta"):
        model(sde.TimeSeries([0, 1], [0.2, 0.1], censoring=[0, -1]))


@dataclass
class Exact(Linear):
    """Both coordinates are observed without noise, but seldom together."""

    noise: float = 0.0

    def __post_init__(self):
        self.C = np.eye(2)

    def model(self, data):
        A, G = torch.tensor(self.A), torch.tensor(self.G)
        initial = dist.Normal(torch.full((2,), self.start), 1.0).to_event(1)
        process = sde.SDE(lambda t, z: z @ A.T, G if G[1, 0] else G.diag(), initial)
        if self.discrete:
            process = sde.Markov(
                lambda t, z: dist.MultivariateNormal(z + z @ A.T / 4, G @ G.T / 4), initial
            )
        with data.plate():
            z = sde.path("z", process, data, dt=self.dt)
            sde.observe("x", z, lambda t, z: dist.Delta(z), data)


EXACT = np.array([[0.9, NAN], [NAN, 0.1], [NAN, NAN], [0.3, -0.2], [0.1, NAN]])
KINDS = {
    "matrix": Exact(),
    "diagonal": Exact(G=np.diag([0.6, 0.5])),
    "markov": Exact(discrete=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_exact_values_give_the_exact_evidence_and_smoother(kind):
    model, data = KINDS[kind].model, sde.TimeSeries(LATTICE, EXACT[None])
    evidence, mean, covariance = KINDS[kind].condition(LATTICE, EXACT)
    found = bounds(RenyiELBO(1, 1), model, LinearizedGuide(model), copies(data, 5))
    np.testing.assert_allclose(found, evidence, atol=1e-5)
    fit = untrained(model, data)
    draws = fit.smooth(data, draws=2000).z[:, 0].to_numpy()
    assert_mean(draws, mean, precision=0.03)
    spread = np.sqrt(covariance.diagonal().clip(0)).reshape(-1, 2)
    np.testing.assert_allclose(draws.std(0), spread, rtol=0.07, atol=1e-6)
    filtered = KINDS[kind].condition(LATTICE[:2], EXACT[:2])[1][1]
    np.testing.assert_allclose(
        fit.filter(data, draws=2000).z[:, 0, 1].mean("draw"), filtered, 0, 0.08
    )


@pytest.mark.parametrize("objective", OBJECTIVES[:3], ids=repr)
@pytest.mark.parametrize("guide", [PriorGuide, GRUGuide])
def test_exact_values_under_each_objective(objective, guide):
    exact, data = KINDS["matrix"], sde.TimeSeries(TIMES, EXACT[None])
    evidence = exact.condition(TIMES, EXACT)[0]
    assert_unbiased(objective, exact.model, guide(exact.model), data, evidence)


@pytest.mark.parametrize(
    ("emission", "diffusion", "times", "objective", "message"),
    [
        (lambda t, z: dist.Delta(2 * z), 1.0, [0, 1], FIVO(), "must be of coordinates"),
        (lambda t, z: dist.Delta(z), None, [0, 1], FIVO(), "needs noise of its own"),
        (lambda t, z: dist.Delta(z), 1.0, [1, 1], FIVO(), "another one too"),
        (lambda t, z: dist.Delta(z), 1.0, [0, 1], PSVO(), "PSVO needs measurement noise"),
    ],
)
def test_exact_values_that_cannot_be_hit(emission, diffusion, times, objective, message):
    def model(data):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: -z, diffusion, START), data)
            sde.observe("x", z, emission, data)

    with pytest.raises(ValueError, match=message):
        objective.loss(model, PriorGuide(model), sde.TimeSeries(times, [0.3, 0.4]))


def square_root(sigma, initial, dt, emission=lambda t, z: dist.LogNormal(z.log(), 0.5)):
    def model(data):
        process = sde.SDE(lambda t, z: 1 - z, lambda t, z: sigma * z.sqrt(), initial, positive=True)
        with data.plate():
            z = sde.path("z", process, data, dt=dt)
            sde.observe("x", z, emission, data)

    return model


def test_a_positive_state_has_the_right_moments_even_where_it_nears_zero():
    model = square_root(2.0, torch.tensor([0.2]), 0.005)
    data = sde.TimeSeries.unobserved([0, 1], series=20_000)
    z, kept = pyro.poutine.trace(model).get_trace(data).nodes["z"]["value"][:, 1, 0], np.exp(-1)
    assert (z > 0).all() and (z < 1e-3).any()
    mean = 1 - 0.8 * kept
    assert_mean(z, mean, precision=0.01)
    assert_mean((z - mean) ** 2, 4 * (0.2 * kept * (1 - kept) + (1 - kept) ** 2 / 2), 0.05)


@pytest.mark.parametrize("objective", OBJECTIVES, ids=repr)
@pytest.mark.parametrize("guide", [LinearizedGuide, GRUGuide])
def test_a_positive_state_under_each_objective(objective, guide):
    z, values = np.exp(np.linspace(-5, 3, 800)), [0.8, 1.4, 0.6]
    mean = z[:, None] + (1 - z[:, None]) / 4
    variance = np.log1p(0.36 * z[:, None] / 4 / mean**2)
    kernel = stats.lognorm.pdf(z, variance**0.5, 0, mean * np.exp(-variance / 2))
    likelihoods = [stats.lognorm.pdf(x, 0.5, 0, z) for x in values]
    evidence = quadrature(z, stats.lognorm.pdf(z, 0.5), [[], *[[kernel] * 2] * 2], likelihoods)
    model = square_root(0.6, dist.LogNormal(torch.zeros(1), 0.5).to_event(1), 0.25)
    assert_unbiased(objective, model, guide(model), sde.TimeSeries([0, 0.5, 1], values), evidence)


def test_exact_values_of_a_positive_state_near_the_true_transition_density():
    start = dist.Gamma(torch.full((1,), 3.0), 2.0).to_event(1)
    model = square_root(0.6, start, 0.01, lambda t, z: dist.Delta(z))
    scale = 0.36 * (1 - np.exp(-0.5)) / 4
    evidence = stats.ncx2.logpdf(1.3, 4 / 0.36, 0.8 * np.exp(-0.5) / scale, scale=scale)
    evidence += stats.gamma.logpdf(0.8, 3, scale=0.5)
    data = copies(sde.TimeSeries([0, 0.5], [0.8, 1.3]), 200)
    found = bounds(FIVO(), model, LinearizedGuide(model), data).exp().mean().log()
    assert found == pytest.approx(evidence, abs=0.03)
    with pytest.raises(ValueError, match="-1 at time 0.5, which its process cannot reach"):
        FIVO().loss(model, PriorGuide(model), sde.TimeSeries([0, 0.5], [0.8, -1]))
    with pytest.raises(ValueError, match="allows negative states"):
        square_root(0.6, START, 0.1)(data)


def test_the_midpoint_step_is_of_weak_order_two():
    """On a double well, against Euler's chain extrapolated to a step of zero."""
    z = np.linspace(-3, 3, 1201)

    def euler(dt):
        kernel = euler_kernel(z, lambda z: z - z**3, lambda z: 0.8, dt) * (z[1] - z[0])
        return (np.linalg.matrix_power(kernel, round(1 / dt)) @ z**2)[800]

    def midpoint(dt):
        def model(data):
            process = sde.SDE(lambda t, z: z - z**3, 0.8, torch.ones(1), "midpoint")
            with data.plate():
                return sde.path("z", process, data, dt=dt)

        path = model(sde.TimeSeries.unobserved([0, 1]))
        step = {k: x[1, 0].expand(len(z), -1) for k, x in path.inputs.items()}
        law = path.dynamics.law(torch.tensor(z)[:, None], step)
        kernel = stats.norm.pdf(z, law.mean, law.factor.abs()) * (z[1] - z[0])
        return (np.linalg.matrix_power(kernel, round(1 / dt)) @ z**2)[800]

    exact = 2 * euler(1 / 2048) - euler(1 / 1024)
    errors = np.abs([midpoint(dt) - exact for dt in (1 / 16, 1 / 32, 1 / 64)])
    np.testing.assert_allclose(errors[:-1] / errors[1:], 4, rtol=0.2)
    assert errors[0] < abs(euler(1 / 16) - exact) / 3
