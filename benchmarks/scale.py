"""Time and memory on large data. Each case has a process of its own, on Linux or macOS."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import jaxboot as jb
from benchmarks.race import peak_mib
from jaxboot._cli.timing import duration, seconds

rng = np.random.default_rng(0)


def mean(kind, n, count):
    run = partial(getattr(jb, kind), 0, rng.normal(size=n), num_resamples=count)
    time = min(seconds(run) for _ in range(2))
    return (
        f"`{kind}`, {n:,} rows, {count:,} resamples",
        duration(time),
        f"{peak_mib():.0f} MiB in all",
    )


def ab_test():
    groups = rng.normal(size=(2, 10**6, 100))
    time = seconds(lambda: jb.compare(0, *groups, num_resamples=1000).interval())
    work = (
        "`compare` with its default interval, 100 metrics, two groups of 10⁶ rows, 1,000 resamples"
    )
    return work, duration(time), f"{peak_mib() - groups.nbytes / 2**20:.0f} MiB beyond the data"


def conversions():
    arms = rng.random((2, 10**7), np.float32) < [[0.030], [0.031]]
    time = seconds(lambda: jb.compare(0, *arms, num_resamples=10**6).interval())
    work = "`compare` with its default interval, conversions of 10⁷ users a side, 10⁶ resamples"
    return f"{work}, compilation included", duration(time), f"{peak_mib():.0f} MiB in all"


def stream():
    accumulator, peaks, time = jb.Accumulator(num_resamples=200), [], 0
    accumulator.update(state := accumulator.init(0), np.arange(10**6))
    states = [state]
    for _ in range(100):
        chunk = rng.normal(size=10**6)
        time += seconds(lambda: states.append(accumulator.update(states.pop(), chunk)))  # noqa: B023
        peaks.append(peak_mib())
    error = accumulator.result(states[0]).standard_error
    whole = partial(jb.bayesian_bootstrap, 0, rng.normal(size=10**8), num_resamples=200)
    in_memory = min(seconds(whole) for _ in range(2))
    return (
        f"Streaming 10⁸ rows into 200 replicates: standard error {error:.2e}, exact 1.00e-04",
        f"{duration(time)}, {in_memory / time:.0%} of the speed in memory",
        f"{peaks[9]:.0f} MiB after a tenth, {peaks[-1]:.0f} MiB at the end",
    )


def visits(kind):
    """Doctor visits in the RAND Health Insurance Experiment, by self-rated health."""
    import pandas as pd
    from statsmodels.datasets import randhie

    table = randhie.load_pandas().data
    codes = (table.hlthg + 2 * table.hlthf + 3 * table.hlthp).astype(int)
    health = pd.Categorical.from_codes(codes, ["excellent", "good", "fair", "poor"], ordered=True)
    run, results = partial(getattr(jb, kind), 0, table.mdvis, num_resamples=10**6, by=health), []
    time = seconds(lambda: results.append(run()))
    groups = table.mdvis.groupby(health, observed=True)
    exact = np.sqrt(groups.var(ddof=0) / (groups.size() + (kind != "bootstrap")))
    gap = np.abs(results[0].standard_error / exact - 1).max()
    work = f"`{kind}`, RAND visits by health ({', '.join(results[0].groups)}), 10⁶ resamples"
    return f"{work}: standard errors within {gap:.2%} of exact", duration(time), ""


def main():
    kinds = "bayesian_bootstrap", "bootstrap"
    sizes = (10**5, 1000), (10**5, 10_000), (10**6, 10_000)
    cases = [partial(mean, kind, *size) for kind in kinds for size in sizes]
    cases += [*(partial(visits, kind) for kind in kinds), conversions, ab_test, stream]
    print("| Work | Time | Peak memory |\n|---|--:|--:|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for case in cases:
            print(f"| {' | '.join(pool.submit(case).result())} |", flush=True)
