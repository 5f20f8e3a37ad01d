"""Step 1 of a bootstrap: turn a call's arguments into a ``Sample``, which fixes its replicates.

``read_rows`` checks the data and drops the rows that are omitted. ``sample_of`` then adds the
design, for all those rows or for one group of ``by=``. A sample that holds all the groups at once
is a stack.

What is resampled is a unit: a row, or a cluster of rows. The design's scheme draws a weight for
each unit, by hashing a random state called the stream. A row's weight is its unit's, times any
fixed multiplier such as a sample weight. The design's ``observed`` holds the rows' weights in the
data itself.

A statistic that treats its columns apart has a metric in each, and each metric omits its own gaps,
or missing values. The statistic's numbers are kept in a flat row of entries. Data that is too large
to copy from an accelerator stays there, and ``run_where_it_lies`` then runs a function on it as one
compiled program.
"""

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
from jaxboot._core.inputs.options import UnfittableError, check_flag, check_positive, one_of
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
    present_entries,
    too_few_rows,
    with_gaps_filled,
)
from jaxboot._resampling.sample.sketch import sketch_groups
from jaxboot.random import Key, stream_of, substream
from jaxboot.stats import (
    ByMetric,
    Frame,
    Moment,
    OriginalArguments,
    Statistic,
    UserStatistic,
    as_statistic,
    broadcastable,
    by_metric,
    check_weighted,
    metric_shape,
    with_classes_coded,
)
from jaxboot.weights import Design, Scheme

# A result goes back to its data for BCa, by when the user may have reused the array. Larger data
# is not copied, and a change to it is detected instead.
_MAX_BYTES_COPIED = 2**25
# Under this many rows, ties and counts would save less time than their programs take to compile.
_LONG_CALL = 10_000


class Derived(NamedTuple):
    """What ``map``, or a paired contrast, has made of a sample's statistic.

    Intervals need it to turn each unit's influence on the statistic into its influence on the new
    quantity.
    """

    estimate: AnyArray
    slopes: tuple[Any, ...]  # the steps of the chain rule, from ``infer/slopes.py``
    range: tuple[AnyArray, AnyArray]
    function: Function | None  # from row to row, if JAX can trace it


class Ties(NamedTuple):
    """Clusters with equal sums, which a statistic of sums draws together."""

    units: AnyArray  # one for each set of tied clusters, and all the others
    scheme: Scheme  # of those


