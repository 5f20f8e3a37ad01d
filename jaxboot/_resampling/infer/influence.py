"""How much each unit moves the statistic: what BCa and calibration rest on.

A unit is what is resampled: a row, a cluster, or a set of tied rows. Its influence value is the
statistic's derivative in its weight, if the statistic has one, and otherwise comes from the
jackknife. Where that is costly, it leaves out several units at a time. The values are centred
within strata, and then reduced to a few power sums for each entry of the flattened statistic, which
make an ``Influence``. BCa takes its acceleration from that. Calibration, which corrects the
replicates of a small or skewed sample for the default interval, takes the number, the skew and the
sizes of the units.

A ``Sample`` is the data and the statistic that a result keeps. Its design holds the scheme that
draws the units. A stack is one sample that holds all the groups of ``by=``, and its scheme's
nesting says which group each stratum lies in.

A result finds its influence values only when an interval needs them. So this module also plans a
finished sample again, and checks that its data has not changed in the meantime. A ``Plan`` is a
statistic made ready to run: its replicator evaluates it on resamples, measured from the plan's
origin and in the plan's scale. Its ``Mode`` gives the float type, and says whether the call is
eager, and works in NumPy, or is traced.

``run_where_data_lies`` and ``run_where_it_lies`` call a function plainly, or as one compiled
program if its arrays are large and lie on a device. ``brought_back`` makes NumPy arrays of all
other concrete ones.
"""

from types import ModuleType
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
from jaxboot._resampling.draw.engine import run_where_data_lies
from jaxboot._resampling.draw.host import FromHost
from jaxboot._resampling.draw.plan import Plan, make_plan
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS, Replicator
from jaxboot._resampling.draw.sums import FromSums
from jaxboot._resampling.draw.weights import FromWeights
from jaxboot._resampling.sample.sample import Derived, Sample
from jaxboot.weights import Nesting, Scheme

_MAX_VALUES_AT_ONCE = 2**22  # of the data in one jackknife, which bounds its memory
# A random function with few values, such as an accuracy, may give the same one many times running.
_CALLS_TO_SHOW_RANDOMNESS = 200
_CHANGED = (
    "The data or the statistic has changed since the bootstrap was run, and this interval needs "
    "both. Pass the bootstrap a copy, or use method='percentile'."
)


class Influence(NamedTuple):
    """Power sums of the units' influence values, with a number for each entry of the statistic.

    The values are divided by ``size`` first, so their squares add up to 1. The sums "above" are of
    the positive values, and those "below" of the absolute values of the negative ones.
    """

    size: AnyArray  # the root of the sum of their squares, which estimates the standard error
    total: AnyArray  # the sum of their absolute values, of which each side has half
    squares_above: AnyArray
    squares_below: AnyArray
    cubes_above: AnyArray
    cubes_below: AnyArray
    fourth_powers: AnyArray
    # The number of observations or clusters.
    count: AnyArray  # type: ignore[assignment]
    df: AnyArray  # the count less the number of strata

    @property
    def skew(self) -> AnyArray:
        """The skewness of the estimate, which BCa and calibration both correct for."""
        return self.cubes_above - self.cubes_below


def among_informative(influence: Influence, num_informative: Numbers, sample: Sample) -> Influence:
    """Count only the units that bear on each entry, such as the positives of a recall.

    The other units say nothing of the entry, so to count them would make calibration take a small
    sample for a large one. ``num_informative`` is infinite where all units bear on it.
    """
    xp = namespace(influence, num_informative)
    count = xp.maximum(xp.minimum(influence.count, num_informative), 1)
    df = xp.maximum(influence.df - influence.count + count, 1)
    if _is_differentiated(sample):
        return influence._replace(count=count, df=df)
    # The jackknife's factor of (n - 1) / n must be of those units too.
    factor = (1 - 1 / xp.maximum(count, 2)) / (1 - 1 / xp.maximum(influence.count, 2))
    return influence._replace(size=influence.size * factor, count=count, df=df)


def _is_differentiated(sample: Sample) -> bool:
    """Tell whether the values come from the statistic's own influence function, not the jackknife.

    A function of weighted sums is jackknifed even if it has one, since that is as cheap.
    """
    statistic = sample.statistic
    return statistic._has_influence and not statistic._runs_as_sums(*sample.data)


