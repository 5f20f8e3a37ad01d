"""The diagnostics of Vehtari et al. (2021) and Margossian et al. (2024), as ArviZ computes them.

Each takes concrete draws of shape (chain, draw, ...) and works in float64, where they lie.
So the functions of one quantity's draws take NumPy's arrays and traced ones alike.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jaxboot._core.execution.placement import (
    run_where_it_lies,
)
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import choice, whole_number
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
    return _each_quantity(forms[choice("kind", kind, forms)], draws)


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
    return _each_quantity(forms[choice("of", of, forms)], draws)


def _each_quantity(function: Callable[..., AnyArray], draws: Data, *options: object) -> AnyArray:
    """Constant, non-finite or too few draws give NaN, which passes no threshold."""
    array = as_numbers("draws", draws, may_stay=True)
    if array.ndim < 2:
        raise ValueError(f"draws must have shape (chain, draw, ...), not {array.shape}.")
    results = np.full(array.shape[2:], np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        for index in np.ndindex(*results.shape) if array.shape[1] >= 4 else ():
            place = tuple(map(np.int32, index))
            results[index] = run_where_it_lies(_of_quantity, function, array, place, options)
    return results[()]


def _of_quantity(
    function: Callable[..., AnyArray], draws: AnyArray, index: tuple, options: tuple
) -> Numbers:
    xp, x = namespace(draws), draws[:, :, *index].astype(FLOAT64).ravel().reshape(draws.shape[:2])
    is_usable = xp.isfinite(x).all() & (xp.ptp(x) > 0)
    if xp is np and not is_usable:
        return np.nan
    return xp.where(is_usable, function(x, *options), np.nan)


def _r_hat(x: AnyArray) -> AnyArray:
    return _bulk_and_folded(_plain_r_hat, _split(x))


def _nested_r_hat(x: AnyArray, size: int) -> Numbers:
    count = len(x) // size

    def nested(halves: AnyArray) -> AnyArray:
        groups = halves.reshape(2, count, size, -1).swapaxes(0, 1).reshape(count, 2 * size, -1)
        means = groups.mean(2)
        within = means.var(1, ddof=1) + groups.var(2, ddof=1).mean(1)
        return (1 + means.mean(1).var(ddof=1) / within.mean()) ** 0.5

    return _bulk_and_folded(nested, _split(x[: count * size])) if count > 1 else np.nan


def _bulk_ess(x: AnyArray) -> AnyArray:
    return _ess(_normal_scores(_split(x)))


def _tail_ess(x: AnyArray) -> AnyArray:
    return namespace(x).minimum(*(_mean_ess(x <= end) for end in _quantiles(x, 0.05, 0.95)))


def _mean_ess(x: AnyArray) -> AnyArray:
    return _ess(_split(x))


def _mean_error(x: AnyArray) -> AnyArray:
    return x.std(ddof=1) / _mean_ess(x) ** 0.5


def _sd_error(x: AnyArray) -> AnyArray:
    squares = (x - x.mean()) ** 2
    return (squares.var() / _mean_ess(squares) / squares.mean()) ** 0.5 / 2


def _quantile_error(x: AnyArray, level: float) -> AnyArray:
    xp = namespace(x)
    width = xp.sqrt(level * (1 - level) / _mean_ess(x <= _quantiles(x, level)))
    ends = xp.nan_to_num(xp.asarray([level - width, level + width])).clip(0, 1)
    return xp.where(xp.isnan(width), np.nan, xp.ptp(_quantiles(x, *ends)) / 2)


def _quantiles(x: AnyArray, *levels: Numbers) -> AnyArray:
    xp = namespace(x)
    return xp.quantile(x, xp.asarray(levels))


def _split(x: AnyArray) -> AnyArray:
    half = x.shape[1] // 2
    return namespace(x).concatenate([x[:, :half], x[:, -half:]])


@kernel()
def _scores(twice_ranks: AnyArray, size: int) -> AnyArray:
    return ndtri((twice_ranks / 2 - 3 / 8) / (size + 1 / 4))


@functools.lru_cache(maxsize=1)
def _scores_of_half_ranks(size: int) -> AnyArray:
    with jax.enable_x64(True):
        return np.asarray(_scores(np.arange(2, 2 * size + 1), size))


def _normal_scores(x: AnyArray) -> AnyArray:
    """Rejections repeat a draw, so ties are the rule. They share their average rank."""
    if namespace(x) is jnp:
        ordered = jnp.sort(x, axis=None)
        below, up_to = (jnp.searchsorted(ordered, x, side) for side in ("left", "right"))
        return _scores((below + up_to + 1).astype(x.dtype), x.size)
    _, place, counts = np.unique(x, return_inverse=True, return_counts=True)
    return _scores_of_half_ranks(x.size)[2 * counts.cumsum() - counts - 1][place].reshape(x.shape)


def _bulk_and_folded(measure: Callable[[AnyArray], AnyArray], x: AnyArray) -> AnyArray:
    folded = namespace(x).abs(x - _quantiles(x, 0.5))
    return namespace(x).maximum(measure(_normal_scores(x)), measure(_normal_scores(folded)))


def _plain_r_hat(x: AnyArray) -> AnyArray:
    length = x.shape[1]
    return (1 - 1 / length + x.mean(1).var(ddof=1) / x.var(1, ddof=1).mean()) ** 0.5


def _ess(x: AnyArray) -> AnyArray:
    """Geyer's initial monotone sequence, on autocorrelations pooled over the chains."""
    xp, length, x = namespace(x), x.shape[1], x.astype(FLOAT64, copy=False)
    means = x.mean(1)
    spectrum = abs(xp.fft.rfft(x - means[:, None], 2 * length)) ** 2
    covariance = xp.fft.irfft(spectrum.mean(0))[:length] / length
    within = covariance[0] * length / (length - 1)
    estimated = 1 - (within - covariance) / (covariance[0] + means.var(ddof=1))
    correlation = xp.where(xp.arange(length) == 0, 1, estimated)
    pairs = correlation[: 2 * max((length - 1) // 2, 1)].reshape(-1, 2).sum(1)
    monotone = -running_max(-pairs)
    is_initial = (monotone > 0) & (xp.arange(len(pairs)) < len(pairs) - 1)
    last = xp.maximum(correlation[2 * is_initial.sum()], 0)
    tau = 2 * xp.where(is_initial, monotone, 0).sum() - 1 + last
    return xp.where(
        xp.isnan(estimated).any(), np.nan, x.size / xp.maximum(tau, 1 / np.log10(x.size))
    )
