"""JAX's loops, in a form that also works inside a user's ``shard_map``.

There a value's type says over which mesh axes it varies, and a loop's carry must keep its type.
A carry that starts from zeros and takes in a shard's data has to be declared varying first.

All the library's compiled code takes its loops from here. Outside ``shard_map`` these are just
JAX's.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxboot._core.types import PyTree

T = TypeVar("T")


def in_shard_map() -> bool:
    """Tell whether the caller is being traced inside a ``shard_map``.

    Only there do types record variation, so elsewhere no carry needs to be declared varying.
    """
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_as(tree: T, like: PyTree) -> T:
    """Declare each array of ``tree`` to vary over the mesh axes that its match in ``like`` does.

    No value changes, only its type. A carry or a branch's result that was made from constants can
    then stand where one made from a shard's data does.
    """
    if not in_shard_map():
        return tree

    def cast(array: Array, model: Any) -> Array:
        wanted = jax.typeof(model).manual_axis_type.varying
        held = jax.typeof(array).manual_axis_type.varying
        return lax.pcast(array, tuple(sorted(wanted - held)), to="varying")

    return jax.tree.map(cast, tree, like)


def _settled(carry: T, step: Callable[[T], T]) -> T:
    """Return ``carry``, declared to vary over every mesh axis that ``step`` will make it vary over.

    One part of a carry may pass its variation on to another, so this goes on until none changes.
    """
    if not in_shard_map():
        return carry
    while True:
        widened = varying_as(carry, jax.eval_shape(step, carry))
        if jax.tree.all(jax.tree.map(lambda old, new: old is new, carry, widened)):
            return widened
        carry = widened


def scan(
    step: Callable[[T, Any], tuple[T, Any]],
    carry: T,
    xs: Any = None,
    length: int | None = None,
) -> tuple[T, Any]:
    """Run ``lax.scan``, with a carry that keeps its type inside ``shard_map``."""

    def first_step(carry: T) -> T:
        new_carry, _ = step(carry, jax.tree.map(lambda x: x[0], xs))
        return new_carry

    return lax.scan(step, _settled(carry, first_step), xs, length)


def while_loop(goes_on: Callable[[T], Any], step: Callable[[T], T], carry: T) -> T:
    """Run ``lax.while_loop``, with a carry that keeps its type inside ``shard_map``."""
    return lax.while_loop(goes_on, step, _settled(carry, step))


def fori_loop(first: Any, last: Any, step: Callable[[Array, T], T], carry: T) -> T:
    """Run ``lax.fori_loop``, with a carry that keeps its type inside ``shard_map``."""
    carry = _settled(carry, lambda carry: step(jax.numpy.asarray(first), carry))
    return lax.fori_loop(first, last, step, carry)


def repeat_while(goes_on: Callable[[T], Any], step: Callable[[T], T], carry: T, traced: bool) -> T:
    """Apply ``step`` while ``goes_on(carry)``: by ``while_loop`` if ``traced``, else in Python.

    So one algorithm, such as the search for a density's modes, serves both NumPy's arrays and a
    trace.
    """
    if traced:
        return while_loop(goes_on, step, carry)
    while goes_on(carry):
        carry = step(carry)
    return carry


def repeat_times(count: int, step: Callable[[Any, T], T], carry: T, traced: bool) -> T:
    """Apply ``step(number, carry)`` so many times: by ``fori_loop`` if ``traced``, else in Python.

    So one algorithm serves NumPy's arrays, and a trace that must not unroll its steps.
    """
    if traced:
        return fori_loop(0, count, step, carry)
    for number in range(count):
        carry = step(number, carry)
    return carry
