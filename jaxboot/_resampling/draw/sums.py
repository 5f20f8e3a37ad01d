"""Replicates of a moment statistic, which is a function of a few weighted sums.

The quantities to be summed are the *terms*, such as x and x**2 for a variance. They are taken in
the statistic's *frame*, with a centre and scale removed, and are tabulated once, with a row for
each *unit* (a row of the data, or a cluster). The *scheme*, which draws the units' weights, gives
each resample's weighted sums of that table. A ``Finisher`` turns sums into the statistic, a flat
row of *entries*. The jackknife only subtracts a unit's terms from the sums of the whole data. A
*stack* holds all the groups of ``by=``, and has a row of sums for each group.

The *engine* runs ``FromSums`` in a compiled *kernel*, on one *tile*, or batch of resamples, at a
time. An *eager* call, outside ``jit``, does the rest of its work on the *host*, in NumPy.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded
from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import LAPACK_LOCK, kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.execution.tiles import ceil_div, take
from jaxboot._core.grouping import group_sums
from jaxboot._core.tree import Layout, Tree, static
from jaxboot._core.types import (
    FLOAT32,
    AnyArray,
    Numbers,
    OptionalArray,
    PyTree,
    Shape,
    as_float,
)
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS, TILE, Replicator
from jaxboot._resampling.sample.sample import Sample
from jaxboot._resampling.sample.terms import num_columns, tabulate_terms
from jaxboot.random import Noise
from jaxboot.stats import Frame, Moment, broadcastable
from jaxboot.weights import Scheme

# The host has rows of sums finished in blocks of one size, so that they share a kernel. A block
# stays within both of these.
_SUMS_A_BLOCK = 2**15
_ROWS_A_BLOCK = 4 * TILE
# The host's jackknife takes about this many sums at a time, which bounds its temporaries.
_JACKKNIFE_SUMS_A_BLOCK = 2**18
# The work of finishing the statistic, for each term, in the units of ``Replicator.cost``.
_COST_OF_FINISHING = 64
# A tile of short data grows until it holds this many weights.
_LEAST_WEIGHTS_A_TILE = 2**14
# Past this much work, a tile is too costly to fill with resamples that nobody asked for.
_COSTLY_TILE = 2**23


def plan_sums(sample: Sample, frame: Frame, mode: Mode, count: int) -> tuple[Replicator, PyTree]:
    """Tabulate a moment statistic's terms, and return its replicator and its estimate.

    ``count`` is the number of resamples to come. If it is 0, the replicator serves the jackknife.
    The bootstrap takes this way whenever the statistic allows, since a scheme can sum as it draws,
    which is faster than forming the weights.
    """
    statistic = cast(Moment, sample.statistic)
    design = sample.design
    shapes = statistic._term_shapes(*sample.data)
    finish = Finisher.of(statistic, shapes, not design.rows_are_units, frame)
    scheme, table, sums = _scheme_and_table(sample, frame, mode, count)
    # Each group's number of observations, which is its total weight in the data itself.
    totals = group_sums(
        as_float(design.scheme._observed_counts), design.group_of_unit, design.num_groups
    )
    sums_by_group = sums.reshape(len(totals), -1)
    if mode.eager:
        estimates = finish.of_rows(sums_by_group, totals)
    elif design.is_stack:
        estimates = jax.vmap(finish)(jnp.asarray(sums_by_group), totals.astype(sums_by_group.dtype))
    else:
        estimates = finish(jnp.asarray(sums), totals[0])[None]
    # Only an eager call on a CPU, where ``stops_early`` is true, shares its run among threads.
    uses_threads = mode.eager and mode.hardware.stops_early and mode.mesh is None
    # LAPACK would keep the kernel to one thread, so a last step that needs it is taken outside.
    finishes_on_host = statistic._switches.calls_lapack and uses_threads
    whole = None if count else Whole(sums_by_group, totals, design.group_of_unit)
    estimate = estimates if design.is_stack else estimates[0]
    return FromSums(scheme, table, finish, whole, finishes_on_host), estimate


def _scheme_and_table(
    sample: Sample, frame: Frame, mode: Mode, count: int
) -> tuple[Scheme, AnyArray, Numbers]:
    """Return the scheme to draw from, a row of terms for each of its units, and the data's sums.

    ``plan_sums`` makes the replicator of the first two, and the estimate of the sums. If units with
    equal terms have been merged as ``ties``, resamples draw from the distinct ones. The jackknife,
    for which ``count`` is 0, keeps them all. An eager call pads the scheme and the table, so that
    other sizes share its kernel.
    """
    ties = sample.ties if count else None
    scheme = sample.design.scheme if ties is None else ties.scheme
    if mode.eager and count and scheme._switches.allows_padding:
        scheme = scheme._padded_for_sums(num_columns(sample), count, mode.hardware)
    if ties is None:
        table, sums = tabulate_terms(sample, frame, scheme.size, mode.dtype)
        return scheme, table, sums
    table, sums = tabulate_terms(sample, frame, sample.design.scheme.size, mode.dtype)
    return scheme, padded(table[ties.units], scheme.size), sums


class Whole(NamedTuple):
    """The sums and the total weight of the whole data, from which the jackknife subtracts."""

    sums: AnyArray  # (groups of by=, terms)
    totals: AnyArray  # (groups of by=,)
    group_of_unit: OptionalArray  # None if the sample is no stack, and so has one group

    def around(self, units: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the sums and totals of these units' groups, or the one row of a plain sample.

        The jackknife subtracts each unit from these, so that it changes only its own group. The
        shapes are (units, terms) and (units,).
        """
        if self.group_of_unit is None:
            return self.sums, self.totals
        groups = self.group_of_unit[units]
        return self.sums[groups], self.totals[groups]


