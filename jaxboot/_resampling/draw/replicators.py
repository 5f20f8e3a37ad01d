"""What turns a tile of resamples into replicates, one flat row a resample."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.mode import Mode
from jaxboot._core.inputs.options import check_size
from jaxboot._core.tree import Tree
from jaxboot._core.types import AnyArray, Shape
from jaxboot.random import Noise

# What one weight costs an arbitrary function, roughly, in weights of a fused mean.
COST_OF_A_FUNCTION = 16
MAX_EXACT_EVALUATIONS = 2048
TILE = 256
MAX_VALUES = 2**30


class Replicator(Tree):
    one_core = False  # whether a call keeps to one core, and leaves the rest to other calls
    on_host = False
    width = 1  # of its output, if that is wider than the statistic
    memory = 1  # values that the statistic itself holds, for one resample

    @property
    def cost(self) -> int:
        """The work of one resample, in weights of a fused mean."""
        raise NotImplementedError

    def tile_size(self, hardware: Hardware) -> int:
        return max(hardware.stored_tile * COST_OF_A_FUNCTION // self.cost, 1)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        """For a kernel that takes ``count`` as an argument, and so should seldom depend on it."""
        return min(self.tile_size(hardware), TILE)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        raise NotImplementedError

    def run_on_host(self, stream: AnyArray, count: int, mode: Mode) -> np.ndarray:
        """In place of ``replicates``, if it is ``on_host``: all of them."""
        raise NotImplementedError

    @property
    def alone(self) -> "Replicator":
        """The one that makes the replicates, if this does more."""
        return self

    def finished(self, part: np.ndarray) -> np.ndarray:
        """What is left for the host to do with some of its output, resamples last."""
        return part

    def row_shape(self, num_outputs: int) -> Shape:
        return (num_outputs,)

    def without(self, groups: Array) -> Array:
        """The statistic of the data less the units in each row of ``groups``."""
        raise NotImplementedError

    def cost_without(self, group_size: int) -> int:
        return self.cost

    def jackknife(self, groups: AnyArray) -> "Replicator":
        return Jackknife(self, groups)

    def calls_at_once(self, hardware: Hardware) -> int:
        """As far as the statistic's own temporaries allow."""
        return hardware.temporaries


class Jackknife(Replicator):
    """Replicate ``r`` is the statistic without the units in row ``r`` of ``groups``."""

    inner: Replicator
    groups: AnyArray

    @property
    def cost(self) -> int:
        return self.inner.cost_without(self.groups.shape[1])

    def tile_size(self, hardware: Hardware) -> int:
        return min(super().tile_size(hardware), self.inner.calls_at_once(hardware))

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        return self.inner.without(jnp.asarray(self.groups).at[noise.lanes].get(mode="clip"))


def check_replicates(count: int, size: int) -> None:
    advice = "Lower num_resamples, or take fewer metrics at a time."
    check_size("The replicates", count * size, MAX_VALUES, advice)
