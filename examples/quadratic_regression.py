"""Ten points on [0, 2] fix a parabola there, and the band shows how little they say beyond."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxboot as jb

TRUTH, NOISE_VARIANCE = [2, -3, 1], 0.01
x = np.random.default_rng(0).uniform(0, 2, 10)
y = np.polyval(TRUTH, x)


def log_posterior(theta, x, y):
    return -0.5 * theta @ theta - 0.5 * jnp.sum((y - jnp.polyval(theta, x)) ** 2) / NOISE_VARIANCE


chains = jb.metropolis(0, log_posterior, np.zeros(3), args=(x, y))
print(chains.summary())

grid = np.linspace(-5, 5, 201)
prediction = chains.predict(jnp.polyval, grid)
figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
axes.fill_between(grid, *prediction.band(0.95), alpha=0.3, label="95% band")
axes.plot(grid, prediction.mean, label="mean prediction")
axes.plot(grid, np.polyval(TRUTH, grid), "k--", linewidth=1, label="true curve")
axes.plot(x, y, "o", color="C3", markersize=4, label="data")
axes.set(xlabel="x", ylabel="y")
axes.legend()
figure.savefig("quadratic_regression.png", dpi=110)
