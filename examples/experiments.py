"""What the papers' experiments share: their data and splits, and results that survive a stop."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import pyro_sde as sde

WINDOW = 99  # frames, as the thesis's shortest series
CMU_TRIALS = {"train": slice(0, 10), "val": slice(10, 12), "test": slice(12, 14)}


def parser(description: str) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    found.add_argument("folder", type=Path, help="holds the data sets; see docs/papers.md")
    found.add_argument("--split", choices=["val", "test"], default="test", help="what to score")
    found.add_argument("--out", type=Path, default=Path("results"), help="for finished cells")
    return found


def load(folder: Path, name: str, split: str) -> tuple[sde.TimeSeries, sde.TimeSeries]:
    """The training series, and those of ``split``."""
    if name in ("fhn", "lorenz"):
        arrays = np.load(folder / "enko_synthetic" / f"{name}.npz")
        times, parts = (
            arrays["t"],
            np.split(arrays["obs"], [200, 240] if name == "fhn" else [66, 83]),
        )
        sets = dict(zip(("train", "val", "test"), parts, strict=True))
    elif name == "allen":  # which has no validation set, so every fifth training trial is one
        arrays, times = np.load(folder / "allen" / "allen.npz"), np.arange(1000)
        given, test = (arrays[x] / arrays[f"{x}_absmax"][:, None, None] for x in ("train", "test"))
        is_val = np.arange(len(given)) % 5 == 2
        # Once the settings are chosen, all 30 are trained on, as in the paper.
        sets = {"train": given[~is_val] if split == "val" else given}
        sets |= {"val": given[is_val], "test": test}
    elif name == "walking":
        times, sets = 0.1 * np.arange(300), np.load(folder / "mocap35" / "mocap35.npz")
    else:  # six evenly spread windows from each trial of a CMU subject; whole trials are held out
        trials, times = (
            np.load(folder / "cmu_mocap" / "subject_01.npz")["x"],
            np.arange(WINDOW) / 120,
        )
        starts = np.linspace(0, trials.shape[1] - WINDOW, 6).astype(int)
        windows = trials[:, starts[:, None] + np.arange(WINDOW)]
        sets = {key: np.concatenate(windows[chosen]) for key, chosen in CMU_TRIALS.items()}
    return sde.TimeSeries(times, sets["train"]), sde.TimeSeries(times, sets[split])


def interpolated(masked: sde.TimeSeries) -> np.ndarray:
    """Each missing row on the line between its neighbours."""
    frames = (
        pd.DataFrame(x.numpy(), t.numpy()) for t, x in zip(masked.times, masked.values, strict=True)
    )
    return np.stack([x.interpolate("index") for x in frames])


def cell(out: Path, compute: Callable[[], dict], **key: object) -> dict:
    """``key`` and its results, computed unless an earlier run has left them in ``out``."""
    path = out / ("-".join(map(str, key.values())) + ".json")
    if not path.exists():
        out.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(key | {k: float(x) for k, x in compute().items()}))
        partial.replace(path)
    return json.loads(path.read_text())


def show(rows: list[dict]) -> None:
    print(pd.DataFrame(rows).to_string(index=False, na_rep="", float_format="{:.4g}".format))
