"""The permutation test of a studentized effect, on the bootstrap's engine."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded, tight_capacity
from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import (
    run_where_it_lies,
)
from jaxboot._core.execution.tiles import add_up, long_product
from jaxboot._core.tree import table_of
from jaxboot._core.types import FLOAT64, AnyArray, Numbers, OptionalArray, is_traced, namespace
from jaxboot._resampling.draw.adapting import adapt_statistic
from jaxboot._resampling.draw.engine import with_its_data
from jaxboot._resampling.draw.plan import make_plan
from jaxboot._resampling.draw.replicators import TILE, Replicator
from jaxboot._resampling.infer.distributions import student_tail
from jaxboot._resampling.infer.influence import plan_again, rerun, traced_again
from jaxboot._resampling.infer.pooling import Pooled, check_poolable, pool
from jaxboot._resampling.infer.studentized import WithErrors, studentizer
from jaxboot._resampling.sample.pooled import row_by_row
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import Noise
from jaxboot.stats import Mean
from jaxboot.weights import Splits, splits_for

# With no standard error at all, as for a median of ties, splits are ranked by the raw difference.
_LEAST_ERROR = 1e-10
_RUN = 16
_COST_OF_A_TABLES_UNIT = 128  # in rows, since a split takes several binomial draws of each


class _Permuted(Replicator):
    """Replicate ``r`` is the studentized difference of split ``r``, but 0 is the observed split."""

    splits: Splits
    observed: AnyArray  # how many of each unit's observations were treated
    counts: AnyArray  # and how many there are
    least_error: Numbers

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        # The same arithmetic then gives the observed split and those that tie with it.
        treated = jnp.where(noise.lanes == 0, self.observed[:, None], self.splits.treated(noise))
        (a, a_error), (b, b_error) = self.arms(treated)
        return (b - a) / (jnp.hypot(a_error, b_error) + self.least_error)

    def arms(self, treated: Array) -> list[tuple[Array, Array]]:
        """The statistic and its standard error, of the control and of the treatment."""
        raise NotImplementedError


class _PermutedMeans(_Permuted):
    """Welch's t, from the treated group's sums."""

    terms: AnyArray  # the values, and then their squares
    one_core = True

    @property
    def cost(self) -> int:
        return len(self.terms) * (2 + self.terms.shape[1] // 16)

    def tile_size(self, hardware: Hardware) -> int:
        # Units are chosen one after another, so only the splits fill a vector.
        size = len(self.terms)
        return max(min(2 * TILE, 2**24 // size), 4 * hardware.stored_tile // size, 1)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        return min(self.tile_size(hardware), 2 * TILE)

    def arms(self, treated: Array) -> list[tuple[Array, Array]]:
        def arm(sums: Array, counts: AnyArray) -> tuple[Array, Array]:
            size = counts.sum().astype(sums.dtype)
            mean, mean_square = jnp.split(sums / size, 2, axis=1)
            variance = mean_square - mean * mean
            rounding = 64 * jnp.finfo(sums.dtype).eps * whole[:, mean.shape[1] :] / size
            return mean, jnp.sqrt(jnp.where(variance > rounding, variance, 0) / (size - 1))

        whole, part = long_product(self.counts[None], self.terms), self._sums(treated)
        return [arm(whole - part, self.counts - self.observed), arm(part, self.observed)]

    def _sums(self, treated: Array) -> Array:
        if self.terms.shape[1] > 2 or len(self.terms) % _RUN:
            return long_product(treated.T, self.terms)
        # For one metric, adding runs of rows as they are unpacked spares storing their weights.
        weights = treated.reshape(-1, _RUN, treated.shape[1]).astype(self.terms.dtype)
        columns = self.terms.T.reshape(2, -1, _RUN, 1)
        runs = stored(
            lambda: [add_up(weights[:, i] * x[:, i] for i in range(_RUN)) for x in columns]
        )
        return jnp.stack([run.sum(0) for run in runs], 1)


class _PermutedStatistic(_Permuted):
    """Any statistic, with the standard errors that a studentized interval would use."""

    inner: WithErrors
    shuffle: OptionalArray  # an order of the units, for a function that takes rows
    num_treated: int

    @property
    def cost(self) -> int:
        return 2 * self.inner.cost

    @property
    def memory(self) -> int:  # type: ignore[override]
        return 2 * self.inner.memory

    def tile_size(self, hardware: Hardware) -> int:
        return max(
            min(4 * self.inner.tile_size(hardware), self.inner.most_at_once(hardware) // 2), 1
        )

    def arms(self, treated: Array) -> list[tuple[Array, Array]]:
        def of_split(treated: Array) -> list[tuple[Array, Array]]:
            groups: tuple[Array, ...] = jnp.asarray(self.counts) - treated, treated
            if self.shuffle is not None:
                sizes = len(treated) - self.num_treated, self.num_treated
                groups = tuple(
                    self.shuffle[jnp.flatnonzero(group[self.shuffle], size=size)]
                    for group, size in zip(groups, sizes, strict=True)
                )
            return [
                (self.inner.inner.of(group), self.inner.unbiased_error(group)) for group in groups
            ]

        return jax.vmap(of_split, in_axes=1)(treated)


def _replicator(pooled: Pooled, mode: Mode, count: int, spread: AnyArray) -> Replicator:
    """``spread`` is about the effect's standard error, for each entry."""
    sample, treated = pooled.sample, pooled.treated
    scheme, statistic = sample.design.scheme, sample.statistic
    if (
        type(statistic) is Mean
        and sample.design.rows_are_units
        and scheme._stratification()[1] == 1
    ):
        values = sample.data[0].astype(mode.dtype) if mode.eager else sample.data[0]
        (x,) = statistic._terms_of(statistic._frame_for([values], scheme._table), values)
        terms = table_of([x, x * x]).astype(mode.dtype)
        if mode.eager:
            scheme = scheme._padded(tight_capacity(scheme.size, count), mode.hardware)
        treated, terms = padded(treated, scheme.size), padded(terms, scheme.size, 0)
        return _PermutedMeans(
            splits_for(scheme, treated), treated, scheme._observed, _LEAST_ERROR, terms
        )
    sample, _ = adapt_statistic(sample, mode, may_use_host=False)
    inner = studentizer(plan := make_plan(sample, mode, count, shortcuts=()))
    scheme, weighted = inner.inner.design.scheme, statistic._switches.weighted
    treated = padded(treated, scheme.size)
    return _PermutedStatistic(
        splits_for(scheme, treated),
        treated,
        scheme._observed,
        (_LEAST_ERROR * namespace(spread).where(spread > 0, spread / plan.scale, 1)).astype(
            mode.dtype
        ),
        inner,
        None if weighted else np.random.default_rng(0).permutation(scheme.size),
        0 if weighted else pooled.num_treated,
    )