class Finisher(Tree):
    """Finishes a moment statistic from one flat row of sums."""

    statistic: Moment
    shapes: tuple[Shape, ...] = static()  # of the statistic's terms, which the row holds in turn
    # With clusters or sample weights, a last term holds each unit's own weight. Its sum is then the
    # total weight of the rows, which the scheme does not know.
    last_is_total: bool
    constants: PyTree  # what the formula needs besides the sums, such as a variance's ddof

    @classmethod
    def of(
        cls, statistic: Moment, shapes: tuple[Shape, ...], last_is_total: bool, frame: Frame
    ) -> "Finisher":
        """Make the finisher of a statistic within this frame, in a form that kernels can share.

        The statistic's numeric options are blanked, and travel in ``constants`` with the frame's,
        so that new values compile nothing.
        """
        return cls(statistic._in_kernel(), shapes, last_is_total, statistic._constants_for(frame))

    def __call__(self, sums: Array, total: Array) -> Array:
        """Return the statistic of one row of weighted sums, whose weights add up to ``total``.

        The row is cut into the statistic's own terms, for its formula ``_from_sums``. Compiled code
        gets the estimate, each replicate and each value of the jackknife from this.
        """
        if self.last_is_total:
            total = sums[-1]
            sums = sums[:-1]
        constants = jax.tree.map(lambda array: array.astype(sums.dtype), self.constants)
        parts = Layout.of_list(self.shapes).unflatten(sums)
        return self.statistic._from_sums(constants, parts, total)

    @entry_point
    def of_rows(self, sums: AnyArray, totals: Any) -> Any:
        """Finish concrete sums of shape (rows, terms), giving a NumPy array with an axis of rows.

        ``totals`` is one total weight, or one for each row. This serves the steps of an eager call
        that lie outside its kernel: the estimate, the jackknife, and replicates that are finished
        on the host.
        """
        totals = np.broadcast_to(totals, len(sums))
        if self.statistic._switches.takes_numpy:
            return self._of_rows_in_numpy(sums, totals)
        step = max(min(_SUMS_A_BLOCK // sums.shape[1], _ROWS_A_BLOCK), 1)
        blocks = []
        with LAPACK_LOCK, jax.enable_x64(True):
            for first in range(0, len(sums), step):
                # A short last block is filled with copies of a real row.
                own_sums: Any = padded(sums[first : first + step], step, sums[first])
                own_totals: Any = padded(totals[first : first + step], step, totals[first])
                blocks.append(np.asarray(_finish_rows(self, own_sums, own_totals)))
        return np.concatenate(blocks)[: len(sums)]

    def _of_rows_in_numpy(self, sums: AnyArray, totals: AnyArray) -> Any:
        """Finish all the rows at once, for a statistic whose formula NumPy can broadcast.

        That spares ``of_rows`` a compilation. The shapes are as in that method.
        """
        if self.last_is_total:
            totals = sums[:, -1]
            sums = sums[:, :-1]
        parts = Layout.of_list(self.shapes).unflatten(sums)
        with np.errstate(all="ignore"):
            return self.statistic._from_sums(
                self.constants, parts, broadcastable(totals, parts[0])[0]
            )


@kernel()
def _finish_rows(finish: Finisher, sums: Array, totals: Array) -> Array:
    """Finish a block of sums of shape (rows, terms), for a statistic that NumPy cannot compute."""
    return jax.vmap(finish)(sums, totals.astype(sums.dtype))


class FromSums(Replicator):
    """Replicates a moment statistic from the weighted sums that the scheme supplies."""

    scheme: Scheme
    terms: Any  # (units, terms)
    finish: Finisher
    whole: Whole | None  # if there is to be a jackknife
    # A kernel that calls a linear solver is kept to one thread. So such a statistic's kernel may
    # return only the sums, which are finished apart.
    finishes_on_host: bool = False
    one_core = True

    @property
    def cost(self) -> int:
        """The work of summing and finishing one resample, by which the engine shares out a run."""
        width = self.terms.shape[1]
        return self.scheme._cost_of_sums(width) + _COST_OF_FINISHING * width

    def tile_size(self, hardware: Hardware) -> int:
        """Return how many resamples to sum in one step, so that their weights fit the cache.

        The scheme knows that for a table of this width. It is a matter of speed, and the size that
        a trace or a GPU uses. An eager call on a CPU may take a smaller one, from ``tile_for``.
        """
        return self.scheme._resamples_a_tile(self.terms.shape[1], hardware)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        """Return the size of a tile for an eager run of ``count`` resamples on a CPU.

        The usual tile is halved if the scheme sums in steps that must fit the first-level cache,
        and grows for short data. A few resamples of long data get a smaller tile, as the rest of a
        whole one would be costly. It holds half of them, rounded up to whole vectors of 16.
        """
        usual = TILE if self.scheme._takes_small_steps(self.terms.shape[1]) else 2 * TILE
        tile = min(self.tile_size(hardware), max(usual, _LEAST_WEIGHTS_A_TILE // self.scheme.size))
        if count < 2 * tile and tile * self.cost > _COSTLY_TILE:
            half_in_whole_vectors = 16 * ceil_div(count, 32)
            return min(tile, half_in_whole_vectors)
        return tile

    @property
    def width(self) -> int:  # type: ignore[override]
        """How many sums the kernel returns for each resample, or 1 if it returns the statistic.

        The engine sizes a call's output by the greater of this and the statistic's entries.
        """
        return self.terms.shape[1] if self.finishes_on_host else 1

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Return a row for each resample: its statistic, or its sums and total for the host."""
        sums, totals = self.scheme.sums(noise, self.terms, hardware)
        if self.finishes_on_host:
            return jnp.column_stack([sums, totals])
        rows = sums.reshape(-1, sums.shape[-1])  # a stack has one for each resample and group
        return jax.vmap(self.finish)(rows, totals.ravel()).reshape(len(noise), -1)

    def finished(self, part: np.ndarray) -> np.ndarray:
        """Turn the kernel's output into the statistic, if it ``finishes_on_host``.

        ``part`` then has shape (terms + 1, resamples), with the total weights last. The result has
        shape (entries, resamples). An eager run passes each compiled call's output through this.
        """
        if not self.finishes_on_host:
            return part
        num_resamples = part.shape[1]
        return self.finish.of_rows(part[:-1].T, part[-1]).reshape(num_resamples, -1).T

    def cost_without(self, group_size: int) -> int:
        """Return the work of one turn of the jackknife, by which the engine sizes its tiles.

        A turn subtracts the terms of ``group_size`` units and finishes, with no pass over the data.
        """
        return _COST_OF_FINISHING * group_size * self.terms.shape[1]

    def without_on_host(self, groups: AnyArray) -> np.ndarray:
        """Return the statistic less the units in each row of ``groups``, for an eager jackknife.

        The units' terms are subtracted from the whole data's sums, in NumPy. The result has a flat
        row for each row of ``groups``.
        """
        whole = cast(Whole, self.whole)
        step = ceil_div(_JACKKNIFE_SUMS_A_BLOCK, self.terms.shape[1])

        def of_block(block: AnyArray) -> np.ndarray:
            """Finish the sums less each row of units, each of which takes 1 from the total."""
            sums, totals = whole.around(block[:, 0])
            return self.finish.of_rows(sums - self.terms[block].sum(1), totals - block.shape[1])

        rows = [of_block(groups[i : i + step]) for i in range(0, len(groups), step)]
        return np.concatenate(rows).reshape(len(groups), -1)

    def without(self, groups: Array) -> Array:
        """Return the statistic less the units in each row of ``groups``, as a flat row for each.

        These are a compiled jackknife's values. Float32 cannot resolve the difference that one unit
        in very many makes. There the row is the first-order change in the statistic, from its
        derivative, and not its new value. The jackknife centres these rows, so the missing constant
        does not matter.
        """
        dtype = self.terms.dtype
        group_size = groups.shape[1]
        whole = jax.tree.map(jnp.asarray, self.whole)
        # Whether there can be so many observations that float32 needs the first-order change.
        may_be_many = (
            self.scheme._frequencies is not None or self.scheme.size > MAX_EXACT_EVALUATIONS
        )

        def without_one_group(first_unit: Array, removed: Array) -> Array:
            """Finish the sums of the group of ``first_unit``, less the terms ``removed``."""
            own_sums, own_totals = whole.around(first_unit[None])
            sums = own_sums[0].astype(dtype)
            total = own_totals[0].astype(dtype)
            exact = self.finish(sums - removed, total - group_size)
            if dtype != FLOAT32 or not may_be_many:
                return exact
            _, change = jax.jvp(self.finish, (sums, total), (-removed, jnp.float32(-group_size)))
            return jnp.where(total <= MAX_EXACT_EVALUATIONS, exact, change)

        removed = take(self.terms, groups).sum(1)
        return jax.vmap(without_one_group)(groups[:, 0], removed).reshape(len(groups), -1)
