"""The `texelc` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata

from texelc.tools.commands import bench, compare, compile, devices, export, report, run, tune
from texelc.tools.common import options
from texelc.tools.common.terminal import exit_status

COMMANDS = (devices, compile, run, bench, tune, compare, report, export)
"""Each module is one subcommand. Its docstring is the help, and it has `configure` and `execute`."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="texelc", description="Compile ONNX models to OpenCL and run them.")
    parser.add_argument("--version", action="version", version=f"texelc {_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.configure(subparser)
        subparser.set_defaults(execute=command.execute)
    return parser


def _version() -> str:
    try:
        return metadata.version("texelc")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for an error or a failed check. Wrong usage exits with 2."""
    args = _parser().parse_args(argv)
    return exit_status("texelc", lambda: args.execute(options.with_destination(args)))


if __name__ == "__main__":
    sys.exit(main())
