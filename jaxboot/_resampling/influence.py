"""How much each unit moves the statistic: the acceleration of BCa, and studentizing errors."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import CPU, Hardware, default_device, is_eager, is_traced, pytree, static
from jaxboot._inputs import FLOAT32, FLOAT64, AnyArray, namespace
from jaxboot._resampling.drawing import inspect_sample
from jaxboot._resampling.engine import replicate_in_parts, replicate_traced
from jaxboot._resampling.planning import Planned, plan_for
from jaxboot._resampling.plans import FunctionPlan, Plan, Prepared, SumsPlan
from jaxboot._resampling.sample import Sample
from jaxboot._resampling.statistics import BuiltIn
from jaxboot._tiling import group_sums
from jaxboot.weights._blocks import BlockScheme
from jaxboot.weights._groups import Grouped
from jaxboot.weights._scheme import Scheme, count, take

_MOST_EXACT_EVALUATIONS = 2048
_GROUPS_IN_A_RESAMPLE = 100
_MOST_VALUES_AT_ONCE = 2**22


class Influence(NamedTuple):
    """The root of the sum of the squared influence values, and their cubes' sum over its cube."""

    size: AnyArray
    skew: AnyArray


@pytree
class _Jackknife(Plan):
    """Replicate ``r`` is the statistic without the units in row ``r`` of ``groups``."""

    plan: SumsPlan | FunctionPlan
    groups: AnyArray
    sums: Any  # of all the data, for a SumsPlan

    @property
    def cost(self) -> int:
        if isinstance(self.plan, SumsPlan):
            return 64 * self.groups.shape[1] * self.plan.terms.shape[1]
        return self.plan.cost

    def tile_size(self, hardware: Hardware) -> int:
        is_sums = isinstance(self.plan, SumsPlan)
        return super().tile_size(hardware) if is_sums else self.plan.tile_size(hardware)

    def replicates(self, stream: Array, resamples: Array, hardware: Hardware) -> Array:
        plan, groups = self.plan, self.groups.at[resamples].get(mode="clip")
        if isinstance(plan, SumsPlan):
            return jax.vmap(self._from_sums)(take(plan.terms, groups).sum(1))
        scheme = plan.design.scheme
        if plan.function.weighted:
            return jax.vmap(plan.of_weights)(scheme.observed[None] - count(groups, scheme.size))
        return jax.vmap(lambda group: plan.of_units(_all_but(group, scheme.size)))(groups)

    def _from_sums(self, removed: Array) -> Array:
        assert isinstance(self.plan, SumsPlan)
        finish, observed = self.plan.finish, self.plan.scheme.observed
        total, size = jnp.sum(observed).astype(removed.dtype), self.groups.shape[1]
        tabled = getattr(self.plan.scheme, "frequencies", None) is not None
        if removed.dtype == FLOAT32 and (tabled or len(observed) > _MOST_EXACT_EVALUATIONS):
            # Float32 cannot resolve the difference that one row in so many makes.
            return jax.jvp(finish, (self.sums, total), (-removed, jnp.float32(-size)))[1].ravel()
        return finish(self.sums - removed, total - size).ravel()


def _all_but(group: Array, size: int) -> Array:
    kept = lax.iota(jnp.int32, size - len(group))
    passed = jnp.sort(group) - lax.iota(jnp.int32, len(group))
    return kept + jnp.searchsorted(passed, kept, side="right").astype(jnp.int32)


