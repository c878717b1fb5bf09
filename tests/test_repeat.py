"""A run that is repeated from its tape must give what its Python would, to the last bit."""

import math
import random
import sys
import types
from collections import Counter

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pyro_sde as sde
from pyro_sde import inference
from pyro_sde.engine import Unrepeatable, record_tape
from pyro_sde.inference import GRUGuide, NonFiniteError, PriorGuide, RenyiELBO, repeat

STEPS, CHANGE = 14, 9  # by then, a tape has been recorded, compared and used
FACTOR = 1.0


def waves(series=3):
    values = torch.randn(series, 12, 1, generator=torch.Generator().manual_seed(0)).cumsum(1) / 3
    return sde.TimeSeries(torch.arange(12) / 4, values)


def both_ways(monkeypatch, work):
    """What ``work`` gives, and how many runs were repeated; it must give the same without any."""
    made, found = [], []
    start = repeat.Repeat.__init__
    monkeypatch.setattr(repeat.Repeat, "__init__", lambda x: (start(x), made.append(x))[0])
    monkeypatch.setattr(repeat, "_LONGEST", np.inf)
    for _ in range(2):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        found.append((work(), dict(pyro.get_param_store().named_parameters()), torch.rand(1)))
        monkeypatch.setattr(repeat, "_is_unobserved", lambda: False)
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
    return found[0][0], sum(x.repeats for x in made)


def decaying(factor):
    def model(data):
        rate = pyro.param("rate", torch.tensor(1.0), constraint=dist.constraints.positive)
        scale = factor()
        process = sde.SDE(lambda t, z: -scale * rate * z, 0.5, dist.Normal(0.0, 1.0))
        with data.plate():
            sde.observe("x", sde.path("z", process, data), lambda t, z: dist.Normal(z, 0.3), data)

    return model


def train(model, batches, change=lambda: None, guide=PriorGuide, objective=None):
    adam = pyro.optim.Adam({"lr": 0.03})
    svi, losses = pyro.infer.SVI(model, guide(model), adam, objective or RenyiELBO()), []
    for step, batch in enumerate(batches):
        if step == CHANGE:
            change()
        losses.append(svi.step(batch))
    return losses


@pytest.mark.parametrize(
    ("guide", "objective"),
    [
        ("GRUGuide", "RenyiELBO"),
        ("DriftGuide", "EnKO"),
        ("LinearizedGuide", "FIVO"),
        ("PriorGuide", "PSVO"),
    ],
)
def test_training_is_the_same(monkeypatch, guide, objective):
    def work():
        guides, chosen = getattr(inference, guide), getattr(inference, objective)(4)
        model = sde.models.OrnsteinUhlenbeck()
        return train(model, [waves()] * STEPS, guide=guides, objective=chosen)

    assert both_ways(monkeypatch, work)[1] >= 3


def test_minibatches_share_a_tape(monkeypatch):
    def work():
        data = waves(9)
        batches = [x for _ in range(5) for x in data.minibatches(3)]
        return train(sde.models.LatentSDE(hidden_size=4), batches, guide=GRUGuide)

    assert both_ways(monkeypatch, work)[1] >= 8


def test_a_fit_and_its_queries_are_the_same(monkeypatch):
    def work():
        data, model = waves(1), sde.models.OrnsteinUhlenbeck()
        fit = sde.fit(model, data, steps=STEPS, method="svi", seed=0, progress=False)
        found = [query(data, draws=STEPS) for query in (fit.smooth, fit.filter)]
        found.append(fit.simulate(torch.arange(3), draws=STEPS))
        return fit.losses, [x[name].to_numpy() for x in found for name in x]

    assert both_ways(monkeypatch, work)[1] >= 20


def in_a_closure():
    factor = 1.0

    def change():
        nonlocal factor
        factor = 3.0

    return lambda: factor, change


def in_a_global():
    globals()["FACTOR"] = 1.0
    return lambda: FACTOR, lambda: globals().update(FACTOR=3.0)


def in_a_key():
    flags = {"slow": True}
    return lambda: 1.0 + ("fast" in flags), lambda: flags.update(fast=flags.pop("slow"))


def in_an_empty_list():
    more = []
    return lambda: 1.0 + sum(more), lambda: more.append(2.0)


def in_an_attribute():
    options = types.SimpleNamespace(inner=types.SimpleNamespace(factor=1.0))
    return lambda: options.inner.factor, lambda: setattr(options.inner, "factor", 3.0)


def in_a_slot():
    class Options:
        __slots__ = ("factor",)

    (options := Options()).factor = 1.0
    return lambda: options.factor, lambda: setattr(options, "factor", 3.0)


def in_a_class():
    class Base:
        factor = 1.0

    class Options(Base):
        def get(self):
            return self.factor

    return Options().get, lambda: setattr(Options, "factor", 3.0)


def in_a_module():
    config = types.ModuleType("config")
    config.factor = 1.0
    return lambda: config.factor, lambda: setattr(config, "factor", 3.0)


def in_an_array():
    array = np.ones(1)
    return lambda: float(array[0]), lambda: array.fill(3.0)


def in_a_tensor_changed_behind_torch():
    tensor = torch.ones(())
    return lambda: tensor, lambda: tensor.numpy().fill(3.0)


def in_a_branch_on_a_tensor():
    tensor = torch.ones(())
    return lambda: 3.0 if tensor > 2 else 1.0, lambda: tensor.fill_(5.0)


def in_a_tensor_read_as_a_list():
    tensor = torch.ones(2)
    return lambda: tensor.tolist()[0], lambda: tensor.fill_(3.0)


def in_a_tensor_put_in_another():
    tensor = torch.ones(())
    return lambda: torch.tensor([tensor, 0.0]).sum(), lambda: tensor.fill_(3.0)


