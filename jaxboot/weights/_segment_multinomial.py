"""The classical bootstrap within segments."""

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
        """Only units that are single observations have them. Each one's place is its draw."""
        segments = self._every_segment(noise).each(jnp.asarray(self.strata))
        address = Address(segments.stream, noise.lanes, jnp.asarray(self.places)[:, None])

        def picks() -> Array:
            word, spare = (address.word(Purpose.INDEX, i, segments.number) for i in range(2))
            return segments.start + self._offset(segments, word, spare)

        return take(self.light.units, stored(picks)).T

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        segments = self._every_segment(noise)
        counts = jnp.zeros((len(noise), self.size), self.totals.dtype)
        if self.heavy is not None:
            segments, drawn = self._all_heavy(noise, segments, dtype)
            counts = counts.at[:, self.heavy.units].add(drawn.T)
        if self.light is None:
            return counts
        slabs, step = self.light.slabs, self.light.quads_a_slab
        own = segments.each(jnp.asarray(slabs.segments)[:, None])
        quads = (jnp.asarray(slabs.first_quads)[:, None] + lax.iota(jnp.int32, step))[..., None]
        row_starts, flat = self.size * lax.iota(jnp.int32, len(noise)), counts.ravel()
        for picks, is_drawn in self.picks(noise, own, quads):
            cells = jnp.where(is_drawn, row_starts + take(self.light.units, picks), len(flat))
            flat = flat.at[cells.ravel()].add(1, mode="drop", wrap_negative_indices=False)
        return flat.reshape(counts.shape)

    def picks(
        self, noise: Noise, segment: Segment, quads: Array, purpose: Purpose = Purpose.INDEX
    ) -> list[tuple[Array, Array]]:
        """For each draw of a quad: the light observation that it picks, and whether it counts."""

        def offsets() -> list[Array]:
            words = Address(segment.stream, noise.lanes, quads).words(purpose, segment.number)
            return [self._offset(segment, words[j], words[(j + 1) % 4]) for j in range(4)]

        num_draws = segment.length if segment.num_draws is None else segment.num_draws
        lanes = enumerate(stored_indices(offsets, self.light.longest))
        return [(segment.start + offset, 4 * quads + j < num_draws) for j, offset in lanes]

    def _offset(self, segment: Segment, word: Array, spare: Array) -> Array:
        """A short segment needs no spare word, and so draws as a sample of its own does."""
        length, left_out = segment.length, segment.left_out
        if left_out is None:
            return to_index(word, spare, length, self.light.longest, length)
        choices = length - ((left_out >= 0) & (left_out < length)).astype(length.dtype)
        offset = to_index(word, spare, choices, self.light.longest, length)
        # The last observation stands in for the one that is left out.
        return jnp.where(offset == left_out, choices, offset)

    def _heavy_count(
        self, noise: Noise, segment: Segment, number: Array, trials: Array, dtype: DTypeLike
    ) -> Array:
        """Draw one heavy unit's share of the ``trials`` that those before it have left."""
        unit = take(self.heavy.units, number)
        end = (take(self.places, unit) + take(self.frequencies, unit)).astype(trials.dtype)
        rest = segment.total - end + segment.length
        if (place := segment.left_out) is not None:
            rest -= ((place >= end) | ((place >= 0) & (place < segment.length))).astype(rest.dtype)
        address = Address(segment.stream, noise.lanes, take(self.heavy.columns, number))
        dtype = FLOAT32 if self.fits_float32 else dtype
        mass = self._remaining(segment, unit)
        return share_of_trials(address, trials, mass.astype(dtype), rest.astype(dtype))

    def _all_heavy(
        self, noise: Noise, segments: Segment, dtype: DTypeLike
    ) -> tuple[Segment, Array]:
        """Return the segments with the draws that remain, and a row of counts for each unit."""
        owners = take(self.strata, self.heavy.units)

        def draw_one(trials: Array, number: Array) -> tuple[Array, Array]:
            owner = take(owners, number)
            segment = segments.each(owner)
            segment = segment._replace(stream=segment.stream.reshape(4))
            trials = jnp.where(number == take(self.heavy.bounds, owner), segment.total, trials)
            trials = jnp.where(number < self.heavy.bounds[-1], trials, 0)
            count = self._heavy_count(noise, segment, number, trials, dtype)
            return trials - count, count

        zeros = jnp.zeros(len(noise), segments.total.dtype)
        counts = scan(draw_one, zeros, lax.iota(jnp.int32, len(owners)))[1]
        remaining = segments.total - group_sums(counts, owners, self.num_strata)
        return segments._replace(num_draws=remaining.astype(jnp.int32)), counts

    def _light_sums(self, noise: Noise, terms: AnyArray, segment: Segment, quads: Array) -> Array:
        return add_up(
            jnp.where(is_drawn[..., None], take(terms, picks), 0)
            for picks, is_drawn in self.picks(noise, segment, quads)
        )

    def _sums_of_segment(self, noise: Noise, terms: Array, light: Array, number: Array) -> Array:
        segment = self._segment(noise, number)
        sums = jnp.zeros((len(noise), terms.shape[1]), terms.dtype)

        def add_heavy(cell: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            trials, sums = state
            count = self._heavy_count(noise, segment, cell, trials, terms.dtype)
            row = take(terms, take(self.heavy.units, cell))
            return trials - count, sums + count.astype(terms.dtype)[:, None] * row

        most = segment.length.max()
        if self.heavy is not None:
            first, last = take(self.heavy.bounds, number), take(self.heavy.bounds, number + 1)
            trials = jnp.broadcast_to(segment.total, len(noise))
            trials, sums = fori_loop(first, last, add_heavy, (trials, sums))
            segment = segment._replace(num_draws=trials.astype(jnp.int32))
            most = segment.num_draws.max()
        if self.light is None:
            return sums
        sums_of = partial(self._light_sums, noise, light)
        return sums + self._slabs_in_turn(sums_of, segment, most, sums)

    def _sums_at_once(self, noise: Noise, terms: Array, light: Array, hardware: Hardware) -> Array:
        segments, parts = self._every_segment(noise), []
        if self.heavy is not None:
            segments, counts = self._all_heavy(noise, segments, terms.dtype)
            parts.append(self._heavy_sums(counts, terms))
        if self.light is not None:
            sums_of = partial(self._light_sums, noise, light)
            values = 4 * len(noise) * terms.shape[1]
            parts.append(self._slabs_at_once(sums_of, segments, values, hardware))
        return add_up(parts)
