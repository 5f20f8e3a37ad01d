"""The calibrated draws of a quantile, from the binomial law of the order statistics.

Of n values, a Binomial(n, q) number lie below the q-quantile, whatever their law. So the quantile
lies in each gap between them with a known chance, and the gaps beyond the least and the greatest
value have no end. Within a gap the draws are spread evenly (Hettmansperger and Sheather, 1986).
Under a design, that is with clusters, sample weights, strata or blocks, n is the effective number
of Korn and Graubard (1998).

The default interval of a quantile reads these draws, which have a row for each resample, in place
of the bootstrap's replicates. An entry is one quantile of one column. Entries run through all the
columns for the first level, and then for the next.

A ``Sample`` is the data and the statistic that a result keeps. Its ``design`` says how the rows are
resampled, and holds the ``scheme`` that draws the units, which are rows or clusters. If columns
have missing values, the statistic is a ``ByMetric``, and the last array of the data marks the
values that are present.
"""

import functools
from types import ModuleType

import jax
import numpy as np

from jaxboot._core.grouping import by_row
from jaxboot._core.quantiles import interpolate
from jaxboot._core.types import AnyArray, as_float, namespace
from jaxboot._resampling.infer.distributions import normal_cdf, normal_quantile, t_over_z
from jaxboot._resampling.infer.influence import among_informative, influence_of
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.profile import no_gradient, safe_divide
from jaxboot._resampling.infer.traits import num_informative
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import ByMetric, by_metric, mean
from jaxboot.weights import Blocks

# Under a design the law is widened by Student's quantile over the normal one, for a 95% interval.
_USUAL_SCORE = 1.96
_SCORES = np.linspace(-8, 8, 1025)  # the grid on which NumPy inverts the normal law


@np.errstate(all="ignore")
def quantile_draws(sample: Sample, replicates: AnyArray, seeds: AnyArray) -> tuple[AnyArray, Tails]:
    """Return the draws of a sample's quantiles, and their degrees of freedom and range.

    The draws have the axes of ``replicates``, (resample, entry). They are evenly spaced quantiles
    of the module's law, put in the order of the replicates so that they keep those correlations.
    ``seeds`` has a number for each entry, to break ties.
    """
    xp = namespace(sample, replicates)
    design = sample.design
    has_gaps = isinstance(sample.statistic, ByMetric)
    values = as_float(xp.asarray(sample.data[0])).reshape(sample.num_rows, -1)
    # ``design.observed`` is each row's weight in the data.
    weights = as_float(xp.asarray(design.observed))[:, None]
    if has_gaps:
        weights = weights * (sample.data[-1] > 0).reshape(values.shape)

    # Each of these has a number for each entry.
    levels = np.repeat(sample.statistic._quantile_levels, values.shape[1])
    columns = np.arange(len(levels)) % values.shape[1]
    total_weight = xp.broadcast_to(weights.sum(0), values.shape[1:])[columns]
    count, df = _effective_count(sample, values, weights, total_weight)

    # How many values lie below the quantile gives its place among the sorted ones.
    shares, scores = _even_scores(len(replicates), xp)
    deviation = xp.sqrt(count * levels * (1 - levels))
    if _has_design(sample):
        # The effective count is itself estimated, so the law is widened as Student's is.
        deviation = deviation * t_over_z(_USUAL_SCORE, df)
    num_below = _binomial_quantiles(scores, count, levels, deviation, xp)
    # Rescale from the effective count to the data's own. With k values below, the middle of the gap
    # has the rank k - 1/2, counting from 0.
    places = xp.clip(num_below * total_weight / count - 0.5, 0, total_weight - 1)
    # ``rows_are_units`` means that there are neither clusters nor sample weights.
    is_unweighted = design.rows_are_units and design.scheme._frequencies is None and not has_gaps
    ordered = _at_places(values, None if is_unweighted else weights, columns, places)

    # If all the values lie to one side of the quantile, the draw is the end of the range. At most
    # half lie beyond the data, so that the near end of an interval is the extreme value.
    low, high = (
        xp.broadcast_to(limit, sample.data[0].shape[1:]).ravel()[columns]
        for limit in sample.statistic.range_of(*sample.weighted_data())
    )
    chance_of_none_below = xp.minimum((1 - levels) ** count, 0.5)
    chance_of_all_below = xp.minimum(levels**count, 0.5)
    ordered = xp.where(shares < chance_of_none_below, low, ordered)
    ordered = xp.where(1 - shares < chance_of_all_below, high, ordered)

    # A link joins groups that share clusters, whose quantiles are therefore correlated.
    is_alone = sample.link is None and len(levels) == 1
    draws = _in_the_order_of(replicates, ordered, seeds, is_alone)
    is_defined = ~xp.isnan(replicates).all(0, keepdims=True)
    return xp.where(is_defined, draws, np.nan).astype(replicates.dtype), Tails(df, df, low, high)


