"""The one program that an eager request among candidates needs: posterior draws, in a flat list.

A *cell* is one arm of one *group*, where groups are separate bandits with the same arms. A *lane*
is the number of a draw. A cell and a lane fix a value's random numbers. Each entry of the list is a
pair of a cell and a lane, and comes with that cell's own posterior. So the program depends on
neither the number of arms nor the shape of the request.

One call takes a *block* of pairs of a fixed size. It loops over smaller *tiles*, and stops at the
last tile that holds a real pair.

*Eager* decisions, those outside ``jit``, otherwise run in NumPy, but a policy's sampler is written
in JAX. They call it through this program, and so do not stall to compile for each new size.
``stream`` is the words of the random key, and ``draw_inputs`` holds the policy's options that its
sampler reads, as arrays.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.tiles import ceil_div, write_slice
from jaxboot._core.types import AnyArray, Count, OptionalArray, PyTree
from jaxboot.bandits.policies.model import RewardModel
from jaxboot.random import Noise

LOWEST = np.finfo(np.float32).min  # of a draw, so that minus infinity can mark an arm that is out
_NUMBERS_A_TILE = 2**12  # about so many random numbers, so a dearer draw has fewer pairs a tile
_TILES_A_CALL = 32


def draw_pairs(
    policy: RewardModel,
    stream: AnyArray,
    posterior: PyTree,
    draw_inputs: dict[str, PyTree],
    cells: OptionalArray,
    lanes: AnyArray,
) -> Array:
    """Return the value of each cell in each lane, from NumPy's arrays that broadcast together.

    Every array of the posterior has the cells, or one for all, along its last axis but one. Its
    last axis has length 1. ``cells`` has axes (place, lane or 1), ``lanes`` is a vector, and the
    result has axes (place, lane), where a place is an index into the arms on offer.
    """
    # ``draw_cost`` is about how many random numbers one value takes.
    tile = max(_NUMBERS_A_TILE >> policy.draw_cost().bit_length(), 1)
    capacity = tile * _TILES_A_CALL
    shape = np.broadcast_shapes(cells.shape, lanes.shape)
    count = int(np.prod(shape))
    blocks = ceil_div(count, capacity)

    def in_blocks(array: AnyArray) -> AnyArray:
        """Flatten the pairs into the last axes (1, block, pair), of which the first is one arm.

        The last tile is filled out with copies of the first pair, so that its inputs are valid.
        """
        leading = array.shape[: -len(shape)]
        flat = np.empty((*leading, blocks * capacity), array.dtype)
        flat[..., :count].reshape(*leading, *shape)[...] = array
        flat[..., count : count + tile] = flat[..., :1]
        return flat.reshape(*leading, 1, blocks, capacity)

    own = jax.tree.map(lambda array: array[..., 0].take(cells, -1, mode="clip"), posterior)
    inputs = jax.tree.map(in_blocks, (own, cells.astype(np.uint32), lanes[None]))
    # With these sizes fixed, policies that differ only in them share the program.
    one_arm = policy._replace(num_arms=1, num_groups=None, num_draws=1)
    values = []
    for block in range(blocks):
        num_tiles = np.int32(ceil_div(min(count - block * capacity, capacity), tile))
        pairs = jax.tree.map(lambda array, block=block: array[..., block, :], inputs)
        values.append(_draw(one_arm, stream, draw_inputs, pairs, num_tiles))
    return np.concatenate(values)[:count].reshape(shape)  # type: ignore[return-value]


@kernel()
def _draw(
    policy: RewardModel,
    stream: AnyArray,
    draw_inputs: dict[str, PyTree],
    pairs: tuple[PyTree, Array, Array],
    num_tiles: Count,
) -> Array:
    """Return a value for each pair in the first ``num_tiles`` tiles of a block, and then zeros.

    ``pairs`` holds the posterior, the cells and the lanes, each with the pairs along its last axis.
    The ``policy`` has one arm, and takes each pair for a bandit of its own.
    """
    policy = policy._replace(**draw_inputs)
    capacity = pairs[1].shape[-1]
    size = capacity // _TILES_A_CALL

    def tile(number: Array, values: Array) -> Array:
        """Draw the pairs of tile ``number`` into ``values``. A NaN becomes ``LOWEST``."""
        posterior, cells, lanes = jax.tree.map(
            lambda array: lax.dynamic_slice_in_dim(array, number * size, size, -1), pairs
        )
        # ``Noise`` is the sampler's source of random numbers. With ``rows``, it gives each pair
        # those that its cell has in a draw of all the arms.
        drawn = policy.draw(Noise(stream, lanes[0], rows=(cells, 1)), posterior, None)[0]
        return write_slice(values, jnp.where(drawn > LOWEST, drawn, LOWEST), number * size, 0)

    return lax.fori_loop(0, num_tiles, tile, jnp.zeros(capacity, jnp.float32))
