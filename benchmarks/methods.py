"""How often each named 95% interval for a mean covers the truth, over 5,000 simulated data sets."""

import warnings

import jax
import numpy as np
from scipy import signal, stats

import jaxboot as jb

DATA_SETS, RESAMPLES = 5000, 999
CLASSICAL, BAYESIAN = ["bca", "percentile", "basic", "normal", "studentized"], ["percentile", "hdi"]
rng = np.random.default_rng(0)


def problems():
    for n in 20, 200:
        yield f"Normal, n = {n}", rng.normal(size=(DATA_SETS, n)), 0, {}
        yield f"Lognormal, n = {n}", rng.lognormal(size=(DATA_SETS, n)), np.exp(0.5), {}
        yield f"Bernoulli(0.13), n = {n}", 1.0 * (rng.random((DATA_SETS, n)) < 0.13), 0.13, {}
    clusters = np.arange(200) // 10
    clustered = rng.normal(size=(DATA_SETS, 20))[:, clusters] + rng.normal(size=(DATA_SETS, 200))
    yield "20 clusters of 10, ignored", clustered, 0, {}
    yield "20 clusters of 10", clustered, 0, {"clusters": clusters}
    series = signal.lfilter([1], [1, -0.5], rng.normal(size=(DATA_SETS, 250)))[:, 50:]
    yield "AR(1) with 0.5, n = 200, ignored", series, 0, {}
    for kind in "circular", "moving", "stationary":
        yield f"AR(1), {kind} blocks of 10", series, 0, {"blocks": jb.weights.Blocks(10, kind)}


def covers(interval, truth):
    # A float32 end that equals the truth, as on a lattice, must count as covering it.
    return (interval.low <= truth + 1e-6) & (truth - 1e-6 <= interval.high)


def ours(data, truth, design):
    def one(inputs):
        key, x = inputs
        result = jb.bootstrap(key, x, num_resamples=RESAMPLES, **design)
        methods = CLASSICAL[:4] if "blocks" in design else CLASSICAL
        intervals = [result.interval(method=method) for method in methods]
        if "blocks" not in design:
            posterior = jb.bayesian_bootstrap(key, x, num_resamples=RESAMPLES, **design)
            intervals += [posterior.interval(method=method) for method in BAYESIAN]
        return [covers(interval, truth) for interval in intervals]

    keys = jax.random.split(jax.random.key(0), DATA_SETS)
    hits = jax.jit(lambda inputs: jax.lax.map(one, inputs, batch_size=10))(
        (keys, data)
    )  # a vmap, 10 at a time
    return [f"{100 * np.mean(hit):.1f}" for hit in hits]


def scipys(data, truth):
    hits = {method: [] for method in CLASSICAL[:3]}
    for part in np.array_split(data, 100):
        result = None
        for method in hits:
            options = {"axis": 1, "method": method, "bootstrap_result": result, "rng": rng}
            with warnings.catch_warnings(action="ignore"):  # samples of all zeros are degenerate
                result = stats.bootstrap(
                    (part,), np.mean, n_resamples=0 if result else RESAMPLES, **options
                )
            hits[method].append(covers(result.confidence_interval, truth))
    return [f"{100 * np.mean(hit):.1f}" for hit in hits.values()]


def main():
    print("| Data | BCa | Percentile | Basic | Normal | Studentized | Bayesian | HDI |")
    print("|---" + "|--:" * 7 + "|")
    for name, data, truth, design in problems():
        cells = ours(data, truth, design)
        for i, theirs in enumerate([] if design or "ignored" in name else scipys(data, truth)):
            cells[i] += f" ({theirs})"
        print(f"| {name} | {' | '.join(cells + ['-'] * (7 - len(cells)))} |", flush=True)
