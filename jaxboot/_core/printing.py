"""How results are reported: intervals, tables and warnings.

Users' labels may hold any text. So each is passed through ``printable`` before it is shown, and is
escaped again in HTML.
"""

import html
import importlib
import math
import os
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
_MAX_LABELS_NAMED = 4  # in a message
_LEAST_DIGITS = 4
_MOST_DIGITS = 17  # which tell any two float64 values apart
# A row's standard error is that of its estimate, such as an effect. It says nothing of how many
# digits are needed by the two arms' own values, or by a probability.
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
    """Count the cells that a terminal gives the text: two for an ideograph, none for an accent.

    A table aligns its labels by this, since ``len`` would misalign those in other scripts.
    """
    width = 0
    for character in text:
        if unicodedata.category(character) in ("Mn", "Me", "Cf"):  # combining marks and formats
            continue
        is_wide = unicodedata.east_asian_width(character) in ("W", "F")
        width += 2 if is_wide else 1
    return width


def warn(message: str, category: type[Warning] = ReliabilityWarning) -> None:
    """Warn at the line of the user's code that led here.

    The calls inside the package vary in depth, so its frames are counted to find that line.
    """
    package = str(Path(__file__).parents[1]) + os.sep
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), category, stacklevel=level)


def read_only(array: AnyArray) -> AnyArray:
    """Return a view of a NumPy array that cannot be written to, or a JAX array as it is.

    A result's own arrays are shown through this, since later intervals are made from them.
    """
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def require_one(method: str, is_one: bool) -> None:
    """Refuse a call of the named ``method`` on a result that is traced, or a batch from ``vmap``.

    The caller passes ``is_one`` as true if it is neither. Methods that print or judge a result,
    such as ``summary``, need its actual values and call this first.
    """
    if not is_one:
        raise TypeError(
            f"{method} needs one concrete result. Call it outside jit, and take one of a batch "
            "with jax.tree.map(lambda leaf: leaf[i], result)."
        )


def list_labels(labels: Sequence[str], chosen: Flag | Sequence[bool]) -> str:
    """List the first few labels for which ``chosen`` is true, and count the rest, for a message.

    A warning names the columns or groups that it concerns by this, and stays short if there are
    thousands.
    """
    hits = [label for label, hit in zip(labels, np.asarray(chosen), strict=True) if hit]
    named = printable(", ".join(hits[:_MAX_LABELS_NAMED]))
    num_others = len(hits) - _MAX_LABELS_NAMED
    return f"{named} and {num_others} more" if num_others > 0 else named


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which of jaxboot's extras installs it.

    Plots and exports call this when they are used, so that the rest works without those libraries.
    """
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
    resolution: AnyArray | None = None  # each row's standard error, say, which sets its digits
    index: Sequence[tuple[Any, ...]] = ()  # the parts of each label, if it has several
    index_names: Sequence[str | None] = ()

    def __getitem__(self, column: str) -> np.ndarray:
        """Return the column of this name, with an entry for each label."""
        return self.columns[column]

    def to_pandas(self) -> Any:
        """The table as a DataFrame. Groups are levels of its index."""
        pandas = import_extra("pandas", "pandas")
        index = list(self.labels)
        if self.index:
            levels = pandas.MultiIndex.from_tuples(self.index, names=self.index_names)
            index = levels if levels.nlevels > 1 else levels.get_level_values(0)
        return pandas.DataFrame(self.columns, index=index)

    @property
    def _is_single_and_concrete(self) -> bool:
        """Whether it can be printed: it is neither traced nor a batch of tables from ``vmap``."""
        return not is_traced(self) and all(np.ndim(x) == 1 for x in self.columns.values())

    def __repr__(self) -> str:
        """Show the table as text, or only its title if it has no single set of values to show."""
        return (
            self._as_text()
            if self._is_single_and_concrete
            else f"<{printable(self.title)}; traced or batched>"
        )

    def _repr_html_(self) -> str | None:
        """Return the table as HTML for a notebook, with no label taken for markup or a formula."""
        if not self._is_single_and_concrete:
            return None

        def tagged(tag: str, text: str) -> str:
            # MathJax looks for a pair of dollar signs within one element.
            escaped = html.escape(text).replace("$", "<span>$</span>")
            return f"<{tag}>{escaped}</{tag}>"

        header, *rows = self._cells()
        head = "".join(tagged("th", name) for name in header)
        body = ""
        for label, *cells in rows:
            numbers = "".join(tagged("td", cell) for cell in cells)
            body += f"<tr>{tagged('th', label)}{numbers}</tr>"
        title = tagged("p", printable(self.title))
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        footer = "".join(tagged("p", line) for line in self._footer())
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{table}{footer}</div>'

    def _cells(self) -> list[list[str]]:
        """Return the header and the rows that are shown, each of which starts with its label.

        The text and the HTML forms are both made of these strings.
        """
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
        """Return the lines under the table: a count of any rows not shown, and the notes."""
        num_hidden = len(self.labels) - _MAX_ROWS_SHOWN
        hidden = [f"... and {num_hidden:,} more rows"] if num_hidden > 0 else []
        return [*hidden, *map(printable, self.notes)]

    def _as_text(self) -> str:
        """Return the table as plain text, with labels aligned left and numbers right."""
        rows = self._cells()
        label_width, *widths = (max(map(_width, column)) for column in zip(*rows, strict=True))
        lines = [printable(self.title)]
        for label, *cells in rows:
            padded_label = label + " " * (label_width - _width(label))
            padded_cells = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
            lines.append("  ".join([padded_label, *padded_cells]))
        return "\n".join(lines + self._footer())


def _flatten_summary(table: Summary) -> tuple[PyTree, PyTree]:
    """Split a table into its arrays, which are the pytree's children, and its static text.

    As a pytree, a table can be returned from ``jit`` or ``vmap``.
    """
    arrays = tuple(table.columns.values()), table.resolution
    texts = (
        table.title,
        tuple(table.labels),
        tuple(table.columns),
        tuple(table.notes),
        tuple(table.index),
        tuple(table.index_names),
    )
    return arrays, texts


def _unflatten_summary(texts: PyTree, arrays: PyTree) -> Summary:
    """Rebuild a table for JAX, from the two parts that ``_flatten_summary`` made."""
    title, labels, column_names, notes, index, index_names = texts
    values, resolution = arrays
    columns = dict(zip(column_names, values, strict=True))
    return Summary(title, list(labels), columns, list(notes), resolution, index, index_names)


jax.tree_util.register_pytree_node(Summary, _flatten_summary, _unflatten_summary)


def _format(value: Any, resolution: float) -> str:
    """Write a number with enough significant digits to show a difference of ``resolution``.

    It gets at least four, and two digits of the resolution itself, which is NaN if unknown. A
    number below a billion keeps all its whole digits, so that it needs no exponent. In a table the
    resolution is typically the row's standard error. Without those digits, the ends of a narrow
    interval around a large estimate would print alike.
    """
    if isinstance(value, np.integer):
        return f"{value:,}"
    size = abs(value)
    digits = len(f"{size:.0f}") if 1e4 <= size < 1e9 else _LEAST_DIGITS
    if 0 < resolution < size < math.inf:
        digits_to_resolve = 2 + math.ceil(math.log10(size / resolution))
        digits = min(max(digits, digits_to_resolve), _MOST_DIGITS)
    return f"{value:.{digits}g}"
