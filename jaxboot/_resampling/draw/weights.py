"""Replicates of any statistic that is not a function of a few weighted sums.

``FromWeights`` maps a weighted statistic over the resamples' weights, and ``FromRows`` maps a plain
function over resampled rows. ``FromRanks`` draws a quantile's order statistics directly.
``plan_weights`` picks one of these, or a *sweep* (one pass over sorted rows that serves many
resamples, in ``sweeps.py``), or calls from Python on the *host* (``host.py``).

The statistic first *prepares* the data, once: it takes out its *frame*, a centre and a scale, and
may sort the rows. Its *constants* are whatever else it needs. The design's *scheme* then draws the
*units*, which are rows or clusters of rows. Each replicate is a flat row of *entries*.

The *engine* runs each ``Replicator`` in a compiled *kernel*, which an *eager* call, outside
``jit``, calls many times. It asks ``replicates`` for one *tile*, or batch of resamples, at a time.
The jackknife asks ``without`` for *turns* that each leave some units out. The ``cost`` of one
resample, in which drawing and adding one weight is 1, sets the length of a compiled call and the
number of threads. Its ``memory``, in values, limits those threads.
"""

import math
from dataclasses import field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.capacity import padded, roomy_capacity
from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.tiles import take
from jaxboot._core.functions.footprint import Footprint, footprint
from jaxboot._core.inputs.options import check_size
from jaxboot._core.tree import Layout, flatten, static
from jaxboot._core.types import AnyArray, Numbers, OptionalArray, PyTree
from jaxboot._resampling.draw.batches import replicate
from jaxboot._resampling.draw.host import FromHost
from jaxboot._resampling.draw.replicators import (
    COST_OF_A_FUNCTION,
    MAX_EXACT_EVALUATIONS,
    MAX_VALUES,
    TILE,
    Jackknife,
    Replicator,
    check_replicates,
)
from jaxboot._resampling.draw.sweeps import FromSweeps
from jaxboot._resampling.sample.cluster_ids import Columns, distinct_donors
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import Noise
from jaxboot.stats import Frame, Statistic, UserStatistic, evaluate
from jaxboot.weights import Counts, Design, Scheme, count_picks

# A smaller group of a long call gains less from a sweep than the sweep takes to compile.
_LEAST_SWEPT = 2000
# One evaluation may always hold temporaries of this many times its longest array.
_COPIES_ALLOWED = 8
# An eager call pads a quantile's sorted values to one of these lengths, or to a power of two.
_RANK_CAPACITIES = 2**16, 2**20
# The work of drawing the ranks of one quantile, in the units of ``Replicator.cost``.
_COST_OF_A_LEVEL = 128
# Up to this many left-out units, a search compares with them all, and does not bisect.
_MOST_COMPARED = 16
# The tasks of ``AllInOne``, as the numbers of the branches of its switch.
_REPLICATES = np.int32(0)
_ESTIMATE = np.int32(1)
_JACKKNIFE = np.int32(2)


