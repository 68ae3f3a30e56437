"""The C helpers that printed kernels call, and which op needs which of them."""

from collections.abc import Callable
from dataclasses import dataclass

from texelc.compiler.emit.printing import accesses, custom, dots, halves, matrix_units, producers, warpgroups
from texelc.compiler.ir import ops
from texelc.dialects import ocl
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of
from texelc.runtime.format.target import AVX2_SOURCE

_PREFETCH = """\
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__) || defined(__INTEL_LLVM_COMPILER))
#define PREFETCH(p) __builtin_prefetch((const void*)(size_t)(p), 0, 2)
#else
#define PREFETCH(p) prefetch(p, 1)
#endif"""

_BYTES = """\
uchar8 load_bytes8(__global const uchar* p) {
  const ulong b = *(__global const ulong*)p;
  return (uchar8)(as_uchar4((uint)b), as_uchar4((uint)(b >> 32)));
}
void store_bytes8(uchar8 x, __global uchar* p) { *(__global ulong*)p = upsample(as_uint(x.hi), as_uint(x.lo)); }"""

_COPY = """\
#define COPY(bytes, cache) \\
  void ptx_copy##bytes(__local void* to, __global const void* from, uint valid, uint wanted) { \\
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0;" \\
                 "  @p cp.async." cache ".shared.global [%0], [%1], " #bytes ", %2; }" \\
                 :: "r"((uint)(size_t)to), "l"(from), "r"(valid ? bytes : 0), "r"(wanted) : "memory"); \\
  }
COPY(4, "ca") COPY(8, "ca") COPY(16, "cg")
#define ptx_commit_copies() asm volatile("cp.async.commit_group;" ::: "memory")
#define ptx_await_copies(pending) asm volatile("cp.async.wait_group " #pending ";" ::: "memory")"""

_MATRICES = """\
#define LOAD_MATRICES(name, modifier) \\
  uint4 name(__local const void* row) { \\
    uint x, y, z, w; \\
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \\
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"((uint)(size_t)row) : "memory"); \\
    return (uint4)(x, y, z, w); \\
  }
LOAD_MATRICES(ptx_load_matrices, "")
LOAD_MATRICES(ptx_load_transposed, ".trans")"""

_QUICK = """\
float ptx_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
float ptx_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
float ptx_maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
float ptx_minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
float ptx_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}"""

# A work-item that returns no longer counts at barriers. Relaxed loads poll, since one that acquires empties the cache.
# The tickets lie in another cache line than the count that is polled.
_CHAIN = """\
void ptx_await_groups(__global uint* done, uint wanted) {
  for (uint count;;) {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(done) : "memory");
    if (count >= wanted) break;
    asm volatile("nanosleep.u32 %0;" :: "r"(min(2 * (wanted - count), 1500u)));
  }
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(wanted) : "l"(done) : "memory");
}
int ptx_ticket(__global uint* done) {
  uint ticket;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1+256], %2;"
               : "=r"(ticket) : "l"(done), "r"((uint)get_num_groups(0) - 1));
  return ticket;
}
int ptx_zero(void) {
  int zero;
  asm volatile("mov.u32 %0, 0;" : "=r"(zero) :: "memory");
  return zero;
}
#define ptx_enter(items) \\
  if (get_local_id(0) >= items) return; \\
  barrier(CLK_LOCAL_MEM_FENCE)
#define ptx_await_stage(done, start) \\
  if (get_local_id(0) == 0 && start) ptx_await_groups(done, start); \\
  barrier(CLK_GLOBAL_MEM_FENCE)
#define ptx_leave(done) \\
  barrier(CLK_GLOBAL_MEM_FENCE); \\
  if (get_local_id(0) == 0) \\
    asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" \\
                 :: "l"(done), "r"((uint)get_num_groups(0) - 1) : "memory")"""


@dataclass(frozen=True)
class Prelude:
    """Text that goes before a kernel, and the target feature without which it does not build."""

    source: str
    feature: str | None = None
    attribute: str = ""
    options: str = ""
    """A kernel that has the text is declared with this attribute, and built with these options."""


