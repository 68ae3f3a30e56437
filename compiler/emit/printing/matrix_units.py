"""The OpenCL C of each matrix unit: a row that defines `matrix_mad` for halves, and `matrix_mad_bytes`.

Each takes the fragments that the unit's record in compiler/kernels/tiles/units.py describes. Intel's and AMD's rows
pass the weights as the first operand of the instruction, and so compute the transposed product.
"""

from typing import NamedTuple


class Row(NamedTuple):
    feature: str
    halves: str
    bytes: str
    attribute: str = ""
    """A kernel that uses the unit is declared with this."""
    options: str = ""
    """It is built with these."""


_MMA = """\
{sum}4 matrix_mad{suffix}(uint4 a, uint2 b, {sum}4 c) {{
  {sum} x = c.x, y = c.y, z = c.z, w = c.w;
  asm volatile("mma.sync.aligned.m16n8{form} "
               "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
               : "+{kind}"(x), "+{kind}"(y), "+{kind}"(z), "+{kind}"(w)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  return ({sum}4)(x, y, z, w);
}}"""


def _dpas(lanes: int, weights: str) -> Row:
    return Row(
        f"intel_dpas_{lanes}",
        f"#define matrix_mad(a, b, c) intel_sub_group_f16_f16_matrix_mad_k16(as_{weights}(b), as_int8(a), c)",
        "#define matrix_mad_bytes(a, b, c) \\\n"
        f"  as_uint8(intel_sub_group_i8_u8_matrix_mad_k32(as_{weights}(b), a, as_int8(c)))",
        attribute=f"intel_reqd_sub_group_size({lanes})",
        options="-cl-intel-256-GRF-per-thread",
    )


def _wmma(generation: int, words: int, suffix: str) -> Row:
    """The instruction for bytes takes 16, which is half of a fragment. Its flags say which operand is signed."""
    bytes_ = f"__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32{suffix}"
    return Row(
        f"amd_wmma_gfx{generation}",
        f"""\
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define matrix_mad(a, b, c) \\
  __builtin_amdgcn_wmma_f32_16x16x16_f16_w32{suffix}(as_half{2 * words}(b), as_half{2 * words}(a), c)""",
        f"""\
uint8 matrix_mad_bytes(uint{words} a, uint{words} b, uint8 c) {{
  const int8 low = {bytes_}(true, as_int{words // 2}(b.lo), false, as_int{words // 2}(a.lo), as_int8(c), false);
  return as_uint8({bytes_}(true, as_int{words // 2}(b.hi), false, as_int{words // 2}(a.hi), low, false));
}}""",
    )


_MMUL_HALVES = """\
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
float matrix_mad_column(half4 a, half4 b, float c) {
  c = arm_matrix_multiply(a.y, b.y, arm_matrix_multiply(a.x, b.x, c));
  return arm_matrix_multiply(a.w, b.w, arm_matrix_multiply(a.z, b.z, c));
}
float4 matrix_mad(uint2 a, uint8 b, float4 c) {
  const half4 x = as_half4(a);
  return (float4)(matrix_mad_column(x, as_half4(b.s01), c.x), matrix_mad_column(x, as_half4(b.s23), c.y),
                  matrix_mad_column(x, as_half4(b.s45), c.z), matrix_mad_column(x, as_half4(b.s67), c.w));
}"""

# Arm's instruction wants equal signs. So an unsigned byte x is split into the signed x - 128, and twice 64.
_MMUL_BYTES = """\
int matrix_mad_word(uint a, uint b, int c) {
  const int offset = arm_matrix_multiply((char4)(64), as_char4(b), 0);
  return arm_matrix_multiply(as_char4(a ^ 0x80808080u), as_char4(b), c) + 2 * offset;
}
uint matrix_mad_words(uint2 a, uint2 b, uint c) {
  return matrix_mad_word(a.y, b.y, matrix_mad_word(a.x, b.x, as_int(c)));
}
uint4 matrix_mad_bytes(uint2 a, uint8 b, uint4 c) {
  return (uint4)(matrix_mad_words(a, b.s01, c.x), matrix_mad_words(a, b.s23, c.y),
                 matrix_mad_words(a, b.s45, c.z), matrix_mad_words(a, b.s67, c.w));
}"""

ROWS = {
    "mma": Row(
        "ptx_mma",
        _MMA.format(sum="float", suffix="", form="k16.row.col.f32.f16.f16.f32", kind="f"),
        _MMA.format(sum="uint", suffix="_bytes", form="k32.row.col.s32.u8.s8.s32", kind="r"),
    ),
    "dpas16": _dpas(16, "short8"),
    "dpas8": _dpas(8, "int8"),
    "wmma11": _wmma(11, 8, ""),
    "wmma12": _wmma(12, 4, "_gfx12"),
    "mmul": Row("arm_mmul", _MMUL_HALVES, _MMUL_BYTES),
}

EXCHANGES = {
    "ptx_shuffle": """\
float exchange(float x, int mask) {
  float y;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(y) : "f"(x), "r"(mask));
  return y;
}""",
    "amd_swizzle": "#define exchange(x, mask) as_float(__builtin_amdgcn_ds_swizzle(as_int(x), (mask) << 10 | 31))",
    "intel_shuffle": "#define exchange intel_sub_group_shuffle_xor",
    "khr_shuffle": "#define exchange sub_group_shuffle_xor  // cl_khr_subgroup_shuffle",
}
"""These define `exchange` for each form of `ocl.exchange`."""
