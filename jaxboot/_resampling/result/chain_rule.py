"""A function of a statistic: its values, and its slopes for the chain rule."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import cast

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.execution.runner import Runner
from jaxboot._core.functions.adapter import Adapted, adapt
from jaxboot._core.functions.bound import Function
from jaxboot._core.functions.footprint import bounded_vmap
from jaxboot._core.tree import Layout, flatten
from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot._resampling.draw.replicators import check_replicates
from jaxboot._resampling.infer import effects
from jaxboot._resampling.infer.slopes import Matrix, Picks, Slopes, Tangents
from jaxboot._resampling.sample.sample import Derived, Sample
from jaxboot.stats import Caller

_NAME = "the function given to map"
_EXAMPLES = 64
_LARGEST_JACOBIAN = 2**20


class Mapping:
    """A user's function of one group's entries. Its arrays have axes (group, entry) last."""

    layout: Layout  # of its output
    flat: Function | None = None  # from row to row, if JAX can trace it

    def values(self, rows: AnyArray, num_required: int) -> AnyArray:
        """Apply it to each row, of which the first is the estimate.

        It need not be defined after the first ``num_required``.
        """
        raise NotImplementedError

    def total_slopes(self) -> AnyArray:
        """Return its derivative as all inputs rise together, once ``values`` has been called."""
        raise NotImplementedError

    def slopes(self) -> list[Slopes]:
        """Return its whole derivative in each group, once ``values`` has been called."""
        raise NotImplementedError


def mapping_of(
    function: Function,
    layout: Layout,
    estimate: AnyArray,
    replicates: AnyArray,
    error: AnyArray,
    mode: Mode,
) -> Mapping:
    xp, (count, num_groups, size) = mode.xp, replicates.shape
    example = layout.unflatten(estimate[xp.isfinite(estimate).all(1).argmax()])
    adapted = adapt(_NAME, function, example, may_use_host=mode.eager)
    if mode.eager:
        some = replicates[:_EXAMPLES].reshape(-1, size)[:_EXAMPLES]
        adapted = adapted.verified(function, lambda: [(layout.unflatten(row),) for row in some])
    mapping: Mapping
    if adapted.on_host:
        mapping = _OnHost(function, layout, example, estimate, error, mode)
    else:
        mapping = _Compiled(function, adapted, layout, estimate, mode)
    check_replicates(count, num_groups * mapping.layout.size)
    return mapping


class _Compiled(Mapping):
    flat: Function

    def __init__(
        self, function: Function, adapted: Adapted, layout: Layout, estimate: AnyArray, mode: Mode
    ) -> None:
        self.layout = Layout.of(adapted.trace.outputs)
        if not self.layout.size:
            raise TypeError(f"{_NAME.capitalize()} must return real numbers.")
        self.flat = Function.of(_of_row, function, adapted, layout)
        self._estimate, self._mode = estimate, mode
        self._closes_over_tracers = adapted.closes_over_tracers

    def values(self, rows: AnyArray, num_required: int) -> AnyArray:
        is_small = rows.shape[-1] * self.layout.size <= _LARGEST_JACOBIAN
        arguments = self.flat, rows.reshape(-1, rows.shape[-1]), self._estimate, is_small
        # A kernel's cache must not hold on to a function that closes over tracers.
        found = _in_jax(*arguments) if self._closes_over_tracers else _in_a_kernel(*arguments)
        if not self._closes_over_tracers:
            found = self._mode.fetch(found)
        values, self._total_slopes, self._jacobians = found
        return values.reshape(*rows.shape[:-1], -1)

    def total_slopes(self) -> AnyArray:
        return self._total_slopes

    def slopes(self) -> list[Slopes]:
        if self._jacobians is None:
            return [Tangents(self.flat, point) for point in self._estimate]
        return [Matrix(namespace(each).nan_to_num(each)) for each in self._jacobians]


def _of_row(row: AnyArray, function: Function, adapted: Adapted, layout: Layout) -> AnyArray:
    return flatten(adapted.call(function, layout.unflatten(row)), row.dtype)


def _in_jax(
    flat: Function, rows: AnyArray, estimate: AnyArray, with_jacobians: bool
) -> tuple[AnyArray, AnyArray, OptionalArray]:
    values, points = bounded_vmap(flat, rows), jax.lax.stop_gradient(estimate)
    total_slopes = jax.jvp(jax.vmap(flat), (points,), (jax.numpy.ones_like(points),))[1]
    return values, total_slopes, jax.vmap(jax.jacfwd(flat))(points) if with_jacobians else None


_in_a_kernel = Kernel(_in_jax, ("with_jacobians",))


class _OnHost(Mapping):
    """Its slopes are central differences, over a thousandth of a standard error."""

    def __init__(
        self,
        function: Function,
        layout: Layout,
        example: PyTree,
        estimate: AnyArray,
        error: AnyArray,
        mode: Mode,
    ) -> None:
        self._caller = Caller(_NAME, lambda _, row: function(layout.unflatten(row.copy())), ())
        self.layout = Layout.of(self._caller(None, flatten(example, estimate.dtype)))
        self._caller.layout = self.layout
        self._estimate, self._mode = estimate, mode
        self._steps = 1e-3 * np.where(error > 0, error, 1)

    def values(self, rows: AnyArray, num_required: int) -> AnyArray:
        values: list[list[AnyArray]] = []

        def at(row: AnyArray, is_required: bool) -> AnyArray:
            # Nor need it be defined for a group that has no resamples.
            with nullcontext() if is_required and np.isfinite(row).all() else suppress(Exception):
                return self._caller.row(None, row)
            return np.full(self.layout.size, np.nan)

        def advance(_: None, first: int, last: int) -> None:
            values.extend(
                [at(row, i < num_required) for row in rows[i]] for i in range(first, last)
            )

        [_] = Runner(self._mode, "mapping").run(advance, [None], [len(rows)])
        return np.array(values)

    def _differences(self, shifts: AnyArray) -> AnyArray:
        above, below = (self.values(self._estimate + side * shifts, 0) for side in (1, -1))
        return (above - below) / 2

    def total_slopes(self) -> AnyArray:
        step = self._steps.min(1, keepdims=True)
        return self._differences(step[None])[0] / step

    def slopes(self) -> list[Slopes]:
        shifts = self._steps * np.eye(self._steps.shape[1])[:, None]
        jacobians = self._differences(shifts).transpose(1, 2, 0) / self._steps[:, None]
        return [Matrix(np.nan_to_num(each)) for each in jacobians]


def derived(samples: Sequence[Sample], effect: str | None, made: Derived) -> list[Sample]:
    """Return the samples behind one group, once ``made`` has been derived from their effect."""
    values, changed = [sample.value for sample in samples], []
    for i, (sample, slope) in enumerate(zip(samples, effects.slopes(effect, values), strict=True)):
        before = sample.derived
        function = made.function and Function.of(
            _of_sample, made.function, before, effect, i, values
        )
        if before is not None and before.function is None:
            function = None
        steps = () if before is None else before.slopes
        if effect is not None:
            steps += (Picks.scaling(slope + namespace(values).zeros(len(values[i]))),)
        own = made._replace(slopes=steps + made.slopes, function=function)
        changed.append(sample._replace(derived=own))
    return changed


def _of_sample(
    row: AnyArray,
    flat: Function,
    before: Derived | None,
    effect: str | None,
    index: int,
    values: list[AnyArray],
) -> AnyArray:
    """Give the result as a function of one sample's statistic, with any other's held fixed."""
    own = row if before is None else cast(Function, before.function)(row)
    both = [own if i == index else value for i, value in enumerate(values)]
    return flat(effects.combine(effect, both) if effect else own)
