"""The compiled executor against its oracle, the eager one."""

import importlib
import math
import warnings

import numpy as np
import pyro
import pytest
import torch
import torch.distributions as dist
import torch.nn.functional as F
from conftest import needs_cuda
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pyro_sde.engine import (
    EagerFallbackWarning,
    Normal,
    compiled,
    eager,
    ensemble_max,
    ensemble_search,
    ensemble_sum,
    ensemble_take,
    jit,
    machine,
    noise,
    recall,
    replayed,
    scan,
)

pytestmark = pytest.mark.usefixtures("float64")
WIDTH = 4


@pytest.fixture(autouse=True)
def engine_settings():
    before = dist.Distribution._validate_args
    dist.Distribution.set_default_validate_args(False)
    importlib.import_module("pyro_sde.engine.scan")._reported.clear()
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
    dist.Distribution.set_default_validate_args(before)


def results(step, carry, inputs, leaves, ensemble):
    last, outputs = scan(step, carry, inputs, ensemble)
    values = [*last.values(), *outputs.values()]
    generator = torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in values)
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if leaves else ()
    return [*values, *gradients]


def assert_same(step, carry, inputs, captures=(), ensemble=None, tolerance=1e-9):
    leaves = [x for x in (*carry.values(), *inputs.values(), *captures) if x.requires_grad]
    actual = results(step, carry, inputs, leaves, ensemble)
    with eager():
        expected = results(step, carry, inputs, leaves, ensemble)
    for a, e in zip(actual, expected, strict=True):
        scale = max(1.0, e.abs().max().item())
        torch.testing.assert_close(a, e, rtol=tolerance, atol=tolerance * scale)


def leaf(*shape):
    return torch.randn(shape).requires_grad_()


def check_function(function, steps=3, series=2, particles=3, ensemble=None, tolerance=1e-9):
    """``function(z, x, w)`` gives ``[row, ...]`` from two ``[row, WIDTH]`` and a square weight."""
    w = leaf(WIDTH, WIDTH)

    def step(carry, inputs):
        y = function(carry["z"] + inputs["fixed"], inputs["shared"] + inputs["own"], w)
        return {"z": torch.tanh(carry["z"] + y.reshape(len(y), -1).mean(-1, True))}, {"y": y}

    inputs = {
        "shared": leaf(steps, series, 1, WIDTH),
        "own": leaf(steps, series, particles, WIDTH),
        "fixed": leaf(1, series, 1, WIDTH),
    }
    assert_same(step, {"z": leaf(series, particles, WIDTH)}, inputs, [w], ensemble, tolerance)


def positive(x):
    return x * x + 0.3


def gram(z, w):
    return z[:, :, None] * z[:, None, :] + w @ w.T + torch.eye(WIDTH)


def assign(z, x, w):
    out = torch.zeros_like(z)
    out[..., 0] = z[..., 1] * w[0, 0]
    out[..., 1:3] += x[..., :2]
    return out.mul_(2).tanh_()


def assign_by_index(z, x, w):
    out = z.clone()
    out[..., [0, 2]] = x[..., :2]
    out[z > 0.5] = 0.0
    with torch.no_grad():
        scale = x.abs() + x.round()
    return out * scale


