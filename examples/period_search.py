"""Find a star's period among thousands of peaks, from 40 velocities at uneven times."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxboot as jb

TRUTH = {"amplitude": 3.0, "period": 37.0, "phase": 0.1}


def curve(p, days):
    return p["amplitude"] * jnp.sin(2 * np.pi * days / p["period"] + p["phase"])


def log_likelihood(p, days, velocities):
    return -jnp.sum((velocities - curve(p, days)) ** 2) / 2


rng = np.random.default_rng(0)
days = rng.uniform(0, 200, 40)
velocities = rng.normal(curve(TRUTH, days))

start = {"amplitude": 1.0, "period": 100.0, "phase": 3.0}
low = {"amplitude": 0, "period": 1.2, "phase": 0}
high = {"amplitude": 10, "period": 1000, "phase": 2 * np.pi}
chains = jb.metropolis(
    0, log_likelihood, start, (days, velocities), bounds=(low, high), periodic=("phase",)
)
print(chains.summary())

jb.plot.corner(chains, labels=["$K$ (m/s)", "$P$ (days)", r"$\phi$"], truths=TRUTH)
plt.savefig("period_corner.png", dpi=90)

grid = np.linspace(0, 200, 400)
axes = jb.plot.band(chains.predict(curve, grid), grid)
axes.plot(days, velocities, "k.")
axes.set(xlabel="day", ylabel="velocity (m/s)")
plt.savefig("period_band.png", dpi=90)
