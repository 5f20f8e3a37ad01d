"""Tabulate a moment statistic's terms, with a row for each unit.

A moment statistic is a function of a few weighted sums, and its terms are what it sums, such as x
and x squared. They are taken in its frame: the centre and scale that it takes out of the data. A
unit is what is resampled, a row or a cluster. Its terms are the sums of its rows', each times any
sample weight. So the sums of a resample are the product of its weights with this table, which the
kernel, a compiled program, takes for every resample.

The sums of the data itself use the rows' own weights, ``design.observed``, and give the estimate. A
stack is a sample that holds all the groups of ``by=``, each with a frame and sums of its own.
"""

from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.capacity import room_for
from jaxboot._core.execution.loops import scan
from jaxboot._core.execution.tiles import even_split
from jaxboot._core.grouping import group_sums
from jaxboot._core.tree import table_of
from jaxboot._core.types import AnyArray, Numbers, Shape, UserFunction, namespace
from jaxboot._resampling.sample.sample import Sample
from jaxboot.stats import Frame, Moment, broadcastable
from jaxboot.weights import Design

# To bound memory, no more than this many terms are computed at a time: in NumPy, and in a trace.
_TERMS_A_BLOCK = 2**18
_TERMS_A_TRACED_BLOCK = 2**24


def num_columns(sample: Sample) -> int:
    """Count the table's columns: one for each term, and perhaps a last for each unit's weight.

    With clusters or sample weights, the total weight of a resample's rows varies. The last column
    makes that total, by which the sums are divided, one more of those sums.
    """
    num_terms = cast(Moment, sample.statistic)._num_terms(*sample.data)
    return num_terms if sample.design.rows_are_units else num_terms + 1


def tabulate_terms(
    sample: Sample, frame: Frame, num_rows: int, dtype: np.dtype
) -> tuple[AnyArray, Numbers]:
    """Return the table of terms, and its weighted sums for the data itself.

    The table has the axes (unit, column), and is padded to ``num_rows`` rows. The sums have an
    entry for each column, or for a stack the axes (group, column). The kernel draws the replicates
    from the table, and the sums give the estimate. Padding lets data of many sizes share one
    compiled kernel.
    """
    statistic = cast(Moment, sample.statistic)
    data, design = sample.data, sample.design

    def terms_of(*rows: AnyArray) -> AnyArray:
        """Return the terms of a block of rows, with the axes (row, column)."""
        if design.is_stack:
            groups, has_weight = rows[-2:]
            terms = _terms_in_groups(statistic, frame, rows[:-2], groups, has_weight)
        else:
            terms = statistic._terms_of(frame, *rows)
        if not design.rows_are_units:
            terms.append(namespace(terms).ones(len(terms[0]), terms[0].dtype))
        if design.unit_of_row is None or namespace(terms) is jnp:
            return table_of(terms)
        # NumPy adds rows to their clusters a column at a time, so each is one run of memory.
        return np.concatenate([term.reshape(len(term), -1).T for term in terms]).T

    fill = _table_on_host if namespace(data, design) is np else _table_in_a_trace
    shape = num_rows, num_columns(sample)
    if not design.is_stack:
        return fill(terms_of, data, design, shape, dtype)
    # A stack's rows carry their group and whether they have weight, as two further arguments.
    with_groups = (*data, design.group_of_row, design.observed > 0)
    table, _ = fill(terms_of, with_groups, design, shape, dtype)
    # Each group's own sums count its units by their frequencies, and leave out the padding.
    counted = table[: design.scheme.size] * design.scheme._observed_counts[:, None]
    return table, group_sums(counted, design.group_of_unit, design.num_groups)


def _terms_in_groups(
    statistic: Moment,
    frame: Frame,
    rows: tuple[AnyArray, ...],
    groups: AnyArray,
    has_weight: AnyArray,
) -> list[AnyArray]:
    """Return the terms of a stack's rows, each in the frame of its group. Weightless rows give 0.

    A frame has a centre and a scale for each column. So the rows are passed as the columns of one
    long row, with a frame that repeats each group's values for each of its rows.
    """
    inputs = jax.tree.map(lambda x: namespace(x, groups).asarray(x)[groups], frame.inputs)
    *columns, has_weight = broadcastable(*rows, has_weight)
    with np.errstate(over="ignore"):  # a row of weight 0 may lie far outside its group's frame
        terms = statistic._terms_of(frame._replace(inputs=inputs), *(x[None] for x in columns))
    return [namespace(term, has_weight).where(has_weight, term[0], 0) for term in terms]


def _table_on_host(
    terms_of: UserFunction,
    data: tuple[AnyArray, ...],
    design: Design,
    shape: Shape,
    dtype: np.dtype,
) -> tuple[AnyArray, Numbers]:
    """Return each unit's sums of the terms, in the kernel's type, and the data's own, in float64.

    This is an eager call's way to fill the table, in NumPy, with float64 terms for only a block of
    rows at a time. ``terms_of`` maps a block of rows to (row, column), and the table has ``shape``,
    which is (padded units, columns).
    """
    # Zeros, laid out so that JAX can use them with no copy.
    table = room_for(shape, dtype, design.scheme.size)
    weights = design.observed
    step = max(_TERMS_A_BLOCK // shape[1], 1)
    sums = 0.0
    for start in range(0, len(weights), step):
        rows = slice(start, min(start + step, len(weights)))
        block = terms_of(*(x[rows] for x in data))
        table = design.add_to_units(table, block, rows)
        # A BLAS product would leave its threads spinning on the cores that the kernel needs next.
        sums += np.einsum("i,ij->j", weights[rows].astype(block.dtype), block)
    return table, sums


def _table_in_a_trace(
    terms_of: UserFunction,
    data: tuple[AnyArray, ...],
    design: Design,
    shape: Shape,
    dtype: np.dtype,
) -> tuple[Array, Array]:
    """Return each unit's sums of the terms, and the data's own, computed in JAX.

    This is ``_table_on_host`` for traced or device arrays, and the data's own sums keep their type.
    A compiled loop takes the rows in blocks of one length, which bounds the memory.
    """
    size = len(data[0])
    data = tuple(map(jnp.asarray, data))
    design = jax.tree.map(jnp.asarray, design)
    num_blocks, length = even_split(size, max(_TERMS_A_TRACED_BLOCK // shape[1], 1))

    def add_block(table: Array, number: Array) -> tuple[Array, Array]:
        """Add one block of rows to the table. Return that, and the block's weighted sums."""
        # The last block steps back to fit, and the rows that it repeats add nothing.
        start = jnp.minimum(number * length, size - length)
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
        rows = start + lax.iota(jnp.int32, length)
        block = jnp.where(rows[:, None] >= number * length, terms_of(*map(cut, data)), 0)
        weights = cut(jnp.asarray(design.observed)).astype(block.dtype)
        return design.add_to_units(table, block, rows), (weights[:, None] * block).sum(0)

    table = jnp.zeros(shape, dtype)
    if num_blocks == 1:
        block = terms_of(*data)
        sums = (design.observed.astype(block.dtype)[:, None] * block).sum(0)
        return design.add_to_units(table, block, slice(None)), sums
    table, sums = scan(add_block, table, lax.iota(jnp.int32, num_blocks))
    return table, sums.sum(0)
