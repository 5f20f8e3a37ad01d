"""What stopping on the expected loss really loses, over random tests of clicks and of revenue."""

import numpy as np

import jaxboot as jb

BATCH_SIZE, MOST_BATCHES = 2000, 200


def real_loss(seed):
    """Return a test's loss in units of its threshold, and its number of batches."""
    rng = np.random.default_rng(seed)
    num_arms, is_revenue = rng.integers(2, 7), seed % 2
    rates = 10 ** rng.uniform(-2, -0.7) * rng.lognormal(0, 0.15, num_arms)
    prices = rng.lognormal(3, 0.15, num_arms) if is_revenue else np.ones(num_arms)
    if rng.random() < 0.3:
        rates[1], prices[1] = rates[0], prices[0]
    skew, means = is_revenue * rng.uniform(0.3, 1.3), rates * prices
    threshold = rng.choice([0.005, 0.01, 0.02]) * means.mean()
    policy = jb.bandits.Thompson(num_arms, (0, np.inf if is_revenue else 1))
    state = policy.init()
    for batch in range(MOST_BATCHES):
        arms = np.asarray(policy.choose(1000 * seed + batch, state, BATCH_SIZE).arm)
        sizes = prices[arms] * rng.lognormal(-(skew**2) / 2, skew, BATCH_SIZE)
        state = policy.update(state, arms, sizes * (rng.random(BATCH_SIZE) < rates[arms]))
        losses = policy.expected_loss(batch, state)
        if losses.min() < threshold:
            break
    return (means.max() - means[losses.argmin()]) / threshold, batch + 1


def main():
    print("| Tests | Real loss, in thresholds | Worse arm kept | Stopped by the rule |")
    print("|---|--:|--:|--:|")
    for name, first in ("100 of clicks", 0), ("100 of revenue", 1):
        losses, lengths = np.transpose([real_loss(seed) for seed in range(first, 200, 2)])
        error, stopped = losses.std() / np.sqrt(len(losses)), (lengths < MOST_BATCHES).sum()
        print(f"| {name} | {losses.mean():.2f} ± {error:.2f} | {(losses > 0).sum()} | {stopped} |")