def p_values(control: Sample, treatment: Sample, count: int, spread: AnyArray) -> AnyArray:
    """Return those against a greater treatment, a lesser one, and either.

    The observed split counts, beside ``count`` random ones. ``spread`` is about the standard
    error of each difference.
    """
    control, treatment = _cheapest_to_split(control, treatment)
    samples = traced_again(control), traced_again(treatment)
    if not is_traced([sample.shared_strata for sample in samples]):
        check_poolable(*samples)
    return with_its_data(_p_values, samples, count, spread)


def _cheapest_to_split(control: Sample, treatment: Sample) -> tuple[Sample, Sample]:
    """Undo the pooling of ties, unless it has left few enough units to split as a table."""
    schemes = [sample.design.scheme for sample in (control, treatment)]
    if is_traced(schemes) or not (control.is_pooled or treatment.is_pooled):
        return control, treatment
    num_units = sum(scheme.size for scheme in schemes)
    if _COST_OF_A_TABLES_UNIT * num_units < sum(scheme._observed.sum() for scheme in schemes):
        return control, treatment
    control, treatment = (row_by_row(s) if s.is_pooled else s for s in (control, treatment))
    return control, treatment


@np.errstate(invalid="ignore")
def _p_values(samples: tuple[Sample, Sample], count: int, spread: AnyArray) -> AnyArray:
    (control, plan), (treatment, other) = (plan_again(s, ("sums",)) for s in samples)
    mode = plan.mode if plan.mode.eager == other.mode.eager else plan.mode.traced()
    pooled = pool(control, treatment, wide=mode.dtype == FLOAT64 or jax.enable_x64.value)
    parts = list(pooled.informative_parts())
    spreads = spread.reshape(-1, len(parts))
    columns = [_test(part, mode, count, spreads[:, i]) for i, part in enumerate(parts)]
    greater, less, symmetric = mode.xp.stack(columns, -1).reshape(3, -1)

    # A small, noisy group skews the pool by chance, and thins the very tail that it lies in. So a
    # symmetric reference must agree, unless a bound such as 0, or strata, account for the skew.
    xp, (low, high) = mode.xp, pooled.sample.statistic.range_of(*pooled.sample.weighted_data())
    skewed = plan.layout.broadcast(xp.isfinite(low) | xp.isfinite(high) | pooled.stratified)
    least = xp.where(skewed, 0, symmetric) / 2
    greater, less = xp.maximum(greater, least), xp.maximum(less, least)
    either = 2 * xp.minimum(greater, less)
    defined = xp.isfinite(control.estimate + treatment.estimate) & pooled.valid
    return xp.where(defined, xp.stack([greater, less, xp.minimum(either, 1)]), np.nan)


def _test(pooled: Pooled, mode: Mode, count: int, spread: AnyArray) -> AnyArray:
    """The two tails, and the lesser of two symmetric p-values: by the splits' |t| and Student's."""
    replicator = _replicator(pooled, mode, count + 1, spread)
    rows = rerun(mode, replicator, pooled.sample.stream, count + 1, np.ones(len(spread)))
    rounding = 1e-9 if mode.dtype == FLOAT64 else 1e-4
    return run_where_it_lies(_tails, rows, rounding, pooled.smaller_size)


def _tails(rows: AnyArray, rounding: float, smaller_size: AnyArray) -> AnyArray:
    xp, observed = namespace(rows), rows[0]
    margin = rounding * xp.maximum(abs(observed), 1)
    extreme = (
        rows >= observed - margin,
        rows <= observed + margin,
        abs(rows) >= abs(observed) - margin,
    )
    greater, less, as_large = (
        xp.asarray(hits.sum(0) / xp.isfinite(rows).sum(0)) for hits in extreme
    )
    symmetric = xp.minimum(as_large, 2 * student_tail(observed, smaller_size - 1.0))
    return xp.where(xp.isfinite(observed), xp.stack([greater, less, symmetric]), np.nan)
