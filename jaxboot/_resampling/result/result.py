"""What a bootstrap returns."""

from typing import Any, Self

import jax
import numpy as np

from jaxboot._core.execution.hardware import runs_now
from jaxboot._core.execution.mode import Mode, home_of
from jaxboot._core.execution.placement import stays_on_device
from jaxboot._core.execution.settings import entry_points
from jaxboot._core.inputs.options import check_level, check_size, choice
from jaxboot._core.printing import Interval, Summary, printable, read_only, require_one, warn
from jaxboot._core.tree import static
from jaxboot._core.types import AnyArray, PyTree, UserFunction, is_traced
from jaxboot._resampling.infer import cautions, effects, expanded, intervals
from jaxboot._resampling.infer.intervals import Method, Table
from jaxboot._resampling.result import contrasts
from jaxboot._resampling.result.contents import Replicated
from jaxboot._resampling.result.thresholds import read_threshold
from jaxboot.weights import Blocks

Question = tuple[Method, float, str]

_ALTERNATIVES = "two-sided", "less", "greater"
_CLASSICAL: dict[str, Method] = {
    "expanded": expanded.expanded,
    "bca": intervals.bca,
    "percentile": intervals.percentile,
    "basic": intervals.basic,
    "normal": intervals.normal,
    "studentized": intervals.studentized,
}
_BAYESIAN: dict[str, Method] = {"percentile": intervals.percentile, "hdi": intervals.hdi}


def _acceleration(table: Table) -> AnyArray:
    return table.acceleration.copy()


