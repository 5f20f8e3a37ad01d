"""From strata and frequencies to a scheme, with its observations laid out by segment.

A *scheme* is the object that draws a bootstrap's resamples, as a weight for each unit. A *unit* is
a row or a cluster, and with frequencies it stands for several *observations*. A *segment* is a set
of units that is resampled apart: a stratum, within any group of ``by=``. A unit of many
observations is *heavy*, and gets one binomial or gamma draw. The observations of the other units
are *light*, and are drawn one by one. A unit's *place* is the number of observations that precede
it in its segment, where the light ones come first.

A *quad* is four draws that share a hash, and a *slab* is a run of quads within one segment. The
layout is made in NumPy if the strata and frequencies are known. If they are traced it is made in
JAX, and each array is as long as it could need to be.
"""

import numpy as np

from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.grouping import by_row, group_order, group_sums, run_starts
from jaxboot._core.types import AnyArray, Flag, OptionalArray, is_traced, namespace
from jaxboot.random import ONE_WORD_BOUND
from jaxboot.weights._dirichlet import Dirichlet
from jaxboot.weights._multinomial import Multinomial
from jaxboot.weights._scheme import Scheme
from jaxboot.weights._segment_dirichlet import SegmentDirichlet
from jaxboot.weights._segment_multinomial import SegmentMultinomial
from jaxboot.weights._segments import PAST_ALL_QUADS, Heavy, Light, Nesting, Segments, Slabs

# A binomial or gamma draw costs about as much as this many observations that are drawn one by one.
HEAVY = 32
# A table of up to this many units takes them all as heavy. So does a trace, which cannot tell the
# light ones, and such a table therefore draws alike inside and outside ``jit``.
SHORT_TABLE = 1000
# Each light observation is listed, so past this many of them all units are taken as heavy.
_MOST_LIGHT = 2**27
# A binomial count of mean n passes n + 7 sqrt(n) + 12 under once in 10**11 draws.
_SLACK = 7
_LEAST_SLACK = 12
# A slab has this many quads, unless the average segment would not fill it.
_QUADS_A_SLAB = 4
# Past the first of these bounds an index takes more bits, and past the second a longer product.
_INDEX_BOUNDS = ONE_WORD_BOUND, 2**16 - 1, 2**31 - 1


def scheme_for(
    size: int,
    bayesian: bool,
    strata: OptionalArray,
    frequencies: OptionalArray,
    unbiased: bool = False,
    padded: bool = False,
) -> Scheme:
    """Return the fastest built-in scheme for ``size`` units, with any strata and frequencies.

    ``unbiased`` is as in ``segments_for``. ``padded`` says that some units may be empty, so that
    the jackknife can assume nothing about the size of a stratum. The bootstrap calls this as it
    reads the user's options, and so does a permutation test for its pooled units.
    """
    if strata is None and frequencies is None:
        return Dirichlet(size=size) if bayesian else Multinomial(size=size)
    scheme = segments_for(size, bayesian, strata, frequencies, unbiased, splits=size > SHORT_TABLE)
    return scheme._replace(smallest_stratum=1) if padded else scheme


