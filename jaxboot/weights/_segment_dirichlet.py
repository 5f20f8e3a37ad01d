"""The Bayesian bootstrap within segments.

A *segment* is a set of units (rows or clusters) that is resampled apart, such as a stratum. A unit
may stand for several observations. A *heavy* unit stands for many, and gets one gamma draw. The
observations of the other units are *light*, and get an exponential draw each. A resample may leave
one observation of each segment out, which then has no weight. An observation's *place* is its
number within its segment.

Statistics need weighted sums of a table of *terms*, of shape (units, terms). A *quad* is four
consecutive light observations that share a hash, a *lane* holds one of the four for many quads, and
a *slab* is a run of quads. The base class, ``Segments``, has the loops over slabs and the layout,
whose arrays may end in *padding* that gets no weight. ``light.units`` has the unit of each light
observation, and ``heavy.units`` lists the heavy units. Both are sorted by segment, and
``heavy.bounds`` says where each segment begins in the second.

A ``Segment`` record holds, for one segment or for many, its random ``stream``, its ``number``, its
``total`` of observations, and the ``start`` and ``length`` of its light ones. Its ``keeps`` tells
whether a place holds a light observation that is not left out, and its ``each`` selects segments by
their numbers. ``noise.lanes`` numbers the resamples of a batch.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.loops import fori_loop
from jaxboot._core.execution.tiles import add_up, take
from jaxboot._core.grouping import group_sums
from jaxboot.random import Address, Noise, Purpose, to_exponential, unboosted_gamma
from jaxboot.weights._scheme import Switches, stored_lanes
from jaxboot.weights._segments import Segment, Segments


class SegmentDirichlet(Segments):
    """Each observation has an Exp(1) weight, and each segment's are scaled to its total.

    A heavy unit of f observations gets their sum, a Gamma(f). One weight times f would vary
    too much.
    """

    _switches = Switches(has_continuous_weights=True, allows_padding=True, extra_cost=8)

    def weights(self, noise: Noise, dtype: DTypeLike) -> Array:
        """Draw weights of shape (resamples, units), which add up to each segment's total.

        They serve a statistic that takes weights, or multiply a table of terms that is too wide to
        sum a row at a time.
        """
        segments = self._every_segment(noise)
        parts = []
        if self.heavy is not None:
            gammas = self._all_heavy(noise, segments, dtype)
            parts.append(group_sums(gammas, self.heavy.units, self.size))
        if self.light is not None:
            parts.append(self._light_weights(noise, segments).astype(dtype))
        draws = add_up(parts)
        # ``strata`` holds each unit's segment. Only an empty segment has a sum of 0.
        sums = group_sums(draws, self.strata, self.num_strata)
        factors = segments.total.astype(dtype) / jnp.where(sums > 0, sums, 1)
        unit_factors = factors if self.num_strata == 1 else take(factors, self.strata)
        return (draws * unit_factors).T

    def _light_weights(self, noise: Noise, segments: Segment) -> Array:
        """Draw the sum of each unit's light Exp(1) weights, with shape (units, resamples).

        ``weights`` adds these to the heavy units' gamma draws, before it normalises each segment.
        """
        # Each observation has a segment that owns it, and a place there, unless it is padding.
        if self.frequencies is None:
            owners = jnp.asarray(self.strata)
            places = self.places
            exists = self._is_real_unit
        else:
            owners = take(self.strata, self.light.units)
            numbers = lax.iota(jnp.int32, len(owners))
            places = numbers - take(self.light.starts, owners)
            exists = numbers < self.light.lengths.sum()
        own = segments.each(owners)
        places = jnp.asarray(places)[:, None]

        def draw() -> Array:
            """Draw each observation's Exp(1) weight, or 0 if it is padding or is left out."""
            word = Address(own.stream, noise.lanes, places).word(Purpose.WEIGHT, 0, own.number)
            return jnp.where(exists[:, None] & own.keeps(places), to_exponential(word), 0)

        if self.frequencies is None:
            return stored(draw)
        return group_sums(stored(draw), self.light.units, self.size)

    def _heavy_weight(
        self, noise: Noise, segment: Segment, numbers: Array, dtype: DTypeLike
    ) -> Array:
        """Draw Gamma(frequency) for the heavy units with these numbers, with resamples last.

        An observation that is left out does not count in its unit's frequency. The numbers are
        positions in ``heavy.units``. One such draw stands for the Exp(1) weights of all the unit's
        observations.
        """
        frequency = self._remaining(segment, take(self.heavy.units, numbers)).astype(dtype)
        # A heavy unit's column is the position in the stream that its random numbers come from.
        address = Address(segment.stream, noise.lanes, take(self.heavy.columns, numbers)[..., None])
        # For a whole shape of 1 or more, the unboosted draw is a plain gamma draw.
        return jnp.where(frequency > 0, unboosted_gamma(address, frequency), 0)

    def _all_heavy(self, noise: Noise, segments: Segment, dtype: DTypeLike) -> Array:
        """Draw gamma weights of shape (heavy units, resamples), which are 0 for padding.

        This serves the paths that take all segments at once: ``weights``, and ``_sums_at_once``.
        """
        numbers = lax.iota(jnp.int32, len(self.heavy.units))
        own = segments.each(take(self.strata, self.heavy.units))
        weights = self._heavy_weight(noise, own, numbers, dtype)
        return jnp.where(numbers[:, None] < self.heavy.bounds[-1], weights, 0)

    def _light_sums(self, noise: Noise, terms: Array, segment: Segment, quads: Array) -> Array:
        """Return each quad's sums under Exp(1) weights, with shape (..., resamples, columns).

        ``terms`` has a row for each light observation, and a last column of ones. If it has just
        two columns, their sums come as one complex column. The loops over slabs add these up into a
        segment's sums.
        """
        words = Address(segment.stream, noise.lanes, quads).words(Purpose.WEIGHT, segment.number)
        places = [4 * quads + j for j in range(4)]
        rows = [terms.at[segment.start + place].get(mode="clip") for place in places]

        def weights() -> list[Array]:
            """Draw the four lanes of Exp(1) weights, with 0 where no observation is kept."""
            pairs = zip(words, places, strict=True)
            return [
                jnp.where(segment.keeps(place), to_exponential(word), 0) for word, place in pairs
            ]

        def sums(lanes: list[Array], column: int) -> Array:
            pairs = zip(lanes, rows, strict=True)
            return add_up(lane.astype(terms.dtype) * row[..., column] for lane, row in pairs)

        if terms.shape[1] == 2:  # a CPU fusion has one output, so this hashes only once
            return lax.complex(sums(weights(), 0), sums(weights(), 1))[..., None]
        # The weights are written to memory, so that XLA does not repeat the hash for each column.
        pairs = zip(stored_lanes(weights), rows, strict=True)
        return add_up(lane.astype(terms.dtype)[..., None] * row for lane, row in pairs)

    def _sums_of_segment(self, noise: Noise, terms: Array, light: Array, number: Array) -> Array:
        """Return the weighted sums of segment ``number``, with shape (resamples, terms).

        ``light`` is the ``_light_table`` of the terms. A further column sums the raw weights, by
        which the other sums are normalised at the end. The base class's ``sums`` calls this for one
        segment after another, on a CPU outside ``jit``.
        """
        segment = self._segment(noise, number)
        sums = jnp.zeros((len(noise), terms.shape[1] + 1), terms.dtype)

        def add_heavy(heavy_number: Array, sums: Array) -> Array:
            """Add one heavy unit's row of terms, times its gamma weight."""
            row = _with_ones(take(terms, take(self.heavy.units, heavy_number)))
            weight = self._heavy_weight(noise, segment, heavy_number, terms.dtype)
            return sums + weight[:, None] * row

        if self.light is not None:
            sums_of = partial(self._light_sums, noise, light)
            # The slabs' sums take the form of ``like``, which for one term is one complex column.
            like = lax.complex(sums[:, :1], sums[:, 1:]) if terms.shape[1] == 1 else sums
            sums = _as_real(self._slabs_in_turn(sums_of, segment, segment.length.max(), like))
        if self.heavy is not None:
            first = take(self.heavy.bounds, number)
            last = take(self.heavy.bounds, number + 1)
            sums = fori_loop(first, last, add_heavy, sums)
        return _scaled(sums, segment.total)

    def _light_table(self, terms: Array) -> Array:
        """Return a row of terms for each light observation, and a 1 that sums its weight.

        The base class's ``sums`` makes this table once, sorted by segment, and passes it on as
        ``light``. The sum of the weights is needed to normalise them.
        """
        return _with_ones(super()._light_table(terms))

    def _sums_at_once(self, noise: Noise, terms: Array, light: Array, hardware: Hardware) -> Array:
        """Return every segment's weighted sums, with shape (segments, resamples, terms).

        The base class's ``sums`` calls this where loops must have known lengths: on a GPU, or under
        the user's ``jit``. ``light`` is the ``_light_table`` of the terms.
        """
        segments = self._every_segment(noise)
        parts = []
        if self.heavy is not None:
            gammas = self._all_heavy(noise, segments, terms.dtype)
            parts.append(self._heavy_sums(gammas, _with_ones(terms)))
        if self.light is not None:
            sums_of = partial(self._light_sums, noise, light)
            # A quad's memory decides how many slabs are summed at a time, over all the segments.
            values_a_quad = 2 * len(noise) * light.shape[1]
            parts.append(_as_real(self._slabs_at_once(sums_of, segments, values_a_quad, hardware)))
        return _scaled(add_up(parts), segments.total)


def _with_ones(terms: Array) -> Array:
    """Append a column of ones, whose weighted sum is the sum of the weights.

    ``_scaled`` later divides by that sum, so that the weights need never be normalised themselves.
    """
    return jnp.concatenate([terms, jnp.ones_like(terms[..., :1])], -1)


def _as_real(sums: Array) -> Array:
    """Unpack a complex column of sums into two real columns. Real sums stay as they are.

    This undoes the packing by which ``_light_sums`` keeps two sums in one fusion.
    """
    return jnp.concatenate([sums.real, sums.imag], -1) if jnp.iscomplexobj(sums) else sums


def _scaled(sums: Array, total: Array) -> Array:
    """Normalise weighted sums, as if their weights had added up to ``total``.

    The last column of ``sums`` is the sum of the raw weights, and is dropped. Scaling the few sums
    costs less than scaling every weight, and gives the same result.
    """
    weight = sums[..., -1:]
    return sums[..., :-1] * (total.astype(sums.dtype)[..., None] / jnp.where(weight > 0, weight, 1))
