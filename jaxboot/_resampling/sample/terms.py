"""A moment statistic's terms, added up into a table with a row for each unit."""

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
from jaxboot.stats import Frame, Moment, aligned
from jaxboot.weights import Design

_TERMS_A_BLOCK, _TERMS_A_TRACED_BLOCK = 2**18, 2**24


def num_columns(sample: Sample) -> int:
    """Count the table's columns. A unit that is not one row carries its size in the last."""
    num_terms = cast(Moment, sample.statistic)._num_terms(*sample.data)
    return num_terms + (not sample.design.rows_are_units)


def tabulate(
    sample: Sample, frame: Frame, num_rows: int, dtype: np.dtype
) -> tuple[AnyArray, Numbers]:
    """Return the table, with room for ``num_rows``, and the sums of the data or its groups."""
    statistic, data, design = cast(Moment, sample.statistic), sample.data, sample.design

    def terms_of(*rows: AnyArray) -> AnyArray:
        if design.is_stack:
            terms = _terms_in_groups(statistic, frame, rows[:-2], *rows[-2:])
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
    table, _ = fill(
        terms_of, (*data, design.group_of_row, design.observed > 0), design, shape, dtype
    )
    counted = table[: design.scheme.size] * design.scheme._observed[:, None]
    return table, group_sums(counted, design.group_of_unit, design.num_groups)


def _terms_in_groups(
    statistic: Moment, frame: Frame, rows: tuple[AnyArray, ...], groups: AnyArray, weighs: AnyArray
) -> list[AnyArray]:
    """Each row passes for a column, and so takes a centre and a scale of its own: its group's."""
    inputs = jax.tree.map(lambda x: namespace(x, groups).asarray(x)[groups], frame.inputs)
    *columns, weighs = aligned(*rows, weighs)
    with np.errstate(over="ignore"):  # a row of weight 0 may lie far outside its group's frame
        terms = statistic._terms_of(frame._replace(inputs=inputs), *(x[None] for x in columns))
    return [namespace(term, weighs).where(weighs, term[0], 0) for term in terms]


def _table_on_host(
    terms_of: UserFunction,
    data: tuple[AnyArray, ...],
    design: Design,
    shape: Shape,
    dtype: np.dtype,
) -> tuple[AnyArray, Numbers]:
    """Return each unit's sums of the terms, in the kernel's type, and the data's own, in float64.

    The float64 terms exist only a block of rows at a time.
    """
    table, weights = room_for(shape, dtype, design.scheme.size), design.observed
    step, sums = max(_TERMS_A_BLOCK // shape[1], 1), 0.0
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
    """Do what ``_table_on_host`` does, with the data's own sums in the type of the data."""
    data, size = tuple(map(jnp.asarray, data)), len(data[0])
    design = jax.tree.map(jnp.asarray, design)
    num_blocks, length = even_split(size, max(_TERMS_A_TRACED_BLOCK // shape[1], 1))

    def add_block(table: Array, number: Array) -> tuple[Array, Array]:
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