# Each keeps the shape, so that they compose into random steps.
SAME_SHAPE = {
    "arithmetic": lambda z, x, w: (z - 2 * x) / positive(x) + 1 - (3 - z) * w[0],
    "linear": lambda z, x, w: F.linear(z, w, w[1]) + x @ w,
    "wide": lambda z, x, w: torch.tanh(z @ w.repeat(1, 9)) @ w.repeat(9, 1) / 9,
    "powers": lambda z, x, w: z**2 - x**3 + positive(z) ** 0.5 + positive(x) ** -1.3 + 2**z,
    "tensor_power": lambda z, x, w: positive(z) ** torch.tanh(x),
    "exp_log": lambda z, x, w: torch.exp(-z * z) + positive(x).log() + z.square().log1p(),
    "expm1": lambda z, x, w: torch.expm1(z) * positive(x).rsqrt(),
    "trigonometry": lambda z, x, w: z.sin() * x.cos() + torch.atan2(z, x) + x.atan(),
    "softplus": lambda z, x, w: F.softplus(z) + F.softplus(x, beta=2) + z.sigmoid(),
    "rectifiers": lambda z, x, w: F.relu(z) + F.leaky_relu(x) + F.elu(z) + z.abs(),
    "gated": lambda z, x, w: F.silu(z) + F.gelu(x) + F.logsigmoid(z),
    "where": lambda z, x, w: torch.where((z > x) & ~(z > 0.5) | (x < -1), z, 0.1 * x),
    "clamp": lambda z, x, w: z.clamp(-0.5, 0.7) + x.clamp(min=0.1) + torch.minimum(z, x),
    "stack": lambda z, x, w: torch.stack([z[..., 1], -z[..., 0], x[:, 3], x[..., -2]], -1),
    "cat": lambda z, x, w: torch.cat([z[..., ::2], x.chunk(2, -1)[1]], -1),
    "unbind": lambda z, x, w: torch.stack(z.unbind(-1)[::-1], -1) + x.flip(-1) + z.roll(1, -1),
    "index": lambda z, x, w: z[..., [2, 0, 0, -1]],
    "reshape": lambda z, x, w: (z.view(-1, 2, 2).mT * w[:2, :2]).reshape(-1, WIDTH),
    "assign": assign,
    "assign_by_index": assign_by_index,
    "norm": lambda z, x, w: F.layer_norm(z, [WIDTH], w[0], w[1]) + x.norm(dim=-1, keepdim=True),
    "softmax": lambda z, x, w: z.softmax(-1) + x.log_softmax(-1) + z.logsumexp(-1, True),
    "reduce": lambda z, x, w: z.cumsum(-1) + x.amax(-1, True) + z.max(-1, True).values,
    "detach": lambda z, x, w: z * x.detach() + z.detach(),
    "bmm": lambda z, x, w: torch.einsum("rij,rj->ri", gram(z, w), x) / 10,
    "cholesky": lambda z, x, w: torch.linalg.solve_triangular(
        torch.linalg.cholesky(gram(z, w)).mT, x[..., None], upper=True
    )[..., 0],
    "gru": lambda z, x, w: torch.gru_cell(x, z, w.repeat(3, 1), w.T.repeat(3, 1)),
    "lookup": lambda z, x, w: z * torch.searchsorted(torch.arange(3.0), x) + x.argmax(-1, True),
    "geometry": lambda z, x, w: (
        torch.hypot(z, x).copysign(x)
        + F.pad(torch.linalg.cross(z[:, :3], x[:, 1:]), (1, 0)).tanh().exp2()
    ),
    "two_indices": lambda z, x, w: gram(z, w)[:, [0, 1, -1, 1], [2, -1, 0, 3]],
    "matrix_of_weights": lambda z, x, w: (
        z @ torch.matrix_exp(w - w.T) @ (w @ w.T + torch.eye(4)).inverse()
    ),
    "remainder": lambda z, x, w: z % 0.7 + x.floor(),
}
DENSITIES = {
    "normal": lambda z, x, w: dist.Normal(z, 0.3).log_prob(x),
    "log_normal": lambda z, x, w: dist.LogNormal(z, w[0].exp()).log_prob(positive(x)),
    "student": lambda z, x, w: dist.StudentT(positive(w[0]), z, 2.0).log_prob(x),
    "poisson": lambda z, x, w: dist.Poisson(z.exp()).log_prob(positive(x).floor().detach()),
    "bernoulli": lambda z, x, w: dist.Bernoulli(logits=z).log_prob((x > 0).double()),
    "binomial": lambda z, x, w: dist.Binomial(5, z.sigmoid()).log_prob((x > 0).double()),
    "pyro_binomial": lambda z, x, w: pyro.distributions.BetaBinomial(z.exp(), 2.0, 5).log_prob(
        (x > 0).double()
    ),
    "negative_binomial": lambda z, x, w: dist.NegativeBinomial(w[0].exp(), logits=z).log_prob(
        (x > 0).double()
    ),
    "gamma": lambda z, x, w: dist.Gamma(z.exp(), 2.0).log_prob(positive(x)),
    "beta": lambda z, x, w: dist.Beta(z.exp(), 2.0).log_prob(x.sigmoid()),
    "laplace": lambda z, x, w: dist.Laplace(z, 2.0).log_prob(x),
    "categorical": lambda z, x, w: dist.Categorical(logits=z).log_prob((x[:, 0] > 0).long()),
    "multivariate": lambda z, x, w: dist.MultivariateNormal(z, gram(z, w)).log_prob(x),
    "normal_cdf": lambda z, x, w: dist.Normal(z, 2.0).cdf(x).log(),
}


@pytest.mark.parametrize("name", [*SAME_SHAPE, *DENSITIES])
def test_operation(name):
    check_function((SAME_SHAPE | DENSITIES)[name])