def influence_of(sample: Sample) -> Influence:
    """Summarise the influence values of a sample's units, a few columns at a time if it is large.

    They come from the statistic's own influence function, or failing that from the jackknife.
    """
    step = columns_at_once(sample)
    if step is None:
        return run_where_data_lies(_influence, sample)
    width = max(array.shape[-1] if array.ndim == 2 else 1 for array in sample.data)

    def of_columns(columns: np.ndarray) -> list[AnyArray]:
        data = run_where_it_lies(_some_columns, sample.data, columns, width)
        estimate = sample.estimate.reshape(-1, width)[:, columns]
        part = run_where_data_lies(
            _influence, sample._replace(data=data, estimate=estimate.ravel())
        )
        return [array.reshape(estimate.shape) for array in part]

    batches_of_columns = np.split(np.arange(width), range(step, width, step))
    parts = [of_columns(columns) for columns in batches_of_columns]
    return Influence(*(table_of(arrays).ravel() for arrays in zip(*parts, strict=True)))


def columns_at_once(sample: Sample) -> int | None:
    """Return how many columns to jackknife at a time, or None to take them all together.

    The jackknife of a long, wide table would be as large as the table, in several copies. Columns
    can be taken apart only if the statistic treats each on its own, and no function that may join
    them was ``derived`` from it.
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
    """Take these columns of each array that has ``width`` of them, and keep the rest whole.

    This cuts one batch from a wide table. An array that all columns share, such as one denominator,
    goes into every batch.
    """
    return tuple(x.take(columns, 1) if x.shape[1:] == (width,) else x for x in data)


def traced_again(sample: Sample) -> Sample:
    """Return the sample with a user's function adapted afresh, to be called on new shapes.

    A studentized interval and a permutation test call it inside a kernel, on other rows than the
    bootstrap did. So ``adapt_statistic`` must trace it by JAX, and may not fall back to Python. A
    built-in statistic needs no adapting.
    """
    sample = brought_back(sample)
    mode = Mode.of(sample)
    dtype = sample.dtype if mode.eager else jax.dtypes.canonicalize_dtype(sample.dtype)
    sample, mode = adapt_statistic(sample, mode.with_dtype(dtype), may_use_host=False)
    if sample.statistic._switches.sees_raw_data and mode.eager and stays_on_device(sample.data):
        # This is a user's function of data on a device. ``plan_again`` will run inside a program,
        # where it can raise nothing, so the check for changed data is made here.
        present, scale = run_where_data_lies(_present_estimate, sample)
        require(not _differ(present, scale, sample.estimate), _CHANGED)
    return sample


def _present_estimate(sample: Sample) -> tuple[AnyArray, AnyArray]:
    """Return the statistic of the data as it now stands, and a scale to judge a change by.

    ``traced_again`` checks by these that data on a device is still what was bootstrapped.
    """
    return _estimate_and_scale(plan_again(sample, shortcuts=())[1])


def _estimate_and_scale(plan: Plan) -> tuple[AnyArray, AnyArray]:
    """Return the plan's estimate in the statistic's own units, and the plan's scale.

    The check for changed data compares the first with the estimate that the sample recorded, and
    takes its tolerance from the second.
    """
    return plan.origin + plan.scale * plan.estimate, plan.scale


def plan_again(sample: Sample, shortcuts: tuple[str, ...], count: int = 0) -> tuple[Sample, Plan]:
    """Plan a sample that was drawn from already, at full precision and with no derivative.

    ``shortcuts`` names the fast paths that the plan may take, and ``count`` is the number of
    resamples to come. Return the sample as the plan sees it, and the plan. An eager call raises if
    the estimate is no longer what it was, unless the statistic is itself random.
    """
    mode = Mode.of(sample)
    # A user's function that refers to traced values gives traced results, even of concrete data.
    if sample.statistic._closes_over_tracers:
        mode = mode.traced()
    if mode.eager:
        sample = brought_back(sample)
        # Only a user's function sees the raw data, and it keeps the type in which it was drawn.
        dtype = sample.dtype if sample.statistic._switches.sees_raw_data else FLOAT64
    else:
        sample = lax.stop_gradient(sample)
        dtype = jax.dtypes.canonicalize_dtype(sample.dtype)
    plan = make_plan(sample, mode.with_dtype(dtype), count, shortcuts)
    if mode.eager and _differ(*_estimate_and_scale(plan), sample.estimate):
        require(_draws_random_numbers(plan), _CHANGED)
    return sample, plan


def _draws_random_numbers(plan: Plan) -> bool:
    """Tell whether a function on the host varies from call to call, as the fit of a forest does.

    Such a function runs in Python, because JAX cannot trace it. Its estimate changes of itself,
    which is no sign that the data has changed.
    """
    host = plan.replicator
    if not isinstance(host, FromHost):
        return False
    repeats = (flatten(host.estimate(), FLOAT64) for _ in range(_CALLS_TO_SHOW_RANDOMNESS))
    return any(not np.array_equal(repeat, plan.estimate, equal_nan=True) for repeat in repeats)


def _differ(now: AnyArray, scale: AnyArray, estimate: AnyArray) -> bool:
    """Tell whether any entry is ``now`` further from ``estimate`` than rounding explains.

    If so, the user has changed the data or the function since the bootstrap, and an interval would
    mix two samples.
    """
    # An ill-posed statistic magnifies the errors of an estimate that was made in float32.
    tolerance = 1e-9 if estimate.dtype == FLOAT64 else 1e-2
    return bool((np.abs(now - estimate) > tolerance * (np.abs(now) + scale)).any())


def replicator_values(
    mode: Mode, replicator: Replicator, stream: AnyArray, count: int, scale: AnyArray
) -> AnyArray:
    """Return ``count`` rows of a replicator's values, times ``scale``, with no derivative.

    The jackknife, the studentized interval and the permutation test all run by this, on the loop of
    compiled calls that made the bootstrap's replicates. Row ``r`` is of resample ``r``, whose
    random numbers come from the key ``stream``.
    """
    rows = replicate(replicator, stream, count, mode, scale)
    return rows if mode.eager else lax.stop_gradient(rows)


class _Values(NamedTuple):
    """Influence values that are not yet centred, for sets of units that were left out together."""

    values: AnyArray  # (set, entry), which ``factor`` multiplies to give the influence
    factor: Numbers
    groups: AnyArray  # (set, member): the units of each set, which is most often just one


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def _influence(sample: Sample) -> Influence:
    """Find and summarise the influence values of all of a sample's columns at once."""
    sample, values = _values_of(sample)
    return run_where_it_lies(_summary_of, values, sample.derived, sample.design.scheme)


