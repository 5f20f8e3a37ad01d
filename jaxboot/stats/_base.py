"""What the bootstrap asks of a statistic."""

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
from jaxboot.stats._frame import Frame, extremes, fences
from jaxboot.stats._raw import in_type
from jaxboot.stats._tile import Tile


class Switches(NamedTuple):
    """What tells the engine which ways of running a statistic are open."""

    weighted: bool = True  # otherwise it takes the resampled rows
    in_numpy: bool = False  # whether it takes NumPy arrays too, and so compiles nothing
    pads: bool = False  # whether further rows of weight 0 change nothing
    pools: bool = False  # whether equal rows are known to act as one row with all their weight
    sweeps: bool = False  # whether it takes a whole tile of weights in one pass over sorted rows
    sees_raw_data: bool = False  # whether it is computed on the data as it came, in its own type
    on_host: bool = False  # whether an eager call runs it in Python
    quantile_levels: tuple[float, ...] = ()  # if it is quantiles
    solves: bool = False  # whether finish calls LAPACK, which would keep its kernel on one thread
    linear: bool = False  # whether it is a mean, in which nothing cancels
    is_total: bool = False  # whether it grows with the weights, whose scale then matters
    resolves_any_part: bool = False  # whether float32 serves whatever rows a stream may bring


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

    _all_static = True
    arguments: ClassVar[tuple[str, ...]] = ("x",)
    """The names of the arrays that it takes."""
    columnwise: ClassVar[bool] = False
    """Whether each column is a metric of its own, on the last axes of all that it computes."""

    @property
    def name(self) -> str:
        """As summaries show it."""
        return type(self).__name__.lower()

    def check(self, *data: AnyArray) -> None:
        """Refuse data that the statistic cannot take."""
        if isinstance(data[0], dict):
            raise TypeError(
                f"{self.name} takes arrays, not a dict. Pass a tuple for paired arrays, or a "
                "DataFrame or 2-D array for several metrics."
            )
        if len(data) != len(self.arguments):
            several = "For several metrics, stack them as columns of one array."
            advice = several if len(self.arguments) == 1 else "Pass them as a tuple."
            raise TypeError(
                f"{self.name} takes the data ({', '.join(self.arguments)}), but got {len(data)} "
                f"array{'s' * (len(data) != 1)}. {advice}"
            )

    def frame(self, *data: AnyArray) -> Frame:
        """An origin and a scale to compute on. By default the data's own."""
        return Frame()

    def prepare(self, frame: Frame, *data: AnyArray) -> PyTree:
        """Arrays for ``evaluate``, from the data as floats. By default the tuple of them."""
        return data

    def evaluate(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """The statistic under one weight a row: integer counts, or floats that average 1."""
        raise NotImplementedError(f"{type(self).__name__} must define evaluate.")

    def influence(self, constants: PyTree, prepared: PyTree, weights: Array) -> Array:
        """How much one more unit of weight on each row (first axis) would move the statistic."""
        weights = as_float(weights).astype(jnp.result_type(float, *jax.tree.leaves(prepared)))

        def flat(weights: Array) -> Array:
            return flatten(self.evaluate(constants, prepared, weights), weights.dtype)

        return jax.jacrev(flat)(weights).T

    def range_of(self, *data: AnyArray) -> tuple[Numbers, Numbers]:
        """The least and the greatest value it can have. The default interval keeps to them."""
        return -np.inf, np.inf

    @entry_point
    def __call__(self, *data: Data, weights: Data = None, **options: object) -> AnyArray:
        statistic = replace(self, **options) if options else self  # type: ignore[arg-type]
        named = dict(zip(self.arguments, data, strict=False))
        check_row_order(named | {"weights": weights})
        check_column_order(named, paired=self.columnwise)
        arrays = [as_numbers("data", array) for array in data]
        arrays = [namespace(arrays).asarray(array) for array in arrays]
        statistic.check(*arrays)
        row_weights = _checked_weights(weights, arrays)
        frame, mode = statistic._frame_for(arrays), Mode.of(arrays, row_weights)
        mode = mode.in_type(FLOAT64 if mode.eager else default_float())
        with mode.scope():
            if statistic._switches.sees_raw_data:
                typed = in_type(arrays, mode.dtype)
                statistic = statistic._adapted(typed, row_weights, eager=False, may_use_host=False)
            value = statistic._in_kernel()._value_of(
                *statistic._prepare_in(mode.dtype, frame, *arrays), row_weights, mode
            )
        result = jax.tree.map(lambda leaf: frame.origin + frame.scale * leaf, value)
        return jax.tree.map(jnp.asarray, result) if namespace(data, weights) is jnp else result

    # What the rest of the bootstrap may ask. Each kind of statistic answers for itself.

    _switches = Switches()

    @property
    def _closes_over_tracers(self) -> bool:
        return False

    @property
    def _has_influence(self) -> bool:
        """Otherwise it is jackknifed, since a derivative misses what a statistic does in steps."""
        return type(self).influence is not Statistic.influence

    @property
    def _quantile_levels(self) -> tuple[float, ...]:
        """Give its levels if it is quantiles, also of metrics with gaps."""
        return self._switches.quantile_levels

    def _classes(self, *data: AnyArray) -> OptionalArray:
        """Give each row's class, 0 or 1, if the rarer class is all that it can rest on."""
        return None

    def _is_proportion(self, *data: AnyArray) -> Flag:
        """Whether each entry is a mean of 0/1 outcomes, so that an event's size is known."""
        return False

    def _exposure(self, *data: AnyArray) -> OptionalArray:
        """How many outcomes each row holds for each metric, unless all hold one."""
        return None

    def _denominator(self, *data: AnyArray) -> OptionalArray:
        """The column whose mean it divides by, if there is one."""
        return None

    def _value_of(
        self, constants: PyTree, prepared: PyTree, weights: AnyArray, mode: Mode
    ) -> PyTree:
        if not (mode.eager and self._switches.in_numpy and namespace(prepared) is np):
            return mode.fetch(evaluate(self, constants, prepared, weights))
        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(constants, prepared, cast(Array, weights)))

    def _called_plainly(self, data: tuple[PyTree, ...], weights: AnyArray) -> PyTree:
        """Give its value outside any bootstrap."""
        return self(*data, weights=weights)

    def _of_tile(self, constants: PyTree, prepared: PyTree, tile: Tile) -> Array:
        """If it ``sweeps``, do what ``evaluate`` does for many resamples, along a first axis."""
        raise NotImplementedError

    def _in_kernel(self) -> Self:
        """Blank the options that are among its constants, so that new values compile nothing."""
        return self

    def _constants_for(self, frame: Frame) -> PyTree:
        """Give what a kernel needs besides the data: the frame's constants, or numeric options."""
        return frame.constants

    def _fuses(self, *data: AnyArray) -> bool:
        """Whether it is a function of a table of terms that is small enough to hold."""
        return False

    def _frame_for(self, data: Sequence[AnyArray], frequencies: OptionalArray = None) -> Frame:
        """Any frame gives the same statistic, so derivatives need not pass through it."""
        data = lax.stop_gradient(data) if is_traced(data) else data
        if frequencies is not None and self.columnwise:
            # The table's rows in proportion, with its extremes: no rare row is the centre.
            xp, running = namespace(data, frequencies), as_float(frequencies).cumsum()
            rows = xp.searchsorted(running, (np.arange(29) + 0.5) / 29 * running[-1])
            data = [
                xp.concatenate([xp.asarray(x)[rows], x.min(0)[None], x.max(0)[None]]) for x in data
            ]
        return self.frame(*data)

    def _prepare_in(self, dtype: np.dtype, frame: Frame, *data: AnyArray) -> tuple[PyTree, PyTree]:
        """The first two arguments of ``evaluate``."""
        both = self._constants_for(frame), self.prepare(frame, *map(as_float, data))
        return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, both)

    def _suits_float32(self, size: int, smooth: bool, frame: Frame) -> bool:
        """For a plain bootstrap of ``size`` rows with no extreme outlier."""
        return False

    def _has_outlier(self, frame: Frame, *data: AnyArray) -> Flag:
        """Whether one value is thousands of times the rest."""
        found: Flag = np.False_
        for x in jax.tree.leaves(data):
            (least, most), (low, high) = extremes(x), fences(x)
            found |= ((least < low) | (most > high)).any()
        return found

    def _adapted(
        self, data: PyTree, weights: OptionalArray, eager: bool, may_use_host: bool
    ) -> Self:
        """Return it with the user's function that it holds, if any, adapted to this data."""
        return self

    def _check_estimate(self, estimate: AnyArray) -> None:
        """Refuse an eager call's data, if the statistic of it shows a fault."""


@kernel()
def evaluate(
    statistic: Statistic, constants: PyTree, prepared: PyTree, weights: AnyArray
) -> PyTree:
    return statistic.evaluate(constants, prepared, cast(Array, weights))


def _checked_weights(weights: Data, arrays: list[AnyArray]) -> AnyArray:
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
    check_each(name, labels, (labels == 0) | (labels == 1), "hold only 0 and 1")


def are_binary(x: AnyArray) -> AnyArray:
    return (x == (x != 0)).all(0)


def range_of_values(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Data whose least value is exactly 0 cannot be negative, and 0/1 data cannot exceed 1."""
    xp, binary = namespace(x), are_binary(x)
    return xp.where(binary | (extremes(x)[0] == 0), 0, -np.inf), xp.where(binary, 1, np.inf)
