"""The thesis's preset, the sequential VAEs and their memory, and the k-step scores."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import Linear, assert_mean, bounds, copies, gappy
from scipy import stats

import pyro_sde as sde
from pyro_sde.inference import (
    FIVO,
    PSVO,
    DriftGuide,
    EnKO,
    GRUGuide,
    LinearizedGuide,
    PriorGuide,
    RenyiELBO,
)
from pyro_sde.inference.drift_guide import ODEGRU
from pyro_sde.models import SRNN, SVO, VRNN
from pyro_sde.workflow.ownership import seeded

NAN = np.nan


def untrained(model, data, **options):
    return sde.fit(model, data, steps=1, seed=0, progress=False, **options)


def waves(series=6, length=12):
    rng = np.random.default_rng(0)
    phases = 0.5 * np.arange(length) + rng.uniform(0, 6, (series, 1))
    return sde.TimeSeries(np.arange(length), rng.normal(np.sin(phases), 0.1)[..., None])


def test_the_drift_guides_weights_are_unbiased(float64):
    linear = Linear(noise=1.5)
    guide, data = DriftGuide(linear.model), gappy()
    svi = pyro.infer.SVI(linear.model, guide, pyro.optim.Adam({"lr": 0.02}), RenyiELBO(0, 32))
    for _ in range(60):
        svi.step(data)
    estimates = bounds(RenyiELBO(0, 16), linear.model, guide, copies(data, 12_000))
    assert_mean((estimates - linear.log_evidence(data)).exp(), 1, precision=0.03)


def test_the_encoder_is_algorithms_2_and_3_written_out():
    encoder, values = ODEGRU(2, 3, 1, 8), torch.randn(1, 4, 3)
    times, context = torch.tensor([[0.0, 0.1, 0.3, 0.7, 1.0]]), torch.ones(1, 1)
    cell = encoder.cell

    def network(i, h, x):
        weight = torch.cat([cell.first[i].weight, cell.read.weight.chunk(3)[i]], 1)
        return cell.second[i](torch.tanh(weight @ torch.cat([h, x]) + cell.read.bias.chunk(3)[i]))

    h = torch.tensor([0.0, 0, 1, 1])
    for row in (2, 1, 0):  # the last row is missing, and so is row 1
        if row != 1:
            gate, reset = (network(i, h, values[0, row]).sigmoid() for i in (0, 1))
            h = (1 - gate) * network(2, reset * h, values[0, row]) + gate * h
        now, earlier = times[0, row + 1], times[0, row]
        h = h + encoder.field(torch.cat([h, now[None], context[0]])) * (earlier - now)
    mean, scale = encoder(values, torch.tensor([[True, False, True, False]]), times, context)
    torch.testing.assert_close((mean[0], scale[0]), (h[:2], h[2:].abs()))


@pytest.mark.parametrize("diffusion", [True, False])
@pytest.mark.slow
def test_the_preset_learns_and_extrapolates_from_the_first_half_alone(diffusion, tmp_path):
    data = waves(10, 16)
    masked = sde.thesis.mask(data, 0.75, seed=0)
    fit = sde.thesis.fit(masked, 0.5, "extrapolation", diffusion, 400, seed=0, progress=False)
    assert [fit.objective.beta(step) for step in (0, 1, 2, 398)] == [0, 0, 1 / 199, 1]
    assert sde.thesis.evaluate(fit, masked, data).rmse_of_mean < 0.8 * data.values.std()
    fit.save(tmp_path / "fit")
    changed = masked.replace(values=masked.values + 5 * (torch.arange(16) > 11)[:, None])
    draws = [
        sde.load(tmp_path / "fit").smooth(x, draws=2, particles=1).x for x in (masked, changed)
    ]
    np.testing.assert_array_equal(*draws)


def test_masking_is_bernoulli_after_the_first_three_rows():
    kept = sde.thesis.mask(waves(400, 53), 0.25, seed=0).observed
    assert kept[:, :3].all()
    assert_mean(kept[:, 3:].flatten(), 0.25, precision=0.01)


def remembering(data):
    """Linear and Gaussian, so that ``joint`` is exact."""
    process = sde.Markov(
        lambda t, z, h: dist.Normal(0.5 * z + h, 0.6),
        dist.Normal(torch.zeros(1), 1.0).to_event(1),
        memory=lambda h, z, x: 0.3 * h - 0.2 * z + 0.6 * x,
        initial_memory=torch.ones(1),
    )
    with data.plate():
        z = sde.path("z", process, data, dt=1)
        return sde.observe("x", z, lambda t, z, h: dist.Normal(z - 0.5 * h, 0.8), data)


def joint(length):
    """The mean and covariance of ``x``, as linear functions of 1 and all the noise."""
    unit = np.eye(1 + 2 * length)
    z, h, rows = unit[1], unit[0], []
    for t in range(length):
        rows.append(x := z - 0.5 * h + 0.8 * unit[2 + 2 * t])
        h = 0.3 * h - 0.2 * z + 0.6 * x
        z = 0.5 * z + h + 0.6 * unit[(3 + 2 * t) % len(unit)]
    return np.array(rows)[:, 0], np.array(rows)[:, 1:] @ np.array(rows)[:, 1:].T


def conditional(values):
    (mean, covariance), seen = joint(len(values)), ~np.isnan(values)
    gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen]).T
    return mean + gain @ (values - mean)[seen], covariance - gain @ covariance[seen]


@pytest.mark.parametrize("values", [[0.3, 1.0, 0.2, 0.9], [0.3, NAN, 1.4, 0.9]])
@pytest.mark.parametrize(
    "objective", [RenyiELBO(0, 16), EnKO(16, gain_scale=0.3), FIVO()], ids=repr
)
@pytest.mark.parametrize("guide", [PriorGuide, GRUGuide])
def test_a_memory_gives_unbiased_evidence(float64, guide, objective, values):
    (mean, covariance), seen = joint(4), ~np.isnan(values)
    exact = stats.multivariate_normal(mean[seen], covariance[seen][:, seen])
    data = copies(sde.TimeSeries(np.arange(4), values), 4000)
    estimates = bounds(objective, remembering, guide(remembering), data)
    assert_mean((estimates - exact.logpdf(np.array(values)[seen])).exp(), 1, precision=0.04)


def test_a_memory_is_fed_its_own_draws_in_simulations_and_forecasts():
    drawn = remembering(sde.TimeSeries.unobserved(np.arange(4), series=20_000))[..., 0].numpy()
    assert_mean(drawn, joint(4)[0], precision=0.02)
    np.testing.assert_allclose(np.cov(drawn.T), joint(4)[1], rtol=0.06)
    data = sde.TimeSeries(np.arange(6), [0.3, NAN, 1.4, 9, 9, 9])
    fit = untrained(remembering, data, guide=PriorGuide)
    ahead = fit.forecast(data, [3, 4, 5], draws=5000, particles=128).x[:, 0, :, 0].to_numpy()
    mean, covariance = conditional(np.array([0.3, NAN, 1.4, NAN, NAN, NAN]))
    assert_mean(ahead, mean[3:], precision=0.03)
    np.testing.assert_allclose(np.cov(ahead.T), covariance[3:, 3:], rtol=0.1)


def test_k_step_scores_with_a_memory_are_those_of_the_exact_forecasts():
    values = np.array([0.3, 1.0, 0.2, 0.9, 2.0, 1.1])
    data = sde.TimeSeries(np.arange(6), values)
    found = untrained(remembering, data, guide=PriorGuide).k_step(
        data, 3, draws=8000, particles=2048
    )
    means = [conditional(np.where(np.arange(6) <= i, values, NAN))[0] for i in range(6)]
    for k in (1, 2, 3):
        errors = values[k:] - [means[i][i + k] for i in range(6 - k)]
        assert found.mse[k] == pytest.approx(np.mean(errors**2), rel=0.1)
        assert 1 - found.r2[k] == pytest.approx(np.mean(errors**2) / values[k:].var(), rel=0.1)


@pytest.mark.parametrize("causal", [True, False])
def test_k_step_scores_are_kalmans(float64, causal):
    linear, times = Linear(noise=0.3), np.arange(8) / 2
    values = linear.model(sde.TimeSeries.unobserved(times, 2))[0].numpy()
    data = sde.TimeSeries(times, values[None])
    found = untrained(linear.model, data).k_step(
        data, 2, first=1, causal=causal, draws=3000, particles=4096 if causal else 4
    )
    for k in (1, 2):
        move = linear.C @ np.linalg.matrix_power(np.eye(2) + linear.A / 4, 2 * k)
        ends = [i + 1 if causal else 8 for i in range(8)]
        states = [linear.condition(times[:n], values[:n])[1][i] for i, n in enumerate(ends)]
        errors = values[1 + k :] - np.array(states[1:-k]) @ move.T
        assert found.mse[k] == pytest.approx((errors**2).sum(1).mean(), rel=0.06)


def test_what_a_memory_rules_out():
    data = sde.TimeSeries(np.arange(3), [1.0, 2, 3])
    for guide, objective in [(LinearizedGuide, FIVO()), (PriorGuide, PSVO())]:
        with pytest.raises(ValueError, match="has a memory"):
            objective.loss(remembering, guide(remembering), data)
    with pytest.raises(ValueError, match="one uncensored row for each time"):
        remembering(sde.TimeSeries([0, 0], [1.0, 2]))


@pytest.mark.parametrize("objective", [RenyiELBO(), FIVO(8), EnKO(8)], ids=repr)
@pytest.mark.parametrize("kind", [SVO, VRNN, SRNN])
def test_each_sequential_vae_learns_to_forecast(kind, objective):
    model, data = kind(hidden_size=8), waves(32, 16)
    fit = sde.fit(
        model, data, guide=model.guide, objective=objective, steps=200, seed=0, progress=False
    )
    # Holding the last value gives 0.7.
    assert fit.k_step(data, 1, first=4).r2[1] > 0.8


@pytest.mark.parametrize("seed", range(3))
def test_svo_learns_to_forecast_under_psvo(seed):
    model, data = SVO(hidden_size=8), waves(32, 16)
    options = {"guide": model.guide, "objective": PSVO(8), "seed": seed, "progress": False}
    fit = sde.fit(model, data, steps=200, **options)
    independent = stats.norm.logpdf(data.values, data.values.mean(), data.values.std()).sum()
    assert fit.log_evidence(data) > independent + 200
    assert fit.k_step(data, 1, first=4).r2[1] > 0.8


@pytest.mark.parametrize("kind", [SVO, VRNN, SRNN])
@pytest.mark.parametrize("form", ["path", "stepwise"])
def test_the_ensemble_update_changes_each_vaes_loss(kind, form):
    model, data = kind(), waves()
    RenyiELBO().loss(model, model.guide, data)

    def loss(share, seed):
        with seeded(seed):
            return EnKO(form=form, gain_scale=share).loss(model, model.guide, data)

    assert loss(0.0, 0) == loss(0.0, 0)
    assert np.mean([abs(loss(1.0, seed) - loss(0.0, seed)) for seed in range(8)]) > 0.01


def test_a_vae_ignores_its_batch_mates_padding():
    model, data = SRNN(), waves(2)
    ragged = sde.TimeSeries([np.arange(12), np.arange(5)], [data.values[0], data.values[1, :5]])
    fit = untrained(model, ragged)
    both, alone = (bounds(RenyiELBO(1, 4000), model, model.guide, x) for x in (ragged, ragged[1]))
    assert float(both[1]) == pytest.approx(float(alone[0]), rel=0.02)
    assert "GRUGuide" in fit.notes[0]
