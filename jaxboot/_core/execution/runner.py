"""The one runner of long eager work: threads, a mesh, a progress bar and Ctrl-C."""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import jax
from jax.sharding import NamedSharding
from tqdm import tqdm

from jaxboot._core.execution.mode import Mode
from jaxboot._core.execution.programs import Lowering
from jaxboot._core.execution.settings import entry_point
from jaxboot._core.types import Device, PyTree

S = TypeVar("S")

SECONDS_BEFORE_SHOWING = 1.0
_SECONDS_A_SPAN = 0.2


# New threads start on their parent's core, and would share it for the whole of a short job.
_pool = functools.cache(ThreadPoolExecutor)


def usable_cores() -> int:
    # Only Linux lets a process be confined to some of them.
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Runner:
    """Takes lanes of work through numbered steps, and returns to Python five times a second."""

    def __init__(self, mode: Mode, description: str) -> None:
        self.mode, self.description, self._threads = mode, description, 1
        # The devices of a mesh must all meet their calls in one order.
        self.num_lanes = usable_cores() if mode.hardware.takes_threads and mode.mesh is None else 1

    def place(self, tree: PyTree) -> PyTree:
        """Once, so that no call pays for a transfer."""
        if self.mode.mesh is not None:
            return jax.device_put(tree, NamedSharding(self.mode.mesh, jax.P()))
        if not jax.sharding.get_abstract_mesh().empty:
            return jax.device_put(tree, jax.P())
        # Committed to no device, they compile to the same program as NumPy's arrays do.
        return jax.device_put(tree, may_alias=True)

    def share(self, lowering: Lowering) -> Callable[..., PyTree]:
        """Compile a kernel for lanes to call side by side, in this thread and so in its scopes."""
        place = self.mode.device, self.mode.mesh, jax.sharding.get_mesh()
        compiled, shares = lowering.compile(place)
        x64 = jax.enable_x64.value
        self._threads = self.num_lanes if shares else 1

        @entry_point
        def call(*arguments: PyTree) -> PyTree:
            with jax.enable_x64(x64):
                return compiled(*jax.tree.leaves(arguments))

        return call

    def run(
        self, advance: Callable[[S, int, int], S], lanes: list[S], stops: Sequence[int]
    ) -> Iterator[list[S]]:
        """The lanes at each stop. ``advance(lane, first, last)`` takes one through those steps."""
        # Several hosts must all make the same calls, so they cannot go by their own clocks.
        timed = jax.process_count() == 1
        first, length = 0, 1 if timed else max(stops[-1] // 64, 1)
        each = _pool(self._threads).map if self._threads > 1 and len(lanes) > 1 else map
        finished = partial(_finished, jax.default_device.value, advance)
        with self._bar(stops[-1]) as bar:
            for stop in stops:
                while first < stop:
                    last, began = min(first + length, stop), time.perf_counter()
                    lanes = list(each(partial(finished, first, last), lanes))
                    if timed:
                        rate = (last - first) / (time.perf_counter() - began)
                        length = max(min(int(_SECONDS_A_SPAN * rate), 8 * length), 1)
                    bar.update(last - first)
                    first = last
                yield lanes

    def _bar(self, count: int) -> tqdm:
        """Logs and pipes get none, and neither does a run that ends within a second."""
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        return tqdm(
            desc=self.description,
            total=count,
            leave=False,
            disable=count < 2 or not watched,
            delay=SECONDS_BEFORE_SHOWING,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        )


def _finished(
    device: Device, advance: Callable[[S, int, int], S], first: int, last: int, lane: S
) -> S:
    with jax.default_device(device):  # which another thread does not inherit
        return jax.block_until_ready(advance(lane, first, last))
