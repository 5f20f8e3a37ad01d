"""A batch for an accumulator, with its mask, ids and groups, checked and brought to one form.

An *accumulator* bootstraps rows that arrive in batches, or *chunks*. It adds each batch that is
read here to the weighted sums in its *state*, and keeps no rows.

Two kinds of row do not count. *Padding* is what ``where`` marks as not real: an eager call drops
it, and a trace moves the real rows to the front. An *omitted* row has a missing value, or *gap*,
under ``nan_policy="omit"``: it stays in its place and keeps its row number.

A *metric* is one column, for a *columnwise* statistic, which treats each column apart. If the
metrics have gaps in different rows, the batch is read *by metric*, and each keeps the entries that
it has.

A trace cannot raise an error. It flags an invalid input instead, which the state's *ledger*, its
record of the rows seen, keeps as a *fault*. Rows with one id share a weight. Ids travel as pairs of
32-bit *words*, and their *spellings* say whether they came as numbers or as text, which must not be
mixed.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxboot._core.execution.placement import brought_back
from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.columns import is_table, take_rows
from jaxboot._core.inputs.labels import check_entry_a_row, read_labels
from jaxboot._core.inputs.options import check_each
from jaxboot._core.types import (
    AnyArray,
    Count,
    Data,
    Flag,
    Numbers,
    OptionalArray,
    is_traced,
    namespace,
)
from jaxboot._resampling.sample.data import check_shapes, named_parts, read_data
from jaxboot._resampling.sample.groups import by_columns, read_groups
from jaxboot._resampling.sample.missing import present_entries, with_gaps_filled
from jaxboot._resampling.sample.sample import is_prepared_on_device
from jaxboot._resampling.stream.ledger import SPELLINGS
from jaxboot._resampling.stream.state import Schema
from jaxboot._resampling.stream.weighing import BatchRows, repeating
from jaxboot.stats import with_classes_coded
from jaxboot.weights import words_of_ids


class BatchFacts(NamedTuple):
    """What reading a batch has found, for the ledger."""

    length: Count  # how many of the rows are real; a trace has its padding after them
    num_omitted: Numbers
    spellings: np.ndarray  # whether its ids came in each of the ``SPELLINGS``
    is_valid: Flag  # whether a trace's mask held only 0 and 1


class Batch(NamedTuple):
    """A batch that has been read: its rows, what they look like, and what was found in them."""

    rows: BatchRows
    schema: Schema  # the shapes and names of its columns, and its groups
    facts: BatchFacts
    home: Sharding | None  # where the user's JAX arrays lie


def read_batch(
    statistic: Any,
    data: Data,
    *,
    where: Data,
    ids: Data,
    by: Data,
    num_groups: int | None,
    omits: bool,
    by_metric: bool,
) -> Batch | None:
    """Read the arguments of ``Accumulator.update``, or return None if there are no rows.

    ``omits`` says whether gaps are allowed, and ``by_metric`` whether the earlier batches were read
    by metric, as this one must then be too.
    """
    _refuse_a_dict(statistic, data)
    groupings = {} if by is None else by_columns(by)
    # Rows are paired by position, so this refuses pandas objects whose indexes would say otherwise.
    check_row_order(named_parts(data, "chunk") | {"where": where, "ids": ids} | groupings)
    traced = is_traced(data, where, ids, by)
    is_real, is_valid = _read_mask(where)
    if is_real is not None and not traced:
        if isinstance(by, list) and "by" not in groupings:  # a list of columns, and not of labels
            by = tuple(groupings.values())
        data, ids, by = (_real_rows(each, is_real) for each in (data, ids, by))
        is_real = None

    # A classifier's labels become numbers. Any other statistic and its data stay as they are.
    statistic, data, names = with_classes_coded(statistic, data)
    if traced:
        parts = named_parts(data, "chunk")
        arrays = tuple(jnp.asarray(as_numbers(*named)) for named in parts.items())
        check_shapes("chunk", list(parts), arrays)
        schema = Schema()
        home = None
        has_gaps = omits  # a trace cannot see whether there are any
    else:
        # ``keep`` marks the rows that are not omitted, and is None if no value is missing.
        arrays, keep, source = read_data("chunk", data, omits, statistic.columnwise, {}, True)
        schema = Schema(None, source.column_names, source.all_columns)
        home = source.home
        has_gaps = keep is not None
    size = len(jax.tree.leaves(arrays)[0])
    if size == 0:
        return None
    # Only large, complete data stays on its accelerator, where it is checked as it is summed.
    if traced or by_metric or has_gaps or not is_prepared_on_device(statistic, arrays):
        if not traced:
            arrays = jax.device_get(arrays)
        # The rows with gaps will be omitted, so their NaN must not fail the statistic's check.
        if has_gaps and not statistic.columnwise:
            statistic.check(*map(with_gaps_filled, arrays))
        else:
            statistic.check(*arrays)
    shapes = tuple(array.shape[1:] for array in arrays)
    schema = schema._replace(column_shapes=shapes, column_names=names or schema.column_names)

    groups: OptionalArray = None
    words: OptionalArray = None
    spellings = frozenset[str]()
    if by is not None:
        labels, groups = read_groups(by, num_groups, size, {})
        schema = schema._replace(groups=labels)
    if ids is not None:
        ids = read_labels("ids", ids, size)
        if has_gaps and not traced:  # an omitted row need not have an id
            words = np.zeros((size, 2), np.uint32)
            words[keep], spellings = words_of_ids(ids[keep])
        else:
            words, spellings = words_of_ids(ids)

    rows = BatchRows(arrays, is_kept=None, ids=words, groups=groups)
    length = size
    if is_real is not None:
        check_entry_a_row("where", is_real, size)
        # The real rows go to the front, and copies of them take the place of the padding.
        rows = jax.tree.map(lambda array: repeating(jnp.asarray(array), is_real), rows)
        length = is_real.sum()  # type: ignore[assignment]
    facts = BatchFacts(length, np.int32(0), np.isin(SPELLINGS, [*spellings]), is_valid)
    batch = Batch(rows, schema, facts, home)
    if has_gaps or by_metric:
        return _with_gaps(batch, statistic, by_metric)
    return batch


def _refuse_a_dict(statistic: Any, batch: Data) -> None:
    """Refuse a dict of arrays, whose order ``jit`` and ``scan`` change by sorting its keys."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"A batch must be arrays, not a dict. Pass ({', '.join(statistic.arguments)}) in "
            "order, or a 2-D array for several metrics."
        )


