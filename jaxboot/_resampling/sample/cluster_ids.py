"""Give the copies of a cluster in a resample ids of their own.

A function that groups its rows by user would merge two copies of one user, and its standard error
would come out too small. So the k-th cluster that is drawn takes the id of the data's k-th cluster,
which keeps the column's type and its set of values.

A column is taken for ids if it has one value for each cluster, and if a few trial calls show that
the function does not care which value that is. A year that serves as a regressor stays as it is.

The trials go through a ``HostCaller``, which runs the user's function in Python on chosen rows of
the data. ``ClusterIdColumns`` tell it to take some columns from other rows. A unit, the thing that
is resampled, is here always a cluster.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxboot._core.inputs.columns import column_names, read_column, series_name, split_columns
from jaxboot._core.inputs.labels import numbered
from jaxboot._core.tree import Layout
from jaxboot._core.types import Data, PyTree
from jaxboot.stats import ClusterIdColumns, HostCaller

Place = tuple[int, int]  # of a column: which array of the data, and which of its columns
Columns = tuple[Place, ...]

# The function is tried on the data itself, and on this many resamples.
_TRIAL_RESAMPLES = 4
# A change below this share of the value itself is rounding.
_RELATIVE_TOLERANCE = 1e-6
# A change below this share of the trials' own range is rounding, or an optimiser's tolerance.
_NEGLIGIBLE = 1e-3


class Members:
    """The rows of each cluster, for clusters of any sizes.

    ``unit_of_row`` holds the number of each row's cluster. The rows of cluster ``c`` are the
    ``sizes[c]`` entries of ``order`` from ``starts[c]`` on.
    """

    def __init__(self, unit_of_row: np.ndarray) -> None:
        self.order = unit_of_row.argsort(kind="stable")
        self.sizes = np.bincount(unit_of_row)
        self.starts = self.sizes.cumsum() - self.sizes

    def rows(self, units: np.ndarray) -> np.ndarray:
        """Return the rows of these clusters, one cluster after another.

        That turns a resample of clusters into the rows that the user's function gets. The output's
        row ``i`` is ``order[i + shift]``, with one shift for each cluster.
        """
        sizes = self.sizes[units]
        starts_in_output = sizes.cumsum() - sizes
        shifts = self.starts[units] - starts_in_output
        return self.order[np.arange(sizes.sum()) + shifts.repeat(sizes)]

    def ids(
        self, columns: Columns, units: np.ndarray, donors: np.ndarray
    ) -> ClusterIdColumns | None:
        """Say from which rows a resample of the clusters ``units`` takes its ``columns`` of ids.

        All rows of ``units[k]`` take the ids in the first row of the cluster ``donors[k]``. With no
        such columns the answer is None.
        """
        rows = self.order[self.starts[donors]].repeat(self.sizes[units])
        return ClusterIdColumns(columns, rows) if columns else None


def distinct_donors(num_drawn: int, num_clusters: int) -> np.ndarray:
    """Return the clusters whose ids the drawn ones take in turn.

    The k-th cluster of a resample takes the id of cluster k, its donor, so that no two share an id.
    That fails if the scheme, which says how resamples are drawn, takes more clusters than the data
    has.
    """
    if num_drawn > num_clusters:
        raise ValueError(
            f"The scheme draws {num_drawn:,} clusters, and the data has ids for only "
            f"{num_clusters:,}. Leave the ids out of the data, or use a weighted statistic."
        )
    return np.arange(num_drawn)


def find_id_columns(
    statistic: Any, data: tuple[PyTree, ...], unit_of_row: np.ndarray, labels: np.ndarray
) -> tuple[Columns, tuple[str, ...]]:
    """Find the columns of ids, in which each copy of a cluster should get an id of its own.

    ``labels`` is the user's ``clusters=``. Return the places of the columns, and warnings. There is
    a warning if no column can be renamed although one holds those very labels.

    This runs once, when the data is read, and each resample then renames the columns found.
    """
    caller = statistic.caller(data)
    candidates = dict(_one_value_a_cluster(caller, unit_of_row))
    if not candidates:
        return (), ()
    members = Members(unit_of_row)
    count = len(members.sizes)
    resamples = np.random.default_rng(0).integers(count, size=(_TRIAL_RESAMPLES, count))
    trials = [np.arange(count), *resamples]

    def answers(columns: Columns) -> list[np.ndarray | None]:
        """Call the function on each trial, with each cluster given the next one's id in columns.

        The copies of a cluster still share an id, so a function that only groups by these columns
        gives the same answers as before.
        """
        found = []
        for units in trials:
            ids = members.ids(columns, units, donors=(units + 1) % count)
            found.append(_answer(caller, members.rows(units), ids))
        return found

    usual = answers(())
    if usual[0] is None:  # it fails on the data itself, so its own error will show later
        return (), ()
    id_columns = tuple(place for place in candidates if _agree(usual, answers((place,))))
    if id_columns:
        return id_columns, ()
    warnings = tuple(
        f"The statistic depends on the values of {name}, so the copies of a cluster keep one id "
        "there. If it also groups by that column they merge, and the standard error is too small. "
        "Give it a second column of the ids to group by."
        for name, values in candidates.values()
        if values.tolist() == np.asarray(labels).tolist()
    )
    return (), warnings


def _one_value_a_cluster(
    caller: HostCaller, unit_of_row: np.ndarray
) -> Iterator[tuple[Place, tuple[str, np.ndarray]]]:
    """Yield the place, the name and the values of each column that tells the clusters apart.

    These are the candidates for ids. The name is for a warning.
    """
    # If there are originals, such as data frames, the function gets those and not the arrays.
    parts = caller.data if caller.originals is None else caller.arguments(None)
    first_rows = np.unique(unit_of_row, return_index=True)[1]
    for i, part in enumerate(jax.tree.leaves(parts)):
        names = column_names(part) or [series_name(part)] * np.shape(part)[-1]
        for j, column in enumerate(split_columns(part)):
            values = read_column(column)
            if _names_the_clusters(values, unit_of_row, first_rows):
                name = repr(names[j]) if names[j] else "the clusters' column"
                yield (i, j), (name, values)


def _names_the_clusters(values: Data, unit_of_row: np.ndarray, first_rows: np.ndarray) -> bool:
    """Tell whether a column is constant within each cluster, and differs between any two.

    Numbers with fractions are never taken for ids. ``first_rows`` holds a row of each cluster.
    """
    if values.ndim != 1 or (values.dtype.kind == "f" and (values[first_rows] % 1).any()):
        return False
    with suppress(TypeError, ValueError):  # gaps, or entries such as lists, make no ids
        is_constant = (values[first_rows][unit_of_row] == values).all()
        return bool(is_constant and numbered("ids", values[first_rows]).count == len(first_rows))
    return False


def _answer(
    caller: HostCaller, rows: np.ndarray, ids: ClusterIdColumns | None
) -> np.ndarray | None:
    """Return the function's numbers, or None if it refuses these rows.

    The numbers come as a flat vector, so that trials can be compared. The first answer sets the
    ``layout``, the structure and shapes that the caller holds all later ones to.
    """
    with suppress(Exception):
        caller.layout = caller.layout or Layout.of(caller(rows, None, ids))
        return caller.row(rows, None, ids)
    return None


def _agree(usual: list[np.ndarray | None], renamed: list[np.ndarray | None]) -> bool:
    """Tell whether renaming left each trial's answer as it was. None is a trial that failed.

    If it did, the function uses that column only to group by, and the column is safe to rename.
    """
    if [answer is None for answer in usual] != [answer is None for answer in renamed]:
        return False
    before = np.array([answer for answer in usual if answer is not None])
    after = np.array([answer for answer in renamed if answer is not None])
    range_of_trials = np.ma.masked_invalid(before).ptp(0).filled(0)
    is_close = np.isclose(
        after, before, rtol=_RELATIVE_TOLERANCE, atol=_NEGLIGIBLE * range_of_trials, equal_nan=True
    )
    return bool(is_close.all())
