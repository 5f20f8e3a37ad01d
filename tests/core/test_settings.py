"""Each public call under each ambient JAX setting gives the answer that it gives without."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import finish, start

import jaxboot as jb

X = np.random.default_rng(0).lognormal(size=(2, 48)).astype(np.float32)
LABELS = np.arange(48) // 3


def ends(result, method=None):
    return result.replicates, result.standard_error, *result.interval(method=method)


def weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


def regression(statistic, x):
    return jb.bayesian_bootstrap(0, (x.reshape(24, 2), LABELS[:24] % 2), statistic, 20).replicates


def chains(x):
    run = jb.metropolis(0, lambda mu, x: -jnp.sum((x - mu) ** 2), 0.0, (x,), 8, 20, 50, jumps=False)
    return run.samples, run.interval(), run.predict(lambda mu: mu + 1).mean


def serve(policy, x, **contexts):
    state = policy.decay(policy.update(policy.init(), LABELS % 3, x, **contexts), 0.9)
    return policy.choose(0, policy.merge(state, state), 48, **contexts)


def streamed(x):
    accumulator = jb.Accumulator(jb.stats.var, 20)
    return accumulator.result(accumulator.update(accumulator.init(0), x)).replicates


# Each takes 48 numbers, and does no arithmetic of its own that a setting would forbid.
CALLS = {
    "mean": lambda x: ends(jb.bootstrap(0, x, num_resamples=20_000)),
    # Sharded rows are reduced in place, and so are calibrated from less than the rows themselves.
    "Bayesian": lambda x: ends(jb.bayesian_bootstrap(0, x, jb.stats.std, 20_000), "percentile"),
    "median": lambda x: ends(jb.bootstrap(0, x, jb.stats.median, 50)),
    "Bayesian median": lambda x: jb.bayesian_bootstrap(0, x, jb.stats.median, 50).replicates,
    "function": lambda x: ends(jb.bootstrap(0, x, weighted_mean, 50, clusters=LABELS)),
    "studentized": lambda x: jb.bootstrap(0, x, jnp.ptp, 50).interval(method="studentized"),
    "table": lambda x: jb.compare(0, x, x, num_resamples=50, frequencies=(LABELS, None)).p_value(),
    "ols": functools.partial(regression, jb.stats.ols),
    "logistic": functools.partial(regression, jb.stats.logistic),
    "samplers": lambda x: (jb.random.beta(0, x, 0.5), jb.random.gamma(0, x)),
    "weights": lambda x: (jb.weights.dirichlet(0, 48, 3, x), jb.weights.multinomial(0, 48, 3)),
    "metropolis": chains,
    "Thompson": lambda x: serve(jb.bandits.Thompson(3, (0, 30)), x),
    "Histogram": lambda x: serve(jb.bandits.Histogram(3, (0, 30), grid=4, bayesian=False), x),
    "Linear": lambda x: serve(jb.bandits.Linear(3, 2), x, contexts=X.T),
    "simulate": lambda x: (
        jb.bandits.simulate(
            0, jb.bandits.Thompson(48, (-9, 30)), jb.bandits.Gaussian(x), 9, 2
        ).pulls
    ),
    "evaluate": lambda x: ends(jb.bandits.evaluate(0, x, 0.5, 0.5, 50).ips),
}
EAGER_CALLS = {
    "stream": streamed,
    "drop-in": lambda x: jb.scipy.bootstrap((x,), jnp.ptp, rng=0).bootstrap_distribution,
    "summary": lambda x: jb.bootstrap(0, x, num_resamples=50).summary()["low"],
    "threads": lambda x: jb.bootstrap(0, x, num_resamples=2_000_000).standard_error,
}
SETTINGS = {
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "transfer guard": lambda: jax.transfer_guard("disallow"),
    "disable_jit": jax.disable_jit,
    "default device": lambda: jax.default_device(jax.devices()[-1]),
    "mesh": lambda: jax.set_mesh(jax.make_mesh((jax.device_count(),), ("rows",))),
    "other keys": lambda: jax.default_prng_impl("rbg"),
}
QUICK = "mean", "function", "Thompson", "stream"
pytestmark = pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")


def assert_same(found, expected, name=""):
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, 2e-3, 1e-4, err_msg=name)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in CALLS | EAGER_CALLS],
)
def test_eager_calls(name):
    call, on_device = (CALLS | EAGER_CALLS)[name], jnp.asarray(X[0])
    expected = call(X[0])
    for label, setting in SETTINGS.items():
        for x in X[0], on_device:
            if x is X[0] or name not in ("ols", "logistic"):
                with setting():
                    found = call(x)
                assert_same(found, expected, label)
    if name != "metropolis":  # its chains take other paths in float64
        with jax.enable_x64(True):
            assert_same(call(X[0]), expected, "x64")


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_traced_calls(name):
    x, expected = jnp.asarray(X[0]), jax.jit(CALLS[name])(X[0])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(jax.jit(CALLS[name])(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [
        pytest.param("under_a_mesh", marks=pytest.mark.exhaustive),
        "inside_shard_map",
        "with_global_settings",
    ],
)
def test_two_devices(check):
    finish(start("core.test_settings", f"on_two_devices({check})"), timeout=900)


def on_two_devices(check):
    jax.config.update("jax_num_cpu_devices", 2)
    warnings.simplefilter("ignore", jb.ReliabilityWarning)
    check(jax.make_mesh((2,), ("rows",)))


def closes_over_parameters(x, scales):
    return ends(jb.bootstrap(0, x, lambda x: jnp.mean(x) * jnp.mean(scales), 20_000))


def under_a_mesh(mesh):
    rows = jax.device_put(X[0], jax.NamedSharding(mesh, P("rows")))
    for name, call in CALLS.items():
        eager, traced = call(X[0]), jax.jit(call)(X[0])
        jax.jit(call).lower(rows)
        with jax.set_mesh(mesh):
            assert_same(call(rows), eager, name)
            assert_same(jax.jit(call)(rows), traced, name)
    with jax.set_mesh(mesh):
        result = jb.bootstrap(0, rows, num_resamples=50, mesh=mesh)
        assert_same(rows - result.estimate, X[0] - X[0].mean())
        spread = jax.jit(lambda x: jb.bootstrap(0, x, num_resamples=50, mesh=mesh).replicates)
        assert_same(spread(rows), result.replicates)
        closing = jax.jit(closes_over_parameters)(rows, jnp.ones(48))
        assert_same(closes_over_parameters(rows, jnp.ones(48)), closing)
        posterior = jb.metropolis(0, lambda mu: -jnp.sum((rows - mu) ** 2), 0.0).samples
        assert abs(posterior.mean() - X[0].mean()) < 0.005
        both = jax.device_put(X, P("rows"))
        batched = {name: jax.jit(jax.vmap(CALLS[name]))(both) for name in ("median", "Thompson")}
    assert_same(closing, closes_over_parameters(X[0], 1.0))
    assert_same(batched, {name: jax.jit(jax.vmap(CALLS[name]))(X) for name in batched})


def inside_shard_map(mesh):
    def error(x):
        return jb.bootstrap(0, x, num_resamples=20_000).standard_error

    both = jax.device_put(X, jax.NamedSharding(mesh, P("rows")))
    for name, call in (CALLS | {"gradient": jax.grad(error)}).items():

        @jax.shard_map(mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
        def on_each_shard(x, call=call):
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], call(x[0]))

        last = jax.tree.map(lambda leaf: np.asarray(leaf)[1], jax.jit(on_each_shard)(both))
        assert_same(last, jax.jit(call)(X[1]), name)

    @jax.shard_map(mesh=mesh, in_specs=P("rows"), out_specs=(P("rows"), P()))
    def own_and_shared(x):
        return error(x[0])[None], error(jax.lax.pmean(x[0], "rows"))

    expected = np.array([error(x) for x in X]), error(X.mean(0))
    assert_same(own_and_shared(both), expected)


def with_global_settings(mesh):
    """Unlike scoped ones, these reach the threads that share a long run."""
    expected = {name: call(X[0]) for name, call in EAGER_CALLS.items()}
    jax.set_mesh(mesh)
    for name, value in {
        "debug_nans": True,
        "transfer_guard": "disallow",
        "disable_jit": True,
    }.items():
        jax.config.update(f"jax_{name}", value)
    for name, call in EAGER_CALLS.items():
        assert_same(call(X[0]), expected[name], name)


def test_summaries_from_threads_leave_the_warning_filters_alone(monkeypatch):
    result = jb.bootstrap(0, X[0], num_resamples=50, clusters=LABELS // 2)
    # Python's filters belong to the process, so any scope that swaps them is a race.
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", None)
    with ThreadPoolExecutor(8) as pool:
        summaries = list(pool.map(lambda _: result.summary(method="bca"), range(16)))
    result.interval_error()
    monkeypatch.undo()
    assert {sum("8 clusters" in note for note in summary.notes) for summary in summaries} == {1}
