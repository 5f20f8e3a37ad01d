"""Step 1, the sample: from a call's arguments to all that fixes its replicates."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.placement import (
    brought_back,
    run_where_it_lies,
    sent_over,
    stays_on_device,
)
from jaxboot._core.functions.adapter import is_traceable
from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.alignment import check_row_order
from jaxboot._core.inputs.columns import take_rows
from jaxboot._core.inputs.options import UnfittableError, check_flag, check_positive, choice
from jaxboot._core.tree import Tree, static, table_of
from jaxboot._core.types import (
    FLOAT32,
    FLOAT64,
    AnyArray,
    Data,
    Flag,
    OptionalArray,
    PyTree,
    UserFunction,
    as_float,
    is_traced,
    namespace,
)
from jaxboot._resampling.sample.cluster_ids import Columns, find_id_columns
from jaxboot._resampling.sample.data import (
    Source,
    holds_tables,
    named_parts,
    read_as_held,
    read_data,
)
from jaxboot._resampling.sample.design import DesignOptions, read_design, reason_for_weights
from jaxboot._resampling.sample.missing import (
    count_gaps,
    entry_weights,
    filled,
    present_entries,
    too_few_rows,
)
from jaxboot._resampling.sample.sketch import sketch
from jaxboot.random import Key, stream_of, substream
from jaxboot.stats import (
    Frame,
    Originals,
    Statistic,
    UserStatistic,
    aligned,
    as_statistic,
    by_metric,
    check_weighted,
    metric_shape,
    with_classes_coded,
)
from jaxboot.weights import Design, Scheme

# A result goes back to its data for BCa, by when the user may have reused the array. Larger data
# is not copied, and a change to it is detected instead.
_MAX_BYTES_COPIED = 2**25
# Under this many rows, ties and counts would save less time than their kernels take to compile.
_LONG_CALL = 10_000


class Derived(NamedTuple):
    """What ``map``, or a paired contrast, has made of a sample's statistic."""

    estimate: AnyArray
    slopes: tuple[Any, ...]  # the steps of the chain rule, from ``infer/slopes.py``
    range: tuple[AnyArray, AnyArray]
    function: Function | None  # from row to row, if JAX can trace it


class Ties(NamedTuple):
    """Clusters with equal sums, which a moment statistic draws together."""

    units: AnyArray  # one for each set of tied clusters, and all the others
    scheme: Scheme  # of those


