"""Time and peak memory as the data grow tenfold, and a fit in one process against two.

    python benchmarks/scaling.py [PATTERN]

Each case runs in a fresh process, after a small one has compiled its kernels.
"""

import os
import re
import resource
import subprocess
import sys
import time

import features

import pyro_sde as sde

# For each row: the work, and its usual and tenfold numbers of series, times and channels.
ROWS = {
    "Training, length": ("train", (1, 10_000, 3), (1, 100_000, 3)),
    "Training, length, mechanistic": ("train-mechanistic", (1, 10_000, 1), (1, 100_000, 1)),
    "Training, length of 32 series": ("train", (32, 3_000, 3), (32, 30_000, 3)),
    "Training, series in a batch": ("train", (100, 200, 3), (1000, 200, 3)),
    "Training, channels": ("train", (32, 500, 100), (32, 500, 1000)),
    "`filter`, 64 particles, length": ("filter", (1, 20_000, 1), (1, 200_000, 1)),
    "`filter`, 64 particles, length, mechanistic": (
        "filter-mechanistic",
        (1, 20_000, 1),
        (1, 200_000, 1),
    ),
    "`log_evidence`, length": ("log_evidence", (1, 20_000, 1), (1, 200_000, 1)),
    "`smooth`, series": ("smooth", (100, 50, 3), (1000, 50, 3)),
}


def work(kind: str, series: int, times: int, channels: int) -> float:
    name, _, variant = kind.partition("-")
    options = {"method": "svi", "progress": False, "seed": 0}
    model = sde.models.OrnsteinUhlenbeck() if variant else sde.models.LatentSDE(latent_dim=3)
    data = features.waves([times] * series, channels)
    if name in ("train", "processes"):
        sde.fit(model, features.waves([20] * 2, channels), steps=2, **options)
        start = time.perf_counter()
        sde.fit(model, data, steps=3 if name == "train" else 20, batch_size=series, **options)
    else:
        fit = sde.fit(model, features.waves([200], channels), steps=50, **options)
        asked = {"filter": {"particles": 64}, "log_evidence": {"draws": 2}}.get(name, {})
        asked |= {"draws": 10} if variant else {}  # each has its own parameters, and its own filter
        getattr(fit, name)(fit.data, **asked)
        start = time.perf_counter()
        getattr(fit, name)(data, **asked)
    return time.perf_counter() - start


def measured(*arguments: object, launcher: tuple[str, ...] = (), threads: str | None = None) -> str:
    command = [sys.executable, *launcher, __file__, "--case", *map(str, arguments)]
    environment = os.environ | ({"OMP_NUM_THREADS": threads} if threads else {})
    return subprocess.check_output(command, text=True, env=environment).strip()


def main(pattern: str = "") -> None:
    print(
        "| Work | Series, times, channels | s | GiB | Tenfold: s | GiB |\n|---|---|---|---|---|---|"
    )
    for name, (kind, usual, large) in ROWS.items():
        if re.search(pattern, name):
            print(
                f"| {name} | {usual} | {measured(kind, *usual)} | {measured(kind, *large)} |",
                flush=True,
            )
    for count in (1, 2) * bool(re.search(pattern, "processes")):
        launcher = (
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={count}",
            "--master-addr=127.0.0.1",
        )
        found = measured("processes", 1024, 200, 3, launcher=launcher, threads="1")
        print(f"| {count} processes of one thread | (1024, 200, 3) | {found} | | |")


if __name__ == "__main__":
    if sys.argv[1:2] != ["--case"]:
        main(*sys.argv[1:])
    else:
        seconds = work(sys.argv[2], *map(int, sys.argv[3:]))
        if os.environ.get("RANK", "0") == "0":
            print(
                f"{seconds:.2f} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f}"
            )
