"""Draws the estimate and the bootstrap replicates of one sample.

A ``Sample`` holds the data, the statistic, the random stream and the design, whose *scheme* draws a
weight for each row or cluster. A sample that holds all the groups of ``by=`` is a *stack*.
``make_plan`` computes the estimate and chooses a *replicator*, which ``replicate`` runs over all
the resamples. Each replicate is a flat row of *entries*. It is computed in the statistic's *frame*,
with a centre and scale taken out of the data, so that the compiled *kernel* works on numbers near
1.

The call's ``Mode`` selects one of three paths. An *eager* call, outside ``jit``, prepares in NumPy
on the *host*, around the kernel. A traced call does all its work in JAX. An eager call on a large
device array runs the traced path under one ``jit``.

Eager calls compute in float32 where that looks safe, and start again in float64 if the replicates
show that it was not. It is not safe beside an *outlier*, a value so far beyond the rest that
float32 could not resolve them.
"""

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
from jaxboot._resampling.sample.pooled import expanded_for_sweep, pool_ties
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import UserStatistic, cast_raw_data
from jaxboot.weights import LONG, LongMultinomial, Multinomial

T = TypeVar("T")

# Float32 is too coarse for replicates whose range is under this share of their size.
_LEAST_RELATIVE_RANGE = 2**-11


class Draws(NamedTuple):
    """A statistic's estimate and replicates, with its entries flattened.

    Both are kept as distances from ``origin``, since adding that would cost them digits.
    """

    mode: Mode
    samples: tuple[Sample, ...]  # from which they were drawn
    name: str  # of the statistic
    layout: Layout  # which gives a flat row the statistic's own structure again
    origin: AnyArray  # (entries,)
    estimate: AnyArray  # (entries,)
    replicates: AnyArray  # (resamples, entries)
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
    """Compute the sample's estimate and ``num_resamples`` bootstrap replicates of it.

    The sample inside the result is the one that was in fact drawn from, so that a later step, such
    as the jackknife, can run the same statistic in the same precision. Every bootstrap and
    comparison of data in memory gets its replicates here.
    """
    count = whole_number("num_resamples", num_resamples)
    # A user's function is traced here, or else marked ``on_host``, for Python to call each time.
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
    # A scheme whose resamples are smaller than the data gives a factor that corrects their spread.
    factor = sample.design.scheme.rescaling()
    if factor is not None:
        rows = run_where_it_lies(_rescaled, rows, drawn.estimate, factor)
    if isinstance(statistic, UserStatistic) and statistic._switches.on_host and mode.eager:
        # The result may call the function later, so it keeps a snapshot of the variables it reads.
        statistic = statistic.with_frozen_function()
    estimate = (drawn.origin + drawn.estimate).astype(drawn.precision)
    sample = sample._replace(
        statistic=statistic, estimate=estimate, has_outlier=drawn.has_outlier, dtype=drawn.dtype
    )
    return Draws(
        mode=mode.with_dtype(drawn.dtype),
        samples=(sample,),
        name=statistic.name,
        layout=drawn.layout,
        origin=drawn.origin,
        estimate=drawn.estimate,
        replicates=rows,
        labels=drawn.labels,
    )


def _cheapest(sample: Sample, mode: Mode) -> Sample:
    """Return an equivalent sample whose replicates have the same law, and are faster to draw.

    ``pool_ties`` may merge equal rows into frequencies, ``expanded_for_sweep`` may spell small
    frequencies out as rows, and long data gets a scheme that reads its rows in order. A ``rowwise``
    sample is left alone: its user asked for that, or it is too short to gain.
    """
    if sample.rowwise:
        return sample
    if mode.eager:
        sample = pool_ties(sample)
    if not sample.is_pooled:
        sample = expanded_for_sweep(sample)
    scheme = sample.design.scheme
    if type(scheme) is Multinomial and scheme.size >= LONG:
        design = sample.design._replace(scheme=LongMultinomial(size=scheme.size))
        return sample._replace(design=design)
    return sample


