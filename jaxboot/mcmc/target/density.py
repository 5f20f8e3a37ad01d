"""A user's log density, as a function of the sampler's own flat, unbounded coordinates.

A *position* is the pytree that the user's function takes. The ``Space`` maps a flat *row* of
coordinates to one, and the log Jacobian of that map is added to the density. Many chains are
evaluated at once as *columns*, with axes (coordinate, chain). A density is *on the host* if it is
called in plain Python, and its trace is *faithful* if that agrees with such calls.

``jb.metropolis`` sees every target through ``Density``. One subclass runs on the host, and another
wraps a NumPyro *model*. A *plain* space has no bounds, so its map only unflattens.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.programs import Kernel, kernel
from jaxboot._core.execution.tiles import share_among_devices
from jaxboot._core.functions.adapter import Adapted, adapt
from jaxboot._core.functions.bound import Function, with_copied_constants
from jaxboot._core.functions.footprint import bounded_vmap, footprint
from jaxboot._core.inputs.arrays import as_numbers, is_list_of_numbers
from jaxboot._core.tree import Layout, Tree, static
from jaxboot._core.types import AnyArray, Count, Flag, OptionalArray, PyTree, is_traced, namespace
from jaxboot.mcmc._moves import state_at
from jaxboot.mcmc.target.space import Space, with_held_values

_COSTLY = 2**16  # additions; from here on, a full run on a CPU takes over ten seconds


def chains_from(array: Array, start: Count, length: int) -> Array:
    """Return ``length`` entries of the last axis from ``start``, padded with the last one.

    Each device of a mesh takes its share of the chains so. The shares are equal, so the last may
    run past the end.
    """
    if length == array.shape[-1]:
        return array
    return jnp.take(array, start + jnp.arange(length, dtype=jnp.uint32), axis=-1, mode="clip")


def slack_of(log_density: AnyArray) -> AnyArray:
    """Return how far another evaluation of an unchanged density may be from these values.

    A checkpoint, or a result that is used later, refuses a density that has moved by more.
    """
    return 1e-3 + 64 * np.finfo(log_density.dtype).eps * abs(log_density)


class Density(Tree):
    """A log density that JAX traces, together with its data and the space of its parameters."""

    function: Function  # the user's, bound to its data
    space: Space
    mesh: Mesh | None = static(default=None)  # over whose devices the chains are spread
    fingerprint: str = ""  # of the trace, so that a function that changes compiles again
    noisy: bool = False  # whether it may be a random estimate, never to be made again at one point
    starts_where_asked: bool = True  # false if a model's starts were in part chosen for the user
    is_costly: bool = False  # whether it is so dear to evaluate that the defaults are smaller
    checksum: OptionalArray = None  # of a noisy density's data, as it was when a run ended
    on_host = False
    has_host_form = True  # whether it may be moved to the host, should its trace not be faithful

    @property
    def layout(self) -> Layout:
        """The structure and shapes of a position, by which a flat row is cut into its arrays."""
        return self.space.layout

    @property
    def is_stretched(self) -> AnyArray:
        """For each coordinate, whether it is a logarithm, or the like of one.

        That is so for a parameter with bounds. Its exponential overflows early, so the check for
        runaway chains allows it less range. The search for modes tries negating it, which mirrors
        the parameter between two bounds.
        """
        return self.space.is_stretched

    @property
    def simplexes(self) -> tuple[bool, ...]:
        """For each array of a position, whether it holds the stick-breaking logits of shares.

        Only a NumPyro model has any, and it overrides this. The search for modes must expand them
        before it swaps a mixture's components.
        """
        return (False,) * len(self.layout.shapes)

    def with_checksum(self) -> "Density":
        """Note the data of a noisy density as it stands, since its values cannot show a change."""
        if not self.noisy or not runs_now(self):
            return self._replace(checksum=None)
        return self._replace(checksum=np.uint32(self.function.checksum()))

    @property
    def data_has_changed(self) -> bool:
        """Whether a noisy density's data has been changed in place since ``with_checksum``."""
        return self.checksum is not None and int(self.checksum) != self.function.checksum()

    def log_density(self, position: PyTree) -> Array:
        """Call the user's function at one position. No Jacobian is added.

        ``of_row`` builds on this, and a model overrides it with its log joint density.
        ``with_held_values`` unwraps the parts of a position that are not sampled, such as
        functions.
        """
        return self.function(with_held_values(position))

    def samples(self, rows: AnyArray) -> PyTree:
        """Turn coordinates with axes (chain, draw, coordinate) into the user's parameters.

        These become ``Chains.samples``. Both subclasses override it.
        """
        # The map is compiled, so that a discrete number is rounded just as when it was evaluated.
        return self.layout.unflatten(rows) if self.space.is_plain else _position(self.space, rows)

    def position_at(self, row: AnyArray) -> PyTree:
        """Return the position at one row of coordinates, as a call outside any trace takes it.

        ``is_faithful`` makes its plain calls at this. A model overrides it, since NumPyro needs JAX
        arrays.
        """
        return self.space.position(row)

    def evaluate(self, positions: AnyArray, wanted: Flag = True, width: int = 0) -> AnyArray:
        """Return the log density of each column, as the kind of array that came in.

        A density on the host skips the columns that are not ``wanted``. Concrete columns are taken
        ``width`` at a time, so that a caller can reuse the kernel that is compiled for that many.
        """
        if is_traced(self, positions):
            return self(cast(Array, positions))
        parts = np.hsplit(np.asarray(positions), positions.shape[1] // width if width else 1)
        # Each call is awaited before the next. Several CPU devices share one pool of threads, and
        # deadlock once 32 programs that exchange data are queued.
        values = [np.asarray(_evaluate(self, np.ascontiguousarray(part))) for part in parts]
        return namespace(positions).asarray(np.concatenate(values))

    def size_of_a_draw(self) -> int:
        """Return how many numbers the user gets for each draw.

        A run that would not fit in memory is refused by this. A model overrides it, to count the
        values of ``numpyro.deterministic`` too.
        """
        return self.layout.size

    def __call__(self, positions: Array) -> Array:
        """Trace the log density of each column, in bounded memory and over the mesh if any."""

        def span(inputs: tuple[Density, Array], start: Count, length: int) -> Array:
            density, positions = inputs
            rows = chains_from(positions, start, length)
            return bounded_vmap(density.of_row, rows, axis=1)

        return share_among_devices(span, (self, positions), positions.shape[1], self.mesh)

    def of_row(self, row: Array) -> Any:
        """Return the log density of one row of coordinates, with the log Jacobian of their map.

        This is the function that the chains sample, and that the check against NUTS differentiates.
        The NumPy arrays that the user's function closes over are copied, since one run may trace it
        in both float32 and float64.
        """
        value = with_copied_constants(
            lambda: state_at(self.log_density, self.space.position(row)).log_density
        )
        return value if self.space.is_plain else value + self.space.log_jacobian(row)

    def with_dtype(self, dtype: np.dtype) -> "Density":
        """Return this density with all its floating-point data and bounds in ``dtype``.

        A run may be tried in float32 and then in float64, and its data must follow.
        """

        def convert(array: AnyArray) -> AnyArray:
            array = array if isinstance(array, jax.Array) else np.asarray(array)
            # Outside x64 mode, JAX narrows every 64-bit type.
            narrowed = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
            # JAX would wrap an integer past 2**31 round, where a float is at least close.
            wraps = (
                narrowed and array.dtype.kind in "iu" and (array != array.astype(np.int32)).any()
            )
            return array.astype(dtype) if wraps or array.dtype.kind == "f" else array

        return jax.tree.map(convert, self)

    def inspected(self, dtype: np.dtype) -> tuple["Density", bool]:
        """Return this density as traced in ``dtype``, and whether it closes over tracers.

        ``jb.metropolis`` samples the density that this returns, and its result evaluates the same
        one later. The flag is true if the user's function reads a value that an outer ``jit`` or
        ``vmap`` is tracing. The sampler then runs wholly inside that trace, since it can have no
        concrete values.
        """
        adapted = self.adapted(dtype)
        return self.as_adapted(adapted, dtype), adapted.closes_over_tracers

    def with_cost(self, adapted: Adapted) -> "Density":
        """Note whether an evaluation is dear, also beside the sampler's own matrix products.

        A costly density gets fewer chains, draws and warm-up steps by default. ``work`` estimates
        the additions in one evaluation.
        """
        work = footprint(adapted.trace.jaxpr, 0).work
        return self._replace(is_costly=work >= max(_COSTLY, 4 * self.layout.size**2))

    def as_adapted(self, adapted: Adapted, dtype: np.dtype) -> "Density":
        """Return this density in ``dtype``, with the fingerprint of its trace in that type.

        The fingerprint is static, so no kernel that was compiled for an older trace is reused.
        """
        return self._replace(fingerprint=adapted.fingerprint).with_dtype(dtype)

    def adapted(self, dtype: np.dtype, may_use_host: bool = False) -> Adapted:
        """Trace the density of one row in ``dtype``, or if allowed, find that it needs the host.

        The ``Adapted`` that is returned holds the trace and its digest, or *fingerprint*, and says
        whether the density must run ``on_host`` instead. The trace also gives the cost of an
        evaluation.
        """
        # The fingerprint is cleared, so that an earlier trace has no bearing on the new one.
        function = Function.of(_of_row, self._replace(fingerprint="").with_dtype(dtype))
        row = np.zeros(self.layout.size, dtype)
        return adapt("log_density(position, *args)", function, row, may_use_host=may_use_host)


def _of_row(row: Array, density: Density) -> Array:
    """Call ``density.of_row``. The density comes last, so that it can be bound as an argument."""
    return density.of_row(row)


_position = Kernel(Space.position)


@kernel()
def _evaluate(density: Density, positions: AnyArray) -> Array:
    """Evaluate the columns in a compiled kernel, for an eager caller that holds concrete arrays."""
    return density(jnp.asarray(positions))


def is_faithful(density: Density, positions: np.ndarray, width: int, may_use_host: bool) -> bool:
    """Tell whether its trace agrees with plain calls at each column, or refuse it if it must.

    ``width`` is a number of columns that it is compiled for. A trace can silently differ, as when
    the function draws NumPy's random numbers. The result is then false if the density
    ``may_use_host``, and otherwise an error is raised.
    """

    def plain(function: Function, row: AnyArray) -> Any:
        value = density._replace(function=function).log_density(density.position_at(row))
        return np.asarray(value, row.dtype) + density.space.log_jacobian(np.asarray(row))

    # The row is repeated to fill the program that is already compiled.
    def traced(row: np.ndarray) -> AnyArray:
        return density.evaluate(np.tile(row[:, None], width))[0]

    def examples() -> list[tuple[np.ndarray]]:
        return [(row,) for row in positions.T]

    # ``verified`` compares the two at each example, and chooses the host if they differ.
    adapted = Adapted("log_density", False, density.fingerprint, may_use_host)
    # A check that has passed is remembered, for as long as all of these stay the same.
    shapes = (
        density.layout,
        width,
        density.mesh,
        jax.enable_x64.value,
        tuple(map(np.shape, density.function.arrays)),
    )
    return not adapted.verified(density.function, examples, plain, traced, shapes).on_host


def read_arrays(name: str, tree: PyTree, integers: bool = True) -> Any:
    """Turn a tree's lists, floats and data frames into arrays, and its ints too if ``integers``.

    The user's start and data pass through this, so that JAX can trace them as arguments. A caller
    leaves ints alone where they may be sizes. ``name`` is the argument's name in an error.
    """

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        whole = integers and isinstance(leaf, int) and not isinstance(leaf, bool)
        array_like = isinstance(leaf, list | float) or hasattr(leaf, "__array__")
        return as_numbers(name, leaf) if whole or array_like else leaf

    return jax.tree.map(convert, tree, is_leaf=is_list_of_numbers)
