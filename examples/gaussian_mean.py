"""Both bootstraps beside the exact posterior of a Gaussian mean, as the sample grows.

The exact posterior knows that the sd is 1. A bootstrap knows only the values it has seen, so on a
tiny sample it is usually too narrow, and it never reaches past them.
"""

import matplotlib.pyplot as plt
import numpy as np

import jaxboot as jb

PRIOR_SD = 100
data = np.random.default_rng(1).normal(2, 1, size=9)
grid = np.linspace(0, 4.5, 181)

figure, panels = plt.subplots(2, 2, figsize=(9, 5.5), sharex=True, layout="constrained")
for axes, n in zip(panels.flat, (3, 5, 7, 9), strict=True):
    classical = jb.bootstrap(n, data[:n], num_resamples=1_000_000)
    bayesian = jb.bayesian_bootstrap(n, data[:n], num_resamples=1_000_000)
    axes.hist(classical.replicates, grid[::3], density=True, alpha=0.4, label="classical bootstrap")
    axes.hist(bayesian.replicates, grid, density=True, histtype="step", label="Bayesian bootstrap")

    precision = n + PRIOR_SD**-2
    z = (grid - data[:n].sum() / precision) * np.sqrt(precision)
    axes.plot(grid, np.sqrt(precision / (2 * np.pi)) * np.exp(-z * z / 2), "k", label="exact")
    axes.set(title=f"n = {n}", xlabel="mean", ylabel="density")
panels[0, 0].legend()
figure.savefig("gaussian_mean.png", dpi=110)
