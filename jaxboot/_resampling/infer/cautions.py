"""The reasons to doubt a result, in words.

A result raises these as warnings, when it is made or asked for an interval, or prints them under
its summary. Each ``about_`` function yields the warnings of one kind that apply, and most often
none. Arrays have a number for each entry of the flattened statistic. ``which`` turns a mask of
those into a phrase that names them.

A textbook interval is one that reads the replicates as they are, unlike the default, which corrects
them for a small sample.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxboot._core.printing import list_labels
from jaxboot._core.types import AnyArray, is_traced
from jaxboot._resampling.infer.intervals import Table
from jaxboot._resampling.sample.sample import Sample

# With fewer, a textbook 95% interval of a mean covers under 90% even on normal data.
_ENOUGH_CLUSTERS = 10
REPLICATES_INSPECTED = 2000  # by ``about_position``, which need not read them all
# An estimate is at the edge of its replicates if one side has under this share of the other's, and
# the other has enough to tell by.
_LOPSIDED = 0.025
_ENOUGH_ON_ONE_SIDE = 20

Which = Callable[[np.ndarray], str]  # names the entries that a mask picks


def about_replicates(undefined: np.ndarray, count: int, which: Which) -> Iterator[str]:
    """Warn of replicates that are not finite: ``undefined`` of each entry's ``count``."""
    if undefined.any():
        yield (
            f"The statistic is undefined (NaN or infinite) on {undefined.max():,} of {count:,} "
            f"resamples ({undefined.max() / count:.1%}){which(undefined > 0)}. The standard error "
            "describes the rest. Intervals leave out NaN, and take infinity as a value."
        )


def about_spread(standard_error: np.ndarray, which: Which) -> Iterator[str]:
    """Warn of entries whose replicates are all equal."""
    if (standard_error == 0).any():
        yield (
            f"The distribution is degenerate{which(standard_error == 0)}: every resample gives the "
            "same value, which says nothing of the uncertainty."
        )


def about_clusters(samples: Sequence[Sample]) -> Iterator[str]:
    """Warn if a clustered sample has too few clusters for a textbook interval."""
    # A design maps rows to units only if it has clusters.
    counts = [_fewest_clusters(s) for s in samples if s.design.unit_of_row is not None]
    if counts and min(counts) < _ENOUGH_CLUSTERS:
        yield (
            f"{min(counts)} clusters are a sample of {min(counts)}, however many rows they hold, "
            "and so small a sample makes this result too confident. The default allows for it."
        )


def _fewest_clusters(sample: Sample) -> int:
    """Count the clusters of the sample's smallest group, on which the warning of too few rests.

    The groups are those of ``by=``. If a trace hides them, count all the clusters. Clusters are the
    units that the design's ``scheme`` draws, so there are ``scheme.size`` of them.
    """
    design = sample.design
    if is_traced(design.unit_of_row, design.group_of_unit):
        return design.scheme.size
    if design.is_stack:  # one sample holds all the groups of by=
        counts = np.bincount(design.group_of_unit)
        return int(counts[counts > 0].min())
    if sample.link is None:
        return design.scheme.size
    # A link joins groups that share clusters, and their one scheme draws the clusters of them all.
    return len(np.unique(design.unit_of_row))


def about_arms(error: AnyArray, are_flat: np.ndarray, which: Which) -> Iterator[str]:
    """Warn where one side of a comparison does not vary, though the effect's ``error`` is not 0.

    ``error`` is the standard error. ``are_flat`` has a row for the control and one for the
    treatment, which marks the entries in which that side adds no uncertainty.
    """
    for name, is_flat in zip(("control", "treatment"), are_flat, strict=True):
        flat = is_flat & (error > 0)
        if flat.any():
            yield (
                f"The {name} shows no variation{which(flat)}, so this result treats its value as "
                "known exactly, and is too confident."
            )


@np.errstate(invalid="ignore")
def about_position(table: Table, which: Which) -> Iterator[str]:
    """Warn of estimates that have nearly all of their replicates on one side, ties apart.

    The table holds the estimate, its standard error, and the replicates as (resample, entry). An
    entry whose error is 0 is passed over.
    """
    some = np.asarray(table.replicates[:REPLICATES_INSPECTED])
    # A replicate this close to the estimate ties with it, and lies on neither side.
    margin = 1e-4 * table.standard_error + np.finfo(some.dtype).eps * abs(table.estimate)
    below = (some < table.estimate - margin).sum(0)
    above = (some > table.estimate + margin).sum(0)
    fewer = np.minimum(below, above)
    more = np.maximum(below, above)
    outside = (
        (fewer < _LOPSIDED * more) & (more >= _ENOUGH_ON_ONE_SIDE) & (table.standard_error > 0)
    )
    if outside.any():
        yield (
            f"The estimate lies at the edge of its own replicates or outside them{which(outside)}, "
            "as for a maximum, a count of distinct values or a quantile of tied data. The "
            "bootstrap is unreliable there."
        )


def about_omissions(counts: AnyArray, column_names: Sequence[str] | None) -> Iterator[str]:
    """Tell how many rows were left out for missing values, by column if the columns differ.

    ``counts`` is one number, or one for each column, from ``nan_policy="omit"``. ``list_labels``
    lists the first few columns whose count is not 0.
    """
    counts = np.ravel(counts)
    names = list(column_names or ())
    if np.ptp(counts):
        if len(names) != len(counts):
            names = [f"column {i}" for i in range(len(counts))]
        each = [f"{n:,} for {name}" for n, name in zip(counts, names, strict=True)]
        yield f"Rows with missing values omitted: {list_labels(each, counts)}."
    elif counts.any():
        yield f"Rows with missing values omitted: {counts[0]:,}."
