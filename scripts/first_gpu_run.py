"""Test and time jaxboot on this machine's GPU, within ten minutes, and write one report.

    python scripts/first_gpu_run.py [--report FILE] [--minutes M]

The tests and each kind of benchmark run in a process of their own, with a share of the time left.
So a failure, a crash or a hang costs only that part. With no GPU it rehearses on the CPU.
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

ROOT = Path(__file__).parents[1]
SHARE_OF_TESTS = 0.35
ABOUT = """
import json
from jaxboot._cli import measure, workloads
names = dict.fromkeys(workload.name for workload in workloads.all_workloads(quick=True))
print(json.dumps([measure.machine(measure.back_ends()), list(names)]))
"""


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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=Path("gpu_report.json"))
    parser.add_argument("--minutes", type=float, default=9.5)
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    report = {"machine": None, "tests": {}, "rows": [], "parts": {}}

    def part(name, share, *arguments, **variables):
        outcome = run(share * (deadline - time.monotonic()), *arguments, **variables)
        report["parts"][name] = outcome
        print(f"{name}: {outcome['ending']}", flush=True)
        return outcome

    def save():
        options.report.write_text(json.dumps(report, indent=1))

    save()  # a path that cannot be written fails now
    about, names = part("start", 0.2, "-c", ABOUT), []
    if about["ending"] == "ok":
        line = next(line for line in about["output"].splitlines() if line.startswith("[{"))
        report["machine"], names = json.loads(line)
        platform = list(report["machine"]["devices"])[-1]
        command = "-m", "pytest", "-v", "--color=no", "tests/test_gpu.py"
        tests = part("tests", SHARE_OF_TESTS, *command, JAXBOOT_TEST_DEVICE=platform)
        report["tests"] = dict(
            re.findall(r"::(\S+) (PASSED|FAILED|ERROR|SKIPPED)", tests["output"])
        )
    save()
    # The headline sizes of every kind come first, and the others get what time is left.
    rows = {}
    for sizes in ["--quick"], []:
        for done, name in enumerate(names):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "rows.json")
                command = "-m", "jaxboot", "bench", *sizes, "--only", name, "--json", path
                part(" ".join([name, *sizes]), 1 / (len(names) - done), *command)
                found = json.loads(path.read_text())["rows"] if path.exists() else []
            rows |= {(row["name"], row["size"]): row for row in found}
            report["rows"] = sorted(rows.values(), key=lambda row: (row["name"], row["work"]))
            save()
    print(f"{len(report['tests'])} tests and {len(rows)} rows are in {options.report}.")
    # Only the larger sizes may run out of time.
    return any(
        outcome["ending"] not in ("ok", "out of time" if name in names else "ok")
        for name, outcome in report["parts"].items()
    )


if __name__ == "__main__":
    sys.exit(main())
