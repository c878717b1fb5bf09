"""Several processes, and what survives Ctrl-C, a kill, a full disk and divergence."""

import errno
import math
import os
import signal
import socket
import subprocess
import sys

import long_run
import pyro
import pyro.distributions as dist
import pytest
import torch
from typer.testing import CliRunner

import pyro_sde as sde
from pyro_sde.inference import LinearizedGuide, NonFiniteError, PriorGuide, RenyiELBO
from pyro_sde.workflow import archive, checkpoints
from pyro_sde.workflow.command.cli import app

pytestmark = pytest.mark.usefixtures("float64")


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def assert_same_fit(found, expected, tolerance=0):
    torch.testing.assert_close(found.params, expected.params, rtol=tolerance, atol=tolerance)
    assert found.losses == pytest.approx(expected.losses, rel=tolerance, abs=0)
    assert found.notes == expected.notes


def test_two_processes_give_one_processs_fit_even_after_one_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRO_SDE_CACHE", str(tmp_path / "kernels"))  # which both fill at once
    out = tmp_path / "run"
    assert torchrun(long_run.__file__, out, 7).returncode != 0
    assert 0 < len(sde.load(f"{out}.checkpoint", long_run.model).losses) <= 7
    assert not list(tmp_path.glob("run.fit*"))
    finished = torchrun(long_run.__file__, out, 2)  # which a fit that started afresh would reach
    assert finished.returncode == 0, finished.stderr
    assert [x.name for x in tmp_path.glob("run.fit*")] == ["run.fit0"]
    assert_same_fit(sde.load(f"{out}.fit0", long_run.model), long_run.fit(), 1e-7)
    torch.testing.assert_close(*(torch.load(f"{out}.neural{x}") for x in (0, 1)), rtol=0, atol=0)
    for rank in range(2):
        found = torch.load(f"{out}.gradients{rank}")
        torch.testing.assert_close(found, long_run.gradients(), rtol=1e-10, atol=1e-10)
        assert {"noise", "guide.shared.loc", "guide.effects.loc"} <= set(found[1])


def pressing_ctrl_c(at):
    pressed = []

    def each_step(step):
        if step == at and not pressed:
            pressed.append(signal.raise_signal(signal.SIGINT))
        return 1.0

    return each_step


