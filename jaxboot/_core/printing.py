"""How results are reported: intervals, tables and warnings."""

import html
import importlib
import math
import re
import sys
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboot._core.types import AnyArray, Flag, PyTree, is_traced

_MAX_ROWS_SHOWN = 60
# A row's standard error says nothing of how many digits these columns need.
_IN_OTHER_UNITS = "control", "treatment", "p_value", "probability_higher"
# What breaks a line, moves the cursor, turns the direction of what follows, or cannot be encoded.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class ReliabilityWarning(UserWarning):
    """A result was computed, but the message gives a reason to doubt it."""


class Interval(NamedTuple):
    """The two ends, each shaped as the statistic."""

    low: PyTree
    high: PyTree


def printable(value: object) -> str:
    """Return a user's label as one line of text, with its control characters written as escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(value))


def _width(text: str) -> int:
    """Count the cells that a terminal gives the text: two for an ideograph, none for an accent."""
    letters = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in letters)


def warn(message: str, category: type[Warning] = ReliabilityWarning) -> None:
    """Warn at the line of the user's code that led here."""
    package, level = str(Path(__file__).parents[1]), 1
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), category, stacklevel=level)


def read_only(array: AnyArray) -> AnyArray:
    """A result's own arrays are shown through this, since later intervals are made from them."""
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def require_one(method: str, is_one: bool) -> None:
    if not is_one:
        raise TypeError(
            f"{method} needs one concrete result. Call it outside jit, and take one of a batch "
            "with jax.tree.map(lambda leaf: leaf[i], result)."
        )


def some_of(labels: Sequence[str], chosen: Flag | Sequence[bool]) -> str:
    """The first few of the chosen labels, for a message."""
    hits = [label for label, hit in zip(labels, np.asarray(chosen), strict=True) if hit]
    return printable(", ".join(hits[:4])) + (f" and {len(hits) - 4} more" if len(hits) > 4 else "")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}, from jaxboot's '{extra}' extra: run "
            f"pip install '.[{extra}]' in a clone of jaxboot."
        ) from error


@dataclass(frozen=True, repr=False)
class Summary:
    """A table that prints itself. Index it by a column's name, or call ``to_pandas``.

    It is a pytree of its columns.

    >>> jb.bootstrap(0, [1.0, 2.0, 6.0]).summary()["estimate"]
    array([3.])
    """

    title: str
    labels: Sequence[str]
    columns: Mapping[str, Any]
    notes: Sequence[str] = ()
    resolution: AnyArray | None = None  # the size of difference that matters in each row
    index: Sequence[tuple[Any, ...]] = ()  # the parts of each label, if it has several
    index_names: Sequence[str | None] = ()

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]

    def to_pandas(self) -> Any:
        """The table as a DataFrame. Groups are levels of its index."""
        pandas, index = import_extra("pandas", "pandas"), list(self.labels)
        if self.index:
            levels = pandas.MultiIndex.from_tuples(self.index, names=self.index_names)
            index = levels if levels.nlevels > 1 else levels.get_level_values(0)
        return pandas.DataFrame(self.columns, index=index)

    @property
    def _is_one(self) -> bool:
        return not is_traced(self) and all(np.ndim(x) == 1 for x in self.columns.values())

    def __repr__(self) -> str:
        return self._as_text() if self._is_one else f"<{printable(self.title)}; traced or batched>"

    def _repr_html_(self) -> str | None:
        """A notebook shows this table, in which users' labels are neither markup nor formulas."""
        if not self._is_one:
            return None

        def tagged(tag: str, text: str) -> str:
            return f"<{tag}>{html.escape(text).replace('$', '<span>$</span>')}</{tag}>"

        header, *rows = self._cells()
        head = "".join(tagged("th", name) for name in header)
        body = "".join(
            f"<tr>{tagged('th', label)}{''.join(tagged('td', cell) for cell in cells)}</tr>"
            for label, *cells in rows
        )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{tagged("p", printable(self.title))}'
            f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
            f"{''.join(tagged('p', line) for line in self._footer())}</div>"
        )

    def _cells(self) -> list[list[str]]:
        """Return the header and the rows that are shown, each of which starts with its label."""
        columns, resolutions = jax.device_get((list(self.columns.values()), self.resolution))
        rows = [["", *map(printable, self.columns)]]
        for i, label in enumerate(self.labels[:_MAX_ROWS_SHOWN]):
            resolution = math.nan if resolutions is None else float(resolutions[i])
            cells = (
                _format(column[i], math.nan if name in _IN_OTHER_UNITS else resolution)
                for name, column in zip(self.columns, columns, strict=True)
            )
            rows.append([printable(label), *cells])
        return rows

    def _footer(self) -> list[str]:
        num_hidden = len(self.labels) - _MAX_ROWS_SHOWN
        hidden = [f"... and {num_hidden:,} more rows"] if num_hidden > 0 else []
        return [*hidden, *map(printable, self.notes)]

    def _as_text(self) -> str:
        rows = self._cells()
        first, *widths = (max(map(_width, column)) for column in zip(*rows, strict=True))
        lines = [
            "  ".join([label + " " * (first - _width(label)), *map(str.rjust, cells, widths)])
            for label, *cells in rows
        ]
        return "\n".join([printable(self.title), *lines, *self._footer()])


def _flatten_summary(table: Summary) -> tuple[PyTree, PyTree]:
    texts = table.labels, table.columns, table.notes, table.index, table.index_names
    return (tuple(table.columns.values()), table.resolution), (table.title, *map(tuple, texts))


def _unflatten_summary(texts: PyTree, arrays: PyTree) -> Summary:
    (title, labels, names, notes, *index), (columns, resolution) = texts, arrays
    table = dict(zip(names, columns, strict=True))
    return Summary(title, list(labels), table, list(notes), resolution, *index)


jax.tree_util.register_pytree_node(Summary, _flatten_summary, _unflatten_summary)


def _format(value: Any, resolution: float) -> str:
    if isinstance(value, np.integer):
        return f"{value:,}"
    digits = 4 if not 1e4 <= abs(value) < 1e9 else len(f"{abs(value):.0f}")
    if 0 < resolution < abs(value) < math.inf:
        digits = min(max(digits, 2 + math.ceil(math.log10(abs(value) / resolution))), 17)
    return f"{value:.{digits}g}"
