"""A timer that waits for the device and keeps the first call apart.

The ``bench`` command and the scripts in ``benchmarks/`` take and print their times with it. JAX
returns from a call before the work is done, so a plain timer would measure only the dispatch.
"""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    """The times of one function, in seconds.

    ``first`` is the first call, which includes compilation. The others describe the later calls.
    """

    first: float
    median: float
    fastest: float
    slowest: float


def duration(time: float) -> str:
    """Write a time in seconds to three digits, in the unit that suits it, such as "12.3 ms"."""
    # From 0.9995 of a unit, three digits of the next smaller unit would round up to 1e+03.
    if time >= 0.9995:
        return f"{time:.3g} s"
    if time >= 0.9995e-3:
        return f"{time / 1e-3:.3g} ms"
    return f"{time / 1e-6:.3g} us"


def seconds(run: Callable[[], Any]) -> float:
    """Time one call of ``run``, until the device has finished its output."""
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def time_together(
    runs: Mapping[str, Callable[[], Any]], rounds: int = 5, warm: bool = False
) -> dict[str, Timing]:
    """Time each of the named ``runs`` once for its first call, and then ``rounds`` times.

    The runs take turns, so that a machine that slows down does so for all of them. If they are
    already ``warm``, the first call is skipped and its time is NaN.
    """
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
