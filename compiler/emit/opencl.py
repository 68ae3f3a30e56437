"""Prints a `gpu.func` as OpenCL C 1.2, one statement for each op. It decides nothing.

No name from the model reaches the text: variables are numbered.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from texelc.compiler.emit import custom
from texelc.compiler.emit.accesses import LOADS, STATEMENTS, Pointer
from texelc.compiler.emit.expressions import FORMS, Expr, literal
from texelc.compiler.emit.preludes import PRELUDES
from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.launches import FAMILY
from texelc.compiler.ir.module import body_of
from texelc.compiler.kernels.views.arrays import local_offsets
from texelc.dialects import mem, ocl
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.custom import has_definition
from texelc.dialects.types import describe, dtype_of, itemsize, shape_of

_VALUES = FORMS | LOADS | custom.FORMS


@dataclass(frozen=True)
class Stage:
    """A kernel as a function that a chain calls."""

    text: str
    """All that follows its name. It takes its work-group's number, local memory, and then the kernel's arguments."""
    elements: tuple[str, ...]
    """The C type in each buffer. The integers follow the buffers."""
    integers: int
    items: int
    local_memory: int


@dataclass(frozen=True)
class Printed:
    source: str
    local_memory: int
    features: frozenset[str]
    stage: Stage | None = None


def _is_buffer(argument: ir.Value) -> bool:
    return isinstance(argument.type, ir.MemRefType) and not mem.layout_of(argument).is_texture


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[ir.Value, Any] = {}
        self._count = 0

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _variable(self, value: ir.Value) -> Expr:
        shape, dtype = describe(value.type)
        self.names[value] = Expr(self._fresh("v"), dtype, shape[0] if shape else 1)
        return self.names[value]

    def parameter(self, argument: ir.Value, is_aliased: bool) -> str:
        if not isinstance(argument.type, ir.MemRefType):
            return f"int {self._variable(argument)}"
        pointer = self.names[argument] = Pointer(self._fresh("p"), dtype_of(argument), "__global")
        is_written = any(ops.name_of(use.owner) in ("ocl.store", "ocl.write_image") for use in argument.uses)
        if mem.layout_of(argument).is_texture:
            return f"{'__write_only' if is_written else '__read_only'} image2d_t {pointer}"
        return (
            f"__global {'' if is_written else 'const '}{pointer.element}*{'' if is_aliased else ' restrict'} {pointer}"
        )

    def block(self, block: ir.Block, indent: str, results: list[Expr]) -> None:
        """Prints a block whose terminator assigns to `results`."""
        names, lines = self.names, self.lines
        for op in block.operations:
            name = op.operation.name
            operands = [names[value] for value in op.operands]
            if form := _VALUES.get(name):
                result = self._variable(op.result)
                lines.append(f"{indent}const {result.type} {result} = {form(op, result, *operands)};")
            elif name == "arith.constant":
                dtype = dtype_of(op.result)
                names[op.result] = Expr(literal(get(op, "value"), dtype), dtype, 1)
            elif form := STATEMENTS.get(name):
                lines.append(indent + form(op, *operands))
            elif name == "scf.yield":
                self._assign(results, operands, indent)
            elif name == "scf.for":
                self._loop(op, operands, indent)
            elif name == "scf.if":
                self._branch(op, operands[0], indent)
            elif name == "memref.alloca":
                self._array(op.result, indent)
            elif name != "gpu.return":
                raise PassError(op, f"'{name}' has no OpenCL form")

    def _assign(self, variables: list[Expr], values: list[Expr], indent: str) -> None:
        """All at once: a value that is one of the variables is saved first."""
        moves = [(variable, value) for variable, value in zip(variables, values, strict=True) if variable != value]
        saved = {value: self._fresh("t") for _, value in moves if value in variables}
        self.lines += [f"{indent}const {value.type} {name} = {value};" for value, name in saved.items()]
        self.lines += [f"{indent}{variable} = {saved.get(value, value)};" for variable, value in moves]

    def _loop(self, op: ir.OpView, operands: list[Expr], indent: str) -> None:
        start, stop, step, *initial = operands
        counter, *carried = body_of(op).arguments
        results = [self._variable(result) for result in op.results]
        self.names.update(zip(carried, results, strict=True))
        self.lines += [f"{indent}{r.type} {r} = {value};" for r, value in zip(results, initial, strict=True)]
        if unroll := get(op, "ocl.unroll"):
            self.lines.append(f"{indent}#pragma unroll {unroll}")
        i = self._variable(counter)
        self.lines.append(f"{indent}for (int {i} = {start}; {i} < {stop}; {i} += {step}) {{")
        self.block(body_of(op), indent + "  ", results)
        self.lines.append(f"{indent}}}")

    def _branch(self, op: ir.OpView, condition: Expr, indent: str) -> None:
        results = [self._variable(result) for result in op.results]
        self.lines += [f"{indent}{result.type} {result};" for result in results]
        self.lines.append(f"{indent}if ({condition}) {{")
        self.block(body_of(op), indent + "  ", results)
        for otherwise in op.regions[1].blocks:
            self.lines.append(f"{indent}}} else {{")
            self.block(otherwise, indent + "  ", results)
        self.lines.append(f"{indent}}}")

    def _array(self, memory: ir.Value, indent: str) -> None:
        """One in local memory is declared with the function, which decides where it lies."""
        is_local = ocl.is_local(memory)
        self.names[memory] = Pointer(self._fresh("a"), dtype_of(memory), "__local" if is_local else "__private")
        if not is_local:
            self.lines.append(indent + self.declaration(memory))

    def declaration(self, memory: ir.Value) -> str:
        array, (size,) = self.names[memory], shape_of(memory)
        alignment = 16 * (8 if array.dtype.endswith("64") else 4)
        return f"{array.space} {array.element} {array}[{size}] __attribute__((aligned({alignment})));"


def _function(parameters: Sequence[str], prologue: Sequence[str], lines: Sequence[str]) -> str:
    return "\n".join(
        ["(\n    " + ",\n    ".join(parameters) + ") {", *(f"  {line}" for line in prologue), *lines, "}\n"]
    )


def with_helpers(text: str, functions: Sequence[ir.OpView]) -> str:
    """The text of some functions, after all that it calls."""
    preludes = [prelude for key, prelude in PRELUDES.items() if key in text]
    return "\n".join([*preludes, *custom.expression_functions(functions, text), text])


def _stage(function: ir.OpView, printer: _Printer, parameters: list[str], buffers: list[Pointer]) -> Stage:
    offsets, size = local_offsets(body_of(function))
    arrays = ((printer.names[memory], offset) for memory, offset in offsets.items())
    prologue = [f"__local {a.element}* {a} = (__local {a.element}*)(pool + {offset});" for a, offset in arrays]
    text = _function(["int group", "__local char* pool", *parameters], prologue, printer.lines)
    elements = tuple(pointer.element for pointer in buffers)
    return Stage(text, elements, len(parameters) - len(buffers), get(function, "known_block_size")[0], size)


def print_kernel(function: ir.OpView) -> Printed:
    if has_definition(function):
        return Printed(custom.kernel_source(function), 0, frozenset())
    printer, body = _Printer(), body_of(function)
    parameters = [printer.parameter(argument, "ocl.aliased" in function.attributes) for argument in body.arguments]
    printer.block(body, "  ", [])
    buffers = [printer.names[argument] for argument in body.arguments if _is_buffer(argument)]
    shifted = buffers if "ocl.offsets" in function.attributes else []
    arrays, _ = local_offsets(body)
    prologue = [*(f"{p} += {p}_offset / {itemsize(p.dtype)};" for p in shifted), *map(printer.declaration, arrays)]
    attributes = f"__attribute__((reqd_work_group_size{get(function, 'known_block_size')}))"
    if (lanes := get(function, "ocl.vector", 1)) > 1:
        attributes += f" __attribute__((vec_type_hint(float{lanes})))"
    text = f"__kernel {attributes}\nvoid {get(function, 'sym_name')}"
    text += _function([*parameters, *(f"ulong {p}_offset" for p in shifted)], prologue, printer.lines)
    return Printed(
        with_helpers(text, [function]),
        sum(map(mem.size_of, arrays)),
        frozenset(feature for key, feature in (("double", "fp64"), ("ptx_", "ptx_mma")) if key in text),
        _stage(function, printer, parameters, buffers) if FAMILY in function.attributes else None,
    )