def schema_like(statistic: Any, batch: Data, omits: bool) -> Schema:
    """Return the schema of batches like this one, of whose arrays only the shapes matter.

    ``init(like=)`` needs it to give a state its final shapes before any row is seen, as the carry
    of a ``scan`` must have. So if gaps are allowed, several metrics, or a total, are read by metric
    from the start.
    """

    def stand_in(part: Data) -> Data:
        """Replace a numeric array, which may be traced or only a shape, with zeros.

        The reader of concrete data can then check it, and find its shape.
        """
        is_abstract = isinstance(part, jax.Array | jax.ShapeDtypeStruct) or (
            isinstance(part, np.ndarray) and part.dtype.kind in "biuf"
        )
        return np.zeros(part.shape, np.int8) if is_abstract else part

    _refuse_a_dict(statistic, batch)
    stand_ins = tuple(map(stand_in, named_parts(batch, "like").values()))
    statistic, data, names = with_classes_coded(statistic, stand_ins)
    arrays, _, source = read_data("like", data, True, statistic.columnwise, {}, allow_empty=True)
    statistic.check(*map(np.zeros_like, arrays))
    shapes = tuple(array.shape[1:] for array in arrays)
    by_metric = omits and statistic.columnwise and (any(shapes) or statistic._switches.is_total)
    return Schema(shapes, names or source.column_names, source.all_columns, by_metric)


