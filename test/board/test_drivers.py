"""An artifact and its C are right under drivers that have the habits of real boards."""

import functools

import checks
import models
import numpy as np
import onnx
import pytest
from support import awkward, boards, exported
from support.comparison import model_path
from support.onnx_graphs import graph, random, reference
from zoo import quantized
from zoo.llama import Llama

import texelc
from texelc.tools.common.reference import outline
from texelc.tools.common.tolerances import Tolerances

DECODER = Llama(layers=1, hidden=256, heads=4, kv_heads=2, depth=64, inner=384, vocabulary=200)


def half_cnn(folder, target):
    source, feeds = boards.cnn()
    return texelc.compile(source, target=target, precision="fp16"), [feeds], [reference(source, feeds)], 1e-2


def byte_cnn(folder, target):
    """Another runtime may round any code the other way, so the result may be off by two of its 255 steps."""
    source, feeds = boards.cnn()
    onnx.save(source, folder / "float.onnx")
    quantized.static(folder / "float.onnx", file := folder / "bytes.onnx", [feeds], "qdq")
    (expected,) = reference(str(file), feeds)
    step = np.ptp([0, *expected.flat]) / 255 / np.abs(expected).max()
    return texelc.compile(file, target=target), [feeds], [[expected]], 2.01 * step


def detector(folder, target):
    source, runs = boards.detector(), [{"images": random(1, 3, 64, 64, seed=seed)} for seed in range(4)]
    return texelc.compile(source, target=target), runs, [reference(source, feeds) for feeds in runs], 1e-4


def decoder(folder, target):
    DECODER.save(file := folder / "model.onnx")
    tokens = np.random.default_rng(0).integers(0, DECODER.vocabulary, (1, 13))

    def feeds(start, end):
        return {"input_ids": tokens[:, start:end], "attention_mask": np.ones((1, end), np.int64)}

    empty = dict.fromkeys(["past_key_0", "past_value_0"], np.zeros((1, 2, 0, 64), np.float16))
    logits, spans = reference(str(file), feeds(0, 13) | empty)[0], [(0, 9), *((end - 1, end) for end in range(10, 14))]
    shapes = {"input_ids": (1, range(1, 17)), "past_key_0": (1, 2, range(0, 33), 64)}
    shapes["attention_mask"] = 1, range(1, 49)
    options = {"precision": "fp16", "quantize": "int4", "state": "auto"}
    with pytest.warns(match="cannot run on"):  # on a mask that is shorter than the tokens
        model = texelc.compile(file, target=target, shapes=shapes, **options)
    return model, [feeds(*span) for span in spans], [[logits[:, slice(*span)]] for span in spans], 1e-2


def mobilenet(name, precision, folder, target):
    """The tolerance is that of `texelc run --check`."""
    file, feeds = model_path(name), models.feeds(name)
    model = texelc.compile(file, target=target, shapes={"input": (1, 3, 224, 224)}, precision=precision)
    expected = checks.reference(file, feeds)
    return model, [feeds], [expected], Tolerances(None, precision, outline(file)).allowed("logits", expected[0])


MODELS = {each.__name__: each for each in (half_cnn, byte_cnn, detector, decoder)}
MODELS["half_mobilenet"] = functools.partial(mobilenet, "mobilenetv2", "fp16")
MODELS["byte_mobilenet"] = functools.partial(mobilenet, "mobilenetv2-qdq", "fp32")
QUICK = {("old-mali", "half_cnn")}


def under(habits, model, runs, folder):
    """Returns the outputs, warnings and counts of Python, and then of C. Their bits must be the same."""
    model.save(folder / "m.texelc")
    python = awkward.run(habits, boards.in_python, folder / "m.texelc", runs)
    c = awkward.run(habits, boards.in_c, exported.build(model, folder), runs, model.has_state, in_c=True)
    for own, other in zip(python[0], c[0], strict=True):
        exported.assert_same_bits(other, own)
    return python, c


@pytest.mark.parametrize(
    ("board", "name"),
    [
        pytest.param(board, name, marks=[] if (board, name) in QUICK else [pytest.mark.slow])
        for board in awkward.BOARDS
        for name in MODELS
    ],
)
def test_models_are_right_from_python_and_from_c(board, name, tmp_path):
    habits = awkward.BOARDS[board]
    model, runs, expected, tolerance = MODELS[name](tmp_path, habits.target)
    for outputs, warnings, counts in under(habits, model, runs, tmp_path):
        assert counts["launches"] and len(warnings) <= 1
        for own, wanted in zip(outputs, expected, strict=True):
            assert checks.relative_error([each.astype("f") for each in own.values()], wanted) <= tolerance
        if (board, name) == ("old-mali", "half_cnn"):
            assert "work-groups of" in warnings[0]


@pytest.mark.parametrize(
    ("board", "target", "form", "warns"),
    [
        ("rk3588", "mali-g610", "arm_dots", True),
        pytest.param("pixel", "mali-g610", "khronos_dots", False, marks=pytest.mark.slow),
        pytest.param("adreno", "adreno-650", "qualcomm_dots", False, marks=pytest.mark.slow),
        pytest.param("old-mali", "mali-g610", None, True, marks=pytest.mark.slow),
    ],
)
def test_each_driver_takes_its_own_dot_product_and_divides_exactly(board, target, form, warns, tmp_path, monkeypatch):
    """The bare quotient shows that the driver is inexact, and its floor that texelc mends that."""
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path))
    codes, whole = np.random.default_rng(0).integers(0, 256, (8, 64), np.uint8), np.arange(64, dtype="f")
    feeds = {"x": codes, "a": 41 * whole, "b": np.full(64, 41, "f"), "c": np.full(64, 41, "f")}
    weight = np.random.default_rng(1).integers(-128, 128, (64, 16), np.int8)
    source = graph("y = MatMulInteger(x, w) q = Div(a, b) r = Div(a, c) z = Floor(r)", feeds, "y q z", w=weight)
    for (outputs,), warnings, counts in under(
        awkward.BOARDS[board], texelc.compile(source, target=target), [feeds], tmp_path
    ):
        np.testing.assert_array_equal(outputs["y"], codes.astype(int) @ weight)
        np.testing.assert_array_equal(outputs["z"], whole)
        assert (outputs["q"] != whole).any()
        assert [name for name in counts if name.endswith("dots") and counts[name]] == [form] * bool(form)
        assert len(warnings) == warns
