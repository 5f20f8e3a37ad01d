"""Whole public calls, from a NumPy array to an interval."""

from functools import partial

import foostrap
import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxboot as jb
from benchmarks.race import Peer, fastest, header, race
from jaxboot._cli.workloads import numpy_bayesian_means

rng = np.random.default_rng(0)
KINDS = {"Bayesian": jb.bayesian_bootstrap, "Classical": jb.bootstrap}


def ours(resample, data, statistic, count):
    return lambda: resample(0, data, statistic, count).interval(method="percentile")


def scipy_run(data, statistic, count, batches=(10, 50, 200, 1000), method="percentile"):
    """SciPy at its best batch size and memory layout."""

    def with_setting(setting):
        batch, array, axis = setting
        options = {"n_resamples": count, "batch": batch, "axis": axis, "method": method}
        return lambda: stats.bootstrap((array,), statistic, rng=rng, **options)

    layouts = [(data, 0)] + [(np.ascontiguousarray(data.T), -1)] * (data.ndim > 1)
    return fastest(with_setting, [(batch, *layout) for batch in batches for layout in layouts])


def foostrap_run(x, count):
    return partial(foostrap.foostrap, x, boot_samples=count, ci_method="percentile", parallel=True)


def weighted_mean(x, weights):
    return jnp.sum(weights * x) / jnp.sum(weights)


def numpy_weighted_mean(x, count, chunk):
    return np.quantile(numpy_bayesian_means(x, count, chunk), [0.025, 0.975])


def main():
    x, table = rng.normal(size=1000), rng.normal(size=(1000, 64))
    five = np.array([1.865, 3.053, 1.401, 0.569, 4.132])
    header()

    peers = {
        "SciPy": Peer(scipy_run(x, np.mean, 20_000), share=0.2),
        "foostrap": Peer(foostrap_run(x, 100_000)),
    }
    for kind, resample in KINDS.items():
        race(
            f"{kind} mean, n = 1,000, 100,000 resamples", ours(resample, x, np.mean, 1e5), peers, 11
        )

    def dirichlet_by_scipy():
        return np.quantile(stats.dirichlet(np.ones(5)).rvs(10**6, rng) @ five, [0.025, 0.975])

    for kind, resample in KINDS.items():
        peers = {"SciPy's `dirichlet`": Peer(dirichlet_by_scipy)}
        race(
            f"{kind} mean of five values, 10⁶ resamples", ours(resample, five, np.mean, 1e6), peers
        )

    peers = {"SciPy": Peer(scipy_run(table, np.mean, 1000, (1, 4, 16)), share=0.01)}
    for kind, resample in KINDS.items():
        work = f"{kind} mean of 64 metrics, n = 1,000, 100,000 resamples"
        race(work, ours(resample, table, np.mean, 1e5), peers)

    peers = {"SciPy": Peer(scipy_run(x, np.median, 5000), share=0.005)}
    for kind, resample in KINDS.items():
        race(f"{kind} median, n = 1,000, 10⁶ resamples", ours(resample, x, np.median, 1e6), peers)

    chunked = fastest(lambda size: partial(numpy_weighted_mean, x, 50_000, size), (50, 250, 1000))
    race(
        "A user's weighted mean, Bayesian, 50,000 resamples",
        ours(jb.bayesian_bootstrap, x, weighted_mean, 50_000),
        {"NumPy, float32 chunks": Peer(chunked)},
    )

    small = scipy_run(x[:100], np.mean, 1000, (100, 1000))
    run = ours(jb.bootstrap, x[:100], np.mean, 1000)
    race(
        "Classical mean, n = 100, 1,000 resamples",
        lambda: [run() for _ in range(50)],
        {"SciPy": Peer(lambda: [small() for _ in range(50)])},
        calls=50,
    )

    race(
        "Dirichlet matrix, 10,000 by 1,000",
        partial(jb.weights.dirichlet, 0, 1000, 10_000),
        {"NumPy": Peer(partial(rng.dirichlet, np.ones(1000), 10_000))},
    )
    race(
        "Multinomial matrix, 10,000 by 1,000",
        partial(jb.weights.multinomial, 0, 1000, 10_000),
        {"NumPy": Peer(partial(rng.multinomial, 1000, np.full(1000, 0.001), 10_000))},
    )
    key = jax.random.key(0)
    for a in 0.5, 2.0:
        race(
            f"Gamma({a:g}), 10⁶ draws",
            partial(jb.random.gamma, key, a, (10**6,)),
            {"`jax.random.gamma`": Peer(partial(jax.random.gamma, key, a, (10**6,)))},
        )
