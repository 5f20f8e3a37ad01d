"""Labels of any kind, such as those of clusters, strata or groups, as numbers.

``numbered`` numbers the labels of one data set from 0, so that a resample can index its clusters or
strata. ``id_codes`` gives each id a 64-bit number that is the same in every chunk of a stream, to
seed its random weights. Both refuse labels that would split or merge units by accident: missing
ones, floats too large to be exact, and a mix of numbers and numerals, such as 7 and "7".
Throughout, ``name`` is what an error message calls the labels.

A unit is what is resampled as one, such as all the rows of a cluster. A stream is data that arrives
in chunks, perhaps on several machines, which are its shards.
"""

import hashlib
import numbers
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np

from jaxboot._core.inputs.arrays import is_missing
from jaxboot._core.inputs.columns import read_column
from jaxboot._core.types import AnyArray, Count, Data, Flag, is_traced, namespace

_NUMERAL = re.compile(r"\s*[-+]?\d+(\.0*)?\s*")  # a whole number written as text
# Integers serve as their own codes if their range is at most this many times their count.
_WIDEST_RANGE_A_VALUE = 4


class Numbering(NamedTuple):
    """Labels as 0, 1, 2, ... in order of first appearance."""

    of_row: AnyArray  # the number of each row's label
    # The row in which each label first appears. How many labels a trace holds is not known, so
    # there this is padded to an entry a row.
    first_rows: AnyArray
    count: Count  # of distinct labels
    # False if a traced label is NaN, or so large that rounding merges it. A trace cannot raise, so
    # the bootstrap then gives NaN.
    valid: Flag = True


def read_labels(name: str, labels: Data, size: int) -> AnyArray:
    """Return a column of ``size`` labels as an array, in their own type.

    Missing ones stay, as a masked entry or NaN, since their rows may yet be omitted. This is the
    first reading of an option such as ``clusters`` or ``strata``, before they are numbered.
    """
    if is_traced(labels):
        array: AnyArray = jnp.asarray(labels)
    elif isinstance(labels, list | tuple):
        # NumPy would round a list's huge integers to floats, and turn its NaN into a string.
        array = np.asarray(labels, object)
    else:
        array = read_column(labels)
    check_entry_a_row(name, array, size)
    return array


def _whole_labels(name: str, labels: np.ndarray) -> np.ndarray:
    """Return the labels as a plain array, or refuse them if any is masked or may be rounded."""
    if np.ma.is_masked(labels):
        raise _missing_label(name, np.ma.getmaskarray(labels))
    labels = np.asarray(labels)
    check_exact(name, labels)
    return labels


def check_exact(name: str, labels: np.ndarray) -> None:
    """Refuse float labels past the last whole number that their type tells from its neighbour.

    Two different ids may have been rounded to one such float, and would silently become one unit.
    """
    if labels.dtype == object:
        for kind in set(map(type, labels.flat)):
            if issubclass(kind, float | np.floating):
                check_exact(name, np.array([x for x in labels.flat if type(x) is kind], kind))
    elif labels.dtype.kind == "f" and not _are_exact(labels[~np.isnan(labels)]):
        raise ValueError(
            f"{name} holds {labels.dtype} labels so large that rounding may have merged some. "
            "Read them as integers or strings."
        )


def spellings_of(labels: Collection[Any]) -> frozenset[str]:
    """Return the ways in which these distinct labels write numbers.

    The set holds ``"number"`` if any is a number, and ``"numeral"`` if any is one written as text.
    A stream keeps this set, so that ``check_one_spelling`` can also catch a mix between its chunks.
    """
    found = set()
    if any(issubclass(kind, numbers.Number) for kind in set(map(type, labels))):
        found.add("number")
    texts = (x.decode("latin-1") if isinstance(x, bytes) else x for x in labels)
    if any(isinstance(text, str) and _NUMERAL.fullmatch(text) for text in texts):
        found.add("numeral")
    return frozenset(found)


def check_one_spelling(name: str, spellings: Collection[str]) -> None:
    """Refuse labels that include both numbers and numerals, such as 7 and "7".

    ``spellings`` is the set that ``spellings_of`` found in them. A reader of CSV files guesses
    types a chunk at a time, and so may give one id in both ways.
    """
    if len(spellings) > 1:
        raise ValueError(
            f"{name} holds both numbers and numbers written as text, such as 7 and '7', which "
            "would count as two units. Read them all as integers, or all as strings."
        )


def _missing_label(name: str, missing: np.ndarray) -> ValueError:
    """Return the error for labels with gaps, with a count of the rows that are ``missing``."""
    return ValueError(
        f"{name} has a missing label in {missing.sum():,} of {missing.size:,} rows. Drop those "
        "rows, or give them a label such as 'unknown'."
    )


def _are_exact(labels: AnyArray) -> AnyArray:
    """Tell whether all float labels lie in the range where their type holds every whole number.

    Beyond it, neighbouring ids round to one value. A NaN also gives false.
    """
    limit = 2.0 ** (jnp.finfo(labels.dtype).nmant + 1)
    return (namespace(labels).abs(labels) < limit).all()


