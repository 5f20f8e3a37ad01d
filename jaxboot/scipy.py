"""A drop-in for ``scipy.stats.bootstrap``."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.functions.adapter import UntraceableError
from jaxboot._core.functions.bound import Function
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import check_level, choice, whole_number
from jaxboot._core.printing import Interval, ReliabilityWarning, warn
from jaxboot._core.tree import static
from jaxboot._core.types import (
    FLOAT32,
    FLOAT64,
    AnyArray,
    Data,
    OptionalArray,
    UserFunction,
    namespace,
)
from jaxboot._resampling import (
    DesignOptions,
    Draws,
    Sample,
    Source,
    adapt_statistic,
    draw_replicates,
    make_plan,
    make_result,
    read_sample,
)
from jaxboot.random import stream_of
from jaxboot.stats import UserStatistic, as_built_in, in_type, name_of

__all__ = ["BootstrapResult", "FallbackWarning", "bootstrap"]


class FallbackWarning(UserWarning):
    """The call was handed to SciPy, and ran at SciPy's speed."""


@dataclasses.dataclass
class BootstrapResult:
    """The fields of SciPy's result. Resamples lie along the distribution's last axis."""

    confidence_interval: Interval
    bootstrap_distribution: np.ndarray
    standard_error: Any


class _Adapter(UserStatistic):
    """A SciPy statistic as a plain function of rows.

    Independent samples arrive joined end to end, and are cut at ``cuts``. To jackknife one of
    them, the others are ``fixed``, with None in its place.
    """

    cuts: tuple[int, ...] = static(default=())
    fixed: tuple[AnyArray, ...] = ()

    def apply(
        self, function: Function, data: tuple[AnyArray, ...], weights: OptionalArray
    ) -> AnyArray:
        xp = namespace(data)
        samples = xp.split(data[0], self.cuts) if self.cuts else data
        samples = [data[0] if s is None else xp.array(s) for s in self.fixed] or samples
        samples = [xp.moveaxis(sample, 0, -1) for sample in samples]
        if self.takes_axis:
            return xp.asarray(function(*samples, axis=-1))
        flat = [sample.reshape(-1, sample.shape[-1]) for sample in samples]
        if xp is np:
            values: Any = np.stack([function(*one) for one in zip(*flat, strict=True)], -1)
        else:
            values = jax.vmap(lambda *one: jnp.asarray(function(*one)), out_axes=-1)(*flat)
        return values.reshape(values.shape[:-1] + samples[0].shape[:-1])


@entry_point
def bootstrap(
    data: Sequence[Data],
    statistic: UserFunction,
    *,
    n_resamples: int = 9999,
    batch: int | None = None,
    vectorized: bool | None = None,
    paired: bool = False,
    axis: int = 0,
    confidence_level: float = 0.95,
    alternative: str = "two-sided",
    method: str = "BCa",
    bootstrap_result: Any = None,
    rng: Any = None,
    random_state: Any = None,
) -> Any:
    """``scipy.stats.bootstrap`` on jaxboot's engine: the same arguments and result.

    ``batch`` has no effect, as memory is always bounded. Data with NaN, or a statistic that JAX
    cannot trace faithfully, goes to SciPy itself with a ``FallbackWarning``. The draws differ from
    SciPy's.

    >>> result = jb.scipy.bootstrap(([1.0, 2.0, 4.0, 8.0],), np.mean, rng=0)
    >>> result.bootstrap_distribution.shape
    (9999,)
    """
    options = {name: value for name, value in locals().items() if value is not None}
    if rng is not None and random_state is not None:
        raise TypeError("Pass only one of rng and random_state.")
    is_extreme = confidence_level in (0, 1)
    if not is_extreme:
        check_level(confidence_level)
    method = choice("method", method, ("percentile", "basic", "bca"))
    alternative = choice("alternative", alternative, ("two-sided", "less", "greater"))
    count = whole_number("n_resamples", n_resamples, least=int(bootstrap_result is None))
    if batch is not None:
        whole_number("batch", batch)
    earlier = (
        None if bootstrap_result is None else np.asarray(bootstrap_result.bootstrap_distribution)
    )

    global_draws = np.random.get_state()  # noqa: NPY002
    try:
        samples = _read_samples(data, axis)
        adapter = _adapter(statistic, vectorized)
        sample, source = _read_call(samples, statistic, adapter, paired)
        sample, mode = adapt_statistic(sample, Mode.of(sample), may_use_host=False)
        dtype = _result_type(samples, adapter, sample, mode)
    # Whatever stops us, SciPy either manages it or raises the error that its users know.
    except Exception as error:
        import scipy.stats

        if isinstance(error, UntraceableError):
            # The trial calls must not use up numbers that np.random.seed had fixed for SciPy's.
            np.random.set_state(global_draws)  # noqa: NPY002
        result = scipy.stats.bootstrap(**options)
        reason = str(error).partition("\n")[0]
        warn(f"This call was run by SciPy. {reason}", FallbackWarning)
        return result

    sample = sample._replace(stream=np.asarray(stream_of(_seed(rng, random_state))))
    # Going on from an earlier result with its seed must not repeat its resamples.
    sample = sample if earlier is None else sample.with_substream(earlier.shape[-1])
    draws = draw_replicates(sample, max(count, 1), Mode.of(sample))
    if len(samples) > 1 and not paired:
        draws = draws._replace(samples=_one_at_a_time(draws.samples[0], samples, adapter))
    if earlier is not None:
        draws = _after(earlier, draws, count)
    result = make_result(draws, source, False, sample.stream, announce=False)
    distribution = np.array(np.moveaxis(result.replicates, 0, -1), dtype)
    standard_error = np.array(result.standard_error, dtype)[()]
    ours = BootstrapResult(Interval(None, None), distribution, standard_error)
    if is_extreme:  # each method has its own answer at the very ends, which SciPy is left to give
        import scipy.stats

        return scipy.stats.bootstrap(**options | {"n_resamples": 0, "bootstrap_result": ours})
    for message in result._warnings():
        warn(message, _degenerate_data_warning())
    ends = result.interval(confidence_level, method, alternative)
    ours.confidence_interval = Interval(*(np.array(end, dtype)[()] for end in ends))
    return ours


