"""Long, ragged and large data, other devices, and the limits."""

import subprocess
import sys
import zipfile

import pyro
import pyro.distributions as dist
import pytest
import torch
from conftest import needs_cuda

import pyro_sde as sde
from pyro_sde import limits, subsets
from pyro_sde.engine import compiled, noise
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


def model(data):
    rate = pyro.param("rate", torch.tensor(0.5))
    with data.plate():
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        initial = dist.Normal(level[:, None], 1.0).to_event(1)
        process = sde.SDE(lambda t, z, level, push: rate * (level + push - z), 0.5, initial)
        inputs = {"level": level, "push": sde.PerTime(data.times.sin())}
        z = sde.path("z", process, data, dt=0.5, inputs=inputs)
        sde.observe("x", z, lambda t, z: dist.Normal(z, 0.3), data)


def ragged(*lengths):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(n, generator=generator) for n in lengths]
    return sde.TimeSeries([torch.arange(n) for n in lengths], values)


def loss_and_gradient(objective, guide, data):
    torch.manual_seed(1)
    loss = objective.differentiable_loss(model, guide, data)
    return loss, *torch.autograd.grad(
        loss, list(pyro.get_param_store()._params.values()), materialize_grads=True
    )


PAIRS = [
    (RenyiELBO(0, 4), DriftGuide),
    (EnKO(4), GRUGuide),
    (FIVO(4), LinearizedGuide),
    (PSVO(4), PriorGuide),
]


def test_long_and_short_series_run_apart_with_the_same_result(float64, monkeypatch):
    data, objective, guide = ragged(3, 40, 4, 2, 38), RenyiELBO(0, 4), DriftGuide(model)
    objective.loss(model, guide, data)
    original, sizes = compiled.Compiled.__call__, []

    def counted(run, carry, inputs, steps):
        sizes.extend([steps * run.rows[0]] * ("noise" in inputs))
        return original(run, carry, inputs, steps)

    # One key for all noise, since each group would otherwise draw its own.
    monkeypatch.setattr(noise.Normal, "draw", lambda *x: noise.Normal(*x, key=torch.tensor(5)))
    monkeypatch.setattr(compiled.Compiled, "__call__", counted)
    expected = loss_and_gradient(objective, guide, data[:])
    monkeypatch.setattr(subsets, "_LEAST_SAVING", 200)
    torch.testing.assert_close(loss_and_gradient(objective, guide, data[:]), expected)
    assert sizes == [5 * 79, 3 * 7, 2 * 79]


def test_queries_of_groups_keep_their_series_in_place(monkeypatch):
    def sharp(data):
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: -z, 1.0, dist.Normal(0.0, 1.0)), data, dt=0.5)
            sde.observe("x", z, lambda t, z: dist.Normal(z, 0.01), data)

    data = ragged(3, 40, 4, 2, 38)
    fit = sde.fit(sharp, data, seed=0, progress=False)
    evidence = fit.log_evidence(data, draws=1)
    monkeypatch.setattr(subsets, "_LEAST_SAVING", 200)
    found = torch.tensor(fit.smooth(data, draws=3).z.values)
    torch.testing.assert_close(
        found, data.values.expand_as(found), atol=0.05, rtol=0, equal_nan=True
    )
    assert fit.log_evidence(data, draws=1) == pytest.approx(
        evidence, abs=0.01
    )  # the guide is exact


@pytest.mark.parametrize(("objective", "kind"), PAIRS[:3])
def test_checkpointed_backpropagation_gives_the_same_gradient(
    objective, kind, float64, monkeypatch
):
    data, guide = ragged(30, 20), kind(model)
    objective.loss(model, guide, data)
    expected = loss_and_gradient(objective, guide, data[:])
    monkeypatch.setattr(noise, "AT_ONCE", 200)
    torch.testing.assert_close(loss_and_gradient(objective, guide, data[:]), expected)


