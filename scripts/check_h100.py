"""Compile every public entry point for an H100, with no GPU, and check what XLA made of it.

    scripts/setup-h100
    CUDA_HOME=~/.cache/jaxboot-h100/cuda ~/.cache/jaxboot-h100/bin/python scripts/check_h100.py

Nothing is run: this shows memory, precision, and how often the host launches a kernel or waits for
one. An argument picks entry points by a regular expression.
"""

import re
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import h100_cost  # sets XLA's flags, so it must come before jax

# isort: split
import h100_compile
import jax
import jax.numpy as jnp
import numpy as np

import jaxboot as jb
from jaxboot._resampling.draw.batches import replicate_traced
from jaxboot._resampling.sample import ties
from jaxboot._resampling.stream import weighing
from jaxboot.weights import Dirichlet

MILLION = 2**20
ROWS = np.arange(10_000)
TIES = np.append(194_000, np.ones(6000, int))  # the pooled table of revenue that is mostly zero


# A loop of unknown length counts as four turns. The milliseconds are a model's, and no timing.
UNITS = "MiB", "launches", "waits", "estimated ms"
LIMITS = {
    "bayesian_bootstrap, mean": (24, 66, 0, 2.1),
    "bayesian_bootstrap, long": (11, 440, 0, 19),
    "bayesian_bootstrap, variance": (240, 93, 0, 2.6),
    "bayesian_bootstrap, wide": (180, 96, 0, 1.2),
    "bayesian_bootstrap, median": (37, 42, 5, 0.22),
    "bayesian_bootstrap, function": (95, 86, 0, 0.69),
    "bayesian_bootstrap, strata": (110, 52, 0, 0.45),
    "bayesian_bootstrap, clusters": (14, 19, 0, 0.076),
    "bayesian_bootstrap, frequencies": (120, 72, 0, 3.1),
    "bootstrap, mean": (290, 110, 0, 2),
    "bootstrap, long": (210, 500, 0, 17),
    "bootstrap, variance": (300, 95, 0, 2),
    "bootstrap, wide": (140, 57, 0, 0.85),
    "bootstrap, median": (19, 15, 0, 0.18),
    "bootstrap, function": (49, 96, 0, 0.79),
    "bootstrap, strata": (110, 57, 0, 0.4),
    "bootstrap, clusters": (25, 15, 0, 0.055),
    "bootstrap, frequencies": (280, 3_000, 500, 19),
    "bayesian_bootstrap, very long": (47, 410, 0, 20),
    "bayesian_bootstrap, ties": (96, 94, 0, 0.45),
    "bayesian_bootstrap, groups": (140, 58, 0, 0.57),
    "bayesian_bootstrap, traced groups": (140, 180, 0, 0.93),
    "bayesian_bootstrap, columns' medians": (290, 300, 0, 1.4),
    "bootstrap, very long": (180, 450, 0, 17),
    "bootstrap, ties": (130, 150, 11, 0.7),
    "bootstrap, groups": (140, 58, 0, 0.49),
    "bootstrap, traced groups": (140, 180, 0, 0.86),
    "bootstrap, columns' medians": (140, 170, 0, 1.2),
    "clusters' median": (50, 49, 0, 0.28),
    "strata's trimmed mean": (180, 61, 0, 0.82),
    "finding ties": (150, 25, 0, 1.8),
    "trimmed mean": (300, 65, 0, 1.4),
    "plain function": (150, 37, 0, 0.53),
    "correlation": (220, 20, 0, 0.3),
    "auc": (190, 68, 0, 0.83),
    "average_precision": (370, 60, 0, 0.89),
    "poisson": (320, 9_600, 310, 75),
    "ols": (210, 190, 0, 1.5),
    "logistic": (230, 4_000, 150, 36),
    "blocks": (300, 76, 0, 2.2),
    "expanded": (220, 240, 0, 0.86),
    "studentized": (47, 450, 0, 2.2),
    "compare": (430, 26, 0, 0.47),
    "permutation": (81, 14_000, 0, 41),
    "streamed chunk": (120, 40, 0, 0.46),
    "scanned mean": (10, 4100, 0, 13),
    "scanned groups": (35, 4600, 0, 15),
    "scanned macro F1, 1,000 classes": (30, 4900, 0, 20),
    "scanned macro F1": (27, 4400, 0, 14),
    "macro F1": (260, 72, 0, 1.1),
    "total": (210, 16, 0, 0.21),
    "covariates": (420, 380, 0, 2),
    "for_ids": (15, 6, 0, 3.7),
    "dirichlet": (22, 68, 0, 6.3),
    "multinomial": (1, 8, 0, 4.9),
    "normal": (1, 4, 0, 0.46),
    "gamma": (72, 140, 0, 5.1),
    "beta": (150, 170, 0, 10),
    "binomial": (220, 910, 120, 14),
    "metropolis": (480, 25_000, 50, 330),
    "default metropolis": (26, 30_000, 50, 92),
    "metropolis, warm-up": (3, 15_000, 50, 45),
    "metropolis, sampling": (26, 16_000, 0, 47),
    "Thompson": (1, 36, 0, 0.11),
    "Thompson, row masks": (380, 97, 0, 1.8),
    "Thompson, slates of a million arms": (420, 430, 0, 9.1),
    "Histogram": (3, 75, 0, 0.24),
    "Linear": (160, 540, 0, 1.8),
    "Hybrid": (510, 200, 0, 1.5),
    "simulate": (24, 43_000, 0, 140),
    "evaluate": (220, 17, 0, 0.25),
}


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def resampling(resample, statistic, count, **options):
    return lambda key, data: resample(key, data, statistic, count, **options).replicates