def plan_weights(
    sample: Sample, frame: Frame, mode: Mode, count: int, may_use_ranks: bool
) -> tuple[Replicator, PyTree]:
    """Prepare the data, and return the fastest replicator for the statistic, and its estimate.

    The bootstrap comes here for any statistic that it cannot finish from sums. ``count`` is the
    number of resamples to come, or 0 if only the estimate or the jackknife is wanted.
    ``may_use_ranks`` allows drawn ranks and sweeps, which serve no jackknife.
    """
    # This copy has its numeric options blanked, so that new values compile nothing.
    statistic = sample.statistic._in_kernel()
    switches = statistic._switches
    data = sample.data
    design = sample.design
    may_sweep = may_use_ranks and _sweeps(sample)
    # A sample draws ranks if it is quantiles of one column, under the plain bootstrap of rows.
    draws_ranks = may_use_ranks and sample.draws_ranks
    # If no kernel is to evaluate the statistic, NumPy can, and the data then needs no padding.
    in_numpy = mode.eager and switches.takes_numpy and (draws_ranks or not count)
    if (
        mode.eager
        and switches.allows_padding
        and design.scheme._switches.allows_padding
        and not in_numpy
    ):
        # Further rows of weight 0 let data of other sizes share the kernel.
        design = design.padded(len(data[0]), count, mode.hardware)
        data = tuple(padded(x, len(design.observed), x[0]) for x in data)
    constants, prepared = sample.statistic._prepare_in(mode.dtype, frame, *data)
    if mode.eager and switches.on_host:
        return _plan_host(sample, statistic, prepared, mode)

    kind = FromWeights if switches.takes_weights else FromRows
    general = kind(design, statistic, constants, prepared, mode.dtype, sample.id_columns)
    observed_weights = general.row_weights(design.scheme._observed_counts)
    if not (draws_ranks or in_numpy):
        general, layout = _measured(general, observed_weights, mode, count)
        # ``stops_early`` is true of a CPU, where a choice between tasks at run time is free.
        if isinstance(statistic, UserStatistic) and mode.eager and mode.hardware.stops_early:
            return _all_in_one(general, statistic.jackknifes, layout, sample.stream, mode)
    estimate = statistic._value_of(constants, prepared, observed_weights, mode)
    if draws_ranks:
        levels = sample.statistic._switches.quantile_levels
        return FromRanks.of(design.scheme, prepared.values.ravel(), levels, mode), estimate
    if may_sweep and count:
        # This is None unless the scheme's weights are small counts, which can be packed as bytes.
        counts = Counts.of(design.scheme)
        return FromSweeps(design, statistic, constants, prepared, counts, mode.dtype), estimate
    return general, estimate


def _sweeps(sample: Sample) -> bool:
    """Tell whether the statistic can be computed by sweeps, and the sample is long enough to gain.

    A sweep takes no frequencies. It draws its counts in a way of its own, which a ``rowwise``
    sample forbids, as that must get the usual weights. Groups of ``by=`` that share clusters have a
    ``link``, and must all draw alike, so their length is the number of those clusters, and not of
    their own rows.
    """
    scheme = sample.design.scheme
    size = sample.num_rows if sample.link is None else scheme.size
    can_sweep = (
        sample.statistic._switches.sweeps_sorted_rows
        and not sample.rowwise
        and scheme._frequencies is None
    )
    return can_sweep and size >= _LEAST_SWEPT


def _plan_host(
    sample: Sample, statistic: Any, prepared: PyTree, mode: Mode
) -> tuple[Replicator, PyTree]:
    """Return the replicator and the estimate of a user's function that is called from Python.

    This is the way of a function that JAX cannot trace. An error from its first call gets a hint,
    unless the function already receives the user's ``originals``, such as a DataFrame.
    """
    if mode.mesh is not None:
        raise ValueError(f"{statistic.name} runs on the host, so it cannot use a mesh.")
    design = jax.tree.map(np.asarray, sample.design)
    caller = statistic.caller(prepared)
    replicator = FromHost(
        caller, design, statistic._switches.takes_weights, mode.dtype, sample.id_columns
    )
    try:
        return replicator, replicator.estimate()
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        if statistic.originals is None:
            error.add_note(
                f"This arose in your function {statistic.name!r}, which gets arrays. For a "
                "DataFrame to stay one, pass jb.on_host(function)."
            )
        raise


def _measured(
    general: "FromWeights", weights: AnyArray, mode: Mode, count: int
) -> tuple["FromWeights", Layout]:
    """Trace one evaluation, and return the replicator with its footprint, and the output's layout.

    A statistic whose replicates or temporaries would be too large is refused before it has run. The
    footprint is the work and the memory of one evaluation, estimated from the trace, and later
    decides how many resamples make a tile.
    """
    arguments = general.statistic, general.constants, general.prepared, weights
    trace = evaluate.trace(*arguments)
    layout = Layout.of(trace.out_info)
    check_replicates(count or 1, layout.size)
    size = footprint(trace.jaxpr.jaxpr, general.prepared if weights is None else weights)
    if mode.eager:
        limit = max(MAX_VALUES, _COPIES_ALLOWED * general.longest_array)
        if size.memory > limit:
            # Fusion may spare most of the temporaries, and only XLA knows.
            compiled: Any = evaluate.lower(*arguments).compile()[0]
            needed = compiled.memory_analysis().temp_size_in_bytes // mode.dtype.itemsize
            advice = "Rewrite the statistic to work on a block of rows at a time."
            check_size("One call's temporaries", needed, limit, advice)
    return general._replace(footprint=size), layout


