import math

import jax
import numpy as np
import pytest
from arch.bootstrap import optimal_block_length
from scipy.signal import lfilter

import jaxboot as jb


def series(size, correlation):
    return lfilter([1], [1, -correlation], np.random.default_rng(size).normal(size=(size, 3)), 0)


@pytest.mark.parametrize("size", [30, 200, 5000])
@pytest.mark.parametrize("correlation", [-0.5, 0, 0.6, 0.98])
def test_block_lengths_match_archs(size, correlation):
    x = series(size, correlation)
    for kind, expected in optimal_block_length(x).items():
        np.testing.assert_allclose(jb.weights.block_length(x, kind), expected, 1e-8)


def test_auto_takes_the_longest_of_the_columns():
    x = series(300, 0.6)
    length = math.ceil(optimal_block_length(x).circular.max())
    result = jb.bootstrap(0, x, blocks="auto")
    np.testing.assert_array_equal(result.replicates, jb.bootstrap(0, x, blocks=length).replicates)
    assert f"blocks of {length}," in repr(result)
    with pytest.raises(TypeError, match="block_length"):
        jax.jit(lambda x: jb.bootstrap(0, x, blocks="auto"))(x)
