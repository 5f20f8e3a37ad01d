"""Two whole jobs: error bars inside a JAX loop, and an experiment's report beside tea-tasting's."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

import jaxboot as jb
from benchmarks.race import Peer, header, race
from jaxboot._cli.timing import duration, seconds

METRICS = ["spend", "minutes", "clicks", "converted", "returned"]
MACRO_F1 = partial(jb.stats.f1, average="macro", classes=10)


def in_a_loop(name, statistic, data, batch):
    accumulator = jb.Accumulator(statistic, 1000)
    batches = jax.tree.map(lambda x: x.reshape(-1, batch), (data, np.ones(2**16, bool)))

    @jax.jit
    def loop(batches):
        def step(state, batch):
            return accumulator.update(state, batch[0], where=batch[1]), None

        state = accumulator.init(0, like=jax.tree.map(lambda x: x[0], batches[0]))
        return jax.lax.scan(step, state, batches)[0]

    whole = partial(jb.bayesian_bootstrap, 0, statistic=statistic, num_resamples=1000, rowwise=True)
    peers = {
        "All rows at once, under `jit`": Peer(
            partial(jax.jit(lambda x: whole(x).replicates), data)
        ),
        "The same, eagerly": Peer(partial(whole, data)),
    }
    race(f"{name} in a `scan`, batches of {batch:,}", partial(loop, batches), peers)


def loops():
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=2**16)
    predictions = np.where(rng.random(2**16) < 0.8, labels, rng.integers(10, size=2**16))
    for batch in 128, 4096:
        in_a_loop("A mean", jb.stats.mean, rng.exponential(size=2**16), batch)
        in_a_loop("Macro F1", MACRO_F1, (labels, predictions), batch)
    many = tuple(rng.integers(1000, size=(2, 2**16)))
    in_a_loop("Macro F1 of 1,000 classes", partial(MACRO_F1, classes=1000), many, 4096)

    def by_scikit_learn():
        for rows in rng.integers(2**16, size=(20, 2**16)):
            f1_score(labels[rows], predictions[rows], average="macro")

    race(
        "Macro F1 of all those rows, 10,000 resamples",
        lambda: jb.bootstrap(0, (labels, predictions), MACRO_F1).interval(),
        {"scikit-learn loop": Peer(by_scikit_learn, 20 / 10_000)},
    )
    values, weights = rng.exponential(size=(2, 2**16))

    def by_numpy():
        terms = values * weights
        for _ in range(200):
            terms[rng.integers(2**16, size=2**16)].sum()

    race(
        "A survey's `total` of as many rows, 10,000 resamples",
        lambda: jb.bootstrap(0, values, jb.stats.total, sample_weights=weights).interval(),
        {"NumPy loop": Peer(by_numpy, 200 / 10_000)},
    )
    race(
        "`for_ids`, 4,096 ids and 1,000 members",
        partial(jb.weights.for_ids, 0, np.arange(4096), 1000),
        {
            "NumPy's exponentials, with no ids": Peer(
                lambda: rng.standard_exponential((1000, 4096), np.float32)
            )
        },
    )


def users(rng, size, lift=0.0):
    table = pd.DataFrame({"variant": rng.integers(2, size=size), "before": rng.gamma(2, 5, size)})
    activity = table.before * (1 + lift * table.variant) / 10
    table["spend"] = activity * rng.gamma(4, 2.5, size)
    table["minutes"] = rng.gamma(1 + 3 * activity)
    table["clicks"] = rng.poisson(activity)
    table["converted"] = rng.random(size) < 0.05 * activity
    table["returned"] = rng.random(size) < 0.3
    table["sessions"] = 1 + rng.poisson(2, size)
    return table


def lifts(table, count, key=0):
    design = {"by": table.variant, "covariates": table.before}
    return jb.bootstrap(key, table[METRICS], num_resamples=count, **design).against(0, "lift")


def first_report(count):
    table = users(np.random.default_rng(0), 10**6)
    return seconds(lambda: lifts(table, count).summary(simultaneous=True))


def against_tea_tasting():
    import tea_tasting

    table = users(np.random.default_rng(0), 100_000, lift=0.02)
    metrics = {
        "Mean spend": (tea_tasting.Mean("spend", "before"), table.spend, jb.stats.mean),
        "Clicks a session": (
            tea_tasting.RatioOfMeans("clicks", "sessions", "before"),
            (table.clicks, table.sessions),
            jb.stats.ratio,
        ),
    }
    print("\n| 100,000 users | | Control | Treatment | Lift and interval, % | p-value |")
    print("|---|---|--:|--:|--:|--:|")
    for name, (metric, data, statistic) in metrics.items():
        result = jb.bootstrap(0, data, statistic, by=table.variant, covariates=table.before)
        ours = result.against(0, effect="lift").summary().to_pandas().iloc[0]
        theirs = metric.analyze(table, 0, 1, "variant")
        rows = {
            "jaxboot": ours[["control", "treatment", "estimate", "low", "high", "p_value"]],
            "tea-tasting": [*theirs[:2], theirs.rel_effect_size, *theirs[6:8], theirs.pvalue],
        }
        for who, (control, treatment, *lifts, p_value) in rows.items():
            ends = "{:.2f} ({:.2f} to {:.2f})".format(*np.multiply(100, lifts))
            print(f"| {name} | {who} | {control:.5g} | {treatment:.5g} | {ends} | {p_value:.2g} |")


def false_alarms(runs=2000):
    print("\n| A/A reports with any adjusted p-value under 0.05 | Percent |\n|---|--:|")
    rng = np.random.default_rng(1)
    for size in 100, 2000:
        p_values = [
            lifts(users(rng, size), 2000, key).p_value(adjust="max")[0] for key in range(runs)
        ]
        print(
            f"| {size:,} users | {100 * np.mean(np.nanmin(p_values, 1) < 0.05):.1f} |", flush=True
        )


def main():
    header()
    loops()
    print("\n| The report on a million users, with compilation | Time |\n|---|--:|")
    for count in 1000, 10_000:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(
                f"| {count:,} resamples | {duration(fresh.submit(first_report, count).result())} |"
            )
    against_tea_tasting()
    with warnings.catch_warnings(action="ignore", category=jb.ReliabilityWarning):
        false_alarms()
