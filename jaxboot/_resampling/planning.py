"""From data and a statistic to a plan for the kernel. Concrete data is prepared on the host."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._backend import is_eager, is_traced
from jaxboot._footprint import footprint
from jaxboot._inputs import AnyArray, as_float, check_size, namespace
from jaxboot._layout import Layout, flatten
from jaxboot._purity import check_pure
from jaxboot._resampling.missing import metric_shape
from jaxboot._resampling.plans import (
    Finisher,
    FunctionPlan,
    Plan,
    Prepared,
    RanksPlan,
    SumsPlan,
)
from jaxboot._resampling.sample import Sample
from jaxboot._resampling.statistics import UserStatistic
from jaxboot.stats._base import Frame, Moment, Statistic, frame_of
from jaxboot.stats._quantiles import Quantile
from jaxboot.weights._design import Design

_TERMS_A_BLOCK = 2**18
_MOST_VALUES = 2**30
_MOST_EXAMPLES = 64


@dataclass(frozen=True)
class Planned:
    """The statistic is ``origin + scale * row``, for ``estimate`` and for the plan's rows."""

    plan: Plan
    layout: Layout
    estimate: AnyArray
    origin: AnyArray = 0.0
    scale: AnyArray = 1.0
    sums: AnyArray = None  # of the terms of the data itself, for a SumsPlan


def plan_for(
    sample: Sample, dtype: np.dtype, count: int = 1, sums: bool = True, ranks: bool = True
) -> Planned:
    """``sums`` and ``ranks`` allow the two shortcuts that form no row of weights."""
    if isinstance(sample.statistic, UserStatistic):
        return _plan_function(sample.statistic, sample.data, sample.design, dtype, count)
    statistic, data, design = sample.statistic.statistic, sample.data, sample.design
    if statistic.columnwise:
        _check_replicates(count, math.prod(metric_shape(data)))
    frame = frame_of(statistic, *(_typical_rows(data, design) if statistic.columnwise else data))
    if sums and isinstance(statistic, Moment) and statistic.fuses(*data):
        plan, estimate, totals = _plan_sums(statistic, frame, data, design, dtype)
    else:
        (plan, estimate), totals = (
            _plan_prepared(statistic, frame, data, design, dtype, count, ranks),
            None,
        )
    _check_replicates(count, estimate.size)
    origin, scale = (
        namespace(part).broadcast_to(part, estimate.shape).ravel() for part in frame[:2]
    )
    return Planned(plan, Layout.of(estimate), estimate.ravel(), origin, scale, totals)


def _typical_rows(data: tuple[Any, ...], design: Design) -> Sequence[AnyArray]:
    """A frequency table's rows in proportion, with its extremes: no rare row is the centre."""
    frequencies = getattr(design.scheme, "frequencies", None)
    if frequencies is None:
        return data
    xp, running = namespace(data, frequencies), as_float(frequencies).cumsum()
    rows = xp.searchsorted(running, (np.arange(29) + 0.5) / 29 * running[-1])
    return [xp.concatenate([xp.asarray(x)[rows], x.min(0)[None], x.max(0)[None]]) for x in data]


