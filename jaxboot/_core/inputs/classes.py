"""A classifier's true and predicted labels, of any kind, as the numbers of their classes.

A label's code is the place of its class in the list of classes. Codes are float32, so that a
missing label can be NaN. The user's option ``classes`` is a list of labels, or a count k that
stands for 0 to k - 1, or None for all the labels that occur, in sorted order.

Metrics such as precision and F1 are computed by compiled code, which takes only numbers. A call is
traced if its labels are JAX's tracers, and otherwise eager.
"""

import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.inputs.arrays import as_numbers, is_missing
from jaxboot._core.inputs.columns import column_names, split_columns
from jaxboot._core.inputs.labels import check_exact, distinct_objects, read_labels, spellings_of
from jaxboot._core.inputs.options import whole_number
from jaxboot._core.types import AnyArray, Data, is_traced

_MOST_CLASSES = 2**24  # so that float32 holds their numbers


def listed_classes(classes: Any) -> list[Hashable]:
    """Return the list of classes from the option ``classes``: a list of labels or their count.

    Its order fixes the codes. A bootstrap that takes its data in chunks needs it before the first,
    so that all are coded alike.
    """
    if np.ndim(classes) == 0:
        return list(range(whole_number("classes", classes, most=_MOST_CLASSES)))
    listed = np.asarray(classes, object).tolist()
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"classes must list each label once, but is {listed!r}.")
    return listed


def class_codes(
    labels: Data, predictions: Data, classes: Any
) -> tuple[list[Hashable], AnyArray, AnyArray]:
    """Return the list of classes, the codes of the true labels, and those of the predictions.

    ``labels`` has shape (rows,), and ``predictions`` (rows,) or (rows, models). The codes have the
    same shapes. A missing entry is NaN, and one that a list of classes leaves out is -1. The
    bootstrap resamples the codes in place of the labels.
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
        true = _traced_codes(labels, classes)
        predicted = _traced_codes(predictions, classes)
        return listed_classes(classes), true, predicted
    return _eager_codes(labels, predictions, classes)


def _eager_codes(
    labels: Data, predictions: Data, classes: Any
) -> tuple[list[Hashable], AnyArray, AnyArray]:
    """Return the classes, the labels' codes and the predictions' codes, for concrete inputs.

    A code is the place of a class in the list, NaN for a missing label, or -1 for one that is not
    listed. Each column's distinct labels are looked up only once.
    """
    is_table = np.ndim(predictions) == 2
    if is_table and column_names(predictions) is None:
        models = split_columns(np.asanyarray(predictions))
    else:
        models = split_columns(predictions)
    columns = [_distinct("labels", labels, len(labels))]
    columns += [_distinct("predictions", model, len(labels)) for model in models]
    found = {label for distinct, _ in columns for label in distinct if not is_missing(label)}
    listed = _checked_classes(found, classes)
    places = {label: place for place, label in enumerate(listed)}

    def code_of(label: Any) -> float:
        if label not in found:  # it is missing
            return np.nan
        return places.get(label, -1)

    codes = []
    for distinct, of_row in columns:
        distinct_codes = np.array([code_of(label) for label in distinct], np.float32)
        codes.append(distinct_codes[of_row])
    true = codes[0]
    predicted = np.column_stack(codes[1:]) if is_table else codes[1]
    if isinstance(predictions, jax.Array):  # so that results go back to that device
        device = min(predictions.devices(), key=str)
        true, predicted = jax.device_put((true, predicted), device)
    return listed, true, predicted


def _distinct(name: str, column: Data, size: int) -> tuple[list[Any], np.ndarray]:
    """Return a column's distinct labels, and each row's place among them.

    ``read_labels`` checks that it has ``size`` entries and keeps their type. ``check_exact``
    refuses float labels so large that rounding may have merged them.
    """
    array: Any = read_labels(name, column, size)
    if np.ma.is_masked(array):
        array = np.array(array.tolist(), object)  # in which a masked entry is None
    array = np.asarray(array)
    check_exact(name, array)
    if array.dtype != object:
        distinct, of_row = np.unique(array, return_inverse=True)
        return distinct.tolist(), of_row
    return distinct_objects(array)


def _checked_classes(found: set[Any], classes: Any) -> list[Hashable]:
    """Return the list of classes, unless the labels that were ``found`` show a mistake.

    The mistakes are scores in place of classes, a mix of numbers and text, and a label beyond the
    count of classes.
    """
    numeric = {label for label in found if isinstance(label, numbers.Real | np.bool_)}
    score = next((label for label in numeric if label % 1 != 0), None)
    if score is not None:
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
    if len(spellings_of([*found, *listed])) > 1:
        raise ValueError(
            "The labels and classes= write numbers in two ways, such as 7 and '7', which would not "
            "match. Give them all as integers, or all as strings."
        )
    if np.ndim(classes) == 0 and (others := found - set(listed)):
        raise ValueError(
            f"With classes={classes}, labels run from 0 to {classes - 1}, and not {min(others)!r}."
        )
    return listed


def _traced_codes(values: Data, classes: Any) -> AnyArray:
    """Return the codes of traced numeric labels, with infinity where an eager call would refuse.

    A trace cannot raise an error about values, but an infinite one spoils its result. A NaN stays
    NaN, and only that may be omitted as missing. A label is bad if it is fractional, or lies
    outside 0 to k - 1 when ``classes`` is a count k. If ``classes`` is a list, a whole number that
    it leaves out gets -1.
    """
    array = jnp.asarray(as_numbers("labels and predictions", values))
    # Times 1.0, booleans can be rounded, and narrow integers compared with a count of any size.
    is_whole = jnp.round(1.0 * array) == array
    otherwise = jnp.where(jnp.isnan(array), np.nan, np.inf)
    if np.ndim(classes) == 0:
        is_valid = is_whole & (array >= 0) & (1.0 * array < classes)
        return jnp.where(is_valid, array, otherwise).astype(np.float32)
    matches = array[..., None] == as_numbers("classes", classes)
    codes = jnp.where(matches.any(-1), matches.argmax(-1), -1)
    return jnp.where(is_whole, codes, otherwise).astype(np.float32)
