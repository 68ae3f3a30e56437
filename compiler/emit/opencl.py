"""Prints a `gpu.func` as OpenCL C 1.2, one statement for each op. It decides nothing.

No name from the model reaches the text: variables are numbered.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from texelc.compiler.emit.printing import custom, exact, producers, warpgroups
from texelc.compiler.emit.printing.accesses import LOADS, POINTERS, STATEMENTS, Pointer
from texelc.compiler.emit.printing.expressions import FORMS, Expr, literal
from texelc.compiler.emit.printing.preludes import DOUBLES, NATIVE_HALF, NEEDS, Prelude, real_type
from texelc.compiler.ir import launches, ops
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.launches import ANY_GROUP
from texelc.compiler.ir.module import body_of
from texelc.compiler.kernels.views.arrays import local_offsets
from texelc.dialects import mem, ocl
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.custom import has_definition
from texelc.dialects.types import describe, dtype_of, itemsize

_VALUES = FORMS | LOADS | custom.FORMS | producers.FORMS
_STATEMENTS = STATEMENTS | warpgroups.STATEMENTS | producers.STATEMENTS


ANY_WORK_GROUP = "ANY_WORK_GROUP"
"""With this macro, a kernel that is marked `ocl.any_group` runs in work-groups of any size."""
_GROUPS = f"""\
#ifdef {ANY_WORK_GROUP}
#define WORK_GROUP
#define GROUP_ID (get_global_id(0) / {{items}})
#define LOCAL_ID (get_global_id(0) % {{items}})
#else
#define WORK_GROUP __attribute__((reqd_work_group_size({{items}}, 1, 1)))
#define GROUP_ID get_group_id(0)
#define LOCAL_ID get_local_id(0)
#endif"""
_IDS = {"gpu.block_id": lambda *_: "(int)GROUP_ID", "gpu.thread_id": lambda *_: "(int)LOCAL_ID"}


@dataclass(frozen=True)
class Printed:
    source: str
    local_memory: int
    features: frozenset[str]
    options: str = ""
    """It must be built with these, beside the standard ones."""


