"""Intervals, regressions, AUC and a permutation test beside the loops that users write today."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from scipy import stats
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score
from statsmodels.api import GLM, add_constant, datasets, families

import jaxboot as jb
from benchmarks.race import Peer, fastest, header, race
from benchmarks.resampling import ours, scipy_run
from jaxboot._cli.timing import duration, time_together

rng = np.random.default_rng(0)


def loop(statistic, data, count):
    picks = (rng.integers(len(data[0]), size=len(data[0])) for _ in range(count))
    return [statistic(*(array[rows] for array in data)) for rows in picks]


def poisson(beta, x, y):
    return jnp.exp(x @ beta) - y * (x @ beta)


def poisson_by_statsmodels(x, y):
    return GLM(y, x, families.Poisson()).fit().params


def welch(a, b, axis):
    variance = sum(x.var(axis) / (x.shape[axis] - 1) for x in (a, b))
    return (b.mean(axis) - a.mean(axis)) / np.sqrt(variance)


def scipy_permutation_run(a, b, batch):
    return lambda: stats.permutation_test((a, b), welch, n_resamples=10_000, batch=batch, rng=rng)


def cost_of_the_default():
    print("\n| Whole call, 10,000 resamples | Default | BCa | Ratio |\n|---|--:|--:|--:|")
    x, table = rng.lognormal(size=(2, 1000)), rng.lognormal(size=(1000, 20))
    calls = {
        "Mean, n = 100": lambda: jb.bootstrap(0, x[0, :100]),
        "Mean, n = 1,000": lambda: jb.bootstrap(0, x[0]),
        "Median, n = 1,000": lambda: jb.bootstrap(0, x[0], np.median),
        "Mean of 20 metrics, n = 1,000": lambda: jb.bootstrap(0, table),
        "Ratio of two means, n = 1,000": lambda: jb.compare(0, *x, effect="ratio"),
    }
    for name, call in calls.items():
        runs = {m: lambda m=m, call=call: call().interval(method=m) for m in ("expanded", "bca")}
        default, bca = (timing.median for timing in time_together(runs, 101).values())
        print(f"| {name} | {duration(default)} | {duration(bca)} | {default / bca:.2f} |")


def main():
    header()
    x = rng.lognormal(size=20_000)
    race(
        "Mean with BCa, n = 20,000, 2,000 resamples",
        lambda: jb.bootstrap(0, x, num_resamples=2000).interval(method="bca"),
        {"SciPy": Peer(scipy_run(x, np.mean, 2000, (5, 50), "BCa"))},
        rounds=5,
    )
    data = rng.normal(size=(10_000, 10)), rng.normal(size=10_000)
    race(
        "OLS, n = 10,000, 10 columns, 2,000 resamples",
        ours(jb.bootstrap, data, jb.stats.ols, 2000),
        {"NumPy `lstsq` loop": Peer(partial(loop, np.linalg.lstsq, data, 200), share=0.1)},
    )
    scores = rng.normal(size=10_000)
    data = scores + rng.normal(size=10_000) > 0, scores
    race(
        "AUC, n = 10,000, 2,000 resamples",
        ours(jb.bootstrap, data, jb.stats.auc, 2000),
        {"scikit-learn loop": Peer(partial(loop, roc_auc_score, data, 200), share=0.1)},
    )
    classes = data[0], scores > 0
    few = tuple(column[:500] for column in classes)
    for name, statistic, metric, pair in (
        ("Average precision", jb.stats.average_precision, average_precision_score, data),
        ("F1", jb.stats.f1, f1_score, classes),
    ):
        race(
            f"{name}, n = 10,000, 2,000 resamples",
            ours(jb.bootstrap, pair, statistic, 2000),
            {"scikit-learn loop": Peer(partial(loop, metric, pair, 100), share=0.05)},
        )
    race(
        "scikit-learn's F1 on the host with BCa, n = 500, 500 resamples",
        lambda: jb.bootstrap(0, few, f1_score, 500).interval(method="bca"),
        {"SciPy": Peer(lambda: stats.bootstrap(few, f1_score, n_resamples=500, paired=True))},
        rounds=3,
    )
    visits = datasets.randhie.load_pandas()
    table = add_constant(visits.exog).to_numpy(), visits.endog.to_numpy()
    race(
        "Poisson regression, n = 20,190, 10 columns, 500 resamples",
        ours(jb.bootstrap, table, jb.stats.m_estimator(poisson, np.zeros(10)), 500),
        {"statsmodels loop": Peer(partial(loop, poisson_by_statsmodels, table, 20), share=0.04)},
        rounds=3,
    )
    a, b = rng.lognormal(size=(2, 1000))
    result = jb.compare(0, a, b)
    theirs = fastest(partial(scipy_permutation_run, a, b), (20, 100, 500))
    race(
        "Permutation test with Welch's t, two samples of 1,000, 10,000 splits",
        lambda: result.p_value(method="permutation"),
        {"SciPy": Peer(theirs)},
    )
    race(
        "The same, with the `compare` before it",
        lambda: jb.compare(0, a, b).p_value(method="permutation"),
        {"SciPy": Peer(theirs)},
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
    cost_of_the_default()
