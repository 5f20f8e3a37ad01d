"""``Result``: what a bootstrap returns, with the questions that a user can ask of it.

This module checks the arguments of each question, and gives the answer the statistic's own shape.
The base classes hold the flat arrays (``contents.py``), calibrate the replicates into draws
(``calibrated.py``), and evaluate a question on a ``Table`` of either (``questions.py``).

An entry is one number of the flattened statistic. A question is put by ``_compute(function, method,
*inputs)``, which returns ``function(table, *inputs)`` with entries last, and warns of any doubts.
``_layout.unflatten`` gives such a flat answer the statistic's shape.

A contrast is a result that holds an ``_effect``, such as a difference, of a treatment against a
control, which are its arms. Under ``vmap`` a result is a batch, whose ``_estimate`` has more than
one axis. The design is how the rows were resampled, such as in strata or in blocks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import for_a_trace, stays_on_device
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.inputs.options import check_flag, check_level, check_size, one_of
from jaxboot._core.printing import Interval, Summary, printable, read_only, require_one, warn
from jaxboot._core.tree import static
from jaxboot._core.types import AnyArray, PyTree, UserFunction, is_traced
from jaxboot._resampling.infer import cautions, effects, intervals, multiplicity, tails
from jaxboot._resampling.infer.intervals import Method, Table
from jaxboot._resampling.result import contrasts, decisions, mapping
from jaxboot._resampling.result.decisions import Best, Ranks
from jaxboot._resampling.result.questions import DEFAULT, Questioned
from jaxboot._resampling.result.thresholds import read_threshold
from jaxboot.weights import Blocks

_MOST_COVARIANCES = 2**30  # a larger matrix is refused, for the memory that it would take
_ALTERNATIVES = "two-sided", "less", "greater"
_ADJUSTMENTS = "holm", "max", "fdr"
_INVERTIBLE = DEFAULT, "bca", "percentile"  # the intervals that give a p-value
_CLASSICAL: dict[str, Method] = {
    DEFAULT: tails.quantiles,
    "bca": intervals.bca,
    "percentile": intervals.percentile,
    "basic": intervals.basic,
    "normal": intervals.normal,
    "studentized": intervals.studentized,
}
_BAYESIAN: dict[str, Method] = {
    DEFAULT: tails.quantiles,
    "percentile": intervals.percentile,
    "hdi": intervals.hdi,
}


class _Question(NamedTuple):
    """A request for intervals: ``function(table, *inputs)``, on the table that ``method`` needs."""

    method: str
    function: Callable[..., AnyArray]
    inputs: tuple[PyTree, ...]


def _acceleration(table: Table) -> AnyArray:
    """Answer ``Result.acceleration`` from BCa's table, with a copy, as the original is cached."""
    return table.acceleration.copy()


def _p_values(
    table: Table, method: str, null: AnyArray, alternative: str, adjust: str | None
) -> AnyArray:
    """Return each entry's p-value, by inverting the interval of ``method``, and adjust them.

    This is the question behind ``p_value`` and a summary's column, so both agree with the interval.
    The adjustment ``"max"`` is Westfall and Young's single-step maximum, which reads the table. The
    others need only the p-values.
    """
    invert = tails.p_value if method == DEFAULT else intervals.p_value
    p_values = invert(table, null, alternative)
    if adjust == "max":
        return tails.adjusted_by_maximum(table, p_values, alternative)
    return multiplicity.adjusted_p_values(p_values, adjust)


