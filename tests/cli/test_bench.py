import json
import os
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import ROOT

from jaxboot._cli import bench, measure, workloads


def test_a_run_on_two_back_ends_is_reported_saved_compared_and_drawn(tmp_path, capsys):
    cpu = jax.devices("cpu")[0]
    saved = bench.run(list(workloads.bootstraps(20, 100))[1:], {"cpu": cpu, "twin": cpu})
    (row,) = json.loads(json.dumps(saved))["rows"]
    assert set(row["figures"]) == {"cpu", "twin", "cpu by the book", "twin by the book", "numpy"}
    assert row["figures"]["twin"]["peak_bytes"] >= 4 * (20 + 100)
    assert "classical mean: with transfers, twin" in capsys.readouterr().out

    faster = json.loads(json.dumps(saved))
    faster["rows"][0]["figures"]["twin"]["median"] /= 4
    bench.compare(saved, faster)
    assert "4.0x" in capsys.readouterr().out
    bench.draw(saved, tmp_path / "bench.png")
    assert (tmp_path / "bench.png").stat().st_size > 1000


def test_the_crossover_is_where_the_gpu_stops_losing():
    def row(size, gpu):
        figures = {"cpu": {"median": 1, "transfer": 0}, "gpu": {"median": gpu, "transfer": 0.5}}
        return {"name": "work", "size": size, "figures": figures}

    rows = [row("a", 0.1), row("b", 0.6), row("c", 0.2), row("d", 0.1)]
    assert bench.crossovers(rows, "gpu") == ["work: with transfers, gpu wins from c"]


@pytest.mark.parametrize("other", [1e-3, np.nan])
def test_back_ends_that_disagree_are_not_timed(other):
    with pytest.raises(RuntimeError, match="disagree"):
        measure.check_agreement(
            next(workloads.bootstraps(20, 100)), [np.zeros(1), np.array([other])]
        )


def test_the_benchmark_goes_on_past_a_failure_and_saves_each_row(tmp_path):
    host, device, wide = workloads.whole_calls(20, 100)
    broken = host._replace(run=lambda key, x: 1 / 0)
    bench.run([broken, host, device, wide], {"cpu": jax.devices("cpu")[0]}, tmp_path / "a.json")
    saved = json.loads((tmp_path / "a.json").read_text())
    assert [row["name"] for row in saved["rows"]] == [host.name, device.name, wide.name]
    assert "ZeroDivisionError" in saved["failures"][0]
    assert saved["machine"]["cpu_threads"] >= 1


def test_a_first_gpu_run_outlives_a_crash_and_a_hang():
    run = runpy.run_path(str(ROOT / "scripts/first_gpu_run.py"))["run"]
    crash = run(60, "-c", "print('so far'); raise SystemExit(3)")
    assert crash == {"ending": "exit status 3", "output": "so far\n"}
    assert run(0.2, "-c", "import time; time.sleep(60)")["ending"] == "out of time"


def test_a_command_runs_where_the_platforms_leave_out_the_cpu():
    command = sys.executable, "-m", "jaxboot", "bench", "--quick", "--only", "float64 mean"
    output = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cuda"}, text=True)
    assert re.search(r"float64 mean .* cpu ", output)


def test_no_step_of_a_first_gpu_run_gets_less_time_than_it_needs():
    script = runpy.run_path(str(ROOT / "scripts/first_gpu_run.py"))
    steps, rng = script["STEPS"], np.random.default_rng(0)
    for left in 570, *rng.uniform(0, 900, 50):
        for place, step in enumerate(steps):
            seconds = script["allowance"](steps[place:], left)
            assert (
                left < step.need
                if seconds is None
                else step.need <= seconds * (1 + 1e-9) <= left * (1 + 2e-9)
            )
            left -= seconds or 0


def test_a_first_gpu_run_takes_every_test_and_every_kind_of_work():
    steps = runpy.run_path(str(ROOT / "scripts/first_gpu_run.py"))["STEPS"]
    names = {workload.name for workload in workloads.all_workloads(quick=True)}
    assert {step.name for step in steps if not step.tests} == names
    words = [word for step in steps if step.tests for word in step.tests.split(" or ")]
    command = sys.executable, "-m", "pytest", "--collect-only", "-q", "tests/test_gpu.py"
    tests = re.findall("::(.*)", subprocess.check_output(command, cwd=ROOT, text=True))
    assert {sum(word in test for word in words) for test in tests} == {1}


@pytest.mark.slow
def test_a_first_gpu_run_is_rehearsed_where_the_platforms_leave_out_the_cpu(tmp_path):
    options = "--report", tmp_path / "report.json", "--only", "^float64 mean$"
    command = sys.executable, ROOT / "scripts/first_gpu_run.py", *options
    subprocess.check_call(command, env=os.environ | {"JAX_PLATFORMS": "cuda"})
    report = json.loads((tmp_path / "report.json").read_text())
    assert [row["name"] for row in report["rows"]] == ["float64 mean"]
