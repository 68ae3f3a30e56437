"""Times one token of a decoder with eight experts, of which two are active, against the same with all eight active.

    python benchmarks/experts.py

The decoder has four layers of Mixtral's shape at a quarter of its width, and seeded weights. Its logits are checked
against onnxruntime's. Everything runs on one core, in turns, and a time is processor time.
"""

from dataclasses import replace
from functools import partial

import checks
import decoding
import numpy as np
import race
from llama import model_file
from zoo.llama import Llama

import texelc

MIXTURE = Llama(4, 1024, heads=8, kv_heads=2, depth=128, inner=3584, vocabulary=8000, experts=8, dtype="float32")
CONTEXT, STEPS, ROUNDS = 256, 16, 5
TOKENS = np.random.default_rng(0).integers(0, MIXTURE.vocabulary, CONTEXT + STEPS)


def prompt(step: decoding.Step) -> np.ndarray:
    return step(TOKENS[:CONTEXT], 0)


def tokens(step: decoding.Step) -> list[np.ndarray]:
    return [step(TOKENS[at : at + 1], at) for at in range(CONTEXT, CONTEXT + STEPS)]


def checked_steps(decoder: Llama, device: object) -> list[decoding.Step]:
    """Returns ours and onnxruntime's, which have both taken the prompt."""
    file = model_file(decoder, f"mixture-of-{decoder.active}{'-4-bit' * decoder.is_packed}")
    model = texelc.compile(file, device, state="auto", last_position=["logits"])
    steps = [decoding.with_texelc(model), decoding.with_onnxruntime(file, threads=1)]
    ours, theirs = ([prompt(step), *tokens(step)] for step in steps)
    if decoder.is_packed:  # A value that rounds the other way may change a token's experts.
        error = float(np.median([checks.cosine_distance([a], [b]) for a, b in zip(ours, theirs, strict=True)]))
    else:
        error = checks.relative_error(ours, theirs)
    if not error <= (checks.COSINE_TOLERANCE if decoder.is_packed else checks.TOLERANCES["fp32"]):
        raise SystemExit(f"error: the logits differ from onnxruntime's by {error:.1e}")
    print(f"  with {decoder.active} active, the logits are within {error:.0e} of onnxruntime's", flush=True)
    return steps


def main() -> int:
    race.pin_to_one_core()
    arguments = race.parse_arguments(race.argument_parser(__doc__))
    print(race.describe(arguments.device), flush=True)
    for name, is_packed in ("MoE in fp32", False), ("QMoE in 4 bits", True):
        print(name)
        ours, theirs = checked_steps(replace(MIXTURE, active=2, is_packed=is_packed), arguments.device)
        every, _ = checked_steps(replace(MIXTURE, active=8, is_packed=is_packed), arguments.device)
        for label, work, count in ("a token", tokens, STEPS), (f"a prompt of {CONTEXT}", prompt, 1):
            measures = [partial(race.cpu_seconds, partial(work, step)) for step in (ours, every, theirs)]
            two, eight, peer = race.in_turns(measures, ROUNDS)
            ratios = f"{two / eight:.2f}x of all eight, {two / peer:.2f}x of onnxruntime"
            print(f"  {label}: {1e3 * two / count:.1f} ms, {ratios}", flush=True)
    return 0


if __name__ == "__main__":
    race.exit_with(main)
