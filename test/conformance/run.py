"""Runs ONNX's own operator cases on the default device, and writes the table in docs/ops.md.

Exits with 1 if a case gives a wrong result or crashes. A clear refusal is not a failure.
"""

import argparse
import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import texelc
from texelc.runtime.common import files
from texelc.runtime.opencl import devices

DOCS = Path(__file__).parents[2] / "docs" / "ops.md"
MARKER = "<!-- test/conformance/run.py writes the rest of this page. -->"


@dataclass(frozen=True)
class Outcome:
    verdict: str
    """One of "passed", "refused", "wrong" and "crashed", or "unjudged" where the case's numbers are not the truth."""
    detail: str = ""


def load_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _compare(actual, expected, case):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{actual.dtype}{actual.shape}"
    if expected.dtype.name == "bfloat16":  # ONNX's own runner allows these two steps of the type too
        np.testing.assert_allclose(actual.astype("f"), expected.astype("f"), rtol=max(case.rtol, 2**-6), atol=case.atol)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def run_case(case, **options):
    """Every input is fed at run time, so only those that decide a shape or a branch become constants."""
    try:
        prepared = texelc.backend.prepare(case.model, **options)
        with prepared.model:
            results = [prepared.run(list(map(_array, inputs))) for inputs, _ in case.data_sets]
    except texelc.UnsupportedError as error:
        return Outcome("refused", " ".join(str(error).split()))
    except Exception:
        return Outcome("crashed", traceback.format_exc())
    if "bernoulli" in case.name:
        return Outcome("unjudged", "its numbers are random")
    if not (difference := _difference(results, (outputs for _, outputs in case.data_sets), case)):
        return Outcome("passed")
    if "dft" in case.name and not _difference(results, (_in_float64(case, each) for each, _ in case.data_sets), case):
        return Outcome("unjudged", "it expects a rounding error where float64 and texelc give 0")
    return Outcome("wrong", difference)


def _difference(results, expectations, case):
    try:
        for actual, expected in zip(results, expectations, strict=True):
            for pair in zip(actual, map(_array, expected), strict=True):
                _compare(*pair, case)
    except AssertionError as error:
        return str(error)
    return ""


def _in_float64(case, inputs):
    """Returns what ONNX's own evaluator makes of float32 inputs if it gets them in float64."""
    wide = (x.astype("f8") if x.dtype == "f4" else x for x in map(_array, inputs))
    feeds = dict(zip((port.name for port in case.model.graph.input), wide, strict=True))
    return [y.astype("f4") for y in ReferenceEvaluator(case.model).run(None, feeds)]


def _op_of(case, cases):
    """The op that a case tests. An expanded case counts for the op whose function body it holds."""
    nodes = cases.get(re.sub(r"_expanded(_ver\d+)?$", "", case.name), case).model.graph.node
    tested = [node for node in nodes if node.op_type.lower() in case.name.replace("_", "")] or nodes
    node = max(tested, key=lambda node: len(node.op_type))
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _reason(detail):
    if match := re.search(r"element type (\w+)", detail):
        return re.sub(r"^(float\d+)_.*", r"\1", match[1])
    if match := re.search(r"is of (\w+) type", detail):
        return f"{match[1]} values"
    if "unsupported ops" in detail or "op is not supported" in detail:
        return "not implemented"
    return detail.rpartition('": ')[2].partition(":")[0]


def _table(cases, outcomes):
    by_op = defaultdict(list)
    for name, outcome in outcomes.items():
        by_op[_op_of(cases[name], cases)].append(outcome)
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    lines = [
        f"With onnx {onnx.__version__} on {devices.label(devices.select().device)}: {counts['passed']:,} of "
        f"{len(outcomes):,} cases pass, {counts['refused']:,} are refused, {counts['unjudged']} cannot be judged, "
        f"{counts['wrong']} give a wrong result and {counts['crashed']} crash.",
        "",
        "| Op | Passed | Cases | Why the others do not pass |",
        "|---|--:|--:|---|",
    ]
    for op, results in sorted(by_op.items()):
        passed = sum(each.verdict == "passed" for each in results)
        reasons = sorted({_reason(each.detail) for each in results if each.verdict in ("refused", "unjudged")})
        lines.append(f"| {op} | {passed} | {len(results)} | {', '.join(reasons)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="run only the cases that match, and leave the docs alone")
    parser.add_argument("--memory", default="auto", choices=["auto", "buffer", "texture"])
    parser.add_argument("-v", "--verbose", action="store_true", help="print every case, not only the failures")
    arguments = parser.parse_args()
    cases, outcomes = load_cases(), {}
    for name, case in cases.items():
        if re.search(arguments.pattern or "", name):
            outcome = outcomes[name] = run_case(case, memory=arguments.memory)
            if arguments.verbose or outcome.verdict in ("wrong", "crashed"):
                print(f"{outcome.verdict}: {name} {outcome.detail}", flush=True)
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) or "no case matches")
    if not arguments.pattern:
        prose = DOCS.read_text().partition(MARKER)[0]
        with files.replacing(DOCS) as page:
            page.write(f"{prose}{MARKER}\n\n{_table(cases, outcomes)}\n".encode())
    return int(not outcomes or bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
