"""Step 2, the plan: a precision, a scale, and the fastest way to make this sample's replicates."""

import math
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.footprint import footprint
from jaxboot._core.mode import Mode
from jaxboot._core.options import check_size, require
from jaxboot._core.trees import Layout, flatten, table_of
from jaxboot._core.types import (
    FLOAT32,
    FLOAT64,
    AnyArray,
    PyTree,
    Shape,
    as_float,
    default_float,
    float_type,
    is_traced,
    namespace,
)
from jaxboot._resampling.replicators import (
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
    sample: Sample, mode: Mode, count: int = 1, shortcuts: tuple[str, ...] = ("sums", "ranks")
) -> Plan:
    """The two shortcuts form no row of weights."""
    statistic, data, design = sample.statistic, sample.data, sample.design
    if statistic.columnwise:
        _check_replicates(count, math.prod(metric_shape(data)))
    frame = statistic.frame_for(data, design.scheme.table)
    dtype, has_outlier = _precision(sample, frame, mode)
    typed = mode.in_type(dtype)
    with typed.scope():
        _check_total(design)
        if "sums" in shortcuts and statistic.fuses(*data):
            replicator, estimate = _from_sums(sample, frame, typed)
        else:
            replicator, estimate = _from_weights(sample, frame, typed, count, "ranks" in shortcuts)
    if replicator is None:
        return make_plan(sample, mode.traced(), count, shortcuts)
    layout, estimate = Layout.of(estimate), typed.fetch(estimate)
    _check_replicates(count, layout.size)
    origin, scale = (
        namespace(part)
        .broadcast_to(part, layout.shapes[0] if np.ndim(part) else layout.size)
        .ravel()
        for part in frame[:2]
    )
    precise = FLOAT64 if any(x.dtype == FLOAT64 for x in jax.tree.leaves(estimate)) else dtype
    return Plan(typed, replicator, layout, flatten(estimate, precise), origin, scale, has_outlier)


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


def _from_sums(sample: Sample, frame: Frame, mode: Mode) -> tuple[Replicator | None, PyTree]:
    statistic, data, design = cast(Moment, sample.statistic), sample.data, sample.design
    finish = Finisher(
        statistic, statistic.term_shapes(*data), not design.rows_are_units, frame.constants
    )
    width = sum(map(math.prod, finish.shapes)) + finish.last_is_total
    size, row_weights, xp = len(data[0]), design.observed, namespace(data, design)

    # On the host the float64 terms exist a block at a time, beside the table in its own type.
    step = size if xp is jnp else max(_TERMS_A_BLOCK // width, 1)
    table = (jnp.zeros if xp is jnp else _aligned_zeros)((design.scheme.size, width), mode.dtype)
    sums: AnyArray = 0.0
    for start in range(0, size, step):
        rows = slice(start, start + step)
        with jax.enable_x64(xp is np or jax.enable_x64.value):  # a user's terms may call jnp
            terms = list(
                map(xp.asarray, statistic.terms(frame, *(as_float(x[rows]) for x in data)))
            )
        block = table_of(terms + [xp.ones(len(terms[0]), terms[0].dtype)] * finish.last_is_total)
        table = design.add_to_units(table, block, rows)
        weights = row_weights[rows].astype(block.dtype)
        # A BLAS product would leave its threads spinning on the cores that the kernel needs next.
        sums += (
            np.einsum("i,ij->j", weights, block) if xp is np else (weights[:, None] * block).sum(0)
        )

    with jax.enable_x64(mode.eager or jax.enable_x64.value):
        estimate = _finish(finish, sums, as_float(design.scheme.observed).sum())
    return FromSums(design.scheme, table, finish, sums), estimate


def _aligned_zeros(shape: Shape, dtype: np.dtype) -> AnyArray:
    """JAX's CPU back end uses an array in place, with no copy, if it starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@jax.jit
def _finish(finish: Finisher, sums: Array, total: Array) -> Array:
    return finish(sums, total.astype(sums.dtype))


def _from_weights(
    sample: Sample, frame: Frame, mode: Mode, count: int, ranks: bool
) -> tuple[Replicator | None, PyTree]:
    """With no replicator if an eager call's statistic turns out to close over traced values."""
    design, kind = sample.design, FromWeights if sample.statistic.weighted else FromRows
    constants, prepared = sample.statistic.prepare_in(mode.dtype, frame, *sample.data)
    general = kind(design, sample.statistic, constants, prepared, mode.dtype)
    weights = general.row_weights(design.scheme.observed)
    statistic, closes_over_tracers = sample.statistic.inspected(prepared, weights)
    if closes_over_tracers and mode.eager:
        return None, None

    # What is too large is refused before it runs.
    trace = evaluate.trace(statistic, constants, prepared, weights)
    _check_replicates(count, sum(math.prod(aval.shape) for aval in trace.jaxpr.out_avals))
    size = footprint(trace.jaxpr, prepared if weights is None else weights)
    if mode.eager and size.memory > (limit := max(_MAX_VALUES, 8 * general.longest_array)):
        # Fusion may spare most of the temporaries, and only XLA knows.
        needed = trace.lower().compile().memory_analysis().temp_size_in_bytes
        advice = "Rewrite the statistic to work on a block of rows at a time."
        check_size("One call's temporaries", needed // mode.dtype.itemsize, limit, advice)
    estimate = evaluate(statistic, constants, prepared, weights)
    if mode.eager:
        statistic.check_trace(prepared, weights, large=size.memory > 2**24)

    # Columns that shared their ranks would be perfectly correlated, so several need real weights.
    ranks &= design.scheme.draws_ranks and design.rows_are_units
    if ranks and statistic.levels and sample.data[0].size == design.scheme.size:
        return FromRanks(design.scheme, prepared.values.ravel(), statistic.levels), estimate
    return general._replace(statistic=statistic, footprint=size), estimate
