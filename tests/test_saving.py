"""A saved fit opens as it was, and a wrong file or model is refused."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
import xarray as xr
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyro_sde as sde
from pyro_sde.inference import EnKO, GRUGuide, LinearizedGuide, linear_warmup

FIXTURES = Path(__file__).parent / "saved_fits"
START = dist.Normal(torch.zeros(1), 1.0).to_event(1)


def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": np.repeat(["a", "=1+1"], 6),
            "day": np.tile(pd.date_range("2024-03-28", periods=6, tz="Europe/Paris"), 2),
            "x": ["<0.2", *map(str, rng.uniform(1, 2, 11).round(2))],
            "heat": rng.normal(size=12),
            "sex": np.repeat(["f", "m"], 6),
            "dose": [1, 0, 0, 2, 0, 0] * 2,
        }
    )
    return sde.TimeSeries.from_frame(
        frame, "day", "id", covariates=["heat", "sex"], events=["dose"], censored=["x"]
    )


def plain():
    return sde.TimeSeries(np.arange(8), np.random.default_rng(0).normal(size=(3, 8, 1)))


def quick(model, data, **options):
    return sde.fit(model, data, steps=5, seed=0, progress=False, **{"method": "svi"} | options)


def assert_same_answers(first, second):
    times = first.data.ahead(2)
    xr.testing.assert_identical(*(x.forecast(x.data, times, draws=4) for x in (first, second)))
    assert (first.notes, first.losses) == (second.notes, second.losses)
    assert repr(first.objective) == repr(second.objective)


def own(curve=torch.tanh, noise=0.5, width=3):
    network = nn.Sequential(nn.Linear(1, width), nn.Linear(width, 1))

    def model(data):
        pyro.module("network", network)
        sigma = pyro.sample("sigma", dist.LogNormal(0.0, noise))
        with data.plate():
            z = sde.path("z", sde.SDE(lambda t, z: curve(network(z)), sigma, START), data, dt=0.5)
            sde.observe("x", z, lambda t, z: dist.Normal(z, 0.5), data)

    return model


def test_a_new_process_gives_the_same_predictions(tmp_path):
    objective = EnKO(4, beta=linear_warmup(3))
    fit = quick(sde.models.LatentSDE(hidden_size=8), table(), objective=objective)
    fit.save(tmp_path / "fit")
    code = (
        "import sys, pyro_sde as sde; fit = sde.load(sys.argv[1]);"
        "print(sde.tidy(fit.forecast(fit.data, ['2024-04-05'], draws=5)).to_csv())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "fit"], text=True)
    assert (
        output.strip() == sde.tidy(fit.forecast(table(), ["2024-04-05"], draws=5)).to_csv().strip()
    )


def test_corrected_draws_and_float64_survive(tmp_path, float64):
    fit = quick(sde.models.LocalLevel(), plain(), method="auto")
    fit.save(tmp_path / "fit")
    torch.set_default_dtype(torch.float32)
    loaded = sde.load(tmp_path / "fit")
    assert_same_answers(fit, loaded)
    xr.testing.assert_identical(fit.posterior(), loaded.posterior())
    assert loaded.posterior().sigma.dtype == np.float64


def test_a_users_model_is_passed_in_and_checked(tmp_path):
    fit, path = quick(own(), plain()), tmp_path / "fit"
    fit.save(path)
    assert_same_answers(fit, sde.load(path, own()))
    with pytest.raises(ValueError, match="model of your own.*Pass that as model="):
        sde.load(path)
    for model, cause in [
        (own(curve=torch.sin), "the drift of 'z' differs"),
        (own(noise=0.6), "the prior of 'sigma' differs"),
        (own(width=4), "only one of them has 'param.network"),
        (sde.models.LocalLevel(), "only one of them"),
    ]:
        with pytest.raises(ValueError, match=f"not the model.*{cause}"):
            sde.load(path, model)


@pytest.mark.parametrize("kind", [GRUGuide, LinearizedGuide])
def test_an_autoguide_is_passed_in_too(tmp_path, kind):
    model = sde.models.LocalLevel()
    fit = quick(model, plain(), guide=kind(model, sites=AutoNormal))
    fit.save(tmp_path / "fit")
    assert_same_answers(fit, sde.load(tmp_path / "fit", model, kind(model, sites=AutoNormal)))
    with pytest.raises(ValueError, match="guide="):
        sde.load(tmp_path / "fit")


def test_damaged_foreign_and_newer_files(tmp_path):
    whole, path = (FIXTURES / "format_1_neural.safetensors").read_bytes(), tmp_path / "fit"
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    foreign = safetensors.torch.save({"a": torch.ones(2)})
    for content in (b"", whole[:100], whole[:-1], flipped, foreign, b"id,t,x\n" * 9):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short, damaged, or not a saved fit"):
            sde.load(path)
    path.write_bytes(whole.replace(b'"format_version":"1"', b'"format_version":"9"'))
    with pytest.raises(ValueError, match="format 9.*Upgrade"):
        sde.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "fit").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        quick(sde.models.LocalLevel(), plain()).save(tmp_path / "fit")
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.safetensors")), ids=lambda path: path.stem)
def test_fits_saved_by_earlier_versions_open(path):
    """Never write these files again: add others when the format changes."""
    fit, expected = sde.load(path), json.loads(path.with_suffix(".json").read_text())
    assert list(fit.data.ids) == expected["ids"]
    draws = fit.forecast(fit.data, expected["times"], draws=300).x
    # The expected values are from far more draws, so that other random numbers pass too.
    assert (np.abs(draws.mean("draw") - expected["mean"]) < 0.25 * np.array(expected["sd"])).all()
    np.testing.assert_allclose(draws.std("draw"), expected["sd"], rtol=0.25)
