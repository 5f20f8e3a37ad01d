"""Each resample's statistic with a standard error of its own, to studentize by."""

from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import CPU, Hardware
from jaxboot._core.execution.placement import (
    run_where_it_lies,
)
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.functions.bound import Function
from jaxboot._core.types import AnyArray, Shape, namespace
from jaxboot._resampling.draw.engine import with_its_data
from jaxboot._resampling.draw.plan import Plan
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot._resampling.draw.weights import FromWeights
from jaxboot._resampling.infer.influence import (
    Influence,
    derivatives,
    plan_again,
    rerun,
    summarise,
    traced_again,
)
from jaxboot._resampling.infer.slopes import Matrix
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import Noise

_GROUPS_IN_A_RESAMPLE = 100


class WithErrors(Replicator):
    """Each resample's statistic, and beside it the standard error from its influence values."""

    inner: FromWeights
    num_outputs: int
    function: Function | None = None  # of the statistic in the plan's own units, to study instead

    def of(self, resample: Array) -> Array:
        row = self.inner.of(resample)
        return row if self.function is None else self.function(row)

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

    def most_at_once(self, hardware: Hardware) -> int:
        return self.inner.calls_at_once(hardware) // self.copies

    def tile_size(self, hardware: Hardware) -> int:
        return max(min(super().tile_size(hardware), self.most_at_once(hardware)), 1)

    def row_shape(self, num_outputs: int) -> Shape:
        return 2, num_outputs

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        return jax.vmap(self.both)(self.inner.draw(noise))

    def observed(self) -> Any:
        return self.inner.observed

    def both(self, resample: Array) -> Array:
        return jnp.stack([self.of(resample), self.error(resample)])

    def error(self, resample: Array) -> AnyArray:
        return self._influence(resample).size

    def unbiased_error(self, resample: Array) -> Array:
        """For a part of the units, whose number is small or varies."""
        influence = self._influence(resample)
        return jnp.sqrt(influence.count / influence.df) * influence.size

    def _influence(self, resample: Array) -> Influence:
        strata = self.inner.design.scheme._stratification()
        values = derivatives(self.inner, resample)
        if self.function is not None:
            values = Matrix(jax.jacfwd(self.function)(self.inner.of(resample)))(values)
        return summarise(values, resample, *strata)


class _WithJackknifeErrors(WithErrors):
    """A plain function has no weights to differentiate in."""

    @property
    def cost(self) -> int:
        return _GROUPS_IN_A_RESAMPLE * self.inner.cost

    @property
    def copies(self) -> int:
        return min(self.inner.calls_at_once(CPU), 10)

    def observed(self) -> Any:
        return np.random.default_rng(0).permutation(self.inner.design.scheme.size)

    def unbiased_error(self, resample: Array) -> Array:
        return self.error(resample)

    def error(self, resample: Array) -> Array:
        units, length = resample, ceil_div(len(resample), _GROUPS_IN_A_RESAMPLE)
        kept = lax.iota(jnp.int32, len(units) - length)

        def without(start: Array) -> Array:
            return self.of(units[jnp.where(kept < start, kept, kept + length)])

        starts = length * lax.iota(jnp.int32, len(units) // length)
        return (
            lax.map(without, starts, batch_size=self.copies).std(0)
            * (len(units) / length - 1) ** 0.5
        )


_of_one_resample = Kernel(WithErrors.both)


def studentizer(plan: Plan) -> WithErrors:
    inner = cast(FromWeights, plan.replicator.alone)
    kind = WithErrors if inner.statistic._switches.weighted else _WithJackknifeErrors
    return kind(inner, plan.layout.size)


def _in_own_units(row: Array, function: Function, origin: Array, scale: Array) -> Array:
    return function((origin + scale * row).astype(row.dtype))


def with_errors(sample: Sample, count: int) -> tuple[AnyArray, AnyArray]:
    """The statistic and its standard error: of the data in row 0, then of each resample."""
    sample.design.scheme._check_studentizable(sample.statistic._switches.weighted)
    if sample.statistic._switches.on_host or (sample.derived and sample.derived.function is None):
        raise ValueError("A function that runs on the host has no studentized interval.")
    return with_its_data(_with_errors, traced_again(sample.plug_in()), count)


@np.errstate(invalid="ignore", over="ignore")
def _with_errors(sample: Sample, count: int) -> tuple[AnyArray, AnyArray]:
    sample, plan = plan_again(sample, (), count)
    replicator = studentizer(plan)
    if sample.derived is not None:
        size, frame = len(sample.derived.estimate), (plan.origin, plan.scale)
        function = Function.of(_in_own_units, sample.derived.function, *frame)
        replicator = replicator._replace(num_outputs=size, function=function)
        plan = replace(plan, origin=np.zeros(size), scale=np.ones(size))
    with plan.mode.scope():
        of_data = plan.mode.fetch(_of_one_resample(replicator, replicator.observed())) * plan.scale
    rows = rerun(plan.mode, replicator, sample.stream, count, plan.scale)
    return run_where_it_lies(_stacked, of_data, rows, plan.origin)


def _stacked(of_data: AnyArray, rows: AnyArray, origin: AnyArray) -> tuple[AnyArray, AnyArray]:
    both = namespace(of_data, rows).concatenate([of_data[None], rows])
    return origin + both[:, 0], both[:, 1]
