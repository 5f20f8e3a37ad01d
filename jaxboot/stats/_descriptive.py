"""Means, totals, variances, covariances, correlations and ratios of each column.

Each is a ``Moment``: a function of a few weighted means, under one weight a row. ``powers`` lists
what is averaged, as the power of each argument, so ``(1, 1)`` is the mean of ``x * y``. ``finish``
gets those means and the total weight, and gives the statistic's value.

``frame`` keeps float32 accurate. Its ``inputs`` are a (centre, scale) for each argument, which are
taken out before the powers are formed. The centre is a typical value, and the scale a power of two
near the largest departure from it. The statistic is then ``frame.origin + frame.scale * value``.

``range_of`` gives the limits that a confidence interval keeps to. They are inferred from the data:
a column whose minimum is exactly 0 is taken to be never negative, and one of zeros and ones to lie
in [0, 1].
"""

from types import ModuleType
from typing import Self

import numpy as np
from jax import Array

from jaxboot._core.types import AnyArray, Flag, Numbers, PyTree, as_float, namespace
from jaxboot.stats._base import Switches, are_binary, range_of_values
from jaxboot.stats._frame import Frame, broadcastable, centre_and_scale, extremes, power_of_two
from jaxboot.stats._moment import Moment

# A variance within this many roundings of the mean square is taken to be 0.
_ROUNDINGS = 8
# The exposure of a ratio's row that has only a numerator: it counts, but adds no trials.
_TRACE_OF_EXPOSURE = 1e-30


def _variance(mean: Array, mean_square: Array) -> Array:
    """Return E[x**2] - E[x]**2, or exactly 0 if that is only rounding, as when one row repeats."""
    xp = namespace(mean)
    variance = mean_square - mean * mean
    return xp.where(variance <= _ROUNDINGS * np.finfo(mean.dtype).eps * mean_square, 0, variance)


def _root(variance: Array) -> Array:
    """Return a standard deviation from a variance, in a form whose derivative at 0 is not NaN."""
    xp = namespace(variance)
    return xp.where(variance == 0, 0, xp.sqrt(xp.where(variance == 0, 1, variance)))


def _bessel_correction(total: Array, ddof: AnyArray) -> Array:
    """Return n / (n - ddof) for the total weight n, or NaN if no degree of freedom is left."""
    return namespace(total).where(total > ddof, total / (total - ddof), np.nan)


def _scale_about_zero(xp: ModuleType, x: AnyArray) -> AnyArray:
    """Return a power of two near each column's largest magnitude, to scale it without centring.

    Totals and ratios need this, since a shift would change them. Dividing by a power of two rounds
    nothing.
    """
    low, high = extremes(x)
    return power_of_two(xp.maximum(-low, high))


class _Elementwise(Moment):
    """A moment whose ``finish`` works entry by entry, in NumPy or JAX.

    So its means may have a first axis of resamples.
    """

    # The bootstrap may run it in NumPy, pad it with rows of weight 0, and merge equal rows.
    # A subclass adds ``resolves_any_part`` if float32 is accurate on any batch of streamed rows.
    _switches = Switches(takes_numpy=True, allows_padding=True, pools_ties=True)


class _Corrected(_Elementwise):
    """A moment that divides by the total weight less ``ddof``.

    ``ddof`` reaches ``finish`` as its ``constants``, so that a new value compiles nothing.
    """

    ddof: float = 0

    def _constants_for(self, frame: Frame) -> PyTree:
        """Return ``ddof`` as the array that ``finish`` gets as its ``constants``."""
        return np.array(self.ddof, float)

    def _in_kernel(self) -> Self:
        """Return the copy that compiled code gets, with ``ddof`` blanked so that all share it."""
        return self._replace(ddof=0)


