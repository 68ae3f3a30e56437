"""Portable stand-ins for the inline PTX, so that the schedules that use it can be checked on a CPU driver.

They follow the fragment layouts of the PTX manual. A copy lands only once it is awaited, as on the device.
"""

import re
from collections import defaultdict
from dataclasses import replace

from support.plans import fixed_model
from texelc.compiler.chains.dispatcher import MAX_MEMBERS
from texelc.compiler.emit.printing import dots, matrix_units, preludes
from texelc.runtime.format.plan import Chain, Kernel, Launch, Program, Scalar
from texelc.runtime.format.steps import with_leaves
from texelc.runtime.opencl import description

EMULATED = ("ptx_async_copy", "ptx_dp4a", "ptx_mma", "ptx_shuffle", "ptx_wgmma")
MMA = {"schedule": "tiled-mma", "rows": 16, "columns": 32, "asynchronous": True}
WGMMA = {"schedule": "tiled-wgmma", "rows": 64, "columns": 32, "depth": 64, "buffers": 3, "asynchronous": True}
"""These are the smallest configs of a product on each unit."""

_TYPES = """
#define MAX_PENDING 512
typedef struct { __local void* to; uint4 data; int bytes, group; } Copy;
__local const uint* share(__local uint* all, uint4 x, uint2 y) {
  barrier(CLK_LOCAL_MEM_FENCE);
  vstore8((uint8)(x, y, 0, 0), get_local_id(0), all);
  barrier(CLK_LOCAL_MEM_FENCE);
  return all + get_local_id(0) / 32 * 32 * 8;
}
uint dot4(uint a, uint b) {
  const int4 products = convert_int4(as_uchar4(a)) * convert_int4(as_char4(b));
  return products.x + products.y + products.z + products.w;
}
float element(__local const uint* warp, int line, int k, int word) {
  return vload_half(k % 2, (__local const half*)(warp + (line * 4 + k % 8 / 2) * 8 + word));
}
"""

_QUICK = """
#define ptx_exp2 exp2
#define ptx_tanh tanh
#define ptx_reciprocal(x) (1 / (x))
#define ptx_maximum(x, y) ((x) < (y) ? (y) : (x))
#define ptx_minimum(x, y) ((x) > (y) ? (y) : (x))
"""

_COPY = """
uint4 read_words(__global const uint* from, int count) {
  return (uint4)(from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 2 ? from[3] : 0);
}
void write_words(__local uint* to, uint4 words, int count) {
  for (int at = 0; at < count; at++) to[at] = ((uint*)&words)[at];
}
#define COPY(t, f, valid, wanted, n) if (wanted) { \\
  const int is_aligned = ((size_t)(t) | ((valid) ? (size_t)(f) : 0)) % n == 0; \\
  const uint4 words = !is_aligned ? ~0u : (valid) ? read_words((__global const uint*)(f), n / 4) : 0; \\
  pending[tail++ % MAX_PENDING] = (Copy){(t), words, n, groups}; }
#define ptx_copy4(t, f, valid, wanted) COPY(t, f, valid, wanted, 4)
#define ptx_copy8(t, f, valid, wanted) COPY(t, f, valid, wanted, 8)
#define ptx_copy16(t, f, valid, wanted) COPY(t, f, valid, wanted, 16)
#define ptx_commit_copies() groups++
#define ptx_await_copies(newest) \\
  for (; head < tail && pending[head % MAX_PENDING].group < groups - newest; head++) \\
    write_words(pending[head % MAX_PENDING].to, pending[head % MAX_PENDING].data, pending[head % MAX_PENDING].bytes / 4)
"""

_MMA = """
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
uint4 mma_bytes(__local uint* all, uint4 a, uint2 b, uint4 c) {
  __local const uint* warp = share(all, a, b);
  for (int k = 0; k < 8; k++) {
    __local const uint* x = warp + (get_local_id(0) % 32 / 4 * 4 + k % 4) * 8 + k / 4 * 2;
    __local const uint* y = warp + (get_local_id(0) % 4 * 8 + k % 4) * 8 + 4 + k / 4;
    c += (uint4)(dot4(x[0], y[0]), dot4(x[0], y[32]), dot4(x[1], y[0]), dot4(x[1], y[32]));
  }
  return c;
}
#define ptx_load_matrices(row) load_matrices(pooled, row)
#define ptx_load_transposed(row) load_transposed(pooled, row)
"""

