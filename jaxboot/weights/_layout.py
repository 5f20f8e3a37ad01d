"""From strata and frequencies to a scheme, with its observations laid out by segment."""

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
# A table of up to this many units is drawn as in a trace, which cannot tell its light ones.
SHORT_TABLE = 1000
_MOST_LIGHT = 2**27
# A binomial count of mean n passes n + 7 sqrt(n) + 12 under once in 10**11 draws.
_SLACK, _LEAST_SLACK = 7, 12


def scheme_for(
    size: int,
    bayesian: bool,
    strata: OptionalArray,
    frequencies: OptionalArray,
    unbiased: bool = False,
    padded: bool = False,
) -> Scheme:
    """Return the fastest built-in scheme for these units. Some of ``padded`` ones may be empty."""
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
    """Lay the units out by segment.

    Args:
        frequencies: Whole numbers, or booleans that say which units are observations.
        splits: Whether a unit of few observations is light, for all units or for each.
        num_strata: How many there are, if the strata themselves do not show that.
    """
    strata = np.zeros(size, np.int32) if strata is None else strata.astype(np.int32)
    if is_traced(strata):
        num_strata, smallest = num_strata or size + 1, size
    else:
        sizes = np.bincount(strata, minlength=num_strata or 0)
        num_strata, smallest = len(sizes), int(sizes.min())
    light_counts, heavy_counts = _split(size, frequencies, splits & (not is_traced(strata)))
    xp = namespace(strata, frequencies)
    order, strata = xp.asarray(group_order(strata, num_strata)), xp.asarray(strata)
    lengths = xp.asarray(group_sums(light_counts, strata, num_strata))
    totals, places = lengths, _places(light_counts, order, strata, lengths)
    heavy = None
    if heavy_counts is not None:
        masses = group_sums(heavy_counts, strata, num_strata)
        totals = lengths + masses
        after_light = lengths[strata] + _places(heavy_counts, order, strata, masses)
        places = xp.where(light_counts > 0, places, after_light)
        units = order if is_traced(order, heavy_counts) else order[heavy_counts[order] > 0]
        heavy = _heavy(units, strata, num_strata, nesting)
    light = None
    if heavy is None or (not is_traced(light_counts) and light_counts.any()):
        units = _observations(order, light_counts, frequencies)
        light = _light(units, lengths, None if heavy is None or bayesian else totals)
    fits = heavy is None or (not is_traced(totals) and bool(totals.sum() < 2**31))
    if fits:
        totals, places = totals.astype(np.int32), places.astype(np.int32)
    table = frequencies.astype(np.int32) if fits and frequencies is not None else frequencies
    kind = SegmentDirichlet if bayesian else SegmentMultinomial
    layout = totals, places, light, heavy, nesting, fits
    return kind(table, strata, num_strata, smallest, unbiased, *layout, size=size)


def _split(size: int, frequencies: OptionalArray, splits: Flag) -> tuple[AnyArray, OptionalArray]:
    """Count each unit's light observations, and its heavy ones unless no unit is heavy."""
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
    """Count the observations of its own segment that precede each unit."""
    xp = namespace(counts, order, strata)
    before = by_row(order, run_starts(xp.asarray(counts)[order]))
    return before - xp.asarray(run_starts(totals))[strata]


def places_in_strata(counts: AnyArray, strata: AnyArray, num_strata: int) -> AnyArray:
    totals = group_sums(counts, strata, num_strata)
    return _places(counts, group_order(strata, num_strata), strata, totals)


def _heavy(units: AnyArray, strata: AnyArray, num_strata: int, nesting: Nesting | None) -> Heavy:
    xp, owners = namespace(units, strata), strata[units]
    sizes = group_sums(np.ones(len(units), np.int32), owners, num_strata)
    bounds = xp.pad(sizes.cumsum(), (1, 0))
    columns = units
    if nesting is not None:
        groups = xp.asarray(nesting.groups)[strata]
        columns = places_in_strata(np.ones(len(strata), np.int32), groups, nesting.count)[units]
    return Heavy(*(x.astype(np.int32) for x in (units, columns, bounds)))


def _observations(order: AnyArray, counts: AnyArray, frequencies: OptionalArray) -> AnyArray:
    """Give the unit of each light observation. Booleans, which may be traced, get room for all."""
    if frequencies is None:
        return order
    if is_traced(order, counts) or frequencies.dtype == bool:
        return order[(counts[order] == 0).argsort(stable=True)]
    return order.repeat(counts[order])


def _light(units: AnyArray, lengths: AnyArray, totals: OptionalArray) -> Light:
    """With ``totals``, the heavy units may leave more draws than there are light observations."""
    xp, size = namespace(units, lengths), len(units)
    longest = size if is_traced(lengths) else int(lengths.max())
    room = lengths
    if totals is not None:
        most = np.minimum(lengths + _SLACK * np.sqrt(lengths) + _LEAST_SLACK, totals)
        room = np.where(lengths > 0, most, 0).astype(np.int32)
    # A segment's last slab is partly empty, so short segments get short slabs.
    step = 4 if size >= 16 * len(lengths) else 1
    # These are the bounds at which an index takes more bits, or a longer product.
    longest = next(b for b in (ONE_WORD_BOUND, 2**16 - 1, 2**31 - 1) if longest <= b)
    starts = xp.minimum(run_starts(lengths), size - 1)
    units, starts, lengths = (x.astype(np.int32) for x in (units, starts, lengths))
    return Light(units, starts, lengths, slabs_for(room, step, size), step, longest)


def slabs_for(num_draws: AnyArray, step: int, most_draws: int, is_static: bool = False) -> Slabs:
    """Cover each segment's draws with slabs of ``step`` quads.

    In a trace, or if it ``is_static``, there are as many slabs as ``most_draws`` in all may take.
    """
    xp, counts = namespace(num_draws), ceil_div(num_draws, 4 * step)
    most = most_draws // (4 * step) + min(len(counts), most_draws)
    numbers = xp.arange(most if is_static or is_traced(counts) else max(counts.sum(), 1))
    segments = xp.minimum(xp.searchsorted(counts.cumsum(), numbers, side="right"), len(counts) - 1)
    first_quads = step * (numbers - run_starts(counts)[segments])
    first_quads = xp.where(numbers < counts.sum(), first_quads, PAST_ALL_QUADS)
    return Slabs(segments.astype(np.int32), first_quads.astype(np.int32))
