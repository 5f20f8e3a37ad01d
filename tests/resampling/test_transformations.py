"""Inside users' jit, vmap, scan and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_no_tf32, compilations, cuda_text

import jaxboot as jb

both = pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
X = jnp.asarray(np.random.default_rng(0).normal(size=(3, 50)), jnp.float32)
KEYS = jax.random.split(jax.random.key(0), 3)


def weighted_mean(x, weights):
    return jnp.average(x, weights=weights)


@pytest.mark.slow
@both
@pytest.mark.parametrize("statistic", [jb.stats.mean, jb.stats.std, jb.stats.median, weighted_mean])
def test_jit_vmap_and_scan_agree_with_eager_calls(resample, statistic):
    def run(key, x):
        result = resample(key, x, statistic, 300)
        return result, result.interval(0.9)

    with jax.numpy_rank_promotion("raise"):
        eager, interval = run(KEYS[1], X[1])
        mapped = jax.jit(jax.vmap(run))(KEYS, X)
        scanned = jax.lax.scan(lambda _, pair: (None, run(*pair)), None, (KEYS, X))[1]
    for result, ends in mapped, scanned:
        np.testing.assert_allclose(result.replicates[1], eager.replicates, atol=2e-6)
        np.testing.assert_allclose(result.standard_error[1], eager.standard_error, 1e-4)
        np.testing.assert_allclose(np.array(ends)[:, 1], interval, atol=1e-4)
    np.testing.assert_allclose(mapped[0].interval(0.9), mapped[1], atol=1e-5)


@both
@pytest.mark.parametrize("n", [7, 3001])
@pytest.mark.slow
def test_the_gradient_of_a_mean_is_its_weights(resample, n):
    matrix = jb.weights.multinomial if resample is jb.bootstrap else jb.weights.dirichlet
    weights = matrix(0, n, 1500)
    mix = jnp.linspace(0, 1, 1500)
    gradient = jax.grad(lambda x: mix @ resample(0, x, num_resamples=1500).replicates)
    expected = mix @ (weights / weights.sum(1, keepdims=True))
    np.testing.assert_allclose(gradient(jnp.linspace(0, 1, n)), expected, rtol=1e-4)


@pytest.mark.slow
@both
@pytest.mark.parametrize("statistic", [jb.stats.std, jb.stats.median, weighted_mean])
def test_spreads_are_differentiable_in_the_data(resample, statistic):
    def spread(scale):
        result = resample(0, scale * X[0], statistic, 200)
        low, high = result.interval(method="percentile")
        return result.standard_error + high - low

    value, slope = jax.jit(jax.value_and_grad(spread))(2.0)
    np.testing.assert_allclose(slope, value / 2, rtol=1e-4)


def test_a_statistic_may_close_over_traced_values():
    rows = np.asarray(X[0])

    def error(scale):
        return jb.bootstrap(0, rows, lambda x: scale * x.mean(), 200).standard_error

    np.testing.assert_allclose(jax.grad(error)(2.0), error(1.0), rtol=1e-4)
    np.testing.assert_allclose(jax.jit(error)(2.0), error(2.0), rtol=1e-4)


def test_a_changed_global_is_not_served_from_the_cache():
    settings = {"scale": 1.0, "shift": np.zeros(2)}

    def statistic(x):
        return settings["scale"] * x.mean() + settings["shift"]

    before = jb.bootstrap(0, np.asarray(X[0]), statistic, 50).replicates
    settings["scale"] = 3.0
    np.testing.assert_allclose(
        jb.bootstrap(0, np.asarray(X[0]), statistic, 50).replicates, 3 * before
    )
    settings["shift"] = np.ones(2)
    after = jb.bootstrap(0, np.asarray(X[0]), statistic, 50).replicates
    np.testing.assert_allclose(after, 3 * before + 1)


@pytest.mark.slow
@both
@pytest.mark.parametrize("statistic", [np.mean, np.median, weighted_mean])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_new_data_of_the_same_shape_compiles_nothing(resample, statistic, convert):
    first, second = (convert(x) for x in np.random.default_rng(1).normal(size=(2, 47)))
    jax.clear_caches()
    with compilations() as compiled:
        resample(0, first, statistic, 101).interval()
    assert compiled
    with compilations() as compiled:
        resample(1, second, statistic, 101).interval()
    assert not compiled


def test_a_partial_passes_its_arrays_as_data():
    def scaled(scale, x):
        return scale * x.mean()

    one, two = (jax.tree_util.Partial(scaled, np.array(scale)) for scale in (1.0, 2.0))
    x = np.asarray(X[0])
    expected = 2 * jb.bootstrap(0, x, one, 50).replicates
    with compilations() as compiled:
        np.testing.assert_allclose(jb.bootstrap(0, x, two, 50).replicates, expected)
    assert not compiled


@both
@pytest.mark.parametrize("statistic", [np.mean, np.median])
@pytest.mark.slow
def test_bad_values_under_jit_give_nan_throughout(resample, statistic):
    for bad in jnp.nan, jnp.inf:
        result = jax.jit(lambda x: resample(0, x, statistic, 50))(X[0].at[3].set(bad))
        assert jnp.isnan(result.replicates).all()
        assert jnp.isnan(
            jnp.array([result.estimate, result.standard_error, *result.interval()])
        ).all()
        assert result.num_undefined == 50


@both
@pytest.mark.parametrize("statistic", [np.var, lambda x, weights: weights @ (x @ x[:3])])
def test_no_product_is_left_at_tf32_on_a_gpu(resample, statistic):
    assert_no_tf32(cuda_text(lambda key, x: resample(key, x, statistic).replicates, KEYS[0], X.T))


@both
@pytest.mark.slow
def test_neither_a_run_nor_its_gradient_holds_the_matrix(resample):
    def error(x):
        return resample(0, x, num_resamples=10_000).standard_error

    for function in error, jax.grad(error):
        compiled = jax.jit(function).lower(jnp.zeros(1_000_000)).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2**26


def test_a_closed_over_numpy_array_serves_both_precisions():
    x, used_first, used_later = np.asarray(X[0]), np.linspace(1, 2, 50), np.linspace(1, 2, 50)
    own_jit = jax.jit(lambda scale: scale * used_first)
    own_jit(1.0)
    for factors in used_first, used_later:
        result = jb.bootstrap(0, x, lambda x, factors=factors: jnp.mean(x * factors), 10)
        np.testing.assert_allclose(result.estimate, np.mean(x * factors), 1e-6)
    np.testing.assert_allclose(jax.jit(lambda scale: scale * used_later)(1.0), own_jit(1.0))


@pytest.mark.slow
def test_bca_of_clusters_under_jit_and_of_a_float32_median():
    def interval(x):
        return jb.bootstrap(0, x, num_resamples=500, clusters=np.arange(50) // 3).interval()

    np.testing.assert_allclose(jax.jit(interval)(X[0]), interval(X[0]), 1e-4)
    x = np.random.default_rng(1).normal(size=50)
    narrow = jb.bootstrap(0, x, np.median, dtype=np.float32)
    np.testing.assert_allclose(narrow.interval(), jb.bootstrap(0, x, np.median).interval(), 1e-5)


LABELS = np.random.default_rng(5).permutation(np.arange(50) % 13) * 7


@pytest.mark.slow
@pytest.mark.parametrize("resample", [jb.bootstrap, jb.bayesian_bootstrap])
@pytest.mark.parametrize(
    "design",
    [
        {"strata": LABELS % 2 == 0},
        {"clusters": LABELS},
        {"clusters": LABELS, "strata": LABELS % 2},
    ],
    ids=",".join,
)
def test_traced_labels_give_the_result_of_concrete_ones(resample, design):
    def run(x, design):
        result = resample(0, x, num_resamples=300, **design)
        return result.replicates, *result.interval()

    x = np.random.default_rng(6).lognormal(size=50)
    for traced, eager in zip(jax.jit(run)(x, design), run(x, design), strict=True):
        np.testing.assert_allclose(traced, eager, 1e-4)


@pytest.mark.slow
def test_traced_labels_that_could_not_be_refused_give_nan():
    @jax.jit
    def error(clusters, strata):
        x = np.arange(50.0)
        return jb.bootstrap(0, x, num_resamples=9, clusters=clusters, strata=strata).standard_error

    labels, one = LABELS.astype(float), np.zeros(50)
    assert error(labels, one) > 0
    assert np.isnan(error(2e9 + 10 * labels, one))
    for bad in (one, one), (labels, np.arange(50.0) % 2), (np.append(labels[1:], np.nan), one):
        assert np.isnan(error(*bad))


@pytest.mark.slow
def test_clusters_that_traced_frequencies_leave_empty_are_no_units():
    x, clusters = np.random.default_rng(7).normal(size=60), np.arange(60) // 3

    def run(counts):
        result = jb.bootstrap(0, x, clusters=clusters, frequencies=counts)
        return result.replicates, result.num_undefined

    counts = (clusters < 6) * 2
    for traced, eager in zip(jax.jit(run)(counts), run(counts), strict=True):
        np.testing.assert_allclose(traced, eager, atol=1e-5)


def test_jit_cannot_mistake_one_scheme_for_another():
    classical, bayesian = (
        jax.tree.structure(resample(0, X[0], num_resamples=300)._samples[0].design)
        for resample in (jb.bootstrap, jb.bayesian_bootstrap)
    )
    assert classical != bayesian
