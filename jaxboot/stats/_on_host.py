"""Calling a user's statistic on the *host*, which is to say in plain Python, a resample at a time.

This serves functions that JAX cannot trace, such as those of pandas and scikit-learn. A resample
comes as the numbers of its rows, or as one weight a row. A ``Layout`` is the structure and the
shapes of an answer, and every resample's answer must have the shapes of the answer on the whole
data.
"""

from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np

from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import is_pandas, replace_column, split_columns, take_rows
from jaxboot._core.tree import Layout
from jaxboot._core.types import FLOAT64, AnyArray, OptionalArray, PyTree, UserFunction


@dataclass(frozen=True, eq=False)
class OriginalArguments:
    """A statistic's arguments as the user holds them: data frames, say, with text.

    This wrapper is compared by identity, so a statistic can hold them where JAX needs a hash.
    """

    arguments: PyTree


class ClusterIdColumns(NamedTuple):
    """The columns that hold cluster ids, and the rows from which a resample takes them.

    A cluster that is drawn twice must look like two clusters to a function that groups by its id.
    So those columns are taken from other rows than the rest, which gives each copy its own id.
    """

    columns: tuple[tuple[int, int], ...]  # which array of the data, and which of its columns
    rows: np.ndarray


def _reindexed(answer: PyTree, axes: PyTree) -> PyTree:
    """Give a pandas answer the labels ``axes``, which are those of the answer on the whole data.

    A resample may list its categories in another order, or lack one, which then becomes NaN.
    """
    if axes is None or not is_pandas(answer):
        return answer
    for axis, labels in enumerate(axes):
        if not answer.axes[axis].equals(labels):
            answer = answer.reindex(labels, axis=axis)
    return answer


def _with_ids_from(donors: PyTree, data: PyTree, ids: ClusterIdColumns) -> PyTree:
    """Return the data with its columns of cluster ids replaced by those of ``donors``.

    ``donors`` is the data at ``ids.rows``, which gives each copy of a cluster an id of its own.
    """
    arrays, structure = jax.tree.flatten(data)
    donor_arrays = jax.tree.leaves(donors)
    for array, column in ids.columns:
        # An array may be a data frame, a matrix or one column, and these two calls take any.
        new_ids = split_columns(donor_arrays[array])[column]
        arrays[array] = replace_column(arrays[array], column, new_ids)
    return jax.tree.unflatten(structure, arrays)


def on_rows_that_weigh(
    apply: UserFunction, layout: Layout | None, data: PyTree, weights: AnyArray
) -> PyTree:
    """Return ``apply(data, weights)``, with the rows of weight 0 left out if that works.

    scikit-learn counts a class whose rows all weigh 0, which ruins a macro average. But a function
    may need every class, to run at all or to keep the shapes of ``layout``. It is then called again
    with every row.
    """
    if not weights.all():
        rows = np.flatnonzero(weights)
        with suppress(Exception):  # a fault of its own shows again below
            value = apply(jax.tree.map(lambda part: take_rows(part, rows), data), weights[rows])
            if layout is None or Layout.of(value).shapes == layout.shapes:
                return value
    return apply(data, weights)


class HostCaller:
    """Calls a function on one resample after another, and holds its answers to one form.

    ``apply(data, weights)`` makes the call. If there are ``originals``, they are what it gets, and
    ``data`` holds only the numbers of their rows. ``drops_weightless`` leaves out the rows of
    weight 0.

    The code that makes it sets ``layout`` from the answer on the whole data. Until then each call
    records the labels of any pandas objects that it returns, and later answers are put in that
    order.
    """

    def __init__(
        self,
        name: str,
        apply: UserFunction,
        data: PyTree,
        originals: PyTree = None,
        drops_weightless: bool = False,
    ) -> None:
        self.name = name
        self.apply = apply
        self.data = jax.tree.map(np.asarray, data)
        self.originals = originals
        self.drops_weightless = drops_weightless
        self.layout: Layout | None = None
        self.axes: list[PyTree] = []  # for each leaf of the first answer: its pandas axes, or None

    @property
    def labels(self) -> PyTree:
        """The index of the first answer if that was one pandas Series, and otherwise None.

        The bootstrap's result names its entries by it.
        """
        is_series = len(self.axes) == 1 and self.axes[0] is not None and len(self.axes[0]) == 1
        return self.axes[0][0] if is_series else None

    def arguments(self, rows: OptionalArray) -> PyTree:
        """Return the function's arguments at these rows, or at all if None.

        They are copies, since it may write into them. ``take_rows`` keeps each of the ``originals``
        the kind of object that it was, such as a data frame.
        """
        if self.originals is None:
            return jax.tree.map(np.array if rows is None else itemgetter(rows), self.data)
        row_numbers = self.data[0] if rows is None else self.data[0][rows]
        chosen = row_numbers.astype(np.intp)
        return jax.tree.map(lambda part: take_rows(part, chosen), self.originals)

    def __call__(
        self, rows: OptionalArray, weights: OptionalArray, ids: ClusterIdColumns | None = None
    ) -> PyTree:
        """Return the function's answer on one resample, as a pytree of float64 arrays.

        ``rows`` are the numbers of the resampled rows, or None for all. ``weights`` is None for a
        function that takes none. ``ids`` gives each copy of a cluster an id of its own.
        """
        data = self.arguments(rows)
        if ids is not None:
            data = _with_ids_from(self.arguments(ids.rows), data, ids)
        with np.errstate(all="ignore"):
            if self.drops_weightless:
                value = on_rows_that_weigh(self.apply, self.layout, data, weights)
            else:
                value = self.apply(data, weights)
        leaves, structure = jax.tree.flatten(value)
        if not leaves:
            raise TypeError(f"The statistic {self.name} must return real numbers, not {value!r}.")
        if self.layout is None:
            self.axes = [leaf.axes if is_pandas(leaf) else None for leaf in leaves]
        if len(leaves) == len(self.axes):
            leaves = list(map(_reindexed, leaves, self.axes))
        return jax.tree.unflatten(structure, map(self._as_floats, leaves))

    def row(
        self, rows: OptionalArray, weights: OptionalArray, ids: ClusterIdColumns | None = None
    ) -> np.ndarray:
        """Return all the numbers of one answer in a flat row, as the bootstrap stores them.

        An answer with other shapes than those on the whole data is refused.
        """
        leaves = jax.tree.leaves(self(rows, weights, ids))
        if self.layout is not None and tuple(x.shape for x in leaves) != self.layout.shapes:
            raise ValueError(
                f"The statistic {self.name} gave shapes {self.layout.shapes} on the data, but "
                f"{tuple(x.shape for x in leaves)} on a resample."
            )
        return np.concatenate(leaves, axis=None)

    def _as_floats(self, leaf: PyTree) -> np.ndarray:
        """Copy one part of an answer to float64, or name the statistic if it is not numbers."""
        return np.array(as_numbers(f"What the statistic {self.name} returns", leaf), FLOAT64)
