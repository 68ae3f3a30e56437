"""Lowers the nodes of the user's ops: an expression into a `linalg.generic`, and the others into `nn.custom`."""

import functools
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from texelc.compiler.builder.values import create
from texelc.compiler.importer.assumptions import comparing_values
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import Lowering, check
from texelc.compiler.importer.lowering.scalars import Scalar
from texelc.compiler.importer.lowering.values import Value, dtype_of, size_of
from texelc.compiler.importer.reading.limits import checked_shape
from texelc.compiler.importer.reading.nodes import domain_of
from texelc.compiler.ir import tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.settings.custom_source import check_open_macros
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.custom import COMMENT, Constant, Definition, Parameter
from texelc.dialects.types import Shape, tensor_type
from texelc.runtime.common.errors import ModelError, OptionError, UnsupportedError
from texelc.runtime.custom import (
    CustomNode,
    CustomOp,
    KernelOp,
    PointwiseOp,
    PythonOp,
    Sizes,
    as_operand,
    is_identifier,
    kind_of,
)
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import NotGeneral, is_open

MAX_OPERANDS = 64
"""Drivers limit a kernel's arguments."""

_CHEAP = {"?": 1, "clamp": 2} | dict.fromkeys("+ - * < > == != && || fabs fmax fmin mad max min select".split(), 1)  # noqa: SIM905
_OPERATION = re.compile(r"\w+(?=\s*\()|[=!]=|&&|\|\||[-+*/%<>?]")
_KERNEL = re.compile(r"\b(?:__)?kernel\b[^;{}]*?\bvoid\s+(?:__attribute__[^;{}]*?\)\)\s*)*(\w+)\s*\(", re.ASCII)


class CustomOps:
    """The lowerings of one model's custom ops, and the Python functions that its plans name."""

    def __init__(self, ops: Iterable[CustomOp], target: Target) -> None:
        if not isinstance(ops, Iterable) or isinstance(ops, str | Mapping):
            raise OptionError(f"custom_ops must be a list of ops, not {type(ops).__name__}")
        self._target = target
        self.functions: dict[str, Callable[..., Any]] = {}
        self.lowerings: dict[tuple[str, str], Lowering] = {}
        for op in ops:
            if not isinstance(op, CustomOp):
                raise OptionError(f"a custom op is a PointwiseOp, KernelOp or PythonOp, not {type(op).__name__}")
            if (key := (domain_of(op.domain), op.op_type)) in self.lowerings:
                raise OptionError(f'custom_ops defines "{op.op_type}" of the domain "{op.domain}" twice')
            self.lowerings[key] = self._lowering(op)

    def _lowering(self, op: CustomOp) -> Lowering:
        lower: Callable[[list[Value], dict[str, Any]], Any]
        if isinstance(op, KernelOp):
            lower = functools.partial(_kernel, op, _read_kernel(op), self._target)
        elif isinstance(op, PointwiseOp):
            lower = functools.partial(_pointwise, op)
        else:
            lower = functools.partial(self._python, op)
        return lambda *operands, **attributes: lower(_given(operands), attributes)

    def _python(self, op: PythonOp, operands: list[Value], attributes: dict[str, Any]) -> list[Value]:
        node = _with_outputs(op, operands, attributes, len(op.dtypes) if op.dtypes else 1)
        dtypes: Sequence[str | None] = op.dtypes or (None,) * len(node.outputs)
        check(len(dtypes) == len(node.outputs), f"its op gives {len(node.outputs)} shapes and {len(dtypes)} dtypes")
        key = f"{op.op_type}#{len(self.functions)}"
        self.functions[key] = functools.partial(op.function, **attributes)
        inputs = [Parameter(f"input{n}", dtype_of(each), each.shape, ("strided",)) for n, each in enumerate(operands)]
        outputs = [
            Parameter(f"output{n}", _output_type(dtype, node), shape, ("strided",))
            for n, (dtype, shape) in enumerate(zip(dtypes, node.outputs, strict=True))
        ]
        return _build(Definition(op.op_type, tuple(inputs), tuple(outputs), function=key), operands)


def _given(operands: Sequence[Any]) -> list[Value]:
    given = list(operands)
    while given and given[-1] is None:
        given.pop()
    check(all(each is not None for each in given), "leaves out an input, which a custom op cannot do without")
    for each in given:
        values.supported(dtype_of(each))
    return given


def _check_count(operands: Sequence[Value], names: Sequence[str]) -> None:
    check(len(operands) == len(names), f"has {len(operands)} inputs, but its op takes {len(names)}: {', '.join(names)}")


