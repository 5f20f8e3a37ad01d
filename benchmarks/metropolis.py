"""Metropolis beside BlackJAX and NUTS, on 13 posteriors from posteriordb."""

from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS
from numpyro.infer.mcmc import MCMC

import jaxboot as jb
from benchmarks.posteriors import targets
from jaxboot._cli.timing import seconds, time_together

CHAINS, STEPS = 1024, 400
COLUMNS = (
    "Kernel steps / BlackJAX",
    "ESS/s / BlackJAX",
    "ESS/s / NUTS",
    "With warm-up / NUTS with",
    "First call, s",
    "NUTS's first call, s",
)


def scanned(init, step):
    @jax.jit
    def run(key, starts):
        def one_step(states, key):
            states, _ = jax.vmap(step)(jax.random.split(key, CHAINS), states)
            return states, states.position

        return jax.lax.scan(one_step, jax.vmap(init)(starts), jax.random.split(key, STEPS))[1]

    return run


def nuts_runs(key, log_density, start, covariance):
    """NUTS under one jit: handed the true covariance, and adapting a dense one by itself."""

    def potential(x):
        return -log_density(x)

    def draws(kernel, state, count):
        def step(state, _):
            state = kernel.sample(state, (), {})
            return state, state.z

        return jax.lax.scan(step, state, length=count)

    told = NUTS(
        potential_fn=potential,
        dense_mass=True,
        inverse_mass_matrix=covariance,
        adapt_mass_matrix=False,
    )
    tuned, _ = jax.jit(partial(draws, told, count=500))(told.init(key, 500, start, (), {}))
    adapting = NUTS(potential_fn=potential, dense_mass=True)
    cold = adapting.init(key, 1000, start, (), {})
    warm_run = jax.jit(lambda state: draws(told, state, 4000)[1])
    whole_run = jax.jit(lambda state: draws(adapting, state, 5000)[1][1000:])
    return partial(warm_run, tuned), partial(whole_run, cold)


def first_nuts_call(key, log_density, size):
    mcmc = MCMC(
        NUTS(potential_fn=lambda x: -log_density(x)),
        num_warmup=1000,
        num_samples=1000,
        progress_bar=False,
    )
    mcmc.run(key, init_params=jnp.zeros(size))
    return mcmc.get_samples()


def compare(size, log_density):
    key = jax.random.key(0)
    whole = partial(jb.metropolis, key, log_density, jnp.zeros(size))
    first_calls = seconds(whole), seconds(partial(first_nuts_call, key, log_density, size))

    tuned = jb.metropolis(key, log_density, jnp.zeros(size), num_chains=CHAINS, num_samples=STEPS)
    starts = tuned.samples[:, -1]
    covariance = np.cov(np.asarray(tuned.samples, float).reshape(-1, size).T)
    step_covariance = 2.38**2 / size * covariance
    theirs = blackjax.additive_step_random_walk.normal_random_walk(
        log_density, jnp.asarray(np.linalg.cholesky(step_covariance), jnp.float32)
    )
    kernel = jb.mcmc.RandomWalk(step_covariance)
    ours = [partial(method, log_density=log_density) for method in (kernel.init, kernel.step)]
    nuts, nuts_whole = nuts_runs(key, log_density, starts[0], jnp.asarray(covariance, jnp.float32))
    runs = {
        "kernel": partial(scanned(*ours), key, starts),
        "blackjax": partial(scanned(theirs.init, theirs.step), key, starts),
        "default": lambda: jb.metropolis(key, log_density, resume=tuned, num_samples=STEPS).samples,
        "whole": lambda: whole().samples,
        "nuts": nuts,
        "nuts whole": nuts_whole,
    }
    times = {name: timing.median for name, timing in time_together(runs, rounds=2).items()}

    def rate(name, to_chains=np.asarray):
        # A sampler that never moved gets NaN, and is left out of the median.
        return jb.mcmc.ess(to_chains(runs[name]())).min() / times[name]

    default = rate("default")
    return (
        times["blackjax"] / times["kernel"],
        default / rate("blackjax", lambda draws: draws.swapaxes(0, 1)),
        default / rate("nuts", lambda draws: draws[None]),
        rate("whole") / rate("nuts whole", lambda draws: draws[None]),
        *first_calls,
    )


def main(data):
    if data is None:
        print("Skipped: pass --data with a clone of github.com/stan-dev/posteriordb.")
        return

    def show(name, cells):
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    show("Posterior", COLUMNS)
    print("|---" + "|--:" * len(COLUMNS) + "|")
    rows = []
    for name, (size, log_density, _) in targets(data).items():
        rows.append(compare(size, log_density))
        show(name, (f"{value:.1f}" for value in rows[-1]))
    show("Median", (f"{np.nanmedian(column):.1f}" for column in zip(*rows, strict=True)))
