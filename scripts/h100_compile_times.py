"""Measure how long each step of ``first_gpu_run.py`` compiles for an H100, with no GPU.

    scripts/setup-h100 && ~/.cache/jaxboot-h100/bin/pip install pytest pandas
    CUDA_HOME=~/.cache/jaxboot-h100/cuda ~/.cache/jaxboot-h100/bin/python \
        scripts/h100_compile_times.py

Each step runs on the CPU in a GPU's form, and then every program that it made is compiled again
for an H100. A step's figure is the CPU seconds of both, as a real run compiles for both devices.
An argument picks steps by a regular expression.
"""

import os
import re
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ["JAXBOOT_TEST_DEVICE"] = "cpu"

import h100_compile  # sets XLA's flags, so it must come before jax

# isort: split
import jax
import numpy as np
import pytest
from first_gpu_run import STEPS
from jax._src.interpreters import pxla
from jax.extend.core import jaxpr_as_fun

from jaxboot._cli import workloads
from jaxboot._core.execution.hardware import GPU, formulated_for


def rehearse(step):
    """Compile all that the step does. Only tests and eager calls must be run for that."""
    if step.tests:
        pytest.main(["-qq", "--no-summary", "tests/test_gpu.py", "-k", step.tests])
        return
    for workload in workloads.all_workloads(quick=True):
        if workload.name == step.name:
            with jax.enable_x64(workload.data.dtype == np.float64):
                inputs = jax.random.key(0), jax.device_put(workload.data)
                if workload.eager_from:
                    workload.run(*inputs)
                    continue
                for function in filter(None, (workload.run, workload.by_the_book)):
                    jax.jit(function).lower(*inputs).compile()


def compile_again(jaxpr, x64):
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    with jax.enable_x64(x64):
        h100_compile.compile_for_h100(jaxpr_as_fun(jaxpr), *shapes)


def main():
    lower, programs = pxla.lower_sharding_computation, []

    def note(jaxpr, *arguments, **options):
        programs.append((jaxpr, jax.enable_x64.value))
        return lower(jaxpr, *arguments, **options)

    print("| Step | Programs | CPU seconds: on the CPU | For an H100 |\n|---|--:|--:|--:|")
    for step in STEPS:
        if len(sys.argv) > 1 and not re.search(sys.argv[1], step.name):
            continue
        programs.clear()
        jax.clear_caches()
        began = cpu_seconds()
        with mock.patch.object(pxla, "lower_sharding_computation", note), formulated_for(GPU):
            rehearse(step)
        rehearsed = cpu_seconds()
        for program in programs:
            compile_again(*program)
        times = rehearsed - began, cpu_seconds() - rehearsed
        print("| {} | {} | {:.0f} | {:.0f} |".format(step.name, len(programs), *times), flush=True)


def cpu_seconds():
    """Count this process and its children, since ptxas is one."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    main()
