"""How much each unit moves the statistic: the acceleration of BCa, and studentizing errors."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.hardware import CPU, Hardware
from jaxboot._core.mode import Mode
from jaxboot._core.options import require
from jaxboot._core.tiles import ceil_div, group_sums
from jaxboot._core.trees import table_of
from jaxboot._core.types import FLOAT64, AnyArray, Shape, namespace
from jaxboot._resampling.calls import replicate
from jaxboot._resampling.from_sums import FromSums
from jaxboot._resampling.from_weights import FromWeights
from jaxboot._resampling.plan import Plan, make_plan
from jaxboot._resampling.replicators import MAX_EXACT_EVALUATIONS, Replicator
from jaxboot._resampling.sample import Sample
from jaxboot.random import Noise

_GROUPS_IN_A_RESAMPLE = 100
_MAX_VALUES_AT_ONCE = 2**22


class Influence(NamedTuple):
    """The root of the sum of the squared influence values, and their cubes' sum over its cube."""

    size: AnyArray
    skew: AnyArray


def influence_of(sample: Sample) -> Influence:
    """From the statistic's own influence function, or failing that from the jackknife."""
    arrays = jax.tree.leaves(sample.data)
    width = max(array.shape[-1] if array.ndim == 2 else 1 for array in arrays)
    step = max(_MAX_VALUES_AT_ONCE // len(arrays[0]), 1)
    if not sample.statistic.columnwise or width <= step or any(x.ndim > 2 for x in arrays):
        return _influence(sample)

    # The jackknife of a long, wide table would be as large as the table, in several copies.
    def of_columns(columns: slice) -> list[AnyArray]:
        data = tuple(a[:, columns].copy() if a.shape[1:] == (width,) else a for a in sample.data)
        estimate = sample.estimate.reshape(-1, width)[:, columns]
        part = _influence(sample._replace(data=data, estimate=estimate.ravel()))
        return [array.reshape(estimate.shape) for array in part]

    parts = [of_columns(slice(start, start + step)) for start in range(0, width, step)]
    return Influence(*(table_of(arrays).ravel() for arrays in zip(*parts, strict=True)))


def _plan_again(sample: Sample, shortcuts: tuple[str, ...], count: int = 0) -> tuple[Sample, Plan]:
    """At full precision, and with no derivative."""
    mode = Mode.of(sample)
    sample = mode.fetch(sample) if mode.eager else lax.stop_gradient(sample)
    dtype = FLOAT64 if mode.eager and not sample.statistic.sees_raw_data else sample.dtype
    dtype = dtype if mode.eager else jax.dtypes.canonicalize_dtype(dtype)
    plan = make_plan(sample, mode.in_type(dtype), count, shortcuts)
    if plan.mode.eager:
        now = plan.origin + plan.scale * plan.estimate
        # An ill-posed statistic magnifies the errors of an estimate that was made in float32.
        tolerance = 1e-9 if sample.estimate.dtype == FLOAT64 else 1e-2
        require(
            not (abs(now - sample.estimate) > tolerance * (abs(now) + plan.scale)).any(),
            "The data or the statistic has changed since the bootstrap was run, and this interval "
            "needs both. Pass the bootstrap a copy, or use method='percentile'.",
        )
    return sample, plan


def _run(plan: Plan, replicator: Replicator, stream: Array, count: int) -> AnyArray:
    rows = replicate(replicator, stream, count, plan.mode, plan.scale)
    return rows if plan.mode.eager else lax.stop_gradient(rows)


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def _influence(sample: Sample) -> Influence:
    sample, plan = _plan_again(sample, ("sums",))
    scheme, statistic = sample.design.scheme, sample.statistic
    fused = statistic.fuses(*sample.data)
    cheap = fused or statistic.has_influence
    groups = scheme.jackknife_groups(scheme.size if cheap else MAX_EXACT_EVALUATIONS)
    mode, replicator = plan.mode, plan.replicator
    if cheap and not fused:
        inner = cast(FromWeights, replicator)
        derivatives = _derivatives if mode.eager and statistic.in_numpy else _derivatives_in_jax
        with mode.scope():
            values = mode.fetch(derivatives(inner, inner.observed))[groups].sum(1) * plan.scale
    else:
        if fused and mode.eager:
            left_out = cast(FromSums, replicator).without_on_host(groups) * plan.scale
        else:
            left_out = _run(plan, replicator.jackknife(groups), sample.stream, len(groups))
        values = left_out * (groups.shape[1] / scheme.observed.sum(dtype=left_out.dtype) - 1)
    strata, num_strata = scheme.stratification()
    xp = namespace(scheme, groups)
    strata = xp.asarray(strata)[groups]
    # A group that straddles two strata belongs to neither.
    mass = xp.asarray(scheme.observed)[groups[:, 0]] * (strata[:, 0] == strata[:, -1])
    return _summarise(values, mass, strata[:, 0], num_strata)


def _derivatives(inner: FromWeights, unit_weights: AnyArray) -> AnyArray:
    """Of the statistic in each unit's weight."""
    rows = inner.statistic.influence(
        inner.constants, inner.prepared, inner.row_weights(unit_weights)
    )
    rows = rows.reshape(len(rows), -1).astype(inner.dtype)
    zeros = namespace(rows).zeros((len(unit_weights), rows.shape[1]), rows.dtype)
    return inner.design.add_to_units(zeros, rows, slice(None))


_derivatives_in_jax = jax.jit(_derivatives)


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


class _WithErrors(Replicator):
    """Each resample's statistic, and beside it the standard error from its influence values."""

    inner: FromWeights
    num_outputs: int

    @property
    def cost(self) -> int:
        return 4 * self.inner.cost

    @property
    def memory(self) -> int:  # type: ignore[override]
        return self.copies * self.inner.memory

    @property
    def copies(self) -> int:
        """Of the statistic's temporaries, for one resample."""
        return 2 * self.num_outputs

    def tile_size(self, hardware: Hardware) -> int:
        return max(
            min(super().tile_size(hardware), self.inner.calls_at_once(hardware) // self.copies), 1
        )

    def row_shape(self, num_outputs: int) -> Shape:
        return 2, num_outputs

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        return jax.vmap(self.both)(self.inner.draw(noise))

    def observed(self) -> AnyArray:
        return self.inner.observed

    @jax.jit
    def both(self, resample: Array) -> Array:
        return jnp.stack([self.inner.of(resample), self.error(resample)])

    def error(self, resample: Array) -> Array:
        strata = self.inner.design.scheme.stratification()
        return _summarise(_derivatives(self.inner, resample), resample, *strata).size


class _WithJackknifeErrors(_WithErrors):
    """A plain function has no weights to differentiate in."""

    @property
    def cost(self) -> int:
        return _GROUPS_IN_A_RESAMPLE * self.inner.cost

    @property
    def copies(self) -> int:
        return min(self.inner.calls_at_once(CPU), 10)

    def observed(self) -> AnyArray:
        return np.random.default_rng(0).permutation(self.inner.design.scheme.size)

    def error(self, resample: Array) -> Array:
        units, length = resample, ceil_div(len(resample), _GROUPS_IN_A_RESAMPLE)
        kept = lax.iota(jnp.int32, len(units) - length)

        def without(start: Array) -> Array:
            return self.inner.of(units[jnp.where(kept < start, kept, kept + length)])

        starts = length * lax.iota(jnp.int32, len(units) // length)
        return (
            lax.map(without, starts, batch_size=self.copies).std(0)
            * (len(units) / length - 1) ** 0.5
        )


@np.errstate(invalid="ignore", over="ignore")
def with_errors(sample: Sample, count: int) -> tuple[AnyArray, AnyArray]:
    """The statistic and its standard error: of the data in row 0, then of each resample."""
    sample.design.scheme.check_studentizable(sample.statistic.weighted)
    sample, plan = _plan_again(sample, (), count)
    kind = _WithErrors if sample.statistic.weighted else _WithJackknifeErrors
    replicator = kind(cast(FromWeights, plan.replicator.alone), plan.layout.size)
    with plan.mode.scope():
        of_data = plan.mode.fetch(replicator.both(replicator.observed())) * plan.scale
    both = plan.mode.xp.concatenate([of_data[None], _run(plan, replicator, sample.stream, count)])
    return plan.origin + both[:, 0], both[:, 1]
