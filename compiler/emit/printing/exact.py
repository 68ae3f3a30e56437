"""The C helpers for ops that are marked `ocl.exact`: each gives the correctly rounded float on any driver.

OpenCL allows 2.5 units in the last place for a quotient, 3 for a root or a logarithm and 16 for a power, and lets a
product fuse with the next sum. Only `fma` must be right, so these helpers are built on it. The build flag for exact
division is no help, since a driver without that ability refuses it.
"""

from texelc.compiler.emit.printing.expressions import Expr
from texelc.compiler.ir import ops
from texelc.dialects.bindings import ir

# The zero has the product's sign, so it changes nothing. But a compiler cannot fuse this with a sum.
_MULTIPLY = """\
float{n} exact_multiply{n}(float{n} a, float{n} b) {{
  return fma(a, b, as_float{n}((as_uint{n}(a) ^ as_uint{n}(b)) & 0x80000000u));
}}"""

# One step of Newton's method leaves one of the two nearest floats. The remainders of those are exact, and choose.
_DIVIDE = """\
float{n} exact_divide{n}(float{n} a, float{n} b) {{
  const float{n} first = a / b, near = fma(fma(-first, b, a), 1.0f / b, first), rest = fma(-near, b, a);
  const float{n} other = as_float{n}(as_int{n}(near) + (((as_int{n}(rest) ^ as_int{n}(a)) >> 31) | 1));
  const float{n} best = fabs(fma(-other, b, a)) < fabs(rest) ? other : near;
  return (fabs(near) < INFINITY) && (fabs(a) > 0x1p-100f) ? best : first;
}}"""

_SQRT = """\
float{n} exact_sqrt{n}(float{n} a) {{
  const float{n} first = sqrt(a), near = fma(fma(-first, first, a), 0.5f / first, first);
  const float{n} below = as_float{n}(as_int{n}(near) - 1), above = as_float{n}(as_int{n}(near) + 1);
  const float{n} best = fma(-above, near, a) > 0 ? above : fma(-below, near, a) <= 0 ? below : near;
  return (a < INFINITY) && (a > 0x1p-96f) ? best : first;
}}"""

# A pair is the sum of a float and a much smaller one, which gives about 46 bits.
_PAIRS = """\
#define PAIR_LN2 (float2)(0x1.62e43p-1f, -0x1.05c61p-29f)
float2 pair_sum(float a, float b) {
  const float sum = a + b, taken = sum - a;
  return (float2)(sum, (a - (sum - taken)) + (b - taken));
}
float2 pair_add(float2 a, float2 b) {
  const float2 high = pair_sum(a.x, b.x);
  return pair_sum(high.x, high.y + (a.y + b.y));
}
float2 pair_multiply(float2 a, float2 b) {
  const float high = fma(a.x, b.x, 0.0f);
  return pair_sum(high, fma(a.y, b.x, fma(a.x, b.y, fma(a.x, b.x, -high))));
}
float2 pair_divide(float2 a, float2 b) {
  const float first = fma(a.x, 1.0f / b.x, 0.0f);
  return pair_sum(first, fma(pair_add(a, pair_multiply(b, (float2)(-first, 0))).x, 1.0f / b.x, 0.0f));
}
float2 pair_log(float x) {
  const int exponent = (as_int(x) - 0x3f3504f3) >> 23;
  const float m = as_float(as_int(x) - exponent * 0x800000);
  const float2 z = pair_divide((float2)(m - 1, 0), pair_sum(m, 1)), square = pair_multiply(z, z);
  float2 series = 0;
  for (int k = 17; k > 0; k -= 2)
    series = pair_add(pair_multiply(series, square), pair_divide((float2)(2, 0), (float2)(k, 0)));
  return pair_add(pair_multiply(PAIR_LN2, (float2)(exponent, 0)), pair_multiply(z, series));
}
float exact_log(float x) { return x >= FLT_MIN && x < INFINITY ? pair_log(x).x : log(x); }
float exact_pow(float x, float y) {
  const float first = pow(x, y);
  if (!isnormal(x) || !isfinite(y) || !(fabs(first) > 0x1p-120f && fabs(first) < 0x1p127f)) return first;
  const float2 power = pair_multiply(pair_log(fabs(x)), (float2)(y, 0));
  const float twos = rint(power.x * M_LOG2E_F);
  const float2 rest = pair_add(power, pair_multiply(PAIR_LN2, (float2)(-twos, 0)));
  float2 series = (float2)(1, 0);
  for (int k = 12; k > 0; k--)
    series = pair_add((float2)(1, 0), pair_divide(pair_multiply(series, rest), (float2)(k, 0)));
  return copysign(ldexp(series.x, (int)twos), first);
}"""

_ON_VECTORS = {"arith.mulf": ("multiply", _MULTIPLY), "arith.divf": ("divide", _DIVIDE), "math.sqrt": ("sqrt", _SQRT)}
_ON_SCALARS = {"math.log": "log", "math.powf": "pow"}


def helper(op: ir.OpView) -> str:
    """Returns the source of the function that an op calls."""
    lanes, name = ops.elements(op.result), ops.name_of(op)
    return _PAIRS if name in _ON_SCALARS else _ON_VECTORS[name][1].format(n=lanes if lanes > 1 else "")


def form(op: ir.OpView, result: Expr, *operands: Expr) -> str:
    if (name := ops.name_of(op)) in _ON_VECTORS:
        return f"exact_{_ON_VECTORS[name][0]}{result.suffix}({', '.join(map(str, operands))})"
    lanes = [f".s{lane:x}" for lane in range(result.lanes)] if result.lanes > 1 else [""]
    calls = (f"exact_{_ON_SCALARS[name]}({', '.join(f'{each}{lane}' for each in operands)})" for lane in lanes)
    return f"({result.type})({', '.join(calls)})"
