"""The command line: ``python -m jaxboot demo`` and ``python -m jaxboot bench``."""

import argparse
from pathlib import Path

from jaxboot._cli import bench, demo, measure


def main() -> None:
    """Parse the arguments, and pass them by name to the ``main`` of the chosen command."""
    parser = argparse.ArgumentParser(prog="python -m jaxboot")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help="run a short tour").set_defaults(run=demo.main)
    timing = commands.add_parser("bench", help="time the CPU against the GPU")
    timing.set_defaults(run=bench.main)
    timing.add_argument("--quick", action="store_true", help="a few sizes, in about a minute")
    timing.add_argument("--only", metavar="WORK", help="one kind of work, by its name in the table")
    timing.add_argument(
        "--json", dest="json_path", type=Path, metavar="FILE", help="save the figures"
    )
    timing.add_argument("--plot", type=Path, metavar="FILE", help="draw them")
    timing.add_argument(
        "--compare", dest="files", type=Path, nargs=2, metavar="FILE", help="compare two saved runs"
    )
    options = vars(parser.parse_args())
    measure.keep_the_cpu()
    run_command = options.pop("run")
    run_command(**options)


if __name__ == "__main__":
    main()
