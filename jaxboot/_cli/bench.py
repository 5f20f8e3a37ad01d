"""``python -m jaxboot bench``: the tables, the JSON file and the plot.

A workload is a call of the library on data of one size. A report is a dict of the ``machine``, a
list of ``rows`` with one for each workload that was measured, and a list of ``failures``.

A row's ``name`` is its kind of work, such as "Metropolis". Its ``size`` is text, and its ``work``
is the same size as a number: the weights drawn (rows times resamples), or the chains, bandit
decisions or simulated runs.

A row's ``figures`` hold the ``median``, ``fastest`` and ``slowest`` seconds of a call, for each
device and each baseline. The baselines are "numpy" and, say, "cpu by the book", which is the same
job in plain ``jax.random``. A device's own entry also has the seconds to ``compile`` and to
``transfer`` data and output, and under ``jit`` its ``peak_bytes``.
"""

import json
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxboot._cli.measure import back_ends, machine, measure
from jaxboot._cli.timing import duration
from jaxboot._cli.workloads import Workload, all_workloads
from jaxboot._core.inputs.options import one_of
from jaxboot._core.printing import import_extra

Report = dict[str, Any]

_LAYOUT = "{:20}{:27}{:7}{:>9}{:>8}{:>9}{:>10}{:>10}{:>13}{:>9}{:>10}"
_COLUMNS = "work,size,device,median,spread,compile,transfer,peak MiB,by the book,NumPy,speed-up"
# What the horizontal axis of a plot counts, for the kinds of work that do not count weights.
_UNITS_OF_WORK = {
    "Metropolis": "chains",
    "bandit serving": "decisions",
    "bandit simulation": "replications",
}


def describe(about: Mapping[str, Any]) -> str:
    """Return a report's ``machine`` as one line of text, to head its table or plot."""
    devices = ", ".join(f"{name} ({kind})" for name, kind in about["devices"].items())
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    threads = f", {about['cpu_threads']} CPU threads used" if "cpu_threads" in about else ""
    return f"{about['system']}{threads}; {devices}; {versions}"


def run(
    workloads: Sequence[Workload], devices: Mapping[str, Any], path: Path | None = None
) -> Report:
    """Measure the workloads, print a line for each on each device, and return the report.

    ``devices`` maps platforms' names to JAX's devices, with the CPU first. A long run keeps what it
    has measured: it goes on past a workload that fails, and saves the report to ``path`` after
    each.
    """
    report: Report = {"machine": machine(devices), "rows": [], "failures": []}
    print(describe(report["machine"]))
    if len(devices) == 1:
        print("JAX found no GPU, so only the CPU is measured.")
    print(_LAYOUT.format(*_COLUMNS.split(",")))
    for workload in workloads:
        try:
            row = measure(workload, devices)
        except Exception:
            report["failures"].append(f"{workload.name}, {workload.size}: {traceback.format_exc()}")
            print(report["failures"][-1], flush=True)
        else:
            report["rows"].append(row)
            for name in devices:
                cells = _cells(row["figures"], name)
                print(_LAYOUT.format(row["name"], row["size"], name, *cells), flush=True)
        if path:
            # A kill may come at any moment, and must not leave half a file.
            path.with_suffix(".partial").write_text(json.dumps(report, indent=1))
            path.with_suffix(".partial").replace(path)
    for name in list(devices)[1:]:  # the first is the CPU
        print(*crossovers(report["rows"], name), sep="\n")
    return report


def _cells(figures: Mapping[str, Any], name: str) -> list[str]:
    """Return the cells of the table from "median" to "speed-up", for the device ``name``.

    The spread is the range of the times as a share of their median, and the speed-up is over the
    CPU.
    """
    own = figures[name]
    baselines = figures.get(f"{name} by the book"), figures.get("numpy")
    return [
        duration(own["median"]),
        f"{(own['slowest'] - own['fastest']) / own['median']:.0%}",
        duration(own["compile"]),
        duration(own["transfer"]),
        f"{own['peak_bytes'] / 2**20:.1f}" if "peak_bytes" in own else "-",
        *(duration(baseline["median"]) if baseline else "-" for baseline in baselines),
        "" if name == "cpu" else f"{figures['cpu']['median'] / own['median']:.1f}x",
    ]


