"""Portable stand-ins for the inline PTX, so that the schedules that use it can be checked on a CPU driver.

They follow the fragment layouts of the PTX manual. A copy lands only once it is awaited, as on the device.
"""

from dataclasses import replace

from texelc.compiler.emit.preludes import PRELUDES

_TYPES = """
#define MAX_PENDING 512
typedef struct { __local float* to; uint4 data; int group; } Copy;
"""

_COPY = """
#define ptx_copy(t, f, valid) { \\
  pending[tail % MAX_PENDING].to = (t); pending[tail % MAX_PENDING].group = groups; \\
  pending[tail++ % MAX_PENDING].data = (valid) ? *(__global const uint4*)(f) : (uint4)(0); }
#define ptx_commit_copies() groups++
#define ptx_await_copies(newest) \\
  for (; head < tail && pending[head % MAX_PENDING].group < groups - newest; head++) \\
    *(__local uint4*)pending[head % MAX_PENDING].to = pending[head % MAX_PENDING].data
"""

_MMA = """
__local const uint* share(__local uint* all, uint4 x, uint2 y) {
  barrier(CLK_LOCAL_MEM_FENCE);
  vstore8((uint8)(x, y, 0, 0), get_local_id(0), all);
  barrier(CLK_LOCAL_MEM_FENCE);
  return all + get_local_id(0) / 32 * 32 * 8;
}
uint4 load_matrices(__local uint* all, __local const void* row) {
  __local const uint* warp = share(all, *(__local const uint4*)row, (uint2)(0));
  const int at = get_local_id(0) % 32 / 4 * 8 + get_local_id(0) % 4;
  return (uint4)(warp[at], warp[64 + at], warp[128 + at], warp[192 + at]);
}
uint4 load_transposed(__local uint* all, __local const void* row) {
  __local const ushort* warp = (__local const ushort*)share(all, *(__local const uint4*)row, (uint2)(0));
  const int at = get_local_id(0) % 4 * 2 * 16 + get_local_id(0) % 32 / 4;
  uint words[4];
  for (int i = 0; i < 4; i++) words[i] = warp[i * 128 + at] | (uint)warp[i * 128 + at + 16] << 16;
  return vload4(0, words);
}
float element(__local const uint* warp, int line, int k, int word) {
  return vload_half(k % 2, (__local const half*)(warp + (line * 4 + k % 8 / 2) * 8 + word));
}
float4 mma(__local uint* all, uint4 a, uint2 b, float4 c) {
  __local const uint* warp = share(all, a, b);
  const int row = get_local_id(0) % 32 / 4, column = get_local_id(0) % 4 * 2;
  for (int k = 0; k < 16; k++) {
    const float2 x = (float2)(element(warp, row, k, k / 8 * 2), element(warp, row, k, k / 8 * 2 + 1));
    const float2 y = (float2)(element(warp, column, k, 4 + k / 8), element(warp, column + 1, k, 4 + k / 8));
    c += x.xxyy * y.xyxy;
  }
  return c;
}
#define ptx_load_matrices(row) load_matrices(exchange, row)
#define ptx_load_transposed(row) load_transposed(exchange, row)
#define ptx_exchange(x, mask) \\
  as_float(share(exchange, (uint4)(as_uint(x)), (uint2)(0))[(get_local_id(0) % 32 ^ mask) * 8])
#define ptx_mma(a, b, c) mma(exchange, a, b, c)
"""

_STATE = "__local uint exchange[8 * 1024]; Copy pending[MAX_PENDING]; int head = 0, tail = 0, groups = 0;"


def _portable(source):
    if "ptx_" not in source:
        return source
    source = source.replace(PRELUDES["ptx_copy("], _COPY).replace(PRELUDES["ptx_mma("], _MMA)
    helpers, kernel = source.split("__kernel")
    return _TYPES + helpers + "__kernel" + kernel.replace(") {\n", ") {\n" + _STATE + "\n", 1)


def emulated(program):
    """The same program for a device without the feature "ptx_mma"."""
    plan = program.plan
    kernels = tuple(replace(kernel, source=_portable(kernel.source)) for kernel in plan.kernels)
    features = tuple(feature for feature in plan.features if feature != "ptx_mma")
    return replace(program, plan=replace(plan, kernels=kernels, features=features))
