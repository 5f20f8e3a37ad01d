"""Long eager runs return to Python now and then, for a progress bar and for Ctrl-C."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import jax
from tqdm import tqdm

T = TypeVar("T")

SECONDS_BEFORE_SHOWING = 1.0
_SECONDS_A_SPAN = 0.2


def _bar(count: int, description: str) -> tqdm:
    """Logs and pipes get no bar, and neither does a run that ends within a second."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=description,
        total=count,
        leave=False,
        disable=count < 2 or not watched,
        delay=SECONDS_BEFORE_SHOWING,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    )


def with_progress(parts: Iterable[T], count: int, description: str) -> Iterator[T]:
    with _bar(count, description) as bar:
        for part in parts:
            yield part
            bar.update()


def paced_spans(stops: list[int], description: str) -> Iterator[tuple[int, int]]:
    """Spans from 0 that end at each stop, and between them as often as the clock calls for."""
    # Several hosts must all make the same calls, so they cannot go by their own clocks.
    timed = jax.process_count() == 1
    first, length = 0, 1 if timed else max(stops[-1] // 64, 1)
    with _bar(stops[-1], description) as bar:
        for stop in stops:
            while first < stop:
                last, began = min(first + length, stop), time.perf_counter()
                yield first, last
                if timed:
                    rate = (last - first) / max(time.perf_counter() - began, 1e-6)
                    length = max(min(int(_SECONDS_A_SPAN * rate), 8 * length), 1)
                bar.update(last - first)
                first = last
