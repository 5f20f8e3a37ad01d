"""Step 2, the plan: a precision, a scale, and the fastest way to make this sample's replicates."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.capacity import padded, room_for
from jaxboot._core.footprint import footprint
from jaxboot._core.functions import Trace
from jaxboot._core.mode import Mode
from jaxboot._core.options import check_size, require
from jaxboot._core.trees import Layout, flatten, table_of
from jaxboot._core.types import (
    FLOAT32,
    FLOAT64,
    AnyArray,
    PyTree,
    as_float,
    default_float,
    float_type,
    is_traced,
    namespace,
)
from jaxboot._resampling.calls import replicate
from jaxboot._resampling.replicators import (
    MAX_EXACT_EVALUATIONS,
    AllInOne,
    Finisher,
    FromRanks,
    FromRows,
    FromSums,
    FromWeights,
    Replicator,
)
from jaxboot._resampling.sample import Sample
from jaxboot.stats import Frame, Moment, evaluate, metric_shape
from jaxboot.weights import Design

_TERMS_A_BLOCK = 2**18
_MAX_VALUES = 2**30


@dataclass(frozen=True)
class Plan:
    """The statistic is ``origin + scale * row``, for ``estimate`` and for the replicator's rows."""

    mode: Mode
    replicator: Replicator
    layout: Layout
    estimate: AnyArray
    origin: AnyArray
    scale: AnyArray
    has_outlier: AnyArray


def make_plan(
    sample: Sample, mode: Mode, count: int = 0, shortcuts: tuple[str, ...] = ("sums", "ranks")
) -> Plan:
    """For ``count`` resamples; 0 if only influence is wanted. The shortcuts form no weights."""
    statistic, data, design = sample.statistic, sample.data, sample.design
    if statistic.columnwise:
        _check_replicates(count, math.prod(metric_shape(data)))
    frame = statistic.frame_for(data, design.scheme.table)
    dtype, has_outlier = _precision(sample, frame, mode)
    typed = mode.in_type(dtype)
    with typed.scope():
        _check_total(design)
        if "sums" in shortcuts and statistic.fuses(*data):
            replicator, estimate = _from_sums(sample, frame, typed, count)
        else:
            replicator, estimate = _from_weights(sample, frame, typed, count, "ranks" in shortcuts)
    if replicator is None:
        return make_plan(sample, mode.traced(), count, shortcuts)
    layout, estimate = Layout.of(estimate), typed.fetch(estimate)
    _check_replicates(count, layout.size)
    origin, scale = (_flat(part, layout) for part in frame[:2])
    precise = FLOAT64 if any(x.dtype == FLOAT64 for x in jax.tree.leaves(estimate)) else dtype
    return Plan(typed, replicator, layout, flatten(estimate, precise), origin, scale, has_outlier)


def _flat(part: AnyArray, layout: Layout) -> AnyArray:
    """An origin or a scale, with an entry for each of the statistic's."""
    shape = layout.shapes[0] if np.ndim(part) else layout.size
    return (part + np.zeros(shape, getattr(part, "dtype", float))).ravel()


def _precision(sample: Sample, frame: Frame, mode: Mode) -> tuple[np.dtype, AnyArray]:
    """Float32 where standardising makes it safe, or where the user's own arrays are float32."""
    statistic, scheme, arrays = sample.statistic, sample.design.scheme, jax.tree.leaves(sample.data)
    # Under a design the replicates can vary far less than the rows do.
    plain = scheme.plain and sample.design.rows_are_units
    if mode.dtype is not None:
        dtype = mode.dtype
    elif not mode.eager:
        dtype = np.result_type(
            *[float_type(x) for x in arrays if is_traced(x)] or [default_float()]
        )
    elif default_float() == FLOAT64:
        dtype = FLOAT64
    elif statistic.sees_raw_data:
        dtype = FLOAT64 if mode.home is None or any(x.dtype == FLOAT64 for x in arrays) else FLOAT32
    elif plain and statistic.suits_float32(scheme.size, scheme.smooth, frame):
        has_outlier = statistic.has_outlier(frame, *sample.data)
        return (FLOAT64 if has_outlier else FLOAT32), has_outlier
    else:
        dtype = FLOAT64
    matters = dtype == FLOAT32 or statistic.fuses(*sample.data)
    return dtype, statistic.has_outlier(frame, *sample.data) if matters else False


def _check_replicates(count: int, size: int) -> None:
    advice = "Lower num_resamples, or take fewer metrics at a time."
    check_size("The replicates", count * size, _MAX_VALUES, advice)


def _check_total(design: Design) -> None:
    counted = design.scheme.table is not None or design.multipliers is not None
    if counted and not jax.enable_x64.value:
        require(
            as_float(design.observed).sum() < 2.0**31,
            "frequencies that add up to 2**31 or more need float64, and JAX's x64 mode under jit.",
        )


