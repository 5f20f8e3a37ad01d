"""Check the data to resample, and turn it into the arguments of the statistic.

The data is one array or table, or a tuple or a dict of several, which are its parts. Each part has
a row for each observation. A metric is one column, for a statistic that treats its columns apart. A
gap is a missing value, and ``omits`` says that ``nan_policy`` is ``"omit"``. Padding is a row whose
frequency or sample weight is 0, and which may therefore hold anything.

Outside ``jit``, data is checked in NumPy, on the host. But if there is an accelerator, large arrays
are sent over to it and stay there, and are checked by one compiled program.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxboot._core.execution.mode import home_of
from jaxboot._core.execution.placement import (
    run_on_device,
    sent_over,
    stays_on_device,
)
from jaxboot._core.inputs.alignment import check_column_order, check_same_places
from jaxboot._core.inputs.arrays import as_numbers, is_missing
from jaxboot._core.inputs.columns import (
    column_names,
    columns_of,
    is_table,
    read_column,
    series_name,
)
from jaxboot._core.inputs.labels import check_entry_a_row
from jaxboot._core.types import (
    AnyArray,
    Data,
    Flag,
    Numbers,
    OptionalArray,
    PyTree,
    float_type,
    is_traced,
    namespace,
)

# Rows are numbered in 32 bits, and this stays a little short of that limit.
_MAX_ROWS = 2**31 - 2**20


class Source(NamedTuple):
    """What a result must know of the user's data, beyond the bare arrays that are resampled."""

    column_names: tuple[str, ...] | None
    home: Sharding | None  # where the user's JAX arrays lie, or None for host arrays
    dtype: np.dtype  # of results that go back there
    num_omitted: Numbers = 0  # rows, or those of each metric
    warnings: tuple[str, ...] = ()
    strata: OptionalArray = None  # the label of each row that was kept
    lacking: Flag = False  # for each metric, whether too few rows have it
    all_columns: tuple[str, ...] = ()  # the names in all the data's tables and Series, in turn


def merge_sources(control: Source, treatment: Source) -> Source:
    """Check that the two samples of a comparison have matching columns, and describe both.

    The comparison has one result, which needs one ``Source``. That keeps the column names if the
    two agree, and adds up their omissions and warnings. The result goes to the control's device, or
    to the treatment's if the control lies on the host.
    """
    names = control.column_names, treatment.column_names
    if names[0] and names[1] and names[0] != names[1] and len(names[0]) > 1:
        raise ValueError(
            f"control and treatment must have the same columns in one order, not {names}."
        )
    check_columns_agree("control and treatment", control.all_columns, treatment.all_columns)
    shapes = np.shape(control.num_omitted), np.shape(treatment.num_omitted)
    if shapes[0] != shapes[1]:
        raise ValueError(f"The metrics of control and of treatment differ in shape: {shapes}.")
    return (treatment if control.home is None else control)._replace(
        column_names=names[0] if names[0] == names[1] else None,
        num_omitted=control.num_omitted + treatment.num_omitted,
        warnings=control.warnings + treatment.warnings,
    )


def check_columns_agree(what: str, ours: Sequence[str], theirs: Sequence[str]) -> None:
    """Raise if two data sets have the same column names in different orders.

    They are the two samples of a comparison, or two chunks of data that is read in pieces. They are
    free to name their columns otherwise, and are then matched by position. But the same names in
    another order show that position would pair the wrong columns. ``what`` names the two for the
    message.
    """
    if sorted(ours) == sorted(theirs):
        check_same_places(what, ours, theirs)


def named_parts(data: Data, name: str) -> dict[str, Data]:
    """Return the parts of ``data``, each under the name that a message gives it.

    A tuple of plain numbers is one part. Every check of the data goes through these names, so that
    its error can say which part is at fault, as in ``data['x']``.
    """
    if isinstance(data, Mapping):
        return {f"{name}[{key!r}]": part for key, part in data.items()}
    if isinstance(data, tuple) and not all(np.isscalar(part) for part in data):
        return {f"{name}[{i}]": part for i, part in enumerate(data)}
    return {name: data}


