"""Runs workloads on each back end. Every figure is measured; none is extrapolated."""

import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxboot._cli.timing import seconds, time_together
from jaxboot._cli.workloads import Workload
from jaxboot._core.hardware import FULL_WIDTH


def back_ends() -> dict[str, Any]:
    """The CPU, and then JAX's default device if that is another kind."""
    return {device.platform: device for device in (jax.devices("cpu")[0], jax.devices()[0])}


def machine(devices: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "devices": {name: device.device_kind for name, device in devices.items()},
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "versions": {
            "python": platform.python_version(),
            "jax": jax.__version__,
            "numpy": np.__version__,
        },
    }


def _compile(function: Callable[..., Any], inputs: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    compiled = jax.jit(function, compiler_options=FULL_WIDTH).lower(*inputs).compile()
    return compiled, time.perf_counter() - start


def measure(workload: Workload, devices: Mapping[str, Any]) -> dict[str, Any]:
    """Seconds and bytes for each back end and baseline."""
    figures: dict[str, dict[str, float]] = {}
    runs: dict[str, Callable[[], Any]] = {}
    digests, key = {}, jax.random.key(0)
    for name, device in devices.items():
        inputs = jax.block_until_ready(jax.device_put((key, workload.data), device))
        compiled, compile_time = _compile(workload.run, inputs)
        output = jax.block_until_ready(compiled(*inputs))
        transfer = seconds(partial(jax.device_put, workload.data, device)) + seconds(
            partial(np.asarray, output)
        )
        digests[name] = workload.digest(np.asarray(output))
        memory = compiled.memory_analysis()
        peak = (
            memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        )
        figures[name] = {"compile": compile_time, "transfer": transfer, "peak_bytes": peak}
        runs[name] = partial(compiled, *inputs)
        if workload.by_the_book:
            runs[f"{name} by the book"] = partial(
                _compile(workload.by_the_book, inputs)[0], *inputs
            )
    check_agreement(workload, digests.values())
    if workload.numpy:
        runs["numpy"] = workload.numpy
    for name, run in runs.items():
        rounds = int(np.clip(0.5 / seconds(run), 3, 15))
        timing = time_together({name: run}, rounds, warm=True)[name]
        figures.setdefault(name, {}).update(
            median=timing.median, fastest=timing.fastest, slowest=timing.slowest
        )
    return {"name": workload.name, "size": workload.size, "work": workload.work, "figures": figures}


def check_agreement(workload: Workload, digests: Iterable[np.ndarray]) -> None:
    first, *others = digests
    gap = np.max([np.abs(digest - first).max() for digest in (first, *others)])
    if not gap <= workload.tolerance:
        raise RuntimeError(
            f"The back ends disagree on {workload.name}, {workload.size}, by {gap:.3g}, where "
            f"{workload.tolerance:.3g} is allowed. Please report this."
        )