def _binomial_quantiles(
    scores: AnyArray, count: AnyArray, levels: np.ndarray, deviation: AnyArray, xp: ModuleType
) -> AnyArray:
    """Return the quantiles of Binomial(count, level) at a column of normal scores.

    This is Cornish and Fisher's series, to the term for skew, with ``deviation`` as the standard
    deviation. It is a parabola in the score, which turns back where the law has ended, so scores
    are held at its vertex. Each is how many values lie below the true quantile in one draw, with
    axes (resample, entry).
    """
    curvature = (1 - 2 * levels) / 6
    is_past_vertex = curvature * scores < -deviation / 2
    vertex = safe_divide(deviation, 2 * abs(curvature))
    z = xp.sign(scores) * xp.where(is_past_vertex, vertex, abs(scores))
    return count * levels + z * deviation + curvature * (z * z - 1)


def _has_design(sample: Sample) -> bool:
    """Tell whether the sample has clusters, sample weights, strata or blocks.

    Its rows are then not independent and alike, so the binomial law needs an effective count. Only
    a scheme with the user's strata corrects its variance, so ``_has_unbiased_variance`` tells
    whether there are any.
    """
    scheme = sample.design.scheme
    return (
        not sample.design.rows_are_units
        or scheme._has_unbiased_variance
        or isinstance(scheme, Blocks)
    )


