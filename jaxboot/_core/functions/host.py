"""Users' functions that run on the host, in Python, because JAX cannot trace them.

``on_host`` marks such a function. On concrete values it is simply called with NumPy arrays. Inside
a trace it becomes a callback from the compiled program to Python.
"""

import functools
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxboot._core.functions.callbacks import call_back, equations
from jaxboot._core.functions.fields import with_numeric_fields
from jaxboot._core.types import AnyArray, PyTree, UserFunction, default_float, is_traced

# The name of the jitted call around each callback, by which ``calls_the_host`` finds it in a trace.
_NAME = "jaxboot_on_host"


class OnHost:
    """A function that always runs in Python. ``on_host`` makes one, and explains its attributes."""

    def __init__(
        self, function: UserFunction, like: PyTree, vectorized: bool = False, pool: Any = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.like = like
        self.vectorized = vectorized
        self.pool = pool

    def __call__(self, *args: PyTree, **keywords: PyTree) -> PyTree:
        """Call the function on one set of arguments: at once, or by a callback if any is traced.

        A ``vectorized`` function expects a batch, so it gets a batch of one, whose answer is taken
        out.
        """
        if is_traced(args, keywords):
            return self._call_from_trace(args, keywords)
        args, keywords = jax.tree.map(_as_numpy, (args, keywords))
        if not self.vectorized:
            return self.function(*args, **keywords)
        batch_of_one = jax.tree.map(lambda leaf: np.asarray(leaf)[None], args[0])
        return jax.tree.map(itemgetter(0), self.function(batch_of_one, *args[1:], **keywords))

    def _call_from_trace(self, args: tuple[PyTree, ...], keywords: dict[str, PyTree]) -> PyTree:
        """Put a callback in the trace, which runs the function once the values are known.

        Only the traced leaves of the arguments pass through the callback. The others stay in
        Python as they are. A result object, such as SciPy's, is reduced to its numeric fields.
        Every output is of JAX's default float type.
        """
        leaves, structure = jax.tree.flatten((args, keywords))
        traced_places = [place for place, leaf in enumerate(leaves) if is_traced(leaf)]
        tracers = [leaves[place] for place in traced_places]
        # The callback outlives the trace, so it must hold no tracer.
        concrete_leaves = [None if is_traced(leaf) else leaf for leaf in leaves]

        def evaluate(*arrays: np.ndarray) -> PyTree:
            """Call the function with ``arrays`` in the places of the tracers."""
            filled = list(concrete_leaves)
            for place, array in zip(traced_places, arrays, strict=True):
                filled[place] = array[()]  # an array with no axes becomes a scalar
            args, keywords = jax.tree.unflatten(structure, filled)
            return with_numeric_fields(self(*args, **keywords))

        like = _probe(evaluate, tracers) if self.like is None else self.like
        examples, output_structure = jax.tree.flatten(with_numeric_fields(like))
        results = [jax.ShapeDtypeStruct(np.shape(x), default_float()) for x in examples]

        def call(*arrays: AnyArray) -> list[AnyArray]:
            def flat(*arrays: np.ndarray) -> list[AnyArray]:
                return jax.tree.leaves(evaluate(*arrays))

            # This is jax.pure_callback, with 64-bit values kept intact.
            return call_back(flat, results, *arrays, vmap_method="sequential")

        call.__name__ = _NAME
        return jax.tree.unflatten(output_structure, jax.jit(call)(*tracers))

    def __repr__(self) -> str:
        return f"on_host({self.function!r})"


def on_host(
    function: UserFunction, *, like: PyTree = None, vectorized: bool = False, pool: Any = None
) -> OnHost:
    """Run a density or a statistic in Python, on NumPy arrays, also under ``jit``.

    An eager call does this by itself for a function that JAX cannot trace faithfully. Ask for it
    when the call is traced, when a density is a random estimate, or when a statistic wants its
    DataFrame.

    Args:
        like: An example of what the function returns. Without one, a trace may call the function
            on made-up values to learn its shape.
        vectorized: Its first argument is a batch of positions along the first axis of each array,
            and it returns a value for each. Metropolis then calls it once for all its chains.
        pool: Anything with a ``map`` method, such as an executor, over which Metropolis spreads
            its calls. Processes need a function that can be pickled.

    Returns:
        A function with the same arguments but no batch axis, which traced code may call too. It
        has no derivative.

    >>> from scipy import stats
    >>> cdf = jb.on_host(stats.norm.cdf)
    >>> jax.jit(cdf)(jnp.zeros(2))
    Array([0.5, 0.5], dtype=float32)
    """
    if not callable(function):
        raise TypeError(f"on_host takes a function, not {type(function).__name__}.")
    if isinstance(function, OnHost):
        # Wrapping it again keeps the options that are not given anew.
        like = function.like if like is None else like
        pool = function.pool if pool is None else pool
        vectorized = vectorized or function.vectorized
        function = function.function
    if pool is not None and not callable(getattr(pool, "map", None)):
        raise TypeError(f"pool needs a map method, as an executor has, but is {pool!r}.")
    if pool is not None and vectorized:
        raise ValueError("A vectorized function gets the whole batch, so it takes no pool.")
    return OnHost(function, like, bool(vectorized), pool)


def calls_the_host(jaxpr: Jaxpr) -> bool:
    """Tell whether a trace calls a function from ``on_host``, at any depth.

    Metropolis asks this of a density. If so, its value may be a random estimate, which a chain must
    keep and never make again at the same point. Outside ``jit`` the whole density is then run in
    Python.
    """
    return any(each.params.get("name") == _NAME for each in equations(jaxpr))


def _as_numpy(leaf: PyTree) -> PyTree:
    """Copy a JAX array to a NumPy array or scalar. Leave random keys and other leaves alone.

    A function on the host is promised NumPy's arrays, which it may also write into.
    """
    if not isinstance(leaf, jax.Array) or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    return np.array(leaf)[()]


def _probe(function: UserFunction, arrays: list[AnyArray]) -> PyTree:
    """Call the function on made-up values shaped as ``arrays``, to learn what it returns.

    They are ones and zeros, which serve as labels, weights, indices and measurements alike. A
    callback must declare the shapes of its outputs before any real value is known.
    """
    try:
        with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
            return function(*(np.resize([1, 1, 0], x.shape).astype(x.dtype) for x in arrays))
    except Exception as error:
        error.add_note(
            "jb.on_host called it on made-up values, to learn the shape of what it returns. Give "
            "an example of that instead: jb.on_host(function, like=...)."
        )
        raise
