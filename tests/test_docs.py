"""The manual's code runs, and its compatibility table is true."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_sde as sde
from pyro_sde import inference

ROOT = Path(__file__).parents[1]
PAGES = [
    x for x in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in x.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def test_commands(tmp_path):
    script = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "command.md").read_text(), re.DOTALL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["sh", "-ec", *script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True
    )
    assert {"forecast.xlsx", "wells.html"} < {x.name for x in tmp_path.iterdir()}


def test_the_api_reference_is_current():
    command = [sys.executable, ROOT / "docs" / "write_api.py"]
    assert subprocess.check_output(command, text=True) == (ROOT / "docs" / "api.md").read_text()


def table():
    """Each objective's cell under each heading."""
    text = (ROOT / "docs" / "inference.md").read_text().partition("## Compatibility")[2]
    lines = itertools.takewhile(bool, text[text.index("|") :].splitlines())
    (_, *heads), _, *rows = ([x.strip(" `") for x in line.strip("|").split("|")] for line in lines)
    return {name: dict(zip(heads, cells, strict=True)) for name, *cells in rows}


def process(kind):
    rate, initial = (
        pyro.param("rate", torch.tensor(0.5)),
        dist.Normal(torch.zeros(2), 1.0).to_event(1),
    )
    if kind == "Markov":
        return sde.Markov(lambda t, z: dist.Normal(rate * z, 0.5), initial)
    diffusion = {"Full-rank SDE": 0.5, "Low-rank SDE": torch.ones(2, 1), "ODE": None}[kind]
    return sde.SDE(lambda t, z: -rate * z.tanh(), diffusion, initial)


@pytest.mark.parametrize("kind", ["Full-rank SDE", "Low-rank SDE", "ODE", "Markov"])
@pytest.mark.parametrize("guide", ["LinearizedGuide", "GRUGuide", "PriorGuide", "Hand-written"])
@pytest.mark.parametrize("name", table())
def test_compatibility(name, guide, kind):
    def declare(data):
        return sde.path("z", process(kind), data, dt=0.5)

    def model(data):
        with data.plate():
            sde.observe("x", declare(data), lambda t, z: dist.Normal(z, 1.0), data)

    def written(data):
        with data.plate():
            declare(data)

    cells, data = table()[name], sde.TimeSeries([0, 1], torch.ones(1, 2, 2))
    objective = eval(name if "(" in name else name + "()", vars(inference))
    made = written if guide == "Hand-written" else getattr(inference, guide)(model)
    if cells[guide] == cells[kind] == "yes":
        assert torch.isfinite(torch.tensor(objective.loss_and_grads(model, made, data)))
        assert pyro.param("rate").grad.abs() > 0
    else:
        with pytest.raises(ValueError, match="needs|cannot"):
            objective.loss_and_grads(model, made, data)
