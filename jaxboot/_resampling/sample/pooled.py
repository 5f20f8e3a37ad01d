"""Replace a sample's tied units by a short table with frequencies, which is faster to resample.

A unit is what is resampled: a row, or a cluster. Rows tie if they are equal, and clusters if their
sums are. Resampling the table by its frequencies has the same law as resampling the units. Only a
long call tries this: one with enough rows to repay the compilation.

A sample's design holds the scheme, which draws the units' weights, and any multipliers, which are
fixed factors on the rows' weights. Pooling replaces the scheme by one over the ``units`` of a
``Pooling``, whose ``counts`` become their frequencies.

Some statistics of ranks have a faster kernel, or compiled program, than the general one. It sweeps
through the sorted rows, and takes no frequencies. For those a table must be much shorter to pay,
and a long table of small frequencies is better expanded into rows.
"""

from contextlib import suppress

import jax
import numpy as np

from jaxboot._core.execution.placement import run_where_it_lies, stays_on_device
from jaxboot._core.tree import flatten
from jaxboot._core.types import FLOAT64, AnyArray, PyTree, is_traced
from jaxboot._resampling.draw.replicators import MAX_EXACT_EVALUATIONS
from jaxboot._resampling.sample.sample import Sample, Ties, select_rows
from jaxboot._resampling.sample.terms import tabulate_terms
from jaxboot._resampling.sample.ties import Pooling, find_ties
from jaxboot.random import substream
from jaxboot.weights import Dirichlet, Multinomial, Scheme, Segments, scheme_for, segments_for

_TIES_BRANCH = 3  # of the key's substreams
# With fewer units, finding the ties takes longer than drawing them all.
_LEAST_UNITS = 1000
_TRIALS = 3  # how many random weightings test that a user's statistic ignores pooling
_TRIAL_TOLERANCE = 1e-9  # the relative difference that such a test puts down to rounding
_LEAST_GAIN = 2  # pooling must divide the work by this much
_SWEEP_GAIN = 8  # how many swept rows cost as much as one row of a table in the general kernel


def pool_ties(sample: Sample) -> Sample:
    """Return an eager call's sample with its ties pooled, where that pays, and else as it is.

    A long call tries this before it draws. Clusters are pooled only if the statistic is a function
    of sums. Rows are pooled only if it takes weights, and is no quantile whose ranks can be drawn
    directly. A linked group, which shares its clusters' draws with another, is left alone. So is
    any scheme but those of the classical and the Bayesian bootstrap, such as one of blocks.
    """
    statistic, design = sample.statistic, sample.design
    is_built_in = isinstance(design.scheme, Segments | Multinomial | Dirichlet)
    if design.scheme.size < _LEAST_UNITS or sample.link is not None or not is_built_in:
        return sample
    if design.unit_of_row is not None:
        return _pool_clusters(sample) if statistic._runs_as_sums(*sample.data) else sample
    if not statistic._switches.takes_weights or sample.draws_ranks:
        return sample
    return _pool_rows(sample)


def _find(tables: list[AnyArray], scheme: Scheme, gain: int = _LEAST_GAIN) -> Pooling | None:
    """Find the units that agree in ``tables`` and in their stratum, if pooling them pays.

    ``tables`` are arrays with a row for each unit, and to pay is to divide the work by ``gain``.
    Units of two strata never tie, since each stratum is resampled apart.
    """
    strata, num_strata = scheme._stratification()
    if num_strata > 1:
        tables = [strata, *tables]
    return find_ties(tables, scheme._frequencies, gain)


def _scheme_of(scheme: Scheme, units: np.ndarray, frequencies: np.ndarray | None) -> Scheme:
    """Return a scheme like this one for only these ``units``, which have these frequencies.

    It draws the weights of a pooled or an expanded table. It is Bayesian if this one's weights are
    continuous. It keeps the strata, their correction for bias, and how they nest in the groups of
    ``by=``.
    """
    strata, num_strata = scheme._stratification()
    if frequencies is None and num_strata == 1 and not scheme._has_unbiased_variance:
        return scheme_for(len(units), scheme._switches.has_continuous_weights, None, None)
    return segments_for(
        len(units),
        scheme._switches.has_continuous_weights,
        strata[units],
        frequencies,
        scheme._has_unbiased_variance,
        scheme._nesting,
        num_strata=num_strata,
    )


def _with_own_stream(sample: Sample, pooling: Pooling) -> Sample:
    """Give each way to pool its own draws.

    Two columns of one table, in two calls with one key, would otherwise get like counts for unlike
    rows, and the difference of their replicates would vary too little. The stream, the state from
    which the weights are hashed, branches on the fingerprint, which is a hash of which units were
    put together.
    """
    stream = substream(sample.stream, pooling.fingerprint, _TIES_BRANCH)
    return sample._replace(stream=stream, is_pooled=True)


def _pool_rows(sample: Sample) -> Sample:
    """Return the sample with one row for each set of equal rows, or as it is if that won't do."""
    statistic, design = sample.statistic, sample.design
    tables = jax.tree.leaves((sample.data, design.multipliers))
    gain = _SWEEP_GAIN if statistic._switches.sweeps_sorted_rows else _LEAST_GAIN
    pooling = _find(tables, design.scheme, gain)
    if pooling is None:
        return sample
    # An interval needs each row's influence. Unless that follows from sums or from a formula of the
    # statistic's own, it takes a jackknife. That of plain rows is capped at MAX_EXACT_EVALUATIONS
    # passes, but a table takes a pass for each of its rows, which may cost more than pooling saves.
    is_jackknifed = not (statistic._runs_as_sums(*sample.data) or statistic._has_influence)
    if is_jackknifed and len(pooling.units) ** 2 > MAX_EXACT_EVALUATIONS * design.scheme.size:
        return sample
    pooled = _with_rows(sample, pooling.units, pooling.counts)
    # Data on a device has not had its values checked, and the short table is now on the host.
    if stays_on_device(sample.data) and not stays_on_device(pooled.data):
        statistic.check(*pooled.data)
    # A built-in declares that pooling changes nothing. Any other statistic is tried on both forms.
    if not (statistic._switches.pools_ties or _ignores_pooling(sample, pooled)):
        return sample
    return _with_own_stream(pooled, pooling)


