"""Find the first ONNX node whose result departs from the reference."""

import argparse
import math
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from texelc._compile import importing_compiler
from texelc.tools.common import arrays, options, reference
from texelc.tools.common.terminal import print_table, printable

if TYPE_CHECKING:
    from texelc.tools.diagnosis.comparison import Comparison, Finding

_ROWS_BEFORE = 3


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an ONNX model")
    arrays.add_inputs(parser)
    reference.add_tolerance(parser)
    parser.add_argument("--all", action="store_true", help="list every kernel, not only those before the first fault")


def execute(args: argparse.Namespace) -> int:
    options.require_onnx(args)
    with importing_compiler():
        from texelc.tools.diagnosis.comparison import Comparison

    comparison = Comparison(args)
    findings, outputs, expected = comparison.measure()
    first = next((number for number, each in enumerate(findings) if _departs(each, args)), None)
    if args.all or first is not None:
        _print_findings(findings if args.all or first is None else findings[: first + 1][-1 - _ROWS_BEFORE :], args)
    agree = reference.print_check(outputs, expected, args)
    print()
    if first is not None:
        _explain(comparison, findings[first], args)
    elif worst := max(findings, key=lambda each: each.error, default=None):
        print(f"none of {len(findings)} stored results departs; the furthest is {_label(worst)}, by {worst.error:.2g}")
    return 0 if agree and first is None else 1


def _departs(finding: "Finding", args: argparse.Namespace) -> bool:
    return not finding.error <= reference.allowed(args, finding.is_float)


def _label(finding: "Finding") -> str:
    return printable(f'{finding.node.op_type} "{finding.node.name}"')


def _print_findings(findings: Sequence["Finding"], args: argparse.Namespace) -> None:
    rows = [["node", "op", "stored as", "error", "", "fused with"]]
    for each in findings:
        fused = " ".join(node.op_type for node in each.fused[:6]) + (" ..." if each.fused[6:] else "")
        verdict = "DEPARTS" if _departs(each, args) else ""
        rows.append([each.node.name, each.node.op_type, each.stored, f"{each.error:.2g}", verdict, fused])
    print_table(rows, "<<<><<")
    print()


def _explain(comparison: "Comparison", finding: "Finding", args: argparse.Namespace) -> None:
    inner = comparison.split(finding.fused) if finding.fused else []
    first = next((each for each in inner if _departs(each, args)), finding)
    amount = "its NaNs or infinities differ" if math.isinf(first.error) else f"by {first.error:.2g}"
    allowed = reference.allowed(args, first.is_float)
    print(f"{_label(first)} is the first node to depart from {reference.name()}: {amount} (allowed: {allowed:g})")
    if first is not finding:
        print(f"it is fused with {_label(finding)}, so this was measured with that kernel split up")
    if args.precision == "fp16" and first.node.name not in (args.keep_fp32 or ()):
        print(printable(f"to keep its weights and result in fp32, add --keep-fp32={shlex.quote(first.node.name)}"))
    elif args.precision == "fp16":
        print("it is kept in fp32 already, but its inputs may be rounded: keep the nodes before it too")