class Mean(_Elementwise):
    """The mean of each column.

    >>> float(jb.stats.mean([1, 2, 4, 8], weights=[2, 0, 1, 1]))
    3.5
    """

    powers = ((1,),)
    _switches = _Elementwise._switches._replace(is_mean=True, resolves_any_part=True)

    def frame(self, *data: AnyArray) -> Frame:
        """Standardise each column, and have the same scale and centre put back on its mean."""
        centre, scale = centre_and_scale(data[0])
        return Frame(centre, scale, inputs=((centre, scale),))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Return the mean of the standardised column, which the frame maps back."""
        return means[0]

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Infer limits for each mean from the data.

        Data that ends at exactly 0, on either side, is taken never to pass it. A column that holds
        only 0 and one other value has a mean between the two.
        """
        x = data[0]
        xp = namespace(data)
        least, most = (as_float(xp.asarray(end)) for end in extremes(x))
        low, high = range_of_values(x)
        has_one_end_at_zero = (least * most == 0) & (least != most)
        is_two_valued = has_one_end_at_zero & ((x == least) | (x == most)).all(0)
        is_never_positive = (most == 0) & (least < 0)
        high = xp.where(is_two_valued | is_never_positive, most, high)
        return xp.where(is_two_valued, least, low), high

    def _is_proportion(self, *data: AnyArray) -> AnyArray:
        """Tell whether each column holds only 0 and 1, so that its mean is a proportion.

        The confidence interval can then allow for an event that the sample never showed.
        """
        return are_binary(data[0])


class Total(_Elementwise):
    """The sum of each column. Under ``sample_weights`` it is Horvitz and Thompson's (1952) total.

    >>> float(jb.bootstrap(0, [1, 2, 4], jb.stats.total, sample_weights=[100, 50, 10]).estimate)
    240.0
    """

    powers = ((1,),)
    _switches = _Elementwise._switches._replace(is_total=True)

    def frame(self, *data: AnyArray) -> Frame:
        """Scale each column without centring it, and have the total scaled back."""
        # A centre would come back times the total weight, which differs between resamples.
        scale = _scale_about_zero(namespace(data), data[0])
        return Frame(scale=scale, inputs=((0 * scale, scale),))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Return the weighted sum, which is the mean times the total weight."""
        return means[0] * total

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Bound a total below by 0 if its column is bounded so. It has no upper limit."""
        return range_of_values(data[0])[0], np.inf

    def _suits_float32(self, size: int, continuous: bool, frame: Frame) -> bool:
        """Tell the bootstrap to use float64, whatever the data.

        A total cannot be centred, so its resamples may differ only in digits that float32 lacks.
        """
        return False


class Var(_Corrected):
    """The variance of each column, with ``ddof=0`` unless it is given.

    >>> float(jb.stats.var([1, 2, 4, 8], weights=[2, 0, 1, 1], ddof=1))
    11.0
    """

    powers = (1,), (2,)
    _switches = _Elementwise._switches._replace(resolves_any_part=True)

    def frame(self, *data: AnyArray) -> Frame:
        """Standardise each column. The variance ignores the centre, and gains the scale squared."""
        centre, scale = centre_and_scale(data[0])
        return Frame(scale=scale * scale, inputs=((centre, scale),))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Return the variance from the means of x and x**2, corrected for ``ddof``."""
        return _variance(*means) * _bessel_correction(total, constants)

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Keep intervals from going below 0, as no variance or standard deviation can."""
        return 0, np.inf


class Std(Var):
    """The standard deviation of each column, with ``ddof=0`` unless it is given.

    >>> float(jb.stats.std([1, 5]))
    2.0
    """

    def frame(self, *data: AnyArray) -> Frame:
        """Standardise as for the variance, but have the result scaled back only once."""
        centre, scale = centre_and_scale(data[0])
        return Frame(scale=scale, inputs=((centre, scale),))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Return the square root of the corrected variance."""
        return _root(super().finish(constants, means, total))


class Paired(_Elementwise):
    """A statistic of two arrays, column by column. Either may be a single column."""

    arguments = ("x", "y")

    def check(self, *data: AnyArray) -> None:
        """Refuse, before any resampling, arrays whose columns cannot be paired."""
        super().check(*data)
        x, y = broadcastable(*data)
        # Axes of length 1 have been appended to the array of lower rank.
        lengths = zip(x.shape[1:], y.shape[1:], strict=True)
        if not all(a == b or a == 1 or b == 1 for a, b in lengths):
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
        """Standardise both arrays. The covariance ignores the centres, and gains both scales."""
        x, y = broadcastable(*data)
        x_centre, x_scale = centre_and_scale(x)
        y_centre, y_scale = centre_and_scale(y)
        return Frame(scale=x_scale * y_scale, inputs=((x_centre, x_scale), (y_centre, y_scale)))

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Return E[xy] - E[x] E[y], corrected for ``ddof``."""
        x, y, xy = means
        return (xy - x * y) * _bessel_correction(total, constants)


