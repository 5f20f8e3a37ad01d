"""A drop-in for ``scipy.stats.bootstrap``.

SciPy's arguments are translated for the *engine*, which is jaxboot's own resampling code. It takes
a ``Sample``, which holds the data, the statistic and the *design*, or how the rows are to be
resampled. It gives ``Draws``, which hold the statistic on each resample, and those are put in
SciPy's form. SciPy's statistics reduce the last axis of their samples, where the engine keeps
observations first. Independent samples are joined end to end and resampled as strata.

The engine *adapts* a statistic by tracing it with JAX, and checking the trace against plain calls.
A function such as ``np.mean`` is replaced by its *built-in form*, the library's own version. A call
that cannot be run faithfully in this way is handed to SciPy itself.
"""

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
from jaxboot._core.inputs.options import check_level, one_of, whole_number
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
from jaxboot.stats import UserStatistic, as_built_in, cast_raw_data, name_of

__all__ = ["BootstrapResult", "FallbackWarning", "bootstrap"]

# A statistic of float32 data must give the same value in float64, to within these tolerances. The
# second is a share of its largest entry.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-6


class FallbackWarning(UserWarning):
    """The call was handed to SciPy, and ran at SciPy's speed."""


@dataclasses.dataclass
class BootstrapResult:
    """The fields of SciPy's result. Resamples lie along the distribution's last axis."""

    confidence_interval: Interval
    bootstrap_distribution: np.ndarray
    standard_error: Any


class _Adapter(UserStatistic):
    """A SciPy statistic as a function of resampled rows, which lie along the first axis.

    Independent samples arrive joined end to end, and are split at the rows ``cuts``. To jackknife
    one of them, it alone is the data, and ``fixed`` lists all the samples with None in its place.
    """

    cuts: tuple[int, ...] = static(default=())
    fixed: tuple[AnyArray, ...] = ()

    def apply(
        self, function: Function, data: tuple[AnyArray, ...], weights: OptionalArray
    ) -> AnyArray:
        """Call the statistic as SciPy would, with the observations along the last axis.

        This overrides the hook through which the engine calls a user's function. One that takes no
        ``axis`` is called on each 1-D slice, and the slices' axes come last.
        """
        xp = namespace(data)
        if self.fixed:
            samples = [data[0] if other is None else xp.array(other) for other in self.fixed]
        elif self.cuts:
            samples = xp.split(data[0], self.cuts)
        else:
            samples = list(data)
        samples = [xp.moveaxis(sample, 0, -1) for sample in samples]
        if self.takes_axis:
            return xp.asarray(function(*samples, axis=-1))
        tables = [sample.reshape(-1, sample.shape[-1]) for sample in samples]
        if xp is np:
            values: Any = np.stack([function(*slices) for slices in zip(*tables, strict=True)], -1)
        else:
            values = jax.vmap(lambda *slices: jnp.asarray(function(*slices)), out_axes=-1)(*tables)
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
    # This must come first, while the only local names are the arguments to pass on to SciPy.
    options = {name: value for name, value in locals().items() if value is not None}
    if rng is not None and random_state is not None:
        raise TypeError("Pass only one of rng and random_state.")
    is_extreme = confidence_level in (0, 1)
    if not is_extreme:
        check_level(confidence_level)
    method = one_of("method", method, ("percentile", "basic", "bca"))
    alternative = one_of("alternative", alternative, ("two-sided", "less", "greater"))
    count = whole_number("n_resamples", n_resamples, least=1 if bootstrap_result is None else 0)
    if batch is not None:
        whole_number("batch", batch)
    earlier = None
    if bootstrap_result is not None:
        earlier = np.asarray(bootstrap_result.bootstrap_distribution)

    global_state = np.random.get_state()  # noqa: NPY002
    try:
        samples = _read_samples(data, axis)
        adapter = _adapter(statistic, vectorized)
        sample, source = _read_call(samples, statistic, adapter, paired)
        # The engine may not fall back on Python calls, since SciPy serves for that. The mode that
        # comes back holds the float type to compute in.
        sample, mode = adapt_statistic(sample, Mode.of(sample), may_use_host=False)
        dtype = _result_type(samples, adapter, sample, mode)
    # Whatever stops us, SciPy either manages it or raises the error that its users know.
    except Exception as error:
        import scipy.stats

        if isinstance(error, UntraceableError):
            # The trial calls must not use up numbers that np.random.seed had fixed for SciPy's.
            np.random.set_state(global_state)  # noqa: NPY002
        result = scipy.stats.bootstrap(**options)
        reason = str(error).partition("\n")[0]
        warn(f"This call was run by SciPy. {reason}", FallbackWarning)
        return result

    # The stream is the key of the sample's random numbers.
    sample = sample._replace(stream=np.asarray(stream_of(_seed(rng, random_state))))
    # Going on from an earlier result with its seed must not repeat its resamples.
    if earlier is not None:
        sample = sample.with_substream(earlier.shape[-1])
    # The engine draws at least one resample, which ``_after_earlier`` drops if ``count`` is 0.
    draws = draw_replicates(sample, max(count, 1), Mode.of(sample))
    if len(samples) > 1 and not paired:
        draws = draws._replace(samples=_samples_to_jackknife(draws.samples[0], samples, adapter))
    if earlier is not None:
        draws = _after_earlier(earlier, draws, count)
    # The result is not Bayesian, and holds back its warnings, which are raised as SciPy's below.
    result = make_result(draws, source, False, sample.stream, announce=False)
    distribution = np.array(np.moveaxis(result.replicates, 0, -1), dtype)
    standard_error = _array_or_scalar(result.standard_error, dtype)
    ours = BootstrapResult(Interval(None, None), distribution, standard_error)
    if is_extreme:  # each method has its own answer at the very ends, which SciPy is left to give
        import scipy.stats

        options.update(n_resamples=0, bootstrap_result=ours)
        return scipy.stats.bootstrap(**options)
    for message in result._warnings():
        warn(message, _degenerate_data_warning())
    low, high = result.interval(confidence_level, method, alternative)
    ours.confidence_interval = Interval(_array_or_scalar(low, dtype), _array_or_scalar(high, dtype))
    return ours


