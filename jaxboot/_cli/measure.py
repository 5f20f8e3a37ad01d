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
from jaxboot._core.execution.programs import FULL_WIDTH
from jaxboot._core.execution.runner import usable_cores

Runs = dict[str, Callable[[], Any]]
Figures = dict[str, float]


def keep_the_cpu() -> None:
    """``JAX_PLATFORMS=cuda`` leaves no CPU to compare with, so a command adds it as it starts."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def back_ends() -> dict[str, Any]:
    """Return the CPU, and then JAX's default device if that is another kind."""
    return {device.platform: device for device in (jax.devices("cpu")[0], jax.devices()[0])}


def machine(devices: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "devices": {name: device.device_kind for name, device in devices.items()},
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "cpu_threads": usable_cores(),
        "versions": {
            "python": platform.python_version(),
            "jax": jax.__version__,
            "numpy": np.__version__,
            "runtime": " ".join([*devices.values()][-1].client.platform_version.split()),
        },
    }


def _compile(function: Callable[..., Any], inputs: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    compiled = jax.jit(function, compiler_options=FULL_WIDTH).lower(*inputs).compile()
    return compiled, time.perf_counter() - start


def _jitted(workload: Workload, device: Any) -> tuple[Runs, Figures, np.ndarray]:
    """The calls to time, under the suffixes of their names; other figures; and the output."""
    inputs = jax.block_until_ready(jax.device_put((jax.random.key(0), workload.data), device))
    compiled, compile_time = _compile(workload.run, inputs)
    output = jax.block_until_ready(compiled(*inputs))
    transfer = seconds(partial(jax.device_put, workload.data, device)) + seconds(
        partial(np.asarray, output)
    )
    memory = compiled.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    runs: Runs = {"": partial(compiled, *inputs)}
    if workload.by_the_book:
        runs[" by the book"] = partial(_compile(workload.by_the_book, inputs)[0], *inputs)
    figures = {"compile": compile_time, "transfer": transfer, "peak_bytes": peak}
    return runs, figures, np.asarray(output)


def _eager(workload: Workload, device: Any) -> tuple[Runs, Figures, np.ndarray]:
    """Any transfer is part of the call, and the first call stands for the compilation."""
    data: Any = (
        workload.data if workload.eager_from == "host" else jax.device_put(workload.data, device)
    )

    def run() -> Any:
        with jax.default_device(device):
            return workload.run(jax.random.key(0), data)

    return {"": run}, {"compile": seconds(run), "transfer": 0.0}, np.asarray(run())


def measure(workload: Workload, devices: Mapping[str, Any]) -> dict[str, Any]:
    """Seconds and bytes for each back end and baseline, and how far their outputs differ."""
    figures: dict[str, Figures] = {}
    runs, digests = {"numpy": workload.numpy} if workload.numpy else {}, []
    with jax.enable_x64(workload.data.dtype == np.float64):
        for name, device in devices.items():
            own, figures[name], output = (_eager if workload.eager_from else _jitted)(
                workload, device
            )
            runs |= {name + suffix: run for suffix, run in own.items()}
            digests.append(workload.digest(output))
        gap = check_agreement(workload, digests)
        for name, run in runs.items():
            rounds = int(np.clip(0.5 / seconds(run), 3, 15))
            timing = time_together({name: run}, rounds, warm=True)[name]
            figures.setdefault(name, {}).update(
                median=timing.median, fastest=timing.fastest, slowest=timing.slowest
            )
    about = {"name": workload.name, "size": workload.size, "work": workload.work}
    return about | {"gap": gap, "tolerance": workload.tolerance, "figures": figures}


def check_agreement(workload: Workload, digests: Iterable[np.ndarray]) -> float:
    first, *others = digests
    gap = np.max([np.abs(digest - first).max() for digest in (first, *others)])
    if not gap <= workload.tolerance:
        raise RuntimeError(
            f"The back ends disagree on {workload.name}, {workload.size}, by {gap:.3g}, where "
            f"{workload.tolerance:.3g} is allowed. Please report this."
        )
    return float(gap)
