"""Users' statistics that run in Python."""

from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter

import jax
import numpy as np

from jaxboot._core.arrays import as_numbers
from jaxboot._core.columns import is_pandas, take_rows
from jaxboot._core.trees import Layout
from jaxboot._core.types import FLOAT64, AnyArray, PyTree, UserFunction


@dataclass(frozen=True, eq=False)
class Originals:
    """A statistic's arguments as the user holds them: data frames, say, with text."""

    arguments: PyTree


def on_rows_that_weigh(
    apply: UserFunction, layout: Layout | None, data: PyTree, weights: np.ndarray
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
        self.labels: PyTree = None  # of the first answer, if that was a pandas Series

    def __call__(self, rows: AnyArray, weights: AnyArray) -> PyTree:
        """The function gets copies, which it may write into."""
        if self.originals is None:
            data = jax.tree.map(np.array if rows is None else itemgetter(rows), self.data)
        else:
            chosen = (self.data[0] if rows is None else self.data[0][rows]).astype(np.intp)
            data = jax.tree.map(lambda part: take_rows(part, chosen), self.originals)
        with np.errstate(all="ignore"):
            if self.drops_weightless:
                value = on_rows_that_weigh(self.apply, self.layout, data, weights)
            else:
                value = self.apply(data, weights)
        if is_pandas(value) and value.ndim == 1:
            # A resample may lack a category, whose entry is then undefined.
            self.labels = value.index if self.layout is None else self.labels
            value = value if value.index.equals(self.labels) else value.reindex(self.labels)
        if not jax.tree.leaves(value):
            raise TypeError(f"The statistic {self.name} must return real numbers, not {value!r}.")
        return jax.tree.map(self._as_floats, value)

    def row(self, rows: AnyArray, weights: AnyArray) -> AnyArray:
        """Flat."""
        leaves = jax.tree.leaves(self(rows, weights))
        if self.layout is not None and tuple(x.shape for x in leaves) != self.layout.shapes:
            raise ValueError(
                f"The statistic {self.name} gave shapes {self.layout.shapes} on the data, but "
                f"{tuple(x.shape for x in leaves)} on a resample."
            )
        return np.concatenate(leaves, axis=None)

    def _as_floats(self, leaf: PyTree) -> np.ndarray:
        return as_numbers(f"What the statistic {self.name} returns", leaf).astype(FLOAT64)
