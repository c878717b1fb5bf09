"""Awkward tables and damaged files give a finite answer, or an error that is ours."""

import contextlib
import io
import math
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_mocap import AMC, ASF

import pyro_sde as sde
from pyro_sde.inference import FIVO, EnKO, NonFiniteError, RenyiELBO
from pyro_sde.workflow.ownership import default_dtype

TROUBLES = ["constant", "missing channel", "single", "gaps", "large", "outlier", "wide", "float64"]
MODELS = ["LatentSDE", "LocalLevel", "OrnsteinUhlenbeck"]
OBJECTIVES = [RenyiELBO(0, 4), EnKO(4), FIVO(4)]


@contextlib.contextmanager
def or_a_clear_error():
    """One that a `raise` of ours wrote, in whole sentences."""
    try:
        yield
    except (ValueError, NonFiniteError) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = "pyro_sde" in Path(last.filename).parts and last.line.startswith("raise")
        if not is_ours or not str(error).endswith((".", "?")):
            raise


def table(troubles, seed):
    random, rows = np.random.default_rng(seed), 1 if "single" in troubles else 8
    gaps = 10 ** random.uniform(-6, 6, (2, rows)) if "gaps" in troubles else np.ones((2, rows))
    values = random.normal(size=(2, rows, 6 if "wide" in troubles else 2)).cumsum(1)
    if "constant" in troubles:
        values[..., 0] = 3.0
    if "outlier" in troubles:
        values[0, rows // 2, -1] = 1e6
    if "missing channel" in troubles:
        values[..., 1] = np.nan
    frame = pd.DataFrame(values.reshape(2 * rows, -1) + 1e9 * ("large" in troubles))
    return frame.assign(t=gaps.cumsum(1).ravel(), id=np.repeat(["a", "b"], rows))


def fit_and_ask(troubles, model, objective, seed):
    with default_dtype(torch.float64 if "float64" in troubles else torch.float32):
        data = sde.TimeSeries.from_frame(table(troubles, seed), "t", "id")
    model = getattr(sde.models, model)()
    fit = sde.fit(
        model, data, objective=objective, steps=5, method="svi", seed=seed, progress=False
    )
    assert all(map(math.isfinite, fit.losses))
    for found in [
        fit.smooth(data, draws=2),
        fit.forecast(data, data.ahead(2), draws=2),
        fit.filter(data, draws=2, particles=16),
    ]:
        assert np.isfinite(found.x).all() and np.isfinite(found.z).all()


@pytest.mark.parametrize("trouble", TROUBLES[:-1])
@pytest.mark.parametrize("model", MODELS[:2])
def test_each_trouble_alone_gets_an_answer(trouble, model):
    fit_and_ask({trouble, "float64"}, model, EnKO(4), 0)


@settings(max_examples=12)
@given(
    st.sets(st.sampled_from(TROUBLES), min_size=2),
    st.sampled_from(MODELS),
    st.sampled_from(OBJECTIVES),
    st.integers(0, 99),
)
@example({"large", "gaps"}, "LatentSDE", OBJECTIVES[0], 0)
def test_troubles_together(troubles, model, objective, seed):
    with or_a_clear_error():
        fit_and_ask(troubles, model, objective, seed)


CSV = """id,t,x,dose,sex
a,2024-01-01,1.5,0,f
a,2024-01-15,<0.1,10,f
b,2024-02-20,n/a,,m
b,2024-03-01,2e3,5,m
"""
TOKENS = [
    *"\n\r\t\0,;|\"'.:-+<>#/ eTZ09é٣",
    "",
    "inf",
    "nan",
    "1e999",
    "9" * 30,
    "0001-01-01",
    "25:00",
    "end",
    "root",
    "rx",
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from([0, 0, 1, 2, 5, 30]), st.sampled_from(TOKENS)),
    min_size=1,
    max_size=4,
)


def damaged(content, edits):
    for share, length, token in edits:
        place = int(share * len(content))
        content = content[:place] + token.encode() + content[place + length :]
    return content


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@settings(max_examples=200)
@given(st.sampled_from(["csv", "csv", "xlsx", "parquet"]), EDITS)
def test_damaged_tables(folder, suffix, edits):
    path = folder / f"table.{suffix}"
    sde.write_table(pd.read_csv(io.StringIO(CSV)), path)
    path.write_bytes(damaged(path.read_bytes(), edits))
    with or_a_clear_error():
        data = sde.read_table(path, "t", "id", events=["dose"], covariates=["sex"], censored=["x"])
        assert data.times.isfinite().all() and not data.values.isinf().any()


@settings(max_examples=300)
@given(st.booleans(), EDITS)
def test_damaged_motion_capture(folder, is_skeleton, edits):
    for name, text, is_damaged in [("x.asf", ASF, is_skeleton), ("x.amc", AMC, not is_skeleton)]:
        (folder / name).write_bytes(damaged(text.encode(), edits * is_damaged))
    with or_a_clear_error():
        data = sde.read_mocap(folder / "x.asf", [folder / "x.amc"])
        assert data.values[data.observed].isfinite().all()


@pytest.fixture(scope="module")
def saved():
    return (Path(__file__).parent / "saved_fits" / "format_1_neural.safetensors").read_bytes()


@settings(max_examples=50)
@given(EDITS)
def test_damaged_fits(folder, saved, edits):
    (folder / "x.fit").write_bytes(content := damaged(saved, edits))
    if content != saved:
        with pytest.raises(ValueError, match="damaged"):
            sde.load(folder / "x.fit")


def test_a_gradient_whose_norm_overflows_leaves_the_parameters_finite():
    def model(data):
        steep = pyro.param("steep", torch.ones(4))
        pyro.factor("cliff", 3e38 * (steep - steep.detach()).sum())

    fit = sde.fit(model, sde.TimeSeries([0, 1], [0.0, 1.0]), steps=3, progress=False)
    assert fit.losses == [0, 0, 0]
