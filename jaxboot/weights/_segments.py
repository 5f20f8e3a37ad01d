"""Units in segments that are resampled apart: the strata, within any groups of ``by=``.

A unit may stand for several observations. A heavy unit, which stands for many, gets one binomial or
gamma draw. The observations of all other units are light, and are drawn one by one. So the work
goes by the number of distinct units, and the law is that of the observations.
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
_CAPACITIES = 2**6, 2**12, 2**16, 2**20
_GROUPS = 4, 16
PAST_ALL_QUADS = 2**29 - 2**8  # where a slab of padding begins
GROUP_BRANCH = 2  # of the key's substreams, in which each group has its number


class Slabs(NamedTuple):
    """Runs of draws of one length, none of which straddles two segments."""

    segments: AnyArray
    first_quads: AnyArray  # a quad is the four draws that share a hash, numbered within a segment


class Light(Tree):
    """The observations that are drawn one by one, sorted by segment."""

    units: AnyArray
    starts: AnyArray  # of each segment among them
    lengths: AnyArray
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
    count: int


class Segment(NamedTuple):
    """All that the draws of one segment need, or those of several along first axes."""

    stream: AnyArray
    number: Array  # within its group
    total: Array  # of its observations
    start: Array  # of its light ones
    length: Array
    # The rest have a last axis of resamples.
    left_out: OptionalArray  # the place of that observation, or -1; None if none ever is
    num_draws: OptionalArray = None  # that the heavy units have left to the light ones

    def keeps(self, places: Array) -> Array:
        """Tell whether a light observation lies at each place, and is not left out."""
        exists = places < self.length
        return exists if self.left_out is None else exists & (places != self.left_out)

    def each(self, numbers: Array) -> "Segment":
        """Pick some of several."""
        stream = self.stream if self.stream.ndim == 1 else self.stream[:, numbers]
        return Segment(stream, *jax.tree.map(lambda x: take(x, numbers), self[1:]))


SlabSums = Callable[[Segment, Array], Array]  # from quads to their sums, with the terms last


class Segments(Scheme):
    """Each segment keeps its total weight in every resample.

    Drawing from all n observations of a stratum gives (n - 1) / n of its variance. So under strata
    each resample first leaves one out at random, as in Hesterberg's bootknife (2004). That is
    unbiased for n draws from the rest, and also for flat Dirichlet weights on the rest.
    """

    frequencies: OptionalArray  # None if all are 1
    strata: AnyArray  # each unit's segment, numbered from 0
    num_strata: int  # of traced strata, the most there can be
    smallest_stratum: int  # as far as a jackknife may assume
    leaves_one_out: bool
    totals: AnyArray  # of each segment's observations
    places: AnyArray  # how many of those precede each unit: first the light, then the heavy
    light: Light | Any  # or None, as for an ``OptionalArray``
    heavy: Heavy | Any
    nesting: Nesting | None
    fits_float32: bool  # whose shares are then exact enough, and several times as fast
    _strata_used: Count = field(default=None, repr=False)  # if they are padded
    _switches = Switches(pads=True, extra_cost=8)

    def _sums_of_segment(self, noise: Noise, terms: Array, light: Array, number: Array) -> Array:
        """Give one segment's sums, a row a resample. ``light`` has the terms in their order."""
        raise NotImplementedError

    def _sums_at_once(self, noise: Noise, terms: Array, light: Array, hardware: Hardware) -> Array:
        """Give every segment's sums along a first axis, by loops of known lengths."""
        raise NotImplementedError

    def sums(self, noise: Noise, terms: Array, hardware: Hardware) -> tuple[Array, Array]:
        """With a nesting, both have an axis of groups after that of the resamples."""
        if not self._looks_up(terms.shape[1]):
            return super().sums(noise, terms, hardware)
        light: Any = None if self.light is None else self._light_table(terms)
        count = self._num_groups
        groups = jnp.zeros_like(self.totals) if self.nesting is None else self.nesting.groups

        def add_segment(number: Array, sums: Array) -> Array:
            group = take(groups, number)
            own = self._sums_of_segment(noise, terms, light, number)
            return write_slice(sums, (take(sums, group) + own)[None], group, 0)

        if self._stops_early:
            zeros = jnp.zeros((count, len(noise), terms.shape[1]), terms.dtype)
            sums = fori_loop(0, self._strata_used, add_segment, zeros)
        else:
            sums = group_sums(self._sums_at_once(noise, terms, light, hardware), groups, count)
        totals = group_sums(self.totals, groups, count).astype(terms.dtype)
        totals = jnp.broadcast_to(totals, (len(noise), count))
        return (sums[0], totals[:, 0]) if self.nesting is None else (sums.swapaxes(0, 1), totals)

    def _light_table(self, terms: Array) -> Array:
        return take(terms, self.light.units)

    def _looks_up(self, num_terms: int) -> bool:
        return num_terms <= MOST_TERMS_LOOKED_UP or self.light is None or self.nesting is not None

    def _segment(self, noise: Noise, numbers: Array) -> Segment:
        def of_each(table: AnyArray) -> Array:
            return take(table, numbers)[..., None]

        stream, number, total = noise.stream, numbers[..., None], of_each(self.totals)
        if self.nesting is not None:
            stream = substream(stream, of_each(self.nesting.groups), GROUP_BRANCH)
            stream = stream if numbers.ndim else stream[:, 0]
            number = of_each(self.nesting.numbers)
        start = length = jnp.zeros_like(number)
        if self.light is not None:
            start, length = of_each(self.light.starts), of_each(self.light.lengths)

        def left_out() -> Array:
            size = jnp.where((total > 1) & (total < _LARGE_STRATUM), total, 0).astype(jnp.int32)
            word, spare, *_ = Address(stream, noise.lanes, number).words(Purpose.CHOICE)
            return jnp.where(size > 0, to_index(word, spare, size, _LARGE_STRATUM), -1)

        place = stored(left_out) if self.leaves_one_out else None
        return Segment(stream, number, total, start, length, place)

    def _every_segment(self, noise: Noise) -> Segment:
        return self._segment(noise, lax.iota(jnp.int32, self.num_strata))

    def _remaining(self, segment: Segment, units: Array) -> Array:
        """Count the observations of these units that are left to draw from."""
        counts = take(self._observed, units)[..., None].astype(segment.total.dtype)
        if segment.left_out is None:
            return counts
        place = segment.left_out - take(self.places, units)[..., None]
        return counts - ((place >= 0) & (place < counts)).astype(counts.dtype)

    def _heavy_sums(self, weights: Array, terms: Array) -> Array:
        """Add up each segment's heavy units, from a row of weights for each unit."""
        rows = take(terms, self.heavy.units)
        if self.num_strata == 1:
            return long_product(weights.T, rows)[None]
        products = weights.astype(terms.dtype)[..., None] * rows[:, None]
        return group_sums(products, take(self.strata, self.heavy.units), self.num_strata)

    def _slabs_in_turn(
        self, sums_of: SlabSums, segment: Segment, size: Count, like: Array
    ) -> Array:
        """Add up the slabs that cover the first ``size`` draws of one segment."""
        step = self.light.quads_a_slab

        def slab(number: Array) -> Array:
            first = (number * step).astype(jnp.int32)
            return sums_of(segment, (first + lax.iota(jnp.int32, step))[:, None])

        count, most = ceil_div(size, 4 * step), self.light.longest // (2 * step)
        return sum_slabs(slab, count, most, jnp.zeros((step, *like.shape), like.dtype))

    def _slabs_at_once(
        self, sums_of: SlabSums, segments: Segment, values_a_quad: int, hardware: Hardware
    ) -> Array:
        """Add up all the slabs of each segment."""
        slabs, step = self.light.slabs, self.light.quads_a_slab

        def some_slabs(numbers: Array) -> Array:
            own = segments.each(take(slabs.segments, numbers)[:, None])
            quads = take(slabs.first_quads, numbers)[:, None] + lax.iota(jnp.int32, step)
            return stored(lambda: sums_of(own, quads[..., None])).sum(1)

        most = hardware.stored_tile // (step * values_a_quad)
        sums = map_tiles(some_slabs, len(slabs.segments), most)
        return group_sums(sums, slabs.segments, self.num_strata)

    @property
    def _num_groups(self) -> int:
        return 1 if self.nesting is None else self.nesting.count

    def _resamples_a_tile(self, num_terms: int, hardware: Hardware) -> int:
        if not self._looks_up(num_terms):
            return super()._resamples_a_tile(num_terms, hardware)
        held = self._num_groups
        if not self._stops_early:
            held = self.num_strata + (0 if self.heavy is None else len(self.heavy.units))
            held += 0 if self.light is None else len(self.light.slabs.segments)
        most = 2**9 if hardware.stops_early and self.light is not None else hardware.rejection_tile
        # Gamma draws are made side by side, and so hold more than a chain of binomials does.
        copies = 8 if self._switches.smooth else 4
        return max(min(most, hardware.temporaries // (copies * held * num_terms)), 1)

    def _cost_of_sums(self, num_terms: int) -> int:
        if not self._looks_up(num_terms):
            return super()._cost_of_sums(num_terms)
        num_light, num_heavy = self._amounts
        return (num_light + 32 * num_heavy + 16 * self._num_groups) * min(num_terms, 4)

    @property
    def _amounts(self) -> tuple[int, int]:
        """The light observations and the heavy units, with their padding if it costs time."""
        light, heavy = self.light, self.heavy
        if self._stops_early and not is_traced(self):
            return int(light.lengths.sum()) if light else 0, int(heavy.bounds[-1]) if heavy else 0
        return len(light.units) if light else 0, len(heavy.units) if heavy else 0

    def _for_sums(self, num_terms: int, num_resamples: int, hardware: Hardware) -> Self:
        """Loops that stop early need no slabs, and a few capacities then serve all sizes."""
        if not (hardware.stops_early and self._looks_up(num_terms)):
            return self._padded(tight_capacity(self.size, num_resamples), hardware)
        steps = _CAPACITIES if self.light is None else _CAPACITIES[2:]
        capacity = roomy_capacity(max(self.size, self.num_strata, *self._amounts), steps)
        scheme = self._with_room(capacity, capacity, lambda _: capacity)
        light, nesting = scheme.light, scheme.nesting
        return scheme._replace(
            _stops_early=True,
            light=light and light._replace(slabs=None, longest=max(light.longest, 2**16 - 1)),
            nesting=nesting and nesting._replace(count=roomy_capacity(nesting.count, _GROUPS)),
        )

    def _padded(self, capacity: int, hardware: Hardware) -> Self:
        num_strata = 1 if self.num_strata == 1 else roomy_capacity(self.num_strata)
        return self._with_room(capacity, num_strata, tight_capacity)

    def _with_room(self, capacity: int, num_strata: int, room: Callable[[int], int]) -> Self:
        """Further units join the last segment with no weight, and further segments are empty."""
        light, heavy, nesting = self.light, self.heavy, self.nesting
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
        if heavy is not None:
            units, columns = (padded(x, room(len(x))) for x in heavy[:2])
            heavy = Heavy(units, columns, padded(heavy.bounds, num_strata + 1, heavy.bounds[-1]))
        if nesting is not None:
            groups, numbers = (padded(x, num_strata) for x in (nesting.groups, nesting.numbers))
            nesting = nesting._replace(groups=groups, numbers=numbers)
        return self._replace(
            size=capacity,
            _used=np.int32(self.size),
            frequencies=padded(self.frequencies, capacity),
            strata=padded(self.strata, capacity, self.num_strata - 1),
            num_strata=num_strata,
            _strata_used=np.int32(self.num_strata),
            smallest_stratum=0,
            totals=padded(self.totals, num_strata),
            places=padded(self.places, capacity),
            light=light,
            heavy=heavy,
            nesting=nesting,
        )

    @property
    def _nesting(self) -> Nesting | None:
        return self.nesting

    @property
    def _table(self) -> OptionalArray:
        return self.frequencies

    def _stratification(self) -> tuple[AnyArray, int]:
        return self.strata, self.num_strata

    def _jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        if self.frequencies is not None or length == 1:
            return super()._jackknife_order(1)
        units = namespace(self).asarray(super()._jackknife_order(length)[0])
        run = max(min(length, self.smallest_stratum // 16), 1)
        return units[self.strata[units].argsort(stable=True)], run

    @property
    def _unbiased(self) -> bool:
        return self.leaves_one_out

    def _plug_in(self) -> Self:
        return self._replace(leaves_one_out=False)

    def _check_studentizable(self, weighted: bool) -> None:
        if not weighted:
            raise TypeError("With strata, a studentized interval needs a weighted statistic.")

    def _warnings(self, unit: str) -> tuple[str, ...]:
        lone = 0 if is_traced(self) else int((self.totals == 1).sum())
        warning = f"Strata of a single {unit} add no variance, and there are {lone:,}. Merge them."
        return (warning,) if lone else ()
