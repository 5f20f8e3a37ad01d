"""Evaluate and differentiate the function that a user gives to ``Result.map``.

Intervals need the influence of each unit, a resampled row or cluster, on the function's value. By
the chain rule, that is its influence on the statistic times the function's derivative at the
estimate, here called its slopes. A function that JAX can trace is differentiated by JAX. Any other
runs on the host, in Python, and is differentiated numerically.

An entry is one number of the statistic, and a row is all the entries of one group of ``by=``,
flattened. A ``Layout`` turns a row back into the pytree that the function takes.

``Slopes`` stand for a Jacobian: a whole ``Matrix``, sparse ``Picks``, or ``Tangents``, which are
products with vectors. They are recorded in each sample, which is the data behind a group, as its
``derived``. Intervals find them there when they go back to that data.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import jax
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import Kernel
from jaxboot._core.execution.runner import with_progress
from jaxboot._core.functions.adapter import Adapted, adapt
from jaxboot._core.functions.bound import Function
from jaxboot._core.functions.footprint import bounded_vmap
from jaxboot._core.tree import Layout, flatten
from jaxboot._core.types import AnyArray, OptionalArray, PyTree, namespace
from jaxboot._resampling.draw.replicators import check_replicates
from jaxboot._resampling.infer import effects
from jaxboot._resampling.infer.slopes import Matrix, Picks, Slopes, Tangents
from jaxboot._resampling.sample.sample import Derived, Sample
from jaxboot.stats import HostCaller

_NAME = "the function given to map"
# At most this many replicates are used to check that the traced function agrees with the original.
_EXAMPLES = 64
# A Jacobian with more numbers than this is never formed, and is applied as products with vectors.
_LARGEST_JACOBIAN = 2**20
# The step of a central difference, as a share of the input's standard error.
_STEP = 1e-3


class Mapping:
    """A user's function of one group's entries. Its arrays have axes (group, entry) last.

    ``map`` asks it for values and slopes, and need not know whether it is compiled or on the host.
    """

    layout: Layout  # of its output
    flat: Function | None = None  # from row to row, if JAX can trace it

    def values(self, rows: AnyArray, num_required: int) -> AnyArray:
        """Apply the function to ``rows``, (point, group, entry), giving (point, group, output).

        The function may fail at points after the first ``num_required``, which then give NaN. Those
        first points are the estimate and the replicates, on which a failure is the user's to see.
        The rest are only trials, and may lie outside the function's domain.
        """
        raise NotImplementedError

    def total_slopes(self) -> AnyArray:
        """Return the sum of each output's partial derivatives at the estimate, as (group, output).

        For an output that rests on one input, that is its slope. Call ``values`` first. It takes
        one directional derivative, and so spares an elementwise function its Jacobian.
        """
        raise NotImplementedError

    def slopes(self) -> list[Slopes]:
        """Return the Jacobian at each group's estimate, as a linear map. Call ``values`` first."""
        raise NotImplementedError


def mapping_of(
    function: Function,
    layout: Layout,
    estimate: AnyArray,
    replicates: AnyArray,
    error: AnyArray,
    mode: Mode,
) -> Mapping:
    """Return the function as a ``Mapping``: compiled if JAX can trace it, and else on the host.

    ``replicates`` has the axes (resample, group, entry). The estimate and its standard ``error``
    have (group, entry), and ``layout`` is that of one group's statistic.
    """
    num_resamples, num_groups, size = replicates.shape
    first_finite_group = mode.xp.isfinite(estimate).all(1).argmax()
    example = layout.unflatten(estimate[first_finite_group])
    # Trace the function, or find that it must run on the host.
    adapted = adapt(_NAME, function, example, may_use_host=mode.eager)
    if mode.eager:
        some = replicates[:_EXAMPLES].reshape(-1, size)[:_EXAMPLES]
        # If the trace and plain calls disagree on these replicates, the host is used after all.
        adapted = adapted.verified(function, lambda: [(layout.unflatten(row),) for row in some])
    mapping: Mapping
    if adapted.on_host:
        mapping = _OnHost(function, layout, example, estimate, error, mode)
    else:
        mapping = _Compiled(function, adapted, layout, estimate, mode)
    # Refuse an output whose replicates would be too many to hold.
    check_replicates(num_resamples, num_groups * mapping.layout.size)
    return mapping


