"""Weights that depend on a unit's id alone, so that no table of them need be kept.

A weight is a hash of the key, the number of the resample and the 64-bit id, turned into an Exp(1)
or a Poisson(1) draw. The weights are independent, and are not normalised.

They serve an ``Accumulator``, which bootstraps data that comes a batch at a time: all rows with one
id get one weight, whenever they arrive. A ``stream`` is the four 32-bit words that key the hash,
and an ``Address`` is what it hashes.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.wide import as_words, integers_as_words
from jaxboot._core.inputs.labels import check_one_spelling, id_codes, read_labels
from jaxboot._core.inputs.options import check_flag, check_size, whole_number
from jaxboot._core.types import AnyArray, Data, default_float, is_traced
from jaxboot.random import Address, Key, Purpose, stream_of, to_exponential, to_poisson


@entry_point
def for_ids(key: Key, ids: Data, num_resamples: int, bayesian: bool = True) -> Array:
    """Draw a weight for each id in each resample, the same in any batch, epoch or shard.

    Train each member of an ensemble on its own row of them, and the members are a bootstrap
    (Oza and Russell, 2001). They are the weights of an ``Accumulator`` with this key and these ids.

    Args:
        ids: Integers of up to 64 bits, or strings. Traced ones must be integers.
        bayesian: Draw from Exp(1), or if false from Poisson(1). Both have mean and variance 1.

    Returns:
        Floats of shape ``(num_resamples, len(ids))``.

    >>> weights = jb.weights.for_ids(0, ["ann", "bo", "ann"], 5)
    >>> weights.shape, bool((weights[:, 0] == weights[:, 2]).all())
    ((5, 3), True)
    """
    check_flag("bayesian", bayesian)
    if isinstance(ids, str) or not (isinstance(ids, list | tuple) or np.ndim(ids)):
        raise TypeError(f"ids must hold an id for each example, but is the single value {ids!r}.")
    count = whole_number("num_resamples", num_resamples)
    check_size("The matrix of weights", count * len(ids), 2**32, "Take the ids a batch at a time.")
    words, spellings = words_of_ids(read_labels("ids", ids, len(ids)))
    check_one_spelling("ids", spellings)
    return _for_ids(stream_of(key), words, count, bool(bayesian), default_float())


@kernel("count", "bayesian", "dtype")
def _for_ids(
    stream: AnyArray, words: AnyArray, count: int, bayesian: bool, dtype: np.dtype
) -> Array:
    """Draw the matrix of shape (count, ids) that ``for_ids`` returns, as one compiled program."""
    return weights_of_ids(stream, lax.iota(jnp.uint32, count), words, bayesian).astype(dtype)


def words_of_ids(ids: AnyArray) -> tuple[AnyArray, frozenset[str]]:
    """Return the ids as low and high 32-bit words, of shape (ids, 2), and their spellings.

    The spellings tell whether ids came as numbers or as numerals in strings, so that a caller can
    refuse a mixture of the two. The hash takes 32-bit words, and outside x64 mode JAX could not
    hold a 64-bit id in any other form.
    """
    if not is_traced(ids):
        # Each id, a number or a string, becomes a 64-bit code that depends on it alone.
        codes, spellings = id_codes(np.asanyarray(ids))
        return as_words(codes, np.uint64), spellings
    if ids.dtype.kind not in "iu":
        raise TypeError(
            f"Traced ids must be integers, not {ids.dtype}, which may have merged some."
        )
    return integers_as_words(ids), frozenset({"number"})


def law_of_a_weight(bayesian: bool) -> Callable[[Array], Array]:
    """Return what turns a random word into a weight that is independent of all others.

    That is Exp(1) for the Bayesian bootstrap, and Poisson(1) for the classical one. An
    ``Accumulator`` needs such weights, since it does not know how many rows are to come.
    """
    return to_exponential if bayesian else to_poisson


def weights_of_ids(stream: AnyArray, resamples: Array, words: AnyArray, bayesian: bool) -> Array:
    """Draw weights of shape (resamples, ids), for ids in the form that ``words_of_ids`` gives.

    ``resamples`` holds the resamples' numbers. Both ``for_ids`` and an ``Accumulator`` draw through
    this, so that their weights agree.
    """
    low, high = jnp.asarray(words).T
    address = Address(stream, resamples[:, None], low)
    # The id's low half is the column, and its high half takes a further word of the hash's counter.
    random_word = address.words(Purpose.IDENTITY, high)[0]
    return law_of_a_weight(bayesian)(random_word)
