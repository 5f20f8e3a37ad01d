"""The diagnostics of Vehtari et al. (2021) and Margossian et al. (2024), as ArviZ computes them.

Each takes concrete draws of shape (chain, draw, ...) and works in float64. Large draws on an
accelerator stay there, and any others are handled in NumPy. So the functions of one quantity's
draws take NumPy's arrays and traced ones alike. In those, ``x`` has axes (chain, draw).
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jaxboot._core.execution.placement import run_where_it_lies
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import one_of, whole_number
from jaxboot._core.quantiles import running_max
from jaxboot._core.types import FLOAT64, AnyArray, Data, Numbers, namespace


@entry_point
def r_hat(draws: Data) -> AnyArray:
    """Whether chains agree: the rank-normalised split R-hat of Vehtari et al. (2021).

    It gives the larger of the bulk and folded forms, for each quantity in ``draws``, whose first
    axes are (chain, draw). That is about ``sqrt(1 + 2 * tau / draws)`` even for converged chains
    with autocorrelation time ``tau``, so for many short chains prefer ``nested_r_hat``.

    >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
    >>> round(float(jb.mcmc.r_hat(draws)), 2)
    1.0
    """
    return _each_quantity(_r_hat, draws)


@entry_point
def nested_r_hat(draws: Data, superchain_size: int) -> AnyArray:
    """Whether many short chains agree: the nested R-hat of Margossian et al. (2024), on ranks.

    Each run of ``superchain_size`` chains must have shared a start. Chains left over are ignored.

    >>> draws = np.random.default_rng(0).normal(size=(64, 100))
    >>> round(float(jb.mcmc.nested_r_hat(draws, 4)), 2)
    1.0
    """
    return _each_quantity(_nested_r_hat, draws, whole_number("superchain_size", superchain_size))


@entry_point
def ess(draws: Data, kind: str = "bulk") -> AnyArray:
    """How many independent draws each quantity's are worth (Vehtari et al., 2021).

    It is the effective sample size for the ``"bulk"``, the 5% ``"tail"`` or the ``"mean"``.

    >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
    >>> bool(3500 < jb.mcmc.ess(draws) < 4500)
    True
    """
    forms = {"bulk": _bulk_ess, "tail": _tail_ess, "mean": _mean_ess}
    return _each_quantity(forms[one_of("kind", kind, forms)], draws)


@entry_point
def mcse(draws: Data, of: str | float = "mean") -> AnyArray:
    """The Monte Carlo standard error of the ``"mean"``, the ``"sd"``, or a quantile such as 0.05.

    It gives one for each quantity, by the methods of Vehtari et al. (2021).

    >>> draws = np.random.default_rng(0).normal(size=(4, 2500))
    >>> round(float(jb.mcmc.mcse(draws)), 3)
    0.01
    """
    if not isinstance(of, str):
        return _each_quantity(_quantile_error, draws, float(of))
    forms = {"mean": _mean_error, "sd": _sd_error}
    return _each_quantity(forms[one_of("of", of, forms)], draws)


def _each_quantity(function: Callable[..., AnyArray], draws: Data, *options: object) -> AnyArray:
    """Return an array of ``function(x, *options)`` for the draws ``x`` of each quantity.

    Every public diagnostic is this, with its own function. Constant, non-finite or too few draws
    give NaN, which passes no threshold.
    """
    array = as_numbers("draws", draws, may_stay=True)
    if array.ndim < 2:
        raise ValueError(f"draws must have shape (chain, draw, ...), not {array.shape}.")
    results = np.full(array.shape[2:], np.nan)
    if array.shape[1] < 4:  # each half of a chain needs two draws for a variance
        return results[()]
    with np.errstate(divide="ignore", invalid="ignore"):
        for index in np.ndindex(*results.shape):
            place = tuple(map(np.int32, index))
            # This is a call in NumPy, or one compiled program if the draws stayed on a device.
            results[index] = run_where_it_lies(_of_quantity, function, array, place, options)
    return results[()]


def _of_quantity(
    function: Callable[..., AnyArray], draws: AnyArray, index: tuple, options: tuple
) -> Numbers:
    """Apply the function to the quantity at ``index``, or give NaN if its draws are unusable."""
    xp = namespace(draws)
    x = draws[:, :, *index].astype(FLOAT64).ravel().reshape(draws.shape[:2])
    is_usable = xp.isfinite(x).all() & (xp.ptp(x) > 0)
    if xp is np and not is_usable:
        return np.nan
    return xp.where(is_usable, function(x, *options), np.nan)


def _r_hat(x: AnyArray) -> AnyArray:
    """Return the rank-normalised split R-hat."""
    return _bulk_and_folded(_plain_r_hat, _split(x))


def _nested_r_hat(x: AnyArray, size: int) -> Numbers:
    """Return the rank-normalised, split nested R-hat, for superchains of ``size`` chains."""
    count = len(x) // size

    def nested(halves: AnyArray) -> AnyArray:
        # A chain's halves stay in its superchain. The axes are (superchain, half-chain, draw).
        groups = halves.reshape(2, count, size, -1).swapaxes(0, 1).reshape(count, 2 * size, -1)
        means = groups.mean(2)
        within = means.var(1, ddof=1) + groups.var(2, ddof=1).mean(1)
        return (1 + means.mean(1).var(ddof=1) / within.mean()) ** 0.5

    return _bulk_and_folded(nested, _split(x[: count * size])) if count > 1 else np.nan


def _bulk_ess(x: AnyArray) -> AnyArray:
    """Return the effective sample size of the split chains' normal scores."""
    return _ess(_normal_scores(_split(x)))


