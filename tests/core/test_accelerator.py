"""An accelerator's form of each call, run on the CPU beside the CPU's own form."""

import contextlib
import ctypes
import pickle
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import compilations, finish, start

import jaxboot as jb
from jaxboot._core.execution.hardware import GPU, formulated_for
from jaxboot._core.execution.programs import Kernel
from jaxboot._resampling.sample import terms

# Small tiles, so that small data takes several.
ACCELERATOR = replace(
    GPU,
    stored_tile=2**17,
    fused_tile=2**19,
    rejection_tile=2**12,
    largest_copy=2**12,
    largest_on_host=2**12,
)
SIZE, COUNT = 20_003, 5000
RNG = np.random.default_rng(0)
X, Y = RNG.lognormal(size=(2, SIZE)).astype(np.float32)
both = pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])


def in_both_forms(compute):
    with formulated_for(ACCELERATOR):
        theirs = jax.device_get(compute())
    return theirs, jax.device_get(compute())


def assert_close(pair, tolerance):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=tolerance), *pair)


@contextlib.contextmanager
def copies_to_numpy():
    """Collects the size of each JAX array that NumPy reads.

    It reads a CPU's in place through the buffer protocol, which an accelerator's lack. With that
    slot of the type emptied, it asks for a copy here too.
    """
    kind, sizes = type(jnp.zeros(1)), []
    slots = ctypes.cast(id(kind), ctypes.POINTER(ctypes.c_void_p))
    buffer_slot, value = 20, kind._value
    procedures = slots[buffer_slot]
    slots[buffer_slot] = None
    kind._value = property(lambda array: sizes.append(array.size) or value.fget(array))
    try:
        yield sizes
    finally:
        slots[buffer_slot], kind._value = procedures, value


def weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


@pytest.mark.slow
@both
@pytest.mark.parametrize(
    ("statistic", "data"),
    [
        (np.mean, X[:1001]),
        (np.var, X[:1001]),
        (jb.stats.correlation, (X[:999], Y[:999])),
        (np.mean, X[:2000].reshape(-1, 8)),
        (weighted_mean, X[:1001]),
        (np.median, X[:1001]),
    ],
)
def test_replicates(resample, statistic, data):
    theirs, ours = in_both_forms(lambda: resample(0, data, statistic, 700).replicates)
    np.testing.assert_allclose(theirs, ours, 0, 1e-4 * ours.std(0).min())


@both
@pytest.mark.slow
def test_indices_past_16_bits_and_strata_under_jit(resample):
    def replicates(x):
        stratified = resample(0, x[:90], num_resamples=50, strata=np.arange(90) % 4)
        return resample(0, x, num_resamples=9).replicates, stratified.replicates

    assert_close(in_both_forms(lambda: jax.jit(replicates)(np.resize(X, 70_001))), 1e-5)


def test_matrices_and_gammas():
    np.testing.assert_array_equal(*in_both_forms(lambda: jb.weights.multinomial(0, 1001, 300)))
    assert_close(in_both_forms(lambda: jb.weights.dirichlet(0, 1001, 300)), 1e-5)
    shapes = np.array([[0.3], [1], [50]])
    assert_close(in_both_forms(lambda: jb.random.gamma(0, shapes, (3, 10**5))), 1e-4)


@pytest.mark.slow
def test_the_gradient():
    slope = jax.grad(lambda x: jb.bayesian_bootstrap(0, x, np.std, 50).replicates.sum())
    theirs, ours = in_both_forms(lambda: jax.jit(slope)(X[:101]))
    np.testing.assert_allclose(theirs, ours, atol=1e-4)


def log_density(x):
    return -jnp.sum((x - x[::-1] / 2) ** 2)


@pytest.mark.filterwarnings("ignore:Not converged")
@pytest.mark.slow
def test_chains():
    tuned = jb.metropolis(0, log_density, jnp.zeros(3), (), 64, 13, 20)

    def samples():
        return jb.metropolis(0, log_density, resume=tuned, num_samples=13, thin=3).samples

    theirs, ours = in_both_forms(samples)
    np.testing.assert_allclose(theirs, ours, atol=1e-3)


