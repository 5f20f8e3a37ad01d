"""What a bootstrap returns."""

import functools
import operator
from collections.abc import Callable, Iterator
from functools import cached_property
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.arrays import as_numbers
from jaxboot._core.hardware import runs_now
from jaxboot._core.mode import Mode, home_of
from jaxboot._core.options import check_level, check_size, choice, require
from jaxboot._core.report import Interval, Summary, read_only, require_one, some_of, warn
from jaxboot._core.residence import (
    brought_back,
    for_a_trace,
    for_pickle,
    is_resident,
    precise,
    together,
)
from jaxboot._core.settings import entry_points
from jaxboot._core.trees import Layout, Tree, flatten, static
from jaxboot._core.types import FLOAT64, AnyArray, PyTree, is_traced, namespace
from jaxboot._resampling import cautions, effects, expanded, intervals, permutation
from jaxboot._resampling.influence import Influence, influence_of
from jaxboot._resampling.intervals import Method, Table
from jaxboot._resampling.sample import Sample
from jaxboot._resampling.studentized import with_errors
from jaxboot._resampling.widening import widening_of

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

Report = Callable[[str], None] | None


@entry_points
class Result(Tree):
    """The replicates of a statistic, and what follows from them. It is a pytree.

    Resamples on which the statistic is NaN or infinite stay in ``replicates``, are counted in
    ``num_undefined``, and are left out of everything else.

    >>> result = jb.bootstrap(0, [1.865, 3.053, 1.401, 0.569, 4.132])
    >>> print(f"{result.estimate:.3f} +- {result.standard_error:.1f}")
    2.204 +- 0.6
    """

    _estimate: AnyArray
    _replicates: AnyArray
    _standard_error: AnyArray
    _num_undefined: AnyArray
    _samples: tuple[Sample, ...]
    num_omitted: AnyArray
    """How many rows ``nan_policy="omit"`` left out; of several metrics, a count for each."""
    _layout: Layout = static()
    _column_names: tuple[str, ...] | None = static()
    _design_warnings: tuple[str, ...] = static()
    _effect: str | None = static()
    _name: str
    bayesian: bool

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
    def bias(self) -> PyTree:
        """The mean of the replicates less the estimate."""

        def mean_shift(table: Table) -> AnyArray:
            xp, shifts = namespace(table), table.replicates - table.estimate[None]
            return xp.where(xp.isfinite(shifts), shifts, 0).sum(0) / xp.isfinite(shifts).sum(0)

        return self._layout.unflatten(self._compute(mean_shift))

    @property
    def covariance(self) -> AnyArray:
        """Of the statistic's entries, in the order of the summary's rows."""
        advice = "Take it of the metrics that matter, from result.replicates."
        check_size("The covariance", self._layout.size**2, 2**30, advice)

        def matrix(table: Table) -> AnyArray:
            xp = namespace(table)
            whole = xp.isfinite(table.replicates).all(1, keepdims=True)
            shifts = xp.where(whole, table.replicates - table.estimate[None], 0)
            centred = xp.where(whole, shifts - shifts.sum(0, keepdims=True) / whole.sum(), 0)
            with jax.default_matmul_precision("highest"):
                return centred.T @ centred / (whole.sum() - 1)

        return self._compute(matrix)

    @property
    def acceleration(self) -> PyTree:
        """BCa's measure of skewness, from the influence of each unit on the statistic."""
        return self._layout.unflatten(
            self._compute(lambda table: table.acceleration.copy(), "bca", report=None)
        )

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
        method, ends = self._interval_method(level, method, alternative)
        return self._as_interval(self._compute(ends, method, level))

    def interval_error(
        self, level: float = 0.95, method: str | None = None, alternative: str = "two-sided"
    ) -> Interval:
        """The Monte Carlo standard error of each end of that interval.

        Four times the resamples would halve it.
        """
        require_one("interval_error", self._is_one)
        method, ends = self._interval_method(level, method, alternative)
        errors = functools.partial(intervals.monte_carlo_errors, ends)
        return self._as_interval(self._compute(errors, method, report=None))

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
        named = functools.partial(intervals.band, methods[method])
        band = functools.partial(expanded.band if method == "expanded" else named, level=level)
        return self._as_interval(self._compute(band, method, level))

    def p_value(
        self, null: PyTree = None, alternative: str = "two-sided", method: str | None = None
    ) -> PyTree:
        """For the hypothesis that the statistic equals ``null``: where the interval reaches it.

        Args:
            null: 0 by default, or 1 for ``effect="ratio"``.
            method: ``"expanded"``, ``"bca"`` or ``"percentile"``, with the default of ``interval``.
                For ``compare``, also ``"permutation"``: a test of no effect that reshuffles the
                groups ``num_resamples`` times and studentizes each difference.
        """
        if self.bayesian:
            raise TypeError("A posterior has no p-value. Use probability(above=...).")
        alternative = choice("alternative", alternative, _ALTERNATIVES)
        method = method or ("expanded" if self._samples else "percentile")
        method = choice("method", method, ("expanded", "bca", "percentile", "permutation"))
        value = self._flat("null", effects.no_effect(self._effect) if null is None else null)
        if method == "permutation":
            return self._layout.unflatten(self._permutation_test(value, alternative))
        invert = expanded.p_value if method == "expanded" else intervals.p_value
        test = functools.partial(invert, null=value, alternative=alternative)
        return self._layout.unflatten(self._compute(test, method, value))

    def probability(self, *, above: PyTree = -np.inf, below: PyTree = np.inf) -> PyTree:
        """The posterior probability that the statistic lies strictly between the two."""
        if not self.bayesian:
            raise TypeError("Only the Bayesian bootstrap gives probabilities. Use p_value().")
        low, high = self._flat("above", above), self._flat("below", below)

        def share(table: Table) -> AnyArray:
            if table.report and not is_traced(table):
                for caution in cautions.about_spread(table.standard_error, self._which):
                    table.report(caution)
            inside = (table.replicates > low[None]) & (table.replicates < high[None])
            return inside.sum(0) / namespace(table).isfinite(table.replicates).sum(0)

        return self._layout.unflatten(self._compute(share, "percentile", low, high))

    def summary(self, level: float = 0.95, method: str | None = None) -> Summary:
        """A row for each entry. ``mc_error`` is the larger Monte Carlo error of the two ends."""
        require_one("summary", self._is_one)
        method, ends = self._interval_method(level, method, "two-sided")
        notes = self._notes()
        with np.errstate(all="ignore"), precise(self):
            table = self._table(method, np, notes.append)
            low, high = ends(table)
            errors = intervals.monte_carlo_errors(ends, table)
        columns = {"estimate": table.estimate.copy(), "standard_error": table.standard_error.copy()}
        columns |= {"low": low, "high": high, "mc_error": errors.max(0)}
        title = f"{self._title()}; {100 * level:g}% {method.replace('bca', 'BCa')} interval"
        return Summary(title, self._labels(), columns, notes, table.standard_error)

    def __repr__(self) -> str:
        if not isinstance(self._estimate, np.ndarray | jax.Array):
            return object.__repr__(self)
        if is_traced(self) or self._estimate.ndim > 1:
            return f"<{self._title()}; traced or batched>"
        error = np.asarray(self._standard_error)
        columns = {"estimate": np.asarray(self._estimate), "standard_error": error}
        return repr(Summary(self._title(), self._labels(), columns, self._notes(), error))

    def __getstate__(self) -> dict[str, PyTree]:
        return for_pickle(vars(self._replace()))

    def _shaped(self, rows: AnyArray) -> PyTree:
        """As the statistic is. NumPy does it where it can, since JAX would compile."""
        if isinstance(self._estimate, np.ndarray) and not is_traced(rows):
            return self._layout.unflatten(read_only(np.asarray(rows)))
        mode = Mode.of(rows, home=home_of(rows))
        if not mode.eager or is_resident(rows):
            return self._layout.unflatten(rows)
        return mode.deliver(self._layout.unflatten(np.asarray(rows)))

    def _title(self) -> str:
        classical = "Bootstrap" if self._samples else "Poisson bootstrap"
        kind = "Bayesian bootstrap" if self.bayesian else classical
        effect = f", {effects.DESCRIPTIONS[self._effect]}" if self._effect else ""
        return f"{kind} of {self._name}{effect}, {self.num_resamples:,} resamples"

    def _labels(self) -> list[str]:
        names = self._column_names
        if names is not None and self._layout.shapes in (((len(names),),), ((),) * len(names)):
            return list(names)
        return self._layout.names(self._name)

    def _warnings(self) -> list[str]:
        undefined, error = np.asarray(self._num_undefined), np.asarray(self._standard_error)
        return [
            *self._design_warnings,
            *cautions.about_replicates(undefined, self.num_resamples, self._which),
            *cautions.about_spread(error, self._which),
        ]

    def _notes(self) -> list[str]:
        return [*self._warnings(), *cautions.about_omissions(self.num_omitted, self._column_names)]

    def _which(self, affected: np.ndarray) -> str:
        return "" if affected.size == 1 else f" for {some_of(self._labels(), affected)}"

    @property
    def _is_one(self) -> bool:
        return runs_now(self) and self._estimate.ndim == 1

    def _flat(self, name: str, value: PyTree) -> AnyArray:
        """One number, or values shaped as the statistic, as a row."""
        if len(self._layout.shapes) > 1 and not np.isscalar(value) and not hasattr(value, "shape"):
            value = flatten(value, float)
        array = as_numbers(name, value).ravel()
        if array.size not in (1, self._layout.size):
            raise ValueError(f"{name} must be one number, or be shaped as the statistic.")
        return array

    def _as_interval(self, both: AnyArray) -> Interval:
        return Interval(*(self._layout.unflatten(both[..., i, :]) for i in range(2)))

    def _interval_method(
        self, level: float, method: str | None, alternative: str
    ) -> tuple[str, Callable[[Table], AnyArray]]:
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
        return name, functools.partial(
            intervals.ends, methods[name], level=level, alternative=alternative
        )

    def _compute(
        self,
        function: Callable[[Table], AnyArray],
        method: str | None = None,
        *inputs: PyTree,
        report: Report = warn,
    ) -> AnyArray:
        """Apply ``function`` to each result of a batch, and on the host where that is possible."""
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result._compute(function, method))(self)
        mode = Mode.of(self, inputs, home=home_of(self._estimate))
        with np.errstate(all="ignore"), precise(self):
            result = self if mode.eager else for_a_trace(self)
            value = mode.fetch(function(result._table(method, mode.xp, report)))
        return self._delivered(value, mode)

    def _delivered(self, value: AnyArray, mode: Mode) -> AnyArray:
        return value if mode.home is None else mode.deliver(value.astype(self._estimate.dtype))

    def _table(self, method: str | None, xp: ModuleType, report: Report) -> Table:
        """With what ``method`` needs. Any method brings the reasons to doubt it."""
        arrays = self._estimate, self._replicates, self._standard_error
        estimate, replicates, error = map(xp.asarray, arrays) if xp is jnp else brought_back(arrays)
        table = Table(
            xp.asarray(estimate), replicates, xp.asarray(error), self._rounding(), report=report
        )
        if method in ("expanded", "bca", "studentized") and not self._samples:
            raise ValueError(f"{method} needs the rows, and these were streamed or sharded.")
        if method in ("expanded", "bca"):
            parts = self._remembered(self._influences, xp)
            estimates = [xp.asarray(sample.estimate) for sample in self._samples]
            estimates = estimates if xp is np else jax.lax.stop_gradient(estimates)
            acceleration = xp.asarray(effects.acceleration(self._effect, estimates, parts))
            table = table._replace(acceleration=acceleration)
            if method == "expanded":
                about = self._effect, table.standard_error, self._layout, xp
                table = table._replace(widening=widening_of(self._samples, parts, *about))
        if method == "studentized":
            pivots, error = self._remembered(self._studentize, xp)
            if xp is np and ((error == 0) & (table.standard_error > 0)).any():
                raise ValueError(
                    "The statistic's influence values are all 0, as for a quantile of tied data or "
                    "one inside your own function, so it cannot be studentized. Use the default."
                )
            table = table._replace(pivots=pivots, pivot_error=error)
        if report and method:
            for caution in self._cautions(table, method):
                report(caution)
        return table

    def _cautions(self, table: Table, method: str) -> Iterator[str]:
        if method not in ("expanded", "studentized"):
            yield from cautions.about_clusters(self._samples, self.bayesian)
        if table.xp is np:
            yield from cautions.about_arms(table, self._samples, self._which)
            yield from cautions.about_position(table, self._which)

    def _permutation_test(self, null: AnyArray, alternative: str) -> AnyArray:
        if self._effect is None:
            raise ValueError("A permutation test needs two groups. Use jb.compare.")
        none = effects.no_effect(self._effect)
        valid = require(
            (null == none).all(), f"A permutation test has one null: no effect, which is {none:g}."
        )
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result._permutation_test(null, alternative))(self)
        control, mode = self._samples[0], Mode.of(self, null, home=home_of(self._estimate))
        # A ratio to a negative control falls as the difference rises.
        falls = mode.fetch(control.estimate) < 0 if self._effect == "ratio" else False
        samples = (
            together(brought_back(self._samples)) if mode.eager else for_a_trace(self._samples)
        )
        with precise(self):
            greater, less, both = permutation.p_values(samples[0], samples[1], self.num_resamples)
        one_sided = mode.xp.where(falls ^ (alternative == "less"), less, greater)
        chosen = both if alternative == "two-sided" else one_sided
        return self._delivered(mode.xp.where(valid, chosen, np.nan), mode)

    def _rounding(self) -> AnyArray:
        """Beside an outlier, float32's share of the spread would span resamples without it."""
        if {sample.dtype for sample in self._samples} == {FLOAT64}:
            return 1e-11
        flags = brought_back([sample.has_outlier for sample in self._samples])
        outlier = functools.reduce(operator.or_, flags, False)
        return namespace(outlier).where(outlier, np.float32(1e-11), np.float32(3e-5))

    def _remembered(self, compute: Callable[[ModuleType], PyTree], xp: ModuleType) -> PyTree:
        """Costly and fixed, so it is kept, unless it belongs to a trace."""
        if xp is jnp:
            return compute(xp)
        if compute.__name__ not in self._memory:
            self._memory[compute.__name__] = compute(xp)
        return self._memory[compute.__name__]

    @cached_property
    def _memory(self) -> dict[str, PyTree]:
        return {}

    def _influences(self, xp: ModuleType) -> list[Influence]:
        return list(map(influence_of, self._samples))

    def _studentize(self, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
        parts = [with_errors(sample, self.num_resamples) for sample in self._samples]
        values, errors = zip(*parts, strict=True)
        with precise(parts):
            error = effects.pooled_error(self._effect, values, errors)
            pivots = intervals.pivots(effects.combine(self._effect, values), error)
            return pivots, xp.asarray(error[0])
