"""Put a question, such as an interval or a p-value, to a result, and warn of reasons to doubt it.

A question is a pure function of a ``Table``, which holds the estimate and the replicates with a
column for each entry (each number of the flattened statistic). The method decides what else the
table needs: BCa its acceleration, the studentized interval its pivots, and the default the draws,
which are the replicates once they are calibrated for a small sample.

A contrast is a result that holds an effect between two groups, and its arms are those groups if
they are independent. A unit is a row or a cluster that is resampled. A result keeps the data behind
each group of ``by=`` as its ``_samples``, for the methods that must go back to the rows.

An eager question is answered with ``xp`` as NumPy, and a traced one with ``jax.numpy``. Replicates
that are too large to leave an accelerator are read there, by ``run_where_it_lies``.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import brought_back, for_a_trace, run_where_it_lies
from jaxboot._core.inputs.options import require
from jaxboot._core.printing import warn
from jaxboot._core.types import FLOAT64, AnyArray, Numbers, PyTree, namespace
from jaxboot._resampling.infer import cautions, effects, intervals, multiplicity, permutation
from jaxboot._resampling.infer.intervals import Table
from jaxboot._resampling.infer.pooling import shared_strata
from jaxboot._resampling.infer.profile import no_gradient, profiles_in_comparison
from jaxboot._resampling.infer.studentized import with_errors
from jaxboot._resampling.infer.survey import influences_of
from jaxboot._resampling.result.calibrated import Calibrated
from jaxboot._resampling.result.contents import Arms
from jaxboot._resampling.sample.sample import Sample

Report = Callable[[str], None] | None  # what receives each caution, if anything does
DEFAULT = "expanded"  # the name of the method that reads the calibrated draws

# How far the replicates of two equal resamples may differ by rounding, as a share of their spread.
_ROUNDING_IN_FLOAT64 = 1e-11
_ROUNDING_IN_FLOAT32 = 3e-5


class Questioned(Calibrated):
    """The layer of ``Result`` that gathers what a question needs, and evaluates it."""

    def _compute(
        self,
        function: Callable[..., AnyArray],
        method: str | None = None,
        *inputs: PyTree,
        report: Report = warn,
        deliver: bool = True,
    ) -> AnyArray:
        """Return ``function(table, *inputs)`` for each result of a batch, and report any doubts.

        The answer has a last axis of entries, and is NaN for those that could not be resampled.
        With ``deliver``, it comes as the kind of array that the user gave. A batch is many results
        from ``vmap``, whose estimate has more than one axis.
        """
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result._compute(function, method, *inputs))(self)
        value, mode = self._evaluate(function, method, inputs, report)
        value = self._with_absent_as_nan(value)
        return self._delivered(value, mode) if deliver else value

    def _evaluate(
        self,
        function: Callable[..., PyTree],
        method: str | None,
        inputs: tuple[PyTree, ...],
        report: Report = None,
    ) -> tuple[PyTree, Mode]:
        """Return ``function(table, *inputs)`` for a single result, and the mode that it ran in.

        The answer is raw, and may have any shape. So ``best``, ``ranks`` and the making of a
        contrast, whose answers are not by entry, call this directly. ``report`` gets each caution,
        if there is a ``method``.
        """
        mode = Mode.of(self, inputs, home=home_of(self._estimate))
        # A trace gets the arrays narrowed to the types that it can hold.
        result = self if mode.eager else for_a_trace(self)
        with np.errstate(all="ignore"), mode.on_its_device():
            table = result._table(method, mode.xp)
            value, doubts = run_where_it_lies(_answer, function, table, inputs)
            if report and method:
                for caution in result._cautions(table, method, doubts):
                    report(caution)
        return mode.fetch(value), mode

    def _delivered(self, value: AnyArray, mode: Mode) -> AnyArray:
        """Send an answer to the user's device in the result's type, if the data came from one.

        Eager questions are answered in NumPy, and a user who gave JAX arrays expects such arrays
        back.
        """
        return value if mode.home is None else mode.deliver(value.astype(self._estimate.dtype))

    def _table(self, method: str | None, xp: ModuleType) -> Table:
        """Gather the replicates, or the draws, with all else that ``method`` needs.

        With no method it has only the estimate, the replicates and their spread, as the bias needs.
        The costly parts are cached by ``_remembered``, so that later eager questions share them.
        """
        arrays = self._estimate, self._replicates, self._standard_error
        estimate, replicates, error = map(xp.asarray, arrays) if xp is jnp else brought_back(arrays)
        estimate, error = xp.asarray(estimate), xp.asarray(error)
        table = Table(estimate, replicates, error, self._rounding())
        if method in ("bca", "studentized") and not self._samples:
            raise ValueError(f"{method} needs the rows, and these were streamed or sharded.")
        if method == DEFAULT:
            draws, tails = self._calibration(xp)
            table = table._replace(replicates=draws, tails=tails)
        if method == "bca":
            table = table._replace(acceleration=self._remembered(self._acceleration, xp))
        if method == "studentized":
            pivots, pivot_error = self._remembered(self._studentize, xp)
            if xp is np and ((pivot_error == 0) & (table.standard_error > 0)).any():
                raise ValueError(
                    "The statistic's influence values are all 0, as for a quantile of tied data or "
                    "one inside your own function, so it cannot be studentized. Use the default."
                )
            table = table._replace(pivots=pivots, pivot_error=pivot_error)
        return table

    def _cautions(self, table: Table, method: str, doubts: dict[str, AnyArray]) -> Iterator[str]:
        """Yield the warnings that go with an answer by this method.

        ``doubts`` holds the messages that the method itself noted, each with whether it applies. A
        trace gets only the warnings that need no values.
        """
        # The other methods make no allowance for having few clusters.
        if method not in (DEFAULT, "studentized"):
            yield from cautions.about_clusters(self._samples)
        if table.xp is not np:
            return
        if self._arms is not None:
            are_flat = self._flat_arms(self._arms, method)
            yield from cautions.about_arms(table.standard_error, are_flat, self._name_affected)
        first_rows = run_where_it_lies(_first_rows, brought_back(self._replicates))
        # Warn of an estimate that lies at the edge of its replicates. The default method exempts
        # quantiles, whose draws follow the law of the order statistics, and draws inherited from
        # another result, which were judged there. An entry is exempted by giving it an error of 0.
        is_judged = ~np.asarray(self._is_inherited) & (not self._is_of_quantiles)
        error = table.standard_error * (is_judged | (method != DEFAULT))
        inspected = table._replace(replicates=first_rows, standard_error=error)
        yield from cautions.about_position(inspected, self._name_affected)
        yield from (doubt for doubt, applies in doubts.items() if applies)

    def _flat_arms(self, arms: Arms, method: str) -> np.ndarray:
        """Tell which arms add no uncertainty to the effect, as (control or treatment, entry).

        Those are the arms whose replicates are all equal. But the default method gives an arm that
        has merely seen no event some spread, from a unit that it might have seen.

        An interval that ignores one arm's uncertainty is too narrow, so the user is warned of
        these. ``arms.groups`` is the result that holds the arms, and ``arms.entries``, (2, entry),
        says which of its entries each effect compares.
        """
        groups, entries = arms.groups, arms.entries
        are_flat = np.asarray(groups._standard_error)[entries] == 0
        if method != DEFAULT or not are_flat.any():
            return are_flat
        if self._is_of_quantiles:  # their draws come from order statistics, and not the replicates
            return np.zeros_like(are_flat)
        # A profile is what calibration knows of each entry. Its ``above`` and ``below`` are how far
        # an unseen unit would move the estimate, and ``profiles_in_comparison`` lets each arm learn
        # those from the other.
        profile = groups._remembered(groups._profile, np)
        slopes_of_difference: list[Numbers] = [-1, 1]
        both = profiles_in_comparison(
            profile.at(entries[0]), profile.at(entries[1]), slopes_of_difference
        )
        has_no_unseen_unit = np.array([arm.above + arm.below == 0 for arm in both])
        return are_flat & has_no_unseen_unit

    def _permutation_test(self, null: AnyArray, alternative: str, adjust: str | None) -> AnyArray:
        """Return each entry's p-value of no effect, from reshuffling the units of its two arms.

        Any other ``null`` raises, or in a trace gives NaN.
        """
        arms = self._arms_to_permute(adjust)
        none = effects.no_effect(self._effect)
        valid = require(
            (null == none).all(), f"A permutation test has one null: no effect, which is {none:g}."
        )
        if self._estimate.ndim > 1:
            test_each = jax.vmap(lambda result: result._permutation_test(null, alternative, adjust))
            return test_each(self)
        mode = Mode.of(self, null, home=home_of(self._estimate))
        # The sum of the arms' standard errors is a rough scale for their difference.
        scales = mode.xp.asarray(arms.groups._standard_error)[arms.entries].sum(0)
        num_splits = self._replicates.shape[-2]

        def test(samples: Sequence[Sample], entries: slice) -> AnyArray:
            """Return the p-values of one pair of samples, whose effects are these ``entries``."""
            # A ratio to a negative control falls as the difference rises.
            falls = mode.fetch(samples[0].estimate) < 0 if self._effect == "ratio" else False
            # Number the strata of both samples alike, so that units move only within their own.
            strata = shared_strata(*(sample.shared_strata for sample in samples))
            couple = [
                sample._replace(shared_strata=own)
                for sample, own in zip(samples, strata, strict=True)
            ]
            control, treatment = couple if mode.eager else for_a_trace(couple)
            with mode.on_its_device():
                greater, less, two_sided = permutation.p_values(
                    control, treatment, num_splits, scales[entries]
                )
            one_sided = mode.xp.where(falls ^ (alternative == "less"), less, greater)
            return two_sided if alternative == "two-sided" else one_sided

        p_values = multiplicity.adjusted_p_values(
            self._with_absent_as_nan(self._by_group(test)), adjust
        )
        return self._delivered(mode.xp.where(valid, p_values, np.nan), mode)

    def _arms_to_permute(self, adjust: str | None) -> Arms:
        """Return the arms of the contrast, or raise if it can have no permutation test.

        The test moves units between two independent groups and computes the statistic again in a
        compiled program, so it needs their rows and a statistic that JAX can trace.
        """
        if adjust == "max":
            raise ValueError("A permutation test takes adjust='holm' or 'fdr', and not 'max'.")
        if self._effect is None:
            raise ValueError(
                "A permutation test needs two groups, from compare or against, and no map."
            )
        if self._groups is not None and self._groups.are_linked:
            raise ValueError("Groups that may share clusters have no permutation test.")
        if self._arms is None:
            raise ValueError("Columns are paired, so they have no permutation test.")
        if not self._samples:
            raise ValueError("A permutation test needs the rows, and these were streamed.")
        if self._samples[0].statistic._switches.on_host or self._samples[0].derived is not None:
            raise ValueError("A function on the host, or from map, has no permutation test.")
        if self._samples[0].num_covariates:  # the slopes were fitted to the split that was observed
            raise ValueError("A result with covariates has no permutation test.")
        return self._arms

    def _rounding(self) -> Numbers:
        """Return the share of the replicates' spread within which two of them count as equal.

        An outlier inflates the spread, so that float32's share of it would span all the resamples
        that lack the outlier. Such data gets the share of float64.

        Questions need this to count the replicates that tie with the estimate or a threshold, as
        many do on discrete data.
        """
        if {sample.dtype for sample in self._samples} == {FLOAT64}:
            return _ROUNDING_IN_FLOAT64
        flags = brought_back([sample.has_outlier for sample in self._samples])
        has_outlier = functools.reduce(operator.or_, flags, False)
        return namespace(has_outlier).where(
            has_outlier, np.float32(_ROUNDING_IN_FLOAT64), np.float32(_ROUNDING_IN_FLOAT32)
        )

    def _acceleration(self, xp: ModuleType) -> AnyArray:
        """Return BCa's acceleration for each entry, from influence values (Efron, 1987).

        A group has one sample, or two in a contrast. ``_effect_of_samples`` names the effect that
        combines two independent ones, and is otherwise None. A stack is one sample that holds all
        the groups, and is taken whole.
        """
        effect = self._effect_of_samples

        def of_group(samples: Sequence[Sample], _: slice) -> AnyArray:
            """Return one group's acceleration. Samples that share clusters have one influence."""
            influences = influences_of(samples, xp)
            values = [no_gradient(xp.asarray(sample.value)) for sample in samples]
            return xp.asarray(effects.acceleration(effect, values[: len(influences)], influences))

        return self._by_group_or_stack(of_group)

    def _studentize(self, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
        """Return the bootstrap t statistics, (resample, entry), and the data's standard errors.

        The resamples are drawn again, this time each with a standard error of its own. The errors
        of a contrast's two samples are pooled as independent, so groups that are linked by shared
        clusters are refused.
        """
        if self._groups is not None and self._groups.are_linked:
            raise ValueError("Groups that may share clusters have no studentized comparison.")
        if self._samples[0].num_covariates:
            raise ValueError("A result with covariates has no studentized interval.")

        def of_group(samples: Sequence[Sample], _: slice) -> tuple[AnyArray, AnyArray]:
            """Return one group's t statistics and errors, from its sample or a contrast's two."""
            parts = [with_errors(sample, self._replicates.shape[-2]) for sample in samples]
            pivots, error = run_where_it_lies(_pivots, self._effect_of_samples, parts)
            return pivots, xp.asarray(error)

        return self._by_group(of_group)


def _answer(function: Callable[..., AnyArray], table: Table, inputs: tuple[PyTree, ...]) -> PyTree:
    """Return the function's value, and the doubts that it has noted.

    A function notes a doubt by writing it into ``table.doubts``. It may run as a compiled program,
    which cannot warn, so the doubts are returned for the caller to report.
    """
    table = table._replace(doubts={})
    return function(table, *inputs), table.doubts


def _first_rows(replicates: AnyArray) -> AnyArray:
    """Take the first replicates for the warnings to inspect, so that no more leave a device."""
    return replicates[: cautions.REPLICATES_INSPECTED]


def _pivots(
    effect: str | None, parts: list[tuple[AnyArray, AnyArray]]
) -> tuple[AnyArray, AnyArray]:
    """Return the bootstrap t statistics of an effect, and the data's own standard error.

    ``parts`` holds each sample's values and their standard errors. Row 0 of those is for the data,
    and the further rows are for the resamples. With one sample there is no effect.

    The studentized interval reads its ends from the quantiles of these statistics.
    """
    values, errors = zip(*parts, strict=True)
    error = effects.pooled_error(effect, values, errors)
    return intervals.pivots(effects.combine(effect, values), error), error[0]
