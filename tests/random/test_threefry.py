import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Z

import jaxboot as jb
from jaxboot.random import stream_of, substream
from jaxboot.random._words import to_exponential, to_index, to_normal, to_uniform

PI = "243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0 082efa98 ec4e6c89"
ZEROS, ONES = ("0 0 0 0",) * 2, ("ffffffff " * 4,) * 2


def words(text):
    return np.array([int(word, 16) for word in text.split()], np.uint32)


# Random123's known answers. Its 13-round ones pass through all of the 12 rounds in use.
@pytest.mark.parametrize(
    ("rounds", "inputs", "answer"),
    [
        (13, ZEROS, "531c7e4f 39491ee5 2c855a92 3d6abf9a"),
        (13, ONES, "c4189358 1c9cc83a d5881c67 6a0a89e0"),
        (13, PI, "4aa71d8f 734738c2 431fc6a8 ae6debf1"),
        (20, ZEROS, "9c6ca96a e17eae66 fc10ecd4 5256a7d8"),
        (20, ONES, "2a881696 57012287 f6c7446e a16a6732"),
        (20, PI, "59cd1dbb b8879579 86b5d00c ac8b6d84"),
    ],
)
def test_known_answers(rounds, inputs, answer):
    counter, key = map(words, inputs)
    np.testing.assert_array_equal(jb.random.threefry4x32(key, counter, rounds), words(answer))


def test_exponential_is_the_logarithm_over_the_whole_range():
    sweep = np.concatenate([np.arange(0, 2**32, 4099), np.geomspace(1, 2**32 - 1, 10_000)])
    sweep = sweep.astype(np.uint32)
    exact = -np.log(((sweep >> 1) | 1) / 2**31)
    np.testing.assert_allclose(to_exponential(jnp.asarray(sweep)), exact, rtol=5e-7, atol=7e-8)


def test_extreme_words_stay_inside_the_support():
    ends = jnp.array([0, 1, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1], jnp.uint32)
    assert ((to_uniform(ends) > 0) & (to_uniform(ends) < 1)).all()
    assert ((to_exponential(ends) > 0) & (to_exponential(ends) < 22)).all()
    assert 6.5 < jnp.abs(to_normal(ends[:, None], ends[None])).max() < 6.6


def test_indices_below_a_large_bound_are_even():
    bound = 3 * 2**29  # one word alone gives the residues modulo 3 odds of 3 : 3 : 2
    word, spare = jax.random.bits(jax.random.key(0), (2, 300_000))
    shares = np.bincount(np.asarray(to_index(word, spare, bound, bound)) % 3) / len(word)
    np.testing.assert_allclose(shares, 1 / 3, atol=Z * np.sqrt(2 / 9 / len(word)))


def test_every_form_of_one_key_gives_the_same_draws():
    expected = jb.random.uniform(jax.random.key(7), 8)
    for key in 7, np.int64(7), jax.random.PRNGKey(7), np.asarray(jax.random.PRNGKey(7)):
        np.testing.assert_array_equal(jb.random.uniform(key, 8), expected)
    np.testing.assert_array_equal(jax.jit(lambda seed: jb.random.uniform(seed, 8))(7), expected)


def test_different_keys_share_no_draws():
    keys = [0, 1, 5, 2**32 + 5, -1, *jax.random.split(jax.random.key(0, impl="rbg"))]
    draws = np.concatenate([jb.random.uniform(key, 16) for key in keys])
    assert len(np.unique(draws)) == len(draws)


@pytest.mark.parametrize("key", [1.5, None, [1.0, 2.0], np.ones(3), 2**64])
def test_what_is_not_a_key_is_refused(key):
    with pytest.raises((TypeError, ValueError), match="key"):
        jb.random.uniform(key)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_a_stream_made_on_the_host_is_the_one_made_under_jit(impl):
    for seed in np.random.default_rng(0).integers(2**31, size=5).tolist():
        key = jax.random.key(seed, impl=impl)
        stream = stream_of(key)
        assert isinstance(stream, np.ndarray)
        np.testing.assert_array_equal(stream, jax.jit(stream_of)(key))
        np.testing.assert_array_equal(substream(stream, seed), jax.jit(substream)(stream, seed))
