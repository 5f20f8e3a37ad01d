"""Replicates of any statistic: from rows of weights, from resampled rows, or from ranks."""

import math
from dataclasses import field
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.capacity import padded, roomy_capacity
from jaxboot._core.execution.hardware import Hardware
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.tiles import take
from jaxboot._core.functions.footprint import Footprint, footprint
from jaxboot._core.inputs.options import check_size
from jaxboot._core.tree import Layout, flatten, static
from jaxboot._core.types import AnyArray, Numbers, OptionalArray, PyTree
from jaxboot._resampling.draw.batches import replicate
from jaxboot._resampling.draw.host import FromHost
from jaxboot._resampling.draw.replicators import (
    COST_OF_A_FUNCTION,
    MAX_EXACT_EVALUATIONS,
    MAX_VALUES,
    TILE,
    Jackknife,
    Replicator,
    check_replicates,
)
from jaxboot._resampling.draw.sweeps import FromSweeps
from jaxboot._resampling.sample.cluster_ids import Columns, distinct_donors
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import Noise
from jaxboot.stats import Frame, Statistic, UserStatistic, evaluate
from jaxboot.weights import Counts, Design, Scheme, count

# A smaller group of a long call gains less from a sweep than the sweep takes to compile.
_LEAST_SWEPT = 2000


def plan_weights(
    sample: Sample, frame: Frame, mode: Mode, count: int, ranks: bool
) -> tuple[Replicator, PyTree]:
    """Return the replicator and the estimate."""
    statistic, data, design = sample.statistic._in_kernel(), sample.data, sample.design
    may_sweep = ranks and _sweeps(sample)
    ranks = ranks and sample.draws_ranks
    on_host = mode.eager and statistic._switches.in_numpy and (ranks or not count)
    if mode.eager and statistic._switches.pads and design.scheme._switches.pads and not on_host:
        design = design.padded(len(data[0]), count, mode.hardware)
        data = tuple(padded(x, len(design.observed), x[0]) for x in data)
    constants, prepared = sample.statistic._prepare_in(mode.dtype, frame, *data)
    if mode.eager and statistic._switches.on_host:
        return _plan_host(sample, statistic, prepared, mode)
    kind = FromWeights if statistic._switches.weighted else FromRows
    general = kind(design, statistic, constants, prepared, mode.dtype, sample.id_columns)
    weights = general.row_weights(design.scheme._observed)
    if not (ranks or on_host):
        general, layout = _measured(general, weights, mode, count)
        if isinstance(statistic, UserStatistic) and mode.eager and mode.hardware.stops_early:
            return _all_in_one(general, statistic.jackknifes, layout, sample.stream, mode)
    estimate = statistic._value_of(constants, prepared, weights, mode)
    if ranks:
        values, levels = prepared.values.ravel(), sample.statistic._switches.quantile_levels
        return FromRanks.of(design.scheme, values, levels, mode), estimate
    if may_sweep and count:
        counts = Counts.of(design.scheme)
        return FromSweeps(design, statistic, constants, prepared, counts, mode.dtype), estimate
    return general, estimate


def _sweeps(sample: Sample) -> bool:
    """Groups that share clusters must all draw alike, so they go by their clusters alone."""
    scheme = sample.design.scheme
    size = sample.num_rows if sample.link is None else scheme.size
    is_open = sample.statistic._switches.sweeps and not sample.rowwise and scheme._table is None
    return is_open and size >= _LEAST_SWEPT


def _plan_host(
    sample: Sample, statistic: Any, prepared: PyTree, mode: Mode
) -> tuple[Replicator, PyTree]:
    if mode.mesh is not None:
        raise ValueError(f"{statistic.name} runs on the host, so it cannot use a mesh.")
    design = jax.tree.map(np.asarray, sample.design)
    caller = statistic.caller(prepared)
    replicator = FromHost(
        caller, design, statistic._switches.weighted, mode.dtype, sample.id_columns
    )
    try:
        return replicator, replicator.estimate()
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        if statistic.originals is None:
            error.add_note(
                f"This arose in your function {statistic.name!r}, which gets arrays. For a "
                "DataFrame to stay one, pass jb.on_host(function)."
            )
        raise


