"""Regression adjustment, or CUPED (Deng, Xu, Kohavi and Walker, 2013), inside the resampling.

A group's adjusted metric is its own, less a slope times how far its covariates' mean lies from that
of all its rivals. A contest is a set of groups that are rivals, such as the arms of one experiment.
They share one slope, fitted within the groups, as in the analysis of covariance. A metric is the
mean of a column of numerators, or its ratio to the mean of a column of denominators. A ratio is
first made linear by the delta method.

The slope is fitted once to the data and taken out of the numerators. Each resample then needs only
the means of a few more columns to fit what is left: the covariates, and their products with each
other and with the residuals. So it is a bootstrap of one table's means, with any strata, clusters
or weights. The table has a row for each unit, which is a row of the data or a cluster.

A bootstrap with ``covariates=`` calls ``fit`` before it draws, and ``regression_adjusted`` and
``of_metrics`` afterwards. The data comes as ``Units``, whose tables have axes (unit, column). Its
``counts`` are the frequencies, and its ``weights`` are those times any sample weights.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.options import check_size
from jaxboot._core.tree import table_of
from jaxboot._core.types import (
    FLOAT64,
    AnyArray,
    Numbers,
    OptionalArray,
    Shape,
    namespace,
    traced_float,
)
from jaxboot._resampling.infer.profile import safe_divide
from jaxboot._resampling.sample.covariates import Units
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import mean, ratio, symmetric_matrices

# The covariates have unit variance, so this moves no slope, but one that repeats another gets none.
_RIDGE = 1e-6
# With fewer degrees of freedom for each covariate, a slope adds more noise than it takes away.
_LEAST_DF = 5
_MAX_VALUES = 2**30  # in the table and its temporary arrays, which grow as the covariates squared
_ROUNDING_IN_EPSILONS = 64  # a covariate that varies by less, for its size, is taken to be constant
_RESIDUAL_IN_EPSILONS = 4  # the same for a metric, whose residuals take only a few roundings


class Adjustment(NamedTuple):
    """The regression that was fitted to the data, and the layout of the table to resample."""

    contests: np.ndarray  # the number of each group's contest
    sizes: AnyArray  # the total weight of each group
    slopes: AnyArray  # (contest, covariate, metric)
    applies: AnyArray  # (group, metric): whether it is adjusted at all
    limits: tuple[AnyArray, AnyArray]  # the range of each metric, which its residuals do not show
    num_present: OptionalArray  # (group, metric): the units with a value, if any lacks one
    widths: tuple[int, ...]  # the number of columns in each of the table's parts
    shape: Shape  # of the metrics

    def parts(self, table: AnyArray) -> list[AnyArray]:
        """Split the last axis of the table, or of its means, into five parts.

        They are the numerators, the denominators (which may have no columns), the covariates, the
        upper triangle of their products with each other, and their products with the residuals.
        """
        return namespace(table).split(table, np.cumsum(self.widths)[:-1].tolist(), axis=-1)

    @property
    def lacking(self) -> AnyArray:
        """Whether gaps leave too few units to resample, for each group and metric."""
        if self.num_present is None:
            return np.zeros(self.applies.shape, bool)
        return self.num_present < 2


class _Partition(NamedTuple):
    """A division of the weighted units into the groups or the contests, for the fit's means."""

    of_unit: AnyArray  # the number of each unit's set
    num_sets: int
    weights: AnyArray  # of the units

    def sizes(self) -> AnyArray:
        """Return the total weight of each set.

        These divide the sums in a set's means, and weigh a group against its rivals.
        """
        return group_sums(self.weights, self.of_unit, self.num_sets)

    def means(self, values: AnyArray) -> AnyArray:
        """Return weighted means, with axes (set, ...) for (unit, ...). An empty set's are 0."""
        weighted = (values.T * self.weights).T
        return safe_divide(group_sums(weighted, self.of_unit, self.num_sets).T, self.sizes()).T

    def own_means(self, values: AnyArray) -> AnyArray:
        """Return, for each unit, the means of the set that it belongs to.

        The result has the axes of ``values``, so the fit can subtract it to centre them within the
        sets.
        """
        return self.means(values)[self.of_unit]


