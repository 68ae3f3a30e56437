"""A graph that is evaluated as it grows, so each value has a shape, an expected content and a tolerance."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

OPSET = 23
_NOISE = {"fp32": 2.0**-20, "fp16": 2.0**-11}
"""The relative error that one op may add."""
_NOISY_RUNS = 4
_MARGIN = 5
_LARGEST = 200.0
"""Squares of such values still fit fp16."""
_GRID = 256


def is_on_grid(array):
    return array.dtype.kind != "f" or bool(np.all((array * _GRID % 1 == 0) & (array.astype(np.float16) == array)))


def is_fair(array, limit):
    return 0 < array.size <= limit and (array.dtype.kind != "f" or np.abs(array).max() <= _LARGEST)


class Rejected(Exception):
    """The node is invalid, or its result is no fair test."""


@dataclass(eq=False)
class Value:
    name: str
    array: np.ndarray
    exact: bool
    """Whether every right implementation gives these very numbers, in fp16 too."""
    constant: bool = False
    parameter: bool = False
    """Whether it says how an op works, as the scales of a Resize do, and so is never rounded."""

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def is_float(self):
        return self.array.dtype.kind == "f"

    @property
    def info(self):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.array.dtype), self.shape)


def _model(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(nodes, "generated", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=11)


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    inputs: list[Value]
    stepwise: bool
    """Whether the least change of an input may change the result by much, as for Floor. Its inputs are exact."""
    outputs: list[Value] = field(default_factory=list)

    @functools.cached_property
    def _session(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.proto.output]
        model = _model([self.proto], [value.info for value in dict.fromkeys(self.inputs)], outputs)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def evaluate(self, arrays):
        try:
            return self._session.run(None, {v.name: a for v, a in zip(self.inputs, arrays, strict=True)})
        except Exception as error:  # onnxruntime's errors share no other base.
            raise Rejected(f"{self.proto.op_type}: {error}") from error


def _disturbed(array, noise, rng):
    size = np.abs(array[np.isfinite(array)]).mean() if np.isfinite(array).any() else 0
    spread = np.where(np.isfinite(array), np.abs(array), 0) + size / 4
    return np.asarray(array + noise * spread * rng.standard_normal(array.shape), array.dtype)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    also: tuple[Value, ...] = ()
    """Outputs, beside the values that no node reads."""

    @functools.cached_property
    def _sources(self):
        made = {value for node in self.nodes for value in node.outputs}
        return list(dict.fromkeys(value for node in self.nodes for value in node.inputs if value not in made))

    @property
    def feeds(self):
        return {value.name: value.array for value in self._sources if not value.constant}

    @functools.cached_property
    def outputs(self):
        read = {value for node in self.nodes for value in node.inputs}
        return [value for node in self.nodes for value in node.outputs if value not in read or value in self.also]

    def model(self, is_open=False):
        """With `is_open`, it says nothing about the sizes of its inputs and outputs."""

        def port(value):
            shape = [None] * value.rank if is_open else value.shape
            return helper.make_tensor_value_info(value.name, value.info.type.tensor_type.elem_type, shape)

        return _model(
            [node.proto for node in self.nodes],
            [port(value) for value in self._sources if not value.constant],
            [port(value) for value in self.outputs],
            [numpy_helper.from_array(value.array, value.name) for value in self._sources if value.constant],
        )

    def resized(self, shapes):
        """The same nodes on inputs of other shapes, which repeat their numbers."""
        new = {
            value: value if value.constant else replace(value, array=np.resize(value.array, shapes[value.name]))
            for value in self._sources
        }
        nodes = [Node(node.proto, node.inputs, node.stepwise) for node in self.nodes]
        for node, old in zip(nodes, self.nodes, strict=True):
            node.inputs = [new[value] for value in old.inputs]
            for value, array in zip(old.outputs, node.evaluate([each.array for each in node.inputs]), strict=True):
                if not is_fair(array, 1 << 20) or (value.exact and not is_on_grid(array)):
                    raise Rejected(f"{node.proto.op_type}: too large a result")
                node.outputs.append(new.setdefault(value, replace(value, array=array)))
        return Graph(tuple(nodes), tuple(new[value] for value in self.also if value in new))

    def without(self, node):
        """The results of the node become inputs."""
        return Graph(tuple(each for each in self.nodes if each is not node), self.also)

    def _noisy_outputs(self, noise, rng):
        arrays = {}

        def operand(node, value):
            if node.stepwise or value.parameter or not value.is_float:
                return value.array
            return _disturbed(arrays.get(value, value.array), noise, rng)

        for node in self.nodes:
            arrays.update(zip(node.outputs, node.evaluate([operand(node, v) for v in node.inputs]), strict=True))
        return [arrays[value] for value in self.outputs]

    def tolerances(self, precision):
        """For each output, a few times what it moves when every operand is disturbed by a rounding error.

        So a graph that amplifies errors gets more room than one that does not, and exact results get none.
        """
        noise, rng = _NOISE[precision], np.random.default_rng(0)
        runs = [self._noisy_outputs(noise, rng) for _ in range(_NOISY_RUNS)]
        tolerances = {}
        for value, noisy in zip(self.outputs, zip(*runs, strict=True), strict=True):
            tolerances[value.name] = 0.0
            if value.is_float and not value.exact:
                moved = np.nan_to_num(np.abs(np.array(noisy) - value.array), nan=np.inf).max()
                tolerances[value.name] = _MARGIN * max(moved, noise * max(np.abs(value.array).max(), 2.0**-4))
        return tolerances

    def __str__(self):
        def typed(value):
            if value.parameter and value.array.size <= 8:
                return str(value.array.tolist())
            return f"{'const ' * value.constant}{value.name}: {value.array.dtype}{list(value.shape)}"

        lines = []
        for node in self.nodes:
            operands = {value.name: typed(value) if value in self._sources else value.name for value in node.inputs}
            parts = [operands.get(name, "none") for name in node.proto.input]
            parts += [f"{each.name}={helper.get_attribute_value(each)!r:.60}" for each in node.proto.attribute]
            lines.append(f"{', '.join(map(typed, node.outputs))} = {node.proto.op_type}({', '.join(parts)})")
        return "\n".join([*lines, f"return {', '.join(value.name for value in self.outputs)}"])
