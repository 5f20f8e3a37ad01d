"""Inputs that carry labels are matched by those labels or refused, and never matched by position.

A dict's labels are its keys, a Series' are its index, and a table's are its column names.

The labels name such things as a bandit's arms, a model's parameters or the groups of an experiment.
To match an input, a caller reads its labels, finds the places of the names that it expects, and
selects the entries there. Matching by position would silently give one arm another's value.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import column_names, is_pandas, split_columns
from jaxboot._core.types import Data


def labels_of(values: Data) -> list[Any] | None:
    """Return the labels along the last axis, or None for a plain list or array."""
    if isinstance(values, Mapping):
        return list(values)
    if is_pandas(values):
        return list(values.axes[-1])
    names = column_names(values)
    return None if names is None else list(names)


def is_unlabelled(values: Data) -> bool:
    """Tell whether the labels are only those that pandas and polars give by default.

    Such labels say nothing of what the entries are, so the input is taken by position, like an
    array.
    """
    if is_pandas(values):
        return type(values.axes[-1]).__name__ == "RangeIndex"
    names = column_names(values)
    return names is not None and names == tuple(f"column_{i}" for i in range(len(names)))


def places_of(labels: Sequence[Hashable], wanted: Iterable[Hashable]) -> Any:
    """Return each wanted label's place in ``labels``, or None if one is absent or any repeats.

    None tells the caller that the labels do not match, so that it can refuse them or try another
    reading.
    """
    places = {label: place for place, label in enumerate(labels)}
    found = [places.get(label) for label in wanted]
    return None if None in found or len(places) < len(labels) else found


def select_labelled(values: Data, places: Sequence[int]) -> Data:
    """Return the entries at these places among ``labels_of(values)``.

    This puts a labelled input in the caller's order. A dict gives a list, a pandas object one of
    its own kind, and any other table an array of shape (rows, places).
    """
    if isinstance(values, Mapping):
        entries = list(values.values())
        return [entries[place] for place in places]
    if is_pandas(values):
        return values.take(places, axis=values.ndim - 1)
    columns = split_columns(values)
    return np.column_stack([as_numbers("A column", columns[place]) for place in places])


def check_row_order(inputs: Mapping[str, Data]) -> None:
    """Refuse pandas objects whose rows pair one way by position and another way by label.

    The library pairs the rows of its arguments, such as data and clusters, by position. A pandas
    user may expect them to be aligned by index. ``inputs`` maps the name of each argument to its
    value.
    """
    indexes = [(name, value.index) for name, value in inputs.items() if is_pandas(value)]
    for (name, index), (other_name, other) in itertools.combinations(indexes, 2):
        same_shape = len(index) == len(other) and index.nlevels == other.nlevels
        if same_shape and not index.equals(other) and set(index) == set(other):
            raise ValueError(
                f"{name} and {other_name} have the same pandas index in different orders. To pair "
                "their rows by label, reindex one; to pair them by position, pass .to_numpy()."
            )


def check_column_order(inputs: Mapping[str, Data], paired: bool = True) -> None:
    """Refuse tables whose columns pair one way by position and another way by name.

    ``inputs`` maps the name of each argument to its value. ``paired`` says that the call combines
    their columns one to one, as a ratio does its numerators and denominators. If it does not, only
    tables with all the same names are checked.
    """
    tables = [
        (name, column_names(value))
        for name, value in inputs.items()
        if hasattr(type(value), "columns")
    ]
    for (name, ours), (other_name, theirs) in itertools.combinations(tables, 2):
        if ours and theirs and (paired or set(ours) == set(theirs)):
            check_same_places(f"{name} and {other_name}", ours, theirs)


def check_same_places(what: str, ours: Sequence[str], theirs: Sequence[str]) -> None:
    """Refuse two equally long lists of columns that hold one name at different places.

    Columns are paired by position, between two tables or two chunks of one data set. Such a name
    shows that the user meant another pairing. ``what`` names the two in the message.
    """
    if len(ours) != len(theirs):
        return
    shared = set(ours) & set(theirs)
    for our_name, their_name in zip(ours, theirs, strict=True):
        if our_name != their_name and (our_name in shared or their_name in shared):
            raise ValueError(
                f"{what} have columns of the same names in different orders, so that "
                f"{our_name!r} would meet {their_name!r}. To pair them by name, put them in one "
                "order; to pair them by position, pass .to_numpy()."
            )
