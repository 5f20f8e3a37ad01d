"""The permutation test of the studentized difference between two samples.

This serves ``Result.p_value(method="permutation")``. The two samples are pooled (``pooling.py``),
and split at random into groups of the original sizes. Each split gives the difference of the two
statistics over its standard error. Studentizing keeps the test valid in large samples when the
groups differ in spread.

A unit is what changes sides: a row, a cluster, or a row with a frequency, whose observations may be
divided. A split says how many of each unit's observations are treated. An entry is one number of
the flattened statistic, and a metric is one column of the data. A ``Sample`` is the data and the
statistic that a result keeps, and its design's scheme holds the units' counts and strata.

``replicator_values`` gets a row for each split by calling a ``Replicator``'s ``replicates`` in a
compiled kernel, on one tile, or batch of splits, after another. It shares out the work by the hooks
``cost``, ``memory``, ``tile_size`` and ``tile_for``. A cost of 1 is the work of drawing one weight
and adding it into a mean.

``run_where_data_lies`` and ``run_where_it_lies`` call a function plainly, or as one compiled
program if its arrays are large and lie on a device.
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.capacity import padded, tight_capacity
from jaxboot._core.execution.hardware import Hardware, stored
from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.execution.tiles import add_up, long_product
from jaxboot._core.tree import table_of
from jaxboot._core.types import FLOAT64, AnyArray, Numbers, OptionalArray, is_traced, namespace
from jaxboot._resampling.draw.adapting import adapt_statistic
from jaxboot._resampling.draw.engine import run_where_data_lies
from jaxboot._resampling.draw.plan import make_plan
from jaxboot._resampling.draw.replicators import TILE, Replicator
from jaxboot._resampling.infer.distributions import student_tail
from jaxboot._resampling.infer.influence import plan_again, replicator_values, traced_again
from jaxboot._resampling.infer.pooling import Pooled, check_poolable, pool
from jaxboot._resampling.infer.studentized import WithErrors, studentizer
from jaxboot._resampling.sample.pooled import row_by_row
from jaxboot._resampling.sample.sample import Sample
from jaxboot.random import Noise
from jaxboot.stats import Mean
from jaxboot.weights import Splits, splits_for

# With no standard error at all, as for a median of ties, splits are ranked by the raw difference.
_LEAST_ERROR = 1e-10
_RUN = 16  # the units whose terms are added in one unrolled step
_COST_OF_A_TABLES_UNIT = 128  # in rows, since a split takes several binomial draws of each


class _Permuted(Replicator):
    """Replicate ``r`` is the studentized difference of split ``r``, but 0 is the observed split."""

    splits: Splits  # draws the random splits, which keep the number treated in each stratum
    observed: AnyArray  # how many of each unit's observations were treated
    counts: AnyArray  # and how many there are
    least_error: Numbers  # is added to each standard error, so that no t divides by 0

    def replicates(self, noise: Noise, hardware: Hardware) -> Array:
        """Draw a tile of splits, and return the t of each, with axes (split, entry)."""
        # ``noise.lanes`` numbers the tile's splits, and number 0 is replaced by the observed one.
        # The same arithmetic then gives its t, and that of any split that ties with it.
        treated = jnp.where(noise.lanes == 0, self.observed[:, None], self.splits.treated(noise))
        (control, control_error), (treatment, treatment_error) = self.arms(treated)
        error = jnp.hypot(control_error, treatment_error)
        return (treatment - control) / (error + self.least_error)

    def arms(self, treated: Array) -> list[tuple[Array, Array]]:
        """Return the control's statistic and its standard error, and then the treatment's.

        Each subclass defines this, and ``replicates`` makes the t from it. ``treated`` has axes
        (unit, split), and each result has axes (split, entry).
        """
        raise NotImplementedError


class _PermutedMeans(_Permuted):
    """Welch's t of means. Only the treated group is summed, and the control has the rest."""

    terms: AnyArray  # a row for each unit: its value of each metric, and then their squares
    one_core = True  # a call keeps to one core, so that several can run side by side

    @property
    def cost(self) -> int:
        """The work of one split: to choose each unit's side, and to add up its terms."""
        return len(self.terms) * (2 + self.terms.shape[1] // 16)

    def tile_size(self, hardware: Hardware) -> int:
        """Return how many splits to compute at once, which is fewer the more units there are."""
        # Units are chosen one after another, so only the splits fill a vector. So a tile has twice
        # the usual ``TILE`` if that takes at most 2**24 weights. It has more if that is within four
        # times ``stored_tile``, the number of weights that suit the cache.
        size = len(self.terms)
        return max(min(2 * TILE, 2**24 // size), 4 * hardware.stored_tile // size, 1)

    def tile_for(self, count: int, hardware: Hardware) -> int:
        """Return an eager CPU run's tile, which ignores ``count`` so that all share a kernel."""
        return min(self.tile_size(hardware), 2 * TILE)

    def arms(self, treated: Array) -> list[tuple[Array, Array]]:
        """Return each group's means and their unbiased errors, from the sums of its terms."""
        # This is a matrix product that stays accurate in float32 over any number of units.
        pool_sums = long_product(self.counts[None], self.terms)
        treated_sums = self._sums(treated)

        def mean_and_error(sums: Array, counts: AnyArray) -> tuple[Array, Array]:
            size = counts.sum().astype(sums.dtype)
            mean, mean_square = jnp.split(sums / size, 2, axis=1)
            variance = mean_square - mean * mean
            # A variance within the rounding of the pool's sum of squares counts as 0.
            pool_squares = pool_sums[:, mean.shape[1] :]
            rounding = 64 * jnp.finfo(sums.dtype).eps * pool_squares / size
            return mean, jnp.sqrt(jnp.where(variance > rounding, variance, 0) / (size - 1))

        return [
            mean_and_error(pool_sums - treated_sums, self.counts - self.observed),
            mean_and_error(treated_sums, self.observed),
        ]

    def _sums(self, treated: Array) -> Array:
        """Add up the terms of the treated observations, giving axes (split, term).

        ``treated`` has axes (unit, split). The means and variances of both groups follow from these
        sums.
        """
        if self.terms.shape[1] > 2 or len(self.terms) % _RUN:
            return long_product(treated.T, self.terms)
        # For one metric, adding runs of rows as they are unpacked spares storing their weights.
        weights = treated.reshape(-1, _RUN, treated.shape[1]).astype(self.terms.dtype)
        columns = self.terms.T.reshape(2, -1, _RUN, 1)

        def sums_of_runs(column: AnyArray) -> Array:
            return add_up(weights[:, i] * column[:, i] for i in range(_RUN))

        # ``stored`` makes XLA write these to memory, since a CPU would not vectorise them inside
        # the sum.
        runs = stored(lambda: [sums_of_runs(column) for column in columns])
        return jnp.stack([run.sum(0) for run in runs], 1)


class _PermutedStatistic(_Permuted):
    """Any statistic, with the standard errors that a studentized interval would use."""

    inner: WithErrors  # evaluates the statistic and its standard error on one group
    shuffle: OptionalArray  # an order of the units, for a function that takes rows
    num_treated: int  # how many units the treatment has, which fixes the shapes for such a function

    @property
    def cost(self) -> int:
        """The work of one split, which evaluates the statistic and its error on two groups."""
        return 2 * self.inner.cost

    @property
    def memory(self) -> int:  # type: ignore[override]
        """The number of values that one split holds, for its two groups."""
        return 2 * self.inner.memory

    def tile_size(self, hardware: Hardware) -> int:
        """Return how many splits to compute at once: four studentized tiles, if memory allows."""
        most_in_memory = self.inner.most_at_once(hardware) // 2  # a split has two groups
        return max(min(4 * self.inner.tile_size(hardware), most_in_memory), 1)

    def arms(self, treated: Array) -> list[tuple[Array, Array]]:
        """Evaluate the statistic and its error on the control and the treatment of each split."""

        def of_split(treated: Array) -> list[tuple[Array, Array]]:
            groups: tuple[Array, ...] = jnp.asarray(self.counts) - treated, treated
            if self.shuffle is not None:
                # Such a function takes lists of units for weights. They are shuffled, since its
                # jackknife leaves out runs of them.
                sizes = len(treated) - self.num_treated, self.num_treated
                groups = tuple(
                    self.shuffle[jnp.flatnonzero(group[self.shuffle], size=size)]
                    for group, size in zip(groups, sizes, strict=True)
                )
            return [
                # The innermost replicator's ``of`` gives the flat statistic of one group.
                (self.inner.inner.of(group), self.inner.unbiased_error(group))
                for group in groups
            ]

        return jax.vmap(of_split, in_axes=1)(treated)


def _replicator(pooled: Pooled, mode: Mode, count: int, spread: AnyArray) -> Replicator:
    """Return what computes the t of ``count`` splits, from sums alone if it is of plain means.

    ``spread`` is about the effect's standard error, for each entry. ``mode`` gives the float type,
    and says whether the call is eager or traced.
    """
    design = pooled.sample.design
    is_mean = type(pooled.sample.statistic) is Mean
    # The sums serve if there are no clusters or sample weights, and there is one stratum.
    if is_mean and design.rows_are_units and design.scheme._stratification()[1] == 1:
        return _replicator_of_means(pooled, mode, count)
    return _replicator_of_statistic(pooled, mode, count, spread)


def _replicator_of_means(pooled: Pooled, mode: Mode, count: int) -> _PermutedMeans:
    """Prepare Welch's t, for unweighted rows in a single stratum.

    This is the fast path of the commonest test, since a split then needs only sums of the values
    and of their squares.
    """
    sample = pooled.sample
    scheme = sample.design.scheme
    statistic = cast(Mean, sample.statistic)
    values = sample.data[0].astype(mode.dtype) if mode.eager else sample.data[0]
    # The values are centred and scaled, which spares the digits of their squares and leaves t as it
    # is. The frame holds that centre and scale.
    frame = statistic._frame_for([values], scheme._frequencies)
    (standardized,) = statistic._terms_of(frame, values)
    terms = table_of([standardized, standardized * standardized]).astype(mode.dtype)
    if mode.eager:  # padding lets samples of similar sizes share one compiled program
        scheme = scheme._padded(tight_capacity(scheme.size, count), mode.hardware)
    treated = padded(pooled.treated, scheme.size)
    terms = padded(terms, scheme.size, 0)
    return _PermutedMeans(
        splits_for(scheme, treated), treated, scheme._observed_counts, _LEAST_ERROR, terms
    )


def _replicator_of_statistic(
    pooled: Pooled, mode: Mode, count: int, spread: AnyArray
) -> _PermutedStatistic:
    """Prepare the t of any statistic, which is evaluated on both groups of each split.

    This is the general path, for all but unweighted means in one stratum. ``spread`` sets the scale
    of the tiny error that keeps a t from dividing by 0.
    """
    takes_weights = pooled.sample.statistic._switches.takes_weights
    # A user's function is traced for the pooled data. The plan prepares that data, and works in
    # units of ``plan.scale``.
    sample, _ = adapt_statistic(pooled.sample, mode, may_use_host=False)
    plan = make_plan(sample, mode, count, shortcuts=())
    # This evaluates one group, from its units' weights or else from a list of its units.
    with_errors = studentizer(plan)
    scheme = with_errors.inner.design.scheme  # which the plan may have padded
    treated = padded(pooled.treated, scheme.size)
    typical_error = namespace(spread).where(spread > 0, spread / plan.scale, 1)
    least_error = (_LEAST_ERROR * typical_error).astype(mode.dtype)
    shuffle = None if takes_weights else np.random.default_rng(0).permutation(scheme.size)
    num_treated = 0 if takes_weights else pooled.num_treated
    splits = splits_for(scheme, treated)
    return _PermutedStatistic(
        splits, treated, scheme._observed_counts, least_error, with_errors, shuffle, num_treated
    )


def p_values(control: Sample, treatment: Sample, count: int, spread: AnyArray) -> AnyArray:
    """Return the permutation p-values, with axes (alternative, entry).

    The alternatives are that the treatment is greater, that it is less, and either. The observed
    split counts, beside ``count`` random ones. ``spread`` is about the standard error of each
    difference.
    """
    control, treatment = _cheapest_to_split(control, treatment)
    # A user's function must be traced afresh, since it will run in a kernel on other rows.
    samples = traced_again(control), traced_again(treatment)
    if not is_traced([sample.shared_strata for sample in samples]):
        check_poolable(*samples)
    return run_where_data_lies(_p_values, samples, count, spread)


def _cheapest_to_split(control: Sample, treatment: Sample) -> tuple[Sample, Sample]:
    """Return the two samples in the form in which splitting them costs least.

    The bootstrap may have merged a sample's tied rows into a table of frequencies, which
    ``is_pooled`` tells. That is undone, unless it has left few enough units to be worth their
    higher cost.
    """
    schemes = [sample.design.scheme for sample in (control, treatment)]
    if is_traced(schemes) or not (control.is_pooled or treatment.is_pooled):
        return control, treatment
    num_units = sum(scheme.size for scheme in schemes)
    if _COST_OF_A_TABLES_UNIT * num_units < sum(
        scheme._observed_counts.sum() for scheme in schemes
    ):
        return control, treatment
    # ``row_by_row`` repeats each row as often as its frequency says.
    control, treatment = (row_by_row(s) if s.is_pooled else s for s in (control, treatment))
    return control, treatment


@np.errstate(invalid="ignore")
def _p_values(samples: tuple[Sample, Sample], count: int, spread: AnyArray) -> AnyArray:
    """Do the work of ``p_values``, which is one program if the data lies on a device."""
    # A plan says how a sample's statistic is computed: in NumPy or a trace, and in which type.
    # Making it again raises if the data has changed, and gives the sample back ready for that mode.
    # Only those facts are needed, so it may take the cheap shortcut through weighted sums.
    control, control_plan = plan_again(samples[0], shortcuts=("sums",))
    treatment, treatment_plan = plan_again(samples[1], shortcuts=("sums",))
    mode = control_plan.mode
    if mode.eager != treatment_plan.mode.eager:
        mode = mode.traced()
    xp = mode.xp
    # The pool joins both samples, and records which of its observations were treated.
    pooled = pool(control, treatment, wide=mode.dtype == FLOAT64 or jax.enable_x64.value)

    # Units that bear on no metric, such as missing values, are kept out of the splits. There is one
    # part, or one for each metric if they rest on different units.
    parts = list(pooled.informative_parts())
    spreads = spread.reshape(-1, len(parts))
    columns = [_test(part, mode, count, spreads[:, i]) for i, part in enumerate(parts)]
    greater, less, symmetric = xp.stack(columns, -1).reshape(3, -1)

    # A small, noisy group skews the pool by chance, and thins the very tail that it lies in. So a
    # symmetric reference must agree, unless a bound such as 0, or strata, account for the skew.
    # A bound is the statistic's own, as a variance's is, or one at which the data ends exactly.
    low, high = pooled.sample.statistic.range_of(*pooled.sample.weighted_data())
    may_be_skewed = xp.isfinite(low) | xp.isfinite(high) | pooled.stratified
    # Half of the symmetric two-sided p-value is then a floor under each one-sided one.
    least_p_value = xp.where(control_plan.layout.broadcast(may_be_skewed), 0, symmetric) / 2
    greater = xp.maximum(greater, least_p_value)
    less = xp.maximum(less, least_p_value)
    either = xp.minimum(2 * xp.minimum(greater, less), 1)
    # A trace marks as invalid the designs that an eager call would refuse to permute.
    is_defined = xp.isfinite(control.estimate + treatment.estimate) & pooled.valid
    return xp.where(is_defined, xp.stack([greater, less, either]), np.nan)


def _test(pooled: Pooled, mode: Mode, count: int, spread: AnyArray) -> AnyArray:
    """Test one pool, and return the three rows of p-values that ``_tails`` describes.

    They come from the t of the observed split and of ``count`` random ones. ``spread`` is about
    each entry's standard error.
    """
    replicator = _replicator(pooled, mode, count + 1, spread)
    # The stream keys the random splits. The scale is 1, since a t has no units.
    rows = replicator_values(
        mode, replicator, pooled.sample.stream, count + 1, np.ones(len(spread))
    )
    rounding = 1e-9 if mode.dtype == FLOAT64 else 1e-4
    return run_where_it_lies(_tails, rows, rounding, pooled.smaller_size)


def _tails(rows: AnyArray, rounding: float, smaller_size: AnyArray) -> AnyArray:
    """Return three rows of p-values, from each split's t, of which row 0 is the observed one.

    The first two are the shares of splits with as great a t and with as small a one, where a
    relative difference within ``rounding`` is a tie. The third is two-sided and symmetric. It is
    the share with as large a |t|, or Student's p-value on the smaller group's df if that is less.
    ``rows`` has axes (split, entry). The third row is the symmetric reference, which keeps a chance
    skew of the pool from making a p-value too small.
    """
    xp = namespace(rows)
    observed = rows[0]
    margin = rounding * xp.maximum(abs(observed), 1)

    def share(is_as_extreme: AnyArray) -> AnyArray:
        return xp.asarray(is_as_extreme.sum(0) / xp.isfinite(rows).sum(0))

    greater = share(rows >= observed - margin)
    less = share(rows <= observed + margin)
    as_large = share(abs(rows) >= abs(observed) - margin)
    symmetric = xp.minimum(as_large, 2 * student_tail(observed, smaller_size - 1.0))
    return xp.where(xp.isfinite(observed), xp.stack([greater, less, symmetric]), np.nan)