class _Printer:
    def __init__(self, hides_counts: bool) -> None:
        self._hides_counts = hides_counts
        """Mesa unrolls a short loop whatever its pragma says, and then spills, unless a zero hides the count."""
        self.values = _VALUES
        self.lines: list[str] = []
        self.names: dict[ir.Value, Any] = {}
        self.preludes: dict[Prelude | None, None] = {}
        self._count = 0

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _variable(self, value: ir.Value) -> Expr:
        shape, dtype = describe(value.type)
        if dtype == "float64":
            self.preludes[DOUBLES] = None
        if dtype == "float16":
            self.preludes[real_type(ops.elements(value))] = None
        self.names[value] = Expr(self._fresh("v"), dtype, shape[0] if shape else 1)
        return self.names[value]

    def _pointer(self, memory: ir.Value, prefix: str) -> Pointer:
        space = "__local" if ocl.is_local(memory) else "__private" if ocl.is_private(memory) else "__global"
        if dtype_of(memory) == "float64":
            self.preludes[DOUBLES] = None
        self.names[memory] = Pointer(self._fresh(prefix), dtype_of(memory), space)
        return self.names[memory]

    def _parameter(self, argument: ir.Value, is_aliased: bool) -> str:
        if not isinstance(argument.type, ir.MemRefType):
            return f"int {self._variable(argument)}"
        pointer = self._pointer(argument, "p")
        is_written = launches.is_written(argument)
        if mem.layout_of(argument).is_texture:
            return f"{'__write_only' if is_written else '__read_only'} image2d_t {pointer}"
        if ocl.is_local(argument):
            return f"__local {pointer.element}* {pointer}"
        if ocl.is_private(argument):  # C passes an array by value only inside a struct
            self.preludes[Prelude(f"typedef struct {{ {pointer.element} at[{ops.elements(argument)}]; }} Table;")] = (
                None
            )
            self.names[argument] = replace(pointer, text=f"{pointer}.at")
            return f"Table {pointer}"
        return (
            f"__global {'' if is_written else 'const '}{pointer.element}*{'' if is_aliased else ' restrict'} {pointer}"
        )

    def function(self, function: ir.OpView) -> str:
        """Returns the name, the parameters and the body of a function."""
        body, self.lines = body_of(function), []
        parameters = [self._parameter(argument, "ocl.aliased" in function.attributes) for argument in body.arguments]
        for argument in body.arguments if "ocl.offsets" in function.attributes else ():
            if mem.is_buffer(argument):
                pointer = self.names[argument]
                parameters.append(f"ulong {pointer}_offset")
                self.lines.append(f"  {pointer} += {pointer}_offset / {itemsize(pointer.dtype)};")
        self.block(body, "  ", [])
        heading = f"{get(function, 'sym_name')}(\n    " + ",\n    ".join(parameters) + ") {"
        return "\n".join([heading, *self.lines, "}\n"])

    def block(self, block: ir.Block, indent: str, results: list[Expr]) -> None:
        """Prints a block whose terminator assigns to `results`."""
        names, lines = self.names, self.lines
        for op in block.operations:
            name = op.operation.name
            operands = [names[value] for value in op.operands]
            if need := NEEDS.get(name):
                self.preludes[need(op) if callable(need) else need] = None
            if is_exact := ocl.EXACT in op.attributes:
                self.preludes[Prelude(exact.helper(op))] = None
            if form := exact.form if is_exact else self.values.get(name):
                result = self._variable(op.result)
                lines.append(f"{indent}const {result.type} {result} = {form(op, result, *operands)};")
            elif name == "arith.constant":
                if (dtype := dtype_of(op.result)) == "float16":
                    self.preludes[real_type(1)] = None
                names[op.result] = Expr(literal(get(op, "value"), dtype), dtype, 1)
            elif form := _STATEMENTS.get(name):
                lines.append(indent + form(op, *operands))
            elif form := POINTERS.get(name):
                pointer = self._pointer(op.result, "a")
                type_ = f"{pointer.space} {pointer.element}*"
                lines.append(f"{indent}{type_} {pointer} = ({type_})({form(op, *operands)});")
            elif name == "scf.index_switch":
                self._switch(op, operands[0], indent)
            elif name == "scf.yield":
                self._assign(results, operands, indent)
            elif name == "scf.for":
                self._loop(op, operands, indent)
            elif name == "scf.if":
                self._branch(op, operands[0], indent)
            elif name == "memref.alloca":
                self._array(op.result, indent)
            elif name not in ("gpu.return", "func.return"):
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
        hidden = " + (int)get_group_id(1)" if unroll == 1 and self._hides_counts else ""
        self.lines.append(f"{indent}for (int {i} = {start}; {i} < {stop}{hidden}; {i} += {step}) {{")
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

    def _switch(self, op: ir.OpView, number: Expr, indent: str) -> None:
        """The default case is empty."""
        self.lines.append(f"{indent}switch ({number}) {{")
        for case, region in zip(get(op, "cases"), list(op.regions)[1:], strict=True):
            self.lines.append(f"{indent}case {case}: {{")
            self.block(region.blocks[0], indent + "  ", [])
            self.lines.append(f"{indent}}} break;")
        self.lines.append(f"{indent}}}")

    def _array(self, memory: ir.Value, indent: str) -> None:
        array = self._pointer(memory, "a")
        if ocl.is_large(memory):
            size = mem.size_of(memory) + ocl.LARGE_ALIGNMENT
            self.lines.append(f"{indent}ptx_large_array({array.element}, {array}, {size});")
            return
        alignment = 16 * (8 if array.dtype.endswith("64") else 4)
        declaration = f"{array.space} {array.element} {array}[{ops.elements(memory)}]"
        self.lines.append(f"{indent}{declaration} __attribute__((aligned({alignment})));")


def _attributes(function: ir.OpView) -> Iterator[str]:
    if ANY_GROUP in function.attributes:
        yield " WORK_GROUP"
    elif size := get(function, "known_block_size"):
        yield f" __attribute__((reqd_work_group_size{size}))"
    if (lanes := get(function, "ocl.vector", 1)) > 1:
        yield f" __attribute__((vec_type_hint(float{lanes})))"


def print_kernel(function: ir.OpView) -> Printed:
    """Prints a kernel, after the helpers that it needs and the other functions of its `gpu.module`."""
    if has_definition(function):
        return Printed(custom.kernel_source(function), 0, frozenset())
    printer = _Printer("ocl.hidden_counts" in function.attributes)
    if "ocl.half" in function.attributes:
        printer.preludes[NATIVE_HALF] = None
    if ANY_GROUP in function.attributes:
        printer.values = _VALUES | _IDS
        printer.preludes[Prelude(_GROUPS.format(items=get(function, "known_block_size", (1,))[0]))] = None
    callees = list(body_of(function.operation.parent).operations)[:-1]
    texts = [f"__attribute__((always_inline)) void {printer.function(callee)}" for callee in callees]
    body = printer.function(function)
    preludes = sorted(filter(None, printer.preludes), key=lambda prelude: prelude != DOUBLES)
    required = dict.fromkeys(f" __attribute__(({each.attribute}))" for each in preludes if each.attribute)
    texts.append(f"__kernel{''.join([*_attributes(function), *required])}\nvoid {body}")
    return Printed(
        "\n".join([*(prelude.source for prelude in preludes), *texts]),
        sum(mem.size_of(array) for array in local_offsets(body_of(function))[0] if not ocl.is_large(array)),
        frozenset(prelude.feature for prelude in preludes if prelude.feature),
        " ".join(dict.fromkeys(prelude.options for prelude in preludes if prelude.options)),
    )
