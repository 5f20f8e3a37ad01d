"""The command line."""

import argparse
from pathlib import Path

from jaxboot import _demo
from jaxboot._bench import report


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxboot")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help="run a short tour").set_defaults(run=_demo.main)
    bench = commands.add_parser("bench", help="time the CPU against the GPU")
    bench.set_defaults(run=report.main)
    bench.add_argument("--quick", action="store_true", help="a few sizes, in about a minute")
    bench.add_argument(
        "--json", dest="json_path", type=Path, metavar="FILE", help="save the figures"
    )
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw them")
    bench.add_argument(
        "--compare", dest="files", type=Path, nargs=2, metavar="FILE", help="compare two saved runs"
    )
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
