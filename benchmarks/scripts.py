"""Whole jobs as a script runs them: 24 groups of different sizes, once, in a fresh process.

The clock starts after the imports and includes all compilation. No cache on disk is used.
"""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy import stats
from sklearn.metrics import roc_auc_score

import jaxboot as jb
from benchmarks.race import peak_mib
from jaxboot._cli.timing import duration, seconds

SIZES = np.geomspace(150, 6000, 24).astype(int)
RESAMPLES, SHARE_OF_A_LOOP = 10_000, 0.02


def difference(a, b, axis):
    return b.mean(axis) - a.mean(axis)


def batched_scipy(statistic):
    def run(*samples):
        # Batches that fit the cache, which is where SciPy is fastest.
        batch = max(2**17 // sum(map(len, samples)), 1)
        return stats.bootstrap(samples, statistic, batch=batch, rng=0).confidence_interval

    return run, "SciPy", 1


def loop(statistic, name):
    def run(*data):
        rng, size = np.random.default_rng(0), len(data[0])
        picks = (rng.integers(size, size=size) for _ in range(int(RESAMPLES * SHARE_OF_A_LOOP)))
        return np.quantile(
            [statistic(*(x[rows] for x in data)) for rows in picks], [0.025, 0.975], 0
        )

    return run, name, SHARE_OF_A_LOOP


def regression(rng, n):
    x = np.column_stack([np.ones(n), rng.normal(size=(n, 3))])
    return x, x.sum(1) + rng.normal(size=n)


def classification(rng, n):
    scores = rng.normal(size=n)
    return scores + rng.normal(size=n) > 0, scores


def resampled(statistic):
    return lambda *data: jb.bootstrap(0, data, statistic).interval()


# A group's data, jaxboot's call, and the peer with its name and its share of the work.
JOBS = {
    "Means": (lambda rng, n: (rng.lognormal(size=n),), resampled(np.mean), *batched_scipy(np.mean)),
    "Medians": (
        lambda rng, n: (rng.lognormal(size=n),),
        resampled(np.median),
        *batched_scipy(np.median),
    ),
    "Two-sample comparisons": (
        lambda rng, n: (rng.lognormal(size=n), rng.lognormal(size=n + n // 10)),
        lambda a, b: jb.compare(0, a, b).interval(),
        *batched_scipy(difference),
    ),
    "OLS, 4 columns": (
        regression,
        resampled(jb.stats.ols),
        *loop(lambda x, y: np.linalg.lstsq(x, y)[0], "NumPy `lstsq` loop"),
    ),
    "AUC": (classification, resampled(jb.stats.auc), *loop(roc_auc_score, "scikit-learn loop")),
}


def time_job(name, is_ours):
    make, ours, theirs, _, share = JOBS[name]
    rng = np.random.default_rng(0)
    groups = [make(rng, n) for n in rng.permutation(SIZES)]
    run = ours if is_ours else theirs
    return seconds(lambda: [run(*group) for group in groups]) / (1 if is_ours else share)


def time_groups(is_ours):
    """With the process's peak memory. SciPy takes every 20th group."""
    rng = np.random.default_rng(0)
    sizes = np.geomspace(20, 2000, 1000).astype(int)
    x, labels = rng.lognormal(size=sizes.sum()), np.repeat(np.arange(1000), sizes)
    if is_ours:
        return seconds(lambda: jb.bootstrap(0, x, by=labels).interval()), peak_mib()
    run, groups = batched_scipy(np.mean)[0], np.split(x, sizes.cumsum()[:-1])[10::20]
    return 20 * seconds(lambda: list(map(run, groups))), peak_mib()


def main():
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    print("| Job | jaxboot | Peer | Peer's time | Ratio |\n|---|--:|---|--:|--:|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, (*_, peer, _) in JOBS.items():
            before, theirs, *after = (
                pool.submit(time_job, name, turn).result() for turn in (1, 0, 1, 1)
            )
            ours = statistics.median([before, *after])
            cells = name, duration(ours), peer, duration(theirs), f"{theirs / ours:.1f}x"
            print(f"| {' | '.join(cells)} |", flush=True)
        (ours, peak), (theirs, _) = (pool.submit(time_groups, turn).result() for turn in (1, 0))
        name = f"Means of 1,000 groups of 20 to 2,000 rows with `by=`, in {peak:.0f} MiB"
        print(f"| {name} | {duration(ours)} | SciPy | {duration(theirs)} | {theirs / ours:.1f}x |")
