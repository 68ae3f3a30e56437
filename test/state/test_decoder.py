"""A small decoder in the form that onnxruntime-genai writes, with its weights in a file beside it."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from support.counting import counting
from support.onnx_graphs import reference
from zoo.llama import Llama

import texelc
from texelc.compiler.settings.targets import BUILT_IN
from texelc.runtime.common import mapped

SMALL = Llama(layers=2, hidden=256, heads=4, kv_heads=2, depth=64, inner=384, vocabulary=200)
TOKENS = np.random.default_rng(0).integers(0, SMALL.vocabulary, (1, 12))


@pytest.fixture
def file(tmp_path):
    SMALL.save(tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def feeds_for(start, end):
    return {"input_ids": TOKENS[:, start:end], "attention_mask": np.ones((1, end), np.int64)}


def expected_logits(file):
    pasts = [each.name for each in onnx.load(file).graph.input if each.name.startswith("past")]
    empty = dict.fromkeys(pasts, np.zeros((1, SMALL.kv_heads, 0, SMALL.depth), np.float16))
    return reference(str(file), feeds_for(0, 12) | empty)[0].astype(np.float32)


@pytest.mark.parametrize(
    ("target", "quantize"), [(None, "int4"), ("desktop-gpu", None), ("adreno-650", "int4"), ("mali-g610", "int8")]
)
def test_a_prompt_and_its_tokens_give_the_logits_of_the_whole_text(device, file, target, quantize):
    options = {"state": "auto", "last_position": ["logits"], "precision": "fp16", "quantize": quantize}
    target = target and replace(BUILT_IN[target], alignment=512, image_pitch_alignment=0, features=("fp16",))
    model, expected = texelc.compile(file, device, target, **options), expected_logits(file)
    state, tolerance = model.new_state(), (3e-2 if quantize == "int8" else 1e-2) * np.abs(expected).max()
    for start, end in (0, 9), (9, 10), (10, 11), (11, 12):
        logits = model.run(feeds_for(start, end), state=state)["logits"]
        np.testing.assert_allclose(logits[:, 0], expected[:, end - 1], rtol=0, atol=tolerance)
    with counting() as calls:
        state.truncate(11)
        model.run(feeds_for(11, 12), state=state)
    assert len(calls.launches) <= 6 * SMALL.layers + 12


def test_a_mapped_file_gives_the_same_logits_and_may_not_change(device, file, monkeypatch):
    monkeypatch.setattr(mapped, "LEAST_BYTES", 1)
    intact, changed = (texelc.compile(file, device, state="auto") for _ in range(2))
    expected, logits = expected_logits(file), intact.run(feeds_for(0, 12), state=intact.new_state())["logits"]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-2 * np.abs(expected).max())
    with file.with_suffix(".data").open("ab") as data:
        data.write(b"more")
    with pytest.raises(texelc.Error, match=r"model\.data has changed since the model was opened"):
        changed.run(feeds_for(0, 12), state=changed.new_state())
