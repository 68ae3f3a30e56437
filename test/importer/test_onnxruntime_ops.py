"""The ops that onnxruntime's own tools write, held against onnxruntime."""

import numpy as np
import pytest
from support.onnx_graphs import check, random, run, single

import texelc

X, IMAGE = random(2, 5, 8), random(1, 4, 6, 6)
SKIP, GAMMA, BETA, BIAS = random(2, 5, 8, seed=1), *random(3, 8)
IDS = np.int32([[3, 0, 6, 1, 1], [2, 5, 4, 0, 0]])
TABLES = random(7, 8), random(9, 8)
PADDED = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def microsoft(op_type, *operands, **keywords):
    return single(f"com.microsoft.{op_type}", *operands, **keywords)


def case(op_type, *operands, **keywords):
    return pytest.param(*microsoft(op_type, *operands, **keywords), id=op_type)


FUSED = [
    case("Gelu", X),
    case("BiasGelu", X, BIAS),
    case("FastGelu", X, BIAS),
    case("QuickGelu", X),
    case("FusedConv", IMAGE, random(4, 2, 3, 3), random(4), group=2, activation="Clip", activation_params=[0.0, 2.0]),
    case("FusedConv", IMAGE, random(4, 4, 3, 3), None, -IMAGE, pads=[1] * 4, activation="Relu"),
    case("FusedGemm", X[0], random(3, 8), random(3), transB=1, activation="LeakyRelu", activation_alpha=0.3),
    case("FusedMatMul", X, SKIP, fed=2, transB=1, alpha=0.5),
    case("FusedMatMul", random(4, 2, 3), random(4, 2, 5), fed=2, transA=1, transBatchA=1, transBatchB=1),
    case("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, fed=2, outputs=4),
    case("SkipLayerNormalization", X, SKIP[0], GAMMA, epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS, fed=2, outputs=4),
    case("EmbedLayerNormalization", IDS, IDS % 2, *TABLES, random(2, 8), GAMMA, BETA, PADDED, fed=8, outputs=3),
    case("EmbedLayerNormalization", IDS, None, *TABLES, None, GAMMA, BETA, None, IDS[:1], outputs=2),
    pytest.param(*single("LayerNormalization", X, GAMMA, BETA, opset=11), id="LayerNormalization"),
    pytest.param(*single("SimplifiedLayerNormalization", X, GAMMA, outputs=2), id="SimplifiedLayerNormalization"),
]


@pytest.mark.parametrize(("model", "feeds"), FUSED)
def test_fused_ops_match_onnxruntime(model, feeds):
    check(model, feeds)


@pytest.mark.parametrize(
    ("made", "error", "message"),
    [
        (microsoft("Tokenizer", X), texelc.UnsupportedError, "com.microsoft.Tokenizer"),
        (microsoft("Gelu", X, fast=1), texelc.UnsupportedError, "the attribute fast"),
        (microsoft("QuickGelu", X, X), texelc.UnsupportedError, "has 2 inputs"),
        (microsoft("FusedGemm", X[0], X[0].T, activation="Affine"), texelc.UnsupportedError, "activation Affine"),
        (microsoft("SkipLayerNormalization", X, None, GAMMA), texelc.ModelError, "the input skip is missing"),
    ],
)
def test_what_is_lacking_is_named(made, error, message):
    with pytest.raises(error, match=message):
        run(*made)