def _tail_ess(x: AnyArray) -> AnyArray:
    """Return the lesser effective sample size of being below the 5% and the 95% quantile."""
    low, high = _quantiles(x, 0.05, 0.95)
    return namespace(x).minimum(_ess_below(x, low), _ess_below(x, high))


def _ess_below(x: AnyArray, quantile: Numbers) -> AnyArray:
    """Return the effective sample size of the indicator of being at or below a quantile.

    A discrete quantity's upper quantile may be its largest value, so that every draw is at or below
    it. The indicator is then that of being strictly below, which still shows how the chains mix.
    """
    return _mean_ess(namespace(x).where(quantile < x.max(), x <= quantile, x < quantile))


def _mean_ess(x: AnyArray) -> AnyArray:
    """Return the effective sample size of the split chains' own values."""
    return _ess(_split(x))


def _mean_error(x: AnyArray) -> AnyArray:
    """Return the Monte Carlo standard error of the mean."""
    return x.std(ddof=1) / _mean_ess(x) ** 0.5


def _sd_error(x: AnyArray) -> AnyArray:
    """Return the Monte Carlo standard error of the standard deviation, by the delta method."""
    squares = (x - x.mean()) ** 2
    # The variance is the mean of the squares, and its root has its error over twice the sd.
    return (squares.var() / _mean_ess(squares) / squares.mean()) ** 0.5 / 2


def _quantile_error(x: AnyArray, level: float) -> AnyArray:
    """Return the Monte Carlo standard error of the quantile at ``level``.

    The share of draws below it has a binomial standard error, at their effective sample size. The
    result is half the distance between the quantiles one such error to either side.
    """
    xp = namespace(x)
    width = xp.sqrt(level * (1 - level) / _ess_below(x, _quantiles(x, level)))
    ends = xp.nan_to_num(xp.asarray([level - width, level + width])).clip(0, 1)
    return xp.where(xp.isnan(width), np.nan, xp.ptp(_quantiles(x, *ends)) / 2)


def _quantiles(x: AnyArray, *levels: Numbers) -> AnyArray:
    """Return the quantiles of all chains' draws together, as a vector with one for each level."""
    xp = namespace(x)
    return xp.quantile(x, xp.asarray(levels))


def _split(x: AnyArray) -> AnyArray:
    """Make two chains of each, with all first halves first. An odd middle draw is dropped.

    A chain that drifts then shows as two that disagree.
    """
    half = x.shape[1] // 2
    return namespace(x).concatenate([x[:, :half], x[:, -half:]])