def _groups(scheme: Scheme, most: float) -> AnyArray:
    """Units to leave out together: one at a time, unless that would take over ``most`` turns."""
    units: AnyArray = np.arange(scheme.size, dtype=np.int32)
    length = max(math.ceil(scheme.size / most), 1)
    if isinstance(scheme, BlockScheme):
        length = max(length, round(scheme.blocks.length))
    elif isinstance(scheme, Grouped) and scheme.frequencies is not None:
        length = 1
    elif length > 1:
        units = np.random.default_rng(0).permutation(units)
        if isinstance(scheme, Grouped):
            length = max(min(length, scheme.smallest_stratum // 16), 1)
            units = namespace(scheme).asarray(units)[scheme.strata[units].argsort(stable=True)]
    return units[: scheme.size - scheme.size % length].reshape(-1, length)


def _summarise(values: AnyArray, mass: AnyArray, strata: AnyArray, num_strata: int) -> Influence:
    """``values`` are centred within strata. Row ``i`` stands for ``mass[i]`` observations."""
    xp = namespace(values, mass, strata)
    mass, finite = mass.astype(values.dtype)[:, None], xp.isfinite(values)
    if xp is jnp or not (finite.all() and mass.all()):
        mass = xp.where(finite, mass, 0)
        values = xp.where(mass > 0, values, 0)
    totals = group_sums(mass, strata, num_strata)
    means = group_sums(mass * values, strata, num_strata) / xp.where(totals > 0, totals, 1)
    values = (values - (means if num_strata == 1 else means[strata])) * (mass > 0)
    unit = xp.abs(values).max(0)
    values /= xp.where(unit > 0, unit, 1)[None]
    squares = mass * values * values
    total = xp.where(unit > 0, squares.sum(0), 1)
    return Influence(unit * xp.sqrt(total), (squares * values).sum(0) / total**1.5)


def _strata(scheme: Scheme) -> tuple[AnyArray, int]:
    if isinstance(scheme, Grouped):
        return scheme.strata, scheme.num_strata
    return np.zeros(scheme.size, np.int32), 1


@jax.jit
def _derivatives(plan: FunctionPlan, unit_weights: Array) -> Array:
    """Of the statistic in each unit's weight."""
    if not isinstance(plan.function, Prepared):
        return jax.jacrev(plan.of_weights)(unit_weights.astype(plan.dtype)).T
    constants, prepared = plan.data
    rows = plan.function.statistic.influence(constants, prepared, plan.row_weights(unit_weights))
    rows = rows.reshape(len(rows), -1)
    zeros = jnp.zeros((len(unit_weights), rows.shape[1]), rows.dtype)
    return plan.design.add_to_units(zeros, rows, slice(None))


def _influence(sample: Sample, planned: Planned, run: Callable[[Plan, int], AnyArray]) -> Influence:
    plan, scheme = planned.plan, sample.design.scheme
    assert isinstance(plan, SumsPlan | FunctionPlan)
    groups = _groups(
        scheme, math.inf if isinstance(sample.statistic, BuiltIn) else _MOST_EXACT_EVALUATIONS
    )
    if isinstance(plan, FunctionPlan) and isinstance(plan.function, Prepared):
        derivatives = _derivatives(plan, scheme.observed)
        values = (derivatives if is_traced(derivatives) else np.asarray(derivatives))[groups].sum(1)
    else:
        left_out = run(_Jackknife(plan, groups, planned.sums), len(groups))
        total = scheme.observed.sum(dtype=left_out.dtype)
        values = left_out * (groups.shape[1] / total - 1)
    strata, num_strata = _strata(scheme)
    xp = namespace(scheme, groups)
    strata, first = xp.asarray(strata)[groups], groups[:, 0]
    # A group that straddles two strata belongs to neither.
    mass = xp.asarray(scheme.observed)[first] * (strata[:, 0] == strata[:, -1])
    size, skew = _summarise(values, mass, strata[:, 0], num_strata)
    return Influence(size * planned.scale, skew)


def _revisit(sample: Sample, shortcuts: bool, compute: Callable[..., Any]) -> Any:
    """Plan a drawn sample again, at full precision, for ``compute(sample, planned, run)``."""
    eager = is_eager(sample)
    if eager:
        sample = jax.tree.map(np.asarray, sample)
        dtype = FLOAT64 if isinstance(sample.statistic, BuiltIn) else sample.dtype
    else:
        sample, dtype = lax.stop_gradient(sample), jax.dtypes.canonicalize_dtype(sample.dtype)

    def run(plan: Plan, count: int) -> AnyArray:
        if not eager or closes_over_tracers:
            return lax.stop_gradient(replicate_traced(plan, sample.stream, count))
        parts = list(replicate_in_parts(plan, sample.stream, count, default_device()))
        return np.moveaxis(np.concatenate(parts, -1), -1, 0)[:count]

    with jax.enable_x64(dtype == FLOAT64), np.errstate(invalid="ignore", over="ignore"):
        sample, closes_over_tracers = inspect_sample(sample, dtype)
        planned = plan_for(sample, dtype, ranks=False, sums=shortcuts)
        if eager and not closes_over_tracers:
            _check_unchanged(sample, planned)
        return compute(sample, planned, run)


def _check_unchanged(sample: Sample, planned: Planned) -> None:
    now = planned.origin + planned.scale * planned.estimate
    # An ill-posed statistic magnifies the errors of an estimate that was made in float32.
    tolerance = 1e-9 if sample.estimate.dtype == FLOAT64 else 1e-2
    margin = tolerance * (np.abs(now) + planned.scale)
    if (np.abs(now - sample.estimate) > margin).any():
        raise ValueError(
            "The data or the statistic has changed since the bootstrap was run, and this interval "
            "needs both. Pass the bootstrap a copy, or use method='percentile'."
        )


def influence_of(sample: Sample) -> Influence:
    """From the jackknife, or in closed form for a built-in that has no sums to subtract from."""
    arrays = jax.tree.leaves(sample.data)
    width = max(array.shape[-1] if array.ndim == 2 else 1 for array in arrays)
    separable = isinstance(sample.statistic, BuiltIn) and sample.statistic.statistic.columnwise
    step = max(_MOST_VALUES_AT_ONCE // len(arrays[0]), 1)
    if not separable or width <= step or any(array.ndim > 2 for array in arrays):
        return _revisit(sample, True, _influence)

    # The jackknife of a long, wide table would be as large as the table, in several copies.
    def of_columns(columns: slice) -> Influence:
        data = tuple(a[:, columns].copy() if a.shape[1:] == (width,) else a for a in sample.data)
        estimate = sample.estimate.reshape(-1, width)[:, columns]
        part = dataclasses.replace(sample, data=data, estimate=estimate.ravel())
        return Influence(
            *(array.reshape(estimate.shape) for array in _revisit(part, True, _influence))
        )

    parts = [of_columns(slice(start, start + step)) for start in range(0, width, step)]
    xp = namespace(parts)
    return Influence(
        *(xp.concatenate(arrays, axis=1).ravel() for arrays in zip(*parts, strict=True))
    )


@pytree
class _WithErrors(Plan):
    """Each resample's statistic, and beside it the standard error from its influence values."""

    plan: FunctionPlan
    num_outputs: int = static()

    @property
    def cost(self) -> int:
        return self.plan.cost * (4 if self.plan.function.weighted else _GROUPS_IN_A_RESAMPLE)

    def tile_size(self, hardware: Hardware) -> int:
        copies = 2 * self.num_outputs if self.plan.function.weighted else self._groups_at_once
        at_once = self.plan.footprint.calls_at_once(hardware) // copies
        return max(min(super().tile_size(hardware), at_once), 1)

    @property
    def _groups_at_once(self) -> int:
        return min(self.plan.footprint.calls_at_once(CPU), 10)

    def replicates(self, stream: Array, resamples: Array, hardware: Hardware) -> Array:
        scheme = self.plan.design.scheme
        if self.plan.function.weighted:
            return jax.vmap(self._of_weights)(scheme.weights(stream, resamples, self.plan.dtype))
        return jax.vmap(self._of_units)(scheme.indices(stream, resamples))

    @jax.jit
    def of_data(self) -> Array:
        scheme = self.plan.design.scheme
        if self.plan.function.weighted:
            return self._of_weights(jnp.asarray(scheme.observed))
        return self._of_units(jnp.asarray(np.random.default_rng(0).permutation(scheme.size)))

    def _of_weights(self, weights: Array) -> Array:
        influence = _summarise(
            _derivatives(self.plan, weights), weights, *_strata(self.plan.design.scheme)
        )
        return jnp.stack([self.plan.of_weights(weights), influence.size])

    def _of_units(self, units: Array) -> Array:
        """A plain function has no weights to differentiate in, so it is jackknifed."""
        length = math.ceil(len(units) / _GROUPS_IN_A_RESAMPLE)
        kept = lax.iota(jnp.int32, len(units) - length)

        def without(start: Array) -> Array:
            return self.plan.of_units(units[jnp.where(kept < start, kept, kept + length)])

        left_out = lax.map(
            without,
            length * lax.iota(jnp.int32, len(units) // length),
            batch_size=self._groups_at_once,
        )
        return jnp.stack(
            [self.plan.of_units(units), left_out.std(0) * (len(units) / length - 1) ** 0.5]
        )


def with_errors(sample: Sample, count: int) -> tuple[AnyArray, AnyArray]:
    """The statistic and its standard error: of the data in row 0, then of each resample."""
    scheme = sample.design.scheme
    weighted = isinstance(sample.statistic, BuiltIn) or sample.statistic.weighted
    if isinstance(scheme, BlockScheme):
        raise ValueError(
            "Influence values ignore dependence, so blocks have no studentized interval."
        )
    if isinstance(scheme, Grouped) and not weighted:
        raise TypeError("With strata, a studentized interval needs a weighted statistic.")

    def compute(sample: Sample, planned: Planned, run: Callable[[Plan, int], AnyArray]) -> Any:
        assert isinstance(planned.plan, FunctionPlan)
        plan = _WithErrors(planned.plan, planned.layout.size)
        rows = run(plan, count)
        xp = namespace(rows)
        both = xp.concatenate([xp.asarray(plan.of_data())[None], rows])
        origin, scale = xp.atleast_2d(planned.origin, planned.scale)
        return origin + scale * both[:, 0], scale * both[:, 1]

    return _revisit(sample, False, compute)
