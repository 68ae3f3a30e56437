"""What `texelc-opt` and `texelc-translate` share: modules as files, and diagnostics."""

import argparse
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from texelc.compiler.ir.diagnostics import PassError, Remark, line_of, node_names
from texelc.compiler.verification import verify
from texelc.dialects.bindings import ir
from texelc.runtime.common.errors import ModelError
from texelc.runtime.common.files import replacing
from texelc.runtime.common.progress import printable

STREAM = "-"


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    note: Remark

    def report(self, path: str) -> None:
        """Prints it as compilers do: `file:line: severity: "node": message`."""
        note = self.note
        place = ("<stdin>" if path == STREAM else path) + ("" if note.line is None else f":{note.line}")
        node = f'"{note.nodes[0]}": ' if note.nodes else ""
        print(printable(f"{place}: {self.severity}: {node}{note.message}"), file=sys.stderr)


def _note(diagnostic: ir.DiagnosticInfo) -> Remark:
    # The location comes as the base class, which does not tell a name from a line.
    location = ir.Location.from_attr(diagnostic.location.attr)
    return Remark(node_names(location), line_of(location), diagnostic.message)


def errors_of(error: Exception) -> list[Diagnostic]:
    """What a failed parser, verifier or pass has to say."""
    notes: Iterable[Remark] = [error.note] if isinstance(error, PassError) else []
    if isinstance(error, ir.MLIRError):
        notes = map(_note, error.error_diagnostics)
    return [Diagnostic("error", note) for note in list(notes) or [Remark((), None, str(error))]]


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", nargs="?", default=STREAM, metavar="FILE", help="default: standard input")
    parser.add_argument("-o", dest="output", default=STREAM, metavar="FILE", help="default: standard output")
    parser.add_argument(
        "--mlir-print-debuginfo",
        choices=("true", "false"),
        default="true",
        help="print locations, which hold the names of ONNX nodes (default: true)",
    )


def read_text(path: str) -> str:
    try:
        return (sys.stdin.buffer.read() if path == STREAM else Path(path).read_bytes()).decode()
    except OSError as error:
        raise ModelError(f'cannot read "{path}": {error.strerror}') from None
    except UnicodeDecodeError:
        raise ModelError(f'"{path}" is not MLIR text: `texelc-translate --import-onnx` converts a model') from None


def parse(text: str) -> ir.Module:
    module = ir.Module.parse(text)
    verify(module)
    return module


def write_text(path: str, text: str) -> None:
    if path == STREAM:
        sys.stdout.write(text)
    elif path != os.devnull:
        with replacing(path, durable=False) as file:
            file.write(text.encode())


def module_text(module: ir.Module, args: argparse.Namespace) -> str:
    locations = args.mlir_print_debuginfo == "true"
    return module.operation.get_asm(enable_debug_info=locations, use_local_scope=True).rstrip() + "\n"
