"""Labels of any kind, as the numbers that a scheme or a hash can use."""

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

_NUMERAL = re.compile(r"\s*[-+]?\d+(\.0*)?\s*")


class Numbering(NamedTuple):
    """Labels as 0, 1, 2, ... in order of first appearance."""

    of_row: AnyArray
    # How many labels a trace holds is not known, so there this is padded to an entry a row.
    first_rows: AnyArray
    count: Count
    valid: Flag = True  # false if a traced label is NaN, or so large that rounding merges it


def read_labels(name: str, labels: Data, size: int) -> AnyArray:
    """Missing ones stay, as a masked entry or NaN, since their rows may yet be omitted."""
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
    if np.ma.is_masked(labels):
        raise _missing_label(name, np.ma.getmaskarray(labels))
    labels = np.asarray(labels)
    check_exact(name, labels)
    return labels


def check_exact(name: str, labels: np.ndarray) -> None:
    """Refuse float labels past the last whole number that their type tells from its neighbour."""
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
    """Tell whether any of these distinct labels is a ``"number"``, and any a ``"numeral"``."""
    found = set()
    if any(issubclass(kind, numbers.Number) for kind in set(map(type, labels))):
        found.add("number")
    texts = (x.decode("latin-1") if isinstance(x, bytes) else x for x in labels)
    if any(isinstance(text, str) and _NUMERAL.fullmatch(text) for text in texts):
        found.add("numeral")
    return frozenset(found)


def check_one_spelling(name: str, spellings: Collection[str]) -> None:
    """A reader of CSV files guesses types a chunk at a time, and so gives one id in both ways."""
    if len(spellings) > 1:
        raise ValueError(
            f"{name} holds both numbers and numbers written as text, such as 7 and '7', which "
            "would count as two units. Read them all as integers, or all as strings."
        )


def _missing_label(name: str, missing: np.ndarray) -> ValueError:
    return ValueError(
        f"{name} has a missing label in {missing.sum():,} of {missing.size:,} rows. Drop those "
        "rows, or give them a label such as 'unknown'."
    )


def _are_exact(labels: AnyArray) -> AnyArray:
    return (namespace(labels).abs(labels) < 2.0 ** (jnp.finfo(labels.dtype).nmant + 1)).all()


def check_entry_a_row(name: str, column: AnyArray, size: int) -> None:
    if column.shape != (size,):
        raise ValueError(
            f"{name} needs an entry for each of the {size:,} rows, not shape {column.shape}."
        )


def numbered(name: str, labels: AnyArray) -> Numbering:
    if is_traced(labels):
        size = len(labels)
        _, firsts, ranks = jnp.unique(labels, return_index=True, return_inverse=True, size=size)
        is_first = firsts[ranks] == jnp.arange(size)
        of_row = (jnp.cumsum(is_first, dtype=jnp.int32) - 1)[firsts[ranks]]
        first_rows = jnp.nonzero(is_first, size=size)[0]
        valid: Flag = True
        if jnp.issubdtype(labels.dtype, jnp.floating):
            valid = _are_exact(labels)
        return Numbering(of_row, first_rows, is_first.sum(), valid)
    labels = _whole_labels(name, cast(np.ndarray, labels))
    if labels.dtype == object:
        seen: dict[Any, int] = {}
        labels = np.array([seen.setdefault(label, len(seen)) for label in labels])
        missing = np.array([*map(is_missing, seen)])[labels]
        check_one_spelling(name, () if missing.any() else spellings_of(seen))
    else:
        missing = labels != labels
    if missing.any():
        raise _missing_label(name, missing)
    codes, num_codes = dense_codes(np.asarray(labels))
    first_of_code = np.full(num_codes, len(codes))
    np.minimum.at(first_of_code, codes, np.arange(len(codes)))
    in_order = np.sort(first_of_code[first_of_code < len(codes)])
    number_of_code = np.empty(num_codes, np.int32)
    number_of_code[codes[in_order]] = np.arange(len(in_order))
    return Numbering(number_of_code[codes], in_order, len(in_order))


def dense_codes(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Give equal values one code, in their order, and a bound on the codes. Some may be unused.

    Whole numbers that lie close together need no sort.
    """
    if values.dtype.kind in "biu" and len(values):
        least = values.min()
        span = int(values.max()) - int(least) + 1
        if span <= 4 * len(values):
            return np.subtract(values, least, dtype=np.intp, casting="unsafe"), span
    distinct, codes = np.unique(values, return_inverse=True)
    return codes, len(distinct)


def id_codes(labels: np.ndarray) -> tuple[np.ndarray, frozenset[str]]:
    """Return 64-bit numbers that depend on the id alone, and ``spellings_of`` the ids.

    The numbers agree between chunks and shards.
    """
    labels = _whole_labels("ids", labels)
    if labels.dtype.kind in "iu":
        return labels.astype(np.uint64), spellings_of(labels[:1])
    entries = labels.tolist()
    codes = {label: _code(label) for label in set(entries)}
    return np.array([codes[label] for label in entries], np.uint64), spellings_of(codes)


def _code(label: Any) -> int:
    if isinstance(label, str | bytes):
        text = label.encode() if isinstance(label, str) else label
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
    if isinstance(label, Decimal) and label == label.to_integral_value():
        label = int(label)
    exact = isinstance(label, numbers.Integral) and -(2**63) <= int(label) < 2**64
    if exact or (isinstance(label, float) and label.is_integer() and abs(label) < 2**53):
        return int(label) % 2**64
    problem = "a missing entry" if is_missing(label) else repr(label)
    raise ValueError(f"ids must hold 64-bit integers or strings, but holds {problem}.")
