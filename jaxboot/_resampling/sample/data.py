"""The data to resample, checked and brought to one form."""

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


class Source(NamedTuple):
    """What the user's data had that the bare arrays lack."""

    column_names: tuple[str, ...] | None
    home: Sharding | None  # where the user's JAX arrays lie, or None for host arrays
    dtype: np.dtype  # of results that go back there
    num_omitted: Numbers = 0  # rows, or those of each metric
    warnings: tuple[str, ...] = ()
    strata: OptionalArray = None  # the label of each row that was kept
    lacking: Flag = False  # for each metric, whether too few rows have it
    all_columns: tuple[str, ...] = ()  # the names in all the data's tables and Series, in turn


def merge_sources(control: Source, treatment: Source) -> Source:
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
    """Two samples or chunks may name their columns otherwise, but not shuffle the same names."""
    if sorted(ours) == sorted(theirs):
        check_same_places(what, ours, theirs)


def named_parts(data: Data, name: str) -> dict[str, Data]:
    """The arrays of ``data``, each under the name that a message gives it."""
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
    """The statistic's arguments, and a mask of the rows to keep unless no value is missing.

    If each column is a metric of its own, a row is kept while any metric can use it.
    A row for which any of ``weights`` is 0 is padding, and may hold anything.
    The arguments are all JAX arrays if any is traced. Large ones are copies on the accelerator,
    but data with gaps or faults is on the host, where its rows are chosen.
    """
    parts = named_parts(data, name)
    arrays = [as_numbers(*pair, may_stay=True) for pair in parts.items()]
    if not arrays or any(
        array.size == 0 and not (allow_empty and len(array) == 0) for array in arrays
    ):
        raise ValueError(f"{name} is empty.")
    check_shapes(name, list(parts), arrays)
    check_column_order(parts, paired=columnwise)
    masks = []
    for label, column in {} if omits else weights.items():
        check_entry_a_row(label, column := as_numbers(label, column), len(arrays[0]))
        masks.append(column != 0)
    resident = [x for x in parts.values() if isinstance(x, jax.Array) and not is_traced(x)]
    home, keep = home_of(resident), None
    is_clean: Flag = False
    # Host data that may have gaps is sent over once they are dealt with.
    placed = arrays if omits and not stays_on_device(arrays) else sent_over(arrays, home)
    if stays_on_device(placed) and not is_traced(masks):
        placed, is_clean = run_on_device(_copied, placed, masks)
    if is_clean:
        arrays = placed
    else:
        arrays = _padding_filled(arrays if is_traced(arrays) else [*map(np.asarray, arrays)], masks)
        keep = _usable_rows(name, parts, arrays, omits, columnwise)
        arrays = [*map(namespace(arrays).asarray, arrays)]
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *map(float_type, resident)))
    num_omitted = 0 if keep is None else len(keep) - int(keep.sum())
    # A dict's parts are matched by their keys, whatever order it lists them in.
    in_turn = sorted(parts) if isinstance(data, Mapping) else parts
    columns = tuple(column for key in in_turn for column in _metric_names(parts[key]) or ())
    names = _metric_names(*parts.values())
    source = Source(names, home, dtype, num_omitted, all_columns=columns)
    return _as_arguments(data, arrays), keep, source


def _as_arguments(data: Data, parts: Iterable[Data]) -> tuple[PyTree, ...]:
    """A dict is one argument of the statistic, and a tuple several."""
    return (dict(zip(data, parts, strict=True)),) if isinstance(data, Mapping) else tuple(parts)


def _copied(arrays: list[AnyArray], masks: list[AnyArray]) -> tuple[list[Any], Flag]:
    """Return copies, as the user may donate the originals, and whether all values are finite."""
    copies = [jnp.copy(array) for array in _padding_filled(arrays, masks)]
    return copies, jnp.array([jnp.isfinite(array).all() for array in copies]).all()


def _padding_filled(arrays: list[AnyArray], masks: list[AnyArray]) -> list[AnyArray]:
    """Put a real row's values where the padding is not finite, since 0 times NaN is NaN."""

    def filled(array: AnyArray, is_real: AnyArray) -> AnyArray:
        xp = namespace(array, is_real)
        if array.dtype.kind != "f" or not len(array):
            return array
        if (namespace(is_real) is np and is_real.all()) or (
            namespace(array) is np and np.isfinite(array).all()
        ):
            return array
        shape = -1, *[1] * (array.ndim - 1)
        stays = xp.isfinite(array) | is_real.reshape(shape)
        first = (xp.arange(len(array)) == is_real.argmax()).reshape(shape)
        # A sum, because a sharded array cannot be indexed by a traced row.
        return xp.where(stays, array, xp.where(first, array, 0).sum(0, keepdims=True))

    return [functools.reduce(filled, masks, array) for array in arrays]


