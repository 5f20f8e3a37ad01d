"""Regret against the exact Bayesian bootstrap, and against Chapelle and Li (2011), Table 1."""

import numpy as np

from jaxboot.bandits import Churn, Histogram, Logged, Thompson, simulate

HORIZON, RUNS = 100_000, 1000

# The rewards of the worse and the better arm, as (value, how many in 1,000), and the bounds.
PROBLEMS = {
    "Bernoulli 0.4, 0.5": ({0: 600, 1: 400}, {0: 500, 1: 500}, 1),
    "Sure 0.05, Bernoulli 0.1": ({0.05: 1000}, {0: 900, 1: 100}, 1),
    "Sure 0.05; 0.04 with a 2% chance of 1": ({0.05: 1000}, {0.04: 980, 1: 20}, 1),
    "4, 5 or 6 with means 5.0, 5.2": ({4: 300, 5: 400, 6: 300}, {4: 200, 5: 400, 6: 400}, 500),
    "Revenue that is 99% zeros": ({0: 990, 20: 7, 100: 3}, {0: 990, 20: 5, 100: 5}, 100),
}


def mean_and_error(values):
    return f"{values.mean():,.1f} ± {values.std() / np.sqrt(len(values)):,.1f}"


def count_stuck(run):
    late_pulls_of_best = run.pulls[:, 1, 1] - run.pulls[:, 0, 1]
    return (late_pulls_of_best < 0.05 * HORIZON / 2).sum()


def main():
    print("| Arms | Regret | Exact Bayesian bootstrap | Ratio | Stuck runs |")
    print("|---|--:|--:|--:|--:|")
    for name, (worse, better, high) in PROBLEMS.items():
        rewards = [np.repeat(list(arm), list(arm.values())) for arm in (worse, better)]
        world = Logged(np.repeat([0, 1], 1000), np.concatenate(rewards))
        # With a grid point at every possible reward, the histogram's bootstrap is exact.
        exact = Histogram(2, (0, high), grid=sorted({0, high, *worse, *better}))
        ours, theirs = (
            simulate(seed, policy, world, HORIZON, RUNS, record=2)
            for seed, policy in enumerate([Thompson(2, (0, high)), exact])
        )
        stuck = count_stuck(ours)
        stuck = f"{stuck} (exact: {count_stuck(theirs)})" if stuck else 0
        a, b = ours.regret[:, -1], theirs.regret[:, -1]
        cells = mean_and_error(a), mean_and_error(b), f"{a.mean() / b.mean():.2f}", stuck
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)

    print("\n| Feedback every | Regret | Chapelle and Li |\n|--:|--:|--:|")
    for batch_size, published in (100, 11_550), (1000, 59_256):
        run = simulate(0, Thompson(10), Churn(10, 0.001), 1e6, 100, batch_size=batch_size, record=1)
        print(
            f"| {batch_size:,} | {mean_and_error(run.regret[:, 0])} | {published:,} |", flush=True
        )
