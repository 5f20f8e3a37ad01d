"""The interface of whatever turns resamples into replicates, and the jackknife that is built on it.

A replicate is the statistic of one resample, flattened to a row of *entries*. A replicator computes
a *tile*, or batch, of them from a ``Noise``, which holds the key's random stream and in
``noise.lanes`` the numbers of the tile's resamples. The *engine*, in ``batches.py``, runs it over
all the resamples in a compiled *kernel*. An *eager* run, outside ``jit``, calls that many times
from Python, the *host*.

The jackknife runs in the same way. Each of its *turns* takes the place of a resample, and leaves
out one group of *units*, the rows or clusters that are resampled.

Costs decide the size of a tile and of a compiled call. They are rough, and 1 is the work of drawing
one weight and adding it into a mean.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.mode import Mode
from jaxboot._core.inputs.options import check_size
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Shape
from jaxboot.random import Noise

# The cost of an arbitrary function, for each value of its data.
COST_OF_A_FUNCTION = 16
# A jackknife that must evaluate the statistic anew does so about this often at most. With more
# units than this, it leaves out groups of them.
MAX_EXACT_EVALUATIONS = 2048
TILE = 256  # the usual number of resamples in a tile on a CPU
MAX_VALUES = 2**30  # in all the replicates together, past which a call is refused


class Replicator(Tree):
    """Computes a statistic's replicates, a tile at a time. Each subclass is one way to do so.

    It is a pytree that holds the data, so it can be the argument of a compiled kernel.
    """

    one_core = False  # whether a call keeps to one core, and leaves the rest to other calls
    on_host = False  # whether it runs in Python, by ``run_on_host``
    width = 1  # of its output, if that is wider than the statistic
    memory = 1  # values that the statistic itself holds, for one resample

    @property
    def cost(self) -> int:
        """The work of one resample, by which the engine sizes its calls and counts its threads."""
        raise NotImplementedError

    def tile_size(self, hardware: Hardware) -> int:
        """Return how many resamples to compute at once, for their arrays to fit the cache.

        ``hardware.stored_tile`` is how many weights suit the cache. The number of weights in a
        resample is inferred from its cost, as if the statistic were an arbitrary function.
        """
        return max(hardware.stored_tile * COST_OF_A_FUNCTION // self.cost, 1)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        """Return the size of a tile for an eager run of ``count`` resamples on a CPU.

        Each size compiles its own kernel, so it should seldom depend on ``count``.
        """
        return min(self.tile_size(hardware), TILE)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Return the statistic of each of the tile's resamples, with shape (resamples, entries).

        The engine traces this into its kernel, and calls it for one tile after another.
        """
        raise NotImplementedError

    def run_on_host(self, stream: AnyArray, count: int, mode: Mode) -> np.ndarray:
        """Return all ``count`` replicates. If it is ``on_host``, this replaces ``replicates``.

        Only the replicator of a function that JAX cannot trace defines this. The result has shape
        (count, entries), and ``stream`` keys the random draws.
        """
        raise NotImplementedError

    @property
    def alone(self) -> "Replicator":
        """The replicator that makes only the replicates, if this one wraps it to do more.

        A studentized interval builds on the methods of that inner one. The only wrapper is
        ``AllInOne``, which compiles a user's function once for its estimate, its replicates and its
        jackknife.
        """
        return self

    def finished(self, part: np.ndarray) -> np.ndarray:
        """Do any last step that the kernel leaves to the host, on an output with resamples last.

        An eager run passes each call's output through this. By default nothing is left. A statistic
        that solves equations has its kernel return only sums, and is finished here, since a solver
        would keep the kernel to one thread.
        """
        return part

    def row_shape(self, num_outputs: int) -> Shape:
        """Return the shape of one resample's output, for a statistic of so many entries.

        The engine allocates the result by it. A studentized interval's replicator overrides it, to
        put a row of standard errors beside the statistic.
        """
        return (num_outputs,)

    def without(self, groups: Array) -> Array:
        """Return the statistic of the data less the units in each row of ``groups``, one a row.

        ``groups`` has shape (turns, units a turn), and the result (turns, entries). A subclass
        defines this so that ``Jackknife`` can run on it.
        """
        raise NotImplementedError

    def cost_without(self, group_size: int) -> int:
        """Return the work of ``without``, for one group of ``group_size`` units.

        It is the ``cost`` of the jackknife. By default that is a whole evaluation, and a statistic
        of sums, which only subtracts, overrides it.
        """
        return self.cost

    def jackknife(self, groups: AnyArray) -> "Replicator":
        """Return a replicator whose replicate ``r`` leaves out the units in ``groups[r]``.

        The engine runs it like any other, and its rows give the influence values that intervals
        such as BCa need.
        """
        return Jackknife(self, groups)

    def calls_at_once(self, hardware: Hardware) -> int:
        """Return how many evaluations of the statistic can hold their temporaries at once.

        This caps a tile of the jackknife or of a studentized interval. ``hardware.temporaries`` is
        how many values they may hold between them. The default takes an evaluation to hold one
        value, and a replicator that has measured its statistic overrides it.
        """
        return hardware.temporaries


class Jackknife(Replicator):
    """Replicate ``r`` is the statistic without the units in row ``r`` of ``groups``."""

    inner: Replicator
    groups: AnyArray

    @property
    def cost(self) -> int:
        """The work of one turn, which the engine takes for that of a resample."""
        return self.inner.cost_without(self.groups.shape[1])

    def tile_size(self, hardware: Hardware) -> int:
        """Return as many turns as suit the cache, but no more than the statistic has memory for."""
        return min(super().tile_size(hardware), self.inner.calls_at_once(hardware))

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Return the statistic less each group that the tile numbers, as (turns, entries).

        The engine runs whole tiles, so past the last group that one is repeated.
        """
        return self.inner.without(jnp.asarray(self.groups).at[noise.lanes].get(mode="clip"))


def check_replicates(count: int, size: int) -> None:
    """Raise an error if ``count`` replicates of ``size`` entries each are too many to hold.

    The bootstrap calls this before it draws, so that the user gets advice and not a failed
    allocation.
    """
    advice = "Lower num_resamples, or take fewer metrics at a time."
    check_size("The replicates", count * size, MAX_VALUES, advice)