class Sample(Tree):
    stream: AnyArray
    data: tuple[PyTree, ...]
    statistic: Statistic
    design: Design
    shared_strata: OptionalArray = None  # in a comparison, its strata's numbers among both groups'
    id_columns: Columns = static(default=())  # in which each copy of a cluster gets its own id
    rowwise: bool = True  # whether its weights must be those of ``jb.weights``
    link: int | None = static(default=None)  # groups with the same one share their clusters' draws
    num_covariates: int = 0  # if its data is what a regression on so many leaves
    limits: tuple[AnyArray, AnyArray] | None = None  # then the range of the data before it
    # Filled in once it has been drawn from.
    is_pooled: bool = False  # whether units that tie were drawn together
    ties: Ties | None = None  # if those are clusters, whose rows all stay in the data
    estimate: OptionalArray = None
    has_outlier: Flag = False
    dtype: Any = static(default=None)
    derived: Derived | None = None
    chosen: tuple[int, ...] | None = static(default=None)  # a stack's groups, in a comparison

    @property
    def num_rows(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    @property
    def draws_ranks(self) -> bool:
        """Whether it is quantiles of one column, whose ranks can be drawn with no weights.

        Columns that shared their ranks would be perfectly correlated.
        """
        scheme = self.design.scheme
        is_plain = scheme._switches.draws_ranks and self.design.rows_are_units
        is_quantile = bool(self.statistic._switches.quantile_levels)
        return is_plain and is_quantile and self.data[0].size == scheme.size

    def frame(self) -> Frame:
        if self.design.is_stack:
            return self.statistic.frame(*sketch(self.data, self.design))
        # A linked group's data may hold the other groups' rows, which have no weight.
        weights = self.design.scheme._table if self.link is None else self.design.observed
        return self.statistic._frame_for(self.data, weights)

    @property
    def value(self) -> AnyArray:
        """Its part in the result."""
        return self.of_chosen(self.estimate) if self.derived is None else self.derived.estimate

    def of_chosen(self, entries: AnyArray) -> AnyArray:
        """From a number for each entry of a stack, take those of its chosen groups."""
        if self.chosen is None:
            return entries
        return entries.reshape(self.design.num_groups, -1)[np.array(self.chosen)].ravel()

    def plug_in(self) -> "Sample":
        """With its strata drawn as the textbook has it."""
        return self._replace(design=self.design._replace(scheme=self.design.scheme._plug_in()))

    def weighted_data(self) -> tuple[PyTree, ...]:
        """With each row of weight 0 replaced by another, so that it shows nothing of the range."""
        if self.statistic._switches.sees_raw_data or (
            self.design.rows_are_units and self.design.scheme._table is None
        ):
            return self.data
        weighs = self.design.observed > 0
        rows = namespace(weighs).where(weighs, np.arange(len(weighs)), weighs.argmax())
        return tuple(namespace(x, rows).asarray(x)[rows] for x in self.data)

    def informative_units(self) -> OptionalArray:
        """Which units bear on the statistic, in a column for each metric, unless all do."""
        design, exposure = self.design, self.statistic._exposure(*self.data)
        if exposure is None and design.multipliers is None:
            return None
        rows = np.ones((len(design.multipliers), 1)) if exposure is None else table_of([exposure])
        totals = namespace(rows, design).zeros((design.scheme.size, rows.shape[1]), np.float32)
        return design.add_to_units(totals, as_float(rows > 0), slice(None)) > 0

    def in_float64(self) -> "Sample":
        """Widen the data inside a device's program, as NumPy does. A user's function keeps it."""
        if self.statistic._switches.sees_raw_data:
            return self
        return self._replace(data=tuple(x.astype(FLOAT64) for x in self.data), dtype=FLOAT64)

    def with_substream(self, number: int) -> "Sample":
        return self._replace(stream=substream(self.stream, number))


class Rows(NamedTuple):
    """A call's data and options, less the rows that are omitted."""

    name: str
    statistic: Any
    arguments: tuple[PyTree, ...]
    options: DesignOptions
    source: Source
    kept: np.ndarray | None  # which of the given rows these are, unless they are all
    omits: bool
    has_gaps: bool
    rowwise: bool = True

    @property
    def num_kept(self) -> int:
        return len(jax.tree.leaves(self.arguments)[0])

    @property
    def num_given(self) -> int:
        return self.num_kept if self.kept is None else len(self.kept)

    def some(self, rows: np.ndarray) -> "Rows":
        numbers = np.flatnonzero(rows) if rows.dtype == bool else rows
        arguments = run_where_it_lies(some_rows, self.arguments, numbers)
        source = self.source._replace(num_omitted=0)
        return self._replace(arguments=arguments, options=self.options.rows(rows), source=source)


def some_rows(arguments: PyTree, numbers: AnyArray) -> PyTree:
    return jax.tree.map(itemgetter(numbers), arguments)


def is_rowwise(asked: bool, num_rows: int) -> bool:
    """Tell whether a call of this many rows in all draws a weight for each of them."""
    check_flag("rowwise", asked, "Pass True or False.")
    return bool(asked) or num_rows < _LONG_CALL


def read_sample(
    key: Key,
    data: Data,
    statistic: UserFunction,
    bayesian: bool,
    options: DesignOptions,
    nan_policy: str = "raise",
    name: str = "data",
) -> tuple[Sample, Source]:
    return sample_of(
        stream_of(key), read_rows(data, statistic, options, nan_policy, name), bayesian
    )


def read_rows(
    data: Data, statistic: UserFunction, options: DesignOptions, nan_policy: str, name: str = "data"
) -> Rows:
    chosen = as_statistic(statistic)
    omits = choice("nan_policy", nan_policy, ("raise", "omit")) == "omit"
    check_row_order(named_parts(data, name) | options.columns)
    chosen, data, entry_names = with_classes_coded(chosen, data)
    arguments: tuple[PyTree, ...]
    if chosen._switches.on_host and holds_tables(data):
        held, size, keep = read_as_held(name, data, omits)
        # A result may go back to them, by when the user may have changed their own.
        held = jax.tree.map(lambda part: take_rows(part, np.arange(size)), held)
        chosen, arguments = chosen._replace(originals=Originals(held)), (np.arange(size),)
        source = Source(None, None, FLOAT32, 0 if keep is None else size - int(keep.sum()))
    else:
        try:
            arguments, keep, source = read_data(
                name, data, omits, chosen.columnwise, options.weights
            )
        except TypeError as error:
            if isinstance(chosen, UserStatistic):
                error.add_note("For your function to get the data as it is, pass jb.on_host(it).")
            raise
    source = source._replace(column_names=entry_names or source.column_names)
    options, has_gaps = options.read(len(jax.tree.leaves(arguments)[0])), keep is not None
    if chosen._switches.is_total and options.sample_weights is not None:
        arguments = run_where_it_lies(_weighted, arguments, options.sample_weights)
        check_positive("sample_weights", options.sample_weights, or_zero=True)
        options = options._replace(sample_weights=None)
    counts = options.frequencies
    if options.clusters is not None and counts is not None and not is_traced(counts):
        # A cluster with no observations is no cluster.
        keep = (counts != 0) & (keep if has_gaps else True)
    rows = Rows(name, chosen, arguments, options, source, keep, omits, has_gaps)
    return rows if keep is None else rows.some(keep)._replace(source=source)


def _weighted(arguments: tuple[AnyArray, ...], weights: AnyArray) -> tuple[AnyArray, ...]:
    """Multiply the rows by their sample weights, whose scale a design would take away."""
    weights = namespace(weights).where(weights >= 0, as_float(weights), np.nan)
    return jax.tree.map(lambda x: x * aligned(weights, x)[0], arguments)


def sample_of(
    stream: AnyArray, rows: Rows, bayesian: bool, is_one_group: bool = False
) -> tuple[Sample, Source]:
    """One group of several may lack a metric altogether, which is then NaN in it."""
    name, chosen, arguments, options, source, _, omits, has_gaps, rowwise = rows
    if (size := len(jax.tree.leaves(arguments)[0])) < 2:
        left = " left once those with missing values are omitted" if has_gaps else ""
        raise UnfittableError(f"Resampling needs at least 2 rows, but {name} has {size}{left}.")

    design = read_design(arguments, bayesian, options)
    check_weighted(chosen, reason_for_weights(bayesian, options, design))
    id_columns: Columns = ()
    cautions: tuple[str, ...] = ()
    if (
        design.unit_of_row is not None
        and not chosen._switches.weighted
        and runs_now(arguments, chosen)
    ):
        with jax.enable_x64(True):
            id_columns, cautions = find_id_columns(
                chosen, arguments, np.asarray(design.unit_of_row), options.clusters
            )
    if not is_prepared_on_device(chosen, arguments):
        arguments = jax.device_get(arguments) if stays_on_device(arguments) else arguments
        chosen.check(*arguments)
    if omits and chosen.columnwise:
        gaps = count_gaps(arguments) if has_gaps else np.zeros(metric_shape(arguments), int)
        if gaps.any():
            weights = entry_weights(present_entries(arguments), options)
            lacking = ~weights.any(0)
            if lacking.all() or (lacking.any() and not is_one_group):
                raise too_few_rows(name, lacking, source.column_names)
            arguments, chosen = (*map(filled, arguments), weights), by_metric(chosen)
            source = source._replace(lacking=lacking)
        source = source._replace(num_omitted=source.num_omitted + (gaps if gaps.ndim else 0))
    warnings = design.scheme._warnings("row" if design.unit_of_row is None else "cluster")
    if omits:
        leaves, structure = jax.tree.flatten(arguments)
        arguments = jax.tree.unflatten(structure, sent_over(leaves, source.home))
    stream, arguments = brought_back(stream), jax.tree.map(_private, arguments)
    source = source._replace(warnings=warnings + cautions, strata=options.strata)
    return Sample(stream, arguments, chosen, design, id_columns=id_columns, rowwise=rowwise), source


def is_prepared_on_device(statistic: Statistic, data: tuple[PyTree, ...]) -> bool:
    """Tell whether the data stays on a device, and the statistic can take it there.

    A subclass may check or prepare its data in NumPy alone, and any may refuse these shapes.
    """
    if not stays_on_device(data):
        return False

    def prepare(data: tuple[PyTree, ...]) -> None:
        statistic.check(*data)
        statistic._prepare_in(FLOAT64, statistic._frame_for(data), *data)

    with jax.enable_x64(True):
        return statistic._switches.sees_raw_data or is_traceable(prepare, data)


def _private(array: AnyArray) -> AnyArray:
    is_shared = isinstance(array, np.ndarray) and array.nbytes <= _MAX_BYTES_COPIED
    return np.array(array) if is_shared else array
