"""The public bootstrap calls: ``bootstrap``, ``bayesian_bootstrap`` and ``compare``.

Each reads its arguments into ``Rows``, which are the checked data and options. Of those it makes a
``Sample``, which is all that fixes the replicates. It then draws the replicates, and wraps them in
a ``Result``. On the way, a stream is the key in the form that the random hash takes, a ``Mode``
says where and in what precision the call runs, and a ``Source`` keeps the names, the warnings and
the device (``home``) that came with the data.

With ``covariates=``, what is resampled is a table that ``adjusted.py`` makes by regression, whose
column means give the adjusted statistic.
"""

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxboot import stats
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.columns import column_names
from jaxboot._core.inputs.options import check_flag, one_of, whole_number
from jaxboot._core.types import AnyArray, Data, UserFunction
from jaxboot._resampling import adjusted
from jaxboot._resampling.draw.each_group import draw_groups
from jaxboot._resampling.draw.engine import draw_replicates
from jaxboot._resampling.infer.effects import DESCRIPTIONS
from jaxboot._resampling.infer.pooling import shared_strata
from jaxboot._resampling.result.building import make_comparison, make_result
from jaxboot._resampling.result.result import Result
from jaxboot._resampling.sample.covariates import Units, read_units
from jaxboot._resampling.sample.data import Source, check_columns_agree, merge_sources, named_parts
from jaxboot._resampling.sample.design import DesignOptions, warnings_about_pair
from jaxboot._resampling.sample.groups import read_groups
from jaxboot._resampling.sample.sample import Rows, Sample, is_rowwise, read_rows, sample_of
from jaxboot._resampling.stream.shards import is_reduced_in_place, reduce_in_place
from jaxboot.random import Key, stream_of
from jaxboot.weights import Blocks, Scheme


