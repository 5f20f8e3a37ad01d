"""The classical bootstrap within segments.

A *segment* is a set of units (rows or clusters) that is resampled apart, such as a stratum. A unit
may stand for several observations. A *heavy* unit stands for many, and gets one binomial draw. The
observations of the other units are *light*, and are picked one by one. An observation's *place* is
its number within its segment, where the light ones come first. A resample may leave one observation
of each segment out, and then makes all the segment's draws from the rest.

Statistics need weighted sums of a table of *terms*, of shape (units, terms). A *quad* is four draws
that share a hash, and a *slab* is a run of quads within one segment. The base class, ``Segments``,
has the loops over slabs and the layout, whose arrays may end in *padding* that is never drawn.
``light.units`` has the unit of each light observation, and ``heavy.units`` lists the heavy units.
Both are sorted by segment, and ``heavy.bounds`` says where each segment begins in the second.

A ``Segment`` record holds, for one segment or for many, its random ``stream``, its ``number``, its
``total`` of observations, the ``start`` and ``length`` of its light ones, and the place that each
resample has ``left_out`` (-1 for none). Its ``each`` selects segments by their numbers.
``noise.lanes`` numbers the resamples of a batch.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.loops import fori_loop, scan
from jaxboot._core.execution.tiles import add_up, take
from jaxboot._core.grouping import group_sums
from jaxboot._core.types import FLOAT32, AnyArray
from jaxboot.random import Address, Noise, Purpose, share_of_trials, to_index
from jaxboot.weights._scheme import stored_indices
from jaxboot.weights._segments import Segment, Segments


class SegmentMultinomial(Segments):
    """Each observation is replaced by a draw from its own segment.

    The heavy units take their shares of a segment's draws in turn, each a binomial of what the
    earlier ones left. The draws that remain pick light observations by index.
    """

    def indices(self, noise: Noise) -> Array:
        """Replace each unit by a draw from its segment, giving shape (resamples, units).

        This serves only units that are single observations. The draw that replaces a unit is the
        one whose number is that unit's place. A function of resampled rows gets its rows by these,
        under strata.
        """
        # ``strata`` holds each unit's segment, and ``places`` its place there.
        segments = self._every_segment(noise).each(jnp.asarray(self.strata))
        address = Address(segments.stream, noise.lanes, jnp.asarray(self.places)[:, None])

        def picks() -> Array:
            """Pick a position among the light observations for each unit and resample."""
            word = address.word(Purpose.INDEX, 0, segments.number)
            spare = address.word(Purpose.INDEX, 1, segments.number)
            return segments.start + self._offset(segments, word, spare)

        return take(self.light.units, stored(picks)).T

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Count how often each resample draws each unit, with shape (resamples, units).

        The counts serve a statistic that takes weights, or multiply a table of terms that is too
        wide to sum a row at a time.
        """
        segments = self._every_segment(noise)
        counts = jnp.zeros((len(noise), self.size), self.totals.dtype)
        if self.heavy is not None:
            segments, drawn = self._all_heavy(noise, segments, dtype)
            counts = counts.at[:, self.heavy.units].add(drawn.T)
        if self.light is None:
            return counts
        slabs = self.light.slabs
        step = self.light.quads_a_slab
        # Each slab draws ``step`` quads of its own segment, from its first quad on.
        own = segments.each(jnp.asarray(slabs.segments)[:, None])
        quads = (jnp.asarray(slabs.first_quads)[:, None] + lax.iota(jnp.int32, step))[..., None]
        row_starts = self.size * lax.iota(jnp.int32, len(noise))
        flat = counts.ravel()
        for picks, is_drawn in self.picks(noise, own, quads):
            # A surplus draw is sent past the end, where the scatter drops it.
            cells = jnp.where(is_drawn, row_starts + take(self.light.units, picks), len(flat))
            flat = flat.at[cells.ravel()].add(1, mode="drop", wrap_negative_indices=False)
        return flat.reshape(counts.shape)

    def picks(
        self, noise: Noise, segment: Segment, quads: Array, purpose: Purpose = Purpose.INDEX
    ) -> list[tuple[Array, Array]]:
        """Pick light observations of the segment, with the draws of these ``quads``.

        Return four pairs, one for each draw of a quad: the position of its pick among all light
        observations, and whether the segment needs that draw. Resamples lie along the last axis.
        Counts and sums both draw through this, so that they describe the same resamples.
        """

        def offsets() -> list[Array]:
            words = Address(segment.stream, noise.lanes, quads).words(purpose, segment.number)
            return [self._offset(segment, words[j], words[(j + 1) % 4]) for j in range(4)]

        # ``num_draws`` is what the heavy units have left, and is None if there are no such units.
        num_draws = segment.length if segment.num_draws is None else segment.num_draws
        # The offsets are written to memory, so that XLA does not repeat the hash for each use.
        lanes = enumerate(stored_indices(offsets, self.light.longest))
        return [(segment.start + offset, 4 * quads + j < num_draws) for j, offset in lanes]

    def _offset(self, segment: Segment, word: Array, spare: Array) -> Array:
        """Turn random words into the place of a uniform light observation that is not left out.

        Every pick of ``indices`` and ``picks`` is made here. ``spare`` gives a long segment further
        bits. A short one does not use them, and so draws as it would if it were the whole data.
        """
        # ``to_index`` draws below its third argument, which is never past ``light.longest``.
        length = segment.length
        left_out = segment.left_out
        if left_out is None:
            return to_index(word, spare, length, self.light.longest, length)
        omits_a_light_one = (left_out >= 0) & (left_out < length)
        num_choices = length - omits_a_light_one.astype(length.dtype)
        offset = to_index(word, spare, num_choices, self.light.longest, length)
        # The last observation stands in for the one that is left out.
        return jnp.where(offset == left_out, num_choices, offset)

    def _heavy_count(
        self, noise: Noise, segment: Segment, number: Array, trials: Array, dtype: DTypeLike
    ) -> Array:
        """Draw heavy unit ``number``'s share of the ``trials`` that those before it have left.

        The count, one for each resample, is binomial. Its odds are the unit's observations against
        the rest that can still be drawn: those of the later heavy units, and all the light ones. A
        chain of such binomials is a multinomial draw, whose cost does not grow with the
        frequencies.
        """
        unit = take(self.heavy.units, number)
        # The unit's observations end at this place, and those of later heavy units follow.
        end = (take(self.places, unit) + take(self.frequencies, unit)).astype(trials.dtype)
        rest = segment.total - end + segment.length
        left_out = segment.left_out
        if left_out is not None:
            omits_a_later_one = left_out >= end
            omits_a_light_one = (left_out >= 0) & (left_out < segment.length)
            rest -= (omits_a_later_one | omits_a_light_one).astype(rest.dtype)
        # A heavy unit's column is the position in the stream that its random numbers come from.
        address = Address(segment.stream, noise.lanes, take(self.heavy.columns, number))
        # Where the counts are small enough, chances are found in float32, which is faster.
        dtype = FLOAT32 if self.fits_float32 else dtype
        frequency = self._remaining(segment, unit)  # less the observation left out, if its own
        return share_of_trials(address, trials, frequency.astype(dtype), rest.astype(dtype))

    def _all_heavy(
        self, noise: Noise, segments: Segment, dtype: DTypeLike
    ) -> tuple[Segment, Array]:
        """Draw the counts of all heavy units, in one scan through every segment.

        Return the segments, with ``num_draws`` set to the draws that remain for their light
        observations, and the counts, of shape (heavy units, resamples). This serves the paths that
        take all segments at once: ``weights``, and ``_sums_at_once``.
        """
        owners = take(self.strata, self.heavy.units)

        def draw_one(trials: Array, number: Array) -> tuple[Array, Array]:
            """Draw one heavy unit's count, and pass on the trials that it leaves."""
            owner = take(owners, number)
            segment = segments.each(owner)
            segment = segment._replace(stream=segment.stream.reshape(4))
            # A segment's first heavy unit starts again from all its draws, and padding gets none.
            trials = jnp.where(number == take(self.heavy.bounds, owner), segment.total, trials)
            trials = jnp.where(number < self.heavy.bounds[-1], trials, 0)
            count = self._heavy_count(noise, segment, number, trials, dtype)
            return trials - count, count

        zeros = jnp.zeros(len(noise), segments.total.dtype)
        _, counts = scan(draw_one, zeros, lax.iota(jnp.int32, len(owners)))
        remaining = segments.total - group_sums(counts, owners, self.num_strata)
        return segments._replace(num_draws=remaining.astype(jnp.int32)), counts

    def _light_sums(self, noise: Noise, terms: AnyArray, segment: Segment, quads: Array) -> Array:
        """Add up the rows that each quad picks, giving shape (..., resamples, terms).

        ``terms`` has a row for each light observation. The loops over slabs add these up into a
        segment's sums.
        """
        return add_up(
            jnp.where(is_drawn[..., None], take(terms, picks), 0)
            for picks, is_drawn in self.picks(noise, segment, quads)
        )

    def _sums_of_segment(self, noise: Noise, terms: Array, light: Array, number: Array) -> Array:
        """Return the resampled sums of segment ``number``, with shape (resamples, terms).

        ``light`` has the terms of each light observation. The heavy units draw first, and the loop
        over slabs then runs as far as the resample with the most draws left needs. The base class's
        ``sums`` calls this for one segment after another, on a CPU outside ``jit``.
        """
        segment = self._segment(noise, number)
        sums = jnp.zeros((len(noise), terms.shape[1]), terms.dtype)

        def add_heavy(heavy_number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Draw one heavy unit's count, and add its row of terms that many times."""
            trials, sums = state
            count = self._heavy_count(noise, segment, heavy_number, trials, terms.dtype)
            row = take(terms, take(self.heavy.units, heavy_number))
            return trials - count, sums + count.astype(terms.dtype)[:, None] * row

        most_draws = segment.length.max()
        if self.heavy is not None:
            first = take(self.heavy.bounds, number)
            last = take(self.heavy.bounds, number + 1)
            trials = jnp.broadcast_to(segment.total, len(noise))
            trials, sums = fori_loop(first, last, add_heavy, (trials, sums))
            segment = segment._replace(num_draws=trials.astype(jnp.int32))
            most_draws = segment.num_draws.max()
        if self.light is None:
            return sums
        sums_of = partial(self._light_sums, noise, light)
        # This adds up ``sums_of`` over the slabs that cover the segment's first ``most_draws``.
        return sums + self._slabs_in_turn(sums_of, segment, most_draws, sums)

    def _sums_at_once(self, noise: Noise, terms: Array, light: Array, hardware: Hardware) -> Array:
        """Return every segment's resampled sums, with shape (segments, resamples, terms).

        The base class's ``sums`` calls this where loops must have known lengths: on a GPU, or under
        the user's ``jit``. ``light`` has the terms of each light observation.
        """
        segments = self._every_segment(noise)
        parts = []
        if self.heavy is not None:
            segments, counts = self._all_heavy(noise, segments, terms.dtype)
            parts.append(self._heavy_sums(counts, terms))  # counts times rows, by segment
        if self.light is not None:
            sums_of = partial(self._light_sums, noise, light)
            # A quad's memory decides how many slabs are summed at a time, over all the segments.
            values_a_quad = 4 * len(noise) * terms.shape[1]
            parts.append(self._slabs_at_once(sums_of, segments, values_a_quad, hardware))
        return add_up(parts)
