"""Find the units that tie, in sets large enough to be worth drawing together.

A unit is what the bootstrap resamples: a row, or a cluster of rows. Units tie if they agree in
every column. A set of at least ``HEAVY`` tied units is called a class. One binomial or gamma draw
gives the total weight of a class, at about the cost of drawing ``HEAVY`` units one by one.

Throughout, ``tables`` is a list of arrays that each have a row for each unit. The search runs in
NumPy, unless they are too large to copy from an accelerator. Then it runs there, in compiled
programs.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.capacity import tight_capacity
from jaxboot._core.execution.placement import run_on_device, run_where_it_lies, stays_on_device
from jaxboot._core.grouping import by_row, group_sums
from jaxboot._core.types import AnyArray, Count, Numbers, OptionalArray, namespace
from jaxboot.weights import HEAVY

# A quick probe of some units looks at no more than this many columns of each table.
_COLUMNS_PROBED = 8
# The probe takes this multiple of the square root of the number of units. If half the units lie in
# classes, it then holds 128 tied pairs or more on average.
_PROBE_FACTOR = 4
# With fewer repeats than this in the probe, the full search is not made.
_LEAST_REPEATS = 32
# Whole numbers are counted without a sort if their range is under this multiple of their number.
_MOST_BINS_A_UNIT = 4

# Each unit's class, numbered from 1, or 0 if it is in none; the number of classes; and the number
# of units that are in none.
_Classes = tuple[AnyArray, Count, Count]


class Pooling(NamedTuple):
    """The units left after pooling: one for each class, ordered by value, and then all others."""

    units: np.ndarray
    counts: np.ndarray  # of the observations that each stands for
    fingerprint: int  # of which units were put together


def find_ties(tables: list[AnyArray], frequencies: OptionalArray, gain: int) -> Pooling | None:
    """Pool the units that tie, or return None unless that divides the work by at least ``gain``.

    ``frequencies`` says how many observations each unit stands for already, unless it is one.

    A bootstrap of many rows resamples the pooled units by their counts, which has the same law and
    is faster. A small probe comes first, so that data with few ties pays for no full search.
    """
    size = len(tables[0])
    num_probed = min(_PROBE_FACTOR * math.isqrt(size), size)
    probed = np.random.default_rng(0).choice(size, num_probed, replace=False)
    if run_where_it_lies(_count_repeats, tables, probed) < _LEAST_REPEATS:
        return None

    most_work = size // gain
    if stays_on_device(tables):
        classes, num_classes, num_others = run_on_device(_classes_by_sorting, tables)
    else:
        classes, num_classes, num_others = _classes_in_turn(tables, most_work)
    # The work of a pooled resample, counted in draws of single units.
    if HEAVY * int(num_classes) + int(num_others) > most_work:
        return None

    count = int(num_classes + num_others)
    # ``tight_capacity`` rounds the count up to one of a few sizes.
    padded = run_where_it_lies(_pooled, classes, frequencies, num_classes, tight_capacity(count))
    units, counts, fingerprint = map(np.asarray, padded)
    return Pooling(units[:count], counts[:count], int(fingerprint))


def _columns(tables: list[AnyArray]) -> list[AnyArray]:
    """List the columns of all the tables, each as a vector.

    The searches compare units a column at a time, so tables of different types need not be joined.
    """
    flat = [table.reshape(len(table), -1) for table in tables]
    return [table[:, j] for table in flat for j in range(table.shape[1])]


def _in_order(columns: list[AnyArray]) -> tuple[AnyArray, AnyArray]:
    """Sort the rows of these columns lexicographically.

    Return the order that sorts them, and for each sorted row after the first, whether it equals the
    one before. Tied units are thus neighbours, which is how both the probe and the search on a
    device find them.
    """
    xp = namespace(columns)
    order = xp.lexsort(columns[::-1])
    repeats = [column[order[1:]] == column[order[:-1]] for column in columns]
    return order, xp.stack(repeats).all(0)


def _count_repeats(tables: list[AnyArray], rows: AnyArray) -> AnyArray:
    """Count how many of these ``rows`` repeat another of them, in the tables' first few columns.

    This is the probe: ``rows`` is a small random subset, and few repeats in it mean few ties in
    all.
    """
    some = [table.reshape(len(table), -1)[rows, :_COLUMNS_PROBED] for table in tables]
    return _in_order(_columns(some))[1].sum()


def _classes_by_sorting(tables: list[AnyArray]) -> _Classes:
    """Find the classes with one sort of all columns, which is fast on an accelerator.

    Units are sorted by value, so classes are numbered in that order. ``by_row`` undoes the sort.
    """
    order, repeats = _in_order([jnp.asarray(column) for column in _columns(tables)])
    # Equal units now lie in runs, and a long run is a class.
    run_of_unit = jnp.pad((~repeats).cumsum(dtype=jnp.int32), (1, 0))
    run_lengths = group_sums(jnp.ones_like(run_of_unit), run_of_unit, len(run_of_unit))
    is_class = run_lengths >= HEAVY
    class_of_run = is_class * is_class.cumsum(dtype=jnp.int32)
    classes = class_of_run[run_of_unit]
    return by_row(order, classes), is_class.sum(), (classes == 0).sum()


def _classes_in_turn(tables: list[AnyArray], most_others: int) -> _Classes:
    """Find the classes in NumPy, one column after another.

    Each column can only split the classes further. So the search gives up, and returns what it has
    so far, once more than ``most_others`` units are in no class.
    """
    columns = iter(_columns(tables))
    classes, count, num_others = _common_values(next(columns))
    for column in columns:
        if num_others > most_others:
            break
        values, num_values, _ = _common_values(column)
        # One code for each combination of a class so far with a value in this column.
        pairs = classes.astype(np.intp) * (num_values + 1) + values
        classes, count, num_others = _common_values(pairs, (classes > 0) & (values > 0))
    return classes, count, num_others


def _common_values(column: AnyArray, is_eligible: OptionalArray = None) -> _Classes:
    """Find the classes of one column: the values that at least ``HEAVY`` eligible units hold.

    ``is_eligible`` marks the units that the earlier columns have left in some class, since no other
    can be in one now. None means all.
    """
    eligible = column if is_eligible is None else column[is_eligible]
    least, most = column.min().item(), column.max().item()
    # A histogram needs values that fit 32 bits, in a range of only a few bins a unit.
    is_narrow = -(2**31) < least <= most < min(least + _MOST_BINS_A_UNIT * len(column), 2**31)
    if is_narrow:
        codes = column.astype(np.intp)
        if column.dtype.kind != "f" or (codes == column).all():  # whole numbers need no sort
            codes -= int(least)
            return _common_codes(codes, int(most) - int(least) + 1, is_eligible)

    # In sorted order, a value is common if it is still the same HEAVY - 1 places further on.
    ordered = np.sort(eligible)
    later, earlier = ordered[HEAVY - 1 :], ordered[: 1 - HEAVY]
    with_repeats = later[later == earlier]
    if not len(with_repeats):
        return np.zeros(len(column), np.int32), 0, len(column)
    common = with_repeats[np.append(True, with_repeats[1:] != with_repeats[:-1])]
    places = np.searchsorted(common[:-1], column).astype(np.int32)
    classes = (places + 1) * (common.take(places) == column)
    return classes, len(common), len(column) - np.count_nonzero(classes)


def _common_codes(codes: AnyArray, num_codes: int, is_eligible: OptionalArray) -> _Classes:
    """Do as ``_common_values`` does, by a histogram, for whole numbers below ``num_codes``.

    Counting takes one pass where a sort takes many, and counts and ratings are the usual tied data.
    """
    eligible = codes if is_eligible is None else codes[is_eligible]
    counts = np.bincount(eligible, minlength=num_codes)
    is_common = counts >= HEAVY
    class_of_code = (is_common * is_common.cumsum()).astype(np.int32)
    num_others = int(len(codes) - counts[is_common].sum())
    return class_of_code.take(codes), int(is_common.sum()), num_others


def _pooled(
    classes: AnyArray, frequencies: OptionalArray, num_classes: AnyArray, capacity: int
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the fields of a ``Pooling``, with its arrays padded to the length ``capacity``.

    Each unit gets a place in the pooled table: that of its class, or else one of its own after all
    the classes. The last unit to get a place stands for all that share it.

    The padding gives a device's program a fixed shape, which many numbers of units share.
    """
    rows = namespace(classes).arange(len(classes), dtype=np.int32)
    is_other = classes == 0
    fingerprint = _fingerprint(classes, rows)
    if namespace(classes) is jnp:
        ranks = jnp.where(is_other, num_classes + is_other.cumsum(), classes) - 1
        last_rows = jnp.zeros(capacity, np.int32).at[ranks].max(rows)
        return last_rows, jnp.bincount(ranks, frequencies, length=capacity), fingerprint

    places = np.subtract(classes, 1, dtype=np.intp)
    others = np.flatnonzero(is_other)
    places[others] = num_classes + np.arange(len(others))
    units = np.zeros(capacity, np.int32)
    units[places] = rows
    return units, np.bincount(places, frequencies, capacity).astype(np.int64), fingerprint


def _fingerprint(classes: AnyArray, rows: AnyArray) -> AnyArray:
    """Return a 32-bit hash of which rows lie in which class.

    Each row's number is scrambled by multiplications and shifts, and multiplied by its class. So
    two columns whose classes have the same sizes, but not the same rows, still differ. The hash is
    mixed into the key from which the pooled units are resampled. Without it, two such columns would
    get like counts for unlike rows from one key.
    """
    # The factors are those of common hashes: 2**32 over the golden ratio, and one of MurmurHash3.
    mixed: Numbers = rows.view(np.uint32) * np.uint32(0x9E3779B1)
    mixed ^= mixed >> 15
    mixed *= np.uint32(0x85EBCA6B)
    mixed ^= mixed >> 13
    mixed *= classes.view(np.uint32)
    return mixed.sum(dtype=np.uint32)