@kernel()
def _scores(twice_ranks: AnyArray, size: int) -> AnyArray:
    """Return Blom's (1958) normal scores among ``size`` values. Ranks are doubled to be whole."""
    return ndtri((twice_ranks / 2 - 3 / 8) / (size + 1 / 4))


@functools.lru_cache(maxsize=1)
def _scores_of_half_ranks(size: int) -> AnyArray:
    """Tabulate the normal scores of the ranks 1, 1.5, 2, ..., ``size``.

    Draws in NumPy look their scores up here. All quantities have as many draws, so one table
    serves.
    """
    with jax.enable_x64(True):
        return np.asarray(_scores(np.arange(2, 2 * size + 1), size))


def _normal_scores(x: AnyArray) -> AnyArray:
    """Replace each draw by the normal score of its rank among all the draws.

    Rejections repeat a draw, so ties are the rule. They share their average rank. This is the rank
    normalisation that keeps R-hat and the bulk ESS valid under heavy tails.
    """
    if namespace(x) is jnp:
        ordered = jnp.sort(x, axis=None)
        below, up_to = (jnp.searchsorted(ordered, x, side) for side in ("left", "right"))
        return _scores((below + up_to + 1).astype(x.dtype), x.size)
    _, place, counts = np.unique(x, return_inverse=True, return_counts=True)
    twice_ranks = 2 * counts.cumsum() - counts + 1  # of each distinct value
    return _scores_of_half_ranks(x.size)[twice_ranks - 2][place].reshape(x.shape)


def _bulk_and_folded(measure: Callable[[AnyArray], AnyArray], x: AnyArray) -> AnyArray:
    """Return the larger ``measure`` of the normal scores: of the draws, or of them folded.

    To fold is to take the distance from the median, which shows chains that differ only in scale.
    """
    folded = namespace(x).abs(x - _quantiles(x, 0.5))
    return namespace(x).maximum(measure(_normal_scores(x)), measure(_normal_scores(folded)))


def _plain_r_hat(x: AnyArray) -> AnyArray:
    """Return Gelman and Rubin's (1992) potential scale reduction, for chains as they are given."""
    length = x.shape[1]
    return (1 - 1 / length + x.mean(1).var(ddof=1) / x.var(1, ddof=1).mean()) ** 0.5


def _ess(x: AnyArray) -> AnyArray:
    """Return the effective sample size: the number of draws over their autocorrelation time.

    The autocorrelations are pooled over the chains, and summed by Geyer's (1992) initial monotone
    sequence.
    """
    xp = namespace(x)
    length = x.shape[1]
    x = x.astype(FLOAT64, copy=False)
    means = x.mean(1)
    # Padding to twice the length keeps the transform's correlations from wrapping round.
    spectrum = abs(xp.fft.rfft(x - means[:, None], 2 * length)) ** 2
    autocovariance = xp.fft.irfft(spectrum.mean(0))[:length] / length
    within = autocovariance[0] * length / (length - 1)
    pooled_variance = autocovariance[0] + means.var(ddof=1)
    estimated = 1 - (within - autocovariance) / pooled_variance
    autocorrelation = xp.where(xp.arange(length) == 0, 1, estimated)

    # For a reversible chain the sums of successive pairs of lags are positive and falling.
    pairs = autocorrelation[: 2 * max((length - 1) // 2, 1)].reshape(-1, 2).sum(1)
    monotone = -running_max(-pairs)  # the cumulative minimum
    is_initial = (monotone > 0) & (xp.arange(len(pairs)) < len(pairs) - 1)
    # As in ArviZ, the even lag after the last pair is added once if it is positive.
    next_even_lag = xp.maximum(autocorrelation[2 * is_initial.sum()], 0)
    tau = 2 * xp.where(is_initial, monotone, 0).sum() - 1 + next_even_lag
    # As in ArviZ, anticorrelated draws count for at most log10 of their number each.
    size = x.size / xp.maximum(tau, 1 / np.log10(x.size))
    return xp.where(xp.isnan(estimated).any(), np.nan, size)