def _with_rows(sample: Sample, rows: np.ndarray, frequencies: np.ndarray | None) -> Sample:
    """Return the sample made of these rows, each with its frequency or else counted once.

    Pooling passes fewer rows, with frequencies. Expanding a table passes repeated rows, with none.
    """
    design = sample.design
    data, multipliers = run_where_it_lies(select_rows, (sample.data, design.multipliers), rows)
    scheme = _scheme_of(design.scheme, rows, frequencies)
    return sample._replace(
        data=data, design=design._replace(scheme=scheme, multipliers=multipliers)
    )


def _pool_clusters(sample: Sample) -> Sample:
    """Note in the sample's ``ties`` which clusters have equal sums. All its rows stay in place.

    The statistic sees a cluster only through its sums, so the kernel can then draw one total weight
    for each set of tied clusters.
    """
    scheme = sample.design.scheme
    pooling = _find([run_where_it_lies(_sums_of_units, sample)], scheme)
    if pooling is None:
        return sample
    ties = Ties(pooling.units, _scheme_of(scheme, pooling.units, pooling.counts))
    return _with_own_stream(sample, pooling)._replace(ties=ties)


def _sums_of_units(sample: Sample) -> AnyArray:
    """Return each cluster's sums of what the statistic adds up, as (cluster, term) in float64.

    Clusters tie if their rows of this table are equal. A term is one thing that is added up, such
    as x squared, and the frame is the centre and scale that are first taken out of the data.
    """
    sample = sample.in_float64() if is_traced(sample.data) else sample
    return tabulate_terms(sample, sample.frame(), sample.design.scheme.size, FLOAT64)[0]


def _ignores_pooling(sample: Sample, pooled: Sample) -> bool:
    """Test whether a user's statistic is the same on the pooled table as on the rows behind it.

    It is not if it uses the number or the order of the rows, an array beside them, or a power of
    the weights. The first trial compares the data with the table. Each further one gives random
    weights to two copies of each row of the table, and compares that with their sum on one copy. A
    statistic that fails this test is resampled from its rows, unpooled.
    """
    rng = np.random.default_rng(0)
    design = pooled.design
    is_smooth = design.scheme._switches.has_continuous_weights
    # Each trial holds unpooled rows, their weights, and the matching weights of the table's rows.
    trials = [(sample.data, sample.design.observed, design.observed)]
    # Repeating the table's rows shows what the statistic makes of uneven weights in a tie.
    rows = np.arange(design.scheme.size).repeat(2)
    repeated = run_where_it_lies(select_rows, pooled.data, rows)
    for _ in range(_TRIALS):
        # Each copy has half its row's frequency on average, as a Bayesian or a classical weight.
        means = design.scheme._observed_counts[rows] / 2
        halves = rng.gamma(means) if is_smooth else rng.poisson(means)
        halves = halves if design.multipliers is None else halves * design.multipliers[rows]
        trials.append((repeated, halves, halves.reshape(-1, 2).sum(1)))

    def value(data: PyTree, weights: AnyArray) -> np.ndarray:
        """Return the statistic of these rows and weights, as a flat vector."""
        return np.asarray(flatten(sample.statistic._called_directly(data, weights), FLOAT64))

    # A function that fails here is left to the rows, where any fault of its own will show.
    with suppress(Exception), jax.enable_x64(True), np.errstate(all="ignore"):
        of_rows = np.array([value(data, weights) for data, weights, _ in trials])
        of_table = np.array([value(pooled.data, sums) for _, _, sums in trials])
        # An entry that never moved may yet differ under weights that would move it.
        has_moved = (of_rows != of_rows[0]).any(0).all()
        agree = np.allclose(of_rows, of_table, rtol=_TRIAL_TOLERANCE, atol=0, equal_nan=True)
        return bool(has_moved and agree)
    return False


def row_by_row(sample: Sample) -> Sample:
    """Return the sample with each row repeated as often as its frequency says, if it has any.

    The sweep needs this form, and a permutation test undoes a pooling with it where rows are
    cheaper to split.
    """
    scheme = sample.design.scheme
    if scheme._frequencies is None:
        return sample
    return _with_rows(sample, np.arange(scheme.size).repeat(scheme._frequencies), None)


def expanded_for_sweep(sample: Sample) -> Sample:
    """Expand a long table of small frequencies into repeated rows, if the sweep is then faster.

    It is if the frequencies average under ``_SWEEP_GAIN``. A long call tries this before it draws,
    if it has pooled no ties. Any other sample comes back as it is.
    """
    scheme = sample.design.scheme
    if (
        not sample.statistic._switches.sweeps_sorted_rows
        or scheme._frequencies is None
        or is_traced(scheme)
    ):
        return sample
    is_sparse = (
        scheme.size >= _LEAST_UNITS and scheme._frequencies.sum() < _SWEEP_GAIN * scheme.size
    )
    return row_by_row(sample) if is_sparse else sample
