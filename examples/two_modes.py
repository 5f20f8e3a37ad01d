"""A posterior with two modes, which NUTS weighs by where its chains happened to start.

Two stations measure their distance to a source. That places it on either side of the line between
them, and a rough third reading only favours one side.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxboot as jb

STATIONS = np.array([[-1.0, 0.0], [1.0, 0.0], [0.0, 2.0]])
DISTANCES, ERRORS = np.array([1.64, 1.22, 1.6]), np.array([0.03, 0.03, 0.9])


def model(distances):
    source = numpyro.sample("source", dist.Uniform(-3, 3).expand([2]).to_event())
    expected = jnp.linalg.norm(STATIONS - source, axis=1)
    numpyro.sample("distances", dist.Normal(expected, ERRORS), obs=distances)


chains = jb.metropolis(0, model, args=(DISTANCES,))
print(chains)
nuts = MCMC(NUTS(model), num_warmup=1000, num_samples=4000, progress_bar=False)
nuts.run(jax.random.key(0), DISTANCES)

draws = {"Metropolis": chains.samples["source"][:, ::64], "NUTS": nuts.get_samples()["source"]}
figure, panels = plt.subplots(1, 2, figsize=(7, 3.6), sharex=True, sharey=True)
for panel, (name, source) in zip(panels, draws.items(), strict=True):
    x, y = np.reshape(source, (-1, 2)).T
    panel.plot(x, y, ".", markersize=1, alpha=0.3)
    panel.plot(*STATIONS.T, "k^")
    panel.set(title=f"{name}: {(y > 0).mean():.0%} in the north", aspect="equal")
figure.savefig("two_modes.png", dpi=120)
print("Wrote two_modes.png.")