def _array_or_scalar(values: AnyArray, dtype: np.dtype) -> Any:
    """Give a field of the result SciPy's form: an array of this type, or a scalar if it is 0-D."""
    return np.array(values, dtype)[()]


@functools.cache
def _degenerate_data_warning() -> type[Warning]:
    """Return a warning class that is both SciPy's and ours, so that a filter for either catches it.

    Importing ``scipy.stats`` takes as long as a first bootstrap, so it waits until it is needed.
    """
    import scipy.stats

    bases = scipy.stats.DegenerateDataWarning, ReliabilityWarning
    return type("DegenerateDataWarning", bases, {"__module__": __name__})


def _seed(rng: Any, random_state: Any) -> int:
    """Draw an integer seed from the source of randomness that SciPy would use.

    An integer ``random_state`` seeds a legacy generator, and an integer ``rng`` a modern one. With
    neither, the source is NumPy's global generator. So the user's ways of making SciPy's draws
    repeatable work here too.
    """
    if isinstance(random_state, numbers.Integral):
        random_state = np.random.RandomState(int(random_state))
    source = random_state if rng is None else rng
    if source is None:
        source = np.random
    if source is np.random or isinstance(source, np.random.RandomState):
        return int(source.randint(2**63, dtype=np.int64))
    return int(np.random.default_rng(source).integers(2**63))


@np.errstate(all="ignore")
def _result_type(
    samples: list[np.ndarray], adapter: _Adapter, sample: Sample, mode: Mode
) -> np.dtype:
    """Return the float type of SciPy's result, which is that of the statistic's value.

    That is float64 unless the data is float32. A user's function of float32 data is called once to
    see what it returns. If its value differs from the engine's, this raises, which hands the call
    to SciPy.
    """
    if np.result_type(*samples) != FLOAT32:
        return FLOAT64
    is_built_in = not sample.statistic._switches.sees_raw_data
    if is_built_in:
        return FLOAT32
    estimate = make_plan(sample, mode).estimate  # the engine's value on the data, flattened
    try:
        value = adapter.apply(adapter.function, tuple(map(np.array, samples)), None)
    except (AttributeError, TypeError):  # written for JAX's arrays alone
        return FLOAT32
    # A float32 0.1 is not above 0.1, but the same number in float64 is.
    atol = _ABSOLUTE_TOLERANCE * np.abs(estimate).max()
    if not np.allclose(value.ravel(), estimate, _RELATIVE_TOLERANCE, atol, equal_nan=True):
        raise ValueError("The statistic gives another value once its data is in float64.")
    return FLOAT32 if value.dtype == FLOAT32 else FLOAT64