def _rescaled(rows: AnyArray, estimate: AnyArray, factor: float) -> AnyArray:
    """Multiply each replicate's distance from the estimate by ``factor``.

    This applies a scheme's own correction of the spread. ``rows`` has shape (resamples, entries),
    and ``estimate`` (entries,).
    """
    return estimate[None] + factor * (rows - estimate[None])


def _of_plan(plan: Plan, rows: AnyArray) -> _Drawn:
    """Put a plan's estimate beside its replicates, ``rows``, which are already scaled.

    Both the eager and the traced path end here, so that they return one form. The estimate is
    multiplied by the frame's scale too. Labels exist only if a function on the host returned a
    pandas Series.
    """
    labels = plan.replicator.caller.labels if isinstance(plan.replicator, FromHost) else None
    names = None if labels is None else tuple(map(str, labels))
    return _Drawn(
        origin=plan.origin,
        estimate=plan.estimate * plan.scale,
        replicates=rows,
        has_outlier=plan.has_outlier,
        layout=plan.layout,
        dtype=plan.mode.dtype,
        precision=plan.estimate.dtype,
        labels=names,
    )


def _draw_eagerly(sample: Sample, count: int, mode: Mode) -> _Drawn:
    """Draw from concrete data, and start again in float64 if float32 proves too coarse.

    This is the usual path of a call outside ``jit``. A type that the caller has asked for is never
    changed.
    """
    plan = make_plan(sample, mode, count)
    # This raises if the estimate shows that the statistic cannot be fitted to the data.
    sample.statistic._check_estimate(plan.estimate)
    may_widen = mode.dtype is None and plan.mode.dtype == FLOAT32
    gives_up = _is_blurred if may_widen else None
    # The run stops, and gives None, if ``gives_up`` is true of its first replicates.
    rows = replicate(plan.replicator, sample.stream, count, plan.mode, plan.scale, gives_up)
    if rows is None:
        return _draw_eagerly(sample, count, mode.with_dtype(FLOAT64))
    return _of_plan(plan, rows)


def _draw_in_a_trace(sample: Sample, count: int, mode: Mode) -> _Drawn:
    """Draw inside a JAX trace, where bad data can raise no error.

    It makes the estimate and all the replicates NaN instead, since a resample that missed a bad row
    would look plausible.
    """
    plan = make_plan(sample, mode, count)
    dtype = np.result_type(plan.mode.dtype, traced_float(sample.data))
    scale = jnp.asarray(plan.scale, dtype)
    drawn = _of_plan(plan, replicate(plan.replicator, sample.stream, count, plan.mode, scale))
    valid = _are_valid(sample, plan.layout.size)
    return drawn._replace(
        estimate=jnp.where(valid, drawn.estimate, jnp.nan).astype(dtype),
        replicates=jnp.where(valid, drawn.replicates, jnp.nan).astype(dtype),
        origin=jnp.asarray(plan.origin, dtype),
    )


