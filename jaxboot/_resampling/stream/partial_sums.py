"""Weighted sums of a part of the rows, which add up across parts, and the draws that they give.

A moment statistic is a function of the weighted sums of a few *terms* of each row, such as x and
x². Throughout, ``shapes`` lists the shape of each term.

Each part centres and scales its rows in a *frame* of its own, so that float32 serves its *kernel*,
the compiled program that takes the sums. Two parts are added in float64, once the smaller has been
moved into the frame of the larger.

A *metric* is one column, for a statistic that treats each column apart. ``ByMetric`` wraps such a
statistic when the columns have different missing values. Its last term counts the entries that are
present, so each metric has a total weight of its own.

An ``Accumulator``, which bootstraps rows that arrive in batches, keeps such parts in place of the
rows. So does the bootstrap of rows that are sharded over devices. *Groups* are those of ``by=``,
and *gaps* are missing values.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboot._core.tree import Layout, table_of
from jaxboot._core.types import FLOAT32, FLOAT64, AnyArray, Numbers, Shape, namespace
from jaxboot._resampling.draw.sums import Finisher
from jaxboot.stats import ByMetric, Frame, Moment, broadcastable


class Part(NamedTuple):
    """The weighted sums of some rows in every resample, and the frame that they were taken in."""

    frame: Frame
    # The axes are (resample, group, term). The data's own sums come before the resamples', and
    # the total weight after the terms.
    sums: Numbers
    tallies: Numbers  # the counts of rows and outcomes that intervals need; see ``tallies.py``


class Values(NamedTuple):
    """A statistic, less an ``origin`` that would cost it digits.

    ``origin`` and ``estimate`` have an axis of groups and then the statistic's own axes.
    ``replicates`` has an axis of resamples before those.
    """

    origin: AnyArray
    estimate: AnyArray
    replicates: AnyArray


def kernel_dtype(statistic: Moment, has_groups: bool = False) -> np.dtype:
    """Return the float type in which a part's weighted sums are taken.

    The rows are not kept, so sums that lose their digits cannot be taken again. Float32 is
    therefore only for a statistic that is always accurate in the part's own frame, which it
    declares by ``resolves_any_part``. Groups share one frame, which may suit none of them, and so
    they get float64.
    """
    return FLOAT32 if statistic._switches.resolves_any_part and not has_groups else FLOAT64


def _terms_and_total(shapes: tuple[Shape, ...], part: Part) -> tuple[Any, AnyArray]:
    """Split the sums into those of each term and the total weight.

    The axes of resamples and groups are flattened into one first axis. This is the form in which a
    statistic's ``rebase`` takes sums: a list with an array for each term, in the term's own shape.
    ``rebase`` rewrites such sums for another frame.
    """
    rows = part.sums.reshape(-1, part.sums.shape[-1])
    return Layout.of_list(shapes).unflatten(rows), rows[:, -1]


def rebased(statistic: Moment, shapes: tuple[Shape, ...], part: Part, frame: Frame) -> AnyArray:
    """Return the part's sums as they would be in ``frame``.

    Sums about different centres cannot be added, so parts are first moved into one frame.
    """
    terms, total = _terms_and_total(shapes, part)
    moved_terms = statistic.rebase(terms, total, part.frame, frame)
    # ``table_of`` flattens the terms and puts them side by side again.
    return table_of([*moved_terms, total]).reshape(part.sums.shape)


def totals_of(statistic: Moment, shapes: tuple[Shape, ...], sums: AnyArray) -> AnyArray:
    """Pick out the total weight: of each metric if they have gaps, and otherwise the only one.

    It takes the place of the terms on the last axis of ``sums``. The data's own totals count its
    rows, by which the larger of two parts is told, and intervals learn the size of the sample.
    """
    if isinstance(statistic, ByMetric):
        return sums[..., -1 - math.prod(shapes[-1]) : -1]
    return sums[..., -1:]


def add(statistic: Moment, shapes: tuple[Shape, ...], a: Part, b: Part) -> Part:
    """Add two parts in the frame of the larger, which suits most rows.

    This is how a batch joins the earlier rows, and how shards are merged.
    """
    where = namespace(a, b).where
    size_of_a = totals_of(statistic, shapes, a.sums[0]).sum(0)
    size_of_b = totals_of(statistic, shapes, b.sums[0]).sum(0)
    a_is_larger = size_of_a > size_of_b
    tallies = a.tallies + b.tallies
    if isinstance(statistic, ByMetric):
        # Each metric takes its frame from the part that has more of its entries.
        frame = jax.tree.map(partial(where, a_is_larger.reshape(shapes[-1])), a.frame, b.frame)
        sums = sum(rebased(statistic, shapes, side, frame) for side in (a, b))
        return Part(frame, sums, tallies)
    small = jax.tree.map(partial(where, a_is_larger[0]), b, a)
    large = jax.tree.map(partial(where, a_is_larger[0]), a, b)
    return Part(large.frame, large.sums + rebased(statistic, shapes, small, large.frame), tallies)


def with_metric_totals(
    shapes: tuple[Shape, ...], new_shapes: tuple[Shape, ...], part: Part
) -> Part:
    """Lay out the sums of rows with no missing values as ``ByMetric`` does.

    Every entry was present, so each metric's total weight is a copy of the common one. The terms
    have ``shapes`` before, and ``new_shapes`` after, of which the last is that of the metrics. A
    merge needs this when only the other side has met gaps.
    """
    terms, total = _terms_and_total(shapes, part)
    terms_by_metric = []
    for term, shape in zip([*terms, total], new_shapes, strict=True):
        zeros = np.zeros((1, *shape))
        terms_by_metric.append(broadcastable(term, zeros)[0] + zeros)
    sums = table_of([*terms_by_metric, total]).reshape(*part.sums.shape[:2], -1)
    return part._replace(sums=sums)


@np.errstate(invalid="ignore", divide="ignore")
def finish(statistic: Moment, shapes: tuple[Shape, ...], part: Part, bayesian: bool) -> Values:
    """Compute the statistic of each group from the sums of the data and of each resample.

    These are the estimate and the replicates of the result. The frame's ``scale`` restores their
    units, and its ``origin`` is kept apart. ``is_total`` marks a statistic that grows with the
    weights, such as a sum.
    """
    xp = namespace(part)
    sums = part.sums
    if bayesian or statistic._switches.is_total:
        # Rescale each resample to the data's total. Its weights then average 1, as ddof expects.
        sums = sums * (sums[:1, :, -1:] / sums[:, :, -1:])
    rows = sums.reshape(-1, sums.shape[-1])
    # The finisher gives the statistic of one row of sums, in the frame's units. True tells it that
    # the row ends in the total weight.
    finisher = Finisher.of(statistic, shapes, True, part.frame)
    of_rows: Callable[..., AnyArray] = finisher.of_rows if xp is np else jax.vmap(finisher)
    in_frame = of_rows(rows, rows[:, -1])
    values = in_frame.reshape(*sums.shape[:2], *in_frame.shape[1:]) * part.frame.scale
    origin = xp.broadcast_to(part.frame.origin, values.shape[1:])
    return Values(origin, estimate=values[0], replicates=values[1:])


def denominators_of(shapes: tuple[Shape, ...], part: Part, metrics: Shape) -> AnyArray:
    """Return the sums of the second term, with axes (1 + resample, group, metric).

    A statistic whose rows have an exposure, such as a ratio or a recall, keeps that as this term.
    One denominator may serve several of the metrics, whose shape is ``metrics``.
    """
    terms, total = _terms_and_total(shapes, part)
    by_metric = namespace(part).broadcast_to(terms[1], (len(total), *metrics))
    return by_metric.reshape(*part.sums.shape[:2], -1)


@np.errstate(invalid="ignore", divide="ignore")
def effective_units(sums: AnyArray) -> AnyArray:
    """Estimate how many independent units lie behind some sums, though nobody has counted them.

    A unit's weight has a variance of 1, so the variance of a resampled sum estimates the sum of the
    units' squared sizes. That gives Kish's effective number, (Σ size)² / Σ size². ``sums`` has axes
    (1 + resample, group, metric), with the data's own first, and the result (group, metric).
    """
    variances = ((sums[1:] - sums[0]) ** 2).mean(0)
    return namespace(sums).where(variances > 0, sums[0] ** 2 / variances, 1)
