"""ArviZ and diagnostics. CI runs this file under both ArviZ 0.23 and 1.x."""

import arviz as az
import matplotlib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_sde as sde
from pyro_sde.inference import PriorGuide
from pyro_sde.workflow.posterior import pareto_k

matplotlib.use("agg")
TIMES = np.array([0.0, 0.5, 1.5, 2.0, 4.0, 4.5, 5.0, 6.0])


def walk(noise, dt=None):
    def model(data):
        sigma = pyro.sample("sigma", dist.LogNormal(0.0, 0.5))
        with data.plate():
            z = sde.path(
                "z", sde.SDE(lambda t, z: 0 * z, sigma, dist.Normal(0.0, 1.0)), data, dt=dt
            )
            sde.observe("x", z, lambda t, z: dist.Normal(z, noise), data)

    return model


def covariance(sigma, noise):
    return 1 + sigma**2 * np.minimum.outer(TIMES, TIMES) + noise**2 * np.eye(len(TIMES))


@pytest.fixture(scope="module")
def data():
    values = np.random.default_rng(0).multivariate_normal(0 * TIMES, covariance(1, 0.05), 12)
    return sde.TimeSeries(TIMES, values[..., None], channels=["level"], ids=list("abcdefghijkl"))


@pytest.fixture(scope="module")
def good(data):
    return sde.fit(walk(0.05), data, seed=0, progress=False)


@pytest.fixture(scope="module")
def exported(good):
    return good.to_arviz()


def test_groups_and_coordinates(exported, data):
    for group in ("posterior", "prior"):
        assert exported[group]["z"].dims == ("chain", "draw", "series", "time", "state")
        predicted = exported[f"{group}_predictive"]["x"]
        assert predicted.time.to_numpy().tolist() == TIMES.tolist()
        assert predicted.channel.to_numpy().tolist() == ["level"]
    np.testing.assert_array_equal(exported["observed_data"]["x"], data.values)
    assert exported["sample_stats"]["lp"].shape == (1, 200)
    assert float(np.log(exported["prior"]["sigma"]).std()) == pytest.approx(0.5, abs=0.1)
    sigma = float(exported["posterior"]["sigma"][0, 7])
    exact = stats.multivariate_normal(cov=covariance(sigma, 0.05)).logpdf(data.values[..., 0])
    np.testing.assert_allclose(exported["log_likelihood"]["x"][0, 7], exact, atol=0.01)


def test_summary_loo_and_compare(exported, data):
    summary = az.summary(exported, var_names=["sigma"], kind="stats", round_to=4)
    assert float(summary["mean"].iloc[0]) == pytest.approx(
        float(exported["posterior"]["sigma"].mean()), abs=1e-3
    )
    sigmas = np.exp(np.linspace(-1, 1, 200))
    terms = np.array(
        [
            stats.multivariate_normal(cov=covariance(s, 0.05)).pdf(data.values[..., 0])
            for s in sigmas
        ]
    )
    joint = stats.norm.pdf(np.log(sigmas), 0, 0.5) * terms.prod(1)
    exact = np.log(joint.sum() / (joint[:, None] / terms).sum(0)).sum()
    loo = az.loo(exported)
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.5)
    worse = sde.fit(walk(1.5), data, seed=0, progress=False).to_arviz()
    assert list(az.compare({"worse": worse, "right": exported}).index) == ["right", "worse"]


def test_plots(exported):
    predictive = getattr(az, "plot_ppc_dist", None) or az.plot_ppc
    for plot in (
        lambda: az.plot_trace(exported, var_names=["sigma"]),
        lambda: predictive(exported),
    ):
        matplotlib.pyplot.close("all")
        plot()
        assert any(axes.lines for axes in matplotlib.pyplot.gcf().axes)


def test_mcmc_gives_chains(data):
    fit = sde.fit(walk(0.05, dt=1), data[:2], method="pmmh", seed=0, progress=False)
    exported = fit.to_arviz(draws=100)
    assert exported["posterior"]["sigma"].shape == (4, 100)
    assert float(az.rhat(exported, var_names=["sigma"])["sigma"]) < 1.05
    assert float(az.ess(exported, var_names=["sigma"])["sigma"]) > 150
    assert 0.2 < float(exported["sample_stats"]["accepted"].mean()) < 0.9


def test_a_good_guide_passes_and_a_poor_one_is_flagged(good, data):
    diagnosis = good.diagnose()
    assert diagnosis.ok, diagnosis
    assert diagnosis.diversity["z"].shape == (12, 8)
    poor = sde.fit(
        walk(0.05), data, guide=PriorGuide, method="svi", steps=20, seed=0, progress=False
    ).diagnose()
    for name in ("path weight ESS", "path Pareto k", "particle diversity", "parameter ESS"):
        assert not poor.checks[name].ok, poor
    assert "LinearizedGuide" in repr(poor)


def test_wrong_intervals_and_a_long_step_are_flagged(data):
    def model(data):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: -z, 0.2, dist.Normal(0.0, 1.0)), data, dt=0.5)
            sde.observe("x", z, lambda t, z: dist.Normal(z, 0.05), data)

    checks = sde.fit(model, data, seed=0, progress=False).diagnose().checks
    assert "too narrow" in checks["interval coverage"].advice
    assert not checks["interval coverage"].ok
    assert not checks["solver step"].ok


@pytest.mark.parametrize("shape", [0.5, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    found = [pareto_k(-shape * torch.rand(4000).log()) for _ in range(20)]
    assert np.mean(found) == pytest.approx(shape, abs=0.1)
    assert pareto_k(torch.zeros(100)) < 0