@settings(max_examples=20)
@given(
    layers=st.lists(
        st.tuples(st.sampled_from(sorted(SAME_SHAPE)), st.integers(0, 9), st.integers(0, 9)),
        min_size=2,
        max_size=5,
    ),
    steps=st.integers(1, 11),
    series=st.integers(1, 5),
    particles=st.integers(1, 19),
)
def test_random_step(layers, steps, series, particles):
    def function(z, x, w):
        values = [z, x]
        for name, i, j in layers:
            first, second = values[i % len(values)], values[j % len(values)]
            values.append(torch.tanh(SAME_SHAPE[name](first, second + 0.01, w)))
        return sum(values)

    torch.manual_seed(0)
    check_function(function, steps, series, particles, tolerance=1e-7)


@pytest.mark.parametrize("name", ["wide", "softplus", "exp_log", "cholesky"])
def test_float32(name):
    torch.set_default_dtype(torch.float32)
    check_function(SAME_SHAPE[name], steps=10, series=5, particles=7, tolerance=2e-4)


@pytest.mark.parametrize(
    ("particles", "ensemble"), [(1, 1), (3, 3), (6, 2), (8, 8), (11, 11), (70, 35), (32, 16)]
)
def test_ensemble_operations(particles, ensemble):
    def function(z, x, w):
        member = (x[:, 0].sigmoid() * ensemble).floor()
        centred = z - ensemble_sum(z @ w.repeat(1, 9))[:, :WIDTH] / ensemble
        share = x[:, 1].exp() / ensemble_sum(x[:, 1].exp())
        target = torch.where(z[:, 0] > 0, ensemble_max(x[:, 2]).sigmoid(), torch.nan)
        found = ensemble_take(centred, ensemble_search(share, target))
        return found + ensemble_take(centred * ensemble_max(x), member)

    check_function(function, series=3, particles=particles, ensemble=ensemble)


def test_ensembles_are_consecutive_particles_of_a_series():
    z = torch.arange(12.0).view(2, 6)
    last, _ = scan(lambda c, x: ({"z": ensemble_sum(c["z"])}, {}), {"z": z}, {"x": z[None]}, 3)
    assert last["z"].tolist() == [[3] * 3 + [12] * 3, [21] * 3 + [30] * 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_values_and_accuracy(dtype):
    info = torch.finfo(dtype)
    sizes = torch.cat([torch.logspace(-30, 3, 400), torch.linspace(0, 5, 400)]).to(dtype)
    edges = [math.nan, math.inf, info.max, info.tiny, info.tiny / 8, 1, math.log(info.max) - 0.01]
    x = torch.cat([sizes, torch.tensor(edges, dtype=dtype)])
    x = torch.cat([x, -x])[None, :, None]
    functions = (
        {
            name: getattr(torch, name)
            for name in ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sqrt", "relu", "sign"]
        }
        | {name: getattr(torch, name) for name in ["sin", "cos", "erf", "atan"]}
        | {"softplus": F.softplus, "maximum": lambda x: torch.maximum(x, -x.sqrt())}
    )

    def step(carry, inputs):
        return carry, {name: f(inputs["x"]) for name, f in functions.items()}

    _, outputs = scan(step, {"z": x[0]}, {"x": x})
    for name, function in functions.items():
        torch.testing.assert_close(
            outputs[name], function(x), rtol=4 * info.eps, atol=info.tiny, equal_nan=True, msg=name
        )


@pytest.mark.parametrize("name", ["reshape", "linear", "bmm"])
def test_inference_mode_shows_composite_operators(name):
    w, z, x = torch.randn(WIDTH, WIDTH), torch.randn(2, 3, WIDTH), torch.randn(4, 2, 3, WIDTH)

    def step(carry, inputs):
        return {"z": SAME_SHAPE[name](carry["z"], inputs["x"], w).tanh()}, {}

    with torch.inference_mode():
        assert_same(step, {"z": z}, {"x": x})


def test_captured_values_never_go_stale():
    state = {"tensor": leaf(WIDTH), "number": 0.5, "power": 2, "mask": torch.rand(WIDTH) > 0.5}

    def step(carry, inputs):
        z = carry["z"] * state["tensor"].tanh() * state["number"] + inputs["x"] ** state["power"]
        z = z + torch.full_like(z, state["number"]) + state["tensor"][0].item()
        return {"z": torch.where(state["mask"], z, -z).clamp(max=9 * state["number"])}, {}

    def check(steps=4):
        inputs = {"x": torch.rand(steps, 2, 1, WIDTH)}
        assert_same(step, {"z": leaf(2, 3, WIDTH)}, inputs, [state["tensor"]])

    check()
    kernels = set(compiled._kernels)
    state["tensor"].data.mul_(3)
    check()
    for change in [{"tensor": leaf(WIDTH)}, {"number": 1}, {"mask": ~state["mask"]}]:
        state.update(change)
        check()
    check(steps=9)
    assert set(compiled._kernels) == kernels
    for power in (3, 2.7, 0.1):
        state["power"] = power
        check()


def test_a_capture_made_from_another_is_not_counted_twice():
    base = leaf(WIDTH)

    def loss():
        derived = base.exp()

        def step(carry, inputs):
            return {"z": carry["z"] * base + derived}, {}

        return scan(step, {"z": torch.ones(1, 1, WIDTH)}, {"x": torch.zeros(3, 1, 1)})[0]["z"].sum()

    with eager():
        expected = torch.autograd.grad(loss(), base)
    torch.testing.assert_close(torch.autograd.grad(loss(), base), expected)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda z, x, w: z.sort(-1).values, "sort"),
        (lambda z, x, w: z if (z > 100).any() else -z, "depends on the state"),
        (lambda z, x, w: z + torch.from_numpy(np.sin(x.detach().numpy())), "numpy"),
        (lambda z, x, w: Reverse.apply(z), "autograd.Function"),
    ],
)
def test_what_cannot_compile_runs_eagerly_and_says_why_once(function, cause):
    with pytest.warns(EagerFallbackWarning, match=cause):
        check_function(function)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_function(function)


