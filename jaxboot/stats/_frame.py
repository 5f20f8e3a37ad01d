"""The origin and scale on which a statistic is computed, so that float32 keeps its digits.

Resamples are computed in float32 where possible. Data such as 1e9 + noise would lose its variation
there, so it is first centred and scaled in float64, and the result is mapped back. A *frame*
records that change of coordinates, and has nothing to do with a data frame.

Arrays have their rows on the first axis. The other axes are columns, each of which is a *metric*.
The *kernel* is the compiled code that computes the statistic on the resamples.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboot._core.types import AnyArray, Numbers, PyTree, Shape, as_float, float_type, namespace

_SAMPLED_ROWS = 32  # about how many rows are sorted to find typical values
# NumPy reduces a narrow table a row at a time, so a long one has this many rows laid side by side.
_ROWS_SIDE_BY_SIDE = 64
_LONG_TABLE = 2**12
# An outlier lies beyond the bulk of the data by this many times its width, times sqrt(rows).
_FENCE_WIDTHS = 300


class Frame(NamedTuple):
    """A statistic is ``origin + scale * value``, where the kernel computes ``value``.

    The frame stays in float64 on the host. Any frame must give the same statistic.
    """

    origin: Numbers = 0.0
    scale: Numbers = 1.0
    inputs: PyTree = ()  # what standardises the data
    constants: PyTree = ()  # what the kernel needs besides the data

    @classmethod
    def standardising(cls, *data: AnyArray) -> "Frame":
        """Return a frame whose ``inputs`` are a (centre, scale) pair for each array.

        A ``Moment``, or function of weighted means, takes those out of the data before it averages.
        The result is not mapped back, so this suits a statistic such as a correlation, which they
        do not change.
        """
        return cls(inputs=tuple(map(centre_and_scale, broadcastable(*data))))


def power_of_two(size: AnyArray) -> AnyArray:
    """Return the greatest power of two that is at most ``size``, or 1/2 for a size of 0.

    Dividing by a power of two rounds nothing, so sums of small integers stay exact.
    """
    if namespace(size) is np:
        return np.ldexp(np.full_like(size, 0.5), np.frexp(size)[1])
    # From JAX 0.12, frexp is expanded only once a scope of x64 mode has ended, and then loses its
    # 64 bits. Clearing the bits of the significand gives the same.
    bits = size.view(f"i{size.dtype.itemsize}")
    significand = np.finfo(size.dtype).nmant
    power = abs((bits >> significand << significand).view(size.dtype))
    return namespace(size).where((power > 0) & (power < np.inf), power, 0.5)


def extremes(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the minimum and the maximum of each column, as floats.

    Scales, ranges and the check for outliers all start from these.
    """
    lows = highs = x
    if isinstance(x, np.ndarray) and x.ndim == 2 and len(x) > _LONG_TABLE and x.flags.c_contiguous:
        num_folded = len(x) - len(x) % _ROWS_SIDE_BY_SIDE
        wide = x[:num_folded].reshape(-1, _ROWS_SIDE_BY_SIDE, x.shape[1])
        lows = np.vstack([wide.min(0), x[num_folded:]])
        highs = np.vstack([wide.max(0), x[num_folded:]])
    return lows.min(0).astype(float_type(x)), highs.max(0).astype(float_type(x))


def _some_sorted_rows(x: AnyArray) -> AnyArray:
    """Take a few evenly spaced rows, as floats, and sort each column of them.

    Their median and their range are typical of the data, and cost far less than a full sort.
    """
    # An even stride would see only one kind of row in data that alternates between two.
    odd_stride = (len(x) // _SAMPLED_ROWS) | 1
    return namespace(x).sort(as_float(x[::odd_stride]), axis=0)


def centre_and_scale(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return a typical value of each column, and a power of two near the largest departure from it.

    The centre is the median of a few rows. A mean would follow an outlier, and cost the other
    values their digits. Most statistics take these two out of the data to make their frame.
    """
    rows = _some_sorted_rows(x)
    low, high = extremes(x)
    centre = rows[len(rows) // 2]
    return centre, power_of_two(namespace(x).maximum(high - centre, centre - low))


def outlier_fences(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return a lower and an upper limit for each column, past which a value is an extreme outlier.

    Such a value is thousands of times the rest, so that no one scale serves both in float32. The
    *bulk* is the range of a few rows, less about an eighth at either end. If it has no width, there
    are no limits. A bootstrap of data that passes them runs in float64.
    """
    rows = _some_sorted_rows(x)
    num_trimmed = min(1 + len(rows) // 8, len(rows) - 1)
    low, high = rows[num_trimmed], rows[-1 - num_trimmed]
    reach = namespace(x).where(high > low, _FENCE_WIDTHS * len(x) ** 0.5 * (high - low), np.inf)
    return low - reach, high + reach


def broadcastable(*arrays: AnyArray) -> list[AnyArray]:
    """Append axes of length 1 until all have one rank, so that one column broadcasts with many.

    So a paired statistic can take ``x`` of shape (rows, metrics) with ``y`` of shape (rows,).
    """
    rank = max(array.ndim for array in arrays)
    return [array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in arrays]


def metric_shape(arrays: Sequence[AnyArray]) -> Shape:
    """Return the shape of one row of the arrays, once they are ``broadcastable`` and broadcast.

    That is the shape of whatever the bootstrap keeps for each metric, such as its count of missing
    values.
    """
    rank = max(array.ndim for array in arrays)
    return np.broadcast_shapes(*(x.shape[1:] + (1,) * (rank - x.ndim) for x in arrays))
