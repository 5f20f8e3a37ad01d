"""A timer that waits for the device and keeps the first call apart."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    """Seconds. ``first`` includes compilation; the others describe the later calls."""

    first: float
    median: float
    fastest: float
    slowest: float


def duration(time: float) -> str:
    unit, name = (1, "s") if time >= 0.9995 else (1e-3, "ms") if time >= 0.9995e-3 else (1e-6, "us")
    return f"{time / unit:.3g} {name}"


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def time_together(
    runs: Mapping[str, Callable[[], Any]], rounds: int = 5, warm: bool = False
) -> dict[str, Timing]:
    """The runs take turns, so that a machine that slows down does so for all of them."""
    first = {name: math.nan if warm else seconds(run) for name, run in runs.items()}
    later: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            # OpenMP and BLAS threads spin for a while after a call, at the next run's expense.
            time.sleep(0.02)
            later[name].append(seconds(run))
    return {
        name: Timing(first[name], statistics.median(times), min(times), max(times))
        for name, times in later.items()
    }