@entry_points
class Result(Replicated):
    """The replicates of a statistic, and what follows from them. It is a pytree.

    Resamples on which the statistic is NaN or infinite stay in ``replicates``, are counted in
    ``num_undefined``, and are left out of everything else.

    >>> result = jb.bootstrap(0, [1.865, 3.053, 1.401, 0.569, 4.132])
    >>> print(f"{result.estimate:.3f} +- {result.standard_error:.1f}")
    2.204 +- 0.6
    """

    num_omitted: AnyArray
    """How many rows ``nan_policy="omit"`` left out; of several metrics, a count for each."""
    _design_warnings: tuple[str, ...] = static()

    @property
    def estimate(self) -> PyTree:
        """The statistic of the data."""
        return self._shaped(self._estimate)

    @property
    def replicates(self) -> PyTree:
        """The statistic of each resample, along a first axis."""
        return self._shaped(self._replicates)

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
        """Of the statistic's entries, in the order of the summary's rows."""
        advice = "Take it of the metrics that matter, from result.replicates."
        check_size("The covariance", self._layout.size**2, 2**30, advice)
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
            method: For the classical bootstrap ``"expanded"`` (the default), which is BCa widened
                so that it covers on small, skewed and sparse samples too; or the textbook's
                ``"bca"``, ``"percentile"``, ``"basic"``, ``"normal"`` or ``"studentized"``. For the
                Bayesian one ``"percentile"`` (the default) or ``"hdi"``. Streamed rows are not
                kept, so their default is ``"percentile"``.
            alternative: ``"less"`` gives only an upper bound, and ``"greater"`` only a lower one.
        """
        method, question = self._interval_method(level, method, alternative)
        return self._as_interval(self._compute(intervals.ends, method, *question))

    def interval_error(
        self, level: float = 0.95, method: str | None = None, alternative: str = "two-sided"
    ) -> Interval:
        """The Monte Carlo standard error of each end of that interval.

        Four times the resamples would halve it.
        """
        require_one("interval_error", self._is_one)
        method, question = self._interval_method(level, method, alternative)
        mode = Mode.of(home=home_of(self._estimate))
        return self._as_interval(self._delivered(self._monte_carlo_errors(method, question), mode))

    def simultaneous_interval(self, level: float = 0.95, method: str | None = None) -> Interval:
        """A band that covers all entries of the statistic at once.

        Args:
            method: As for ``interval``. ``"normal"`` is one multiple of every standard error, and
                is the default of a posterior and of streamed rows.
        """
        check_level(level)
        method = method or ("expanded" if self._samples and not self.bayesian else "normal")
        methods = {**_BAYESIAN, "normal": intervals.normal} if self.bayesian else _CLASSICAL
        method = choice("method", method, methods)
        if method == "expanded":
            return self._as_interval(self._compute(expanded.band, method, level))
        return self._as_interval(self._compute(intervals.band, method, methods[method], level))

    def p_value(
        self, null: PyTree = None, alternative: str = "two-sided", method: str | None = None
    ) -> PyTree:
        """For the hypothesis that the statistic equals ``null``: where the interval reaches it.

        Args:
            null: 0 by default, or 1 for ``effect="ratio"``. It is one number or is shaped as the
                statistic. A Series, dict or DataFrame is matched to the columns and groups by name.
            method: ``"expanded"``, ``"bca"`` or ``"percentile"``, with the default of ``interval``.
                For ``compare``, also ``"permutation"``: a test of no effect that reshuffles the
                groups ``num_resamples`` times and studentizes each difference.
        """
        if self.bayesian:
            raise TypeError("A posterior has no p-value. Use probability(above=...).")
        alternative = choice("alternative", alternative, _ALTERNATIVES)
        method = method or ("expanded" if self._samples else "percentile")
        method = choice("method", method, ("expanded", "bca", "percentile", "permutation"))
        null = effects.no_effect(self._effect) if null is None else null
        value = read_threshold("null", null, self)
        if method == "permutation":
            return self._layout.unflatten(self._permutation_test(value, alternative))
        invert = expanded.p_value if method == "expanded" else intervals.p_value
        return self._layout.unflatten(self._compute(invert, method, value, alternative))

    def probability(self, *, above: PyTree = -np.inf, below: PyTree = np.inf) -> PyTree:
        """The posterior probability that the statistic lies strictly between the two.

        Each is given as the ``null`` of ``p_value`` is.
        """
        if not self.bayesian:
            raise TypeError("Only the Bayesian bootstrap gives probabilities. Use p_value().")
        low, high = read_threshold("above", above, self), read_threshold("below", below, self)
        if self._is_one:
            for caution in cautions.about_spread(np.asarray(self._standard_error), self._which):
                warn(caution)
        shares = self._compute(intervals.share_between, "percentile", low, high)
        return self._layout.unflatten(shares)

    def against(self, reference: Any, effect: str = "difference") -> "Result":
        """Each other group's effect against the ``reference``, a label in the first column of by=.

        Groups are compared within the further columns, such as within each country.

        Args:
            effect: As in ``compare``.

        >>> variant = np.repeat(["control", "new"], 100)
        >>> lift = jb.bootstrap(0, np.arange(1, 201), by=variant).against("control", "lift")
        >>> lift.groups, lift.estimate.round(1)
        (['new'], array([2.]))
        """
        effect = choice("effect", effect, effects.DESCRIPTIONS)
        if self._groups is None or self._groups.reference:
            raise ValueError("against needs a result from by=, whose groups are not yet compared.")
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result.against(reference, effect))(self)
        return contrasts.against(self, self._groups, reference, effect)._announced(runs_now(self))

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
        result = contrasts.mapped(self, function)
        return result._announced(runs_now(result))

    def summary(self, level: float = 0.95, method: str | None = None) -> Summary:
        """A row for each entry. ``mc_error`` is the larger Monte Carlo error of the two ends."""
        require_one("summary", self._is_one)
        method, question = self._interval_method(level, method, "two-sided")
        notes = self._notes()
        ends = self._compute(intervals.ends, method, *question, report=notes.append, deliver=False)
        error = np.array(self._standard_error)
        columns = {"estimate": np.array(self._estimate), "standard_error": error}
        columns |= {"low": np.asarray(ends[0]), "high": np.asarray(ends[1])}
        columns["mc_error"] = self._monte_carlo_errors(method, question).max(0)
        title = f"{self._title()}; {100 * level:g}% {method.replace('bca', 'BCa')} interval"
        return Summary(title, self._labels(), columns, notes, error.copy(), *self._index())

    @np.errstate(all="ignore")
    def _monte_carlo_errors(self, method: str, question: Question) -> np.ndarray:
        with Mode.of(home=home_of(self._estimate)).on_its_device():
            errors = intervals.monte_carlo_errors(self._table(method, np), *question)
        return np.asarray(self._blanked(errors))

    def __repr__(self) -> str:
        if not isinstance(self._estimate, np.ndarray | jax.Array):
            return object.__repr__(self)
        if is_traced(self) or self._estimate.ndim > 1:
            return f"<{printable(self._title())}; traced or batched>"
        error = np.asarray(self._standard_error)
        columns = {"estimate": np.asarray(self._estimate), "standard_error": error}
        return repr(Summary(self._title(), self._labels(), columns, self._notes(), error))

    def _announced(self, eager: bool) -> Self:
        for warning in self._warnings() if eager else self._design_warnings:
            warn(warning)
        return self

    def _shaped(self, rows: AnyArray) -> PyTree:
        """As the statistic is. NumPy does it where it can, since JAX would compile."""
        if isinstance(self._estimate, np.ndarray) and not is_traced(rows):
            return self._layout.unflatten(read_only(np.asarray(rows)))
        mode = Mode.of(rows, home=home_of(rows))
        if not mode.eager or stays_on_device(rows):
            return self._layout.unflatten(rows)
        return mode.deliver(self._layout.unflatten(np.asarray(rows)))

    def _title(self) -> str:
        classical = "Bootstrap" if self._samples else "Poisson bootstrap"
        kind = "Bayesian bootstrap" if self.bayesian else classical
        details = [effects.DESCRIPTIONS[self._effect]] if self._effect else []
        if self._groups is not None and self._groups.reference:
            details = [f"{self._effect or 'each group'} against {self._groups.reference[0]}"]
        lengths = {
            s.design.scheme.length for s in self._samples if isinstance(s.design.scheme, Blocks)
        }
        details += [f"blocks of {', '.join(f'{n:g}' for n in sorted(lengths))}"] * bool(lengths)
        details += ["ties pooled"] * any(sample.is_pooled for sample in self._samples)
        on_host = " on the host" * any(
            sample.statistic._switches.on_host for sample in self._samples
        )
        return ", ".join(
            [f"{kind} of {self._name}{on_host}", *details, f"{self.num_resamples:,} resamples"]
        )

    def _warnings(self) -> list[str]:
        undefined, error = np.asarray(self._num_undefined), np.asarray(self._standard_error)
        return [
            *self._design_warnings,
            *cautions.about_replicates(
                undefined * ~self._is_absent, self.num_resamples, self._which
            ),
            *cautions.about_spread(error, self._which),
        ]

    def _notes(self) -> list[str]:
        return [*self._warnings(), *cautions.about_omissions(self.num_omitted, self._column_names)]

    @property
    def _is_one(self) -> bool:
        return runs_now(self) and self._estimate.ndim == 1

    def _as_interval(self, both: AnyArray) -> Interval:
        return Interval(*(self._layout.unflatten(both[..., i, :]) for i in range(2)))

    def _interval_method(
        self, level: float, method: str | None, alternative: str
    ) -> tuple[str, Question]:
        """Return the method's name, and the arguments of ``intervals.ends``."""
        check_level(level)
        alternative = choice("alternative", alternative, _ALTERNATIVES)
        methods = _BAYESIAN if self.bayesian else _CLASSICAL
        default = "percentile" if self.bayesian or not self._samples else "expanded"
        name = default if method is None else str(method).lower()
        if self.bayesian and name == "bca":
            raise ValueError(
                "BCa would correct a posterior's skew twice. Use 'percentile' or 'hdi'."
            )
        choice("method", name, methods)
        if name == "hdi" and alternative != "two-sided":
            raise ValueError("A highest-density interval is two-sided. Use method='percentile'.")
        return name, (methods[name], level, alternative)