def _all_in_one(
    general: "FromWeights", jackknifes: bool, layout: Layout, stream: AnyArray, mode: Mode
) -> tuple[Replicator, PyTree]:
    """Wrap a user's function in ``AllInOne``, and return that with the estimate that it computes.

    ``jackknifes`` says whether the function can take the shorter data of a jackknife. An eager call
    on a CPU does this, so that it compiles the function once and not three times.
    """
    scheme = general.design.scheme
    # The jackknife serves BCa, for which a posterior, with its continuous weights, has no use.
    needs_jackknife = jackknifes and not scheme._switches.has_continuous_weights
    groups = scheme._jackknife_groups(MAX_EXACT_EVALUATIONS) if needs_jackknife else None
    replicator = AllInOne(general, groups)
    # The estimate is a single row, which needs no mesh and no report of progress.
    plain_mode = Mode(True, mode.dtype, mode.home)
    row = replicate(replicator.estimate(), stream, 1, plain_mode, np.ones(layout.size))[0]
    return replicator, layout.unflatten(row.astype(mode.dtype))


class FromRanks(Replicator):
    """Replicates quantiles of one sorted column, without forming any weights.

    The scheme draws the ranks of the two values between which each resample's quantile lies, so a
    resample's cost does not grow with the data.
    """

    scheme: Scheme
    values: AnyArray  # the sorted data
    law: PyTree  # the parameters from which the scheme draws ranks, for the levels in rising order
    fractions: AnyArray  # of the way from the lower value to the higher
    places: AnyArray  # of the statistic's levels among the rising ones
    one_core = True

    @classmethod
    def of(
        cls, scheme: Scheme, values: AnyArray, levels: tuple[float, ...], mode: Mode
    ) -> "FromRanks":
        """Set up the quantiles at ``levels``, which may repeat or be in any order.

        The quantile at level q lies at position ``q * (n - 1)`` of the sorted ``values``. An eager
        call pads those to one of a few lengths, so that data of other sizes shares its kernel.
        """
        rising, places = np.unique(levels, return_inverse=True)
        law = scheme._rank_law(rising)
        fractions = (rising * (scheme.size - 1) % 1).astype(values.dtype)
        if mode.eager:
            capacity = roomy_capacity(scheme.size, _RANK_CAPACITIES)
            scheme = scheme._padded(capacity, mode.hardware)
            values = padded(values, capacity)
        return cls(scheme, values, law, fractions, places.astype(np.int32))

    @property
    def cost(self) -> int:
        """The work of one resample, which goes by the number of levels and not by the data."""
        return _COST_OF_A_LEVEL * len(self.places)

    def tile_size(self, hardware: Hardware) -> int:
        """Return as many resamples as suit a rejection sampler, which is what draws the ranks.

        It redraws a whole tile until the last draw is accepted.
        """
        return hardware.rejection_tile

    def tile_for(self, count: int, hardware: Hardware) -> int:
        """Return the tile of an eager run on a CPU: a large one, since a resample is so cheap.

        It does not depend on ``count``, so that all counts share a kernel.
        """
        return 4 * TILE

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Interpolate between the values at the drawn ranks, giving shape (resamples, levels)."""
        low_ranks, high_ranks = self.scheme._quantile_ranks(noise, self.law)
        low = take(self.values, low_ranks)
        high = take(self.values, high_ranks)
        rising_quantiles = low + self.fractions[None] * (high - low)
        return take(rising_quantiles.T, self.places).T


class FromWeights(Replicator):
    """Replicates any weighted statistic, by mapping it over a tile's rows of weights."""

    design: Design
    statistic: Statistic
    constants: PyTree
    prepared: PyTree
    dtype: np.dtype = static()
    id_columns: Columns = static(default=())  # each (array, column) that holds the clusters' ids
    footprint: Footprint = static(default=Footprint(0, 0))  # one evaluation's memory and work

    @property
    def memory(self) -> int:  # type: ignore[override]
        """The values that one resample's evaluation holds, which is at least its longest array."""
        return max(self.footprint.memory, self.longest_array)

    @property
    def observed(self) -> AnyArray:
        """The data itself, in the form that ``draw`` gives a resample.

        The estimate is the statistic of this, and influence values are derivatives at it.
        """
        return self.design.scheme._observed_counts

    @property
    def longest_array(self) -> int:
        """The number of values in the largest array of the prepared data or of the design.

        It stands for the size of the data, in the estimates of cost and memory.
        """
        return max(math.prod(np.shape(x)) for x in jax.tree.leaves((self.prepared, self.design)))

    @property
    def cost(self) -> int:
        """The work of one resample: its footprint's, or at least a usual amount for each value."""
        return max(COST_OF_A_FUNCTION * self.longest_array, self.footprint.work)

    def tile_size(self, hardware: Hardware) -> int:
        """Return as many resamples as the cache, the time of a call and the memory all allow.

        ``hardware.stored_tile`` is how many values suit the cache, and ``hardware.call`` how much
        work may pass between two returns to Python.
        """
        by_data = hardware.stored_tile // self.longest_array
        by_time = hardware.call // self.cost
        return max(min(by_data, by_time, self.calls_at_once(hardware)), 1)

    def calls_at_once(self, hardware: Hardware) -> int:
        """Return how many evaluations can hold their temporaries at once, which caps a tile."""
        return self.footprint.calls_at_once(hardware)

    def draw(self, noise: Noise) -> Array:
        """Draw the tile's resamples, as weights of shape (resamples, units).

        It is apart from ``of`` so that ``FromRows`` can replace both, and a studentized interval
        can find each resample's standard error too.
        """
        return self.design.scheme.weights(noise, self.dtype)

    def row_weights(self, unit_weights: AnyArray) -> Any:
        """Turn the units' weights into the rows', casting any floats to the kernel's type.

        A row takes its unit's weight, times any sample weight. These are the weights that the
        statistic takes. Counts stay integers.
        """
        weights = self.design.row_weights(unit_weights)
        return weights.astype(self.dtype) if weights.dtype.kind == "f" else weights

    def of(self, resample: Array) -> Array:
        """Return the flat statistic of one resample, which is a row of what ``draw`` gives."""
        weights = self.row_weights(resample)
        return flatten(self.statistic.evaluate(self.constants, self.prepared, weights), self.dtype)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Draw the tile's resamples and evaluate each, giving shape (resamples, entries)."""
        return jax.vmap(self.of)(self.draw(noise))

    def without(self, groups: Array) -> Array:
        """Return the flat statistic with one count taken from each unit in a row of ``groups``.

        These are the jackknife's values. ``groups`` has shape (turns, units a turn), and the result
        (turns, entries).
        """
        scheme = self.design.scheme
        remaining = jnp.asarray(scheme._observed_counts)[None] - count_picks(groups, scheme.size)
        return jax.vmap(self.of)(remaining)


