"""The one rule for every function that a user passes.

A function is compiled if JAX can trace it, and if its trace computes what a plain call does. Any
other runs on the host, in Python. Where there is no host to run on, as under ``jit`` or for a loss
that must be differentiated, it is refused with the reason.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

import jax

from jaxboot._core.functions.bound import Function, Trace, isolated
from jaxboot._core.functions.footprint import Footprint, footprint
from jaxboot._core.functions.host import OnHost
from jaxboot._core.functions.purity import find_impurity
from jaxboot._core.tree import Layout
from jaxboot._core.types import PyTree, UserFunction, is_traced

Examples = Callable[[], Iterable[tuple[PyTree, ...]]]

_HOW_TO_TRACE = (
    "Write it with jax.numpy in place of NumPy, and with jnp.where in place of if statements and "
    "boolean indexing. Arrays that it closes over must be NumPy's or JAX's, not pandas'."
)
_HOW_TO_BE_PURE = (
    "It must depend on its arguments alone. Use jnp.sort in place of x.sort(), x = x + y in place "
    "of x += y, jax.random in place of np.random, and no try around code that JAX cannot trace. "
    "Round before you compare values that tie."
)


class UntraceableError(TypeError):
    """A user's function must be compiled here, and JAX cannot do that faithfully."""


@dataclass(frozen=True)
class Adapted:
    """How a user's function runs, and what it computed when it was given.

    It is a static argument of kernels, which compile again if the fingerprint differs.
    """

    name: str = field(compare=False)
    on_host: bool
    fingerprint: str = ""
    may_use_host: bool = field(default=False, compare=False)
    traces: dict[Hashable, Trace] = field(default_factory=dict, compare=False, repr=False)
    closes_over_tracers: bool = field(default=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        # A trace cannot be pickled. What is traced in its place must not pass for it in the cache.
        return vars(self) | {"traces": {}, "fingerprint": uuid4().hex}

    def __deepcopy__(self, memo: object) -> "Adapted":
        return self

    @property
    def trace(self) -> Trace:
        """The trace on the example that it was adapted to."""
        return next(iter(self.traces.values()))

    @property
    def returns_one_layout(self) -> bool:
        """Whether all its traces return arrays of the same shapes."""
        return len({Layout.of(trace.outputs) for trace in self.traces.values()}) == 1

    def footprint(self, own: PyTree) -> Footprint:
        """Measure one of many calls that differ only in their last arguments, ``own``."""
        return footprint(self.trace.jaxpr, own)

    def call(self, function: Function, *args: PyTree) -> PyTree:
        """Inside a trace, do what the function did for such arguments when it was adapted.

        So a result stays true to its statistic, whatever becomes of the variables that it read.
        """
        trace = self.traces.get(_signature(function, args))
        return (
            isolated(lambda: _as_arrays(function, *args))
            if trace is None
            else trace(function, *args)
        )

    def also_for(self, function: Function, *args: PyTree) -> "Adapted | None":
        """Return it with a trace for other shapes too, or None if the function refuses those."""
        trace, _ = _attempt(function, args)
        if trace is None:
            return None
        return replace(self, traces=self.traces | {_signature(function, args): trace})

    def verified(
        self,
        function: Function,
        examples: Examples,
        plain: UserFunction = Function.__call__,
        traced: UserFunction | None = None,
        shapes: Hashable = None,
    ) -> "Adapted":
        """Compare ``plain(function, *example)`` with ``traced(*example)``, and apply the rule.

        Only an eager call has the values for that. By default the function itself is compiled, for
        the ``shapes`` that it was adapted to.
        """
        if self.on_host or self.closes_over_tracers:
            return self
        traced = traced or jax.jit(lambda *example: self.call(function, *example))
        shapes = shapes or next(iter(self.traces))
        finding = find_impurity(function, self.fingerprint, shapes, plain, traced, examples)
        if finding is None:
            return self
        if self.may_use_host:
            return Adapted(self.name, on_host=True)
        raise UntraceableError(
            f"JAX cannot run {self.name} faithfully: it {finding}. {_HOW_TO_BE_PURE}"
        )


def adapt(name: str, function: Function, *example: PyTree, may_use_host: bool) -> Adapted:
    """Trace ``function(*example)``, or choose the host. ``verified`` completes the rule.

    On the host, a fault of the function's own is raised as it is, with no trace in the way.
    """
    if may_use_host and isinstance(function.unpack()[0], OnHost):
        return Adapted(name, on_host=True)
    trace, error = _attempt(function, example)
    if trace is not None:
        traces = {_signature(function, example): trace}
        return Adapted(
            name, False, trace.fingerprint(), may_use_host, traces, is_traced(trace.constants)
        )
    if may_use_host:
        return Adapted(name, on_host=True)
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        raise UntraceableError(
            f"JAX cannot trace {name}. {_HOW_TO_TRACE} Or wrap it in jb.on_host, to run it in "
            "Python."
        ) from error
    error.add_note(
        f"This arose in {name}. A DataFrame reaches it as a 2-D array; to keep the names of its "
        "columns, pass dict(frame)."
    )
    raise error


def is_traceable(function: UserFunction, *args: PyTree) -> bool:
    """Tell whether JAX can trace ``function(*args)``, with the arrays among them as arguments."""
    return _attempt(Function.of(function, *args), ())[0] is not None


def _attempt(function: Function, args: tuple[PyTree, ...]) -> tuple[Trace | None, Any]:
    """Return the trace, or else the error. Code that needs concrete values may raise any."""
    try:
        return Trace.of(_as_arrays, function, *args), None
    except Exception as error:
        return None, error


def _as_arrays(function: Function, *args: PyTree) -> PyTree:
    return jax.tree.map(jax.numpy.asarray, function(*args))


def _signature(function: Function, args: tuple[PyTree, ...]) -> Hashable:
    """Return all that a trace depends on. On a mesh, that includes how each array is laid out."""
    leaves, structure = jax.tree.flatten((function.arrays, args))
    types = [(x.shape, x.dtype, x.sharding.mesh.empty or x) for x in map(jax.typeof, leaves)]
    return structure, *types, jax.enable_x64.value, jax.sharding.get_abstract_mesh()
