"""onnxruntime's mixtures of experts. Each token takes a few experts, and only their weights are read."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from texelc.compiler.importer.lowering import codes, values
from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.registry import check, check_choice, check_rank, check_shape, op, refuse
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.sorting import picked, sorted_indices
from texelc.compiler.importer.lowering.values import Value, dtype_of, pointwise, reshape, size_of
from texelc.compiler.importer.ops.activations import gelu, relu, sigmoid
from texelc.compiler.importer.ops.blockwise import BYTE_ACCURACY, unpacked
from texelc.compiler.importer.ops.linear import swap_last
from texelc.compiler.importer.ops.norms import softmax_along
from texelc.compiler.ir import tensors
from texelc.dialects.types import is_float
from texelc.runtime.common.errors import UnsupportedError

_PLAIN: dict[str, Callable[[Scalar], Scalar]] = {
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "gelu": lambda x: gelu(x, "tanh"),
    "silu": lambda x: x * sigmoid(x),
    "identity": lambda x: x,
}
_LEAST_SHARE = 1e-8
"""onnxruntime skips an expert whose share in `router_weights` is no greater."""


@dataclass(frozen=True)
class _Layer:
    """This is one of the products that each expert has."""

    name: str
    weight: Callable[[tuple[int, int, int]], Value]
    """It gives the weights in this shape: experts, outputs and inputs."""
    bias: Value | None

    def apply(self, x: Value, chosen: Value, experts: int, outputs: int) -> Value:
        """Multiplies each row by the weight of its `chosen` expert."""
        operands = [x, swap_last(self.weight((experts, outputs, x.shape[1]))), chosen]
        y = tensors.build("nn.expert_matmul", (x.shape[0], outputs), dtype_of(x), [*map(values.tensor, operands), None])
        if self.bias is None:
            return y
        check_shape(self.bias, f"{self.name}_experts_bias", (experts, outputs))
        rows = reshape(self.bias, (experts, 1, outputs))  # A matrix would be taken for an embedding table.
        own = values.indexed(y.shape, y.dtype, lambda at, read, expert: read(expert(at[0]), 0, at[1]), rows, chosen)
        return pointwise(operator.add, y, own)


@dataclass(frozen=True)
class _Activation:
    kind: str
    fusion: int
    alpha: float
    beta: float
    limit: float
    clamps_after: int

    def check(self, has_third: bool) -> None:
        check_choice("activation_type", self.kind, (*_PLAIN, "swiglu", "geglu"))
        check_choice("swiglu_fusion", self.fusion, (0, 1, 2))
        if self.kind not in _PLAIN:
            check(self.is_fused != has_third, f"{self.kind} needs either a swiglu_fusion or fc3_experts_weights")

    @property
    def is_fused(self) -> bool:
        """Tells whether the first product gives both the gate and what that multiplies."""
        return self.kind not in _PLAIN and self.fusion > 0

    def _gated(self, gate: Scalar, other: Scalar) -> Scalar:
        gate, other = s.widen(gate), s.widen(other)
        if self.kind != "swiglu":
            return _PLAIN.get(self.kind, _PLAIN["gelu"])(gate) * other
        if self.limit == math.inf:
            return gate * sigmoid(gate * self.alpha) * (other + self.beta)
        gate = gate if self.clamps_after else s.minimum(gate, self.limit)
        opened = gate * sigmoid(gate * self.alpha)
        opened = s.minimum(opened, self.limit) if self.clamps_after else opened
        return opened * (s.clip(other, -self.limit, self.limit) + self.beta)

    def apply(self, first: Value, third: Value | None) -> Value:
        if self.is_fused:
            width = first.shape[1]
            spans = [(0, width, 2), (1, width, 2)] if self.fusion == 1 else [(0, width // 2), (width // 2, width)]
            first, third = (values.part(first, 1, *span) for span in spans)
        if third is None:
            return pointwise(lambda x: _PLAIN[self.kind](s.widen(x)), first)
        return pointwise(self._gated, first, third)


def _routing(logits: Value, k: int, normalises: bool, given: Value | None = None) -> tuple[Value, Value]:
    """Returns each token's `k` experts, and their shares of its result. Of two equal logits, the later wins."""
    experts = logits.shape[1]
    check(0 < k <= experts, f"k is {k}, but there are {experts} experts")
    from_end = sorted_indices(values.part(logits, 1, experts - 1, -1, -1), 1, k, descending=True)
    chosen, logits = pointwise(lambda place: experts - 1 - place, from_end), values.widened(logits)
    if given is None:
        shares = (
            softmax_along(picked(logits, 1, chosen), 1) if normalises else picked(softmax_along(logits, 1), 1, chosen)
        )
        return chosen, shares
    check_shape(given, "router_weights", logits.shape)
    shares = picked(values.widened(given), 1, chosen)
    if normalises:
        totals = reshape(values.reduce(shares, [1], "add"), (shares.shape[0], 1))
        shares = pointwise(lambda share, total: select(total.eq(0), 0, share / total), shares, totals)
    return chosen, pointwise(lambda share: select(share <= _LEAST_SHARE, 0, share), shares)