# The swizzle works on the bits of an address, as on the device, and knows nothing of how the compiler lays tiles out.
_WARPGROUPS = """
typedef struct { int corner, row, pitch, panel; } Tile;
#define ptx_publish_tiles()
#define ptx_commit_products()
#define ptx_offer_fragment(a)
#define ptx_await_products(pending)
#define ptx_large_array(type, name, bytes) \\
  __local type name[bytes / sizeof(type)] __attribute__((aligned(128))); __local char* large = (__local char*)name
#define ptx_tile(memory, at, row, pitch, panel) (Tile){(__local char*)(memory) - large + (at) * 16, row, pitch, panel}
__local const void* place(__local char* large, Tile tile, int line, int k) {
  const int width = tile.row / 2;
  const int at = tile.corner + (tile.panel ? line / width * tile.panel + k * tile.row + line % width * 2
                                           : (line / 8 * tile.pitch + line % 8) * tile.row + k * 2);
  return large + (at ^ (at >> 7 & (tile.row / 16 - 1)) << 4);
}
#define in_tile(large, tile, line, k) vload_half(0, (__local const half*)place(large, tile, line, k))
void wgmma_bytes(uint* totals, int count, int adds, __local char* large, __local const uint* warp, Tile a, Tile b) {
  for (int at = 0; at < count; at++) {
    const int line = get_local_id(0) % 128 / 32 * 16 + at / 2 % 2 * 8 + get_local_id(0) % 32 / 4;
    const int column = at / 4 * 8 + get_local_id(0) % 4 * 2 + at % 2;
    for (int k = 0; k < 16; k += 2)
      totals[at] += dot4(*(__local const uint*)place(large, a, line, k),
                         *(__local const uint*)place(large, b, column, k));
  }
}
void wgmma(float* totals, int count, int adds, __local char* large, __local const uint* warp, Tile a, Tile b) {
  for (int at = 0; at < count; at++) {
    const int lower = at / 2 % 2, row = get_local_id(0) % 32 / 4;
    const int column = at / 4 * 8 + get_local_id(0) % 4 * 2 + at % 2;
    float total = adds ? totals[at] : 0;
    for (int k = 0; k < 16; k++) {
      const int line = get_local_id(0) % 128 / 32 * 16 + lower * 8 + row;
      const float x = a.row ? in_tile(large, a, line, k) : element(warp, row, k, k / 8 * 2 + lower);
      total += x * in_tile(large, b, column, k);
    }
    totals[at] = total;
  }
}
"""


def _warpgroup_macro(match):
    if match["verb"] in ("begin", "finish"):
        return f"#define {match['name']}({'t' if match['verb'] == 'begin' else 't, pending'})"
    lhs = "pooled, a" if "_tile_" in match["name"] else "share(pooled, a, (uint2)(0)), (Tile){0}"
    count, adds = int(match["columns"]) // 2, int(match["verb"] == "add")
    function = "wgmma_bytes" if "bytes" in match["name"] else "wgmma"
    return f"#define {match['name']}(t, a, b) {function}(t, {count}, {adds}, large, {lhs}, b)"


_EXCHANGE = """
#define exchange(x, mask) \\
  as_float(share(pooled, (uint4)(as_uint(x)), (uint2)(0))[(get_local_id(0) % 32 ^ mask) * 8])
"""

_CHAIN = """
#define ptx_enter(items) barrier(CLK_LOCAL_MEM_FENCE); if (get_local_id(0) >= items) return
#define ptx_await_stage(done, start)
#define ptx_zero() 0
#define ptx_ticket(done) get_group_id(0)
#define ptx_leave(done)
"""