def _read_mask(where: Data) -> tuple[OptionalArray, Flag]:
    """Return which rows are real, and whether ``where`` held only True and False.

    Any other value raises an error. A trace cannot raise, so the ledger notes the flag as a fault.
    """
    if where is None:
        return None, True
    mask = as_numbers("where", where)
    if mask.ndim != 1:
        raise ValueError(f"where needs one entry for each row, not shape {mask.shape}.")
    is_real = mask != 0
    is_valid = check_each("where", mask, (mask == 0) | (mask == 1), "be True or False")
    return is_real, is_valid


def _real_rows(data: Data, is_real: AnyArray) -> Data:
    """Drop the padding before anything is read, since it may hold anything.

    This is the eager way to apply ``where``, to the data, the ids or the groups. None and dicts
    come back as they are.
    """
    if data is None or isinstance(data, dict):
        return data
    if isinstance(data, tuple) and not all(map(np.isscalar, data)):
        return tuple(_real_rows(part, is_real) for part in data)
    check_entry_a_row("where", is_real, len(data))
    is_array = is_table(data) or hasattr(data, "shape")
    all_rows = brought_back(data) if is_array else np.array(data, object)
    return take_rows(all_rows, np.flatnonzero(is_real))


def _with_gaps(batch: Batch, statistic: Any, by_metric: bool) -> Batch:
    """Mark the rows of a batch that are omitted, and count its gaps.

    A columnwise statistic omits a row only if all its entries are missing, and any other statistic
    if one is. By metric, the gaps are filled in, and the arrays gain a last one that says which
    entries were present. The sums then leave out what is missing, and the result reports how much
    was.
    """
    arrays = batch.rows.arrays
    xp = namespace(arrays)
    size = len(arrays[0])
    if statistic.columnwise:
        present = present_entries(arrays)
    else:
        has_no_nan = [(array == array).reshape(size, -1).all(1) for array in arrays]
        present = xp.stack(has_no_nan).all(0)
    is_kept = present.reshape(size, -1).any(1)
    is_real = xp.arange(size) < batch.facts.length
    num_omitted = (~present.T & is_real).T.sum(0, dtype=np.int32)  # of rows, or for each metric
    # A trace cannot see whether the gaps differ, and so allows for it.
    by_metric |= present.ndim > 1 and (xp is jnp or not present[is_kept].all())
    if statistic._switches.is_total:
        # How many rows have a value is uncertain too, so those with none are still resampled.
        by_metric = True
        is_kept = xp.ones_like(is_kept)
    if by_metric:
        arrays = *map(with_gaps_filled, arrays), present
    rows = batch.rows._replace(arrays=arrays, is_kept=is_kept)
    schema = batch.schema._replace(by_metric=by_metric)
    facts = batch.facts._replace(num_omitted=num_omitted)
    return batch._replace(rows=rows, schema=schema, facts=facts)


def digest_of(rows: BatchRows, schema: Schema) -> AnyArray:
    """Return two 64-bit words that tell one concrete chunk with ids from another.

    They hash the ids, the user's own data, and any groups. Ids may repeat, so they cannot show that
    a shard, one of several states that see different rows, was merged twice. The ledger keeps this
    digest of each shard's first chunk instead, and refuses two that are equal.
    """
    # ``example`` has an item for each of the user's arrays, so any flags of presence are left out.
    arrays = rows.ids, *rows.arrays[: len(schema.example)]
    contents = b"".join(array.tobytes() for array in arrays)
    if schema.groups is not None:
        contents += rows.groups.tobytes() + repr(schema.groups.keys).encode()
    return np.frombuffer(hashlib.blake2b(contents, digest_size=16).digest(), "<i8")
