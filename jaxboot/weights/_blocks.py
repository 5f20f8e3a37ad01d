"""Block bootstraps, for series whose neighbouring rows are dependent."""

import math
from dataclasses import field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.tiles import ceil_div
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import choice, whole_number
from jaxboot._core.tree import static
from jaxboot._core.types import AnyArray, Data, Numbers, OptionalArray, PyTree, is_traced
from jaxboot.random import Address, Noise, Purpose, index_below, to_uniform
from jaxboot.weights._scheme import Scheme, Switches

_KINDS = "circular", "moving", "stationary"


class Blocks(Scheme):
    """Resample runs of consecutive rows. Pass it, or a bare length, as ``blocks=``.

    This keeps the dependence within a time series. Moving blocks are Künsch's (1989), and circular
    and stationary ones are Politis and Romano's (1992, 1994).

    Args:
        length: Of a block; for stationary blocks, their mean length. ``"auto"`` takes the
            largest ``block_length`` of the data's columns.
        kind: ``"circular"`` blocks wrap round the end, so that all rows are equally likely.
            ``"moving"`` ones do not. ``"stationary"`` ones wrap and have geometric lengths.

    >>> series = np.sin(np.arange(200) / 5)
    >>> blocked = jb.bootstrap(0, series, blocks=jb.weights.Blocks(10, "stationary"))
    >>> bool(blocked.standard_error > jb.bootstrap(0, series).standard_error)
    True
    """

    length: Any = static()
    kind: str = "circular"
    # A kernel that serves many lengths takes this as an argument. Its own length is a lower bound.
    _exact_length: OptionalArray = field(default=None, kw_only=True, repr=False)
    _switches = Switches(pads=True)

    def __post_init__(self) -> None:
        self._set("kind", choice("kind", self.kind, _KINDS))
        if isinstance(self.length, str):
            self._set("length", choice("A block length that is no number", self.length, ("auto",)))
        elif self.kind != "stationary":
            whole_number("The block length", self.length)
        elif not self.length >= 1:
            raise ValueError(f"The mean block length must be at least 1, not {self.length}.")

    def _suited_to(self, data: PyTree) -> "Blocks":
        if self.length != "auto":
            return self
        if is_traced(data):
            raise TypeError(
                'blocks="auto" reads the data, so it cannot be traced. Pass a length, such as '
                "jb.weights.block_length gives outside jit."
            )
        longest = max(np.max(block_length(x, self.kind)) for x in jax.tree.leaves(data))
        return self._replace(
            length=max(min(math.ceil(longest), len(jax.tree.leaves(data)[0]) // 2), 1)
        )

    def _padded(self, capacity: int, hardware: Hardware) -> Self:
        exact: Numbers = np.int32(self.length)
        least = 1 << int(self.length).bit_length() - 1
        if self.kind == "stationary":
            exact, least = np.float32(self.length), 1
        return super()._padded(capacity, hardware)._replace(length=least, _exact_length=exact)

    def _jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        return np.arange(self.size, dtype=np.int32), max(length, round(self.length))

    def _check_studentizable(self, weighted: bool) -> None:
        raise ValueError(
            "Influence values ignore dependence, so blocks have no studentized interval."
        )

    def indices(self, noise: Noise) -> Array:
        stream, resamples = noise.stream, noise.lanes
        size, rows = self._num_units, lax.iota(jnp.int32, self.size)
        length = self.length if self._exact_length is None else self._exact_length
        if self.kind == "stationary":
            chance = 1 / jnp.float32(length)
            word = Address(stream, resamples[:, None], rows).word(Purpose.CHOICE)
            begins = stored(lambda: jnp.where(to_uniform(word) < chance, rows[None], 0))
            begun = lax.cummax(begins, axis=1)
            starts = index_below(size, self.size, stream, resamples[:, None], begun)
            return stored(lambda: (starts + rows[None] - begun) % size)
        length = jnp.int32(length)
        bound = size - length + 1 if self.kind == "moving" else size
        numbers = lax.iota(jnp.int32, ceil_div(self.size, int(self.length)))
        starts = stored(lambda: index_below(bound, self.size, stream, resamples[:, None], numbers))
        blocks, offsets = stored(lambda: (lax.div(rows, length), lax.rem(rows, length)))
        runs = jnp.take(starts, blocks, 1, mode="clip") + offsets[None]
        return jnp.where(runs < size, runs, runs - size)


@np.errstate(divide="ignore", invalid="ignore")
def block_length(series: Data, kind: str = "circular") -> AnyArray:
    """For each column, the block length that best estimates the variance of its mean.

    This is Politis and White's (2004) rule, as corrected by Patton, Politis and White (2009).

    >>> series = np.convolve(np.random.default_rng(0).normal(size=1000), np.ones(5))
    >>> round(float(jb.weights.block_length(series)))
    15
    """
    kind, x = choice("kind", kind, _KINDS), np.asarray(as_numbers("series", series), float)
    if x.ndim == 0 or len(x) < 2 or not np.isfinite(x).all():
        raise ValueError("series needs at least 2 rows, and no missing or infinite values.")
    size, run = len(x), max(5, int(math.log10(len(x))))
    most, columns = math.ceil(size**0.5) + run, (x - x.mean(0)).reshape(size, -1)
    length, lags = 1 << (2 * size + most).bit_length(), np.arange(most + 1)[:, None]
    products = np.fft.irfft(abs(np.fft.rfft(columns, length, axis=0)) ** 2, axis=0)[: most + 1]

    # The window reaches twice as far as the first of a run of negligible autocorrelations.
    ends = (
        np.cumsum(side**2, 0)[(size - 2 - lags[:, 0]).clip(0)] for side in (columns, columns[::-1])
    )
    small = abs(products) / np.sqrt(math.prod(ends)) < 2 * (math.log10(size) / size) ** 0.5
    runs = np.lib.stride_tricks.sliding_window_view(small[:-1], run, axis=0).all(-1)
    reach = np.where(runs.any(0), np.minimum(2 * runs.argmax(0).clip(1), most), most)
    weighted = 2 * (2 - 2 * lags / reach).clip(0, 1) * products
    bias, variance = (lags * weighted).sum(0), weighted.sum(0) - products[0]
    best = (size * (1 if kind == "stationary" else 1.5) * (bias / variance) ** 2) ** (1 / 3)
    return np.minimum(np.nan_to_num(best), math.ceil(min(3 * size**0.5, size / 3))).reshape(
        x.shape[1:]
    )[()]
