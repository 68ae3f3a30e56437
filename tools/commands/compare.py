"""Find the first ONNX node whose result departs from the reference, and which nodes to keep in fp32."""

import argparse
import math
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from texelc._compile import importing_compiler
from texelc.runtime.common.progress import clear_progress, printable
from texelc.runtime.format.feeds import quoted
from texelc.tools.common import arrays, options, reference, tolerances
from texelc.tools.common.terminal import note, print_table

if TYPE_CHECKING:
    from texelc.tools.diagnosis.comparison import Comparison, Finding, Measurement

_ROWS_BEFORE = 3


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an ONNX model")
    arrays.add_inputs(parser)
    tolerances.add_flag(parser)
    parser.add_argument("--all", action="store_true", help="list every kernel, not only those before the first fault")
    parser.add_argument(
        "--trials",
        type=options.count,
        default=40,
        metavar="N",
        help="about how many plans to try in the search for nodes to keep in fp32 (default: 40)",
    )


def execute(args: argparse.Namespace) -> int:
    options.require_onnx(args)
    options.require_whole_outputs(args, "a comparison")
    options.require_own_inputs(args, "a comparison")
    with importing_compiler():
        from texelc.tools.diagnosis.comparison import Comparison

    comparison = Comparison(args)
    measurement = comparison.measure()
    findings = measurement.findings
    first = next((number for number, each in enumerate(findings) if each.departs), None)
    if args.all or first is not None:
        _print_findings(findings if args.all or first is None else findings[: first + 1][-1 - _ROWS_BEFORE :])
    reference.print_check(measurement.outputs, comparison.expected, comparison.tolerances)
    print()
    if first is not None:
        _explain(comparison, findings[first])
    elif worst := max(findings, key=lambda each: each.error, default=None):
        print(f"none of {len(findings)} stored results departs; the furthest is {_label(worst)}, by {worst.error:.2g}")
    stores_halves = args.precision == "fp16" or any(each.stored.startswith("float16") for each in findings)
    if not measurement.passes and stores_halves and args.trials:
        _advise(comparison, measurement, args)
    return 0 if measurement.passes else 1


def _label(finding: "Finding") -> str:
    return printable(f'{finding.node.op_type} "{finding.node.name}"')


def _print_findings(findings: Sequence["Finding"]) -> None:
    rows = [["node", "op", "stored as", "error", "", "fused with"]]
    for each in findings:
        fused = " ".join(node.op_type for node in each.fused[:6]) + (" ..." if each.fused[6:] else "")
        verdict = "DEPARTS" if each.departs else ""
        rows.append([each.node.name, each.node.op_type, each.stored, f"{each.error:.2g}", verdict, fused])
    print_table(rows, "<<<><<")
    print()


def _explain(comparison: "Comparison", finding: "Finding") -> None:
    inner = comparison.split(finding.fused) if finding.fused else []
    first = next((each for each in inner if each.departs), finding)
    amount = "its NaNs or infinities differ" if math.isinf(first.error) else f"by {first.error:.2g}"
    verdict = f"{amount} (allowed: {first.allowed:.3g})"
    print(f"{_label(first)} is the first node to depart from {reference.name()}: {verdict}")
    if first is not finding:
        print(f"it is fused with {_label(finding)}, so this was measured with that kernel split up")


def _advise(comparison: "Comparison", measurement: "Measurement", args: argparse.Namespace) -> None:
    """Prints nodes whose rounding causes the error. It gives only advice that it has run and seen to work."""
    from texelc.tools.diagnosis.remedy import smallest_remedy

    def mends(names: Sequence[str]) -> bool:
        passes = comparison.measure(names).passes
        note(f"with {len(names)} more kept in fp32, the model {'passes' if passes else 'still departs'}")
        return passes

    if args.precision == "fp16" and not comparison.measure(precision="fp32").passes:
        print("--precision fp16 is not the only cause: the model departs without it too, so look at that first")
        return
    remedy = smallest_remedy(comparison.suspects(measurement.findings), mends, args.trials)
    clear_progress()
    if remedy is None:
        cure = "drop --precision fp16" if args.precision == "fp16" else "if float16 is the cause, export it in float32"
        print(f"--keep-fp32 does not mend this model, even for every node: {cure}")
        return
    names, is_minimal = remedy
    if is_minimal:
        print(printable(f"the cause is rounding to fp16 at {quoted(names)}"))
    else:
        print(f"the cause is rounding to fp16 among {len(names)} nodes; more --trials may narrow them down")
    flags = " ".join(f"--keep-fp32={shlex.quote(name)}" for name in names)
    print(printable(f"in a trial, these flags brought every result within tolerance: add {flags}"))
    if args.memory_budget or args.weight_budget:
        print("the trial had no budget, and these nodes take more memory in fp32")
