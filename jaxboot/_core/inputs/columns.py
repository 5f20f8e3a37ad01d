"""The columns of pandas, polars and Arrow, as NumPy arrays that have lost nothing.

``np.asarray`` alone rounds integers beside a null, fills in the nulls of a dictionary column, and
turns a table's dates into numbers. So each library has a reader of its own, and nulls come out as
the mask of a masked array.

The libraries are optional, so their objects are recognised by their modules and attributes.
Attributes are looked up on the class, because pandas also offers every column's name as one.

Data, labels and options may all arrive in these forms. This is the one place that knows the
libraries' differences, so that the rest of the package can read, split and index any table alike.
"""

import datetime
import importlib
from typing import Any

import numpy as np

from jaxboot._core.types import Data


def _library_of(kind: type) -> str | None:
    """Return "pandas", "polars" or "pyarrow" if the class or a base comes from it, or else None.

    The functions here choose their way of reading by this, with no need to import any of the three.
    """
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("pandas", "polars", "pyarrow"):
            return package
    return None


def is_pandas(value: Data) -> bool:
    """Tell whether ``value`` is a pandas Series or DataFrame, and so has an index.

    Its rows and columns then carry labels, which callers check or match by.
    """
    return hasattr(type(value), "iloc")


def column_names(table: Data) -> tuple[str, ...] | None:
    """Return the names of a table's columns as strings, or None if it is no table.

    They label the entries of a result, and let inputs be matched by name.
    """
    for attribute in "column_names", "columns":  # Arrow's columns are its arrays
        if hasattr(type(table), attribute):
            return tuple(map(str, getattr(table, attribute)))
    return None


def series_name(column: Data) -> str | None:
    """Return a column's name if it has one that is text and not empty, or else None.

    Printed tables and messages call the column by it.
    """
    name = column.name if hasattr(type(column), "name") else None
    return name if name and isinstance(name, str) else None


def columns_of(table: Data) -> list[Data] | None:
    """Return the columns of a table that must be read one at a time, or else None.

    A pandas frame of plain NumPy numbers gives None, since it can be converted whole. Whatever
    turns a table into numbers asks this first, since a conversion of the whole would force columns
    of different types into one.
    """
    kind = type(table)
    library = _library_of(kind)
    if library is None or not hasattr(kind, "columns"):
        return None
    if library == "pyarrow":
        return table.columns
    if library == "polars":
        if hasattr(kind, "collect"):
            raise TypeError("A LazyFrame holds no rows yet. Call collect() on it.")
        return table.get_columns()
    plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in set(table.dtypes))
    return None if plain else [column for _, column in table.items()]


def read_column(column: Data) -> np.ndarray:
    """Return any column or array as NumPy's, in its own type. With nulls, it is a masked array."""
    library = _library_of(type(column))
    if library == "pandas" and hasattr(type(column), "dtype"):
        return _from_pandas(column)
    if library == "polars" and hasattr(type(column), "dtype"):
        return _from_polars(column)
    if library == "pyarrow" and hasattr(type(column), "drop_null"):
        return _from_arrow(column)
    return column if np.ma.isMaskedArray(column) else np.asarray(column)


def _with_gaps(present: Data, missing: Data) -> np.ndarray:
    """Lay the ``present`` entries into the rows that are not ``missing``, and mask the others.

    Converting only the present entries keeps their type, where a NaN would make floats of integers.
    """
    present = np.asarray(present)
    missing = np.asarray(missing)
    if not missing.any():
        return present
    whole = np.ma.masked_all((len(missing), *present.shape[1:]), present.dtype)
    whole[~missing] = present
    return whole


def _from_pandas(column: Data) -> np.ndarray:
    """Read a pandas column, whether NumPy, Arrow or one of pandas' nullable types holds it."""
    if isinstance(column.dtype, np.dtype):
        return np.asarray(column)
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _from_arrow(_unwrapped(column))
    return _with_gaps(column.dropna(), column.isna())


def _from_polars(column: Data) -> np.ndarray:
    """Read a polars column. Times of day become durations since midnight."""
    present = column.drop_nulls()
    kind = str(column.dtype)
    # NumPy has no 128-bit integers, and polars would make one number of a struct's dates.
    if kind.startswith(("Int128", "UInt128", "Struct")):
        present = np.fromiter(present.to_list(), object)
    elif kind == "Time":
        present = np.asarray(present.to_physical()).astype("m8[ns]")
    return _with_gaps(present, column.is_null())


def _from_arrow(column: Data) -> np.ndarray:
    """Read an Arrow column, after decoding any run-end or dictionary encoding."""
    arrow = importlib.import_module("pyarrow")
    column = _without_views(column)
    if arrow.types.is_run_end_encoded(column.type):
        column = importlib.import_module("pyarrow.compute").run_end_decode(column)
    if arrow.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if arrow.types.is_time64(column.type):  # Python's times would lose the nanoseconds
        column = column.cast(arrow.int64()).cast(arrow.duration(column.type.unit))
    if not column.null_count:
        return np.asarray(column)
    return _with_gaps(column.drop_null(), column.is_null())


