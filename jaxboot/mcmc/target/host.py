"""Log densities that run in plain Python, *on the host*, because JAX cannot trace them faithfully.

Positions come as columns of unbounded coordinates, with axes (coordinate, chain). Each is mapped to
the user's parameters in float64, and the log Jacobian of that map is added to the result.

``HostDensity`` overrides the methods of ``Density``, the traced form, through which
``jb.metropolis`` sees any target. Its ``function`` is the user's, bound to its data, and its
``space`` is that map. It is *noisy* if its value may be a random estimate.
"""

from functools import partial
from typing import Any, cast

import numpy as np
from jax import Array

from jaxboot._core.functions.host import on_host
from jaxboot._core.tree import static
from jaxboot._core.types import AnyArray, Data, Flag, PyTree, UserFunction, is_traced
from jaxboot.mcmc._moves import one_number
from jaxboot.mcmc.target.density import Density
from jaxboot.mcmc.target.space import with_held_values


class HostDensity(Density):
    """A density that is called in Python: directly, or from a trace through a callback."""

    vectorized: bool = False  # whether the function takes a batch of positions on a leading axis
    pool: Any = static(default=None)  # anything with a ``map`` method
    on_host = True

    def __getstate__(self) -> dict[str, PyTree]:
        """Leave the pool of workers out of a pickle."""
        return vars(self._replace(pool=None))

    def evaluate(self, positions: AnyArray, wanted: Flag = True, width: int = 0) -> AnyArray:
        """Return the log density of each column, or -inf for one that is not ``wanted``.

        Under a trace the calls go through a callback. ``width`` is ignored, since it only helps a
        traced density to reuse a compiled program.
        """
        if is_traced(self, positions):
            return on_host(_call_at, like=np.zeros(positions.shape[1]))(self, positions, wanted)
        return _call_at(self, np.asarray(positions), wanted)

    def __call__(self, positions: Array) -> Array:
        """Evaluate every column, as a traced Metropolis step asks for its proposals."""
        return cast(Array, self.evaluate(positions))

    def samples(self, rows: AnyArray) -> PyTree:
        """Turn draws with axes (chain, draw, coordinate) into the parameters of the result.

        A traced density compiles this map. Here it is applied directly, as it was for each
        evaluation, so that a discrete number is rounded in the same way.
        """
        return self.space.position(rows)

    def inspected(self, dtype: np.dtype) -> tuple[Density, bool]:
        """Put only the bounds in ``dtype``. Nothing is traced, and the data stays as given.

        ``jb.metropolis`` calls this to put any density in the precision that it samples in. The
        second result says whether the density closes over tracers, which would keep the call from
        running eagerly. That is never so here.
        """
        # ``with_dtype`` converts every array of a density, so the function is left out of it.
        return self._replace(space=self._replace(function=None).with_dtype(dtype).space), False

    def check_repeats(self, positions: np.ndarray) -> None:
        """Refuse a density that does not repeat its values, unless it is marked as noisy.

        Metropolis is exact with noise only if that is unbiased, which the user must vouch for.
        ``jb.metropolis`` checks at the starts, and again after warm-up.
        """
        if not self.noisy:
            first, second = self.evaluate(positions), self.evaluate(positions)
            # A solver that starts from its last answer differs in the last digits.
            if not np.allclose(first, second, rtol=1e-9, atol=1e-3, equal_nan=True):
                raise TypeError(
                    "log_density gives another answer each time that it is called. If the density "
                    "itself, and not its logarithm, is an unbiased estimate, as from a particle "
                    "filter, pass jb.on_host(log_density). No other noise can be sampled."
                )


@np.errstate(all="ignore")
def _call_at(density: HostDensity, positions: np.ndarray, wanted: Flag) -> np.ndarray:
    """Return the log density of each column, or -inf if it is not wanted or has overflowed.

    The user's function gets all positions in one call if it is vectorized, and otherwise one at a
    time, through the pool of workers if there is one. ``with_held_values`` unwraps the parts of a
    position that are not sampled.
    """
    function, args = density.function.unpack()
    values = np.full(positions.shape[1], -np.inf, positions.dtype)
    rows = np.array(positions.T, np.float64, order="C")  # the function may write into its own
    log_jacobian = density.space.log_jacobian(rows)
    is_finite = np.isfinite(density.space.values(rows)).all(1)
    chosen = np.flatnonzero(wanted & is_finite)
    if density.vectorized and len(chosen):
        returned = function(with_held_values(density.space.position(rows[chosen])), *args)
        if np.shape(returned) != chosen.shape:
            raise ValueError(
                f"A vectorized log_density must return one number for each of {len(chosen)} "
                f"positions, not shape {np.shape(returned)}."
            )
        values[chosen] = returned
    elif len(chosen):
        each = map if density.pool is None else density.pool.map
        points = [with_held_values(density.space.position(row)) for row in rows[chosen]]
        results = each(partial(_call, function, args), points)
        values[chosen] = [one_number(result) for result in results]
    return (values + log_jacobian).astype(values.dtype)


def _call(function: UserFunction, args: tuple[Data, ...], position: PyTree) -> PyTree:
    """Call the function at one position. Unlike a closure, this can be sent to another process."""
    return function(position, *args)
