"""``Statistic``, the base class that says what the bootstrap may ask of a statistic.

A resample is one weight for each row of the data. A statistic is computed in three steps. ``frame``
picks an origin and a scale that let float32 keep its digits, ``prepare`` does the work that
resamples share, and ``evaluate`` gives a value under one set of weights. The statistic is then
``frame.origin + frame.scale * value``.

The private methods are hooks for the *engine*, which draws the resamples, and for the *default
interval*, which corrects them for what a small or sparse sample cannot show. An *eager* call has
concrete data, and does what it can on the *host*, in plain Python and NumPy. A *traced* one runs
under ``jit`` or the like. A *kernel* is a compiled function.

Data has its rows on the first axis. A *metric* is a column that is summarised on its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.alignment import check_column_order, check_row_order
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_each, check_positive
from jaxboot._core.tree import Tree, flatten
from jaxboot._core.types import (
    FLOAT64,
    AnyArray,
    Data,
    Flag,
    Numbers,
    OptionalArray,
    PyTree,
    as_float,
    default_float,
    is_traced,
    namespace,
)
from jaxboot.stats._frame import Frame, extremes, outlier_fences
from jaxboot.stats._raw import cast_raw_data
from jaxboot.stats._tile import Tile

_NUM_TYPICAL_ROWS = 29  # these stand for a table with frequencies when its frame is chosen


class Switches(NamedTuple):
    """Facts about a statistic, which tell the engine in which ways it may be run."""

    takes_weights: bool = True  # if not, it gets the resampled rows
    takes_numpy: bool = False  # it computes on NumPy arrays too, and then compiles nothing
    allows_padding: bool = False  # further rows of weight 0 change nothing
    pools_ties: bool = False  # equal rows are known to act as one row with all their weight
    sweeps_sorted_rows: bool = False  # it has ``_evaluate_tile``, for many resamples in one pass
    sees_raw_data: bool = False  # it holds a user's function, whose data is not centred or scaled
    on_host: bool = False  # an eager call runs it in Python
    quantile_levels: tuple[float, ...] = ()  # empty unless it is a set of quantiles
    calls_lapack: bool = False  # in its last step, which would keep a kernel on one thread
    is_mean: bool = False  # so nothing in it cancels, and of two outcomes it is a proportion
    is_total: bool = False  # it grows with the weights, whose scale then matters
    resolves_any_part: bool = False  # float32 serves any batch of rows, summed in its own frame


class Statistic(Tree):
    """A statistic that prepares the data once, and is then evaluated under many weights.

    Subclass it and define ``evaluate``. Add ``prepare`` for work that resamples can share, such as
    a sort, and ``influence`` to spare BCa the jackknife. A subclass is a frozen dataclass of
    options, and an instance can be called as ``statistic(*data, weights=w)``.

    ``check``, ``frame`` and ``prepare`` get NumPy arrays, or JAX arrays inside a trace.

    >>> class ShareAboveTwo(jb.stats.Statistic):
    ...     def evaluate(self, constants, prepared, weights):
    ...         return jnp.average(prepared[0] > 2, weights=weights)
    >>> float(ShareAboveTwo()([1, 2, 4, 8], weights=[0, 1, 1, 0]))
    0.5
    """

    _all_static = True  # no field is traced, so each set of options has its own compiled kernel
    arguments: ClassVar[tuple[str, ...]] = ("x",)
    """The names of the arrays that it takes."""
    columnwise: ClassVar[bool] = False
    """Whether each column is a metric of its own, on the last axes of all that it computes."""

    @property
    def name(self) -> str:
        """The name that summaries and messages show."""
        return type(self).__name__.lower()

    def check(self, *data: AnyArray) -> None:
        """Refuse data that the statistic cannot take."""
        if isinstance(data[0], dict):
            raise TypeError(
                f"{self.name} takes arrays, not a dict. Pass a tuple for paired arrays, or a "
                "DataFrame or 2-D array for several metrics."
            )
        if len(data) != len(self.arguments):
            if len(self.arguments) == 1:
                advice = "For several metrics, stack them as columns of one array."
            else:
                advice = "Pass them as a tuple."
            noun = "array" if len(data) == 1 else "arrays"
            raise TypeError(
                f"{self.name} takes the data ({', '.join(self.arguments)}), but got {len(data)} "
                f"{noun}. {advice}"
            )

    def frame(self, *data: AnyArray) -> Frame:
        """Choose an origin and a scale to compute on. By default the data is left as it is."""
        return Frame()

    def prepare(self, frame: Frame, *data: AnyArray) -> PyTree:
        """Turn the tuple of float data into what ``evaluate`` needs. By default it is unchanged."""
        return data

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Return the statistic under one weight a row: integer counts, or floats that average 1.

        ``constants`` are the frame's, and ``prepared`` is what ``prepare`` returned.
        """
        raise NotImplementedError(f"{type(self).__name__} must define evaluate.")

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """Return how much one more unit of weight on each row would move the statistic.

        The rows lie along the first axis. By default this differentiates ``evaluate``.
        """
        weights = as_float(weights).astype(jnp.result_type(float, *jax.tree.leaves(prepared)))

        def flat(weights: Array) -> Array:
            return flatten(self.evaluate(constants, prepared, weights), weights.dtype)

        return jax.jacrev(flat)(weights).T

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """Return the least and the greatest possible value. The default interval keeps to them."""
        return -np.inf, np.inf

    @entry_point
    def __call__(self, *data: Data, weights: Data = None, **options: object) -> AnyArray:
        """Compute the statistic once, under ``weights`` or with every row counted once.

        ``options`` replace the statistic's own, such as ``ddof``. The result is a JAX array if an
        input is.
        """
        statistic = replace(self, **options) if options else self  # type: ignore[arg-type]
        named = dict(zip(self.arguments, data, strict=False))
        check_row_order(named | {"weights": weights})
        check_column_order(named, paired=self.columnwise)
        arrays = [as_numbers("data", array) for array in data]
        arrays = [namespace(arrays).asarray(array) for array in arrays]
        statistic.check(*arrays)
        row_weights = _checked_weights(weights, arrays)
        frame = statistic._frame_for(arrays)
        # Concrete data is computed in float64, and traced data in the caller's float type.
        mode = Mode.of(arrays, row_weights)
        mode = mode.with_dtype(FLOAT64 if mode.eager else default_float())
        with mode.scope():
            if statistic._switches.sees_raw_data:
                # A user's function is traced for this data, with no check against Python calls.
                typed = cast_raw_data(arrays, mode.dtype)
                statistic = statistic._adapted(typed, row_weights, eager=False, may_use_host=False)
            constants, prepared = statistic._prepare_in(mode.dtype, frame, *arrays)
            value = statistic._in_kernel()._value_of(constants, prepared, row_weights, mode)
        result = jax.tree.map(lambda leaf: frame.origin + frame.scale * leaf, value)
        return jax.tree.map(jnp.asarray, result) if namespace(data, weights) is jnp else result

    # Hooks that the rest of the bootstrap calls. These are defaults, which subclasses override.

    _switches = Switches()

    @property
    def _closes_over_tracers(self) -> bool:
        """Whether it holds a user's function that refers to values of an enclosing trace.

        Its results are then traced, so the engine must make a traced call even on concrete data.
        """
        return False

    @property
    def _has_influence(self) -> bool:
        """Whether the subclass defines its own ``influence``, for intervals such as BCa to use.

        If not it is jackknifed, since a derivative misses what a statistic does in steps.
        """
        return type(self).influence is not Statistic.influence

    @property
    def _quantile_levels(self) -> tuple[float, ...]:
        """The levels of the quantiles that it computes, or () if it is another statistic.

        The default interval of a quantile is made from the order statistics around these levels.
        """
        return self._switches.quantile_levels

    def _classes(self, *data: AnyArray) -> OptionalArray:
        """Return each row's class, 0 or 1, if the statistic compares two classes as the AUC does.

        The default interval then takes its effective sample size from the rarer class.
        """
        return None

    def _is_proportion(self, *data: AnyArray) -> Flag:
        """Tell for each metric whether the statistic is a share of 0/1 outcomes.

        The default interval then knows how far one more success or failure would move it, and can
        allow for an event that the sample never showed.
        """
        return False

    def _exposure(self, *data: AnyArray) -> OptionalArray:
        """Return how many outcomes each row holds for each metric, or None if all hold one.

        For a ratio of clicks to views, that is the row's views. The default interval counts its
        trials from this, and takes a row with none to say nothing of that metric.
        """
        return None

    def _denominator(self, *data: AnyArray) -> OptionalArray:
        """Return the column whose mean the statistic divides by, or None if there is none.

        The default interval is unbounded if that mean may be 0, as Fieller's is.
        """
        return None

    def _value_of(
        self, constants: PyTree, prepared: PyTree, weights: AnyArray, mode: Mode
    ) -> PyTree:
        """Run ``evaluate`` once: in NumPy if it can, to compile nothing, or else as a kernel.

        This gives the value of a direct call, and a bootstrap's estimate on the data itself.
        """
        runs_in_numpy = mode.eager and self._switches.takes_numpy and namespace(prepared) is np
        if not runs_in_numpy:
            return mode.fetch(evaluate(self, constants, prepared, weights))
        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(constants, prepared, cast(Array, weights)))

    def _called_directly(self, data: tuple[PyTree, ...], weights: AnyArray) -> PyTree:
        """Return the statistic of this data and these weights, outside any bootstrap.

        The engine uses it to test that merging equal rows into one leaves the value unchanged.
        """
        return self(*data, weights=weights)

    def _evaluate_tile(self, constants: PyTree, prepared: PyTree, tile: Tile) -> Array:
        """Do what ``evaluate`` does for a batch of resamples, which lie on the result's first axis.

        A statistic of sorted rows, such as a quantile, overrides this and sets the switch
        ``sweeps_sorted_rows``. The engine then calls it in place of ``evaluate``, to pass over the
        rows once for the batch. The ``tile`` holds each row's weight in each resample.
        """
        raise NotImplementedError

    def _in_kernel(self) -> Self:
        """Return the copy of the statistic that is passed to kernels.

        A kernel is compiled anew for each value of a statistic's options. Those that
        ``_constants_for`` passes as arrays are blanked in this copy, so that new values compile
        nothing.
        """
        return self

    def _constants_for(self, frame: Frame) -> PyTree:
        """Return the ``constants`` of ``evaluate``, which by default are the frame's.

        A subclass may give its numeric options instead, such as a quantile's levels.
        """
        return frame.constants

    def _runs_as_sums(self, *data: AnyArray) -> bool:
        """Tell whether it is a function of weighted sums of *terms*, which are values of each row.

        Their table must also be small enough to hold. The engine can then add up the terms as it
        draws the weights, and not call ``evaluate``. Functions of weighted means override this to
        say yes.
        """
        return False

    def _frame_for(self, data: Sequence[AnyArray], frequencies: OptionalArray = None) -> Frame:
        """Return the frame for this data, whose rows may occur with the given frequencies.

        Any frame gives the same statistic, so derivatives need not pass through it. A user's
        function, which must see the data as it came, overrides this to skip the frame.
        """
        data = lax.stop_gradient(data) if is_traced(data) else data
        if frequencies is not None and self.columnwise:
            data = _typical_rows(data, frequencies)
        return self.frame(*data)

    def _prepare_in(self, dtype: np.dtype, frame: Frame, *data: AnyArray) -> tuple[PyTree, PyTree]:
        """Return the ``constants`` and ``prepared`` of ``evaluate``, with floats in ``dtype``.

        It runs once for all resamples. The cast comes last, so that data is centred before it loses
        any digits.
        """

        def cast_floats(array: AnyArray) -> AnyArray:
            return array.astype(dtype) if array.dtype.kind == "f" else array

        constants = self._constants_for(frame)
        prepared = self.prepare(frame, *map(as_float, data))
        return jax.tree.map(cast_floats, (constants, prepared))

    def _suits_float32(self, size: int, continuous: bool, frame: Frame) -> bool:
        """Tell whether float32 will do for a bootstrap of ``size`` rows with no outlier.

        It is asked only if there are no strata, clusters or fixed weights. An eager call runs in
        the slower float64 unless a subclass vouches for this. ``continuous`` says that the weights
        are continuous, as the Bayesian bootstrap's are.
        """
        return False

    def _has_outlier(self, frame: Frame, *data: AnyArray) -> Flag:
        """Tell whether any value is thousands of times the rest, which float32 cannot resolve.

        An eager call that finds one runs in float64. Such a value lies beyond a column's bulk by
        hundreds of times its width. ``frame`` is for subclasses, which may read the spread from it.
        """
        found: Flag = np.False_
        for x in jax.tree.leaves(data):
            least, most = extremes(x)
            low, high = outlier_fences(x)
            found |= ((least < low) | (most > high)).any()
        return found

    def _adapted(
        self, data: PyTree, weights: OptionalArray, eager: bool, may_use_host: bool
    ) -> Self:
        """Return the statistic ready to run on this data, if it holds a function of the user's.

        That function is traced, or marked to run on the host if it cannot be and ``may_use_host``
        allows. A built-in statistic holds none, and is ready as it is. With ``eager``, the trace is
        also checked against Python calls.
        """
        return self

    def _check_estimate(self, estimate: AnyArray) -> None:
        """Raise if the estimate of an eager call shows that the data cannot be fitted.

        By default any will do. An M-estimator overrides this to report a fit that did not converge.
        """


