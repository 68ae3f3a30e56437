"""Ranks sentences by how near their meaning is to a query's, with MiniLM running on OpenCL.

    python examples/rank_sentences.py
    python examples/rank_sentences.py "a cold drink" "Iced tea, please." "The soup is hot."

Needs the extra `texelc[examples]`. The first run downloads the model (90 MB) from Hugging Face.
"""

import argparse
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import texelc

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner sells out of bread by noon.",
    "Fusing layers into one GPU kernel speeds up deep learning inference.",
    "She shaved two minutes off her marathon time.",
    "Neurons in the brain pass signals across synapses.",
    "A compiler turns source code into efficient machine code.",
]


def tokenize(texts: list[str]) -> dict[str, np.ndarray]:
    """The model's inputs: one row for each text, padded to the longest."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    rows = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def embed(texts: list[str], device: str | None) -> np.ndarray:
    """One unit vector for each text: the direction of the mean of its tokens' vectors."""
    feeds = tokenize(texts)
    model = texelc.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), device=device)
    tokens = model.run(feeds)["last_hidden_state"]
    vectors = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--device", help="index or part of a name, as `texelc devices` lists them")
    arguments = parser.parse_args()

    vectors = embed([arguments.query, *arguments.sentences], arguments.device)
    similarities = vectors[1:] @ vectors[0]
    print(f"{arguments.query}\n")
    for similarity, sentence in sorted(zip(similarities, arguments.sentences, strict=True), reverse=True):
        print(f"  {similarity:5.2f}  {sentence}")


if __name__ == "__main__":
    try:
        main()
    except texelc.Error as error:
        sys.exit(f"error: {error}")