def _values_of(sample: Sample) -> tuple[Sample, _Values]:
    """Return the sample as it was planned again, and its units' influence values.

    A function of sums has a cheap jackknife, and an influence function needs none. Any other
    statistic is evaluated afresh for each set that is left out, so the number of sets is capped.
    """
    # A table of weighted sums, if the statistic has one, makes leaving a unit out a subtraction.
    sample, plan = plan_again(sample, shortcuts=("sums",))
    statistic = sample.statistic
    scheme = sample.design.scheme
    fuses = statistic._runs_as_sums(*sample.data)
    # ``_has_influence`` means that the statistic defines its own influence function.
    most_sets = scheme.size if fuses or statistic._has_influence else MAX_EXACT_EVALUATIONS
    # These are the units to leave out together, as (set, member), in about so many sets at most.
    left_out = scheme._jackknife_groups(most_sets, plan.mode.xp)
    if _is_differentiated(sample):
        return sample, _by_influence_function(sample, plan, left_out)
    return sample, _by_jackknife(sample, plan, left_out, fuses)


def _by_influence_function(sample: Sample, plan: Plan, sets: AnyArray) -> _Values:
    """Return the statistic's derivatives in the units' weights, added up within each set.

    It stands in for the jackknife where a statistic defines its own ``influence``, and takes one
    evaluation for all the units.
    """
    replicator = cast(FromWeights, plan.replicator)
    # NumPy compiles nothing, so it is preferred where the statistic can take its arrays.
    in_numpy = plan.mode.eager and sample.statistic._switches.takes_numpy
    differentiate = weight_derivatives if in_numpy else _derivatives_in_jax
    with plan.mode.scope():
        slopes = differentiate(replicator, replicator.observed)
    values = run_where_it_lies(_sums_of_sets, brought_back(slopes), sets, plan.scale)
    return _Values(values, 1.0, sets)


