"""Loops that keep a large computation in pieces of a fixed size, and spread it over a mesh.

- A tile is a run of outputs, such as resamples, that are computed at once. Tiles are joined.
- A block is a run of the terms of a long sum. Blocks' sums are added, with compensation for
  float32's rounding.
- A slab is a small array of terms. Slabs are added entry by entry, and their rows are summed last.

The terms often come from the hash that makes the library's random numbers, so they are cheaper to
compute again than to hold.
"""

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
_MOST_BLOCKS = 256  # a product with more rows gets longer blocks, and not more of them
_SLABS_A_RUN = 2**9  # slabs that are added plainly, before their sum joins a compensated one
SLAB = 2**10  # the values in a slab, few enough to stay in the first-level cache
_VECTOR = 16  # float32 values in the widest of a CPU's vectors


def ceil_div(a: Count, b: int) -> Count:
    """Return ``a / b`` rounded up, for a Python or a traced integer ``a``.

    It counts the tiles or blocks of size ``b`` that cover ``a`` items.
    """
    return -(-a // b)


def even_split(count: int, most: int) -> tuple[int, int]:
    """Return the number and the size of equal pieces that cover ``count`` items.

    A piece holds about ``most`` items at most, but a count up to a quarter over that is left whole.
    A compiled loop needs pieces of one size, and even ones waste the least on the last. Together
    they may reach past ``count``.
    """
    if count <= most + most // 4:
        return 1, count
    fewest_pieces = ceil_div(count, max(most, 1))
    size = ceil_div(count, fewest_pieces)
    if size > 2 * _VECTOR:
        size = _VECTOR * ceil_div(size, _VECTOR)  # whole vectors leave no scalar loop at the end
    return ceil_div(count, size), size


def map_tiles(
    tile: Callable[[Array], T], count: int, most: int, first: Array | int = 0, axis: int = 0
) -> T:
    """Return ``tile(first + arange(count))``, computed about ``most`` numbers at a time.

    ``tile`` takes a vector of uint32 numbers, and returns arrays with an entry for each along
    ``axis``. An entry must depend on its own number alone, since tiles may overlap. The numbers are
    those of resamples or draws. Only one tile's temporaries exist at a time, so memory stays
    bounded for any ``count``.
    """
    num_tiles, size = even_split(count, most)
    if current_hardware() is NUMPY:  # the code is being run on NumPy's arrays, with no trace
        all_numbers = np.uint32(first) + np.arange(count, dtype=np.uint32)
        runs: Any = np.array_split(all_numbers, num_tiles)
        tiles = [tile(run) for run in runs]
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis), *tiles)

    numbers = jnp.asarray(first, jnp.uint32) + lax.iota(jnp.uint32, size)
    if num_tiles == 1:
        return tile(numbers)
    # A gradient computes each tile again, so that it too never holds them all.
    recomputed = jax.checkpoint(lambda start: tile(start + numbers), prevent_cse=False)
    tile_at = jax.jit(recomputed, inline=True)

    def write(whole: T, start: Array) -> tuple[T, None]:
        place = functools.partial(write_slice, start=start, axis=axis)
        return jax.tree.map(place, whole, tile_at(start)), None

    # The last tile steps back to end at count, so the output is never cut and copied.
    starts = jnp.minimum(size * lax.iota(jnp.uint32, num_tiles), count - size)
    tile_shapes = jax.eval_shape(tile_at, starts[0])

    def whole_zeros(part: Array) -> Array:
        shape = list(part.shape)
        shape[axis] = count
        return jnp.zeros(shape, part.dtype)

    whole, _ = scan(write, jax.tree.map(whole_zeros, tile_shapes), starts)
    return whole


def share_among_devices(
    span: Callable[[PyTree, Count, int], T],
    inputs: PyTree,
    count: int,
    mesh: Mesh | None,
    axis: int = 0,
) -> T:
    """Compute ``count`` rows of output, shared among the devices of ``mesh`` if there is one.

    ``span(inputs, start, length)`` returns ``length`` rows from ``start`` on, along ``axis``. Each
    device computes an equal run, and all end with the whole. Rows past ``count`` are dropped. This
    is how the option ``mesh`` shares out resamples, Markov chains or the runs of a simulation. Each
    device gets all the ``inputs``.
    """
    if mesh is None:
        return span(inputs, 0, count)
    length = ceil_div(count, mesh.size)
    mesh_axes = mesh.axis_names

    def on_one_device(inputs: PyTree) -> T:
        start = lax.axis_index(mesh_axes).astype(jnp.uint32) * length
        return jax.tree.map(gathered, span(inputs, start, length))

    def gathered(array: Array) -> Array:
        along = axis % array.ndim
        all_rows = lax.all_gather(array, mesh_axes, axis=along, tiled=True)
        return lax.slice_in_dim(all_rows, 0, count, axis=along)

    replicated = jax.P()
    on_all_devices = jax.shard_map(
        on_one_device, mesh=mesh, in_specs=replicated, out_specs=replicated, check_vma=False
    )
    return on_all_devices(inputs)


def write_slice(whole: Array, part: Array, start: Array, axis: int) -> Array:
    """Return ``whole`` with ``part`` written into it from ``start`` on, along ``axis``.

    Loops fill their output with it, a tile or a step at a time.
    """
    mesh = jax.typeof(part).sharding.mesh
    if mesh.explicit_axes:
        # A part that came from arrays on an explicit mesh can be written only to an array on it.
        whole, part = jax.reshard((whole, part), jax.NamedSharding(mesh, jax.P()))
    return lax.dynamic_update_slice_in_dim(whole, part, start, axis)


