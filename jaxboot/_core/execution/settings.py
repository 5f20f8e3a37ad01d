"""Public calls give one answer, whatever JAX settings surround them.

A user may have turned on strict promotion, ``debug_nans`` or a transfer guard, or set a mesh. The
library's kernels, which are its compiled functions, are written for JAX's defaults. So each public
function is wrapped by ``entry_point``, which restores those for the length of the call.
"""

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
_PLAIN_DEFAULTS = {
    "numpy_dtype_promotion": "standard",
    "numpy_rank_promotion": "allow",
    "debug_nans": False,
    "debug_infs": False,
    "disable_jit": False,
}
_DEFAULTS = {**_PLAIN_DEFAULTS, "transfer_guard": "allow"}

# The transfer guard is set by one scope, but read as three options, which are None until it is set.
_current_values = attrgetter(
    *(f"jax_{name}" for name in _PLAIN_DEFAULTS),
    "jax_transfer_guard_host_to_device",
    "jax_transfer_guard_device_to_device",
    "jax_transfer_guard_device_to_host",
)
# What ``_current_values`` reads from ``jax.config`` when there is nothing to restore.
_DEFAULT_VALUES = {(*_PLAIN_DEFAULTS.values(), guard, guard, guard) for guard in (None, "allow")}


def entry_point(function: F) -> F:
    """Run ``function`` under JAX's default settings, but for x64 and the default device.

    Matrix products keep their full precision, where a GPU would round the factors to ten bits. That
    covers users' functions and hooks, since those run within the call. A hook is a method that a
    user's subclass overrides.

    Under a mesh ``function`` may be called twice. So a hook that draws from a ``Noise``, the source
    of random numbers that moves on with each draw, must not be an entry point.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return under_default_settings(args, kwargs)

    def under_default_settings(args: Any, kwargs: Any) -> Any:
        has_defaults = _current_values(jax.config) in _DEFAULT_VALUES
        transformed = is_transformed()  # whether this is inside the user's jit, vmap or grad
        mesh = jax.sharding.get_abstract_mesh()
        # Entering the scopes would cost a single bandit decision a fifth of its time.
        if has_defaults and mesh.empty and not transformed:
            return function(*args, **kwargs)
        with ExitStack() as scopes:
            if not has_defaults:
                for name, value in _DEFAULTS.items():
                    scopes.enter_context(getattr(jax, name)(value))
            if transformed:
                return _on_automatic_axes(function, args, kwargs)
            if not mesh.empty:
                # On the caller's mesh each device would repeat all the work. It stays in force
                # only for a user's function that closes over arrays on it, which raises a
                # ValueError without it and is then called again.
                with suppress(ValueError), jax.set_mesh(None):
                    return function(*args, **kwargs)
            return function(*args, **kwargs)

    return cast(F, call)


def _on_automatic_axes(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Call ``function`` inside a trace, with any explicit mesh axes made automatic.

    On explicit axes every gather and reshape must say how its output is sharded, which the kernels
    do not. On automatic axes the compiler decides. The outputs are replicated. ``auto_axes`` takes
    only arrays, so the tracers are taken out of the arguments and the result, and then put back.
    """
    tracers, with_tracers = _tracers_in((args, kwargs))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in tracers)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*args, **kwargs)
    rebuilders = []  # for each call of ``of_tracers``, what makes its result from the tracers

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
    """Return the tracers of ``tree``, and a function that rebuilds it with others in their places.

    A subtree that holds no tracer is not taken apart. This lets arguments and results of any kind
    pass through ``auto_axes``, which takes only arrays.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: not is_traced(node))
    places = [i for i, leaf in enumerate(leaves) if is_traced(leaf)]

    def rebuild(others: list[Any]) -> Any:
        new_leaves = list(leaves)
        for place, other in zip(places, others, strict=True):
            new_leaves[place] = other
        return jax.tree.unflatten(structure, new_leaves)

    return [leaves[i] for i in places], rebuild


def entry_points(cls: type[T]) -> type[T]:
    """Make an entry point of each public method and property of a class.

    It decorates the classes that users hold, such as results, chains and policies, whose methods
    also run kernels. ``__repr__`` counts as public, since it may compute what it shows.
    """
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name != "__repr__":
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, property(entry_point(member.fget)))
        elif inspect.isfunction(member):
            setattr(cls, name, entry_point(member))
    return cls
