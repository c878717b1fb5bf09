"""The solver: its grids, its order and its limit."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import torchsde
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_mean

import pyro_sde as sde
from pyro_sde.grid import grid_through

pytestmark = pytest.mark.usefixtures("float64")


def solve(process, times, dt, series=1, noise=None, **options):
    data = sde.TimeSeries.unobserved(times, series=series)
    with pyro.condition(data={} if noise is None else {"z_noise": noise}), data.plate():
        return sde.path("z", process, data, dt=dt, **options).states


def as_noise(increments, dt):
    """``[series, step, noise]``, after the step of length 0 at the start."""
    return torch.cat([torch.zeros_like(increments[:, :1]), increments / math.sqrt(dt)], 1)


def slope(steps, errors):
    return np.polyfit(np.log(steps), np.log(errors), 1)[0]


@pytest.mark.parametrize(("method", "order"), [("euler", 1), (None, 4)])
def test_order_without_noise(method, order):
    process = sde.SDE(lambda t, z: z * t.cos(), None, torch.ones(1), method)
    steps = [0.1, 0.05, 0.025]
    errors = [abs(solve(process, [0, 2], dt)[0, -1, 0] - math.exp(math.sin(2))) for dt in steps]
    assert slope(steps, errors) == pytest.approx(order, abs=0.15)


def test_strong_order_is_one_half_and_the_limit_is_ito():
    process = sde.SDE(lambda t, z: 0.2 * z, lambda t, z: 0.8 * z, torch.ones(1))
    fine = torch.randn(4000, 256, 1) / 16
    exact = torch.exp(0.2 - 0.8**2 / 2 + 0.8 * fine.sum(1))
    steps, errors = [1 / 16, 1 / 64, 1 / 256], []
    for dt in steps:
        noise = as_noise(fine.view(4000, round(1 / dt), -1, 1).sum(2), dt)
        errors.append((solve(process, [0, 1], dt, 4000, noise)[:, -1] - exact).abs().mean())
    assert slope(steps, errors) == pytest.approx(0.5, abs=0.05)
    assert errors[-1] < 0.035  # a Stratonovich limit would be 0.46 away


@pytest.mark.parametrize("noise_type", ["diagonal", "general"])
def test_agrees_with_torchsde_on_a_shared_brownian_path(noise_type):
    width, dt = (2, 1 / 32) if noise_type == "diagonal" else (3, 1 / 32)
    mix = torch.randn(2, width)

    class Equation:
        sde_type = "ito"

        def f(self, t, z):
            return torch.stack([z[:, 1], -z[:, 0].sin()], -1) + t.cos()

        def g(self, t, z):
            return z.cos() if noise_type == "diagonal" else z.cos()[..., None] * mix

    equation, first, times = Equation(), torch.randn(5, 2), torch.tensor([0, 0.25, 1.0])
    equation.noise_type = noise_type
    motion = torchsde.BrownianInterval(0.0, 1.0, size=(5, width), entropy=1)
    expected = torchsde.sdeint(equation, first, times, bm=motion, method="euler", dt=dt)
    increments = torch.stack([motion(i * dt, (i + 1) * dt) for i in range(32)], 1)
    found = solve(sde.SDE(equation.f, equation.g, first), times, dt, 5, as_noise(increments, dt))
    torch.testing.assert_close(found, expected.transpose(0, 1))


def test_initial_holds_at_t0_and_by_default_at_the_first_observation():
    process = sde.SDE(lambda t, z: torch.ones_like(z), None, torch.zeros(1))
    assert solve(process, [3, 4], 0.1, t0=1)[0, :, 0].tolist() == pytest.approx([2, 3])
    data = sde.TimeSeries([0, 1, 3], [np.nan, 5, 5])
    process = sde.SDE(process.drift, None, dist.Normal(0.0, 1e-12))
    with data.plate():
        found = sde.path("z", process, data).states[0, :, 0]
    torch.testing.assert_close(found, torch.tensor([math.nan, 0, 2]), equal_nan=True)


def test_inputs_reach_each_function_aligned_with_the_state():
    data = sde.TimeSeries.unobserved([[0, 1, 3], [0, 2]], channels=2)
    inputs = {
        "rate": torch.tensor([1.0, 10.0]),
        "dose": sde.PerTime(torch.tensor([[1.0, 2, 4], [3, 5, 0]])),
        "coming": sde.PerTime(torch.tensor([[1.0, 2, 4], [3, 5, 0]]), use="next"),
    }
    process = sde.SDE(
        lambda t, z, rate, dose, coming: torch.cat([rate * dose, coming], -1), None, torch.zeros(2)
    )
    with data.plate():
        z = sde.path("z", process, data, dt=0.5, inputs=inputs)
        x = sde.observe(
            "x", z, lambda t, z, dose: dist.Normal(torch.cat([t, dose], -1), 1e-9), data
        )
    nan = [math.nan] * 2
    expected = (
        [[[0, 0], [1, 2], [5, 10]], [[0, 0], [60, 10], nan]],
        [[[0, 1], [1, 2], [3, 4]], [[0, 3], [2, 5], nan]],
    )
    torch.testing.assert_close((z.states, x), tuple(map(torch.tensor, expected)), equal_nan=True)


def test_a_markov_chain_takes_one_step_for_each_dt():
    process = sde.Markov(lambda t, z: dist.Normal(z + 1, 1.0), torch.zeros(1))
    found = solve(process, [0, 0.1, 0.5], None, series=4000)[:, 1:, 0]
    assert_mean(found, [1, 5], precision=0.04)
    assert_mean((found - torch.tensor([1, 5])) ** 2, [1, 5], precision=0.15)


@given(
    gaps=st.lists(
        st.lists(st.sampled_from([0, 1e-4, 0.3, 1, 2.5]), min_size=1, max_size=6),
        min_size=1,
        max_size=3,
    ),
    dt=st.floats(0.05, 3),
    origin=st.sampled_from([0, -7.3, 1.7e9]),
)
def test_grids_land_on_every_time_in_short_steps(gaps, dt, origin):
    data = sde.TimeSeries.unobserved([origin + np.cumsum(row) for row in gaps])
    grid = grid_through(data, data.starts, dt, whole_steps=False)
    assert torch.equal(
        grid.collect(grid.times, data.times.shape[1])[data.listed], data.times[data.listed]
    )
    assert 0 <= grid.dt.min() <= grid.dt.max() <= dt * 1.001
    torch.testing.assert_close(grid.dt.sum(1), data.times[:, -1] - data.times[:, 0])
    torch.testing.assert_close(grid.times.diff(), grid.dt[:, 1:], atol=1e-6, rtol=0)


def test_rk4_delivers_all_of_an_infusion_that_stops_on_the_grid():
    process = sde.SDE(lambda t, z: torch.where(t < 1, 1.0, 0.0) + 0 * z, None, torch.zeros(1))
    assert solve(process, [0, 1, 6], 1.0)[0, :, 0].tolist() == pytest.approx([0, 1, 1])
