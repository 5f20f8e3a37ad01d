"""Eager or traced, in what precision, and on which device: decided once a call."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding
from jax.typing import DTypeLike

from jaxboot._core.execution.hardware import Hardware, hardware_of, runs_now
from jaxboot._core.types import FLOAT32, FLOAT64, Device, PyTree, is_traced


@dataclass(frozen=True)
class Mode:
    """How a call runs. An entry point makes one and hands it down."""

    eager: bool
    dtype: Any = None  # None until the user or the work has chosen one
    home: Sharding | None = None  # where the user's JAX arrays lie; None for host arrays
    mesh: Mesh | None = None

    @classmethod
    def of(
        cls,
        *inputs: PyTree,
        home: Sharding | None = None,
        dtype: DTypeLike | None = None,
        mesh: Mesh | None = None,
    ) -> "Mode":
        if dtype is not None and (dtype := np.dtype(dtype)) not in (FLOAT32, FLOAT64):
            raise TypeError(f"dtype must be float32 or float64, not {dtype}.")
        mode = cls(True, dtype, home, None if mesh is None else automatic(mesh))
        return mode if runs_now(inputs) else mode.traced()

    def traced(self) -> "Mode":
        """Also for a call whose function turns out to close over traced values."""
        if self.dtype is not None and jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise TypeError("dtype=float64 inside jit, vmap or grad needs JAX's x64 mode to be on.")
        return replace(self, eager=False)

    def in_type(self, dtype: DTypeLike) -> "Mode":
        return Mode(self.eager, np.dtype(dtype), self.home, self.mesh)

    @property
    def xp(self) -> ModuleType:
        """For the work around a kernel: an eager call does it in NumPy, which compiles nothing."""
        return np if self.eager else jnp

    @cached_property
    def device(self) -> Device:
        if self.home is not None:
            return min(self.home.addressable_devices, key=attrgetter("id"))
        default = jax.default_device.value
        return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.device if self.mesh is None else self.mesh.devices.flat[0])

    def scope(self) -> AbstractContextManager[object]:
        """In it, JAX keeps this precision and makes new arrays on this device."""
        wide, scopes = self.dtype == FLOAT64, ExitStack()
        if wide != jax.enable_x64.value and (wide or self.eager):
            scopes.enter_context(jax.enable_x64(wide))
        scopes.enter_context(self.on_its_device())
        return scopes

    def on_its_device(self) -> AbstractContextManager[object]:
        """In it, work on host arrays goes to the device that the user's JAX arrays came from."""
        is_placed = self.eager and self.home is not None
        return jax.default_device(self.device) if is_placed else nullcontext()

    def fetch(self, tree: PyTree) -> PyTree:
        """As arrays for ``xp``."""
        return jax.tree.map(np.asarray, tree) if self.eager else tree

    def deliver(self, tree: PyTree) -> PyTree:
        """As the kind of array that came in."""
        return jax.device_put(tree, self.home) if self.eager and self.home is not None else tree


def home_of(*trees: PyTree) -> Sharding | None:
    """Where results go so that they combine with the user's concrete JAX arrays, if any."""
    arrays = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array) and not is_traced(x)]
    if not arrays:
        return None
    sharding = arrays[0].sharding
    if isinstance(sharding, NamedSharding) and sharding.is_fully_addressable:
        return NamedSharding(sharding.mesh, jax.P())
    return arrays[0].addressable_shards[0].data.sharding


def automatic(mesh: Mesh) -> Mesh:
    """The same devices, with the compiler left to place arrays as it sees fit."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
