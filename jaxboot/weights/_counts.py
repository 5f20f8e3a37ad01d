"""Multinomial counts with no scatter for each draw.

Given their total, independent Poisson counts are multinomial. So each unit gets a Poisson count
with a mean just under 1, which takes only comparisons. The few draws that are then lacking, the
*top-ups*, are made by index, and the whole is exactly multinomial.

A *unit* is a row or a cluster, and a *segment* is a set of units that is resampled apart, such as a
stratum. A *quad* is four consecutive units of a segment, or four consecutive draws, whose random
words come from one hash. A quad's four counts are packed as the bytes of one 32-bit word, and a
unit's *slot* is the number of its byte among all those words.

Statistics of sorted rows, such as an AUC, read these packed counts, which take a quarter of the
cache that whole words would. The bootstrap of very long data draws the same counts.

The layout by segment is that of a ``SegmentMultinomial`` scheme, which may be *padded* with empty
units so that data of many sizes shares one compiled program, or *kernel*. A unit's *place* is its
number within its segment. A ``Segment`` record holds, for one segment or for many, its random
``stream``, its ``number`` and its ``length`` in units. Its ``keeps`` tells whether a place holds a
unit that the resample has not left out, and its ``each`` selects segments by their numbers.
``noise.lanes`` numbers the resamples of a batch.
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
from jaxboot.weights._segments import Segment, Slabs

# A segment's Poisson counts pass its size, or fall twice this many standard deviations short of it,
# with a chance of 2**-32, which is finer than a random word resolves.
_MARGIN = 6.25
_LARGEST_COUNT = 11  # which is passed with a chance under 2**-30
# The Poisson mean is rounded down to a multiple of one over this, so that all devices agree on it.
_MEAN_GRID = 2**12


def poisson_tails(size: Count) -> list[Array]:
    """Return the thresholds that turn a random word into a Poisson count, by inversion.

    The mean is ``1 - _MARGIN / sqrt(size)``, so that the counts of ``size`` units almost surely add
    up to less than ``size``. Entry ``k`` of the list, shaped as ``size``, is P(count > k) on the
    scale of int32: a uniform signed word lies below it with that chance.
    """
    mean = jnp.maximum(1 - _MARGIN * lax.rsqrt(jnp.maximum(size, 1).astype(jnp.float32)), 0)
    mean = jnp.floor(mean * _MEAN_GRID) / _MEAN_GRID
    counts = np.arange(1, _LARGEST_COUNT + 2, dtype=np.float32)
    counts = np.expand_dims(counts, tuple(range(1, mean.ndim + 1)))
    # P(count = k) / P(count = 0) is mean**k / k!, so 1 plus their sum is the normalising constant.
    odds = lax.cumprod(mean / counts)
    tail_odds = lax.cumsum(odds, reverse=True)
    # Chances are scaled to half the range at first, since the whole would overflow int32.
    halves = jnp.round(2.0**31 * tail_odds[:-1] / (1 + tail_odds[:1])).astype(jnp.int32)
    return list(stored(lambda: 2 * (halves - 2**30)))


def most_lacking(size: Count) -> Count:
    """Bound the draws that a segment of ``size`` units lacks after its Poisson counts.

    The mean of their total lies ``_MARGIN`` standard deviations short, chance may add as many
    again, and the rounding of the Poisson mean adds a little more. Compiled code has fixed shapes,
    so it makes room for this many top-ups.
    """
    xp = namespace(size)
    bound = 2 * _MARGIN * xp.sqrt(size) + size / _MEAN_GRID + 1
    return xp.minimum(size, bound).astype(np.int32)


def _num_above(tails: list[Array], word: Array) -> Array:
    """Count the thresholds in the falling list ``tails`` that lie above each word.

    This is a binary search, written with selections so that it needs no branch or gather. With the
    thresholds of ``poisson_tails``, that number is the word's Poisson count.
    """
    if len(tails) < 3:
        count = jnp.int32(0)
        for number, tail in enumerate(tails, 1):
            count = jnp.where(word < tail, number, count)
        return count
    half = len(tails) // 2
    is_past_half = word < tails[half]
    pairs = zip(tails[half + 1 :], tails[:half], strict=True)
    remaining = [jnp.where(is_past_half, later, earlier) for later, earlier in pairs]
    count = _num_above(remaining, word)
    return jnp.where(is_past_half, count + half + 1, count)


def poisson_counts(address: Address, number: Count, tails: list[Array]) -> list[Array]:
    """Draw four arrays of Poisson counts, one for each unit of a quad.

    These are a resample's counts before its top-ups. The rows that the ``address`` hashes are
    resamples, and its columns are quads. ``number`` is the segment's, which keeps the draws of
    segments apart, and ``tails`` comes from ``poisson_tails``.
    """
    words = address.words(Purpose.COUNT, number)
    return [_num_above(tails, lax.bitcast_convert_type(word, jnp.int32)) for word in words]


def packed_counts(counts: list[Array], quads: Array, keeps: Callable[[Array], Array]) -> Array:
    """Pack the four counts of each quad into the bytes of one word, the first one lowest.

    This is the form that ``Counts.words`` returns. A unit gets 0 unless ``keeps`` is true of its
    place in its segment.
    """
    return add_up(
        jnp.where(keeps(4 * quads + j), count, 0) << (8 * j) for j, count in enumerate(counts)
    )


class Counts(Tree):
    """Draws classical resamples of units that are single observations, as packed counts."""

    scheme: SegmentMultinomial
    quads: Slabs  # the segment of each word, and the number of its quad within that segment
    top_ups: Slabs  # the same, for each quad of draws that may be needed as top-ups
    first_slots: AnyArray  # the byte of each segment's first unit

    @classmethod
    def of(cls, scheme: Scheme) -> "Counts | None":
        """Lay out a scheme's words, once, for a statistic of sorted rows that is to read them.

        Return None unless the scheme is the classical bootstrap, with no frequencies. The caller
        then draws the scheme's own weights, unpacked.
        """
        if isinstance(scheme, Multinomial):
            # A plain sample is one segment, which ends where the padding begins.
            num_units: AnyArray = np.array([scheme._num_units], np.int32)
            scheme = segments_for(scheme.size, bayesian=False, strata=None, frequencies=None)
            light = scheme.light._replace(lengths=num_units)
            scheme = scheme._replace(totals=num_units, light=light)
        if not isinstance(scheme, SegmentMultinomial) or scheme._frequencies is not None:
            return None
        # The light observations are those drawn one by one. With no frequencies, all units are.
        lengths = scheme.light.lengths
        # The bounds follow from the shapes alone, so that all data of these shapes shares a kernel.
        # Equal strata lack the most draws.
        top_ups_a_stratum = int(most_lacking(np.float64(scheme.size / scheme.num_strata))) + 1
        most_top_ups = min(scheme.size, scheme.num_strata * top_ups_a_stratum)
        # Each list names the quads that cover every segment's units, or its top-ups. Its length
        # is fixed by the third argument, which bounds their total.
        quads = slabs_for(lengths, 1, scheme.size + 4, is_static=True)  # so the last word is spare
        top_ups = slabs_for(most_lacking(lengths), 1, most_top_ups, is_static=True)
        first_slots = 4 * run_starts(ceil_div(lengths, 4)).astype(np.int32)
        return cls(scheme, quads, top_ups, first_slots)

    @property
    def slots(self) -> Array:
        """The slot of each unit, by which a statistic finds that unit's count among the ``words``.

        Units of padding share a slot whose count is always 0.
        """
        slots = take(self.first_slots, self.scheme.strata) + self.scheme.places
        return jnp.where(self.scheme._is_real_unit, slots, 4 * len(self.quads.segments) - 1)

    def words(self, noise: Noise) -> Array:
        """Draw a batch's packed counts, as (words, resamples), for a statistic of sorted rows."""
        segments = self.scheme._every_segment(noise)
        words = self._poisson_words(noise, segments)
        return self._topped_up(noise, segments, words)

    def _owners(self, slabs: Slabs) -> Array:
        """Return the segment of each quad, or a single 0 to broadcast if there is one segment.

        With it each quad looks up its own segment's stream and size. A plain sample is spared that
        gather.
        """
        if self.scheme.num_strata == 1:
            return jnp.zeros(1, jnp.int32)
        return jnp.asarray(slabs.segments)

    def _poisson_words(self, noise: Noise, segments: Segment) -> Array:
        """Draw each unit's Poisson count, packed in an array of shape (words, resamples).

        This is the first half of a resample, which ``_topped_up`` completes. A unit that the
        resample leaves out gets 0.
        """
        tails = poisson_tails(segments.length)

        def packed() -> Array:
            """Draw each quad's four counts with its own segment's Poisson mean, and pack them."""
            owners = self._owners(self.quads)
            own = segments.each(owners)
            quads = jnp.asarray(self.quads.first_quads)[:, None]
            address = Address(own.stream, noise.lanes, quads)
            counts = poisson_counts(address, own.number, [take(tail, owners) for tail in tails])
            return packed_counts(counts, quads, own.keeps)

        # The words are written to memory, so that XLA does not repeat the hash in each consumer.
        return stored(packed)

    def _topped_up(self, noise: Noise, segments: Segment, words: Array) -> Array:
        """Add uniform draws to the packed counts, until each segment's add up to its size.

        That makes the Poisson counts multinomial. ``words`` and the result have shape (words,
        resamples).
        """
        scheme = self.scheme
        # The product adds a word's four bytes up in its highest.
        word_totals = (words * 0x01010101) >> 24
        drawn = group_sums(word_totals, self.quads.segments, scheme.num_strata)
        # With each segment starting at its first slot, the scheme's picks are slots.
        lacking = segments._replace(
            start=jnp.asarray(self.first_slots)[:, None], num_draws=segments.length - drawn
        )
        own = lacking.each(self._owners(self.top_ups))
        quads = jnp.asarray(self.top_ups.first_quads)[:, None]
        flat = words.ravel()
        # Each of a quad's four draws gives a uniform slot, and whether its segment still lacks it.
        for slots, is_drawn in scheme.picks(noise, own, quads, Purpose.TOP_UP):
            # A slot's word is its number over 4, and its byte is the remainder.
            cells = (slots >> 2) * len(noise) + lax.iota(jnp.int32, len(noise))
            one_in_its_byte = is_drawn.astype(jnp.int32) << (8 * (slots & 3))
            flat = flat.at[cells.ravel()].add(
                one_in_its_byte.ravel(), mode="promise_in_bounds", wrap_negative_indices=False
            )
        return flat.reshape(words.shape)
