"""The OpenCL C of `ocl.dot`, in each form that a device may have.

A kernel for a mobile or Intel GPU holds each extension's form and the portable one, and a build flag picks among them.
So its artifact runs on any driver. All forms give the same bits.
"""

from collections.abc import Iterator, Set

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

# Bytes are widened first. The instruction for bytes, `pmaddubsw`, saturates: 2·255·127 does not fit in 16 bits.
_PAIRS = """\
uint{n} dot_bytes{n}(uint{n} a, uint{n} b, uint{n} c) {{
  const ushort{m} x = as_ushort{m}(a), w = as_ushort{m}(b);
  const int{m} low = convert_int{m}(as_short{m}(x & (ushort)255)) * convert_int{m}(as_short{m}(w << 8) >> 8);
  const int{m} high = convert_int{m}(as_short{m}(x >> 8)) * convert_int{m}(as_short{m}(w) >> 8);
  return c + as_uint{n}(low.even + low.odd) + as_uint{n}(high.even + high.odd);
}}"""

_EXTENSIONS = {
    "dot_khr": ("cl_khr_integer_dot_product", "c + dot(as_uchar4(a), as_char4(b))"),
    "dot_qcom": ("cl_qcom_dot_product8", "qcom_dot8_acc(b, a, as_int(c))"),
    # Arm's form wants equal signs, so this takes 128 from each unsigned byte and adds its products back.
    "dot_arm": (
        "cl_arm_integer_dot_product_accumulate_int8",
        "arm_dot_acc(as_char4(a ^ 0x80808080u), as_char4(b), as_int(c)) - arm_dot_acc((char4)(-128), as_char4(b), 0)",
    ),
}
_GUARDED = """\
#{keyword} defined({macro})
#pragma OPENCL EXTENSION {0} : enable
uint dot_bytes(uint a, uint b, uint c) {{ return {1}; }}"""
_FALLBACKS = "dot_khr", "dot_arm"
"""A device that lacks its target's form tries these, and then the portable one."""

DP4A = """\
uint dot_bytes(uint a, uint b, uint c) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}"""


def _tried(form: str) -> list[str]:
    return list(dict.fromkeys((form, *_FALLBACKS)))


def builds(features: Set[str]) -> Iterator[tuple[str, Set[str]]]:
    """Yields the flag and the features of each way to build a kernel that was printed with some features."""
    others = features - _EXTENSIONS.keys()
    for form in (each for own in features - others for each in _tried(own)):
        yield f"-D{form.upper()}", others | {form}
    yield "", others


def helper(op: ir.OpView) -> tuple[str, str | None]:
    """Returns the function that an op calls, and the feature that its first form needs."""
    form, lanes = get(op, "form"), ops.elements(op.result)
    portable = _PORTABLE.format(n=lanes if lanes > 1 else "")
    if form in _EXTENSIONS:
        guarded = (
            _GUARDED.format(*_EXTENSIONS[each], keyword="if" if each == form else "elif", macro=each.upper())
            for each in _tried(form)
        )
        return "\n".join([*guarded, "#else", portable, "#endif"]), form
    if form == "x86_vnni":
        return VNNI_SOURCE.format(n=lanes, bytes=4 * lanes, bits=32 * lanes), form
    if form == "x86_pairs":
        return _PAIRS.format(n=lanes, m=2 * lanes), None
    return (DP4A, form) if form == "ptx_dp4a" else (portable, None)
