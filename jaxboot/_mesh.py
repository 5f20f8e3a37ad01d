"""Spreading numbered pieces of work over the devices of a mesh."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxboot._tiling import ceil_div

T = TypeVar("T")


def automatic(mesh: Mesh | None) -> Mesh | None:
    """The same devices, with the compiler left to place arrays as it sees fit."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def place(tree: T, device: Any, mesh: Mesh | None) -> T:
    """On every device of the mesh, or of one that is in force; with neither, on ``device``."""
    if mesh is None and not jax.sharding.get_abstract_mesh().empty:
        return jax.device_put(tree, PartitionSpec())
    return jax.device_put(tree, device if mesh is None else everywhere(mesh), may_alias=True)


def spread(
    span: Callable[[Any, Any, int], T], inputs: Any, count: int, mesh: Mesh | None, axis: int = 0
) -> T:
    """``span(inputs, start, length)`` gives rows from ``start`` on; this gives ``count`` of them.

    Each device computes an equal run, and all end with the whole. Rows past ``count`` are dropped.
    """
    if mesh is None:
        return span(inputs, 0, count)
    length, axes = ceil_div(count, mesh.size), mesh.axis_names

    def on_one_device(inputs: Any) -> T:
        rows = span(inputs, lax.axis_index(axes).astype(jnp.uint32) * length, length)
        return jax.tree.map(gathered, rows)

    def gathered(array: Any) -> Any:
        along = axis % array.ndim
        return lax.slice_in_dim(
            lax.all_gather(array, axes, axis=along, tiled=True), 0, count, axis=along
        )

    whole = PartitionSpec()
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
    )(inputs)
