"""Which dispatches the OpenCL back end of the Arm Compute Library has an operator for.

Each rule's docstring is the remark on a dispatch that breaks it.
"""

from collections import Counter
from collections.abc import Callable

from texelc.compiler.ir import ops
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, is_float, shape_of

_NAMES = "absf absi exp expm1 floor fma log log1p powf roundeven rsqrt sin sqrt tanh"
_POINTWISE = frozenset(f"math.{name}" for name in _NAMES.split())
_REMAINDERS = ("arith.remf", "arith.remsi", "arith.remui")
_TYPES = ("float32", "float16", "int8", "int16", "int32", "bool")

_RULES: list[Callable[[ir.OpView], bool]] = []


def _rule(check: Callable[[ir.OpView], bool]) -> Callable[[ir.OpView], bool]:
    _RULES.append(check)
    return check


@_rule
def _operator(op: ir.OpView) -> bool:
    """ACL has no such operator"""
    return ops.traits_of(op).is_in_acl and "scf.for" not in ops.body_names(op)


@_rule
def _rank(op: ir.OpView) -> bool:
    """ACL tensors have at most 6 dimensions"""
    return all(len(shape_of(value)) <= 6 for value in (*ops.tensor_inputs(op), op.result))


@_rule
def _types(op: ir.OpView) -> bool:
    """ACL computes on no 64-bit tensors"""
    quantised = ops.traits_of(op).is_product and not is_float(dtype_of(op.result))
    compared = ops.tensor_inputs(op) if dtype_of(op.result) == "bool" else []
    return quantised or all(dtype_of(value) in _TYPES for value in (*compared, op.result))


@_rule
def _scatters(op: ir.OpView) -> bool:
    """ACL's scatter does not multiply"""
    return ops.name_of(op) != "nn.scatter" or get(op, "kind") != "mul"


@_rule
def _sampling(op: ir.OpView) -> bool:
    """ACL samples at no positions that are computed from data"""
    return not ops.gathered(op) or "arith.fptosi" not in ops.body_names(op)


@_rule
def _interpolation(op: ir.OpView) -> bool:
    """ACL interpolates between no more than two neighbours"""
    reads = Counter(tensor for tensor in ops.gathered(op) if is_float(dtype_of(tensor)))
    return max(reads.values(), default=0) <= 2


@_rule
def _groups(op: ir.OpView) -> bool:
    """ACL has no grouped convolution in NHWC other than depthwise"""
    return ops.name_of(op) != "nn.conv" or 1 in (shape_of(op.weight)[0], shape_of(op.weight)[2])


@_rule
def _functions(op: ir.OpView) -> bool:
    """ACL has no such pointwise function"""
    return all(map(_has_function, ops.nested(op)))


def _has_function(scalar_op: ir.OpView) -> bool:
    name = ops.name_of(scalar_op)
    if name == "math.erf":  # ACL has it only inside GELU, which adds 1 to it
        return any(1 in map(ops.scalar_constant, user.operands) for user in ops.users(scalar_op.result))
    if name in (*_REMAINDERS, "arith.divsi", "arith.divui"):
        return dtype_of(scalar_op.result) == "index"
    return name in _POINTWISE or not name.startswith(("math.", "nn."))


def rejection(dispatch_ops: list[ir.OpView]) -> str | None:
    """Returns why a dispatch of these tensor ops is not ACL-friendly. Its anchor decides, or else all its ops."""
    deciding = [op for op in dispatch_ops if ops.is_anchor(op)] or dispatch_ops
    return next((check.__doc__ for op in deciding for check in _RULES if not check(op)), None)