def _measured(
    general: "FromWeights", weights: AnyArray, mode: Mode, count: int
) -> tuple["FromWeights", Layout]:
    """Return it with its footprint, and its output's layout. What is too large is refused unrun."""
    statistic, prepared = general.statistic, general.prepared
    trace = evaluate.trace(statistic, general.constants, prepared, weights)
    layout = Layout.of(trace.out_info)
    check_replicates(count or 1, layout.size)
    size = footprint(trace.jaxpr.jaxpr, prepared if weights is None else weights)
    if mode.eager and size.memory > (limit := max(MAX_VALUES, 8 * general.longest_array)):
        # Fusion may spare most of the temporaries, and only XLA knows.
        compiled: Any = evaluate.lower(statistic, general.constants, prepared, weights).compile()[0]
        needed = compiled.memory_analysis().temp_size_in_bytes // mode.dtype.itemsize
        advice = "Rewrite the statistic to work on a block of rows at a time."
        check_size("One call's temporaries", needed, limit, advice)
    return general._replace(footprint=size), layout


def _all_in_one(
    general: "FromWeights", jackknifes: bool, layout: Layout, stream: AnyArray, mode: Mode
) -> tuple[Replicator, PyTree]:
    scheme, alone = general.design.scheme, Mode(True, mode.dtype, mode.home)
    # Only a posterior, whose weights are smooth, has no use for BCa.
    jackknifes = jackknifes and not scheme._switches.smooth
    groups = scheme._jackknife_groups(MAX_EXACT_EVALUATIONS) if jackknifes else None
    replicator = AllInOne(general, groups)
    row = replicate(replicator.estimate(), stream, 1, alone, np.ones(layout.size))[0]
    return replicator, layout.unflatten(row.astype(mode.dtype))


class FromRanks(Replicator):
    """Quantiles of one sorted column, from ranks that are drawn with no weights."""

    scheme: Scheme
    values: AnyArray
    law: PyTree
    fractions: AnyArray  # of the way from the lower value to the higher
    places: AnyArray  # of the statistic's levels among the rising ones
    one_core = True

    @classmethod
    def of(
        cls, scheme: Scheme, values: AnyArray, levels: tuple[float, ...], mode: Mode
    ) -> "FromRanks":
        rising, places = np.unique(levels, return_inverse=True)
        law = scheme._rank_law(rising)
        fractions = (rising * (scheme.size - 1) % 1).astype(values.dtype)
        if mode.eager:
            capacity = roomy_capacity(scheme.size, (2**16, 2**20))
            scheme, values = scheme._padded(capacity, mode.hardware), padded(values, capacity)
        return cls(scheme, values, law, fractions, places.astype(np.int32))

    @property
    def cost(self) -> int:
        return 128 * len(self.places)

    def tile_size(self, hardware: Hardware) -> int:
        return hardware.rejection_tile

    def tile_for(self, count: int, hardware: Hardware) -> int:
        return 4 * TILE

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        low, high = (
            take(self.values, rank) for rank in self.scheme._quantile_ranks(noise, self.law)
        )
        return take((low + self.fractions[None] * (high - low)).T, self.places).T