def _slopes(squares: AnyArray, products: AnyArray) -> AnyArray:
    """Solve the normal equations, for slopes with axes (..., covariate, metric).

    ``squares`` is the covariates' covariance matrix, and ``products`` holds their covariances with
    the metrics.
    """
    xp = namespace(squares, products)
    num_covariates = squares.shape[-1]
    ridged = squares + _RIDGE * np.eye(num_covariates, dtype=squares.dtype)
    return products / ridged if num_covariates == 1 else xp.linalg.solve(ridged, products)


def _outer(a: AnyArray, b: AnyArray) -> AnyArray:
    """Return the outer product of the last axes, for each index of the leading ones.

    It makes the products whose means are the covariances in the normal equations.
    """
    return a[..., :, None] * b[..., None, :]


@np.errstate(all="ignore")
def fit(units: Units, groups: AnyArray, contests: np.ndarray) -> tuple[Adjustment, AnyArray]:
    """Regress the metrics on the covariates, and return the fit and the table to resample.

    ``groups`` numbers each unit's group, and ``contests`` each group's contest.
    """
    arrays = units.numerators, units.denominators, units.covariates
    xp = namespace(arrays, groups, units.weights)
    num_units, num_covariates = units.covariates.shape
    num_metrics = units.numerators.shape[1]
    num_values = num_units * (num_covariates + 2) * (num_covariates + num_metrics)
    check_size("The products of the covariates", num_values, _MAX_VALUES, "Take fewer of them.")
    weights = xp.asarray(units.weights, FLOAT64 if xp is np else traced_float(arrays))
    by_group = _Partition(groups, len(contests), weights)
    by_contest = _Partition(xp.asarray(contests)[groups], int(contests.max()) + 1, weights)

    covariates, within = _standardized(units, by_group, by_contest, xp)
    denominators = units.denominators
    mean_denominators = 1.0 if denominators is None else by_group.own_means(denominators)

    def residuals(numerators: AnyArray) -> AnyArray:
        """Return each unit's influence on its group's metrics, times the size of the group."""
        if denominators is None:
            return numerators - by_group.own_means(numerators)
        # By the delta method, a ratio's is (numerator - ratio * denominator) / mean denominator.
        reciprocal = xp.sign(mean_denominators) * safe_divide(1, xp.abs(mean_denominators))
        ratios = by_group.own_means(numerators) * reciprocal
        return (numerators - ratios * denominators) * reciprocal

    squares = _outer(within, within)
    unadjusted = residuals(units.numerators)
    slopes = _slopes(by_contest.means(squares), by_contest.means(_outer(within, unadjusted)))
    predicted: Numbers = sum(
        covariate[:, None] * slopes[by_contest.of_unit, i]
        for i, covariate in enumerate(covariates.T)
    )
    # A group that has seen no event stays as it is, so that its interval allows for that.
    # The rounding of a group's mean displaces all its residuals alike, and so is taken out again.
    spreads = by_group.means(xp.abs(unadjusted)) - xp.abs(by_group.means(unadjusted))
    magnitudes = by_group.means(xp.abs(units.numerators / mean_denominators))
    applies = spreads > _RESIDUAL_IN_EPSILONS * xp.finfo(unadjusted.dtype).eps * magnitudes
    applies &= _has_enough_units(units, by_group, contests)[:, None]
    applies &= _stays_in_range(units, by_group, predicted, units.limits[1])
    numerators = units.numerators - mean_denominators * predicted * applies[groups]

    rows, columns = np.triu_indices(num_covariates)
    parts = [
        numerators,
        numerators[:, :0] if denominators is None else denominators,
        covariates,
        squares[:, rows, columns],
        _outer(within, residuals(numerators)),
    ]
    adjustment = Adjustment(
        contests=contests,
        sizes=by_group.sizes(),
        slopes=slopes,
        applies=applies,
        limits=units.limits,
        num_present=_num_present(units, by_group),
        widths=tuple(math.prod(part.shape[1:]) for part in parts),
        shape=units.shape,
    )
    return adjustment, table_of([part for part in parts if part.size])