class Sample(Tree):
    """One sample with its statistic, its design and its stream: all that fixes its replicates.

    A result keeps its samples, since some intervals must go back to the data.
    """

    stream: AnyArray
    data: tuple[PyTree, ...]
    statistic: Statistic
    design: Design
    shared_strata: OptionalArray = None  # in a comparison, its strata's numbers among both groups'
    id_columns: Columns = static(default=())  # in which each copy of a cluster gets its own id
    rowwise: bool = True  # whether its weights must be those of ``jb.weights``
    link: int | None = static(default=None)  # equal in groups that share clusters and draws
    num_covariates: int = 0  # how many have been regressed out of its data
    limits: tuple[AnyArray, AnyArray] | None = None  # the data's range before that regression
    num_present: OptionalArray = None  # its units with a value, as (group, metric), if it hid gaps
    # Filled in once it has been drawn from.
    is_pooled: bool = False  # whether units that tie were drawn together
    ties: Ties | None = None  # if those are clusters, whose rows all stay in the data
    estimate: OptionalArray = None
    has_outlier: Flag = False  # whether a value is too far from the rest for float32
    dtype: Any = static(default=None)  # the float type in which its replicates were computed
    derived: Derived | None = None
    chosen: tuple[int, ...] | None = static(default=None)  # a stack's groups, in a comparison

    @property
    def num_rows(self) -> int:
        """The number of rows in its data, which is not that of its units if it has clusters."""
        return len(jax.tree.leaves(self.data)[0])

    @property
    def draws_ranks(self) -> bool:
        """Whether it is quantiles of one column, whose ranks can be drawn with no weights.

        If it is, each resample draws only where its quantiles lie in the sorted data, at a cost
        that does not grow with the rows, so pooling ties would gain nothing. Several columns cannot
        do this, since sharing their ranks would make them perfectly correlated.
        """
        scheme = self.design.scheme
        is_plain = scheme._switches.draws_ranks and self.design.rows_are_units
        is_quantile = bool(self.statistic._switches.quantile_levels)
        return is_plain and is_quantile and self.data[0].size == scheme.size

    def frame(self) -> Frame:
        """Return the centre and scale that the statistic takes out of the data, to keep digits.

        Resamples are computed on the data so standardised. A stack has a frame for each group,
        found from a sketch: a few typical and extreme rows of each, with the groups as further
        columns.
        """
        if self.design.is_stack:
            return self.statistic.frame(*sketch_groups(self.data, self.design))
        # A group that shares clusters may hold the other groups' rows, which have no weight.
        weights = self.design.scheme._frequencies if self.link is None else self.design.observed
        return self.statistic._frame_for(self.data, weights)

    @property
    def value(self) -> AnyArray:
        """The flat estimate that this sample adds to its result, after any ``map`` or contrast.

        An effect between two samples, and its derivatives, are evaluated at their values.
        """
        return self.of_chosen(self.estimate) if self.derived is None else self.derived.estimate

    def of_chosen(self, entries: AnyArray) -> AnyArray:
        """From a number for each entry of a stack, take those of its chosen groups.

        A contrast between groups, such as their difference, uses one stack twice: with the controls
        ``chosen``, and with the treatments. Each side needs only its own groups' estimates or
        influence, in the order of the pairs.
        """
        if self.chosen is None:
            return entries
        return entries.reshape(self.design.num_groups, -1)[np.array(self.chosen)].ravel()

    def plug_in(self) -> "Sample":
        """Return the sample with strata drawn as in the textbook, with no correction for bias.

        By default each resample first leaves out one observation of each stratum, which makes a
        mean's variance unbiased. A studentized interval and the stand-in for SciPy's bootstrap both
        need the plain draws.
        """
        return self._replace(
            design=self.design._replace(scheme=self.design.scheme._with_plug_in_variance())
        )

    def weighted_data(self) -> tuple[PyTree, ...]:
        """Return the data with each row of weight 0 replaced by the first row that has weight.

        Rows that do not count then show nothing of the data's range. A user's function, which sees
        the raw data, gets it unchanged.

        Intervals and the permutation test read the statistic's bounds from this, such as whether it
        is a proportion, which one padded row could otherwise hide.
        """
        all_have_weight = self.design.rows_are_units and self.design.scheme._frequencies is None
        if self.statistic._switches.sees_raw_data or all_have_weight:
            return self.data
        has_weight = self.design.observed > 0
        xp = namespace(has_weight)
        rows = xp.where(has_weight, np.arange(len(has_weight)), has_weight.argmax())
        return tuple(namespace(x, rows).asarray(x)[rows] for x in self.data)

    def informative_units(self) -> OptionalArray:
        """Tell which units bear on the statistic, as (unit, metric), or return None if all do.

        A unit does if one of its rows has both weight and exposure, such as a ratio's denominator.
        One column may stand for all metrics.

        Only these units count towards the sample size that intervals and reports use, and only they
        are reshuffled by a permutation test.
        """
        design = self.design
        exposure = self.statistic._exposure(*self.data)
        if exposure is None and design.multipliers is None:
            return None
        rows = np.ones((len(design.multipliers), 1)) if exposure is None else table_of([exposure])
        totals = namespace(rows, design).zeros((design.scheme.size, rows.shape[1]), np.float32)
        # Each row's flag is multiplied by its multiplier, and added to its unit's total.
        return design.add_to_units(totals, as_float(rows > 0), slice(None)) > 0

    def in_float64(self) -> "Sample":
        """Widen the data inside a device's program, as NumPy does. A user's function keeps it.

        Work on a large device array thus has the precision that it would have had on the host. A
        user's function must go on seeing the type in which its replicates were drawn.
        """
        if self.statistic._switches.sees_raw_data:
            return self
        return self._replace(data=tuple(x.astype(FLOAT64) for x in self.data), dtype=FLOAT64)

    def with_substream(self, number: int) -> "Sample":
        """Return the sample with an independent stream, which ``number`` selects.

        The two samples of a comparison come from one key, and must not share their weights. Nor may
        a run that continues an earlier one repeat its resamples.
        """
        return self._replace(stream=substream(self.stream, number))


