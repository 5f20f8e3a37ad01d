"""A statistic of several metrics that are each missing from different rows.

A *metric* is a column that is summarised on its own. Dropping every row with a gap would waste the
other metrics' values. Instead the gaps are filled with placeholders, and the data gains a last
argument with a weight for each entry, which is 0 at a gap. The classes here wrap a statistic so
that each metric sees only its own rows. Their methods override the hooks of ``Statistic``, which
the bootstrap calls, and most just pass on the data without that last argument.

A resample is one weight a row, and the data has the axes (rows, metrics...). A ``Frame`` is the
centre and scale that a statistic takes out of its data, so that float32 keeps its digits.
"""

from collections.abc import Sequence
from typing import Any, Self

from jax import Array

from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._frame import Frame
from jaxboot.stats._moment import Moment
from jaxboot.stats._quantiles import each_column


class ByMetric(Statistic):
    """A statistic that is computed for each column from the rows where that column is present.

    Its last argument has a weight for each entry, which is 0 where the entry only fills a gap.
    """

    statistic: Any
    columnwise = True

    @property
    def name(self) -> str:
        """The name that summaries show, which is the wrapped statistic's."""
        return self.statistic.name

    @property
    def _has_influence(self) -> bool:
        """Whether the wrapped statistic has its own ``influence``. If not, it is jackknifed."""
        return self.statistic._has_influence

    @property
    def _switches(self) -> Switches:  # type: ignore[override]
        """Keep only those of the bootstrap's shortcuts that still hold when there are gaps.

        They are running in NumPy, padding with rows of weight 0, and merging equal rows. Others,
        such as drawing a quantile's ranks directly, would count the placeholders. A total stays a
        total, which tells the bootstrap that the scale of its weights matters.
        """
        own = self.statistic._switches
        return Switches(
            takes_numpy=own.takes_numpy,
            allows_padding=own.allows_padding,
            pools_ties=own.pools_ties,
            is_total=own.is_total,
        )

    def _in_kernel(self) -> Self:
        """Return the copy that compiled code gets, with the wrapped statistic's options blanked.

        Their values travel as ``constants`` instead, so that new ones compile nothing.
        """
        return self._replace(statistic=self.statistic._in_kernel())

    def _constants_for(self, frame: Frame) -> PyTree:
        """Return the numbers that the wrapped statistic needs besides the data.

        A quantile's levels are an example. ``evaluate`` gets them as ``constants``, and hands them
        back to it.
        """
        return self.statistic._constants_for(frame)

    def frame(self, *data: AnyArray) -> Frame:
        """Return the wrapped statistic's frame. Placeholders are typical, and do not distort it."""
        return self.statistic.frame(*data[:-1])

    def range_of(self, *data: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the wrapped statistic's least and greatest values, which intervals keep to."""
        return self.statistic.range_of(*data[:-1])

    def _is_proportion(self, *data: AnyArray) -> AnyArray:
        """Tell for each metric whether it is a share of 0/1 outcomes.

        Its confidence interval can then allow for an event that the data never showed.
        """
        return self.statistic._is_proportion(*data[:-1])

    @property
    def _quantile_levels(self) -> tuple[float, ...]:
        """The wrapped statistic's levels if it is a set of quantiles, and otherwise ().

        A quantile's confidence interval is made from the order statistics around its level.
        """
        return self.statistic._quantile_levels

    def _classes(self, *data: AnyArray) -> OptionalArray:
        """Return each row's class if two are compared, as in an AUC, and otherwise None.

        The confidence interval takes its effective sample size from the rarer class.
        """
        return self.statistic._classes(*data[:-1])

    def _exposure(self, *data: AnyArray) -> AnyArray:
        """Return how many outcomes each row holds for each metric, which is 0 at a gap.

        The confidence interval counts each metric's observations from this.
        """
        exposure = self.statistic._exposure(*data[:-1])
        is_present = data[-1] > 0
        return is_present * (1 if exposure is None else exposure)

    def _denominator(self, *data: AnyArray) -> OptionalArray:
        """Return the column that a ratio divides by, with 0 at the gaps, or None if it has none.

        The confidence interval is unbounded if the mean of that column may be 0.
        """
        column = self.statistic._denominator(*data[:-1])
        return None if column is None else column * data[-1]

    def prepare(self, frame: Frame, *data: AnyArray) -> Any:
        """Return whether each entry is present, and what the wrapped statistic prepares."""
        return data[-1] > 0, self.statistic.prepare(frame, *data[:-1])

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Evaluate each column under the rows' weights, with 0 in place of those at its gaps.

        ``each_column`` applies the function to one metric at a time, and puts the metrics' axes
        last.
        """

        def of_column(column: tuple[Array, Any]) -> Array:
            is_present, inner = column
            return self.statistic.evaluate(constants, inner, weights * is_present)

        return each_column(of_column, prepared, weights)

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Return each column's influence values, which are 0 at its gaps.

        They say how far a unit of weight on each row moves the statistic, as intervals must know.
        """

        def of_column(column: tuple[Array, Any]) -> Array:
            is_present, inner = column
            values = self.statistic.influence(constants, inner, weights * is_present)
            return (values.T * is_present).T  # transposed, so that the rows broadcast

        return each_column(of_column, prepared, weights)


class MomentByMetric(Moment, ByMetric):
    """``ByMetric`` for a function of weighted means, which stays a function of weighted means.

    The values that are averaged (the *terms*) are multiplied by the entries' weights, and those
    weights are one more term. The ratio of the two means is then the mean over the metric's own
    rows.
    """

    columnwise = True
    _switches = ByMetric._switches  # type: ignore[assignment]

    def _frame_of_part(self, *data: AnyArray) -> Frame:
        """Return the wrapped statistic's frame for one batch of data that arrives in batches.

        Unlike ``frame``, this hook must not fail if the statistic is undefined on those rows alone.
        """
        return self.statistic._frame_of_part(*data[:-1])

    def _suits_float32(self, size: int, continuous: bool, frame: Frame) -> bool:
        """Tell the bootstrap to use float64, however many rows there are."""
        return False  # a metric with gaps may be a tiny sample inside a large one

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        """Return the wrapped terms times the entries' weights, and then those weights.

        ``_terms_of`` gives the wrapped statistic's ``terms`` as floats.
        """
        *arguments, entry_weights = data
        xp = namespace(data)
        weighted_terms = []
        for term in self.statistic._terms_of(frame, *arguments):
            # A term may have axes of its own, such as classes, before those of the metrics.
            own_axes = tuple(range(1, 1 + term.ndim - entry_weights.ndim))
            weights = xp.expand_dims(entry_weights, own_axes)
            weighted_terms.append(xp.where(weights > 0, term, 0) * weights)
        return *weighted_terms, entry_weights

    def finish(self, constants: PyTree, means: tuple[Array, ...], total: Array) -> Array:
        """Finish each metric from the means and the total weight of its own rows.

        ``means`` are over all rows, and the last is the share of the weight at which the metric is
        present. The wrapped ``finish`` turns means and a total weight into the statistic.
        """
        *means_of_all_rows, share_present = means
        if self._switches.is_total:  # which is 0, and not undefined, on a resample of gaps alone
            return self.statistic.finish(constants, tuple(means_of_all_rows), total)
        own_means = tuple(mean / share_present for mean in means_of_all_rows)
        return self.statistic.finish(constants, own_means, total * share_present)

    def rebase(
        self, sums: Sequence[AnyArray], total: AnyArray, old: Frame, new: Frame
    ) -> tuple[AnyArray, ...]:
        """Convert the sums to another centre and scale, with each metric's own total weight.

        Data that arrives in batches is summed in a frame for each, and those sums need a common one
        to be added up. ``sums`` holds the weighted sum of each term, one resample a row.
        """
        own_total = sums[-1]
        return *self.statistic.rebase(sums[:-1], own_total, old, new), own_total


def by_metric(statistic: Statistic) -> Any:
    """Wrap a statistic so that it takes a last argument that marks each metric's gaps.

    The bootstrap does so when it is told to omit missing values from data with several metrics. A
    ``Moment``, or function of weighted means, must stay one, so that it can still be computed from
    sums.
    """
    if isinstance(statistic, Moment):
        return MomentByMetric(statistic)
    return ByMetric(statistic)
