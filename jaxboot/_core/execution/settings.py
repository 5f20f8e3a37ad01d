"""Public calls give one answer, whatever JAX settings surround them."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from operator import attrgetter
from typing import Any, TypeVar, cast

import jax

from jaxboot._core.execution.hardware import is_transformed
from jaxboot._core.types import PyTree, is_traced

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# The kernels mix types and ranks on purpose, use NaN for "undefined" and "not drawn yet", and
# move data to and from the host. Without jit they would take hours.
_DEFAULTS = {
    "numpy_dtype_promotion": "standard",
    "numpy_rank_promotion": "allow",
    "debug_nans": False,
    "debug_infs": False,
    "disable_jit": False,
    "transfer_guard": "allow",
}
_current_values = attrgetter(
    *(f"jax_{name}" for name in _DEFAULTS if name != "transfer_guard"),
    *(
        f"jax_transfer_guard_{way}"
        for way in ("host_to_device", "device_to_device", "device_to_host")
    ),
)
_ORDINARY = {(*[*_DEFAULTS.values()][:-1], guard, guard, guard) for guard in (None, "allow")}


def entry_point(function: F) -> F:
    """Run ``function`` under JAX's default settings, but for x64 and the default device.

    Matrix products keep their full precision, where a GPU would round the factors to ten bits.
    That covers users' functions and the hooks of their subclasses, which run within the call.

    Under a mesh it may be called twice, so a hook that draws from a ``Noise`` must not be one.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return under_default_settings(args, kwargs)

    def under_default_settings(args: Any, kwargs: Any) -> Any:
        ordinary = _current_values(jax.config) in _ORDINARY
        transformed = is_transformed()
        mesh = jax.sharding.get_abstract_mesh()
        # Entering the scopes would cost a single bandit decision a fifth of its time.
        if ordinary and mesh.empty and not transformed:
            return function(*args, **kwargs)
        with ExitStack() as scopes:
            for name, value in () if ordinary else _DEFAULTS.items():
                scopes.enter_context(getattr(jax, name)(value))
            if transformed:
                return _on_automatic_axes(function, args, kwargs)
            if not mesh.empty:
                # On the caller's mesh each device would repeat all the work. It stays in force
                # only for a user's function that closes over arrays on it.
                with suppress(ValueError), jax.set_mesh(None):
                    return function(*args, **kwargs)
            return function(*args, **kwargs)

    return cast(F, call)


def _on_automatic_axes(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """On a mesh's explicit axes every gather and reshape must say how its output is sharded."""
    tracers, with_tracers = _tracers_in((args, kwargs))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in tracers)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args, **kwargs)
    rebuilders = []

    def of_tracers(tracers: list[Any]) -> list[Any]:
        args, kwargs = with_tracers(tracers)
        outputs, rebuild = _tracers_in(function(*args, **kwargs))
        rebuilders.append(rebuild)
        return outputs

    automatic = jax.sharding.auto_axes(of_tracers, axes=mesh.explicit_axes, out_sharding=jax.P())
    with jax.sharding.use_abstract_mesh(mesh):
        try:
            outputs = automatic(tracers)
        except ValueError:
            # A user's function may close over arrays on the explicit axes, which must then stay.
            outputs = of_tracers(jax.reshard(tracers, jax.P()))
    return rebuilders[-1](outputs)


def _tracers_in(tree: PyTree) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """With a function that puts others in their places. What holds none is not taken apart."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: not is_traced(node))
    places = [i for i, leaf in enumerate(leaves) if is_traced(leaf)]

    def rebuild(others: list[Any]) -> Any:
        new = dict(zip(places, others, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    return [leaves[i] for i in places], rebuild


def entry_points(cls: type[T]) -> type[T]:
    """Make an entry point of each public method and property of a class."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name != "__repr__":
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, property(entry_point(member.fget)))
        elif inspect.isfunction(member):
            setattr(cls, name, entry_point(member))
    return cls
