"""Time every feature, beside JAX where it has a peer, and beside the uncompiled path.

    python benchmarks/matrix.py [PATTERN] [--no-eager] [--seed N]

The contenders of a row are timed in turns, in one process, so its ratios are from one run.
The seed draws sizes that nothing was tuned to.
"""

import argparse
import itertools
import random
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial

import features
import jax
import pyro
import torch
import with_jax
import with_pyro_sde
import zoo
from problem import SIZES, Size

import pyro_sde as sde
from pyro_sde import inference
from pyro_sde.engine import EagerFallbackWarning

Build = Callable[[], Callable[[], object]]
ROUNDS, SECONDS = 3, 0.25  # for each contender, and in each round
MOST_SECONDS = 3  # for each contender in all
WARM_UP, DRAWN = 6, 12  # steps, by which ours has its tape; sizes


def drawn(chance: random.Random) -> Size:
    """Each size is log-uniform, among those whose step takes under about a second."""
    ranges = [(1, 300), (1, 64), (30, 1000), (1, 16), (8, 200), (1, 100), (8, 128)]
    while True:
        size = Size(*(round(low * (high / low) ** chance.random()) for low, high in ranges))
        if arithmetic(size) < 2e10:
            return size


def rows(seed: int) -> Iterator[tuple[str, Build, Build | None, bool]]:
    """A name, ours, the peer, and whether the uncompiled path is timed."""
    for name, size in SIZES.items():
        ours = partial(with_pyro_sde.training_step, size)
        yield f"Rényi, {name}", ours, partial(with_jax.training_step, size), True
    for name in ("thesis", "tiny"):
        ours = partial(with_pyro_sde.training_step, SIZES[name], adam=inference.Adam)
        yield (
            f"Rényi, {name}, fused Adam",
            ours,
            partial(with_jax.training_step, SIZES[name]),
            False,
        )
    chance = random.Random(seed)
    for size in (drawn(chance) for _ in range(DRAWN)):
        ours, peer = (partial(x.training_step, size) for x in (with_pyro_sde, with_jax))
        yield f"Drawn: {', '.join(map(str, astuple(size)[:-1]))}", ours, peer, False
    for name in ("EnKO", "FIVO"):
        size, objective = SIZES["ensemble"], getattr(inference, name)(16)
        ours = partial(with_pyro_sde.training_step, size, objective=objective)
        yield f"{name}, ensemble", ours, partial(with_jax.training_step, size, name), True
    ours, peer = (partial(x, 1024, 500) for x in (zoo.our_filter, zoo.jax_filter))
    yield "Bootstrap filter, 1,024 particles", ours, peer, True
    for name, case in zoo.CASES.items():
        ours, peer = (partial(x, case) for x in (zoo.our_training_step, zoo.jax_training_step))
        yield f"As users write: {name}", ours, peer, True
    for guide, objective in itertools.product(features.GUIDES, features.OBJECTIVES):
        yield f"{objective} with {guide}", partial(features.pairing, guide, objective), None, True
    for name, lengths in {
        "255 short series": [20] * 255,
        "One long series": [5000],
        "255 short series and one long": [20] * 255 + [5000],
    }.items():
        yield name, partial(features.ragged, lengths), None, False
    for problem, name in itertools.product(features.PROBLEMS, features.QUERIES):
        yield f"`{name}`, {problem}", partial(features.query, problem, name), None, False
    for size in [(1, 100, 1), (10_000, 50, 4)]:
        name = f"Reading a table of {size[0] * size[1]:,} rows"
        yield name, partial(features.reading, *size), None, False


def seconds(*contenders: Callable[[], object]) -> list[float]:
    """The median time of each, after some first calls."""
    found = [[] for _ in contenders]
    for work in contenders:
        work()
        stop = time.perf_counter() + 2
        for _ in range(WARM_UP):
            if time.perf_counter() < stop:
                work()
    for _, (work, times) in itertools.product(range(ROUNDS), zip(contenders, found, strict=True)):
        if len(contenders) > 1:
            work()  # which pays for the page faults of taking memory back from the other
        stop = time.perf_counter() + SECONDS
        while sum(times) < MOST_SECONDS and (start := time.perf_counter()) < stop:
            work()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in found]


def peak() -> float:
    """The most arithmetic in a second that torch or JAX reaches in a matrix product."""
    x = torch.randn(1024, 1024)
    y, square = jax.numpy.asarray(x.numpy()), jax.jit(lambda y: y @ y)
    return 2 * 1024**3 / min(seconds(lambda: x @ x, lambda: square(y).block_until_ready()))


def arithmetic(size: Size) -> float:
    """In the matrix products of a step: forward, and twice that backward, without recomputing."""
    nets = with_pyro_sde.make(size)[0]
    weights = sum(
        x.numel() for k, x in nets.named_parameters() if x.dim() == 2 and "start" not in k
    )
    return 6 * weights * size.series * size.particles * size.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the rows to time")
    parser.add_argument("--no-eager", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("error", EagerFallbackWarning)
    print("| Work | Ours, ms | JAX, ms | JAX / ours | Uncompiled / ours |\n|---|---|---|---|---|")
    times = {}
    for name, ours, peer, has_eager in rows(options.seed):
        if not re.search(options.pattern, name):
            continue
        pyro.clear_param_store()
        work, cells = ours(), [""] * 3
        own, *theirs = seconds(work, *([peer()] if peer else []))
        cells[:2] = (f"{1e3 * theirs[0]:.1f}", f"{theirs[0] / own:.1f}") if theirs else ("", "")
        if has_eager and not options.no_eager:
            with sde.eager():
                start = time.perf_counter()
                work()
                cells[2] = f"{(time.perf_counter() - start) / own:.0f}"
        times[name] = own
        print(f"| {name} | {1e3 * own:.1f} | {' | '.join(cells)} |", flush=True)
    if "Rényi, wide" in times:
        most, reached = peak(), arithmetic(SIZES["wide"]) / times["Rényi, wide"]
        print(f"\nWide reaches {reached / most:.0%} of the peak of {most / 1e9:.0f} GFLOP/s.")
    for size in [(1, 100, 1, 400), (32, 500, 20, 40)] * bool(
        re.search(options.pattern, "interfaces")
    ):
        found = ", ".join(f"{k} {1e3 * x:.1f}" for k, x in features.interfaces(*size).items())
        print(f"\nA step on {size[0]} series of {size[1]} times, in ms: {found}.")


if __name__ == "__main__":
    main()
