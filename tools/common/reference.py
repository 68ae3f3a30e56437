"""Results to compare with: onnxruntime's if it is installed, and else those of ONNX's reference."""

import argparse
import math
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.tools.common.terminal import print_table

_TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the largest error that passes, over the largest magnitude (default: 1e-4, 1e-2 for fp16, 0 for integers)",
    )


def allowed(args: argparse.Namespace, is_float: bool) -> float:
    if args.tolerance is not None:
        return args.tolerance
    return _TOLERANCES[args.precision or "fp32"] if is_float else 0


def name() -> str:
    for module, label in (("onnxruntime", "onnxruntime"), ("onnx", "onnx.reference")):
        if find_spec(module) is not None:
            return label
    raise UnsupportedError("a check needs a reference: pip install onnxruntime")


def evaluate(model: Path | bytes, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    oracle = name()
    source = model if isinstance(model, bytes) else str(model)
    try:
        return (_onnxruntime if oracle == "onnxruntime" else _onnx_reference)(source, dict(inputs))
    except Exception as error:  # Neither library has a base class for its errors.
        raise ModelError(f"{oracle} cannot run the model, so there is nothing to compare with: {error}") from None


def _onnxruntime(model: str | bytes, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def _onnx_reference(model: str | bytes, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    import onnx.reference

    proto = onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)
    evaluator = onnx.reference.ReferenceEvaluator(proto)
    return dict(zip(evaluator.output_names, map(np.asarray, evaluator.run(None, inputs)), strict=True))


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest finite expected magnitude.

    It is infinite if the shapes or types differ, or the places of NaNs and infinities.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    ours, theirs = actual[finite].astype(np.longdouble), expected[finite].astype(np.longdouble)
    difference, scale = np.abs(ours - theirs).max(initial=0), np.abs(theirs).max(initial=0)
    return float(difference / (scale or 1)) if np.isfinite(difference) else math.inf


def print_check(
    outputs: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], args: argparse.Namespace
) -> bool:
    """Prints the error of each output, and returns whether all pass."""
    rows = []
    for output, actual in outputs.items():
        error = relative_error(actual, expected[output]) if output in expected else math.inf
        limit = allowed(args, actual.dtype.kind == "f")
        rows.append([output, f"{error:.2g}", f"{limit:g}", "ok" if error <= limit else "FAILED"])
    print_table([["output", "error", "allowed", f"against {name()}"], *rows], "<>><")
    return all(row[-1] == "ok" for row in rows)