def crossovers(rows: Sequence[Mapping[str, Any]], device: str) -> list[str]:
    """Say for each kind of work the smallest size from which ``device`` always beat the CPU.

    The times include transfers, and the rows of each kind must come in order of size. These lines
    close the table, and tell a user when the accelerator is worth using.
    """
    wins_from: dict[str, str | None] = {}
    for row in rows:
        own = row["figures"][device]
        cpu = row["figures"]["cpu"]
        wins = own["median"] + own["transfer"] < cpu["median"] + cpu["transfer"]
        if not wins:
            wins_from[row["name"]] = None
        elif not wins_from.get(row["name"]):
            wins_from[row["name"]] = row["size"]
    lines = []
    for name, size in wins_from.items():
        outcome = f"wins from {size}" if size else "loses at the largest size"
        lines.append(f"{name}: with transfers, {device} {outcome}")
    return lines


def compare(first: Report, second: Report) -> None:
    """Print two reports' median times side by side, for the workloads that both have.

    This is the option ``--compare``. Each machine is represented by its GPU if it has one.
    """
    medians = []
    for label, report in ("A", first), ("B", second):
        device = list(report["machine"]["devices"])[-1]
        print(f"{label}, on {device}: {describe(report['machine'])}")
        medians.append(
            {(r["name"], r["size"]): r["figures"][device]["median"] for r in report["rows"]}
        )
    layout = "{:20}{:27}{:>9}{:>9}{:>14}"
    print(layout.format("work", "size", "A", "B", "B's speed-up"))
    medians_a, medians_b = medians
    for (name, size), time_a in medians_a.items():
        time_b = medians_b.get((name, size))
        if time_b:
            speed_up = f"{time_a / time_b:.1f}x"
            print(layout.format(name, size, duration(time_a), duration(time_b), speed_up))


def draw(report: Report, path: Path) -> None:
    """Save a plot of time against size: a panel a kind of work, and a line a device or baseline.

    This is the option ``--plot``. Each line is the median time against the rows' ``work``, on
    logarithmic axes, so it shows how the time scales and where one device overtakes another.
    """
    figure = import_extra("matplotlib.figure", "plot").Figure((13, 9), layout="constrained")
    names = list(dict.fromkeys(row["name"] for row in report["rows"]))
    lines = list(dict.fromkeys(line for row in report["rows"] for line in row["figures"]))
    for i, name in enumerate(names):
        axes = figure.add_subplot(3, 4, i + 1)
        rows = [row for row in report["rows"] if row["name"] == name]
        for colour, line in enumerate(lines):
            measured = [row for row in rows if line in row["figures"]]
            work = [row["work"] for row in measured]
            times = [row["figures"][line]["median"] for row in measured]
            axes.loglog(work, times, "o-", color=f"C{colour}", label=line)
        axes.set(title=name, xlabel=_UNITS_OF_WORK.get(name, "weights"), ylabel="seconds")
    figure.legend(*axes.get_legend_handles_labels(), loc="lower right", bbox_to_anchor=(0.93, 0.1))
    figure.suptitle(describe(report["machine"]))
    figure.savefig(path)


def main(
    quick: bool,
    only: str | None,
    json_path: Path | None,
    plot: Path | None,
    files: Sequence[Path] | None,
) -> None:
    """Run the benchmark, or if two saved ``files`` are given, only compare those.

    The arguments are the command line's options. ``quick`` keeps a few sizes, ``only`` keeps one
    kind of work, and the report and its plot are saved to ``json_path`` and ``plot``.
    """
    if files:
        compare(*(json.loads(path.read_text()) for path in files))
        return
    # What could lose minutes of measurements at the end is checked before them.
    if plot:
        import_extra("matplotlib", "plot")
    for path in json_path, plot:
        if path and not path.parent.is_dir():
            raise SystemExit(f"The folder of {path} does not exist.")
    workloads = all_workloads(quick)
    if only:
        names = list(dict.fromkeys(each.name.lower() for each in workloads))
        name = one_of("--only", only, names)
        workloads = [each for each in workloads if each.name.lower() == name]
    report = run(workloads, back_ends(), json_path)
    if plot and report["rows"]:
        draw(report, plot)
    if report["failures"]:
        raise SystemExit(f"{len(report['failures'])} of {len(workloads)} workloads failed.")
