"""Where an eager call's arrays lie: large ones stay on an accelerator, and the rest are NumPy's.

Each operation on a device compiles for its shape, so a small array is quicker to bring back.
"""

from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np

from jaxboot._core.hardware import hardware_of, runs_now
from jaxboot._core.mode import Mode
from jaxboot._core.types import AnyArray, PyTree


def _stays(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return False
    return leaf.size > hardware_of(next(iter(leaf.devices()))).largest_copy


def is_resident(*trees: PyTree) -> bool:
    """Whether any array of an eager call stays on its accelerator."""
    return any(map(_stays, jax.tree.leaves(trees))) and runs_now(trees)


def on_one_device(array: jax.Array) -> jax.Array:
    if len(array.devices()) == 1:
        return array
    return (
        array.addressable_data(0)
        if array.is_fully_replicated
        else jax.device_put(array, array.addressable_shards[0].device)
    )


def brought_back(tree: PyTree) -> PyTree:
    """Concrete arrays as NumPy's, but for those that stay."""

    def one(leaf: AnyArray) -> AnyArray:
        if isinstance(leaf, jax.core.Tracer):
            return leaf
        return on_one_device(leaf) if _stays(leaf) else np.asarray(leaf)

    return jax.tree.map(one, tree)


def sent_over(arrays: list[AnyArray]) -> list[AnyArray]:
    """Arrays that share their rows, all on the accelerator with every digit if any is large."""
    resident = [array for array in arrays if _stays(array)]
    large = max(array.size for array in arrays) > Mode(True).hardware.largest_on_host
    if not (resident or large) or not runs_now(arrays):
        return arrays
    place = resident[0].sharding if resident and resident[0].committed else None
    with jax.enable_x64(True):
        # JAX would otherwise read a host array after the call, when the caller may have reused it.
        sent = [x if _stays(x) else jax.device_put(x, place, may_alias=False) for x in arrays]
    return jax.block_until_ready(sent)


def precise(*trees: PyTree) -> AbstractContextManager[object]:
    """In it, resident arrays are worked on in float64, as they would be on the host."""
    return jax.enable_x64(True) if is_resident(trees) else nullcontext()