def _by_jackknife(sample: Sample, plan: Plan, left_out: AnyArray, fuses: bool) -> _Values:
    """Return the statistic without each row of units in ``left_out``, and the jackknife's factor.

    For d of n observations left out, that factor is -(n - d) / n. It turns the statistics into
    influence values, once they are centred. ``fuses`` says that the statistic is a function of
    weighted sums.
    """
    design = sample.design
    scheme = design.scheme
    mode = plan.mode
    # Each group of a stack has a scale of its own, which goes into its units' factor.
    group_scales = plan.scale.reshape(design.num_groups, -1)
    scale = np.ones(group_scales.shape[1]) if design.is_stack else plan.scale
    if fuses and mode.eager:
        # NumPy takes each set's terms from the whole sums, so no kernel is compiled.
        values = cast(FromSums, plan.replicator).without_on_host(left_out) * scale
    else:
        jackknife = plan.replicator.jackknife(left_out)
        values = replicator_values(mode, jackknife, sample.stream, len(left_out), scale)
    group_of_unit = design.group_of_unit
    # ``_stratification`` gives each unit's stratum, and then the number of strata.
    observed = scheme._observed_counts * is_real_unit(scheme, scheme._stratification()[0])
    group_sizes = group_sums(observed.astype(values.dtype), group_of_unit, design.num_groups)
    factor = left_out.shape[1] / group_sizes - 1
    if design.is_stack:
        factor = mode.xp.asarray(factor[:, None] * group_scales)[group_of_unit]
    return _Values(values, factor, left_out)


def is_real_unit(scheme: Scheme, strata: AnyArray) -> Numbers:
    """Tell which of the units with these ``strata`` are more than padding.

    A trace cannot drop its empty clusters, so it keeps them in a stratum past all others. They must
    not count towards the size of the sample. All the units of a stack are taken as real.
    """
    return scheme._nesting is not None or strata < scheme.size


def _sums_of_sets(slopes: AnyArray, sets: AnyArray, scale: AnyArray) -> AnyArray:
    """Add up each set's derivatives, from (unit, entry) to (set, entry), and undo the scaling.

    They are then in the form of the jackknife's values, and can be summarised as those are.
    """
    return slopes[sets].sum(1) * scale


class _Units(NamedTuple):
    """Each unit's influence values, the observations that it stands for, and its stratum."""

    values: AnyArray
    mass: AnyArray
    strata: AnyArray
    num_strata: int


def _summary_of(values: _Values, derived: Derived | None, scheme: Scheme) -> Influence:
    """Finish and summarise the values in one function, which a device runs as one program."""
    return _summarised(_by_unit(values, derived, scheme), scheme._nesting)


def _summarised(units: _Units, nesting: Nesting | None = None) -> Influence:
    """Run ``influence_power_sums`` in NumPy, or as a compiled kernel if the arrays are JAX's."""
    run = influence_power_sums if namespace(units.values, units.mass) is np else _summarise_in_jax
    return run(*units, nesting)


def _by_unit(found: _Values, derived: Derived | None, scheme: Scheme) -> _Units:
    """Finish the influence values, and give each set of units its mass and its stratum.

    If a function was ``derived`` from the statistic, the chain rule carries the values over to it.
    ``influence_power_sums`` needs these. The mass is the number of observations that the set counts
    as, and is 0 for a set that is to be ignored.
    """
    values = found.values * found.factor
    if derived is not None:
        for jacobian in derived.slopes:
            values = jacobian(values)
    sets = found.groups
    stratum_of_unit, num_strata = scheme._stratification()
    xp = namespace(scheme, sets)
    strata = xp.asarray(stratum_of_unit)[sets]
    # A set that straddles two strata belongs to neither.
    is_counted = (strata[:, 0] == strata[:, -1]) & is_real_unit(scheme, strata[:, 0])
    mass = xp.asarray(scheme._observed_counts)[sets[:, 0]] * is_counted
    return _Units(values, mass, strata[:, 0], num_strata)


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def joint_influence(samples: tuple[Sample, ...]) -> Influence:
    """Summarise the influence of the clusters that two samples share, on what is derived from both.

    A cluster moves both samples at once, so its two influence values add up. A comparison of groups
    that share clusters needs this, since their errors are not independent.
    """
    a, b = (
        _by_unit(brought_back(values), sample.derived, sample.design.scheme)
        for sample, values in map(_values_of, samples)
    )
    return _summarised(a._replace(values=a.values + b.values))


def weight_derivatives(inner: FromWeights, unit_weights: AnyArray) -> AnyArray:
    """Return the statistic's derivative in each unit's weight, with axes (unit, entry).

    It is taken at ``unit_weights``, and a cluster's is the sum over its rows. ``inner`` holds the
    statistic and its prepared data. The data's own weights give the influence values, and a
    resample's give its standard error, for a studentized interval.
    """
    rows = inner.statistic.influence(
        inner.constants, inner.prepared, inner.row_weights(unit_weights)
    )
    rows = rows.reshape(len(rows), -1).astype(inner.dtype)
    zeros = namespace(rows).zeros((len(unit_weights), rows.shape[1]), rows.dtype)
    return inner.design.add_to_units(zeros, rows, slice(None))


