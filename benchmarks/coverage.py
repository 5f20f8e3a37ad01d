"""How often the default 95% interval covers the truth, beside BCa and SciPy's default."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import signal, stats

import jaxboot as jb

DATA_SETS, RESAMPLES = 4000, 1999


class Problem(NamedTuple):
    draw: Callable  # from a generator and a number of data sets, to arrays with a row for each
    truth: float
    run: Callable = jb.bootstrap  # from a key and one data set's arrays, to a result
    theirs: Callable | None = None  # the statistic for SciPy, if SciPy has the design
    paired: bool = False
    band: bool = False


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


def revenue(rng, shape):
    return (rng.random(shape) < 0.05) * rng.lognormal(0, 1.5, shape)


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


def using(statistic, **design):
    return lambda key, *data, **more: jb.bootstrap(key, data, statistic, **design, **more)


def one_mean(law, size, truth=0):
    return Problem(samples((law, size)), truth, theirs=mean)


def two_means(control, treatment, truth=0):
    return Problem(samples(control, treatment), truth, jb.compare, difference)


def in_clusters(count, metrics=()):
    run = using(jb.stats.mean, clusters=np.arange(10 * count) // 10)
    return Problem(samples((clustered(count, metrics), 10 * count)), 0, run, band=bool(metrics))


def clustered_comparison(key, a, b, **more):
    return jb.compare(key, a, b, clusters=(np.arange(60) // 10,) * 2, **more)


def survey(rng, count):
    levels = np.arange(25).repeat(6) - 12
    return [levels + np.linspace(1, 2, 25).repeat(6) * clustered(50)(rng, (count, 150))]


def ratio_of_means(key, a, b, **more):
    return jb.compare(key, a, b, effect="ratio", **more)


MEANS = {
    "Normal, n = 8": one_mean(normal, 8),
    "Normal, n = 200": one_mean(normal, 200),
    "Lognormal, n = 20": one_mean(lognormal, 20, np.exp(0.5)),
    "Lognormal, n = 200": one_mean(lognormal, 200, np.exp(0.5)),
    "Clicks at 2%, n = 100": one_mean(clicks(0.02), 100, 0.02),
    "Normal, 6 against 6": two_means((normal, 6), (normal, 6)),
    "Normal, 3 against 47 with a third of the spread": two_means((spread(3), 3), (normal, 47)),
    "Normal, 200 against 200": two_means((normal, 200), (normal, 200)),
    "Revenue, 1,000 against 1,000": two_means((revenue, 1000), (revenue, 1000)),
    "Revenue, 2,000 against 300": two_means((revenue, 2000), (revenue, 300)),
    "Clicks at 2%, 2,000 against 100": two_means((clicks(0.02), 2000), (clicks(0.02), 100)),
    "Ratio to a control 2 standard errors from 0": Problem(
        lambda rng, count: [rng.normal(m, 1, (count, 100)) for m in (0.2, 1)],
        5,
        ratio_of_means,
        lambda a, b, axis: b.mean(axis) / a.mean(axis),
    ),
    "12 clusters": in_clusters(12),
    "6 clusters against 6": Problem(samples(*[(clustered(6), 60)] * 2), 0, clustered_comparison),
    "A band over 20 metrics, 5 clusters": in_clusters(5, (20,)),
    "25 strata of 2 clusters": Problem(
        survey, 0, using(jb.stats.mean, clusters=np.arange(150) // 3, strata=np.arange(150) // 6)
    ),
    "AR(1) mean, n = 200, blocks of 10": Problem(
        samples((series, 200)), 0, using(np.mean, blocks=10)
    ),
    "AR(1) autocorrelation, n = 1,000, blocks of 10": Problem(
        samples((series, 1000)), 0.5, using(autocorrelation, blocks=10)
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

    def scored(rng, count):
        labels = rng.permuted(np.tile(np.arange(n) % 5 < 2, (count, 1)), axis=1)
        return 1.0 * labels, labels + rng.normal(size=labels.shape)

    def ols_slope(key, x, y, **more):
        return jb.bootstrap(key, (jnp.column_stack([jnp.ones(n), x]), y), jb.stats.ols, **more)

    def by_user(key, clicks, views, **more):
        rows = tuple(jnp.repeat(totals, 2) / 2 for totals in (clicks, views))
        return jb.bootstrap(key, rows, jb.stats.ratio, clusters=np.arange(2 * n) // 2, **more)

    return {
        f"Median of lognormal, n = {n}": Problem(
            samples((lognormal, n)), 1, using(np.median), np.median
        ),
        f"Standard deviation of normal, n = {n}": Problem(
            samples((normal, n)), 1, using(np.std), np.std
        ),
        f"Correlation, n = {n}": Problem(
            pairs(np.ones_like), 0.5**0.5, using(jb.stats.correlation), correlation, True
        ),
        f"Clicks over views, {n} clusters": Problem(users, 0.2, by_user, quotient, True),
        f"OLS slope, unequal spread, n = {n}": Problem(pairs(np.abs), 1, ols_slope, slope, True),
        f"AUC, n = {n}": Problem(scored, stats.norm.cdf(0.5**0.5), using(jb.stats.auc), auc, True),
    }


OTHERS = other_statistics(20) | other_statistics(200)


def our_intervals(problem, data, methods=("expanded", "bca"), resamples=RESAMPLES):
    """For each method the two ends, with a row a data set and a column an entry."""

    def one(inputs):
        result = problem.run(*inputs, num_resamples=resamples)
        if problem.band:
            return [result.simultaneous_interval(method=method) for method in methods]
        ends = [result.interval(method=method) for method in methods]
        return jax.tree.map(lambda end: end.ravel()[-1:], ends)

    keys = jax.random.split(jax.random.key(0), len(data[0]))
    return np.array(jax.jit(lambda inputs: jax.lax.map(one, inputs))((keys, *data)))


def scipys_intervals(problem, data, rng):
    def one(*arrays):
        options = {"paired": problem.paired, "n_resamples": RESAMPLES, "batch": 100, "rng": rng}
        return stats.bootstrap(arrays, problem.theirs, **options).confidence_interval

    with warnings.catch_warnings(action="ignore"):  # a sample of all zeros is degenerate
        return np.array([*map(one, *data)]).T[..., None]


def coverage(ends, truth):
    # A float32 end that equals the truth, as on a lattice, must count as covering it.
    return 100 * ((ends[0] <= truth + 1e-6) & (truth - 1e-6 <= ends[1])).all(1).mean()


def width(ends):
    widths = ends[1] - ends[0]
    return widths[~np.isnan(widths)].mean()


def power(rng):
    """Of an A/B test on normal data, where the t test's is 80%."""
    data = [rng.normal(shift, 1, (DATA_SETS, 200)) for shift in (0, 0.28)]
    ends = our_intervals(MEANS["Normal, 200 against 200"], data)
    return [100 - coverage(each, 0) for each in ends]


def main():
    for problems in MEANS, OTHERS:
        print("\n| Data | Default | BCa | SciPy | Default's width | BCa's | SciPy's |")
        print("|---" + "|--:" * 6 + "|")
        for name, problem in problems.items():
            rng = np.random.default_rng(0)
            data = problem.draw(rng, DATA_SETS)
            found = [*our_intervals(problem, data)]
            found += [scipys_intervals(problem, data, rng)] if problem.theirs else []
            blank = ["-"] * (3 - len(found))
            cells = [f"{coverage(ends, problem.truth):.1f}" for ends in found] + blank
            cells += [f"{width(ends):.3g}" for ends in found] + blank
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\nPower, 200 against 200: {:.1f} by default, {:.1f} with BCa".format(*power(rng)))
