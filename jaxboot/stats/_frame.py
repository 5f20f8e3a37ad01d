"""The scale on which a statistic is computed, so that float32 has only variation to resolve."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboot._core.types import AnyArray, Numbers, PyTree, Shape, as_float, float_type, namespace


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
        """Its ``inputs`` are a centre and a scale for each array, which a ``Moment`` takes out."""
        return cls(inputs=tuple(map(centre_and_scale, aligned(*data))))


def power_of_two(size: AnyArray) -> AnyArray:
    """Dividing by a power of two rounds nothing, so sums of small integers stay exact."""
    xp = namespace(size)
    return xp.ldexp(xp.full_like(size, 0.5), xp.frexp(size)[1])


def extremes(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    lows, highs = x, x
    if isinstance(x, np.ndarray) and x.ndim == 2 and len(x) > 2**12 and x.flags.c_contiguous:
        # NumPy reduces a narrow table a row at a time, so 64 rows are first laid side by side.
        whole = len(x) - len(x) % 64
        wide = x[:whole].reshape(-1, 64, x.shape[1])
        lows, highs = (np.vstack([ends, x[whole:]]) for ends in (wide.min(0), wide.max(0)))
    return lows.min(0).astype(float_type(x)), highs.max(0).astype(float_type(x))


def _some_sorted_rows(x: AnyArray) -> AnyArray:
    return namespace(x).sort(as_float(x[:: len(x) // 32 | 1]), axis=0)


def centre_and_scale(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """A typical value of each column, and the size of the largest departure from it.

    The centre is the median of a few rows. A mean would follow an outlier, and cost the other
    values their digits.
    """
    rows, (low, high) = _some_sorted_rows(x), extremes(x)
    centre = rows[len(rows) // 2]
    return centre, power_of_two(namespace(x).maximum(high - centre, centre - low))


def fences(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Past these a value is thousands of times the rest, and needs a scale of its own."""
    rows = _some_sorted_rows(x)
    outer = min(1 + len(rows) // 8, len(rows) - 1)
    low, high = rows[outer], rows[-1 - outer]
    reach = namespace(x).where(high > low, 300 * len(x) ** 0.5 * (high - low), np.inf)
    return low - reach, high + reach


def aligned(*arrays: AnyArray) -> list[AnyArray]:
    """Let one column pair with each of many."""
    rank = max(array.ndim for array in arrays)
    return [array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in arrays]


def metric_shape(arrays: Sequence[AnyArray]) -> Shape:
    rank = max(array.ndim for array in arrays)
    return np.broadcast_shapes(*(x.shape[1:] + (1,) * (rank - x.ndim) for x in arrays))