class FromRows(FromWeights):
    """Replicates a function that takes no weights, by mapping it over resampled rows."""

    def draw(self, noise: Noise) -> Array:
        """Draw the units that each of the tile's resamples picks, one resample a row."""
        return self.design.scheme.indices(noise)

    @property
    def observed(self) -> AnyArray:
        """The data itself as a resample, which picks each unit once, and so gives the estimate."""
        return np.arange(self.design.scheme.size, dtype=np.int32)

    def row_weights(self, unit_weights: AnyArray) -> Any:
        """Return None, since the function takes no weights.

        ``plan_weights`` passes this as the weights when it evaluates the function on the data.
        """
        return None

    def of(self, resample: Array) -> Array:
        """Return the flat statistic of the rows of the units that ``resample`` lists.

        If the data holds cluster ids, each picked cluster takes the id of a different one, its
        donor, so that a function which groups by id does not merge two copies of a cluster.
        """
        rows = self.design.row_indices(resample)
        originals, structure = jax.tree.flatten(self.prepared)
        arrays = [take(array, rows) for array in originals]
        for part, column in self.id_columns:
            donors = distinct_donors(len(resample), self.design.scheme.size)
            donor_rows = self.design.row_indices(donors)
            # The ids are a whole vector, or one column of a table.
            ids = (slice(None),) if arrays[part].ndim == 1 else (slice(None), column)
            arrays[part] = arrays[part].at[ids].set(take(originals[part][ids], donor_rows))
        data = jax.tree.unflatten(structure, arrays)
        return flatten(self.statistic.evaluate((), data, cast(Array, None)), self.dtype)

    def without(self, groups: Array) -> Array:
        """Return the flat statistic of all units but those in each row of ``groups``.

        These are the jackknife's values, of shape (turns, entries). The function takes no weights,
        so each turn lists the units that it keeps.
        """

        def all_but(group: Array) -> Array:
            # The i-th kept unit is i plus the number of left-out units that come before it. Those
            # are the ones that have at most i kept units before them.
            """Return the flat statistic of the units that are not in ``group``, in their order."""
            numbers = lax.iota(jnp.int32, self.design.scheme.size - len(group))
            kept_before = jnp.sort(group) - lax.iota(jnp.int32, len(group))
            method = "compare_all" if len(group) <= _MOST_COMPARED else "scan"
            num_skipped = jnp.searchsorted(kept_before, numbers, "right", method=method)
            return self.of(numbers + num_skipped.astype(jnp.int32))

        return jax.vmap(all_but)(groups)


