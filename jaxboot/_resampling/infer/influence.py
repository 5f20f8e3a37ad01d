"""How much each unit moves the statistic: what BCa and the expanded interval rest on."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import brought_back, is_resident, precise
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.execution.tiles import group_sums
from jaxboot._core.inputs.options import require
from jaxboot._core.tree import table_of
from jaxboot._core.types import FLOAT64, AnyArray, namespace
from jaxboot._resampling.draw.batches import replicate
from jaxboot._resampling.draw.plan import Plan, make_plan
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS, Replicator
from jaxboot._resampling.draw.sums import FromSums
from jaxboot._resampling.draw.weights import FromWeights
from jaxboot._resampling.sample.sample import Sample

_MAX_VALUES_AT_ONCE = 2**22


class Influence(NamedTuple):
    """A summary of the units' influence values, for each entry of the statistic."""

    size: AnyArray  # the root of the sum of their squares, which estimates the standard error
    skew: AnyArray  # the sum of their cubes, over the cube of that
    peak: AnyArray  # the same of their fourth powers
    # Where a few large values stand against many small ones: their typical size, with its sign.
    event: AnyArray
    total: AnyArray  # the sum of their absolute values
    count: AnyArray
    freedom: AnyArray  # the count less the number of strata


def influence_of(sample: Sample) -> Influence:
    """From the statistic's own influence function, or failing that from the jackknife."""
    with precise(sample.data):
        return _by_columns(sample)


