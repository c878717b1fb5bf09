"""``fit`` and its queries, against exact answers."""

import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import LATTICE, TIMES, VALUES, Linear, assert_mean, gappy
from scipy import optimize, stats
from test_exactness import everything_model, three_series
from test_invariance import quick_fit, waves

import pyro_sde as sde
from pyro_sde.inference import EnKO, GRUGuide, LinearizedGuide, PriorGuide
from pyro_sde.models import LatentSDE


def assert_gaussian(draws, mean, covariance):
    draws = draws.to_numpy().reshape(len(draws), -1)
    assert_mean(draws, mean.reshape(-1), precision=0.03)
    centred = draws - mean.reshape(-1)
    assert_mean(centred[:, :, None] * centred[:, None], covariance, precision=0.05)


def with_rows(times, values, extra):
    """The data with empty rows at ``extra``, and which entries of the states are theirs."""
    merged = np.concatenate([times, extra])
    order = merged.argsort()
    rows = np.concatenate([values, np.full((len(extra), 2), np.nan)])[order]
    return merged[order], rows, np.repeat(order >= len(times), 2)


@pytest.mark.parametrize("guide", [PriorGuide, GRUGuide, LinearizedGuide])
@pytest.mark.parametrize("discrete", [False, True])
def test_smooth_and_evidence_match_kalman(guide, discrete):
    linear, times = Linear(discrete=discrete, noise=0.4), LATTICE if discrete else TIMES
    data = gappy(times)
    fit = quick_fit(linear.model, data, guide=guide, steps=60)
    log_evidence, mean, covariance = linear.condition(times, VALUES)
    assert_gaussian(fit.smooth(data, draws=2000, particles=256).z, mean, covariance)
    estimates = [fit.log_evidence(data, draws=8, seed=seed) for seed in range(30)]
    assert_mean(np.exp(np.array(estimates) - log_evidence), 1, precision=0.04)


def test_forecast_matches_kalman():
    linear, future = Linear(), np.array([1.55, 2.3, 4.05])
    fit = quick_fit(linear.model, gappy(), guide=PriorGuide)
    times, values, asked = with_rows(TIMES[:4], VALUES[:4], future)
    _, mean, covariance = linear.condition(times, values)
    found = fit.forecast(gappy(), future, draws=3000, particles=64)
    assert found.z.dims == ("draw", "series", "time", "state")
    assert found.time.to_numpy().tolist() == future.tolist()
    assert_gaussian(found.z, mean.reshape(-1)[asked], covariance[asked][:, asked])
    assert_mean((found.x - found.z.to_numpy() @ linear.C.T).to_numpy() ** 2, linear.noise**2, 0.02)


@pytest.mark.parametrize("discrete", [False, True])
def test_filter_matches_kalman(discrete):
    linear = Linear(discrete=discrete, noise=0.05)  # far too sharp for a bootstrap filter
    times, values, _ = with_rows(LATTICE, VALUES, np.array([1.5, 2.5]))
    fit = quick_fit(linear.model, gappy(LATTICE))
    found = torch.tensor(
        np.array([fit.filter(gappy(LATTICE), times, draws=100, seed=i).z[:, 0] for i in range(30)])
    )
    for i in range(len(times)):
        _, mean, covariance = linear.condition(times[: i + 1], values[: i + 1])
        white = (found[:, :, i] - torch.tensor(mean[-1])) @ torch.tensor(
            np.linalg.cholesky(np.linalg.inv(covariance[-2:, -2:]))
        )
        assert_mean(white.mean(1), 0, precision=0.04)
        assert_mean(white.square().mean(1), 1, precision=0.06)


def test_filter_infers_random_effects_from_the_past_alone():
    data = sde.TimeSeries([0, 1, 2], np.array([[104.0, 106, 90], [99, 98, 110]])[..., None])
    fit = quick_fit(lambda data: hierarchy(data, torch.tensor(100.0)), data)
    found = fit.filter(data).z[..., 0]
    sums, precision = (data.values[..., 0].numpy() - 100).cumsum(1), np.arange(1, 4) + 1 / 25
    assert_mean(found, 100 + sums / precision, precision=0.1)