@pytest.mark.slow
def test_modes():
    def two_peaks(x):
        return jnp.logaddexp(np.log(3) - 50 * (x - 1) ** 2, -50 * (x + 1) ** 2)

    with formulated_for(ACCELERATOR):
        modes = jb.metropolis(0, two_peaks, 0.0).modes
    assert (abs(modes.weight - np.array([0.75, 0.25])) < 5 * modes.standard_error).all()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.slow
def test_simulations(traced):
    def pulls(means):
        world = jb.bandits.Bernoulli(means)
        return jb.bandits.simulate(0, jb.bandits.Thompson(3), world, 30, 200, record=[6, 18]).pulls

    run = jax.jit(pulls) if traced else pulls
    theirs, ours = in_both_forms(lambda: run(np.array([0.3, 0.5, 0.4])))
    # A rounding can turn a close decision, and then the rest of that replication.
    assert (theirs == ours).all((1, 2)).mean() > 0.98


def everything_about(result):
    ends = [result.interval(method=m) for m in (None, "hdi" if result.bayesian else "basic")]
    test = (
        result.probability(above=1.64)
        if result.bayesian
        else result.p_value(result.estimate * 1.01)
    )
    return ends, test, result.simultaneous_interval(), result.summary()["high"], result.covariance


def streamed(x):
    accumulator = jb.Accumulator(jb.stats.std, COUNT)
    state = accumulator.update(accumulator.init(0), x[:9001])
    return accumulator.update(state, x[9001:]).num_rows


def learnt(x, y):
    policy = jb.bandits.Thompson(5, bounds=(0, 100))
    return policy.update(policy.init(), (y % 5).astype(int), x, where=x < 9)._totals[0]


def diagnosed(x):
    draws = x[:20_000].reshape(4, -1)
    return jb.mcmc.r_hat(draws), jb.mcmc.ess(draws, "tail"), jb.mcmc.mcse(draws)


JOBS = {
    "mean": lambda x, y: everything_about(jb.bootstrap(0, x, num_resamples=COUNT)),
    "posterior": lambda x, y: everything_about(jb.bayesian_bootstrap(0, x, num_resamples=COUNT)),
    "median": lambda x, y: jb.bootstrap(0, x, np.median, COUNT).interval(),
    "auc": lambda x, y: jb.bootstrap(0, (x > 1, x + y), jb.stats.auc, 99).interval(),
    "ols": lambda x, y: jb.bootstrap(
        0, (x[:, None] ** np.arange(2), y), jb.stats.ols, 99
    ).interval(),
    "clusters": lambda x, y: jb.bootstrap(
        0, (x, y), jb.stats.ratio, 99, clusters=np.arange(SIZE) // 7
    ).interval(),
    "lift": lambda x, y: jb.compare(0, x, y, effect="lift", num_resamples=COUNT).interval(),
    "permutation": lambda x, y: jb.compare(0, x, y, num_resamples=99).p_value(method="permutation"),
    "studentized": lambda x, y: jb.bootstrap(0, x[:200], num_resamples=COUNT).interval(
        method="studentized"
    ),
    "function": lambda x, y: jb.bootstrap(0, x, weighted_mean, 99).interval(),
    "stream": lambda x, y: streamed(x),
    "update": learnt,
    "evaluate": lambda x, y: jb.bandits.evaluate(0, x, 0.5, 1.0 * (y > 1), 99).ips.interval(),
    "diagnostics": lambda x, y: diagnosed(x),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in ("median", "update"))) for n in JOBS],
)
def test_large_arrays_stay_on_the_device(name):
    data = jnp.asarray(X), jnp.asarray(Y)
    with copies_to_numpy() as usual:
        ours = JOBS[name](*data)
    with formulated_for(ACCELERATOR), copies_to_numpy() as sizes:
        theirs = JOBS[name](*data)
    assert max(sizes) <= ACCELERATOR.largest_copy < max(usual)
    assert sum(sizes) < 2 * SIZE  # samples of the replicates, for checks of each interval
    assert_close((theirs, ours), 2e-4)


