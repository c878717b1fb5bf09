"""Time the posterior of a double well with 400 observations, compilation included.

    python benchmarks/double_well.py [--seed 0] [--dynestyx PYTHON]

dynestyx needs Python 3.12 or later, so name an interpreter that has it installed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import exact_posteriors as study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynestyx", metavar="PYTHON")
    options = parser.parse_args()
    data = study.simulate_well(np.random.default_rng(options.seed))
    exact = study.exact_moments(data, study.quadrature, study.WELL_PRIORS, 20)
    with tempfile.TemporaryDirectory() as os.environ["PYRO_SDE_CACHE"]:
        study.report("pyro-sde", study.double_well, data, exact, options.seed)
    if options.dynestyx:
        given = json.dumps([data.times[0].tolist(), data.values[0].tolist(), study.WELL_NOISE])
        command = [options.dynestyx, Path(__file__).with_name("with_dynestyx.py")]
        output = subprocess.check_output(command, input=given, text=True)
        study.show("dynestyx", *json.loads(output.splitlines()[-1]), exact)


if __name__ == "__main__":
    main()