def _read_samples(data: Sequence[Data], axis: int) -> list[np.ndarray]:
    """Return the samples with the resampled axis first, and the other axes broadcast together.

    That is the engine's layout. An error here hands the call to SciPy, which has its own message.
    """
    arrays = [as_numbers("data", sample) for sample in data]
    rank = max(array.ndim for array in arrays)
    arrays = [np.moveaxis(np.array(array, ndmin=rank, copy=None), axis, 0) for array in arrays]
    if min(map(len, arrays)) < 2:
        raise ValueError("Each sample needs at least two observations.")
    shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
    return [np.broadcast_to(array, (len(array), *shape)) for array in arrays]


def _adapter(statistic: UserFunction, vectorized: bool | None) -> _Adapter:
    """Wrap the statistic so that the engine can call it as SciPy would.

    As in SciPy, by default it is vectorized if it has an ``axis``. The signature of one with a
    built-in form is not read, since ``_read_call`` gives the engine that form in place of the
    wrapper.
    """
    if vectorized is None:
        vectorized = (
            as_built_in(statistic) is None and "axis" in inspect.signature(statistic).parameters
        )
    return _Adapter(Function.of(statistic), name_of(statistic), takes_axis=bool(vectorized))


def _read_call(
    samples: list[np.ndarray], statistic: UserFunction, adapter: _Adapter, paired: bool
) -> tuple[Sample, Source]:
    """Return what the engine resamples, and the description of the data that its result shows.

    Paired samples share their rows. Independent ones are joined end to end, and each is a stratum.
    ``plug_in`` has those resampled as in SciPy, without the engine's correction for bias. The seed
    is 0 until the caller sets the real one.
    """
    # ``read_sample`` takes a seed, the data, the statistic, whether it is Bayesian, and the design.
    if paired or len(samples) == 1:
        statistic = as_built_in(statistic) or adapter
        return read_sample(0, tuple(samples), statistic, False, DesignOptions())
    sizes = [len(sample) for sample in samples]
    joined = adapter._replace(cuts=_cuts(samples))
    strata = np.repeat(np.arange(len(sizes)), sizes)
    sample, source = read_sample(0, np.concatenate(samples), joined, False, DesignOptions(strata))
    return sample.plug_in(), source


def _cuts(samples: list[np.ndarray]) -> tuple[int, ...]:
    """Return the row at which each sample but the first begins, once they are joined end to end.

    The engine resamples the joined rows, and they are split here again for the statistic.
    """
    sizes = [len(sample) for sample in samples]
    return tuple(np.cumsum(sizes[:-1]).tolist())


def _samples_to_jackknife(
    joined: Sample, samples: list[np.ndarray], adapter: _Adapter
) -> tuple[Sample, ...]:
    """Return a ``Sample`` for each independent sample, whose statistic holds the others fixed.

    BCa's acceleration comes from jackknifing each sample in turn, as it does in SciPy.
    """
    # They are cut from the joined data, so that they have the one type in which they were drawn.
    parts = np.split(cast_raw_data(joined.data[0], FLOAT64), _cuts(samples))

    def alone(i: int) -> Sample:
        fixed = tuple(None if j == i else other for j, other in enumerate(parts))
        sample, _ = read_sample(0, parts[i], adapter._replace(fixed=fixed), False, DesignOptions())
        # The mode is eager, and has the float type in which the resamples were drawn.
        sample, _ = adapt_statistic(sample, Mode(True, joined.dtype), may_use_host=False)
        return sample._replace(estimate=joined.estimate, dtype=joined.dtype)

    return tuple(alone(i) for i in range(len(parts)))


def _after_earlier(earlier: np.ndarray, draws: Draws, count: int) -> Draws:
    """Return the draws with an earlier bootstrap distribution before the first ``count`` of them.

    ``earlier`` has its resamples last. The engine holds a flat row for each, less ``draws.origin``.
    This is how ``bootstrap_result`` adds resamples to a result, as it does in SciPy.
    """
    if earlier.shape[:-1] != draws.layout.shapes[0]:
        raise ValueError("bootstrap_result comes from a statistic of another shape.")
    old_rows = earlier.reshape(-1, earlier.shape[-1]).T - draws.origin
    new_rows = np.asarray(draws.replicates)[:count]
    return draws._replace(replicates=np.concatenate([old_rows, new_rows]))