@entry_point
def bootstrap(
    key: Key,
    data: Data,
    statistic: UserFunction = stats.mean,
    num_resamples: int = 10_000,
    *,
    by: Data = None,
    num_groups: int | None = None,
    covariates: Data = None,
    strata: Data = None,
    clusters: Data = None,
    frequencies: Data = None,
    sample_weights: Data = None,
    blocks: Blocks | int | str | None = None,
    scheme: Scheme | None = None,
    nan_policy: str = "raise",
    rowwise: bool = False,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Result:
    """The classical bootstrap (Efron, 1979): the statistic of rows drawn with replacement.

    Args:
        key: A JAX key or an integer seed.
        data: An array, or a tuple or dict of arrays that share axis 0, which is resampled.
            Further axes are separate metrics.
        statistic: One of ``jb.stats``, a weighted function ``f(*data, weights)``, or a plain
            function of the resampled rows. It may return any pytree. One that JAX cannot trace
            runs on the host, and scikit-learn's ``sample_weight`` counts as ``weights``.
        num_resamples: How many replicates to draw. More of them extend the same sequence.
        by: A label for each row, or a tuple of such columns. Each group is resampled on its own,
            and the result gains a leading axis of groups: sorted, or in the order of an ordered
            categorical.
        num_groups: With it, ``by`` holds whole numbers from 0 to ``num_groups - 1``, and may be
            traced.
        covariates: One or more columns that were measured before the groups of ``by`` were
            assigned. A mean or a ratio is adjusted for them by regression, with one slope for the
            groups of the first column of ``by``, fitted again in each resample.
        strata: A label for each row. Each stratum is resampled within itself.
        clusters: A label for each row. Whole clusters are resampled, within any strata.
        frequencies: How many observations each row stands for.
        sample_weights: Multiply the drawn weights. Their scale matters only to a total.
        blocks: For a time series: a block length, ``"auto"``, or a ``jb.weights.Blocks``.
        scheme: Your own way to draw the rows or clusters: a ``jb.weights.Scheme``.
        nan_policy: ``"raise"``, or ``"omit"`` to leave missing values out. A row is dropped
            from just the metrics that lack it, unless the statistic joins columns.
        rowwise: Draw a weight for each row even from 10,000 rows on, where ties are otherwise
            pooled. Separate calls with one key then share their resamples.
        dtype: float32 or float64, to override the precision that the kernel computes in.
        mesh: A ``jax.sharding.Mesh`` over whose devices the resamples are spread.

    Returns:
        The estimate and its replicates, from which follow intervals, p-values and a summary.

    >>> result = jb.bootstrap(0, [1.865, 3.053, 1.401, 0.569, 4.132])
    >>> result.replicates.shape
    (10000,)
    """
    options = DesignOptions(strata, clusters, frequencies, sample_weights, blocks, scheme)
    return _bootstrap(
        key,
        data,
        statistic,
        num_resamples,
        bayesian=False,
        by=by,
        num_groups=num_groups,
        covariates=covariates,
        options=options,
        nan_policy=nan_policy,
        rowwise=rowwise,
        dtype=dtype,
        mesh=mesh,
    )


@entry_point
def bayesian_bootstrap(
    key: Key,
    data: Data,
    statistic: UserFunction = stats.mean,
    num_resamples: int = 10_000,
    *,
    by: Data = None,
    num_groups: int | None = None,
    covariates: Data = None,
    strata: Data = None,
    clusters: Data = None,
    frequencies: Data = None,
    sample_weights: Data = None,
    scheme: Scheme | None = None,
    nan_policy: str = "raise",
    rowwise: bool = False,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Result:
    """The Bayesian bootstrap (Rubin, 1981): a statistic's posterior, under Dirichlet weights.

    It takes the arguments of ``bootstrap`` except ``blocks``. The statistic must accept weights.
    The ``Result`` gives credible intervals and posterior probabilities.

    >>> def mean_square(x, weights):
    ...     return jnp.average(x**2, weights=weights)
    >>> float(jb.bayesian_bootstrap(0, [1.0, 2.0, 2.0], mean_square).estimate)
    3.0
    """
    options = DesignOptions(strata, clusters, frequencies, sample_weights, None, scheme)
    return _bootstrap(
        key,
        data,
        statistic,
        num_resamples,
        bayesian=True,
        by=by,
        num_groups=num_groups,
        covariates=covariates,
        options=options,
        nan_policy=nan_policy,
        rowwise=rowwise,
        dtype=dtype,
        mesh=mesh,
    )


def _bootstrap(
    key: Key,
    data: Data,
    statistic: UserFunction,
    count: int,
    bayesian: bool,
    by: Data,
    num_groups: int | None,
    covariates: Data,
    options: DesignOptions,
    nan_policy: str,
    rowwise: bool,
    dtype: DTypeLike | None,
    mesh: Mesh | None,
) -> Result:
    """Run either bootstrap with ``count`` resamples, of one sample or of each group of ``by``.

    It is the shared body of the two public calls, whose arguments it takes. ``options`` gathers
    those that say how the rows are drawn, such as the strata and the clusters.
    """
    if by is None and num_groups is not None:
        raise TypeError("num_groups counts the groups of by=, which is not given.")
    if by is None and covariates is not None:
        raise TypeError(
            "covariates= adjusts groups against each other, so it needs by=. For two samples, use "
            "jb.compare."
        )
    if by is None and is_reduced_in_place(data, statistic, bayesian, options, nan_policy):
        # Rows that are sharded over devices are summed where they lie.
        return reduce_in_place(key, data, statistic, count, dtype, bayesian)

    stream = stream_of(key)
    other_columns = named_parts(data, "data") | options.columns  # which ``by`` must line up with
    if covariates is None:
        rows = read_rows(data, statistic, options, nan_policy)
        if by is not None:
            # The groups hold the names, and the labels give the number of each row's group.
            groups, labels = read_groups(by, num_groups, rows.num_given, other_columns)
    else:
        # The regression is fitted to the data once, and its table is resampled in the data's place.
        units = read_units("data", data, statistic, covariates, options, nan_policy)
        other_columns |= named_parts(covariates, "covariates")
        num_given = len(units.numerators if units.keep is None else units.keep)
        groups, labels = read_groups(by, num_groups, num_given, other_columns)
        fit, table, units, labels = adjusted.table_of_groups(units, groups, labels)
        rows = _rows_of_table(table, units)
    # A call draws a weight for each row if the user asks, or if it is too short to gain by pooling
    # ties.
    rows = rows._replace(rowwise=is_rowwise(rowwise, rows.num_kept))

    if by is None:
        sample, source = sample_of(stream, rows, bayesian)
        mode = Mode.of(sample, home=source.home, dtype=dtype, mesh=mesh)
        return make_result(draw_replicates(sample, count, mode), source, bayesian, stream)

    inputs = stream, rows.arguments, rows.options.columns, labels
    mode = Mode.of(inputs, home=rows.source.home, dtype=dtype, mesh=mesh)
    count = whole_number("num_resamples", count)
    draws, source, groups = draw_groups(stream, rows, groups, labels, bayesian, count, mode)
    if covariates is not None:
        # Turn the table's means in each resample into the adjusted statistic.
        draws = adjusted.draws_of_groups(fit, draws, groups, units.name)
        groups, source = adjusted.with_gaps_noted(fit, groups, source)
    return make_result(draws, source, bayesian, stream, groups)


def _rows_of_table(table: AnyArray, units: Units, name: str = "data") -> Rows:
    """Return the rows of a regression adjustment's table, with the names of the user's metrics.

    With ``covariates=``, the bootstrap draws the means of this table's columns in place of the
    user's statistic. The table has a row for each of the ``units``, which are the user's rows or
    clusters, and takes their strata and weights. ``name`` is what messages call it.
    """
    return read_rows(table, stats.mean, units.options, "raise", name)._replace(source=units.source)


@entry_point
def compare(
    key: Key,
    control: Data,
    treatment: Data,
    statistic: UserFunction = stats.mean,
    bayesian: bool = False,
    *,
    effect: str = "difference",
    num_resamples: int = 10_000,
    covariates: Data = None,
    strata: Data = None,
    clusters: Data = None,
    frequencies: Data = None,
    sample_weights: Data = None,
    scheme: Scheme | None = None,
    nan_policy: str = "raise",
    rowwise: bool = False,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
) -> Result:
    """The treatment's statistic less the control's, from two independent samples.

    Args:
        bayesian: Use the Bayesian bootstrap, and get a posterior of the effect.
        effect: ``"difference"``; ``"ratio"`` for treatment over control; or ``"lift"`` for the
            difference over the control's absolute value.
        strata: A pair ``(control's, treatment's)``, of which either may be None. So are
            ``clusters``, ``frequencies`` and ``sample_weights``. The rest is as in ``bootstrap``.
        covariates: A pair too, of which neither may be None.

    Returns:
        A ``Result`` for the effect. For several treatments, see ``by=`` and ``Result.against``.

    >>> clicks = jb.compare(0, [0, 1], [0, 1], frequencies=([9000, 1000], [8800, 1200]))
    >>> print(f"{clicks.estimate:.2f} +- {clicks.standard_error:.3f}", clicks.p_value() < 0.001)
    0.02 +- 0.004 True
    """
    effect = one_of("effect", effect, DESCRIPTIONS)
    check_flag("bayesian", bayesian, "Pass num_resamples by name.")
    # ``columns`` holds, by name, those of the four options that were given.
    pairs = DesignOptions(strata, clusters, frequencies, sample_weights).columns
    for name, pair in (pairs | {"covariates": covariates}).items():
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{name} must be a pair: (the control's, the treatment's).")
    stream = stream_of(key)

    # Each of these holds the control's at index 0, and the treatment's at index 1.
    names = "control", "treatment"
    data = control, treatment
    options = []
    for i in (0, 1):
        own_columns = {name: pair[i] for name, pair in pairs.items()}
        options.append(DesignOptions(**own_columns, scheme=scheme))
    if covariates is None:
        rows = [read_rows(data[i], statistic, options[i], nan_policy, names[i]) for i in (0, 1)]
    else:
        check_columns_agree("The covariates", *(column_names(x) or () for x in covariates))
        units = [
            read_units(names[i], data[i], statistic, covariates[i], options[i], nan_policy)
            for i in (0, 1)
        ]
        fit, tables, units = adjusted.tables_of_pair(*units)
        rows = [_rows_of_table(tables[i], units[i], names[i]) for i in (0, 1)]

    samples, source = _independent_samples(stream, rows, bayesian, rowwise)
    # The two are resampled independently, so clusters that lie in both earn a warning.
    source = source._replace(warnings=source.warnings + warnings_about_pair(clusters))
    mode = Mode.of(samples, home=source.home, dtype=dtype, mesh=mesh)
    first, second = (draw_replicates(sample, num_resamples, mode) for sample in samples)
    if covariates is not None:
        first, second = adjusted.draws_of_pair(fit, [first, second], units[0].name)
    return make_comparison(effect, first, second, source, bayesian, samples[0].stream)


def _independent_samples(
    stream: AnyArray, rows: list[Rows], bayesian: bool, rowwise: bool
) -> tuple[list[Sample], Source]:
    """Return the control's and the treatment's samples, and one source that describes both.

    ``compare`` draws the replicates of each, and ``with_substream`` gives each random numbers of
    its own. Their strata are numbered together, since a permutation test exchanges rows or clusters
    within the strata that they share.
    """
    samples = []
    sources = []
    for i, own_rows in enumerate(rows):
        sample, source = sample_of(stream, own_rows, bayesian)
        samples.append(sample.with_substream(i))
        sources.append(source)
    # For each sample, this gives the joint number of each of its own strata, or None.
    strata_numbers = shared_strata(sources[0].strata, sources[1].strata)
    rowwise = is_rowwise(rowwise, sum(sample.num_rows for sample in samples))
    samples = [
        sample._replace(shared_strata=numbers, rowwise=rowwise)
        for sample, numbers in zip(samples, strata_numbers, strict=True)
    ]
    return samples, merge_sources(*sources)