@pytest.mark.parametrize(("objective", "kind"), PAIRS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_gpus_executor_gives_the_same_gradient(objective, kind, device, replay_on, float64):
    data, guide = ragged(5, 3), kind(model)
    objective.loss(model, guide, data)
    expected = loss_and_gradient(objective, guide, data[:])
    with replay_on(device):
        torch.testing.assert_close(loss_and_gradient(objective, guide, data[:]), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_the_gpus_executor_answers_every_query(device, replay_on, float64):
    data = ragged(5, 3)

    def answers(**options):
        fit = sde.fit(
            sde.models.LatentSDE(latent_dim=2), data, steps=3, seed=0, progress=False, **options
        )
        found = [fit.smooth(data, draws=2), fit.filter(data, draws=2, particles=16)]
        found += [fit.forecast(data, [6.5], draws=2), fit.simulate([0, 1], draws=2)]
        return fit.log_evidence(data, draws=1), [torch.tensor(x.x.values) for x in found]

    expected = answers()
    with replay_on(device):
        torch.testing.assert_close(answers(device=device), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "is not there"), ("gpu", "must be 'cpu'")]
)
def test_a_device_that_is_not_there_is_refused(device, message):
    with pytest.raises(ValueError, match=message):
        sde.fit(model, ragged(3), device=device)


CAPPED = """
import resource, sys, torch, pyro_sde as sde
data = sde.TimeSeries(torch.arange(50), torch.randn(4, 50, 1))
fit = sde.fit(sde.models.LatentSDE(), data, steps=1, progress=False)
fit.smooth(data, draws=1)
with open(sys.argv[1], "wb") as file:
    file.truncate(10**10)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
for attempt in [
    lambda: sde.read_csv(sys.argv[1], "t"),
    lambda: sde.TimeSeries([[0.0]] * 5000 + [torch.arange(10**5)], [[0.0]] * 5000 +
        [torch.ones(10**5)]),
    lambda: sde.fit(sde.models.LatentSDE(steps_per_gap=10**7), data),
    lambda: sde.fit(sde.models.LatentSDE(), data, objective=sde.inference.FIVO(10**9),
        progress=False),
    lambda: sde.fit(sde.models.LatentSDE(), data, objective=sde.inference.EnKO(10**5),
        progress=False),
    lambda: sde.fit(sde.models.LatentSDE(), data, objective=sde.inference.PSVO(10**5),
        progress=False),
    lambda: fit.posterior(10**12),
    lambda: fit.smooth(data, draws=10**6),
    lambda: fit.smooth(data, particles=10**6),
    lambda: fit.filter(data, particles=10**9),
    lambda: fit.forecast(data, [1e12]),
    lambda: fit.simulate([0, 1], series=10**10),
    lambda: fit.log_evidence(data, particles=10**9),
]:
    try:
        attempt()
    except ValueError as error:
        print("over the limit" in str(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_input_past_a_limit_is_refused_before_it_takes_memory(tmp_path):
    run = subprocess.run(
        [sys.executable, "-c", CAPPED, tmp_path / "vast.csv"], capture_output=True, text=True
    )
    assert run.stdout.split() == ["True"] * CAPPED.count("lambda"), run.stderr


def test_a_workbook_is_judged_by_its_unpacked_size(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "small.xlsx", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("sheet.xml", bytes(10**6))
    monkeypatch.setattr(limits, "WORKBOOK", limits.Limit(10**5, "bytes"))
    with pytest.raises(ValueError, match="1,000,000 bytes, over the limit"):
        sde.read_table(tmp_path / "small.xlsx", "t")


def test_values_changed_in_place_between_steps_are_seen():
    data, objective, guide = ragged(5, 4), RenyiELBO(0, 4), GRUGuide(model)
    objective.loss(model, guide, data)
    data.values[0, 1:3] = torch.tensor([[torch.nan], [4.0]])
    found, expected = (loss_and_gradient(objective, guide, x) for x in (data, data[:]))
    torch.testing.assert_close(found, expected)


def test_a_long_uncompiled_path_is_freed_without_overflowing_the_stack():
    script = """
import torch
from pyro_sde.engine import eager, scan
from pyro_sde.parameters import leaves
w = torch.ones((), requires_grad=True)
def step(carry, inputs):
    z = carry["z"] * w * w * w * w * w * w * w * w
    return {"z": z, "fixed": carry["fixed"]}, {"y": z * w}
with eager():
    loss = scan(step, {"z": torch.ones(1, 1), "fixed": w.expand(1, 1)}, {"x": torch.zeros(12_000, 1,
    1)})[1]["y"].sum()
torch.autograd.grad(loss, list(leaves(loss)))
del loss
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
