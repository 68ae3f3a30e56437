"""Chats with SmolLM2, whose cache of keys and values stays on the OpenCL device.

    pip install '.[examples]' 'optimum-onnx[onnxruntime]'
    python examples/chat.py "Why is the sky blue?"
    python examples/chat.py --temperature 0.7            # reads one question from each line of input

The cache is kept from turn to turn, so each question costs only its own tokens. The first run downloads the model from
Hugging Face and exports it with optimum, unless `--model` names a folder that holds model.onnx and tokenizer.json.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from exporting import exported
from tokenizers import Tokenizer

import texelc

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|im_end|>"
CHUNK = 256
"""A long prompt runs in parts of so many tokens, which bounds the memory that it takes."""


@dataclass(frozen=True)
class Sampler:
    """Draws among the likeliest tokens, whose probabilities add up to `top_p`. At temperature 0 it is greedy."""

    temperature: float
    top_p: float
    random: np.random.Generator

    def __call__(self, logits: np.ndarray) -> int:
        if self.temperature <= 0:
            return int(logits.argmax())
        order = np.argsort(-logits)
        sums = np.exp((logits[order].astype(np.float64) - logits.max()) / self.temperature).cumsum()
        kept = sums[: np.searchsorted(sums, self.top_p * sums[-1]) + 1]
        return int(order[np.searchsorted(kept, self.random.uniform(0, kept[-1]))])


def next_logits(model: texelc.Model, state: texelc.State, tokens: list[int]) -> np.ndarray:
    """Adds some tokens to the state, and returns the logits of the one to follow them."""
    for start in range(0, len(tokens), CHUNK):
        part, held = tokens[start : start + CHUNK], state.length
        inputs = {
            "input_ids": [part],
            "attention_mask": np.ones((1, held + len(part)), np.int64),
            "position_ids": [list(range(held, held + len(part)))],
        }
        logits = model.run({each.name: inputs[each.name] for each in model.inputs}, state=state)["logits"]
    return logits[0, -1]


def answer(
    model: texelc.Model, state: texelc.State, tokenizer: Tokenizer, sample: Sampler, question: str, limit: int
) -> Iterator[str]:
    """Yields the text of the answer, piece by piece."""
    closing = f"{END}\n" if state.length else ""
    tokens = tokenizer.encode(f"{closing}<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n").ids
    token, said, shown = sample(next_logits(model, state, tokens)), [], ""
    while token != tokenizer.token_to_id(END) and len(said) < limit:
        said.append(token)
        text = tokenizer.decode(said).rstrip("\N{REPLACEMENT CHARACTER}")  # a character may span several tokens
        yield text[len(shown) :]
        shown, token = text, sample(next_logits(model, state, [token]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--model", type=Path, metavar="FOLDER", help="an exported model")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer (default: 256)")
    parser.add_argument("--temperature", type=float, default=0, help="above 0, tokens are drawn at random (default: 0)")
    parser.add_argument("--top-p", type=float, default=0.9, help="the probability that draws keep (default: 0.9)")
    parser.add_argument("--seed", type=int, help="makes the draws repeat")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--device", help="index or part of a name, as `texelc devices` lists them")
    arguments = parser.parse_args()

    folder = arguments.model or exported(REPOSITORY, "text-generation-with-past")
    options = {"state": "auto", "last_position": ["logits"], "quantize": arguments.quantize}
    model = texelc.compile(folder / "model.onnx", arguments.device, **options)
    tokenizer, state = Tokenizer.from_file(str(folder / "tokenizer.json")), model.new_state()
    sample = Sampler(arguments.temperature, arguments.top_p, np.random.default_rng(arguments.seed))
    for question in arguments.questions or sys.stdin:
        for piece in answer(model, state, tokenizer, sample, question.strip(), arguments.tokens):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    try:
        main()
    except texelc.Error as error:
        sys.exit(f"error: {error}")
