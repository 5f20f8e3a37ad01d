"""Every statistic under every design, eagerly and under ``jit``, to show which pairs lag.

A cell is the time of a warm call with its default interval, over that of the plain mean of as many
rows with no ties. The data is skewed, and the clusters, strata and groups have unequal sizes.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxboot as jb
from jaxboot._cli.timing import duration, seconds

SIZE, RESAMPLES = 13_333, 1500
rng = np.random.default_rng(1)
X, Y = rng.lognormal(size=(2, SIZE))
LABELS = rng.random(SIZE) < X / (1 + X)
REGRESSORS = np.column_stack([np.ones(SIZE), rng.normal(size=(SIZE, 2))])


def weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


STATISTICS = {
    "mean": (X, jb.stats.mean),
    "correlation": ((X, Y), jb.stats.correlation),
    "f1": ((LABELS, X > 1), jb.stats.f1),
    "median": (X, jb.stats.median),
    "trimmed mean": (X, jb.stats.trimmed_mean(0.1)),
    "auc": ((LABELS, X), jb.stats.auc),
    "ols": ((REGRESSORS, Y), jb.stats.ols),
    "logistic": ((REGRESSORS, LABELS), jb.stats.logistic),
    "your function": (X, weighted_mean),
}
DESIGNS = {
    "plain": {},
    "strata": {"strata": rng.geometric(0.1, SIZE).clip(max=30)},
    "clusters": {"clusters": (3000 * rng.random(SIZE) ** 2).astype(int)},
    "frequencies": {"frequencies": rng.geometric(0.4, SIZE)},
    "sample weights": {"sample_weights": rng.gamma(4, size=SIZE)},
    "blocks": {"blocks": 17},
    "by": {"by": rng.integers(6, size=SIZE).clip(max=3)},
}


def warm_time(data, statistic, options, is_traced):
    def run(data):
        return jb.bootstrap(0, data, statistic, RESAMPLES, **options).interval()

    call = jax.jit(run) if is_traced else run
    return min(seconds(lambda: call(data)) for _ in range(3))


def main():
    warnings.simplefilter("ignore", jb.ReliabilityWarning)
    unit = warm_time(*STATISTICS["mean"], {}, False)
    print(f"The plain mean takes {duration(unit)}. Each cell is eager, and then under jit.\n")
    print(f"| Statistic | {' | '.join(DESIGNS)} |\n|---|{'--:|' * len(DESIGNS)}")
    for name, case in STATISTICS.items():
        cells = (
            "; ".join(f"{warm_time(*case, options, flag) / unit:.1f}" for flag in (False, True))
            for options in DESIGNS.values()
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        jax.clear_caches()
