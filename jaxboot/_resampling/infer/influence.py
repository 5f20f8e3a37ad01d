"""How much each unit moves the statistic: what BCa and calibration rest on."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import (
    brought_back,
    run_where_it_lies,
    stays_on_device,
)
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.grouping import group_maxima, group_sums
from jaxboot._core.inputs.options import require
from jaxboot._core.tree import flatten, table_of
from jaxboot._core.types import FLOAT64, AnyArray, Numbers, namespace
from jaxboot._resampling.draw.adapting import adapt_statistic
from jaxboot._resampling.draw.batches import replicate
from jaxboot._resampling.draw.engine import with_its_data
from jaxboot._resampling.draw.host import FromHost
from jaxboot._resampling.draw.plan import Plan, make_plan
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS, Replicator
from jaxboot._resampling.draw.sums import FromSums
from jaxboot._resampling.draw.weights import FromWeights
from jaxboot._resampling.sample.sample import Derived, Sample
from jaxboot.weights import Nesting, Scheme

_MAX_VALUES_AT_ONCE = 2**22
# A random function with few values, such as an accuracy, may give the same one many times running.
_CALLS_TO_SHOW_RANDOMNESS = 200
_CHANGED = (
    "The data or the statistic has changed since the bootstrap was run, and this interval needs "
    "both. Pass the bootstrap a copy, or use method='percentile'."
)


class Influence(NamedTuple):
    """A summary of the units' influence values, for each entry of the statistic.

    The sums are of the values over ``size``. Those above are of the positive values, and those
    below of the sizes of the negative ones.
    """

    size: AnyArray  # the root of the sum of their squares, which estimates the standard error
    total: AnyArray  # the sum of their sizes, of which each side has half
    squares_above: AnyArray
    squares_below: AnyArray
    cubes_above: AnyArray
    cubes_below: AnyArray
    fourth_powers: AnyArray
    count: AnyArray  # type: ignore[assignment]
    df: AnyArray  # the count less the number of strata

    @property
    def skew(self) -> AnyArray:
        """The skewness of the estimate."""
        return self.cubes_above - self.cubes_below


def among_informative(influence: Influence, num_informative: Numbers) -> Influence:
    """Count only the units that bear on each entry, such as the positives of a recall."""
    xp = namespace(influence, num_informative)
    count = xp.maximum(xp.minimum(influence.count, num_informative), 1)
    df = xp.maximum(influence.df - influence.count + count, 1)
    # The jackknife's factor of (n - 1) / n must be of those units too.
    factor = (1 - 1 / xp.maximum(count, 2)) / (1 - 1 / xp.maximum(influence.count, 2))
    return influence._replace(size=influence.size * factor, count=count, df=df)


def influence_of(sample: Sample) -> Influence:
    """Take it from the statistic's own influence function, or failing that from the jackknife."""
    step = columns_at_once(sample)
    if step is None:
        return with_its_data(_influence, sample)
    width = max(array.shape[-1] if array.ndim == 2 else 1 for array in sample.data)

    def of_columns(columns: np.ndarray) -> list[AnyArray]:
        data = run_where_it_lies(_some_columns, sample.data, columns, width)
        estimate = sample.estimate.reshape(-1, width)[:, columns]
        part = with_its_data(_influence, sample._replace(data=data, estimate=estimate.ravel()))
        return [array.reshape(estimate.shape) for array in part]

    parts = map(of_columns, np.split(np.arange(width), range(step, width, step)))
    return Influence(*(table_of(arrays).ravel() for arrays in zip(*parts, strict=True)))


