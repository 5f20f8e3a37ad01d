"""The draws: a sample's plan, run a tile of resamples at a time."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import run_on_device, run_where_it_lies, stays_on_device
from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.options import whole_number
from jaxboot._core.tree import Layout, Tree, static
from jaxboot._core.types import (
    FLOAT32,
    FLOAT64,
    AnyArray,
    Flag,
    PyTree,
    default_float,
    namespace,
    traced_float,
)
from jaxboot._resampling.draw.adapting import adapt_statistic
from jaxboot._resampling.draw.batches import ROWS_INSPECTED, replicate
from jaxboot._resampling.draw.host import FromHost
from jaxboot._resampling.draw.plan import Plan, check_total, make_plan, suits_float32
from jaxboot._resampling.sample.pooled import pool_ties, sweepable
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import UserStatistic, in_type
from jaxboot.weights import LONG, LongMultinomial, Multinomial

T = TypeVar("T")


class Draws(NamedTuple):
    """A flat estimate and replicates, less an ``origin`` that would cost them digits."""

    mode: Mode
    samples: tuple[Sample, ...]
    name: str
    layout: Layout
    origin: AnyArray
    estimate: AnyArray
    replicates: AnyArray
    labels: tuple[str, ...] | None = None  # that the statistic gave its entries


class _Drawn(Tree):
    """What running a plan gives, in a form that a compiled program can return."""

    origin: AnyArray
    estimate: AnyArray
    replicates: AnyArray
    has_outlier: Flag
    layout: Layout = static()
    dtype: np.dtype = static()  # of the kernel
    precision: np.dtype = static()  # of the estimate
    labels: tuple[str, ...] | None = static(default=None)


def draw_replicates(sample: Sample, num_resamples: int, mode: Mode) -> Draws:
    count = whole_number("num_resamples", num_resamples)
    sample, mode = adapt_statistic(_cheapest(sample, mode), mode)
    statistic = sample.statistic
    if not mode.eager:
        drawn = _draw_in_a_trace(sample, count, mode)
    elif statistic._switches.on_host or not stays_on_device(sample.data):
        drawn = _draw_eagerly(sample, count, mode)
    else:
        drawn = _draw_on_device(sample, count, mode)
        if np.isnan(drawn.estimate).any():  # NumPy's path raises the error, if there is one
            sample = sample._replace(data=jax.device_get(sample.data))
            statistic.check(*sample.data)
            drawn = _draw_eagerly(sample, count, mode)

    rows = drawn.replicates
    if (factor := sample.design.scheme.rescaling()) is not None:
        rows = run_where_it_lies(_rescaled, rows, drawn.estimate, factor)
    if isinstance(statistic, UserStatistic) and statistic._switches.on_host and mode.eager:
        statistic = statistic.as_it_is_now()
    whole = (drawn.origin + drawn.estimate).astype(drawn.precision)
    sample = sample._replace(
        statistic=statistic, estimate=whole, has_outlier=drawn.has_outlier, dtype=drawn.dtype
    )
    about = mode.in_type(drawn.dtype), (sample,), statistic.name, drawn.layout
    return Draws(*about, drawn.origin, drawn.estimate, rows, drawn.labels)


def _cheapest(sample: Sample, mode: Mode) -> Sample:
    """Return the sample in the form that draws its law fastest, unless it must stay rowwise."""
    if sample.rowwise:
        return sample
    sample = pool_ties(sample) if mode.eager else sample
    sample = sample if sample.is_pooled else sweepable(sample)
    scheme = sample.design.scheme
    if type(scheme) is Multinomial and scheme.size >= LONG:
        design = sample.design._replace(scheme=LongMultinomial(size=scheme.size))
        return sample._replace(design=design)
    return sample


def _rescaled(rows: AnyArray, estimate: AnyArray, factor: float) -> AnyArray:
    return estimate[None] + factor * (rows - estimate[None])


def _of_plan(plan: Plan, rows: AnyArray) -> _Drawn:
    labels = plan.replicator.caller.labels if isinstance(plan.replicator, FromHost) else None
    names = None if labels is None else tuple(map(str, labels))
    arrays = plan.origin, plan.estimate * plan.scale, rows, plan.has_outlier
    return _Drawn(*arrays, plan.layout, plan.mode.dtype, plan.estimate.dtype, names)


def _draw_eagerly(sample: Sample, count: int, mode: Mode) -> _Drawn:
    plan = make_plan(sample, mode, count)
    sample.statistic._check_estimate(plan.estimate)
    may_widen = mode.dtype is None and plan.mode.dtype == FLOAT32
    gives_up = _is_blurred if may_widen else None
    rows = replicate(plan.replicator, sample.stream, count, plan.mode, plan.scale, gives_up)
    return (
        _draw_eagerly(sample, count, mode.in_type(FLOAT64))
        if rows is None
        else _of_plan(plan, rows)
    )


def _draw_in_a_trace(sample: Sample, count: int, mode: Mode) -> _Drawn:
    """Bad data makes all NaN, since a resample that missed a bad row would look plausible."""
    plan = make_plan(sample, mode, count)
    dtype = np.result_type(plan.mode.dtype, traced_float(sample.data))
    rows = replicate(
        plan.replicator, sample.stream, count, plan.mode, jnp.asarray(plan.scale, dtype)
    )
    drawn = _of_plan(plan, rows)
    valid = _are_valid(sample, plan.layout.size)
    estimate, rows = (jnp.where(valid, x, jnp.nan).astype(dtype) for x in (drawn.estimate, rows))
    return drawn._replace(
        origin=jnp.asarray(plan.origin, dtype), estimate=estimate, replicates=rows
    )


def _are_valid(sample: Sample, num_entries: int) -> Flag:
    """Tell whether a trace's options and data are sound: for a stack, in each entry's group."""
    design = sample.design
    arrays = [x for x in jax.tree.leaves(sample.data) if isinstance(x, jax.Array)]
    if not design.is_stack:
        return jnp.array([*(jnp.isfinite(x).all() for x in arrays), design.valid]).all()
    groups, count = design.group_of_row, design.num_groups
    valid = group_sums(np.ones(len(groups), np.int32), groups, count) > 1
    for x in arrays:
        faults = (~jnp.isfinite(x)).reshape(len(x), -1).any(1).astype(np.int32)
        valid = valid & (group_sums(faults, groups, count) == 0)
    return jnp.repeat(valid & design.valid, num_entries // count)


def _draw_on_device(sample: Sample, count: int, mode: Mode) -> _Drawn:
    """Run the traced path in the precision that an eager call would choose."""
    dtype = FLOAT64 if mode.dtype is None and default_float() == FLOAT64 else mode.dtype
    if dtype is not None:
        with mode.in_type(dtype).scope():
            check_total(sample.design)
    sample = sample._replace(dtype=dtype)
    drawn, is_blurred = with_its_data(_draw_and_judge, sample, count, dtype, mode.mesh)
    if dtype is None and drawn.dtype == FLOAT32 and (drawn.has_outlier or is_blurred):
        return _draw_on_device(sample, count, mode.in_type(FLOAT64))
    return drawn


def _draw_and_judge(
    sample: Sample, count: int, dtype: np.dtype | None, mesh: Mesh | None
) -> tuple[_Drawn, AnyArray]:
    if dtype is None:
        frame = sample.statistic._frame_for(sample.data)
        dtype = FLOAT32 if suits_float32(sample, frame) else FLOAT64
    drawn = _draw_in_a_trace(sample, count, Mode(False, dtype, mesh=mesh))
    return drawn, _is_blurred(drawn.replicates[:ROWS_INSPECTED].T)


def with_its_data(function: Callable[..., T], samples: PyTree, *args: PyTree) -> T:
    """Return ``function(samples, *args)``, for a sample or a tuple of them, where the data lies."""
    group = samples if isinstance(samples, tuple) else (samples,)
    if not stays_on_device([sample.data for sample in group]):
        return function(samples, *args)
    is_raw, dtype = group[0].statistic._switches.sees_raw_data, group[0].dtype
    if is_raw:  # only concrete integers show whether their sums would overflow
        with jax.enable_x64(dtype == FLOAT64):
            group = tuple(sample._replace(data=in_type(sample.data, dtype)) for sample in group)
    samples = group if isinstance(samples, tuple) else group[0]
    return run_on_device(_on_wide_data, function, samples, args, x64=not is_raw or dtype == FLOAT64)


def _on_wide_data(function: Callable[..., T], samples: PyTree, args: tuple[PyTree, ...]) -> T:
    wide = jax.tree.map(Sample.in_float64, samples, is_leaf=lambda node: isinstance(node, Sample))
    return function(wide, *args)


@np.errstate(invalid="ignore")
def _is_blurred(columns: AnyArray) -> AnyArray:
    """Whether float32 rounding would exceed the Monte Carlo error, or may have lost replicates."""
    spread = columns.max(1) - columns.min(1)
    resolved = spread >= 2**-11 * namespace(columns).abs(columns[:, 0]) * (columns.shape[1] > 1)
    return ~(resolved & (spread < np.inf)).all()
