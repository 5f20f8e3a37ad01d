"""Serving, learning and simulating, from NumPy arrays."""

from functools import partial

import jax
import numpy as np
from mabwiser.mab import MAB, LearningPolicy

import jaxboot as jb
from benchmarks.race import Peer, header, peak_mib, race
from jaxboot._cli.workloads import numpy_decisions, numpy_simulation

rng = np.random.default_rng(0)
BATCH = 100_000


def numpy_shared(wins, losses, num_draws):
    winners = numpy_decisions(wins, losses, num_draws)
    arms = winners[rng.integers(num_draws, size=BATCH)]
    return arms, (np.bincount(winners, minlength=len(wins)) / num_draws)[arms]


def without_contexts(num_arms):
    means = rng.uniform(0.05, 0.15, num_arms)
    arms = rng.integers(num_arms, size=BATCH)
    rewards = (rng.random(BATCH) < means[arms]).astype(int)
    wins = np.bincount(arms, rewards)
    losses = np.bincount(arms) - wins
    policy, key = jb.bandits.Thompson(num_arms), jax.random.key(0)
    state = policy.update(policy.init(), arms, rewards)
    mab = MAB(list(range(num_arms)), LearningPolicy.ThompsonSampling())
    mab.fit(arms, rewards)

    tenth = BATCH // 10
    race(
        f"100,000 decisions with propensities, {num_arms} arms",
        partial(policy.choose, key, state, BATCH),
        {
            "MABWiser": Peer(partial(mab.predict, np.zeros((tenth, 1))), share=0.1),
            "NumPy, independent draws": Peer(
                partial(numpy_decisions, wins, losses, tenth), share=0.1
            ),
            "NumPy, shared draws": Peer(partial(numpy_shared, wins, losses, policy.num_draws)),
        },
        rounds=21,
    )
    race(
        f"Update with 100,000 rewards, {num_arms} arms",
        partial(policy.update, state, arms, rewards),
        {"MABWiser": Peer(partial(mab.partial_fit, arms, rewards))},
        rounds=21,
    )

    def our_loop(state=state):
        for _ in range(500):
            arm = int(policy.choose(key, state, propensities=False).arm)
            state = policy.update(state, arm, 0)
        return state

    def their_loop():
        for _ in range(500):
            mab.partial_fit([mab.predict()], [0])

    race(
        f"One `choose` without its propensity, and an update, {num_arms} arms",
        our_loop,
        {"MABWiser": Peer(their_loop)},
        calls=500,
    )

    horizon = 2000 // num_arms
    world = jb.bandits.Bernoulli(means)
    race(
        f"10,000 replications of {horizon} steps, {num_arms} arms",
        partial(jb.bandits.simulate, key, policy, world, horizon, 10_000, record=1),
        {"NumPy": Peer(partial(numpy_simulation, means, horizon, 10_000))},
        rounds=3,
    )


def with_contexts(num_arms):
    contexts, arms = rng.normal(size=(BATCH, 16)), rng.integers(num_arms, size=BATCH)
    rewards = rng.normal(size=BATCH)
    policy = jb.bandits.Linear(num_arms, 16)
    state = policy.update(policy.init(), arms, rewards, contexts=contexts)
    mab = MAB(list(range(num_arms)), LearningPolicy.LinTS())
    mab.fit(arms, rewards, contexts)
    race(
        f"100,000 linear decisions, 16 features, {num_arms} arms",
        partial(policy.choose, 0, state, contexts=contexts, propensities=False),
        {"MABWiser": Peer(partial(mab.predict, contexts))},
        rounds=3,
    )


def catalogue(num_arms, num_groups=None):
    """Items with click rates near 1.5%, most of them seldom shown."""
    cells = num_arms * (num_groups or 1)
    views = rng.geometric(0.01, cells) - 1
    wins = rng.binomial(views, rng.beta(2, 130, cells))
    policy = jb.bandits.Thompson(num_arms, num_groups=num_groups)
    numbers = np.tile(np.arange(cells), 2)
    state = policy.update(
        policy.init(),
        numbers % num_arms,
        np.repeat([1, 0], cells),
        frequencies=np.append(wins, views - wins),
        groups=numbers // num_arms if num_groups else None,
    )
    return partial(policy.choose, 0, state), wins + 2.0, views - wins + 130.0


def catalogues():
    choose, a, b = catalogue(10_000)
    for work, logs in ("without", False), ("with", True):
        race(
            f"One decision {work} its propensity, 10,000 arms",
            partial(choose, propensities=logs),
            {"NumPy, a beta for each arm": Peer(lambda: rng.beta(a, b).argmax())},
            rounds=21,
        )

    choose, wins, losses = catalogue(10, 5000)
    groups, shapes = rng.integers(5000, size=BATCH), np.reshape([wins, losses], (2, 5000, 10))
    race(
        "100,000 decisions across 5,000 groups of 10 arms",
        partial(choose, groups=groups, propensities=False),
        {"NumPy, independent draws": Peer(lambda: rng.beta(*shapes[:, groups]).argmax(1))},
    )

    choose, c, d = catalogue(1000)

    def numpy_slates():
        return np.argpartition(-rng.beta(c, d, (BATCH // 100, 1000)), 5)[:, :5]

    race(
        "100,000 slates of 5 from 1,000 arms, with propensities",
        partial(choose, BATCH, slate_size=5),
        {"NumPy, draws and `argpartition`": Peer(numpy_slates, share=0.01)},
    )
    race(
        "100,000 decisions with propensities, a million arms",
        partial(catalogue(10**6)[0], BATCH),
        {"The same with 100,000 arms": Peer(partial(catalogue(10**5)[0], BATCH))},
        rounds=3,
    )
    print(f"| The process's peak memory so far | {peak_mib():,.0f} MiB | | | | |")


def main():
    header()
    catalogues()
    for num_arms in 10, 100:
        without_contexts(num_arms)
        with_contexts(num_arms)
