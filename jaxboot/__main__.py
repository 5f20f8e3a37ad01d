"""The command line."""

import argparse

from jaxboot import _demo


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxboot")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help="run a short tour").set_defaults(run=_demo.main)
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
