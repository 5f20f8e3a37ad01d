"""The diagnostics of Vehtari et al. (2021) and Margossian et al. (2024), as ArviZ computes them.

Each takes concrete draws of shape (chain, draw, ...) and works in float64, where they lie.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri

from jaxboot._core.execution.placement import precise
from jaxboot._core.execution.programs import kernel
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.inputs.arrays import as_numbers
from jaxboot._core.inputs.options import choice, whole_number
from jaxboot._core.types import FLOAT64, AnyArray, Data, namespace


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
    return _each_quantity(lambda x: _bulk_and_folded(_plain_r_hat, _split(x)), draws)


@entry_point
def nested_r_hat(draws: Data, superchain_size: int) -> AnyArray:
    """Whether many short chains agree: the nested R-hat of Margossian et al. (2024), on ranks.

    Each run of ``superchain_size`` chains must have shared a start. Chains left over are ignored.

    >>> draws = np.random.default_rng(0).normal(size=(64, 100))
    >>> round(float(jb.mcmc.nested_r_hat(draws, 4)), 2)
    1.0
    """
    size = whole_number("superchain_size", superchain_size)

    def nested(halves: AnyArray) -> float:
        count = len(halves) // (2 * size)
        groups = halves.reshape(2, count, size, -1).swapaxes(0, 1).reshape(count, 2 * size, -1)
        means = groups.mean(2)
        within = means.var(1, ddof=1) + groups.var(2, ddof=1).mean(1)
        return np.sqrt(np.float64(1 + means.mean(1).var(ddof=1) / within.mean()))

    def one(x: AnyArray) -> float:
        count = len(x) // size
        return _bulk_and_folded(nested, _split(x[: count * size])) if count > 1 else np.nan

    return _each_quantity(one, draws)


@entry_point
def ess(draws: Data, kind: str = "bulk") -> AnyArray:
    """How many independent draws each quantity's are worth (Vehtari et al., 2021).

    It is the effective sample size for the ``"bulk"``, the 5% ``"tail"`` or the ``"mean"``.

    >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
    >>> bool(3500 < jb.mcmc.ess(draws) < 4500)
    True
    """
    forms: dict[str, Callable[[AnyArray], float]] = {
        "bulk": lambda x: _ess(_normal_scores(_split(x))),
        "tail": lambda x: np.min([_ess(_split(x <= q)) for q in quantiles(x, 0.05, 0.95)]),
        "mean": lambda x: _ess(_split(x)),
    }
    return _each_quantity(forms[choice("kind", kind, forms)], draws)


@entry_point
def mcse(draws: Data, of: str | float = "mean") -> AnyArray:
    """The Monte Carlo standard error of the ``"mean"``, the ``"sd"``, or a quantile such as 0.05.

    It gives one for each quantity, by the methods of Vehtari et al. (2021).

    >>> draws = np.random.default_rng(0).normal(size=(4, 2500))
    >>> round(float(jb.mcmc.mcse(draws)), 3)
    0.01
    """

    def of_mean(x: AnyArray) -> float:
        return x.std(ddof=1) / np.sqrt(_ess(_split(x)))

    def of_sd(x: AnyArray) -> float:
        squares = (x - x.mean()) ** 2
        return np.sqrt(squares.var() / _ess(_split(squares)) / squares.mean()) / 2

    def of_quantile(x: AnyArray) -> float:
        level = float(of)
        width = np.sqrt(level * (1 - level) / _ess(_split(x <= quantiles(x, level))))
        if np.isnan(width):
            return np.nan
        return np.ptp(quantiles(x, *np.clip([level - width, level + width], 0, 1))) / 2

    if isinstance(of, str):
        of = choice("of", of, ("mean", "sd"))
    return _each_quantity({"mean": of_mean, "sd": of_sd}.get(str(of), of_quantile), draws)


def _each_quantity(function: Callable[[AnyArray], float], draws: Data) -> AnyArray:
    """Constant, non-finite or too few draws give NaN, which passes no threshold."""
    array = as_numbers("draws", draws, may_stay=True)
    if array.ndim < 2:
        raise ValueError(f"draws must have shape (chain, draw, ...), not {array.shape}.")
    xp, results = namespace(array), np.full(array.shape[2:], np.nan)
    with np.errstate(divide="ignore", invalid="ignore"), precise(array):
        for index in np.ndindex(*results.shape):
            x = array[:, :, *index].astype(FLOAT64).ravel().reshape(array.shape[:2])
            if x.shape[1] >= 4 and xp.isfinite(x).all() and xp.ptp(x) > 0:
                results[index] = function(x)
    return results[()]


def quantiles(x: AnyArray, *levels: float) -> np.ndarray:
    return np.asarray(namespace(x).quantile(x, np.array(levels)))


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


def _bulk_and_folded(measure: Callable[[AnyArray], float], x: AnyArray) -> float:
    return np.max([measure(_normal_scores(y)) for y in (x, abs(x - quantiles(x, 0.5)))])


def _plain_r_hat(x: AnyArray) -> float:
    length = x.shape[1]
    return np.sqrt(1 - 1 / length + x.mean(1).var(ddof=1) / x.var(1, ddof=1).mean())


def _ess(x: AnyArray) -> float:
    """Geyer's initial monotone sequence, on autocorrelations pooled over the chains."""
    xp, length, x = namespace(x), x.shape[1], x.astype(FLOAT64, copy=False)
    means = x.mean(1)
    spectrum = abs(xp.fft.rfft(x - means[:, None], 2 * length)) ** 2
    covariance = np.asarray(xp.fft.irfft(spectrum.mean(0))[:length]) / length
    within = covariance[0] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[0] + float(means.var(ddof=1)))
    if np.isnan(correlation).any():
        return np.nan
    correlation[0] = 1
    pairs = correlation[: 2 * max((length - 1) // 2, 1)].reshape(-1, 2).sum(1)
    end = int(np.append(pairs[:-1] > 0, False).argmin())
    tau = 2 * np.minimum.accumulate(pairs[:end]).sum() - 1 + max(correlation[2 * end], 0)
    return x.size / max(tau, 1 / np.log10(x.size))
