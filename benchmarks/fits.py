"""Whole fits beside NUTS: a long regression, many groups, and one model on many data sets."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from numpyro.infer.hmc import hmc
from scipy import stats

import jaxboot as jb
from jaxboot._cli.timing import seconds

NUM_DATA_SETS = 1000
SMALL_RUN = {"num_chains": 8, "num_warmup": 400, "num_samples": 500}
X = np.linspace(-1, 1, 20, dtype=np.float32)


def logistic(beta, x, signs):
    return -jax.nn.softplus(-signs * (x @ beta)).sum() - beta @ beta / 50


def groups(group, x, y):
    level, slope = (numpyro.sample(name, dist.Normal(0, 10)) for name in ("level", "slope"))
    spread, sd = (numpyro.sample(name, dist.HalfNormal(1)) for name in ("spread", "sd"))
    own = numpyro.sample("own", dist.Normal().expand([85]))
    numpyro.sample("y", dist.Normal(level + spread * own[group] + slope * x, sd), obs=y)


def line(p, y):
    """An intercept, a slope and the logarithm of the noise, each with a standard normal prior."""
    return -jnp.sum(((y - p[0] - p[1] * X) * jnp.exp(-p[2])) ** 2) / 2 - len(X) * p[2] - p @ p / 2


def lines_and_data(count):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(count, 3))
    return truth, rng.normal(truth[:, :1] + truth[:, 1:2] * X, np.exp(truth[:, 2:]))


def show(work, ours, draws, theirs=None, their_draws=None):
    """``ours`` and ``theirs`` are runs, whose effective draws are counted by the caller."""
    time = min(seconds(ours) for _ in range(2))
    ratio = "" if theirs is None else f"{draws / time / (their_draws / seconds(theirs)):.1f}x"
    print(f"| {work} | {time:.1f} s | {draws:,.0f} | {ratio} |", flush=True)


def long_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 10))
    signs = np.sign(x @ rng.normal(size=10) + rng.logistic(size=20_000))
    run = partial(jb.metropolis, 0, logistic, np.zeros(10), (x, signs))
    show("Logistic regression, 20,000 rows", run, jb.mcmc.ess(run().samples).min())


def many_groups():
    rng = np.random.default_rng(0)
    group, x = rng.choice(85, 919, p=rng.dirichlet(np.ones(85))), 1.0 * (rng.random(919) < 0.17)
    data = group, x, rng.normal(1.5 + rng.normal(0, 0.33, 85)[group] - 0.7 * x, 0.75)
    ours = partial(jb.metropolis, 0, groups, args=data)
    nuts = MCMC(NUTS(groups), num_warmup=1000, num_samples=16_000, progress_bar=False)

    def theirs():
        nuts.run(jax.random.key(0), *data)
        return nuts.get_samples(group_by_chain=True)

    draws = [min(jb.mcmc.ess(x).min() for x in own.values()) for own in (ours().samples, theirs())]
    show("Non-centred model of 85 groups", ours, draws[0], theirs, draws[1])


def many_data_sets():
    truth, data = lines_and_data(NUM_DATA_SETS)
    keys = jax.random.split(jax.random.key(0), NUM_DATA_SETS)

    def fit(key, y):
        chains = jb.metropolis(key, line, jnp.zeros(3), (y,), **SMALL_RUN)
        return chains.samples, chains.converged

    @jax.jit
    def by_nuts(key, y):
        init, step = hmc(lambda p: -line(p, y))
        state = init(jnp.zeros(3), 500, rng_key=key)
        return jax.lax.scan(lambda s, _: (step(s), s.z), state, length=2500)[1][500:]

    ours = partial(jax.jit(jax.vmap(fit)), keys, data)
    samples, converged = jax.device_get(ours())

    def theirs():
        return list(map(by_nuts, keys, data))

    draws = [
        sum(jb.mcmc.ess(x).min() for x in own[::10]) * 10
        for own in (samples, np.array(theirs())[:, None])
    ]
    show("A line fitted to 1,000 data sets", ours, draws[0], theirs, draws[1])
    ranks = (samples < truth[:, None, None]).mean((1, 2))
    least = stats.kstest(ranks, "uniform").pvalue.min()
    print(f"\n{converged.sum()} converged. The least p-value of uniform ranks is {least:.2f}.")


def main():
    print("| Fit | Warm call | Effective draws | Draws a second, over NUTS's |\n|---|--:|--:|--:|")
    long_regression()
    many_groups()
    many_data_sets()