def test_a_new_size_of_a_large_array_compiles_a_few_programs():
    with formulated_for(ACCELERATOR):
        jb.bootstrap(0, jax.device_put(X), num_resamples=COUNT).interval()
        x = jax.device_put(X[:-5])
        with compilations() as seen:
            jb.bootstrap(0, x, num_resamples=COUNT).interval()
    assert len(seen) == 4  # to copy, to look for ties, to draw, and for the interval


@pytest.mark.slow
def test_the_device_s_flags_raise_the_eager_errors_and_widen_the_precision():
    x = jnp.asarray(X)
    with formulated_for(ACCELERATOR):
        with pytest.raises(ValueError, match="labels must hold only 0 and 1"):
            jb.bootstrap(0, (x, x > 1), jb.stats.f1, 5)
        with pytest.raises(ValueError, match="Column 1 of X"):
            jb.bootstrap(0, (jnp.stack([x, 2 * x], 1), x), jb.stats.ols, 5)
        with pytest.raises(ValueError, match="propensities must"):
            jb.bandits.evaluate(0, x, x, 0.5)
    outlying = x.at[0].set(1e12)
    assert_close(in_both_forms(lambda: jb.bootstrap(0, outlying, np.std, 20).replicates), 1e-6)


class InNumpy(jb.stats.Statistic):
    def prepare(self, frame, x):
        return np.log(x)

    def evaluate(self, constants, prepared, weights):
        return jnp.average(prepared, weights=weights)


@pytest.mark.slow
@pytest.mark.parametrize("statistic", [InNumpy(), lambda x: np.asarray(x).mean()])
def test_what_cannot_be_traced_takes_its_data_to_the_host(statistic):
    x = jnp.asarray(X)
    assert_close(in_both_forms(lambda: jb.bootstrap(0, x, statistic, 20).replicates), 1e-5)