def holds_tables(data: Data) -> bool:
    """Or anything else that only a function on the host can take, such as text."""
    parts = named_parts(data, "data").values()
    return not is_traced(data) and any(
        is_table(x) or np.asarray(x).dtype.kind not in "biuf" for x in parts
    )


def read_as_held(
    name: str, data: Data, omits: bool
) -> tuple[tuple[PyTree, ...], int, np.ndarray | None]:
    """The statistic's arguments as the user holds them, their length, and any rows to keep."""
    parts = {
        label: x if is_table(x) else np.asanyarray(x)
        for label, x in named_parts(data, name).items()
    }
    # A stand-in for each, which is NaN where a row lacks a value.
    gaps = [np.where(_lacks_a_value(part), np.nan, 0) for part in parts.values()]
    check_shapes(name, list(parts), gaps)
    keep = _usable_rows(name, dict.fromkeys(parts), gaps, omits, False)
    return _as_arguments(data, parts.values()), len(gaps[0]), keep


def _lacks_a_value(part: Data) -> np.ndarray:
    def of_column(column: Data) -> np.ndarray:
        array = read_column(column)
        values, masked = np.asarray(array), np.ma.getmaskarray(array)
        lacks = (
            np.vectorize(is_missing, [bool])(values) if values.dtype == object else values != values
        )
        return (masked | lacks).any(tuple(range(1, values.ndim)))

    return np.any([*map(of_column, columns_of(part) or [part])], 0)


def _metric_names(*parts: Data) -> tuple[str, ...] | None:
    name = series_name(parts[0]) if len(parts) == 1 else None
    of_series = (name,) if name else None
    return next(filter(None, map(column_names, parts)), of_series)


def check_shapes(name: str, names: list[str], arrays: Sequence[AnyArray]) -> None:
    for part, array in zip(names, arrays, strict=True):
        if array.ndim == 0:
            raise ValueError(f"{part} is a single number, but needs a row for each observation.")
    if len({len(array) for array in arrays}) > 1:
        lengths = ", ".join(f"{n} has {len(a):,}" for n, a in zip(names, arrays, strict=True))
        raise ValueError(
            f"The arrays of {name} are resampled together, so they must have equal lengths, but "
            f"{lengths}. For two independent samples use jb.compare."
        )
    if len(arrays[0]) >= 2**31 - 2**20:
        raise ValueError(f"{name} has too many rows to resample in memory: {len(arrays[0]):,}.")


@np.errstate(over="ignore", invalid="ignore")
def _has_finite_sum(array: AnyArray) -> bool:
    return bool(np.isfinite(array.sum()))


def _usable_rows(
    name: str, parts: dict[str, Data], arrays: Sequence[AnyArray], omits: bool, columnwise: bool
) -> np.ndarray | None:
    """Infinite values are refused under either policy."""
    if is_traced(arrays):
        if omits:
            raise ValueError(
                "nan_policy='omit' changes the number of rows, which traced data does not allow. "
                "Drop the missing rows before jit, or give them frequencies of 0."
            )
        return None
    missing, first = np.zeros((), bool), ""
    for (label, part), array in zip(parts.items(), arrays, strict=True):
        if array.dtype.kind != "f" or _has_finite_sum(array):
            continue
        table = array.reshape(len(array), -1)
        if (infinite := np.isinf(table)).any():
            raise ValueError(f"There is an infinite value in {_first(label, part, infinite)}.")
        if (absent := np.isnan(table)).any():
            lost = absent.all(1) if columnwise and omits else absent.any(1)
            missing, first = missing | lost, first or _first(label, part, absent)
    if first and not omits:
        raise ValueError(
            f"{name} has missing values (NaN, NA or masked) in {missing.sum():,} of "
            f"{len(missing):,} rows, first in {first}. Pass nan_policy='omit' to leave them out."
        )
    return ~missing if first else None


def _first(label: str, part: Data, flagged: np.ndarray) -> str:
    row, column = divmod(int(flagged.argmax()), flagged.shape[1])
    if names := _metric_names(part):
        return f"row {row:,}, column {names[column]!r} of {label}"
    return f"row {row:,}{f', column {column}' * (flagged.shape[1] > 1)} of {label}"
