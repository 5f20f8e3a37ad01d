"""Public calls give one answer, whatever JAX settings surround them."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any, TypeVar, cast

import jax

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
    "transfer_guard_host_to_device": None,
    "transfer_guard_device_to_device": None,
    "transfer_guard_device_to_host": None,
}
_current_values = attrgetter(*(f"jax_{name}" for name in _DEFAULTS))
_DEFAULT_VALUES = tuple(_DEFAULTS.values())


@contextmanager
def _default_settings() -> Iterator[None]:
    with ExitStack() as scopes:
        for name, value in _DEFAULTS.items():
            scopes.enter_context(getattr(jax, name)(value))
        # JAX refuses this inside a transformation, where the caller's mesh must stay in force.
        with suppress(ValueError):
            scopes.enter_context(jax.set_mesh(None))
        yield


def entry_point(function: F) -> F:
    """Run ``function`` under JAX's default settings, but for x64 and the default device."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Entering the scopes would cost a single bandit decision a fifth of its time.
        usual = _current_values(jax.config) == _DEFAULT_VALUES
        if usual and jax.sharding.get_abstract_mesh().empty:
            return function(*args, **kwargs)
        with _default_settings():
            return function(*args, **kwargs)

    return cast(F, call)


def entry_points(cls: type[T]) -> type[T]:
    """Make an entry point of each public method and property of a class."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name not in ("__call__", "__post_init__", "__repr__"):
            continue
        if isinstance(member, property) and member.fget:
            setattr(cls, name, property(entry_point(member.fget)))
        elif inspect.isfunction(member):
            setattr(cls, name, entry_point(member))
    return cls