_derivatives_in_jax = Kernel(weight_derivatives)


def influence_power_sums(
    values: AnyArray,
    mass: AnyArray,
    strata: AnyArray,
    num_strata: int,
    nesting: Nesting | None = None,
) -> Influence:
    """Centre influence values within their strata, and return their power sums.

    ``values`` has axes (unit, entry). Unit ``i`` stands for ``mass[i]`` observations, and lies in
    stratum ``strata[i]``. A nesting gives each stratum's group of ``by=``. With one, each group is
    summarised apart, and the result holds one group's entries after another's.
    """
    xp = namespace(values, mass, strata)
    values, mass, stratum_masses = _centred(values, mass, strata, num_strata, xp)
    if nesting is None:
        group_of_stratum = group_of_unit = None
        num_groups = 1
    else:
        group_of_stratum = nesting.groups
        group_of_unit = xp.asarray(group_of_stratum)[strata]
        num_groups = nesting.count

    def sum_of_products(a: AnyArray, b: AnyArray) -> AnyArray:
        if xp is np and nesting is None:
            return np.einsum("ij,ij->j", a, b)[None]
        return group_sums(a * b, group_of_unit, num_groups)

    # Dividing by the largest value keeps the fourth powers within a float's range.
    largest = xp.maximum(group_maxima(xp.abs(values), group_of_unit, num_groups), 0)
    divisor = xp.where(largest > 0, largest, 1)
    values /= divisor if nesting is None else divisor[group_of_unit]
    above = xp.maximum(values, 0)
    below = above - values
    power_sums = []
    for side in above, below:
        weighted = mass * side  # raised in place, a power at a time
        second = sum_of_products(weighted, side)
        weighted *= side
        third = sum_of_products(weighted, side)
        weighted *= side
        power_sums.append(
            (sum_of_products(mass, side), second, third, sum_of_products(weighted, side))
        )
    # Each of these is a pair: the sum above, and the sum below.
    firsts, seconds, thirds, fourths = zip(*power_sums, strict=True)

    sum_of_squares = xp.where(largest > 0, sum(seconds), 1)
    count = group_sums(stratum_masses, group_of_stratum, num_groups) + xp.zeros_like(largest)
    is_occupied = (stratum_masses > 0).astype(count.dtype)
    num_occupied_strata = group_sums(is_occupied, group_of_stratum, num_groups)
    summary = Influence(
        size=largest * xp.sqrt(sum_of_squares),
        total=sum(firsts) / xp.sqrt(sum_of_squares),
        squares_above=seconds[0] / sum_of_squares,
        squares_below=seconds[1] / sum_of_squares,
        cubes_above=thirds[0] / sum_of_squares**1.5,
        cubes_below=thirds[1] / sum_of_squares**1.5,
        fourth_powers=sum(fourths) / sum_of_squares**2,
        count=count,
        df=xp.maximum(count - num_occupied_strata, 1),
    )
    return Influence(*(array.ravel() for array in summary))


def _centred(
    values: AnyArray, mass: AnyArray, strata: AnyArray, num_strata: int, xp: ModuleType
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return a copy of the values less their strata's means, the units' masses, and the strata's.

    A value that is not finite loses its mass, and one with no mass becomes 0. So the masses have a
    column for each entry, or one for all. A resample keeps the size of each stratum, so only a
    unit's departure from its own stratum's mean adds variance.
    """
    if xp is np:
        # NumPy reduces a narrow table a row at a time, unless each column is one run of memory.
        values = np.asfortranarray(values)
    mass = xp.asarray(mass).astype(values.dtype)[:, None]
    is_finite = xp.isfinite(values)
    if xp is jnp or not (is_finite.all() and mass.all()):
        mass = xp.where(is_finite, mass, 0)
        values = xp.where(mass > 0, values, 0)
    stratum_masses = group_sums(mass, strata, num_strata)
    sums = group_sums(mass * values, strata, num_strata)
    means = sums / xp.where(stratum_masses > 0, stratum_masses, 1)
    centred = values - (means if num_strata == 1 else means[strata])
    centred *= mass > 0
    return centred, mass, stratum_masses


_summarise_in_jax = Kernel(influence_power_sums, ("num_strata",))
