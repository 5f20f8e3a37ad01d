"""Replicates of a function that JAX cannot trace, and that so runs on the host, in Python.

The resamples are still drawn by a compiled program, or *kernel*, a *tile* or batch at a time, so
they are those that any other statistic would get. The design's *scheme* draws them from the key's
random ``stream``. A resample is a weight for each *unit*, a row or a cluster of rows, if the
function takes weights. Otherwise it is a list of the units that it picks.

The function is then called once for each resample, through a ``HostCaller`` that holds it with its
data. ``caller(rows, weights)`` calls it, with None for all rows or for no weights. ``caller.row``
also flattens the answer into a row of *entries*, which is the replicate.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.capacity import tight_capacity
from jaxboot._core.execution.hardware import by_platform
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.runner import with_progress
from jaxboot._core.tree import Layout, static
from jaxboot._core.types import AnyArray, Count, OptionalArray, PyTree
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot._resampling.sample.cluster_ids import Columns, Members, distinct_donors
from jaxboot.random import Noise
from jaxboot.stats import HostCaller
from jaxboot.weights import Design, Scheme

_LARGEST_TILE = 256  # resamples that are drawn ahead of the calls that use them


@kernel("size", "dtype")
def _units(
    scheme: Scheme, stream: AnyArray, first: Count, size: int, dtype: np.dtype | None
) -> Array:
    """Draw ``size`` resamples from number ``first`` on, one a row.

    A row holds the units' weights, or with no ``dtype`` the units that are picked. This is the only
    compiled step, and it takes a whole tile so that a resample does not cost a call of its own.
    """
    noise = Noise(stream, first + lax.iota(jnp.uint32, size), first=True)
    return by_platform(
        lambda _: scheme.indices(noise) if dtype is None else scheme.weights(noise, dtype)
    )


class FromHost(Replicator):
    """Calls a Python function on each resample, or on each subsample of a jackknife."""

    caller: HostCaller = static()  # which holds the function and its data
    design: Design
    weighted: bool  # whether the function takes weights, and not resampled rows
    dtype: np.dtype = static()
    id_columns: Columns = static(default=())  # of the data, which hold the clusters' ids
    groups: OptionalArray = None  # of units to leave out in turn, in place of resampling
    on_host = True

    def estimate(self) -> PyTree:
        """Call the function on the data itself, and note the layout that replicates must have.

        The answer is the bootstrap's estimate, and its layout is its structure and shapes.
        """
        weights = self._row_weights(self.design.scheme._observed_counts) if self.weighted else None
        value = self.caller(None, weights)
        self.caller.layout = Layout.of(value)
        return value

    def jackknife(self, groups: AnyArray) -> Replicator:
        """Return a copy whose row ``r`` is the statistic less the units in ``groups[r]``.

        Influence values come from these rows. The base class's jackknife is compiled, and so could
        not call this function.
        """
        return self._replace(groups=groups)

    def run_on_host(self, stream: AnyArray, count: int, mode: Mode) -> np.ndarray:
        """Return a flat row for each of ``count`` resamples, or for each turn of the jackknife.

        The bootstrap calls this in place of a compiled kernel. The result has shape (count,
        entries).
        """
        resamples = self._resamples(stream, mode) if self.groups is None else self._remainders()
        wanted = islice(resamples, count)
        with mode.scope():
            rows = [self._row(units) for units in with_progress(wanted, count, "resampling")]
        return np.array(rows)

    def _row(self, units: np.ndarray) -> np.ndarray:
        """Return the flat statistic of one resample, given as unit weights or as picked units.

        ``run_on_host`` collects these rows. If the data holds cluster ids, each picked cluster
        takes that of a different *donor* cluster, so that a function which groups by id does not
        merge two copies of a cluster.
        """
        if self.weighted:
            return self.caller.row(None, self._row_weights(units))
        if self.design.unit_of_row is None:
            return self.caller.row(units, None)
        ids = None
        if self.id_columns:
            donors = distinct_donors(len(units), self.design.scheme.size)
            ids = self._members.ids(self.id_columns, units, donors)
        return self.caller.row(self._members.rows(units), None, ids)

    @cached_property
    def _members(self) -> Members:
        """The rows of each cluster, indexed once, so that a resample can list its own quickly."""
        return Members(np.asarray(self.design.unit_of_row))

    def _row_weights(self, units: AnyArray) -> np.ndarray:
        """Turn the units' weights into a new NumPy array of the rows' weights.

        Each row takes its unit's weight, times any sample weight. Floats take the replicator's
        type, and counts stay integers. It is a copy because the user's function may write into it.
        """
        weights = self.design.row_weights(units)
        return np.array(weights, self.dtype if weights.dtype.kind == "f" else None)

    def _resamples(self, stream: AnyArray, mode: Mode) -> Iterator[np.ndarray]:
        """Yield the resamples in order, for as long as they are wanted, as ``_row`` takes them.

        The kernel draws a tile of them at a time, as many as suit the cache. A built-in scheme is
        first padded with weightless units, to one of a few sizes.
        """
        scheme = self.design.scheme
        # Padding is cut off again. A user's own scheme is not padded, and may pick any number.
        length = scheme.size if self.weighted or scheme._switches.allows_padding else None
        if scheme._switches.allows_padding:  # so that other sizes share the kernel
            scheme = scheme._padded(tight_capacity(scheme.size), mode.hardware)
        tile = min(max(mode.hardware.stored_tile // scheme.size, 1), _LARGEST_TILE)
        dtype = self.dtype if self.weighted else None
        for first in range(0, 2**31, tile):
            drawn = _units(scheme, stream, np.uint32(first), tile, dtype)
            yield from np.asarray(drawn)[:, :length]

    def _remainders(self) -> Iterator[Any]:
        """Yield the data less each of the jackknife's groups in turn, as ``_row`` takes it.

        These take the place of resamples when the replicator serves the jackknife.
        """
        scheme = self.design.scheme
        for group in np.asarray(self.groups):
            left = scheme._observed_counts - np.bincount(group, minlength=scheme.size)
            yield left if self.weighted else np.flatnonzero(left)
