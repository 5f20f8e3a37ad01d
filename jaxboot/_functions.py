"""Users' functions as arguments of a jitted driver."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprTypeError, check_jaxpr

from jaxboot._backend import is_traced, pytree, static
from jaxboot._inputs import default_float

T = TypeVar("T")


class UntraceableError(TypeError):
    """A user's function needs concrete values."""


class _ByIdentity:
    """Makes any callable hashable. Two lookups of one bound method count as the same."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parts = getattr(function, "__self__", None), getattr(function, "__func__", function)
        self.identity = tuple(map(id, parts))

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.identity == other.identity


def hashable(value: Any) -> Hashable:
    """What stands for a setting in the key of a compiled kernel."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, list | dict):
        leaves, structure = jax.tree.flatten(value)
        return structure, *map(hashable, leaves)
    return value if isinstance(value, Hashable) else _ByIdentity(value)


@pytree
class Function:
    """A callable with its last arguments.

    Their arrays are leaves, as are those of a callable pytree such as ``jax.tree_util.Partial``.
    Everything else is static.
    """

    arrays: list[Any]
    structure: Any = static()
    others: tuple[Any, ...] = static()

    @classmethod
    def of(cls, function: Any, *last: Any) -> "Function":
        leaves, structure = jax.tree.flatten((function, last))
        numeric = jax.Array | np.ndarray | np.generic | float
        arrays = [leaf if isinstance(leaf, numeric) else None for leaf in leaves]
        others = tuple(
            None if isinstance(leaf, numeric) else _ByIdentity(leaf) if callable(leaf) else leaf
            for leaf in leaves
        )
        return cls(arrays, structure, others)

    @property
    def identity(self) -> Hashable:
        """The same for every size of its arguments, of which whole numbers are usually some."""
        return self.structure, tuple(x for x in self.others if type(x) is not int)

    def unpack(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        others = (x.function if isinstance(x, _ByIdentity) else x for x in self.others)
        leaves = [
            x if array is None else array for array, x in zip(self.arrays, others, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *first: Any, **keywords: Any) -> Any:
        function, last = self.unpack()
        # Under vmap a user's X @ beta becomes a matrix product, which a GPU would run in TF32.
        with jax.default_matmul_precision("highest"):
            return function(*first, *last, **keywords)


def isolated(compute: Callable[[], T]) -> T:
    """``compute()``, traced with copies of the NumPy arrays that it closes over.

    JAX remembers its conversion of such an array for as long as any compiled function uses it,
    whatever the x64 mode, and a trace in the other mode then comes out ill-typed. With copies, our
    kernels pin no conversion. One that the user's own ``jit`` has pinned is converted back.
    """
    closed, shapes = jax.make_jaxpr(lambda: compute(), return_shape=True)()
    try:
        check_jaxpr(closed.jaxpr)
        stale = False
    except (TypeError, JaxprTypeError):
        stale = True

    def copy(constant: Any) -> Any:
        if isinstance(constant, jax.Array) or not hasattr(constant, "__array__"):
            return constant
        array = np.array(constant)
        return array.astype(default_float()) if stale and array.dtype.kind == "f" else array

    outputs = jax.core.eval_jaxpr(closed.jaxpr, list(map(copy, closed.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def inspect_call(name: str, function: Any, *args: Any) -> tuple[str, bool]:
    """A fingerprint of what a pytree function computes now, and if it closes over tracers.

    ``jit`` knows a function by its identity, and would go on using the old value of a global
    variable or attribute that has changed since. As a static argument, the fingerprint stops that.
    """
    try:
        jaxpr = jax.make_jaxpr(lambda f, *a: f(*a))(function, *args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UntraceableError(
            f"JAX cannot trace {name}. Write it with jax.numpy in place of NumPy, and with "
            "jnp.where in place of if statements and boolean indexing. Arrays that it closes over "
            "must be NumPy's or JAX's, not pandas'."
        ) from error
    except Exception as error:
        error.add_note(
            f"This arose in {name}. A DataFrame reaches it as a 2-D array; to keep the names of "
            "its columns, pass dict(frame)."
        )
        raise
    digest = hashlib.blake2b(str(jaxpr).encode())
    for constant in jaxpr.consts:
        immutable = isinstance(constant, jax.Array)
        digest.update(b"%d" % id(constant) if immutable else np.asarray(constant).tobytes())
    return digest.hexdigest(), is_traced(jaxpr.consts)
