"""The ops that onnxruntime's own tools write, held against onnxruntime."""

import numpy as np
import pytest
from support.onnx_graphs import check, random, reference, run, single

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
    case("FusedConv", IMAGE, random(4, 4, 1, 1), activation="Tanh", activation_params=[0.0, 2.0]),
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


WEIGHTS, PAST = (random(8, 24) / 3, random(24)), random(2, 2, 2, 3, 4)
SCORES, COS, SIN = random(2, 2, 5, 5), np.cos(random(12, 8)), np.sin(random(12, 8))
CODES = random(2, 5, 8, dtype="int8").astype("uint8") % 20, random(8, 24, dtype="int8")
STEPS = np.float32(0.05), np.abs(random(24)) / 9
LOWEST = float(np.finfo(np.float32).min)
CAUSAL = {"num_heads": 2, "unidirectional": 1}


def grouped(new, past, lasts, *rest, packed=False, new_keys=None, outputs=3, **attributes):
    """Four query heads over two key heads, with `past` rows in the caches."""
    projections = [random(len(lasts), new, width, seed=seed) for seed, width in enumerate((64, 32, 32))]
    projections[1:] = (each[:, :new_keys] for each in projections[1:])
    inputs = [np.concatenate(projections, 2), None, None] if packed else projections
    caches = random(2, len(lasts), 2, past, 16)
    lengths = np.int32(lasts), np.int32(max(lasts) + 1)
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    return case("GroupQueryAttention", *inputs, *caches, *lengths, *rest, fed=7, outputs=outputs, **attributes)


ATTENTION = [
    case("Attention", X, *WEIGHTS, np.int32([5, 2]), None, SCORES, fed=4, num_heads=2),
    case("Attention", X, *WEIGHTS, np.int32([5, 4, 1, 2]), fed=4, num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.3),
    case("Attention", X, *WEIGHTS, PADDED * np.int32([[0], [1]]), fed=4, num_heads=2, mask_filter_value=-2.0),
    case("Attention", X, *WEIGHTS, np.tile(PADDED[:, 1:], 2), PAST, fed=5, outputs=2, num_heads=2, unidirectional=1),
    case("QAttention", *CODES, WEIGHTS[1], *STEPS, PADDED, np.uint8(9), np.zeros(24, "int8"), num_heads=2),
    case("MultiHeadAttention", X, SKIP[:, :3], random(2, 3, 4), random(20), np.int32([3, 1]), fed=5, num_heads=2),
    case("MultiHeadAttention", X, SKIP, -X, None, np.int32(SCORES[0] > -1), SCORES[:1], fed=6, num_heads=2),
    case("MultiHeadAttention", X, *PAST, random(24), fed=3, num_heads=2),
    case("MultiHeadAttention", X, SKIP, -X, None, None, None, *PAST, fed=8, outputs=3, num_heads=2, unidirectional=1),
    case("MultiHeadAttention", X[:, :1], SKIP, -X, fed=3, **CAUSAL),
    case("MultiHeadAttention", X[:, :3], SKIP, -X, fed=3, **CAUSAL),
    case("MultiHeadAttention", X, SKIP, -X, fed=3, num_heads=2, unidirectional=2),
    case("MultiHeadAttention", X, SKIP, -X, None, PADDED[:, ::-1], fed=5, mask_filter_value=LOWEST, **CAUSAL),
    case("MultiHeadAttention", X, SKIP, -X, None, None, np.float32(SCORES > 0) * LOWEST, fed=6, **CAUSAL),
    case("Attention", X, *WEIGHTS, np.int32([[0], [1]]), fed=4, num_heads=2, mask_filter_value=LOWEST),
    case("RotaryEmbedding", random(2, 5, 32), np.int64(IDS), COS, SIN, fed=2),
    case("RotaryEmbedding", random(2, 3, 5, 16), np.int64([4]), COS, SIN, fed=2, interleaved=1),
    case("RotaryEmbedding", random(2, 5, 40), np.int64(IDS), COS, SIN, fed=2, num_heads=2, rotary_embedding_dim=16),
    grouped(5, 0, [4, 4], COS, SIN, do_rotary=1),
    grouped(1, 6, [6, 3], COS, SIN, packed=True, do_rotary=1, rotary_interleaved=1),
    grouped(3, 10, [6], local_window_size=2, softcap=2.0),
    grouped(3, 4, [6], COS, SIN, np.int64([[7, 2, 9]]), random(1, 4, 3, 7), random(4), do_rotary=1),
    grouped(4, 0, [3], COS, SIN, np.int64([[3, 4, 5, 6]]), do_rotary=1, smooth_softmax=1),
    grouped(3, 2, [4], causal=0),
    grouped(4, 4, [3], COS, SIN, new_keys=0, do_rotary=1),
    grouped(1, 8, [5, 2], new_keys=0, local_window_size=4),
]


