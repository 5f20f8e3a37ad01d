"""Weighted sums of a part of the rows, which add up across parts, and the draws that they give.

Each part centres and scales its rows in a frame of its own, so that float32 serves its kernel.
Two parts are added in float64, once the smaller has been moved into the frame of the larger.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.tree import Layout, table_of
from jaxboot._core.types import FLOAT32, FLOAT64, AnyArray, Numbers, Shape, namespace
from jaxboot._resampling.draw.sums import Finisher
from jaxboot._resampling.infer.traits import Traits
from jaxboot.stats import ByMetric, Frame, Moment, aligned


class Part(NamedTuple):
    frame: Frame
    # The axes are (resample, group, term). The data's own sums come before the resamples', and
    # the total weight after the terms.
    sums: Numbers


class Values(NamedTuple):
    """A statistic, less an origin that would cost it digits. Each has an axis of groups."""

    origin: AnyArray
    estimate: AnyArray
    replicates: AnyArray


def kernel_dtype(statistic: Moment, has_groups: bool = False) -> np.dtype:
    """A part cannot be redrawn, so float32 is only for what its own frame always resolves.

    Groups share one frame, which may suit none of them.
    """
    return FLOAT32 if statistic._switches.resolves_any_part and not has_groups else FLOAT64


def rebased(statistic: Moment, shapes: tuple[Shape, ...], part: Part, frame: Frame) -> AnyArray:
    """Return the part's sums as they would be in ``frame``."""
    rows = part.sums.reshape(-1, part.sums.shape[-1])
    terms, total = Layout.of_list(shapes).unflatten(rows), rows[:, -1]
    moved = table_of([*statistic.rebase(terms, total, part.frame, frame), total])
    return moved.reshape(part.sums.shape)


def totals_of(statistic: Moment, shapes: tuple[Shape, ...], sums: AnyArray) -> AnyArray:
    """Pick out the total weight: of each metric if they have gaps, and otherwise the only one."""
    if isinstance(statistic, ByMetric):
        return sums[..., -1 - math.prod(shapes[-1]) : -1]
    return sums[..., -1:]


def add(statistic: Moment, shapes: tuple[Shape, ...], a: Part, b: Part) -> Part:
    """Add two parts in the frame of the larger, which suits most rows."""
    where = namespace(a, b).where
    sizes = [totals_of(statistic, shapes, side.sums[0]).sum(0) for side in (a, b)]
    is_larger = sizes[0] > sizes[1]
    if isinstance(statistic, ByMetric):
        frame = jax.tree.map(partial(where, is_larger.reshape(shapes[-1])), a.frame, b.frame)
        return Part(frame, sum(rebased(statistic, shapes, side, frame) for side in (a, b)))
    small = jax.tree.map(partial(where, is_larger[0]), b, a)
    large = jax.tree.map(partial(where, is_larger[0]), a, b)
    return Part(large.frame, large.sums + rebased(statistic, shapes, small, large.frame))


def with_metric_totals(shapes: tuple[Shape, ...], part: Part) -> Part:
    """Lay the sums of rows with no gaps out as those of rows with some."""
    rows = part.sums.reshape(-1, part.sums.shape[-1])
    terms, total = Layout.of_list(shapes).unflatten(rows), rows[:, -1]
    widened = namespace(rows).broadcast_arrays(*aligned(*terms, total))
    return Part(part.frame, table_of([*widened, total]).reshape(*part.sums.shape[:2], -1))


@np.errstate(invalid="ignore", divide="ignore")
def finish(statistic: Moment, shapes: tuple[Shape, ...], part: Part, bayesian: bool) -> Values:
    """Compute the statistic from each row of sums. Its own shape stays on the last axes."""
    sums, xp = part.sums, namespace(part)
    if bayesian or statistic._switches.is_total:  # weights then average 1, as ddof expects too
        sums = sums * (sums[:1, :, -1:] / sums[:, :, -1:])
    rows = sums.reshape(-1, sums.shape[-1])
    finisher = Finisher.of(statistic, shapes, True, part.frame)
    of_rows: Callable[..., AnyArray] = finisher.of_rows if xp is np else jax.vmap(finisher)
    values = of_rows(rows, rows[:, -1])
    values = values.reshape(*sums.shape[:2], *values.shape[1:]) * part.frame.scale
    return Values(xp.broadcast_to(part.frame.origin, values.shape[1:]), values[0], values[1:])


def num_units(totals: AnyArray, has_ids: Numbers) -> AnyArray:
    """Count the independent units, from the total weights of the data and of its resamples.

    A unit's weight has a variance of 1, so with ids the resamples' total weights show Kish's
    effective number of units, though nobody has counted them.
    """
    xp, num_rows = namespace(totals, has_ids), totals[0]
    variances = ((totals[1:] - num_rows) ** 2).mean(0)
    effective = xp.minimum(num_rows, num_rows**2 / xp.maximum(variances, 1))
    return xp.where(has_ids, effective, num_rows)


def traits_of(
    statistic: Moment, example: Sequence[np.ndarray], values: Values, counts: Numbers
) -> Traits:
    """Return what calibration can know of rows that are gone. ``example`` holds one like them.

    ``counts`` has a row for each group, with the units of each metric or of all.
    """
    xp, (origin, estimate, replicates) = namespace(values), values
    unbounded = [np.concatenate([-2 * row, 3 * row]) for row in example]
    low, high = statistic.range_of(*unbounded)
    # A mean of 0 or 1 that no resample moves is one of outcomes that were all the same.
    is_flat = ((replicates == estimate) | xp.isnan(replicates)).all(0)
    is_outcome = (origin + estimate == 0) | (origin + estimate == 1)
    is_bounded = statistic._switches.linear or (np.all(low == 0) and np.all(high == 1))
    is_proportion = is_flat & is_outcome & is_bounded
    counts = xp.tile(counts, estimate.size // counts.size).reshape(estimate.shape)
    limits = xp.where(is_proportion, 0, low), xp.where(is_proportion, 1, high)
    traits = Traits(xp.maximum(counts, 1), *limits, is_proportion)
    return Traits._make((xp.zeros(estimate.shape) + each).ravel() for each in traits)
