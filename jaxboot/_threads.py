"""One compiled kernel, called from several threads to fill a CPU's cores."""

import functools
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.stages import Lowered

from jaxboot._settings import entry_point


@functools.lru_cache(32)
def _calls_outside_xla(module: Any) -> bool:
    """Such a kernel must not run beside itself.

    In jaxlib 0.10 a batched LAPACK call holds one of XLA's threads while it waits for the others,
    so concurrent ones deadlock. A user's callback need not be thread-safe either.
    """
    return "custom_call" in str(module)


class Threaded:
    """Compiles in the caller's thread, whose scoped settings other threads do not share."""

    def __init__(self, lowered: Lowered, workers: int) -> None:
        self.compiled, self.x64 = lowered.compile(), jax.enable_x64.value
        self.workers = 1 if workers == 1 or _calls_outside_xla(lowered.compiler_ir()) else workers

    @entry_point
    def _call(self, arguments: tuple[Any, ...]) -> Any:
        with jax.enable_x64(self.x64):
            return jax.block_until_ready(self.compiled(*arguments))

    def map(self, calls: Iterable[tuple[Any, ...]]) -> Generator[Any]:
        """Finished results, in order. Closing it drops the calls that have not begun."""
        with ThreadPoolExecutor(self.workers) as pool:
            try:
                yield from pool.map(self._call, calls)
            finally:
                pool.shutdown(cancel_futures=True)
