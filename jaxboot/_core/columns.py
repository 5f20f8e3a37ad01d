"""The columns of pandas, polars and Arrow, as NumPy arrays that have lost nothing.

``np.asarray`` alone rounds integers beside a null, fills in the nulls of a dictionary column, and
turns a table's dates into numbers. Attributes are looked up on the class, because pandas also
offers every column's name as one.
"""

import importlib

import numpy as np

from jaxboot._core.types import Data


def _library_of(kind: type) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((name for name in packages if name in ("pandas", "polars", "pyarrow")), None)


def is_pandas(value: Data) -> bool:
    """Whether it is a Series or a DataFrame, and so has an index."""
    return hasattr(type(value), "iloc")


def column_names(table: Data) -> tuple[str, ...] | None:
    for attribute in "column_names", "columns":  # Arrow's columns are its arrays
        if hasattr(type(table), attribute):
            return tuple(map(str, getattr(table, attribute)))
    return None


def series_name(column: Data) -> str | None:
    name = column.name if hasattr(type(column), "name") else None
    return name if name and isinstance(name, str) else None


def columns_of(table: Data) -> list[Data] | None:
    """The columns of a table that must be read one at a time; otherwise None."""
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
    """Any array, in its own type. If it has nulls, this is a masked array."""
    library = _library_of(type(column))
    if library == "pandas" and hasattr(type(column), "dtype"):
        return _from_pandas(column)
    if library == "polars" and hasattr(type(column), "dtype"):
        return _from_polars(column)
    if library == "pyarrow" and hasattr(type(column), "drop_null"):
        return _from_arrow(column)
    return column if np.ma.isMaskedArray(column) else np.asarray(column)


def _with_gaps(present: Data, missing: Data) -> np.ndarray:
    present, missing = np.asarray(present), np.asarray(missing)
    if not missing.any():
        return present
    whole = np.ma.masked_all((len(missing), *present.shape[1:]), present.dtype)
    whole[~missing] = present
    return whole


def _from_pandas(column: Data) -> np.ndarray:
    if isinstance(column.dtype, np.dtype):
        return np.asarray(column)
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _from_arrow(importlib.import_module("pyarrow").array(column))
    return _with_gaps(column.dropna(), column.isna())


def _from_polars(column: Data) -> np.ndarray:
    present = column.drop_nulls()
    # NumPy has no 128-bit integers, and polars would make one number of a struct's dates.
    if str(column.dtype).startswith(("Int128", "UInt128", "Struct")):
        present = np.fromiter(present.to_list(), object)
    return _with_gaps(present, column.is_null())


def _from_arrow(column: Data) -> np.ndarray:
    arrow = importlib.import_module("pyarrow")
    if arrow.types.is_run_end_encoded(column.type):
        column = importlib.import_module("pyarrow.compute").run_end_decode(column)
    if arrow.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not column.null_count:
        return np.asarray(column)
    return _with_gaps(column.drop_null(), column.is_null())


def is_table(value: Data) -> bool:
    """Whether it is a data frame or a column of pandas, polars or Arrow."""
    return _library_of(type(value)) is not None


def take_rows(table: Data, rows: np.ndarray) -> Data:
    """As the same kind of object. A pandas one is numbered afresh, since rows repeat."""
    if is_pandas(table):
        return table.take(rows).reset_index(drop=True)
    return table.take(rows) if _library_of(type(table)) == "pyarrow" else table[rows]
