"""Read the units of an experiment with their covariates, which were measured before it began.

A unit is what is resampled: a row, or with ``clusters=`` a cluster. A metric is one column of
outcomes, of which the mean or a ratio is wanted. Both become a ratio of two totals over the units,
which ``infer/adjustment.py`` then regresses on the covariates.

A cluster's covariates are their means over its rows, and are kept with the weight of those rows.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxboot._core.grouping import group_sums
from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.labels import Numbering, numbered
from jaxboot._core.inputs.options import check_positive, check_whole, one_of, require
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
from jaxboot._resampling.sample.missing import present_entries, too_few_rows
from jaxboot.stats import as_statistic, broadcastable, mean, metric_shape, ratio


class Units(NamedTuple):
    """An experiment's data, in tables with a row for each unit.

    A metric is the mean of its column of ``numerators`` over that of its ``denominators``.
    """

    numerators: AnyArray
    denominators: OptionalArray  # one column or one for each metric, unless all are 1
    covariates: AnyArray  # NaN where one is missing
    options: DesignOptions  # the units' strata, clusters, frequencies and sample weights
    shape: Shape  # of the metrics
    name: str  # of the statistic
    source: Source  # what the result must know of the user's data, such as its column names
    # The least and the greatest value of each metric, which totals and residuals no longer show.
    limits: tuple[AnyArray, AnyArray]
    is_present: OptionalArray  # (unit, metric), unless no value is missing
    # For clusters, the weight of the rows behind each covariate's mean. Rows have none.
    sizes: OptionalArray = None
    keep: OptionalArray = None  # which of the user's rows have any metric, unless all do

    @property
    def counts(self) -> AnyArray:
        """How many independent observations each unit stands for.

        The regression asks, to tell whether it has enough observations to fit its slopes.
        """
        if self.options.frequencies is None:
            return np.ones(len(self.numerators), np.float32)
        return as_float(self.options.frequencies)

    @property
    def weights(self) -> AnyArray:
        """How much each unit counts in the data itself: its frequency times its sample weight.

        The regression weights its units by these, and a cluster's totals are weighted sums of its
        rows.
        """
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
    """Check the arguments of a call with ``covariates=``, and return a unit for each row.

    Under ``nan_policy="omit"`` a row with no metric is dropped. One that lacks only some stays,
    with 0 for both their numerators and denominators. ``name`` is what messages call the data.
    """
    chosen = as_statistic(statistic)
    if chosen not in (mean, ratio):
        raise TypeError(f"covariates= adjusts a mean or a ratio, and not {chosen.name}.")
    omits = one_of("nan_policy", nan_policy, ("raise", "omit")) == "omit"
    parts = named_parts(covariates, "covariates")
    # Rows are paired by position, so pandas indexes that would pair them otherwise are refused.
    check_row_order(named_parts(data, name) | parts | options.columns)
    # ``keep`` is None unless some value is missing.
    arrays, keep, source = read_data(name, data, omits, columnwise=True, weights=options.weights)
    chosen.check(*arrays)
    if not is_traced(arrays):
        arrays = tuple(map(np.asarray, arrays))
    size = len(arrays[0])
    shape = metric_shape(arrays)
    options = options.read(size)
    for label, column in options.weights.items():
        check_positive(label, column, or_zero=True)
    table = _read_covariates(parts, size, omits, options)

    if keep is not None:
        source = source._replace(num_omitted=size - present_entries(arrays).sum(0))
        kept_rows = np.flatnonzero(keep)
        size = len(kept_rows)
        if size < 2:
            raise too_few_rows(name, np.ones(shape, bool), source.column_names)
        arrays = tuple(array[kept_rows] for array in arrays)
        table = table[kept_rows]
        options = options.rows(kept_rows)
    else:
        source = source._replace(num_omitted=np.zeros(shape, int) if omits and shape else 0)

    xp = namespace(arrays)
    # One column of denominators may serve many metrics.
    columns: list[Any] = [as_float(array) for array in broadcastable(*arrays)]
    is_present = None
    if keep is not None and not (present := present_entries(columns)).all():
        is_present = np.broadcast_to(present, (size, *shape)).reshape(size, -1)
        if len(columns) == 1:  # a mean is a ratio whose denominators are 1
            columns.append(1.0)
        columns = [np.where(present, column, 0) for column in columns]
    numerators = table_of([xp.broadcast_to(columns[0], (size, *shape))])
    denominators = None
    if len(columns) == 2:
        is_shared = columns[1].size == size  # one denominator serves all metrics
        divisors = columns[1] if is_shared else xp.broadcast_to(columns[1], (size, *shape))
        denominators = table_of([divisors])
    # ``range_of`` infers the limits from the values, such as 0 and 1 for a column of 0/1.
    tables: list[Any] = [numerators] if chosen == mean else [numerators, denominators]
    ends = chosen.range_of(*tables)
    low, high = (xp.broadcast_to(end, numerators.shape[1]).reshape(shape) for end in ends)
    return Units(
        numerators,
        denominators,
        table,
        options,
        shape,
        chosen.name,
        source,
        (low, high),
        is_present,
        keep=keep,
    )


def _read_covariates(
    parts: dict[str, Data], size: int, omits: bool, options: DesignOptions
) -> AnyArray:
    """Check the covariates, and join them into one table with the axes (row, covariate).

    A missing value is NaN, and so is all of a row of weight 0, which is padding and may hold
    anything. A trace cannot raise for bad values, so there they make the whole table infinite.

    ``parts`` holds the user's columns or tables, each under the name that a message gives it.
    """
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
    xp = namespace(table, options.weights)
    is_padding = np.zeros((size, 1), bool)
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
    """Turn units that are rows into units that are clusters. Return those, and the group of each.

    ``groups`` holds the number of each row's group of ``by=``. The rows of one cluster within one
    group and one stratum are a cell, and each cell with any weight becomes a unit. It has the
    weighted totals of its numerators and denominators, and the weighted means of its known
    covariates.

    The regression is fitted to these units, since it is clusters that are resampled.
    """
    options = units.options
    if options.clusters is None:
        return units, groups
    if is_traced(options.columns, groups):
        raise TypeError("With clusters=, covariates= needs by= and the design to be concrete.")
    weights = np.asarray(units.weights, float)[:, None]
    if options.frequencies is not None:
        check_whole("frequencies", options.frequencies, "For others, use sample_weights.")
    clusters = numbered("clusters", options.clusters)
    strata = None if options.strata is None else numbered("strata", options.strata).of_row
    cells = _split_by(clusters, groups)
    cells = _split_by(cells, strata)

    def totals(values: AnyArray) -> AnyArray:
        """Sum the rows' weighted values in each cell, from (row, column) to (cell, column)."""
        return group_sums(values * weights, cells.of_row, cells.count)

    xp = namespace(units.covariates)
    is_known = ~xp.isnan(units.covariates)
    sizes = totals(np.ones_like(weights))
    known_sizes = totals(is_known)
    with np.errstate(invalid="ignore"):
        covariates = totals(xp.where(is_known, units.covariates, 0)) / known_sizes
    denominators = sizes if units.denominators is None else totals(units.denominators)
    occupied = np.flatnonzero(sizes[:, 0])
    first_rows = cells.first_rows[occupied]
    # A cluster that spans groups is still drawn whole, and one that spans strata is still refused.
    options = options._replace(frequencies=None, sample_weights=None).rows(first_rows)
    # If no cluster was split, each unit is a whole cluster and needs no label.
    if cells.count == clusters.count:
        options = options._replace(clusters=None)
    of_cells = units._replace(
        numerators=totals(units.numerators)[occupied],
        denominators=denominators[occupied],
        covariates=covariates[occupied],
        is_present=None if units.is_present is None else totals(units.is_present)[occupied] > 0,
        sizes=known_sizes[occupied],
        options=options,
    )
    return of_cells, groups[first_rows]


def _split_by(cells: Numbering, labels: OptionalArray) -> Numbering:
    """Split the sets of rows in ``cells`` further, so that the rows of each share one label.

    A ``Numbering`` holds the number of each row's set, ``of_row``, and each set's first row.
    Clusters are split in this way into cells that lie in one group and one stratum.
    """
    if labels is None:
        return cells
    label_of_first_row = labels[cells.first_rows][cells.of_row]
    if not (labels != label_of_first_row).any():
        return cells
    # Each pair of a set and a label gets a distinct code, and the codes are numbered from 0.
    return numbered("clusters", cells.of_row * (1 + np.int64(labels.max())) + labels)
