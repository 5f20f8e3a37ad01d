"""A progress bar for long eager runs."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

SECONDS_BEFORE_SHOWING = 1.0


def with_progress(parts: Iterable[T], count: int, description: str) -> Iterable[T]:
    """Logs and pipes get no bar, and neither does a run that ends within a second."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if count < 2 or not watched:
        return parts
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    return tqdm(
        parts, description, count, leave=False, delay=SECONDS_BEFORE_SHOWING, bar_format=layout
    )
