import argparse
import importlib
import os
import platform
from pathlib import Path

import jax
import numpy as np

SUITES = ["scripts", "resampling", "tables", "inference", "metropolis", "serving", "bandits"]
SUITES += ["features", "fits", "reports"]
STUDIES = ["floor", "sweep", "designs", "scale", "coverage", "methods", "modes", "regret"]
STUDIES += ["stopping", "periods", "fields"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES + STUDIES)}"
)
parser.add_argument(
    "--data",
    type=Path,
    help="a clone of posteriordb, for metropolis; a folder with obd_men_random.csv, for regret",
)
arguments = parser.parse_args()

print(
    f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, NumPy {np.__version__}, "
    f"Python {platform.python_version()}, {os.cpu_count()} {platform.machine()} cores"
)
for suite in arguments.suites:
    print(f"\n## {suite}\n")
    importlib.import_module(f"benchmarks.{suite}").main(
        *[arguments.data] * (suite in ("metropolis", "regret"))
    )
