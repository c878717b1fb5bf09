"""Time one whole training step of the same model in pyro-sde, torchsde and JAX.

    python benchmarks/training_step.py [thesis | wide] [--rounds 3]

Each library runs in a fresh process with an empty kernel cache, one at a time and in turn.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from problem import SIZES, Size

OURS = "pyro-sde"
CASES = (OURS, "torchsde", "diffrax", "jax.lax.scan")


def build(case: str, size: Size):
    if case == "torchsde":
        import with_torchsde

        return with_torchsde.training_step(size)
    if case in ("diffrax", "jax.lax.scan"):
        import with_jax

        return with_jax.training_step(size, case)
    import torch
    import with_pyro_sde

    # torch's first optimiser takes a second of imports. The other libraries' are made here too.
    torch.optim.Adam([torch.zeros(1)])

    return with_pyro_sde.training_step(size)


def measure(case: str, size: Size, duration: float) -> dict[str, float]:
    step, seconds, losses = build(case, size), [], []
    while len(seconds) < 10 or sum(seconds[1:]) < duration:
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    return {"first": seconds[0], "step": statistics.median(seconds[3:]), "loss": losses[0]}


def in_new_process(case: str, size: str) -> dict[str, float]:
    def run(*options: str) -> dict[str, float]:
        command = [sys.executable, __file__, size, "--case", case, *options]
        return json.loads(
            subprocess.check_output(command, env=os.environ | {"PYRO_SDE_CACHE": cache})
        )

    with tempfile.TemporaryDirectory() as cache:
        found = run()
        return found | {"cached": run("--seconds=0")["first"] if case == OURS else found["first"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="thesis", choices=SIZES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", choices=CASES, help="time only this, in this process")
    parser.add_argument("--seconds", type=float, default=3, help="for which to time it")
    options = parser.parse_args()
    if options.case:
        print(json.dumps(measure(options.case, SIZES[options.size], options.seconds)))
        return
    rounds = [
        {case: in_new_process(case, options.size) for case in CASES} for _ in range(options.rounds)
    ]
    ours = statistics.median(found[OURS]["step"] for found in rounds)
    print("| Library | Step, ms (range) | Relative | First step, s | From the cache | First loss |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        first, cached, steps, losses = (
            [r[case][key] for r in rounds] for key in ("first", "cached", "step", "loss")
        )
        step = statistics.median(steps)
        print(
            f"| {case} | {1e3 * step:.1f} ({1e3 * min(steps):.1f}–{1e3 * max(steps):.1f}) | "
            f"{step / ours:.2f} | {statistics.median(first):.2f} | {statistics.median(cached):.2f} "
            f"| {losses[0]:.0f} |"
        )


if __name__ == "__main__":
    main()