def test_times_inside_a_step_are_bridged():
    """For Brownian motion Euler is exact, so a single long step must give the exact answer."""
    linear, extra = Linear(A=np.zeros((2, 2)), dt=5.0), np.array([0.1, 0.8, 0.9, 1.25, 2.5, 3.0])
    fit = quick_fit(linear.model, gappy(), guide=PriorGuide)
    times, values, _ = with_rows(TIMES, VALUES, extra)
    _, mean, covariance = linear.condition(times, values)
    assert_gaussian(fit.smooth(gappy(), times, draws=3000, particles=64).z, mean, covariance)


def test_an_ode_is_solved_up_to_times_inside_a_step():
    def model(data):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: z * t.cos(), None, torch.ones(1)), data, dt=0.3)
            sde.observe("x", z, lambda t, z: dist.Normal(z + t, 1e-6), data)

    data, times = sde.TimeSeries([0], [1.0]), np.array([-1, 0.1, 0.75, 2.0])
    found = quick_fit(model, data, guide=PriorGuide).smooth(data, times, draws=2)
    expected = np.where(times < 0, np.nan, np.exp(np.sin(times)) + times)
    np.testing.assert_allclose(found.x[1, 0, :, 0], expected, rtol=1e-4)


def test_simulate_matches_the_prior():
    linear = Linear()
    found = quick_fit(linear.model, gappy(), guide=PriorGuide).simulate(TIMES + 3, draws=4000)
    assert_gaussian(found.z, *linear.states(TIMES))


def hierarchy(data, mean=None):
    """A constant level for each series, around a common mean: Gaussian, so all is known exactly."""
    mean = pyro.sample("mean", dist.Normal(100.0, 20.0), obs=mean)
    with data.plate():
        offset = pyro.sample("offset", dist.Normal(0.0, 5.0))
        level = pyro.deterministic("level", mean + offset)
        z = sde.path("z", sde.SDE(lambda t, z: 0 * z, None, level.reshape(-1, 1)), data)
        sde.observe("x", z, lambda t, z: dist.Normal(z, 1.0), data)


def test_global_sites_and_random_effects():
    values = np.array([[108.0, 110], [121, 119]])[..., None]
    data = sde.TimeSeries([0, 1], values, ids=["a", "b"])
    fit = quick_fit(hierarchy, data, steps=None)
    found = fit.smooth(data)
    assert found.offset.dims == found.level.dims == ("draw", "series")
    np.testing.assert_allclose(found.level.mean("draw"), [109.1, 119.9], atol=0.5)
    other = fit.smooth(sde.TimeSeries([0, 1], np.array([112.0, 114])))
    assert float(other.level.mean()) == pytest.approx(113, abs=0.5)
    simulated = fit.simulate([0, 1], series=3)
    assert float(simulated.offset.std()) == pytest.approx(5, abs=0.6)
    assert float(simulated["mean"].mean()) == pytest.approx(float(found["mean"].mean()), abs=0.3)


def test_evidence_integrates_over_global_sites():
    def model(data):
        level = pyro.sample("level", dist.Normal(torch.zeros(1), 3.0).to_event(1))
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: 0 * z, None, level), data)
            sde.observe("x", z, lambda t, z: dist.Normal(z, 1.0), data)

    data = sde.TimeSeries([0, 1], np.array([[1.0, 2], [4, 3]])[..., None])
    exact = stats.multivariate_normal(np.zeros(4), 9 + np.eye(4)).logpdf([1, 2, 4, 3])
    fit = quick_fit(model, data, steps=None)
    assert fit.log_evidence(data, draws=100) == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize("objective", [None, EnKO()], ids=repr)
