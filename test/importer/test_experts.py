"""MoE and QMoE against onnxruntime, and against numpy in the forms that its CPU kernels lack."""

from dataclasses import replace

import numpy as np
import pytest
from support.onnx_graphs import check, parsed, random, reference, rounded, run, single

import texelc
from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime.opencl import description

EXPERTS, HIDDEN, INNER = 5, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def tokens_and_logits(*shape, dtype="float32"):
    """The logits are whole numbers, so some are equal."""
    return random(*shape, HIDDEN, dtype=dtype), random(int(np.prod(shape)), EXPERTS).round().astype(dtype)


def floats(fused=False, hidden=HIDDEN):
    first = INNER * (1 + fused)
    weights = random(EXPERTS, first, hidden) / 8, random(EXPERTS, hidden, INNER) / 8
    return weights[0], random(EXPERTS, first), weights[1], random(EXPERTS, hidden)


def packed(outputs, inputs, bits, block, dtype="float32"):
    """Returns codes, scales, a bias and zero points."""
    rng, counts = np.random.default_rng(outputs), (EXPERTS, outputs, inputs // block) if block else (EXPERTS, outputs)
    codes = rng.integers(0, 256, (EXPERTS, outputs, inputs * bits // 8), np.uint8)
    zeros = rng.integers(0, 256, (*counts[:-1], -(-counts[-1] * bits // 8)), np.uint8)
    return codes, (rng.uniform(0.2, 0.4, counts) / 2**bits).astype(dtype), random(EXPERTS, outputs, dtype=dtype), zeros


def qmoe(tokens, bits=4, block=32, has_zeros=False, shares=None, dtype="float32", **attributes):
    first = packed(INNER * (1 + ("swiglu_fusion" in attributes)), HIDDEN, bits, block, dtype)
    second = packed(HIDDEN, INNER, bits, block, dtype)
    rest = [None] * 3 + [each[3] if has_zeros else None for each in (first, second)] + [None, shares]
    operands = *tokens_and_logits(tokens, dtype=dtype), *first[:3], *second[:3], *rest
    sizes = {"expert_weight_bits": bits, "k": 2} | ({"block_size": block} if block else {})
    return single("com.microsoft.QMoE", *operands, fed=2, **sizes | attributes)


def on(target):
    return target and replace(BUILT_IN[target], alignment=512, image_pitch_alignment=0, features=("fp16",))


@pytest.mark.parametrize(
    ("shape", "attributes", "target"),
    [
        ((1,), {"k": 2}, None),
        ((2, 19), {"k": 3, "normalize_routing_weights": 1} | CLAMPED, None),
        ((7,), {"activation_type": "gelu"}, None),
        ((1,), {"k": 5, "activation_type": "identity"}, "desktop-gpu"),
        ((61,), {"k": 2} | SWIGLU, "desktop-gpu"),
        ((23,), {"k": 2, "activation_type": "silu"}, "mali-g610"),
    ],
)
def test_float_experts(device, shape, attributes, target):
    operands = *tokens_and_logits(*shape), *floats("swiglu_fusion" in attributes)
    check(*single("com.microsoft.MoE", *operands, fed=2, **attributes), device=device, target=on(target))


def test_weights_that_are_fed_or_in_the_older_shape(device):
    first, bias, second, _ = floats()
    operands = (
        *tokens_and_logits(9),
        first.reshape(EXPERTS, HIDDEN, INNER),
        bias,
        second.reshape(EXPERTS, INNER, HIDDEN),
    )
    for fed in 2, 5:
        check(*single("com.microsoft.MoE", *operands, fed=fed, k=2), device=device)


@pytest.mark.parametrize(
    ("tokens", "options", "target"),
    [
        (1, CLAMPED, None),
        (40, {"has_zeros": True, "normalize_routing_weights": 1}, None),
        (9, {"bits": 8, "block": 0, "has_zeros": True}, None),
        (9, {"bits": 2, "block": 16} | SWIGLU, None),
        (6, {"block": 0, "has_zeros": True, "shares": random(6, EXPERTS)}, None),
        (6, {"shares": random(6, EXPERTS), "normalize_routing_weights": 1}, "desktop-gpu"),
        (50, SWIGLU, "desktop-gpu"),
        (17, {"has_zeros": True}, "adreno-650"),
    ],
)
def test_quantised_experts(device, tokens, options, target):
    check(*qmoe(tokens, **options), device=device, target=on(target))


@pytest.mark.parametrize("target", [None, "mali-g610"])
def test_experts_in_half(device, target):
    check(*qmoe(20, dtype="float16", **SWIGLU), tolerance=1e-2, device=device, target=on(target), precision="fp16")


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("attributes", "activate"),
    [
        ({"activation_type": "silu"}, lambda gate, other: silu(gate) * other),
        (
            {"activation_type": "swiglu", "swiglu_fusion": 2, "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda gate, other: np.minimum(silu(gate), 0.5) * other.clip(-0.5, 0.5),
        ),
        (
            {"activation_type": "geglu", "swiglu_fusion": 2},
            lambda gate, other: gate / 2 * (1 + np.tanh((gate + 0.044715 * gate**3) * np.sqrt(2 / np.pi))) * other,
        ),
    ],
)
def test_the_forms_of_onnxruntimes_gpu_kernels(device, attributes, activate):
    (x, logits), (both, bias, second, last_bias) = (random(6, HIDDEN), random(6, EXPERTS)), floats(fused=True)
    inner = activate(*np.split(np.einsum("th,eih->tei", x, both) + bias, 2, axis=2))
    shares = np.where(logits >= np.sort(logits)[:, -2:-1], np.exp(logits) / np.exp(logits).sum(1, keepdims=True), 0)
    expected = np.einsum("te,teh->th", shares, np.einsum("tei,ehi->teh", inner, second) + last_bias).astype(np.float32)
    weights = [both, bias, second, last_bias]
    if "swiglu_fusion" not in attributes:
        weights = [both[:, :INNER], bias[:, :INNER], second, last_bias, both[:, INNER:], bias[:, INNER:]]
    check(*single("com.microsoft.MoE", x, logits, *weights, fed=2, k=2, **attributes), [expected], device=device)


def test_the_weights_of_other_experts_are_not_read(device):
    (x, logits), weights = tokens_and_logits(12), [each.copy() for each in floats()]
    logits[:, 3] = -9
    expected = reference(*single("com.microsoft.MoE", x, logits, *weights, fed=2, k=2))
    for each in weights:
        each[3] = np.nan
    model, feeds = single("com.microsoft.MoE", x, logits, *weights, fed=2, k=2)
    check(model, feeds, expected, device=device)
    assert texelc.compile(model, device).stats()["flops"] < 1.2 * 12 * 2 * (4 * HIDDEN * INNER)


def test_a_decoder_of_experts_runs_at_any_length_and_in_batches(device):
    text = f"""g (float[1, n, {HIDDEN}] x, float[1, p, {HIDDEN}] past) => (y, float[1, t, {HIDDEN}] present) {{
        present = Concat<axis = 1>(past, x)  mean = ReduceMean(present, one)  h = Add(x, mean)
        scores = MatMul(h, router)  logits = Reshape(scores, rows)
        y = com.microsoft.MoE<k = 2, activation_type = "swiglu", swiglu_fusion = 1>(h, logits, w1, b1, w2, b2)
    }}"""
    weights = dict(zip(("w1", "b1", "w2", "b2"), floats(fused=True), strict=True))
    source = parsed(text, one=[1], rows=[-1, EXPERTS], router=random(HIDDEN, EXPERTS), **weights)
    model = texelc.compile(source, device, state="auto")
    states, pasts = [model.new_state() for _ in range(7)], [np.zeros((1, 0, HIDDEN), np.float32)] * 7
    for counts in [40, 1, 2, 3, 90, 2, 2], [1] * 7:
        feeds = [{"x": random(1, count, HIDDEN, seed=seed)} for seed, count in enumerate(counts)]
        for number, result in enumerate(model.run_batch(feeds, states)):
            expected, pasts[number] = reference(source, feeds[number] | {"past": pasts[number]})
            np.testing.assert_allclose(result["y"], expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_quantize_packs_the_weights_of_experts(device):
    model, feeds = single("com.microsoft.MoE", *tokens_and_logits(3), *floats(), fed=2, k=2)
    check(model, feeds, tolerance=1e-2, device=device, quantize="int8")
    sizes = [texelc.compile(model, device, quantize=each).stats()["weight_bytes"] for each in (None, "int8")]
    assert sizes[1] < sizes[0] / 3


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"k": 6}, "k is 6, but there are 5 experts"),
        ({"use_sparse_mixer": 1}, "use_sparse_mixer is not supported"),
        ({"quant_type": "fp4"}, 'quant_type "fp4" is not supported'),
        ({"activation_type": "swiglu", "swiglu_fusion": 2}, "set weights_prepacked to 0"),
        ({"activation_type": "swiglu"}, "needs either a swiglu_fusion or fc3"),
        ({"activation_type": "tanh"}, "activation_type is 'tanh'"),
        ({"block_size": 16}, r"fc1_scales has the shape \[5, 96, 2\], but needs \[5, 96, 4\]"),
        ({"fc1_expert_weight_bits": 3}, "weights of 3 bits are not supported"),
    ],
)
def test_a_bad_node_is_named(device, attributes, message):
    with pytest.raises(texelc.Error, match=f'QMoE "node".*{message}'):
        run(*qmoe(2, **attributes), device=device)


@pytest.mark.parametrize("tokens", [1, 21])
def test_experts_that_may_round_their_input(device, tokens):
    if not description.describe(device).has("x86_avx2"):
        pytest.skip("the driver reaches no instructions that multiply bytes")

    def product(x, outputs):
        codes, scales, bias, _ = packed(outputs, x.shape[2], 4, 32)
        weights = np.stack([codes & 15, codes >> 4], -1).reshape(EXPERTS, outputs, -1) - np.float32(8)
        return np.einsum("tei,eoi->teo", rounded(x), weights * scales.repeat(32, 2)) + bias

    model, feeds = qmoe(tokens, accuracy_level=4, k=1)
    x, logits = feeds.values()
    results = product(product(x[:, None].repeat(EXPERTS, 1), INNER).clip(0), HIDDEN)
    check(model, feeds, [results[np.arange(tokens), EXPERTS - 1 - logits[:, ::-1].argmax(1)]], device=device)
