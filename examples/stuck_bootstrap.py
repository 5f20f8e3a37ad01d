"""The plain bootstrap is no bandit posterior: a few bad rewards can rule out the best arm for good.

A prior's pseudo-observations, which jb.bandits.Thompson adds, are all it takes to fix that.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxboot as jb

MEANS, HORIZON, RUNS = jnp.array([0.4, 0.5]), 5000, 400


def classical(key, wins, pulls):
    return jb.random.binomial(key, pulls, wins / pulls) / pulls


def bayesian(key, wins, pulls):
    return jb.random.beta(key, wins + 1e-9, pulls - wins + 1e-9)


def plain_bootstrap_regret(draw):
    """After one pull of each arm. For clicks, both bootstraps of the mean have closed forms."""

    def step(counts, key):
        wins, pulls = counts
        draw_key, tie_key, reward_key = jax.random.split(key, 3)
        values = draw(draw_key, wins, pulls) + 1e-6 * jb.random.uniform(tie_key, wins.shape)
        pulled = jax.nn.one_hot(values.argmax(1), 2, dtype=int)
        clicked = jb.random.uniform(reward_key, wins.shape) < MEANS
        return (wins + pulled * clicked, pulls + pulled), pulled @ (MEANS.max() - MEANS)

    first_wins = (jb.random.uniform(1, (RUNS, 2)) < MEANS).astype(int)
    keys = jax.random.split(jax.random.key(2), HORIZON)
    return jax.lax.scan(step, (first_wins, jnp.ones_like(first_wins)), keys)[1].cumsum(0).T


safe = jb.bandits.simulate(0, jb.bandits.Thompson(2), jb.bandits.Bernoulli(MEANS), HORIZON, RUNS)
regrets = {
    "classical bootstrap": plain_bootstrap_regret(classical)[:, safe.steps - 1],
    "Bayesian bootstrap": plain_bootstrap_regret(bayesian)[:, safe.steps - 1],
    "jb.bandits.Thompson": safe.regret,
}

figure, panels = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
for axes, (name, regret) in zip(panels, regrets.items(), strict=True):
    late_share_of_worse_arm = (regret[:, -1] - regret[:, 49]) / (0.1 * HORIZON / 2)
    axes.plot(safe.steps, regret.T, color="C0", alpha=0.08, linewidth=0.8)
    axes.plot(safe.steps, regret.mean(0), color="C3", label="mean")
    axes.set(title=f"{name}: {(late_share_of_worse_arm > 0.95).mean():.0%} stuck", xlabel="step")
panels[0].set_ylabel("regret")
panels[-1].legend()
figure.savefig("stuck_bootstrap.png", dpi=110)
