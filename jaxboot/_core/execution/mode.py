"""How a call runs: eagerly or traced, in what precision, and on which device.

A call is eager if its values are concrete, and traced if it is inside the user's ``jit`` or depends
on a tracer. An eager call prepares in NumPy around a kernel, which is a compiled function. A traced
call does the same work in ``jax.numpy``. The home of a call is where the user's JAX arrays lie, and
its results are sent back there. A call on host arrays, which are NumPy's, has no home.
"""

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
    """How a call runs. Each public call makes one and hands it down."""

    eager: bool
    dtype: Any = None  # None until the user or the work has chosen one
    home: Sharding | None = None  # where the user's JAX arrays lie; None for host arrays
    mesh: Mesh | None = None  # the devices over which the user asked to spread the work

    @classmethod
    def of(
        cls,
        *inputs: PyTree,
        home: Sharding | None = None,
        dtype: DTypeLike | None = None,
        mesh: Mesh | None = None,
    ) -> "Mode":
        """Check the user's options, and return the mode of a call on ``inputs``.

        The call is eager if no input is a tracer and no ``jit`` is staging the work.
        ``home`` comes from ``home_of``, and ``dtype`` and ``mesh`` are the user's options.
        """
        if dtype is not None:
            dtype = np.dtype(dtype)
            if dtype not in (FLOAT32, FLOAT64):
                raise TypeError(f"dtype must be float32 or float64, not {dtype}.")
        if mesh is not None:
            mesh = with_automatic_axes(mesh)
        mode = cls(eager=True, dtype=dtype, home=home, mesh=mesh)
        return mode if runs_now(inputs) else mode.traced()

    def traced(self) -> "Mode":
        """Return this mode as a traced one, if the caller's trace can hold its precision.

        An eager call also turns to this if the user's function proves to close over traced values.
        """
        if self.dtype is not None and jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise TypeError("dtype=float64 inside jit, vmap or grad needs JAX's x64 mode to be on.")
        return replace(self, eager=False)

    def with_dtype(self, dtype: DTypeLike) -> "Mode":
        """Return this mode with ``dtype`` as its precision.

        A call settles its precision by this once it has seen its data, or when float32 proves too
        coarse and it starts again in float64.
        """
        return Mode(self.eager, np.dtype(dtype), self.home, self.mesh)

    @property
    def xp(self) -> ModuleType:
        """The library for the work around a kernel: NumPy if eager, as it compiles nothing."""
        return np if self.eager else jnp

    @cached_property
    def device(self) -> Device:
        """The device that does the work: the first of the home's, or else JAX's default."""
        if self.home is not None:
            return min(self.home.addressable_devices, key=attrgetter("id"))
        default = jax.default_device.value
        if isinstance(default, jax.Device):
            return default
        return jax.local_devices(backend=default)[0]  # the default is a platform's name, or None

    @property
    def hardware(self) -> Hardware:
        """The tuning, for a CPU or for a GPU, that suits the devices on which the call runs.

        An eager call decides by it how large a piece of work to do at once, and whether to use
        threads.
        """
        return hardware_of(self.device if self.mesh is None else self.mesh.devices.flat[0])

    def scope(self) -> AbstractContextManager[object]:
        """Enter a scope in which JAX keeps this precision and makes new arrays on this device.

        Kernels are called inside it, so that an eager call can use float64 whatever the user's x64
        mode. The scope begins at once, so use it only in a ``with`` statement. A traced call never
        turns the caller's x64 mode off.
        """
        needs_x64 = self.dtype == FLOAT64
        scopes = ExitStack()
        if needs_x64 != jax.enable_x64.value and (needs_x64 or self.eager):
            scopes.enter_context(jax.enable_x64(needs_x64))
        scopes.enter_context(self.on_its_device())
        return scopes

    def on_its_device(self) -> AbstractContextManager[object]:
        """Return a scope in which work on host arrays goes to the device of the user's arrays.

        JAX would otherwise send it to its default device, which may be another. This is ``scope``
        without the precision, for the methods of a finished result, such as its intervals.
        """
        is_placed = self.eager and self.home is not None
        return jax.default_device(self.device) if is_placed else nullcontext()

    def fetch(self, tree: PyTree) -> PyTree:
        """Return a kernel's outputs as arrays of ``xp``: NumPy's if eager, and else unchanged.

        The work after an eager kernel then goes on in NumPy, where no small step has to be
        compiled.
        """
        return jax.tree.map(np.asarray, tree) if self.eager else tree

    def deliver(self, tree: PyTree) -> PyTree:
        """Put an eager call's results where the user's JAX arrays lie, if there were any.

        This is a public call's last step, so that JAX inputs give JAX outputs that combine with
        them.
        """
        return jax.device_put(tree, self.home) if self.eager and self.home is not None else tree


def home_of(*trees: PyTree) -> Sharding | None:
    """Return where results must lie to combine with the user's concrete JAX arrays, or None.

    The first such array decides. If it lies on a mesh that this process holds whole, results are
    replicated over that mesh. Otherwise they go to its first local device.
    """
    arrays = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array) and not is_traced(x)]
    if not arrays:
        return None
    sharding = arrays[0].sharding
    if isinstance(sharding, NamedSharding) and sharding.is_fully_addressable:
        return NamedSharding(sharding.mesh, jax.P())
    return arrays[0].addressable_shards[0].data.sharding


def with_automatic_axes(mesh: Mesh) -> Mesh:
    """Return a mesh of the same devices, on which the compiler places arrays as it sees fit.

    A user's mesh may have explicit axes, on which every gather and reshape must say how its output
    is sharded. The library's kernels do not say that, so any mesh over which they are to spread
    their work passes through this first.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
