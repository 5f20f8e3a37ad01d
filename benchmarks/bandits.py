"""Serving, learning and simulating, from NumPy arrays."""

from functools import partial

import jax
import numpy as np
from mabwiser.mab import MAB, LearningPolicy

import jaxboot as jb
from benchmarks.race import Peer, header, race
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
            "MABWiser": Peer(partial(mab.predict, np.zeros((tenth, 1))), 100, share=0.1),
            "NumPy, independent draws": Peer(
                partial(numpy_decisions, wins, losses, tenth), 20, 0.1
            ),
            "NumPy, shared draws": Peer(partial(numpy_shared, wins, losses, policy.num_draws)),
        },
        rounds=21,
    )
    race(
        f"Update with 100,000 rewards, {num_arms} arms",
        partial(policy.update, state, arms, rewards),
        {"MABWiser": Peer(partial(mab.partial_fit, arms, rewards), 5)},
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
        f"One decision and update, {num_arms} arms",
        our_loop,
        {"MABWiser": Peer(their_loop, 2)},
        calls=500,
    )

    horizon = 2000 // num_arms
    world = jb.bandits.Bernoulli(means)
    race(
        f"10,000 replications of {horizon} steps, {num_arms} arms",
        partial(jb.bandits.simulate, key, policy, world, horizon, 10_000, record=1),
        {"NumPy": Peer(partial(numpy_simulation, means, horizon, 10_000), 2)},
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
        {"MABWiser": Peer(partial(mab.predict, contexts), 10)},
        rounds=3,
    )


def main():
    header()
    for num_arms in 10, 100:
        without_contexts(num_arms)
        with_contexts(num_arms)
