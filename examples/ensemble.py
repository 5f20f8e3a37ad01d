"""A bootstrapped ensemble, trained with Optax under vmap, whose spread is a standard error.

Each member weighs an example by its id, so the batches may be shuffled afresh in every epoch.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import statsmodels.api as sm

import jaxboot as jb

NUM_MEMBERS, NUM_EPOCHS, BATCH = 1000, 100, 200
rng = np.random.default_rng(0)
x = sm.add_constant(rng.normal(size=(2000, 2)))
y = x @ [1.0, 2.0, -1.0] + rng.normal(size=2000) * abs(x[:, 1])  # the noise is uneven

batches = np.concatenate([rng.permutation(len(y)) for _ in range(NUM_EPOCHS)]).reshape(-1, BATCH)
optimiser = optax.sgd(optax.cosine_decay_schedule(0.1, len(batches)))


def loss(coefficients, weights, ids):
    residuals = jnp.asarray(y)[ids] - jnp.asarray(x)[ids] @ coefficients
    return jnp.mean(weights * residuals**2)


def step_of_a_member(member, weights, ids):
    coefficients, moments = member
    updates, moments = optimiser.update(jax.grad(loss)(coefficients, weights, ids), moments)
    return optax.apply_updates(coefficients, updates), moments


def step(members, ids):
    weights = jb.weights.for_ids(0, ids, NUM_MEMBERS)
    return jax.vmap(step_of_a_member, (0, 0, None))(members, weights, ids), None


start = jnp.zeros((NUM_MEMBERS, 3))
(coefficients, _), _ = jax.lax.scan(step, (start, jax.vmap(optimiser.init)(start)), batches)

spread, fit = np.std(coefficients, 0), sm.OLS(y, x).fit()
print("The members' spread:      ", spread.round(4))
print("Sandwich standard errors: ", fit.HC0_se.round(4))
print("Those of even noise:      ", fit.bse.round(4))
