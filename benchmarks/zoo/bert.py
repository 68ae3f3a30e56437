"""MiniLM-L6 with seeded weights, node for node like the published export, for machines with no network."""

import numpy as np
import onnx
from onnx import helper

from zoo.builder import Builder, parameter

VOCABULARY = 30522
POSITIONS = 512
LAYERS = 6
HEADS = 12
HIDDEN = 384
INTERMEDIATE = 1536
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def minilm() -> onnx.ModelProto:
    b = Builder()
    mask = _additive_mask(b)
    x = _embeddings(b, "/embeddings")
    for layer in range(LAYERS):
        scope = f"/encoder/layer.{layer}"
        context = _attention(b, f"{scope}/attention/self", x, mask)
        x = _add_and_norm(b, f"{scope}/attention/output", context, HIDDEN, x)
        hidden = _linear(b, f"{scope}/intermediate/dense", x, HIDDEN, INTERMEDIATE)
        hidden = _gelu(b, f"{scope}/intermediate/intermediate_act_fn", hidden)
        x = _add_and_norm(b, f"{scope}/output", hidden, INTERMEDIATE, x)
    tokens = ["batch_size", "sequence_length"]
    inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.INT64, tokens) for name in INPUTS]
    output = helper.make_tensor_value_info("last_hidden_state", onnx.TensorProto.FLOAT, [*tokens, HIDDEN])
    return b.model("minilm", inputs, output, opset=11)


def _additive_mask(b: Builder) -> str:
    mask = b.op("", "Unsqueeze", b.op("", "Unsqueeze", "attention_mask", axes=[1]), axes=[2])
    mask = b.op("", "Cast", mask, to=onnx.TensorProto.FLOAT)
    padding = b.op("", "Sub", b.constant("", 1.0), mask)
    return b.op("", "Mul", padding, b.constant("", float(np.finfo(np.float32).min)))


def _embeddings(b: Builder, scope: str) -> str:
    def lookup(table: str, rows: int, indices: str) -> str:
        weight = b.normal(parameter(scope, f"{table}.weight"), (rows, HIDDEN), 0.05)
        return b.op(f"{scope}/{table}", "Gather", weight, indices)

    length = _dimension(b, scope, "input_ids", 1)
    start = b.constant(scope, [0])
    end = b.op(scope, "Unsqueeze", length, axes=[0])
    positions = b.weight(parameter(scope, "position_ids"), np.arange(POSITIONS, dtype=np.int64)[None])
    positions = b.op(scope, "Slice", positions, start, end, b.constant(scope, [1]), b.constant(scope, [1]))
    words = lookup("word_embeddings", VOCABULARY, "input_ids")
    x = b.op(scope, "Add", words, lookup("token_type_embeddings", 2, "token_type_ids"))
    x = b.op(scope, "Add", x, lookup("position_embeddings", POSITIONS, positions))
    return _layer_norm(b, f"{scope}/LayerNorm", x)


def _attention(b: Builder, scope: str, x: str, mask: str) -> str:
    heads = [HEADS, HIDDEN // HEADS]
    query = _linear(b, f"{scope}/query", x, HIDDEN, HIDDEN)
    key = _reshape(b, scope, _linear(b, f"{scope}/key", x, HIDDEN, HIDDEN), heads)
    value = _reshape(b, scope, _linear(b, f"{scope}/value", x, HIDDEN, HIDDEN), heads)
    value = b.op(scope, "Transpose", value, perm=[0, 2, 1, 3])
    query = b.op(scope, "Transpose", _reshape(b, scope, query, heads), perm=[0, 2, 1, 3])
    scores = b.op(scope, "MatMul", query, b.op(scope, "Transpose", key, perm=[0, 2, 3, 1]))
    scores = b.op(scope, "Add", b.op(scope, "Div", scores, b.constant(scope, heads[1] ** 0.5)), mask)
    context = b.op(scope, "MatMul", b.op(scope, "Softmax", scores, axis=3), value)
    return _reshape(b, scope, b.op(scope, "Transpose", context, perm=[0, 2, 1, 3]), [HIDDEN])


def _add_and_norm(b: Builder, scope: str, x: str, features: int, residual: str) -> str:
    x = b.op(scope, "Add", _linear(b, f"{scope}/dense", x, features, HIDDEN), residual)
    return _layer_norm(b, f"{scope}/LayerNorm", x)


def _linear(b: Builder, scope: str, x: str, features: int, width: int) -> str:
    weight = b.normal(f"onnx::MatMul{scope}", (features, width), features**-0.5)
    bias = b.normal(parameter(scope, "bias"), [width], 0.05)
    return b.op(scope, "Add", bias, b.op(scope, "MatMul", x, weight))


def _layer_norm(b: Builder, scope: str, x: str) -> str:
    x = b.op(scope, "Sub", x, b.op(scope, "ReduceMean", x, axes=[-1]))
    variance = b.op(scope, "ReduceMean", b.op(scope, "Pow", x, b.constant(scope, 2.0)), axes=[-1])
    x = b.op(scope, "Div", x, b.op(scope, "Sqrt", b.op(scope, "Add", variance, b.constant(scope, 1e-12))))
    x = b.op(scope, "Mul", x, b.normal(parameter(scope, "weight"), [HIDDEN], 0.1, 1.0))
    return b.op(scope, "Add", x, b.normal(parameter(scope, "bias"), [HIDDEN], 0.05))


def _gelu(b: Builder, scope: str, x: str) -> str:
    erf = b.op(scope, "Erf", b.op(scope, "Div", x, b.constant(scope, 2**0.5)))
    x = b.op(scope, "Mul", x, b.op(scope, "Add", erf, b.constant(scope, 1.0)))
    return b.op(scope, "Mul", x, b.constant(scope, 0.5))


def _reshape(b: Builder, scope: str, x: str, trailing: list[int]) -> str:
    """Keeps the batch and the length, which the graph reads from `x` as it runs."""
    leading = [_dimension(b, scope, x, axis) for axis in (0, 1)]
    sizes = [b.op(scope, "Unsqueeze", size, axes=[0]) for size in leading]
    sizes += [b.constant(scope, [size]) for size in trailing]
    return b.op(scope, "Reshape", x, b.op(scope, "Concat", *sizes, axis=0))


def _dimension(b: Builder, scope: str, x: str, axis: int) -> str:
    return b.op(scope, "Gather", b.op(scope, "Shape", x), b.constant(scope, axis), axis=0)
