"""Means, spreads, associations and ratios."""

from typing import Self

import numpy as np
from jax import Array

from jaxboot._core.types import AnyArray, Flag, Numbers, PyTree, as_float, namespace
from jaxboot.stats._base import Switches, are_binary, range_of_values
from jaxboot.stats._frame import Frame, aligned, centre_and_scale, extremes, power_of_two
from jaxboot.stats._moment import Moment


def _variance(mean: Array, mean_square: Array) -> Array:
    """Exactly 0 where all that is left is rounding, as when a resample repeats one row."""
    xp, variance = namespace(mean), mean_square - mean * mean
    return xp.where(variance <= 8 * np.finfo(mean.dtype).eps * mean_square, 0, variance)


def _root(variance: Array) -> Array:
    """A square root whose derivative at 0 is not NaN."""
    xp = namespace(variance)
    return xp.where(variance == 0, 0, xp.sqrt(xp.where(variance == 0, 1, variance)))


def _correction(total: Array, ddof: AnyArray) -> Array:
    return namespace(total).where(total > ddof, total / (total - ddof), np.nan)


class _Elementwise(Moment):
    """Its ``finish`` takes NumPy arrays too, with a first axis of resamples if they have one."""

    _switches = Switches(in_numpy=True, pads=True, pools=True)


class _Corrected(_Elementwise):
    """It divides by the total weight less ``ddof``."""

    ddof: float = 0

    def _constants_for(self, frame: Frame) -> PyTree:
        return np.array(self.ddof, float)

    def _in_kernel(self) -> Self:
        return self._replace(ddof=0)