class _Compiled(Mapping):
    """The ``Mapping`` of a function that JAX can trace. One program gives values and slopes."""

    flat: Function

    def __init__(
        self, function: Function, adapted: Adapted, layout: Layout, estimate: AnyArray, mode: Mode
    ) -> None:
        """Keep the function as one from row to row, with the layout that its trace returned.

        ``adapted`` holds that trace. ``Function.of`` binds the later arguments of ``_of_row``, in a
        pytree that a compiled program can take.
        """
        self.layout = Layout.of(adapted.trace.outputs)
        if not self.layout.size:
            raise TypeError(f"{_NAME.capitalize()} must return real numbers.")
        self.flat = Function.of(_of_row, function, adapted, layout)
        self._estimate = estimate
        self._mode = mode
        self._closes_over_tracers = adapted.closes_over_tracers

    def values(self, rows: AnyArray, num_required: int) -> AnyArray:
        """Apply the function to all points in one program, and keep its derivatives from that.

        Compiled code raises at no point, so ``num_required`` is not needed.
        """
        is_small = rows.shape[-1] * self.layout.size <= _LARGEST_JACOBIAN
        arguments = self.flat, rows.reshape(-1, rows.shape[-1]), self._estimate, is_small
        if self._closes_over_tracers:  # which a kernel's cache must not hold on to
            found = _in_jax(*arguments)
        else:
            found = self._mode.fetch(_in_a_kernel(*arguments))
        values, self._total_slopes, self._jacobians = found
        return values.reshape(*rows.shape[:-1], -1)

    def total_slopes(self) -> AnyArray:
        """Return the sums of each output's partial derivatives, which ``values`` has found."""
        return self._total_slopes

    def slopes(self) -> list[Slopes]:
        """Return each group's Jacobian, or products with it if it was too large to form."""
        if self._jacobians is None:
            return [Tangents(self.flat, point) for point in self._estimate]
        return [Matrix(namespace(each).nan_to_num(each)) for each in self._jacobians]


def _of_row(row: AnyArray, function: Function, adapted: Adapted, layout: Layout) -> AnyArray:
    """Call the user's function on a flat row, and flatten what it returns.

    Results hold flat rows, so this is the form in which the function is mapped and differentiated.
    """
    return flatten(adapted.call(function, layout.unflatten(row)), row.dtype)


def _in_jax(
    flat: Function, rows: AnyArray, estimate: AnyArray, with_jacobians: bool
) -> tuple[AnyArray, AnyArray, OptionalArray]:
    """Return the values of ``flat`` on the rows, and its derivatives at each group's estimate.

    Those are the sums of each output's partial derivatives, (group, output), and the Jacobians,
    (group, output, entry), or None in their place.

    One program gives all three, so that ``map`` compiles once. ``rows`` is (point, entry), and
    ``bounded_vmap`` maps over as many at a time as memory allows.
    """
    values = bounded_vmap(flat, rows)
    points = jax.lax.stop_gradient(estimate)
    _, total_slopes = jax.jvp(jax.vmap(flat), (points,), (jax.numpy.ones_like(points),))
    jacobians = jax.vmap(jax.jacfwd(flat))(points) if with_jacobians else None
    return values, total_slopes, jacobians


_in_a_kernel = Kernel(_in_jax, ("with_jacobians",))  # compiled, with that argument static


