"""Each resample's statistic with a standard error of its own, to studentize by.

The studentized interval divides each replicate's departure by its error, and the permutation test
does the same for its splits.

A unit is what is resampled: a row or a cluster. For a statistic that takes weights, a resample is a
weight for each unit, and its error comes from the derivatives in those weights, the influence
values. That is the infinitesimal jackknife. For a plain function of rows, a resample is a list of
the units drawn, and its error comes from a grouped jackknife.

A ``Sample`` is the data and the statistic that a result keeps, and its design's scheme draws the
units, within any strata. A ``Plan`` is a sample made ready to run, with a ``Replicator`` that
evaluates the statistic on the plan's scale: a value v stands for origin + scale * v. An entry, or
output, is one number of the flattened statistic.

``replicator_values`` gets a row for each resample by calling a replicator's ``replicates`` on one
tile, or batch of resamples, after another. It shares out the work by the hooks ``cost``, ``memory``
and ``tile_size``. A cost of 1 is the work of drawing one weight and adding it into a mean.
"""

from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import CPU, Hardware
from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.functions.bound import Function
from jaxboot._core.types import AnyArray, Shape, namespace
from jaxboot._resampling.draw.engine import run_where_data_lies
from jaxboot._resampling.draw.plan import Plan
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot._resampling.draw.weights import FromWeights
from jaxboot._resampling.infer.influence import (
    Influence,
    influence_power_sums,
    plan_again,
    replicator_values,
    traced_again,
    weight_derivatives,
)
from jaxboot._resampling.infer.slopes import Matrix
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import Noise

_GROUPS_IN_A_RESAMPLE = 100  # the jackknife of a resample calls the function at most so many times


class WithErrors(Replicator):
    """Each resample's statistic, and beside it the standard error from its influence values."""

    inner: FromWeights  # draws the resamples, and evaluates the statistic
    num_outputs: int
    # A function of the statistic, as from ``Result.map``, whose value and error are wanted instead.
    # It takes a flat row on the plan's scale.
    function: Function | None = None

    def of(self, resample: Array) -> Array:
        """Return the flat statistic of one resample, or ``function`` of it if there is one.

        The error is of this same quantity, so the two make a t statistic.
        """
        row = self.inner.of(resample)
        return row if self.function is None else self.function(row)

    @property
    def cost(self) -> int:
        """The work of one resample, put at four times the statistic's for the derivatives."""
        return 4 * self.inner.cost

    @property
    def memory(self) -> int:  # type: ignore[override]
        """The number of values that one resample holds, which limits the number of threads."""
        return self.copies * self.inner.memory

    @property
    def copies(self) -> int:
        """How many copies of the statistic's temporary arrays one resample needs.

        Each output has a backward pass of its own. This bounds the size of a tile.
        """
        return 2 * self.num_outputs

    def most_at_once(self, hardware: Hardware) -> int:
        """Return how many resamples fit in memory together, which may be 0.

        It caps the tile here, and that of the permutation test.
        """
        return self.inner.calls_at_once(hardware) // self.copies

    def tile_size(self, hardware: Hardware) -> int:
        """Return how many resamples to compute at once, within both the cache and the memory."""
        return max(min(super().tile_size(hardware), self.most_at_once(hardware)), 1)

    def row_shape(self, num_outputs: int) -> Shape:
        """Return the shape of one resample's output: a row of values, and a row of errors."""
        return 2, num_outputs

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Draw a tile of resamples, and return (resample, value or error, entry)."""
        return jax.vmap(self.both)(self.inner.draw(noise))

    def observed(self) -> Any:
        """Return the resample that is the data itself, whose error scales the interval."""
        return self.inner.observed

    def both(self, resample: Array) -> Array:
        """Return one resample's statistic and then its standard error, which make its t."""
        return jnp.stack([self.of(resample), self.error(resample)])

    def error(self, resample: Array) -> AnyArray:
        """Return the plug-in standard error: the root sum of the squared influence values."""
        return self._influence(resample).size

    def unbiased_error(self, resample: Array) -> Array:
        """Return the error with Bessel's correction, for the groups of a permutation test.

        Those may be small and of unequal sizes, so that the plug-in error would understate each by
        a different factor.
        """
        influence = self._influence(resample)
        return jnp.sqrt(influence.count / influence.df) * influence.size

    def _influence(self, resample: Array) -> Influence:
        """Summarise the derivatives in the units' weights, taken at this resample's weights.

        They are centred within strata. In the summary, ``size`` is the root of their sum of
        squares, ``count`` the number of observations, and ``df`` that less the number of strata.
        """
        strata = self.inner.design.scheme._stratification()
        values = weight_derivatives(self.inner, resample)
        if self.function is not None:
            jacobian = Matrix(jax.jacfwd(self.function)(self.inner.of(resample)))
            values = jacobian(values)
        return influence_power_sums(values, resample, *strata)