# The first warpgroup plays the producer to its end and keeps a log, and then all are consumers. A copy lands when
# its signal is awaited, if that has the right parity and the buffer has been released as often as it was filled.
_PRODUCERS = """
typedef struct { int rows, row, stride; } Box;
typedef struct { __local char *to, *full, *empty; __global const char* from; Box box; int rows, bytes, use; } Fill;
#define COUNT(signal) counts[(size_t)(signal) / 8 % 256]
#define LOG(t, f, box, r, b) fills[logged++] = (Fill){(__local char*)(t), 0, awaited, (__global char*)(f), box, r, b}
#undef COPY
#define COPY(t, f, valid, wanted, n) if (wanted) LOG(t, f, ((Box){1, n, 0}), valid, n)
#define ptx_copy_box(t, f, box, stride, all_rows, all_vectors, rows, vectors, signal) \\
  if (get_local_id(0) == 0) LOG(t, f, boxes[box], rows, 16 * (vectors))
#define ptx_uniform(x) ((x) < 0 ? (x) + get_local_size(0) / 32 : (x))
#define ptx_init_signal(signal, arrivals)
#define ptx_expect_bytes(signal, bytes)
#define ptx_set_registers(way, count) for (int i = 0; i < 256; i++) counts[i] = 0
#define ptx_arrive(signal, count) { \\
  for (; closed < logged; closed++) fills[closed].full = (__local char*)(signal), fills[closed].use = COUNT(signal); \\
  COUNT(signal)++; }
#define ptx_arrive_after_copies(signal) ptx_arrive(signal, 1)
#define ptx_await_signal(signal, parity) awaited = (__local char*)(signal)
#define await_fill(signal, parity) { \\
  barrier(CLK_LOCAL_MEM_FENCE); \\
  for (int i = 0, use = COUNT(signal)++; i < logged; i++) \\
    if (fills[i].full == (__local char*)(signal) && fills[i].use == use) \\
      land(fills + i, large, use % 2 == (parity) && COUNT(fills[i].empty) == use); \\
  barrier(CLK_LOCAL_MEM_FENCE); }
void land(const Fill* fill, __local char* large, int is_due) {
  for (int row = 0; row < fill->box.rows; row++)
    for (int byte = 0; byte < fill->box.row; byte += 4) {
      const int at = fill->to - large + row * fill->box.row + byte, is_inside = row < fill->rows && byte < fill->bytes;
      __global const uint* from = (__global const uint*)(fill->from + row * fill->box.stride + byte);
      const int swizzled = at ^ (at >> 7 & max(0, fill->box.row / 16 - 1)) << 4;
      *(__local uint*)(large + swizzled) = !is_due ? ~0u : is_inside ? *from : 0;
    }
}
"""
_PRODUCER_STATE = "Fill fills[256]; int counts[256], logged = 0, closed = 0; __local char* awaited;"
PRODUCER = 128


def _with_roles_in_turn(source):
    """This cannot emulate several teams of a product, which would not meet at its barriers, nor over 256 copies by one
    work-item, nor a buffer that is filled twice through registers.
    """
    boxes = []

    def describe(match):
        words = list(map(int, match[1].split(",")))
        assert (words[8], words[9]) == (words[13] >> 24, words[14]) and 16 << (words[2] >> 13) == words[8] + 1
        boxes.append(f"{{{words[9] + 1}, {words[8] + 1}, {words[3] * 16}}}")
        return str(len(boxes) - 1)

    source = re.sub(r'ptx_describe_box\("(.*)"\)', describe, source.replace(preludes.PRODUCERS.source, ""))
    source = re.sub(r"(?<=reqd_work_group_size\()\d+", lambda size: str(int(size[0]) - PRODUCER), source)
    start, producer, consumer = re.split(r"  (?:if \(\w+\)|\} else) \{\n(?=    ptx_set_registers)", source)
    zeros = "".join(re.findall(r"^  a\d+\[0\] = \(\(uint\)0u\);\n", start, re.MULTILINE))
    state = f"const Box boxes[] = {{{', '.join([*boxes, '{0}'])}}}; {_PRODUCER_STATE}"
    consumer = consumer.replace("ptx_await_signal", "await_fill")
    roles = f"if (get_local_id(0) < {PRODUCER}) {{\n{producer}}}\n{zeros}{{\n{consumer}"
    return start.replace("__kernel", f"{_PRODUCERS}__kernel") + state + roles


_STATE = "__local uint pooled[8 * 1024]; Copy pending[MAX_PENDING]; int head = 0, tail = 0, groups = 0;"


