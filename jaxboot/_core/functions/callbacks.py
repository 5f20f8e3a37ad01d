"""Calls from compiled code back to Python, with 64-bit values intact.

XLA makes them on threads of its own, where a scope of ``jax.enable_x64`` is not in force, and JAX
would narrow whatever passes. So a wide (64-bit) array crosses as its bits, with a new last axis of
two 32-bit words. ``call_back`` makes such a call, and ``with_wide_callbacks`` rewrites a user's
trace to use it.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxboot._core.types import AnyArray, UserFunction


def inner_jaxprs(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """Yield the jaxprs among an equation's parameters: its loop body, branches or callee.

    Whatever walks a whole trace, to find its callbacks or to estimate its cost, descends by this.
    """
    for parameter in equation.params.values():
        values = parameter if isinstance(parameter, tuple) else (parameter,)
        for value in values:
            jaxpr = getattr(value, "jaxpr", value)  # a closed jaxpr wraps a plain one
            if isinstance(jaxpr, Jaxpr):
                yield jaxpr


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield every equation of a jaxpr, with those inside its loops, branches and calls.

    A search for a callback must see them all, since one may lie at any depth.
    """
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def call_back(
    function: UserFunction, results: list[Any], *arrays: AnyArray, vmap_method: str | None
) -> list[AnyArray]:
    """Do as ``jax.pure_callback`` does, without narrowing 64-bit inputs or outputs.

    ``function`` takes NumPy arrays and returns a list of them, whose shapes and types ``results``
    gives. It runs in the caller's x64 mode.
    """
    input_types = [array.dtype for array in arrays]
    x64 = jax.enable_x64.value

    def on_words(*words: AnyArray) -> list[np.ndarray]:
        """Run in Python: decode the inputs, call the function, and encode its outputs."""
        inputs = [
            np.array(x).view(dtype)[..., 0] if _is_wide(dtype) else np.array(x)
            for x, dtype in zip(words, input_types, strict=True)
        ]
        with jax.enable_x64(x64):
            outputs = zip(function(*inputs), results, strict=True)
            typed = [np.array(x, like.dtype, order="C") for x, like in outputs]
        return [x[..., None].view(np.uint32) if _is_wide(x.dtype) else x for x in typed]

    def to_words(values: list[AnyArray]) -> list[AnyArray]:
        return [lax.bitcast_convert_type(x, np.uint32) if _is_wide(x.dtype) else x for x in values]

    output_shapes = jax.eval_shape(to_words, results)
    input_words = to_words(list(arrays))
    output_words = jax.pure_callback(on_words, output_shapes, *input_words, vmap_method=vmap_method)
    return [
        lax.bitcast_convert_type(x, like.dtype) if _is_wide(like.dtype) else x
        for x, like in zip(output_words, results, strict=True)
    ]


def _is_wide(dtype: np.dtype) -> bool:
    """Tell whether arrays of this type have 64 bits, and so must cross a callback as words."""
    return dtype in (np.float64, np.int64, np.uint64)


def with_wide_callbacks(value: Any) -> Any:
    """Return a jaxpr in which each ``jax.pure_callback``, at any depth, goes by ``call_back``.

    It recurses through equations' parameters, so ``value`` may also be a closed jaxpr, a tuple, or
    anything else, which is returned as it is. A user's function is replayed through this when the
    library runs it in float64, since its own callbacks would otherwise be narrowed.
    """
    if type(value) is tuple:
        return tuple(map(with_wide_callbacks, value))
    if isinstance(value, Jaxpr):
        if all(each.primitive.name != "pure_callback" for each in equations(value)):
            return value
        return value.replace(eqns=list(map(_widened, value.eqns)))
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=with_wide_callbacks(value.jaxpr))
    return value


def _widened(equation: JaxprEqn) -> JaxprEqn:
    """Return an equation that does the same, but whose callbacks keep 64-bit values.

    A callback becomes a jitted ``call_back`` of the same Python function, wired to the same
    variables. Any other equation has the jaxprs inside it rewritten.
    """
    params = equation.params
    if equation.primitive.name != "pure_callback":
        rewritten = {name: with_wide_callbacks(value) for name, value in params.items()}
        return equation.replace(params=rewritten)
    inputs = [_shape_and_type(variable) for variable in equation.invars]
    results = [_shape_and_type(variable) for variable in equation.outvars]

    def on_jax_arrays(*arrays: AnyArray) -> list[AnyArray]:
        # jax.pure_callback gives a user's function JAX arrays on the CPU, and so must this.
        cpu = jax.local_devices(backend="cpu")[0]
        return params["callback"](*jax.device_put(arrays, cpu))

    def call(*arrays: AnyArray) -> list[AnyArray]:
        return call_back(on_jax_arrays, results, *arrays, vmap_method=params["vmap_method"])

    # Under jit the whole call is one equation, which can take the place of the old one.
    [wide] = jax.make_jaxpr(jax.jit(call))(*inputs).eqns
    return wide.replace(invars=equation.invars, outvars=equation.outvars)


def _shape_and_type(variable: Any) -> jax.ShapeDtypeStruct:
    """Describe a variable of a jaxpr, so that the callback's replacement can be traced for it."""
    return jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype)