def _without_views(column: Data) -> Data:
    """Cast an Arrow column of string views or binary views to ordinary strings or bytes.

    Arrow can neither filter nor index those view types, so nulls could not be dropped from them,
    nor rows drawn. A dictionary's values are cast likewise. Any other column is returned as it is.
    """
    arrow = importlib.import_module("pyarrow")
    kind = column.type
    plain = {arrow.string_view(): arrow.large_string(), arrow.binary_view(): arrow.large_binary()}
    if arrow.types.is_dictionary(kind) and kind.value_type in plain:
        return column.cast(arrow.dictionary(kind.index_type, plain[kind.value_type], kind.ordered))
    return column.cast(plain[kind]) if kind in plain else column


def _unwrapped(column: Data) -> Data:
    """Return the Arrow array behind a pandas column that has one, and any other column as it is.

    Its categories and time zone can then be read as those of any Arrow column are.
    """
    if _library_of(type(column)) == "pandas" and hasattr(column.dtype, "pyarrow_dtype"):
        return importlib.import_module("pyarrow").array(column)
    return column


def category_ranks(column: Data) -> np.ndarray | None:
    """Return each row's place among the categories, if the column declares an order for them.

    Otherwise it is None. A result that is split by this column lists its groups in this order, such
    as low, medium and high, and not alphabetically.
    """
    column = _unwrapped(column)
    library = _library_of(type(column))
    if library == "pandas" and getattr(column.dtype, "ordered", False):
        return np.asarray((column.array if hasattr(column, "array") else column).codes)
    if library == "polars" and type(column.dtype).__name__ == "Enum":
        return read_column(column.to_physical())
    if library == "pyarrow" and getattr(column.type, "ordered", False):
        column = _without_views(column)
        whole = column.combine_chunks() if hasattr(column, "chunks") else column
        return read_column(whole.indices)
    return None


def clock_labels(column: Data, rows: np.ndarray) -> list[Any] | None:
    """Return some ``rows`` of a column of times or zoned dates, as its own library shows them.

    They label the groups of a result that is split by this column, since NumPy holds the former as
    durations and the latter in UTC. Any other column gives None.
    """
    column = _unwrapped(column)
    library = _library_of(type(column))
    if library == "polars":
        is_clock = str(column.dtype) == "Time" or getattr(column.dtype, "time_zone", None)
        if is_clock:
            return [_unambiguous(moment) for moment in column[rows].to_list()]
    if library == "pyarrow":
        kind = getattr(column.type, "value_type", column.type)
        if str(kind).startswith("time64") or getattr(kind, "tz", None):
            return [_unambiguous(column[row].as_py()) for row in rows]
    return None


def _unambiguous(moment: Any) -> Any:
    """Give a fixed UTC offset to a moment in the hour that repeats when summer time ends.

    Within one time zone Python takes the two passes through that hour as equal, which would merge
    their labels. Any other moment is returned as it is.
    """
    if moment.tzinfo is None:
        return moment
    other_pass = moment.replace(fold=1 - moment.fold)
    if other_pass.utcoffset() == moment.utcoffset():
        return moment
    return moment.astimezone(datetime.timezone(moment.utcoffset()))


def is_table(value: Data) -> bool:
    """Tell whether ``value`` is a data frame or a column of pandas, polars or Arrow.

    Such a value cannot enter JAX as it is, but a function that runs in Python may be given it
    unconverted.
    """
    return _library_of(type(value)) is not None


def take_rows(table: Data, rows: np.ndarray) -> Data:
    """Return some rows as the same kind of object. pandas' are numbered afresh, as rows repeat.

    A statistic that runs in Python gets each resample by this, as the kind of table that it was
    written for.
    """
    if is_pandas(table):
        return table.take(rows).reset_index(drop=True)
    if _library_of(type(table)) != "pyarrow":
        return table[rows]
    if not hasattr(type(table), "columns"):
        return _without_views(table).take(rows)
    columns = [take_rows(column, rows) for column in table.columns]
    return type(table).from_arrays(columns, table.column_names, metadata=table.schema.metadata)


def split_columns(table: Data) -> list[Data]:
    """Return the columns of a data frame or a 2-D array. Anything else is one column.

    Each keeps its own type, which one array could not do for a mix of text and numbers. Callers
    need that to group by several columns, to pick columns by name, and to find a column of cluster
    ids.
    """
    if is_pandas(table) and table.ndim == 2:
        return [column for _, column in table.items()]
    if isinstance(table, np.ndarray) and table.ndim == 2:
        return list(table.T)
    return columns_of(table) or [table]


def replace_column(table: Data, place: int, column: Data) -> Data:
    """Return ``table`` with ``column`` at ``place`` among the columns of ``split_columns``.

    A NumPy array or a pandas frame is changed in place. A lone column is simply replaced. A cluster
    that is drawn twice must look like two to a statistic that groups by its id, so a resample's
    column of ids is replaced by this.
    """
    if isinstance(table, np.ndarray) and table.ndim == 2:
        table[:, place] = column
        return table
    if not hasattr(type(table), "columns"):
        return column
    if is_pandas(table):
        table.isetitem(place, column)
        return table
    if _library_of(type(table)) == "polars":
        return table.with_columns(column)  # which finds its place by its name
    return table.set_column(place, table.field(place), column)
