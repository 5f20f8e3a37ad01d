"""From ``strata=``, ``clusters=`` and the like to a way of drawing weights."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxboot._backend import is_traced
from jaxboot._inputs import AnyArray, as_float, as_numbers, check_positive, check_whole, namespace
from jaxboot._resampling.labels import check_entry_a_row, numbered, read_labels
from jaxboot._tiling import group_sums
from jaxboot.weights._blocks import Blocks, BlockScheme
from jaxboot.weights._design import Design
from jaxboot.weights._dirichlet import Dirichlet
from jaxboot.weights._groups import (
    Grouped,
    GroupedDirichlet,
    StratifiedMultinomial,
    TableMultinomial,
)
from jaxboot.weights._multinomial import Multinomial
from jaxboot.weights._scheme import Scheme


class Columns(NamedTuple):
    """The options that have an entry for each row of the data, or are None."""

    strata: Any = None
    clusters: Any = None
    frequencies: Any = None
    sample_weights: Any = None

    def read(self, size: int) -> "Columns":
        arrays = {}
        for name, column in self._asdict().items():
            if column is not None and name in ("strata", "clusters"):
                arrays[name] = read_labels(name, column, size)
            elif column is not None:
                arrays[name] = as_numbers(name, column)
                check_entry_a_row(name, arrays[name], size)
        return Columns(**arrays)

    def rows(self, keep: np.ndarray) -> "Columns":
        return Columns(*(None if column is None else column[keep] for column in self))


def read_design(size: int, bayesian: bool, columns: Columns, blocks: Any) -> Design:
    if blocks is not None:
        return Design(_block_scheme(size, columns, blocks))
    frequencies, valid = _read_frequencies(columns.frequencies)
    strata = None if columns.strata is None else numbered("strata", columns.strata)
    multipliers = None
    if columns.sample_weights is not None:
        multipliers, usable = _read_sample_weights(as_float(columns.sample_weights), frequencies)
        valid &= usable
    strata_of_rows, valid = (
        (None, valid) if strata is None else (strata.of_row, valid & strata.valid)
    )
    if columns.clusters is None:
        scheme = _scheme(size, bayesian, strata_of_rows, frequencies)
        return Design(scheme, None, None, multipliers, valid)
    if frequencies is not None:
        multipliers = frequencies if multipliers is None else frequencies * multipliers
    design = _cluster_design(bayesian, columns.clusters, strata_of_rows, frequencies)
    return replace(design, multipliers=multipliers, valid=valid & design.valid)


def _cluster_design(
    bayesian: bool, labels: AnyArray, strata: AnyArray, frequencies: AnyArray
) -> Design:
    unit_of_row, first_rows, count, valid = numbered("clusters", labels)
    if not is_traced(count) and count < 2:
        raise ValueError("All rows are in one cluster, and resampling needs at least 2 clusters.")
    if strata is not None:
        of_units = namespace(strata, first_rows).asarray(strata)[first_rows]
        crossing, strata = strata != of_units[unit_of_row], of_units
        if not is_traced(crossing) and crossing.any():
            raise ValueError(
                f"Cluster {labels[crossing.argmax()]} lies in more than one stratum. "
                "Clusters must be nested in strata, each with a label of its own."
            )
        valid &= ~crossing.any()
    size, rows_of_unit, padded = len(first_rows), None, is_traced(count, frequencies)
    if padded:
        # A trace cannot drop its empty units, so they resample in a stratum of their own.
        observations = np.ones(len(labels), np.int32) if frequencies is None else frequencies
        occupied = group_sums(observations, unit_of_row, size) > 0
        strata = jnp.where(occupied, 0 if strata is None else strata, size)
        valid &= occupied.sum() >= 2
    elif np.ptp(np.bincount(unit_of_row)) == 0:
        rows_of_unit = unit_of_row.argsort(kind="stable").astype(np.int32).reshape(size, -1)
    scheme = _scheme(size, bayesian, strata, None, padded)
    return Design(scheme, unit_of_row, rows_of_unit, valid=valid)


def _scheme(
    size: int, bayesian: bool, strata: Any, frequencies: Any, padded: bool = False
) -> Scheme:
    if strata is None and frequencies is None:
        return Dirichlet(size) if bayesian else Multinomial(size)
    strata = np.zeros(size, np.int32) if strata is None else strata
    if is_traced(strata):
        groups = Grouped(size, frequencies, strata, size + 1, 1 if padded else size)
    else:
        sizes = np.bincount(strata)
        groups = Grouped(size, frequencies, strata, len(sizes), int(sizes.min()))
    if bayesian:
        return GroupedDirichlet(**vars(groups))
    # A binomial draw costs as much as some 16 indices, so a long, sparse table is drawn by index.
    sparse = frequencies is None or (
        not is_traced(frequencies) and size > 1000 and frequencies.sum() < min(16 * size, 2**27)
    )
    return StratifiedMultinomial.of(groups) if sparse else TableMultinomial(**vars(groups))


def _block_scheme(size: int, columns: Columns, blocks: Any) -> Scheme:
    if given := [name for name, column in columns._asdict().items() if column is not None]:
        raise ValueError(f"blocks cannot be combined with {given[0]}.")
    blocks = blocks if isinstance(blocks, Blocks) else Blocks(blocks)
    if blocks.length > size / 2:
        raise ValueError(f"Blocks of {blocks.length} are too long: {size:,} rows must hold two.")
    return BlockScheme(size, blocks)


def _read_frequencies(frequencies: AnyArray) -> tuple[AnyArray, Any]:
    """Whole numbers, and whether traced ones are valid."""
    if frequencies is None:
        return None, True
    floats = as_float(frequencies)
    if is_traced(frequencies):
        counts = frequencies.astype(int)
        fits = floats.sum() < np.iinfo(counts.dtype).max
        valid = ((counts >= 0) & (counts == frequencies)).all() & fits & (floats.sum() >= 2)
        return namespace(counts).where(valid, counts, 1), valid
    check_positive("frequencies", frequencies, or_zero=True)
    check_whole("frequencies", floats, "For others, use sample_weights.")
    if not 2 <= floats.sum() <= 2**53:
        raise ValueError(f"frequencies must add up to between 2 and 2**53, not {floats.sum():g}.")
    return frequencies.astype(np.int64), True


def _read_sample_weights(weights: AnyArray, frequencies: AnyArray) -> tuple[AnyArray, Any]:
    """Scaled to average 1 over the observations, and whether traced ones are valid."""
    check_positive("sample_weights", weights, or_zero=True)
    counts = np.ones(len(weights)) if frequencies is None else as_float(frequencies)
    mean = (weights * counts).sum() / counts.sum()
    if not is_traced(mean) and mean == 0:
        raise ValueError("sample_weights are all zero.")
    if not is_traced(mean) and np.ptp(weights) == 0:
        return None, True  # so that a quantile keeps its definition under counts
    return weights / mean, (weights >= 0).all() & (mean > 0)


def reason_for_weights(bayesian: bool, columns: Columns, design: Design) -> str | None:
    """What, if anything, rules out handing resampled rows to a plain function."""
    reasons = {
        "the Bayesian bootstrap": bayesian,
        "frequencies=": columns.frequencies is not None,
        "sample_weights=": columns.sample_weights is not None,
        "a design with traced or unequal clusters": columns.clusters is not None
        and design.rows_of_unit is None,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def doubts_about(design: Design) -> tuple[str, ...]:
    if not isinstance(design.scheme, Grouped) or is_traced(design.scheme):
        return ()
    lone = int((design.scheme.totals() == 1).sum())
    unit = "row" if design.unit_of_row is None else "cluster"
    doubt = f"Strata of a single {unit} add no variance, and there are {lone:,}. Merge them."
    return (doubt,) if lone else ()


def doubts_about_pair(clusters: Any) -> tuple[str, ...]:
    """Labels that both groups share, unless each group has simply numbered its own."""
    if clusters is None or is_traced(clusters) or any(labels is None for labels in clusters):
        return ()
    control, treatment = (
        set(read_labels("clusters", labels, len(labels)).tolist()) - {None} for labels in clusters
    )
    shared = control & treatment
    if not shared or shared in (set(range(len(shared))), set(range(1, len(shared) + 1))):
        return ()
    return (
        f"{len(shared):,} clusters are in both groups, which are resampled as if independent. If "
        "they are the same units, bootstrap one table with those clusters instead.",
    )
