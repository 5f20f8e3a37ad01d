"""The public bootstrap calls."""

from collections.abc import Callable
from typing import Any

from jaxboot import stats
from jaxboot._inputs import whole_number
from jaxboot._resampling.drawing import draw
from jaxboot._resampling.result import Result, make_result
from jaxboot._resampling.sample import read_sample
from jaxboot.random._threefry import Key


def bootstrap(
    key: Key,
    data: Any,
    statistic: Callable[..., Any] = stats.mean,
    num_resamples: int = 10_000,
    *,
    nan_policy: str = "raise",
    dtype: Any = None,
) -> Result:
    """The classical bootstrap: the statistic of rows drawn with replacement.

    Args:
        key: A JAX key or an integer seed.
        data: An array, or a tuple or dict of arrays that share axis 0, which is resampled.
            Further axes are separate metrics.
        statistic: One of ``jb.stats``, a weighted function ``f(*data, weights)``, or a plain
            function of the resampled rows. It may return any pytree.
        num_resamples: How many replicates to draw. More of them extend the same sequence.
        nan_policy: ``"raise"``, or ``"omit"`` to drop rows with missing values.
        dtype: float32 or float64, to override the precision that the kernel computes in.

    >>> result = jb.bootstrap(0, [1.865, 3.053, 1.401, 0.569, 4.132])
    >>> result.replicates.shape
    (10000,)
    """
    return _resample(key, data, statistic, num_resamples, dtype, False, nan_policy=nan_policy)


def bayesian_bootstrap(
    key: Key,
    data: Any,
    statistic: Callable[..., Any] = stats.mean,
    num_resamples: int = 10_000,
    *,
    nan_policy: str = "raise",
    dtype: Any = None,
) -> Result:
    """The Bayesian bootstrap: the posterior of a statistic under Dirichlet weights.

    It takes the arguments of ``bootstrap``, but the statistic must accept weights.

    >>> def mean_square(x, weights):
    ...     return jnp.average(x**2, weights=weights)
    >>> float(jb.bayesian_bootstrap(0, [1.0, 2.0, 2.0], mean_square).estimate)
    3.0
    """
    return _resample(key, data, statistic, num_resamples, dtype, True, nan_policy=nan_policy)


def _resample(
    key: Key,
    data: Any,
    statistic: Any,
    num_resamples: int,
    dtype: Any,
    bayesian: bool,
    **options: Any,
) -> Result:
    count = whole_number("num_resamples", num_resamples)
    sample, source = read_sample(key, data, statistic, bayesian, **options)
    return make_result(draw(sample, count, dtype, source.device), source, bayesian)
