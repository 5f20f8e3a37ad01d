"""Oversized requests, and long ones. Each needs a process of its own, so this file runs itself."""

import gc
import os
import resource
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import compilations, finish, start

import jaxboot as jb
from jaxboot._core.execution import programs
from jaxboot._core.execution.programs import PROGRAMS_KEPT, Kernel
from jaxboot.bandits import Bernoulli, Histogram, Labelled, Linear, Thompson, simulate


def normal(x):
    return -(x * x).sum()


def long_site():
    numpyro.deterministic("line", numpyro.sample("mu", dist.Normal()) * np.arange(100_000))


def oversized_requests():
    rng = np.random.default_rng(0)
    wide, long, many = rng.normal(size=(30, 60_000)), rng.normal(size=60_000), Thompson(5 * 10**6)
    result, state = jb.bootstrap(0, wide, num_resamples=10), many.init()
    chains, ols = jb.metropolis(0, normal, 0.0), jb.Accumulator(jb.stats.ols)
    return {
        "linear state": lambda: Linear(1000, 20_000).init(),
        "arms": lambda: Thompson(10**9).init(),
        "grid": lambda: Histogram(2, grid=10**9),
        "summary": lambda: many.summary(0, state),
        "propensities": lambda: many.choose(0, state, slate_size=40),
        "replications": lambda: simulate(0, Linear(100, 1000), Bernoulli([0.5] * 100), 10),
        "records": lambda: simulate(0, Thompson(2), Bernoulli([0, 1]), 10**9, record=10**9),
        "classes": lambda: Labelled(np.eye(2), [0, 10**6]),
        "dimensions": lambda: jb.metropolis(0, normal, long, num_chains=4, num_samples=4),
        "chains": lambda: jb.metropolis(0, normal, np.zeros(10), num_chains=10**9),
        "deterministic site": lambda: jb.metropolis(0, long_site),
        "predictions": lambda: chains.predict(lambda x: x * jnp.arange(10**7)),
        "covariance": lambda: result.covariance,
        "streamed regression": lambda: ols.update(ols.init(0), (wide[:, :5000], wide[:, 0])),
        "metrics": lambda: jb.bootstrap(0, wide, num_resamples=10**6),
        "outputs": lambda: jb.bootstrap(0, long, lambda x: jnp.outer(x, x)),
        "temporaries": lambda: jb.bootstrap(0, long, lambda x: jnp.median(x[:, None] - x)),
        "weights": lambda: jb.weights.dirichlet(0, 10**6, 10**6),
    }


def refuse_all():
    """Prints how long each refusal took, for a run by hand."""
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30,) * 2)
    for name, request in oversized_requests().items():
        began = time.perf_counter()
        with pytest.raises(ValueError, match=r"limit is \d"):
            request()
        print(f"{name}: {time.perf_counter() - began:.2f} s")


@pytest.mark.slow
def test_oversized_requests_are_refused_with_the_limit_under_a_cap_of_4_gib():
    finish(start("core.test_limits", "refuse_all()"))


def costly(key, step):
    means = jnp.sort(jb.random.uniform(key, 20_000))[:2]
    return jb.bandits.Outcome(means, means)


ENDLESS = {
    "mean": lambda: jb.bayesian_bootstrap(0, np.arange(1e6), num_resamples=10**7),
    "thinned": lambda: jb.metropolis(0, normal, np.zeros(10), thin=10**6, num_warmup=10),
    "warm-up": lambda: jb.metropolis(0, normal, np.zeros(10), num_warmup=10**9),
    "statistic": lambda: jb.bootstrap(
        0, np.arange(500.0), lambda x: jnp.median(x[:, None] - x), 1e5
    ),
    "environment": lambda: simulate(0, Thompson(2), costly, 10**7, 4, record=1),
}


def interrupt(name):
    """Prints how long it took to stop, for a run by hand."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    presses = []

    def press_until_stopped():
        # Python drops an interrupt that lands in a garbage collection callback.
        for wait in 12, 3, 3, 3:
            time.sleep(wait)
            presses.append(time.perf_counter())
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_until_stopped, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        ENDLESS[name]()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # another press may be on its way
    # The interrupt alone is not enough: JAX would go on with a call that it has begun.
    jnp.zeros(3).block_until_ready()
    print(f"{name}: {time.perf_counter() - presses[0]:.2f} s")


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_run_that_would_take_hours(name):
    finish(start("core.test_limits", f"interrupt({name!r})"), timeout=90)


def num_programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


def test_only_the_latest_programs_are_kept_whatever_their_kernels():
    double, negate = Kernel(lambda x: 2 * x), Kernel(lambda x: -x)
    before = num_programs()
    negate(np.ones(0))
    for size in range(1, PROGRAMS_KEPT + 9):
        np.testing.assert_array_equal((double if size % 2 else negate)(np.zeros(size)), 0)
        with compilations() as seen:
            negate(np.ones(0))
        assert not seen
    assert num_programs() - before <= PROGRAMS_KEPT


@pytest.mark.slow
def test_new_losses_and_new_numbers_of_columns_leave_no_program_outside_the_cache():
    def work(i):
        x = np.random.default_rng(i).normal(size=(40, 3 + i))
        jb.bootstrap(0, x, num_resamples=20).interval()
        statistic = jb.stats.m_estimator(lambda mu, y: (y - mu - i) ** 2, 0.0)
        jb.bootstrap(0, x[:, 0], statistic, 20).interval(method="bca")
        programs._program.cache_clear()
        return num_programs()

    first = work(0)
    assert max(work(1), work(2)) <= first
