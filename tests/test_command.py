"""The command, its tables and its report, and the backtests behind ``compare``."""

import base64
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import pyro_sde as sde
from pyro_sde.workflow.command.cli import app
from pyro_sde.workflow.scores import crps

NAME, LABEL = "<script>$x_{$", "=1+1"
MODEL = """
import pyro, pyro.distributions as dist, torch
import pyro_sde as sde

def walk(data):
    sigma = pyro.param("sigma", torch.tensor(1.0), constraint=dist.constraints.positive)
    start = dist.Normal(torch.zeros(1), 10.0).to_event(1)
    with data.plate():
        z = sde.path("z", sde.SDE(lambda t, z: 0 * z, sigma, start), data, dt=1)
        sde.observe("x", z, lambda t, z: dist.Normal(z, 0.1), data)

def explodes(data):
    with data.plate():
        z = sde.path("z", sde.SDE(lambda t, z: z**9, None, torch.full((1,), 9.0)), data, dt=1)
        sde.observe("x", z, lambda t, z: dist.Normal(z, pyro.param("noise", torch.ones(()))), data)
"""


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == code, (result.output, result.exception)
    return result


def table_of(*arguments):
    return pd.read_csv(io.StringIO(run(*arguments).stdout))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two random walks with dates, gaps, a limit and awkward names; and a fit to them."""
    folder, rng = tmp_path_factory.mktemp("command"), np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=40)
    cells = rng.normal(size=(2, 40)).cumsum(1).round(2).astype(str).astype(object)
    cells[0, 10], cells[0, 20] = "n/a", f"<{float(cells[0, 19]) + 0.3:.2f}"
    frame = pd.DataFrame(
        {"Id": np.repeat([LABEL, "b"], 40), "Day": [*days] * 2, NAME: cells.ravel()}
    )
    frame.to_csv(folder / "walks.csv", sep=";", index=False)
    (folder / "models.py").write_text(MODEL)
    result = run("fit", *reading(folder), "--model", "local-level", "--out", folder / "fit")
    assert "Importance sampling" in result.stderr
    found = pd.read_csv(io.StringIO(result.stdout)).set_index("site")
    assert found.loc["sigma", "name"] == NAME
    assert found.loc["sigma", "q0.05"] < 1 < found.loc["sigma", "q0.95"]
    return folder


def reading(folder):
    return folder / "walks.csv", "--time", "day", "--series", "id", "--censored", NAME


def test_a_forecast_is_the_librarys_with_dates_given_back(folder):
    found = table_of("forecast", folder / "fit", "--horizon", 2, "--quantiles", "0.1,0.9")
    assert list(found) == ["series", "time", "channel", "mean", "sd", "q0.1", "q0.9"]
    assert list(found.time) == ["2024-02-10", "2024-02-11"] * 2
    fit = sde.load(folder / "fit")
    draws = fit.forecast(fit.data, ["2024-02-10", "2024-02-11"], draws=400).x
    assert draws.time.dtype.kind == "M"
    np.testing.assert_allclose(found["q0.9"], draws.quantile(0.9, "draw").values.ravel(), 1e-5)


def test_another_table_is_read_the_same_way_and_keeps_its_own_dates(folder, tmp_path):
    (tmp_path / "new.csv").write_text(f"ID,DAY,{NAME}\nc,30.06.2025,5\nc,01.07.2025,5\n")
    found = table_of("forecast", folder / "fit", tmp_path / "new.csv", "--at", "2025-07-05")
    assert (found.series[0], found.time[0]) == ("c", "2025-07-05")
    assert (found["mean"][0], found.sd[0]) == pytest.approx((5, 2), abs=0.45)


def test_impute_keeps_measurements_and_respects_limits(folder):
    found, given = table_of("impute", folder / "fit"), pd.read_csv(folder / "walks.csv", sep=";")
    assert list(found.index[found.imputed]) == [10, 20]
    np.testing.assert_array_equal(
        found.value[~found.imputed], given[NAME][~found.imputed].astype(float)
    )
    assert found.value[10] == pytest.approx((found.value[9] + found.value[11]) / 2, abs=0.4)
    assert found["q0.95"][20] < float(given[NAME][20][1:])


def test_large_values_keep_their_digits(tmp_path):
    values = 10**8 + np.random.default_rng(0).normal(0, 9, 30).cumsum().round().astype(int)
    pd.DataFrame({"x": values}).to_csv(tmp_path / "a.csv", index_label="t")
    options = "--time", "t", "--model", "local-level", "--method", "svi", "-o", tmp_path / "fit"
    assert 5 < table_of("fit", tmp_path / "a.csv", *options)["mean"][0] < 13
    assert list(table_of("impute", tmp_path / "fit", "--draws", 2).value) == list(values)


@pytest.mark.slow
def test_planned_doses_of_a_patient_with_no_samples_in_a_long_table(tmp_path):
    rows = ["0:00,dose,10", "1:00,level,3", "2:00,level,4", "4:00,level,3", "8:00,level,1"]
    (tmp_path / "a.csv").write_text("t,what,x\n" + "\n".join(rows))
    (tmp_path / "b.csv").write_text("t,what,x\n0:00,dose,20\n0:30,level,\n1:00,doses,20")
    table = "--time", "t", "--variable", "what", "--value", "x", "--events", "dose"
    fit = tmp_path / "fit"
    run(
        "fit",
        tmp_path / "a.csv",
        *table,
        "--model",
        "one-compartment",
        "--method",
        "svi",
        "-o",
        fit,
    )
    result = run(
        "forecast", fit, tmp_path / "b.csv", "--every", "120min", "--horizon", 1, "--draws", 50
    )
    assert "not read: ['doses']" in result.stderr
    found = pd.read_csv(io.StringIO(result.stdout))
    assert (found.time[0], found["q0.5"][0]) == ("2:00:00", pytest.approx(8, rel=0.3))


def test_names_stay_text_in_exported_tables(folder, tmp_path):
    for suffix in ("csv", "xlsx", "parquet"):
        run("forecast", folder / "fit", "--draws", 5, "--out", tmp_path / f"out.{suffix}")
    assert pd.read_csv(tmp_path / "out.csv").series[0] == "'" + LABEL
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == (LABEL, "s")
    assert pd.read_parquet(tmp_path / "out.parquet").series[0] == LABEL


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def labels(self):
        pictures = [
            base64.b64decode(x.removeprefix("data:image/svg+xml;base64,")) for x in self.sources
        ]
        return {text for x in pictures for text in ElementTree.fromstring(x).itertext()}


def test_the_report_is_self_contained_and_names_stay_text(folder, tmp_path):
    run("report", folder / "fit", "--out", tmp_path / "a.html", "--title", "<b>", "--strict")
    page = Page(tmp_path / "a.html")
    assert not page.tags & {"script", "b", "link"}
    assert NAME in page.text and "All checks pass" in page.text
    assert len(page.sources) == 4
    assert {NAME, f"series {LABEL}", "below this"} <= page.labels()


def test_a_users_model_and_a_failed_check(folder, tmp_path):
    model, saved = f"{folder / 'models.py'}:walk", tmp_path / "fit"
    (tmp_path / "jumpy.csv").write_text("t,x\n" + "".join(f"{i},{i % 2 * 90}\n" for i in range(30)))
    options = "--time", "t", "--model", model, "--objective", "renyi:alpha=0.5", "--steps", 2
    assert list(table_of("fit", tmp_path / "jumpy.csv", *options, "-o", saved).site) == ["sigma"]
    assert "Pass that as --model" in run("forecast", saved, code=3).stderr
    result = run("report", saved, "--model", model, "-o", tmp_path / "a.html", "--strict", code=5)
    assert "FAIL interval coverage" in result.stderr


def test_errors_name_their_cause_and_lose_nothing(folder, tmp_path):
    out, before = ("--out", tmp_path / "fit"), (folder / "walks.csv").read_bytes()
    for arguments, code, message in [
        ((*reading(folder)[:5], "--model", "local-level", *out), 3, "line 22.*pass --censored '<"),
        ((*reading(folder), "--model", "sir", *out), 3, "sir:population=POPULATION"),
        ((*reading(folder), "--model", "sir:population=many", *out), 3, "has a wrong one"),
        ((*reading(folder), "--model", "lorenz", *out), 3, "needs 3 of the channels"),
        ((*reading(folder), "--model", "arima", *out), 3, "no model.*local-level"),
        ((*reading(folder), "--model", "absent.py:f", *out), 3, "absent.py"),
        ((*reading(folder), "--model", f"{folder}/models.py:explodes", *out), 4, "steps in a row"),
        ((*reading(folder), "--model", "ckls", "--out", folder / "walks.csv"), 2, "overwrite"),
        ((*reading(folder), "--model", "ckls", "--out", tmp_path / "no" / "fit"), 2, "folder"),
    ]:
        assert re.search(message, run("fit", *arguments, code=code).stderr), message
    assert "not a saved fit" in run("forecast", folder / "walks.csv", code=3).stderr
    assert not list(tmp_path.iterdir()) and (folder / "walks.csv").read_bytes() == before


def test_compare_against_what_a_random_walk_must_give(folder, tmp_path):
    steps = np.random.default_rng(1).normal(size=(30, 20))
    frame = pd.DataFrame(steps.cumsum(1)).stack().rename_axis(["id", "t"]).rename("x").reset_index()
    frame.to_csv(tmp_path / "a.csv", index=False)
    options = "--time", "t", "--series", "id", "--model", f"{folder / 'models.py'}:walk"
    found = table_of("compare", tmp_path / "a.csv", *options, "--objective", "fivo")
    assert list(found.model[1:]) == ["hold last", "linear"]
    assert list(found.n) == [240] * 3
    held_out, paths = steps[:, 12:], steps.cumsum(1)
    assert found.crps[1] == pytest.approx(np.abs(held_out).mean(), rel=1e-4)
    lines = [np.polyval(np.polyfit(range(5), paths[:, i - 5 : i].T, 1), 5) for i in range(12, 20)]
    assert found.rmse[2] == pytest.approx(np.sqrt(np.mean((lines - paths.T[12:]) ** 2)), rel=1e-4)
    # A forecast that had seen its target would do far better than this.
    assert found.rmse[0] == pytest.approx(found.rmse[1], rel=0.03)
    assert found.evidence[0] == pytest.approx(stats.norm.logpdf(held_out).mean(), abs=0.03)
    assert found.coverage[0] == pytest.approx((np.abs(held_out) < 1.645).mean(), abs=0.04)


def test_crps_matches_the_normals_closed_form():
    draws, x = np.random.default_rng(0).normal(size=(5, 40_000)), 0.7
    exact = x * (2 * stats.norm.cdf(x) - 1) + 2 * stats.norm.pdf(x) - np.pi**-0.5
    scores = crps(draws, np.full(40_000, x))
    assert scores.mean() == pytest.approx(exact, abs=4 * scores.std() / 200)


def test_a_fit_learns_nothing_from_the_data_cut_off_it():
    values = np.random.default_rng(0).normal(size=20)
    fits = [
        sde.fit(
            sde.models.LocalLevel(),
            sde.TimeSeries(np.arange(20), values + shift * (np.arange(20) > 9)).until(9),
            steps=3,
            method="svi",
            seed=0,
            progress=False,
        )
        for shift in (0, 1000)
    ]
    assert fits[0].losses == fits[1].losses


@pytest.mark.slow
def test_demo(tmp_path):
    result = run("demo", "--out", tmp_path)
    rows = [re.match(r"(.*?) {2,}([\d.]+)", line) for line in result.stdout.splitlines()[1:5]]
    errors = {row[1]: float(row[2]) for row in rows}
    assert max(errors["Rényi, α = 0"], errors["EnKO"]) < errors["training mean"] / 4
    assert (tmp_path / "forecasts.png").read_bytes().startswith(b"\x89PNG")
    assert "withheld" in Page(tmp_path / "report.html").labels()
