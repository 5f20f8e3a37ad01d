"""The one rule for every function that a user passes.

A function is compiled if JAX can trace it, and if its trace computes what a plain call does. Any
other runs on the host, in Python. Where there is no host to run on, as under ``jit`` or for a loss
that must be differentiated, it is refused with the reason.

``adapt`` makes the first test, and ``Adapted.verified`` the second. Both take a ``Function``, which
is the user's callable with its last arguments bound.

Such functions are statistics, log densities, losses, simulated rewards and functions of a
bootstrap's estimates. A ``Trace`` is the jaxpr of one, with its constants and the shapes of its
outputs, and can be called to replay it. A call is eager if its values are concrete.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

import jax

from jaxboot._core.functions.bound import Function, Trace, with_copied_constants
from jaxboot._core.functions.footprint import Footprint, footprint
from jaxboot._core.functions.host import OnHost
from jaxboot._core.functions.purity import find_impurity
from jaxboot._core.tree import Layout
from jaxboot._core.types import PyTree, UserFunction, is_traced

# A source of tuples of arguments on which to try a function. Each call starts afresh.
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
    """The decision on how a user's function runs, with the traces that were made of it.

    It is a static argument of the library's jitted functions, and two are equal if ``on_host`` and
    ``fingerprint`` are. The fingerprint is a digest of the first trace, so they compile again if
    the user's function has come to compute something else. ``traces`` holds a trace for each
    signature of the arguments, and ``name`` is what messages call the function. ``may_use_host``
    says that the caller can run it in Python if its trace proves unfaithful. A function that closes
    over tracers of an enclosing ``jit`` or ``vmap`` cannot be used in an eager call.
    """

    name: str = field(compare=False)
    on_host: bool
    fingerprint: str = ""
    may_use_host: bool = field(default=False, compare=False)
    traces: dict[Hashable, Trace] = field(default_factory=dict, compare=False, repr=False)
    closes_over_tracers: bool = field(default=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the decision without its traces, so that a result which holds it can be saved."""
        # A trace cannot be pickled. What is traced in its place must not pass for it in the cache.
        return vars(self) | {"traces": {}, "fingerprint": uuid4().hex}

    def __deepcopy__(self, memo: object) -> "Adapted":
        """Return this same object, which never changes. A copy would lose its traces."""
        return self

    @property
    def trace(self) -> Trace:
        """The trace on the example that it was adapted to.

        Callers read from it what the function returns and what it costs. A function on the host has
        none.
        """
        return next(iter(self.traces.values()))

    @property
    def returns_one_layout(self) -> bool:
        """Whether all its traces return arrays of the same shapes.

        The jackknife asks this after a trace on fewer rows. A statistic whose shape follows the
        number of rows cannot be compared with its leave-one-out values.
        """
        return len({Layout.of(trace.outputs) for trace in self.traces.values()}) == 1

    def footprint(self, own: PyTree) -> Footprint:
        """Estimate the memory and work of one of many calls that differ only in ``own``.

        ``own`` are the last arguments of the example that the function was adapted to, such as a
        resample's weights. A statistic with a large footprint is verified on its first rows only.
        """
        return footprint(self.trace.jaxpr, own)

    def call(self, function: Function, *args: PyTree) -> PyTree:
        """Inside a trace, replay what the function did for such arguments when it was adapted.

        A bootstrap's result runs its statistic again for some intervals, and so gets the same
        function whatever has become of the variables that it read. Arguments of other shapes are
        traced afresh.
        """
        trace = self.traces.get(_signature(function, args))
        if trace is None:
            # Traced on copies of the NumPy arrays that it closes over, as the others were.
            return with_copied_constants(lambda: _as_arrays(function, *args))
        return trace(function, *args)

    def also_for(self, function: Function, *args: PyTree) -> "Adapted | None":
        """Return a copy with a trace for ``args`` too, or None if they cannot be traced.

        The jackknife needs a trace on fewer rows. Making it now records the function as it is at
        present, and shows whether it can take such rows at all.
        """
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
        """Check that the trace computes what a plain call does, and return the final decision.

        It compares ``plain(function, *example)`` with ``traced(*example)``. If they differ, the
        function goes to the host, or is refused if it may not. Only an eager call has the values to
        compare. By default both are the function itself, called plainly and compiled. Metropolis
        passes its own pair, which evaluate the whole density. ``shapes`` is a key for the shapes of
        the arguments, under which a pass is remembered so that the check is not repeated.
        """
        if self.on_host or self.closes_over_tracers:
            return self
        traced = traced or jax.jit(lambda *example: self.call(function, *example))
        shapes = shapes or next(iter(self.traces))
        # The finding is None if the two agree, and otherwise a phrase that says how they differ.
        finding = find_impurity(function, self.fingerprint, shapes, plain, traced, examples)
        if finding is None:
            return self
        if self.may_use_host:
            return Adapted(self.name, on_host=True)
        raise UntraceableError(
            f"JAX cannot run {self.name} faithfully: it {finding}. {_HOW_TO_BE_PURE}"
        )


def adapt(name: str, function: Function, *example: PyTree, may_use_host: bool) -> Adapted:
    """Trace ``function(*example)``, or else choose the host, or else raise the reason.

    The trace is not yet checked against a plain call: ``Adapted.verified`` does that. With
    ``may_use_host``, any error sends the function to the host. A fault of its own is then raised
    there as it is, with no trace in the way. One that the user has wrapped in ``OnHost`` goes there
    untried.
    """
    if may_use_host and isinstance(function.unpack()[0], OnHost):
        return Adapted(name, on_host=True)
    trace, error = _attempt(function, example)
    if trace is not None:
        return Adapted(
            name,
            on_host=False,
            fingerprint=trace.fingerprint(),
            may_use_host=may_use_host,
            traces={_signature(function, example): trace},
            closes_over_tracers=is_traced(trace.constants),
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
    """Tell whether JAX can trace ``function(*args)``, with the arrays among them as arguments.

    A NumPyro model's data is traced if this allows, so that new data compiles nothing, and is
    otherwise made constant.
    """
    trace, _ = _attempt(Function.of(function, *args), ())
    return trace is not None


def _attempt(function: Function, args: tuple[PyTree, ...]) -> tuple[Trace | None, Any]:
    """Return ``(trace, None)``, or ``(None, error)`` if the function cannot be traced.

    Every error is caught, since code that needs concrete values may raise any.
    """
    try:
        return Trace.of(_as_arrays, function, *args), None
    except Exception as error:
        return None, error


def _as_arrays(function: Function, *args: PyTree) -> PyTree:
    """Call the function, and make a JAX array of each leaf of its output.

    This is what is traced, so that a Python number among the outputs also has a shape and a type.
    """
    return jax.tree.map(jax.numpy.asarray, function(*args))


def _signature(function: Function, args: tuple[PyTree, ...]) -> Hashable:
    """Return a key of all that a trace depends on, to look it up by.

    That is the arguments' structure, shapes and types, the x64 mode and the current mesh. For an
    array on a mesh it includes how the array is laid out.
    """
    leaves, structure = jax.tree.flatten((function.arrays, args))
    types = []
    for abstract in map(jax.typeof, leaves):
        layout = None if abstract.sharding.mesh.empty else abstract
        types.append((abstract.shape, abstract.dtype, layout))
    return structure, *types, jax.enable_x64.value, jax.sharding.get_abstract_mesh()