def _portable(source):
    for prelude, stand_in in {preludes.COPIES: _COPY, preludes.MATRICES: _MMA}.items():
        source = source.replace(prelude.source, stand_in)
    source = source.replace(matrix_units.EXCHANGES["ptx_shuffle"], f"#define ptx_shuffle{_EXCHANGE}")
    row = matrix_units.ROWS["mma"]
    source = source.replace(row.halves, "#define matrix_mad(a, b, c) mma(pooled, a, b, c)")
    source = source.replace(row.bytes, "#define matrix_mad_bytes(a, b, c) mma_bytes(pooled, a, b, c)")
    source = source.replace(preludes.QUICK.source, _QUICK)
    source = source.replace(preludes.WARPGROUPS.source, _WARPGROUPS)
    macro = r"#define (?P<name>ptx_(?P<verb>add|set|begin|finish)_\w+_(?P<columns>\d+))\((?:.*\\\n)+.*"
    source = re.sub(macro, _warpgroup_macro, source)
    source = source.replace(dots.DP4A, "#define ptx_dp4a\n#define dot_bytes(a, b, c) (c + dot4(a, b))")
    if preludes.PRODUCERS.source in source:
        source = _with_roles_in_turn(source)
    if "ptx_" not in source:
        return source
    helpers, kernel = source.split("__kernel")
    return _TYPES + helpers + "__kernel" + kernel.replace(") {\n", ") {\n" + _STATE + "\n", 1)


def _changed(program, lost_features, **changes):
    features = tuple(feature for feature in program.plan.features if feature not in lost_features)
    return replace(program, plan=replace(program.plan, features=features, **changes))


def emulated(program):
    """The same program for a device without the features `EMULATED`."""
    kernels = tuple(Kernel(kernel.name, _portable(kernel.source)) for kernel in program.plan.kernels)

    def without_producer(step):
        if not isinstance(step, Launch) or preludes.PRODUCERS.source not in program.plan.kernels[step.kernel].source:
            return step
        groups, items = step.global_size[0] // step.local_size[0], step.local_size[0] - PRODUCER
        return replace(step, global_size=(groups * items,), local_size=(items,))

    return _changed(program, EMULATED, kernels=kernels, steps=tuple(map(without_producer, program.plan.steps)))


def loaded(device, program):
    """The model of a program, as it is on a device that has all the instructions, and emulated on any other."""
    return fixed_model(device, program if description.describe(device).has(*EMULATED) else emulated(program))


def _one_member(source, member):
    """Each member gets a program whose switch is constant, to spare a CPU driver barriers inside a switch."""
    source = re.sub(r"switch \(\w+\)", f"switch ({member})", source.replace(preludes.CHAINS.source, _CHAIN))
    # A member that shares no work-group is launched at its own size. PoCL miscompiles barriers that follow a return.
    source = re.sub(r"ptx_enter\(\d+\)", "barrier(CLK_LOCAL_MEM_FENCE)", source)
    source = source.replace(" restrict", "")  # Oclgrind cannot inline it
    source = source.replace("void chain(", "__attribute__((vec_type_hint(float4))) void chain(int first_group, ")
    return Kernel("chain", source.replace("get_group_id(0)", "get_group_id(0) + first_group"))


def in_stages(program):
    """The same program for a device without the feature "ptx_chains": it launches a chain once for each stage.

    The stages of a wave go in reverse, since their order must not matter.
    """
    return replace(program, plan=with_leaves(program.plan, _in_stages))


def _in_stages(plan):
    steps, kernels, families = [], list(plan.kernels), defaultdict(dict)
    for chain in plan.steps:
        if not isinstance(chain, Chain):
            steps.append(chain)
            continue
        members, source = families[chain.launch.kernel], plan.kernels[chain.launch.kernel].source
        table, first, waves = chain.launch.arguments[1].values, 0, defaultdict(list)
        width = max(call.count(",") for call in re.findall(r"^ +member\d+\(.*", source, re.MULTILINE)) - 1
        for row, step in enumerate(chain.stages):
            both, end, groups = table[row * width :][:3]
            member = both % MAX_MEMBERS  # Two members may print as one kernel.
            if member not in members:
                members[member] = step.kernel, len(kernels)
                kernels.append(_one_member(source, member))
            (unchained, kernel), (items,) = members[member], step.local_size
            assert (unchained, groups * items) == (step.kernel, step.global_size[0])
            items = items if end - first == groups else chain.launch.local_size[0]
            sizes = {"global_size": ((end - first) * items,), "local_size": (items,)}
            arguments = Scalar(first), *chain.launch.arguments
            waves[both // MAX_MEMBERS].append(replace(step, kernel=kernel, arguments=arguments, **sizes))
            first = end
        steps += (step for wave in waves.values() for step in reversed(wave))
        assert chain.launch.global_size[0] == first * chain.launch.local_size[0]
    return _changed(Program(plan, {}), ["ptx_chains"], kernels=tuple(kernels), steps=tuple(steps)).plan
