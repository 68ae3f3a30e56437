"""The OpenCL C of `ocl.dot`, in each form that a device may have.

A form for a mobile or Intel GPU falls back to the portable one where the driver lacks its extension, so an artifact
for such a target still runs anywhere. All forms give the same bits.
"""

from texelc.compiler.ir import ops
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.runtime.format.target import VNNI_SOURCE

_PORTABLE = """\
uint{n} dot_bytes{n}(uint{n} a, uint{n} b, uint{n} c) {{
  int{n} sum = mad24(as_int{n}(a & 255), as_int{n}(b << 24) >> 24, as_int{n}(c));
  sum = mad24(as_int{n}(a >> 8 & 255), as_int{n}(b << 16) >> 24, sum);
  sum = mad24(as_int{n}(a >> 16 & 255), as_int{n}(b << 8) >> 24, sum);
  return as_uint{n}(mad24(as_int{n}(a >> 24), as_int{n}(b) >> 24, sum));
}}"""

KHR = "cl_khr_integer_dot_product"
"""Its functions are declared only in OpenCL C 3.0."""
_EXTENSIONS = {
    "dot_khr": (KHR, "c + dot(as_uchar4(a), as_char4(b))"),
    "dot_qcom": ("cl_qcom_dot_product8", "qcom_dot8_acc(b, a, as_int(c))"),
    # Arm's form wants equal signs, so this takes 128 from each unsigned byte and adds its products back.
    "dot_arm": (
        "cl_arm_integer_dot_product_accumulate_int8",
        "arm_dot_acc(as_char4(a ^ 0x80808080u), as_char4(b), as_int(c)) - arm_dot_acc((char4)(-128), as_char4(b), 0)",
    ),
}
_GUARDED = """\
#ifdef {extension}
#pragma OPENCL EXTENSION {extension} : enable
uint dot_bytes(uint a, uint b, uint c) {{ return {formula}; }}
#else
{portable}
#endif"""

DP4A = """\
uint dot_bytes(uint a, uint b, uint c) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}"""


def helper(op: ir.OpView) -> tuple[str, str | None]:
    """Returns the function that an op calls, and the feature without which that does not build."""
    form, lanes = get(op, "form"), ops.elements(op.result)
    portable = _PORTABLE.format(n=lanes if lanes > 1 else "")
    if form in _EXTENSIONS:
        extension, formula = _EXTENSIONS[form]
        return _GUARDED.format(extension=extension, formula=formula, portable=portable), None
    if form == "x86_vnni":
        return VNNI_SOURCE.format(n=lanes, bytes=4 * lanes, bits=32 * lanes), form
    return (DP4A, form) if form == "ptx_dp4a" else (portable, None)
