"""Block bootstraps, for series whose neighbouring rows are dependent."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxboot._backend import pytree, static, stored
from jaxboot._inputs import choice, whole_number
from jaxboot._tiling import ceil_div
from jaxboot.random._threefry import Address, Purpose
from jaxboot.random._words import to_uniform
from jaxboot.weights._multinomial import index_below
from jaxboot.weights._scheme import Scheme


@dataclass(frozen=True)
class Blocks:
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

    length: float
    kind: str = "circular"

    def __post_init__(self) -> None:
        kind = choice("kind", self.kind, ("circular", "moving", "stationary"))
        object.__setattr__(self, "kind", kind)
        if self.kind != "stationary":
            whole_number("The block length", self.length)
        elif not self.length >= 1:
            raise ValueError(f"The mean block length must be at least 1, not {self.length}.")


@pytree
class BlockScheme(Scheme):
    blocks: Blocks = static()

    def indices(self, stream: Array, resamples: Array) -> Array:
        size, rows = self.size, lax.iota(jnp.int32, self.size)
        if self.blocks.kind == "stationary":
            word = Address(stream, resamples[:, None], rows).word(Purpose.CHOICE)
            begins = stored(
                lambda: jnp.where(to_uniform(word) < 1 / self.blocks.length, rows[None], 0)
            )
            begun = lax.cummax(begins, axis=1)
            starts = index_below(size, size, stream, resamples[:, None], begun)
            return stored(lambda: (starts + rows[None] - begun) % size)
        length = int(self.blocks.length)
        bound = size - length + 1 if self.blocks.kind == "moving" else size
        numbers = lax.iota(jnp.int32, ceil_div(size, length))
        starts = stored(lambda: index_below(bound, size, stream, resamples[:, None], numbers))
        runs = starts[..., None] + lax.iota(jnp.int32, length)[None, None]
        return jnp.where(runs < size, runs, runs - size).reshape(len(resamples), -1)[:, :size]
