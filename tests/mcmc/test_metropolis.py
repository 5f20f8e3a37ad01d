"""A warning is an error in these tests, so each run that passes also raised no false alarm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Z, assert_mean, assert_no_tf32, compilations, cuda_text

import jaxboot as jb

both = pytest.mark.parametrize("jumps", [True, pytest.param(False, marks=pytest.mark.slow)])


def gaussian(x, mean, precision):
    return -0.5 * (x - mean) @ precision @ (x - mean)


def normal(x, mean=0.0, sd=1.0):
    return -0.5 * jnp.sum(((x - mean) / sd) ** 2)


def assert_moments(draws, mean, covariance):
    """Chains are independent, so the spread of their averages is the Monte Carlo error."""
    errors = np.asarray(draws, float).reshape(*draws.shape[:2], -1) - mean
    assert_mean(errors.mean(1), 0)
    assert_mean(np.einsum("cni,cnj->cij", errors, errors) / errors.shape[1], covariance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"jumps": False}, {"covariance": 0.001, "num_warmup": 20_000, "thin": 20}],
)
def test_quadratic_regression_matches_the_closed_form_and_nuts(options):
    x = np.random.default_rng(0).uniform(0, 2, 10)
    powers, y = np.vander(x, 3), 2 * x**2 - 3 * x + 1
    covariance = np.linalg.inv(np.eye(3) + powers.T @ powers / 0.01)

    def log_density(theta, powers, y):
        return -0.5 * theta @ theta - 0.5 * jnp.sum((y - powers @ theta) ** 2) / 0.01

    chains = jb.metropolis(0, log_density, np.zeros(3), args=(powers, y), **options)
    assert_moments(chains.samples, covariance @ powers.T @ y / 0.01, covariance)
    assert jb.mcmc.check_against_nuts(1, chains).passed
    if "covariance" not in options:
        assert chains.acceptance_rate == pytest.approx(0.234 + 0.206 / 3, abs=0.02)


@both
def test_a_boundary_and_invalid_proposals(jumps):
    def exponential(x, above):
        return jnp.where(x < 0, -jnp.inf, jnp.where(x > above[0], above[1], -x))

    chains = jb.metropolis(0, exponential, 1, args=([np.inf, 0.0],), jumps=jumps)
    assert chains.samples.shape == (256, 1000)
    assert_moments(chains.samples, 1, 1)
    assert chains.num_invalid == 0
    for bad in np.nan, np.inf:
        chains = jb.metropolis(0, exponential, 1, args=([3.0, bad],), jumps=jumps)
        assert chains.num_invalid > 1000
        assert_mean(chains.samples.mean(1), 1 - 3 / np.expm1(3))


@pytest.mark.slow
def test_the_target_acceptance_covers_the_walk_alone():
    chains = jb.metropolis(0, normal, np.zeros(3), target_acceptance=0.5)
    assert chains.acceptance_rate == pytest.approx(0.5, abs=0.02)
    assert chains.jump_acceptance_rate > 0.8


def test_a_pytree_keeps_its_structure_and_jax_arrays_stay_so():
    def log_density(p):
        return normal(p["w"], 3.0) + normal(p["b"][0], sd=5.0)

    chains = jb.metropolis(0, log_density, {"w": jnp.zeros((2, 2)), "b": (0,)})
    assert isinstance(chains.samples["w"], jax.Array)
    assert chains.samples["w"].shape == (256, 1000, 2, 2)
    assert_moments(chains.samples["b"][0], 0, 25)
    summary = chains.summary()
    assert summary.labels[:2] == ["b.0", "w[0, 0]"]
    assert (np.abs(summary["mean"] - [0, 3, 3, 3, 3]) < Z * summary["mcse"]).all()
    assert str(summary).endswith("Converged.")


@both
@pytest.mark.parametrize(("num_chains", "size"), [(256, 2), (1, 2), (4, 10)])
@pytest.mark.slow
def test_scales_from_one_to_ten_million(jumps, num_chains, size):
    sd = np.geomspace(1, 1e7, size)
    chains = jb.metropolis(0, normal, np.zeros(size), (0.0, sd), num_chains, jumps=jumps)
    assert (np.abs(chains.samples.std((0, 1)) - sd) < Z * jb.mcmc.mcse(chains.samples, "sd")).all()
    # A well-tuned walk needs about 3.5 steps a dimension for each independent draw.
    assert jb.mcmc.ess(chains.samples).min() > chains.log_density.size / (7 * size)


@pytest.mark.parametrize(("offset", "mean", "sd"), [(-1e8, 0.0, 1.0), (0.0, 1e6, 0.01)])
@pytest.mark.slow
def test_a_target_that_float32_blurs(offset, mean, sd):
    def log_density(x):
        return offset + normal(x, mean, sd)

    assert_moments(jb.metropolis(0, log_density, jnp.zeros(())).samples, mean, sd**2)
    traced = jax.jit(lambda key: jb.metropolis(key, log_density, mean, num_samples=100))(0)
    assert not traced.converged
    assert "float64" in traced.verdict()


@pytest.mark.slow
def test_data_that_float32_blurs():
    y = 1e7 + np.random.default_rng(0).normal(0.2, 0.1, 50)
    # One array is an argument, and one is closed over.
    closed = y[25:].copy()
    chains = jb.metropolis(
        0, lambda x, y: normal(y - 1e7, x, 0.1) + normal(closed - x, 1e7, 0.1), 0.0, args=(y[:25],)
    )
    assert_moments(chains.samples, y.mean() - 1e7, 0.01 / 50)


@pytest.mark.slow
def test_a_density_that_insists_on_float32_is_told_to_use_float64():
    with pytest.raises(ValueError, match="Use float64"):
        jb.metropolis(0, lambda x: (normal(x) - 1e8).astype(jnp.float32), 0.0)


@pytest.mark.slow
@both
def test_thinning_and_resuming_are_exact(jumps):
    def run(**options):
        return jb.metropolis(0, normal, args=(1.0, np.array([1.0, 3.0])), jumps=jumps, **options)

    whole = run(initial=np.zeros(2), num_samples=603)
    thinned = run(initial=np.zeros(2), num_samples=201, thin=3)
    np.testing.assert_array_equal(thinned.samples, whole.samples[:, 2::3])
    assert thinned.acceptance_rate == whole.acceptance_rate
    first = run(initial=np.zeros(2), num_samples=201)
    second = run(resume=first, num_samples=201)
    third = jb.metropolis(None, normal, resume=second, num_samples=201)
    joined = np.concatenate([first.samples, second.samples, third.samples], axis=1)
    np.testing.assert_array_equal(joined, whole.samples)
    with pytest.raises(ValueError, match=r"leave out .*jumps"):
        jb.metropolis(0, normal, resume=first, jumps=not jumps)


def test_new_data_compiles_nothing_and_changes_the_answer():
    jb.metropolis(0, normal, np.zeros(2), args=(1, np.ones(2)))
    with compilations() as compiled:
        chains = jb.metropolis(1, normal, np.zeros(2), args=(5, np.array([2.0, 3.0])))
    assert not compiled
    assert_moments(chains.samples, 5, np.diag([4, 9]))


@pytest.mark.slow
def test_vmap_over_data_sets_under_jit():
    def run(key, mean):
        return jb.metropolis(key, gaussian, jnp.zeros(2), (mean, jnp.eye(2)), 64, 500)

    keys, means = (
        jax.random.split(jax.random.key(0), 3),
        jnp.array([[0, 1], [50, -9], [jnp.nan, 0]]),
    )
    with jax.numpy_rank_promotion("raise"):
        batch = jax.jit(jax.vmap(run))(keys, means)
    np.testing.assert_array_equal(batch.converged, [True, True, False])
    assert_moments(batch.samples[1], np.array([50, -9]), np.eye(2))
    assert jnp.isnan(batch.samples[2]).all()
    assert jax.tree.map(lambda leaf: leaf[0], batch).verdict() == "Converged."

    text = cuda_text(run, keys[0], means[0])
    assert_no_tf32(text)
    assert "callback" not in text


@pytest.mark.parametrize(
    ("log_density", "options", "cause"),
    [
        (jnp.log, {"initial": 0.0}, "is -inf at the initial position"),
        (jnp.log, {"initial_per_chain": [1.0, -1.0]}, "nan at the initial position of chain 1"),
        (jnp.square, {"initial": np.zeros(3)}, r"shape \(3,\)"),
        (normal, {"initial": np.nan}, "NaN"),
        (normal, {}, "pass initial"),
        (normal, {"initial": 0.0, "args": np.ones(2)}, "must be a tuple"),
        (normal, {"initial": 0.0, "initial_per_chain": [0.0]}, "only one"),
        (normal, {"initial_per_chain": [0.0, 1.0], "num_chains": 3}, "leading axis"),
        (normal, {"initial": 0.0, "num_samples": 1e8}, "too large"),
        (normal, {"initial": 0.0, "num_warmup": 0}, "pass a covariance"),
        (normal, {"initial": 0.0, "target_acceptance": 23}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused_with_the_cause(log_density, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jb.metropolis(0, log_density, **options)


@pytest.mark.filterwarnings("ignore::jaxboot.ReliabilityWarning")
def test_a_first_run_compiles_its_kernels_and_no_single_operations():
    with compilations() as compiled:
        jb.metropolis(0, lambda p: -(p * p).sum(), np.zeros(7), num_chains=48, num_samples=20)
    assert len(compiled) <= 6
