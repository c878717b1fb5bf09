"""What an answer must not depend on."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from test_exactness import everything_model, scrambled, seeded_loss, three_series

import pyro_sde as sde
from pyro_sde.inference import FIVO, EnKO, GRUGuide, PriorGuide, RenyiELBO
from pyro_sde.inference.joint import run_joint
from pyro_sde.models import LatentSDE


def quick_fit(model, data, **options):
    return sde.fit(
        model, data, **{"steps": 5, "method": "svi", "seed": 0, "progress": False} | options
    )


def waves(series=3, length=12):
    rng = np.random.default_rng(0)
    times = rng.uniform(0.1, 0.5, (series, length)).cumsum(1)
    values = np.sin(times[..., None] + rng.normal(size=(series, 1, 2)))
    return times, values, rng.random(values.shape) < 0.7


@pytest.mark.parametrize("objective", [RenyiELBO(), EnKO(4)], ids=repr)
def test_filler_under_a_mask(objective):
    times, values, mask = waves()
    losses = [
        quick_fit(
            LatentSDE(2, 2),
            sde.TimeSeries(times, np.where(mask, values, filler), mask=mask),
            objective=objective,
        ).losses
        for filler in (0, np.nan, np.inf, -1e30)
    ]
    assert np.isfinite(losses[0]).all()
    assert all(found == losses[0] for found in losses)


def test_a_missing_cell_outside_the_support_leaves_gradients_finite():
    def model(data):
        process = sde.SDE(lambda t, z: -z, pyro.param("sigma", torch.tensor(0.5)), torch.zeros(2))
        with data.plate():
            sde.observe(
                "x", sde.path("z", process, data, t0=0), lambda t, z: dist.LogNormal(z, 1.0), data
            )

    times, values, mask = waves()
    fit = quick_fit(model, sde.TimeSeries(times, np.exp(values), mask=mask))
    assert np.isfinite(fit.losses).all()


@pytest.mark.parametrize(
    "objective", [RenyiELBO(0.5, 4), EnKO(4), EnKO(4, "stepwise"), FIVO(4)], ids=repr
)
def test_batch_mates(objective, float64):
    data, model = three_series(), LatentSDE(2, 3)
    guide = scrambled(model, data)

    def bound(index):
        def run(path, proposal):
            path.places = torch.tensor(index)  # so that each series gets the same noise every time
            return objective.bound(path, proposal, 1.0)

        torch.manual_seed(0)
        return run_joint(model, guide, run, data[index]).paths[0][1]

    together = bound([0, 1, 2])
    torch.testing.assert_close(torch.cat([bound([i]) for i in range(3)]), together)
    torch.testing.assert_close(bound([2, 1]), together[[2, 1]])


@pytest.mark.parametrize("objective", [RenyiELBO(), EnKO(4)], ids=repr)
@pytest.mark.parametrize(("unit", "origin"), [(3600.0, 1.7e9), (1e-6, -5e-5)])
def test_latent_sde_ignores_the_unit_and_origin_of_time(objective, unit, origin):
    times, values, mask = waves()
    found = []
    for move in (lambda t: t, lambda t: origin + unit * t):
        data = sde.TimeSeries(move(times), values, mask=mask)
        fit = quick_fit(LatentSDE(2, 2), data, objective=objective)
        found.append(
            (fit.losses, fit.forecast(data, move(np.array([5.0, 5.1, 9.0])), draws=3).x.to_numpy())
        )
    np.testing.assert_allclose(found[0][0], found[1][0], rtol=1e-4)
    np.testing.assert_allclose(found[0][1], found[1][1], atol=2e-3)


def test_latent_sde_answers_in_the_units_of_the_data(float64):
    times, values, mask = waves()
    scale, shift = np.array([1e4, 1e-3]), np.array([-5e5, 2.0])
    plain, scaled = (
        quick_fit(LatentSDE(2, 2), data).smooth(data, draws=3).x.to_numpy()
        for data in (sde.TimeSeries(times, x, mask=mask) for x in (values, values * scale + shift))
    )
    np.testing.assert_allclose((scaled - shift) / scale, plain, atol=1e-5)


@pytest.mark.parametrize(
    "model", [LatentSDE(2, 2), everything_model], ids=["neural", "random effects"]
)
def test_a_forecast_ignores_data_after_its_origin(model):
    times, values, _ = waves()
    data = sde.TimeSeries(times, values)
    fit = quick_fit(model, data)

    def forecast(data, **options):
        return fit.forecast(data, [2.0, 3.0], draws=2, **options)

    def changed(after):
        return sde.TimeSeries(times, np.where(times[..., None] > after, 50.0, values))

    expected = forecast(data)
    xr.testing.assert_identical(forecast(changed(2)), expected)
    xr.testing.assert_identical(forecast(changed(1), origin=1), forecast(data, origin=1))
    assert not forecast(changed(1)).equals(expected)


@pytest.mark.parametrize(
    "model", [LatentSDE(2, 2), everything_model], ids=["neural", "random effects"]
)
def test_the_filter_ignores_later_data(model):
    times, values, _ = waves()
    data, changed = (
        sde.TimeSeries(times, x) for x in (values, np.where(times[..., None] > 2, 3.0, values))
    )
    fit = quick_fit(model, data)
    first, second = (
        fit.filter(x, [1.0, 2.0, 3.0], draws=3, particles=64).z for x in (data, changed)
    )
    xr.testing.assert_identical(first[:, :, :2], second[:, :, :2])
    assert not first.equals(second)


def test_a_forecast_never_sees_its_first_target():
    times, values = 0.1 * np.arange(12), np.sin(np.arange(12.0))
    fit = quick_fit(LatentSDE(1, 1), sde.TimeSeries(times, values))
    spoilt = sde.TimeSeries(times, np.where(np.arange(12) == 6, 50, values))
    asked = torch.tensor([0.6])  # in float32, just after the row at 0.6
    xr.testing.assert_identical(
        fit.forecast(spoilt, asked, draws=2), fit.forecast(fit.data, asked, draws=2)
    )


def closure_model():
    net = torch.nn.Linear(2, 2)

    def model(data):
        pyro.module("net", net)
        process = sde.SDE(
            lambda t, z: net(z), pyro.param("sigma", torch.tensor(0.5)), torch.zeros(2)
        )
        with data.plate():
            sde.observe("x", sde.path("z", process, data), lambda t, z: dist.Normal(z, 1.0), data)

    return model, net


@pytest.mark.parametrize("kind", ["module", "closure"])
def test_fits_share_no_parameters_and_a_seed_repeats_one(kind):
    model, net = closure_model()
    model = LatentSDE(2, 2) if kind == "module" else model
    times, values, _ = waves()
    data, weight = sde.TimeSeries(times, values), net.weight.clone()
    pyro.param("sigma", torch.tensor(7.0))
    generator = torch.get_rng_state()
    first = quick_fit(model, data, batch_size=2)
    before = first.smooth(data, draws=2)
    other = quick_fit(model, sde.TimeSeries(times, -3 * values), seed=1)
    again = quick_fit(model, data, batch_size=2)
    assert first.losses == again.losses != other.losses
    xr.testing.assert_identical(first.smooth(data, draws=2), before)
    xr.testing.assert_identical(again.smooth(data, draws=2), before)
    assert dict(pyro.get_param_store().items()) == {"sigma": 7}
    assert torch.equal(net.weight, weight)
    assert torch.equal(torch.get_rng_state(), generator)
    if kind == "closure":
        with first.scope():
            assert not torch.equal(net.weight, weight)
            assert pyro.param("sigma") == first.params["sigma"] != 0.5


def test_a_second_model_and_guide_under_svi_train_their_own_parameters():
    data, kept = three_series(), []
    for model in (LatentSDE(2, 2), LatentSDE(2, 3)):
        guide = GRUGuide(model)
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), RenyiELBO())
        svi.step(data)
        kept.append((model, guide, seeded_loss(RenyiELBO(), model, guide, data)))
        assert model.initial_loc.abs().min() > 0.05
    assert seeded_loss(RenyiELBO(), *kept[0][:2], data) == kept[0][2]


def test_a_subset_keeps_its_own_covariates_and_parameters():
    weights, doses = torch.tensor([1.0, 2, 3]), torch.arange(12.0).view(3, 4)

    def model(data):
        with data.plate() as index:
            own = pyro.param("own", weights * 10, event_dim=0).detach()
            inputs = {"w": weights[index] + own, "dose": sde.PerTime(doses[index])}
            z = sde.path(
                "z", sde.SDE(lambda t, z: 0 * z, None, torch.zeros(1)), data, inputs=inputs
            )
            sde.observe("x", z, lambda t, z, w, dose: dist.Normal(z + 100 * w + dose, 1e-3), data)

    data = sde.TimeSeries([0, 1, 1, 2], torch.zeros(3, 4, 1))
    fit = quick_fit(model, data, guide=PriorGuide)
    expected = (1100 * weights[:, None] + doses).numpy()
    for index in ([2], [2, 1, 0]):
        np.testing.assert_allclose(
            fit.smooth(data[index], draws=1).x[0, ..., 0], expected[index], atol=0.01
        )
    np.testing.assert_allclose(
        fit.forecast(data, [2], draws=1).x[0, :, 0, 0], expected[:, 3], atol=0.01
    )


def test_an_emission_that_is_singular_where_nothing_is_observed():
    def model(data):
        rate, noise = pyro.param("rate", torch.tensor(0.3)), pyro.param("noise", torch.tensor(0.2))
        process = sde.SDE(
            lambda t, z: torch.stack([-z[..., 0], z[..., 0] - rate * z[..., 1]], -1),
            None,
            torch.tensor([9.0, 0]),
        )
        with data.plate():
            z = sde.path("z", process, data, t0=0)
            sde.observe("x", z, lambda t, z: dist.LogNormal(z[..., 1].log(), noise), data)

    assert np.isfinite(quick_fit(model, sde.TimeSeries([1, 2], [4.0, 5.0])).losses).all()
