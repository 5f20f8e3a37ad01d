"""Simulated problems whose truth is known, and a quick way to get the intervals of many."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal, stats

import jaxboot as jb
from benchmarks import exact

RESAMPLES = 1999


class Problem(NamedTuple):
    draw: Callable  # from a generator and a number of data sets, to arrays with a row for each
    truth: float
    run: Callable  # from a key, whether it is Bayesian and a data set's arrays, to a result
    theirs: Callable | None = None  # the statistic for SciPy, if SciPy has the design
    classical: Callable | None = None  # from the arrays, to the ends of the classical interval
    paired: bool = False
    band: bool = False
    columns: int = 50  # data sets that one eager call takes as its columns; with 0, jit maps
    has_posterior: bool = True
    least: float = 93  # the coverage to reach, in percent


def mean(x, axis):
    return x.mean(axis)


def difference(a, b, axis):
    return b.mean(axis) - a.mean(axis)


def quotient(x, y, axis):
    return x.sum(axis) / y.sum(axis)


def slope(x, y, axis):
    x = x - x.mean(axis, keepdims=True)
    return (x * y).sum(axis) / (x * x).sum(axis)


def correlation(x, y, axis):
    return slope(x, y, axis) * x.std(axis) / y.std(axis)


def auc(labels, scores, axis):
    positives, ranks = labels.sum(axis), stats.rankdata(scores, axis=axis)
    wins = (ranks * labels).sum(axis) - positives * (positives + 1) / 2
    return wins / (positives * (labels.shape[axis] - positives))


def autocorrelation(x):
    x = x - x.mean()
    return (x[1:] * x[:-1]).sum() / (x * x).sum()


def normal(rng, shape):
    return rng.normal(size=shape)


def lognormal(rng, shape):
    return rng.lognormal(size=shape)


def revenue(sigma=1.5):
    return lambda rng, shape: (rng.random(shape) < 0.05) * rng.lognormal(0, sigma, shape)


def clicks(rate):
    return lambda rng, shape: 1.0 * (rng.random(shape) < rate)


def spread(sd):
    return lambda rng, shape: rng.normal(0, sd, shape)


def clustered(count, metrics=()):
    def law(rng, shape):
        effects = rng.normal(size=(shape[0], count, *metrics)).repeat(shape[1] // count, 1)
        return effects + rng.normal(size=shape + metrics)

    return law


def series(rng, shape):
    return signal.lfilter([1], [1, -0.5], rng.normal(size=(shape[0], shape[1] + 50)))[:, 50:]


def samples(*laws_and_sizes):
    return lambda rng, count: [law(rng, (count, size)) for law, size in laws_and_sizes]


def using(statistic=jb.stats.mean, **design):
    def run(key, bayesian, *data, **more):
        resample = jb.bayesian_bootstrap if bayesian else jb.bootstrap
        return resample(key, data, statistic, **design, **more)

    return run


def comparing(statistic=jb.stats.mean, **options):
    return lambda key, bayesian, *data, **more: jb.compare(
        key, *data, statistic, bayesian, **options, **more
    )


def one_mean(law, size, truth=0, classical=exact.student, least=93):
    return Problem(samples((law, size)), truth, using(), mean, classical, least=least)


def two_means(control, treatment, classical=exact.welch):
    return Problem(samples(control, treatment), 0, comparing(), difference, classical)


def in_clusters(count, metrics=()):
    run = using(clusters=np.arange(10 * count) // 10)
    draw = samples((clustered(count, metrics), 10 * count))
    return Problem(draw, 0, run, band=bool(metrics), columns=0 if metrics else 50)


def survey(rng, count):
    levels = np.arange(25).repeat(6) - 12
    return [levels + np.linspace(1, 2, 25).repeat(6) * clustered(50)(rng, (count, 150))]


def two_models(disagreements):
    """They are equally good, on 164 questions."""

    def draw(rng, count):
        first = rng.random((count, 164)) < 0.5
        return [1.0 * first, 1.0 * (first ^ (rng.random(first.shape) < disagreements / 164))]

    def run(key, bayesian, a, b, **more):
        return using()(key, bayesian, jnp.column_stack([a, b]), **more).map(jnp.diff)

    return Problem(draw, 0, run, difference, exact.mcnemar, paired=True, columns=0)


def disagreements(expected):
    def draw(rng, count):
        a, b = two_models(expected).draw(rng, count)
        return [b - a]

    return Problem(draw, 0, using(), mean, lambda d: exact.mcnemar(0 * d, d))


def quantile(level, size):
    truth, theirs = stats.lognorm(1).ppf(level), partial(np.quantile, q=level)
    run, classical = using(jb.stats.quantile(level)), partial(exact.order_statistics, level)
    return Problem(samples((lognormal, size)), truth, run, theirs, classical)


def tasks(rng, count):
    """Most of 20 tasks are passed on nearly all their 50 rows, and a few on hardly any."""
    return [1.0 * (rng.random((count, 1000)) < rng.beta(0.8, 0.2, (count, 20)).repeat(50, 1))]


MEANS = {
    "Normal, n = 3": one_mean(normal, 3),
    "Normal, n = 5": one_mean(normal, 5),
    "Normal, n = 8": one_mean(normal, 8),
    "Normal, n = 200": one_mean(normal, 200),
    "Lognormal, n = 20": one_mean(lognormal, 20, np.exp(0.5), least=91),
    "Lognormal, n = 200": one_mean(lognormal, 200, np.exp(0.5)),
    "Clicks at 2%, n = 100": one_mean(clicks(0.02), 100, 0.02, exact.clopper_pearson),
    "Clicks at 90%, n = 12": one_mean(clicks(0.9), 12, 0.9, exact.clopper_pearson),
    "Normal, 6 against 6": two_means((normal, 6), (normal, 6)),
    "Normal, 3 against 47 with a third of the spread": two_means((spread(3), 3), (normal, 47)),
    "Normal, 200 against 200": two_means((normal, 200), (normal, 200)),
    "Revenue, 300 against 300": two_means(*[(revenue(), 300)] * 2),
    "Revenue, 1,000 against 1,000": two_means(*[(revenue(), 1000)] * 2),
    "Revenue with sigma 1.2, 2,000 against 2,000": two_means(*[(revenue(1.2), 2000)] * 2),
    "Revenue, 5,000 against 5,000": two_means(*[(revenue(), 5000)] * 2),
    "Revenue, 50,000 against 50,000": two_means(*[(revenue(), 50_000)] * 2),
    "Revenue, 2,000 against 300": two_means((revenue(), 2000), (revenue(), 300)),
    "Revenue, 2,000 against 200": two_means((revenue(), 2000), (revenue(), 200)),
    "Clicks at 2%, 2,000 against 100": two_means(
        (clicks(0.02), 2000), (clicks(0.02), 100), exact.fisher
    ),
    "164 pairs with 3 disagreements, as differences": disagreements(3),
    "164 pairs with 6 disagreements, as differences": disagreements(6),
    "164 pairs with 4.5 disagreements, by `map`": two_models(4.5),
    "Ratio to a control 2 standard errors from 0": Problem(
        lambda rng, count: [rng.normal(m, 1, (count, 100)) for m in (0.2, 1)],
        5,
        comparing(effect="ratio"),
        lambda a, b, axis: b.mean(axis) / a.mean(axis),
    ),
    "12 clusters": in_clusters(12),
    "20 tasks of 50 rows, most nearly all passed": Problem(
        tasks, 0.8, using(clusters=np.arange(1000) // 50)
    ),
    "6 clusters against 6": Problem(
        samples(*[(clustered(6), 60)] * 2), 0, comparing(clusters=(np.arange(60) // 10,) * 2)
    ),
    "A band over 20 metrics, 5 clusters": in_clusters(5, (20,)),
    "25 strata of 2 clusters": Problem(
        survey, 0, using(clusters=np.arange(150) // 3, strata=np.arange(150) // 6)
    ),
    "AR(1) mean, n = 200, blocks of 10": Problem(
        samples((series, 200)), 0, using(blocks=10), has_posterior=False
    ),
    "AR(1) autocorrelation, n = 1,000, blocks of 10": Problem(
        samples((series, 1000)),
        0.5,
        using(autocorrelation, blocks=10),
        columns=0,
        has_posterior=False,
    ),
}


def other_statistics(n):
    def pairs(noise):
        def draw(rng, count):
            x = rng.normal(size=(count, n))
            return x, x + noise(x) * rng.normal(size=x.shape)

        return draw

    def users(rng, count):
        views = 1 + rng.poisson(rng.gamma(2, 2, (count, n, 1)), (count, n, 4))
        return [rng.binomial(views, rng.beta(2, 8, (count, n, 1))).sum(2), views.sum(2)]

    labels = 1.0 * (np.arange(n) % 5 < 2)

    def scored(rng, count):
        return np.tile(labels, (count, 1)), labels + rng.normal(size=(count, n))

    def area(key, bayesian, _, scores, **more):
        return using(jb.stats.auc)(key, bayesian, labels, scores, **more)

    def ols_slope(key, bayesian, x, y, **more):
        return using(jb.stats.ols)(key, bayesian, jnp.column_stack([jnp.ones(n), x]), y, **more)

    def by_user(key, bayesian, clicks, views, **more):
        rows = (totals.repeat(2, 0) / 2 for totals in (clicks, views))
        return using(jb.stats.ratio, clusters=np.arange(2 * n) // 2)(key, bayesian, *rows, **more)

    return {
        f"Median of lognormal, n = {n}": quantile(0.5, n),
        f"Standard deviation of normal, n = {n}": Problem(
            samples((normal, n)), 1, using(np.std), np.std, least=91 if n == 20 else 93
        ),
        f"Correlation, n = {n}": Problem(
            pairs(np.ones_like), 0.5**0.5, using(jb.stats.correlation), correlation, paired=True
        ),
        f"Clicks over views, {n} clusters": Problem(users, 0.2, by_user, quotient, paired=True),
        f"OLS slope, unequal spread, n = {n}": Problem(
            pairs(np.abs), 1, ols_slope, slope, paired=True, columns=0
        ),
        f"AUC, n = {n}": Problem(scored, stats.norm.cdf(0.5**0.5), area, auc, paired=True),
    }


OTHERS = other_statistics(20) | other_statistics(200)
OTHERS |= {
    f"{100 * level:g}th percentile of lognormal, n = {size}": quantile(level, size)
    for level, size in ((0.95, 30), (0.99, 71), (0.99, 150), (0.99, 500))
}


def our_intervals(problem, data, bayesian=False, methods=(None,), resamples=RESAMPLES, seed=0):
    """For each method the two ends, with a row a data set and a column an entry."""

    def ends(key, *arrays):
        result = problem.run(key, bayesian, *arrays, num_resamples=resamples)
        ask = result.simultaneous_interval if problem.band else result.interval
        return [ask(method=method) for method in methods]

    def of_one(inputs):
        return jax.tree.map(lambda end: end if problem.band else end.ravel()[-1:], ends(*inputs))

    with warnings.catch_warnings(action="ignore", category=jb.ReliabilityWarning):
        if problem.columns:
            starts = range(0, len(data[0]), problem.columns)
            parts = [ends(seed + i, *(x[i : i + problem.columns].T for x in data)) for i in starts]
            return np.concatenate(parts, axis=-1)[..., None]
        keys = jax.random.split(jax.random.key(seed), len(data[0]))
        return np.array(jax.jit(lambda inputs: jax.lax.map(of_one, inputs))((keys, *data)))


def coverage(ends, truth):
    # A float32 end that equals the truth, as on a lattice, must count as covering it.
    return 100 * ((ends[0] <= truth + 1e-6) & (truth - 1e-6 <= ends[1])).all(1).mean()