def _are_valid(sample: Sample, num_entries: int) -> Flag:
    """Tell whether a traced call's options are sound, and its data finite.

    A stack gets a flag for each of its ``num_entries`` entries, which goes by that entry's group
    alone. A group also needs at least two rows. ``_draw_in_a_trace`` turns whatever fails into NaN.
    """
    design = sample.design
    # NumPy's arrays were checked as they were read. Bad traced options clear ``design.valid``.
    arrays = [x for x in jax.tree.leaves(sample.data) if isinstance(x, jax.Array)]
    if not design.is_stack:
        are_finite = [jnp.isfinite(x).all() for x in arrays]
        return jnp.array([*are_finite, design.valid]).all()
    groups = design.group_of_row
    num_groups = design.num_groups
    valid = group_sums(np.ones(len(groups), np.int32), groups, num_groups) > 1
    for x in arrays:
        is_bad_row = (~jnp.isfinite(x)).reshape(len(x), -1).any(1)
        valid = valid & (group_sums(is_bad_row.astype(np.int32), groups, num_groups) == 0)
    return jnp.repeat(valid & design.valid, num_entries // num_groups)


def _draw_on_device(sample: Sample, count: int, mode: Mode) -> _Drawn:
    """Draw eagerly from a large device array, by the traced path under one ``jit``.

    That spares copying the data to the host. The precision is chosen as in any eager call: if the
    caller has named none, a run in float32 is repeated in float64 when it meets an outlier or
    proves too coarse.
    """
    # JAX's x64 mode counts as asking for float64. None leaves the choice to the program.
    dtype = FLOAT64 if mode.dtype is None and default_float() == FLOAT64 else mode.dtype
    if dtype is not None:
        with mode.with_dtype(dtype).scope():
            # Frequencies too large for 32 bits are refused here, since the trace could not raise.
            check_total(sample.design)
    sample = sample._replace(dtype=dtype)
    drawn, is_blurred = run_where_data_lies(_draw_and_judge, sample, count, dtype, mode.mesh)
    if dtype is None and drawn.dtype == FLOAT32 and (drawn.has_outlier or is_blurred):
        return _draw_on_device(sample, count, mode.with_dtype(FLOAT64))
    return drawn


def _draw_and_judge(
    sample: Sample, count: int, dtype: np.dtype | None, mesh: Mesh | None
) -> tuple[_Drawn, AnyArray]:
    """Draw in a trace, and also return whether float32 would blur these replicates.

    With no ``dtype``, the kernel uses float32 if that suits the statistic and the design. This is
    the program that ``_draw_on_device`` compiles. Judging inside it spares copying the replicates
    to the host.
    """
    if dtype is None:
        frame = sample.statistic._frame_for(sample.data)
        dtype = FLOAT32 if suits_float32(sample, frame) else FLOAT64
    drawn = _draw_in_a_trace(sample, count, Mode(False, dtype, mesh=mesh))
    return drawn, _is_blurred(drawn.replicates[:ROWS_INSPECTED].T)


def run_where_data_lies(function: Callable[..., T], samples: PyTree, *args: PyTree) -> T:
    """Return ``function(samples, *args)``, for a sample or a tuple of them, where the data lies.

    For data on the host, or in a trace, that is a plain call. For large device arrays the function
    runs as one compiled program. A built-in statistic then prepares in float64, as it would in
    NumPy, and a user's function keeps the type in which it was drawn. The draws, the jackknife and
    the permutation test all go through this, so that large data is never copied to the host.
    """
    each = samples if isinstance(samples, tuple) else (samples,)
    if not stays_on_device([sample.data for sample in each]):
        return function(samples, *args)
    sees_raw_data = each[0].statistic._switches.sees_raw_data
    dtype = each[0].dtype
    if sees_raw_data:
        # This comes before the trace, as only concrete integers show whether sums would overflow.
        with jax.enable_x64(dtype == FLOAT64):
            each = tuple(sample._replace(data=cast_raw_data(sample.data, dtype)) for sample in each)
    samples = each if isinstance(samples, tuple) else each[0]
    needs_x64 = not sees_raw_data or dtype == FLOAT64
    return run_on_device(_on_wide_data, function, samples, args, x64=needs_x64)


def _on_wide_data(function: Callable[..., T], samples: PyTree, args: tuple[PyTree, ...]) -> T:
    """Call the function with each sample widened by ``Sample.in_float64``.

    This is the body of the program that ``run_where_data_lies`` compiles. A built-in statistic's
    data is cast to float64 inside it, and a user's function keeps its own.
    """
    wide = jax.tree.map(Sample.in_float64, samples, is_leaf=lambda node: isinstance(node, Sample))
    return function(wide, *args)


@np.errstate(invalid="ignore")
def _is_blurred(columns: AnyArray) -> AnyArray:
    """Tell whether float32 is too coarse for these replicates, of shape (entries, resamples).

    It is if some entry varies so little beside its size that rounding would exceed the Monte Carlo
    error, or has a replicate that is not finite, which float32 may have lost. An eager call then
    starts again in float64.
    """
    ranges = columns.max(1) - columns.min(1)
    least_ranges = _LEAST_RELATIVE_RANGE * namespace(columns).abs(columns[:, 0])
    # A single replicate has no range to judge, and need only be finite.
    is_resolved = ranges >= (least_ranges if columns.shape[1] > 1 else 0)
    return ~(is_resolved & (ranges < np.inf)).all()