@pytest.mark.parametrize("options", [{}, {"guide": LinearizedGuide, "batch_size": 7}])
def test_ctrl_c_gives_the_fit_so_far_and_resuming_equals_not_stopping(options, tmp_path):
    path = tmp_path / "checkpoint"
    stopped = long_run.fit(pressing_ctrl_c(4), checkpoint=path, **options)
    assert stopped.was_interrupted and len(stopped.losses) == 5
    assert stopped.smooth(long_run.series(), draws=2).z.notnull().any()
    torch.testing.assert_close(
        sde.load(path, long_run.model).params, stopped.params, rtol=0, atol=0
    )
    with pytest.raises(KeyboardInterrupt):
        stopped.finished()
    resumed = long_run.fit(pressing_ctrl_c(2), checkpoint=path, **options)
    assert_same_fit(resumed, long_run.fit(**options))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_fit_of_several_stages_resumes_from_any_of_them(tmp_path, monkeypatch):
    """An ODE is fitted to its beginnings first, and then has its step checked."""

    def decay(data):
        rate = pyro.param("rate", torch.tensor(0.3))
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: -rate * z, None, torch.ones(1)), data)
            sde.observe("x", z, lambda t, z: dist.Normal(z, 0.1), data)

    times, copies, write = torch.arange(20) / 4, [], archive.write
    data = sde.TimeSeries(times, (-times).exp())

    def keeping(path, content):
        write(path, content)
        copies.append(path.read_bytes())

    def fit():
        return sde.fit(
            decay, data, seed=0, progress=False, checkpoint=tmp_path / "x", checkpoint_every=0.3
        )

    monkeypatch.setattr(archive, "write", keeping)
    expected = fit()
    assert len(archive.read(tmp_path / "x")["progress"]["results"]) >= 3
    for copy in (copies[len(copies) // 2], copies[-1]):
        (tmp_path / "x").write_bytes(copy)
        assert_same_fit(fit(), expected)


def test_a_kill_in_the_middle_of_a_write_leaves_the_last_checkpoint(tmp_path):
    script = f"""
import os, signal, sys
sys.path.insert(0, {os.path.dirname(long_run.__file__)!r})
import long_run
writes = []
os.fsync = lambda file: writes.append(1) or len(writes) < 6 or os.kill(os.getpid(), signal.SIGKILL)
long_run.main({str(tmp_path / "run")!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert len(sde.load(tmp_path / "run.checkpoint", long_run.model).losses) == 5
    assert_same_fit(long_run.fit(checkpoint=tmp_path / "run.checkpoint"), long_run.fit())
    assert not list(tmp_path.glob(".*"))


def test_a_full_disk_costs_neither_the_fit_nor_the_last_checkpoint(tmp_path, monkeypatch):
    def filling(step):
        def full(file):
            raise OSError(errno.ENOSPC, "No space left on device")

        if step == 4:
            monkeypatch.setattr(os, "fsync", full)
        return 1.0

    path = tmp_path / "checkpoint"
    with pytest.warns(UserWarning, match="without a new checkpoint.*No space"):
        found = long_run.fit(filling, checkpoint=path, checkpoint_every=0)
    monkeypatch.undo()
    assert list(tmp_path.iterdir()) == [path]
    assert 0 < len(sde.load(path, long_run.model).losses) <= 4
    assert_same_fit(long_run.fit(checkpoint=path), found)


def test_another_fits_file_is_neither_resumed_nor_overwritten(tmp_path):
    path = tmp_path / "checkpoint"
    found = long_run.fit(checkpoint=path, steps=2)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="its steps is 2, not 3"):
        long_run.fit(checkpoint=path, steps=3)
    with pytest.raises(ValueError, match="its data differ"):
        sde.fit(long_run.model, long_run.series()[1:], checkpoint=path)
    other = pyro.poutine.condition(long_run.model, {"rate": torch.tensor(1.0)})
    with pytest.raises(ValueError, match="no checkpoint of this fit: only one of them has"):
        options = {"guide": sde.inference.GRUGuide, "batch_size": 3, "steps": 2, "seed": 0}
        sde.fit(other, long_run.series(), objective=found.objective, checkpoint=path, **options)
    assert path.read_bytes() == before
    found.save(path)
    with pytest.raises(ValueError, match="it is a finished fit"):
        long_run.fit(checkpoint=path, steps=2)


def test_the_command_goes_on_after_ctrl_c(tmp_path, monkeypatch):
    table, out = tmp_path / "table.csv", tmp_path / "out.fit"
    table.write_text("t,x\n" + "".join(f"{i},{math.sin(i):.3f}\n" for i in range(9)))
    command = ["fit", str(table), "--time", "t", "--model", "latent-sde", "--steps", "6", "--out"]
    after_step = checkpoints.Journal.after_step

    def pressing(journal, data, done):
        pressing_ctrl_c(3)(len(done.losses))
        after_step(journal, data, done)

    assert CliRunner().invoke(app, [*command, str(tmp_path / "whole.fit")]).exit_code == 0
    monkeypatch.setattr(checkpoints.Journal, "after_step", pressing)
    assert CliRunner().invoke(app, [*command, str(out)]).exit_code == 130
    assert not out.exists()
    assert CliRunner().invoke(app, [*command, str(out)]).exit_code == 0
    assert_same_fit(sde.load(out), sde.load(tmp_path / "whole.fit"))
    assert not list(tmp_path.glob("*.checkpoint"))


def with_emission(emission, drift=lambda t, z: -z):
    def model(data):
        w = pyro.param("w", torch.tensor(1.0))
        with data.plate():
            z = sde.path("z", sde.SDE(drift, 0.01, torch.zeros(1)), data, dt=0.5)
            sde.observe("x", z, lambda t, z: emission(w, z), data)

    return model


def test_a_fit_that_steps_over_a_cliff_goes_back():
    """The noise's square is unconstrained, and a bold rate takes it below zero."""
    values = 0.3 * torch.randn(1, 200, 1)
    model = with_emission(lambda w, z: dist.Normal(z, w.sqrt()))
    fit = sde.fit(
        model,
        sde.TimeSeries(torch.arange(200), values),
        guide=PriorGuide,
        objective=RenyiELBO(),
        steps=250,
        learning_rate=0.5,
        seed=0,
        progress=False,
    )
    assert any(map(math.isnan, fit.losses)) and "went back" in fit.notes[-1]
    assert float(fit.params["w"]) == pytest.approx(float(values.square().mean()), rel=0.05)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_fit_that_cannot_go_on_names_the_series_and_time(batch_size):
    values = torch.zeros(3, 6, 1)
    values[1, 4] = 50
    data = sde.TimeSeries(torch.arange(6) + 10, values, ids=["a", "b", "c"])
    model = with_emission(lambda w, z: dist.Uniform(z - w - 5, z + w + 5))
    with pytest.raises(NonFiniteError, match="in 'z' of series 'b' at time 14\\. "):
        sde.fit(
            model,
            data,
            guide=PriorGuide,
            objective=RenyiELBO(),
            batch_size=batch_size,
            steps=100,
            learning_rate=1e-3,
            progress=False,
        )


def test_a_gradient_that_is_not_finite_is_traced_to_its_time():
    model = with_emission(
        lambda w, z: dist.Normal(z, 1.0),
        lambda t, z: pyro.param("w") * ((z * (t != 2)) ** 2 + (t != 2)).sqrt(),
    )
    with pytest.raises(NonFiniteError, match="gradient is not, in 'z' of series 0 at time 2\\. "):
        RenyiELBO().loss_and_grads(
            model, PriorGuide(model), sde.TimeSeries(torch.arange(6), torch.zeros(6))
        )
