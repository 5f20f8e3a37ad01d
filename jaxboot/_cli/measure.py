"""Time the benchmark's workloads on each back end, which is the CPU and any accelerator.

A workload is a call of the library on data of one size. It may have two baselines: the same job in
plain ``jax.random``, called "by the book", and in NumPy. Every figure is measured, and none is
extrapolated.
"""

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
Figures = dict[str, float]  # times in seconds, and memory in bytes

# Each call is repeated for about this long, within these bounds on the number of rounds.
_SECONDS_OF_ROUNDS = 0.5
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 15


def keep_the_cpu() -> None:
    """Add the CPU to JAX's platforms, since ``JAX_PLATFORMS=cuda`` leaves none to compare with.

    A command calls this as it starts, before JAX has set up its back ends.
    """
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def back_ends() -> dict[str, Any]:
    """Return the devices to time by platform: the CPU, then JAX's default if of another kind."""
    return {device.platform: device for device in (jax.devices("cpu")[0], jax.devices()[0])}


def machine(devices: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the devices, the system and the versions, for the head of a report."""
    last_device = list(devices.values())[-1]  # the accelerator, if there is one
    return {
        "devices": {name: device.device_kind for name, device in devices.items()},
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "cpu_threads": usable_cores(),
        "versions": {
            "python": platform.python_version(),
            "jax": jax.__version__,
            "numpy": np.__version__,
            "runtime": " ".join(last_device.client.platform_version.split()),
        },
    }


def _compile(function: Callable[..., Any], inputs: Any) -> tuple[Any, float]:
    """Return ``function`` compiled for ``inputs``, and the seconds that this took.

    It gets ``FULL_WIDTH``, the compiler option for a CPU's widest vectors, as the library's own
    jitted functions do. The library and its baseline are thus timed on equal terms.
    """
    start = time.perf_counter()
    compiled = jax.jit(function, compiler_options=FULL_WIDTH).lower(*inputs).compile()
    return compiled, time.perf_counter() - start


def _jitted(workload: Workload, device: Any) -> tuple[Runs, Figures, np.ndarray]:
    """Prepare a workload that runs under ``jit`` on ``device``.

    Return the calls to time, each under the suffix that its name takes after the device's; the
    figures for compilation, transfers and memory; and the output of one call.
    """
    inputs = jax.block_until_ready(jax.device_put((jax.random.key(0), workload.data), device))
    compiled, compile_time = _compile(workload.run, inputs)
    output = jax.block_until_ready(compiled(*inputs))
    upload_time = seconds(partial(jax.device_put, workload.data, device))
    download_time = seconds(partial(np.asarray, output))
    memory = compiled.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    runs: Runs = {"": partial(compiled, *inputs)}
    if workload.by_the_book:
        baseline, _ = _compile(workload.by_the_book, inputs)
        runs[" by the book"] = partial(baseline, *inputs)
    figures = {"compile": compile_time, "transfer": upload_time + download_time, "peak_bytes": peak}
    return runs, figures, np.asarray(output)


def _eager(workload: Workload, device: Any) -> tuple[Runs, Figures, np.ndarray]:
    """Prepare a workload that is called outside ``jit``, and return what ``_jitted`` does.

    Any transfer is part of the call, and the first call stands for the compilation.
    ``workload.eager_from`` says whether the data starts on the "host" or on the device.
    """
    data: Any = workload.data
    if workload.eager_from != "host":
        data = jax.device_put(data, device)

    def run() -> Any:
        with jax.default_device(device):
            return workload.run(jax.random.key(0), data)

    figures = {"compile": seconds(run), "transfer": 0.0}
    return {"": run}, figures, np.asarray(run())


def measure(workload: Workload, devices: Mapping[str, Any]) -> dict[str, Any]:
    """Time a workload on each device and its baselines, and return its row of the report.

    The row's ``figures`` lie under names such as "cpu", "cpu by the book" and "numpy". Its ``gap``
    is how far the devices' outputs differ. Its ``work`` is the workload's size as a number, for
    plots. No time is taken for the report unless the devices agree, since the speed of a wrong
    answer means nothing.
    """
    prepare = _eager if workload.eager_from else _jitted
    figures: dict[str, Figures] = {}
    runs: Runs = {"numpy": workload.numpy} if workload.numpy else {}
    digests = []
    with jax.enable_x64(workload.data.dtype == np.float64):
        for name, device in devices.items():
            device_runs, device_figures, output = prepare(workload, device)
            figures[name] = device_figures
            runs |= {name + suffix: run for suffix, run in device_runs.items()}
            digests.append(workload.digest(output))
        gap = check_agreement(workload, digests)
        for name, run in runs.items():
            rounds = int(np.clip(_SECONDS_OF_ROUNDS / seconds(run), _FEWEST_ROUNDS, _MOST_ROUNDS))
            timing = time_together({name: run}, rounds, warm=True)[name]
            figures.setdefault(name, {}).update(
                median=timing.median, fastest=timing.fastest, slowest=timing.slowest
            )
    return {
        "name": workload.name,
        "size": workload.size,
        "work": workload.work,
        "gap": gap,
        "tolerance": workload.tolerance,
        "figures": figures,
    }


def check_agreement(workload: Workload, digests: Iterable[np.ndarray]) -> float:
    """Return the largest difference of any device's digest from the first, or raise if too large.

    A digest is the summary of an output on which devices should agree. The first is compared with
    itself too, so that a NaN fails even on one device.
    """
    first, *others = digests
    gap = np.max([np.abs(digest - first).max() for digest in (first, *others)])
    if not gap <= workload.tolerance:
        raise RuntimeError(
            f"The back ends disagree on {workload.name}, {workload.size}, by {gap:.3g}, where "
            f"{workload.tolerance:.3g} is allowed. Please report this."
        )
    return float(gap)
