"""Users' functions as arguments of a jitted driver."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprTypeError, check_jaxpr

from jaxboot._core.functions.callbacks import with_wide_callbacks
from jaxboot._core.functions.fields import with_numeric_fields
from jaxboot._core.tree import Setting, Tree, static
from jaxboot._core.types import Numbers, PyTree, UserFunction, default_float, is_traced

T = TypeVar("T")


class Function(Tree):
    """A callable with its last arguments.

    Their arrays are leaves, as are those of a callable pytree such as ``jax.tree_util.Partial``.
    Everything else is static.
    """

    arrays: list[Numbers]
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
        # A user's own jit may trace this after our call, and its scope of precision, has ended.
        with jax.default_matmul_precision("highest"):
            return with_numeric_fields(function(*first, *last, **keywords))


class Trace(NamedTuple):
    """What a function computed, on arguments of some shapes, at the time that it was traced."""

    jaxpr: Jaxpr
    constants: list[Any]
    outputs: PyTree  # their shapes and types

    @classmethod
    def of(cls, function: UserFunction, *args: PyTree) -> "Trace":
        """Trace ``function(*args)``, with copies of the NumPy arrays that it closes over.

        JAX remembers its conversion of such an array for as long as any compiled function uses it,
        whatever the x64 mode, and a trace in the other mode then comes out ill-typed. With copies,
        our kernels pin no conversion. One that the user's own ``jit`` has pinned is converted back.
        """
        # JAX would otherwise reuse its trace of the same function, whose variables may differ now.
        closed, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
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

        constants = list(map(copy, closed.consts))
        # From JAX 0.12 a jaxpr holds its constants itself, so it too must get the copies.
        return cls(closed.replace(consts=constants).jaxpr, constants, outputs)

    def __call__(self, *args: PyTree) -> PyTree:
        jaxpr = with_wide_callbacks(self.jaxpr) if jax.enable_x64.value else self.jaxpr
        outputs = jax.core.eval_jaxpr(jaxpr, self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), outputs)

    def fingerprint(self) -> str:
        """Return a digest of what it computes.

        ``jit`` knows a function by its identity, and would go on using the old value of a global
        variable or an attribute that has changed since. As a static argument, this stops that.
        """
        digest = hashlib.blake2b(f"{self.jaxpr}{jax.tree.structure(self.outputs)}".encode())
        for constant in self.constants:
            immutable = isinstance(constant, jax.Array)
            digest.update(b"%d" % id(constant) if immutable else np.asarray(constant).tobytes())
        return digest.hexdigest()


def isolated(compute: Callable[[], T]) -> T:
    """Return ``compute()`` inside a trace, with the precautions of ``Trace.of``."""
    return Trace.of(compute)()
