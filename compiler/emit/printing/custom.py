"""The OpenCL C around a user's own: a function for each pointwise expression, and macros before a whole kernel.

`#line` makes the driver report errors against the user's lines.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import TypeVar

from texelc.compiler.emit.printing.expressions import Expr, Form, literal, stored_type
from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of
from texelc.compiler.settings.custom_source import in_parameters, with_size_parameters
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.custom import COMMENT, Constant, Definition, Parameter, definition_of
from texelc.dialects.layout import TEXEL, Layout
from texelc.runtime.sizes.dim import Dim

T = TypeVar("T")

_PREFIX = "custom_"
_RESUME = '#line 1 "generated"'


def _own_lines(definition: Definition) -> str:
    """The blank line ends a continuation that the source may leave open."""
    return f'#line 1 "{re.sub(r"[^A-Za-z0-9_.+-]", "_", definition.label)}"\n{definition.source}\n'


def _number(number: float) -> str:
    if isinstance(number, Dim):
        return _size(number)
    if isinstance(number, float):
        return literal(number, "float32")
    return f"({number}{'' if abs(number) < 1 << 31 else 'l'})"


def _stem(definition: Definition) -> str:
    return _PREFIX + hashlib.blake2b(repr(definition).encode(), digest_size=6).hexdigest()


def _call(op: ir.OpView, result: Expr, *operands: Expr) -> str:
    definition = definition_of(op)
    stem = _stem(definition)
    if not definition.vectorised:
        lanes = [f".s{lane:x}" for lane in range(result.lanes)] if result.lanes > 1 else [""]
        calls = (f"{stem}_1({', '.join(f'{operand}{lane}' for operand in operands)})" for lane in lanes)
        return f"({result.type})({', '.join(calls)})"
    if result.lanes > 1:
        return f"{stem}_{result.lanes}({', '.join(map(str, operands))})"
    # A scalar goes through a vector too, so that an expression means the same in every kernel.
    return f"{stem}_2({', '.join(f'(float2)({operand})' for operand in operands)}).s0"


FORMS: dict[str, Form] = {"nn.expression": _call}


def _function(definition: Definition, lanes: int) -> str:
    type_ = Expr("", "float32", lanes).type
    parameters = ", ".join(f"{type_} {each.name}" for each in definition.inputs)
    lines = [f"__attribute__((always_inline)) {type_} {_stem(definition)}_{lanes}({parameters}) {{"]
    lines.append(f"  typedef {type_} T;")
    for name, value in definition.constants.items():
        if isinstance(value, tuple):
            lines.append(f"  const {'float' if isinstance(value[0], float) else 'long'} {name}[] = {_constant(value)};")
        else:
            lines.append(f"  const {'T' if isinstance(value, float) else 'int'} {name} = {_constant(value)};")
    returns = re.search(r"\breturn\b", COMMENT.sub(" ", definition.source))
    return "\n".join([*lines, *([] if returns else ["  return"]), _own_lines(definition), ";}", _RESUME])


def expression_function(op: ir.OpView) -> str:
    """Returns the function that an `nn.expression` calls."""
    definition = definition_of(op)
    return _function(definition, max(2, ops.elements(op.result)) if definition.vectorised else 1)


def _constant(value: Constant) -> str:
    return f"{{{', '.join(map(_number, value))}}}" if isinstance(value, tuple) else _number(value)


def _size(size: object) -> str:
    """The cast makes an open size an error in `#if`, where an unknown name would count as 0."""
    return f"((int)({size.text}))" if isinstance(size, Dim) else str(size)


def _weighted_sum(weights: Sequence[int], start: int = 0) -> str:
    return " + ".join([_size(start), *(f"(i{axis}) * {_size(weight)}" for axis, weight in enumerate(weights))])


def _macros(parameter: Parameter, layout: Layout) -> Iterator[tuple[str, object]]:
    shape = parameter.shape
    coords = ", ".join(f"i{axis}" for axis in range(len(shape)))
    yield from {"TYPE": stored_type(parameter.dtype), "RANK": len(shape), "SIZE": prod(shape)}.items()
    yield from ((f"DIM{axis}", size) for axis, size in enumerate(shape))
    yield "IS_TEXTURE", int(layout.is_texture)
    if layout.is_texture:
        texel = f"({_weighted_sum([stride // TEXEL for stride in layout.distances(shape)])})"
        yield f"TEXEL({coords})", f"((int2)({texel} % {_size(layout.width)}, {texel} / {_size(layout.width)}))"
    else:
        yield from ((f"STRIDE{axis}", stride) for axis, stride in enumerate(layout.distances(shape)))
        yield "OFFSET", layout.offset
        yield f"AT({coords})", f"({_weighted_sum(layout.distances(shape), layout.offset)})"


def layouts_of(function: ir.OpView) -> list[Layout]:
    """Returns the layout of each input and output of the `gpu.func` of a custom op."""
    layouts = [
        mem.layout_of(argument) for argument in body_of(function).arguments if isinstance(argument.type, ir.MemRefType)
    ]
    return in_users_order(definition_of(function), layouts)[: -len(definition_of(function).scratch) or None]


def in_users_order(definition: Definition, arguments: Sequence[T]) -> list[T]:
    """A dispatch takes its scratch buffers before its results. A user's kernel takes them after, and then any sizes."""
    inputs, scratch = len(definition.inputs), len(definition.scratch)
    end = inputs + scratch + len(definition.outputs)
    return [
        *arguments[:inputs],
        *arguments[inputs + scratch : end],
        *arguments[inputs : inputs + scratch],
        *arguments[end:],
    ]


def kernel_source(function: ir.OpView) -> str:
    definition = definition_of(function)
    if definition.function:
        return "// A Python function computes this step.\n"
    lines = []
    for parameter, layout in zip(definition.inputs + definition.outputs, layouts_of(function), strict=True):
        lines += [
            f"#define {parameter.name.upper()}_{name} {_size(value)}" for name, value in _macros(parameter, layout)
        ]
    for name, value in definition.constants.items():
        lines.append(f"#define {name.upper()} {_constant(value)}")
        if isinstance(value, tuple):
            lines.append(f"#define {name.upper()}_SIZE {len(value)}")
    macros = in_parameters("\n".join(lines), definition)
    return "\n".join([macros, _own_lines(replace(definition, source=with_size_parameters(definition)))])
