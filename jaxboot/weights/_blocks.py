"""Block bootstraps, for series whose neighbouring rows are dependent.

A resample is a chain of runs of consecutive rows, each from a random start, cut to the length of
the series. ``block_length`` estimates how long the runs should be.

Outside ``jit`` the scheme is *padded* to a capacity, so that series of many lengths share one
compiled program, or *kernel*. ``size`` is then that capacity, and ``_num_units`` the real number of
rows. Each random number is a hash of the key's ``stream``, a position, and a resample's number,
which ``noise.lanes`` holds. ``stored`` stops XLA from repeating that hash in each of its consumers.
"""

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
from jaxboot._core.inputs.options import one_of, whole_number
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
    # A padded scheme keeps its block length here, as an array, and ``length`` is a lower bound.
    _exact_length: OptionalArray = field(default=None, kw_only=True, repr=False)
    _switches = Switches(allows_padding=True)

    def __post_init__(self) -> None:
        """Refuse an unknown kind, or a length that the kind cannot use, as the scheme is made."""
        self._set("kind", one_of("kind", self.kind, _KINDS))
        if isinstance(self.length, str):
            self._set("length", one_of("A block length that is no number", self.length, ("auto",)))
        elif self.kind != "stationary":
            whole_number("The block length", self.length)
        elif not self.length >= 1:
            raise ValueError(f"The mean block length must be at least 1, not {self.length}.")

    def _suited_to(self, data: PyTree) -> "Blocks":
        """Return the scheme with a length of ``"auto"`` replaced by one that the data suggests.

        The bootstrap calls this as it reads ``blocks=``, since a kernel needs a number. The length
        is that of the most dependent column, but the series must hold two blocks.
        """
        if self.length != "auto":
            return self
        if is_traced(data):
            raise TypeError(
                'blocks="auto" reads the data, so it cannot be traced. Pass a length, such as '
                "jb.weights.block_length gives outside jit."
            )
        arrays = jax.tree.leaves(data)
        longest = max(np.max(block_length(array, self.kind)) for array in arrays)
        half_the_rows = len(arrays[0]) // 2
        return self._replace(length=max(min(math.ceil(longest), half_the_rows), 1))

    def _padded(self, capacity: int, hardware: Hardware) -> Self:
        """Pad the rows, and make the block length an array, so that lengths too share a kernel.

        The bootstrap does this before it compiles. The static ``length`` then only bounds the
        number of blocks. It is rounded down to a power of two, or to 1 for stationary blocks, which
        do not use it.
        """
        exact: Numbers
        if self.kind == "stationary":
            exact = np.float32(self.length)
            lower_bound = 1
        else:
            exact = np.int32(self.length)
            lower_bound = 1 << (int(self.length).bit_length() - 1)
        return super()._padded(capacity, hardware)._replace(length=lower_bound, _exact_length=exact)

    def _jackknife_order(self, length: int) -> tuple[AnyArray, int]:
        """Keep the rows in order, so that the jackknife leaves out at least a block at a time.

        Return that order and the length of the runs to leave out, which is at least the ``length``
        asked for. Scattered rows would hide the dependence between neighbours.
        """
        return np.arange(self.size, dtype=np.int32), max(length, round(self.length))

    def _check_studentizable(self, weighted: bool) -> None:
        """Refuse a studentized interval, for any statistic, before its resamples are drawn."""
        raise ValueError(
            "Influence values ignore dependence, so blocks have no studentized interval."
        )

    def indices(self, noise: Noise) -> Array:
        """Return the rows that each resample picks, with shape (resamples, rows).

        The bootstrap gathers these rows for the statistic, or counts them to make its weights.
        """
        length = self.length if self._exact_length is None else self._exact_length
        if self.kind == "stationary":
            return self._stationary_indices(noise, length)
        return self._fixed_length_indices(noise, length)

    def _stationary_indices(self, noise: Noise, mean_length: Numbers) -> Array:
        """Draw the stationary bootstrap's rows, with shape (resamples, rows).

        Each position begins a new block with chance ``1 / mean_length``, so that lengths are
        geometric. A block starts at a uniform row, and wraps round the end of the series.
        """
        num_rows = self._num_units
        resamples = noise.lanes[:, None]
        positions = lax.iota(jnp.int32, self.size)
        chance = 1 / jnp.float32(mean_length)
        word = Address(noise.stream, resamples, positions).word(Purpose.CHOICE)
        beginnings = stored(lambda: jnp.where(to_uniform(word) < chance, positions[None], 0))
        # The position at which a block began addresses its first row, so the whole block agrees.
        began_at = lax.cummax(beginnings, axis=1)
        # This draws a uniform row below ``num_rows``, which is at most ``size``.
        first_rows = index_below(num_rows, self.size, noise.stream, resamples, began_at)
        return stored(lambda: (first_rows + positions[None] - began_at) % num_rows)

    def _fixed_length_indices(self, noise: Noise, length: Numbers) -> Array:
        """Draw the rows of moving or circular blocks, with shape (resamples, rows)."""
        num_rows = self._num_units
        positions = lax.iota(jnp.int32, self.size)
        length = jnp.int32(length)
        # A moving block must end within the series, whereas a circular one may start anywhere.
        num_starts = num_rows - length + 1 if self.kind == "moving" else num_rows
        # The static ``self.length`` is at most ``length``, so there are enough blocks.
        blocks = lax.iota(jnp.int32, ceil_div(self.size, int(self.length)))
        first_rows = stored(
            lambda: index_below(num_starts, self.size, noise.stream, noise.lanes[:, None], blocks)
        )
        block_of, offsets = stored(lambda: (lax.div(positions, length), lax.rem(positions, length)))
        rows = jnp.take(first_rows, block_of, 1, mode="clip") + offsets[None]
        return jnp.where(rows < num_rows, rows, rows - num_rows)