def check_entry_a_row(name: str, column: AnyArray, size: int) -> None:
    """Refuse a column unless its shape is ``(size,)``.

    ``size`` is the number of rows of the data. Labels, weights and masks must each match those one
    to one, and might otherwise be broadcast in silence.
    """
    if column.shape != (size,):
        raise ValueError(
            f"{name} needs an entry for each of the {size:,} rows, not shape {column.shape}."
        )


def numbered(name: str, labels: AnyArray) -> Numbering:
    """Number the labels from 0 in order of first appearance, in NumPy or inside a trace.

    That order does not depend on how the labels are spelled, so renaming the clusters changes no
    resample.
    """
    if is_traced(labels):
        return _numbered_in_a_trace(labels)
    values = _sortable_labels(name, cast(np.ndarray, labels))
    codes, num_codes = _dense_codes(values)
    num_rows = len(codes)
    first_row_of_code = np.full(num_codes, num_rows)  # an unused code keeps this value
    np.minimum.at(first_row_of_code, codes, np.arange(num_rows))
    first_rows = np.sort(first_row_of_code[first_row_of_code < num_rows])
    number_of_code = np.empty(num_codes, np.int32)
    number_of_code[codes[first_rows]] = np.arange(len(first_rows))
    return Numbering(number_of_code[codes], first_rows, len(first_rows))


def _numbered_in_a_trace(labels: AnyArray) -> Numbering:
    """Number traced labels from 0 in order of first appearance, with arrays of fixed shapes.

    A label's number is the count of first appearances before its own. Its rank is its place among
    the sorted distinct labels.
    """
    size = len(labels)
    _, first_row_of_rank, ranks = jnp.unique(
        labels, return_index=True, return_inverse=True, size=size
    )
    is_first = first_row_of_rank[ranks] == jnp.arange(size)
    latest_number = jnp.cumsum(is_first, dtype=jnp.int32) - 1
    of_row = latest_number[first_row_of_rank[ranks]]
    first_rows = jnp.nonzero(is_first, size=size)[0]
    valid: Flag = True
    if jnp.issubdtype(labels.dtype, jnp.floating):
        valid = _are_exact(labels)
    return Numbering(of_row, first_rows, is_first.sum(), valid)


def _sortable_labels(name: str, labels: np.ndarray) -> np.ndarray:
    """Refuse missing or ambiguous labels, and replace Python objects by integers that sort."""
    labels = _whole_labels(name, labels)
    if labels.dtype != object:
        missing = labels != labels
        if missing.any():
            raise _missing_label(name, missing)
        return labels
    distinct, places = distinct_objects(labels)
    missing = np.array([is_missing(label) for label in distinct])[places]
    if missing.any():
        raise _missing_label(name, missing)
    check_one_spelling(name, spellings_of(distinct))
    return places


def distinct_objects(labels: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Return the distinct objects in order of first appearance, and each row's place among them.

    It stands in for ``np.unique``, which must sort, and so fails on mixed types or None.
    """
    seen: dict[Any, int] = {}
    places = np.array([seen.setdefault(label, len(seen)) for label in labels], int)
    return list(seen), places


def _dense_codes(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Return a small integer code for each value, in the values' order, and a bound on the codes.

    Equal values get one code. Whole numbers that lie close together need no sort: their code is
    their distance from the least, so some codes may be unused. ``numbered`` uses the codes to index
    an array, in which it finds each label's first row.
    """
    if values.dtype.kind in "biu" and len(values):
        least = values.min()
        span = int(values.max()) - int(least) + 1
        if span <= _WIDEST_RANGE_A_VALUE * len(values):
            return np.subtract(values, least, dtype=np.intp, casting="unsafe"), span
    distinct, codes = np.unique(values, return_inverse=True)
    return codes, len(distinct)


def id_codes(labels: np.ndarray) -> tuple[np.ndarray, frozenset[str]]:
    """Return a 64-bit code for each row's id, and the set of ways in which the ids write numbers.

    A code depends on the id alone. So codes agree between chunks and shards, and all the rows of
    one id get the same weight in a resample, wherever they arrive. The set is from
    ``spellings_of``.
    """
    labels = _whole_labels("ids", labels)
    if labels.dtype.kind in "iu":
        return labels.astype(np.uint64), spellings_of(labels[:1])
    entries = labels.tolist()
    codes = {label: _code(label) for label in set(entries)}
    return np.array([codes[label] for label in entries], np.uint64), spellings_of(codes)


def _code(label: Any) -> int:
    """Return an id's 64-bit number: a hash of text, or a whole number's own value modulo 2**64.

    So 7, 7.0 and ``Decimal(7)`` are one id. Any other kind of id is refused.
    """
    if isinstance(label, str | bytes):
        text = label.encode() if isinstance(label, str) else label
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
    if isinstance(label, Decimal) and label == label.to_integral_value():
        label = int(label)
    fits_64_bits = isinstance(label, numbers.Integral) and -(2**63) <= int(label) < 2**64
    is_exact_float = isinstance(label, float) and label.is_integer() and abs(label) < 2**53
    if fits_64_bits or is_exact_float:
        return int(label) % 2**64
    problem = "a missing entry" if is_missing(label) else repr(label)
    raise ValueError(f"ids must hold 64-bit integers or strings, but holds {problem}.")