class Rows(NamedTuple):
    """A call's data and options, less the rows that are omitted.

    The options are the strata, clusters and weights, with an entry for each row that is left. The
    ``Source`` holds what the result must know of the data, such as its column names and device.
    """

    name: str  # what messages call the data
    statistic: Any
    arguments: tuple[PyTree, ...]  # of the statistic
    options: DesignOptions
    source: Source
    kept: np.ndarray | None  # which of the given rows these are, unless they are all
    omits: bool  # whether nan_policy is "omit"
    has_gaps: bool  # whether the given rows had any missing value
    rowwise: bool = True

    @property
    def num_kept(self) -> int:
        """The number of rows that are left to resample, which must be at least 2."""
        return len(jax.tree.leaves(self.arguments)[0])

    @property
    def num_given(self) -> int:
        """The number of rows before any were omitted, for each of which ``by=`` needs a label."""
        return self.num_kept if self.kept is None else len(self.kept)

    def select(self, rows: np.ndarray) -> "Rows":
        """Keep the rows that a mask or their numbers select, and count none as omitted.

        The options lose the same rows as the data. This drops the rows with missing values, and
        cuts a group of ``by=`` out of the call's rows, whose omissions are counted once for the
        whole.
        """
        numbers = np.flatnonzero(rows) if rows.dtype == bool else rows
        arguments = run_where_it_lies(select_rows, self.arguments, numbers)
        source = self.source._replace(num_omitted=0)
        return self._replace(arguments=arguments, options=self.options.rows(rows), source=source)


def select_rows(arguments: PyTree, numbers: AnyArray) -> PyTree:
    """Take the rows with these numbers from each array of a pytree.

    It is a function of its own so that a device compiles it once, which a closure would not allow.
    """
    return jax.tree.map(itemgetter(numbers), arguments)


def is_rowwise(asked: bool, num_rows: int) -> bool:
    """Tell whether a call draws a weight for each row, with no shortcut such as pooling equal rows.

    It does if the user ``asked`` for that, or if it is too short for a shortcut to pay. The answer
    is kept as the sample's ``rowwise``, which is read when it is drawn from.
    """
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
    """Read a call's data as one sample. Return it, and what its result must know of the data.

    The stand-in for SciPy's bootstrap takes both steps at once in this way, as it has no groups.
    """
    stream = stream_of(key)
    rows = read_rows(data, statistic, options, nan_policy, name)
    return sample_of(stream, rows, bayesian)


