"""The mean over many shapes: how many times faster than the better peer jaxboot is."""

import numpy as np

import jaxboot as jb
from benchmarks.resampling import foostrap_run, ours, scipy_run
from jaxboot._bench.timing import time_together

# Rows, metrics and resamples.
SHAPES = [
    *[(5, 1, 10**6), (33, 1, 10**6), (1000, 1, 10**5), (100_003, 1, 1000), (10**7, 1, 32)],
    *[(5, 500, 10_000), (33, 3, 10**5), (1000, 2, 20_000), (1000, 8, 10_000), (1000, 500, 1000)],
    (100_003, 8, 200),
]


def main():
    print("| Rows | Metrics | Resamples | Better peer | Bayesian | Classical |")
    print("|--:|--:|--:|---|--:|--:|")
    for n, metrics, count in SHAPES:
        table = np.random.default_rng(0).normal(size=(n, metrics))
        data, columns = table.squeeze(), np.ascontiguousarray(table.T)
        runs = {
            "Bayesian": ours(jb.bayesian_bootstrap, data, np.mean, count),
            "Classical": ours(jb.bootstrap, data, np.mean, count),
            "SciPy": scipy_run(data, np.mean, count, [max(2**17 // table.size, 1)]),
            "foostrap": lambda: [foostrap_run(x, count)() for x in columns],  # noqa: B023
        }
        times = {name: timing.median for name, timing in time_together(runs, 3).items()}
        peer = min(["SciPy", "foostrap"], key=times.get)
        ratios = (f"{times[peer] / times[kind]:.1f}x" for kind in ("Bayesian", "Classical"))
        print(f"| {n:,} | {metrics} | {count:,} | {peer} | {' | '.join(ratios)} |", flush=True)
