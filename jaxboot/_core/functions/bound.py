"""Users' functions as arguments of a jitted driver."""

import hashlib
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprTypeError, check_jaxpr

from jaxboot._core.functions.callbacks import with_wide_callbacks
from jaxboot._core.functions.fields import with_numeric_fields
from jaxboot._core.tree import Setting, Tree, static
from jaxboot._core.types import AnyArray, PyTree, UserFunction, default_float, is_traced

T = TypeVar("T")


class UntraceableError(TypeError):
    """A user's function needs concrete values."""


class Function(Tree):
    """A callable with its last arguments.

    Their arrays are leaves, as are those of a callable pytree such as ``jax.tree_util.Partial``.
    Everything else is static.
    """

    arrays: list[AnyArray]
    structure: PyTree = static()
    others: tuple[Setting | None, ...] = static()

    @classmethod
    def of(cls, function: UserFunction, *last: PyTree) -> "Function":
        leaves, structure = jax.tree.flatten((function, last))
        numeric = jax.Array | np.ndarray | np.generic | float
        arrays = [leaf if isinstance(leaf, numeric) else None for leaf in leaves]
        others = tuple(None if isinstance(leaf, numeric) else Setting(leaf) for leaf in leaves)
        return cls(arrays, structure, others)

    def frozen(self) -> "Function":
        """With its concrete arrays as constants, which NumPy can read but which compile again."""
        pairs = list(zip(self.arrays, self.others, strict=True))
        arrays = [array if is_traced(array) else None for array, _ in pairs]
        others = (x or (None if is_traced(array) else Setting(array)) for array, x in pairs)
        return Function(arrays, self.structure, tuple(others))

    @property
    def identity(self) -> Hashable:
        """The same for every size of its arguments, of which whole numbers are usually some."""
        return self.structure, tuple(x for x in self.others if x and type(x.value) is not int)

    def unpack(self) -> tuple[UserFunction, tuple[PyTree, ...]]:
        others = (x and x.value for x in self.others)
        leaves = [
            x if array is None else array for array, x in zip(self.arrays, others, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *first: PyTree, **keywords: PyTree) -> PyTree:
        function, last = self.unpack()
        # Under vmap a user's X @ beta becomes a matrix product, which a GPU would run in TF32.
        with jax.default_matmul_precision("highest"):
            return with_numeric_fields(function(*first, *last, **keywords))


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

    def copy(constant: PyTree) -> PyTree:
        if isinstance(constant, jax.Array) or not hasattr(constant, "__array__"):
            return constant
        array = np.array(constant)
        return array.astype(default_float()) if stale and array.dtype.kind == "f" else array

    jaxpr = with_wide_callbacks(closed.jaxpr) if jax.enable_x64.value else closed.jaxpr
    outputs = jax.core.eval_jaxpr(jaxpr, list(map(copy, closed.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


class Trace(NamedTuple):
    jaxpr: ClosedJaxpr
    fingerprint: str = ""
    closes_over_tracers: bool = False
    outputs: PyTree = None  # their shapes and types


def inspect_call(name: str, function: UserFunction, *args: PyTree) -> Trace:
    """The trace of a pytree function, with a fingerprint of what it computes now.

    ``jit`` knows a function by its identity, and would go on using the old value of a global
    variable or attribute that has changed since. As a static argument, the fingerprint stops that.
    """
    try:
        jaxpr, outputs = jax.make_jaxpr(lambda f, *a: f(*a), return_shape=True)(function, *args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise UntraceableError(
            f"JAX cannot trace {name}. Write it with jax.numpy in place of NumPy, and with "
            "jnp.where in place of if statements and boolean indexing. Arrays that it closes over "
            "must be NumPy's or JAX's, not pandas'. Or wrap it in jb.on_host, to run it in Python."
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
    return Trace(jaxpr, digest.hexdigest(), is_traced(jaxpr.consts), outputs)
