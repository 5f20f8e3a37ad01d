"""Find which outputs of a function rest on one input alone, from a few of its values.

This is binary group testing. For each bit of the inputs' numbers, one probe sets the inputs that
have that bit to a high value and the rest to a low one, and another probe does the reverse. An
output that rests on one input then takes one of only two values, and their pattern spells that
input's number. So n inputs need about 2 log2(n) probes.

The function is applied to each group of a result's ``by=`` apart, so arrays have an axis of groups.

``Result.map`` needs to know this of a user's function. An output that rests on one input can take
over that input's name and its draws, which are its replicates as corrected for a small sample. Any
other must be corrected afresh.
"""

from typing import NamedTuple

import numpy as np

from jaxboot._core.types import AnyArray, namespace

# Two values count as equal within this many machine epsilons of the output's largest value.
_EPSILONS_OF_ROUNDING = 8


class Dependence(NamedTuple):
    """What each output rests on. Each array has the axes (group, output)."""

    is_single: AnyArray  # whether it rests on at most one input
    is_constant: AnyArray  # whether it rests on none; never so if there is only one input
    source: AnyArray  # the number of that input, or 0 if it is not a single one


def probes(low: AnyArray, high: AnyArray) -> AnyArray:
    """Return the points to try, as (probe, group, input), from two values for each input.

    They are: all low; all high; for each bit, high where an input's number has that bit; and for
    each bit, high where it has not.
    """
    size = low.shape[-1]
    num_bits = (size - 1).bit_length()
    bits = (np.arange(size) >> np.arange(num_bits)[:, None]) & 1
    is_high = np.vstack([np.zeros(size), np.ones(size), bits, 1 - bits]).astype(bool)
    return namespace(low, high).where(is_high[:, None], high[None], low[None])


def dependence(values: AnyArray, num_inputs: int) -> Dependence:
    """Tell which input each output rests on, from the function's ``values`` at the ``probes``.

    The values have the axes (probe, group, output).
    """
    xp = namespace(values)
    at_low, at_high = values[:1], values[1:2]
    with_bit, without_bit = xp.split(values[2:], 2)
    finite = xp.where(xp.isfinite(values), values, 0)
    largest = abs(finite).max(0, keepdims=True)
    rounding = _EPSILONS_OF_ROUNDING * xp.finfo(values.dtype).eps * largest

    def same(a: AnyArray, b: AnyArray) -> AnyArray:
        """Tell where two values are equal but for rounding, or are both NaN."""
        return (a == b) | (abs(a - b) <= rounding) | (xp.isnan(a) & xp.isnan(b))

    # For each bit, whether the output acts as if it followed one input with that bit set, or clear.
    # A constant output does both, and one that rests on several inputs does neither for some bit.
    is_set = same(with_bit, at_high) & same(without_bit, at_low)
    is_clear = same(with_bit, at_low) & same(without_bit, at_high)
    powers = 2 ** np.arange(len(with_bit), dtype=np.int32)[:, None, None]
    source = ((is_set & ~is_clear) * powers).sum(0)
    is_single = (is_set | is_clear).all(0) & (source < num_inputs)
    is_constant = is_single & same(at_low, at_high)[0] & (num_inputs > 1)
    return Dependence(is_single, is_constant, xp.where(is_single, source, 0))
