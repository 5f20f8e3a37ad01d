"""The two means beside floor.c: the Bayesian arithmetic in vectorised C."""

import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.resampling import KINDS
from jaxboot._cli.timing import seconds

SOURCE = Path(__file__).with_suffix(".c")
FLAGS = "-O3", "-march=native", "-mprefer-vector-width=512", "-fopenmp"
ROWS, RESAMPLES = 1000, 2**18


def main():
    x, rounds = np.random.default_rng(0).normal(size=ROWS), []
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "floor")
        subprocess.run(["gcc", *FLAGS, SOURCE, "-o", program], check=True)
        for _ in range(9):
            times = {"C": float(subprocess.check_output([program]).split()[0])}
            for kind, resample in KINDS.items():
                # The C program, too, reports the best of five runs.
                best = min(seconds(partial(resample, 0, x, np.mean, RESAMPLES)) for _ in range(5))
                times[kind] = 1e9 * best / (ROWS * RESAMPLES)
            rounds.append(times)
    print("| Mean | ns a weight | Times C's |\n|---|--:|--:|")
    for kind in rounds[0]:
        time = statistics.median(times[kind] for times in rounds)
        ratio = statistics.median(times[kind] / times["C"] for times in rounds)
        print(f"| {kind} | {time:.2f} | {ratio:.1f}x |")