DOUBLES = Prelude("#pragma OPENCL EXTENSION cl_khr_fp64 : enable", "fp64")
COPIES = Prelude(_COPY, "ptx_async_copy")
CHAINS = Prelude(_CHAIN, "ptx_chains")
MATRICES = Prelude(_MATRICES, "ptx_mma")
QUICK = Prelude(_QUICK, "ptx_mma")
WARPGROUPS = Prelude(warpgroups.COMMON, "ptx_wgmma")
PRODUCERS = Prelude(producers.COMMON, "ptx_wgmma")
NATIVE_HALF = Prelude(halves.NATIVE)
_SAMPLERS = """\
__constant sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
__constant sampler_t bordered = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;"""
IMAGES = Prelude(f"{_SAMPLERS}\n{halves.READ_TEXEL}")


def _moving(template: str, op: ir.OpView, value: ir.Value) -> Prelude | None:
    if accesses.moves_bytes_as_words(op, lanes := ops.elements(value)):
        return Prelude(_BYTES)
    is_needed = lanes > 1 and dtype_of(op.memory) == "float16" and get(op, "aligned")
    return Prelude(template.format(n=lanes, words=halves.WORDS[lanes])) if is_needed else None


def real_type(lanes: int) -> Prelude:
    return Prelude(halves.REAL.format(n=lanes if lanes > 1 else ""))


def _matrix_unit(op: ir.OpView) -> Prelude:
    row = matrix_units.ROWS[get(op, "unit")]
    return Prelude(row.bytes if dtype_of(op.result) == "int32" else row.halves, row.feature, row.attribute, row.options)


def _warpgroup_macro(op: ir.OpView) -> Prelude:
    return Prelude(warpgroups.MACROS[ops.name_of(op)](op), WARPGROUPS.feature)


NEEDS: dict[str, Prelude | Callable[[ir.OpView], Prelude | None]] = {
    **dict.fromkeys(warpgroups.MACROS, _warpgroup_macro),
    **dict.fromkeys((*producers.FORMS, *producers.STATEMENTS), PRODUCERS),
    "memref.alloca": lambda op: WARPGROUPS if ocl.is_large(op.result) else None,
    "nn.expression": lambda op: Prelude(custom.expression_function(op)),
    "ocl.await_copies": COPIES,
    "ocl.await_stage": CHAINS,
    "ocl.awaited": CHAINS,
    "ocl.commit_copies": COPIES,
    "ocl.copy_async": COPIES,
    "ocl.dot": lambda op: Prelude(*dots.helper(op)),
    **dict.fromkeys(("ocl.dot_pairs", "ocl.add_halves"), Prelude(AVX2_SOURCE, "x86_avx2")),
    "ocl.enter_stage": CHAINS,
    "ocl.exchange": lambda op: Prelude(matrix_units.EXCHANGES[get(op, "form")], get(op, "form")),
    "ocl.leave_stage": CHAINS,
    "ocl.load": lambda op: _moving(halves.LOAD_ALIGNED, op, op.result),
    "ocl.load_matrices": MATRICES,
    "ocl.mma": _matrix_unit,
    "ocl.pack_halves": lambda op: Prelude(halves.PACK.format(n=(n := ops.elements(op.input)), words=halves.WORDS[n])),
    "ocl.prefetch": Prelude(_PREFETCH),
    "ocl.quick_exp2": QUICK,
    "ocl.quick_maximum": QUICK,
    "ocl.quick_minimum": QUICK,
    "ocl.quick_reciprocal": QUICK,
    "ocl.quick_tanh": QUICK,
    "ocl.read_image": IMAGES,
    "ocl.read_words": IMAGES,
    "ocl.take_ticket": CHAINS,
    "ocl.unpack_halves": lambda op: Prelude(
        halves.UNPACK.format(n=ops.elements(op.result), words=ops.elements(op.input))
    ),
    "ocl.store": lambda op: _moving(halves.STORE_ALIGNED, op, op.operands[0]),
}
"""For each op whose OpenCL form calls a helper, this holds the helper, or a function that picks it."""
