"""The calibrated draws of a quantile, from the binomial law of the order statistics.

Of n values, a Binomial(n, q) number lie below the q-quantile, whatever their law. So the quantile
lies in each gap between them with a known chance, and the gaps beyond the least and the greatest
value have no end. Within a gap the draws are spread evenly (Hettmansperger and Sheather, 1986).
Under a design, n is the effective number of Korn and Graubard (1998).
"""

import functools
from types import ModuleType

import jax
import numpy as np

from jaxboot._core.grouping import by_row
from jaxboot._core.quantiles import between
from jaxboot._core.types import AnyArray, as_float, namespace
from jaxboot._resampling.infer.distributions import normal_cdf, normal_quantile, t_over_z
from jaxboot._resampling.infer.influence import among_informative, influence_of
from jaxboot._resampling.infer.intervals import Tails
from jaxboot._resampling.infer.profile import constant, quotient
from jaxboot._resampling.infer.traits import num_informative
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import ByMetric, by_metric, mean
from jaxboot.weights import Blocks

_USUAL_SCORE = 1.96
_SCORES = np.linspace(-8, 8, 1025)


@np.errstate(all="ignore")
def quantile_draws(sample: Sample, replicates: AnyArray, seeds: AnyArray) -> tuple[AnyArray, Tails]:
    """Return draws that rise and fall with the replicates, and so keep their correlations."""
    xp, design = namespace(sample, replicates), sample.design
    values = as_float(xp.asarray(sample.data[0])).reshape(sample.num_rows, -1)
    weights = as_float(xp.asarray(design.observed))[:, None]
    if isinstance(sample.statistic, ByMetric):
        weights = weights * (sample.data[-1] > 0).reshape(values.shape)
    levels = np.repeat(sample.statistic._quantile_levels, values.shape[1])
    columns = np.arange(len(levels)) % values.shape[1]
    total = xp.broadcast_to(weights.sum(0), values.shape[1:])[columns]
    count, df = _effective_count(sample, values, weights, total)

    # The binomial's quantiles, by Cornish and Fisher's series, as places among the sorted values.
    shares, scores = _even_scores(len(replicates), xp)
    deviation = xp.sqrt(count * levels * (1 - levels))
    if _has_design(sample):
        deviation = deviation * t_over_z(_USUAL_SCORE, df)
    bend = (1 - 2 * levels) / 6
    # The series turns back where the law has ended.
    z = xp.where(bend * scores < -deviation / 2, quotient(deviation, 2 * abs(bend)), abs(scores))
    z = xp.sign(scores) * z
    below = count * levels + z * deviation + bend * (z * z - 1)
    places = xp.clip(below * total / count - 0.5, 0, total - 1)

    is_plain = sample.design.rows_are_units and design.scheme._table is None
    is_plain = is_plain and not isinstance(sample.statistic, ByMetric)
    ordered = _at_places(values, None if is_plain else weights, columns, places)
    low, high = (
        xp.broadcast_to(limit, sample.data[0].shape[1:]).ravel()[columns]
        for limit in sample.statistic.range_of(*sample.weighted_data())
    )
    # At most half lie beyond the data, so that the near end of an interval is the extreme value.
    ordered = xp.where(shares < xp.minimum((1 - levels) ** count, 0.5), low, ordered)
    ordered = xp.where(1 - shares < xp.minimum(levels**count, 0.5), high, ordered)
    draws = _in_the_order_of(replicates, ordered, seeds, sample.link is None and len(levels) == 1)
    is_defined = ~xp.isnan(replicates).all(0, keepdims=True)
    return xp.where(is_defined, draws, np.nan).astype(replicates.dtype), Tails(df, df, low, high)


def _has_design(sample: Sample) -> bool:
    scheme = sample.design.scheme
    return not sample.design.rows_are_units or scheme._unbiased or isinstance(scheme, Blocks)


