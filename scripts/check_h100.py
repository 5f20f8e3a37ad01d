"""Compile every public entry point for an H100, with no GPU, and check what XLA made of it.

    python scripts/check_h100.py FOLDER

FOLDER holds ``h100_compile.py``, whose docstring says what to install. Nothing is run, so this
shows memory, loops and precision, and says nothing of speed.
"""

import re
import sys
from functools import partial
from pathlib import Path

sys.path[:0] = [sys.argv[1], str(Path(__file__).parents[1])]

import h100_compile  # sets XLA's flags, so it must come before jax

# isort: split
import jax
import jax.numpy as jnp
import numpy as np

import jaxboot as jb
from jaxboot._resampling import partial_sums
from jaxboot._resampling.calls import replicate_traced
from jaxboot.weights import Dirichlet

MILLION, MOST_TRIPS = 2**20, 2000
ROWS = np.arange(10_000)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def resampling(resample, statistic, count, **options):
    return lambda key, data: resample(key, data, statistic, count, **options).replicates


def interval(method):
    return lambda key, x: jb.bootstrap(key, x).interval(method=method)


def weighted(x, weights):
    return weights @ jnp.tanh(x @ x[0])


def regression(beta, x):
    return -jnp.sum((x @ beta - 1) ** 2)


def serve(policy, key, contexts=None, mask=None):
    rewards = jb.random.uniform(key, 100_000)
    state = policy.update(policy.init(), (10 * rewards).astype(int), rewards, contexts=contexts)
    state = policy.merge(policy.decay(state, 0.9), policy.reset(state, 0))
    return policy.choose(key, state, 100_000, contexts=contexts, mask=mask)


def simulation(key, means):
    return jb.bandits.simulate(
        key, jb.bandits.Thompson(10), jb.bandits.Bernoulli(means), 1000, 100_000, record=4
    ).regret


def chunk(key, table):
    stream, ids = jax.random.bits(key, (4,)), jnp.zeros((len(table), 2), jnp.uint32)
    rows = Dirichlet(size=len(table), used=jnp.int32(len(table) - 1))
    by_position = partial_sums.ByPosition(rows, table, True, stream[:2], 1)
    return [
        replicate_traced(each, stream, 200, None)
        for each in (by_position, partial_sums.ById(rows, table, False, ids))
    ]


def cases():
    """A name, the limit on temporaries in MiB, a function of a key and arrays, and their shapes."""
    x, pair, table = floats(1000), (floats(10_000),) * 2, (floats(10_000, 10), floats(10_000))
    for resample in jb.bayesian_bootstrap, jb.bootstrap:
        kind, run = resample.__name__, partial(resampling, resample)
        yield f"{kind}, mean", 64, run(jb.stats.mean, MILLION), x
        yield f"{kind}, long", 64, run(jb.stats.mean, 10_000), floats(10**6)
        yield f"{kind}, wide", 1024, run(jb.stats.mean, 100_000), floats(1000, 64)
        yield f"{kind}, median", 256, run(jb.stats.median, MILLION), x
        yield f"{kind}, function", 1024, run(weighted, 100_000), floats(1000, 3)
        yield f"{kind}, strata", 1024, run(jb.stats.mean, 10_000, strata=ROWS % 7), pair[0]
        yield f"{kind}, clusters", 1024, run(jb.stats.ratio, 10_000, clusters=ROWS // 9), pair
        yield (
            f"{kind}, frequencies",
            1024,
            run(jb.stats.mean, MILLION, frequencies=ROWS[:50] * 999),
            floats(50),
        )
    run = partial(resampling, jb.bootstrap)
    for statistic in jb.stats.var, jb.stats.trimmed_mean(0.1), jnp.max:
        yield getattr(statistic, "name", "plain function"), 1024, run(statistic, 100_000), x
    for statistic, data in (
        (jb.stats.correlation, pair),
        (jb.stats.auc, pair),
        (jb.stats.ols, table),
        (jb.stats.logistic, table),
    ):
        yield statistic.name, 1024, run(statistic, 10_000), data
    yield (
        "blocks",
        1024,
        run(jb.stats.mean, 10_000, blocks=jb.weights.Blocks(9, "stationary")),
        pair[0],
    )
    for method in "expanded", "studentized":
        yield method, 1024, interval(method), pair[0]
    yield "compare", 64, lambda key, ab: jb.compare(key, *ab).replicates, pair
    yield (
        "permutation",
        1024,
        lambda key, ab: jb.compare(key, *ab).p_value(method="permutation"),
        pair,
    )
    yield "streamed chunk", 1024, chunk, floats(2**18, 1)
    yield "dirichlet", 1024, lambda key: jb.weights.dirichlet(key, 1000, MILLION)
    yield "multinomial", 1024, lambda key: jb.weights.multinomial(key, 1000, MILLION)
    yield "normal", 64, lambda key: jb.random.normal(key, 10**8)
    yield "beta", 256, lambda key, a: jb.random.beta(key, a, a, 10**8), floats()
    yield "binomial", 256, lambda key, p: jb.random.binomial(key, 1000, p, 10**8), floats()
    yield (
        "metropolis",
        2048,
        lambda key, x: jb.metropolis(key, regression, jnp.zeros(5), (x,), 65_536, 100),
        floats(1000, 5),
    )
    yield "Thompson", 1024, partial(serve, jb.bandits.Thompson(10))
    yield (
        "Thompson, row masks",
        1024,
        lambda key, m: serve(jb.bandits.Thompson(10), key, mask=m > 0),
        floats(100_000, 10),
    )
    yield "Histogram", 1024, partial(serve, jb.bandits.Histogram(10, statistic=jb.stats.median))
    yield "Linear", 1024, partial(serve, jb.bandits.Linear(10, 16)), floats(100_000, 16)
    yield "simulate", 1024, simulation, floats(10)
    yield (
        "evaluate",
        1024,
        lambda key, log: jb.bandits.evaluate(key, *log, 0.1).self_normalised.replicates,
        pair,
    )


def main():
    failures = []
    print("| Entry point | Temporaries, MiB | Longest loop | Problems |\n|---|--:|--:|---|")
    for name, limit, function, *arrays in cases():
        if len(sys.argv) > 2 and not re.search(sys.argv[2], name):
            continue
        arguments = jax.random.key(0), *arrays
        compiled = h100_compile.compile_for_h100(function, *arguments)
        memory = h100_compile.describe(compiled)["temporary_mib"]
        trips = max(
            map(int, re.findall(r'known_trip_count":\{"n":"(\d+)', compiled.as_text())), default=0
        )
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        checks = {
            f"over {limit} MiB": memory > limit,
            "many small iterations": trips > MOST_TRIPS,
            "TF32 product": any(
                "HIGHEST" not in dot for dot in re.findall("dot_general.*", lowered)
            ),
            "host callback": "callback" in lowered,
        }
        problems = [problem for problem, found in checks.items() if found]
        failures += problems
        print(f"| {name} | {memory:g} | {trips} | {', '.join(problems)} |", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