class _WithJackknifeErrors(WithErrors):
    """Errors by a grouped jackknife, for a function with no weights to differentiate in."""

    @property
    def cost(self) -> int:
        """The work of one resample, which calls the function once for each run that is left out."""
        return _GROUPS_IN_A_RESAMPLE * self.inner.cost

    @property
    def copies(self) -> int:
        """How many of a resample's jackknife calls run at once, each with its own arrays.

        That is as many as a CPU has memory for, but at most 10.
        """
        return min(self.inner.calls_at_once(CPU), 10)

    def observed(self) -> Any:
        """Return the data itself as a resample, which lists each unit once.

        The list is shuffled, so that the runs that are left out are random groups even if the data
        is sorted.
        """
        return np.random.default_rng(0).permutation(self.inner.design.scheme.size)

    def unbiased_error(self, resample: Array) -> Array:
        """Give a permutation test the jackknife's own error, which needs no correction."""
        return self.error(resample)

    def error(self, resample: Array) -> Array:
        """Return the jackknife's standard error, from leaving out each run of units in turn.

        With n units in runs of d, it is the values' standard deviation times sqrt((n - d) / d).
        """
        num_units = len(resample)
        run_length = ceil_div(num_units, _GROUPS_IN_A_RESAMPLE)
        places = lax.iota(jnp.int32, num_units - run_length)

        def without_run(start: Array) -> Array:
            return self.of(resample[jnp.where(places < start, places, places + run_length)])

        starts = run_length * lax.iota(jnp.int32, num_units // run_length)
        values = lax.map(without_run, starts, batch_size=self.copies)
        return values.std(0) * (num_units / run_length - 1) ** 0.5


_of_one_resample = Kernel(WithErrors.both)


def studentizer(plan: Plan) -> WithErrors:
    """Return a replicator that gives the planned statistic together with its standard error.

    A studentized interval runs it, and the permutation test calls it on the groups of each split.
    """
    # ``alone`` takes off any wrapper that also computes the estimate or the jackknife.
    inner = cast(FromWeights, plan.replicator.alone)
    kind = WithErrors if inner.statistic._switches.takes_weights else _WithJackknifeErrors
    return kind(inner, plan.layout.size)


def _in_own_units(row: Array, function: Function, origin: Array, scale: Array) -> Array:
    """Apply ``function`` to a row of the statistic, once that is taken out of the plan's units.

    The function is a user's ``map`` or a paired contrast, which expects the statistic's true
    values.
    """
    return function((origin + scale * row).astype(row.dtype))


def with_errors(sample: Sample, count: int) -> tuple[AnyArray, AnyArray]:
    """Return the statistic and its standard error, of the data and of ``count`` resamples.

    Both have axes (resample, entry), with the data in row 0. If a function was derived from the
    statistic, as by ``Result.map``, they are of that function. The studentized interval makes its t
    statistics from them. It is refused for a function that JAX cannot trace, which runs on the
    host.
    """
    # This refuses blocks, a scheme that rescales, and strata unless the statistic takes weights.
    sample.design.scheme._check_studentizable(sample.statistic._switches.takes_weights)
    if sample.statistic._switches.on_host or (sample.derived and sample.derived.function is None):
        raise ValueError("A function that runs on the host has no studentized interval.")
    # ``plug_in`` has strata drawn with no correction of the variance, to match the plug-in errors.
    # A user's function is traced afresh, since it will be differentiated or called on fewer rows.
    return run_where_data_lies(_with_errors, traced_again(sample.plug_in()), count)


@np.errstate(invalid="ignore", over="ignore")
def _with_errors(sample: Sample, count: int) -> tuple[AnyArray, AnyArray]:
    """Do the work of ``with_errors``, which is one program if the data lies on a device."""
    # The plan takes no shortcut, so that its replicator can evaluate any one resample. Making it
    # again raises if the data has changed since the bootstrap.
    sample, plan = plan_again(sample, (), count)
    replicator = studentizer(plan)
    if sample.derived is not None:
        size = len(sample.derived.estimate)
        # This binds the last three arguments, and leaves a function of the row.
        function = Function.of(_in_own_units, sample.derived.function, plan.origin, plan.scale)
        replicator = replicator._replace(num_outputs=size, function=function)
        # The function's values are in their own units already.
        plan = replace(plan, origin=np.zeros(size), scale=np.ones(size))
    # The data's own value and error come first, in the plan's precision and on its device.
    with plan.mode.scope():
        of_data = plan.mode.fetch(_of_one_resample(replicator, replicator.observed())) * plan.scale
    rows = replicator_values(plan.mode, replicator, sample.stream, count, plan.scale)
    return run_where_it_lies(_stacked, of_data, rows, plan.origin)


def _stacked(of_data: AnyArray, rows: AnyArray, origin: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Put the data's values before the resamples', and return the statistics and the errors.

    ``of_data`` has axes (value or error, entry), and ``rows`` has the resamples before those. The
    statistics get the plan's origin back, which the errors do not need.
    """
    both = namespace(of_data, rows).concatenate([of_data[None], rows])
    return origin + both[:, 0], both[:, 1]