@pytest.mark.parametrize("clusters", [None, np.arange(1003) // 7])
def test_a_trace_makes_its_terms_a_block_at_a_time(clusters, monkeypatch):
    def replicates(x, y):
        return jb.bootstrap(0, (x, y), jb.stats.correlation, 20, clusters=clusters).replicates

    monkeypatch.setattr(terms, "_TERMS_A_TRACED_BLOCK", 500)
    data = X[:1003], (X + Y)[:1003]
    np.testing.assert_allclose(jax.jit(replicates)(*data), replicates(*data), 1e-4)


def test_host_data_goes_over_with_all_its_digits_and_comes_back_as_numpy():
    x = 1e9 + X.astype(float)
    with formulated_for(ACCELERATOR), copies_to_numpy() as sizes:
        result = jb.bootstrap(0, x, num_resamples=COUNT)
        ends = result.interval()
        assert max(sizes) <= ACCELERATOR.largest_copy
        replicates = result.replicates
    expected = jb.bootstrap(0, x, num_resamples=COUNT)
    assert type(replicates) is np.ndarray
    np.testing.assert_allclose(replicates, expected.replicates, 0, 1e-5)
    np.testing.assert_allclose(ends, expected.interval(), 0, 1e-5)


def test_bad_and_missing_values_on_the_device():
    x = jnp.asarray(X).at[7].set(np.nan)
    with formulated_for(ACCELERATOR), pytest.raises(ValueError, match="first in row 7"):
        jb.bootstrap(0, x)
    omitting = partial(jb.bootstrap, 0, x, num_resamples=50, nan_policy="omit")
    assert_close(in_both_forms(lambda: omitting().replicates), 1e-6)
    policy = jb.bandits.Thompson(2)
    with formulated_for(ACCELERATOR), pytest.raises(ValueError, match="rewards must lie in"):
        policy.update(policy.init(), jnp.zeros(SIZE, int), jnp.asarray(X))


def test_a_stream_with_sums_on_the_device_is_saved_and_finished(tmp_path):
    def replicates():
        accumulator = jb.Accumulator(jb.stats.var, COUNT)
        shards = [accumulator.update(accumulator.init(0, i), X[i : i + 5000]) for i in (0, 5000)]
        accumulator.save(tmp_path / "state", accumulator.merge(*shards))
        return accumulator.result(accumulator.load(tmp_path / "state")).replicates

    assert_close(in_both_forms(replicates), 1e-5)


@pytest.mark.slow
def test_a_result_outlives_pickle_jit_and_the_donation_of_its_data():
    x, held = 1e9 + X[:100].astype(">f8"), jnp.asarray(X) + 0
    expected = jb.bootstrap(0, x, num_resamples=COUNT), jb.bootstrap(0, held, num_resamples=50)
    with formulated_for(ACCELERATOR):
        wide, long = (
            jb.bootstrap(0, x, num_resamples=COUNT),
            jb.bootstrap(0, held, num_resamples=50),
        )
        held.delete()
        assert_close((long.interval(), expected[1].interval()), 1e-5)
        assert_close((pickle.loads(pickle.dumps(wide)).interval(), expected[0].interval()), 1e-14)
        assert_close((jax.jit(lambda r: r.interval(0.9, "basic"))(wide).low, 1e9), 1e-6)
        assert jb.bootstrap(0, X.astype(">f8"), num_resamples=2).estimate == pytest.approx(X.mean())


def on_two_devices():
    x, y = (jax.device_put(a[:5000], d) for a, d in zip((X, Y), jax.devices()[::-1], strict=True))
    mesh, accumulator = jax.make_mesh((2,), ("rows",)), jb.Accumulator(num_resamples=COUNT)
    policy, arms = jb.bandits.Thompson(2, bounds=(0, 100)), np.arange(5000) % 2

    def compute():
        state = accumulator.update(accumulator.update(accumulator.init(0), x), y)
        with jax.set_mesh(mesh):
            sharded = jb.bootstrap(0, jax.device_put(X[:5000], jax.P("rows")), num_resamples=50)
        return (
            accumulator.result(pickle.loads(pickle.dumps(state))).replicates,
            policy.update(policy.update(policy.init(), arms, x), arms, y)._totals[0],
            jb.bootstrap(0, (x, y), jb.stats.ratio, 50).replicates,
            jb.compare(0, x, y, num_resamples=50).p_value(method="permutation"),
            sharded.interval(),
        )

    assert_close(in_both_forms(compute), 1e-5)
    work_follows_the_data_and_the_default_device()


def work_follows_the_data_and_the_default_device():
    first, second = jax.devices()
    x = jax.device_put(X[:100], second)
    policy, key = jb.bandits.Thompson(2, bounds=(0, 100)), jax.device_put(jax.random.key(0), first)
    state = jax.jit(policy.update)(policy.init(), np.arange(100) % 2, x)
    assert policy.choose(key, state, 64).arm.devices() == {second}

    used, call = set(), Kernel.__call__

    def noting(kernel, *args, **kwargs):
        outputs = call(kernel, *args, **kwargs)
        arrays = [a for a in jax.tree.leaves(outputs) if not isinstance(a, jax.core.Tracer)]
        used.update(device for array in arrays for device in array.devices())
        return outputs

    design = np.vander(X[:100], 2)
    with mock.patch.object(Kernel, "__call__", noting):
        jb.bootstrap(0, (design, x), jb.stats.ols, 50).interval()
        with jax.default_device(second):
            jb.bootstrap(0, (design, Y[:100]), jb.stats.ols, 100_000).interval()
        # As an array on the CPU is beside a GPU, this is NumPy's to read but lies elsewhere.
        with formulated_for(replace(ACCELERATOR, largest_copy=2**13)):
            jb.bootstrap(0, jax.device_put(X[:5000], second), num_resamples=50).interval()
    assert used == {second}


@pytest.mark.slow
def test_arrays_on_different_devices(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    finish(start("core.test_accelerator", "on_two_devices()"))


def test_a_function_that_has_changed_is_refused_on_a_device_too():
    scale = 1.0
    with formulated_for(ACCELERATOR):
        result = jb.bootstrap(0, jnp.asarray(X), lambda x, weights: scale * (x @ weights), 64)
        scale = 5.0
        with pytest.raises(ValueError, match="has changed"):
            result.interval(method="studentized")