class Correlation(Paired):
    """Pearson's correlation of ``x`` and ``y``; NaN where either is constant.

    >>> round(float(jb.stats.correlation([1, 2, 3], [1, 3, 2])), 6)
    0.5
    """

    powers = (1, 0), (0, 1), (2, 0), (0, 2), (1, 1)

    def frame(self, *data: AnyArray) -> Frame:
        """Standardise both arrays. That leaves a correlation as it is, so nothing is put back."""
        return Frame.standardising(*data)

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Divide the covariance by both standard deviations, and clip any rounding past 1 or -1."""
        xp = namespace(means)
        x, y, xx, yy, xy = means
        sd_product = _root(_variance(x, xx)) * _root(_variance(y, yy))
        correlation = (xy - x * y) / xp.where(sd_product > 0, sd_product, 1)
        return xp.where(sd_product > 0, xp.clip(correlation, -1, 1), np.nan)

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Keep intervals within [-1, 1]."""
        return -1, 1


class Ratio(Paired):
    """The ratio of weighted sums, ``sum(x) / sum(y)``.

    >>> float(jb.stats.ratio([1, 2], [4, 8]))
    0.25
    """

    powers = (1, 0), (0, 1)

    def frame(self, *data: AnyArray) -> Frame:
        """Scale without centring, so that a denominator of zeros sums to exactly 0."""
        xp = namespace(data)
        x, y = broadcastable(*data)
        x_scale = _scale_about_zero(xp, x)
        y_scale = _scale_about_zero(xp, y)
        inputs = (0 * x_scale, x_scale), (0 * y_scale, y_scale)
        return Frame(scale=x_scale / y_scale, inputs=inputs)

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Divide the two means, which is the ratio of the sums, since the total weight cancels."""
        return means[0] / means[1]

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Bound the ratio below by 0 if ``x`` is bounded so and no ``y`` is negative."""
        x, y = broadcastable(*data)
        least_y, _ = extremes(y)
        floor_of_x, _ = range_of_values(x)
        return namespace(data).where(least_y >= 0, floor_of_x, -np.inf), np.inf

    def _is_proportion(self, *data: AnyArray) -> Flag:
        """Tell for each column whether every row could be ``x`` successes in ``y`` trials.

        The confidence interval then treats the ratio as a proportion, and allows for an event that
        the sample never showed.
        """
        x, y = broadcastable(*data)
        holds = (x >= 0) & (x <= y)
        for column in x, y:
            if column.dtype.kind == "f":
                holds = holds & (column == column.round())
        return holds.all(0)

    def _exposure(self, *data: AnyArray) -> AnyArray:
        """Return how many outcomes each row holds, which is the size of its denominator.

        The confidence interval counts its trials from this, and takes a row with none to say
        nothing of the ratio. A row with a numerator but no denominator still moves the ratio, so it
        gets a tiny positive exposure.
        """
        x, y = broadcastable(*data)
        sizes = abs(as_float(y))
        return namespace(x, y).where((y == 0) & (x != 0), _TRACE_OF_EXPOSURE, sizes)

    def _denominator(self, *data: AnyArray) -> AnyArray:
        """Return ``y``, so that the confidence interval can be unbounded if its mean may be 0."""
        return broadcastable(*data)[1]
