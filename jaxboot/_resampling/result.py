"""What a bootstrap returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._backend import is_eager, is_traced, static
from jaxboot._inputs import AnyArray, check_choice, check_level, namespace
from jaxboot._layout import Layout, flatten
from jaxboot._order import finite_quantiles
from jaxboot._resampling.data import Source
from jaxboot._resampling.drawing import Draws
from jaxboot._resampling.sample import Sample
from jaxboot._summary import Interval, Summary, warn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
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
    """How many rows ``nan_policy="omit"`` dropped."""
    _layout: Layout = static()
    _column_names: tuple[str, ...] | None = static()
    bayesian: bool = static()

    @property
    def estimate(self) -> Any:
        """The statistic of the data."""
        return self._layout.unflatten(self._estimate)

    @property
    def replicates(self) -> Any:
        """The statistic of each resample, along a first axis."""
        return self._layout.unflatten(self._replicates)

    @property
    def standard_error(self) -> Any:
        """The standard deviation of the replicates."""
        return self._layout.unflatten(self._standard_error)

    @property
    def num_undefined(self) -> Any:
        """How many replicates are NaN or infinite."""
        return self._layout.unflatten(self._num_undefined)

    @property
    def degenerate(self) -> Any:
        """Whether all replicates are equal, so that they say nothing of the uncertainty."""
        return self._layout.unflatten(self._standard_error == 0)

    @property
    def num_resamples(self) -> int:
        return self._replicates.shape[-2]

    def interval(self, level: float = 0.95, method: str = "percentile") -> Interval:
        """An interval for each entry of the statistic."""
        check_level(level)
        check_choice("method", method, ("percentile",))

        def ends(result: Result) -> AnyArray:
            tail = (1 - level) / 2
            xp = namespace(result._replicates, level)
            return finite_quantiles(result._replicates, xp.asarray([[tail], [1 - tail]]))

        both = self._compute(ends)
        return Interval(*(self._layout.unflatten(both[..., i, :]) for i in range(2)))

    def summary(self, level: float = 0.95, method: str = "percentile") -> Summary:
        """A table with a row for each entry of the statistic."""
        if is_traced(self) or self._estimate.ndim > 1:
            raise TypeError("summary needs one concrete result: call it outside jit and vmap.")
        low, high = (
            np.asarray(flatten(end, self._estimate.dtype)) for end in self.interval(level, method)
        )
        error = np.asarray(self._standard_error)
        columns = {"estimate": np.asarray(self._estimate), "standard_error": error}
        columns |= {"low": low, "high": high}
        title = f"{self._title()}; {100 * level:g}% {method} interval"
        return Summary(title, self._labels(), columns, self._notes(), error)

    def __repr__(self) -> str:
        if not isinstance(self._estimate, np.ndarray | jax.Array):
            return object.__repr__(self)
        if is_traced(self) or self._estimate.ndim > 1:
            return f"<{self._title()}; traced or batched>"
        error = np.asarray(self._standard_error)
        columns = {"estimate": np.asarray(self._estimate), "standard_error": error}
        return repr(Summary(self._title(), self._labels(), columns, self._notes(), error))

    def _title(self) -> str:
        kind = "Bayesian bootstrap" if self.bayesian else "Bootstrap"
        return f"{kind} of {self._samples[0].statistic.name}, {self.num_resamples:,} resamples"

    def _labels(self) -> list[str]:
        names = self._column_names
        if names is not None and self._layout.shapes in (((len(names),),), ((),) * len(names)):
            return list(names)
        return self._layout.names(self._samples[0].statistic.name)

    def _doubts(self) -> list[str]:
        undefined, error = np.asarray(self._num_undefined), np.asarray(self._standard_error)
        doubts = []
        if undefined.any():
            doubts.append(
                f"The statistic is undefined (NaN or infinite) on {undefined.max():,} of "
                f"{self.num_resamples:,} resamples ({undefined.max() / self.num_resamples:.1%})"
                f"{self._which(undefined > 0)}. Standard errors and intervals describe the rest."
            )
        if (error == 0).any():
            doubts.append(
                f"The distribution is degenerate{self._which(error == 0)}: every resample gives "
                "the same value, which says nothing of the uncertainty."
            )
        return doubts

    def _notes(self) -> list[str]:
        omitted = [f"Rows with missing values omitted: {int(self.num_omitted):,}."]
        return self._doubts() + (omitted if self.num_omitted else [])

    def _which(self, affected: np.ndarray) -> str:
        if affected.size == 1:
            return ""
        labels = [label for label, hit in zip(self._labels(), affected, strict=True) if hit]
        return f" for {', '.join(labels[:5])}" + (
            f" and {len(labels) - 5} more" * (len(labels) > 5)
        )

    def _compute(self, function: Callable[["Result"], AnyArray], *inputs: Any) -> AnyArray:
        """Apply ``function`` to each result of a batch, and on the host where that is possible."""
        if self._estimate.ndim > 1:
            return jax.vmap(lambda result: result._compute(function))(self)
        if not is_eager(self, inputs):
            return function(jax.tree.map(jnp.asarray, self))
        if isinstance(self._replicates, np.ndarray):
            return function(self)
        host = jax.tree.map(np.asarray, self)
        flat = {name: getattr(host, name).astype(float) for name in ("_estimate", "_replicates")}
        value = np.asarray(function(dataclasses.replace(host, **flat)), self._estimate.dtype)
        return jax.device_put(value, next(iter(self._replicates.devices())))


def _spread(replicates: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The standard deviation of each column's finite entries, and the number of the others."""
    xp, size = namespace(replicates), len(replicates)
    if xp is np:
        # Two sums with no temporary array will do, unless they cancel or a replicate is NaN.
        squares = np.einsum("ij,ij->j", replicates, replicates)
        variation = squares - replicates.sum(0) ** 2 / size
        if (variation > 1e-5 * squares).all():
            return np.sqrt(variation / (size - 1)), np.zeros(len(squares), int)
    finite = xp.isfinite(replicates)
    count = finite.sum(0)
    mean = xp.where(finite, replicates, 0).sum(0) / count.astype(replicates.dtype)
    deviations = xp.where(finite, replicates - mean[None], 0)
    # Squares of float32 deviations of 1e-25 or 1e25 would leave its range.
    unit = xp.abs(deviations).max(0)
    squares = ((deviations / xp.where(unit > 0, unit, 1)[None]) ** 2).sum(0)
    deviation = unit * xp.sqrt(xp.where(unit > 0, squares, 1) / (count - 1).astype(unit.dtype))
    rounding = 8 * xp.finfo(replicates.dtype).eps * xp.abs(mean)
    deviation = xp.where(deviation <= rounding, 0, deviation)
    return xp.where(count > 1, deviation, np.nan), len(replicates) - count