def _has_enough_units(units: Units, by_group: _Partition, contests: np.ndarray) -> AnyArray:
    """Tell for each group whether its contest has the observations to fit the slopes.

    If not, the group is left unadjusted. The degrees of freedom are the contest's observations,
    less one for each group that has any.
    """
    counts = group_sums(units.counts * (by_group.weights > 0), by_group.of_unit, len(contests))
    df = group_sums(counts - (counts > 0), contests, int(contests.max()) + 1)
    return df[contests] >= _LEAST_DF * units.covariates.shape[1]


def _stays_in_range(
    units: Units, by_group: _Partition, predicted: AnyArray, high: AnyArray
) -> AnyArray:
    """Tell for each group and metric whether taking ``predicted`` away leaves a possible value.

    A straight line may take a very small group's click rate below 0, or above ``high``. A relative
    change from such a value would be nonsense, so the metric is left unadjusted there.
    """
    values = by_group.means(units.numerators)
    may_be_negative = (units.numerators < 0).any(0)
    if units.denominators is not None:
        values = values / by_group.means(units.denominators)
        may_be_negative = may_be_negative | (units.denominators < 0).any(0)
    values = values - by_group.means(predicted)
    return ((values > 0) | may_be_negative) & (values <= high.ravel())


def _standardized(
    units: Units, by_group: _Partition, by_contest: _Partition, xp: ModuleType
) -> tuple[AnyArray, AnyArray]:
    """Return the covariates less their contest's means, and less their group's means.

    Both have axes (unit, covariate), and are scaled to a variance of 1 within the groups. A cluster
    counts by its rows, as it does in the metrics. The first are what the slopes multiply, and the
    second are what the slopes are fitted to.
    """
    # A missing covariate is put at its contest's mean, where it adjusts nothing.
    is_known = ~xp.isnan(units.covariates)
    known = xp.where(is_known, units.covariates, 0)
    # For a cluster, ``units.sizes`` is the weight of the rows behind each covariate's mean.
    sizes = is_known if units.sizes is None else units.sizes
    centres = safe_divide(by_contest.means(known * sizes), by_contest.means(sizes))
    centred = xp.where(is_known, units.covariates - centres[by_contest.of_unit], 0)
    if units.sizes is not None:
        centred = centred * safe_divide(sizes, by_group.own_means(sizes))
    within = centred - by_group.own_means(centred)
    variances = by_contest.means(within**2)
    # What varies only by rounding, or only between the groups, cannot be adjusted for, and gets a
    # scale of 0.
    mean_squares = centres**2 + by_contest.means(centred**2)
    rounding = (_ROUNDING_IN_EPSILONS * xp.finfo(centred.dtype).eps) ** 2 * mean_squares
    scales = safe_divide(variances > rounding, xp.sqrt(xp.where(variances > 0, variances, 1)))
    return centred * scales[by_contest.of_unit], within * scales[by_contest.of_unit]


def _num_present(units: Units, by_group: _Partition) -> OptionalArray:
    """Count the units that have each metric, as (group, metric), unless no value is missing.

    The table to resample does not show the gaps, so the report takes its counts from here.
    """
    if units.is_present is None:
        return None
    counts = units.counts * (by_group.weights > 0)
    return group_sums(counts[:, None] * units.is_present, by_group.of_unit, by_group.num_sets)