def read_rows(
    data: Data, statistic: UserFunction, options: DesignOptions, nan_policy: str, name: str = "data"
) -> Rows:
    """Check a call's data, statistic and options, and drop the rows that are to be omitted.

    This is the part of reading a call that all its groups share. A Python function that is given
    data frames or text keeps them as they are, and only their row numbers are resampled. Any other
    data becomes numeric arrays. A total has its sample weights multiplied into the data.
    """
    chosen = as_statistic(statistic)
    omits = one_of("nan_policy", nan_policy, ("raise", "omit")) == "omit"
    # Rows are paired by position, so pandas indexes that would pair them otherwise are refused.
    check_row_order(named_parts(data, name) | options.columns)
    # A classifier's score gets its labels as numbers, and may name its entries by the classes.
    chosen, data, entry_names = with_classes_coded(chosen, data)
    arguments: tuple[PyTree, ...]
    if chosen._switches.on_host and holds_tables(data):
        held, size, keep = read_as_held(name, data, omits)
        # A result may go back to them, by when the user may have changed their own.
        held = jax.tree.map(lambda part: take_rows(part, np.arange(size)), held)
        # The statistic holds the tables, and what is resampled is the numbers of their rows.
        chosen = chosen._replace(originals=OriginalArguments(held))
        arguments = (np.arange(size),)
        num_omitted = 0 if keep is None else size - int(keep.sum())
        source = Source(column_names=None, home=None, dtype=FLOAT32, num_omitted=num_omitted)
    else:
        try:
            arguments, keep, source = read_data(
                name, data, omits, chosen.columnwise, options.weights
            )
        except TypeError as error:
            if isinstance(chosen, UserStatistic):
                error.add_note("For your function to get the data as it is, pass jb.on_host(it).")
            elif hasattr(chosen, "average"):
                error.add_note("For classes other than 0 and 1, bind average='macro' or None.")
            raise
    source = source._replace(column_names=entry_names or source.column_names)
    options = options.read(len(jax.tree.leaves(arguments)[0]))
    has_gaps = keep is not None
    if chosen._switches.is_total and options.sample_weights is not None:
        arguments = run_where_it_lies(_weighted, arguments, options.sample_weights)
        weights = options.sample_weights
        check_positive("sample_weights", weights[keep] if has_gaps else weights, or_zero=True)
        options = options._replace(sample_weights=None)
    if chosen._switches.is_total and has_gaps:
        # How many rows have a value is uncertain too, so those with none are still resampled.
        keep = None
        if metric_shape(arguments):  # each metric will count its own gaps
            source = source._replace(num_omitted=0)
    counts = options.frequencies
    if options.clusters is not None and counts is not None and not is_traced(counts):
        # A cluster with no observations is no cluster.
        keep = (counts != 0) & (True if keep is None else keep)
    rows = Rows(name, chosen, arguments, options, source, keep, omits, has_gaps)
    return rows if keep is None else rows.select(keep)._replace(source=source)


def _weighted(arguments: tuple[AnyArray, ...], weights: AnyArray) -> tuple[AnyArray, ...]:
    """Multiply the rows of a total by their sample weights. A negative weight gives NaN.

    A design would scale the weights to average 1, and a total needs them on their own scale.
    """
    weights = namespace(weights).where(weights >= 0, as_float(weights), np.nan)
    return jax.tree.map(lambda x: x * broadcastable(weights, x)[0], arguments)


def sample_of(
    stream: AnyArray, rows: Rows, bayesian: bool, is_one_group: bool = False
) -> tuple[Sample, Source]:
    """Give the rows their design. Return the sample, and what its result must know of the data.

    If ``is_one_group`` of several, the rows may lack a metric altogether, which is then NaN.
    """
    if rows.num_kept < 2:
        left = " left once those with missing values are omitted" if rows.has_gaps else ""
        raise UnfittableError(
            f"Resampling needs at least 2 rows, but {rows.name} has {rows.num_kept}{left}."
        )

    design = read_design(rows.arguments, bayesian, rows.options)
    # A function that takes no weights is refused if the design cannot hand it resampled rows.
    check_weighted(rows.statistic, reason_for_weights(bayesian, rows.options, design))
    id_columns, id_warnings = _id_columns_of(rows, design)
    if not is_prepared_on_device(rows.statistic, rows.arguments):
        if stays_on_device(rows.arguments):
            rows = rows._replace(arguments=jax.device_get(rows.arguments))
        rows.statistic.check(*rows.arguments)
    if rows.omits and rows.statistic.columnwise:
        rows = _with_gaps_weighed_out(rows, is_one_group)
    # A scheme warns, for instance, of strata that hold a single unit.
    warnings = design.scheme._warnings("row" if design.unit_of_row is None else "cluster")

    arguments = rows.arguments
    if rows.omits:  # the data has waited on the host until its gaps were dealt with
        leaves, structure = jax.tree.flatten(arguments)
        arguments = jax.tree.unflatten(structure, sent_over(leaves, rows.source.home))
    sample = Sample(
        brought_back(stream),
        jax.tree.map(_private, arguments),
        rows.statistic,
        design,
        id_columns=id_columns,
        rowwise=rows.rowwise,
    )
    source = rows.source._replace(warnings=warnings + id_warnings, strata=rows.options.strata)
    return sample, source


