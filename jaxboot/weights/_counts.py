"""Multinomial counts with no scatter for each draw.

Given their total, independent Poisson counts are multinomial. So each unit gets a Poisson count
with a mean just under 1, which takes only comparisons. The few draws that a segment then lacks are
made by index, and the whole is exactly multinomial.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import stored
from jaxboot._core.execution.tiles import add_up, ceil_div, take
from jaxboot._core.grouping import group_sums, run_starts
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Count, namespace
from jaxboot.random import Address, Noise, Purpose
from jaxboot.weights._layout import segments_for, slabs_for
from jaxboot.weights._multinomial import Multinomial
from jaxboot.weights._scheme import Scheme
from jaxboot.weights._segment_multinomial import SegmentMultinomial
from jaxboot.weights._segments import Slabs

# A segment's Poisson counts pass its size, or fall twice this many standard deviations short of it,
# with a chance of 2**-32, which is finer than a random word resolves.
_MARGIN = 6.25
_LARGEST_COUNT = 11  # which is passed with a chance under 2**-30


def poisson_tails(size: Count) -> list[Array]:
    """For a segment of this size, give the signed words under which a count passes 0, 1, ..."""
    mean = jnp.maximum(1 - _MARGIN * lax.rsqrt(jnp.maximum(size, 1).astype(jnp.float32)), 0)
    mean = jnp.floor(mean * 2**12) / 2**12  # so that no device rounds it otherwise
    steps = np.arange(1, _LARGEST_COUNT + 2, dtype=np.float32).reshape(-1, *[1] * mean.ndim)
    tails = lax.cumsum(lax.cumprod(mean / steps), reverse=True)  # over the chance of 0
    halves = jnp.round(2.0**31 * tails[:-1] / (1 + tails[:1])).astype(jnp.int32)
    return list(stored(lambda: 2 * (halves - 2**30)))


def most_lacking(size: Count) -> Count:
    """Bound the draws that a segment lacks after its Poisson counts."""
    xp = namespace(size)
    return xp.minimum(size, 2 * _MARGIN * xp.sqrt(size) + size / 2**12 + 1).astype(np.int32)


def _num_above(tails: list[Array], word: Array) -> Array:
    """Count the falling tails that lie above a word, by a search that halves them."""
    if len(tails) < 3:
        count = jnp.int32(0)
        for number, tail in enumerate(tails, 1):
            count = jnp.where(word < tail, number, count)
        return count
    half = len(tails) // 2
    is_far = word < tails[half]
    rest = zip(tails[half + 1 :], tails[:half], strict=True)
    count = _num_above([jnp.where(is_far, far, near) for far, near in rest], word)
    return jnp.where(is_far, count + half + 1, count)


def poisson_counts(address: Address, number: Count, tails: list[Array]) -> list[Array]:
    """Draw the counts of four units for each quad that the address's columns number."""
    words = address.words(Purpose.COUNT, number)
    return [_num_above(tails, lax.bitcast_convert_type(word, jnp.int32)) for word in words]


def packed_counts(counts: list[Array], quads: Array, keeps: Callable[[Array], Array]) -> Array:
    """Put the counts of each quad's units, or 0 for a place that is not kept, in one word."""
    return add_up(jnp.where(keeps(4 * quads + j), x, 0) << 8 * j for j, x in enumerate(counts))


class Counts(Tree):
    """Draws a classical resample of single units as bytes, four to a word."""

    scheme: SegmentMultinomial
    quads: Slabs  # each of which has a word
    top_ups: Slabs
    first_slots: AnyArray  # the byte of each segment's first unit

    @classmethod
    def of(cls, scheme: Scheme) -> "Counts | None":
        """Lay out a scheme, which may be padded, unless it draws by another law."""
        if isinstance(scheme, Multinomial):
            lengths: AnyArray = np.array([scheme._num_units], np.int32)
            scheme = segments_for(scheme.size, False, None, None)
            scheme = scheme._replace(totals=lengths, light=scheme.light._replace(lengths=lengths))
        if not isinstance(scheme, SegmentMultinomial) or scheme._table is not None:
            return None
        lengths, size, num_strata = scheme.light.lengths, scheme.size, scheme.num_strata
        # The bounds follow from the shapes alone, so that all data of these shapes shares a kernel.
        # Equal strata lack the most draws.
        lacking = min(size, num_strata * (int(most_lacking(np.float64(size / num_strata))) + 1))
        quads = slabs_for(lengths, 1, size + 4, is_static=True)  # so the last word is spare
        top_ups = slabs_for(most_lacking(lengths), 1, lacking, is_static=True)
        first_slots = 4 * run_starts(ceil_div(lengths, 4)).astype(np.int32)
        return cls(scheme, quads, top_ups, first_slots)

    @property
    def slots(self) -> Array:
        """The byte of each unit. Padding has one that is always 0."""
        slots = take(self.first_slots, self.scheme.strata) + self.scheme.places
        return jnp.where(self.scheme._present, slots, 4 * len(self.quads.segments) - 1)

    def words(self, noise: Noise) -> Array:
        """Draw them, with a row for each word and a column for each resample."""
        scheme = self.scheme
        segments = scheme._every_segment(noise)
        tails = poisson_tails(segments.length)

        def owners_of(slabs: Slabs) -> Array:
            return (
                jnp.zeros(1, jnp.int32) if scheme.num_strata == 1 else jnp.asarray(slabs.segments)
            )

        def packed() -> Array:
            owners = owners_of(self.quads)
            own, quads = segments.each(owners), jnp.asarray(self.quads.first_quads)[:, None]
            address = Address(own.stream, noise.lanes, quads)
            counts = poisson_counts(address, own.number, [take(tail, owners) for tail in tails])
            return packed_counts(counts, quads, own.keeps)

        words = stored(packed)
        # The product adds a word's four bytes up in its highest.
        drawn = group_sums(words * 0x01010101 >> 24, self.quads.segments, scheme.num_strata)
        lacking = segments._replace(
            start=jnp.asarray(self.first_slots)[:, None], num_draws=segments.length - drawn
        )
        own = lacking.each(owners_of(self.top_ups))
        quads, flat = jnp.asarray(self.top_ups.first_quads)[:, None], words.ravel()
        for slots, is_drawn in scheme.picks(noise, own, quads, Purpose.TOP_UP):
            cells = (slots >> 2) * len(noise) + lax.iota(jnp.int32, len(noise))
            ones = is_drawn.astype(jnp.int32) << 8 * (slots & 3)
            flat = flat.at[cells.ravel()].add(
                ones.ravel(), mode="promise_in_bounds", wrap_negative_indices=False
            )
        return flat.reshape(words.shape)