def read_data(
    name: str,
    data: Data,
    omits: bool,
    columnwise: bool,
    weights: Mapping[str, Data],
    allow_empty: bool = False,
) -> tuple[tuple[PyTree, ...], np.ndarray | None, Source]:
    """Check numeric data, and convert it to arrays.

    Args:
        name: What messages call the data.
        columnwise: Whether each column is a metric. A row is then kept while any metric can use it.
        weights: The call's frequencies and sample weights by name, which show the padding.
        allow_empty: Whether there may be no rows.

    Returns:
        The statistic's arguments, with all their rows; a mask of the rows to keep, or None if no
        value is missing; and the ``Source``. The arguments are all JAX arrays if any is traced.
        Large ones are copies on the accelerator, but data with gaps or faults is on the host, where
        its rows are chosen.
    """
    parts = named_parts(data, name)
    arrays = [as_numbers(label, part, may_stay=True) for label, part in parts.items()]
    if not arrays or any(
        array.size == 0 and not (allow_empty and len(array) == 0) for array in arrays
    ):
        raise ValueError(f"{name} is empty.")
    check_shapes(name, list(parts), arrays)
    # Columns are paired by position, so names that would pair them otherwise are refused.
    check_column_order(parts, paired=columnwise)
    # If gaps are omitted, those in the padding go with the rest, and need no filling.
    masks = [] if omits else _masks_of_real_rows(weights, len(arrays[0]))
    jax_parts = [x for x in parts.values() if isinstance(x, jax.Array) and not is_traced(x)]
    home = home_of(jax_parts)

    # Host data that may have gaps is sent over once they are dealt with.
    placed = arrays if omits and not stays_on_device(arrays) else sent_over(arrays, home)
    is_finite_on_device: Flag = False
    if stays_on_device(placed) and not is_traced(masks):
        placed, is_finite_on_device = run_on_device(_copied, placed, masks)
    keep = None
    if is_finite_on_device:
        arrays = placed
    else:
        if not is_traced(arrays):
            arrays = [np.asarray(array) for array in arrays]
        arrays = _padding_filled(arrays, masks)
        keep = _usable_rows(name, parts, arrays, omits, columnwise)
        xp = namespace(arrays)
        arrays = [xp.asarray(array) for array in arrays]

    # Results that go back to JAX take the widest float type of the user's JAX arrays.
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *map(float_type, jax_parts)))
    num_omitted = 0 if keep is None else len(keep) - int(keep.sum())
    # A dict's parts are matched by their keys, whatever order it lists them in.
    labels = sorted(parts) if isinstance(data, Mapping) else parts
    all_columns: list[str] = []
    for label in labels:
        all_columns += _metric_names(parts[label]) or ()
    names = _metric_names(*parts.values())
    source = Source(names, home, dtype, num_omitted, all_columns=tuple(all_columns))
    return _as_arguments(data, arrays), keep, source


def _masks_of_real_rows(weights: Mapping[str, Data], num_rows: int) -> list[AnyArray]:
    """Return a mask for each column of weights, which is false where it marks a row as padding.

    Without them, a NaN in the padding would be refused as a missing value.
    """
    masks = []
    for label, column in weights.items():
        values = as_numbers(label, column)
        check_entry_a_row(label, values, num_rows)
        masks.append(values != 0)
    return masks


def _as_arguments(data: Data, parts: Iterable[Data]) -> tuple[PyTree, ...]:
    """Pack the parts as the statistic takes them: a dict's as one argument, a tuple's as many."""
    return (dict(zip(data, parts, strict=True)),) if isinstance(data, Mapping) else tuple(parts)


def _copied(arrays: list[AnyArray], masks: list[AnyArray]) -> tuple[list[Any], Flag]:
    """Return copies, as the user may donate the originals, and whether all values are finite.

    This runs as one program on the device, so that large data is checked without a trip to the
    host. The copies have their padding filled.
    """
    copies = [jnp.copy(array) for array in _padding_filled(arrays, masks)]
    return copies, jnp.array([jnp.isfinite(array).all() for array in copies]).all()


def _padding_filled(arrays: list[AnyArray], masks: list[AnyArray]) -> list[AnyArray]:
    """Put a real row's values where the padding is not finite, since 0 times NaN is NaN.

    Each mask is true for the rows that are real, and not padding.
    """
    return [functools.reduce(_filled_from_a_real_row, masks, array) for array in arrays]


def _filled_from_a_real_row(array: AnyArray, is_real: AnyArray) -> AnyArray:
    """Replace what is not finite outside the real rows by the values of the first real row.

    ``is_real`` has a flag for each row. Padding has no weight, so any finite values would do, and a
    real row's lie within the data's range.
    """
    xp = namespace(array, is_real)
    if array.dtype.kind != "f" or not len(array):
        return array
    if namespace(is_real) is np and is_real.all():
        return array
    if namespace(array) is np and np.isfinite(array).all():
        return array
    column_shape = (-1,) + (1,) * (array.ndim - 1)
    stays = xp.isfinite(array) | is_real.reshape(column_shape)
    is_first_real = (xp.arange(len(array)) == is_real.argmax()).reshape(column_shape)
    # A sum, because a sharded array cannot be indexed by a traced row.
    first_real_row = xp.where(is_first_real, array, 0).sum(0, keepdims=True)
    return xp.where(stays, array, first_real_row)


def holds_tables(data: Data) -> bool:
    """Tell whether the data holds a data frame, text or anything else that JAX cannot take.

    A function that runs on the host gets such data as the user holds it, and not as numbers.
    """
    parts = named_parts(data, "data").values()
    return not is_traced(data) and any(
        is_table(x) or np.asarray(x).dtype.kind not in "biuf" for x in parts
    )