def _mixture(
    x: Value,
    logits: Value,
    route: Callable[[Value], tuple[Value, Value]],
    layers: list[_Layer],
    activation: _Activation,
    inner_elements: int,
) -> Value:
    """The second layer's weights have `inner_elements`, which gives the experts' width."""
    check_rank(x, "the input", 2, 3)
    check_rank(logits, "router_probs", 2, 2)
    check(is_float(dtype_of(x)), f"the input is {dtype_of(x)}, but must be a float")
    tokens, hidden, experts = math.prod(x.shape[:-1]), x.shape[-1], logits.shape[1]
    check_shape(logits, "router_probs", (tokens, experts))
    activation.check(len(layers) > 2)
    if not size_of(x):
        return x
    chosen, shares = route(logits)
    k, inner = chosen.shape[1], inner_elements // (experts * hidden)
    check(inner, f"fc2_experts_weights is too small for {experts} experts with {hidden} outputs")
    chosen = reshape(chosen, [tokens * k])
    rows = reshape(values.expand(reshape(x, (tokens, 1, hidden)), (tokens, k, hidden)), (tokens * k, hidden))
    first = layers[0].apply(rows, chosen, experts, inner * (1 + activation.is_fused))
    third = layers[2].apply(rows, chosen, experts, inner) if len(layers) > 2 else None
    results = reshape(layers[1].apply(activation.apply(first, third), chosen, experts, hidden), (tokens, k, hidden))
    weighted = pointwise(operator.mul, values.widened(results), reshape(shares, (tokens, k, 1)))
    return reshape(values.cast(values.reduce(weighted, [1], "add"), dtype_of(x)), x.shape)


