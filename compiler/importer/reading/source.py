"""A model, loaded and checked once for all of its specialisations."""

import copy
import difflib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import version_converter

from texelc.compiler.importer.reading.decoders import find_last_positions, find_state, with_state
from texelc.compiler.importer.reading.files import TensorReader, dtype_name, parse_model, read_model, text
from texelc.compiler.importer.reading.limits import MAX_STEPS, check_nesting, check_nodes
from texelc.compiler.importer.reading.memo import Memo
from texelc.compiler.importer.reading.nodes import Decoder, Graph, Node, closed, domain_of, reads_of
from texelc.compiler.importer.reading.schemas import NEWEST_OPSET, OLDEST_OPSET
from texelc.compiler.settings.options import Options
from texelc.dialects.types import DTYPES
from texelc.runtime.common.errors import ModelError, OptionError, UnsupportedError
from texelc.runtime.format.feeds import check_known, show_shape
from texelc.runtime.format.layouts import NARROW_TYPES
from texelc.runtime.format.pictures import Picture
from texelc.runtime.format.signature import Declared, Metadata, Signature

Model = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


class Source:
    """A source holds no reference to the protobuf, so the caller may change or drop that.

    With `outputs`, the graph is cut at those tensors: the nodes that they do not depend on are left out.
    `state`, `last_position` and `pictures` are the options of `texelc.compile`.
    """

    def __init__(
        self,
        model: Model,
        outputs: Sequence[str] | None = None,
        state: object = None,
        last_position: object = (),
        pictures: Mapping[str, Picture] | None = None,
    ) -> None:
        path = Path(model) if isinstance(model, str | os.PathLike) else None
        proto = read_model(path) if path else _as_proto(model)
        proto = _in_known_opset(proto)
        tensors = TensorReader(path, proto.graph.initializer)
        results = proto.graph.output if outputs is None else _cut_ports(proto.graph, outputs)
        self.graph = closed(Decoder(proto.opset_import, tensors).graph(proto.graph, cut=outputs))
        check_nodes(sum(len(function.node) for function in proto.functions))
        self._functions = {
            (domain_of(function.domain), text(function.name), text(function.overload)): Decoder(
                [*proto.opset_import, *function.opset_import], tensors
            ).function(function)
            for function in proto.functions
        }
        self._sizes: dict[Graph, int] = {}
        self.size_of(self.graph)
        self.nodes = [node for graph in self._sizes for node in graph.nodes]
        """Those of all subgraphs and called functions too."""
        inputs, optional = list(proto.graph.input), set(self.graph.constants)
        if outputs is not None:  # An input that only the rest of the graph reads need not be fed.
            optional |= set(self.graph.inputs).difference(outputs, *map(reads_of, self.graph.nodes))
            inputs = [port for port in inputs if text(port.name) not in optional or not _lack(port, "input")]
        lacks = [_lack(port, "input", text(port.name) in optional) for port in inputs]
        self.unsupported_ports = list(filter(None, [*lacks, *(_lack(port, "output") for port in results)]))
        """A sentence for each input or output whose type is not supported. The refusal lists them with the ops."""
        self.declared = Signature(
            tuple(_declare(port, "input", text(port.name) in optional) for port in inputs),
            tuple(_declare(port, "output") for port in results),
            _metadata(proto),
        )
        if not self.declared.outputs:
            raise ModelError("the model has no outputs")
        self.state = find_state(self.graph, self.declared, state)
        self.last_outputs, self.last_products = find_last_positions(self.graph, last_position)
        check_known(pictures or {}, self.declared.inputs, "input")
        self.frames = {
            each.name: _for_frames(each, pictures[each.name], each.name in self.state)
            for each in self.declared.inputs
            if pictures and each.name in pictures
        }
        """These take the place of the inputs that get pictures."""
        self.signature = self._signature(Options())
        """This is what the plans take and give."""
        self.weight_elements = tensors.elements
        self.data_files = tensors.data_files
        """These are the files beside the model that hold its tensors."""
        self.mapped_files = list(tensors.mapped.values())
        self.folded = Memo()

    def _signature(self, options: Options) -> Signature:
        signature = with_state(self.declared, self.state.values(), options)
        inputs = tuple(self.frames.get(each.name, each) for each in signature.inputs)
        return replace(signature, inputs=inputs, outputs=tuple(map(self._shortened, signature.outputs)))

    def under(self, options: Options) -> "Source":
        """Returns the same model, with each cache in the type that these options give it."""
        source = copy.copy(self)
        source.signature = self._signature(options)
        return source

    def _shortened(self, output: Declared) -> Declared:
        if output.name not in self.last_outputs or not output.shape:
            return output
        return replace(output, shape=tuple(1 if axis == 1 else size for axis, size in enumerate(output.shape)))

    def function_of(self, node: Node) -> Graph | None:
        """The model's own definition of a node's op."""
        return self._functions.get((node.domain, node.op_type, node.overload))

    def size_of(self, graph: Graph, depth: int = 0) -> int:
        """The number of nodes once functions are expanded, and the loops whose turns are plain to see."""
        check_nesting(depth)
        if graph not in self._sizes:
            size = 0
            for node in graph.nodes:
                inner = sum(self.size_of(each, depth + 1) for each in (*node.subgraphs, self.function_of(node)) if each)
                size += _turns(node, graph) * (1 + inner)
            check_nodes(size)
            self._sizes[graph] = size
        return self._sizes[graph]


