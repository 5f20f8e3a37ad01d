"""``by=``: the rows of each group, and the result's entries with a leading axis of groups."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.columns import (
    category_ranks,
    clock_labels,
    column_names,
    series_name,
    split_columns,
)
from jaxboot._core.inputs.labels import numbered, read_labels
from jaxboot._core.printing import printable, some_of
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, Data, is_traced

Key = tuple[Hashable, ...]  # a group's label in each column of by=


class Groups(NamedTuple):
    keys: tuple[Key, ...]
    columns: tuple[str | None, ...]
    is_single: bool  # whether by= was one column, and not a tuple of them
    num_samples: tuple[int, ...] = ()  # behind each; none if it could not be resampled
    reference: Key = ()  # the group that they are set against, if any
    lacking: tuple[int, ...] = ()  # the result's entries whose metric is missing from their group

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
    if is_traced(by):
        raise TypeError("by decides the shape of the result, so it cannot be traced.")
    if column_names(by) is not None:
        by = tuple(split_columns(by))
    several = (
        isinstance(by, tuple | list)
        and len(by)
        and np.ndim(by[0]) == 1
        and not isinstance(by[0], tuple)
    )
    return {f"by[{i}]": column for i, column in enumerate(by)} if several else {"by": by}


def read_groups(by: Data, size: int, others: dict[str, Data]) -> tuple[Groups, np.ndarray]:
    """Return the groups, sorted or in the order of their categories, and each row's group."""
    columns = by_columns(by)
    check_row_order(others | columns)
    ranks, values = zip(*(_ranked(*named, size) for named in columns.items()), strict=True)
    code = np.zeros(size, np.int64)
    for rank, own in zip(ranks, values, strict=True):
        _, first_rows, code = np.unique(
            code * len(own) + rank, return_index=True, return_inverse=True
        )
    keys = zip(
        *([own[i] for i in rank[first_rows]] for rank, own in zip(ranks, values, strict=True)),
        strict=True,
    )
    names = column_names(by) or map(series_name, columns.values())
    return Groups(tuple(keys), tuple(names), "by" in columns), code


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


def rows_of_each(group_of_row: np.ndarray, count: int) -> list[np.ndarray]:
    order = group_of_row.argsort(kind="stable")
    return np.split(order, np.bincount(group_of_row, minlength=count).cumsum()[:-1])


def check_nested(groups: Groups, group_of_row: np.ndarray, clusters: AnyArray) -> None:
    """Groups are resampled as if independent, which those that share a cluster are not."""
    if clusters is None or is_traced(clusters):
        return
    of_row, first_rows, *_ = numbered("clusters", clusters)
    first = group_of_row[first_rows][of_row]
    if (crossing := first != group_of_row).any():
        row = crossing.argmax()
        a, b = (groups.labels[group[row]] for group in (first, group_of_row))
        raise ValueError(
            f"Cluster {printable(clusters[row])} lies in two groups of by=, {a!r} and {b!r}. Each "
            "cluster must lie in one, and have a label of its own."
        )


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
