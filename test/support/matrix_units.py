"""Stand-ins for the built-ins of Intel's, AMD's and Arm's GPUs, in the sub-group shuffles of Intel's CPU runtime.

Each follows its maker's description of the instruction, in the maker's order of operands, and knows nothing of the
compiler's records. So they check our indexing against our reading of those descriptions, and no more.
"""

import re
from dataclasses import replace

import pytest

from support import drivers
from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime.format.plan import STANDARD_OPTIONS
from texelc.runtime.format.steps import with_leaves
from texelc.runtime.format.target import SELF_TESTED

TARGETS = {
    "dpas16": "intel-arc-b580",
    "dpas8": "intel-arc-a770",
    "wmma11": "amd-rx-7900-xtx",
    "wmma12": "amd-rx-9070",
    "mmul": "mali-g720",
}
"""A built-in target that has each unit."""
ONE_OF_EACH_MAKER = [pytest.param(unit, marks=[pytest.mark.slow] * (unit in ("dpas8", "wmma12"))) for unit in TARGETS]
"""Emulated kernels take long to build. So for some tests, the quick suite leaves out each maker's second unit."""
LANES = {"dpas16": 16, "dpas8": 8, "wmma11": 32, "wmma12": 32, "mmul": 16}

_COMMON = """
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define OVERLOADED __attribute__((overloadable))
#define LANE ((int)get_sub_group_local_id())
#define FROM intel_sub_group_shuffle
#define __builtin_amdgcn_ds_swizzle(x, pattern) FROM(x, (LANE & (pattern) & 31 | (pattern) >> 5 & 31) ^ (pattern) >> 10)
#define sub_group_shuffle_xor intel_sub_group_shuffle_xor
int dot_of_bytes(int a, bool is_a_signed, int b, bool is_b_signed) {
  const int4 x = is_a_signed ? convert_int4(as_char4(a)) : convert_int4(as_uchar4(a));
  const int4 y = is_b_signed ? convert_int4(as_char4(b)) : convert_int4(as_uchar4(b));
  return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
}
"""

# A lane has one column of b, and one of the result. Element r of a holds the lane's share of row r.
_DPAS = """
#define intel_sub_group_f16_f16_matrix_mad_k16 dpas
#define intel_sub_group_i8_u8_matrix_mad_k32 dpas_bytes
int8 OVERLOADED word_of_rows(int8 a, int word) { return FROM(a, word); }
int8 OVERLOADED word_of_rows(short8 a, int word) {
  const int8 wide = convert_int8(as_ushort8(a));
  return FROM(wide, 2 * word) | FROM(wide, 2 * word + 1) << 16;
}
#define DPAS(A) \\
  __attribute__((noinline)) float8 OVERLOADED dpas(A a, int8 b, float8 c) { \\
    for (int word = 0; word < 8; word++) { \\
      const float16 x = convert_float16(as_half16(word_of_rows(a, word))); \\
      const float2 y = convert_float2(as_half2(b[word])); \\
      c += x.even * y.x + x.odd * y.y; \\
    } \\
    return c; \\
  } \\
  __attribute__((noinline)) int8 OVERLOADED dpas_bytes(A a, uint8 b, int8 c) { \\
    for (int word = 0; word < 8; word++) { \\
      const int8 x = word_of_rows(a, word); \\
      for (int row = 0; row < 8; row++) c[row] += dot_of_bytes(x[row], true, b[word], false); \\
    } \\
    return c; \\
  }
DPAS(short8)
DPAS(int8)
"""

# Lanes l and l + 16 both hold row l of a and column l of b. Lane l gets rows 2e + l / 16 of column l % 16.
_WMMA_11 = """
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 wmma
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 wmma_bytes
#define SOURCE (2 * e + LANE / 16 + e % 2 * 16)
__attribute__((noinline)) float8 wmma(half16 a, half16 b, float8 c) {
  for (int e = 0; e < 8; e++) {
    const float16 products = convert_float16(as_half16(FROM(as_int8(a), SOURCE))) * convert_float16(b);
    for (int k = 0; k < 16; k++) c[e] += products[k];
  }
  return c;
}
__attribute__((noinline)) int8 wmma_bytes(bool is_a_signed, int4 a, bool is_b_signed, int4 b, int8 c, bool saturates) {
  for (int e = 0; e < 8; e++) {
    const int4 row = FROM(a, SOURCE);
    for (int k = 0; k < 4; k++) c[e] += dot_of_bytes(row[k], is_a_signed, b[k], is_b_signed);
  }
  return c;
}
"""