def _effective_count(
    sample: Sample, values: AnyArray, weights: AnyArray, total: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return how many independent rows would place each quantile as well, and the df.

    Each row is marked -1, 0 or 1 for its side of the quantile. The effective count is the variance
    of one mark, over the variance of their mean under the design (Korn and Graubard, 1998). The
    binomial law takes it for n, and is widened for few degrees of freedom (df). ``values`` has axes
    (row, column), and ``total`` is each entry's sum of ``weights``.
    """
    xp = namespace(sample, values)
    if not _has_design(sample):
        return total, xp.maximum(total - 1, 1)
    estimates = xp.asarray(sample.estimate).reshape(-1, 1, values.shape[1])
    distances = no_gradient(values[None] - estimates)  # (level, row, column)
    # The estimate may have been rounded, and must still tie with the value that it is.
    rounding = 4 * xp.finfo(estimates.dtype).eps * abs(estimates)
    marks_by_level = xp.where(abs(distances) > rounding, xp.sign(distances), 0)
    marks = xp.concatenate(list(marks_by_level), axis=1)  # (row, entry)
    weights = xp.tile(xp.broadcast_to(weights, values.shape), (1, len(estimates)))
    mean_mark = (weights * marks).sum(0) / total
    variance = (weights * marks * marks).sum(0) / total - mean_mark * mean_mark

    if isinstance(sample.statistic, ByMetric):
        is_present = 1.0 * (weights > 0)
        of_marks = sample._replace(data=(marks, is_present), statistic=by_metric(mean))
    else:
        of_marks = sample._replace(data=(marks,), statistic=mean)
    # This jackknifes the marks' mean, and ``size`` is its standard error under the design. The
    # count and df are then cut to the units that have a value and some weight.
    influence = influence_of(of_marks._replace(estimate=mean_mark))
    informative = xp.resize(num_informative(sample), total.shape)
    influence = among_informative(influence, informative, of_marks)
    count = xp.where(influence.size > 0, safe_divide(variance, influence.size**2), influence.count)
    return no_gradient(xp.clip(count, 1, total)), influence.df


@functools.cache
def _levels_of_scores() -> np.ndarray:
    """Return the normal law's level at each of ``_SCORES``, for NumPy to interpolate backwards."""
    return np.asarray(normal_cdf(_SCORES))


def _even_scores(count: int, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
    """Return evenly spaced levels and their normal scores, as columns.

    There is one for each resample, so the draws cover their law evenly, with no Monte Carlo error.
    """
    shares = (xp.arange(count)[:, None] + 0.5) / count
    if xp is np:  # which has no fast inverse of the normal law
        return shares, np.interp(shares, _levels_of_scores(), _SCORES)
    return shares, normal_quantile(shares)


def _at_places(
    values: AnyArray, weights: AnyArray | None, columns: np.ndarray, places: AnyArray
) -> AnyArray:
    """Interpolate each column's sorted values, of which each is repeated as its weight says.

    ``values`` has axes (row, column), and ``columns`` gives each entry's column. ``places`` are
    fractional ranks from 0, with the result's axes, (resample, entry). This turns each draw's rank
    into a value of the data. ``weights`` broadcasts to ``values``, and is None if all are 1.
    """
    xp = namespace(values, places)
    floors = xp.floor(places)
    ceilings = xp.ceil(places)
    if weights is None:
        ordered = xp.sort(values.T)
        rows = [floors.astype(np.int32), ceilings.astype(np.int32)]
    else:
        order = xp.argsort(values.T)
        ordered = xp.take_along_axis(values.T, order, 1)
        ordered_weights = xp.take_along_axis(xp.broadcast_to(weights, values.shape).T, order, 1)
        running = ordered_weights.cumsum(1)[columns]
        # A rank belongs to the row whose running weight first passes its middle. Stopping short of
        # the total keeps it from the rows of no weight at the end.
        last = running[:, -1] * (1 - 1e-6)
        rows = []
        for ranks in floors, ceilings:
            targets = xp.minimum(ranks + 0.5, last).T
            rows.append(xp.minimum(_search_rows(running, targets).T, len(values) - 1))
    lower, upper = (ordered[columns[None], side] for side in rows)
    return interpolate(lower, upper, places - floors)


def _search_rows(running: AnyArray, targets: AnyArray) -> AnyArray:
    """Apply ``searchsorted`` to each row of ``running``, with the same row of ``targets``.

    It finds the sorted value at each rank from the running weights, for all entries, since
    ``searchsorted`` itself takes only one row. The axes are (entry, value) and (entry, resample).
    """
    if namespace(running, targets) is np:
        return np.stack(
            [np.searchsorted(row, own) for row, own in zip(running, targets, strict=True)]
        )
    return jax.vmap(jax.numpy.searchsorted)(running, targets)


def _in_the_order_of(
    replicates: AnyArray, ordered: AnyArray, seeds: AnyArray, is_alone: bool
) -> AnyArray:
    """Give each resample the draw whose rank is its replicate's, with ties broken at random.

    The sorted draws in ``ordered`` so take on the replicates' correlations between entries, which a
    contrast or a band needs. Both arrays have axes (resample, entry). An entry that ``is_alone``
    has no correlation to keep, so any shuffle will do, and spares the sort.
    """
    xp = namespace(replicates, ordered, seeds)
    count = len(replicates)
    # Shifting a fixed permutation by the seed, and permuting again, gives one for each entry.
    shifted = _shuffle(count)[None] + seeds[:, None]
    shuffles = xp.asarray(_shuffle(count))[shifted % count]  # (entry, resample)
    if is_alone:
        return xp.take_along_axis(ordered, shuffles.T, 0)
    by_replicate = xp.take_along_axis(no_gradient(replicates).T, shuffles, 1).argsort(stable=True)
    order = xp.take_along_axis(shuffles, by_replicate, 1)
    # The draw of rank k goes to resample order[entry, k], in one scatter for all the entries.
    flat = (order + count * np.arange(len(order), dtype=np.int32)[:, None]).ravel()
    return by_row(flat, ordered.T.ravel()).reshape(order.shape).T


@functools.lru_cache(4)
def _shuffle(count: int) -> np.ndarray:
    """Return a fixed random permutation of ``range(count)``.

    It breaks ties among the replicates, in the same way in every call.
    """
    return np.random.default_rng(0).permutation(count).astype(np.int32)