def in_a_tensor_put_in_another_the_old_way():
    tensor = torch.ones(())
    return lambda: torch.Tensor([tensor, 0.0]).sum(), lambda: tensor.fill_(3.0)


def in_a_tensor_used_as_a_number():
    tensor = torch.ones(())
    return lambda: torch.full((), tensor) * math.exp(tensor), lambda: tensor.fill_(0.5)


def in_the_length_of_a_selection():
    tensor = torch.tensor([1.0, 0.0])
    return lambda: float(len(tensor[tensor > 0])), lambda: tensor.fill_(1.0)


def in_the_mode_of_a_network():
    layer, ones = nn.Dropout(0.5), torch.ones(8)
    return lambda: layer(ones).mean(), layer.eval


def in_a_hook():
    layer, one = nn.Identity(), torch.ones(())
    return lambda: layer(one), lambda: layer.register_forward_hook(lambda *x: 3 * x[-1])


def in_a_frozen_network():
    layer, one = nn.Linear(1, 1), torch.ones(1)
    return lambda: pyro.module("layer", layer)(one), lambda: layer.requires_grad_(False)


def in_the_store():
    return lambda: 1.0, lambda: pyro.get_param_store().__setitem__("rate", torch.tensor(3.0))


def in_running_means():
    layer, rows = nn.BatchNorm1d(1, affine=False), torch.arange(4.0)[:, None]
    return (
        lambda: layer(rows).mean() + layer.running_mean + layer.num_batches_tracked / 9,
        layer.eval,
    )


@pytest.mark.parametrize("make", [x for name, x in globals().items() if name.startswith("in_")])
def test_a_change_between_steps_acts_at_once(monkeypatch, make):
    def work():
        factor, change = make()
        return train(decaying(factor), [waves()] * STEPS, change)

    assert both_ways(monkeypatch, work)[1] >= 3


@pytest.mark.parametrize("name", ["values", "beta", "num_particles"])
def test_a_change_to_the_data_or_the_objective_acts_at_once(monkeypatch, name):
    def work():
        data, elbo = waves(), RenyiELBO()
        change = data.values.neg_ if name == "values" else lambda: setattr(elbo, name, 3)
        return train(decaying(lambda: 1.0), [data] * STEPS, change, objective=elbo)

    assert both_ways(monkeypatch, work)[1] >= 3


def test_side_effects_happen_once_a_step(monkeypatch, capsys):
    def work():
        counts = Counter()
        train(decaying(lambda: counts.update("a") or 1.0), [waves()] * STEPS)
        train(decaying(lambda: print("a") or 1.0), [waves()] * STEPS)
        train(decaying(lambda: sys.stdout.write("a") and 1.0), [waves()] * STEPS)
        return counts["a"], capsys.readouterr().out.count("a")

    assert both_ways(monkeypatch, work) == ((STEPS + 1, 2 * (STEPS + 1)), 0)


@pytest.mark.parametrize(
    "factor", [lambda: 1.0 + (random.random() < 0.1), lambda: 1.0 + (np.random.rand() < 0.1)]
)
def test_other_generators_are_never_passed_by(monkeypatch, factor):
    assert both_ways(monkeypatch, lambda: train(decaying(factor), [waves()] * 30))[1] == 0


def test_a_model_may_read_the_labels_of_a_minibatch(monkeypatch):
    def model(data):
        return decaying(lambda: 1.0 + (data.ids[0] == CHANGE))(data)

    both_ways(
        monkeypatch, lambda: train(model, [waves(STEPS).minibatch([i]) for i in range(STEPS)])
    )


def test_a_failure_during_a_repeat_is_explained():
    factor, elbo, data = torch.ones(()), RenyiELBO(), waves()
    guide = PriorGuide(model := decaying(lambda: factor))
    for _ in range(CHANGE):
        elbo.loss_and_grads(model, guide, data)
    assert elbo._repeat.repeats
    factor.fill_(torch.nan)
    with pytest.raises(NonFiniteError, match="series 0"):
        elbo.loss_and_grads(model, guide, data)


def test_handlers_see_every_run():
    elbo, data = RenyiELBO(), waves()
    guide = PriorGuide(model := decaying(lambda: 1.0))
    for _ in range(CHANGE):
        elbo.loss(model, guide, data)
    seen = []
    with pyro.poutine.block(hide_fn=lambda site: seen.append(site["name"])):
        elbo.loss(model, guide, data)
    assert elbo._repeat.repeats
    assert "x" in seen


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.flip(0),
    lambda a, b: a.T,
    lambda a, b: a.mul_(0.5),
    lambda a, b: a[0].copy_(b[1].clone()).expand(2, 2).clone(),
    lambda a, b: torch.ones(2, 2),
    lambda a, b: torch.tensor([[1.0, 2.0], [3.0, 4.0]]),
    lambda a, b: torch.rand(2, 2),
]


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 20)] * 2), max_size=12))
def test_a_tape_keeps_every_write_that_matters(program):
    def run(given, outside):
        found = [given.clone(), outside]
        for operation, a, b in program:
            found.append(operation(found[a % len(found)], found[b % len(found)]))
        return found[-1], found[len(found) // 2]

    outside, twin, first = torch.eye(2), torch.eye(2), torch.zeros(2, 2)
    tape = record_tape(lambda: run(first, outside), [first])
    for given_ in torch.randn(2, 2, 2):
        with torch.random.fork_rng():
            expected = run(given_, twin)
        torch.testing.assert_close((tape([given_]), outside), (expected, twin), rtol=0, atol=0)


def test_numpy_is_not_recorded():
    x = torch.ones(2)
    with pytest.raises(Unrepeatable, match="numpy"):
        record_tape(lambda: torch.as_tensor(x.numpy() * 2), [x])
