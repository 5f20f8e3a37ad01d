"""Step 2, the plan: a precision, a scale, and the fastest way to make this sample's replicates."""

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
from jaxboot._resampling.sample.sketch import sketch
from jaxboot.stats import Frame, metric_shape
from jaxboot.weights import Design


@dataclass(frozen=True)
class Plan:
    """The statistic is ``origin + scale * row``, for ``estimate`` and for the replicator's rows."""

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
    """For ``count`` resamples; 0 if only influence is wanted. The shortcuts form no weights."""
    statistic, data, design = sample.statistic, sample.data, sample.design
    if statistic.columnwise:
        check_replicates(count, math.prod(metric_shape(data)))
    frame = sample.frame()
    dtype, has_outlier = _precision(sample, frame, mode)
    typed = mode.in_type(dtype)
    with typed.scope():
        check_total(design)
        if "sums" in shortcuts and statistic._fuses(*data):
            replicator, estimate = plan_sums(sample, frame, typed, count)
        else:
            replicator, estimate = plan_weights(sample, frame, typed, count, "ranks" in shortcuts)
    layout, estimate = Layout.of(estimate), typed.fetch(estimate)
    check_replicates(count, layout.size)
    origin, scale = map(layout.broadcast, frame[:2])
    kept = FLOAT64 if any(x.dtype == FLOAT64 for x in jax.tree.leaves(estimate)) else dtype
    return Plan(
        typed, replicator, layout, flatten(estimate, kept), origin, scale, typed.fetch(has_outlier)
    )


def suits_float32(sample: Sample, frame: Frame) -> bool:
    """Tell whether standardising makes float32 safe, unless the data has an outlier."""
    scheme = sample.design.scheme
    # Under a design the replicates can vary far less than the rows do.
    plain = scheme._switches.plain and sample.design.rows_are_units
    return plain and sample.statistic._suits_float32(scheme.size, scheme._switches.smooth, frame)


def _precision(sample: Sample, frame: Frame, mode: Mode) -> tuple[np.dtype, Flag]:
    """Return the kernel's type, and whether the data has an outlier that may matter."""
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
        sketched = sketch(sample.data, sample.design) if dtype == FLOAT32 else None
        return dtype, sketched is not None and statistic._has_outlier(frame, *sketched)
    matters = dtype == FLOAT32 or statistic._fuses(*sample.data)
    return dtype, statistic._has_outlier(frame, *sample.data) if matters else False


def check_total(design: Design) -> None:
    counted = design.scheme._table is not None or design.multipliers is not None
    if counted and not jax.enable_x64.value:
        require(
            as_float(design.observed).sum() < 2.0**31,
            "frequencies that add up to 2**31 or more need float64, and JAX's x64 mode under jit.",
        )
