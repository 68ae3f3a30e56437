"""What the ONNX standard says about an op: its operands, attributes, types and function body."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, shape_inference

from texelc.runtime.common.errors import ModelError
from texelc.runtime.sizes.dim import NotGeneral

OLDEST_OPSET = 7
NEWEST_OPSET = defs.onnx_opset_version()

_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")

_Option = defs.OpSchema.FormalParameterOption
Operand = tuple[str, Sequence[int | str]]
"""An element type and a shape, in which an open size is a name."""


def _code(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _with_casts(body: onnx.FunctionProto, widened: Sequence[int], narrowed: Mapping[int, str]) -> onnx.FunctionProto:
    """Returns a function that casts some inputs to float32 before `body`, and some outputs to other types after it."""
    result = onnx.FunctionProto()
    result.CopyFrom(body)
    for number in widened:
        result.input[number] = outer = f"{body.input[number]} as given"
        result.node.append(helper.make_node("Cast", [outer], [body.input[number]], to=onnx.TensorProto.FLOAT))
    for number, dtype in narrowed.items():
        result.output[number] = outer = f"{body.output[number]} as returned"
        result.node.append(helper.make_node("Cast", [body.output[number]], [outer], to=_code(dtype)))
    return result


class Schema:
    """One version of an op. The bindings copy a schema's fields at each access, so they are read once."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema
        self._operands = schema.inputs
        self._attributes = schema.attributes
        self._accepted: set[tuple[str | None, ...]] = set()
        self.version: int = schema.since_version
        self.has_body: bool = schema.has_function or schema.has_context_dependent_function

    @property
    def defaults(self) -> list[onnx.AttributeProto]:
        return [attribute.default_value for attribute in self._attributes.values()]

    def check_node(self, node: onnx.NodeProto) -> None:
        schema = self._schema
        for side, count, least, most in (
            ("inputs", len(node.input), schema.min_input, schema.max_input),
            ("outputs", len(node.output), schema.min_output, schema.max_output),
        ):
            if not least <= count <= most:
                bound = f"at least {least}" if count < least else f"at most {most}"
                raise ModelError(f"has {count} {side}, but takes {bound}")
        given = {attribute.name: attribute for attribute in node.attribute}
        for name, value in given.items():
            if name not in self._attributes:
                raise ModelError(f"version {self.version} of this op has no attribute {name!r}")
            if not value.ref_attr_name and value.type != int(self._attributes[name].type):
                raise ModelError(f"the attribute {name} must be of type {self._attributes[name].type.name}")
        for name, attribute in self._attributes.items():
            if attribute.required and name not in given:
                raise ModelError(f"the attribute {name} is missing")

    def check_operands(self, dtypes: tuple[str | None, ...]) -> None:
        """None stands for an operand left out."""
        if dtypes in self._accepted:
            return
        bound: dict[str, str] = {}
        for number, dtype in enumerate(dtypes):
            formal = self._operands[min(number, len(self._operands) - 1)]
            if dtype is None:
                if formal.option != _Option.Optional:
                    raise ModelError(f"the input {formal.name} is missing")
            elif f"tensor({onnx.TensorProto.DataType.Name(_code(dtype)).lower()})" not in formal.types:
                raise ModelError(f"the input {formal.name} cannot be of type {dtype}")
            elif formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
                raise ModelError(f"the input {formal.name} is {dtype}, but must be {bound[formal.type_str]} too")
        self._accepted.add(dtypes)

    def output_type(self, number: int, dtypes: Sequence[str | None]) -> str | None:
        """Returns the type of an output, if the standard makes it that of an input."""
        outputs = self._schema.outputs
        variable = outputs[min(number, len(outputs) - 1)].type_str
        pairs = zip(self._operands, dtypes, strict=False)
        return next((dtype for formal, dtype in pairs if dtype and formal.type_str == variable), None)

    def body(
        self, encoded: bytes, attributes: Mapping[str, Any], operands: Sequence[Operand | None]
    ) -> onnx.FunctionProto:
        """Returns the standard's own definition of a node.

        It computes bfloat16 in float32, since some bodies use ops that lack that type. A loss does so with float16
        too, since its sum over all positions soon passes the range of that.
        """
        narrow = ("bfloat16", "float16") if self._schema.name in _LOSSES else ("bfloat16",)
        dtypes = [each[0] if each else None for each in operands]
        widened = [number for number, dtype in enumerate(dtypes) if dtype in narrow]
        wide = [("float32", each[1]) if each and each[0] in narrow else each for each in operands]
        body = self._definition(encoded, attributes, wide)
        if not widened:
            return body
        # An output whose type no input gives is a state, which then has the type of the first input.
        results = {number: self.output_type(number, dtypes) or dtypes[0] for number in range(len(body.output))}
        return _with_casts(body, widened, {number: each for number, each in results.items() if each and each in narrow})

    def _definition(
        self, encoded: bytes, attributes: Mapping[str, Any], operands: Sequence[Operand | None]
    ) -> onnx.FunctionProto:
        schema = self._schema
        if schema.has_function:
            return schema.function_body
        node = onnx.NodeProto.FromString(encoded)
        resolved = [
            helper.make_attribute(each.name, attributes[each.name]) if each.ref_attr_name else each
            for each in node.attribute
            if each.name in attributes
        ]
        inputs = [name if operand else "" for name, operand in zip(node.input, operands, strict=True)]
        node = onnx.NodeProto(op_type=node.op_type, input=inputs, output=node.output, attribute=resolved)
        types = [
            helper.make_tensor_type_proto(_code(operand[0]), operand[1]) if operand else onnx.TypeProto()
            for operand in operands
        ]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                max(schema.context_dependent_function_opset_versions),
                node.SerializeToString(),
                [type_.SerializeToString() for type_ in types],
            )
        except (ValueError, RuntimeError, defs.SchemaError, shape_inference.InferenceError) as error:
            raise ModelError(f"ONNX does not define it for these inputs and attributes: {error}") from error
        if not body and any(isinstance(size, str) for each in operands if each for size in each[1]):
            raise NotGeneral("ONNX defines it only where more of its sizes are fixed")
        if not body:
            raise ModelError("ONNX does not define it for these inputs and attributes")
        return onnx.FunctionProto.FromString(body)


@functools.lru_cache(maxsize=4096)
def find(domain: str, op_type: str, opset: int) -> Schema | None:
    known = 0 < opset < 2**31 and defs.has(op_type, opset, domain)
    return Schema(defs.get_schema(op_type, opset, domain)) if known else None
