"""The thesis's grid: α, the share of frames kept, diffusion, and both modes. One seed a cell.

    python examples/thesis_grid.py DATA
    python examples/thesis_grid.py PATH/TO/83 --amc

With --amc, the folder holds one subject's files from mocap.cs.cmu.edu, a database created with
funding from NSF EIA-0196217. As in the thesis, trials are cut to the shortest, and a tenth held
out.
"""

import itertools
import math
from functools import partial

import experiments

import pyro_sde as sde


def run(sets: tuple, alpha: float, kept: float, diffusion: bool, mode: str, epochs: int) -> dict:
    training, held_out = (sde.thesis.mask(x, kept, seed) for seed, x in enumerate(sets))
    fit = sde.thesis.fit(training, alpha, mode, diffusion, epochs, seed=0).finished()
    return sde.thesis.evaluate(fit, held_out, sets[1])._asdict()


def main() -> None:
    parser = experiments.parser(__doc__)
    parser.add_argument("--amc", action="store_true")
    parser.add_argument("--alpha", type=float, nargs="+", default=[0, 0.5, 1, math.inf])
    parser.add_argument("--kept", type=float, nargs="+", default=[0.25, 0.5, 0.75])
    parser.add_argument("--mode", nargs="+", default=["interpolation", "extrapolation"])
    parser.add_argument("--epochs", type=int, default=400)
    options = parser.parse_args()
    if options.amc:
        [skeleton], motions = (sorted(options.folder.glob(f"*.{x}")) for x in ("asf", "amc"))
        data = sde.read_mocap(skeleton, motions)
        data, count = data.until(data.times[:, -1].min()), max(1, len(data) // 10)
        sets = data[:-count], data[-count:]
    else:
        sets = experiments.load(options.folder, "cmu", options.split)
    name = f"thesis-{options.folder.name if options.amc else options.split}-{options.epochs}"
    cells = itertools.product(options.mode, options.kept, (True, False), options.alpha)
    experiments.show(
        [
            experiments.cell(
                options.out / name,
                partial(run, sets, alpha, kept, diffusion, mode, options.epochs),
                mode=mode,
                kept=kept,
                diffusion=diffusion,
                alpha=float(alpha),
            )
            for mode, kept, diffusion, alpha in cells
        ]
    )


if __name__ == "__main__":
    main()
