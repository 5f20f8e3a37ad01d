"""Read ``by=``, which splits the rows into groups that each get a statistic of their own.

``by`` is one column of labels or several. A group's key is its label in each of them, and groups
are numbered in the order of their keys. A result keeps the numbers that the statistic returns, its
entries, in one flat row, with one group's after another's. A ``Layout`` turns such a row back into
the statistic's own pytree.
"""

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
from jaxboot._core.printing import list_labels
from jaxboot._core.tree import Layout
from jaxboot._core.types import AnyArray, Data, OptionalArray, is_traced, namespace

Key = tuple[Hashable, ...]  # a group's label in each column of by=


class Groups(NamedTuple):
    """The groups of a result: what they are called, and which of them could be resampled."""

    keys: tuple[Key, ...]
    columns: tuple[str | None, ...]  # the names of the columns of by=
    is_single: bool  # whether by= was one column, and not a tuple of them
    # How many samples lie behind each: 1, or 2 for a difference, or 0 if it could not be resampled.
    num_samples: tuple[int, ...] = ()
    reference: Key = ()  # the group that they are set against, if any
    lacking: tuple[int, ...] = ()  # the result's entries whose column has no data in their group
    are_linked: bool = False  # whether a group shares clusters with the one that it is set against

    @property
    def labels(self) -> list[Any]:
        """Each group as the user names it: by one label, or by a tuple if ``by`` was several.

        ``Result.groups`` shows these, and values that the user gives for each group are matched to
        them.
        """
        return [key[0] if self.is_single else key for key in self.keys]

    @property
    def titles(self) -> list[str]:
        """Each group's name as text, for the rows of a table."""
        return [", ".join(map(str, key)) for key in self.keys]

    def listed(self, chosen: Sequence[bool]) -> str:
        """List for a message the first few of the groups that the mask ``chosen`` marks.

        Warnings name in this way the groups that came out as NaN, however many there are.
        """
        return list_labels([*map(repr, self.labels)], chosen)

    def with_lacking(self, lacking: AnyArray) -> tuple["Groups", tuple[str, ...]]:
        """Record the entries whose column has too few rows in their group, and word any warning.

        ``lacking`` is a concrete mask, with axes (group, entry).
        """
        groups = self._replace(lacking=tuple(np.flatnonzero(lacking).tolist()))
        if not lacking.any():
            return groups, ()
        which = self.listed([bool(row.any()) for row in lacking])
        warning = (
            "In these groups a column has under 2 rows once missing values are omitted, and is "
            f"NaN: {which}."
        )
        return groups, (warning,)


@dataclass(frozen=True)
class Stacked(Layout):
    """The layout of a flat row that holds the entries of ``count`` groups, one after another.

    Each array of the unflattened statistic gains an axis of groups, before its own axes.
    """

    count: int

    @property
    def size(self) -> int:
        """Override ``Layout.size``, the length of the flat row, to count all groups' entries."""
        return self.count * self.each.size

    @property
    def each(self) -> Layout:
        """The layout of one group's entries, which ``size`` and ``unflatten`` repeat."""
        return Layout(self.structure, self.shapes)

    def unflatten(self, rows: AnyArray) -> Any:
        """Turn (..., all entries) into the statistic's pytree, of arrays (..., group, ...).

        This overrides ``Layout.unflatten``, and is the form in which the user gets the estimate and
        the intervals of ``by=``.
        """
        return self.each.unflatten(rows.reshape(*rows.shape[:-1], self.count, -1))


def by_columns(by: Data) -> dict[str, Data]:
    """Return the columns of ``by``, each under the name that a message gives it.

    A table, or a tuple or list of vectors, is several columns. A list of tuples is one column,
    whose labels are tuples.
    """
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
    """Return the groups, sorted or in the order of their categories, and each row's group number.

    ``size`` is the number of rows. ``others`` holds the call's other columns by name, whose rows
    must be in the same order. With ``num_groups``, the labels are the group numbers themselves.
    """
    if is_traced(by) and num_groups is None:
        raise TypeError(
            "by decides the shape of the result, so it can be traced only with num_groups=."
        )
    columns = by_columns(by)
    # Rows are paired by position, so pandas indexes that would pair them otherwise are refused.
    check_row_order(others | columns)
    names = tuple(column_names(by) or map(series_name, columns.values()))
    if num_groups is not None:
        count = whole_number("num_groups", num_groups)
        keys = tuple((number,) for number in range(count))
        return Groups(keys, names, is_single=True), _group_numbers(columns, count, size)
    ranked = [_ranked(name, column, size) for name, column in columns.items()]
    # Each further column splits the groups so far, which are then numbered from 0 again.
    group_of_row = ranked[0][0]
    for ranks, distinct in ranked[1:]:
        group_of_row = np.unique(group_of_row * len(distinct) + ranks, return_inverse=True)[1]
    # Any row of a group shows its label in each column, and those make its key.
    a_row_of_each = np.empty(group_of_row.max() + 1, np.intp)
    a_row_of_each[group_of_row] = np.arange(size)
    labels_by_column = []
    for ranks, distinct in ranked:
        labels_by_column.append([distinct[rank] for rank in ranks[a_row_of_each]])
    group_keys = tuple(zip(*labels_by_column, strict=True))
    return Groups(group_keys, names, is_single="by" in columns), group_of_row


