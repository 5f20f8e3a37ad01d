"""Block bootstraps, for series whose neighbouring rows are dependent."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.hardware import stored
from jaxboot._core.options import choice, whole_number
from jaxboot._core.tiles import ceil_div
from jaxboot._core.trees import static
from jaxboot._core.types import AnyArray
from jaxboot.random import Address, Noise, Purpose, index_below, to_uniform
from jaxboot.weights._scheme import Scheme


class Blocks(Scheme):
    """Resample runs of consecutive rows. Pass it, or a bare length, as ``blocks=``.

    Args:
        length: Of a block; for stationary blocks, their mean length.
        kind: ``"circular"`` blocks wrap round the end, so that all rows are equally likely.
            ``"moving"`` ones do not. ``"stationary"`` ones wrap and have geometric lengths.

    >>> series = np.sin(np.arange(200) / 5)
    >>> blocked = jb.bootstrap(0, series, blocks=jb.weights.Blocks(10, "stationary"))
    >>> bool(blocked.standard_error > jb.bootstrap(0, series).standard_error)
    True
    """

    length: float = static()
    kind: str = "circular"
    pads = True

    def __post_init__(self) -> None:
        self._set("kind", choice("kind", self.kind, ("circular", "moving", "stationary")))
        if self.kind != "stationary":
            whole_number("The block length", self.length)
        elif not self.length >= 1:
            raise ValueError(f"The mean block length must be at least 1, not {self.length}.")

    def jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        return np.arange(self.size, dtype=np.int32), max(length, round(self.length))

    def check_studentizable(self, weighted: bool) -> None:
        raise ValueError(
            "Influence values ignore dependence, so blocks have no studentized interval."
        )

    def indices(self, noise: Noise) -> Array:
        stream, resamples = noise.stream, noise.lanes
        size, rows = self.num_units, lax.iota(jnp.int32, self.size)
        if self.kind == "stationary":
            word = Address(stream, resamples[:, None], rows).word(Purpose.CHOICE)
            begins = stored(lambda: jnp.where(to_uniform(word) < 1 / self.length, rows[None], 0))
            begun = lax.cummax(begins, axis=1)
            starts = index_below(size, self.size, stream, resamples[:, None], begun)
            return stored(lambda: (starts + rows[None] - begun) % size)
        length = int(self.length)
        bound = size - length + 1 if self.kind == "moving" else size
        numbers = lax.iota(jnp.int32, ceil_div(self.size, length))
        starts = stored(lambda: index_below(bound, self.size, stream, resamples[:, None], numbers))
        runs = starts[..., None] + lax.iota(jnp.int32, length)[None, None]
        return jnp.where(runs < size, runs, runs - size).reshape(len(resamples), -1)[:, : self.size]
