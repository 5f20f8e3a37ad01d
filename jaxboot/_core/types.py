"""Names for the kinds of value that pass through the package, and tests of which one a value is.

Much of the package is written once for two ways to run. An eager call has concrete values, and
works on them in NumPy and float64. A traced call is inside a JAX transformation, and works in
``jax.numpy``.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

AnyArray: TypeAlias = np.ndarray | jax.Array  # NumPy's in an eager call, and JAX's in a trace
SameArray = TypeVar("SameArray", bound=AnyArray)  # of the kind that the function was given
Flag: TypeAlias = AnyArray | np.bool_ | bool
# As in typeshed's MaybeNone, the Any lets mypy check each use of these as an array's, without
# asking for a test of a case that the caller has ruled out.
OptionalArray: TypeAlias = AnyArray | Any  # or None
Numbers: TypeAlias = AnyArray | Any  # or a scalar

# Python's types cannot spell these out, so the names say what is meant.
Data: TypeAlias = Any  # numbers or labels as users hold them: lists, arrays, columns, tables
PyTree: TypeAlias = Any  # arrays in nested tuples, dicts or registered classes
Count: TypeAlias = Any  # a Python integer, or a traced one
Device: TypeAlias = Any
UserFunction: TypeAlias = Callable[..., PyTree]
Shape: TypeAlias = tuple[int, ...]


def is_traced(*trees: PyTree) -> bool:
    """Tell whether any leaf of these pytrees is a tracer of ``jit``, ``vmap`` or ``grad``.

    A tracer has no value yet, so code asks this before it reads one, branches on it or gives it to
    NumPy.
    """
    return any(isinstance(leaf, Tracer) for leaf in jax.tree_util.tree_leaves(trees))


def namespace(*arrays: PyTree) -> ModuleType:
    """Return ``jax.numpy`` if any leaf of the arguments is a JAX array, and otherwise NumPy.

    Code that serves both ways to run calls its array functions through the result, as ``xp``.
    """
    if {np.ndarray}.issuperset(map(type, arrays)):  # a small job asks this dozens of times
        return np
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)) else np


def default_float() -> np.dtype:
    """Return float64 if JAX's x64 mode is on, and otherwise float32.

    It is the precision of work for which neither the user nor the data has chosen one.
    """
    return jax.dtypes.canonicalize_dtype(float)


def float_type(array: AnyArray) -> np.dtype:
    """Return the type to compute in: float64 for NumPy's arrays, and at least float32 for JAX's.

    Sums in half precision would lose their digits, and the host can always afford float64. A JAX
    array of integers or booleans gets JAX's default float.
    """
    if not isinstance(array, jax.Array) or array.dtype == np.float64:
        return np.dtype(np.float64)
    return np.dtype(np.float32) if jnp.issubdtype(array.dtype, jnp.floating) else default_float()


def traced_float(tree: PyTree) -> np.dtype:
    """Return the type in which a traced call computes: that of its traced arrays, if it has any.

    Otherwise it is JAX's default float. Concrete arrays beside tracers have no say, since NumPy's
    float64 would widen a float32 computation.
    """
    types = [float_type(x) for x in jax.tree.leaves(tree) if isinstance(x, Tracer)]
    return np.result_type(*types) if types else default_float()


def as_float(array: SameArray) -> SameArray:
    """Convert an array to its ``float_type``, with no copy if it already has that.

    Statistics do this before any arithmetic on data that may be integers, booleans or half floats.
    """
    return cast(SameArray, array.astype(float_type(array), copy=False))
