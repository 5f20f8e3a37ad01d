"""The reasons to doubt a result, in words."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxboot._core.printing import some_of
from jaxboot._core.types import AnyArray, is_traced
from jaxboot._resampling.infer.intervals import Table
from jaxboot._resampling.sample.sample import Sample

# With fewer, a textbook 95% interval of a mean covers under 90% even on normal data.
_ENOUGH_CLUSTERS = 10
REPLICATES_INSPECTED = 2000

Which = Callable[[np.ndarray], str]  # names the entries that a mask picks


def about_replicates(undefined: np.ndarray, count: int, which: Which) -> Iterator[str]:
    if undefined.any():
        yield (
            f"The statistic is undefined (NaN or infinite) on {undefined.max():,} of {count:,} "
            f"resamples ({undefined.max() / count:.1%}){which(undefined > 0)}. The standard error "
            "describes the rest. Intervals leave out NaN, and take infinity as a value."
        )


def about_spread(standard_error: np.ndarray, which: Which) -> Iterator[str]:
    if (standard_error == 0).any():
        yield (
            f"The distribution is degenerate{which(standard_error == 0)}: every resample gives the "
            "same value, which says nothing of the uncertainty."
        )


def about_clusters(samples: Sequence[Sample]) -> Iterator[str]:
    counts = [_fewest_clusters(s) for s in samples if s.design.unit_of_row is not None]
    if counts and min(counts) < _ENOUGH_CLUSTERS:
        yield (
            f"{min(counts)} clusters are a sample of {min(counts)}, however many rows they hold, "
            "and so small a sample makes this result too confident. The default allows for it."
        )


def _fewest_clusters(sample: Sample) -> int:
    """Count those of the smallest group, as far as a trace shows them."""
    design = sample.design
    if is_traced(design.unit_of_row, design.group_of_unit):
        return design.scheme.size
    if design.is_stack:
        counts = np.bincount(design.group_of_unit)
        return int(counts[counts > 0].min())
    return design.scheme.size if sample.link is None else len(np.unique(design.unit_of_row))


def about_arms(error: AnyArray, are_flat: np.ndarray, which: Which) -> Iterator[str]:
    """``are_flat`` has a row for the control and one for the treatment."""
    for name, is_flat in zip(("control", "treatment"), are_flat, strict=True):
        flat = is_flat & (error > 0)
        if flat.any():
            yield (
                f"The {name} shows no variation{which(flat)}, so this result treats its value as "
                "known exactly, and is too confident."
            )


@np.errstate(invalid="ignore")
def about_position(table: Table, which: Which) -> Iterator[str]:
    some = np.asarray(table.replicates[:REPLICATES_INSPECTED])
    margin = 1e-4 * table.standard_error + np.finfo(some.dtype).eps * abs(table.estimate)
    below, above = (some < table.estimate - margin).sum(0), (some > table.estimate + margin).sum(0)
    fewer, more = np.minimum(below, above), np.maximum(below, above)
    if (outside := (fewer < 0.025 * more) & (more >= 20) & (table.standard_error > 0)).any():
        yield (
            f"The estimate lies at the edge of its own replicates or outside them{which(outside)}, "
            "as for a maximum, a count of distinct values or a quantile of tied data. The "
            "bootstrap is unreliable there."
        )


def about_omissions(counts: AnyArray, column_names: Sequence[str] | None) -> Iterator[str]:
    counts, names = np.ravel(counts), list(column_names or ())
    if np.ptp(counts):
        names = names if len(names) == len(counts) else [f"column {i}" for i in range(len(counts))]
        each = [f"{n:,} for {name}" for n, name in zip(counts, names, strict=True)]
        yield f"Rows with missing values omitted: {some_of(each, counts)}."
    elif counts.any():
        yield f"Rows with missing values omitted: {counts[0]:,}."
