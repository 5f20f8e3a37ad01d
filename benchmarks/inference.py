"""BCa, regressions and AUC beside the loops that users write today."""

from functools import partial

import numpy as np
from sklearn.metrics import roc_auc_score

import jaxboot as jb
from benchmarks.race import Peer, header, race
from benchmarks.resampling import ours, scipy_run

rng = np.random.default_rng(0)


def loop(statistic, data, count):
    picks = (rng.integers(len(data[0]), size=len(data[0])) for _ in range(count))
    return [statistic(*(array[rows] for array in data)) for rows in picks]


def main():
    header()
    x = rng.lognormal(size=20_000)
    race(
        "Mean with BCa, n = 20,000, 2,000 resamples",
        lambda: jb.bootstrap(0, x, num_resamples=2000).interval(),
        {"SciPy": Peer(scipy_run(x, np.mean, 2000, (5, 50), "BCa"), 30)},
        rounds=5,
    )
    data = rng.normal(size=(10_000, 10)), rng.normal(size=10_000)
    race(
        "OLS, n = 10,000, 10 columns, 2,000 resamples",
        ours(jb.bootstrap, data, jb.stats.ols, 2000),
        {"NumPy `lstsq` loop": Peer(partial(loop, np.linalg.lstsq, data, 200), 10, share=0.1)},
    )
    scores = rng.normal(size=10_000)
    data = scores + rng.normal(size=10_000) > 0, scores
    race(
        "AUC, n = 10,000, 2,000 resamples",
        ours(jb.bootstrap, data, jb.stats.auc, 2000),
        {"scikit-learn loop": Peer(partial(loop, roc_auc_score, data, 200), 15, share=0.1)},
    )
    counts = [970_000_000, 30_000_000]
    race(
        "A billion 0/1 outcomes as frequencies, 10,000 resamples",
        lambda: jb.bootstrap(0, [0, 1], frequencies=counts).interval(method="percentile"),
        {
            "NumPy `binomial`": Peer(
                lambda: np.quantile(rng.binomial(10**9, 0.03, 10_000), [0.025, 0.975])
            )
        },
    )
