"""A value for each entry of a result, such as a null, matched by name wherever both have names."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxboot._core.inputs.alignment import is_unlabelled, labels_of, places_of, select
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import (
    clock_labels,
    column_names,
    is_pandas,
    read_column,
    split_columns,
)
from jaxboot._core.printing import some_of
from jaxboot._core.types import AnyArray, Data, PyTree, namespace
from jaxboot._resampling.result.contents import Replicated


def read_threshold(name: str, value: PyTree, result: Replicated) -> AnyArray:
    """Return one number, or a flat row with one for each entry of each group."""
    if np.isscalar(value):
        return as_numbers(name, value).ravel()
    if is_pandas(value) and value.ndim == 1 and result._groups is not None:
        # Such a Series is a column of the summary's own table.
        for rows in result._index()[0], result._labels():
            if (places := places_of(list(value.index), rows)) is not None:
                return as_numbers(name, select(value, places))
    structure = result._layout.structure
    is_tree = structure.num_nodes > 1 and not hasattr(value, "shape")
    if is_tree and (parts := _parts_of(value, result)):
        table = _from_parts(name, parts, result)
    else:
        table = _table(name, value, result, result._entry_labels(), _has_entry_names(result))
    num_groups = result._num_groups
    return namespace(table).broadcast_to(table, (num_groups, result._each.size)).ravel()


def _has_entry_names(result: Replicated) -> bool:
    is_one_array = result._layout.structure.num_nodes == 1
    return not is_one_array or result._entry_labels() == list(result._column_names or ())


def _parts_of(value: PyTree, result: Replicated) -> list[Data] | None:
    """Return a part for each array of the statistic, if the value is a pytree of its shape."""
    structure = result._layout.structure
    with suppress(ValueError):
        return structure.flatten_up_to(value)
    if isinstance(value, Mapping):
        places = places_of(list(value), result._each.leaf_names(result._name))
        return places and select(value, places)
    return jax.tree.leaves(value)


def _from_parts(name: str, parts: list[Data], result: Replicated) -> AnyArray:
    sizes = [int(np.prod(shape)) for shape in result._layout.shapes]
    if len(parts) != len(sizes):
        return _by_position(name, parts, result, result._each.size)
    tables = [
        _table(name, part, result, [""] * size, False)
        for part, size in zip(parts, sizes, strict=True)
    ]
    xp, num_groups = namespace(tables), result._num_groups
    whole = [xp.broadcast_to(x, (num_groups, n)) for x, n in zip(tables, sizes, strict=True)]
    return xp.concatenate(whole, axis=1)


def _table(
    name: str, value: Data, result: Replicated, entries: Sequence[str], are_named: bool
) -> AnyArray:
    """Return an array that broadcasts to (groups, entries)."""
    labels, groups = labels_of(value), result._groups
    if labels is None:
        return _by_position(name, value, result, len(entries))
    of_entries = places_of([*map(str, labels)], entries) if are_named else None
    if column_names(value) is not None:
        return _from_frame(name, value, result, entries, are_named)
    of_groups = None if groups is None else places_of(labels, groups.labels)
    if of_groups and of_entries and len(entries) > 1:
        raise ValueError(
            f"The labels of {name} name both the groups and the columns. Pass a DataFrame with a "
            "row for each group."
        )
    if of_groups:
        return as_numbers(name, select(value, of_groups)).reshape(len(of_groups), -1)
    if of_entries:
        return as_numbers(name, select(value, of_entries)).reshape(1, -1)
    has_names = groups is not None or (are_named and max(len(entries), len(labels)) > 1)
    if isinstance(value, Mapping) or (has_names and not is_unlabelled(value)):
        wanted = [*(entries if are_named else ()), *(groups.labels if groups else ())]
        raise _mismatch(name, labels, wanted)
    return _by_position(name, value, result, len(entries))


def _from_frame(
    name: str, frame: Data, result: Replicated, entries: Sequence[str], are_named: bool
) -> AnyArray:
    """Its rows are named by a pandas index, or by columns that are called as those of ``by=``."""
    names, columns, groups = list(column_names(frame) or ()), split_columns(frame), result._groups
    of_keys = None if groups is None else places_of(names, groups.columns)
    others = [place for place in range(len(names)) if place not in (of_keys or ())]
    places = places_of(names, entries) if are_named else None
    if places is None and are_named and len(others) > 1 and not is_unlabelled(frame):
        raise _mismatch(name, names, entries)
    table = as_numbers(name, select(frame, places or others))
    if groups is None:
        return _by_position(name, table, result, len(entries))
    if of_keys:
        keys = [_as_labels(columns[place]) for place in of_keys]
        labels = keys[0] if groups.is_single else list(zip(*keys, strict=True))
    elif is_pandas(frame):
        labels = list(frame.index)
    else:
        return _by_position(name, table, result, len(entries))
    if rows := places_of(labels, groups.labels):
        return table[rows]
    if of_keys or type(frame.index).__name__ != "RangeIndex":
        raise _mismatch(name, labels, groups.labels)
    return _by_position(name, table, result, len(entries))


def _as_labels(column: Data) -> list[Any]:
    array = np.asarray(read_column(column))
    return clock_labels(column, np.arange(len(array))) or list(array)


def _by_position(name: str, value: Data, result: Replicated, num_entries: int) -> AnyArray:
    array = as_numbers(name, value)
    if array.size not in (1, num_entries, result._num_groups * num_entries):
        raise ValueError(f"{name} must be one number, or be shaped as the statistic.")
    return array.reshape(-1, min(array.size, num_entries))


def _mismatch(name: str, found: Sequence[Hashable], wanted: Sequence[Hashable]) -> ValueError:
    ours, theirs = (some_of([*map(repr, x)], np.ones(len(x))) or "none" for x in (found, wanted))
    return ValueError(
        f"{name} is labelled {ours}, but needs each of the result's labels once: {theirs}. "
        "To match it by position, pass an array."
    )
