"""M-estimators: the parameters that minimise a user's loss, summed over the rows (Huber, 1964).

A resample is one weight a row. All the rows are fitted once, and each resample is then fitted by
Newton's method from there. The solver sees the parameters as one flat vector, and a ``Layout``
turns that back into the user's pytree.

``MEstimator`` overrides the hooks of ``Statistic``. The bootstrap first calls ``_adapted``, which
has JAX trace the loss. In an *eager* call, whose data is concrete, that trace is checked against
plain calls. It then calls ``_prepare_in`` once, and ``evaluate`` for each resample.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxboot._core.execution.hardware import matmul
from jaxboot._core.execution.placement import stays_on_device
from jaxboot._core.execution.programs import kernel
from jaxboot._core.functions.adapter import Adapted, adapt
from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.arrays import as_numbers, is_list_of_numbers
from jaxboot._core.inputs.options import UnfittableError, require
from jaxboot._core.tree import Layout, Tree, flatten, static
from jaxboot._core.types import (
    FLOAT64,
    AnyArray,
    OptionalArray,
    PyTree,
    UserFunction,
    as_float,
    default_float,
    is_traced,
)
from jaxboot.stats import _newton
from jaxboot.stats._base import Statistic, Switches
from jaxboot.stats._frame import Frame
from jaxboot.stats._functions import name_of
from jaxboot.stats._raw import cast_raw_data

# A loss's trace is checked at this many points, at about this relative distance from the start.
_NUM_TRIAL_POINTS = 8
_TRIAL_DISTANCE = 0.01


class _Loss(Tree):
    """The user's loss as a function of a flat vector of parameters, giving one number a row."""

    function: Function
    layout: Layout = static()
    adapted: Adapted | None = static(default=None)  # the loss's trace, once it has been made

    def __call__(self, parameters: Array, data: tuple[PyTree, ...]) -> Array:
        """Return each row's loss at the flat ``parameters``, by the trace that adapting made.

        Any other shape is refused, since the weights of a resample must multiply it row by row.
        """
        losses = cast(Adapted, self.adapted).call(
            self.function, self.layout.unflatten(parameters), *data
        )
        size = len(jax.tree.leaves(data)[0])
        if getattr(losses, "shape", None) != (size,):
            found = f"shape {losses.shape}" if hasattr(losses, "shape") else type(losses).__name__
            raise ValueError(
                f"The loss must return one number for each of the {size:,} rows, not {found}. Do "
                "not add them up, and check that y is not a column of shape (rows, 1)."
            )
        return losses.astype(parameters.dtype)


class _Prepared(NamedTuple):
    """What all resamples share: the data, and the fit to all of its rows."""

    data: tuple[PyTree, ...]
    start: _newton.Start


@kernel()  # compiles it
def _fit_all_rows(loss: _Loss, initial: AnyArray, data: tuple[PyTree, ...]) -> _newton.Start:
    """Fit the whole data from the guess ``initial``, for every resample's fit to start from."""
    return _newton.start_from(lambda parameters: loss(parameters, data), jnp.asarray(initial))


