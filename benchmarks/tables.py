"""Tables as people hold them: ties, strata, groups, clusters and ranks, with default intervals."""

from functools import partial

import numpy as np
import rapidstats
from scipy import stats

import jaxboot as jb
from benchmarks.race import Peer, fastest, header, race

RESAMPLES = 10_000
rng = np.random.default_rng(0)


def ours(data, statistic=np.mean, count=RESAMPLES, **options):
    return lambda: jb.bootstrap(0, data, statistic, count, **options).interval()


def scipy_peer(samples, statistic, count=50, **options):
    """Its percentile interval, since its BCa would take a jackknife of all these rows besides."""

    def with_batch(batch):
        settings = {"n_resamples": count, "batch": batch, "method": "percentile", "rng": 0}
        return partial(stats.bootstrap, samples, statistic, **settings, **options)

    return Peer(fastest(with_batch, (1, 5, 25)), count / RESAMPLES)


def rapidstats_peer(name, *data, count=200):
    def with_sampling(method):
        bootstrap = rapidstats.Bootstrap(count, sampling_method=method, seed=0)
        return partial(getattr(bootstrap, name), *data)

    return Peer(fastest(with_sampling, ("multinomial", "poisson")), count / RESAMPLES)


def numpy_peer(codes, finish, count=RESAMPLES):
    """``finish(values, counts)`` gives the replicates from a row of counts for each resample."""

    def run():
        values, frequencies = np.unique(codes(), return_counts=True)
        counts = rng.multinomial(frequencies.sum(), frequencies / frequencies.sum(), count)
        return np.quantile(finish(values, counts), [0.025, 0.975])

    return Peer(run, count / RESAMPLES)


UNIQUE = "NumPy `unique`, `multinomial`"


def means(name, x, count=RESAMPLES):
    peers = {
        "SciPy": scipy_peer((x,), np.mean),
        "rapidstats": rapidstats_peer("mean", x.astype(float)),
        UNIQUE: numpy_peer(lambda: x, lambda values, counts: counts @ values / len(x), count),
    }
    race(name, ours(x), peers)


def f1(labels, predictions, axis):
    return 2 * (labels & predictions).sum(axis) / (labels.sum(axis) + predictions.sum(axis))


def ties():
    converted = rng.random(200_000) < 0.03
    means("Mean of 200,000 conversions", 1.0 * converted)
    means("Mean of 200,000 small counts", rng.poisson(2, 200_000))
    means("Mean of 200,000 revenues, 97% zero", converted * rng.lognormal(3, 1, 200_000), 500)

    labels = rng.random(200_000) < 0.3
    pair = labels, labels ^ (rng.random(200_000) < 0.1)
    peers = {
        "SciPy": scipy_peer(pair, f1, paired=True),
        "rapidstats": rapidstats_peer("confusion_matrix", *pair),
        UNIQUE: numpy_peer(
            lambda: 2 * pair[0] + pair[1], lambda _, n: 2 * n[:, 3] / (n @ [0, 1, 1, 2])
        ),
    }
    race("F1 of 200,000 predictions", ours(pair, jb.stats.f1), peers)

    users = rng.permutation(np.append(np.arange(100_000), rng.integers(100_000, size=200_000)))
    views = 1 + rng.poisson(1, len(users))
    clicks = rng.binomial(views, 0.1)
    totals = np.bincount(users, clicks), np.bincount(users, views)
    peers = {
        "SciPy, on users' totals": scipy_peer(
            totals, lambda x, y, axis: x.sum(axis) / y.sum(axis), paired=True
        ),
        UNIQUE: numpy_peer(
            lambda: np.bincount(users, 1000 * clicks + views),
            lambda values, counts: counts @ (values // 1000) / (counts @ (values % 1000)),
        ),
    }
    work = "Clicks over views, 100,000 users as clusters of 300,000 rows"
    race(work, ours((clicks, views), jb.stats.ratio, clusters=users), peers)


def segments():
    x, groups = rng.normal(size=100_000), rng.permutation(np.arange(100_000) // 50)
    table = x[groups.argsort()].reshape(2000, 50)
    peer = scipy_peer((table,), np.mean, 100, axis=-1)._replace(share=0.1)
    work = "2,000 groups of 50 rows, 1,000 resamples"
    race(work, ours(x, count=1000, by=groups), {"SciPy, as one table": peer})

    x, strata = x[:20_000], rng.integers(10, size=20_000)
    parts = tuple(x[strata == i] for i in range(10))
    peer = scipy_peer(parts, lambda *own, axis: sum(p.sum(axis) for p in own) / len(x), 500)
    race("Mean of 20,000 rows in 10 strata", ours(x, strata=strata), {"SciPy": peer})
    peers = {"SciPy": scipy_peer((x,), np.mean, 500), "rapidstats": rapidstats_peer("mean", x)}
    race("Mean of 20,000 rows with no ties", ours(x), peers)


def ranks():
    table, labels = rng.normal(size=(20_000, 4)), rng.random(20_000) < 0.3
    x, scores = table[:, 0].copy(), table[:, 0] + labels
    for title, name, statistic in (
        ("AUC", "roc_auc", jb.stats.auc),
        ("Average precision", "average_precision", jb.stats.average_precision),
    ):
        peers = {"rapidstats": rapidstats_peer(name, labels, scores)}
        race(f"{title} of 20,000 rows", ours((labels, scores), statistic), peers)
    peer = scipy_peer((x,), lambda rows, axis: stats.trim_mean(rows, 0.1, axis), 200)
    race("Trimmed mean of 20,000 rows", ours(x, jb.stats.trimmed_mean(0.1)), {"SciPy": peer})

    clusters = rng.permutation(np.arange(20_000) // 5)
    members = x[clusters.argsort()].reshape(4000, 5)
    peer = scipy_peer((np.arange(4000),), lambda ids: np.median(members[ids]), 200)
    work = "Median of 20,000 rows in 4,000 clusters"
    race(work, ours(x, np.median, clusters=clusters), {"SciPy": peer})
    peer = scipy_peer((table.T.copy(),), np.median, axis=-1)
    race("Medians of 4 columns of 20,000 rows", ours(table, np.median), {"SciPy": peer})


def main():
    header()
    ties()
    segments()
    ranks()
