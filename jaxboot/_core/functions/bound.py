"""Users' functions as arguments of jitted code, and records of what they computed.

``jit`` takes only arrays and static values. A ``Function`` splits a callable and the arguments
bound to it into those two, so that new data of the same shape compiles nothing. A ``Trace`` keeps a
function's jaxpr, so that it can be replayed later and told apart from an older version.
"""

import hashlib
import zlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprTypeError, check_jaxpr

from jaxboot._core.functions.callbacks import with_wide_callbacks
from jaxboot._core.functions.fields import with_numeric_fields
from jaxboot._core.inputs.columns import is_table, read_column, split_columns
from jaxboot._core.tree import Setting, Tree, static
from jaxboot._core.types import Numbers, PyTree, UserFunction, default_float, is_traced

T = TypeVar("T")


class Function(Tree):
    """A callable with its last arguments bound, as a pytree.

    The callable and the arguments are flattened together into ``structure``. Each leaf then has a
    place in two lists of equal length. An array or float lies in ``arrays`` and is traced, anything
    else lies in ``others`` and is static, and the other list holds None there. So the arrays of a
    callable pytree such as ``jax.tree_util.Partial`` are traced too. Each static leaf is the
    ``value`` of a ``Setting``, a wrapper that makes it hashable.
    """

    arrays: list[Numbers]
    structure: PyTree = static()
    others: tuple[Setting | None, ...] = static()

    @classmethod
    def of(cls, function: UserFunction, *last: PyTree) -> "Function":
        """Bind ``last``, so that a call with ``*first`` gives ``function(*first, *last)``."""
        leaves, structure = jax.tree.flatten((function, last))
        numeric = jax.Array | np.ndarray | np.generic | float
        arrays = [leaf if isinstance(leaf, numeric) else None for leaf in leaves]
        others = tuple(None if isinstance(leaf, numeric) else Setting(leaf) for leaf in leaves)
        return cls(arrays, structure, others)

    def frozen(self) -> "Function":
        """Return a copy in which the concrete arrays are static, and only tracers are leaves.

        NumPy can then read those arrays inside a trace, but new values compile again. Metropolis
        falls back on this for a density that applies NumPy to its data.
        """
        arrays: list[Numbers] = []
        others: list[Setting | None] = []
        for array, other in zip(self.arrays, self.others, strict=True):
            if is_traced(array):
                arrays.append(array)
                others.append(other)
            else:
                arrays.append(None)
                others.append(Setting(array) if other is None else other)
        return Function(arrays, self.structure, tuple(others))

    @property
    def identity(self) -> Hashable:
        """A key for the function that is the same for every size of its arguments.

        Each user's function is checked to give the same answer traced as in Python. A pass is
        remembered under this key, so that the check is not repeated for each new size of data. It
        leaves out the arrays, and also whole numbers, which are usually sizes.
        """
        settings = (other for other in self.others if other is not None)
        return self.structure, tuple(x for x in settings if type(x.value) is not int)

    def unpack(self) -> tuple[UserFunction, tuple[PyTree, ...]]:
        """Return the callable and the tuple of its bound arguments.

        This undoes ``of``, for code that must inspect the callable or call it with no conversion of
        its result.
        """
        leaves = [
            other.value if array is None and other is not None else array
            for array, other in zip(self.arrays, self.others, strict=True)
        ]
        return jax.tree.unflatten(self.structure, leaves)

    @np.errstate(over="ignore")
    def checksum(self) -> int:
        """Return a 32-bit checksum of the bound arrays and of the tables' numeric columns.

        It reveals a change of data where the function's own values cannot, since they are random.
        The numbers are read as float32, to which JAX may narrow them without changing their sense.
        """
        arrays = [array for array in self.arrays if array is not None]
        for other in self.others:
            if other is not None and is_table(other.value) and hasattr(other.value, "__array__"):
                arrays += map(read_column, split_columns(other.value))
        total = 0
        for array in arrays:
            dtype = getattr(array, "dtype", float)
            if any(jax.dtypes.issubdtype(dtype, kind) for kind in (np.floating, np.integer, bool)):
                total = zlib.crc32(np.ma.filled(array, 0).astype(np.float32).tobytes(), total)
        return total

    def call_as_bound(self) -> PyTree:
        """Call the function on its bound arguments alone, and return its result as it is.

        This is for the library's own functions, which are bound only to pass through ``jit``.
        ``__call__`` is for users', and also sets the precision and converts result objects.
        """
        function, args = self.unpack()
        return function(*args)

    def __call__(self, *first: PyTree, **keywords: PyTree) -> PyTree:
        """Call the function, and reduce any result object that it returns to its numeric fields.

        Such an object, as SciPy's tests return, is no pytree of numbers and could not leave a
        trace.
        """
        function, last = self.unpack()
        # A user's own jit may trace this after our call, and its scope of precision, has ended.
        with jax.default_matmul_precision("highest"):
            return with_numeric_fields(function(*first, *last, **keywords))


class Trace(NamedTuple):
    """What a function computed, on arguments of some shapes, at the time that it was traced."""

    jaxpr: Jaxpr
    constants: list[Any]  # the arrays that it closed over
    outputs: PyTree  # their shapes and types

    @classmethod
    def of(cls, function: UserFunction, *args: PyTree) -> "Trace":
        """Trace ``function(*args)``, with copies of the NumPy arrays that it closes over.

        JAX remembers its conversion of such an array for as long as any compiled function uses it,
        whatever the x64 mode, and a trace in the other mode then comes out ill-typed. With copies,
        the library's programs pin no conversion. One that the user's own ``jit`` has pinned is
        converted back.
        """
        # JAX would otherwise reuse its trace of the same function, whose variables may differ now.
        closed, outputs = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
        try:
            check_jaxpr(closed.jaxpr)
            is_ill_typed = False
        except (TypeError, JaxprTypeError):
            is_ill_typed = True

        def copy(constant: PyTree) -> PyTree:
            if isinstance(constant, jax.Array) or not hasattr(constant, "__array__"):
                return constant
            array = np.array(constant)
            if is_ill_typed and array.dtype.kind == "f":
                return array.astype(default_float())
            return array

        constants = list(map(copy, closed.consts))
        # From JAX 0.12 a jaxpr holds its constants itself, so it too must get the copies.
        return cls(closed.replace(consts=constants).jaxpr, constants, outputs)

    def __call__(self, *args: PyTree) -> PyTree:
        """Replay the trace on arguments of the shapes for which it was made.

        The user's Python does not run again, so later changes to its variables have no effect. In
        x64 mode its callbacks to Python are first rewritten, so that they keep 64-bit values.
        """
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
            if isinstance(constant, jax.Array):
                # It cannot change, so its identity stands for its values.
                digest.update(b"%d" % id(constant))
            else:
                digest.update(np.asarray(constant).tobytes())
        return digest.hexdigest()


def with_copied_constants(compute: Callable[[], T]) -> T:
    """Return ``compute()`` inside a trace, on copies of the NumPy arrays that it closes over.

    Metropolis calls a user's density or model through this, since one run may trace it in float32
    and the next in float64. ``Trace.of`` explains why the copies are needed.
    """
    return Trace.of(compute)()
