"""A classifier's true and predicted labels, of any kind, as the numbers of their classes."""

import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.inputs.arrays import as_numbers, is_missing
from jaxboot._core.inputs.columns import column_names, split_columns
from jaxboot._core.inputs.labels import check_exact, read_labels
from jaxboot._core.inputs.options import whole_number
from jaxboot._core.types import AnyArray, Data, is_traced

_MOST_CLASSES = 2**24  # so that float32 holds their numbers


def listed_classes(classes: Any) -> list[Hashable]:
    """Read the option ``classes``, which is a list of labels or a count of them."""
    if np.ndim(classes) == 0:
        return list(range(whole_number("classes", classes, most=_MOST_CLASSES)))
    listed = np.asarray(classes, object).tolist()
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"classes must list each label once, but is {listed!r}.")
    return listed


def class_codes(
    labels: Data, predictions: Data, classes: Any
) -> tuple[list[Hashable], AnyArray, AnyArray]:
    """Return the classes, and the number of each label and prediction among them, as floats.

    A missing entry is NaN. One that a list of classes leaves out is -1.
    """
    if np.ndim(labels) != 1 or np.ndim(predictions) not in (1, 2):
        raise ValueError(
            "labels must be one column, and predictions one for each model, but their shapes are "
            f"{np.shape(labels)} and {np.shape(predictions)}."
        )
    if is_traced(labels, predictions):
        if classes is None:
            raise TypeError(
                "A trace cannot find the classes. Give their number, as in "
                "functools.partial(jb.stats.f1, average='macro', classes=10)."
            )
        true, predicted = (_traced_codes(each, classes) for each in (labels, predictions))
        return listed_classes(classes), true, predicted
    is_table = np.ndim(predictions) == 2
    if is_table and column_names(predictions) is None:
        models = split_columns(np.asanyarray(predictions))
    else:
        models = split_columns(predictions)
    columns = [_distinct("labels", labels, len(labels))]
    columns += [_distinct("predictions", model, len(labels)) for model in models]
    found = {label for own, _ in columns for label in own if not is_missing(label)}
    listed = _checked_classes(found, classes)
    places = {label: place for place, label in enumerate(listed)}
    codes = [
        np.array([places.get(x, -1) if x in found else np.nan for x in own], np.float32)[of_row]
        for own, of_row in columns
    ]
    true, predicted = codes[0], np.column_stack(codes[1:]) if is_table else codes[1]
    if isinstance(predictions, jax.Array):  # so that results go back to that device
        true, predicted = jax.device_put((true, predicted), min(predictions.devices(), key=str))
    return listed, true, predicted


def _distinct(name: str, column: Data, size: int) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct labels, and each row's place among them."""
    array: Any = read_labels(name, column, size)
    if np.ma.is_masked(array):
        array = np.array(array.tolist(), object)  # in which a masked entry is None
    array = np.asarray(array)
    check_exact(name, array)
    if array.dtype != object:
        distinct, of_row = np.unique(array, return_inverse=True)
        return distinct.tolist(), of_row
    seen: dict[Any, int] = {}
    of_row = np.array([seen.setdefault(label, len(seen)) for label in array], int)
    return list(seen), of_row


def _checked_classes(found: set[Any], classes: Any) -> list[Hashable]:
    """Return the classes that count, unless the labels that were found show a mistake."""
    numeric = {label for label in found if isinstance(label, numbers.Real | np.bool_)}
    if score := next((label for label in numeric if label % 1 != 0), None):
        raise ValueError(
            f"Labels and predictions must be classes, but hold {score}. Turn scores into classes "
            "first, as in scores.argmax(1)."
        )
    if numeric and numeric != found:
        raise ValueError(
            f"Labels and predictions mix numbers and text, such as {min(numeric)!r} and "
            f"{min(found - numeric, key=str)!r}. Give both in one form."
        )
    if classes is None:
        return [int(x) if isinstance(x, float) else x for x in sorted(found)]
    listed = listed_classes(classes)
    if np.ndim(classes) == 0 and (others := found - set(listed)):
        raise ValueError(
            f"With classes={classes}, labels run from 0 to {classes - 1}, and not {min(others)!r}."
        )
    return listed


def _traced_codes(values: Data, classes: Any) -> AnyArray:
    """Where an eager call would refuse a label, its code is NaN."""
    array = jnp.asarray(as_numbers("labels and predictions", values))
    is_whole = jnp.round(1.0 * array) == array
    if np.ndim(classes) == 0:
        is_valid = is_whole & (array >= 0) & (1.0 * array < classes)
        return jnp.where(is_valid, array, np.nan).astype(np.float32)
    matches = array[..., None] == as_numbers("classes", classes)
    codes = jnp.where(matches.any(-1), matches.argmax(-1), -1)
    return jnp.where(is_whole, codes, np.nan).astype(np.float32)