def _group_numbers(columns: dict[str, Data], count: int, size: int) -> AnyArray:
    """Check that the labels are whole numbers from 0 to ``count - 1``, and return them as int32.

    A trace cannot raise, so there each bad label becomes -1. This is ``by`` with ``num_groups=``,
    the one form that may be traced, since the number of groups is then known. A -1 later makes the
    result NaN.
    """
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
    """Return the most that the labels' type holds, so that a bound on them does not overflow it."""
    return np.iinfo(labels.dtype).max if labels.dtype.kind in "iu" else np.inf


def _ranked(name: str, column: Data, size: int) -> tuple[np.ndarray, list[Any]]:
    """Return each row's place among the column's distinct labels, and those labels in order.

    The places number the groups, and the labels become their keys. The order is that of the
    column's categories if it declares one, and else the sorted one.
    """
    labels = read_labels(name, column, size)
    # Each row's label as a number, in order of first appearance, and each label's first row.
    of_row, first_rows, *_ = numbered(name, labels)
    declared = category_ranks(column)
    sort_keys = np.asarray(labels if declared is None else declared)[first_rows]
    try:
        order = sort_keys.argsort(kind="stable")
    except TypeError as error:
        raise TypeError(f"{name} mixes labels that cannot be sorted: {error}") from error
    distinct = np.asarray(labels)[first_rows[order]]
    # Times of day and zoned dates are shown as their own library has them. Others give None.
    shown = clock_labels(column, np.asarray(first_rows[order]))
    # Times that differ only in their nanoseconds stay NumPy's, which tells them apart.
    if shown is None or len(set(shown)) < len(shown):
        shown = list(distinct) if distinct.dtype.kind in "mM" else distinct.tolist()
    return order.argsort()[of_row], shown


def rows_of_each(group_of_row: AnyArray, count: int) -> list[np.ndarray]:
    """List the numbers of the rows in each of ``count`` groups.

    One sort serves all groups, when each group's rows are to be cut out and resampled alone.
    """
    order = group_order(group_of_row, count)
    return np.split(order, np.bincount(group_of_row, minlength=count).cumsum()[:-1])


def linked_groups(group_of_row: AnyArray, count: int, clusters: OptionalArray) -> np.ndarray:
    """Find which of ``count`` groups are linked, by sharing clusters directly or through others.

    Return for each group the lowest number in its linked set, or -1 if it shares no cluster. A
    trace cannot tell which groups share clusters, so there all are taken to be linked.

    Linked groups must be drawn together, so that a cluster has one weight in all of them, or the
    error of their difference would be wrong.
    """
    if clusters is None:
        return np.full(count, -1)
    if is_traced(clusters, group_of_row):
        return np.zeros(count, int)
    cluster_of_row, first_rows, *_ = numbered("clusters", clusters)
    # A row links its own group with that in which its cluster first appears.
    first_group = group_of_row[first_rows][cluster_of_row]
    crossing = first_group != group_of_row
    left, right = np.unique([first_group[crossing], group_of_row[crossing]], axis=1)
    components = _connected_components(left, right, count)
    return np.where(np.bincount(components)[components] > 1, components, -1)


def _connected_components(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """Give each of ``count`` nodes the lowest node that the edges ``left[i], right[i]`` join it to.

    This is union-find, on all edges at once. The nodes are groups, and an edge is a cluster that
    two of them share, so the components are the linked sets.
    """
    roots = np.arange(count)
    while (roots[left] != roots[right]).any():
        # Hang the roots at both ends of each edge from the lower of the two.
        lower = np.minimum(roots[left], roots[right])
        np.minimum.at(roots, np.append(roots[left], roots[right]), np.tile(lower, 2))
        # Shorten the paths, until each node points straight at a root.
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def pairs_against(groups: Groups, reference: Hashable) -> Iterator[tuple[int, int | None]]:
    """Yield the number of each group that is no reference, with that of its reference group.

    ``reference`` is a label in the first column of ``by``. A group's reference has that label, and
    the group's own labels in all further columns. It is None if the data has no such group.

    These are the pairs that ``Result.against`` compares, such as each variant with the control of
    its own country.
    """
    firsts = list(dict.fromkeys(key[0] for key in groups.keys))
    if not any(first == reference for first in firsts):
        known = list_labels([*map(repr, firsts)], np.ones(len(firsts)))
        raise ValueError(f"The first column of by= has no group {reference!r}. It has {known}.")
    if len(firsts) == 1:
        raise ValueError(f"There is no group to set against {reference!r}.")
    partners = {key[1:]: i for i, key in enumerate(groups.keys) if key[0] == reference}
    for i, key in enumerate(groups.keys):
        if key[0] != reference:
            yield i, partners.get(key[1:])
