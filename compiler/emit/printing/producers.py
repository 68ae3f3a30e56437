"""The OpenCL C of the ops by which a producer feeds its consumers. They need the feature "ptx_wgmma".

The copy engine wants a *tensor map*, which CUDA's driver makes for each tensor and OpenCL's cannot. So ours are
constants, of four axes that span all memory: the bytes of a row, the rows, and the two halves of an address. The first
two are only as long as the box, so a copy that starts further along them ends in zeros. With no element inside,
the engine would touch address 0, so such a copy reads one vector of zeros from the end of the map.
"""

from texelc.compiler.emit.printing.expressions import Expr, Form
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.runtime.format.plan import DEFERRED

COMMON = f"""\
#define PTX_LOCAL(pointer) "r"((uint)(size_t)(pointer))
#define PTX_ONCE_A_WARP(text) "{DEFERRED}{{ .reg .pred p; elect.sync _|p, 0xffffffff; @p " text "; }}"
#define ptx_set_registers(way, count) asm volatile("{DEFERRED}setmaxnreg." #way ".sync.aligned.u32 " #count ";")
#define ptx_init_signal(signal, arrivals) \\
  asm volatile("mbarrier.init.shared.b64 [%0], " #arrivals ";" :: PTX_LOCAL(signal) : "memory")
#define ptx_arrive(signal, count) \\
  asm volatile("bar.warp.sync 0xffffffff;" PTX_ONCE_A_WARP("mbarrier.arrive.shared.b64 _, [%0], " #count) \\
               :: PTX_LOCAL(signal) : "memory")
#define ptx_arrive_after_copies(signal) \\
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: PTX_LOCAL(signal) : "memory")
#define ptx_expect_bytes(signal, bytes) \\
  asm volatile(PTX_ONCE_A_WARP("mbarrier.expect_tx.shared.b64 [%0], " #bytes) :: PTX_LOCAL(signal) : "memory")
#define ptx_await_signal(signal, parity) \\
  asm volatile("{DEFERRED}{{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }}" \\
               :: PTX_LOCAL(signal), "r"(parity) : "memory")
#define ptx_describe_box(words) ({{ \\
  ulong map; \\
  asm("{DEFERRED}{{ .global .align 128 .b32 map[32] = {{" words "}}; cvta.global.u64 %0, map; }}" : "=l"(map)); \\
  map; }})
int ptx_uniform(int x) {{
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(x));
  return x;
}}
void ptx_copy_box(__local void* to, __global const void* from, ulong map, long stride, int all_rows, int all_vectors,
                  int rows, int vectors, __local void* signal) {{
  const bool is_empty = rows == 0 || vectors == 0;
  const int missing_rows = all_rows - (is_empty ? 1 : rows);
  const int missing_bytes = 16 * (all_vectors - (is_empty ? 1 : vectors));
  const ulong start = (is_empty ? map + 112 : (ulong)from) - missing_rows * stride - missing_bytes;
  asm volatile(PTX_ONCE_A_WARP("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                               "[%0], [%1, {{%2, %3, %4, %5}}], [%6]")
               :: PTX_LOCAL(to), "l"(map), "r"(missing_bytes), "r"(missing_rows), "r"((uint)start >> 4),
                  "r"((uint)(start >> 32)), PTX_LOCAL(signal) : "memory");
}}"""

_AXES = 4
_SWIZZLES = {32: 1, 64: 2, 128: 3}


def tensor_map(rows: int, row: int, stride: int) -> list[int]:
    """Returns the first words of a map of bytes from address 0, with each field where `tensormap.replace` puts it."""
    address, kind = [0, 0], (_AXES - 1) << 4 | _SWIZZLES[row] << 13
    strides = [each // 16 for each in (stride, 16, 1 << 32, 0, 0)]
    lengths = [each - 1 for each in (row, rows, 1 << 28, 1 << 28, 1)]
    return [*address, kind, *strides, *lengths, (row - 1) << 24, rows - 1]


def _shape(op: ir.OpView) -> list[int]:
    return [get(op, name) for name in ("rows", "row", "stride")]


def _copy(op: ir.OpView, *operands: Expr) -> str:
    to, at, source, start, shape, rows, vectors, signals, number = operands
    all_rows, row, stride = _shape(op.shape.owner)
    sizes = f"{stride}, {all_rows}, {row // 16}, {rows}, {vectors}"
    return f"ptx_copy_box({to} + {at}, {source} + {start}, {shape}, {sizes}, {signals} + {number});"


def _at_signal(name: str, attribute: str = "") -> Form:
    def form(op: ir.OpView, signals: Expr, number: Expr, *others: Expr) -> str:
        arguments = [f"{signals} + {number}", *others, *([get(op, attribute)] if attribute else [])]
        return f"ptx_{name}({', '.join(map(str, arguments))});"

    return form


FORMS: dict[str, Form] = {
    "ocl.describe_box": lambda op, result: f'ptx_describe_box("{", ".join(map(str, tensor_map(*_shape(op))))}")',
    "ocl.uniform": lambda op, result, number: f"ptx_uniform({number})",
}

STATEMENTS: dict[str, Form] = {
    "ocl.arrive": _at_signal("arrive", "count"),
    "ocl.arrive_after_copies": _at_signal("arrive_after_copies"),
    "ocl.await_signal": _at_signal("await_signal"),
    "ocl.copy_box": _copy,
    "ocl.expect_bytes": _at_signal("expect_bytes", "bytes"),
    "ocl.init_signal": _at_signal("init_signal", "arrivals"),
    "ocl.set_registers": lambda op: f"ptx_set_registers({'inc' if get(op, 'grows') else 'dec'}, {get(op, 'count')});",
}
