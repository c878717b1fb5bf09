"""Pyro's own handlers and algorithms on our models: right, or an error."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracles import LATTICE, TIMES, Linear, assert_mean, bounds, copies, gappy
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.inspect import get_model_relations
from pyro.nn import PyroModule, PyroParam, PyroSample
from test_exactness import everything_model, poor_guide, scrambled, three_series

import pyro_sde as sde
from pyro_sde.inference import EnKO, GRUGuide, PriorGuide, RenyiELBO

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("stock", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("guide", ["steered", "prior", "gru"])
@pytest.mark.parametrize("discrete", [False, True])
def test_stock_elbo_agrees_with_alpha_one(stock, guide, discrete):
    linear, data = Linear(discrete=discrete), gappy(LATTICE if discrete else TIMES)
    guide = poor_guide(guide, linear, data)
    ours = bounds(RenyiELBO(1, 400), linear.model, guide, copies(data, 1000)).mean()
    theirs = [stock().loss(linear.model, guide, copies(data, 500)) / -500 for _ in range(40)]
    assert_mean(theirs, float(ours), precision=0.1)


def test_stock_elbo_has_the_same_loss_and_gradient_on_the_same_noise():
    data = three_series()
    guide, found = scrambled(everything_model, data), []
    for objective in (RenyiELBO(1, 1), Trace_ELBO()):
        torch.manual_seed(1)
        loss = objective.differentiable_loss(everything_model, guide, data.minibatch([0, 2]))
        leaves = [x for _, x in pyro.get_param_store().named_parameters()]
        found.append((loss, torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("objective", [RenyiELBO(1, 16), EnKO(16)], ids=repr)
def test_svi_closes_the_gap_and_predictive_gives_posterior_paths(objective):
    linear = Linear(A=np.array([[-0.7]]), G=np.array([[0.9]]), C=np.eye(1), noise=0.3)
    data = sde.TimeSeries(TIMES, [2.0, 1.0, np.nan, -1.0, 0.5])
    guide, exact = GRUGuide(linear.model), linear.log_evidence(data)
    svi = SVI(linear.model, guide, pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.992}), objective)
    losses = [svi.step(data) for _ in range(400)]
    assert np.mean(losses[-50:]) == pytest.approx(-exact, abs=0.15)
    if isinstance(objective, RenyiELBO):
        paths = Predictive(linear.model, guide=guide, num_samples=4)(copies(data, 500))[
            "z"
        ].flatten(0, 1)
        _, mean, covariance = linear.condition(TIMES, data.values[0])
        spread = np.sqrt(np.diag(covariance))[:, None]
        np.testing.assert_allclose((paths.mean(0).numpy() - mean) / spread, 0, atol=0.2)
        np.testing.assert_allclose(paths.std(0) / spread, 1, atol=0.15)


def test_predictive_follows_a_hand_written_guide():
    def process(speed):
        return sde.SDE(lambda t, z: torch.full_like(z, speed), 1e-3, torch.zeros(2))

    def guide(data, speed=3.0):
        with data.plate():
            return sde.path("z", process(speed), data)

    paths = Predictive(lambda data: guide(data, 0.0), guide=guide, num_samples=2)(gappy())["z"]
    np.testing.assert_allclose(paths[0, 0, :, 0], 3 * TIMES, atol=0.01)


@pytest.mark.parametrize("discrete", [False, True])
def test_simulation_has_the_exact_moments(discrete):
    linear = Linear(discrete=discrete)
    x = linear.model(copies(gappy(LATTICE), 20_000).blank()).flatten(1).numpy()
    mean, covariance = linear.states(LATTICE)
    reading = np.kron(np.eye(5), linear.C)
    assert_mean(x, reading @ mean, precision=0.02)
    x = x - reading @ mean
    assert_mean(
        x[:, :, None] * x[:, None],
        reading @ covariance @ reading.T + 0.49 * np.eye(10),
        precision=0.03,
    )


def test_trace_replay_condition_and_graph():
    data = three_series().blank()
    trace = poutine.trace(everything_model).get_trace(data)
    again = poutine.trace(poutine.replay(everything_model, trace)).get_trace(data)
    for name in ("z", "x"):
        torch.testing.assert_close(
            again.nodes[name]["value"], trace.nodes[name]["value"], equal_nan=True
        )
        assert torch.equal(trace.nodes[name]["value"].isfinite().all(-1), data.listed)
    assert trace.log_prob_sum() == again.log_prob_sum()
    fixed = pyro.condition(everything_model, {"z": torch.full((3, 5, 2), 100.0)})
    assert poutine.trace(fixed).get_trace(data).nodes["x"]["value"].nanmean() == pytest.approx(
        100, abs=1
    )
    relations = get_model_relations(everything_model, (three_series(),))
    assert {"rate", "level", "z_noise", "z_initial"} <= set(relations["sample_sample"]["z"])
    assert "x" in relations["plate_sample"]["series"]


def test_a_stock_autoguide_can_cover_the_noise():
    linear = Linear(A=np.array([[-0.7]]), G=np.array([[0.3]]), C=np.eye(1), noise=1.0, dt=1.0)
    data = sde.TimeSeries([0, 1], [1.0, 0.5])
    optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.985})
    guide = AutoNormal(linear.model)
    svi = SVI(linear.model, guide, optimiser, Trace_ELBO())
    losses = [svi.step(data) for _ in range(400)]
    assert np.mean(losses[-150:]) == pytest.approx(-linear.log_evidence(data), abs=0.15)
    with pytest.raises(ValueError, match="proposes nothing"):
        RenyiELBO().loss(linear.model, guide, data)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, g, x: pyro.infer.RenyiELBO(0, 3, vectorize_particles=True).loss(m, g, x),
        lambda m, g, x: Trace_ELBO(3, vectorize_particles=True).loss(m, g, x),
        lambda m, g, x: Predictive(m, guide=g, num_samples=3, parallel=True)(x),
        lambda m, g, x: pyro.infer.ReweightedWakeSleep(vectorize_particles=False).loss(m, g, x),
        lambda m, g, x: RenyiELBO().loss(pyro.condition(m, {"x": x.values}), g, x.blank()),
        lambda m, g, x: RenyiELBO().loss(poutine.mask(m, mask=torch.tensor([False])), g, x),
    ],
)
def test_what_would_be_wrong_raises(run):
    linear = Linear()
    with pytest.raises(NotImplementedError):
        run(linear.model, PriorGuide(linear.model), gappy())


def test_scale_handler_scales_the_loss():
    model, found = Linear().model, []
    guide = scrambled(model, gappy())
    for scale in (1, 0.1):
        torch.manual_seed(0)
        found.append(
            RenyiELBO().loss(poutine.scale(model, scale), poutine.scale(guide, scale), gappy())
        )
    assert found[1] == pytest.approx(0.1 * found[0])


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 2)
        self.sigma = PyroParam(torch.tensor(0.5), dist.constraints.positive)
        self.noise = PyroSample(dist.LogNormal(0.0, 0.3))

    def forward(self, data):
        assert self.noise > 0  # drawn before the plate, so shared by all series
        process = sde.SDE(lambda t, z: self.net(z), lambda t, z: self.sigma, torch.zeros(2))
        with data.plate():
            sde.observe(
                "x", sde.path("z", process, data), lambda t, z: dist.Normal(z, self.noise), data
            )


@pytest.mark.parametrize("sites", [None, AutoNormal])
def test_every_parameter_of_a_pyro_module_trains(sites):
    model = Module()
    svi = SVI(model, PriorGuide(model, sites), pyro.optim.Adam({"lr": 0.1}), RenyiELBO())
    before = [x.clone() for x in model.parameters()]
    svi.step(gappy())
    assert len(before) == 3
    assert not any(map(torch.equal, before, model.parameters()))


def test_emissions_made_in_a_loop_keep_their_own_variable():
    def model(data, looped):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: -z, None, torch.tensor([1.0, -2.0])), data)
            for i in range(2) if looped else ():
                sde.observe(f"x{i}", z, lambda t, z: dist.Normal(z[..., i], 1.0), data, channels=i)  # noqa: B023
            if not looped:
                sde.observe("x", z, lambda t, z: dist.Normal(z, 1.0), data)

    losses = [
        RenyiELBO().loss(model, PriorGuide(model), gappy(), looped) for looped in (True, False)
    ]
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("restart", [None, 3])
def test_the_fused_adam_takes_the_steps_of_pyro_s(restart):
    def loss(step):
        weight = pyro.param("weight", torch.arange(6.0).reshape(2, 3).T)
        scale = pyro.param("scale", torch.tensor(2.0), dist.constraints.positive)
        # This one comes late, and then only now and then.
        extra = pyro.param("extra", torch.ones(2)) if step in (2, 5, 6) else 0.0
        return ((weight * scale - extra - step) ** 2).sum()

    def train(kind):
        pyro.clear_param_store()
        optimiser = kind({"lr": 0.1, "weight_decay": 0.01})
        for step in range(9):
            if step == restart:
                state, optimiser = optimiser.get_state(), kind({"lr": 0.1, "weight_decay": 0.01})
                optimiser.set_state(state)
            SVI(loss, loss, optimiser, lambda model, guide, step: model(step)).step(step)
        return dict(pyro.get_param_store())

    torch.testing.assert_close(train(sde.inference.Adam), train(pyro.optim.Adam))


def test_the_fused_adam_refuses_options_by_parameter():
    with pytest.raises(TypeError, match=r"use pyro\.optim\.Adam"):
        sde.inference.Adam(lambda name: {"lr": 0.1})
