"""``TimeSeries``."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_sde as sde

NAN = np.nan
CLEAN = "id,t,level,flow\na,0,1.5,2\na,0.5,,3\nb,1,-0.25,1000\n"


def assert_same(first, second):
    torch.testing.assert_close(
        (first.times, first.values, first.lengths),
        (second.times, second.values, second.lengths),
        equal_nan=True,
    )


def clean():
    return sde.TimeSeries([[0, 0.5], [1]], [[[1.5, 2], [NAN, 3]], [[-0.25, 1000]]])


def test_ragged_series_are_padded():
    data = clean()
    assert data.times.tolist() == [[0, 0.5], [1, 1]]
    assert data.mask.tolist() == [[[True, True], [False, True]], [[True, True], [False, False]]]
    assert data[1].values.shape == (1, 1, 2)
    assert data[1].scales is data.scales


def test_times_keep_float64_and_the_arguments_are_not_shared():
    values = np.ones(2)
    data = sde.TimeSeries([1.7e9, 1.7e9 + 0.001], values)
    values[0] = 5
    assert float(data.times.diff()) == pytest.approx(0.001, rel=1e-3)
    assert data.values.flatten().tolist() == [1, 1]


def test_a_constant_channel_is_not_scaled_up_but_a_small_one_is():
    wave = np.sin(np.arange(50.0))
    values = np.stack([wave, 1e-5 + 3e-10 * wave, 1e-9 * wave, 1e4 + wave, 0 * wave], -1)
    spread = sde.TimeSeries(np.arange(50), values[None]).scales.spread / wave.std()
    assert spread.tolist() == pytest.approx([1, 1e-2, 1e-9, 1, 1e-2], rel=0.01, abs=0)


def test_a_masked_array_is_missing_where_masked():
    data = sde.TimeSeries([0, 1], np.ma.array([1.0, -999.0], mask=[False, True]))
    assert data.mask.flatten().tolist() == [True, False]


@given(st.integers(1, 12), st.integers(1, 14))
def test_minibatches_cover_each_series_once(series, size):
    data = sde.TimeSeries([0], torch.arange(float(series)).view(-1, 1, 1))
    batches = list(data.minibatches(size))
    assert sorted(i for batch in batches for i in batch.ids) == list(range(series))
    for batch in batches:
        assert batch.values.flatten().tolist() == batch.indices.tolist()
        assert batch.population == series


@pytest.mark.parametrize(
    ("times", "values", "message"),
    [
        ([0, 2, 1], [1, 2, 3], "times must be sorted.*Sort"),
        ([0, NAN, 1], [1, 2, 3], "times must be finite.*Drop"),
        ([0, 1, np.inf], [1, 2, 3], "times must be finite"),
        ([0, 1], [1, np.inf], "values must be finite.*NaN"),
        ([0, 1], [1, 1e300], "values must be finite"),
        ([[0, 1], []], [[1, 2], []], "series 1 is empty; remove"),
        ([0, 1], [[1, 2], [NAN, NAN]], "series 1 are all missing. Remove"),
        ([], [], "values"),
        ([0, 1, 2], np.ones((3, 3)), r"values must be \[series, time, channel\].*None"),
        ([0, 1, 2], np.ones((1, 2, 3)), "3 times but 2 rows"),
        (np.zeros((3, 2)), np.ones((2, 2, 1)), "one row of times for each"),
        ([[0], [0]], [np.ones((1, 2)), np.ones((1, 3))], "same channels"),
        ([0, 1], ["a", "b"], "values must be.*numbers"),
        (["01/02/2020"], [1], "or dates such as"),
        ([0, 1, 2], [1e8, 1e8 + 1, 1e8 + 3], "changes too little.*float64"),
    ],
)
def test_bad_arrays(times, values, message):
    with pytest.raises(ValueError, match=message):
        sde.TimeSeries(times, values)
