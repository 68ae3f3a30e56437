"""The OpenCL C of memory: its declarations, and the ops of `ocl` that load and store."""

from dataclasses import dataclass

from texelc.compiler.emit.expressions import Expr, Form
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir


@dataclass(frozen=True)
class Pointer:
    text: str
    dtype: str
    space: str

    def __str__(self) -> str:
        return self.text

    @property
    def element(self) -> str:
        """The C type of an element in memory."""
        return {"bool": "uchar", "float16": "half"}.get(self.dtype) or Expr("", self.dtype, 1).type


def _load(op: ir.OpView, result: Expr, memory: Pointer, offset: Expr) -> str:
    lanes, aligned = result.suffix, get(op, "aligned") and result.lanes > 1
    if memory.dtype == "float16":
        return f"vload{'a' if aligned else ''}_half{lanes}(0, {memory} + {offset})"
    if aligned:
        value = f"*({memory.space} const {memory.element}{lanes}*)({memory} + {offset})"
    else:
        value = f"vload{lanes}(0, {memory} + {offset})" if lanes else f"{memory}[{offset}]"
    return result.convert(f"{value} != (uchar{lanes})0") if result.dtype == "bool" else value


def _store(op: ir.OpView, value: Expr, memory: Pointer, offset: Expr) -> str:
    lanes, aligned = value.suffix, get(op, "aligned") and value.lanes > 1
    if memory.dtype == "float16":
        return f"vstore{'a' if aligned else ''}_half{lanes}_rte({value}, 0, {memory} + {offset});"
    text = value.convert(value.unsigned, f"uchar{lanes}") if value.dtype == "bool" else value.text
    if aligned:
        return f"*({memory.space} {memory.element}{lanes}*)({memory} + {offset}) = {text};"
    return f"vstore{lanes}({text}, 0, {memory} + {offset});" if lanes else f"{memory}[{offset}] = {text};"


LOADS: dict[str, Form] = {
    "ocl.load": _load,
    "ocl.read_image": lambda op, result, image, x, y: f"read_imagef({image}, nearest, (int2)({x}, {y}))",
}

STATEMENTS: dict[str, Form] = {
    "gpu.barrier": lambda op: "barrier(CLK_LOCAL_MEM_FENCE);",
    "ocl.prefetch": lambda op, memory, offset: f"PREFETCH({memory} + {offset});",
    "ocl.store": _store,
    "ocl.write_image": lambda op, value, image, x, y: f"write_imagef({image}, (int2)({x}, {y}), {value});",
}


def _round_to_half(lanes: str) -> str:
    body = f"ushort{lanes} h; vstore_half{lanes}_rte(x, 0, (half*)&h); return vload_half{lanes}(0, (const half*)&h);"
    return f"float{lanes} round_to_half{lanes}(float{lanes} x) {{ {body} }}"


PRELUDES = {
    "double": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
    "nearest": "__constant sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;",
    "PREFETCH": (
        "#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__) || defined(__INTEL_LLVM_COMPILER))\n"
        "#define PREFETCH(p) __builtin_prefetch((const void*)(size_t)(p), 0, 2)\n"
        "#else\n#define PREFETCH(p) prefetch(p, 1)\n#endif"
    ),
    **{f"round_to_half{lanes}(": _round_to_half(lanes) for lanes in ("", "2", "4", "8", "16")},
}
"""What goes before a kernel whose text contains the key."""