class FromWeights(Replicator):
    """Any weighted statistic, mapped over a tile of weights."""

    design: Design
    statistic: Statistic
    constants: PyTree
    prepared: PyTree
    dtype: np.dtype = static()
    id_columns: Columns = static(default=())
    footprint: Footprint = static(default=Footprint(0, 0))

    @property
    def memory(self) -> int:  # type: ignore[override]
        return max(self.footprint.memory, self.longest_array)

    @property
    def observed(self) -> AnyArray:
        """The data itself, in the form that ``draw`` gives a resample."""
        return self.design.scheme._observed

    @property
    def longest_array(self) -> int:
        return max(math.prod(np.shape(x)) for x in jax.tree.leaves((self.prepared, self.design)))

    @property
    def cost(self) -> int:
        return max(COST_OF_A_FUNCTION * self.longest_array, self.footprint.work)

    def tile_size(self, hardware: Hardware) -> int:
        by_data, by_time = hardware.stored_tile // self.longest_array, hardware.call // self.cost
        return max(min(by_data, by_time, self.calls_at_once(hardware)), 1)

    def calls_at_once(self, hardware: Hardware) -> int:
        return self.footprint.calls_at_once(hardware)

    def draw(self, noise: Noise) -> Array:
        return self.design.scheme.weights(noise, self.dtype)

    def row_weights(self, unit_weights: AnyArray) -> Any:
        weights = self.design.row_weights(unit_weights)
        return weights.astype(self.dtype) if weights.dtype.kind == "f" else weights

    def of(self, resample: Array) -> Array:
        weights = self.row_weights(resample)
        return flatten(self.statistic.evaluate(self.constants, self.prepared, weights), self.dtype)

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        return jax.vmap(self.of)(self.draw(noise))

    def without(self, groups: Array) -> Array:
        scheme = self.design.scheme
        return jax.vmap(self.of)(jnp.asarray(scheme._observed)[None] - count(groups, scheme.size))


class FromRows(FromWeights):
    """A plain function, mapped over a tile of resampled rows."""

    def draw(self, noise: Noise) -> Array:
        return self.design.scheme.indices(noise)

    @property
    def observed(self) -> AnyArray:
        return np.arange(self.design.scheme.size, dtype=np.int32)

    def row_weights(self, unit_weights: AnyArray) -> Any:
        return None

    def of(self, resample: Array) -> Array:
        rows = self.design.row_indices(resample)
        originals, structure = jax.tree.flatten(self.prepared)
        arrays = [take(array, rows) for array in originals]
        for part, column in self.id_columns:
            donors = self.design.row_indices(
                distinct_donors(len(resample), self.design.scheme.size)
            )
            place = (slice(None), column)[: arrays[part].ndim]
            arrays[part] = arrays[part].at[place].set(take(originals[part][place], donors))
        data = jax.tree.unflatten(structure, arrays)
        return flatten(self.statistic.evaluate((), data, cast(Array, None)), self.dtype)

    def without(self, groups: Array) -> Array:
        def all_but(group: Array) -> Array:
            kept = lax.iota(jnp.int32, self.design.scheme.size - len(group))
            passed = jnp.sort(group) - lax.iota(jnp.int32, len(group))
            method = "compare_all" if len(group) <= 16 else "scan"
            return self.of(
                kept + jnp.searchsorted(passed, kept, "right", method=method).astype(jnp.int32)
            )

        return jax.vmap(all_but)(groups)


class AllInOne(Replicator):
    """The replicates, the estimate or the jackknife, so that a user's function compiles once."""

    inner: FromWeights
    groups: OptionalArray  # None if there is to be no jackknife
    task: Numbers = field(default=np.int32(0))

    @property
    def cost(self) -> int:
        return self.inner.cost

    @property
    def memory(self) -> int:  # type: ignore[override]
        return self.inner.memory

    def tile_size(self, hardware: Hardware) -> int:
        return self.inner.tile_size(hardware)

    @property
    def alone(self) -> Replicator:
        return self.inner

    def estimate(self) -> Replicator:
        return self._replace(task=np.int32(1))

    def jackknife(self, groups: AnyArray) -> Replicator:
        return (
            self.inner.jackknife(groups) if self.groups is None else self._replace(task=np.int32(2))
        )

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        tasks = [
            lambda: self.inner.replicates(noise, hardware),
            lambda: jnp.tile(self.inner.of(jnp.asarray(self.inner.observed)), (len(noise), 1)),
            lambda: Jackknife(self.inner, self.groups).replicates(noise, hardware),
        ]
        return lax.switch(self.task, tasks[: 2 if self.groups is None else 3])