def traced_groups(resample, key, pair):
    return resample(key, pair[0], by=pair[1].astype(int), num_groups=200).replicates


def interval(method):
    return lambda key, x: jb.bootstrap(key, x).interval(method=method)


def weighted(x, weights):
    return weights @ jnp.tanh(x @ x[0])


def regression(beta, x):
    return -jnp.sum((x @ beta - 1) ** 2)


def bowl(position):
    return -(position * position).sum()


def default_run(key, start, **options):
    return jb.metropolis(key, bowl, start, **options)


def poisson(beta, x, y):
    return jnp.exp(x @ beta) - y * (x @ beta)


def serve_by_features(key, features):
    policy, shown = jb.bandits.Hybrid(50, 16), jnp.arange(len(features)) % 50
    state = policy.update(policy.init(), shown, features[:, 0, 0], features=features[:, 1])
    return policy.choose(key, state, features=features)


def serve(policy, key, contexts=None, **options):
    rewards = jb.random.uniform(key, 100_000)
    state = policy.update(policy.init(), (10 * rewards).astype(int), rewards, contexts=contexts)
    state = policy.merge(policy.decay(state, 0.9), policy.reset(state, 0))
    return policy.choose(key, state, 100_000, contexts=contexts, **options)


def simulation(key, means):
    return jb.bandits.simulate(
        key, jb.bandits.Thompson(10), jb.bandits.Bernoulli(means), 1000, 10_000
    ).regret


def chunk(key, table):
    stream, ids = jax.random.bits(key, (4,)), jnp.zeros((len(table), 2), jnp.uint32)
    rows = Dirichlet(size=len(table), _num_used=jnp.int32(len(table) - 1))
    by_number = weighing._ByNumber(rows, table, True, stream[:2], 1)
    by_id = weighing._RowByRow(rows, table, False, stream[:2], 0, ids, None, 1)
    return [replicate_traced(each, stream, 200, None) for each in (by_number, by_id)]


def evaluation(statistic, key, batches, **options):
    """Scan over padded batches, whose values are also their classes and their groups."""
    accumulator = jb.Accumulator(statistic, **options)

    def data_of(x):
        return x if statistic is jb.stats.mean else (x.round(), jnp.floor(x))

    def step(state, x):
        by = x.astype(int) if options else None
        return accumulator.update(state, data_of(x), where=x >= 0, by=by), None

    return jax.lax.scan(step, accumulator.init(key, like=data_of(batches[0])), batches)[0]


def adjusted(key, metrics, before):
    result = jb.bootstrap(key, metrics, by=ROWS % 3, covariates=before)
    return result.against(0, effect="lift").interval()