class AllInOne(Replicator):
    """Makes the replicates, the estimate or the jackknife of a user's function, in one program.

    ``task`` is traced and picks the branch at run time, so that the function is compiled only once.
    """

    inner: FromWeights
    groups: OptionalArray  # of units that the jackknife leaves out, or None if there is to be none
    task: Numbers = field(default=_REPLICATES)

    @property
    def cost(self) -> int:
        """The work of one row, which for any task is about one evaluation of the function."""
        return self.inner.cost

    @property
    def memory(self) -> int:  # type: ignore[override]
        """The values that one evaluation of the function holds, whichever the task."""
        return self.inner.memory

    def tile_size(self, hardware: Hardware) -> int:
        """Return the tile that suits the replicates. All tasks use it, to share a program."""
        return self.inner.tile_size(hardware)

    @property
    def alone(self) -> Replicator:
        """The replicator without the switch, on whose methods a studentized interval builds."""
        return self.inner

    def estimate(self) -> Replicator:
        """Return a replicator whose every row is the statistic of the data itself.

        Running it for one row gives the estimate, from the program that the replicates will use.
        """
        return self._replace(task=_ESTIMATE)

    def jackknife(self, groups: AnyArray) -> Replicator:
        """Return a replicator whose row ``r`` leaves out a group of units, for influence values.

        If a jackknife was compiled in, this only switches the task, and its own groups stand in for
        ``groups``, which were chosen by the same rule. Otherwise the inner replicator compiles one.
        """
        if self.groups is None:
            return self.inner.jackknife(groups)
        return self._replace(task=_JACKKNIFE)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Return a tile of rows for whichever task is set, with shape (resamples, entries)."""

        def replicates() -> Array:
            return self.inner.replicates(noise, hardware)

        def estimate() -> Array:
            return jnp.tile(self.inner.of(jnp.asarray(self.inner.observed)), (len(noise), 1))

        def jackknife() -> Array:
            return Jackknife(self.inner, self.groups).replicates(noise, hardware)

        tasks = [replicates, estimate]
        if self.groups is not None:
            tasks.append(jackknife)
        return lax.switch(self.task, tasks)