def _id_columns_of(rows: Rows, design: Design) -> tuple[Columns, tuple[str, ...]]:
    """Return the columns in which each copy of a cluster needs its own id, and any warnings.

    A function that groups its rows by id would otherwise merge two copies of one cluster. Only a
    function that is handed resampled rows, and no weights, ever sees such copies. The columns are
    found by trial calls, so none are found inside ``jit``.
    """
    sees_copies = design.unit_of_row is not None and not rows.statistic._switches.takes_weights
    if not (sees_copies and runs_now(rows.arguments, rows.statistic)):
        return (), ()
    with jax.enable_x64(True):
        return find_id_columns(
            rows.statistic, rows.arguments, np.asarray(design.unit_of_row), rows.options.clusters
        )


def _with_gaps_weighed_out(rows: Rows, is_one_group: bool) -> Rows:
    """Let each metric omit its own gaps from the rows that were kept, and count those gaps.

    The gaps are filled, and the statistic takes one more argument, which gives them no weight. That
    is what ``by_metric`` wraps it for. A metric with too few rows left raises, unless the rows are
    one group of several and some other metric has enough.
    """
    statistic, arguments, source = rows.statistic, rows.arguments, rows.source
    num_gaps = count_gaps(arguments) if rows.has_gaps else np.zeros(metric_shape(arguments), int)
    if num_gaps.any():
        weights = entry_weights(present_entries(arguments), rows.options)
        lacking = ~weights.any(0)
        if lacking.all() or (lacking.any() and not is_one_group):
            raise too_few_rows(rows.name, lacking, source.column_names)
        arguments = tuple(map(with_gaps_filled, arguments))
        if isinstance(statistic, Moment) and not statistic._runs_as_sums(*arguments):
            # Its table of terms would be too large, so each metric is evaluated on its own.
            arguments = tuple(namespace(arguments).broadcast_arrays(*broadcastable(*arguments)))
            statistic = ByMetric(statistic)
        else:
            statistic = by_metric(statistic)
        arguments = (*arguments, weights)
        source = source._replace(lacking=lacking)
    source = source._replace(num_omitted=source.num_omitted + (num_gaps if num_gaps.ndim else 0))
    return rows._replace(statistic=statistic, arguments=arguments, source=source)


def is_prepared_on_device(statistic: Statistic, data: tuple[PyTree, ...]) -> bool:
    """Tell whether the data stays on a device, and the statistic can take it there.

    It can if JAX can trace its checks and its preparation, such as centring and sorting, or if it
    is a user's function, which takes the data as it is. A subclass may do those steps in NumPy
    alone, and any statistic may refuse these shapes. If the answer is no, the caller brings the
    data to the host and checks it there.
    """
    if not stays_on_device(data):
        return False

    def prepare(data: tuple[PyTree, ...]) -> None:
        """Take the steps that come before any resample, to see whether JAX can trace them."""
        statistic.check(*data)
        statistic._prepare_in(FLOAT64, statistic._frame_for(data), *data)

    with jax.enable_x64(True):
        return statistic._switches.sees_raw_data or is_traceable(prepare, data)


def _private(array: AnyArray) -> AnyArray:
    """Copy a NumPy array, unless it is large, so that the user is free to change their own.

    A result keeps its sample, and may read the data again for an interval long after the call.
    """
    is_shared = isinstance(array, np.ndarray) and array.nbytes <= _MAX_BYTES_COPIED
    return np.array(array) if is_shared else array
