"""What a result holds, and the table that it gathers from that for each question."""

import functools
import operator
from collections.abc import Callable, Iterator
from functools import cached_property
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.mode import Mode, home_of
from jaxboot._core.options import require
from jaxboot._core.report import some_of, warn
from jaxboot._core.residence import (
    brought_back,
    for_a_trace,
    for_pickle,
    precise,
    together,
)
from jaxboot._core.trees import Layout, Tree, static
from jaxboot._core.types import FLOAT64, AnyArray, PyTree, namespace
from jaxboot._resampling import cautions, effects, intervals, permutation
from jaxboot._resampling.influence import Influence, influence_of
from jaxboot._resampling.intervals import Table
from jaxboot._resampling.sample import Sample
from jaxboot._resampling.studentized import with_errors
from jaxboot._resampling.widening import widening_of

Report = Callable[[str], None] | None


class Replicated(Tree):
    """Flat arrays, with a last axis for the statistic's entries."""

    _estimate: AnyArray
    _replicates: AnyArray
    _standard_error: AnyArray
    _num_undefined: AnyArray
    _samples: tuple[Sample, ...]
    _layout: Layout = static()
    _column_names: tuple[str, ...] | None = static()
    _effect: str | None = static()
    _name: str
    bayesian: bool

    def __getstate__(self) -> dict[str, PyTree]:
        return for_pickle(vars(self._replace()))

    def _labels(self) -> list[str]:
        names = self._column_names
        if names is not None and self._layout.shapes in (((len(names),),), ((),) * len(names)):
            return list(names)
        return self._layout.names(self._name)

    def _which(self, affected: np.ndarray) -> str:
        return "" if affected.size == 1 else f" for {some_of(self._labels(), affected)}"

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
            greater, less, both = permutation.p_values(
                samples[0], samples[1], self._replicates.shape[-2]
            )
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
        parts = [with_errors(sample, self._replicates.shape[-2]) for sample in self._samples]
        values, errors = zip(*parts, strict=True)
        with precise(parts):
            error = effects.pooled_error(self._effect, values, errors)
            pivots = intervals.pivots(effects.combine(self._effect, values), error)
            return pivots, xp.asarray(error[0])
