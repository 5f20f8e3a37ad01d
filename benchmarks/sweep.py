"""The mean over many shapes: how many times faster than the better peer jaxboot is."""

import numpy as np

from benchmarks.resampling import KINDS, foostrap_run, ours, scipy_run
from jaxboot._cli.timing import time_together

# Rows, and then metrics with the resamples to draw of them.
SHAPES = {
    5: {1: 10**6, 8: 10**5, 500: 10_000},
    33: {1: 10**6, 3: 10**5, 500: 10_000},
    1000: {1: 10**5, 2: 20_000, 8: 10_000, 500: 1000},
    100_003: {1: 1000, 3: 1000, 8: 1000, 500: 200},
    10**7: {1: 32, 3: 32},
}
# foostrap takes a column at a time, and SciPy a batch of resamples, so a share of either scales.
MOST_COLUMNS, MOST_VALUES = 8, 10**8


def race(n, metrics, count):
    table = np.random.default_rng(0).normal(size=(n, metrics))
    data, columns = table.squeeze(), np.ascontiguousarray(table.T[:MOST_COLUMNS])
    fewer = min(count, max(MOST_VALUES // table.size, 8))
    runs = {kind: ours(resample, data, np.mean, count) for kind, resample in KINDS.items()}
    runs["SciPy"] = scipy_run(data, np.mean, fewer, [max(2**17 // table.size, 1)])
    runs["foostrap"] = lambda: [foostrap_run(x, count)() for x in columns]
    times = {name: timing.median for name, timing in time_together(runs, 3).items()}
    peers = {
        "SciPy": times["SciPy"] * count / fewer,
        "foostrap": times["foostrap"] * metrics / len(columns),
    }
    peer = min(peers, key=peers.get)
    return peer, *(f"{peers[peer] / times[kind]:.1f}x" for kind in KINDS)


def main():
    print("| Rows | Metrics | Resamples | Better peer | Bayesian | Classical |")
    print("|--:|--:|--:|---|--:|--:|")
    for n, widths in SHAPES.items():
        for metrics, count in widths.items():
            cells = " | ".join(race(n, metrics, count))
            print(f"| {n:,} | {metrics} | {count:,} | {cells} |", flush=True)