def _for_frames(declared: Declared, picture: Picture, is_state: bool) -> Declared:
    """Returns an input as the caller sees it. An open batch is 1, unless the picture's `input_shape` says otherwise."""
    if is_state or declared.optional:
        reason = "is state, which stays on the device" if is_state else "has a default in the model"
        raise OptionError(f'"{declared.name}" {reason}, so it cannot take a picture')
    name, own = declared.name, declared.shape or picture.input_shape or (1, 3, None, None)
    fixed = tuple(size if isinstance(size, int) else None for size in own)
    shape = picture.input_shape or tuple(
        size or (1 if axis + 3 < len(own) else None) for axis, size in enumerate(fixed)
    )
    if len(shape) != len(own) or any(size not in (None, each) for size, each in zip(fixed, shape, strict=True)):
        raise OptionError(f'"{name}" is {show_shape(own)}, so a picture cannot feed it as {show_shape(shape)}')
    size = tuple(None if isinstance(side, range) else side for side in picture.size)
    picture = replace(picture, size=size, input_shape=shape)
    if len(shape) not in (3, 4) or shape[picture.axes.index("C")] not in (3, None) or 0 in fixed:
        raise OptionError(f'"{name}" is {show_shape(own)}, but a picture needs a height, a width and 3 channels')
    is_plain = picture.mean == (0, 0, 0) and picture.std == (1, 1, 1)
    if declared.dtype not in ("float16", "float32", "float64", *["uint8"] * is_plain):
        raise OptionError(f'"{name}" is {declared.dtype}, but a picture needs floats, or uint8 without mean and std')
    names = f"{name}_rows", f"{name}_columns", None
    frame = (each if isinstance(each, int) else label for each, label in zip(picture.frame_shape, names, strict=False))
    return Declared(name, "uint8", (*own[: picture.is_batched], *frame), picture=picture)


def _turns(node: Node, graph: Graph) -> int:
    """Of a Loop that only a constant of its own graph ends. Otherwise 1: the rest are counted as they unroll."""
    if (node.domain, node.op_type) != ("", "Loop") or not node.inputs or any(node.inputs[1:2]):
        return 1
    trips = None if node.inputs[0] in graph.inputs else graph.constants.get(node.inputs[0])
    if trips is None or trips.size != 1 or trips.dtype != "int64":
        return 1
    return trips.item() if 1 < trips.item() <= MAX_STEPS else 1