@np.errstate(all="ignore")
def regression_adjusted(adjustment: Adjustment, means: AnyArray) -> AnyArray:
    """Return the adjusted metrics, with the slopes fitted again in each resample.

    ``means`` holds the table's means, with axes (resample, group, column), and the result has axes
    (resample, group, metric). The first resample is the data itself. A metric that is ``lacking``
    is NaN.
    """
    xp = namespace(means, adjustment.slopes)
    numerators, denominators, covariates, triangles, products = adjustment.parts(means)
    if denominators.size:
        metrics = numerators / denominators
        mean_residuals = (numerators - metrics[0] * denominators) / denominators[0]
    else:
        metrics = numerators
        mean_residuals = numerators - numerators[0]

    # The table's products are about the data's means. These are about each resample's own.
    shifts = covariates - covariates[0]
    covariances = symmetric_matrices(triangles, covariates.shape[-1]) - _outer(shifts, shifts)
    cross_covariances = products.reshape(*shifts.shape, -1) - _outer(shifts, mean_residuals)
    slopes_of_residuals = _slopes(
        _contest_means(adjustment, covariances, xp),
        _contest_means(adjustment, cross_covariances, xp),
    )
    slope_changes = slopes_of_residuals - slopes_of_residuals[0]

    # The rivals' mean covariate is uncertain too. That cancels in a difference, but not in a lift.
    common_shift = _contest_means(adjustment, shifts, xp)
    # The numerators lost the fitted slope times the covariates about the data's mean. So the first
    # term moves that to the resample's mean, and the second takes away what the change of slope
    # adds.
    by_common_shift = common_shift[..., None] * adjustment.slopes[adjustment.contests]
    by_slope_changes = (covariates - common_shift)[..., None] * slope_changes
    change = (by_common_shift - by_slope_changes).sum(-2)  # over the covariates
    return xp.where(adjustment.lacking, np.nan, metrics + change * adjustment.applies)


def _contest_means(adjustment: Adjustment, values: AnyArray, xp: ModuleType) -> AnyArray:
    """Replace each group's values by their mean over its contest, weighted by the groups' sizes.

    The axes are (resample, group, ...). A group that is absent counts for nothing. Rivals share a
    slope and a mean covariate, so each resample's are found from these pooled values.
    """
    contests = adjustment.contests
    num_contests = int(contests.max()) + 1
    contest_sizes = group_sums(adjustment.sizes, contests, num_contests)
    shares = safe_divide(adjustment.sizes, contest_sizes[contests])
    finite = xp.nan_to_num(values, posinf=0, neginf=0)
    weighted = xp.moveaxis(finite, 1, -1) * shares
    contest_means = group_sums(xp.moveaxis(weighted, -1, 0), contests, num_contests)
    return xp.moveaxis(contest_means[contests], 0, 1)


def of_metrics(adjustment: Adjustment, sample: Sample, groups: slice, values: AnyArray) -> Sample:
    """Turn a sample of the whole table into one of the adjusted metrics of some ``groups``.

    A ``Sample`` is the data and the statistic that a result keeps. Intervals go back to it for
    influence values, which say how much each unit moves the statistic, and must be those of the
    metrics. The table's numerators have the fitted slopes taken out already, so they become the
    data. Any record of the table's ties is dropped. The sample also notes the number of covariates,
    and in ``limits`` the metrics' range. ``values`` holds all groups' estimates.
    """
    numerators, denominators, covariates, *_ = adjustment.parts(sample.data[0])
    data = [numerators.reshape(-1, *adjustment.shape)]
    if denominators.size:
        if denominators.shape[1] > 1:
            data.append(denominators.reshape(-1, *adjustment.shape))
        else:  # all the metrics share one denominator
            data.append(denominators[:, 0])
    return sample._replace(
        data=tuple(data),
        statistic=ratio if denominators.size else mean,
        estimate=values[groups].ravel().astype(sample.estimate.dtype),
        ties=None,
        num_covariates=covariates.shape[1],
        limits=adjustment.limits,
        num_present=None if adjustment.num_present is None else adjustment.num_present[groups],
    )


def contests_of(keys: Sequence[tuple[object, ...]]) -> np.ndarray:
    """Return the number of each group's contest, from the groups' labels in the columns of ``by=``.

    Groups are rivals if they differ in the first column alone. So with ``by=(arm, country)``, the
    arms of each country share a slope.
    """
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key[1:], len(numbers)) for key in keys], np.int32)
