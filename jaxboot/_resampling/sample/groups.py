"""``by=``: the rows of each group, and the result's entries with a leading axis of groups."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxboot._core.grouping import group_order
from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import (
    category_ranks,
    clock_labels,
    column_names,
    series_name,
    split_columns,
)
from jaxboot._core.inputs.labels import check_entry_a_row, numbered, read_labels
from jaxboot._core.inputs.options import check_each, whole_number
from jaxboot._core.printing import some_of
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, Data, OptionalArray, is_traced, namespace

Key = tuple[Hashable, ...]  # a group's label in each column of by=


class Groups(NamedTuple):
    keys: tuple[Key, ...]
    columns: tuple[str | None, ...]
    is_single: bool  # whether by= was one column, and not a tuple of them
    num_samples: tuple[int, ...] = ()  # behind each; none if it could not be resampled
    reference: Key = ()  # the group that they are set against, if any
    lacking: tuple[int, ...] = ()  # the result's entries whose metric is missing from their group
    are_linked: bool = False  # whether a group shares clusters with the one that it is set against

    @property
    def labels(self) -> list[Any]:
        return [key[0] if self.is_single else key for key in self.keys]

    @property
    def titles(self) -> list[str]:
        return [", ".join(map(str, key)) for key in self.keys]

    def some(self, chosen: Sequence[bool]) -> str:
        return some_of([*map(repr, self.labels)], chosen)


@dataclass(frozen=True)
class Stacked(Layout):
    """A row holds one group's entries after another's."""

    count: int

    @property
    def size(self) -> int:
        return self.count * self.each.size

    @property
    def each(self) -> Layout:
        return Layout(self.structure, self.shapes)

    def unflatten(self, rows: AnyArray) -> Any:
        return self.each.unflatten(rows.reshape(*rows.shape[:-1], self.count, -1))


def by_columns(by: Data) -> dict[str, Data]:
    """Each under the name that a message gives it."""
    if isinstance(by, str):
        raise TypeError(f"by takes a label for each row, such as frame[{by!r}], and not a name.")
    if column_names(by) is not None:
        by = tuple(split_columns(by))
    several = (
        isinstance(by, tuple | list)
        and len(by)
        and np.ndim(by[0]) == 1
        and not isinstance(by[0], tuple)
    )
    return {f"by[{i}]": column for i, column in enumerate(by)} if several else {"by": by}


def read_groups(
    by: Data, num_groups: int | None, size: int, others: dict[str, Data]
) -> tuple[Groups, AnyArray]:
    """Return the groups, sorted or in the order of their categories, and each row's group."""
    if is_traced(by) and num_groups is None:
        raise TypeError(
            "by decides the shape of the result, so it can be traced only with num_groups=."
        )
    columns = by_columns(by)
    check_row_order(others | columns)
    names = tuple(column_names(by) or map(series_name, columns.values()))
    if num_groups is not None:
        count = whole_number("num_groups", num_groups)
        keys = tuple((number,) for number in range(count))
        return Groups(keys, names, True), _group_numbers(columns, count, size)
    ranks, values = zip(*(_ranked(*named, size) for named in columns.items()), strict=True)
    code = ranks[0]
    for rank, own in zip(ranks[1:], values[1:], strict=True):
        code = np.unique(code * len(own) + rank, return_inverse=True)[1]
    a_row_of_each = np.empty(code.max() + 1, np.intp)
    a_row_of_each[code] = np.arange(size)
    labels = (
        [own[i] for i in rank[a_row_of_each]] for rank, own in zip(ranks, values, strict=True)
    )
    return Groups(tuple(zip(*labels, strict=True)), names, "by" in columns), code


def _group_numbers(columns: dict[str, Data], count: int, size: int) -> AnyArray:
    """Check labels that ``num_groups`` counts. A trace marks those that are none with -1."""
    if "by" not in columns:
        raise TypeError("With num_groups, by must be one column of whole numbers.")
    labels = as_numbers("by", columns["by"])
    check_entry_a_row("by", labels, size)
    xp = namespace(labels)
    labels = labels.astype(np.int32) if labels.dtype == bool else labels
    valid = (labels >= 0) & (labels <= min(count - 1, _largest(labels))) & (labels % 1 == 0)
    check_each("by", labels, valid, f"hold whole numbers from 0 to {count - 1:,}")
    return xp.where(valid, labels.astype(np.int32), -1)


def _largest(labels: AnyArray) -> float:
    return np.iinfo(labels.dtype).max if labels.dtype.kind in "iu" else np.inf


def _ranked(name: str, column: Data, size: int) -> tuple[np.ndarray, list[Any]]:
    """Return each row's place among the column's distinct labels, and those labels in order."""
    labels = read_labels(name, column, size)
    of_row, first_rows, *_ = numbered(name, labels)
    declared = category_ranks(column)
    sort_keys = np.asarray(labels if declared is None else declared)[first_rows]
    try:
        order = sort_keys.argsort(kind="stable")
    except TypeError as error:
        raise TypeError(f"{name} mixes labels that cannot be sorted: {error}") from error
    distinct = np.asarray(labels)[first_rows[order]]
    shown = clock_labels(column, np.asarray(first_rows[order]))
    # Times that differ only in their nanoseconds stay NumPy's, which tells them apart.
    if shown is None or len(set(shown)) < len(shown):
        shown = list(distinct) if distinct.dtype.kind in "mM" else distinct.tolist()
    return order.argsort()[of_row], shown


def rows_of_each(group_of_row: AnyArray, count: int) -> list[np.ndarray]:
    order = group_order(group_of_row, count)
    return np.split(order, np.bincount(group_of_row, minlength=count).cumsum()[:-1])


def linked_groups(group_of_row: AnyArray, count: int, clusters: OptionalArray) -> np.ndarray:
    """Give each group the first of all that clusters link it with, or -1 if it shares none.

    A trace cannot tell which groups share clusters, so there all may.
    """
    if clusters is None:
        return np.full(count, -1)
    if is_traced(clusters, group_of_row):
        return np.zeros(count, int)
    of_row, first_rows, *_ = numbered("clusters", clusters)
    first = group_of_row[first_rows][of_row]
    crossing = first != group_of_row
    a, b = np.unique([first[crossing], group_of_row[crossing]], axis=1)
    links = np.arange(count)
    while (links[a] != links[b]).any():
        least = np.minimum(links[a], links[b])
        np.minimum.at(links, np.append(links[a], links[b]), np.tile(least, 2))
        while (links != links[links]).any():
            links = links[links]
    return np.where(np.bincount(links)[links] > 1, links, -1)


def pairs_against(groups: Groups, reference: Hashable) -> Iterator[tuple[int, int | None]]:
    """Each other group's number, and that of its reference group if the data has one."""
    firsts = list(dict.fromkeys(key[0] for key in groups.keys))
    if not any(first == reference for first in firsts):
        known = some_of([*map(repr, firsts)], np.ones(len(firsts)))
        raise ValueError(f"The first column of by= has no group {reference!r}. It has {known}.")
    if len(firsts) == 1:
        raise ValueError(f"There is no group to set against {reference!r}.")
    partners = {key[1:]: i for i, key in enumerate(groups.keys) if key[0] == reference}
    for i, key in enumerate(groups.keys):
        if key[0] != reference:
            yield i, partners.get(key[1:])
