"""Bounds and covariances that name their parameters, put in the order of the position.

A user may give the start, the bounds or a covariance as a labelled Series or table. Those are
matched by label, since matching them by place would silently go wrong if their orders differed.

The *position* is the pytree of parameters, and its ``Layout`` gives the order and the names of its
numbers once flattened. A *table* is a data frame or a column of pandas, polars or Arrow.
"""

from collections.abc import Mapping, Sequence

import jax

from jaxboot._core.inputs.alignment import is_unlabelled, labels_of, places_of, select_labelled
from jaxboot._core.inputs.columns import column_names, is_pandas, is_table
from jaxboot._core.tree import Layout
from jaxboot._core.types import Data, PyTree


def _names_in(values: Data) -> list[str] | None:
    """Return the labels of a Series or a table as text, or None if the values have none.

    The default labels 0, 1, 2 and so on count as none, so such values are matched by place.
    """
    if not is_table(values) or is_unlabelled(values):
        return None
    labels = labels_of(values)
    return None if labels is None else [str(label) for label in labels]


def aligned_bound(bound: PyTree, start: PyTree) -> PyTree:
    """Match a Series or a dict of bounds to a start that is a Series, a table or a dict.

    For a labelled start this gives a list in its order, with None for a parameter that has no
    bound. Bounds that have no labels are returned as they are.
    """
    # A labelled Series of bounds for a dict is read as a dict.
    if type(start) is dict and _names_in(bound) and is_pandas(bound) and bound.ndim == 1:
        bound = dict(bound.items())
    if type(start) is dict and isinstance(bound, dict):
        return {name: aligned_bound(part, start.get(name)) for name, part in bound.items()}
    if isinstance(start, tuple) and type(bound) is type(start) and len(bound) == len(start):
        parts = map(aligned_bound, bound, start)
        rebuild = getattr(start, "_make", tuple)  # which keeps the class of a named tuple
        return rebuild(parts)
    names = _names_in(start)
    if names is None or not (isinstance(bound, Mapping) or _names_in(bound)):
        return bound
    given = {str(label): bound[label] for label in labels_of(bound) or ()}
    if unknown := given.keys() - set(names):
        raise ValueError(f"bounds names {unknown.pop()!r}, which is not in initial.")
    # A table has a column for each parameter, and its first row holds the bounds.
    if column_names(bound) is not None:
        given = {name: column[0] for name, column in given.items()}
    return [given.get(name) for name in names]


def parameter_names(start: PyTree, layout: Layout) -> list[str] | None:
    """Return a name for each number of the position, if the user's start gives any.

    A labelled covariance, and the option ``periodic``, are matched against these. A Series gives
    its labels, a container gives the paths of its entries, and a bare array gives None.
    """
    if names := _names_in(start):
        return names
    is_one_array = jax.tree_util.treedef_is_leaf(layout.structure)
    return None if is_one_array else layout.names("x")


def aligned_covariance(covariance: Data, names: Sequence[str] | None) -> Data:
    """Match a Series of variances, or the rows and columns of a table, to the parameters.

    They are returned in the order of ``names``. If either side has no labels, the covariance is
    returned as it is.
    """
    labels = _names_in(covariance)
    if labels is None or names is None:
        return covariance
    # This is each parameter's place among the labels, or None if one is missing or repeated.
    places = places_of(labels, names)
    if places is None:
        raise ValueError(
            f"covariance is labelled {labels}, but the parameters are {list(names)}. To match it "
            "by position, pass an array."
        )
    columns = select_labelled(covariance, places)
    if columns.ndim == 1:
        return columns
    if not is_pandas(covariance):
        return columns[places]
    # The rows go by their own labels if those name the parameters, and otherwise as the columns.
    row_labels = [str(label) for label in covariance.index]
    return columns.take(places_of(row_labels, names) or places)
