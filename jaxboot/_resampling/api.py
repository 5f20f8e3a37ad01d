"""The public bootstrap calls."""

from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from jaxboot import stats
from jaxboot._backend import is_traced
from jaxboot._inputs import check_flag, choice, device_in
from jaxboot._resampling.data import merge_sources
from jaxboot._resampling.designs import Columns, doubts_about_pair
from jaxboot._resampling.drawing import draw
from jaxboot._resampling.effects import combine_draws
from jaxboot._resampling.finishing import make_result
from jaxboot._resampling.result import Result
from jaxboot._resampling.sample import read_sample, with_substream
from jaxboot._resampling.sharded import is_reduced_in_place, reduce_in_place
from jaxboot._settings import entry_point
from jaxboot.random._threefry import Key


@entry_point
def bootstrap(
    key: Key,
    data: Any,
    statistic: Callable[..., Any] = stats.mean,
    num_resamples: int = 10_000,
    *,
    strata: Any = None,
    clusters: Any = None,
    frequencies: Any = None,
    sample_weights: Any = None,
    blocks: Any = None,
    nan_policy: str = "raise",
    dtype: Any = None,
    mesh: Mesh | None = None,
) -> Result:
    """The classical bootstrap: the statistic of rows drawn with replacement.

    Args:
        key: A JAX key or an integer seed.
        data: An array, or a tuple or dict of arrays that share axis 0, which is resampled.
            Further axes are separate metrics.
        statistic: One of ``jb.stats``, a weighted function ``f(*data, weights)``, or a plain
            function of the resampled rows. It may return any pytree.
        num_resamples: How many replicates to draw. More of them extend the same sequence.
        strata: A label for each row. Each stratum is resampled within itself.
        clusters: A label for each row. Whole clusters are resampled, within any strata.
        frequencies: How many observations each row stands for.
        sample_weights: Multiply the drawn weights. Their scale does not matter.
        blocks: For a time series: a block length, or a ``jb.weights.Blocks``.
        nan_policy: ``"raise"``, or ``"omit"`` to leave missing values out. A row is dropped
            from just the metrics that lack it, unless the statistic joins columns.
        dtype: float32 or float64, to override the precision that the kernel computes in.
        mesh: A ``jax.sharding.Mesh`` over whose devices the resamples are spread.

    >>> result = jb.bootstrap(0, [1.865, 3.053, 1.401, 0.569, 4.132])
    >>> result.replicates.shape
    (10000,)
    """
    columns = Columns(strata, clusters, frequencies, sample_weights)
    if is_reduced_in_place(data, statistic, False, (*columns, blocks), nan_policy):
        return reduce_in_place(key, data, statistic, num_resamples, dtype, False)
    sample, source = read_sample(key, data, statistic, False, columns, blocks, nan_policy)
    return make_result(
        draw(sample, num_resamples, dtype, device_in(source.home), mesh), source, False
    )


@entry_point
def bayesian_bootstrap(
    key: Key,
    data: Any,
    statistic: Callable[..., Any] = stats.mean,
    num_resamples: int = 10_000,
    *,
    strata: Any = None,
    clusters: Any = None,
    frequencies: Any = None,
    sample_weights: Any = None,
    nan_policy: str = "raise",
    dtype: Any = None,
    mesh: Mesh | None = None,
) -> Result:
    """The Bayesian bootstrap: the posterior of a statistic under Dirichlet weights.

    It takes the arguments of ``bootstrap`` except ``blocks``. The statistic must accept weights.

    >>> def mean_square(x, weights):
    ...     return jnp.average(x**2, weights=weights)
    >>> float(jb.bayesian_bootstrap(0, [1.0, 2.0, 2.0], mean_square).estimate)
    3.0
    """
    columns = Columns(strata, clusters, frequencies, sample_weights)
    if is_reduced_in_place(data, statistic, True, columns, nan_policy):
        return reduce_in_place(key, data, statistic, num_resamples, dtype, True)
    sample, source = read_sample(key, data, statistic, True, columns, None, nan_policy)
    return make_result(
        draw(sample, num_resamples, dtype, device_in(source.home), mesh), source, True
    )


@entry_point
def compare(
    key: Key,
    control: Any,
    treatment: Any,
    statistic: Callable[..., Any] = stats.mean,
    bayesian: bool = False,
    *,
    effect: str = "difference",
    num_resamples: int = 10_000,
    strata: Any = None,
    clusters: Any = None,
    frequencies: Any = None,
    sample_weights: Any = None,
    nan_policy: str = "raise",
    dtype: Any = None,
    mesh: Mesh | None = None,
) -> Result:
    """The treatment's statistic less the control's, from two independent samples.

    Args:
        bayesian: Use the Bayesian bootstrap, and get a posterior of the effect.
        effect: ``"difference"``, or ``"ratio"`` for treatment over control.
        strata: A pair ``(control's, treatment's)``, of which either may be None. So are
            ``clusters``, ``frequencies`` and ``sample_weights``. The rest is as in ``bootstrap``.

    >>> clicks = jb.compare(0, [0, 1], [0, 1], frequencies=([9000, 1000], [8800, 1200]))
    >>> print(f"{clicks.estimate:.2f} +- {clicks.standard_error:.3f}", clicks.p_value() < 0.001)
    0.02 +- 0.004 True
    """
    effect = choice("effect", effect, ("difference", "ratio"))
    check_flag("bayesian", bayesian, "Pass num_resamples by name.")
    pairs = Columns(strata, clusters, frequencies, sample_weights)
    for name, pair in pairs._asdict().items():
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"{name} must be a pair: (the control's, the treatment's).")
    samples, sources = [], []
    for i, (name, data) in enumerate({"control": control, "treatment": treatment}.items()):
        columns = Columns(*(None if pair is None else pair[i] for pair in pairs))
        sample, source = read_sample(
            key, data, statistic, bayesian, columns, None, nan_policy, name
        )
        samples.append(with_substream(sample, i))
        sources.append(source)
    source = merge_sources(*sources)
    source = source._replace(doubts=source.doubts + doubts_about_pair(clusters))
    traced = is_traced(samples)
    draws = [
        draw(sample, num_resamples, dtype, device_in(source.home), mesh, traced)
        for sample in samples
    ]
    return make_result(combine_draws(effect, *draws), source, bayesian, effect)