@entry_points
class Result(Questioned):
    """The replicates of a statistic, and what follows from them. It is a pytree.

    Resamples on which the statistic is NaN or infinite stay in ``replicates``, and are counted in
    ``num_undefined``. The standard error leaves both out. An interval leaves out NaN, and takes
    infinity as a value like any other.

    >>> result = jb.bootstrap(0, [1.865, 3.053, 1.401, 0.569, 4.132])
    >>> print(f"{result.estimate:.3f} +- {result.standard_error:.1f}")
    2.204 +- 0.6
    """

    num_omitted: AnyArray
    """How many rows ``nan_policy="omit"`` left out; of several metrics, a count for each."""
    _design_warnings: tuple[str, ...] = static()  # about the data and design, and not replicates

    @property
    def estimate(self) -> PyTree:
        """The statistic of the data."""
        return self._shaped(self._estimate)

    @property
    def replicates(self) -> PyTree:
        """The statistic of each resample, along a first axis."""
        return self._shaped(self._replicates)

    @property
    def draws(self) -> PyTree:
        """The replicates, corrected for what a small, sparse or skewed sample cannot show.

        The default interval, p-value, probability and band are quantiles and shares of these.
        """
        return self._shaped(self._draws)

    @property
    def _draws(self) -> AnyArray:
        """The calibrated draws as a flat array, with the axes (resample, entry).

        ``draws`` shapes it for the user, and plots read it as it is.
        """
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result._draws)(self)
        mode = Mode.of(self, home=home_of(self._estimate))
        with np.errstate(all="ignore"), mode.on_its_device():
            draws, _ = (self if mode.eager else for_a_trace(self))._calibration(mode.xp)
        return mode.deliver(draws)

    @property
    def standard_error(self) -> PyTree:
        """The standard deviation of the replicates."""
        return self._shaped(self._standard_error)

    @property
    def num_undefined(self) -> PyTree:
        """How many replicates are NaN or infinite."""
        return self._shaped(self._num_undefined)

    @property
    def degenerate(self) -> PyTree:
        """Whether all replicates are equal, so that they say nothing of the uncertainty."""
        return self._layout.unflatten(self._standard_error == 0)

    @property
    def num_resamples(self) -> int:
        """How many resamples were drawn, which is the length of ``replicates``."""
        return self._replicates.shape[-2]

    @property
    def groups(self) -> list[Any] | None:
        """The labels of the groups of ``by=``, in the order of the leading axis."""
        return None if self._groups is None else self._groups.labels

    @property
    def bias(self) -> PyTree:
        """The mean of the replicates less the estimate."""
        return self._layout.unflatten(self._compute(intervals.bias))

    @property
    def covariance(self) -> AnyArray:
        """The covariance matrix of the replicates, with entries in the order of the summary."""
        advice = "Take it of the metrics that matter, from result.replicates."
        check_size("The covariance", self._layout.size**2, _MOST_COVARIANCES, advice)
        return self._compute(intervals.covariance, None, self._is_absent)

    @property
    def acceleration(self) -> PyTree:
        """BCa's measure of skewness, from the influence of each unit on the statistic."""
        return self._layout.unflatten(self._compute(_acceleration, "bca", report=None))

    def interval(
        self, level: float = 0.95, method: str | None = None, alternative: str = "two-sided"
    ) -> Interval:
        """An interval for each entry of the statistic.

        Args:
            method: The default, ``"expanded"``, reads the calibrated ``draws``, and so covers on
                small, skewed and sparse samples too. The textbook's read the ``replicates``. They
                are ``"bca"``, ``"percentile"``, ``"basic"``, ``"normal"`` and ``"studentized"``, or
                for a posterior ``"percentile"`` and ``"hdi"``.
            alternative: ``"less"`` gives only an upper bound, and ``"greater"`` only a lower one.
        """
        question = self._interval_question(level, method, alternative)
        ends = self._compute(question.function, question.method, *question.inputs)
        return self._as_interval(ends)

    def interval_error(
        self, level: float = 0.95, method: str | None = None, alternative: str = "two-sided"
    ) -> Interval:
        """The Monte Carlo standard error of each end of that interval.

        Four times the resamples would halve it.
        """
        require_one("interval_error", self._is_single_and_concrete)
        question = self._interval_question(level, method, alternative)
        mode = Mode.of(home=home_of(self._estimate))
        return self._as_interval(self._delivered(self._monte_carlo_errors(question), mode))

    def simultaneous_interval(self, level: float = 0.95, method: str | None = None) -> Interval:
        """A band that covers all entries of the statistic at once.

        Args:
            method: As for ``interval``. ``"normal"`` is one multiple of every standard error.
        """
        question = self._band_question(level, method)
        ends = self._compute(question.function, question.method, *question.inputs)
        return self._as_interval(ends)

    def p_value(
        self,
        null: PyTree = None,
        alternative: str = "two-sided",
        method: str | None = None,
        *,
        adjust: str | None = None,
    ) -> PyTree:
        """The p-value for the hypothesis that the statistic equals ``null``.

        It is 1 less the level at which the interval just reaches ``null``.

        Args:
            null: 0 by default, or 1 for ``effect="ratio"``. It is one number or is shaped as the
                statistic. A Series, dict or DataFrame is matched to the columns and groups by name.
            method: ``"expanded"``, which is the default, ``"bca"`` or ``"percentile"``. For
                ``compare``, also ``"permutation"``: a test of no effect that reshuffles the groups
                ``num_resamples`` times and studentizes each difference.
            adjust: Allow for testing all entries at once. ``"holm"`` holds the chance of any false
                rejection. So does ``"max"``, which gains from their correlation, and agrees with
                ``simultaneous_interval``. ``"fdr"`` holds the expected share of false ones.
        """
        if self.bayesian:
            raise TypeError("A posterior has no p-value. Use probability(above=...).")
        alternative = one_of("alternative", alternative, _ALTERNATIVES)
        method = one_of("method", method or DEFAULT, (*_INVERTIBLE, "permutation"))
        adjust = adjust if adjust is None else one_of("adjust", adjust, _ADJUSTMENTS)
        null = effects.no_effect(self._effect) if null is None else null
        value = read_threshold("null", null, self)
        if method == "permutation":
            return self._layout.unflatten(self._permutation_test(value, alternative, adjust))
        inputs = method, value, alternative, adjust
        return self._layout.unflatten(self._compute(_p_values, method, *inputs))

    def probability(
        self, *, above: PyTree = -np.inf, below: PyTree = np.inf, method: str | None = None
    ) -> PyTree:
        """The posterior probability that the statistic lies strictly between the two.

        Each is given as the ``null`` of ``p_value`` is.

        Args:
            method: By default it is a share of the calibrated ``draws``. ``"percentile"`` gives the
                share of the ``replicates``, which is Rubin's posterior.
        """
        if not self.bayesian:
            raise TypeError("Only the Bayesian bootstrap gives probabilities. Use p_value().")
        method = one_of("method", method or DEFAULT, (DEFAULT, "percentile"))
        low, high = read_threshold("above", above, self), read_threshold("below", below, self)
        if self._is_single_and_concrete:
            self._warn_of_no_spread(method)
        return self._layout.unflatten(self._compute(intervals.share_between, method, low, high))

    def _warn_of_no_spread(self, method: str) -> None:
        """Warn of entries whose posterior is a single point, so that a probability is 0 or 1.

        The default method reads the draws, and so is judged by those. Draws that are inherited,
        which is to say made from another result's, are exempt, as a function may well be constant.
        """
        spread = np.asarray(self._standard_error)
        if spread.all():
            return
        if method == DEFAULT:
            # Draws may vary where the replicates do not. Adding 1 exempts an entry.
            spread = np.ptp(np.asarray(self._draws), axis=0) + self._is_inherited
        for caution in cautions.about_spread(spread, self._name_affected):
            warn(caution)

    def against(self, reference: Any, effect: str = "difference") -> "Result":
        """Each other group's effect against the ``reference``, a label in the first column of by=.

        Groups are compared within the further columns, such as within each country. With no groups,
        the reference is the name or the place of a column, and the others are set against it.

        Args:
            effect: As in ``compare``.

        >>> variant = np.repeat(["control", "new"], 100)
        >>> lift = jb.bootstrap(0, np.arange(1, 201), by=variant).against("control", "lift")
        >>> lift.groups, lift.estimate.round(1)
        (['new'], array([2.]))
        """
        effect = one_of("effect", effect, effects.DESCRIPTIONS)
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result.against(reference, effect))(self)
        return contrasts.against(self, reference, effect)._with_warnings_raised(runs_now(self))

    def pairwise(self, effect: str = "difference") -> "Result":
        """The effect of each group, or with no groups each column, against each earlier one.

        >>> jb.bootstrap(0, np.arange(30) % 7, by=np.repeat(["A", "B", "C"], 10)).pairwise().groups
        ['B - A', 'C - A', 'C - B']
        """
        effect = one_of("effect", effect, effects.DESCRIPTIONS)
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result.pairwise(effect))(self)
        pairs = contrasts.all_pairs(self, "pairwise")
        return contrasts.of_pairs(self, pairs, effect)._with_warnings_raised(runs_now(self))

    def best(self, lower_is_better: bool = False) -> Best:
        """Each group's chance of being the best, and what choosing it would be expected to lose.

        The rivals are those of ``against``: the first column of by=, or with no groups the columns.

        >>> clicks = jb.bayesian_bootstrap(0, [0, 1, 0, 1], by=["A", "A", "B", "B"],
        ...                                frequencies=[900, 100, 880, 120])
        >>> clicks.best().probability.round(1)
        array([0.1, 0.9])
        """
        check_flag("lower_is_better", lower_is_better)
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result.best(lower_is_better))(self)
        return decisions.best(self, bool(lower_is_better))

    def ranks(self) -> Ranks:
        """The rank of each group, or with no groups each column, with intervals. 1 is the largest.

        >>> scores = np.random.default_rng(0).normal([0, 3, 3.1], size=(50, 3))
        >>> jb.bootstrap(0, scores).ranks().interval()
        Interval(low=array([3., 1., 1.]), high=array([3., 2., 2.]))
        """
        if self._estimate.ndim > 1:
            return jax.vmap(Result.ranks)(self)
        return decisions.ranks(self)

    def map(self, function: UserFunction) -> "Result":
        """A result for ``function(statistic)``, such as an odds ratio or two models' difference.

        It is applied to each replicate, and to each group apart. Influence values follow by the
        chain rule, so every interval is there. A function that JAX cannot trace runs on the host.

        >>> table = np.random.default_rng(0).normal([5, 7], size=(100, 2))
        >>> gap = jb.bootstrap(0, table).map(lambda means: means[1] - means[0])
        >>> print("{:.1f} to {:.1f}".format(*gap.interval()))
        1.9 to 2.4
        """
        if not callable(function):
            raise TypeError(f"map takes a function of the statistic, not {function!r}.")
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result.map(function))(self)
        result = mapping.mapped(self, function)
        return result._with_warnings_raised(runs_now(result))

    def summary(
        self,
        level: float = 0.95,
        method: str | None = None,
        *,
        simultaneous: bool = False,
        adjust: str | None = None,
    ) -> Summary:
        """A row for each entry. ``mc_error`` is the larger Monte Carlo error of the two ends.

        A contrast's table is a report. It has each arm's count and value, and the ``p_value`` of no
        effect. A posterior's has its ``mean_of_replicates``, and in place of a p-value the chance
        to win: ``probability_higher``, that the treatment's statistic is the higher.

        Args:
            simultaneous: Give the band of ``simultaneous_interval``, and p-values that agree.
            adjust: Adjust a contrast's p-values, as ``p_value`` does.
        """
        require_one("summary", self._is_single_and_concrete)
        check_flag("simultaneous", simultaneous)
        if simultaneous:
            question = self._band_question(level, method)
        else:
            question = self._interval_question(level, method, "two-sided")
        method = question.method
        notes = self._notes()
        ends = self._compute(
            question.function, method, *question.inputs, report=notes.append, deliver=False
        )
        low, high = np.asarray(ends)
        error = np.array(self._standard_error)

        columns = self._columns_of_arms() | {"estimate": np.array(self._estimate)}
        if self.bayesian:
            columns["mean"] = self._column(intervals.mean_of_replicates, method)
        columns |= {"standard_error": error, "low": low, "high": high}
        test, adjust = self._column_of_test(method, adjust, simultaneous)
        columns |= test
        columns["mc_error"] = self._monte_carlo_errors(question).max(0)

        kind = method.replace("bca", "BCa")
        if simultaneous:
            kind = f"simultaneous {kind}"
        title = f"{self._title()}; {100 * level:g}% {kind} interval"
        if adjust:
            title += f"; p-values adjusted by {adjust}"
        index, index_names = self._index()
        return Summary(title, self._labels(), columns, notes, error.copy(), index, index_names)

    def _column(
        self, function: Callable[..., AnyArray], method: str, *inputs: PyTree
    ) -> np.ndarray:
        """Compute a further column of the summary, in NumPy, without repeating its cautions."""
        return np.asarray(self._compute(function, method, *inputs, report=None, deliver=False))

    def _columns_of_arms(self) -> dict[str, np.ndarray]:
        """Return the summary's columns for each arm's count and value, if this is a contrast.

        ``_sides`` holds both as (2, entry), with the control first. A count is of units:
        observations, or clusters if those were resampled.
        """
        if self._sides is None:
            return {}
        counts = np.array(self._sides.counts).round().astype(np.int64)
        values = np.array(self._sides.values)
        return {
            "n_control": counts[0],
            "control": values[0],
            "n_treatment": counts[1],
            "treatment": values[1],
        }

    def _column_of_test(
        self, method: str, adjust: str | None, simultaneous: bool
    ) -> tuple[dict[str, np.ndarray], str | None]:
        """Return the summary's column that tests for an effect, and the adjustment that it used.

        A classical contrast has p-values, if ``method`` gives them. A Bayesian one has the chance
        that the treatment is higher. Any other result has no such column.
        """
        has_p_values = bool(self._effect) and not self.bayesian and method in _INVERTIBLE
        if adjust is not None and not has_p_values:
            raise ValueError(
                "adjust= is for p-values, which only a classical contrast's summary has, and not "
                "with every method."
            )
        null = read_threshold("null", effects.no_effect(self._effect), self)
        if has_p_values:
            if not adjust:
                adjust = "max" if simultaneous else None
            if adjust is not None:
                adjust = one_of("adjust", adjust, _ADJUSTMENTS)
            inputs = method, null, "two-sided", adjust
            return {"p_value": self._column(_p_values, method, *inputs)}, adjust
        if not (self._effect and self.bayesian):
            return {}, None
        low, high = null, null + np.inf
        if self._effect == "ratio" and self._sides is not None:
            # A ratio to a negative control falls as the treatment rises.
            falls = np.asarray(self._sides.values)[0] < 0
            low, high = np.where(falls, -np.inf, null), np.where(falls, null, np.inf)
        chances = self._column(intervals.share_between, method, low, high)
        return {"probability_higher": chances}, None

    @np.errstate(all="ignore")
    def _monte_carlo_errors(self, question: _Question) -> np.ndarray:
        """Return the Monte Carlo standard errors of the intervals' ends, as (end, entry).

        They say how far an end would move with another key, for ``interval_error`` and a summary's
        ``mc_error``.
        """
        with Mode.of(home=home_of(self._estimate)).on_its_device():
            table = self._table(question.method, np)
            errors = intervals.monte_carlo_errors(table, question.function, *question.inputs)
        return np.asarray(self._with_absent_as_nan(errors))

    def __repr__(self) -> str:
        """Show the estimates and their standard errors, with no interval, which would cost more."""
        if not isinstance(self._estimate, np.ndarray | jax.Array):
            return object.__repr__(self)
        if is_traced(self) or self._estimate.ndim > 1:
            return f"<{printable(self._title())}; traced or batched>"
        error = np.asarray(self._standard_error)
        columns = {"estimate": np.asarray(self._estimate), "standard_error": error}
        return repr(Summary(self._title(), self._labels(), columns, self._notes(), error))

    def _with_warnings_raised(self, eager: bool) -> Self:
        """Raise a new result's warnings, and return it. A trace has only those of its design.

        Every call that makes a result for the user ends with this, so that inner results stay
        silent.
        """
        warnings = self._warnings() if eager else self._design_warnings
        for warning in warnings:
            warn(warning)
        return self

    def _shaped(self, rows: AnyArray) -> PyTree:
        """Give flat rows the statistic's own shape, as the kind of array that the user gave.

        NumPy does the reshaping where it can, since JAX would compile for it.
        """
        # The estimate is NumPy's if the user's data was, though replicates may lie on a device.
        if isinstance(self._estimate, np.ndarray) and not is_traced(rows):
            return self._layout.unflatten(read_only(np.asarray(rows)))
        mode = Mode.of(rows, home=home_of(rows))
        if not mode.eager or stays_on_device(rows):
            return self._layout.unflatten(rows)
        return mode.deliver(self._layout.unflatten(np.asarray(rows)))

    def _title(self) -> str:
        """Describe the result in one line, such as "Bootstrap of mean, 10,000 resamples".

        It heads the summary and the printed result. ``_samples`` holds the data that was resampled.
        It is empty for streamed or sharded rows, whose classical weights are Poisson. A statistic
        "on the host" was called in Python, and not compiled.
        """
        if self.bayesian:
            kind = "Bayesian bootstrap"
        elif self._samples:
            kind = "Bootstrap"
        else:  # the rows were streamed or sharded
            kind = "Poisson bootstrap"
        subject = f"{kind} of {self._name}"
        if any(sample.statistic._switches.on_host for sample in self._samples):
            subject += " on the host"
        return ", ".join([subject, *self._details(), f"{self.num_resamples:,} resamples"])

    def _details(self) -> list[str]:
        """List what the title says of any contrast, blocks, covariates and pooled ties.

        These change what the numbers mean or how they were drawn, so a printed table must show
        them. Pooled ties are equal rows that were drawn together. The groups of a contrast have a
        ``reference``, and keep it after ``map`` has cleared the effect. An effect with no ``_arms``
        is between columns of the same rows.
        """
        details = []
        if self._groups is not None and self._groups.reference:
            details.append(f"{self._effect or 'each group'} against {self._groups.reference[0]}")
        elif self._effect and self._arms is None:
            details.append(f"paired {self._effect}")
        elif self._effect:
            details.append(effects.DESCRIPTIONS[self._effect])

        schemes = [sample.design.scheme for sample in self._samples]
        lengths = sorted({scheme.length for scheme in schemes if isinstance(scheme, Blocks)})
        if lengths:
            details.append("blocks of " + ", ".join(f"{length:g}" for length in lengths))
        num_covariates = max((sample.num_covariates for sample in self._samples), default=0)
        if num_covariates:
            noun = "covariates" if num_covariates > 1 else "covariate"
            details.append(f"adjusted for {num_covariates} {noun}")
        if any(sample.is_pooled for sample in self._samples):
            details.append("ties pooled")
        return details

    def _warnings(self) -> list[str]:
        """List the warnings about the design, undefined replicates, and entries with no spread.

        They are raised when the result is made, and printed again under its tables. An absent
        entry, whose group could not be resampled or lacks its column, is known to be NaN, and so is
        not warned of again.
        """
        undefined, error = np.asarray(self._num_undefined), np.asarray(self._standard_error)
        return [
            *self._design_warnings,
            *cautions.about_replicates(
                undefined * ~self._is_absent, self.num_resamples, self._name_affected
            ),
            # A function may well be constant on the replicates of a statistic that is not. So the
            # entries whose draws are made from another result's get 1 added, which exempts them.
            *cautions.about_spread(error + self._is_inherited, self._name_affected),
        ]

    def _notes(self) -> list[str]:
        """List what is printed under a table: the warnings, and how many rows were omitted."""
        return [*self._warnings(), *cautions.about_omissions(self.num_omitted, self._column_names)]

    @property
    def _is_single_and_concrete(self) -> bool:
        """Whether this is one result with concrete values, and neither traced nor a batch.

        Only such a result can fill a table, or be warned about by its values.
        """
        return runs_now(self) and self._estimate.ndim == 1

    def _as_interval(self, both: AnyArray) -> Interval:
        """Make an ``Interval`` from flat ends, whose last axes are (low or high, entry).

        Each end gets the statistic's own shape, in which all the interval methods return it.
        """
        return Interval(*(self._layout.unflatten(both[..., i, :]) for i in range(2)))

    def _interval_question(self, level: float, method: str | None, alternative: str) -> _Question:
        """Check the arguments of ``interval``, and return the question that they ask.

        The interval, its Monte Carlo error and the summary all start from this, and so agree.
        """
        check_level(level)
        alternative = one_of("alternative", alternative, _ALTERNATIVES)
        methods = _BAYESIAN if self.bayesian else _CLASSICAL
        name = DEFAULT if method is None else str(method).lower()
        if self.bayesian and name == "bca":
            raise ValueError(
                "BCa would correct a posterior's skew twice. Use 'percentile' or 'hdi'."
            )
        one_of("method", name, methods)
        if name == "hdi" and alternative != "two-sided":
            raise ValueError("A highest-density interval is two-sided. Use method='percentile'.")
        return _Question(name, intervals.ends, (methods[name], level, alternative))

    def _band_question(self, level: float, method: str | None) -> _Question:
        """Check the arguments of a simultaneous interval, and return the question that they ask.

        The summary shares this with ``simultaneous_interval``. A classical band takes each entry's
        own interval, at a level raised until all cover at once.
        """
        check_level(level)
        methods = {**_BAYESIAN, "normal": intervals.normal} if self.bayesian else _CLASSICAL
        name = one_of("method", method or DEFAULT, methods)
        if name == DEFAULT:
            return _Question(name, tails.band, (level,))
        return _Question(name, intervals.band, (methods[name], level))
