"""The laws of the segments' draws and of the Poisson counts, against enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import assert_frequencies, assert_law

from jaxboot._core.execution.hardware import CPU, GPU, formulated_for
from jaxboot.random import Noise, stream_of
from jaxboot.weights import Counts, LongMultinomial, Multinomial, segments_for

FREQUENCIES = np.array([2, 40, 1, 0, 33])  # two heavy units, and three light observations


def noise(count):
    return Noise(stream_of(0), jnp.arange(count, dtype=jnp.uint32), first=True)


def weights_of(scheme, count):
    return np.asarray(jax.jit(lambda s: s.weights(noise(count), jnp.float32))(scheme))


def bytes_of(scheme, count):
    def draw(counts):
        words, slots = counts.words(noise(count)), counts.slots
        return (words[slots >> 2] >> 8 * (slots[:, None] & 3) & 255).T

    return np.asarray(jax.jit(draw)(Counts.of(scheme)))


def assert_multinomial(counts, trials, mixture):
    """Every way to share the trials has the mean of its chances under these masses."""
    cells = counts.shape[1]
    firsts = np.array([*itertools.product(range(trials + 1), repeat=cells - 1)])
    tables = np.column_stack([firsts, trials - firsts.sum(1)])
    tables = tables[tables[:, -1] >= 0]
    chances = sum(stats.multinomial(trials, m / m.sum()).pmf(tables) for m in mixture)
    codes = [x @ (trials + 1) ** np.arange(cells)[::-1] for x in (tables, counts)]
    assert (counts.sum(1) == trials).all()
    assert_frequencies(np.bincount(np.searchsorted(*codes), minlength=len(tables)), chances)


def less_each_observation(masses):
    return masses - np.eye(len(masses), dtype=int).repeat(masses, 0)


@pytest.mark.parametrize("leaves_one_out", [False, True])
def test_heavy_and_light_units_share_a_multinomial_in_each_segment(leaves_one_out):
    frequencies, strata = np.append(FREQUENCIES, [1, 1, 2]), np.repeat([0, 1], [5, 3])
    scheme = segments_for(8, False, strata, frequencies, leaves_one_out)
    assert scheme.heavy.units.tolist() == [1, 4]
    counts = weights_of(scheme, 200_000)
    assert not counts[:, 3].any()
    for units in [0, 1, 2, 4], [5, 6, 7]:
        masses = frequencies[units]
        mixture = less_each_observation(masses) if leaves_one_out else [masses]
        assert_multinomial(counts[:, units], masses.sum(), mixture)
    assert abs(np.corrcoef(counts[:, 0], counts[:, 5])[0, 1]) < 0.01


def test_heavy_and_light_units_share_a_dirichlet():
    shares = weights_of(segments_for(5, True, None, FREQUENCIES), 100_000) / 76
    assert not shares[:, 3].any()
    for units in [0], [1], [2], [4], [0, 4], [0, 2]:
        mass = FREQUENCIES[units].sum()
        assert_law(shares[:, units].sum(1), stats.beta(mass, 76 - mass))


@pytest.mark.parametrize("bayesian", [False, True])
@pytest.mark.parametrize("num_terms", [1, 3])
def test_every_form_of_the_sums_draws_the_same_weights(bayesian, num_terms):
    rng = np.random.default_rng(0)
    frequencies = rng.choice([0, 1, 3, 50], 300, p=[0.1, 0.6, 0.27, 0.03])
    strata = np.append(rng.integers(4, size=297), [4, 5, 5])
    scheme = segments_for(300, bayesian, strata, frequencies, True)
    terms = rng.normal(size=(300, num_terms)).astype(np.float32)
    expected = weights_of(scheme, 64) @ terms
    in_turn = scheme._padded_for_sums(num_terms, 64, CPU)
    for own, hardware in (scheme, GPU), (in_turn, CPU):
        table = np.pad(terms, ((0, own.size - 300), (0, 0)), constant_values=np.nan)
        with formulated_for(hardware):
            sums, totals = jax.jit(lambda s, t, h=hardware: s.sums(noise(64), t, h))(own, table)
        np.testing.assert_allclose(sums, expected, atol=2e-3)
        assert (np.asarray(totals) == frequencies.sum()).all()


@pytest.mark.parametrize("size", [5, 120])
def test_poisson_counts_with_their_top_up_are_multinomial(size):
    counts = bytes_of(Multinomial(size=size)._padded(128, CPU), 100_000)
    assert not counts[:, size:].any()
    parts = np.add.reduceat(counts[:, :size], [0, 1, size // 2], axis=1)
    assert_multinomial(parts, size, [np.diff([0, 1, size // 2, size])])


def test_poisson_counts_keep_to_their_strata_and_leave_one_out():
    strata = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [90, 3, 1]))
    counts = bytes_of(segments_for(94, False, strata, None, True)._padded(128, CPU), 100_000)
    assert not counts[:, 94:].any()
    large, small, lone = (counts[:, :94][:, strata == i] for i in range(3))
    parts = np.add.reduceat(large, [0, 2, 40], axis=1)
    assert_multinomial(parts, 90, less_each_observation(np.array([2, 38, 50])))
    assert_multinomial(small, 3, less_each_observation(np.ones(3, int)))
    assert (lone == 1).all()


@pytest.mark.parametrize("hardware", [CPU, GPU])
def test_long_data_has_the_same_counts_in_its_sums_its_weights_and_its_bytes(hardware):
    scheme = LongMultinomial(size=70_001)
    counts = weights_of(scheme, 32)
    assert (counts.sum(1) == 70_001).all()
    assert np.array_equal(counts, bytes_of(scheme, 32))
    law = stats.binom(70_001, 1 / 70_001)
    assert_frequencies(np.bincount(counts.ravel(), minlength=20), law.pmf(np.arange(20)))
    terms = np.random.default_rng(0).integers(-3, 4, (70_001, 2)).astype(np.float32)
    with formulated_for(hardware):
        sums, _ = jax.jit(lambda t: scheme.sums(noise(32), t, hardware))(terms)
    assert np.array_equal(sums, counts @ terms)


@pytest.mark.parametrize("stratum_size", [2, 300, 4_000_000])
def test_the_top_up_has_room_for_all_that_millions_of_units_may_lack(stratum_size):
    counts = Counts.of(segments_for(4_000_000, False, np.arange(4_000_000) // stratum_size, None))
    quads = counts.top_ups.segments[counts.top_ups.first_quads < 10**6]
    lengths = counts.scheme.light.lengths
    assert (4 * np.bincount(quads) >= np.minimum(lengths, 12 * lengths**0.5)).all()
