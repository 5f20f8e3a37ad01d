import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import Z, assert_law, assert_mean

import jaxboot as jb


def many_steps(kernel, log_density, position, chains=20_000, steps=1):
    def chain(key):
        def step(state, key):
            return kernel.step(key, state, log_density)

        return jax.lax.scan(step, kernel.init(position, log_density), jax.random.split(key, steps))

    return jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), chains))


@pytest.mark.parametrize(
    ("covariance", "expected"),
    [(4.0, 4 * np.eye(2)), ([1, 9], np.diag([1, 9])), ([[1, 1], [1, 4]], [[1, 1], [1, 4]])],
)
def test_steps_have_the_given_covariance(covariance, expected):
    state, _ = many_steps(jb.mcmc.RandomWalk(covariance), lambda p: 0.0, {"a": 0, "b": 0})
    moves = np.column_stack([state.position["a"], state.position["b"]])
    assert_mean(moves[:, :, None] * moves[:, None, :], expected)


def test_a_rejection_repeats_the_point_so_that_the_law_is_right():
    def log_density(x):
        return jnp.where(x > 0, -x, -jnp.inf)

    state, info = many_steps(jb.mcmc.RandomWalk(4.0), log_density, 1, steps=200)
    assert_law(state.position, stats.expon)
    assert not info.invalid.any()


def test_the_acceptance_rate_on_a_normal_matches_the_closed_form():
    _, info = many_steps(jb.mcmc.RandomWalk(2.4**2), lambda x: -x * x / 2, 0.0, steps=100)
    rate = 2 / np.pi * np.arctan(2 / 2.4)
    assert abs(info.accepted[:, -1].mean() - rate) < Z * 0.5 / np.sqrt(20_000)


@pytest.mark.parametrize("bad", [-1.0, [1, 2, 3], [[1, 2], [2, 1]], [[1, 0], [0.5, 1]]])
def test_a_bad_covariance_is_refused(bad):
    kernel = jb.mcmc.RandomWalk(bad)
    with pytest.raises(ValueError, match="covariance"):
        kernel.step(0, kernel.init(np.zeros(2), jnp.sum), jnp.sum)