def add_up(arrays: Iterable[Array]) -> Array:
    """Add arrays from left to right, without the leading zero of Python's ``sum``.

    The arrays are a few terms of a sum that is written out, so that XLA sees elementwise additions
    which it can fuse, and no reduction.
    """
    return functools.reduce(operator.add, arrays)


def add_compensated(total: Array, error: Array, term: Array) -> tuple[Array, Array]:
    """Add ``term`` to a running sum, and return the new ``(total, error)``.

    ``error`` is what rounding has so far left out of ``total``, and is fed back with the next term.
    Knuth's two-sum finds the new error exactly. A plain float32 total would come to drop small
    terms, over many blocks or the many steps of a simulation.
    """
    corrected = term + error
    new_total = total + corrected
    added = new_total - total
    lost_from_total = total - (new_total - added)
    lost_from_term = corrected - added
    return new_total, lost_from_total + lost_from_term


def sum_blocks(
    block: Callable[[Array], Array], count: Count, like: Array, few: bool = False
) -> Array:
    """Return the compensated sum of ``block(0)`` to ``block(count - 1)``, each shaped as ``like``.

    A resample's weighted sums over many rows are made in this way, so that only one block of its
    weights exists at a time. A traced ``count`` allows no reverse-mode derivative. With such a
    count, ``few`` says that the blocks are too few for rounding to matter, and they are then added
    without compensation.
    """
    if not isinstance(count, int):
        zeros = jnp.zeros_like(like)
        if few:
            return fori_loop(0, count, lambda number, total: total + block(number), zeros)

        def add_block(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            return add_compensated(*state, block(number))

        total, _ = fori_loop(0, count, add_block, (zeros, zeros))
        return total

    if count == 1:
        return block(jnp.int32(0))
    # A gradient computes each block again, so that it never holds them all.
    recomputed = jax.checkpoint(block, prevent_cse=False)

    def add(state: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
        return add_compensated(*state, recomputed(number)), None

    zeros = jnp.zeros_like(like)
    (total, _), _ = scan(add, (zeros, zeros), lax.iota(jnp.int32, count))
    return total


def sum_slabs(slab: Callable[[Array], Array], count: Array, most: int, like: Array) -> Array:
    """Return the sum of all the rows of ``slab(0)`` to ``slab(count - 1)``.

    Each slab is shaped as ``like``, and the result as ``like[0]``. ``most`` is a static bound on
    ``count``, which may be traced. Adding whole slabs before summing their rows keeps the hash out
    of a reduction, which a CPU would not vectorise. On a CPU this is how resamples' weighted sums
    of a few columns are made: each row of a slab holds the terms from one row of the data, or from
    one draw of a row.
    """

    def sum_of_run(run: Array) -> Array:
        """Add one run of slabs plainly and sum its rows. The runs are added with compensation."""
        first = run * _SLABS_A_RUN
        last = jnp.minimum((run + 1) * _SLABS_A_RUN, count)
        zeros = jnp.zeros_like(like)
        return fori_loop(first, last, lambda number, total: total + slab(number), zeros).sum(0)

    num_runs = 1 if most <= _SLABS_A_RUN else ceil_div(count, _SLABS_A_RUN)
    return sum_blocks(sum_of_run, num_runs, like[0])


def long_product(weights: AnyArray, terms: AnyArray) -> Array:
    """Return ``weights @ terms``, accurate in float32 for any number of rows.

    ``weights`` has the rows along its last axis, and ``terms`` along its first. They are multiplied
    a block of rows at a time, and the blocks are added with compensation. It turns a matrix of
    weights, as (resamples, rows), into sums, as (resamples, terms).
    """
    size = max(_LONGEST_PLAIN_SUM, len(terms) // _MOST_BLOCKS)
    num_blocks = (len(terms) - 1) // size  # all but the last, which may be short
    last_start = num_blocks * size
    last_block = matmul(weights[..., last_start:].astype(terms.dtype), terms[last_start:])
    if num_blocks == 0:
        return last_block

    def block(number: Array) -> Array:
        own_weights = lax.dynamic_slice_in_dim(weights, number * size, size, axis=-1)
        own_weights = own_weights.astype(terms.dtype)
        own_terms = lax.dynamic_slice_in_dim(terms, number * size, size)
        return matmul(own_weights, own_terms)

    return last_block + sum_blocks(block, num_blocks, last_block)


def take(table: AnyArray, indices: AnyArray) -> Array:
    """Return ``table[indices]`` with no check of the indices, which must lie in range.

    Compiled code gathers a resample's drawn rows by it. Those indices are in range by construction,
    and a check would slow the innermost loop.
    """
    rows = jnp.asarray(table).at[indices]
    return rows.get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_along(table: AnyArray, indices: AnyArray, axis: int) -> Array:
    """Do as ``take_along_axis`` does, but clip an index that is out of range.

    NumPy would raise there and JAX would fill in, so this makes the two agree. It is for callers
    that discard what such an index gives, as a bandit does when it looks up its chosen arms.
    """
    if current_hardware() is NUMPY:  # the code is being run on NumPy's arrays, with no trace
        return np.take_along_axis(table, indices.clip(0, table.shape[axis] - 1), axis)  # type: ignore[arg-type, return-value]
    return jnp.take_along_axis(table, indices, axis, mode="clip")
