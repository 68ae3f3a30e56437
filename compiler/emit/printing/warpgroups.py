"""The OpenCL C of the ops that need the feature "ptx_wgmma".

NVIDIA's OpenCL compiler refuses these instructions, so each is written behind `DEFERRED`, which makes it a comment.
runtime/build/deferred_ptx.py brings them back.
"""

from collections.abc import Callable

from texelc.compiler.emit.printing.expressions import Expr, Form
from texelc.compiler.ir import ops
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.ocl import LARGE_ALIGNMENT
from texelc.dialects.types import dtype_of
from texelc.runtime.format.plan import DEFERRED

COMMON = f"""\
#define PTX_DEFERRED(text) asm volatile("{DEFERRED}" text ::: "memory")
#define ptx_publish_tiles() PTX_DEFERRED("fence.proxy.async.shared::cta;")
#define ptx_commit_products() PTX_DEFERRED("wgmma.commit_group.sync.aligned;")
#define ptx_await_products(pending) PTX_DEFERRED("wgmma.wait_group.sync.aligned " #pending ";")
#define ptx_offer_fragment(a) asm volatile("" :: "r"((a).x), "r"((a).y), "r"((a).z), "r"((a).w) : "memory")
#define ptx_large_array(type, name, bytes) \\
  uint name##_start; \\
  asm volatile("{DEFERRED}{{ .shared .align 128 .b8 " #name "[" #bytes "]; mov.u32 %0, " #name "; }}" \\
               : "=r"(name##_start)); \\
  __local type* name = (__local type*)(size_t)((name##_start + {LARGE_ALIGNMENT - 1}) & ~{LARGE_ALIGNMENT - 1}u)
ulong ptx_tile(__local const void* memory, uint offset, uint row, uint pitch, uint panel) {{
  const uint swizzle = row == 128 ? 1 : row == 64 ? 2 : 3;
  const uint start = ((uint)(size_t)memory >> 4 & 0x3fff) + (panel ? panel / 16 : 1) * 0x10000;
  return upsample(row * pitch / 16 | swizzle << 30, start + offset);
}}"""


def _count(op: ir.OpView) -> int:
    return ops.elements(op.operands[0])


def _in_bytes(op: ir.OpView) -> bool:
    return dtype_of(op.operands[0]) == "int32"


def _totals(op: ir.OpView) -> str:
    return ", ".join(f'"+{"r" if _in_bytes(op) else "f"}"(t[{at}])' for at in range(_count(op)))


def _suffix(op: ir.OpView) -> str:
    return f"{'bytes_' * _in_bytes(op)}{2 * _count(op)}"


def _product_name(op: ir.OpView) -> str:
    lhs, rhs = "tile" if get(op, "lhs_row") else "fragment", "terms" if get(op, "panel") else "columns"
    return f"ptx_{'add' if get(op, 'adds') else 'set'}_{lhs}_by_{rhs}_{_suffix(op)}"


def _product(op: ir.OpView) -> str:
    count, in_tile = _count(op), bool(get(op, "lhs_row"))
    inputs = ['"l"(a)'] if in_tile else [f'"r"((a).{lane})' for lane in "xyzw"]
    places = [f"%{number}" for number in range(count + len(inputs) + 1)]
    lhs = places[count] if in_tile else f"{{{', '.join(places[count:-1])}}}"
    flags = f"{get(op, 'adds')}, 1, 1, {'0, ' * in_tile}{int(get(op, 'panel') > 0)}"
    types, flags = ("k32.s32.u8.s8", get(op, "adds")) if _in_bytes(op) else ("k16.f32.f16.f16", flags)
    return (
        f"#define {_product_name(op)}(t, a, b) \\\n"
        f'  asm volatile("{DEFERRED}wgmma.mma_async.sync.aligned.m64n{2 * count}{types} " \\\n'
        f'    "{{{", ".join(places[:count])}}}, {lhs}, {places[-1]}, {flags};" \\\n'
        f'    : {_totals(op)} : {", ".join(inputs)}, "l"(b) : "memory")'
    )


def _fence(name: str, parameters: str, instruction: str) -> Callable[[ir.OpView], str]:
    """Naming the totals keeps the driver's compiler from moving their other uses across the instruction."""
    return lambda op: (
        f"#define {name}_{_suffix(op)}({parameters}) \\\n"
        f'  asm volatile("{DEFERRED}{instruction}" : {_totals(op)} :: "memory")'
    )


def _multiply(op: ir.OpView, totals: Expr, memory: Expr, lhs: Expr, rhs: Expr) -> str:
    row = get(op, "lhs_row")
    first = f"ptx_tile({memory}, {lhs}, {row}, {get(op, 'lhs_pitch')}, 0)" if row else lhs
    second = f"ptx_tile({memory}, {rhs}, {get(op, 'rhs_row')}, 8, {get(op, 'panel')})"
    return f"{_product_name(op)}({totals}, {first}, {second});"


MACROS: dict[str, Callable[[ir.OpView], str]] = {
    "ocl.begin_products": _fence("ptx_begin_products", "t", "wgmma.fence.sync.aligned;"),
    "ocl.finish_products": _fence("ptx_finish_products", "t, pending", 'wgmma.wait_group.sync.aligned " #pending ";'),
    "ocl.multiply_tiles": _product,
}
"""These ops have a macro for each number of totals. All ops here also need `COMMON`, which a large array brings."""

STATEMENTS: dict[str, Form] = {
    "ocl.await_products": lambda op: f"ptx_await_products({get(op, 'pending')});",
    "ocl.begin_products": lambda op, totals: f"ptx_begin_products_{_suffix(op)}({totals});",
    "ocl.commit_products": lambda op: "ptx_commit_products();",
    "ocl.finish_products": lambda op, totals: f"ptx_finish_products_{_suffix(op)}({totals}, {get(op, 'pending')});",
    "ocl.multiply_tiles": _multiply,
    "ocl.offer_fragment": lambda op, words: f"ptx_offer_fragment({words});",
    "ocl.publish_tiles": lambda op: "ptx_publish_tiles();",
}