class MEstimator(Statistic):
    """The statistic that ``m_estimator`` returns. ``initial`` is the user's guess, flattened."""

    _all_static = False  # the arrays in its fields are traced, so new values compile nothing
    _switches = Switches(sees_raw_data=True)  # the loss gets the data neither centred nor scaled
    loss: _Loss
    initial: AnyArray
    label: str

    @property
    def name(self) -> str:
        """The name that summaries and messages show, which is that of the loss."""
        return self.label

    def check(self, *data: AnyArray) -> None:
        """Accept any data, since only a call of the loss can tell whether it fits."""

    def _frame_for(self, data: Sequence[AnyArray], frequencies: OptionalArray = None) -> Frame:
        """Return the identity, since centring or scaling the data would change the user's loss."""
        return Frame()

    def _prepare_in(self, dtype: np.dtype, frame: Frame, *data: AnyArray) -> tuple[PyTree, PyTree]:
        """Return no constants, and the data in ``dtype`` with the fit that resamples start from."""
        # Integers may be labels, and stay integers unless their sums could overflow.
        data = cast_raw_data(data, dtype)
        initial = self.initial.astype(dtype)
        # The start does not change the minimum, so derivatives need not pass through it.
        fixed = jax.lax.stop_gradient(data) if is_traced(data) else data
        return (), _Prepared(data, _fit_all_rows(self.loss, initial, fixed))

    def evaluate(self, constants: PyTree, prepared: _Prepared, weights: Array) -> PyTree:
        """Fit one resample, and return the parameters in the structure of the user's guess."""
        return self.loss.layout.unflatten(self._fit(prepared, weights))

    def influence(self, constants: PyTree, prepared: _Prepared, weights: Array) -> Array:
        """Return minus the inverse Hessian times each row's gradient, as (rows, parameters).

        That is how far a unit of weight on the row moves the fit, which spares intervals such as
        BCa a refit for each row. The weighted sum of their outer products is the sandwich estimate
        of the covariance.
        """
        fit = self._fit(prepared, weights)
        objective = _newton.Objective(
            lambda x: self.loss(x, prepared.data), as_float(weights).astype(fit.dtype)
        )
        return -matmul(objective.scores(fit), _newton.inverse(objective.hessian(fit)))

    @property
    def _closes_over_tracers(self) -> bool:
        """Whether the loss reads values of an enclosing trace.

        Its results are then traced, so the bootstrap must not make an eager call, even on concrete
        data.
        """
        return self.loss.adapted is not None and self.loss.adapted.closes_over_tracers

    def _adapted(self, data: PyTree, weights: AnyArray, eager: bool, may_use_host: bool) -> Self:
        """Return the statistic with its loss traced for this data.

        Newton's method needs derivatives, so a loss that cannot be traced is an error, and may not
        fall back on Python calls (the *host*). So is one whose trace differs from a plain call,
        which ``verified`` tests unless the data is traced or too large to leave its accelerator.
        """
        function = self.loss.function
        layout = self.loss.layout
        initial = self.initial.astype(default_float())

        def examples() -> Iterator[tuple[PyTree, ...]]:
            """Yield arguments near the start, on which the trace must agree with a plain call."""
            rng = np.random.default_rng(0)
            for noise in rng.normal(0, _TRIAL_DISTANCE, (_NUM_TRIAL_POINTS, layout.size)):
                nearby = initial + (1 + np.abs(initial)) * noise.astype(initial.dtype)
                yield layout.unflatten(nearby), *data

        name = f"the loss {self.name!r}"
        adapted = adapt(name, function, layout.unflatten(initial), *data, may_use_host=False)
        if eager and not stays_on_device(data):
            adapted = adapted.verified(function, examples)
        return self._replace(loss=self.loss._replace(adapted=adapted))

    def _check_estimate(self, estimate: AnyArray) -> None:
        """Raise if the fit to all the data failed, so that an eager call explains its NaN."""
        require(
            ~np.isnan(estimate).any(),
            f"Minimising the loss {self.name!r} on the data did not converge. It needs a finite "
            "value at initial, two derivatives, and one minimum: check for collinear columns, "
            "for classes that are perfectly separated, and that a robust loss's threshold is on "
            "the scale of the residuals.",
            UnfittableError,
        )

    def _fit(self, prepared: _Prepared, weights: Array) -> Array:
        """Return the flat parameters that minimise the weighted loss, or NaN if none are found."""
        weights = weights.astype(prepared.start.parameters.dtype)
        objective = _newton.Objective(lambda x: self.loss(x, prepared.data), weights)
        return _newton.minimiser(objective, prepared.start)


def m_estimator(loss: UserFunction, initial: PyTree) -> MEstimator:
    """The parameters that minimise a loss summed over the rows, as a statistic (Huber, 1964).

    Each resample is fitted by Newton steps from the fit to all the data, and is undefined if they
    do not converge. With a negative log likelihood as the loss, the Bayesian bootstrap is Newton
    and Raftery's (1994) weighted likelihood bootstrap.

    Args:
        loss: ``loss(parameters, *data)``, which gives one number for each row. It is written with
            ``jax.numpy``, and needs two derivatives near its minimum.
        initial: Where the fit starts: any pytree, whose shape the statistic has.

    >>> def poisson(log_rate, y):
    ...     return jnp.exp(log_rate) - y * log_rate
    >>> result = jb.bootstrap(0, [1, 2, 3, 6], jb.stats.m_estimator(poisson, 0.0))
    >>> round(float(np.exp(result.estimate)), 6)
    3.0
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of the parameters and the data, not {loss!r}.")
    start = jax.tree.map(
        lambda leaf: as_numbers("initial", leaf), initial, is_leaf=is_list_of_numbers
    )
    layout = Layout.of(start)
    if not layout.size:
        raise ValueError("initial holds no parameters.")
    flat_start = flatten(start, default_float() if is_traced(start) else FLOAT64)
    return MEstimator(_Loss(Function.of(loss), layout), flat_start, name_of(loss))