@functools.cache
def _degenerate_data_warning() -> type[Warning]:
    """Return a class that filters for SciPy's warning catch, and filters for ours too.

    Importing ``scipy.stats`` takes as long as a first bootstrap, so it waits until it is needed.
    """
    import scipy.stats

    bases = scipy.stats.DegenerateDataWarning, ReliabilityWarning
    return type("DegenerateDataWarning", bases, {"__module__": __name__})


def _seed(rng: Any, random_state: Any) -> int:
    """As in SciPy: ``random_state`` seeds a legacy generator, and neither means the global one."""
    if isinstance(random_state, numbers.Integral):
        random_state = np.random.RandomState(int(random_state))
    source = random_state if rng is None else rng
    if source is None or source is np.random or isinstance(source, np.random.RandomState):
        return int((source or np.random).randint(2**63, dtype=np.int64))
    return int(np.random.default_rng(source).integers(2**63))


@np.errstate(all="ignore")
def _result_type(
    samples: list[np.ndarray], adapter: _Adapter, sample: Sample, mode: Mode
) -> np.dtype:
    """SciPy returns what the statistic does. This raises if the statistic cannot be run here."""
    is_narrow = np.result_type(*samples) == FLOAT32
    if not sample.statistic._switches.sees_raw_data:
        return FLOAT32 if is_narrow else FLOAT64
    if not is_narrow:
        return FLOAT64
    estimate = make_plan(sample, mode).estimate
    try:
        value = adapter.apply(adapter.function, tuple(map(np.array, samples)), None)
    except (AttributeError, TypeError):  # written for JAX's arrays alone
        return FLOAT32
    # A float32 0.1 is not above 0.1, but the same number in float64 is.
    if not np.allclose(
        value.ravel(), estimate, 1e-4, 1e-6 * np.abs(estimate).max(), equal_nan=True
    ):
        raise ValueError("The statistic gives another value once its data is in float64.")
    return FLOAT32 if value.dtype == FLOAT32 else FLOAT64


def _read_samples(data: Sequence[Data], axis: int) -> list[np.ndarray]:
    """Each with the resampled axis first, and the other axes broadcast together."""
    arrays = [as_numbers("data", sample) for sample in data]
    rank = max(array.ndim for array in arrays)
    arrays = [np.moveaxis(np.array(array, ndmin=rank, copy=None), axis, 0) for array in arrays]
    if min(map(len, arrays)) < 2:
        raise ValueError("Each sample needs at least two observations.")
    shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
    return [np.broadcast_to(array, (len(array), *shape)) for array in arrays]


def _adapter(statistic: UserFunction, vectorized: bool | None) -> _Adapter:
    if vectorized is None:
        vectorized = (
            as_built_in(statistic) is None and "axis" in inspect.signature(statistic).parameters
        )
    return _Adapter(Function.of(statistic), name_of(statistic), "", bool(vectorized))


def _read_call(
    samples: list[np.ndarray], statistic: UserFunction, adapter: _Adapter, paired: bool
) -> tuple[Sample, Source]:
    if paired or len(samples) == 1:
        return read_sample(
            0, tuple(samples), as_built_in(statistic) or adapter, False, DesignOptions()
        )
    sizes = [len(sample) for sample in samples]
    joined = adapter._replace(cuts=tuple(np.cumsum(sizes[:-1]).tolist()))
    strata = np.repeat(np.arange(len(sizes)), sizes)
    sample, source = read_sample(0, np.concatenate(samples), joined, False, DesignOptions(strata))
    return sample.plug_in(), source


def _one_at_a_time(
    drawn: Sample, samples: list[np.ndarray], adapter: _Adapter
) -> tuple[Sample, ...]:
    # In the one type that they had when joined.
    samples = np.split(in_type(drawn.data[0], FLOAT64), np.cumsum([*map(len, samples[:-1])]))

    def alone(i: int) -> Sample:
        fixed = tuple(None if j == i else other for j, other in enumerate(samples))
        sample, _ = read_sample(
            0, samples[i], adapter._replace(fixed=fixed), False, DesignOptions()
        )
        sample, _ = adapt_statistic(sample, Mode(True, drawn.dtype), may_use_host=False)
        return sample._replace(estimate=drawn.estimate, dtype=drawn.dtype)

    return tuple(map(alone, range(len(samples))))


def _after(earlier: np.ndarray, draws: Draws, count: int) -> Draws:
    if earlier.shape[:-1] != draws.layout.shapes[0]:
        raise ValueError("bootstrap_result comes from a statistic of another shape.")
    rows = earlier.reshape(-1, earlier.shape[-1]).T - draws.origin
    return draws._replace(replicates=np.concatenate([rows, np.asarray(draws.replicates)[:count]]))
