"""Times a language model with its cache on the device against onnxruntime, on an export from optimum or genai.

    python benchmarks/decoding.py smollm2/model.onnx

Both take the same tokens, and must agree on the likeliest next one. onnxruntime gives the logits of all positions.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import checks
import numpy as np
import race

import texelc

CONTEXTS, PROMPT, STEPS, ROUNDS = (128, 2048), 256, 8, 4

Step = Callable[[np.ndarray, int], np.ndarray]
"""Gives the last logits for some tokens that follow so many earlier ones, and forgets any later ones."""


def feeds_for(inputs: Sequence[Any], tokens: np.ndarray, held: int) -> dict[str, np.ndarray]:
    end = held + len(tokens)
    feeds = {
        "input_ids": tokens[None],
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(held, end)[None],
    }
    return {each.name: feeds[each.name] for each in inputs if each.name in feeds}


def with_texelc(model: texelc.Model) -> Step:
    state = model.new_state()

    def step(tokens: np.ndarray, held: int) -> np.ndarray:
        state.truncate(held)
        return model.run(feeds_for(model.inputs, tokens, held), state=state)["logits"][0, -1]

    return step


def with_onnxruntime(file: Path, threads: int = checks.HOST_THREADS) -> Step:
    session = checks.session(file, threads)
    inputs = session.get_inputs()
    pasts = [each for each in inputs if each.name.startswith("past")]
    cache = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in pasts]

    def step(tokens: np.ndarray, held: int) -> np.ndarray:
        kept = {each.name: rows[:, :, :held] for each, rows in zip(pasts, cache, strict=True)}
        logits, *cache[:] = session.run(None, feeds_for(inputs, tokens, held) | kept)
        return logits[0, -1]

    return step


def compare(steps: list[Step], tokens: np.ndarray, calls: list[slice]) -> str:
    """The two take turns at a whole list of calls, after a pause in which the other's threads go to sleep."""
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        logits = []
        for step, seconds in zip(steps, times, strict=True):
            time.sleep(0.2)
            for call in calls:
                start, last = time.perf_counter(), step(tokens[call], call.start)
                seconds.append(time.perf_counter() - start)
            logits.append(last)
        if logits[0].argmax() != logits[1].argmax():
            raise SystemExit("error: the two give different tokens")
    ours, theirs = map(statistics.median, times)
    return f"{ours / theirs:.2f}x of {1e3 * theirs:.1f} ms, off by {checks.relative_error(logits[:1], logits[1:]):.0e}"


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("model", type=Path)
    arguments = race.parse_arguments(parser)
    print(race.describe(arguments.device), flush=True)
    model = texelc.compile(arguments.model, arguments.device, state="auto", last_position=["logits"])
    steps, tokens = (
        [with_texelc(model), with_onnxruntime(arguments.model)],
        np.random.default_rng(0).integers(9, 9000, 4096),
    )
    print(f"a prompt of {PROMPT}:", compare(steps, tokens, [slice(0, PROMPT)]), flush=True)
    for context in CONTEXTS:
        for step in steps:
            for start in range(0, context, PROMPT):
                step(tokens[start : min(context, start + PROMPT)], start)
        calls = [slice(at, at + 1) for at in range(context, context + STEPS)]
        print(f"a token after {context}:", compare(steps, tokens, calls), flush=True)
    return 0


if __name__ == "__main__":
    race.exit_with(main)
