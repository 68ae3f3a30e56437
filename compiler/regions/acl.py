"""Which dispatches the OpenCL back end of the Arm Compute Library has an operator for.

Each rule's docstring is the remark on a dispatch that breaks it.
"""

from collections.abc import Callable

from texelc.compiler.ir import ops
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, is_float, shape_of

_POINTWISE = frozenset(
    f"math.{name}"
    for name in [
        "absf",
        "absi",
        "erf",
        "exp",
        "expm1",
        "floor",
        "fma",
        "log",
        "log1p",
        "powf",
        "roundeven",
        "rsqrt",
        "sin",
        "sqrt",
        "tanh",
    ]
)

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
    """ACL computes on f32, f16 and quantised 8-bit tensors"""
    quantised = ops.traits_of(op).is_product and not is_float(dtype_of(op.result))
    return quantised or dtype_of(op.result) in ("float32", "float16", "int8")


@_rule
def _groups(op: ir.OpView) -> bool:
    """ACL has no grouped convolution in NHWC other than depthwise"""
    return ops.name_of(op) != "nn.conv" or 1 in (shape_of(op.weight)[0], shape_of(op.weight)[2])


@_rule
def _functions(op: ir.OpView) -> bool:
    """ACL has no such pointwise function"""
    return all(name in _POINTWISE for name in ops.body_names(op) if name.startswith(("math.", "nn.")))


def rejection(dispatch_ops: list[ir.OpView]) -> str | None:
    """Why a dispatch of these tensor ops is not ACL-friendly. Its anchor decides, or else all its ops."""
    deciding = [op for op in dispatch_ops if ops.is_anchor(op)] or dispatch_ops
    return next((check.__doc__ for op in deciding for check in _RULES if not check(op)), None)
