"""Which outputs of a function rest on one input alone, found from a few of its values.

Each input takes a low or a high value, by one bit of its number. An output that rests on one input
then takes one of two values, and the pattern of those spells that input's number.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.types import AnyArray, namespace


class Dependence(NamedTuple):
    """Each array has an entry for each output."""

    is_single: AnyArray  # whether it rests on at most one input
    is_constant: AnyArray
    source: AnyArray  # which, if it is one


def probes(low: AnyArray, high: AnyArray) -> AnyArray:
    """Return the points to try, along a new first axis: all low, all high, and mixtures."""
    size = low.shape[-1]
    bits = np.arange(size) >> np.arange((size - 1).bit_length())[:, None] & 1
    is_high = np.vstack([np.zeros(size), np.ones(size), bits, 1 - bits]).astype(bool)
    return namespace(low, high).where(is_high[:, None], high[None], low[None])


def dependence(values: AnyArray, num_inputs: int) -> Dependence:
    """Read it from the function's values at the ``probes``."""
    xp = namespace(values)
    at_low, at_high, (with_bit, without_bit) = values[:1], values[1:2], xp.split(values[2:], 2)
    finite = xp.where(xp.isfinite(values), values, 0)
    rounding = 8 * xp.finfo(values.dtype).eps * abs(finite).max(0, keepdims=True)

    def same(a: AnyArray, b: AnyArray) -> AnyArray:
        return (a == b) | (abs(a - b) <= rounding) | (xp.isnan(a) & xp.isnan(b))

    is_set = same(with_bit, at_high) & same(without_bit, at_low)
    is_clear = same(with_bit, at_low) & same(without_bit, at_high)
    powers = 2 ** np.arange(len(with_bit), dtype=np.int32)[:, None, None]
    source = ((is_set & ~is_clear) * powers).sum(0)
    is_single = (is_set | is_clear).all(0) & (source < num_inputs)
    is_constant = is_single & same(at_low, at_high)[0] & (num_inputs > 1)
    return Dependence(is_single, is_constant, xp.where(is_single, source, 0))
