"""`texelc-opt` runs passes on MLIR text, as `mlir-opt` does."""

import argparse
import re
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence

from texelc.compiler.ir.diagnostics import collecting_remarks
from texelc.compiler.pipeline import Pass
from texelc.compiler.verification import verify
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.runtime.common.errors import Error, ModelError
from texelc.tools import mlir_files
from texelc.tools.common.terminal import exit_status
from texelc.tools.expectations import mismatches
from texelc.tools.mlir_files import Diagnostic
from texelc.tools.pass_names import listing, parse_pipeline

_SEPARATOR = "// -----"
_SWITCHES = {
    "--split-input-file": f'treat the parts between "{_SEPARATOR}" lines as separate modules',
    "--verify-diagnostics": "succeed if the errors and remarks are those that the input's comments expect",
    "--mlir-print-ir-after-all": "print the module to standard error after each pass",
    "--mlir-timing": "print the time that each pass took",
    "--mlir-print-stacktrace-on-diagnostic": "print the Python traceback of an error",
}
_OPTIONS = {*_SWITCHES, "--help", "--pass-pipeline", "--mlir-print-debuginfo"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="texelc-opt",
        description="Run passes on MLIR text. The module is verified before them and after each.",
        epilog=listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    mlir_files.add_files(parser)
    parser.add_argument(
        "--pass-pipeline",
        action="append",
        default=[],
        metavar="PIPELINE",
        help='passes in MLIR\'s syntax, such as "builtin.module(fold-pads,func.func(cse),fuse)"',
    )
    for switch, help in _SWITCHES.items():
        parser.add_argument(switch, action="store_true", help=help)
    return parser


def _as_pipeline(argument: str) -> str:
    """A flag that is no option names a pass. As a pipeline of its own, it keeps its place in the order."""
    flag, _, options = argument.partition("=")
    if not re.fullmatch(r"--[\w.-]+", flag) or flag in _OPTIONS:
        return argument
    return f"--pass-pipeline={flag[2:]}" + (f"{{{options}}}" if options else "")


def _parts(source: str) -> Iterator[str]:
    """Blank lines take the place of earlier parts, so that line numbers are those of the file."""
    skipped = 0
    for part in re.split(rf"^{_SEPARATOR}\s*?$", source, flags=re.MULTILINE):
        yield "\n" * skipped + part
        skipped += part.count("\n")


class _Runner:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._passes = [step for pipeline in args.pass_pipeline for step in parse_pipeline(pipeline)]
        self.seconds: dict[str, float] = defaultdict(float)

    def transform(self, source: str) -> tuple[str, list[Diagnostic]]:
        """The resulting module, which is empty after an error, and all diagnostics."""
        text, errors = "", []
        with collecting_remarks() as remarks:
            try:
                module = mlir_files.parse(source)
                for step in self._passes:
                    self._run(step, module)
                text = mlir_files.module_text(module, self._args)
            except (Error, ir.MLIRError) as error:
                if self._args.mlir_print_stacktrace_on_diagnostic:
                    traceback.print_exc()
                errors = mlir_files.errors_of(error)
        return text, [*(Diagnostic("remark", remark) for remark in remarks), *errors]

    def _run(self, step: Pass, module: ir.Module) -> None:
        start = time.perf_counter()
        try:
            step.apply(module)
        except (LookupError, AttributeError, TypeError, ValueError, StopIteration) as error:
            raise ModelError(
                f"{step.name} failed with {error!r}: does it come at this point of the pipeline?"
            ) from error
        self.seconds[step.name] += time.perf_counter() - start
        if self._args.mlir_print_ir_after_all:
            heading = f"// -----// IR Dump After {step.name} //----- //"
            print(heading, mlir_files.module_text(module, self._args), sep="\n", file=sys.stderr)
        module.operation.verify()
        verify(module)


def _print_timing(seconds: dict[str, float]) -> None:
    total = sum(seconds.values())
    for name, spent in (*seconds.items(), ("Total", total)):
        print(f"{spent:9.4f} s ({spent / (total or 1):6.1%})  {name}", file=sys.stderr)


def _execute(args: argparse.Namespace) -> int:
    texts, failed = [], False
    with mlir_context():
        runner = _Runner(args)
        source = mlir_files.read_text(args.input)
        for part in _parts(source) if args.split_input_file else [source]:
            text, diagnostics = runner.transform(part)
            texts.append(text)
            for diagnostic in mismatches(part, diagnostics) if args.verify_diagnostics else diagnostics:
                diagnostic.report(args.input)
                failed |= diagnostic.severity == "error"
    if args.mlir_timing:
        _print_timing(runner.seconds)
    if not failed or args.output == mlir_files.STREAM:
        mlir_files.write_text(args.output, f"{_SEPARATOR}\n".join(texts))
    return int(failed)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for an error. Wrong usage exits with 2."""
    parser = _parser()
    args = parser.parse_args([_as_pipeline(each) for each in (sys.argv[1:] if argv is None else argv)])
    return exit_status(parser.prog, lambda: _execute(args))


if __name__ == "__main__":
    sys.exit(main())