def columns_at_once(sample: Sample) -> int | None:
    """The jackknife of a long, wide table would be as large as the table, in several copies.

    So this says how many columns to take at a time, unless all fit or they cannot be taken apart.
    """
    arrays = jax.tree.leaves(sample.data)
    if sample.derived or sample.design.is_stack or not sample.statistic.columnwise:
        return None
    if any(x.ndim > 2 for x in arrays):
        return None
    step = max(_MAX_VALUES_AT_ONCE // len(arrays[0]), 1)
    return step if any(x.ndim == 2 and x.shape[1] > step for x in arrays) else None


def _some_columns(
    data: tuple[AnyArray, ...], columns: AnyArray, width: int
) -> tuple[AnyArray, ...]:
    return tuple(x.take(columns, 1) if x.shape[1:] == (width,) else x for x in data)


def traced_again(sample: Sample) -> Sample:
    """Adapt a user's function afresh, for a question that calls it on arguments of new shapes."""
    sample = brought_back(sample)
    mode = Mode.of(sample)
    dtype = sample.dtype if mode.eager else jax.dtypes.canonicalize_dtype(sample.dtype)
    sample, mode = adapt_statistic(sample, mode.in_type(dtype), may_use_host=False)
    if sample.statistic._switches.sees_raw_data and mode.eager and stays_on_device(sample.data):
        # ``plan_again`` will run inside a program, where it can raise nothing.
        require(not _differ(*with_its_data(_present_estimate, sample), sample.estimate), _CHANGED)
    return sample


def _present_estimate(sample: Sample) -> tuple[AnyArray, AnyArray]:
    return _estimate_and_scale(plan_again(sample, ())[1])


def _estimate_and_scale(plan: Plan) -> tuple[AnyArray, AnyArray]:
    return plan.origin + plan.scale * plan.estimate, plan.scale


def plan_again(sample: Sample, shortcuts: tuple[str, ...], count: int = 0) -> tuple[Sample, Plan]:
    """Plan at full precision, and with no derivative."""
    mode = Mode.of(sample)
    mode = mode.traced() if sample.statistic._closes_over_tracers else mode
    if mode.eager:
        sample = brought_back(sample)
        dtype = sample.dtype if sample.statistic._switches.sees_raw_data else FLOAT64
    else:
        sample, dtype = lax.stop_gradient(sample), jax.dtypes.canonicalize_dtype(sample.dtype)
    plan = make_plan(sample, mode.in_type(dtype), count, shortcuts)
    if mode.eager and _differ(*_estimate_and_scale(plan), sample.estimate):
        require(_draws_random_numbers(plan), _CHANGED)
    return sample, plan


def _draws_random_numbers(plan: Plan) -> bool:
    """Tell whether a function on the host varies from call to call, as the fit of a forest does."""
    host = plan.replicator
    if not isinstance(host, FromHost):
        return False
    repeats = (flatten(host.estimate(), FLOAT64) for _ in range(_CALLS_TO_SHOW_RANDOMNESS))
    return any(not np.array_equal(repeat, plan.estimate, equal_nan=True) for repeat in repeats)


def _differ(now: AnyArray, scale: AnyArray, estimate: AnyArray) -> bool:
    # An ill-posed statistic magnifies the errors of an estimate that was made in float32.
    tolerance = 1e-9 if estimate.dtype == FLOAT64 else 1e-2
    return bool((np.abs(now - estimate) > tolerance * (np.abs(now) + scale)).any())


def rerun(
    mode: Mode, replicator: Replicator, stream: AnyArray, count: int, scale: AnyArray
) -> AnyArray:
    rows = replicate(replicator, stream, count, mode, scale)
    return rows if mode.eager else lax.stop_gradient(rows)


class _Values(NamedTuple):
    """``values`` times ``factor`` is the influence of each group of units on the statistic."""

    values: AnyArray
    factor: Numbers
    groups: AnyArray


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def _influence(sample: Sample) -> Influence:
    sample, values = _values_of(sample)
    return run_where_it_lies(_summary_of, values, sample.derived, sample.design.scheme)


def _values_of(sample: Sample) -> tuple[Sample, _Values]:
    sample, plan = plan_again(sample, ("sums",))
    design, statistic = sample.design, sample.statistic
    scheme, fused = design.scheme, statistic._fuses(*sample.data)
    cheap = fused or statistic._has_influence
    mode, replicator = plan.mode, plan.replicator
    groups = scheme._jackknife_groups(scheme.size if cheap else MAX_EXACT_EVALUATIONS, mode.xp)
    if cheap and not fused:
        inner = cast(FromWeights, replicator)
        in_numpy = mode.eager and statistic._switches.in_numpy
        with mode.scope():
            slopes = (derivatives if in_numpy else _derivatives_in_jax)(inner, inner.observed)
        values = run_where_it_lies(_of_groups, brought_back(slopes), groups, plan.scale)
        return sample, _Values(values, 1.0, groups)
    scales = plan.scale.reshape(design.num_groups, -1)
    scale = np.ones(scales.shape[1]) if design.is_stack else plan.scale
    if fused and mode.eager:
        values = cast(FromSums, replicator).without_on_host(groups) * scale
    else:
        values = rerun(mode, replicator.jackknife(groups), sample.stream, len(groups), scale)
    owners = design.group_of_unit
    observed = scheme._observed * is_real_unit(scheme, scheme._stratification()[0])
    totals = group_sums(observed.astype(values.dtype), owners, design.num_groups)
    factor = groups.shape[1] / totals - 1
    if design.is_stack:
        factor = mode.xp.asarray(factor[:, None] * scales)[owners]
    return sample, _Values(values, factor, groups)


def is_real_unit(scheme: Scheme, strata: AnyArray) -> Numbers:
    """A trace keeps its empty clusters, in a stratum past all others."""
    return scheme._nesting is not None or strata < scheme.size


def _of_groups(slopes: AnyArray, groups: AnyArray, scale: AnyArray) -> AnyArray:
    return slopes[groups].sum(1) * scale


class _Units(NamedTuple):
    """Each unit's influence values, the observations that it stands for, and its stratum."""

    values: AnyArray
    mass: AnyArray
    strata: AnyArray
    num_strata: int


def _summary_of(values: _Values, derived: Derived | None, scheme: Scheme) -> Influence:
    return _summarised(_by_unit(values, derived, scheme), scheme._nesting)


def _summarised(units: _Units, nesting: Nesting | None = None) -> Influence:
    run = summarise if namespace(units.values, units.mass) is np else _summarise_in_jax
    return run(*units, nesting)


def _by_unit(found: _Values, derived: Derived | None, scheme: Scheme) -> _Units:
    values, groups = found.values * found.factor, found.groups
    for step in derived.slopes if derived else ():
        values = step(values)
    strata, num_strata = scheme._stratification()
    xp = namespace(scheme, groups)
    strata = xp.asarray(strata)[groups]
    # A group that straddles two strata belongs to neither.
    counted = (strata[:, 0] == strata[:, -1]) & is_real_unit(scheme, strata[:, 0])
    mass = xp.asarray(scheme._observed)[groups[:, 0]] * counted
    return _Units(values, mass, strata[:, 0], num_strata)


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def joint_influence(samples: tuple[Sample, ...]) -> Influence:
    """Summarise the influence of the clusters that two samples share, on what is derived from both.

    A cluster moves both samples at once, so its two influence values add up.
    """
    a, b = (
        _by_unit(brought_back(values), sample.derived, sample.design.scheme)
        for sample, values in map(_values_of, samples)
    )
    return _summarised(a._replace(values=a.values + b.values))


def derivatives(inner: FromWeights, unit_weights: AnyArray) -> AnyArray:
    """Of the statistic in each unit's weight."""
    rows = inner.statistic.influence(
        inner.constants, inner.prepared, inner.row_weights(unit_weights)
    )
    rows = rows.reshape(len(rows), -1).astype(inner.dtype)
    zeros = namespace(rows).zeros((len(unit_weights), rows.shape[1]), rows.dtype)
    return inner.design.add_to_units(zeros, rows, slice(None))


_derivatives_in_jax = Kernel(derivatives)


def summarise(
    values: AnyArray,
    mass: AnyArray,
    strata: AnyArray,
    num_strata: int,
    nesting: Nesting | None = None,
) -> Influence:
    """``values`` are centred within strata. Row ``i`` stands for ``mass[i]`` observations.

    With a nesting, each group is summarised apart, and its entries follow the last one's.
    """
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

    owners, num_groups = (None, 1) if nesting is None else (nesting.groups, nesting.count)
    groups = None if nesting is None else xp.asarray(owners)[strata]

    def inner(a: AnyArray, b: AnyArray) -> AnyArray:
        if xp is np and nesting is None:
            return np.einsum("ij,ij->j", a, b)[None]
        return group_sums(a * b, groups, num_groups)

    unit = xp.maximum(group_maxima(xp.abs(values), groups, num_groups), 0)
    divisor = xp.where(unit > 0, unit, 1)
    values /= divisor if nesting is None else divisor[groups]
    above = xp.maximum(values, 0)
    below = above - values
    sums = []
    for side in above, below:
        weighted = mass * side
        squares = inner(weighted, side)
        weighted *= side
        cubes = inner(weighted, side)
        weighted *= side
        sums.append((inner(mass, side), squares, cubes, inner(weighted, side)))
    firsts, seconds, thirds, fourths = zip(*sums, strict=True)
    square = xp.where(unit > 0, sum(seconds), 1)
    count = group_sums(totals, owners, num_groups) + xp.zeros_like(unit)
    num_occupied = group_sums((totals > 0).astype(count.dtype), owners, num_groups)
    summary = Influence(
        size=unit * xp.sqrt(square),
        total=sum(firsts) / xp.sqrt(square),
        squares_above=seconds[0] / square,
        squares_below=seconds[1] / square,
        cubes_above=thirds[0] / square**1.5,
        cubes_below=thirds[1] / square**1.5,
        fourth_powers=sum(fourths) / square**2,
        count=count,
        df=xp.maximum(count - num_occupied, 1),
    )
    return Influence(*(array.ravel() for array in summary))


_summarise_in_jax = Kernel(summarise, ("num_strata",))
