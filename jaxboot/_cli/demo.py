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


def _timed(run: Callable[[], T]) -> tuple[T, str]:
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        seconds.append(time.perf_counter() - start)
    return result, f"{1000 * seconds[1]:.0f} ms ({seconds[0]:.1f} s with compilation)"


def _resampling() -> None:
    print(f"\nThe mean of {SAMPLE}, from a million resamples of each kind")
    for name, resample in ("classical", jb.bootstrap), ("Bayesian", jb.bayesian_bootstrap):
        result, took = _timed(lambda: resample(0, SAMPLE, num_resamples=1_000_000))  # noqa: B023
        low, high = result.interval(0.95, method="percentile")
        distinct = len(np.unique(result.replicates))
        interval = f"95% interval ({low:.3f}, {high:.3f})"
        print(f"  {name:9}  {interval}  {distinct:9,} distinct values  {took}")


def _quadratic(theta: Any, x: Any, y: Any) -> Any:
    return -0.5 * theta @ theta - 0.5 * jnp.sum((y - jnp.polyval(theta, x)) ** 2) / 0.01


def _metropolis() -> None:
    x = np.random.default_rng(0).uniform(0, 2, 10)
    y, powers = 2 * x**2 - 3 * x + 1, np.vander(x, 3)
    covariance = np.linalg.inv(np.eye(3) + powers.T @ powers / 0.01)
    exact = zip(covariance @ powers.T @ y / 0.01, np.sqrt(np.diag(covariance)), strict=True)
    chains, took = _timed(lambda: jb.metropolis(0, _quadratic, np.zeros(3), args=(x, y)))
    print(f"\nMetropolis on y = ax^2 + bx + c, 256 chains: {took}. {chains.verdict()}")
    for name, draws, (mean, sd) in zip("abc", chains.samples.T, exact, strict=True):
        print(
            f"  {name} = {draws.mean():6.3f} +- {draws.std():.3f}   exact {mean:6.3f} +- {sd:.3f}"
        )


def main() -> None:
    device = jax.devices()[0]
    print(f"jaxboot on JAX {jax.__version__}, device {device} ({device.device_kind})")
    _resampling()
    _metropolis()
