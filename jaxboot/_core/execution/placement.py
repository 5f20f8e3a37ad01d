"""Where an eager call's arrays lie: large ones stay on an accelerator, and the rest are NumPy's.

Each operation on a device compiles for its shape, so a small array is quicker to bring back.
"""

from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np

from jaxboot._core.execution.hardware import formulated_for, hardware_of, runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.types import AnyArray, PyTree


def _has_accelerator() -> bool:
    """Asked first, so that a call on a CPU walks no trees."""
    return formulated_for.value is not None or jax.default_backend() != "cpu"


def _stays(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return False
    return leaf.size > hardware_of(next(iter(leaf.devices()))).largest_copy


def is_resident(*trees: PyTree) -> bool:
    """Whether any array of an eager call stays on its accelerator."""
    return _has_accelerator() and any(map(_stays, jax.tree.leaves(trees))) and runs_now(trees)


def on_one_device(array: jax.Array) -> jax.Array:
    """Shards are gathered among their devices, since a move to one would pass through the host."""
    if len(array.devices()) == 1:
        return array
    return (
        array if array.is_fully_replicated else jax.device_put(array, home_of(array))
    ).addressable_data(0)


def together(tree: PyTree) -> PyTree:
    """With all its JAX arrays on the device of the first that stays."""
    if not is_resident(tree):
        return tree
    first = next(filter(_stays, jax.tree.leaves(tree)))

    def moved(leaf: AnyArray) -> AnyArray:
        elsewhere = isinstance(leaf, jax.Array) and leaf.devices() != first.devices()
        return jax.device_put(leaf, first.sharding) if elsewhere else leaf

    with jax.enable_x64(True):
        return jax.tree.map(moved, tree)


def brought_back(tree: PyTree) -> PyTree:
    """Concrete arrays as NumPy's, but for those that stay."""

    def one(leaf: AnyArray) -> AnyArray:
        if isinstance(leaf, jax.core.Tracer):
            return leaf
        return on_one_device(leaf) if _stays(leaf) else np.asarray(leaf)

    return jax.tree.map(one, tree)


def sent_over(arrays: list[AnyArray]) -> list[AnyArray]:
    """Arrays that share their rows, all on the accelerator with every digit if any is large."""
    if not _has_accelerator():
        return arrays
    resident = [array for array in arrays if _stays(array)]
    large = max(array.size for array in arrays) > Mode(True).hardware.largest_on_host
    if not (resident or large) or not runs_now(arrays):
        return arrays
    place = resident[0].sharding if resident and resident[0].committed else None

    def sent(array: AnyArray) -> AnyArray:
        array = array if array.dtype.isnative and array.itemsize <= 8 else array.astype(float)
        # JAX would otherwise read it after the call, when the caller may have reused it.
        return jax.device_put(array, place, may_alias=False)

    with jax.enable_x64(True):
        return jax.block_until_ready(together([x if _stays(x) else sent(x) for x in arrays]))


def precise(*trees: PyTree) -> AbstractContextManager[object]:
    """In it, resident arrays are worked on in float64, as they would be on the host."""
    return jax.enable_x64(True) if is_resident(trees) else nullcontext()


def _is_too_wide(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype)


def for_pickle(tree: PyTree) -> PyTree:
    """Outside x64 mode, a 64-bit JAX array would be loaded as a 32-bit one."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if _is_too_wide(leaf) else leaf, tree)


def for_a_trace(tree: PyTree) -> PyTree:
    """With 64-bit JAX arrays narrowed, as a trace narrows NumPy's."""

    def one(leaf: AnyArray) -> AnyArray:
        return (
            leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) if _is_too_wide(leaf) else leaf
        )

    return jax.tree.map(one, tree)