def _by_columns(sample: Sample) -> Influence:
    arrays = jax.tree.leaves(sample.data)
    width = max(array.shape[-1] if array.ndim == 2 else 1 for array in arrays)
    step = max(_MAX_VALUES_AT_ONCE // len(arrays[0]), 1)
    if (
        sample.derived
        or not sample.statistic.columnwise
        or width <= step
        or any(x.ndim > 2 for x in arrays)
    ):
        return _influence(sample)

    # The jackknife of a long, wide table would be as large as the table, in several copies.
    def of_columns(columns: slice) -> list[AnyArray]:
        data = tuple(a[:, columns].copy() if a.shape[1:] == (width,) else a for a in sample.data)
        estimate = sample.estimate.reshape(-1, width)[:, columns]
        part = _influence(sample._replace(data=data, estimate=estimate.ravel()))
        return [array.reshape(estimate.shape) for array in part]

    parts = [of_columns(slice(start, start + step)) for start in range(0, width, step)]
    return Influence(*(table_of(arrays).ravel() for arrays in zip(*parts, strict=True)))


def plan_again(sample: Sample, shortcuts: tuple[str, ...], count: int = 0) -> tuple[Sample, Plan]:
    """At full precision, and with no derivative."""
    sample = brought_back(sample) if runs_now(sample) else lax.stop_gradient(sample)
    mode = Mode.of(sample, home=home_of(sample.data) if is_resident(sample.data) else None)
    dtype = FLOAT64 if mode.eager and not sample.statistic.sees_raw_data else sample.dtype
    dtype = dtype if mode.eager else jax.dtypes.canonicalize_dtype(dtype)
    plan = make_plan(sample, mode.in_type(dtype), count, shortcuts)
    # A function on the host may draw random numbers, as many models do when they are fitted.
    if plan.mode.eager and not sample.statistic.on_host:
        now = plan.origin + plan.scale * plan.estimate
        # An ill-posed statistic magnifies the errors of an estimate that was made in float32.
        tolerance = 1e-9 if sample.estimate.dtype == FLOAT64 else 1e-2
        require(
            not (abs(now - sample.estimate) > tolerance * (abs(now) + plan.scale)).any(),
            "The data or the statistic has changed since the bootstrap was run, and this interval "
            "needs both. Pass the bootstrap a copy, or use method='percentile'.",
        )
    return sample, plan


def rerun(
    mode: Mode, replicator: Replicator, stream: Array, count: int, scale: AnyArray
) -> AnyArray:
    rows = replicate(replicator, stream, count, mode, scale)
    return rows if mode.eager else lax.stop_gradient(rows)


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def _influence(sample: Sample) -> Influence:
    sample, plan = plan_again(sample, ("sums",))
    scheme, statistic = sample.design.scheme, sample.statistic
    fused = statistic.fuses(*sample.data)
    cheap = fused or statistic.has_influence
    groups = scheme.jackknife_groups(scheme.size if cheap else MAX_EXACT_EVALUATIONS)
    mode, replicator = plan.mode, plan.replicator
    on_host = mode.eager and not is_resident(sample.data)
    if cheap and not fused:
        inner = cast(FromWeights, replicator)
        slopes = derivatives if on_host and statistic.in_numpy else _derivatives_in_jax
        with mode.scope():
            values = brought_back(slopes(inner, inner.observed))[groups].sum(1) * plan.scale
    else:
        if fused and on_host:
            left_out = cast(FromSums, replicator).without_on_host(groups) * plan.scale
        else:
            left_out = rerun(
                mode, replicator.jackknife(groups), sample.stream, len(groups), plan.scale
            )
        values = left_out * (groups.shape[1] / scheme.observed.sum(dtype=left_out.dtype) - 1)
    if sample.derived is not None:
        with precise(values):
            values = chained(values, sample.derived.slopes)
    strata, num_strata = scheme.stratification()
    xp = namespace(scheme, groups)
    strata = xp.asarray(strata)[groups]
    # A group that straddles two strata belongs to neither. A trace's empty clusters lie past all.
    counted = (strata[:, 0] == strata[:, -1]) & (strata[:, 0] < scheme.size)
    mass = xp.asarray(scheme.observed)[groups[:, 0]] * counted
    with precise(values):
        run = summarise if namespace(values, mass) is np else _summarise_in_jax
        return mode.fetch(run(values, mass, strata[:, 0], num_strata))


def chained(values: AnyArray, slopes: AnyArray) -> AnyArray:
    """Influence on a function of the statistic. An undefined entry spoils only what uses it."""
    xp = namespace(values, slopes)
    finite, slopes = xp.isfinite(values), xp.asarray(slopes, values.dtype)
    spoilt = (~finite).astype(values.dtype) @ abs(slopes).T > 0
    return xp.where(spoilt, np.nan, xp.where(finite, values, 0) @ slopes.T)


def derivatives(inner: FromWeights, unit_weights: AnyArray) -> AnyArray:
    """Of the statistic in each unit's weight."""
    rows = inner.statistic.influence(
        inner.constants, inner.prepared, inner.row_weights(unit_weights)
    )
    rows = rows.reshape(len(rows), -1).astype(inner.dtype)
    zeros = namespace(rows).zeros((len(unit_weights), rows.shape[1]), rows.dtype)
    return inner.design.add_to_units(zeros, rows, slice(None))


_derivatives_in_jax = Kernel(derivatives)


def summarise(values: AnyArray, mass: AnyArray, strata: AnyArray, num_strata: int) -> Influence:
    """``values`` are centred within strata. Row ``i`` stands for ``mass[i]`` observations."""
    xp = namespace(values, mass, strata)
    # NumPy reduces a narrow table a row at a time, unless each column is one run of memory.
    values = values if xp is jnp else np.asfortranarray(values)
    mass, finite = xp.asarray(mass).astype(values.dtype)[:, None], xp.isfinite(values)
    if xp is jnp or not (finite.all() and mass.all()):
        mass = xp.where(finite, mass, 0)
        values = xp.where(mass > 0, values, 0)
    totals = group_sums(mass, strata, num_strata)
    means = group_sums(mass * values, strata, num_strata) / xp.where(totals > 0, totals, 1)
    values = values - (means if num_strata == 1 else means[strata])
    values *= mass > 0
    sizes = xp.abs(values)
    unit = sizes.max(0)
    divisor = xp.where(unit > 0, unit, 1)
    values /= divisor

    def inner(a: AnyArray, b: AnyArray) -> AnyArray:
        return (a * b).sum(0) if xp is jnp else np.einsum("ij,ij->j", a, b)

    weighted = mass * values
    total, lean = (inner(x, sizes) / divisor for x in (mass, weighted))
    weighted *= values
    total, second = (xp.where(unit > 0, x, 1) for x in (total, weighted.sum(0)))
    weighted *= values
    count = totals.sum(0) + xp.zeros_like(unit)
    return Influence(
        size=unit * xp.sqrt(second),
        skew=weighted.sum(0) / second**1.5,
        peak=inner(weighted, values) / second**2,
        event=2 * unit * lean / total,
        total=unit * total,
        count=count,
        freedom=xp.maximum(count - (totals > 0).sum(0).astype(count.dtype), 1),
    )


_summarise_in_jax = Kernel(summarise, ("num_strata",))