def test_generic_processor(monkeypatch):
    machine.host()
    monkeypatch.setattr(machine, "host", lambda: machine.Target("generic", ""))
    monkeypatch.setattr(compiled, "_kernels", {})
    check_function(lambda z, x, w: SAME_SHAPE["wide"](z, x, w) + ensemble_sum(x), ensemble=3)


def test_disk_cache_is_used_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRO_SDE_CACHE", str(tmp_path))
    compilations = []
    original = jit._compile
    monkeypatch.setattr(jit, "_compile", lambda *args: compilations.append(1) or original(*args))

    def run_as_new_process():
        monkeypatch.setattr(compiled, "_kernels", {})
        compilations.clear()
        check_function(SAME_SHAPE["linear"])
        return len(compilations)

    assert [run_as_new_process(), run_as_new_process()] == [2, 0]
    entry = next(tmp_path.iterdir())
    entry.write_bytes(entry.read_bytes()[:-9])
    assert run_as_new_process() == 1


@pytest.mark.parametrize(("series", "particles"), [(1, 1), (3, 1), (2, 3), (19, 1), (2, 17)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_layers_and_strided_inputs_in_reverse(series, particles, dtype):
    torch.set_default_dtype(dtype)
    first, second, table = leaf(213, 20), leaf(213, 20), leaf(series, 7, 2, 25)

    def run():
        def step(carry, inputs):
            hidden = F.linear(carry["z"] + inputs["x"], first).tanh()
            return {"z": (hidden @ second + hidden @ first).sin()}, {"h": hidden}

        x = table[:, :, 1:, 2:22].transpose(0, 1) / 30
        last, found = scan(step, {"z": x[0].expand(-1, particles, -1)}, {"x": x}, reverse=True)
        loss = last["z"].sum() + (found["h"] * torch.arange(7)[:, None, None, None]).square().mean()
        return found["h"], *torch.autograd.grad(loss, [first, second, table])

    first.data /= 50
    second.data /= 50
    with eager():
        expected = run()
    tolerance = torch.finfo(dtype).eps ** 0.6
    torch.testing.assert_close(run(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_in_stretches_gives_the_same_and_keeps_less(monkeypatch, reverse):
    w, z, x = leaf(WIDTH, WIDTH), leaf(2, 3, WIDTH), leaf(41, 2, 1, WIDTH)
    inputs = {"x": x, "noise": Normal.draw((41, 2, 3, WIDTH), torch.float64, torch.arange(2))}

    def step(carry, inputs):
        z = (carry["z"] @ w / 3 + inputs["x"] + inputs["noise"]).tanh()
        return {"z": z}, {"y": z}

    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.numel()) or x, lambda x: x
        ):
            last, found = scan(
                step, {"z": z}, inputs, reverse=reverse, digest=lambda y, _: {"y": y["y"][..., 0]}
            )
        loss = last["z"].sum() + (found["y"] * torch.arange(41)[:, None, None]).sum()
        return sum(kept), [found["y"], *torch.autograd.grad(loss, [w, z, x])]

    whole, expected = run()
    monkeypatch.setattr(noise, "AT_ONCE", 10 * 2 * z.numel())
    in_stretches, found = run()
    torch.testing.assert_close(found, expected)
    assert in_stretches < whole / 4


def test_values_that_a_recalled_step_does_not_show_never_go_stale():
    number, array = torch.tensor(0.5), np.ones(WIDTH)
    for hidden in [
        lambda z: torch.full_like(z, number),
        lambda z: z * torch.tensor([number] * WIDTH),
        lambda z: z * torch.as_tensor(array),
        lambda z: z * torch.tensor(float(array[0])),
        lambda z: z.roll(int(number), -1) * number.data,
    ]:
        for i in range(5):
            number.fill_(max(i, 3) - 0.5)
            array[:] = max(i, 3)
            step = lambda carry, inputs, f=hidden: ({"z": f(carry["z"]) + inputs["x"]}, {})  # noqa: E731
            assert_same(step, {"z": torch.randn(1, 2, WIDTH)}, {"x": torch.ones(2, 1, 1, WIDTH)})


def test_a_known_step_is_not_recorded_again(monkeypatch):
    for _ in range(2):
        check_function(SAME_SHAPE["assign_by_index"])
    monkeypatch.setattr(recall, "record_step", None)
    check_function(SAME_SHAPE["assign_by_index"], steps=5, series=7)


def test_noise_is_threefry_and_box_muller():
    """Random123's known answer for a zero key and counter."""
    first, second = 0x6B200159 / 2**32, 0x99BA4EFE / 2**32
    found = (
        Normal((1, 1, 17), torch.float64, torch.tensor([0]), key=torch.tensor(0)).whole().flatten()
    )
    radius, angle = math.sqrt(-2 * math.log(first)), 2 * math.pi * (second - 0.5)
    expected = [radius * math.cos(angle), radius * math.sin(angle)]
    assert found[[0, 16]].tolist() == pytest.approx(expected, abs=1e-6)


def test_noise_is_normal_independent_and_a_function_of_its_place():
    whole = Normal.draw((500, 40, 50), torch.float64, torch.arange(40))
    x = whole.whole()
    assert stats.kstest(x.flatten(), "norm").pvalue > 1e-3
    for axis, lag in [(0, 1), (1, 1), (2, 1), (2, 16)]:
        for y in (x, (x**2 - 1) / 2**0.5):
            assert abs((y * y.roll(lag, axis)).mean()) < 4 / x.numel() ** 0.5
    part = Normal((500, 2, 50), torch.float64, torch.tensor([7, 3]), whole.key)
    assert torch.equal(part.stretch(20, 5), x[20:25, [7, 3]])


@pytest.mark.parametrize("threads", [1, 2])
def test_kernels_take_the_threads_that_torch_is_given(threads, monkeypatch):
    used, original = [], jit._parallel_for()
    monkeypatch.setattr(jit, "_parallel_for", lambda: lambda *x: used.append(x[1]) or original(*x))
    torch.set_num_threads(threads)
    check_function(SAME_SHAPE["linear"], series=40)
    assert used == [threads] * 2


@pytest.mark.parametrize(
    "name", ["arithmetic", "assign_by_index", "cholesky", "norm", "categorical", "gamma"]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_replayed_executor(name, device, replay_on):
    def function(z, x, w):
        member = (x[:, 0].sigmoid() * 3).floor()
        return (SAME_SHAPE | DENSITIES)[name](ensemble_take(z - ensemble_sum(x) / 3, member), x, w)

    with replay_on(device):
        check_function(function, ensemble=3)


@pytest.mark.parametrize("name", ["assign", "index", "cholesky", "student", "normal"])
def test_a_replayed_step_leaves_nothing_on_the_cpu(name):
    """The meta device, like a GPU, refuses to mix with the CPU's tensors."""
    w, z = leaf(WIDTH, WIDTH), leaf(2, 3, WIDTH)

    def step(carry, inputs):
        return {"z": (SAME_SHAPE | DENSITIES)[name](carry["z"], ensemble_sum(inputs["x"]), w)}, {}

    graphs = replayed.Replayed(
        step, {"z": z}, {"x": z[None]}, 3, False, torch.device("meta")
    ).graphs
    assert all(x.is_meta for x in [*graphs.forward(), *graphs.backward()])


def test_misshapen_input_is_refused():
    with pytest.raises(ValueError, match="'x' has shape"):
        scan(lambda c, x: (c, {}), {"z": torch.zeros(2, 3)}, {"x": torch.zeros(4, 3, 3)})
