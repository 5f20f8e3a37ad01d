"""Replicates of a function that runs in Python, on the resamples that any other would get."""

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
from jaxboot._core.execution.runner import Runner
from jaxboot._core.tree import Layout, static
from jaxboot._core.types import AnyArray, Count, OptionalArray, PyTree
from jaxboot._resampling.draw.replicators import Replicator
from jaxboot._resampling.sample.cluster_ids import Columns, Members, distinct_donors
from jaxboot.random import Noise
from jaxboot.stats import Caller
from jaxboot.weights import Design, Scheme


@kernel("size", "dtype")
def _units(
    scheme: Scheme, stream: AnyArray, first: Count, size: int, dtype: np.dtype | None
) -> Array:
    """The weights of some resamples, or with no ``dtype`` their indices."""
    noise = Noise(stream, first + lax.iota(jnp.uint32, size), first=True)
    return by_platform(
        lambda _: scheme.indices(noise) if dtype is None else scheme.weights(noise, dtype)
    )


class FromHost(Replicator):
    caller: Caller = static()
    design: Design
    weighted: bool
    dtype: np.dtype = static()
    id_columns: Columns = static(default=())
    groups: OptionalArray = None  # of units to leave out in turn, in place of resampling
    on_host = True

    def estimate(self) -> PyTree:
        value = self.caller(
            None, self._row_weights(self.design.scheme._observed) if self.weighted else None
        )
        self.caller.layout = Layout.of(value)
        return value

    def jackknife(self, groups: AnyArray) -> Replicator:
        return self._replace(groups=groups)

    def run_on_host(self, stream: AnyArray, count: int, mode: Mode) -> np.ndarray:
        units = self._resamples(stream, mode) if self.groups is None else self._remainders()
        rows: list[np.ndarray] = []

        def advance(_: None, first: int, last: int) -> None:
            rows.extend(map(self._row, islice(units, last - first)))

        with mode.scope():
            [_] = Runner(mode, "resampling").run(advance, [None], [count])
        return np.array(rows)

    def _row(self, units: np.ndarray) -> np.ndarray:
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
        return Members(np.asarray(self.design.unit_of_row))

    def _row_weights(self, units: AnyArray) -> np.ndarray:
        weights = self.design.row_weights(units)
        return np.array(weights, self.dtype if weights.dtype.kind == "f" else None)

    def _resamples(self, stream: AnyArray, mode: Mode) -> Iterator[np.ndarray]:
        scheme, size = self.design.scheme, self.design.scheme.size
        length = size if self.weighted or scheme._switches.pads else None
        if scheme._switches.pads:  # so that other sizes share the kernel
            scheme = scheme._padded(tight_capacity(size), mode.hardware)
        tile = min(max(mode.hardware.stored_tile // scheme.size, 1), 256)
        for first in range(0, 2**31, tile):
            drawn = _units(
                scheme, stream, np.uint32(first), tile, self.dtype if self.weighted else None
            )
            yield from np.asarray(drawn)[:, :length]

    def _remainders(self) -> Iterator[Any]:
        scheme = self.design.scheme
        for group in np.asarray(self.groups):
            left = scheme._observed - np.bincount(group, minlength=scheme.size)
            yield left if self.weighted else np.flatnonzero(left)
