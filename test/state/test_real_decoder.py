"""SmolLM2 as optimum exports it, against transformers. These tests need `pip install optimum-onnx`."""

import numpy as np
import pytest
from support.optimum import exported

import texelc

pytestmark = pytest.mark.clients
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def file():
    return exported(REPOSITORY, "text-generation-with-past") / "model.onnx"


def feeds_for(state, tokens):
    (rows, count), held = np.shape(tokens), state.length
    return {
        "input_ids": np.array(tokens),
        "attention_mask": np.ones((rows, held + count), np.int64),
        "position_ids": np.tile(np.arange(held, held + count), (rows, 1)),
    }


def beam_search(model, prompt, beams, steps):
    """Returns each beam's tokens, the likeliest first."""
    state, tokens, said, scores = model.new_state(), [prompt], np.array([prompt]), np.zeros(1)
    for _ in range(steps):
        logits = model.run(feeds_for(state, tokens), state)["logits"][:, -1].astype(np.float64)
        totals = scores[:, None] + logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        parents, chosen = np.unravel_index(np.argsort(-totals, axis=None)[:beams], totals.shape)
        state.select(parents)
        tokens, said, scores = chosen[:, None], np.column_stack([said[parents], chosen]), totals[parents, chosen]
    return said


def test_a_beam_search_gives_the_tokens_of_transformers(device, file):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    peer = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY).float()
    model = texelc.compile(file, device, state="auto", last_position=["logits"])
    for text, beams in ("The history of the printing press begins", 4), ("To bake bread, you first", 3):
        inputs = tokenizer(text, return_tensors="pt")
        search = {"num_beams": beams, "num_return_sequences": beams, "do_sample": False, "eos_token_id": None}
        expected = peer.generate(**inputs, max_new_tokens=32, **search).numpy()
        np.testing.assert_array_equal(beam_search(model, inputs["input_ids"][0].tolist(), beams, 32), expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 1e-2)])
def test_sixteen_states_give_the_logits_that_they_give_alone(device, file, precision, tolerance):
    model = texelc.compile(file, device, precision=precision, state="auto", last_position=["logits"])
    rng, longest, states = np.random.default_rng(0), model.new_state(), []
    for length in np.linspace(50, 2000, 16, dtype=int):
        model.run(feeds_for(longest, rng.integers(9, 9000, (1, length - longest.length - 9))), longest)
        states.append(state := longest.copy())
        model.run(feeds_for(state, rng.integers(9, 9000, (1, 9))), state)
    copies = [state.copy() for state in states]
    for _ in range(3):
        feeds = [feeds_for(state, rng.integers(9, 9000, (1, 1))) for state in states]
        for own, copy, result in zip(feeds, copies, model.run_batch(feeds, states), strict=True):
            expected = model.run(own, copy)["logits"]
            np.testing.assert_allclose(result["logits"], expected, rtol=0, atol=tolerance * np.abs(expected).max())
