"""Activation functions. Each is a function of one element, which the recurrent ops also use."""

import functools
import math
from collections.abc import Callable
from typing import Any

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.registry import Site, check_choice, number, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Value, dtype_of, full, pointwise
from texelc.runtime.common.errors import UnsupportedError

Activation = Callable[..., Scalar]


def _activation(op_type: str) -> Callable[[Activation], Activation]:
    def register(function: Activation) -> Activation:
        @op(op_type)
        @functools.wraps(function)
        def lower(x: Value, **attributes: Any) -> Value:
            return pointwise(lambda element: function(s.widen(element), **attributes), x)

        return function

    return register


@_activation("Relu")
def relu(x: Scalar) -> Scalar:
    return s.maximum(x, 0)


@_activation("LeakyRelu")
def leaky_relu(x: Scalar, alpha: float = 0.01) -> Scalar:
    return select(x < 0, x * alpha, x)


@_activation("ThresholdedRelu")
def thresholded_relu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return select(x > alpha, x, 0)


@_activation("Elu")
def elu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return select(x < 0, s.expm1(x) * alpha, x)


@_activation("Selu")
def selu(x: Scalar, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Scalar:
    return elu(x, alpha) * gamma


@_activation("Celu")
def celu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return select(x < 0, s.expm1(x / alpha) * alpha, x)


@_activation("Sigmoid")
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + s.exp(-x))


@_activation("HardSigmoid")
def hard_sigmoid(x: Scalar, alpha: float = 0.2, beta: float = 0.5) -> Scalar:
    return s.clip(x * alpha + beta, 0, 1)


@_activation("HardSwish")
def hard_swish(x: Scalar) -> Scalar:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


@_activation("Swish")
def swish(x: Scalar, alpha: float = 1.0) -> Scalar:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@_activation("Softplus")
def softplus(x: Scalar) -> Scalar:
    return relu(x) + s.log1p(s.exp(-abs(x)))


@_activation("Softsign")
def softsign(x: Scalar) -> Scalar:
    return x / (1 + abs(x))


@_activation("Mish")
def mish(x: Scalar) -> Scalar:
    return x * s.tanh(softplus(x))


@_activation("Gelu")
def gelu(x: Scalar, approximate: str = "none") -> Scalar:
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
    return x * 0.5 * (1 + s.erf(x * math.sqrt(0.5)))


@_activation("Shrink")
def shrink(x: Scalar, bias: float = 0.0, lambd: float = 0.5) -> Scalar:
    x = x if x.dtype == "float64" else x.cast("float32")
    return select(x < -lambd, x + bias, select(x > lambd, x - bias, 0))


@op("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return pointwise(lambda element, factor: select(element < 0, element * factor, element), x, slope)


@op("Dropout")
def dropout(
    data: Value, ratio: Value | float | None = None, training_mode: Value | None = None, *, seed: int = 0, site: Site
) -> list[Value]:
    if training_mode is not None and number(training_mode) and (ratio is None or number(ratio)):
        raise UnsupportedError("training mode draws random numbers: export the model for inference")
    return [data, full(data.shape, 1, "bool" if site.opset >= 10 else dtype_of(data))]
