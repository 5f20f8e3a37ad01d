"""Regression adjustment, or CUPED (Deng, Xu, Kohavi and Walker, 2013), inside the resampling.

A group's adjusted metric is its own, less a slope times how far its covariates' mean lies from that
of all its rivals. The rivals share one slope, fitted within the groups, as in the analysis of
covariance. A ratio is first made linear by the delta method.

The slope is fitted once to the data and taken out of the numerators. Each resample then needs only
the means of a few more columns to fit what is left: the covariates, and their products with each
other and with the residuals. So it is a bootstrap of one table's means, under any design.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.options import check_size
from jaxboot._core.tree import table_of
from jaxboot._core.types import FLOAT64, AnyArray, Shape, namespace, traced_float
from jaxboot._resampling.infer.profile import quotient
from jaxboot._resampling.sample.covariates import Units
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import mean, ratio

# The covariates have unit variance, so this moves no slope, but one that repeats another gets none.
_RIDGE = 1e-6


class Adjustment(NamedTuple):
    """The fit to the data. A contest is a set of groups that are rivals."""

    contests: np.ndarray  # that of each group
    sizes: AnyArray  # of each group
    slopes: AnyArray  # (contest, covariate, metric)
    varies: AnyArray  # (group, metric)
    limits: tuple[AnyArray, AnyArray]  # the range of each metric, which its residuals do not show
    widths: tuple[int, ...]  # of the parts of the table
    shape: Shape  # of the metrics

    def parts(self, table: AnyArray) -> list[AnyArray]:
        """Split off the numerators, denominators, covariates, their squares and their products."""
        return namespace(table).split(table, np.cumsum(self.widths)[:-1].tolist(), axis=-1)


def _slopes(squares: AnyArray, products: AnyArray) -> AnyArray:
    """Solve the normal equations, which have any leading axes."""
    xp, size = namespace(squares, products), squares.shape[-1]
    squares = squares + _RIDGE * np.eye(size, dtype=squares.dtype)
    return products / squares if size == 1 else xp.linalg.solve(squares, products)


def _outer(a: AnyArray, b: AnyArray) -> AnyArray:
    return a[..., :, None] * b[..., None, :]


@np.errstate(all="ignore")
def fit(units: Units, groups: AnyArray, contests: np.ndarray) -> tuple[Adjustment, AnyArray]:
    """Return the fit, and the table to resample."""
    numerators, denominators, covariates = units[:3]
    xp = namespace(units[:3], groups, units.weights)
    (size, num_covariates), num_metrics = covariates.shape, numerators.shape[1]
    width = (num_covariates + 2) * (num_covariates + num_metrics)
    check_size("The products of the covariates", size * width, 2**30, "Take fewer of them.")
    weights = xp.asarray(units.weights, FLOAT64 if xp is np else traced_float(units[:3]))
    contest_of_unit, num_contests = xp.asarray(contests)[groups], int(contests.max()) + 1

    def means(values: AnyArray, sets: AnyArray, count: int) -> AnyArray:
        weighted = (values.T * weights).T
        return quotient(group_sums(weighted, sets, count).T, group_sums(weights, sets, count)).T

    def in_groups(values: AnyArray) -> AnyArray:
        return means(values, groups, len(contests))[groups]

    def in_contests(values: AnyArray) -> AnyArray:
        return means(values, contest_of_unit, num_contests)

    # A missing covariate is put at its contest's mean, where it adjusts nothing.
    is_known = ~xp.isnan(covariates)
    known = xp.where(is_known, covariates, 0)
    centres = quotient(in_contests(known), in_contests(is_known))
    covariates = xp.where(is_known, covariates - centres[contest_of_unit], 0)
    within = covariates - in_groups(covariates)
    variances = in_contests(within**2)
    # What varies only by rounding, or only between the groups, cannot be adjusted for.
    rounding = (64 * xp.finfo(covariates.dtype).eps) ** 2 * (
        centres**2 + in_contests(covariates**2)
    )
    scales = quotient(variances > rounding, xp.sqrt(xp.where(variances > 0, variances, 1)))
    covariates, within = (values * scales[contest_of_unit] for values in (covariates, within))

    exposure = 1.0 if denominators is None else in_groups(denominators)

    def residuals(numerators: AnyArray) -> AnyArray:
        """Return each unit's influence on its group's metrics, times the size of the group."""
        if denominators is None:
            return numerators - in_groups(numerators)
        per_exposure = xp.sign(exposure) * quotient(1, xp.abs(exposure))
        return (numerators - in_groups(numerators) * per_exposure * denominators) * per_exposure

    squares = _outer(within, within)
    unadjusted = residuals(numerators)
    slopes = _slopes(in_contests(squares), in_contests(_outer(within, unadjusted)))
    # A group that has seen no event stays as it is, so that its interval allows for that.
    varies = means(xp.abs(unadjusted), groups, len(contests)) > 0
    if denominators is None:
        limits = mean.range_of(numerators)
    else:
        limits = ratio.range_of(numerators, denominators)
    limits = tuple(xp.broadcast_to(end, num_metrics).reshape(units.shape) for end in limits)
    predicted = sum(x[:, None] * slopes[contest_of_unit, i] for i, x in enumerate(covariates.T))
    numerators = numerators - exposure * predicted * varies[groups]

    rows, columns = np.triu_indices(num_covariates)
    products = _outer(within, residuals(numerators))
    divisors = numerators[:, :0] if denominators is None else denominators
    parts = [numerators, divisors, covariates, squares[:, rows, columns], products]
    sizes = group_sums(weights, groups, len(contests))
    widths = tuple(math.prod(part.shape[1:]) for part in parts)
    table = table_of([part for part in parts if part.size])
    return Adjustment(contests, sizes, slopes, varies, limits, widths, units.shape), table


@np.errstate(all="ignore")
def adjusted(adjustment: Adjustment, means: AnyArray) -> AnyArray:
    """Return the metrics from the table's means. Both have axes (resample, group, column).

    The first resample is the data itself.
    """
    xp, contests = namespace(means, adjustment.slopes), adjustment.contests
    numerators, denominators, covariates, triangles, products = adjustment.parts(means)
    values, residuals = numerators, numerators - numerators[0]
    if denominators.size:
        values = numerators / denominators
        residuals = (numerators - values[0] * denominators) / denominators[0]
    shifts, size = covariates - covariates[0], covariates.shape[-1]
    places = np.zeros((size, size), np.int32)
    places[np.triu_indices(size)] = np.arange(triangles.shape[-1])
    squares = triangles[..., np.maximum(places, places.T)] - _outer(shifts, shifts)
    products = products.reshape(*shifts.shape, -1) - _outer(shifts, residuals)

    def pooled(values: AnyArray) -> AnyArray:
        """Average over each group's contest. A group that is absent counts for nothing."""
        count = int(contests.max()) + 1
        shares = quotient(adjustment.sizes, group_sums(adjustment.sizes, contests, count)[contests])
        weighted = xp.moveaxis(xp.nan_to_num(values, posinf=0, neginf=0), 1, -1) * shares
        return xp.moveaxis(
            group_sums(xp.moveaxis(weighted, -1, 0), contests, count)[contests], 0, 1
        )

    refit = _slopes(pooled(squares), pooled(products))
    refit = refit - refit[0]
    # The rivals' mean covariate is uncertain too. That cancels in a difference, but not in a lift.
    common = pooled(shifts)
    change = (
        common[..., None] * adjustment.slopes[contests] - (covariates - common)[..., None] * refit
    )
    return values + change.sum(-2) * adjustment.varies


def of_metrics(adjustment: Adjustment, sample: Sample, estimate: AnyArray) -> Sample:
    """Return a sample of the table as one of the adjusted metrics, for their influence."""
    numerators, denominators, covariates, *_ = adjustment.parts(sample.data[0])
    data = [numerators.reshape(-1, *adjustment.shape)]
    if denominators.size:
        data.append(
            denominators.reshape(-1, *adjustment.shape)
            if denominators.shape[1] > 1
            else denominators[:, 0]
        )
    return sample._replace(
        data=tuple(data),
        statistic=ratio if denominators.size else mean,
        estimate=estimate.ravel().astype(sample.estimate.dtype),
        ties=None,
        num_covariates=covariates.shape[1],
        limits=adjustment.limits,
    )


def contests_of(keys: Sequence[tuple[object, ...]]) -> np.ndarray:
    """Number the sets of groups that differ in the first column of by= alone."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key[1:], len(numbers)) for key in keys], np.int32)
