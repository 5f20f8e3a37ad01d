"""Serve a changing catalogue in slates, survive a restart, and judge another policy on the log."""

import tempfile
from pathlib import Path

import numpy as np

import jaxboot as jb

rng = np.random.default_rng(0)
RATES = {f"item {i}": rate for i, rate in enumerate(rng.beta(2, 60, 260))}
ATTENTION = np.array([1.0, 0.8, 0.6])  # of each position on the page
items, log = list(RATES), []


def make_policy(arms):
    return jb.bandits.Thompson(arms, floor=0.1)


def serve(day, policy, state):
    """Each day ten items arrive, and the ten oldest leave."""
    policy, state = policy.with_arms(state, items[10 * day : 10 * day + 200])
    for hour in range(10):
        decision = policy.choose(10 * day + hour, state, 2000, slate_size=3)
        clicks = rng.random((2000, 3)) < np.vectorize(RATES.get)(decision.name) * ATTENTION
        state = policy.update(state, decision.name, clicks)
        log.append((clicks, decision.propensity))
    print(f"Day {day}: {np.mean([clicks.sum(1) for clicks, _ in log[-10:]]):.3f} clicks a page")
    return policy, state


with tempfile.TemporaryDirectory() as folder:
    path, policy = Path(folder, "state.npz"), make_policy(items[:200])
    state = policy.init()
    for day in range(3):
        policy, state = serve(day, policy, state)
    policy.save(path, state)

    policy = make_policy(jb.bandits.saved_arms(path))
    state = policy.load(path)
    for day in range(3, 6):
        policy, state = serve(day, policy, state)

print(policy.summary(0, state).to_pandas().nlargest(3, "mean"))
print("\nHad each position shown one of the day's 200 items at random:")
clicks, propensities = map(np.concatenate, zip(*log, strict=True))
print(jb.bandits.evaluate(0, clicks, propensities, 1 / 200, 2000))
