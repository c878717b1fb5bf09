"""Tables as people keep them give the clean table's result, or a message."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from test_data import CLEAN, NAN, assert_same, clean

import pyro_sde as sde
from pyro_sde.clock import Clock

LONG = "id,t,what,result\nb,1,flow,1000\na,0,level,1.5\na,0.5,Flow,3\na,0,flow,2\nb,1,level,-0.25\n"
FRAME = pd.DataFrame(
    {"id": ["b", "a", "a"], "t": [1, 0.5, 0], "level": [-0.25, None, 1.5], "flow": [1000, 3, 2]}
)


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "table.csv").write_bytes(text.encode(encoding))
    return sde.read_csv(tmp_path / "table.csv", time="t", series="id", **options)


def dated(tmp_path, *cells, **options):
    return read(tmp_path, "id;t;x\n" + "".join(f"a;{cell};1\n" for cell in cells), **options)


@given(st.permutations(range(3)))
def test_rows_in_any_order(order):
    data = sde.TimeSeries.from_frame(FRAME.iloc[order], time="t", series="id")
    assert_same(data, clean())
    assert (data.ids, data.channels) == (("a", "b"), ("level", "flow"))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        CLEAN.replace("id,t", " ID ,T"),
        CLEAN.replace(",,", ",n/a,"),
        CLEAN.replace("\n", ",\n"),
        "Wells, 2020\n\n" + CLEAN.replace("\nb", "\n\n,,,\nb") + "\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert_same(read(tmp_path, text), clean())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.5", "<0.1"), r"'level', line 2: '<0.1' is a limit.*censored=\['level'\]"),
        (CLEAN.replace("1.5", "low"), "'level', line 2: 'low' is not a plain number"),
        (CLEAN.replace("1000", '"1,000"'), "'flow', line 4"),
        ("id;t;x\na;1;1.234\n", "'x', line 2.*decimals or thousands"),
        (CLEAN.replace("b,1", "b,"), "'t', line 4.*not a finite time"),
        (CLEAN.replace("b,1", ",1"), "line 4.*names no series"),
        (CLEAN.replace("b,1", "b,01/02/2024"), "line 4.*all times as numbers"),
        (CLEAN + "Total,1.5,1.25,1005\n", "line 5.*summary"),
        (CLEAN + "b,2,3\n", "line 5: 3 cells"),
        (CLEAN.replace("id,t,", "id,when,"), "no header row"),
        (CLEAN.replace("flow", "level"), "different labels"),
        (CLEAN.replace("flow", ""), "no name"),
        ("id,t,x\n", "at least one row"),
    ],
)
def test_ambiguous_or_broken_files(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_other_encodings_must_be_named(tmp_path):
    with pytest.raises(ValueError, match="line 1, character 13.*encoding="):
        read(tmp_path, CLEAN.replace("flow", "débit"), "latin-1")
    data = sde.read_csv(tmp_path / "table.csv", "t", "id", encoding="latin-1")
    assert data.channels == ("level", "débit")


def test_labels_that_look_like_numbers_or_gaps_stay_apart(tmp_path):
    assert read(tmp_path, "id,t,x\n01,0,1\n1,0,2\nNA,0,3\n").ids == ("01", "1", "NA")
    assert read(tmp_path, "id,t,x\n10,0,1\n2,0,2\n").ids == (2, 10)


def test_a_long_table_and_its_repeated_measurements(tmp_path):
    options = {"variable": "what", "value": "result", "channels": ["level", "flow"]}
    assert_same(read(tmp_path, LONG, **options), clean())
    again = read(tmp_path, LONG + "b,1,flow,1001\n", **options)[1]
    np.testing.assert_array_equal(again.values[0], [[-0.25, 1000], [NAN, 1001]])
    assert again.times.tolist() == [[1, 1]]


def test_other_containers(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.to_csv(tmp_path / "a.TSV", sep="\t", index=False)
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="about")
        FRAME.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    for name in ("a.parquet", "a.TSV", "a.xlsx"):
        assert_same(sde.read_table(tmp_path / name, "t", "id"), clean())
    assert_same(sde.TimeSeries.from_frame(FRAME.set_index(["id", "t"]), "t", "id"), clean())
    values, times = clean().values.numpy(), (("id", "row"), [[0, 0.5], [1, NAN]])
    coords = {"id": ["a", "b"], "t": times, "kind": ["level", "flow"]}
    array = xr.DataArray(values, coords, ("id", "row", "kind"))
    for source in (array, array.to_dataset("kind")):
        assert_same(sde.TimeSeries.from_xarray(source, "t", "id"), clean())


def test_workbooks_that_cannot_be_read_with_certainty(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("copy")):
        for row in (["t", "x"], [datetime.date(2024, 2, 1), 1], [datetime.date(2024, 2, 3), "=B2"]):
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="sheet="):
        sde.read_table(tmp_path / "a.xlsx", "t")
    with pytest.raises(ValueError, match="'x', row 3: '=B2'"):
        sde.read_table(tmp_path / "a.xlsx", "t", sheet="copy")
    for name in ("b.xlsx", "b.parquet"):
        (tmp_path / name).write_text(CLEAN)
        with pytest.raises(ValueError, match="not a whole"):
            sde.read_table(tmp_path / name, "t")


@pytest.mark.parametrize(
    "cells",
    [
        ("2024-01-02", "2024-01-13"),
        ("2024/1/2 00:00", "2024/1/13 00:00"),
        ("02.01.2024", "13.01.2024"),
        ("1/2/2024", "1/13/2024"),
        ("1/2/24 12:00 AM", "1/13/24 12:00 AM"),
        ("2 Jan 2024", "13 January 2024"),
        ("Jan 2, 2024", "Jan 13, 2024"),
        ("02-Jan-24", "13-Jan-24"),
        ("20240102", "20240113"),
        ("2024-01-02T01:00+01:00", "2024-01-13T00:00Z"),
    ],
)
def test_spellings_of_dates(tmp_path, cells):
    data = dated(tmp_path, *cells)
    assert (data.clock.origin, data.times.tolist()) == ("2024-01-02", [[0, 11]])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            ("01/02/2024", "01/03/2024"),
            "line 2: '01/02/2024' could have its day or its month first",
        ),
        (("13/01/2024", "01/14/2024"), "line 3.*in the order of the other rows"),
        (("2024-01-02", "2024-13-01"), "line 3.*not a date"),
        (("2 Jan", "13 Jan"), "line 2.*with its year"),
        (("2024-01-02 10:00", "2024-01-02 12:00Z"), "line 3.*time zone"),
        (("1/13/68", "1/14/69"), "century"),
    ],
)
def test_ambiguous_dates(tmp_path, cells, message):
    with pytest.raises(ValueError, match=message):
        dated(tmp_path, *cells)


def test_a_date_format_a_unit_and_durations(tmp_path):
    data = dated(tmp_path, "01/02/2024", "08/02/2024", date_format="%d/%m/%Y", unit="w")
    assert (data.clock.origin, data.times.tolist()) == ("2024-02-01", [[0, 1]])
    assert dated(tmp_path, "0:30", "25:15:00").times.tolist() == [[0.5, 25.25]]
    assert dated(tmp_path, "-0:30", "1 days 02:00:00").times.tolist() == [[-0.5, 26]]


@pytest.mark.parametrize(
    ("dates", "times", "following"),
    [
        (["2023-11-15", "2023-12-15", "2024-02-15", "2024-03-15"], [0, 1, 3, 4], "2024-04-15"),
        (["2023-11-30", "2023-12-31", "2024-01-31"], [0, 1, 2], "2024-02-29"),
        (["2024-01-03", "2024-01-10", "2024-01-17"], [0, 7, 14], "2024-01-24"),
        (
            pd.bdate_range("2024-01-02", "2024-01-12").delete(1),
            [0, 2, 3, 6, 7, 8, 9, 10],
            "2024-01-15",
        ),
        (pd.date_range("2024-10-25", periods=4, tz="Europe/Berlin"), [0, 1, 2, 3], "2024-10-29"),
    ],
)
def test_dates_keep_to_their_calendar(dates, times, following):
    data = sde.TimeSeries(dates, np.ones(len(times)))
    assert data.times.tolist() == [times]
    assert data.ahead(1) == np.datetime64(following)


@given(st.sampled_from(["d", "mo", "y"]), st.integers(-1, 27), st.floats(-300, 300))
def test_a_clock_reads_back_what_it_shows(unit, lag, number):
    clock = Clock("2024-02-29", unit, lag=lag)
    assert clock.numbers(clock.moments([number])) == pytest.approx(number, abs=1e-9)


def test_dates_and_numbers_are_not_mixed_up():
    with pytest.raises(ValueError, match="numbers, but the data's are dates"):
        sde.TimeSeries(["2024-01-01", "2024-01-05"], [1, 2]).until(2025)
    with pytest.raises(ValueError, match="but the data's are numbers"):
        clean().until("2024-01-01")


def test_none_is_a_level_of_a_covariate(tmp_path):
    data = read(tmp_path, "id,t,x,drug\na,0,1,low\na,1,None,none\n", covariates="drug")
    assert data.covariates["drug=low"].values.tolist() == [[1, 0]]
    assert data.mask.flatten().tolist() == [True, False]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_written_durations_are_read_back(tmp_path, name):
    times = pd.to_timedelta([0, 2.5, 30.0001], unit="h")
    sde.write_table(pd.DataFrame({"time": times, "x": 1.0}), tmp_path / name)
    np.testing.assert_allclose(sde.read_table(tmp_path / name, "time").times, [[0, 2.5, 30.0001]])


def test_covariates_events_and_limits(tmp_path):
    text = "id;t;x;sex;kg;dose\n1;0;;F;70;2,5\n1;0;<0,1;;;\n1;2;0,5;;72;\n2;1;> 9;m;80;0\n"
    data = read(tmp_path, text, covariates=["sex", "kg"], events="dose", censored="x")
    torch.testing.assert_close(
        data.values[..., 0].nan_to_num(), torch.tensor([[0, 0.1, 0.5], [9, 0, 0]])
    )
    assert data.censoring[..., 0].tolist() == [[0, -1, 0], [1, 0, 0]]
    assert data.events["dose"].tolist() == [[0, 2.5, 0], [0, 0, 0]]
    assert data.covariates["sex=f"].tolist() == [1, 0]
    assert data.covariates["kg"].values.tolist() == [[70, 70, 72], [80, 80, 80]]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("a,0,1,4\na,0,2,5\n", {"events": "y"}, "twice at time 0"),
        ("a,0,1,\na,1,2,5\na,2,2,6\n", {"covariates": "y"}, "from the first time of series 'a'"),
        ("a,0,1,4\na,1,2,high\n", {"covariates": "y"}, "line 3.*only numbers, or only text"),
        ("a,0,1,4\n", {"variable": "y"}, "both variable= and value="),
    ],
)
def test_doubtful_extras(tmp_path, rows, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "id,t,x,y\n" + rows, **options)


def test_real_table(shared_data):
    path = shared_data / "tables" / "pbcseq.csv"
    data = sde.read_csv(path, "day", "id", ["bili", "chol"], covariates=["age", "sex", "edema"])
    assert (len(data), int(data.lengths.sum())) == (312, 1945)
    assert data.mask.sum((0, 1)).tolist() == [1945, 1945 - 821]
    assert [type(x) for x in data.covariates.values()] == [torch.Tensor] * 3 + [sde.PerTime]