def _as_proto(model: object) -> onnx.ModelProto:
    if isinstance(model, bytes | bytearray | memoryview):
        return parse_model(bytes(model), "the data")
    if not isinstance(model, onnx.ModelProto):
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
    return model


def _in_known_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model, converted if it is very old. Where ONNX cannot do that, the ops are refused one by one."""
    for opset in model.opset_import:
        if not domain_of(opset.domain) and 0 < opset.version < OLDEST_OPSET:
            with suppress(
                RuntimeError, ValueError, onnx.shape_inference.InferenceError, version_converter.ConvertError
            ):
                return version_converter.convert_version(model, OLDEST_OPSET)
        if not domain_of(opset.domain) and opset.version > NEWEST_OPSET:
            raise UnsupportedError(
                f"the model uses opset {opset.version}, and the installed onnx package knows those up to "
                f"{NEWEST_OPSET}: upgrade it, or export the model for an older opset"
            )
    return model


def _tensor_names(graph: onnx.GraphProto) -> set[str]:
    """Returns the names at which a graph can be cut."""
    given = (each.name for each in (*graph.input, *graph.initializer))
    return {text(name) for name in (*given, *(name for node in graph.node for name in node.output)) if name}


def _cut_ports(graph: onnx.GraphProto, names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    """Returns an output for each name. A shape that the file notes for an inner tensor may be stale, and is ignored."""
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise OptionError(f"outputs must be a list of one or more tensor names, not {names!r:.80}")
    known = _tensor_names(graph)
    for number, name in enumerate(names):
        if name in names[:number]:
            raise OptionError(f'outputs names "{name}" twice')
        if name not in known:
            of_node = [text(each) for node in graph.node if text(node.name) == name for each in node.output if each]
            near = of_node[:1] or difflib.get_close_matches(name, known, 1)
            hint = "".join(f': did you mean "{each}"?' for each in near)
            raise OptionError(f'outputs names "{name}", but the main graph has no tensor of that name{hint}')
    ports = {text(port.name): port for port in (*graph.input, *graph.output)}
    noted = {text(each.name): each.type.tensor_type.elem_type for each in graph.value_info}
    return [ports.get(name) or onnx.helper.make_tensor_value_info(name, noted.get(name, 0), None) for name in names]


def _metadata(model: onnx.ModelProto) -> Metadata:
    return Metadata(
        producer_name=text(model.producer_name),
        graph_name=text(model.graph.name),
        domain=text(model.domain),
        description=text(model.doc_string),
        graph_description=text(model.graph.doc_string),
        version=model.model_version,
        custom_metadata_map={text(each.key): text(each.value) for each in model.metadata_props if each.key},
    )


def _lack(port: onnx.ValueInfoProto, side: str, optional: bool = False) -> str:
    """Returns why the type of an input or output is not supported, or else an empty string."""
    name, kind, code = text(port.name), port.type.WhichOneof("value"), port.type.tensor_type.elem_type
    if kind not in ("tensor_type", None):
        return f'the {side} "{name}" is of {kind.replace("_", " ")}; only tensors are supported'
    if code and dtype_name(code) not in (*DTYPES, *NARROW_TYPES) and not optional:
        return f'the {side} "{name}" has the unsupported element type {dtype_name(code)}'
    return ""


def _declare(port: onnx.ValueInfoProto, side: str, optional: bool = False) -> Declared:
    """Describes an input or output. An output may leave its type out, and its dtype is then empty."""
    name, tensor = text(port.name), port.type.tensor_type
    if not tensor.elem_type and side == "input" and not _lack(port, side):
        raise ModelError(f'the input "{name}" has no element type')
    dtype = dtype_name(tensor.elem_type) if tensor.elem_type else ""
    shape = tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declared(name, dtype, shape, optional)


def _dimension(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?", "-1", "None") else text(dimension.dim_param)
