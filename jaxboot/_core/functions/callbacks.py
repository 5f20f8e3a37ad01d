"""Calls from compiled code back to Python, with 64-bit values intact.

XLA makes them on threads of its own, where a scope of ``jax.enable_x64`` is not in force, and JAX
would narrow whatever passes. So such values cross as pairs of 32-bit words.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxboot._core.types import AnyArray, UserFunction


def inner_jaxprs(equation: JaxprEqn) -> Iterator[Jaxpr]:
    for parameter in equation.params.values():
        for value in parameter if isinstance(parameter, tuple) else (parameter,):
            if isinstance(jaxpr := getattr(value, "jaxpr", value), Jaxpr):
                yield jaxpr


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """With those inside its loops, branches and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def call_back(
    function: UserFunction, results: list[Any], *arrays: AnyArray, vmap_method: str | None
) -> list[AnyArray]:
    """``jax.pure_callback`` for a function from NumPy arrays to a list of them."""
    types, x64 = [array.dtype for array in arrays], jax.enable_x64.value

    def on_words(*words: AnyArray) -> list[np.ndarray]:
        inputs = [
            np.array(x).view(dtype)[..., 0] if _is_wide(dtype) else np.array(x)
            for x, dtype in zip(words, types, strict=True)
        ]
        with jax.enable_x64(x64):
            outputs = zip(function(*inputs), results, strict=True)
            typed = [np.array(x, like.dtype, order="C") for x, like in outputs]
        return [x[..., None].view(np.uint32) if _is_wide(x.dtype) else x for x in typed]

    def to_words(values: list[AnyArray]) -> list[AnyArray]:
        return [lax.bitcast_convert_type(x, np.uint32) if _is_wide(x.dtype) else x for x in values]

    shapes = jax.eval_shape(to_words, results)
    words = jax.pure_callback(on_words, shapes, *to_words(list(arrays)), vmap_method=vmap_method)
    return [
        lax.bitcast_convert_type(x, like.dtype) if _is_wide(like.dtype) else x
        for x, like in zip(words, results, strict=True)
    ]


def _is_wide(dtype: np.dtype) -> bool:
    return dtype in (np.float64, np.int64, np.uint64)


def with_wide_callbacks(value: Any) -> Any:
    """A trace, or any parameter of one, with ``call_back`` for each ``jax.pure_callback``."""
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
    options = equation.params
    if equation.primitive.name != "pure_callback":
        return equation.replace(params={k: with_wide_callbacks(v) for k, v in options.items()})
    inputs, results = (
        [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in variables]  # type: ignore[attr-defined]
        for variables in (equation.invars, equation.outvars)
    )

    def on_jax_arrays(*arrays: AnyArray) -> list[AnyArray]:
        return options["callback"](*jax.device_put(arrays, jax.local_devices(backend="cpu")[0]))

    def call(*arrays: AnyArray) -> list[AnyArray]:
        return call_back(on_jax_arrays, results, *arrays, vmap_method=options["vmap_method"])

    [wide] = jax.make_jaxpr(jax.jit(call))(*inputs).eqns
    return wide.replace(invars=equation.invars, outvars=equation.outvars)
