"""Read a value for each entry of a result, such as the null of a test.

An entry is one number of the flattened statistic, and each group of ``by=`` has its own. The user
may give one number, an array, a pytree shaped as the statistic, a dict, a Series or a data frame.
It is matched to the groups and the entries by name wherever both have names, and else by position.

Throughout, ``name`` is the argument's name for messages. ``entries`` holds the labels of one
group's entries, and ``are_named`` says whether those are real names that a label may match. A table
is an array that broadcasts to (group, entry).
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxboot._core.inputs.alignment import is_unlabelled, labels_of, places_of, select_labelled
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import (
    clock_labels,
    column_names,
    is_pandas,
    read_column,
    split_columns,
)
from jaxboot._core.printing import list_labels
from jaxboot._core.types import AnyArray, Data, PyTree, namespace
from jaxboot._resampling.result.contents import Replicated


def read_threshold(name: str, value: PyTree, result: Replicated) -> AnyArray:
    """Return one number, or a flat row with one for each entry of each group.

    The null of a p-value and the bounds of a probability are read here, to be compared with the
    result's flat replicates. A statistic that is one array has a ``structure`` of one node. One
    that is a dict or a tuple of arrays has more, and may be given a value for each array.
    """
    if np.isscalar(value):
        return as_numbers(name, value).ravel()
    if is_pandas(value) and value.ndim == 1 and result._groups is not None:
        # A Series may be labelled as the rows of the result's own summary are.
        index, _ = result._index()
        for rows in index, result._labels():
            # This is the place of each row's label in the Series, or None unless all are there.
            places = places_of(list(value.index), rows)
            if places is not None:
                return as_numbers(name, select_labelled(value, places))
    structure = result._layout.structure
    is_tree = structure.num_nodes > 1 and not hasattr(value, "shape")
    if is_tree and (parts := _parts_of(value, result)):
        table = _from_parts(name, parts, result)
    else:
        table = _table(name, value, result, result._entry_labels(), _has_entry_names(result))
    num_groups = result._num_groups
    return namespace(table).broadcast_to(table, (num_groups, result._group_layout.size)).ravel()


def _has_entry_names(result: Replicated) -> bool:
    """Tell whether the entries are named, by the statistic's pytree or by the data's columns.

    Otherwise their labels are made up from the statistic's name, and the user's are not held to
    them.
    """
    is_one_array = result._layout.structure.num_nodes == 1
    return not is_one_array or result._entry_labels() == list(result._column_names or ())


def _parts_of(value: PyTree, result: Replicated) -> list[Data] | None:
    """Split a value into a part for each array of the statistic, as far as it can be.

    A value with the statistic's own structure is split by that. Any other dict is matched by the
    arrays' names, and gives None if those do not fit. Anything else gives its leaves.

    This lets a statistic that returns a dict or a tuple take its null in the same form.
    """
    with suppress(ValueError):
        return result._layout.structure.flatten_up_to(value)
    if isinstance(value, Mapping):
        places = places_of(list(value), result._group_layout.leaf_names(result._name))
        return select_labelled(value, places) if places else None
    return jax.tree.leaves(value)


def _from_parts(name: str, parts: list[Data], result: Replicated) -> AnyArray:
    """Return the table from a part for each array of the statistic, or else by position.

    Each part covers the entries of its own array, for all groups or for each, and they are joined
    in the order of the flat row. Parts that are not one for each array are read as plain numbers.
    """
    sizes = [int(np.prod(shape)) for shape in result._layout.shapes]
    if len(parts) != len(sizes):
        return _by_position(name, parts, result, result._group_layout.size)
    tables = [
        _table(name, part, result, entries=[""] * size, are_named=False)
        for part, size in zip(parts, sizes, strict=True)
    ]
    xp = namespace(tables)
    whole = [
        xp.broadcast_to(table, (result._num_groups, size))
        for table, size in zip(tables, sizes, strict=True)
    ]
    return xp.concatenate(whole, axis=1)


def _table(
    name: str, value: Data, result: Replicated, entries: Sequence[str], are_named: bool
) -> AnyArray:
    """Return the table for one value, whose labels may name either the groups or the entries.

    Labels that name neither raise, if the result has names that they could have matched. Matching
    them by position could silently test a column against another's value.
    """
    # These are a dict's keys, a Series' index or a frame's column names, and None for an array.
    labels = labels_of(value)
    groups = result._groups
    if labels is None:
        return _by_position(name, value, result, len(entries))
    # ``places_of`` finds where each wanted label lies, and gives None unless all are there once.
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
        return as_numbers(name, select_labelled(value, of_groups)).reshape(len(of_groups), -1)
    if of_entries:
        return as_numbers(name, select_labelled(value, of_entries)).reshape(1, -1)
    has_names = groups is not None or (are_named and max(len(entries), len(labels)) > 1)
    # A value is unlabelled if it has only the default labels of pandas or polars.
    if isinstance(value, Mapping) or (has_names and not is_unlabelled(value)):
        wanted: list[Hashable] = list(entries) if are_named else []
        if groups is not None:
            wanted += groups.labels
        raise _mismatch(name, labels, wanted)
    return _by_position(name, value, result, len(entries))


def _from_frame(
    name: str, frame: Data, result: Replicated, entries: Sequence[str], are_named: bool
) -> AnyArray:
    """Return the table from a data frame, with a column for each entry and a row for each group.

    Its rows are named by columns that are called as those of ``by=``, or else by a pandas index. A
    frame with neither, or with a default index that does not fit, is matched by position.
    """
    names = list(column_names(frame) or ())
    columns = split_columns(frame)
    groups = result._groups
    key_columns = None if groups is None else places_of(names, groups.columns)
    other_columns = [place for place in range(len(names)) if place not in (key_columns or ())]
    entry_columns = places_of(names, entries) if are_named else None
    if entry_columns is None and are_named and len(other_columns) > 1 and not is_unlabelled(frame):
        raise _mismatch(name, names, entries)
    table = as_numbers(name, select_labelled(frame, entry_columns or other_columns))
    if groups is None:
        return _by_position(name, table, result, len(entries))

    if key_columns:
        keys = [_as_labels(columns[place]) for place in key_columns]
        labels = keys[0] if groups.is_single else list(zip(*keys, strict=True))
    elif is_pandas(frame):
        labels = list(frame.index)
    else:
        return _by_position(name, table, result, len(entries))
    if rows := places_of(labels, groups.labels):
        return table[rows]
    if key_columns or type(frame.index).__name__ != "RangeIndex":
        raise _mismatch(name, labels, groups.labels)
    return _by_position(name, table, result, len(entries))


def _as_labels(column: Data) -> list[Any]:
    """List a column's values as the groups' labels have them, with times as time objects.

    A frame's key column can then be matched with the groups. ``clock_labels`` gives None unless the
    column holds times of day or zoned dates.
    """
    array = np.asarray(read_column(column))
    return clock_labels(column, np.arange(len(array))) or list(array)


def _by_position(name: str, value: Data, result: Replicated, num_entries: int) -> AnyArray:
    """Return the table from one number, one for each entry, or one for each of every group's.

    This serves any value with no names to go by. The table is (1, 1), (1, entry) or (group, entry).
    """
    array = as_numbers(name, value)
    if array.size not in (1, num_entries, result._num_groups * num_entries):
        raise ValueError(f"{name} must be one number, or be shaped as the statistic.")
    return array.reshape(-1, min(array.size, num_entries))


def _mismatch(name: str, found: Sequence[Hashable], wanted: Sequence[Hashable]) -> ValueError:
    """Make the error for a value whose labels are not those that the result needs.

    It shows the first few of both, so that the user can see which is misspelt or missing.
    """
    ours, theirs = (
        list_labels([*map(repr, x)], np.ones(len(x))) or "none" for x in (found, wanted)
    )
    return ValueError(
        f"{name} is labelled {ours}, but needs each of the result's labels once: {theirs}. "
        "To match it by position, pass an array."
    )
