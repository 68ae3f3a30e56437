"""Gives a language model's perplexity and the bytes of its weights, with and without `quantize`.

    python benchmarks/perplexity.py smollm2 --quantize int4

The folder holds optimum's export: model.onnx and tokenizer.json. The default text is the start of the language
reference that comes with Python. It is cut into windows, each of which is predicted from its own start.
"""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import race
from decoding import feeds_for
from tokenizers import Tokenizer

import texelc

WINDOW, WINDOWS = 512, 8


def perplexity(model: texelc.Model, windows: np.ndarray) -> float:
    losses = []
    for tokens in windows:
        logits = model.run(feeds_for(model.inputs, tokens, 0), model.new_state())["logits"][0, :-1]
        logits = logits - logits.max(1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), tokens[1:]])
    return float(np.exp(np.mean(losses)))


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, metavar="FILE", help="in UTF-8")
    parser.add_argument("--quantize", nargs="+", default=["none", "int8", "int4"], choices=("none", "int8", "int4"))
    parser.add_argument("--precision", choices=("fp32", "fp16"), default="fp32")
    arguments = race.parse_arguments(parser)
    text = arguments.text.read_text("utf-8-sig") if arguments.text else " ".join(topics.values())
    tokens = Tokenizer.from_file(str(arguments.folder / "tokenizer.json")).encode(" ".join(text.split())).ids
    if not (count := min(WINDOWS, len(tokens) // WINDOW)):
        parser.error(f"the text has fewer than {WINDOW} tokens")
    windows = np.reshape(tokens[: count * WINDOW], (count, WINDOW))
    for name in arguments.quantize:
        options = {"quantize": None if name == "none" else name, "precision": arguments.precision, "state": "auto"}
        with texelc.compile(arguments.folder / "model.onnx", arguments.device, **options) as model:
            found, size = perplexity(model, windows), model.stats()["weight_bytes"]
        print(f"{name}: a perplexity of {found:.2f} over {windows.size} tokens, with {size / 1e6:.1f} MB of weights")
    return 0


if __name__ == "__main__":
    race.exit_with(main)
