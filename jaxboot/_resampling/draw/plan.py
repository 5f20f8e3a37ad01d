"""Chooses a precision, and the fastest way to make a sample's replicates.

A *sample* holds the data, the statistic and the design, whose *scheme* draws a weight for each row
or cluster. One that holds all the groups of ``by=`` is a *stack*. A ``Replicator`` computes the
statistic of each resample, a batch at a time in a compiled *kernel*.

The kernel works within the statistic's *frame*: an origin and a scale that are taken out first, so
that it sees numbers near 1. Float32 is then often enough, unless the data has an *outlier*, a value
so far beyond the rest that float32 could not resolve them beside it. The call's ``Mode`` says
whether it is traced or *eager*, outside ``jit``, and holds the float type once one is named.
"""

import math
from dataclasses import dataclass

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.inputs.options import require
from jaxboot._core.tree import Layout, flatten
from jaxboot._core.types import (
    FLOAT32,
    FLOAT64,
    AnyArray,
    Flag,
    as_float,
    default_float,
    traced_float,
)
from jaxboot._resampling.draw.replicators import Replicator, check_replicates
from jaxboot._resampling.draw.sums import plan_sums
from jaxboot._resampling.draw.weights import plan_weights
from jaxboot._resampling.sample.sample import Sample
from jaxboot._resampling.sample.sketch import sketch_groups
from jaxboot.stats import Frame, metric_shape
from jaxboot.weights import Design


@dataclass(frozen=True)
class Plan:
    """How to make one sample's replicates, and the estimate that goes with them.

    ``estimate`` and the replicator's rows are flat, and lie within the frame: the statistic is
    ``origin + scale * row``. ``layout`` gives a flat row the statistic's own structure again.
    """

    mode: Mode
    replicator: Replicator
    layout: Layout
    estimate: AnyArray
    origin: AnyArray
    scale: AnyArray
    has_outlier: Flag


def make_plan(
    sample: Sample, mode: Mode, count: int = 0, shortcuts: tuple[str, ...] = ("sums", "ranks")
) -> Plan:
    """Choose the replicator for ``count`` resamples of the sample, and compute the estimate.

    The bootstrap plans here before it draws, and so do the jackknife and the permutation test.

    Args:
        count: It is 0 if only the estimate or the jackknife is wanted.
        shortcuts: The ways that may be used in place of passing each resample's weights to the
            statistic. ``"sums"`` serves a function of weighted sums, and ``"ranks"`` a quantile or
            another statistic of sorted rows.
    """
    statistic = sample.statistic
    if statistic.columnwise:
        check_replicates(count, math.prod(metric_shape(sample.data)))
    frame = sample.frame()
    dtype, has_outlier = _precision(sample, frame, mode)
    typed_mode = mode.with_dtype(dtype)
    with typed_mode.scope():
        check_total(sample.design)
        if "sums" in shortcuts and statistic._runs_as_sums(*sample.data):
            replicator, estimate = plan_sums(sample, frame, typed_mode, count)
        else:
            may_use_ranks = "ranks" in shortcuts
            replicator, estimate = plan_weights(sample, frame, typed_mode, count, may_use_ranks)
    layout = Layout.of(estimate)
    # An eager call goes on in NumPy from here.
    estimate = typed_mode.fetch(estimate)
    check_replicates(count, layout.size)
    # An estimate that was computed in float64 keeps its digits, whatever the kernel's type.
    is_wide = any(x.dtype == FLOAT64 for x in jax.tree.leaves(estimate))
    return Plan(
        mode=typed_mode,
        replicator=replicator,
        layout=layout,
        origin=layout.broadcast(frame.origin),
        scale=layout.broadcast(frame.scale),
        estimate=flatten(estimate, FLOAT64 if is_wide else dtype),
        has_outlier=typed_mode.fetch(has_outlier),
    )


def suits_float32(sample: Sample, frame: Frame) -> bool:
    """Tell whether standardising makes float32 safe, unless the data has an outlier.

    Float32 is faster, so an eager call asks this when the caller has named no type. The design must
    resample single rows, all alike. The statistic then judges by their number, by its frame, and by
    whether the weights are continuous, as the Bayesian bootstrap's are.
    """
    scheme = sample.design.scheme
    # With strata, clusters or fixed weights, the replicates can vary far less than the rows do.
    plain = scheme._switches.has_equal_units and sample.design.rows_are_units
    return plain and sample.statistic._suits_float32(
        scheme.size, scheme._switches.has_continuous_weights, frame
    )


def _precision(sample: Sample, frame: Frame, mode: Mode) -> tuple[np.dtype, Flag]:
    """Return the kernel's float type, and whether the data has an outlier that may matter.

    A type that the caller has named comes first, and a trace keeps its data's. Otherwise the kernel
    gets float32 only if that suits the sample and the data has no outlier. Outliers are sought only
    where they could cost digits: in float32, or in a statistic of weighted sums. By the flag a run
    on a device is repeated in float64, and the result judges how much rounding to allow for.
    """
    statistic = sample.statistic
    if mode.dtype is not None:
        dtype = mode.dtype
    elif not mode.eager:
        dtype = traced_float(sample.data)
    elif default_float() == FLOAT32 and suits_float32(sample, frame):
        has_outlier = statistic._has_outlier(frame, *sample.data)
        return (FLOAT64 if has_outlier else FLOAT32), has_outlier
    else:
        dtype = FLOAT64
    if sample.design.is_stack:
        # A sketch is a few typical and extreme rows of each group, with the groups as columns.
        sketched = sketch_groups(sample.data, sample.design) if dtype == FLOAT32 else None
        if sketched is None:
            return dtype, False
        return dtype, statistic._has_outlier(frame, *sketched)
    matters = dtype == FLOAT32 or statistic._runs_as_sums(*sample.data)
    return dtype, statistic._has_outlier(frame, *sample.data) if matters else False


def check_total(design: Design) -> None:
    """Raise an error if the data's weights add up to more than 32-bit integers can count.

    There is no such limit in JAX's x64 mode. The weights are counts, so a resample's total would
    otherwise overflow in silence. Only frequencies or multipliers, the fixed factors on rows'
    weights, can make it so large.
    """
    counted = design.scheme._frequencies is not None or design.multipliers is not None
    if counted and not jax.enable_x64.value:
        require(
            as_float(design.observed).sum() < 2.0**31,
            "frequencies that add up to 2**31 or more need float64, and JAX's x64 mode under jit.",
        )
