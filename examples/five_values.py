"""The classical bootstrap of five values has 126 possible means; the Bayesian one is smooth."""

import matplotlib.pyplot as plt
import numpy as np

import jaxboot as jb

sample = [1.865, 3.053, 1.401, 0.569, 4.132]
classical = jb.bootstrap(0, sample, num_resamples=1_000_000)
bayesian = jb.bayesian_bootstrap(0, sample, num_resamples=1_000_000)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), sharex=True, layout="constrained")
means, counts = np.unique(classical.replicates, return_counts=True)
left.vlines(means, 0, counts / counts.sum())
left.set(title=f"Classical: {len(means)} possible means", xlabel="mean", ylabel="probability")
left.set_ylim(bottom=0)
right.hist(bayesian.replicates, bins=200, density=True, color="C1")
right.set(title="Bayesian: a smooth posterior", xlabel="mean", ylabel="density")
figure.savefig("five_values.png", dpi=110)