def read_as_held(
    name: str, data: Data, omits: bool
) -> tuple[tuple[PyTree, ...], int, np.ndarray | None]:
    """Check the data for a function on the host, and leave its data frames as they are.

    Return the statistic's arguments, their number of rows, and a mask of the rows to keep, or None
    if no value is missing.

    A function on the host is one that is called in plain Python for each resample, and so can use
    text and column names.
    """
    parts = {
        label: x if is_table(x) else np.asanyarray(x)
        for label, x in named_parts(data, name).items()
    }
    # A stand-in for each, which is NaN where a row lacks a value.
    gaps = [np.where(_lacks_a_value(part), np.nan, 0) for part in parts.values()]
    check_shapes(name, list(parts), gaps)
    keep = _usable_rows(name, dict.fromkeys(parts), gaps, omits, columnwise=False)
    return _as_arguments(data, parts.values()), len(gaps[0]), keep


def _lacks_a_value(part: Data) -> np.ndarray:
    """Tell for each row of a table or an array, of any type, whether it has a missing value.

    With this, ``nan_policy`` also covers data that is never converted to numbers.
    """

    def of_column(column: Data) -> np.ndarray:
        """Flag the rows that hold a masked entry, NaN, NaT, or an object such as None or NA."""
        array = read_column(column)
        values = np.asarray(array)
        if values.dtype == object:
            lacks = np.vectorize(is_missing, [bool])(values)
        else:
            lacks = values != values  # true of NaN and NaT
        return (np.ma.getmaskarray(array) | lacks).any(tuple(range(1, values.ndim)))

    columns = columns_of(part) or [part]
    return np.any([of_column(column) for column in columns], 0)


def _metric_names(*parts: Data) -> tuple[str, ...] | None:
    """Return the column names of the first part that has any, or the name of a lone Series.

    They label the rows of a result's summary, and the columns that an error speaks of.
    """
    for part in parts:
        if names := column_names(part):
            return names
    name = series_name(parts[0]) if len(parts) == 1 else None
    return (name,) if name else None


def check_shapes(name: str, names: list[str], arrays: Sequence[AnyArray]) -> None:
    """Raise unless the parts of the data, called ``names``, have one workable number of rows.

    A resample takes the same rows from every part. ``name`` is what messages call the whole.
    """
    for part, array in zip(names, arrays, strict=True):
        if array.ndim == 0:
            raise ValueError(f"{part} is a single number, but needs a row for each observation.")
    if len({len(array) for array in arrays}) > 1:
        lengths = ", ".join(f"{n} has {len(a):,}" for n, a in zip(names, arrays, strict=True))
        raise ValueError(
            f"The arrays of {name} are resampled together, so they must have equal lengths, but "
            f"{lengths}. For two independent samples use jb.compare."
        )
    if len(arrays[0]) >= _MAX_ROWS:
        raise ValueError(f"{name} has too many rows to resample in memory: {len(arrays[0]):,}.")


@np.errstate(over="ignore", invalid="ignore")
def _has_finite_sum(array: AnyArray) -> bool:
    """Test in one pass, with no temporary array. A finite sum shows that all values are finite.

    Most data has no gaps, and this spares it the slower search for them.
    """
    return bool(np.isfinite(array.sum()))


def _usable_rows(
    name: str, parts: dict[str, Data], arrays: Sequence[AnyArray], omits: bool, columnwise: bool
) -> np.ndarray | None:
    """Return a mask of the rows to keep, or None if no value is missing or the data is traced.

    Missing values raise unless ``omits``, and infinite ones always do. A row goes if any part has a
    gap in it. If ``columnwise``, it goes only if some part has nothing but gaps in it.
    """
    if is_traced(arrays):
        if omits:
            raise ValueError(
                "nan_policy='omit' changes the number of rows, which traced data does not allow. "
                "Drop the missing rows before jit, or give them frequencies of 0."
            )
        return None
    missing = np.zeros((), bool)
    first = ""  # says where the first gap is, once one is found
    for (label, part), array in zip(parts.items(), arrays, strict=True):
        if array.dtype.kind != "f" or _has_finite_sum(array):
            continue
        table = array.reshape(len(array), -1)
        if (infinite := np.isinf(table)).any():
            raise ValueError(
                f"There is an infinite value in {_describe_first(label, part, infinite)}."
            )
        if (absent := np.isnan(table)).any():
            lost = absent.all(1) if columnwise and omits else absent.any(1)
            missing = missing | lost
            first = first or _describe_first(label, part, absent)
    if first and not omits:
        raise ValueError(
            f"{name} has missing values (NaN, NA or masked) in {missing.sum():,} of "
            f"{len(missing):,} rows, first in {first}. Pass nan_policy='omit' to leave them out."
        )
    return ~missing if first else None


def _describe_first(label: str, part: Data, flagged: np.ndarray) -> str:
    """Say for a message where the first true entry of ``flagged``, (rows, columns), lies."""
    num_columns = flagged.shape[1]
    row, column = divmod(int(flagged.argmax()), num_columns)
    if names := _metric_names(part):
        return f"row {row:,}, column {names[column]!r} of {label}"
    if num_columns > 1:
        return f"row {row:,}, column {column} of {label}"
    return f"row {row:,} of {label}"
