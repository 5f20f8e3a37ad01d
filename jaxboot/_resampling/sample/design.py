"""From ``strata=``, ``clusters=`` and the like to a way of drawing weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.labels import check_entry_a_row, numbered, read_labels
from jaxboot._core.inputs.options import UnfittableError, check_positive, check_whole, require
from jaxboot._core.printing import printable
from jaxboot._core.types import (
    FLOAT32,
    AnyArray,
    Data,
    Flag,
    OptionalArray,
    PyTree,
    as_float,
    is_traced,
    namespace,
)
from jaxboot.random import Noise
from jaxboot.weights import Blocks, Design, Scheme, scheme_for


class DesignOptions(NamedTuple):
    """The first four have an entry for each row of the data, or are None."""

    strata: Data = None
    clusters: Data = None
    frequencies: Data = None
    sample_weights: Data = None
    blocks: Blocks | int | str | None = None
    scheme: Scheme | None = None

    @property
    def columns(self) -> dict[str, Data]:
        return {n: x for n, x in zip(self._fields, self[:4], strict=False) if x is not None}

    @property
    def weights(self) -> dict[str, Data]:
        return {n: x for n, x in self.columns.items() if n in ("frequencies", "sample_weights")}

    def read(self, size: int) -> "DesignOptions":
        arrays: dict[str, Data] = {}
        for name, column in self.columns.items():
            if name in ("strata", "clusters"):
                arrays[name] = read_labels(name, column, size)
            else:
                arrays[name] = as_numbers(name, column)
                check_entry_a_row(name, arrays[name], size)
        return self._replace(**arrays)

    def rows(self, keep: AnyArray) -> "DesignOptions":
        return self._replace(**{name: column[keep] for name, column in self.columns.items()})


def read_design(data: PyTree, bayesian: bool, options: DesignOptions) -> Design:
    size = len(jax.tree.leaves(data)[0])
    if options.blocks is not None or isinstance(options.scheme, Blocks):
        return Design(_read_blocks(data, size, bayesian, options))
    frequencies, valid = _read_frequencies(options.frequencies)
    multipliers, usable = _read_sample_weights(options.sample_weights, frequencies)
    strata, valid = None, valid & usable
    if options.strata is not None:
        strata, _, _, exact = numbered("strata", options.strata)
        valid &= exact
    if options.clusters is None:
        design = Design(
            scheme_for(size, bayesian, strata, frequencies, unbiased=strata is not None)
        )
    else:
        design = _cluster_design(bayesian, options.clusters, strata, frequencies)
        if frequencies is not None:
            multipliers = frequencies if multipliers is None else frequencies * multipliers
    scheme = design.scheme if options.scheme is None else _read_scheme(design.scheme.size, options)
    return design._replace(scheme=scheme, multipliers=multipliers, valid=valid & design.valid)


def _cluster_design(
    bayesian: bool, labels: AnyArray, strata: OptionalArray, frequencies: AnyArray
) -> Design:
    unit_of_row, first_rows, count, valid = numbered("clusters", labels)
    require(
        count >= 2,
        "All rows are in one cluster, and resampling needs at least 2 clusters.",
        UnfittableError,
    )
    if strata is not None:
        of_units = namespace(strata, first_rows).asarray(strata)[first_rows]
        crossing, strata = strata != of_units[unit_of_row], of_units
        valid &= require(
            ~crossing.any(),
            lambda: (
                f"Cluster {printable(labels[crossing.argmax()])} lies in more than one stratum. "
                "Clusters must be nested in strata, each with a label of its own."
            ),
        )
    size, rows_of_unit, padded = len(first_rows), None, is_traced(count, frequencies)
    unbiased = strata is not None
    if padded:
        # A trace cannot drop its empty units, so they resample in a stratum of their own.
        observations = np.ones(len(labels), np.int32) if frequencies is None else frequencies
        occupied = group_sums(observations, unit_of_row, size) > 0
        strata = jnp.where(occupied, 0 if strata is None else strata, size)
        valid &= occupied.sum() >= 2
    elif np.ptp(np.bincount(unit_of_row)) == 0:
        rows_of_unit = unit_of_row.argsort(stable=True).astype(np.int32).reshape(size, -1)
    scheme = scheme_for(size, bayesian, strata, None, unbiased, padded)
    return Design(scheme, unit_of_row, rows_of_unit, valid=valid)


def _read_blocks(data: PyTree, size: int, bayesian: bool, options: DesignOptions) -> Scheme:
    both = options.blocks is not None and options.scheme is not None
    if given := [*options.columns, *["scheme"] * both, *["the Bayesian bootstrap"] * bayesian]:
        raise ValueError(f"blocks cannot be combined with {given[0]}.")
    blocks: Any = options.scheme or options.blocks
    blocks = blocks if isinstance(blocks, Blocks) else Blocks(blocks)
    blocks = blocks._suited_to(data)
    if float(blocks.length) > size / 2:
        raise UnfittableError(
            f"Blocks of {blocks.length} are too long: {size:,} rows must hold two."
        )
    return blocks._replace(size=size)


def _read_scheme(size: int, options: DesignOptions) -> Scheme:
    if not isinstance(options.scheme, Scheme):
        raise TypeError(f"scheme must be a jb.weights.Scheme instance, not {options.scheme!r}.")
    if given := sorted({"strata", "frequencies"} & set(options.columns)):
        raise ValueError(f"scheme cannot be combined with {given[0]}, which it would not keep.")
    if is_traced(options.clusters):
        raise ValueError("scheme cannot be combined with traced clusters, whose number it needs.")
    scheme = options.scheme._replace(size=size)
    noise = Noise(jnp.zeros(4, jnp.uint32), jnp.zeros(3, jnp.uint32), first=True)
    if (shape := jax.eval_shape(lambda: scheme.weights(noise, FLOAT32)).shape) != (3, size):
        raise ValueError(f"For 3 resamples of {size:,} units, the scheme gave weights of {shape}.")
    return scheme


def _read_frequencies(frequencies: AnyArray) -> tuple[OptionalArray, Flag]:
    """Whole numbers, and whether traced ones are valid."""
    if frequencies is None:
        return None, True
    xp, total = namespace(frequencies), as_float(frequencies).sum()
    valid = check_positive("frequencies", frequencies, or_zero=True)
    valid &= check_whole("frequencies", frequencies, "For others, use sample_weights.")
    counts = frequencies.astype(int)
    valid &= require(
        (total >= 2) & (total <= min(2.0**53, np.iinfo(counts.dtype).max - 128.0)),
        lambda: f"frequencies must add up to between 2 and 2**53, not {total:g}.",
        UnfittableError,
    )
    if frequencies.dtype == bool:  # which even a trace knows to be light
        return xp.where(valid, frequencies, True), valid
    return xp.where(valid, counts, 1), valid


def _read_sample_weights(weights: AnyArray, frequencies: AnyArray) -> tuple[OptionalArray, Flag]:
    """Scaled to average 1 over the observations, and whether traced ones are valid."""
    if weights is None:
        return None, True
    weights = as_float(weights)
    valid = check_positive("sample_weights", weights, or_zero=True)
    counts = np.ones(len(weights)) if frequencies is None else as_float(frequencies)
    mean = (weights * counts).sum() / counts.sum()
    valid &= require(mean > 0, "sample_weights are all zero.", UnfittableError)
    if not is_traced(mean) and np.ptp(weights) == 0:
        return None, True  # so that a quantile keeps its definition under counts
    return weights / mean, valid


def reason_for_weights(bayesian: bool, options: DesignOptions, design: Design) -> str | None:
    """What, if anything, rules out handing resampled rows to a plain function."""
    reasons = {
        "the Bayesian bootstrap": bayesian,
        "frequencies=": options.frequencies is not None,
        "sample_weights=": options.sample_weights is not None,
        "a scheme with no indices": not design.scheme._picks_units,
        "a design with traced clusters": is_traced(design.unit_of_row),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def warnings_about_pair(clusters: Data) -> tuple[str, ...]:
    """Labels that both groups share, unless each group has simply numbered its own."""
    if clusters is None or is_traced(clusters) or any(labels is None for labels in clusters):
        return ()
    control, treatment = (set(read_labels("clusters", x, len(x)).tolist()) for x in clusters)
    shared = control & treatment - {None}
    if not shared or shared in (set(range(len(shared))), set(range(1, len(shared) + 1))):
        return ()
    return (
        f"{len(shared):,} clusters are in both groups, which are resampled as if independent. If "
        "they are the same units, bootstrap one table with those clusters instead.",
    )
