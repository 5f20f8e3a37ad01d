"""The two kinds of built-in statistic, and the scale on which they are computed."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxboot._backend import is_eager, is_traced
from jaxboot._inputs import (
    AnyArray,
    as_float,
    as_numbers,
    check_positive,
    check_row_order,
    float_type,
    namespace,
)
from jaxboot._settings import entry_point
from jaxboot._tiling import long_product


class Frame(NamedTuple):
    """A statistic is ``origin + scale * value``, where the kernel computes ``value``.

    The frame stays in float64 on the host, so float32 has only the variation to resolve.
    """

    origin: AnyArray = 0.0
    scale: AnyArray = 1.0
    inputs: Any = ()  # what standardises the data
    constants: Any = ()  # what the kernel needs besides the data


@dataclass(frozen=True)
class Statistic:
    """A statistic that prepares the data once and is then evaluated under many weights.

    ``check``, ``frame`` and ``prepare`` take NumPy arrays, or JAX arrays inside a trace.
    """

    arguments: ClassVar[tuple[str, ...]] = ("x",)
    columnwise: ClassVar[bool] = True  # whether each further column is a metric of its own

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def check(self, *data: AnyArray) -> None:
        """Refuse data that the statistic cannot take."""
        if len(data) != len(self.arguments):
            several = "For several metrics, stack them as columns of one array."
            advice = several if len(self.arguments) == 1 else "Pass a tuple of two."
            raise TypeError(
                f"{self.name} takes the data ({', '.join(self.arguments)}), but got {len(data)} "
                f"array{'s' * (len(data) != 1)}. {advice}"
            )

    def frame(self, *data: AnyArray) -> Frame:
        return Frame()

    def prepare(self, frame: Frame, *data: AnyArray) -> Any:
        raise NotImplementedError

    def evaluate(self, constants: Any, prepared: Any, weights: Array) -> Array:
        raise NotImplementedError

    def influence(self, constants: Any, prepared: Any, weights: Array) -> Array:
        """How much one more unit of weight on each row would move the statistic."""
        raise NotImplementedError

    @entry_point
    def __call__(self, *data: Any, weights: Any = None, **options: Any) -> Any:
        statistic = dataclasses.replace(self, **options)
        check_row_order(dict(zip(self.arguments, data, strict=False), weights=weights))
        arrays = [as_numbers("data", array) for array in data]
        if is_traced(arrays):
            arrays = [jnp.asarray(array) for array in arrays]
        statistic.check(*arrays)
        row_weights = _checked_weights(weights, arrays)
        frame = frame_of(statistic, *arrays)
        prepared = statistic.prepare(frame, *map(as_float, arrays))
        eager = is_eager(arrays, row_weights)
        with jax.enable_x64(eager or jax.enable_x64.value):
            value = _evaluate(statistic, frame.constants, prepared, row_weights)
        result = frame.origin + frame.scale * (np.asarray(value) if eager else value)
        return jnp.asarray(result) if namespace(data, weights) is jnp else result


@dataclass(frozen=True)
class Moment(Statistic):
    """A function of a few weighted means. It says what to average and how to finish."""

    def fuses(self, *data: AnyArray) -> bool:
        """Whether the table of terms is small enough to hold."""
        return True

    def num_terms(self, *data: AnyArray) -> int:
        """How many numbers ``terms`` gives for each row."""
        row = [np.zeros((1, *array.shape[1:])) for array in data]
        return sum(term.size for term in self.terms(self.frame_of_part(*row), *row))

    def terms(self, frame: Frame, *data: AnyArray) -> tuple[AnyArray, ...]:
        """Arrays with a row for each row of the data, which may be any part of the whole."""
        raise NotImplementedError

    def finish(self, constants: Any, means: tuple[Array, ...], total: Array) -> Array:
        """The statistic, from the weighted means of the terms and the total weight."""
        raise NotImplementedError

    def frame_of_part(self, *data: AnyArray) -> Frame:
        """For some of the rows, on which alone the statistic need not be defined."""
        return self.frame(*data)

    def rebase(
        self, sums: Sequence[AnyArray], total: AnyArray, old: Frame, new: Frame
    ) -> tuple[AnyArray, ...]:
        """Weighted sums of terms, one resample a row, as they would be in another frame."""
        raise NotImplementedError

    def prepare(self, frame: Frame, *data: AnyArray) -> Any:
        return self.terms(frame, *data)

    def evaluate(self, constants: Any, prepared: Any, weights: Array) -> Array:
        return self._from_sums(constants, *_sums(prepared, weights))

    def influence(self, constants: Any, prepared: Any, weights: Array) -> Array:
        sums, total = _sums(prepared, weights)
        _, slope = jax.linearize(partial(self._from_sums, constants), sums, total)
        return jax.vmap(slope, (0, None))(tuple(prepared), jnp.ones_like(total))

    def _from_sums(self, constants: Any, sums: tuple[Array, ...], total: Array) -> Array:
        return self.finish(constants, tuple(part / total for part in sums), total)


def _sums(terms: tuple[Array, ...], weights: Array) -> tuple[tuple[Array, ...], Array]:
    weights = weights.astype(jnp.result_type(*terms))
    sums = (long_product(weights, t.reshape(len(t), -1)).reshape(t.shape[1:]) for t in terms)
    return tuple(sums), weights.sum()


@partial(jax.jit, static_argnums=0)
def _evaluate(statistic: Statistic, constants: Any, prepared: Any, weights: Array) -> Array:
    return statistic.evaluate(constants, prepared, weights)


def _checked_weights(weights: Any, arrays: list[AnyArray]) -> AnyArray:
    if any(array.ndim == 0 or len(array) == 0 for array in arrays):
        raise ValueError("data is empty or a single number; it needs rows.")
    size = len(arrays[0])
    weights = np.ones(size, np.int32) if weights is None else as_numbers("weights", weights)
    if weights.shape != (size,) or any(len(array) != size for array in arrays):
        shapes = [array.shape for array in (*arrays, weights)]
        raise ValueError(f"The data and weights need one entry a row, but have shapes {shapes}.")
    check_positive("weights", weights, or_zero=True)
    return weights.astype(np.int32) if weights.dtype == bool else weights


def frame_of(statistic: Statistic, *data: AnyArray) -> Frame:
    """Any frame gives the same statistic, so derivatives need not pass through it."""
    return statistic.frame(*(lax.stop_gradient(data) if is_traced(data) else data))


def power_of_two(size: AnyArray) -> AnyArray:
    """Dividing by a power of two rounds nothing, so sums of small integers stay exact."""
    xp = namespace(size)
    return xp.ldexp(xp.full_like(size, 0.5), xp.frexp(size)[1])


def extremes(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    lows, highs = x, x
    if isinstance(x, np.ndarray) and x.ndim == 2 and len(x) > 2**12 and x.flags.c_contiguous:
        # NumPy reduces a narrow table a row at a time, so 64 rows are first laid side by side.
        whole = len(x) - len(x) % 64
        wide = x[:whole].reshape(-1, 64, x.shape[1])
        lows, highs = (np.vstack([ends, x[whole:]]) for ends in (wide.min(0), wide.max(0)))
    return lows.min(0).astype(float_type(x)), highs.max(0).astype(float_type(x))


def _some_sorted_rows(x: AnyArray) -> AnyArray:
    return namespace(x).sort(as_float(x[:: len(x) // 32 | 1]), axis=0)


def centre_and_scale(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """A typical value of each column, and the size of the largest departure from it.

    The centre is the median of a few rows. A mean would follow an outlier, and cost the other
    values their digits.
    """
    rows, (low, high) = _some_sorted_rows(x), extremes(x)
    centre = rows[len(rows) // 2]
    return centre, power_of_two(namespace(x).maximum(high - centre, centre - low))


def fences(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    """A value past these so dwarfs the rest that resamples with and without it need two scales."""
    rows = _some_sorted_rows(x)
    outer = min(1 + len(rows) // 8, len(rows) - 1)
    low, high = rows[outer], rows[-1 - outer]
    reach = namespace(x).where(high > low, 300 * len(x) ** 0.5 * (high - low), np.inf)
    return low - reach, high + reach


def has_wild_value(data: Any) -> AnyArray:
    """Whether any array of a pytree has a value past its fences."""
    wild = np.False_
    for x in jax.tree.leaves(data):
        (least, most), (low, high) = extremes(x), fences(x)
        wild |= ((least < low) | (most > high)).any()
    return wild


def aligned(*arrays: AnyArray) -> list[AnyArray]:
    """Let one column pair with each of many."""
    rank = max(array.ndim for array in arrays)
    return [array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in arrays]


def check_binary(name: str, labels: AnyArray) -> None:
    if not is_traced(labels) and (other := (labels != 0) & (labels != 1)).any():
        raise ValueError(f"{name} must hold only 0 and 1, but holds {labels[other][0]}.")