def _attributes(declared: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Only declared names reach the source, so a model cannot write any of it."""
    for name in sorted(given.keys() - declared.keys()):
        raise ModelError(f"has the attribute {name!r}, which its custom op does not declare")
    result = {}
    for name, default in declared.items():
        value, kind = given.get(name, default), kind_of(default)
        check(not isinstance(value, type), f"lacks the attribute {name}, for which its custom op has no default")
        result[name] = float(value) if (kind, kind_of(value)) == (float, int) else value
        check(kind and kind_of(result[name]) is kind, f"its attribute {name} is not of the type that its op declares")
    return result


def _constants(named: Mapping[str, Any]) -> dict[str, Constant]:
    """The numbers among them, and the lists of numbers that C can hold: those that are not empty."""
    arrays = {name: np.asarray(value) for name, value in sorted(named.items())}
    formulas = {name: array.tolist() for name, array in arrays.items() if array.ndim <= 1 and is_open(*array.flat)}
    numbers = formulas | {
        name: array.astype(float if array.dtype.kind == "f" else int).tolist()
        for name, array in arrays.items()
        if array.dtype.kind in "biuf" and array.size and array.ndim <= 1
    }
    return {name: tuple(value) if isinstance(value, list) else value for name, value in numbers.items()}


def _cost(expression: str) -> int | None:
    """Lets a cheap expression fuse where a ReLU would: into a reader that computes each element several times."""
    operations = [each for each in _OPERATION.findall(COMMENT.sub(" ", expression)) if each != "return"]
    return sum(_CHEAP[each] for each in operations) if _CHEAP.keys() >= set(operations) else None


def _pointwise(op: PointwiseOp, operands: list[Value], attributes: dict[str, Any]) -> Value:
    _check_count(operands, op.inputs)
    first, *others = operands
    if dtype_of(first) not in ("float16", "float32"):
        raise UnsupportedError(f"a pointwise custom op computes in float32, and its first input is {dtype_of(first)}")
    definition = Definition(
        op.op_type,
        tuple(map(Parameter, op.inputs)),
        source=op.expression,
        constants=_constants(_attributes(op.attributes, attributes)),
        vectorised=bool(op.vectorised),
        cost=_cost(op.expression) if op.vectorised else None,
    )

    def body(*elements: Scalar) -> Scalar:
        floats = [element.cast("float32").val for element in elements]
        return Scalar(create("nn.expression", "float32", 1, floats, definition=to_attribute(definition)), "float32")

    # The host cannot fold OpenCL, so even a constant goes to the device.
    return values.pointwise(body, values.tensor(first), *others)


def _read_kernel(op: KernelOp) -> Definition:
    label, source = op.op_type, op.source
    if isinstance(source, os.PathLike):
        try:
            label, source = Path(source).name, Path(source).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise OptionError(f'cannot read the source of the custom op "{op.op_type}": {error}') from None
    names = [op.kernel] if op.kernel else list(dict.fromkeys(_KERNEL.findall(COMMENT.sub(" ", source))))
    if len(names) != 1:
        raise OptionError(
            f'the source of the custom op "{op.op_type}" has {len(names)} kernels: '
            "give the text of one or a pathlib.Path to it, or name one with kernel="
        )
    return Definition(label, source=source, kernel=names[0])


def _ask(function: Any, what: str, node: CustomNode) -> Any:
    """Returns what one of the user's functions says about a node, unless a fixed answer stands in for it."""
    try:
        with comparing_values():
            return function(node) if callable(function) else function
    except NotGeneral as error:
        raise NotGeneral(f"in the {what} function of its custom op, {error}") from error
    except Exception as error:  # It is the user's code.
        raise ModelError(f"the {what} function of its custom op failed: {error!r}") from error


def _integers(answer: Any, what: str) -> Shape:
    try:
        return tuple(size if is_open(size) else operator.index(size) for size in answer)
    except TypeError:
        raise ModelError(f"its custom op gives {answer!r} as the {what}, which must be whole numbers") from None


def _sizes(sizes: Sizes, what: str, node: CustomNode) -> Shape:
    answer = _ask(sizes, what, node)
    numbers = _integers(answer if isinstance(answer, Iterable) else [answer], what)
    check(
        all(0 < size < 1 << 48 for size in numbers),
        f"its custom op gives {answer!r} as the {what}, which must be positive",
    )
    return numbers


def _with_outputs(op: KernelOp | PythonOp, operands: list[Value], attributes: dict[str, Any], count: int) -> CustomNode:
    node = CustomNode(tuple(each.shape for each in operands), tuple(map(dtype_of, operands)), attributes)
    if op.shape is None:
        check(operands, "has no input, so its custom op needs a shape function")
        return replace(node, outputs=(node.inputs[0],) * count)
    answer = _ask(op.shape, "shape", node)
    is_several = isinstance(answer, Sequence) and answer and all(isinstance(each, Sequence) for each in answer)
    shapes = (_integers(shape, "shape") for shape in (answer if is_several else [answer]))
    return replace(node, outputs=tuple(map(checked_shape, shapes)))


def _output_type(dtype: str | None, node: CustomNode) -> str:
    check(dtype or node.dtypes, "has no input, so its custom op must give the type of each output")
    return values.supported(dtype or node.dtypes[0])


def _kernel(
    op: KernelOp, definition: Definition, target: Target, operands: list[Value], attributes: dict[str, Any]
) -> list[Value]:
    takes, gives = ([as_operand(each) for each in side] for side in (op.inputs, op.outputs))
    _check_count(operands, [each.name for each in takes])
    inputs = []
    for each, value in zip(takes, operands, strict=True):
        dtype = dtype_of(value)
        check(each.dtype in (None, dtype), f"its input {each.name} is {dtype}, but its op declares {each.dtype}")
        inputs.append(Parameter(each.name, dtype, value.shape, tuple(each.layouts)))
    node = _with_outputs(op, operands, _attributes(op.attributes, attributes), len(gives))
    check(len(node.outputs) == len(gives), f"its op gives {len(node.outputs)} shapes for {len(gives)} outputs")
    outputs = [
        Parameter(each.name, _output_type(each.dtype, node), shape, tuple(each.layouts))
        for each, shape in zip(gives, node.outputs, strict=True)
    ]
    definition = replace(definition, inputs=tuple(inputs), outputs=tuple(outputs))
    if any(map(prod, node.outputs)):
        definition = replace(definition, constants=_macros(op, node), scratch=_sizes(op.scratch, "scratch", node))
        definition = replace(definition, **_launch_size(op, node, target))
        check_open_macros(definition)
    return _build(definition, operands)


def _macros(op: KernelOp, node: CustomNode) -> dict[str, Constant]:
    defined = _ask(op.defines or {}, "defines", node)
    valid = isinstance(defined, Mapping) and all(map(is_identifier, defined))
    check(valid and _constants(defined).keys() == defined.keys(), "its op's defines must map C identifiers to numbers")
    return _constants({**node.attributes, **defined})


def _launch_size(op: KernelOp, node: CustomNode, target: Target) -> dict[str, Any]:
    total = _sizes(prod(node.outputs[0]) if op.global_size is None else op.global_size, "global_size", node)
    group = _sizes(() if op.local_size is None else op.local_size, "local_size", node)
    check(1 <= len(total) <= 3, f"its global_size {total} must have 1 to 3 dimensions")
    divides = len(group) == len(total) and all(size % part == 0 for size, part in zip(total, group, strict=True))
    check(not group or divides, f"its global_size {total} is not a multiple of its local_size {group}")
    if is_open(*group):
        raise NotGeneral(f"its local_size {group} is open")
    if prod(group) > target.max_work_group:
        raise UnsupportedError(f"its local_size {group} exceeds the target's {target.max_work_group} work-items")
    return {"global_size": total, "local_size": group}


def _build(definition: Definition, operands: list[Value]) -> list[Value]:
    outputs = definition.outputs
    if not any(prod(each.shape) for each in outputs):
        return [values.full(each.shape, 0, each.dtype) for each in outputs]
    if not all(map(size_of, operands)) or not all(prod(each.shape) for each in outputs):
        raise UnsupportedError("a custom op takes and gives empty tensors only if all of its outputs are empty")
    if len(operands) + len(outputs) + len(definition.scratch) > MAX_OPERANDS:
        raise UnsupportedError(f"a custom op has at most {MAX_OPERANDS} inputs, outputs and scratch buffers")
    first = _create(definition, operands, outputs[0].shape, outputs[0].dtype)
    return [first, *(tensors.result(first, n, each.shape, each.dtype) for n, each in enumerate(outputs) if n)]


def _create(definition: Definition, operands: list[Value], shape: Shape, dtype: str) -> Tensor:
    inputs = [values.tensor(each).value for each in operands]
    attributes = {"definition": to_attribute(definition)}
    op = ir.Operation.create("nn.custom", [tensor_type(shape, dtype)], [], attributes, regions=1)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        for value in inputs:
            ir.Operation.create("nn.operand", operands=[value])
    return Tensor(op.result, shape, dtype)