def segments_for(
    size: int,
    bayesian: bool,
    strata: OptionalArray,
    frequencies: OptionalArray,
    unbiased: bool = False,
    nesting: Nesting | None = None,
    splits: Flag = True,
    num_strata: int | None = None,
) -> Segments:
    """Return a scheme that resamples ``size`` units within their segments.

    The bootstrap draws from it when there are strata, frequencies or groups to draw at once.

    Args:
        strata: The segment of each unit, numbered from 0, or None for a single segment.
        frequencies: Whole numbers, or booleans that say which units are observations.
        unbiased: Whether each resample first leaves out one observation of each segment, which
            makes the variance of a mean unbiased.
        nesting: How the segments lie in the groups of ``by=``, if there are any.
        splits: Whether a unit of few observations may be light, as one flag or one for each unit.
            Where it is false, a unit with a frequency is heavy however small that is.
        num_strata: How many there are, if the strata themselves do not show that.
    """
    strata = np.zeros(size, np.int32) if strata is None else strata.astype(np.int32)
    if is_traced(strata):
        # A trace cannot count the segments, so it makes room for the most that there can be.
        num_strata = num_strata or size + 1
        smallest_stratum = size
    else:
        sizes = np.bincount(strata, minlength=num_strata or 0)
        num_strata = len(sizes)
        smallest_stratum = int(sizes.min())
    light_counts, heavy_counts = _split(size, frequencies, splits & (not is_traced(strata)))
    xp = namespace(strata, frequencies)
    order = xp.asarray(group_order(strata, num_strata))  # a stable sort by segment
    strata = xp.asarray(strata)
    light_totals = xp.asarray(group_sums(light_counts, strata, num_strata))
    totals = light_totals
    places = _places(light_counts, order, strata, light_totals)

    heavy = None
    if heavy_counts is not None:
        heavy_totals = group_sums(heavy_counts, strata, num_strata)
        totals = light_totals + heavy_totals
        after_light = light_totals[strata] + _places(heavy_counts, order, strata, heavy_totals)
        places = xp.where(light_counts > 0, places, after_light)
        # A trace cannot select the heavy units, so there all are listed.
        heavy_units = order if is_traced(order, heavy_counts) else order[heavy_counts[order] > 0]
        heavy = _heavy(heavy_units, strata, num_strata, nesting)

    light = None
    if heavy is None or (not is_traced(light_counts) and light_counts.any()):
        light_units = _observations(order, light_counts, frequencies)
        # In the classical bootstrap, heavy units leave a random number of draws to the light ones.
        light_draws_vary = heavy is not None and not bayesian
        light = _light(light_units, light_totals, totals if light_draws_vary else None)

    # Only heavy units can hold more observations than int32 can count. Where all fit, the counts
    # are narrowed, and the scheme finds its binomial chances in float32.
    fits_32_bits = heavy is None or (not is_traced(totals) and bool(totals.sum() < 2**31))
    if fits_32_bits:
        totals = totals.astype(np.int32)
        places = places.astype(np.int32)
        if frequencies is not None:
            frequencies = frequencies.astype(np.int32)
    kind = SegmentDirichlet if bayesian else SegmentMultinomial
    return kind(
        frequencies=frequencies,
        strata=strata,
        num_strata=num_strata,
        smallest_stratum=smallest_stratum,
        leaves_one_out=unbiased,
        totals=totals,
        places=places,
        light=light,
        heavy=heavy,
        nesting=nesting,
        fits_float32=fits_32_bits,
        size=size,
    )


def _split(size: int, frequencies: OptionalArray, splits: Flag) -> tuple[AnyArray, OptionalArray]:
    """Return the numbers of each unit's light observations and of its heavy ones.

    A unit is wholly one or the other, and can be light only where ``splits`` is true. The second
    array is None if no unit is heavy. The split lets each unit be drawn in the cheaper of the two
    ways.
    """
    if frequencies is None:
        return np.ones(size, np.int32), None
    if frequencies.dtype == bool:
        return frequencies.astype(np.int32), None
    none = np.zeros(size, np.int32)
    if is_traced(frequencies) or not np.any(splits):
        return none, frequencies
    light = np.where((frequencies < HEAVY) & splits, frequencies, 0).astype(np.int32)
    if light.sum() > _MOST_LIGHT:
        return none, frequencies
    heavy = frequencies - light
    return light, heavy if heavy.any() else None


def _places(counts: AnyArray, order: AnyArray, strata: AnyArray, totals: AnyArray) -> AnyArray:
    """Count the observations of its own segment that precede each unit.

    ``counts`` has each unit's observations, and ``totals`` each segment's. ``order`` sorts the
    units by segment. A resample names the observation that it leaves out by its place, so these
    counts tell which unit loses it.
    """
    xp = namespace(counts, order, strata)
    # Sum the counts that precede each unit in the sorted order, and then undo the sort.
    before = by_row(order, run_starts(xp.asarray(counts)[order]))
    return before - xp.asarray(run_starts(totals))[strata]


def places_in_strata(counts: AnyArray, strata: AnyArray, num_strata: int) -> AnyArray:
    """Return, for each unit, the sum of the ``counts`` of the earlier units of its stratum.

    With counts of 1 that numbers the units within each stratum. A permutation test learns from it
    how many units of a stratum are still to come, and ``_heavy`` numbers a group's units by it.
    """
    totals = group_sums(counts, strata, num_strata)
    return _places(counts, group_order(strata, num_strata), strata, totals)


