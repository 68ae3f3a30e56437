"""The `texelc` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from texelc.runtime.errors import Error
from texelc.tools.commands import bench, compile, devices, run
from texelc.tools.commands.terminal import clear_progress, printable

COMMANDS = (devices, compile, run, bench)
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
    try:
        status: int = args.execute(args)
        sys.stdout.flush()
    except (Error, MemoryError) as error:
        clear_progress()
        lines = (str(error) or "the host is out of memory").split("\n")
        print("texelc: error:", "\n".join(map(printable, lines)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        clear_progress()
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


if __name__ == "__main__":
    sys.exit(main())
