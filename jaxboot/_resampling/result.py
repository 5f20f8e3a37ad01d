"""What a bootstrap returns."""

import functools
import operator
from collections.abc import Callable
from functools import cached_property
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.arrays import as_numbers
from jaxboot._core.hardware import runs_now
from jaxboot._core.mode import Mode, home_of
from jaxboot._core.options import check_level, check_size, choice
from jaxboot._core.report import Interval, Summary, read_only, require_one, some_of, warn
from jaxboot._core.settings import entry_points
from jaxboot._core.trees import Layout, Tree, flatten, static
from jaxboot._core.types import FLOAT64, AnyArray, PyTree, is_traced, namespace
from jaxboot._resampling import effects, intervals
from jaxboot._resampling.influence import influence_of, with_errors
from jaxboot._resampling.intervals import Table
from jaxboot._resampling.sample import Sample

_ALTERNATIVES = "two-sided", "less", "greater"
# With fewer, a 95% interval of a mean covers under 90% even on normal data.
_ENOUGH_CLUSTERS = 10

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
        return self._layout.unflatten(self._compute(lambda table: table.acceleration.copy(), "bca"))

    def interval(
        self, level: float = 0.95, method: str | None = None, alternative: str = "two-sided"
    ) -> Interval:
        """An interval for each entry of the statistic.

        Args:
            method: For the classical bootstrap ``"bca"`` (the default), ``"percentile"``,
                ``"basic"``, ``"normal"`` or ``"studentized"``. For the Bayesian one
                ``"percentile"`` (the default) or ``"hdi"``. Streamed rows are not kept, so
                their default is ``"percentile"``.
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

    def simultaneous_interval(self, level: float = 0.95) -> Interval:
        """A symmetric band that covers all entries of the statistic at once."""
        check_level(level)
        band = functools.partial(intervals.simultaneous, level=level)
        return self._as_interval(self._compute(band, None, level))

    def p_value(
        self, null: PyTree = None, alternative: str = "two-sided", method: str | None = None
    ) -> PyTree:
        """For the hypothesis that the statistic equals ``null``, by inverting an interval.

        Args:
            null: 0 by default, or 1 for ``effect="ratio"``.
            method: ``"bca"`` or ``"percentile"``, with the default of ``interval``.
        """
        if self.bayesian:
            raise TypeError("A posterior has no p-value. Use probability(above=...).")
        alternative = choice("alternative", alternative, _ALTERNATIVES)
        method = method or ("bca" if self._samples else "percentile")
        method = choice("method", method, ("bca", "percentile"))
        value = self._flat("null", float(self._effect == "ratio") if null is None else null)

        def test(table: Table) -> AnyArray:
            return intervals.p_value(table._replace(rounding=self._rounding()), value, alternative)

        return self._layout.unflatten(self._compute(test, method, value))

    def probability(self, *, above: PyTree = -np.inf, below: PyTree = np.inf) -> PyTree:
        """The posterior probability that the statistic lies strictly between the two."""
        if not self.bayesian:
            raise TypeError("Only the Bayesian bootstrap gives probabilities. Use p_value().")
        low, high = self._flat("above", above), self._flat("below", below)

        def share(table: Table) -> AnyArray:
            inside = (table.replicates > low[None]) & (table.replicates < high[None])
            return inside.sum(0) / namespace(table).isfinite(table.replicates).sum(0)

        return self._layout.unflatten(self._compute(share, None, low, high))

    def summary(self, level: float = 0.95, method: str | None = None) -> Summary:
        """A row for each entry. ``mc_error`` is the larger Monte Carlo error of the two ends."""
        require_one("summary", self._is_one)
        method, ends = self._interval_method(level, method, "two-sided")
        notes = self._notes()
        with np.errstate(all="ignore"):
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

    def _shaped(self, rows: AnyArray) -> PyTree:
        """As the statistic is. NumPy does it for a CPU's arrays, since JAX would compile."""
        mode = Mode.of(rows, home=home_of(rows))
        if not mode.on_host:
            return self._layout.unflatten(rows)
        return mode.deliver(self._layout.unflatten(read_only(np.asarray(rows))))

    def _title(self) -> str:
        classical = "Bootstrap" if self._samples else "Poisson bootstrap"
        kind = "Bayesian bootstrap" if self.bayesian else classical
        effect = {None: "", "difference": ", treatment - control", "ratio": ", treatment / control"}
        return f"{kind} of {self._name}{effect[self._effect]}, {self.num_resamples:,} resamples"

    def _labels(self) -> list[str]:
        names = self._column_names
        if names is not None and self._layout.shapes in (((len(names),),), ((),) * len(names)):
            return list(names)
        return self._layout.names(self._name)

    def _warnings(self) -> list[str]:
        undefined, error = np.asarray(self._num_undefined), np.asarray(self._standard_error)
        warnings = list(self._design_warnings)
        if undefined.any():
            warnings.append(
                f"The statistic is undefined (NaN or infinite) on {undefined.max():,} of "
                f"{self.num_resamples:,} resamples ({undefined.max() / self.num_resamples:.1%})"
                f"{self._which(undefined > 0)}. Standard errors and intervals describe the rest."
            )
        if (error == 0).any():
            warnings.append(
                f"The distribution is degenerate{self._which(error == 0)}: every resample gives "
                "the same value, which says nothing of the uncertainty."
            )
        return warnings

    def _notes(self) -> list[str]:
        counts = np.ravel(self.num_omitted)
        if not counts.any():
            return self._warnings()
        omitted = f"{counts[0]:,}"
        if np.ptp(counts):
            names = list(self._column_names or ())
            names = (
                names if len(names) == len(counts) else [f"column {i}" for i in range(len(counts))]
            )
            omitted = some_of(
                [f"{n:,} for {name}" for n, name in zip(counts, names, strict=True)], counts
            )
        return [*self._warnings(), f"Rows with missing values omitted: {omitted}."]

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
        methods = intervals.BAYESIAN if self.bayesian else intervals.CLASSICAL
        default = "percentile" if self.bayesian or not self._samples else "bca"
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
        with np.errstate(all="ignore"):
            value = function(self._table(method, mode.xp, report))
        return value if mode.home is None else mode.deliver(value.astype(self._estimate.dtype))

    def _table(self, method: str | None, xp: ModuleType, report: Report) -> Table:
        arrays = self._estimate, self._replicates, self._standard_error
        table = Table(*map(xp.asarray, arrays))._replace(report=report)
        if report and method not in (None, "studentized"):
            self._report_few_clusters(report)
        if method in ("bca", "studentized") and not self._samples:
            raise ValueError(f"{method} needs the rows, and these were streamed or sharded.")
        if method == "bca":
            acceleration = xp.asarray(self._remembered(self._accelerate, xp))
            return table._replace(rounding=self._rounding(), acceleration=acceleration)
        if method == "studentized":
            pivots, error = map(xp.asarray, self._remembered(self._studentize, xp))
            if xp is np and ((error == 0) & (table.standard_error > 0)).any():
                raise ValueError(
                    "The statistic's influence values are all 0, as for a quantile of tied data or "
                    "one inside your own function, so it cannot be studentized. Use 'bca'."
                )
            return table._replace(pivots=pivots, pivot_error=error)
        return table

    def _rounding(self) -> AnyArray:
        """Beside an outlier, float32's share of the spread would span resamples without it."""
        if {sample.dtype for sample in self._samples} == {FLOAT64}:
            return 1e-11
        outlier = functools.reduce(
            operator.or_, (sample.has_outlier for sample in self._samples), False
        )
        return namespace(outlier).where(outlier, np.float32(1e-11), np.float32(3e-5))

    def _report_few_clusters(self, report: Callable[[str], None]) -> None:
        designs = (sample.design for sample in self._samples)
        counts = [design.scheme.size for design in designs if design.unit_of_row is not None]
        if counts and min(counts) < _ENOUGH_CLUSTERS:
            remedy = "" if self.bayesian else " A studentized interval suffers least."
            report(
                f"{min(counts)} clusters are a sample of {min(counts)}, however many rows they "
                f"hold, and so small a sample makes intervals too narrow.{remedy}"
            )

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

    def _accelerate(self, xp: ModuleType) -> AnyArray:
        estimates = [xp.asarray(sample.estimate) for sample in self._samples]
        return effects.acceleration(self._effect, estimates, list(map(influence_of, self._samples)))

    def _studentize(self, xp: ModuleType) -> tuple[AnyArray, AnyArray]:
        parts = [with_errors(sample, self.num_resamples) for sample in self._samples]
        values, errors = zip(*parts, strict=True)
        error = effects.pooled_error(self._effect, values, errors)
        return intervals.pivots(effects.combine(self._effect, values), error), error[0]