def _restore(origin: AnyArray, estimate: AnyArray, replicates: AnyArray) -> tuple[AnyArray, ...]:
    error, num_undefined = _spread(replicates)
    replicates += namespace(replicates).atleast_2d(origin)
    return origin + estimate, replicates, error, num_undefined


@jax.jit(static_argnames="dtype")
def _restore_in_jax(*parts: AnyArray, dtype: np.dtype) -> tuple[AnyArray, ...]:
    *floats, num_undefined = _restore(*parts)
    return *(array.astype(dtype) for array in floats), num_undefined.astype(jnp.int32)


def make_result(draws: Draws, source: Source, bayesian: bool) -> Result:
    """The spread is measured before the origin is added, which may round it away."""
    parts = draws.origin, draws.estimate, draws.replicates
    if is_traced(parts):
        arrays = _restore_in_jax(*parts, dtype=draws.replicates.dtype)
    elif source.device is None:
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            arrays = _restore(*parts)
    else:
        with jax.enable_x64(True):
            arrays = _restore_in_jax(*parts, dtype=source.dtype)
    estimate, replicates, error, num_undefined = arrays
    result = Result(
        estimate,
        replicates,
        error,
        num_undefined,
        draws.samples,
        source.num_omitted,
        draws.layout,
        source.column_names,
        bayesian,
    )
    if not is_traced(arrays):
        for doubt in result._doubts():
            warn(doubt)
    return result