def _heavy(units: AnyArray, strata: AnyArray, num_strata: int, nesting: Nesting | None) -> Heavy:
    """Lay out the heavy ``units``, which come sorted by segment.

    The scheme keeps the result, to find each segment's heavy units as it draws. A unit's random
    numbers are a hash of its *column*. That is its number within its group of ``by=``, so that a
    group draws as it would alone.
    """
    xp = namespace(units, strata)
    units_a_segment = group_sums(np.ones(len(units), np.int32), strata[units], num_strata)
    bounds = xp.pad(units_a_segment.cumsum(), (1, 0))
    columns = units
    if nesting is not None:
        groups = xp.asarray(nesting.groups)[strata]
        columns = places_in_strata(np.ones(len(strata), np.int32), groups, nesting.count)[units]
    return Heavy(units.astype(np.int32), columns.astype(np.int32), bounds.astype(np.int32))


def _observations(order: AnyArray, counts: AnyArray, frequencies: OptionalArray) -> AnyArray:
    """Return the unit of each light observation, in the ``order`` that sorts units by segment.

    Boolean frequencies may be traced, and then the length of the result cannot depend on them. So
    with those every unit is listed, and the ones that are no observations come last. A draw picks a
    position in this list, and the entry there is its unit.
    """
    if frequencies is None:
        return order
    if is_traced(order, counts) or frequencies.dtype == bool:
        return order[(counts[order] == 0).argsort(stable=True)]
    return order.repeat(counts[order])


def _light(units: AnyArray, lengths: AnyArray, totals: OptionalArray) -> Light:
    """Lay out the light observations, with slabs for as many draws as each segment may need.

    The scheme keeps the result, and draws the light observations from it. ``units`` has the unit of
    each observation, and ``lengths`` their number in each segment. ``totals``, of all of a
    segment's observations, is given if heavy units take binomial shares of the draws. They may then
    leave more draws than there are light observations.
    """
    xp = namespace(units, lengths)
    size = len(units)
    most_draws = lengths
    if totals is not None:
        binomial_bound = np.minimum(lengths + _SLACK * np.sqrt(lengths) + _LEAST_SLACK, totals)
        most_draws = np.where(lengths > 0, binomial_bound, 0).astype(np.int32)
    # A segment's last slab is partly empty, so short segments get short slabs.
    quads_a_slab = _QUADS_A_SLAB if size >= 4 * _QUADS_A_SLAB * len(lengths) else 1
    longest = size if is_traced(lengths) else int(lengths.max())
    # The bound is static and only picks the arithmetic, so it is rounded up to share programs.
    index_bound = next(bound for bound in _INDEX_BOUNDS if longest <= bound)
    # A segment with no light observations must still start in range, as gathers are unchecked.
    starts = xp.minimum(run_starts(lengths), size - 1)
    return Light(
        units=units.astype(np.int32),
        starts=starts.astype(np.int32),
        lengths=lengths.astype(np.int32),
        slabs=slabs_for(most_draws, quads_a_slab, size),
        quads_a_slab=quads_a_slab,
        longest=index_bound,
    )


def slabs_for(num_draws: AnyArray, step: int, most_draws: int, is_static: bool = False) -> Slabs:
    """Cover each segment's ``num_draws`` with slabs of ``step`` quads.

    The result gives each slab's segment, and the number of its first quad within that segment.
    Slabs all have one shape, so compiled code can draw for segments of unequal sizes side by side.

    In a trace, or with ``is_static``, the number of slabs must not depend on the values. It is then
    as many as could be needed, given that ``num_draws`` adds up to at most ``most_draws``. The
    spare slabs begin past every segment's draws, so that none of theirs counts.
    """
    xp = namespace(num_draws)
    num_segments = len(num_draws)
    slabs_a_segment = ceil_div(num_draws, 4 * step)
    if is_static or is_traced(slabs_a_segment):
        # Beside the full slabs, each segment that has any draws may end in a partial one.
        num_slabs = most_draws // (4 * step) + min(num_segments, most_draws)
    else:
        num_slabs = max(slabs_a_segment.sum(), 1)
    numbers = xp.arange(num_slabs)
    segments = xp.searchsorted(slabs_a_segment.cumsum(), numbers, side="right")
    segments = xp.minimum(segments, num_segments - 1)
    first_quads = step * (numbers - run_starts(slabs_a_segment)[segments])
    first_quads = xp.where(numbers < slabs_a_segment.sum(), first_quads, PAST_ALL_QUADS)
    return Slabs(segments.astype(np.int32), first_quads.astype(np.int32))