class _OnHost(Mapping):
    """The ``Mapping`` of a function that is called in Python. Slopes are central differences."""

    def __init__(
        self,
        function: Function,
        layout: Layout,
        example: PyTree,
        estimate: AnyArray,
        error: AnyArray,
        mode: Mode,
    ) -> None:
        """Call the function on the ``example`` to learn its output's layout, and choose the steps.

        The ``HostCaller`` holds each later answer to that layout, and its ``row`` flattens it.
        """
        # The caller passes data and then a row. There is no data here, so it is always given None.
        # The function gets a copy of the row, since it may write into it.
        self._caller = HostCaller(_NAME, lambda _, row: function(layout.unflatten(row.copy())), ())
        self.layout = Layout.of(self._caller(None, flatten(example, estimate.dtype)))
        self._caller.layout = self.layout
        self._estimate = estimate
        self._mode = mode
        self._steps = _STEP * np.where(error > 0, error, 1)

    def values(self, rows: AnyArray, num_required: int) -> AnyArray:
        """Call the function on each group's row at each point, giving (point, group, output)."""
        values: list[list[AnyArray]] = []

        def at(row: AnyArray, is_required: bool) -> AnyArray:
            """Return the flat value at one row, or NaN if it fails where it is allowed to."""
            # The function may also fail on a group that has no resamples, whose rows are NaN.
            if is_required and np.isfinite(row).all():
                return self._caller.row(None, row)
            with suppress(Exception):
                return self._caller.row(None, row)
            return np.full(self.layout.size, np.nan)

        for point in with_progress(range(len(rows)), len(rows), "mapping"):
            values.append([at(row, point < num_required) for row in rows[point]])
        return np.array(values)

    def _differences(self, shifts: AnyArray) -> AnyArray:
        """Return ``(f(estimate + shift) - f(estimate - shift)) / 2`` for each of the shifts.

        Divided by the step, that is a central difference. ``shifts`` broadcasts to (shift, group,
        entry), and the answer is (shift, group, output).
        """
        above = self.values(self._estimate + shifts, num_required=0)
        below = self.values(self._estimate - shifts, num_required=0)
        return (above - below) / 2

    def total_slopes(self) -> AnyArray:
        """Sum each output's partial derivatives, by moving all of a group's entries by one step."""
        step = self._steps.min(1, keepdims=True)
        return self._differences(step[None])[0] / step

    def slopes(self) -> list[Slopes]:
        """Return each group's Jacobian, (output, entry), with 0 where a difference is NaN."""
        # Each shift moves one entry, in all groups at once.
        shifts = self._steps * np.eye(self._steps.shape[1])[:, None]
        jacobians = self._differences(shifts).transpose(1, 2, 0) / self._steps[:, None]
        return [Matrix(np.nan_to_num(each)) for each in jacobians]


def derived(samples: Sequence[Sample], effect: str | None, made: Derived) -> list[Sample]:
    """Record in the samples behind one group that a new quantity is ``made`` from their result.

    That result is one sample's value, or the ``effect`` (a difference, a ratio or a lift) between
    two. ``map`` calls this, and so does an effect between columns or groups that share their units.

    Each sample gets the whole chain from its own statistic to the new quantity: what was derived
    before, then the effect, and then ``made``. It gets the chain as a sequence of Jacobians, which
    later carry each unit's influence over to the new quantity. If JAX can trace every step, it also
    gets it as a function, which a studentized interval needs.
    """
    values = [sample.value for sample in samples]
    slopes_of_effect = effects.slopes(effect, values)
    changed = []
    for i, (sample, slope) in enumerate(zip(samples, slopes_of_effect, strict=True)):
        before = sample.derived
        function = None
        if made.function is not None and (before is None or before.function is not None):
            function = Function.of(_of_sample, made.function, before, effect, i, values)
        steps = () if before is None else before.slopes
        if effect is not None:
            slope_of_each_entry = slope + namespace(values).zeros(len(values[i]))
            steps += (Picks.scaling(slope_of_each_entry),)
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
    """Return the derived quantity if sample ``index`` had the statistic ``row``.

    Any other sample keeps its value in ``values``. The row goes through what was derived
    ``before``, then through the ``effect`` between the samples, if any, and then through ``flat``,
    which is the newest function, from row to row.

    A studentized interval needs this, to find the quantity and its standard error in each resample.
    """
    own = row if before is None else cast(Function, before.function)(row)
    both = [own if i == index else value for i, value in enumerate(values)]
    return flat(effects.combine(effect, both) if effect else own)
