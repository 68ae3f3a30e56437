"""Computes the results to compare with: onnxruntime's if it is installed, and else those of ONNX's reference."""

import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.tools.common.terminal import print_table
from texelc.tools.common.tolerances import Tolerances, nodes_within

if TYPE_CHECKING:
    import onnx


def name() -> str:
    for module, label in (("onnxruntime", "onnxruntime"), ("onnx", "onnx.reference")):
        if find_spec(module) is not None:
            return label
    raise UnsupportedError("a check needs a reference: pip install onnxruntime")


def outline(path: Path) -> "onnx.ModelProto | None":
    """Returns a model without its external data, or None on a machine that has onnxruntime but not onnx."""
    if find_spec("onnx") is None:
        return None
    import onnx

    return onnx.load(path, load_external_data=False)


def evaluate(
    model: "Path | onnx.ModelProto", inputs: Mapping[str, np.ndarray], names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Returns the reference's values of the tensors named, which need not be outputs of the model."""
    oracle = name()
    try:
        source = _cut(model, names, inputs)
        return (_onnxruntime if oracle == "onnxruntime" else _onnx_reference)(source, dict(inputs))
    except Exception as error:  # Neither library has a base class for its errors.
        raise ModelError(f"{oracle} cannot run the model, so there is nothing to compare with: {error}") from None


def _cut(model: "Path | onnx.ModelProto", names: Sequence[str], fed: Mapping[str, np.ndarray]) -> str | bytes:
    """Returns the model with just these outputs and the nodes that they need, or its path if it is so already."""
    proto = outline(model) if isinstance(model, Path) else model
    if proto is None or (isinstance(model, Path) and {each.name for each in proto.graph.output} == set(names)):
        return str(model)
    import onnx

    cut = onnx.ModelProto()
    cut.CopyFrom(proto)
    if isinstance(model, Path):
        onnx.load_external_data_for_model(cut, str(model.parent))
    graph, needed, waiting = cut.graph, {""}, list(names)
    writers = {output: node for node in graph.node for output in node.output}
    if unknown := set(names).difference(writers, (each.name for each in (*graph.input, *graph.initializer))):
        raise ModelError(f'it has no tensor "{min(unknown)}"')
    while waiting:
        if (tensor := waiting.pop()) not in needed:
            needed.add(tensor)
            for node in nodes_within(writers[tensor]) if tensor in writers else ():
                waiting += [*node.input, *(each.name for attribute in node.attribute for each in attribute.g.output)]
    needed.remove("")
    for number in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[number].output):
            del graph.node[number]
    for number in reversed(range(len(graph.input))):
        if graph.input[number].name not in needed and graph.input[number].name not in fed:
            del graph.input[number]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=each) for each in dict.fromkeys(names))
    return cut.SerializeToString()


def _onnxruntime(model: str | bytes, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    # Its rewrites of a quantised graph round otherwise than the graph says, and overflow on some processors.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def _onnx_reference(model: str | bytes, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    import onnx.reference

    proto = onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model)
    evaluator = onnx.reference.ReferenceEvaluator(proto)
    return dict(zip(evaluator.output_names, map(np.asarray, evaluator.run(None, inputs)), strict=True))


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference over the largest finite expected magnitude.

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


def print_check(outputs: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], limits: Tolerances) -> bool:
    """Prints the error of each output, and returns whether all pass."""
    rows = []
    for output, actual in outputs.items():
        error = relative_error(actual, expected[output]) if output in expected else math.inf
        limit = limits.allowed(output, expected.get(output, actual))
        rows.append([output, f"{error:.2g}", f"{limit:.3g}", "ok" if error <= limit else "FAILED"])
    print_table([["output", "error", "allowed", f"against {name()}"], *rows], "<>><")
    return all(row[-1] == "ok" for row in rows)