@kernel()
def evaluate(
    statistic: Statistic, constants: PyTree, prepared: PyTree, weights: AnyArray
) -> PyTree:
    """Run ``statistic.evaluate`` as a compiled program, for one set of weights.

    The engine also traces this, to measure what one resample will cost.
    """
    return statistic.evaluate(constants, prepared, cast(Array, weights))


def _typical_rows(data: Sequence[AnyArray], frequencies: AnyArray) -> list[AnyArray]:
    """Take a few rows of each array in proportion to their frequencies, and add its extremes.

    A frame that is made from these spans all the data, and is not centred on a rare row.
    """
    xp = namespace(data, frequencies)
    running = as_float(frequencies).cumsum()
    levels = (np.arange(_NUM_TYPICAL_ROWS) + 0.5) / _NUM_TYPICAL_ROWS
    rows = xp.searchsorted(running, levels * running[-1])
    return [xp.concatenate([xp.asarray(x)[rows], x.min(0)[None], x.max(0)[None]]) for x in data]


def _checked_weights(weights: Data, arrays: list[AnyArray]) -> AnyArray:
    """Return the weights of ``Statistic.__call__``, 1 by default, and refuse bad ones or shapes."""
    if any(array.ndim == 0 or len(array) == 0 for array in arrays):
        raise ValueError("data is empty or a single number; it needs rows.")
    size = len(arrays[0])
    weights = np.ones(size, np.int32) if weights is None else as_numbers("weights", weights)
    if weights.shape != (size,) or any(len(array) != size for array in arrays):
        shapes = [array.shape for array in (*arrays, weights)]
        raise ValueError(f"The data and weights need one entry a row, but have shapes {shapes}.")
    check_positive("weights", weights, or_zero=True)
    return weights.astype(np.int32) if weights.dtype == bool else weights


def check_binary(name: str, labels: AnyArray) -> None:
    """Refuse class labels other than 0 and 1, as the AUC must. Traced ones cannot be refused."""
    check_each(name, labels, (labels == 0) | (labels == 1), "hold only 0 and 1")


def are_binary(x: AnyArray) -> AnyArray:
    """Tell whether each column holds only 0 and 1, so that its mean is a proportion."""
    return (x == (x != 0)).all(0)


def range_of_values(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Infer the least and the greatest value that each column could hold, from those it does.

    A column whose minimum is exactly 0 is taken to be never negative, and one of zeros and ones to
    lie in [0, 1]. Other limits are infinite. Means and quantiles build their ``range_of`` on this,
    so that an interval holds no impossible value.
    """
    xp = namespace(x)
    is_binary = are_binary(x)
    least, _ = extremes(x)
    return xp.where(is_binary | (least == 0), 0, -np.inf), xp.where(is_binary, 1, np.inf)
