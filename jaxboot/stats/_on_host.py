"""Users' statistics that run in Python."""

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
class Originals:
    """A statistic's arguments as the user holds them: data frames, say, with text."""

    arguments: PyTree


class Ids(NamedTuple):
    """Columns that a resample takes from other rows than the rest, to rename its clusters."""

    columns: tuple[tuple[int, int], ...]  # which array of the data, and which of its columns
    rows: np.ndarray


def _reindexed(answer: PyTree, axes: PyTree) -> PyTree:
    """A resample may list its categories in another order, or lack one, which is then undefined."""
    for axis, labels in enumerate(axes if axes is not None and is_pandas(answer) else ()):
        if not answer.axes[axis].equals(labels):
            answer = answer.reindex(labels, axis=axis)
    return answer


def on_rows_that_weigh(
    apply: UserFunction, layout: Layout | None, data: PyTree, weights: AnyArray
) -> PyTree:
    """scikit-learn counts a class whose rows all weigh 0, which ruins a macro average.

    A function that needs every class, to run at all or to keep its shape, gets every row.
    """
    if not weights.all():
        rows = np.flatnonzero(weights)
        with suppress(Exception):  # a fault of its own shows again below
            value = apply(jax.tree.map(lambda part: take_rows(part, rows), data), weights[rows])
            if layout is None or Layout.of(value).shapes == layout.shapes:
                return value
    return apply(data, weights)


class Caller:
    """Calls a function on one resample after another, and holds its answers to one form."""

    def __init__(
        self,
        name: str,
        apply: UserFunction,
        data: PyTree,
        originals: PyTree = None,
        drops_weightless: bool = False,
    ) -> None:
        """With ``originals``, the data is the numbers of their rows."""
        self.name, self.apply = name, apply
        self.data = jax.tree.map(np.asarray, data)
        self.originals, self.drops_weightless = originals, drops_weightless
        self.layout: Layout | None = None
        self.axes: list[PyTree] = []  # of each pandas object in the first answer

    @property
    def labels(self) -> PyTree:
        """The index of the first answer, if that was one pandas Series."""
        is_series = len(self.axes) == 1 and self.axes[0] is not None and len(self.axes[0]) == 1
        return self.axes[0][0] if is_series else None

    def arguments(self, rows: OptionalArray) -> PyTree:
        """Return copies of these rows, or of all, which the function may write into."""
        if self.originals is None:
            return jax.tree.map(np.array if rows is None else itemgetter(rows), self.data)
        chosen = (self.data[0] if rows is None else self.data[0][rows]).astype(np.intp)
        return jax.tree.map(lambda part: take_rows(part, chosen), self.originals)

    def __call__(
        self, rows: OptionalArray, weights: OptionalArray, ids: Ids | None = None
    ) -> PyTree:
        data = self.arguments(rows)
        if ids is not None:
            parts, structure = jax.tree.flatten(data)
            donors = jax.tree.leaves(self.arguments(ids.rows))
            for part, place in ids.columns:
                parts[part] = replace_column(parts[part], place, split_columns(donors[part])[place])
            data = jax.tree.unflatten(structure, parts)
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
            leaves = [*map(_reindexed, leaves, self.axes)]
        return jax.tree.unflatten(structure, map(self._as_floats, leaves))

    def row(
        self, rows: OptionalArray, weights: OptionalArray, ids: Ids | None = None
    ) -> np.ndarray:
        """Return all the numbers of one answer in a flat row."""
        leaves = jax.tree.leaves(self(rows, weights, ids))
        if self.layout is not None and tuple(x.shape for x in leaves) != self.layout.shapes:
            raise ValueError(
                f"The statistic {self.name} gave shapes {self.layout.shapes} on the data, but "
                f"{tuple(x.shape for x in leaves)} on a resample."
            )
        return np.concatenate(leaves, axis=None)

    def _as_floats(self, leaf: PyTree) -> np.ndarray:
        return np.array(as_numbers(f"What the statistic {self.name} returns", leaf), FLOAT64)
