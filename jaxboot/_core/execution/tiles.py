"""Loops that keep a large computation in tiles of a fixed size, and spread them over a mesh."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxboot._core.execution.hardware import NUMPY, current_hardware, matmul
from jaxboot._core.execution.loops import fori_loop, scan
from jaxboot._core.types import AnyArray, Count, PyTree

T = TypeVar("T")

# Float32 adds this many terms with no error that matters; longer sums are compensated.
_LONGEST_PLAIN_SUM = 2**13
_SLABS_A_RUN = 2**9
SLAB = 2**10  # values, which stay in the first-level cache


def ceil_div(a: Count, b: int) -> Count:
    return -(-a // b)


def even_split(count: int, most: int) -> tuple[int, int]:
    """The number and size of equal pieces, of about ``most`` at most, that cover ``count``."""
    if count <= most + most // 4:
        return 1, count
    size = ceil_div(count, ceil_div(count, max(most, 1)))
    if size > 32:
        size = 16 * ceil_div(size, 16)  # whole vectors leave no scalar loop at the end
    return ceil_div(count, size), size


def map_tiles(
    tile: Callable[[Array], T], count: int, most: int, first: Array | int = 0, axis: int = 0
) -> T:
    """``tile`` of the numbers from ``first`` to ``first + count``, a few at a time."""
    pieces, size = even_split(count, most)
    if current_hardware() is NUMPY:
        runs: Any = np.array_split(np.uint32(first) + np.arange(count, dtype=np.uint32), pieces)
        tiles = [*map(tile, runs)]
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis), *tiles)
    numbers = jnp.asarray(first, jnp.uint32) + lax.iota(jnp.uint32, size)
    if pieces == 1:
        return tile(numbers)
    # A gradient draws each tile again, so that it too never holds them all.
    piece = jax.jit(
        jax.checkpoint(lambda start: tile(start + numbers), prevent_cse=False), inline=True
    )

    def write(whole: T, start: Array) -> tuple[T, None]:
        place = functools.partial(write_slice, start=start, axis=axis)
        return jax.tree.map(place, whole, piece(start)), None

    # The last tile steps back to end at count, so the output is never cut and copied.
    starts = jnp.minimum(size * lax.iota(jnp.uint32, pieces), count - size)
    shapes = jax.eval_shape(piece, starts[0])

    def zeros(part: Array) -> Array:
        shape = list(part.shape)
        shape[axis] = count
        return jnp.zeros(shape, part.dtype)

    return scan(write, jax.tree.map(zeros, shapes), starts)[0]


def spread(
    span: Callable[[PyTree, Count, int], T],
    inputs: PyTree,
    count: int,
    mesh: Mesh | None,
    axis: int = 0,
) -> T:
    """``span(inputs, start, length)`` gives rows from ``start`` on; this gives ``count`` of them.

    Each device computes an equal run, and all end with the whole. Rows past ``count`` are dropped.
    """
    if mesh is None:
        return span(inputs, 0, count)
    length, axes = ceil_div(count, mesh.size), mesh.axis_names

    def on_one_device(inputs: PyTree) -> T:
        rows = span(inputs, lax.axis_index(axes).astype(jnp.uint32) * length, length)
        return jax.tree.map(gathered, rows)

    def gathered(array: Array) -> Array:
        along = axis % array.ndim
        return lax.slice_in_dim(
            lax.all_gather(array, axes, axis=along, tiled=True), 0, count, axis=along
        )

    whole = jax.P()
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )(inputs)


def write_slice(whole: Array, part: Array, start: Array, axis: int) -> Array:
    """A part that came from arrays on an explicit mesh can be written only to an array on it."""
    if (mesh := jax.typeof(part).sharding.mesh).explicit_axes:
        whole, part = jax.reshard((whole, part), jax.NamedSharding(mesh, jax.P()))
    return lax.dynamic_update_slice_in_dim(whole, part, start, axis)


def add_up(arrays: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, arrays)


def add_compensated(total: Array, error: Array, term: Array) -> tuple[Array, Array]:
    """Knuth's two-sum: ``total + error`` keeps what ``total`` alone would round away."""
    term = term + error
    new_total = total + term
    added = new_total - total
    return new_total, (total - (new_total - added)) + (term - added)


def sum_blocks(
    block: Callable[[Array], Array], count: Count, like: Array, few: bool = False
) -> Array:
    """The sum of ``block(0)`` to ``block(count - 1)``, each shaped as ``like``.

    A traced ``count`` allows no derivative, and spares the compensation if the blocks are ``few``.
    """
    if not isinstance(count, int):
        zeros = jnp.zeros_like(like)
        if few:
            return fori_loop(0, count, lambda number, total: total + block(number), zeros)
        return fori_loop(
            0, count, lambda n, sums: add_compensated(*sums, block(n)), (zeros, zeros)
        )[0]
    if count == 1:
        return block(jnp.int32(0))
    block = jax.checkpoint(block, prevent_cse=False)

    def add(state: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
        return add_compensated(*state, block(number)), None

    zeros = jnp.zeros_like(like)
    return scan(add, (zeros, zeros), lax.iota(jnp.int32, count))[0][0]


def sum_slabs(slab: Callable[[Array], Array], count: Array, most: int, like: Array) -> Array:
    """The sum of the rows of ``slab(0)`` to ``slab(count - 1)``, where ``count <= most``.

    Adding whole slabs first keeps a hash out of a reduction, which a CPU would not vectorise.
    """

    def run(number: Array) -> Array:
        first, last = number * _SLABS_A_RUN, jnp.minimum((number + 1) * _SLABS_A_RUN, count)
        return fori_loop(first, last, lambda n, total: total + slab(n), jnp.zeros_like(like)).sum(0)

    return sum_blocks(run, 1 if most <= _SLABS_A_RUN else ceil_div(count, _SLABS_A_RUN), like[0])


def long_product(weights: AnyArray, terms: AnyArray) -> Array:
    """``weights @ terms``, accurate for any number of rows."""
    size = max(_LONGEST_PLAIN_SUM, len(terms) // 256)
    blocks = (len(terms) - 1) // size
    rest = matmul(weights[..., blocks * size :].astype(terms.dtype), terms[blocks * size :])

    def block(number: Array) -> Array:
        part = lax.dynamic_slice_in_dim(weights, number * size, size, axis=-1)
        return matmul(
            part.astype(terms.dtype), lax.dynamic_slice_in_dim(terms, number * size, size)
        )

    return rest + sum_blocks(block, blocks, rest) if blocks else rest


def take(table: AnyArray, indices: AnyArray) -> Array:
    """``table[indices]`` for indices that are known to be in range."""
    rows = jnp.asarray(table).at[indices]
    return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_along(table: AnyArray, indices: AnyArray, axis: int) -> Array:
    """Do as ``take_along_axis`` does, where the result of an index out of range goes unused."""
    if current_hardware() is NUMPY:
        return np.take_along_axis(table, indices.clip(0, table.shape[axis] - 1), axis)  # type: ignore[arg-type, return-value]
    return jnp.take_along_axis(table, indices, axis, mode="clip")
