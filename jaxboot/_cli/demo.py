"""``python -m jaxboot demo``: a short tour on whatever device JAX finds."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jaxboot as jb

T = TypeVar("T")

SAMPLE = [1.865, 3.053, 1.401, 0.569, 4.132]
_NOISE_VARIANCE = 0.01  # that the quadratic model assumes for each observation


def _timed(run: Callable[[], T]) -> tuple[T, str]:
    """Call ``run`` twice, and return its result and a phrase with the warm and the first time.

    The first call compiles, so the tour shows both what a newcomer waits and what later calls cost.
    """
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)
    return result, f"{1000 * seconds[1]:.0f} ms ({seconds[0]:.1f} s with compilation)"


def _resampling() -> None:
    """Print the classical and the Bayesian bootstrap of the mean of five numbers.

    The counts of distinct values show that the first is lumpy on so few rows, and the second
    smooth.
    """
    print(f"\nThe mean of {SAMPLE}, from a million resamples of each kind")
    for name, resample in ("classical", jb.bootstrap), ("Bayesian", jb.bayesian_bootstrap):
        result, took = _timed(lambda: resample(0, SAMPLE, num_resamples=1_000_000))  # noqa: B023
        low, high = result.interval(0.95, method="percentile")
        distinct = len(np.unique(result.replicates))
        interval = f"95% interval ({low:.3f}, {high:.3f})"
        print(f"  {name:9}  {interval}  {distinct:9,} distinct values  {took}")


def _quadratic(theta: Any, x: Any, y: Any) -> Any:
    """Return the log posterior of a polynomial's coefficients, up to a constant.

    The prior is standard normal, and the noise is normal with a known variance.
    """
    log_prior = -0.5 * theta @ theta
    residuals = y - jnp.polyval(theta, x)
    return log_prior - 0.5 * jnp.sum(residuals**2) / _NOISE_VARIANCE


def _metropolis() -> None:
    """Fit a quadratic by Metropolis, and print its draws' moments beside the exact posterior's."""
    x = np.random.default_rng(0).uniform(0, 2, 10)
    y = 2 * x**2 - 3 * x + 1

    # The model is a conjugate linear regression, so its posterior is normal.
    powers = np.vander(x, 3)
    covariance = np.linalg.inv(np.eye(3) + powers.T @ powers / _NOISE_VARIANCE)
    exact_means = covariance @ powers.T @ y / _NOISE_VARIANCE
    exact_sds = np.sqrt(np.diag(covariance))
    chains, took = _timed(lambda: jb.metropolis(0, _quadratic, np.zeros(3), args=(x, y)))
    print(f"\nMetropolis on y = ax^2 + bx + c, 256 chains: {took}. {chains.verdict()}")
    for name, draws, mean, sd in zip("abc", chains.samples.T, exact_means, exact_sds, strict=True):
        print(
            f"  {name} = {draws.mean():6.3f} +- {draws.std():.3f}   exact {mean:6.3f} +- {sd:.3f}"
        )


def main() -> None:
    """Name the device, and run the tour."""
    device = jax.devices()[0]
    print(f"jaxboot on JAX {jax.__version__}, device {device} ({device.device_kind})")
    _resampling()
    _metropolis()