# Lanes l and l + 16 each hold half of row l of a and of column l of b. Lane l gets rows 8·(l/16) + e of column l % 16.
_WMMA_12 = """
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 wmma
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 wmma_bytes
__attribute__((noinline)) float8 wmma(half8 a, half8 b, float8 c) {
  for (int side = 0; side < 32; side += 16) {
    const float8 column = convert_float8(as_half8(FROM(as_int4(b), LANE % 16 + side)));
    for (int e = 0; e < 8; e++) {
      const float8 products = convert_float8(as_half8(FROM(as_int4(a), LANE / 16 * 8 + e + side))) * column;
      for (int k = 0; k < 8; k++) c[e] += products[k];
    }
  }
  return c;
}
__attribute__((noinline))
int8 wmma_bytes(bool is_a_signed, int2 a, bool is_b_signed, int2 b, int8 c, bool saturates) {
  for (int side = 0; side < 32; side += 16) {
    const int2 column = FROM(b, LANE % 16 + side);
    for (int e = 0; e < 8; e++) {
      const int2 row = FROM(a, LANE / 16 * 8 + e + side);
      for (int k = 0; k < 2; k++) c[e] += dot_of_bytes(row[k], is_a_signed, column[k], is_b_signed);
    }
  }
  return c;
}
"""

# Lane 4i + j holds a[i, j], b[i, j] and c[i, j]. In bytes, an element of a or b is four terms.
_MMUL = """
float OVERLOADED arm_matrix_multiply(half a, half b, float c) {
  for (int k = 0; k < 4; k++) c += FROM((float)a, LANE / 4 * 4 + k) * FROM((float)b, k * 4 + LANE % 4);
  return c;
}
int OVERLOADED arm_matrix_multiply(char4 a, char4 b, int c) {
  for (int k = 0; k < 4; k++)
    c += dot_of_bytes(FROM(as_int(a), LANE / 4 * 4 + k), true, FROM(as_int(b), k * 4 + LANE % 4), true);
  return c;
}
"""

STAND_INS = {"dpas16": _DPAS, "dpas8": _DPAS, "wmma11": _WMMA_11, "wmma12": _WMMA_12, "mmul": _MMUL}


def can_emulate(device):
    return (
        device.platform.name == drivers.PLATFORMS["intel"] and "cl_intel_subgroup_local_block_io" in device.extensions
    )


def device():
    """Returns Intel's CPU device, or skips the test."""
    found = drivers.find("intel")
    if not can_emulate(found):
        pytest.skip("Intel's CPU runtime lacks sub-groups")
    return found


def target(unit):
    """Returns the built-in target with a unit, in buffers that any device can align."""
    built_in = BUILT_IN[TARGETS[unit]]
    return replace(built_in, alignment=512, max_allocation=1 << 30, local_memory=min(built_in.local_memory, 32768))


def _on_cpu(kernel, unit, stand_in):
    if SELF_TESTED.isdisjoint(kernel.features):
        return kernel
    source = re.sub(r" __attribute__\(\(vec_type_hint\(\w+\)\)\)", "", kernel.source)
    if "intel_reqd_sub_group_size" not in source:
        source = source.replace("__kernel", f"__kernel __attribute__((intel_reqd_sub_group_size({LANES[unit]})))")
    return replace(
        kernel,
        source=_COMMON + stand_in + source,
        options=STANDARD_OPTIONS,
        features=tuple(set(kernel.features) - SELF_TESTED),
        self_test=kernel.self_test and _on_cpu(kernel.self_test, unit, stand_in),
    )


def emulated(program, unit, stand_in=None):
    """Returns the same program for Intel's CPU runtime, with its self-tests."""

    def changed(plan):
        return replace(
            plan, kernels=tuple(_on_cpu(kernel, unit, stand_in or STAND_INS[unit]) for kernel in plan.kernels)
        )

    return replace(program, plan=with_leaves(program.plan, changed))
