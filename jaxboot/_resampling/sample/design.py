"""Turn ``strata=``, ``clusters=`` and the like into a ``Design``, which says how to draw weights.

A unit is what is resampled: a row, or a cluster of rows. A scheme draws a weight for each unit. A
design holds the scheme, the unit of each row, and any multipliers: fixed factors, such as sample
weights, by which a row's weight is multiplied.

Bad values raise in an eager call. A trace cannot raise, so each check also gives a flag, ``valid``,
which turns the result to NaN where it is false. That flag is what ``require`` and the ``check_``
functions return.
"""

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

_MOST_EXACT_COUNT = 2.0**53  # float64 holds each whole number up to this
# The step between float32 numbers just under 2**31. A total is checked in floating point, so it
# must stay this far short of the largest integer.
_ROUNDING_MARGIN = 128.0


class DesignOptions(NamedTuple):
    """The arguments of a call that say how its rows are resampled.

    The first four have an entry for each row of the data, or are None.
    """

    strata: Data = None
    clusters: Data = None
    frequencies: Data = None
    sample_weights: Data = None
    blocks: Blocks | int | str | None = None
    scheme: Scheme | None = None

    @property
    def columns(self) -> dict[str, Data]:
        """The options that were given and have an entry for each row, by name.

        These must line up with the data's rows, and lose the same rows when some are dropped.
        """
        return self._given("strata", "clusters", "frequencies", "sample_weights")

    @property
    def weights(self) -> dict[str, Data]:
        """The frequencies and the sample weights by name, as far as they were given.

        A row counts in the data by their product, so a 0 in either marks a row that is only
        padding.
        """
        return self._given("frequencies", "sample_weights")

    def _given(self, *names: str) -> dict[str, Data]:
        """Return by name those of these options that are not None, and so need to be read."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def read(self, size: int) -> "DesignOptions":
        """Return the options with each column as an array, checked to have ``size`` entries.

        ``size`` is the data's number of rows. Strata and clusters may be labels of any type, and
        the weights must be numbers. A design is made only from options that have been read in this
        way.
        """
        arrays: dict[str, Data] = {}
        for name, column in self.columns.items():
            if name in ("strata", "clusters"):
                arrays[name] = read_labels(name, column, size)
            else:
                arrays[name] = as_numbers(name, column)
                check_entry_a_row(name, arrays[name], size)
        return self._replace(**arrays)

    def rows(self, keep: AnyArray) -> "DesignOptions":
        """Return the options for the rows that ``keep``, a mask or their numbers, selects.

        The options must follow the data when rows with missing values go, or one group of ``by=``
        is cut out.
        """
        return self._replace(**{name: column[keep] for name, column in self.columns.items()})


def read_design(data: PyTree, bayesian: bool, options: DesignOptions) -> Design:
    """Check the options, whose columns are arrays already, and return the design they ask for.

    ``data`` is the statistic's arguments, which give the number of rows and any automatic length of
    blocks. With strata each resample first leaves out one observation of each stratum. That makes
    the variance ``unbiased``, where a plain resample understates it in a small stratum.
    """
    size = len(jax.tree.leaves(data)[0])
    if options.blocks is not None or isinstance(options.scheme, Blocks):
        return Design(_read_blocks(data, size, bayesian, options))

    frequencies, frequencies_valid = _read_frequencies(options.frequencies)
    multipliers, weights_valid = _read_sample_weights(options.sample_weights, frequencies)
    valid = frequencies_valid & weights_valid
    strata = None
    if options.strata is not None:
        numbering = numbered("strata", options.strata)
        strata = numbering.of_row
        valid &= numbering.valid

    if options.clusters is None:
        design = Design(
            scheme_for(size, bayesian, strata, frequencies, unbiased=strata is not None)
        )
    else:
        design = _cluster_design(bayesian, options.clusters, strata, frequencies)
        # A cluster is drawn whole, so the frequencies of its rows only multiply their weights.
        if frequencies is not None:
            multipliers = frequencies if multipliers is None else frequencies * multipliers
    scheme = design.scheme if options.scheme is None else _read_scheme(design.scheme.size, options)
    return design._replace(scheme=scheme, multipliers=multipliers, valid=valid & design.valid)


def _cluster_design(
    bayesian: bool, labels: AnyArray, strata: OptionalArray, frequencies: AnyArray
) -> Design:
    """Return the design that resamples whole clusters, within their strata if there are any.

    ``labels``, ``strata`` and ``frequencies`` have an entry for each row. The frequencies serve
    only to find the empty clusters of a traced call. An eager call has dropped those already.
    """
    # ``numbered`` gives each row's cluster as a number from 0, and each cluster's first row.
    # A trace cannot count its clusters in advance, so there ``first_rows`` has an entry a row.
    unit_of_row, first_rows, count, valid = numbered("clusters", labels)
    require(
        count >= 2,
        "All rows are in one cluster, and resampling needs at least 2 clusters.",
        UnfittableError,
    )
    stratum_of_unit: OptionalArray = None
    if strata is not None:
        stratum_of_unit = namespace(strata, first_rows).asarray(strata)[first_rows]
        crossing = strata != stratum_of_unit[unit_of_row]
        valid &= require(
            ~crossing.any(),
            lambda: (
                f"Cluster {printable(labels[crossing.argmax()])} lies in more than one stratum. "
                "Clusters must be nested in strata, each with a label of its own."
            ),
        )
    size = len(first_rows)
    rows_of_unit = None
    padded = is_traced(count, frequencies)
    if padded:
        # A trace cannot drop its empty units, so they resample in a stratum of their own.
        observations = np.ones(len(labels), np.int32) if frequencies is None else frequencies
        occupied = group_sums(observations, unit_of_row, size) > 0
        stratum_of_unit = jnp.where(occupied, 0 if strata is None else stratum_of_unit, size)
        valid &= occupied.sum() >= 2
    elif np.ptp(np.bincount(unit_of_row)) == 0:  # all clusters have one size
        # With this table, (cluster, row), a compiled function can be handed resampled rows.
        rows_of_unit = unit_of_row.argsort(stable=True).astype(np.int32).reshape(size, -1)
    scheme = scheme_for(
        size, bayesian, stratum_of_unit, None, unbiased=strata is not None, padded=padded
    )
    return Design(scheme, unit_of_row, rows_of_unit, valid=valid)


def _read_blocks(data: PyTree, size: int, bayesian: bool, options: DesignOptions) -> Scheme:
    """Return the block bootstrap that ``blocks=`` or ``scheme=`` asks for, on ``size`` rows.

    Blocks are runs of consecutive rows of a time series, and combine with no other option.
    """
    conflicts = list(options.columns)
    if options.blocks is not None and options.scheme is not None:
        conflicts.append("scheme")
    if bayesian:
        conflicts.append("the Bayesian bootstrap")
    if conflicts:
        raise ValueError(f"blocks cannot be combined with {conflicts[0]}.")
    blocks: Any = options.scheme or options.blocks
    blocks = blocks if isinstance(blocks, Blocks) else Blocks(blocks)
    # A length of "auto" becomes one that the data suggests.
    blocks = blocks._suited_to(data)
    if float(blocks.length) > size / 2:
        raise UnfittableError(
            f"Blocks of {blocks.length} are too long: {size:,} rows must hold two."
        )
    return blocks._replace(size=size)


def _read_scheme(size: int, options: DesignOptions) -> Scheme:
    """Return the user's scheme for ``size`` units, after checking the shape of its weights.

    A subclass that draws the wrong shape is thus refused here, in plain words, and not deep inside
    compiled code.
    """
    if not isinstance(options.scheme, Scheme):
        raise TypeError(f"scheme must be a jb.weights.Scheme instance, not {options.scheme!r}.")
    if given := sorted({"strata", "frequencies"} & set(options.columns)):
        raise ValueError(f"scheme cannot be combined with {given[0]}, which it would not keep.")
    if is_traced(options.clusters):
        raise ValueError("scheme cannot be combined with traced clusters, whose number it needs.")
    scheme = options.scheme._replace(size=size)
    # A stand-in for the random source of 3 resamples. Only shapes are computed from it.
    noise = Noise(jnp.zeros(4, jnp.uint32), jnp.zeros(3, jnp.uint32), first=True)
    shape = jax.eval_shape(lambda: scheme.weights(noise, FLOAT32)).shape
    if shape != (3, size):
        raise ValueError(f"For 3 resamples of {size:,} units, the scheme gave weights of {shape}.")
    return scheme


def _read_frequencies(frequencies: AnyArray) -> tuple[OptionalArray, Flag]:
    """Return the frequencies as integers or booleans, and whether they are valid.

    A frequency says how many observations its row stands for, and a resample draws as many as their
    total. Invalid ones get here only in a trace, and are replaced by 1.
    """
    if frequencies is None:
        return None, True
    xp = namespace(frequencies)
    total = as_float(frequencies).sum()
    valid = check_positive("frequencies", frequencies, or_zero=True)
    valid &= check_whole("frequencies", frequencies, "For others, use sample_weights.")
    counts = frequencies.astype(int)
    largest_total = min(_MOST_EXACT_COUNT, np.iinfo(counts.dtype).max - _ROUNDING_MARGIN)
    valid &= require(
        (total >= 2) & (total <= largest_total),
        lambda: f"frequencies must add up to between 2 and 2**53, not {total:g}.",
        UnfittableError,
    )
    # A mask keeps its type, from which even a trace knows that no unit has many observations.
    if frequencies.dtype == bool:
        return xp.where(valid, frequencies, True), valid
    return xp.where(valid, counts, 1), valid


def _read_sample_weights(weights: AnyArray, frequencies: AnyArray) -> tuple[OptionalArray, Flag]:
    """Return the weights scaled to average 1 over the observations, and whether they are valid.

    At that scale they multiply a resample's weights without changing its total on average. Weights
    that are known to be all equal are the same as none, and give None.
    """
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
    """Name what rules out handing resampled rows to a plain function, or return None.

    In each of these cases the statistic must take weights. The name goes into an error message. A
    scheme has no indices if it draws only weights, and cannot list the units that a resample picks.
    """
    reasons = {
        "the Bayesian bootstrap": bayesian,
        "frequencies=": options.frequencies is not None,
        "sample_weights=": options.sample_weights is not None,
        "a scheme with no indices": not design.scheme._picks_units,
        "a design with traced clusters": is_traced(design.unit_of_row),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def warnings_about_pair(clusters: Data) -> tuple[str, ...]:
    """Warn if the control and the treatment, whose labels ``clusters`` holds, share clusters.

    Shared labels that count up from 0 or 1 are taken to mean that each has numbered its own.

    ``compare`` resamples the two independently, which misstates the error if they hold the same
    units. The warning is returned, for the result to raise.
    """
    if clusters is None or is_traced(clusters) or any(labels is None for labels in clusters):
        return ()
    control, treatment = (set(read_labels("clusters", x, len(x)).tolist()) for x in clusters)
    shared = (control & treatment) - {None}
    counts_up = shared in (set(range(len(shared))), set(range(1, len(shared) + 1)))
    if not shared or counts_up:
        return ()
    return (
        f"{len(shared):,} clusters are in both groups, which are resampled as if independent. If "
        "they are the same units, bootstrap one table with those clusters instead.",
    )
