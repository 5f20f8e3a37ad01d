"""Test and time jaxboot on this machine's GPU, within ten minutes, and write one report.

    python scripts/first_gpu_run.py [--report FILE] [--minutes M] [--only PATTERN]

Each step runs in a process of its own, so a failure, a crash or a hang costs only that step. The
cheap ones come first, and all share a cache of compiled programs. No step starts without the time
to compile; the last line says how to run any that did not fit. With no GPU it rehearses on the CPU.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
ABOUT = """
import json
from jaxboot._cli import measure
print(json.dumps(measure.machine(measure.back_ends())))
"""
SECONDS_TO_START = 60  # a first import from a cold disk, and the driver
# Starting a process and running what it has compiled, on both devices.
SECONDS_BESIDES_COMPILING = 10
# A real GPU also tunes its kernels, which compiling without one leaves out.
MARGIN = 1.25


class Step(NamedTuple):
    name: str  # of a kind of work in the benchmark, unless it has tests
    compile_seconds: float  # for an H100 and the CPU, from scripts/h100_compile_times.py
    tests: str = ""  # which of tests/test_gpu.py, as pytest's -k takes them
    is_quick: bool = True  # whether it keeps to the benchmark's headline sizes

    @property
    def title(self):
        return self.name if self.is_quick else f"{self.name}, all sizes"

    @property
    def need(self):
        return MARGIN * self.compile_seconds + SECONDS_BESIDES_COMPILING


STEPS = [
    Step("tests of weights", 7, "test_the_weights or tf32 or digits"),
    Step("Bayesian mean", 7),
    Step("classical mean", 8),
    Step("float64 mean", 2),
    Step("eager, host data", 2),
    Step("eager, device data", 2),
    Step("Dirichlet matrix", 5),
    Step("multinomial matrix", 2),
    Step("tests of replicates", 57, "offset or outlier or permutations"),
    Step("bandit serving", 14),
    Step("bandit simulation", 12),
    Step("tests of intervals", 38, "stay_on_the_device"),
    Step("tests of simulation", 11, "simulated"),
    Step("Metropolis", 87),
    Step("test of kilpisjarvi", 43, "kilpisjarvi"),
    Step("test of sblrc", 43, "sblrc"),
    Step("test of earn_height", 43, "earn_height"),
    Step("test of arma11", 43, "arma11"),
    Step("test of low_dim_gauss_mix", 43, "low_dim_gauss_mix"),
]
# The benchmark has up to four times as many sizes as its quick form, and each compiles.
LARGER_SIZES = [Step(s.name, 4 * s.compile_seconds, is_quick=False) for s in STEPS if not s.tests]


def allowance(steps, seconds_left):
    """Return the time for the first of the steps that remain, or None if it might not compile.

    The steps that fit, in their order, share all the time in proportion to their needs.
    """
    if steps[0].need > seconds_left:
        return None
    promised = 0
    for step in steps:
        if promised + step.need <= seconds_left:
            promised += step.need
    return steps[0].need * seconds_left / promised


def run(seconds, *arguments, **variables):
    """How a Python process ended, and all that it printed."""
    options = {"cwd": ROOT, "env": os.environ | variables, "timeout": seconds}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            command = [sys.executable, "-u", *arguments]
            code = subprocess.run(command, stdout=log, stderr=log, **options).returncode
            ending = f"exit status {code}" if code else "ok"
        except subprocess.TimeoutExpired:
            ending = "out of time"
        log.seek(0)
        return {"ending": ending, "output": log.read()}


def shared_settings(cache):
    """Return the variables of every step. Each compares with the CPU, so that must be kept."""
    platforms = os.environ.get("JAX_PLATFORMS", "").split(",")
    return {
        "JAX_PLATFORMS": ",".join(dict.fromkeys([*platforms, "cpu"])) if any(platforms) else "",
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def take(step, seconds, report, variables):
    """Run one step, and add what it found to the report."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        if step.tests:
            command = "pytest", "-v", "--color=no", "tests/test_gpu.py", "-k", step.tests
        else:
            sizes = ["--quick"] if step.is_quick else []
            command = "jaxboot", "bench", *sizes, "--only", step.name, "--json", path
        outcome = run(seconds, "-m", *command, **variables)
        rows = json.loads(path.read_text())["rows"] if path.exists() else []
    report["tests"] |= re.findall(r"::(\S+) (PASSED|FAILED|ERROR|SKIPPED)", outcome["output"])
    # A row that is measured again finds its programs in the cache, so its first figures stand.
    known = {(row["name"], row["size"]) for row in report["rows"]}
    report["rows"] += [row for row in rows if (row["name"], row["size"]) not in known]
    report["rows"].sort(key=lambda row: (row["name"], row["work"]))
    return outcome


def take_all(steps, deadline, report, variables, save):
    for place, step in enumerate(steps):
        seconds = allowance(steps[place:], deadline - time.monotonic())
        outcome = take(step, seconds, report, variables) if seconds else {"ending": "not started"}
        report["parts"][step.title] = outcome
        print(f"{step.title}: {outcome['ending']}", flush=True)
        save()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=Path("gpu_report.json"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", default="", help="a regular expression for the steps to take")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    report = {"machine": None, "tests": {}, "rows": [], "parts": {}}

    def save():
        options.report.write_text(json.dumps(report, indent=1))

    save()  # a path that cannot be written fails now
    with tempfile.TemporaryDirectory() as cache:
        variables = shared_settings(cache)
        about = report["parts"]["start"] = run(SECONDS_TO_START, "-c", ABOUT, **variables)
        if about["ending"] != "ok":
            save()
            return f"JAX did not start: {about['ending']}\n{about['output']}"
        report["machine"] = json.loads(re.search(r"^\{.*", about["output"], re.MULTILINE)[0])
        variables["JAXBOOT_TEST_DEVICE"] = list(report["machine"]["devices"])[-1]
        for steps in STEPS, LARGER_SIZES:
            chosen = [step for step in steps if re.search(options.only, step.title)]
            take_all(chosen, deadline, report, variables, save)

    print(f"{len(report['tests'])} tests and {len(report['rows'])} rows are in {options.report}.")
    endings = {title: outcome["ending"] for title, outcome in report["parts"].items()}
    if left := [step.title for step in STEPS if endings.get(step.title) == "not started"]:
        print(f"For the rest, run it with another --report and --only '^({'|'.join(left)})$'")
    # Only the larger sizes may run out of time, as the CPU takes minutes over some of them.
    may_overrun = {step.title for step in LARGER_SIZES}
    return any(
        ending not in ("ok", "not started")
        and (ending, title in may_overrun) != ("out of time", True)
        for title, ending in endings.items()
    )


if __name__ == "__main__":
    sys.exit(main())
