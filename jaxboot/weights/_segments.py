"""What the classical and the Bayesian bootstrap share when they resample within segments.

A *unit* is a row or a cluster, and a *segment* is a set of units that is resampled apart: a
stratum, within any group of ``by=``. A unit may stand for several *observations*. A *heavy* unit,
which stands for many, gets one binomial or gamma draw. The observations of all other units are
*light*, and are drawn one by one. So the work goes by the number of distinct units, and the law is
that of the observations. An observation's *place* is its number within its segment.

Most statistics need only weighted sums of a table of *terms*, of shape (units, terms). A *quad* is
four draws that share a hash, and a *slab* is a run of quads within one segment. The sums are made
in one of two ways. In an *eager* call, outside ``jit``, a CPU's loops *stop early*, at bounds that
are read from arrays, and the segments are summed in turn. Elsewhere loops must have known lengths,
and all the segments' slabs are summed at once. An eager call pads every array to a *capacity*, so
that data of many sizes shares one compiled program, or *kernel*.

``_layout.py`` builds these *schemes*, or ways to draw resamples. A *tile* is a batch of resamples,
which ``noise.lanes`` numbers, and a *stream* is the four words that key their hash.
"""

from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.capacity import padded, roomy_capacity, tight_capacity
from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.tiles import (
    ceil_div,
    long_product,
    map_tiles,
    sum_slabs,
    take,
    write_slice,
)
from jaxboot._core.grouping import group_sums
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Count, OptionalArray, is_traced, namespace
from jaxboot.random import Address, Noise, Purpose, substream, to_index
from jaxboot.weights._scheme import Scheme, Switches

# From this many observations on, leaving one out would change nothing that float32 can hold.
_LARGE_STRATUM = 2**24
# A wider table is summed faster as a product with the weights, than by looking up its rows.
MOST_TERMS_LOOKED_UP = 8
# Where loops stop early, arrays are padded to one of these capacities, or past them to a power of
# two. Light observations take only the larger ones.
_LIGHT_CAPACITIES = 2**16, 2**20
_CAPACITIES = 2**6, 2**12, *_LIGHT_CAPACITIES
_GROUP_CAPACITIES = 4, 16
# On a CPU, light observations are drawn for at most this many resamples at once.
_LIGHT_TILE = 2**9
# What a heavy unit and a group cost in each resample, where a light observation costs 1.
_COST_OF_A_HEAVY_UNIT = 32
_COST_OF_A_GROUP = 16
# The jackknife leaves out at once no more than one part in this many of the smallest stratum.
_RUNS_A_STRATUM = 16
# A slab of padding begins at this quad, so that none of its draws counts. The numbers of those
# draws, which are four times as large, still fit in int32.
PAST_ALL_QUADS = 2**29 - 2**8
# Each group of ``by=`` draws from the substream with its own number, on this branch of the key's.
GROUP_BRANCH = 2


class Slabs(NamedTuple):
    """Runs of draws of one length, none of which straddles two segments."""

    segments: AnyArray  # in which each slab lies
    first_quads: AnyArray  # of each slab, numbered within its segment


class Light(Tree):
    """The observations that are drawn one by one, sorted by segment."""

    units: AnyArray  # to which each of them belongs
    starts: AnyArray  # of each segment among them
    lengths: AnyArray  # how many of them each segment has
    slabs: Slabs  # None where loops stop early, which need no table
    quads_a_slab: int
    longest: int  # no segment has more of them


class Heavy(NamedTuple):
    """The units that get one draw each, sorted by segment."""

    units: AnyArray
    columns: AnyArray  # of their draws in their group's stream
    bounds: AnyArray  # where each segment begins among them, and where the last one ends


class Nesting(Tree):
    """How the segments lie in groups, each of which has a stream and a statistic of its own."""

    groups: AnyArray  # of each segment
    numbers: AnyArray  # of each segment within its group
    count: int  # of groups


class Segment(NamedTuple):
    """All that the draws of one segment need, or those of several along first axes."""

    stream: AnyArray  # the four words of its group's random stream, along the first axis
    # These have a last axis of length 1, which broadcasts against the resamples.
    number: Array  # within its group
    total: Array  # of its observations
    start: Array  # where its light observations begin, among those of all segments
    length: Array  # how many light observations it has
    # The rest have a last axis of resamples.
    left_out: OptionalArray  # the place of the omitted observation, or -1; None if none ever is
    num_draws: OptionalArray = None  # how many draws the heavy units leave to the light ones

    def keeps(self, places: Array) -> Array:
        """Tell whether a light observation lies at each place, and is not left out.

        Draws come in whole quads and slabs, and this masks those that must get no weight.
        """
        exists = places < self.length
        return exists if self.left_out is None else exists & (places != self.left_out)

    def each(self, numbers: Array) -> "Segment":
        """Return the segments with these ``numbers``, from a record that holds all of them.

        That gives each unit or slab the record of its own segment, so that all can draw side by
        side.
        """
        stream = self.stream if self.stream.ndim == 1 else self.stream[:, numbers]
        other_fields = jax.tree.map(lambda array: take(array, numbers), self[1:])
        return Segment(stream, *other_fields)