def _check_weights(weights: Value, name: str, shape: tuple[int, int, int], bits: int = 8) -> None:
    """Older files name the last two axes the other way round, but lie in memory as the newer do."""
    experts, outputs, inputs = shape
    if weights.shape != (experts, inputs, outputs * bits // 8):
        check_shape(weights, f"{name}_experts_weights", (experts, outputs, inputs * bits // 8))


@op("com.microsoft.MoE")
def mixture_of_experts(
    x: Value,
    router_probs: Value,
    fc1_experts_weights: Value,
    fc1_experts_bias: Value | None,
    fc2_experts_weights: Value,
    fc2_experts_bias: Value | None = None,
    fc3_experts_weights: Value | None = None,
    fc3_experts_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    """In spite of its name, `router_probs` holds logits."""
    refuse(use_sparse_mixer=use_sparse_mixer)

    def layer(name: str, weights: Value, bias: Value | None) -> _Layer:
        def in_shape(shape: tuple[int, int, int]) -> Value:
            _check_weights(weights, name, shape)
            check(dtype_of(weights) == dtype_of(x), f"{name}_experts_weights must be {dtype_of(x)}, as the input is")
            return reshape(weights, shape)

        return _Layer(name, in_shape, bias)

    layers = [layer("fc1", fc1_experts_weights, fc1_experts_bias), layer("fc2", fc2_experts_weights, fc2_experts_bias)]
    if fc3_experts_weights is not None:
        layers.append(layer("fc3", fc3_experts_weights, fc3_experts_bias))
    activation = _Activation(
        activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    )

    def route(logits: Value) -> tuple[Value, Value]:
        return _routing(logits, k, normalize_routing_weights == 1)

    return _mixture(x, router_probs, route, layers, activation, size_of(fc2_experts_weights))


def _dequantized(
    name: str,
    parts: tuple[Value, Value | None, Value | None],
    bits: int,
    block: int,
    shape: tuple[int, int, int],
    dtype: str,
    rounds_input: bool,
) -> Value:
    """Returns weights from their codes, scales and zero points. Without a `block`, an output has one scale."""
    (weights, scales, zero_points), (experts, outputs, inputs) = parts, shape
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits are not supported, only those of 2, 4 or 8")
    _check_weights(weights, name, shape, bits)
    if scales is None:
        raise UnsupportedError(f"the input {name}_scales is missing")
    is_blocked = len(scales.shape) == 3
    check(
        not is_blocked or (block > 0 and inputs % block == 0), f"{name}_scales has blocks, which must divide {inputs}"
    )
    counts = (experts, outputs, inputs // block) if is_blocked else (experts, outputs)
    check_shape(scales, f"{name}_scales", counts)
    zeros: Value | int = 1 << bits - 1
    if zero_points is not None:
        zeros = reshape(unpacked(zero_points, f"{name}_zero_points", bits, counts), (*counts, 1)[:3])
    matrix = values.tensor(unpacked(weights, f"{name}_experts_weights", bits, shape))
    blocks = 1, 1, block if is_blocked else 1
    return codes.dequantized(matrix, reshape(scales, (*counts, 1)[:3]), zeros, blocks, dtype, rounds_input)


@op("com.microsoft.QMoE")
def quantized_mixture_of_experts(
    x: Value,
    router_probs: Value,
    fc1_experts_weights: Value,
    fc1_scales: Value | None,
    fc1_experts_bias: Value | None,
    fc2_experts_weights: Value,
    fc2_scales: Value | None = None,
    fc2_experts_bias: Value | None = None,
    fc3_experts_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_experts_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Value:
    """As in onnxruntime's CPU kernel, shares that come from `router_probs` are always normalised."""
    refuse(use_sparse_mixer=use_sparse_mixer, weights_prepacked=weights_prepacked == 1)
    if quant_type != "int":
        raise UnsupportedError(f'the quant_type "{quant_type}" is not supported, only "int"')
    is_for_cuda = fc3_experts_weights is not None or swiglu_fusion == 2 or activation_type in ("geglu", "relu2")
    if weights_prepacked and (is_for_cuda or swiglu_limit_after_activation):
        raise UnsupportedError(
            "only onnxruntime's CUDA kernel runs this form, and that takes its weights in a layout of its own. "
            "If they are plain rows of codes, set weights_prepacked to 0"
        )

    def layer(name: str, bits: int, bias: Value | None, *parts: Value | None) -> _Layer:
        def in_shape(shape: tuple[int, int, int]) -> Value:
            width, rounds = bits or expert_weight_bits, accuracy_level == BYTE_ACCURACY
            return _dequantized(name, parts, width, block_size, shape, dtype_of(x), rounds)  # type: ignore[arg-type]

        return _Layer(name, in_shape, bias)

    layers = [
        layer("fc1", fc1_expert_weight_bits, fc1_experts_bias, fc1_experts_weights, fc1_scales, fc1_zero_points),
        layer("fc2", fc2_expert_weight_bits, fc2_experts_bias, fc2_experts_weights, fc2_scales, fc2_zero_points),
        layer("fc3", fc3_expert_weight_bits, fc3_experts_bias, fc3_experts_weights, fc3_scales, fc3_zero_points),
    ][: 2 if fc3_experts_weights is None else 3]
    activation = _Activation(
        activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    )

    def route(logits: Value) -> tuple[Value, Value]:
        return _routing(logits, k, router_weights is None or normalize_routing_weights == 1, router_weights)

    elements = size_of(fc2_experts_weights) * 8 // max(1, fc2_expert_weight_bits or expert_weight_bits)
    return _mixture(x, router_probs, route, layers, activation, elements)