def _from_sums(
    sample: Sample, frame: Frame, mode: Mode, count: int
) -> tuple[Replicator | None, PyTree]:
    statistic, data, design = cast(Moment, sample.statistic), sample.data, sample.design
    shapes = statistic.term_shapes(*data)
    finish = Finisher(statistic, shapes, not design.rows_are_units, frame.constants)
    width = sum(map(math.prod, finish.shapes)) + finish.last_is_total
    size, row_weights, xp = len(data[0]), design.observed, namespace(data, design)

    # On the host the float64 terms exist a block at a time, beside the table in its own type.
    step = size if xp is jnp else max(_TERMS_A_BLOCK // width, 1)
    scheme, units = design.scheme, design.scheme.size
    if mode.eager and count and scheme.pads:
        scheme = scheme.padded(scheme.capacity_for_sums(width, count, mode.hardware), mode.hardware)
    shape = scheme.size, width
    table = jnp.zeros(shape, mode.dtype) if xp is jnp else room_for(shape, mode.dtype, units)
    sums: AnyArray = 0.0
    for start in range(0, size, step):
        rows = slice(start, min(start + step, size))
        terms = statistic.terms_of(frame, *(x[rows] for x in data))
        block = table_of(terms + [xp.ones(len(terms[0]), terms[0].dtype)] * finish.last_is_total)
        table = design.add_to_units(table, block, rows)
        weights = row_weights[rows].astype(block.dtype)
        # A BLAS product would leave its threads spinning on the cores that the kernel needs next.
        sums += (
            np.einsum("i,ij->j", weights, block) if xp is np else (weights[:, None] * block).sum(0)
        )

    total = as_float(design.scheme.observed).sum()
    estimate = (
        finish.of_rows(sums[None], total)[0] if mode.eager else finish(jnp.asarray(sums), total)
    )
    apart = statistic.solves and mode.on_host and mode.hardware.stops_early and mode.mesh is None
    return FromSums(scheme, table, finish, None if count else sums, apart), estimate


def _from_weights(
    sample: Sample, frame: Frame, mode: Mode, count: int, ranks: bool
) -> tuple[Replicator | None, PyTree]:
    """With no replicator if an eager call's statistic turns out to close over traced values."""
    statistic, data, design = sample.statistic.in_kernel(), sample.data, sample.design
    # Columns that shared their ranks would be perfectly correlated, so several need real weights.
    ranks = ranks and design.scheme.draws_ranks and design.rows_are_units
    ranks = ranks and bool(statistic.levels) and data[0].size == design.scheme.size
    on_host = mode.eager and statistic.in_numpy and (ranks or not count)
    if mode.eager and statistic.pads and design.scheme.pads and not on_host:
        design = design.padded(len(data[0]), count, mode.hardware)
        data = tuple(padded(x, len(design.observed), x[0]) for x in data)
    constants, prepared = statistic.prepare_in(mode.dtype, frame, *data)
    general = (FromWeights if statistic.weighted else FromRows)(
        design, statistic, constants, prepared, mode.dtype
    )
    weights = general.row_weights(design.scheme.observed)
    if not (ranks or on_host):
        statistic, trace = statistic.inspected(constants, prepared, weights)
        if trace.closes_over_tracers and mode.eager:
            return None, None
        general = _measured(general._replace(statistic=statistic), trace, weights, mode, count)
        if statistic.sees_raw_data and mode.eager and mode.hardware.stops_early:
            return _all_in_one(general, Layout.of(trace.outputs), sample.stream, mode)
    estimate = statistic.value_of(constants, prepared, weights, mode)
    if ranks:
        return FromRanks.of(
            design.scheme, prepared.values.ravel(), sample.statistic.levels, mode
        ), estimate
    return general, estimate


def _measured(
    general: FromWeights, trace: Trace, weights: AnyArray, mode: Mode, count: int
) -> FromWeights:
    """With its footprint. What is too large, or not what its trace computes, is refused unrun."""
    _check_replicates(count or 1, sum(math.prod(aval.shape) for aval in trace.jaxpr.out_avals))
    statistic, prepared = general.statistic, general.prepared
    size = footprint(trace.jaxpr, prepared if weights is None else weights)
    if mode.eager and size.memory > (limit := max(_MAX_VALUES, 8 * general.longest_array)):
        # Fusion may spare most of the temporaries, and only XLA knows.
        compiled: Any = evaluate.lower(statistic, general.constants, prepared, weights).compile()
        needed = compiled.memory_analysis().temp_size_in_bytes // mode.dtype.itemsize
        advice = "Rewrite the statistic to work on a block of rows at a time."
        check_size("One call's temporaries", needed, limit, advice)
    if mode.eager:
        statistic.check_trace(prepared, weights, large=size.memory > 2**24)
    return general._replace(footprint=size)


def _all_in_one(
    general: FromWeights, layout: Layout, stream: AnyArray, mode: Mode
) -> tuple[Replicator, PyTree]:
    scheme, alone = general.design.scheme, Mode(True, mode.dtype, mode.home)
    # Only a posterior, whose weights are smooth, has no use for BCa.
    groups = None if scheme.smooth else scheme.jackknife_groups(MAX_EXACT_EVALUATIONS)

    def with_estimate(replicator: AllInOne) -> tuple[Replicator, PyTree]:
        row = replicate(replicator.estimate(), stream, 1, alone, np.ones(layout.size))[0]
        return replicator, layout.unflatten(row.astype(mode.dtype))

    # A function that insists on all its rows has no jackknife.
    with suppress(TypeError, ValueError, IndexError, AssertionError):
        return with_estimate(AllInOne(general, groups))
    return with_estimate(AllInOne(general, None))
