"""A built-in's numeric options are arguments of its kernels, so new values compile nothing."""

from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats
from support import compilations

import jaxboot as jb
from jaxboot._core.execution.hardware import GPU, formulated_for
from jaxboot.bandits import Churn, Histogram, Linear, Thompson, simulate

X = np.random.default_rng(0).lognormal(size=(100, 2))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists memory maps")
def test_a_thousand_policies_add_no_memory_maps():
    def serve(i):
        policy = Thompson(3, (-i, 10 + i / 7), floor=0.1 + i / 2000)
        decision = policy.choose(i, policy.update(policy.init(), [0, 1] * 50, [-i, 10] * 50), 64)
        assert decision.propensity.min() >= policy.floor / 3 * (1 - 1e-6)
        return Path("/proc/self/maps").read_text().count("\n") if i % 111 == 0 else None

    first = serve(0)
    for i in range(1, 1000):
        assert (serve(i) or first) < first + 500


@pytest.mark.parametrize(
    "make",
    [
        lambda t: Thompson(2, (-t, np.inf), prior=(1, t), floor=t / 10),
        lambda t: Histogram(2, (-t, 9 + t), jb.stats.quantile(t / 4), 12, floor=t / 10),
        lambda t: Linear(2, 1, prior_precision=t, noise_scale=t, floor=t / 10),
    ],
    ids=["Thompson", "Histogram", "Linear"],
)
def test_a_policy_s_options(make):
    def least_chance(t):
        policy = make(t)
        contexts = {"contexts": [1.0]} if isinstance(policy, Linear) else {}
        state = policy.update(policy.init(), [0, 1], [1, 8], frequencies=[1e4, 1e4], **contexts)
        return float(policy.probabilities(0, state, **contexts)[0])

    assert least_chance(1) == pytest.approx(0.05, rel=1e-4)
    with compilations() as seen:
        assert least_chance(3) == pytest.approx(0.15, rel=1e-4)
    assert not seen


def test_bounds_keep_every_digit_in_an_update_on_a_device():
    def mean(low):
        policy = Thompson(2, (low, low + 3))
        with formulated_for(GPU), jax.enable_x64(True):
            rewards = jax.device_put(np.full(70_000, low + 1))
            totals = policy.update(policy.init(), np.zeros(70_000, int), rewards)._totals
        count, total, _ = np.asarray(totals, float).sum(0)[0]
        return total / count

    assert mean(0.25) == pytest.approx(1 / 3, rel=1e-12)
    with compilations() as seen:
        assert mean(1e15 + 0.25) == pytest.approx(1 / 3, rel=1e-12)
    assert not seen


def test_a_simulation_s_options():
    def run(t):
        policy = Thompson(3, (0, t), floor=t / 10)
        return policy, simulate(0, policy, Churn(3, t / 100, t, 2 * t), 20 * t, 4, record=1)

    run(1)
    with compilations() as seen:
        policy, simulation = run(2)
    assert not seen
    assert (simulation.pulls.sum(-1) == 40).all()
    assert policy.merge(jax.tree.map(lambda x: x[0], simulation.state)).counts.shape == (3,)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda t: jb.stats.trimmed_mean(t / 10), lambda t, x: stats.trim_mean(x, t / 10)),
        (lambda t: partial(jb.stats.std, ddof=t), lambda t, x: np.std(x, 0, ddof=t)),
    ],
    ids=["proportion", "ddof"],
)
def test_a_statistic_s_options(ours, theirs):
    counts = np.asarray(jb.weights.multinomial(0, 100, 1))[0]
    jb.bootstrap(0, X, ours(1), 300).interval()
    with compilations() as seen:
        result = jb.bootstrap(0, X, ours(2), 300)
        result.interval()
    assert not seen
    np.testing.assert_allclose(result.replicates[0], theirs(2, X.repeat(counts, 0)), 1e-5)


@pytest.mark.parametrize("kind", ["circular", "moving", "stationary"])
def test_a_block_length(kind):
    def replicates(length, x):
        return jb.bootstrap(0, x, np.mean, 50, blocks=jb.weights.Blocks(length, kind)).replicates

    replicates(8, X)
    with compilations() as seen:
        eager = replicates(13, X)
    assert not seen
    np.testing.assert_allclose(eager, jax.jit(partial(replicates, 13))(X), 1e-5)
