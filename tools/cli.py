"""The `texelc` command."""

import argparse
import sys
from collections.abc import Sequence

from texelc import __version__
from texelc.tools.commands import bench, compare, compile, devices, export, report, run, tune
from texelc.tools.common.terminal import exit_status

COMMANDS = (devices, compile, run, bench, tune, compare, report, export)
"""Each module is one subcommand. Its docstring is the help, and it has `configure` and `execute`."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="texelc", description="Compile ONNX models to OpenCL and run them.")
    parser.add_argument("--version", action="version", version=f"texelc {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.configure(subparser)
        subparser.set_defaults(execute=command.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for an error or a failed check. Wrong usage exits with 2."""
    args = _parser().parse_args(argv)
    return exit_status("texelc", lambda: args.execute(args))


if __name__ == "__main__":
    sys.exit(main())
