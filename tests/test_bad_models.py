"""Mistakes in a model get an error that names the cause and the remedy."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI

import pyro_sde as sde
from pyro_sde.inference import EnKO, NonFiniteError, PriorGuide, RenyiELBO

START = dist.Normal(torch.zeros(2), 1.0).to_event(1)


def two_by_two():
    """As many series as states and channels, so that wrong shapes still broadcast."""
    return sde.TimeSeries([0, 1], torch.ones(2, 2, 2))


def build(
    drift=lambda t, z: -z, diffusion=1.0, initial=START, emission=None, method=None, **options
):
    def model(data):
        with data.plate():
            z = sde.path("z", sde.SDE(drift, diffusion, initial, method), data, **options)
            sde.observe("x", z, emission or (lambda t, z: dist.Normal(z, 1.0)), data)

    return model


def loss(model, guide=None):
    return RenyiELBO().differentiable_loss(model, guide or PriorGuide(model), two_by_two())


@pytest.mark.parametrize("run", [loss, lambda model: model(two_by_two().blank())])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drift": lambda t, z: z[..., 0]}, r"drift gave shape.*must give \[batch, state\]"),
        ({"drift": lambda t, z: z[..., :1]}, "drift gave shape"),
        ({"drift": lambda t, z: torch.stack([z[1], -z[0]])}, "drift gave shape"),
        ({"drift": lambda t, z: [z[..., 1], z[..., 0]]}, "drift must give a tensor.*stack"),
        ({"drift": lambda t, z: -z / z.norm()}, "drift gives another result.*last axis"),
        ({"drift": lambda t, z: torch.randn_like(z)}, "must not be random"),
        ({"drift": lambda t, z: z.mul_(2)}, "in place"),
        ({"drift": lambda t, z: z if t > 0 else -z}, "(?s)drift failed.*torch.where"),
        ({"diffusion": torch.ones(3)}, "diffusion gave shape"),
        ({"diffusion": lambda t, z: z[..., 0]}, "diffusion gave shape"),
        ({"emission": lambda t, z: dist.Normal(z[..., :1], 1.0)}, "emission of 'x'.*2 channels"),
        ({"emission": lambda t, z: dist.Normal(z[..., 0] + t, 1.0)}, "emission of 'x' gave shape"),
        ({"emission": lambda t, z: z}, "must give a distribution"),
        ({"initial": dist.Normal(torch.zeros(2), 1.0)}, r"initial has batch shape.*to_event\(1\)"),
        ({"initial": None}, "initial must be"),
        ({"initial": dist.Poisson(torch.ones(2)).to_event(1)}, "continuous"),
        ({"inputs": {"ka": torch.ones(3)}}, r"inputs\['ka'\] has shape"),
        ({"inputs": {"ka": torch.ones(2)}}, r"takes the inputs \['ka'\]"),
        ({"method": "rk4"}, "only for zero diffusion"),
        ({"dt": 0}, "dt must be a positive"),
        ({"dt": 1e-12}, "over the limit.*larger dt"),
        ({"t0": math.nan}, "t0 must be a finite"),
    ],
)
def test_bad_declaration(run, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(build(**options))


def test_data_that_the_model_cannot_have_made():
    with pytest.raises(ValueError, match="t0=0.5 is after the first observation"):
        loss(build(t0=0.5))
    model = build(emission=lambda t, z: dist.Poisson(z.exp()))
    with pytest.raises(ValueError, match="has 0.5 in channel 0 at time 0.*Poisson"):
        model(sde.TimeSeries([0], torch.full((1, 1, 2), 0.5)))
    data = sde.TimeSeries.unobserved([0, 2, 4.5])
    with pytest.raises(ValueError, match="whole steps of dt=2.*divides"), data.plate():
        sde.path("z", sde.Markov(lambda t, z: dist.Normal(z, 1.0), START), data)


def test_times_too_large_for_a_drift_that_reads_them():
    data = sde.TimeSeries([1.7e9, 1.7e9 + 1], torch.ones(1, 2, 2))
    build()(data)
    with pytest.raises(ValueError, match="drift reads t.*Subtract"):
        build(drift=lambda t, z: t.sin() - z)(data)


@pytest.mark.parametrize("run", [loss, lambda model: model(two_by_two().blank())])
def test_capturing_a_plated_site(run):
    def model(data):
        with data.plate():
            ka = pyro.sample("log_ka", dist.Normal(0.0, 1.0)).exp()
            sde.path("z", sde.SDE(lambda t, z: -ka * z, 1.0, START), data)

    with pytest.raises(ValueError, match="drift captures 'log_ka'.*inputs="):
        run(model)


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z + 1,
        lambda z: z[..., 0],
        torch.exp,
        lambda z: z.exp(),
        lambda z: torch.ones(2) * z,
        lambda z: dist.Normal(z, 1.0),
    ],
)
def test_arithmetic_on_the_handle(use):
    data = two_by_two()
    with pytest.raises(TypeError, match="into the emission"), data.plate():
        use(sde.path("z", sde.SDE(lambda t, z: -z, 1.0, START), data))


def test_path_outside_the_plate():
    with pytest.raises(ValueError, match="with data.plate"):
        sde.path("z", sde.SDE(lambda t, z: -z, 1.0, START), two_by_two())


def test_unregistered_network():
    net = torch.nn.Linear(2, 2)
    model = build(drift=lambda t, z: net(z))
    with pytest.raises(ValueError, match="not registered.*pyro.module"):
        loss(model)
    assert loss(lambda data: (pyro.module("net", net), model(data))).requires_grad
    net.requires_grad_(False)
    assert loss(model).isfinite()


def written_guide(drift, diffusion=None):
    def guide(data):
        with data.plate():
            sde.path("z", sde.SDE(drift, diffusion, START), data)

    return guide


@pytest.mark.parametrize(
    "diffusion", [None, torch.tensor([1.0, 0.0]), torch.tensor([[1.0], [2.0]])]
)
def test_posterior_drift_outside_the_range_of_the_diffusion(diffusion):
    guide = written_guide(lambda t, z: -z + 1.0 * (t > 0.6))
    with pytest.raises(ValueError, match="leaves the range of the diffusion.*at time 1.*Keep"):
        loss(build(diffusion=diffusion), guide)


def test_guides_that_do_not_match():
    with pytest.raises(ValueError, match="diffusion for 'z' differs"):
        loss(build(), written_guide(lambda t, z: z, 2.0))
    with pytest.raises(ValueError, match=r"\['rate'\] appear in only one"):
        loss(
            lambda data: (pyro.sample("rate", dist.Normal(0, 1)), build()(data)),
            written_guide(lambda t, z: z),
        )
    with pytest.raises(ValueError, match="needs the model's diffusion"):
        pyro.infer.Trace_ELBO().loss(build(), written_guide(lambda t, z: z), two_by_two())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RenyiELBO(alpha=-0.1), "alpha must be from 0"),
        (lambda: RenyiELBO(alpha=math.nan), "alpha must be from 0"),
        (lambda: RenyiELBO(num_particles=0), "num_particles"),
        (lambda: RenyiELBO(beta=-1), "beta"),
        (lambda: EnKO(num_particles=1), "at least 2"),
        (lambda: EnKO(form="paper"), "form must be"),
        (lambda: EnKO(inflation="add"), "inflation must be"),
        (lambda: EnKO(gain_scale=2), "gain_scale must be"),
    ],
)
def test_bad_objective(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("drift", "message"),
    [
        (
            lambda w, z: (-w).log() * z,
            "loss is nan, in .z. of series 0 at time 0, in .z. of series 1",
        ),
        (lambda w, z: (w - 1).sqrt() * z, "gradient is not"),
    ],
)
def test_a_non_finite_step_never_reaches_the_parameters(drift, message):
    model = build(drift=lambda t, z: drift(pyro.param("w", torch.tensor(1.0)), z))
    svi = SVI(model, PriorGuide(model), pyro.optim.Adam({}), RenyiELBO())
    with pytest.raises(NonFiniteError, match=message):
        svi.step(two_by_two())
    assert pyro.param("w") == 1
    assert pyro.param("w").grad is None
    with pytest.raises(NonFiniteError, match="20 steps in a row"):
        sde.fit(model, two_by_two(), guide=PriorGuide, progress=False)


def test_a_random_effect_as_the_initial_state_needs_a_state_axis():
    data = two_by_two()
    with pytest.raises(ValueError, match=r"initial comes from 'b'.*b\[:, None\]"), data.plate():
        sde.path("z", sde.SDE(lambda t, z: -z, None, pyro.sample("b", dist.Normal(0, 1))), data)


def test_a_known_initial_state_before_missing_values_needs_t0():
    data = sde.TimeSeries([0, 1], [[[math.nan] * 2, [1, 1]]])
    with pytest.raises(ValueError, match="Pass t0="):
        build(initial=torch.ones(2))(data)
    build(initial=torch.ones(2), t0=0)(data)


def test_simulating_with_a_default_step_that_is_unstable():
    with pytest.raises(ValueError, match="too long for its drift.*dt of 0.002"):
        build(drift=lambda t, z: -50 * z)(two_by_two().blank())


@pytest.mark.parametrize(
    "emission", [lambda t, z: dist.Poisson(z - 50), lambda t, z: dist.Pareto(z.abs() + 2, 2.0)]
)
def test_invalid_emissions_never_get_a_finite_density(emission):
    model = build(emission=emission)
    data = sde.TimeSeries(
        [0], torch.zeros(1, 1, 2) + isinstance(emission(0, torch.tensor(60.0)), dist.Pareto)
    )
    assert not math.isfinite(RenyiELBO().loss(model, PriorGuide(model), data))
