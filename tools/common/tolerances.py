"""Decides how far a correct result may lie from the reference's, from the rounding on the way to it.

Two correct runtimes differ in the last bits of a float. Where the model then rounds to float16 or quantises, such a
difference now and then becomes a whole step.
"""

import argparse
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import onnx

_FULL, _HALF = 1e-4, 1e-2
_MOST = 0.25
"""However coarse a model's steps are, a larger error than this fails."""
_QUANTISERS = ("QuantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QAttention")
"""The ops that quantise activations have names that start so."""
_MOVERS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather", "MaxPool", "Relu")
"""The results of these ops are values of their first input, and so have the same steps."""
_FLOAT16 = 10


def add_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--tolerance",
        type=_tolerance,
        help="the largest error that passes, over the largest magnitude (default: from precision and quantisation)",
    )


def _tolerance(text: str) -> float:
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'"{text}" is not a number of at least 0, such as 1e-3')


@dataclass(frozen=True)
class _Rounding:
    """What a tensor has been through since the model's inputs."""

    half: bool = False
    squared_steps: float = 0
    """The sum over its longest path of quantisers, with each step as a share of that quantiser's largest value."""
    own_step: float = 0
    """The distance between its possible values, if it was just dequantised."""


class Tolerances:
    """The error allowed in each tensor of a model. `chosen` is the user's own figure, which overrides all rules."""

    def __init__(self, chosen: float | None, precision: str, model: "onnx.ModelProto | None") -> None:
        self._chosen, self._precision = chosen, precision
        self._roundings = {} if model is None or chosen is not None else _trace(model)

    def allowed(self, name: str, expected: np.ndarray) -> float:
        """Returns the limit for `reference.relative_error`."""
        if self._chosen is not None:
            return self._chosen
        rounding, is_float = self._roundings.get(name, _Rounding()), expected.dtype.kind == "f"
        is_quantised = rounding.squared_steps and expected.dtype.kind in "iu" and expected.itemsize <= 2
        if not is_float and not is_quantised:
            return 0
        largest = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0) or 1
        one_step = 1.01 * (rounding.own_step if is_float else 1) / largest
        is_half = self._precision == "fp16" or rounding.half or expected.dtype == np.float16
        floats = _HALF if is_half else _FULL
        return max(floats, min(max(math.hypot(floats, math.sqrt(rounding.squared_steps)), one_step), _MOST))


def nodes_within(node: "onnx.NodeProto") -> Iterator["onnx.NodeProto"]:
    """Yields a node and all the nodes of its subgraphs."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nodes_within(inner)


def _trace(model: "onnx.ModelProto") -> dict[str, _Rounding]:
    """Follows the graph from its inputs. Constants are left out, since every runtime rounds those alike."""
    from onnx import numpy_helper

    graph = model.graph
    constants = {each.name: each for each in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    functions = {(each.domain, each.name): each.node for each in model.functions}
    fed = (each for each in graph.input if each.name not in constants)
    roundings = {each.name: _Rounding(half=each.type.tensor_type.elem_type == _FLOAT16) for each in fed}
    for node in graph.node:
        bodies = [node, *functions.get((node.domain, node.op_type), ())]
        inner = [each for body in bodies for each in nodes_within(body)]
        if not (sources := [roundings[name] for each in inner for name in each.input if name in roundings]):
            continue
        own_step = roundings.get(node.input[0], _Rounding()).own_step if node.op_type in _MOVERS else 0
        scale = constants.get(node.input[1]) if node.op_type == "DequantizeLinear" else None
        if scale is not None and scale.data_type and not scale.external_data:
            own_step = float(np.abs(numpy_helper.to_array(scale)).max(initial=0))
        rounding = _Rounding(
            any(each.half for each in sources) or any(_rounds_to_half(each, constants) for each in inner),
            max(each.squared_steps for each in sources) + sum(_step(each, constants) ** 2 for each in inner),
            own_step,
        )
        roundings |= dict.fromkeys(filter(None, node.output), rounding)
    return roundings


def _integer(node: "onnx.NodeProto", name: str) -> int:
    return next((each.i for each in node.attribute if each.name == name), 0)


def _rounds_to_half(node: "onnx.NodeProto", constants: Mapping[str, "onnx.TensorProto"]) -> bool:
    reads_half = any(constants[name].data_type == _FLOAT16 for name in node.input if name in constants)
    return reads_half or _integer(node, "to") == _FLOAT16 or _integer(node, "accuracy_level") in (2, 3)


def _step(node: "onnx.NodeProto", constants: Mapping[str, "onnx.TensorProto"]) -> float:
    """Returns one step of a node that quantises activations, as a share of its largest value, and 0 for other nodes."""
    from onnx import TensorProto

    if not node.op_type.startswith(_QUANTISERS) and _integer(node, "accuracy_level") != 4:
        return 0
    zero_points = [constants[name].data_type for name in node.input[2:3] if name in constants]
    code = max([_integer(node, "output_dtype"), *zero_points]) if node.op_type == "QuantizeLinear" else 0
    return 1 / 32767 if code in (TensorProto.INT16, TensorProto.UINT16) else 1 / 127
