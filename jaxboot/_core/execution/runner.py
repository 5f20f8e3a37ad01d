"""The one runner of long eager work: threads, a mesh, a progress bar and Ctrl-C.

The work is a sequence of numbered steps. A lane is the state of one independent share of it, such
as a group of chains, and on a CPU each lane has a thread. A compiled call cannot be interrupted, so
the lanes are advanced by a short span of steps at a time. Between spans, Python updates the
progress bar and notices Ctrl-C.

The work may be a bootstrap's resamples, the steps of Metropolis or a bandit simulation. Its kernel
is the compiled function that takes its steps. The work is eager, which means that it runs on
concrete values, outside any trace.
"""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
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
_MOST_GROWTH = 8  # the factor by which a span may be longer than the one before
_UNTIMED_SPANS = 64  # about as many equal spans make up a run that cannot go by the clock


# A pool of each size is kept for good. New threads start on their parent's core, and would share it
# for the whole of a short job.
_pool = functools.cache(ThreadPoolExecutor)


def usable_cores() -> int:
    """Return the number of cores on which this process may run.

    The runner makes a lane for each, since more threads than that would only take turns.
    """
    # Only Linux lets a process be confined to some of them.
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Runner:
    """Takes lanes of work through numbered steps, and returns to Python five times a second.

    ``num_lanes`` tells the caller how many lanes are worth making. They run in turn, unless
    ``share`` has compiled a kernel that threads may call at once.
    """

    def __init__(self, mode: Mode, description: str) -> None:
        """Choose the number of lanes: one for each core on a CPU, and one on a GPU or a mesh.

        ``mode`` says where the work runs, on one device or over a mesh of them. ``description`` is
        the label of the progress bar.
        """
        self.mode = mode
        self.description = description
        self._threads = 1
        # The devices of a mesh must all meet their calls in one order.
        self.num_lanes = usable_cores() if mode.hardware.takes_threads and mode.mesh is None else 1

    def place(self, tree: PyTree) -> PyTree:
        """Put a kernel's inputs on the run's devices once, so that no call pays for a transfer.

        On a mesh, whether the run's own or one that the user has set, each device gets a whole
        copy.
        """
        if self.mode.mesh is not None:
            return jax.device_put(tree, NamedSharding(self.mode.mesh, jax.P()))
        if not jax.sharding.get_abstract_mesh().empty:
            return jax.device_put(tree, jax.P())
        # Committed to no device, they compile to the same program as NumPy's arrays do.
        return jax.device_put(tree, may_alias=True)

    def share(self, lowering: Lowering) -> Callable[..., PyTree]:
        """Compile a kernel, and return a function by which the lanes may call it side by side.

        JAX's scopes belong to a thread. So it is compiled in this one, and each call restores the
        x64 mode that is in force now. The function takes the kernel's arguments that are not
        static. ``lowering`` is the kernel, traced but not yet compiled. Compiling it also tells
        whether threads may call it at once, and if they may not, the lanes run in turn.
        """
        place = self.mode.device, self.mode.mesh, jax.sharding.get_mesh()
        compiled, is_thread_safe = lowering.compile(place)
        x64 = jax.enable_x64.value
        self._threads = self.num_lanes if is_thread_safe else 1

        @entry_point  # which restores JAX's default settings in the thread that calls
        def call(*arguments: PyTree) -> PyTree:
            with jax.enable_x64(x64):
                return compiled(*jax.tree.leaves(arguments))

        return call

    def run(
        self, advance: Callable[[S, int, int], S], lanes: list[S], stops: Sequence[int]
    ) -> Iterator[list[S]]:
        """Advance all the lanes from step 0, and yield them at each of the rising ``stops``.

        ``advance(lane, first, last)`` returns a lane after the steps from ``first`` to ``last -
        1``. On one host the first span is one step, and each later one is sized by the speed of the
        one before. The stops are where the caller has work of its own, such as recording the totals
        so far.
        """
        # Several hosts must all make the same calls, so they cannot go by their own clocks.
        is_timed = jax.process_count() == 1
        span_length = 1 if is_timed else max(stops[-1] // _UNTIMED_SPANS, 1)
        map_lanes = _pool(self._threads).map if self._threads > 1 and len(lanes) > 1 else map
        advance_and_wait = partial(_advance_and_wait, jax.default_device.value, advance)
        first = 0
        with _bar(self.description, stops[-1]) as bar:
            for stop in stops:
                while first < stop:
                    last = min(first + span_length, stop)
                    began = time.perf_counter()
                    lanes = list(map_lanes(partial(advance_and_wait, first, last), lanes))
                    if is_timed:
                        steps_a_second = (last - first) / (time.perf_counter() - began)
                        wanted = int(_SECONDS_A_SPAN * steps_a_second)
                        span_length = max(min(wanted, _MOST_GROWTH * span_length), 1)
                    bar.update(last - first)
                    first = last
                yield lanes


def _advance_and_wait(
    device: Device, advance: Callable[[S, int, int], S], first: int, last: int, lane: S
) -> S:
    """Take one lane through a span of steps, and wait until the device has finished them.

    JAX returns before the work is done. Without the wait, a span's time and the progress bar would
    measure only the dispatch.
    """
    with jax.default_device(device):  # which another thread does not inherit
        return jax.block_until_ready(advance(lane, first, last))


def with_progress(items: Iterable[S], count: int, description: str) -> Iterator[S]:
    """Yield the ``count`` items of a loop that runs in Python, under the runner's progress bar."""
    with _bar(description, count) as bar:
        for item in items:
            yield item
            bar.update()


def _bar(description: str, count: int) -> tqdm:
    """Return a progress bar of ``count`` steps, which shows only in a terminal or a notebook.

    A run that ends within a second shows none.
    """
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=description,
        total=count,
        leave=False,
        disable=count < 2 or not watched,
        delay=SECONDS_BEFORE_SHOWING,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    )
