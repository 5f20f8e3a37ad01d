"""Which units are shared by so many that they are worth drawing together."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.capacity import tight_capacity
from jaxboot._core.execution.placement import run_on_device, run_where_it_lies, stays_on_device
from jaxboot._core.grouping import by_row, group_sums
from jaxboot._core.types import AnyArray, Count, Numbers, OptionalArray, namespace
from jaxboot.weights import HEAVY

_COLUMNS_PROBED = 8


_Classes = tuple[AnyArray, Count, Count]  # each unit's, how many there are, and the units in none


class Pooling(NamedTuple):
    """One unit for each set of ties, in the order of their values, and then all the others."""

    units: np.ndarray
    counts: np.ndarray  # of the observations that each stands for
    fingerprint: int  # of which units were put together


def find_ties(tables: list[AnyArray], frequencies: OptionalArray, gain: int) -> Pooling | None:
    """Pool the units that agree in all columns, if that divides the work by at least ``gain``."""
    size = len(tables[0])
    # If half the units lie in ties, this many hold 128 tied pairs or more on average.
    probed = np.random.default_rng(0).choice(size, min(4 * math.isqrt(size), size), replace=False)
    if run_where_it_lies(_count_repeats, tables, probed) < 32:
        return None
    if stays_on_device(tables):
        classes, num_classes, num_others = run_on_device(_classes_by_sorting, tables)
    else:
        classes, num_classes, num_others = _classes_in_turn(tables, size // gain)
    if HEAVY * int(num_classes) + int(num_others) > size // gain:
        return None
    count = int(num_classes + num_others)
    found = run_where_it_lies(_pooled, classes, frequencies, num_classes, tight_capacity(count))
    units, counts, fingerprint = map(np.asarray, found)
    return Pooling(units[:count], counts[:count], int(fingerprint))


def _columns(tables: list[AnyArray]) -> list[AnyArray]:
    flat = [table.reshape(len(table), -1) for table in tables]
    return [table[:, j] for table in flat for j in range(table.shape[1])]


def _in_order(columns: list[AnyArray]) -> tuple[AnyArray, AnyArray]:
    """Sort the rows, and tell which of them, after the first, equal the one before."""
    xp = namespace(columns)
    order = xp.lexsort(columns[::-1])
    repeats = [column[order[1:]] == column[order[:-1]] for column in columns]
    return order, xp.stack(repeats).all(0)


def _count_repeats(tables: list[AnyArray], rows: AnyArray) -> AnyArray:
    some = [table.reshape(len(table), -1)[rows, :_COLUMNS_PROBED] for table in tables]
    return _in_order(_columns(some))[1].sum()


def _classes_by_sorting(tables: list[AnyArray]) -> _Classes:
    """Do on an accelerator, which sorts fast, what ``_classes_in_turn`` does."""
    order, repeats = _in_order([*map(jnp.asarray, _columns(tables))])
    runs = jnp.pad((~repeats).cumsum(dtype=jnp.int32), (1, 0))
    is_heavy = group_sums(jnp.ones_like(runs), runs, len(runs)) >= HEAVY
    classes = (is_heavy * is_heavy.cumsum(dtype=jnp.int32))[runs]
    return by_row(order, classes), is_heavy.sum(), (classes == 0).sum()


def _classes_in_turn(tables: list[AnyArray], most_others: int) -> _Classes:
    """Number the sets of ties from 1, give all other units 0, and count both kinds.

    Each column splits the sets further, so a table with too few ties is seldom read to its end.
    """
    columns = iter(_columns(tables))
    classes, count, num_others = _common_values(next(columns))
    for column in columns:
        if num_others > most_others:
            break
        own, own_count, _ = _common_values(column)
        pairs = classes.astype(np.intp) * (own_count + 1) + own
        classes, count, num_others = _common_values(pairs, (classes > 0) & (own > 0))
    return classes, count, num_others


def _common_values(column: AnyArray, is_eligible: OptionalArray = None) -> _Classes:
    """Number from 1 the values that many rows hold, and count them and the rows of the rest."""
    eligible = column if is_eligible is None else column[is_eligible]
    least, most = column.min().item(), column.max().item()
    if -(2**31) < least <= most < min(least + 4 * len(column), 2**31):
        codes = column.astype(np.intp)
        if column.dtype.kind != "f" or (codes == column).all():  # whole numbers need no sort
            codes -= int(least)
            counted = codes if is_eligible is None else codes[is_eligible]
            counts = np.bincount(counted, minlength=int(most) - int(least) + 1)
            is_common = counts >= HEAVY
            numbers = (is_common * is_common.cumsum()).astype(np.int32)
            return (
                numbers.take(codes),
                int(is_common.sum()),
                int(len(codes) - counts[is_common].sum()),
            )
    ordered = np.sort(eligible)
    held = ordered[HEAVY - 1 :][ordered[HEAVY - 1 :] == ordered[: 1 - HEAVY]]
    if not len(held):
        return np.zeros(len(column), np.int32), 0, len(column)
    common = held[np.append(True, held[1:] != held[:-1])]
    places = np.searchsorted(common[:-1], column).astype(np.int32)
    numbers = (places + 1) * (common.take(places) == column)
    return numbers, len(common), len(column) - np.count_nonzero(numbers)


def _pooled(
    classes: AnyArray, frequencies: OptionalArray, num_classes: AnyArray, capacity: int
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the fields of a ``Pooling``, with padding up to ``capacity``."""
    rows = namespace(classes).arange(len(classes), dtype=np.int32)
    is_other, fingerprint = classes == 0, _fingerprint(classes, rows)
    if namespace(classes) is jnp:
        ranks = jnp.where(is_other, num_classes + is_other.cumsum(), classes) - 1
        last_rows = jnp.zeros(capacity, np.int32).at[ranks].max(rows)
        return last_rows, jnp.bincount(ranks, frequencies, length=capacity), fingerprint
    places, others = np.subtract(classes, 1, dtype=np.intp), np.flatnonzero(is_other)
    places[others] = num_classes + np.arange(len(others))
    units = np.zeros(capacity, np.int32)
    units[places] = rows
    return units, np.bincount(places, frequencies, capacity).astype(np.int64), fingerprint


def _fingerprint(classes: AnyArray, rows: AnyArray) -> AnyArray:
    """Hash each row's class with its place. Two columns with the same counts then still differ."""
    mixed: Numbers = rows.view(np.uint32) * np.uint32(0x9E3779B1)
    mixed ^= mixed >> 15
    mixed *= np.uint32(0x85EBCA6B)
    mixed ^= mixed >> 13
    mixed *= classes.view(np.uint32)
    return mixed.sum(dtype=np.uint32)
