"""The units of an experiment with their covariates, which were measured before it began.

Each metric becomes a ratio of two totals for each unit. A cluster's covariates are their means over
its rows, and count once however many rows it has, since the treatment may change that number.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.labels import numbered
from jaxboot._core.inputs.options import check_positive, check_whole, choice, require
from jaxboot._core.tree import table_of
from jaxboot._core.types import (
    AnyArray,
    Data,
    OptionalArray,
    Shape,
    UserFunction,
    as_float,
    is_traced,
    namespace,
)
from jaxboot._resampling.sample.data import Source, named_parts, read_data
from jaxboot._resampling.sample.design import DesignOptions
from jaxboot._resampling.sample.missing import present_entries
from jaxboot.stats import aligned, as_statistic, mean, metric_shape, ratio


class Units(NamedTuple):
    """Each array has a row for each unit. A metric is the ratio of its two columns' means."""

    numerators: AnyArray
    denominators: OptionalArray  # one column or one for each metric, unless all are 1
    covariates: AnyArray  # NaN where one is missing
    options: DesignOptions
    shape: Shape  # of the metrics
    name: str  # of the statistic
    source: Source

    @property
    def weights(self) -> AnyArray:
        """How much each unit counts in the data itself."""
        weights: AnyArray = np.ones(len(self.numerators), np.float32)
        for column in self.options.weights.values():
            weights = weights * as_float(column)
        return weights


def read_units(
    name: str,
    data: Data,
    statistic: UserFunction,
    covariates: Data,
    options: DesignOptions,
    nan_policy: str,
) -> Units:
    """Return a unit for each row. One that lacks a metric stays, with nothing to add to it."""
    chosen = as_statistic(statistic)
    if chosen not in (mean, ratio):
        raise TypeError(f"covariates= adjusts a mean or a ratio, and not {chosen.name}.")
    omits = choice("nan_policy", nan_policy, ("raise", "omit")) == "omit"
    parts = named_parts(covariates, "covariates")
    check_row_order(named_parts(data, name) | parts | options.columns)
    arrays, keep, source = read_data(name, data, omits, True, options.weights)
    chosen.check(*arrays)
    if not is_traced(arrays):
        arrays = tuple(map(np.asarray, arrays))
    size, shape = len(arrays[0]), metric_shape(arrays)
    options = options.read(size)
    for label, column in options.weights.items():
        check_positive(label, column, or_zero=True)

    xp, columns = namespace(arrays), [as_float(array) for array in aligned(*arrays)]
    num_omitted: Any = np.zeros(shape, int) if omits and shape else 0
    if keep is not None:
        present = present_entries(columns)
        columns = [xp.where(present, column, 0) for column in [*columns, 1.0][:2]]
        num_omitted = size - present.sum(0)
    numerators = table_of([xp.broadcast_to(columns[0], (size, *shape))])
    denominators = None
    if len(columns) == 2:
        is_shared = columns[1].size == size
        denominators = table_of(
            [columns[1] if is_shared else xp.broadcast_to(columns[1], (size, *shape))]
        )
    table = _read_covariates(parts, size, omits, options)
    source = source._replace(num_omitted=num_omitted)
    return Units(numerators, denominators, table, options, shape, chosen.name, source)


def _read_covariates(
    parts: dict[str, Data], size: int, omits: bool, options: DesignOptions
) -> AnyArray:
    columns = []
    for label, part in parts.items():
        if isinstance(part, str):
            raise TypeError(f"covariates takes values, such as frame[{part!r}], and not a name.")
        values = as_float(as_numbers(label, part))
        if values.ndim not in (1, 2) or len(values) != size or not values.size:
            raise ValueError(
                f"{label} needs a row for each of the {size:,} rows, not shape {values.shape}."
            )
        columns.append(values)
    table = table_of(columns)
    xp, is_padding = namespace(table, options.weights), np.zeros((size, 1), bool)
    for column in options.weights.values():
        is_padding = is_padding | (column == 0)[:, None]
    is_missing = xp.isnan(table) & ~is_padding
    is_valid = require((~xp.isinf(table) | is_padding).all(), "covariates has an infinite value.")
    is_valid &= require(
        omits | ~is_missing.any(),
        lambda: (
            f"covariates has missing values in {is_missing.any(1).sum():,} of {size:,} rows. Pass "
            "nan_policy='omit' to keep those rows, and adjust only the others."
        ),
    )
    return xp.where(is_valid, xp.where(is_padding, np.nan, table), np.inf)


def by_cluster(units: Units, groups: AnyArray) -> tuple[Units, AnyArray]:
    """Add up the rows of each cluster within each group. Return those units and their groups."""
    options = units.options
    if options.clusters is None:
        return units, groups
    if is_traced(options.columns, groups):
        raise TypeError("With clusters=, covariates= needs by= and the design to be concrete.")
    weights = np.asarray(units.weights, float)[:, None]
    if options.frequencies is not None:
        check_whole("frequencies", options.frequencies, "For others, use sample_weights.")
    cells = clusters = numbered("clusters", options.clusters)
    strata = None if options.strata is None else numbered("strata", options.strata).of_row
    for labels in groups, strata:
        if labels is not None and (labels != labels[cells.first_rows][cells.of_row]).any():
            cells = numbered("clusters", cells.of_row * (1 + np.int64(labels.max())) + labels)

    def totals(values: AnyArray) -> AnyArray:
        return group_sums(values * weights, cells.of_row, cells.count)

    xp = namespace(units.covariates)
    is_known, sizes = ~xp.isnan(units.covariates), totals(np.ones_like(weights))
    with np.errstate(invalid="ignore"):
        covariates = totals(xp.where(is_known, units.covariates, 0)) / totals(is_known)
    denominators = sizes if units.denominators is None else totals(units.denominators)
    real = np.flatnonzero(sizes[:, 0])
    firsts = cells.first_rows[real]
    # A cluster that spans groups is still drawn whole, and one that spans strata is still refused.
    options = options._replace(frequencies=None, sample_weights=None).rows(firsts)
    if cells.count == clusters.count:
        options = options._replace(clusters=None)
    arrays = (array[real] for array in (totals(units.numerators), denominators, covariates))
    return Units(*arrays, options, *units[4:]), groups[firsts]  # type: ignore[call-arg, arg-type]