@pytest.mark.parametrize(("model", "feeds"), ATTENTION)
def test_attention_ops_match_onnxruntime(model, feeds):
    check(model, feeds)


def test_a_layer_that_shares_a_cache_needs_no_present():
    """The reference has all outputs, since onnxruntime 1.30 crashes without them."""
    lone, whole = (grouped(2, 6, [5], new_keys=0, outputs=count).values for count in (1, 3))
    np.testing.assert_allclose(run(*lone)[0], reference(*whole)[0], atol=1e-5)


@pytest.mark.parametrize("attributes", [{}, {"smooth_softmax": 1}])
def test_grouped_attention_reads_nothing_of_a_prompts_padding(attributes):
    model, feeds = grouped(4, 0, [3, 1], **attributes).values
    expected = reference(model, feeds)[0]
    feeds["x1"][1, 2:], feeds["x2"][1, 2:] = np.nan, np.inf
    np.testing.assert_allclose(run(model, feeds)[0], expected, atol=1e-5)


def test_a_norm_in_onnxruntimes_form_gives_the_type_of_its_scale():
    check(*single("LayerNormalization", X, GAMMA.astype("float16"), opset=11), tolerance=2e-3)


def test_attention_reads_its_past_even_if_nothing_reads_its_present():
    model, feeds = grouped(1, 2, [2]).values
    del model.graph.output[1:]
    check(model, feeds)


def test_packed_heads_mean_what_separate_ones_do():
    """onnxruntime takes the packed forms only on a GPU."""
    parts = X, SKIP, -X
    packed = np.stack([each.reshape(2, 5, 2, 4) for each in parts], 3)
    expected = reference(*microsoft("MultiHeadAttention", *parts, num_heads=2))
    check(*microsoft("MultiHeadAttention", packed, num_heads=2), expected)
    check(*microsoft("MultiHeadAttention", X, packed[:, :, :, 1:], num_heads=2), expected)


@pytest.mark.parametrize(
    ("made", "error", "message"),
    [
        (microsoft("Tokenizer", X), texelc.UnsupportedError, "com.microsoft.Tokenizer"),
        (microsoft("Gelu", X, fast=1), texelc.UnsupportedError, "the attribute fast"),
        (microsoft("QuickGelu", X, X), texelc.UnsupportedError, "has 2 inputs"),
        (microsoft("FusedGemm", X[0], X[0].T, activation="Affine"), texelc.UnsupportedError, "activation Affine"),
        (microsoft("SkipLayerNormalization", X, None, GAMMA), texelc.ModelError, "the input skip is missing"),
        (microsoft("Attention", X, *WEIGHTS), texelc.ModelError, "the attribute num_heads is missing"),
        (microsoft("Attention", X, *WEIGHTS, num_heads=2, do_rotary=1), texelc.UnsupportedError, "do_rotary"),
        (grouped(1, 2, [2], *[None] * 5, BIAS).values, texelc.UnsupportedError, "the input k_scale"),
        (grouped(3, 2, [3], new_keys=2).values, texelc.UnsupportedError, "2 new keys for 3 queries"),
        (grouped(3, 2, [4], local_window_size=0).values, texelc.UnsupportedError, "local_window_size of 0"),
        (grouped(1, 2, [2], outputs=1).values, texelc.UnsupportedError, "without the outputs present_key"),
        (grouped(1, 2, [2], new_keys=0).values, texelc.ModelError, "past_key lacks some of 3 keys"),
        (
            microsoft("MultiHeadAttention", X, X, X, None, None, None, *PAST, num_heads=2),
            texelc.UnsupportedError,
            "without the outputs present_key",
        ),
        (
            microsoft(
                "RotaryEmbedding", random(2, 5, 32), np.int64([0]), COS, SIN, num_heads=2, rotary_embedding_dim=8
            ),
            texelc.UnsupportedError,
            "a cos_cache of 8 columns",
        ),
    ],
)
def test_what_is_lacking_is_named(made, error, message):
    with pytest.raises(error, match=message):
        run(*made)