def _effective_count(
    sample: Sample, values: AnyArray, weights: AnyArray, total: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Count the independent rows that would place the quantile as well, and give its df."""
    xp = namespace(sample, values)
    if not _has_design(sample):
        return total, xp.maximum(total - 1, 1)
    estimates = xp.asarray(sample.estimate).reshape(-1, 1, values.shape[1])
    # The estimate may have been rounded, and must still tie with the value that it is.
    gaps = constant(values[None] - estimates)
    sides = xp.where(
        abs(gaps) > 4 * xp.finfo(estimates.dtype).eps * abs(estimates), xp.sign(gaps), 0
    )
    sides = xp.concatenate([*sides], axis=1)
    weights = xp.tile(xp.broadcast_to(weights, values.shape), (1, len(estimates)))
    centre = (weights * sides).sum(0) / total
    variance = (weights * sides * sides).sum(0) / total - centre * centre
    has_gaps = isinstance(sample.statistic, ByMetric)
    data, statistic = (
        ((sides, 1.0 * (weights > 0)), by_metric(mean)) if has_gaps else ((sides,), mean)
    )
    influence = influence_of(sample._replace(data=data, statistic=statistic, estimate=centre))
    influence = among_informative(influence, xp.resize(num_informative(sample), total.shape))
    count = xp.where(influence.size > 0, quotient(variance, influence.size**2), influence.count)
    return constant(xp.clip(count, 1, total)), influence.df


@functools.cache
def _levels() -> np.ndarray:
    return np.asarray(normal_cdf(_SCORES))


def _even_scores(count: int, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
    """Return evenly spaced levels and their normal scores, as columns."""
    shares = (xp.arange(count)[:, None] + 0.5) / count
    # NumPy has no fast inverse of the normal law.
    return shares, np.interp(shares, _levels(), _SCORES) if xp is np else normal_quantile(shares)


def _at_places(
    values: AnyArray, weights: AnyArray | None, columns: np.ndarray, places: AnyArray
) -> AnyArray:
    """Interpolate each column's sorted values, of which each is repeated as its weight says."""
    xp = namespace(values, places)
    first = xp.floor(places)
    if weights is None:
        ordered = xp.sort(values.T)
        rows = [first.astype(np.int32), xp.ceil(places).astype(np.int32)]
    else:
        order = xp.argsort(values.T)
        ordered = xp.take_along_axis(values.T, order, 1)
        running = xp.take_along_axis(xp.broadcast_to(weights, values.shape).T, order, 1).cumsum(1)
        last = running[columns, -1] * (1 - 1e-6)
        targets = [xp.minimum(side + 0.5, last).T for side in (first, xp.ceil(places))]
        rows = [xp.minimum(_search_rows(running[columns], x).T, len(values) - 1) for x in targets]
    lower, upper = (ordered[columns[None], side] for side in rows)
    return between(lower, upper, places - first)


def _search_rows(running: AnyArray, targets: AnyArray) -> AnyArray:
    if namespace(running, targets) is np:
        return np.stack([*map(np.searchsorted, running, targets)])
    return jax.vmap(jax.numpy.searchsorted)(running, targets)


def _in_the_order_of(
    replicates: AnyArray, ordered: AnyArray, seeds: AnyArray, is_alone: bool
) -> AnyArray:
    """Give each resample the draw whose rank is its replicate's, with ties broken at random.

    An entry that is alone has no correlation to keep, so any shuffle will do, and spares the sort.
    """
    xp, count = namespace(replicates, ordered, seeds), len(replicates)
    shuffles = _shuffle(count)[None] + seeds[:, None]
    shuffles = xp.asarray(_shuffle(count))[shuffles % count]
    if is_alone:
        return xp.take_along_axis(ordered, shuffles.T, 0)
    by_replicate = xp.take_along_axis(constant(replicates).T, shuffles, 1).argsort(stable=True)
    order = xp.take_along_axis(shuffles, by_replicate, 1)
    flat = (order + count * np.arange(len(order), dtype=np.int32)[:, None]).ravel()
    return by_row(flat, ordered.T.ravel()).reshape(order.shape).T


@functools.lru_cache(4)
def _shuffle(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count).astype(np.int32)
