"""``fit`` with nothing tuned, against exact posteriors."""

import sys
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from test_workflow import hierarchy

import pyro_sde as sde
from pyro_sde.inference import FIVO, PSVO, EnKO, LinearizedGuide, RenyiELBO
from pyro_sde.models import LatentSDE

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import exact_posteriors as study
import nile


def assert_posterior(draws, exact):
    for name, (shift, ratio) in study.errors(draws, exact).items():
        assert abs(shift) < 0.3, name
        assert abs(ratio - 1) < 0.25, name


@pytest.mark.parametrize("noise", [0.01, 1.0])
def test_ornstein_uhlenbeck(noise):
    data = study.simulate_ou(np.random.default_rng(0), 200, 1.0, 2**0.5, noise)
    fit = sde.fit(study.ornstein_uhlenbeck, data, seed=0, progress=False)
    assert_posterior(fit.posterior(), study.exact_moments(data, study.kalman, study.OU_PRIORS, 60))
    assert "LinearizedGuide and FIVO" in fit.notes[0]
    diagnosis = fit.diagnose()
    assert diagnosis.ok, diagnosis


def test_double_well():
    data = study.simulate_well(np.random.default_rng(0))
    fit = sde.fit(study.double_well, data, seed=0, progress=False)
    assert_posterior(
        fit.posterior(), study.exact_moments(data, study.quadrature, study.WELL_PRIORS, 20)
    )
    drift = fit.drift([0.0, 2.0], draws=200)
    assert drift.dims == ("draw", "point", "state")
    np.testing.assert_allclose(
        drift.mean("draw")[:, 0], [0, -6 * fit.posterior().depth.mean()], rtol=0.02
    )
    assert float(fit.diffusion([1.0]).mean()) == pytest.approx(
        float(fit.posterior().sigma.mean()), rel=0.02
    )


@pytest.mark.slow
def test_a_stiff_drift_with_very_uneven_gaps():
    rng, rate, sigma, noise = np.random.default_rng(0), 20.0, 40**0.5, 0.2
    gaps, z = np.where(np.arange(150) % 3, rng.uniform(0.005, 0.05, 150), 2.0), [0.0]
    for kept in np.exp(-rate * gaps[1:]):
        z.append(rng.normal(kept * z[-1], sigma * np.sqrt((1 - kept**2) / (2 * rate))))
    data = sde.TimeSeries(gaps.cumsum(), rng.normal(z, noise))
    fit = sde.fit(study.ornstein_uhlenbeck, data, seed=0, progress=False)
    assert_posterior(fit.posterior(), study.exact_moments(data, study.kalman, study.OU_PRIORS, 60))


def skewed(data):
    """With three observations, the scale's posterior is far from Gaussian."""
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    with data.plate():
        z = sde.path("z", sde.SDE(lambda t, z: 0 * z, sigma, torch.zeros(1)), data, dt=1, t0=0)
        sde.observe("x", z, lambda t, z: dist.Normal(z, 0.5), data)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "pmmh"}, {"guide": LinearizedGuide(skewed, AutoNormal)}],
    ids=["importance", "pmmh", "autoguide"],
)
def test_a_skewed_posterior(options):
    times, values, sigma = np.arange(1.0, 4), np.array([0.4, 1.2, 0.9]), np.linspace(1e-3, 10, 2000)
    covariance = sigma[:, None, None] ** 2 * np.minimum.outer(times, times) + 0.25 * np.eye(3)
    density = np.exp(-0.5 * np.linalg.solve(covariance, values) @ values - sigma**2 / 8) / np.sqrt(
        np.linalg.det(covariance)
    )
    mean = np.average(sigma, weights=density)
    data = sde.TimeSeries(times, values)
    fit = sde.fit(skewed, data, seed=0, progress=False, **options)
    assert_posterior(
        fit.posterior(), {"sigma": (mean, np.average((sigma - mean) ** 2, weights=density) ** 0.5)}
    )
    evidence = np.trapezoid(density, sigma) / (2 * np.pi) ** 2
    assert fit.log_evidence(data) == pytest.approx(np.log(evidence), abs=0.1)