def cases():
    """A name, a function of a key and arrays, and their shapes."""
    x, pair, table = floats(1000), (floats(10_000),) * 2, (floats(10_000, 10), floats(10_000))
    for resample in jb.bayesian_bootstrap, jb.bootstrap:
        kind, run = resample.__name__, partial(resampling, resample)
        yield f"{kind}, mean", run(jb.stats.mean, MILLION), x
        yield f"{kind}, long", run(jb.stats.mean, 10_000), floats(10**6)
        yield f"{kind}, variance", run(jb.stats.var, MILLION), x
        yield f"{kind}, wide", run(jb.stats.mean, 100_000), floats(1000, 64)
        yield f"{kind}, median", run(jb.stats.median, MILLION), x
        yield f"{kind}, function", run(weighted, 100_000), floats(1000, 3)
        yield f"{kind}, strata", run(jb.stats.mean, 10_000, strata=ROWS % 7), pair[0]
        yield f"{kind}, clusters", run(jb.stats.ratio, 10_000, clusters=ROWS // 9), pair
        yield (
            f"{kind}, frequencies",
            run(jb.stats.mean, MILLION, frequencies=ROWS[:50] * 999),
            floats(50),
        )
        yield f"{kind}, very long", run(jb.stats.mean, 1000), floats(10**7)
        yield f"{kind}, ties", run(jb.stats.mean, 10_000, frequencies=TIES), floats(len(TIES))
        yield f"{kind}, groups", run(jb.stats.mean, 10_000, by=ROWS // 50), pair[0]
        yield f"{kind}, traced groups", partial(traced_groups, resample), pair
        yield f"{kind}, columns' medians", run(jb.stats.median, 10_000), floats(10_000, 4)
    run = partial(resampling, jb.bootstrap)
    yield "clusters' median", run(jb.stats.median, 10_000, clusters=ROWS // 5), pair[0]
    yield "strata's trimmed mean", run(jb.stats.trimmed_mean(0.1), 10_000, strata=ROWS % 7), pair[0]
    yield "finding ties", lambda _, x: ties._classes_by_sorting([x]), floats(10**7)
    for statistic in jb.stats.trimmed_mean(0.1), jnp.max:
        yield getattr(statistic, "name", "plain function"), run(statistic, 100_000), x
    for statistic, data in (
        (jb.stats.correlation, pair),
        (jb.stats.auc, pair),
        (jb.stats.average_precision, pair),
        (jb.stats.m_estimator(poisson, np.zeros(10)), table),
        (jb.stats.ols, table),
        (jb.stats.logistic, table),
    ):
        yield statistic.name, run(statistic, 10_000), data
    yield (
        "blocks",
        run(jb.stats.mean, 10_000, blocks=jb.weights.Blocks(9, "stationary")),
        pair[0],
    )
    for method in "expanded", "studentized":
        yield method, interval(method), pair[0]
    yield "compare", lambda key, ab: jb.compare(key, *ab).replicates, pair
    yield (
        "permutation",
        lambda key, ab: jb.compare(key, *ab).p_value(method="permutation"),
        pair,
    )
    yield "streamed chunk", chunk, floats(2**18, 1)
    macro_f1, batches = partial(jb.stats.f1, average="macro", classes=10), floats(100, 4096)
    yield "scanned mean", partial(evaluation, jb.stats.mean), batches
    yield "scanned groups", partial(evaluation, jb.stats.mean, num_groups=3), batches
    many_classes = partial(macro_f1, classes=1000)
    yield "scanned macro F1, 1,000 classes", partial(evaluation, many_classes), batches
    yield "scanned macro F1", partial(evaluation, macro_f1), batches
    yield "macro F1", run(macro_f1, 10_000), pair
    yield "total", run(jb.stats.total, 10_000, sample_weights=1 + ROWS), pair[0]
    yield "covariates", adjusted, floats(10_000, 5), pair[0]
    yield "for_ids", lambda key, x: jb.weights.for_ids(key, x.astype(int), 1000), floats(MILLION)
    yield "dirichlet", lambda key: jb.weights.dirichlet(key, 1000, MILLION)
    yield "multinomial", lambda key: jb.weights.multinomial(key, 1000, MILLION)
    yield "normal", lambda key: jb.random.normal(key, 10**8)
    yield "gamma", lambda key, a: jb.random.gamma(key, a, 10**8), floats()
    yield "beta", lambda key, a: jb.random.beta(key, a, a, 10**8), floats()
    yield "binomial", lambda key, p: jb.random.binomial(key, 1000, p, 10**8), floats()
    yield (
        "metropolis",
        lambda key, x: jb.metropolis(key, regression, jnp.zeros(5), (x,), 65_536, 100),
        floats(1000, 5),
    )
    yield "default metropolis", default_run, floats(10)
    yield "metropolis, warm-up", lambda key, x: default_run(key, x, num_samples=1)._run, floats(10)
    warm = jax.eval_shape(default_run, jax.random.key(0), floats(10))
    yield "metropolis, sampling", lambda key, run: jb.metropolis(key, bowl, resume=run), warm
    yield "Thompson", partial(serve, jb.bandits.Thompson(10))
    yield (
        "Thompson, row masks",
        lambda key, m: serve(jb.bandits.Thompson(10), key, mask=m > 0),
        floats(100_000, 10),
    )
    yield (
        "Thompson, slates of a million arms",
        lambda key: serve(jb.bandits.Thompson(10**6), key, slate_size=5),
    )
    yield "Histogram", partial(serve, jb.bandits.Histogram(10, statistic=jb.stats.median))
    yield "Linear", partial(serve, jb.bandits.Linear(10, 16)), floats(100_000, 16)
    yield "Hybrid", serve_by_features, floats(10_000, 50, 16)
    yield "simulate", simulation, floats(10)
    yield (
        "evaluate",
        lambda key, log: jb.bandits.evaluate(key, *log, 0.1).self_normalised.replicates,
        pair,
    )


def main():
    failures = []
    print("| Entry point | Temporaries, MiB | Launches | Waits | Estimate | Problems |")
    print("|---|--:|--:|--:|--:|---|")
    for name, function, *arrays in cases():
        if len(sys.argv) > 1 and not re.search(sys.argv[1], name):
            continue
        arguments = jax.random.key(0), *arrays
        cost = h100_cost.estimate(h100_compile.compile_for_h100(function, *arguments))
        used = round(cost.temporary_mib), cost.launches, cost.syncs, round(cost.milliseconds, 2)
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
        bounds = zip(used, LIMITS[name], UNITS, strict=True)
        checks = {f"over {limit:,} {unit}": count > limit for count, limit, unit in bounds}
        checks |= {
            "TF32 product": any(
                "HIGHEST" not in dot for dot in re.findall("dot_general.*", lowered)
            ),
            "host callback": "callback" in lowered,
        }
        problems = [problem for problem, found in checks.items() if found]
        failures += problems
        print(
            "| {} | {} | {} | {} | {} | {} |".format(name, *used, ", ".join(problems)), flush=True
        )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