class Mean(_Elementwise):
    """The mean of each column.

    >>> float(jb.stats.mean([1, 2, 4, 8], weights=[2, 0, 1, 1]))
    3.5
    """

    powers = ((1,),)
    _switches = _Elementwise._switches._replace(linear=True, resolves_any_part=True)

    def frame(self, *data: AnyArray) -> Frame:
        centre, scale = centre_and_scale(data[0])
        return Frame(centre, scale, inputs=((centre, scale),))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        return means[0]

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Data that ends at exactly 0 does not pass it, and two outcomes bound their mean."""
        x, xp = data[0], namespace(data)
        least, most = (as_float(xp.asarray(end)) for end in extremes(x))
        low, high = range_of_values(x)
        is_two_valued = (least * most == 0) & (least != most) & ((x == least) | (x == most)).all(0)
        high = xp.where(is_two_valued | ((most == 0) & (least < 0)), most, high)
        return xp.where(is_two_valued, least, low), high

    def _is_proportion(self, *data: AnyArray) -> AnyArray:
        return are_binary(data[0])


class Total(_Elementwise):
    """The sum of each column. Under ``sample_weights`` it is Horvitz and Thompson's (1952) total.

    >>> float(jb.bootstrap(0, [1, 2, 4], jb.stats.total, sample_weights=[100, 50, 10]).estimate)
    240.0
    """

    powers = ((1,),)
    _switches = _Elementwise._switches._replace(is_total=True)

    def frame(self, *data: AnyArray) -> Frame:
        # A centre would come back times the total weight, which differs between resamples.
        low, high = extremes(data[0])
        scale = power_of_two(namespace(data).maximum(-low, high))
        return Frame(scale=scale, inputs=((0 * scale, scale),))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        return means[0] * total

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        return range_of_values(data[0])[0], np.inf

    def _suits_float32(self, size: int, smooth: bool, frame: Frame) -> bool:
        return False


class Var(_Corrected):
    """The variance of each column, with ``ddof=0`` unless it is given.

    >>> float(jb.stats.var([1, 2, 4, 8], weights=[2, 0, 1, 1], ddof=1))
    11.0
    """

    powers = (1,), (2,)
    _switches = _Elementwise._switches._replace(resolves_any_part=True)

    def frame(self, *data: AnyArray) -> Frame:
        centre, scale = centre_and_scale(data[0])
        return Frame(scale=scale * scale, inputs=((centre, scale),))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        return _variance(*means) * _correction(total, constants)

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        return 0, np.inf


class Std(Var):
    """The standard deviation of each column, with ``ddof=0`` unless it is given.

    >>> float(jb.stats.std([1, 5]))
    2.0
    """

    def frame(self, *data: AnyArray) -> Frame:
        centre, scale = centre_and_scale(data[0])
        return Frame(scale=scale, inputs=((centre, scale),))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        return _root(super().finish(constants, means, total))


class Paired(_Elementwise):
    """A statistic of two arrays, column by column. Either may be a single column."""

    arguments = ("x", "y")

    def check(self, *data: AnyArray) -> None:
        super().check(*data)
        x, y = aligned(*data)
        if any(a != b and 1 not in (a, b) for a, b in zip(x.shape[1:], y.shape[1:], strict=True)):
            raise ValueError(
                f"{self.name} pairs the columns of x and y, but their shapes are "
                f"{data[0].shape} and {data[1].shape}."
            )


class Covariance(Paired, _Corrected):
    """The covariance of ``x`` and ``y``, with ``ddof=0`` unless it is given.

    >>> float(jb.stats.covariance([0, 2], [1, 5]))
    2.0
    """

    powers = (1, 0), (0, 1), (1, 1)
    _switches = _Elementwise._switches._replace(resolves_any_part=True)

    def frame(self, *data: AnyArray) -> Frame:
        x, y = map(centre_and_scale, aligned(*data))
        return Frame(scale=x[1] * y[1], inputs=(x, y))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        x, y, xy = means
        return (xy - x * y) * _correction(total, constants)


class Correlation(Paired):
    """Pearson's correlation of ``x`` and ``y``; NaN where either is constant.

    >>> round(float(jb.stats.correlation([1, 2, 3], [1, 3, 2])), 6)
    0.5
    """

    powers = (1, 0), (0, 1), (2, 0), (0, 2), (1, 1)

    def frame(self, *data: AnyArray) -> Frame:
        return Frame.standardising(*data)

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        (x, y, xx, yy, xy), xp = means, namespace(means)
        spread = _root(_variance(x, xx)) * _root(_variance(y, yy))
        correlation = (xy - x * y) / xp.where(spread > 0, spread, 1)
        return xp.where(spread > 0, xp.clip(correlation, -1, 1), np.nan)

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        return -1, 1


class Ratio(Paired):
    """``sum(x) / sum(y)``.

    >>> float(jb.stats.ratio([1, 2], [4, 8]))
    0.25
    """

    powers = (1, 0), (0, 1)

    def frame(self, *data: AnyArray) -> Frame:
        # With no centring, a denominator that is all zeros sums to exactly 0.
        xp = namespace(data)
        ranges = map(extremes, aligned(*data))
        x, y = (power_of_two(xp.maximum(-low, high)) for low, high in ranges)
        return Frame(scale=x / y, inputs=((0 * x, x), (0 * y, y)))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        return means[0] / means[1]

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        x, y = aligned(*data)
        return namespace(data).where(extremes(y)[0] >= 0, range_of_values(x)[0], -np.inf), np.inf

    def _is_proportion(self, *data: AnyArray) -> Flag:
        x, y = aligned(*data)
        holds = (x >= 0) & (x <= y)
        for column in x, y:
            holds = holds & (column == column.round()) if column.dtype.kind == "f" else holds
        return holds.all(0)

    def _exposure(self, *data: AnyArray) -> AnyArray:
        x, y = aligned(*data)
        xp, sizes = namespace(x, y), abs(as_float(y))
        return xp.where((y == 0) & (x != 0), 1e-30, sizes)  # a row with only a numerator counts

    def _denominator(self, *data: AnyArray) -> AnyArray:
        return aligned(*data)[1]