@np.errstate(divide="ignore", invalid="ignore")
def block_length(series: Data, kind: str = "circular") -> AnyArray:
    """For each column, the block length that best estimates the variance of its mean.

    This is Politis and White's (2004) rule, as corrected by Patton, Politis and White (2009).

    >>> series = np.convolve(np.random.default_rng(0).normal(size=1000), np.ones(5))
    >>> round(float(jb.weights.block_length(series)))
    15
    """
    kind = one_of("kind", kind, _KINDS)
    x = np.asarray(as_numbers("series", series), float)
    if x.ndim == 0 or len(x) < 2 or not np.isfinite(x).all():
        raise ValueError("series needs at least 2 rows, and no missing or infinite values.")
    size = len(x)
    run_length = max(5, int(math.log10(size)))  # the paper's K_N
    max_lag = math.ceil(size**0.5) + run_length
    centred = (x - x.mean(0)).reshape(size, -1)
    products = _lagged_products(centred, max_lag)
    bandwidth = _bandwidth(centred, products, run_length)

    # The flat-top window is 1 up to half the bandwidth, and then falls in a line to 0. The factor
    # of 2 counts the negative lags. These sums are the paper's G and g(0), both times the size.
    lags = np.arange(max_lag + 1)[:, None]
    windowed = 2 * (2 - 2 * lags / bandwidth).clip(0, 1) * products
    bias = (lags * windowed).sum(0)
    long_run_variance = windowed.sum(0) - products[0]

    # The best length is (2 size G**2 / D)**(1/3), where D is 2 g(0)**2 for stationary blocks and
    # 4/3 g(0)**2 for the others.
    factor = 1 if kind == "stationary" else 1.5
    best = (size * factor * (bias / long_run_variance) ** 2) ** (1 / 3)
    longest = math.ceil(min(3 * size**0.5, size / 3))
    lengths = np.minimum(np.nan_to_num(best), longest)
    return lengths.reshape(x.shape[1:])[()]


def _lagged_products(centred: np.ndarray, max_lag: int) -> np.ndarray:
    """Return the sums of ``x[t] * x[t + lag]`` for each column, in a row for each lag from 0.

    They are the inverse Fourier transform of the power spectrum. The series is first padded with
    zeros, so that no product wraps round its end. Divided by the number of rows they are the
    autocovariances, from which ``block_length`` works.
    """
    padded_length = 1 << (2 * len(centred) + max_lag).bit_length()
    power = abs(np.fft.rfft(centred, padded_length, axis=0)) ** 2
    return np.fft.irfft(power, axis=0)[: max_lag + 1]


def _bandwidth(centred: np.ndarray, products: np.ndarray, run_length: int) -> np.ndarray:
    """Return how far each column's lag window reaches, by Politis and White's (2004) rule.

    ``block_length`` sums the autocovariances only that far, since later ones are noise. It is twice
    the first lag that begins ``run_length`` negligible autocorrelations in a row, and at most the
    largest lag of ``products``, which has shape (lags, columns).
    """
    size = len(centred)
    max_lag = len(products) - 1
    # A lag's product is normalised by the squares of the series less its end, and less its start.
    last_rows = (size - 2 - np.arange(max_lag + 1)).clip(0)
    head_squares = np.cumsum(centred**2, 0)[last_rows]
    tail_squares = np.cumsum(centred[::-1] ** 2, 0)[last_rows]
    correlations = abs(products) / np.sqrt(head_squares * tail_squares)
    # This is the paper's threshold for an autocorrelation that cannot be told from 0.
    is_negligible = correlations < 2 * (math.log10(size) / size) ** 0.5
    windows = np.lib.stride_tricks.sliding_window_view(is_negligible[:-1], run_length, axis=0)
    begins_run = windows.all(-1)
    first_lag = begins_run.argmax(0).clip(1)
    return np.where(begins_run.any(0), np.minimum(2 * first_lag, max_lag), max_lag)