def test_maximum_likelihood_does_not_shrink_the_diffusion(objective):
    """A guide that only shifted the drift would give a much smaller diffusion and larger noise."""

    def model(data):
        positive = dist.constraints.positive
        sigma = pyro.param("sigma", torch.tensor(30.0), constraint=positive)
        noise = pyro.param("noise", torch.tensor(30.0), constraint=positive)
        with data.plate():
            z = sde.path(
                "z", sde.SDE(lambda t, z: 0 * z, sigma, dist.Normal(1000.0, 500.0)), data, dt=0.5
            )
            sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)

    rng = np.random.default_rng(0)
    values = 1000 + rng.normal(0, 100, (8, 40, 1)).cumsum(1) + rng.normal(0, 60, (8, 40, 1))

    def minus_log_likelihood(log_scales):
        sigma, noise = np.exp(log_scales)
        covariance = (
            500**2 + sigma**2 * np.minimum.outer(*[np.arange(40)] * 2) + noise**2 * np.eye(40)
        )
        return (
            -stats.multivariate_normal(np.full(40, 1000), covariance).logpdf(values[..., 0]).sum()
        )

    exact = np.exp(optimize.minimize(minus_log_likelihood, [4, 4]).x)
    found = quick_fit(
        model,
        sde.TimeSeries(np.arange(40), values),
        guide=GRUGuide,
        objective=objective,
        steps=1000,
    ).params
    np.testing.assert_allclose([found["sigma"], found["noise"]], exact, rtol=0.04)


def test_ragged_results_and_arviz():
    data = three_series()
    fit = quick_fit(everything_model, data)
    found = fit.smooth(data, draws=4)
    assert np.array_equal(found.x.notnull().all(["draw", "channel"]), data.listed)
    np.testing.assert_array_equal(found.times[1], [5, 5.4, 5.5, np.nan, np.nan])
    exported = fit.to_arviz(draws=20)
    summary = az.summary(exported, var_names=["rate", "level"], kind="stats")
    assert list(summary.index) == ["rate", "level[0]", "level[1]", "level[2]"]
    assert float(summary["mean"]["rate"]) == pytest.approx(
        float(exported.posterior["rate"].mean()), abs=0.01
    )
    np.testing.assert_array_equal(exported.observed_data["x"], data.values)


def test_queries_match_channels_by_name():
    times, values, _ = waves()
    data = sde.TimeSeries(times, values, channels=["a", "b"])
    fit = quick_fit(LatentSDE(2, 2), data)
    swapped = sde.TimeSeries(times, values[..., ::-1], channels=["b", "a"])
    assert fit.log_evidence(swapped) == fit.log_evidence(data)
    with pytest.raises(ValueError, match="has the channels"):
        fit.smooth(sde.TimeSeries(times, values, channels=["a", "c"]))
    with pytest.raises(ValueError, match="no observation up to the origin"):
        fit.forecast(data, [0.0])
    with pytest.raises(ValueError, match="fewer draws"):
        fit.smooth(data, draws=10**9)


@pytest.mark.parametrize(
    "options", [{"diffusion": "state"}, {"diffusion": None, "decoder": "linear"}]
)
def test_latent_sde_stays_bounded_whatever_its_weights(options):
    times, values, _ = waves()
    fit = quick_fit(LatentSDE(2, 3, **options), sde.TimeSeries(times, values))
    with fit.scope(), torch.no_grad():
        for parameter in fit.model.field.parameters():
            parameter.normal_(0, 0.5)
    z = fit.simulate([0, 1000], draws=20).z
    assert float(abs(z).max()) < 30


def test_latent_sde_keeps_its_noise_above_the_floor():
    data = sde.TimeSeries(np.arange(20), np.linspace(0, 100, 20))
    fit = sde.fit(LatentSDE(noise_floor=0.5), data, steps=60, learning_rate=0.1, progress=False)
    share = fit.model.emission(None, torch.zeros(1, 3)).scale / data.scales.spread
    assert 0.5 <= share.item() < 0.55
    with pytest.raises(ValueError, match="noise_floor"):
        LatentSDE(noise_floor=-1)


def test_heavy_libraries_are_imported_only_when_needed():
    code = (
        "import sys, pyro_sde.workflow.command.cli; assert 'torch' not in sys.modules;"
        "import pyro_sde; pyro_sde.fit, pyro_sde.TimeSeries, pyro_sde.models;"
        "assert not {'arviz', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_walking_example_beats_its_baselines(shared_data):
    script = Path(__file__).parents[1] / "examples" / "walking.py"
    command = [sys.executable, script, shared_data / "mocap35", "--split", "val", "--steps", "600"]
    output = subprocess.check_output(command, text=True)

    def errors(name):
        return [float(line.split()[-1]) for line in output.splitlines() if name in line]

    assert len(errors("filled: mean")) == 2
    assert max(errors("filled: mean")) < errors("last frame held")[0]
    assert max(errors("forecast: mean")) < errors("forecast: zero")[0]