SlabSums = Callable[[Segment, Array], Array]  # from quads to their sums, with the terms last


class Segments(Scheme):
    """A scheme in which each segment keeps its total weight in every resample.

    Drawing from all n observations of a stratum gives (n - 1) / n of its variance. So under strata
    each resample first leaves one out at random, as in Hesterberg's bootknife (2004). That is
    unbiased for n draws from the rest, and also for flat Dirichlet weights on the rest.
    """

    frequencies: OptionalArray  # None if all are 1
    strata: AnyArray  # each unit's segment, numbered from 0
    num_strata: int  # of traced strata, the most there can be
    smallest_stratum: int  # its number of units, as far as a jackknife may assume
    leaves_one_out: bool  # whether each resample first omits one observation of each segment
    totals: AnyArray  # of each segment's observations
    places: AnyArray  # how many of those precede each unit: first the light, then the heavy
    light: Light | Any  # or None, as for an ``OptionalArray``
    heavy: Heavy | Any
    nesting: Nesting | None  # None unless all the groups of ``by=`` are drawn at once
    fits_float32: bool  # whether binomial chances are exact enough in float32, which is faster
    _strata_used: Count = field(default=None, repr=False)  # the real segments, if they are padded
    _switches = Switches(allows_padding=True, extra_cost=8)

    def _sums_of_segment(self, noise: Noise, terms: Array, light: Array, number: Array) -> Array:
        """Return the weighted sums of segment ``number``, with shape (resamples, terms).

        ``light`` is the ``_light_table`` of the terms, or None if no observation is light. The
        classical and the Bayesian subclass each define this, and ``sums`` calls it for one segment
        after another where loops stop early.
        """
        raise NotImplementedError

    def _sums_at_once(self, noise: Noise, terms: Array, light: Array, hardware: Hardware) -> Array:
        """Return sums of shape (segments, resamples, terms), by loops of known lengths.

        Each subclass defines this too, and ``sums`` calls it where loops cannot stop early.
        ``light`` is as in ``_sums_of_segment``.
        """
        raise NotImplementedError

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        """Return the weighted sums, of shape (resamples, terms), and each resample's total weight.

        A statistic such as a mean is finished from these. With a nesting, both have an axis of
        groups after that of the resamples.
        """
        if not self._looks_up(terms.shape[1]):
            return super().sums(noise, terms, hardware)  # the weights times the table
        light: Any = None if self.light is None else self._light_table(terms)
        num_groups = self._num_groups
        groups = jnp.zeros_like(self.totals) if self.nesting is None else self.nesting.groups

        def add_segment(number: Array, sums: Array) -> Array:
            """Add one segment's sums to those of its group."""
            group = take(groups, number)
            own = self._sums_of_segment(noise, terms, light, number)
            return write_slice(sums, (take(sums, group) + own)[None], group, 0)

        if self._stops_early:
            zeros = jnp.zeros((num_groups, len(noise), terms.shape[1]), terms.dtype)
            sums = fori_loop(0, self._strata_used, add_segment, zeros)
        else:
            sums = group_sums(self._sums_at_once(noise, terms, light, hardware), groups, num_groups)
        group_totals = group_sums(self.totals, groups, num_groups).astype(terms.dtype)
        totals = jnp.broadcast_to(group_totals, (len(noise), num_groups))
        if self.nesting is None:
            return sums[0], totals[:, 0]
        return sums.swapaxes(0, 1), totals

    def _light_table(self, terms: Array) -> Array:
        """Return a row of terms for each light observation, sorted by segment.

        ``sums`` makes this once, so that a draw finds its row without looking up its unit first.
        """
        return take(terms, self.light.units)

    def _looks_up(self, num_terms: int) -> bool:
        """Tell whether ``sums`` looks up the rows of its draws, in place of forming weights.

        Only a wide table gains from a product with the weights, and not if all its units are heavy.
        With a nesting, that product would mix the groups' sums.
        """
        return num_terms <= MOST_TERMS_LOOKED_UP or self.light is None or self.nesting is not None

    def _segment(self, noise: Noise, numbers: Array) -> Segment:
        """Gather what the segments with these ``numbers`` need for their draws.

        The subclasses make all their draws from this record. If the scheme leaves one out, this
        also draws which observation each resample omits.
        """

        def of_each(table: AnyArray) -> Array:
            """Look these segments up, and add a last axis to broadcast against the resamples."""
            return take(table, numbers)[..., None]

        stream = noise.stream
        number = numbers[..., None]
        total = of_each(self.totals)
        if self.nesting is not None:
            stream = substream(stream, of_each(self.nesting.groups), GROUP_BRANCH)
            if numbers.ndim == 0:
                stream = stream[:, 0]
            number = of_each(self.nesting.numbers)
        start = length = jnp.zeros_like(number)
        if self.light is not None:
            start = of_each(self.light.starts)
            length = of_each(self.light.lengths)

        def draw_left_out() -> Array:
            """Draw a uniform place, or give -1 for a segment too small or too large to omit one."""
            size = jnp.where((total > 1) & (total < _LARGE_STRATUM), total, 0).astype(jnp.int32)
            word, spare, *_ = Address(stream, noise.lanes, number).words(Purpose.CHOICE)
            return jnp.where(size > 0, to_index(word, spare, size, _LARGE_STRATUM), -1)

        # The draw is written to memory, so that XLA does not repeat its hash in each consumer.
        left_out = stored(draw_left_out) if self.leaves_one_out else None
        return Segment(stream, number, total, start, length, left_out)

    def _every_segment(self, noise: Noise) -> Segment:
        """Return the record of all segments along a first axis, to draw for all of them at once."""
        return self._segment(noise, lax.iota(jnp.int32, self.num_strata))

    def _remaining(self, segment: Segment, units: Array) -> Array:
        """Count each of these units' observations, less the left-out one if it is theirs.

        The result has a further last axis, which broadcasts against the resamples. It is the
        frequency from which a heavy unit's binomial or gamma weight is drawn.
        """
        counts = take(self._observed_counts, units)[..., None].astype(segment.total.dtype)
        if segment.left_out is None:
            return counts
        place_in_unit = segment.left_out - take(self.places, units)[..., None]
        loses_one = (place_in_unit >= 0) & (place_in_unit < counts)
        return counts - loses_one.astype(counts.dtype)

    def _heavy_sums(self, weights: Array, terms: Array) -> Array:
        """Return the weighted sums over heavy units, with shape (segments, resamples, terms).

        ``weights`` has shape (heavy units, resamples). This is the heavy units' part of
        ``_sums_at_once``, in either subclass.
        """
        rows = take(terms, self.heavy.units)
        if self.num_strata == 1:
            return long_product(weights.T, rows)[None]
        products = weights.astype(terms.dtype)[..., None] * rows[:, None]
        return group_sums(products, take(self.strata, self.heavy.units), self.num_strata)

    def _slabs_in_turn(
        self, sums_of: SlabSums, segment: Segment, size: Count, like: Array
    ) -> Array:
        """Add up ``sums_of`` over the slabs that cover the first ``size`` draws of one segment.

        ``size`` may be traced. The result has the shape and type of ``like``. This is the light
        observations' part of ``_sums_of_segment``.
        """
        step = self.light.quads_a_slab

        def slab(number: Array) -> Array:
            first = (number * step).astype(jnp.int32)
            return sums_of(segment, (first + lax.iota(jnp.int32, step))[:, None])

        num_slabs = ceil_div(size, 4 * step)
        # This allows for twice as many draws as the longest segment has light observations.
        most_slabs = self.light.longest // (2 * step)
        # This adds the slabs entry by entry, and then sums over the quads.
        return sum_slabs(slab, num_slabs, most_slabs, jnp.zeros((step, *like.shape), like.dtype))

    def _slabs_at_once(
        self, sums_of: SlabSums, segments: Segment, values_a_quad: int, hardware: Hardware
    ) -> Array:
        """Add up ``sums_of`` over each segment's slabs, giving shape (segments, resamples, terms).

        ``values_a_quad`` is the memory that a quad takes, and decides how many slabs go at a time.
        This is the light observations' part of ``_sums_at_once``.
        """
        slabs = self.light.slabs
        step = self.light.quads_a_slab

        def some_slabs(numbers: Array) -> Array:
            """Return the sums of the slabs with these numbers, as (slabs, resamples, terms)."""
            own = segments.each(take(slabs.segments, numbers)[:, None])
            quads = take(slabs.first_quads, numbers)[:, None] + lax.iota(jnp.int32, step)
            return stored(lambda: sums_of(own, quads[..., None])).sum(1)

        most = hardware.stored_tile // (step * values_a_quad)
        sums = map_tiles(some_slabs, len(slabs.segments), most)
        return group_sums(sums, slabs.segments, self.num_strata)

    @property
    def _num_groups(self) -> int:
        """The number of groups that get sums of their own, which is 1 with no nesting."""
        return 1 if self.nesting is None else self.nesting.count

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        """Return how many resamples the bootstrap hands to ``sums`` at once, to fit memory."""
        if not self._looks_up(num_terms):
            return super()._resamples_a_tile(num_terms, hardware)
        # These are the rows of partial sums that one resample holds at a time.
        if self._stops_early:
            rows_held = self._num_groups
        else:
            rows_held = self.num_strata
            if self.heavy is not None:
                rows_held += len(self.heavy.units)
            if self.light is not None:
                rows_held += len(self.light.slabs.segments)
        draws_light_on_a_cpu = hardware.stops_early and self.light is not None
        # ``rejection_tile`` is how many binomial or gamma draws the device best makes at once.
        most = _LIGHT_TILE if draws_light_on_a_cpu else hardware.rejection_tile
        # Gamma draws are made side by side, and so hold more than a chain of binomials does.
        copies = 8 if self._switches.has_continuous_weights else 4
        # ``temporaries`` is the number of values that the whole tile may hold.
        by_memory = hardware.temporaries // (copies * rows_held * num_terms)
        return max(min(most, by_memory), 1)

    def _cost_of_sums(self, num_terms: int) -> int:
        """Estimate the work of one resample's ``sums``, where one light observation of a mean is 1.

        From this override the bootstrap decides how many threads to start, and how many resamples
        to make between two returns to Python.
        """
        if not self._looks_up(num_terms):
            return super()._cost_of_sums(num_terms)
        num_light, num_heavy = self._amounts
        cost = num_light + _COST_OF_A_HEAVY_UNIT * num_heavy + _COST_OF_A_GROUP * self._num_groups
        return cost * min(num_terms, 4)

    @property
    def _amounts(self) -> tuple[int, int]:
        """The numbers of light observations and of heavy units that a resample works through.

        They include the padding, unless loops stop before it and the real numbers can be read. The
        cost of a resample goes by these, and so does the capacity that must hold them.
        """
        skips_padding = self._stops_early and not is_traced(self)
        num_light = num_heavy = 0
        if self.light is not None:
            num_light = int(self.light.lengths.sum()) if skips_padding else len(self.light.units)
        if self.heavy is not None:
            num_heavy = int(self.heavy.bounds[-1]) if skips_padding else len(self.heavy.units)
        return num_light, num_heavy

    def _padded_for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> Self:
        """Return the scheme padded as suits ``sums`` in an eager call.

        Where loops stop early, padding costs no time and no table of slabs is needed. So every
        array gets one roomy capacity, and a few kernels serve all sizes.
        """
        if not (hardware.stops_early and self._looks_up(num_terms)):
            return self._padded(tight_capacity(self.size, num_resamples), hardware)
        steps = _CAPACITIES if self.light is None else _LIGHT_CAPACITIES
        capacity = roomy_capacity(max(self.size, self.num_strata, *self._amounts), steps)
        scheme = self._with_room(capacity, capacity, lambda _: capacity)
        light = scheme.light
        if light is not None:
            # All segments whose indices fit 16 bits then share a kernel.
            light = light._replace(slabs=None, longest=max(light.longest, 2**16 - 1))
        nesting = scheme.nesting
        if nesting is not None:
            nesting = nesting._replace(count=roomy_capacity(nesting.count, _GROUP_CAPACITIES))
        return scheme._replace(_stops_early=True, light=light, nesting=nesting)

    def _padded(self, capacity: int, hardware: Hardware) -> Self:
        """Return a scheme with the same draws, whose kernel serves up to ``capacity`` units.

        An eager call asks this hook of ``Scheme``, so that a new size need not compile. The loops
        keep their known lengths and work through the padding, so the lists of light observations
        and heavy units get tight capacities.
        """
        num_strata = 1 if self.num_strata == 1 else roomy_capacity(self.num_strata)
        return self._with_room(capacity, num_strata, tight_capacity)

    def _with_room(self, capacity: int, num_strata: int, room: Callable[[int], int]) -> Self:
        """Return the scheme padded to ``capacity`` units and ``num_strata`` segments.

        ``_padded`` and ``_padded_for_sums`` choose the sizes, and this pads every array to them.
        Further units join the last segment with no weight, and further segments are empty. ``room``
        gives the padded length of a list of light observations or heavy units, from its length.
        """
        light = self.light
        if light is not None:
            num_slabs = tight_capacity(len(light.slabs.segments))
            light = light._replace(
                units=padded(light.units, room(len(light.units))),
                starts=padded(light.starts, num_strata),
                lengths=padded(light.lengths, num_strata),
                slabs=Slabs(
                    padded(light.slabs.segments, num_slabs),
                    padded(light.slabs.first_quads, num_slabs, PAST_ALL_QUADS),
                ),
            )
        heavy = self.heavy
        if heavy is not None:
            heavy = Heavy(
                units=padded(heavy.units, room(len(heavy.units))),
                columns=padded(heavy.columns, room(len(heavy.columns))),
                bounds=padded(heavy.bounds, num_strata + 1, heavy.bounds[-1]),
            )
        nesting = self.nesting
        if nesting is not None:
            nesting = nesting._replace(
                groups=padded(nesting.groups, num_strata),
                numbers=padded(nesting.numbers, num_strata),
            )
        return self._replace(
            size=capacity,
            _num_used=np.int32(self.size),
            frequencies=padded(self.frequencies, capacity),
            strata=padded(self.strata, capacity, self.num_strata - 1),
            num_strata=num_strata,
            _strata_used=np.int32(self.num_strata),
            smallest_stratum=0,  # it is static, so its true value would compile again
            totals=padded(self.totals, num_strata),
            places=padded(self.places, capacity),
            light=light,
            heavy=heavy,
            nesting=nesting,
        )

    @property
    def _nesting(self) -> Nesting | None:
        """The group of ``by=`` in which each segment lies, or None if there are no groups.

        The bootstrap asks every scheme for this, to keep each group's sums and influence values
        apart.
        """
        return self.nesting

    @property
    def _frequencies(self) -> OptionalArray:
        """Each unit's number of observations, or None if all are 1.

        The estimate takes these as its weights. The jackknife and the permutation test read them
        too, as they move single observations.
        """
        return self.frequencies

    def _stratification(self) -> tuple[AnyArray, int]:
        """Return each unit's segment, and the number of segments.

        This overrides the single stratum of ``Scheme``. Influence values are centred within these,
        and a permutation stays within them.
        """
        return self.strata, self.num_strata

    def _jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        """Return an order of the units, and the length of the runs that a jackknife leaves out.

        ``Scheme`` would shuffle all units together. Here they are shuffled within their strata, and
        a run is short beside the smallest stratum. With frequencies, units are left out one at a
        time. Most runs then lie within one stratum, and none takes much of it away.
        """
        if self.frequencies is not None or length == 1:
            return super()._jackknife_order(1)
        shuffled, _ = super()._jackknife_order(length)
        units = namespace(self).asarray(shuffled)
        run_length = max(min(length, self.smallest_stratum // _RUNS_A_STRATUM), 1)
        return units[self.strata[units].argsort(stable=True)], run_length

    @property
    def _has_unbiased_variance(self) -> bool:
        """Whether a mean's replicates have its unbiased variance, as leaving one out gives them.

        An interval reads this to learn of the correction, so as not to make it twice.
        """
        return self.leaves_one_out

    def _with_plug_in_variance(self) -> Self:
        """Return the textbook's stratified bootstrap, in which no observation is left out.

        A studentized interval draws from the result, as it divides by plug-in standard errors.
        """
        return self._replace(leaves_one_out=False)

    def _check_studentizable(self, weighted: bool) -> None:
        """Refuse a studentized interval for a statistic that takes resampled rows, and no weights.

        That interval calls this before it draws, and ``weighted`` says whether the statistic takes
        weights. If it does not, the standard error of each resample would come from a jackknife
        that ignores strata.
        """
        if not weighted:
            raise TypeError("With strata, a studentized interval needs a weighted statistic.")

    def _warnings(self, unit: str) -> tuple[str, ...]:
        """Return a warning for the result if some strata hold one observation, and so never vary.

        The bootstrap asks every scheme for its warnings. ``unit`` is the user's word for a unit:
        "row" or "cluster". A trace cannot count such strata, and so gives no warning.
        """
        lone = 0 if is_traced(self) else int((self.totals == 1).sum())
        warning = f"Strata of a single {unit} add no variance, and there are {lone:,}. Merge them."
        return (warning,) if lone else ()
