"""Times a decoder of SmolLM2-135M's shape in 4 bits against llama.cpp, on one core of an x86-64 processor.

    pip install gguf && python benchmarks/llama_cpp.py
    python benchmarks/llama_cpp.py --avx2      # both as on a processor without AVX-512

The first run unpacks Debian unstable's llama.cpp, which picks its kernels by the processor. Both sides get the same
seeded weights: as MatMulNBits with `accuracy_level=4`, and as Q4_0. Our logits are checked against onnxruntime's.

The two take turns, and a time is the least processor time of five. llama.cpp's is the difference between two runs of
`llama-bench`, one of which does the work more often, so loading does not count. It gets the better of its two
attentions.
"""

import os
import resource
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import checks
import decoding
import numpy as np
import race
from llama import model_file
from offline import debian
from zoo.llama import BLOCK, EPSILON, POSITIONS, SMOLLM2, Llama

import texelc
from texelc.runtime.opencl import description

DECODER = replace(SMOLLM2, dtype="float32", is_packed=True)
LENGTH, ROUNDS, REPEATS = 256, 5, 2
TOKENS = np.random.default_rng(0).integers(0, DECODER.vocabulary, LENGTH)
_GGUF_NAMES = {"out": "attn_output", "gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"}


def write_gguf(decoder: Llama, file: Path) -> None:
    import gguf

    weights, writer = dict(decoder.weights()), gguf.GGUFWriter(file, "llama")

    def add_packed(theirs: str, ours: str, rows: slice = slice(None)) -> None:
        """A block of Q4_0 is a scale in half, and bytes that each hold two codes which lie half a block apart."""
        pairs, scales = weights[f"{ours}_codes"][rows], weights[f"{ours}_scales"][rows]
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*scales.shape, BLOCK)
        parts = scales.astype(np.float16)[..., None].view(np.uint8), codes[..., :16] | codes[..., 16:] << 4
        data = np.concatenate(parts, -1).reshape(len(scales), -1)
        writer.add_tensor(f"{theirs}.weight", data, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    sizes = {"block_count": decoder.layers, "context_length": POSITIONS, "embedding_length": decoder.hidden}
    sizes |= {"feed_forward_length": decoder.inner, "vocab_size": decoder.vocabulary}
    sizes |= {"attention.head_count": decoder.heads, "attention.head_count_kv": decoder.kv_heads}
    for name, size in sizes.items():
        writer.add_uint32(f"llama.{name}", size)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_tokenizer_model("none")
    for name in "token_embd", "output":  # llama.cpp does not repack a weight that is also a table.
        add_packed(name, "embedding")
    writer.add_tensor("output_norm.weight", weights["norm"])
    ends = np.cumsum([0, decoder.heads, decoder.kv_heads, decoder.kv_heads]) * decoder.depth
    for n in range(decoder.layers):
        for name, start, end in zip("qkv", ends, ends[1:], strict=False):
            add_packed(f"blk.{n}.attn_{name}", f"qkv{n}", slice(start, end))
        for ours, theirs in _GGUF_NAMES.items():
            add_packed(f"blk.{n}.{theirs}", f"{ours}{n}")
        for ours, theirs in ("before", "attn_norm"), ("after", "ffn_norm"):
            writer.add_tensor(f"blk.{n}.{theirs}.weight", weights[f"{ours}{n}"])
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()


class LlamaCpp:
    def __init__(self, file: Path, backends: Path, only_avx2: bool) -> None:
        """It loads the best of the kernels that it finds in the folder `backends`."""
        system = debian.root("amd64-llama")
        libraries = system / "usr/lib/x86_64-linux-gnu"
        for library in libraries.glob(f"ggml/backends0/*{'haswell' * only_avx2}.so"):
            (backends / library.name).symlink_to(library)
        loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{libraries}/llama"]
        self._command = [*loader, system / "usr/bin/llama-bench", "--model", file, "--threads", "1", "--no-warmup"]
        self._folder = backends
        log = self._run("-p", "1", "-n", "0", "-r", "1")[1]
        self.kernels = next(line for line in log.splitlines() if "loaded CPU backend" in line).rpartition("/")[2]

    def _run(self, *options: str) -> tuple[float, str]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run([*self._command, *options], cwd=self._folder, capture_output=True, text=True, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stderr

    def seconds(self, work: Sequence[str], attention: str, count: int) -> float:
        return self._run(*work, "--flash-attn", attention, "-r", str(count))[0]


def prompt(step: decoding.Step) -> list[np.ndarray]:
    return [step(TOKENS, 0)]


def tokens(step: decoding.Step, count: int = LENGTH) -> list[np.ndarray]:
    return [step(TOKENS[at : at + 1], at) for at in range(count)]


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("--avx2", action="store_true", help="keep both sides from using AVX-512")
    parser.add_argument(
        "--precision", choices=("fp32", "fp16"), default="fp16", help="llama.cpp's scales and caches are in fp16"
    )
    race.pin_to_one_core()
    if parser.parse_args().avx2:
        os.environ["CL_CONFIG_CPU_TARGET_ARCH"] = "core-avx2"
        cache = tempfile.TemporaryDirectory()  # What the usual cache holds was built for the whole processor.
        os.environ["TEXELC_CACHE_DIR"] = cache.name
    arguments = race.parse_arguments(parser)
    target = description.describe(arguments.device)
    target = replace(target, vector_width=8) if arguments.avx2 else target  # The driver still reports 16.
    file = model_file(DECODER, "smollm2-shape-4-bit")
    if not (packed := file.with_suffix(".gguf")).exists():
        write_gguf(DECODER, packed)
    options = {"state": "auto", "last_position": ["logits"], "precision": arguments.precision}
    ours = decoding.with_texelc(texelc.compile(file, arguments.device, target, **options))
    logits = [[*prompt(step), *tokens(step, 8)] for step in (ours, decoding.with_onnxruntime(file, threads=1))]
    if not (error := checks.cosine_distance(*logits)) <= checks.COSINE_TOLERANCE:
        raise SystemExit(f"error: the logits differ from onnxruntime's by {error:.1e}")
    with tempfile.TemporaryDirectory() as folder:
        peer = LlamaCpp(packed, Path(folder), arguments.avx2)
        print(
            f"{race.describe(arguments.device)}, {target.vector_width} lanes; {peer.kernels}; logits within {error:.0e}"
        )
        cases = [(f"a prompt of {LENGTH}", prompt, ("-p", str(LENGTH), "-n", "0"), 1)]
        cases += [(f"each of {LENGTH} tokens", tokens, ("-p", "0", "-n", str(LENGTH)), LENGTH)]
        for label, work, flags, count in cases:
            runs = [partial(peer.seconds, flags, kind, n) for kind in ("on", "off") for n in (1, 1 + REPEATS)]
            own, *times = race.in_turns([partial(race.cpu_seconds, partial(work, ours)), *runs], ROUNDS)
            others = [(often - once) / REPEATS for once, often in zip(times[::2], times[1::2], strict=True)]
            print(
                f"{label}: {1e3 * own / count:.2f} ms, {own / min(others):.2f}x of {1e3 * min(others) / count:.2f} ms",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    race.exit_with(main)