def test_mcmc_takes_over_when_importance_sampling_fails(monkeypatch):
    monkeypatch.setattr("pyro_sde.workflow.posterior._MAX_DRAWS", 1)
    monkeypatch.setattr("pyro_sde.workflow.posterior._ROUND", 32)
    monkeypatch.setattr("pyro_sde.workflow.posterior._MAX_BLOCKS", 1)
    fit = sde.fit(skewed, sde.TimeSeries([1, 2], [0.4, 1.2]), seed=0, progress=False)
    assert fit.notes[-1].startswith("Particle MCMC")
    assert fit.diagnose().checks["R-hat"].ok


def test_random_effects_and_their_mean_are_exact_jointly():
    values = np.array([[108.0, 110], [121, 119], [104, 105]])[..., None]
    data = sde.TimeSeries([0, 1], values)
    fit = sde.fit(hierarchy, data, seed=0, progress=False)
    precision = 1 / 400 + 3 / 25.5
    mean = (100 / 400 + values.mean((1, 2)).sum() / 25.5) / precision
    found = fit.smooth(data)
    exact = {"mean": (mean, precision**-0.5), "level": ((2 * 120 + mean / 25) / 2.04, 2.04**-0.5)}
    assert_posterior(found.isel(series=1), exact)
    other = sde.TimeSeries([0, 1], np.array([60.0, 62]))
    covariance = torch.full((2, 2), 425.0) + torch.eye(2)
    evidence = dist.MultivariateNormal(torch.full((2,), 100.0), covariance).log_prob(
        torch.tensor([60.0, 62])
    )
    assert fit.log_evidence(other) == pytest.approx(float(evidence), abs=0.15)


def test_a_network_gets_an_encoder_and_stops_by_itself():
    data = sde.TimeSeries(np.arange(6), np.random.default_rng(0).normal(size=(32, 6, 1)))
    fit = sde.fit(LatentSDE(1, 1, hidden_size=8), data, seed=0, progress=False)
    assert "GRUGuide and RenyiELBO" in fit.notes[0]
    assert fit.has_settled


@pytest.mark.parametrize("objective", [None, RenyiELBO(), EnKO(), FIVO(), PSVO()], ids=repr)
def test_nile(shared_data, objective):
    data = sde.read_csv(shared_data / "tables" / "nile.csv", time="year", channels=["flow"])
    np.testing.assert_allclose(nile.variances(data, objective), [15099, 1469.1], rtol=0.05)


def test_queries_do_without_an_encoder_that_does_not_know_the_series():
    def walk(data):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: 0.0, 1.0, dist.Normal(0.0, 1.0)), data, dt=1)
            sde.observe("x", z, lambda t, z: dist.Normal(z, 3.0), data)

    times = torch.arange(100.0)
    known, strange = (sde.TimeSeries(times, x) for x in (0.1 * torch.randn(100), 3 * times))
    fit = sde.fit(walk, known, guide=sde.inference.GRUGuide, steps=2, seed=0, progress=False)
    covariance = 1 + times.minimum(times[:, None]).double() + 9 * torch.eye(100)
    exact = dist.MultivariateNormal(0 * covariance[0], covariance).log_prob(3 * times.double())
    with fit.scope():
        assert -sde.inference.FIVO(64).loss(walk, fit.guide, strange) < exact - 10
    assert fit.log_evidence(strange, draws=1) == pytest.approx(float(exact), abs=0.05)


def test_the_filter_keeps_up_with_a_jump_behind_a_curved_emission():
    """No path from the prior comes near the data after the jump."""

    def walk(data):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: 0.0, 0.1, dist.Normal(0.0, 0.1)), data, dt=1)
            sde.observe("x", z, lambda t, z: dist.Normal(z.exp(), 0.001), data)

    truth = torch.tensor([0.0, 0.1, 0.0, 3.0, 3.1, 0.5, 0.4])
    data = sde.TimeSeries(torch.arange(7), truth.exp())
    found = sde.fit(walk, data, seed=0, progress=False).filter(data).z.mean("draw")
    np.testing.assert_allclose(found.squeeze(), truth, atol=0.003)


def test_an_encoders_queries_with_global_sites():
    data = sde.TimeSeries(torch.arange(12), torch.randn(2, 12, 1).cumsum(1))
    options = {"guide": sde.inference.GRUGuide, "steps": 2, "method": "svi", "progress": False}
    fit = sde.fit(sde.models.LocalLevel(), data, seed=0, **options)
    assert np.isfinite(fit.k_step(data, 2, causal=False, draws=2)).all(axis=None)
