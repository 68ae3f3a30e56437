"""The OpenCL C of memory: its declarations, and the ops of `ocl` that load and store."""

from dataclasses import dataclass

from texelc.compiler.emit.printing.expressions import Expr, Form, stored_type
from texelc.dialects import ocl
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of


@dataclass(frozen=True)
class Pointer:
    text: str
    dtype: str
    space: str

    def __str__(self) -> str:
        return self.text

    @property
    def element(self) -> str:
        """The C type of an element in memory. Integers are unsigned, as in variables."""
        if self.dtype == "int4":
            return "uchar"
        return stored_type(f"u{self.dtype}" if self.dtype.startswith("int") else self.dtype)


def moves_bytes_as_words(op: ir.OpView, lanes: int) -> bool:
    """NVIDIA's compiler splits a vector of eight bytes into two accesses, each of which leaves gaps."""
    is_global = not ocl.is_local(op.memory) and not ocl.is_private(op.memory)
    is_plain = isinstance(op, ocl.LoadOp | ocl.StoreOp) and dtype_of(op.memory) == "int8"
    return lanes == 8 and is_plain and is_global and bool(get(op, "aligned"))


def _load(op: ir.OpView, result: Expr, memory: Pointer, offset: Expr) -> str:
    lanes, aligned = result.suffix, get(op, "aligned") and result.lanes > 1
    if result.dtype == "float16":
        wide = f"round_to_half{lanes}(vload_half{lanes}(0, {memory} + {offset}))"
        return f"load_reals{lanes}({memory} + {offset})" if aligned else wide
    if memory.dtype == "float16":
        return f"load_halves{lanes}({memory} + {offset})" if aligned else f"vload_half{lanes}(0, {memory} + {offset})"
    if moves_bytes_as_words(op, result.lanes):
        value = f"load_bytes{lanes}({memory} + {offset})"
    elif aligned:
        value = f"*({memory.space} const {memory.element}{lanes}*)({memory} + {offset})"
    else:
        value = f"vload{lanes}(0, {memory} + {offset})" if lanes else f"{memory}[{offset}]"
    return result.convert(f"{value} != (uchar{lanes})0") if result.dtype == "bool" else value


def _load_words(op: ir.OpView, result: Expr, memory: Pointer, offset: Expr) -> str:
    return _load(op, result, Pointer(f"(({memory.space} const uint*){memory})", "int32", memory.space), offset)


def _load_block(op: ir.OpView, result: Expr, memory: Pointer, offset: Expr) -> str:
    suffix, element = ("_us8", "ushort") if result.dtype == "int16" else ("8", "uint")
    return f"intel_sub_group_block_read{suffix}((__local const {element}*)({memory} + {offset}))"


def _store(op: ir.OpView, value: Expr, memory: Pointer, offset: Expr) -> str:
    lanes, aligned = value.suffix, get(op, "aligned") and value.lanes > 1
    if memory.dtype == "float16":
        address = f"{memory} + {offset}"
        return (
            f"store_halves{lanes}({value}, {address});"
            if aligned
            else f"vstore_half{lanes}_rte({value}, 0, {address});"
        )
    text = value.convert(value.unsigned, f"uchar{lanes}") if value.dtype == "bool" else value.text
    if moves_bytes_as_words(op, value.lanes):
        return f"store_bytes{lanes}({text}, {memory} + {offset});"
    if aligned:
        return f"*({memory.space} {memory.element}{lanes}*)({memory} + {offset}) = {text};"
    return f"vstore{lanes}({text}, 0, {memory} + {offset});" if lanes else f"{memory}[{offset}] = {text};"


def _read_image(op: ir.OpView, result: Expr, image: Pointer, x: Expr, y: Expr) -> str:
    function = "read_image_reals" if result.dtype == "float16" else "read_imagef"
    return f"{function}({image}, {'bordered' if 'ocl.bordered' in op.attributes else 'nearest'}, (int2)({x}, {y}))"


LOADS: dict[str, Form] = {
    "ocl.address": lambda op, result, memory: f"(ulong){memory}",
    "ocl.load": _load,
    "ocl.load_block": _load_block,
    "ocl.load_words": _load_words,
    "ocl.read_words": lambda op, result, image, x, y: f"read_imageui({image}, nearest, (int2)({x}, {y}))",
    "ocl.exchange": lambda op, result, value: f"exchange({value}, {get(op, 'mask')})",
    "ocl.load_matrices": lambda op, result, memory, offset: (
        f"ptx_load_{'transposed' if get(op, 'transpose') else 'matrices'}({memory} + {offset})"
    ),
    "ocl.pack_halves": lambda op, result, values: f"pack_halves{values.lanes}({values})",
    "ocl.unpack_halves": lambda op, result, words: f"unpack_halves{2 * words.lanes}({words})",
    "ocl.mma": lambda op, result, lhs, rhs, addend: (
        f"matrix_mad{'_bytes' * (result.dtype == 'int32')}({lhs}, {rhs}, {addend})"
    ),
    "ocl.dot": lambda op, result, lhs, rhs, addend: f"dot_bytes{result.suffix}({lhs}, {rhs}, {addend})",
    "ocl.dot_pairs": lambda op, result, lhs, rhs, addend: f"dot_pairs({lhs}, {rhs}, {addend})",
    "ocl.add_halves": lambda op, result, words: f"add_halves({words})",
    "ocl.quick_exp2": lambda op, result, value: f"ptx_exp2({value})",
    "ocl.quick_maximum": lambda op, result, lhs, rhs: f"ptx_maximum({lhs}, {rhs})",
    "ocl.quick_minimum": lambda op, result, lhs, rhs: f"ptx_minimum({lhs}, {rhs})",
    "ocl.quick_reciprocal": lambda op, result, value: f"ptx_reciprocal({value})",
    "ocl.quick_tanh": lambda op, result, value: f"ptx_tanh({value})",
    "ocl.read_image": _read_image,
    "ocl.take_ticket": lambda op, result, counter: f"ptx_ticket({counter})",
}

STATEMENTS: dict[str, Form] = {
    "gpu.barrier": lambda op: "barrier(CLK_LOCAL_MEM_FENCE);",
    "ocl.await_copies": lambda op: f"ptx_await_copies({get(op, 'pending')});",
    "ocl.commit_copies": lambda op: "ptx_commit_copies();",
    "ocl.copy_async": lambda op, to, at, source, start, valid, wanted: (
        f"ptx_copy{get(op, 'bytes')}({to} + {at}, {source} + {start}, {valid}, {wanted});"
    ),
    "ocl.enter_stage": lambda op, items: f"ptx_enter({items});",
    "ocl.await_stage": lambda op, counter, start: f"ptx_await_stage({counter}, {start});",
    "ocl.leave_stage": lambda op, counter: f"ptx_leave({counter});",
    "func.call": lambda op, *arguments: f"{get(op, 'callee')}({', '.join(map(str, arguments))});",
    "ocl.exit_unless": lambda op, condition: f"if (!{condition}) return;",
    "ocl.prefetch": lambda op, memory, offset: f"PREFETCH({memory} + {offset});",
    "ocl.store": _store,
    "ocl.write_image": lambda op, value, image, x, y: f"write_imagef({image}, (int2)({x}, {y}), {value});",
}


POINTERS: dict[str, Form] = {
    "ocl.awaited": lambda op, memory: f"{memory} + ptx_zero()",
    "ocl.memory_at": lambda op, address: address.text,
    "ocl.view": lambda op, pool: f"(__local char*){pool} + {get(op, 'offset')}",
}
"""The ops that give memory. Each form is an address, which the printer casts."""