def _plan_sums(
    statistic: Moment, frame: Frame, data: tuple[Any, ...], design: Design, dtype: np.dtype
) -> tuple[Plan, AnyArray, AnyArray]:
    first_row = statistic.terms(frame, *(as_float(array[:1]) for array in data))
    shapes = tuple(term.shape[1:] for term in first_row)
    finish = Finisher(statistic, shapes, not design.rows_are_units, frame.constants)
    width = sum(map(math.prod, shapes)) + finish.last_is_total
    size, observed, xp = len(data[0]), design.scheme.observed, namespace(data, design)
    row_weights = design.row_weights(observed)

    # On the host the float64 terms exist a block at a time, beside the table in its own type.
    step = size if xp is jnp else max(_TERMS_A_BLOCK // width, 1)
    shape = design.scheme.size, width
    table: AnyArray = jnp.zeros(shape, dtype) if xp is jnp else _aligned_zeros(shape, dtype)
    sums = 0.0
    for start in range(0, size, step):
        rows = slice(start, start + step)
        terms = statistic.terms(frame, *(as_float(array[rows]) for array in data))
        columns = [term.reshape(len(term), -1) for term in terms]
        columns += [xp.ones_like(columns[0][:, :1])] * finish.last_is_total
        block = xp.concatenate(columns, axis=1) if len(columns) > 1 else columns[0]
        table = design.add_to_units(table, block, rows)
        sums += _weighted_sum(row_weights[rows].astype(block.dtype), block)

    total = as_float(observed).sum()
    with jax.enable_x64(jax.enable_x64.value or is_eager(sums)):
        estimate = _finish(finish, sums, total)
    return SumsPlan(design.scheme, table, finish), _to_host(estimate), sums


def _weighted_sum(weights: AnyArray, table: AnyArray) -> AnyArray:
    # A BLAS product would leave its threads spinning on the cores that the kernel needs next.
    if namespace(weights, table) is np:
        return np.einsum("i,ij->j", weights, table)
    return (weights[:, None] * table).sum(0)


def _aligned_zeros(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """JAX's CPU back end uses an array in place, with no copy, if it starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@jax.jit
def _finish(finish: Finisher, sums: Array, total: Array) -> Array:
    return finish(sums, total.astype(sums.dtype))


def _plan_prepared(
    statistic: Statistic,
    frame: Frame,
    data: tuple[Any, ...],
    design: Design,
    dtype: np.dtype,
    count: int,
    ranks: bool,
) -> tuple[Plan, AnyArray]:
    prepared = frame.constants, statistic.prepare(frame, *map(as_float, data))
    prepared = jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, prepared)
    plan: Plan
    plan, estimate = _measured(FunctionPlan(design, Prepared(statistic), prepared, dtype), count)
    estimate = _to_host(estimate)
    # Columns that shared their ranks would be perfectly correlated, so several need real weights.
    one_column = ranks and design.rows_are_units and data[0].size == len(data[0])
    if isinstance(statistic, Quantile) and one_column and hasattr(design.scheme, "quantile_ranks"):
        plan = RanksPlan(design.scheme, prepared[1].values.ravel(), tuple(np.ravel(statistic.q)))
    return plan, estimate


def _plan_function(
    statistic: UserStatistic, data: tuple[Any, ...], design: Design, dtype: np.dtype, count: int
) -> Planned:
    plan, estimate = _measured(FunctionPlan(design, statistic, in_type(data, dtype), dtype), count)
    leaves = jax.tree.map(_to_host, jax.tree.leaves(estimate))
    if not leaves or any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise TypeError(f"The statistic {statistic.name} must return real numbers.")
    if not is_traced(estimate):
        _check_statistic(statistic, plan)
    return Planned(plan, Layout.of(estimate), flatten(leaves, dtype))


@jax.jit
def _evaluate(function: Prepared | UserStatistic, data: Any, weights: Any) -> Any:
    return function(data, weights)


def _check_replicates(count: int, size: int) -> None:
    advice = "Lower num_resamples, or take fewer metrics at a time."
    check_size("The replicates", count * size, _MOST_VALUES, advice)


def _observed_weights(plan: FunctionPlan) -> AnyArray:
    return plan.row_weights(plan.design.scheme.observed) if plan.function.weighted else None


def _measured(plan: FunctionPlan, count: int) -> tuple[FunctionPlan, Any]:
    """The plan with its footprint, and the estimate. Too large a call is refused unrun."""
    arguments = plan.function, plan.data, _observed_weights(plan)
    trace = _evaluate.trace(*arguments)
    _check_replicates(count, sum(math.prod(aval.shape) for aval in trace.jaxpr.out_avals))
    size = footprint(trace.jaxpr, arguments[2] if plan.function.weighted else plan.data)
    limit = max(_MOST_VALUES, 8 * plan.longest_array)
    closes_over_tracers = len(trace.jaxpr.in_avals) > len(jax.tree.leaves(arguments))
    if size.memory > limit and is_eager(arguments) and not closes_over_tracers:
        # Fusion may spare most of them, and only XLA knows.
        needed = trace.lower().compile().memory_analysis().temp_size_in_bytes
        advice = "Rewrite the statistic to work on a block of rows at a time."
        check_size("One call's temporaries", needed // plan.dtype.itemsize, limit, advice)
    return replace(plan, footprint=size), _evaluate(*arguments)


def _check_statistic(statistic: UserStatistic, plan: FunctionPlan) -> None:
    def examples() -> Iterator[tuple[Any, Any]]:
        data, weights = whole = plan.data, _observed_weights(plan)
        if plan.footprint.memory > 2**24:
            # A plain call fuses nothing. It gets all the rows only if it insists on them.
            with suppress(TypeError, ValueError):
                some = jax.tree.map(lambda array: array[:1024], whole)
                _evaluate.trace(statistic, *some)
                data, weights = some
        yield data, weights
        size, rng = len(jax.tree.leaves(data)[0]), np.random.default_rng(0)
        for _ in range(_MOST_EXAMPLES):
            rows = rng.integers(size, size=size)
            if weights is None:
                yield jax.tree.map(itemgetter(rows), data), None
            else:
                yield data, weights * np.bincount(rows, minlength=size).astype(weights.dtype)

    check_pure(
        f"your function {statistic.name!r}",
        statistic.function,
        statistic.fingerprint,
        statistic.apply,
        partial(_evaluate, statistic),
        examples,
        tuple((a.shape, a.dtype) for a in jax.tree.leaves((plan.data, _observed_weights(plan)))),
    )


def in_type(tree: Any, dtype: np.dtype) -> Any:
    """Floats in ``dtype``. Integers stay, as they may be labels, unless sums could overflow."""

    def convert(array: AnyArray) -> AnyArray:
        if array.dtype.kind in "iu" and not is_traced(array):
            largest = max(int(array.max()), -int(array.min()))
            integer: Any = np.int64 if dtype == np.float64 else np.int32
            bound = largest * (
                len(array) * largest if integer == np.int64 else max(len(array), largest)
            )
            return array.astype(integer if bound < np.iinfo(integer).max else dtype, copy=False)
        return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array

    return jax.tree.map(convert, tree)


def _to_host(array: Array) -> AnyArray:
    return array if is_traced(array) else np.asarray(array)
