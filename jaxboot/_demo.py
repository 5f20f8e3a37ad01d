"""``python -m jaxboot demo``: a short tour on whatever device JAX finds."""

import time
from collections.abc import Callable
from typing import TypeVar

import jax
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


def main() -> None:
    device = jax.devices()[0]
    print(f"jaxboot on JAX {jax.__version__}, device {device} ({device.device_kind})")
    _resampling()
