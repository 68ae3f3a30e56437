"""Times one token of a Llama-3.2-1B-shaped decoder on an NVIDIA GPU, after 256 tokens of context.

    python benchmarks/llama.py
    python benchmarks/llama.py --memory      # on any device: the host memory that compiling and running take

The peer is torch.compile with a static cache, inside a CUDA graph. Each side takes its token from the host and returns
its logits there, which are checked against PyTorch in fp32. "Portable" kernels use none of NVIDIA's own instructions.
"""

import argparse
import resource
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import checks
import models
import numpy as np
import race
from zoo.llama import Llama, read_weights

import texelc
from texelc.runtime.execute import measuring
from texelc.runtime.opencl import description, devices

CONTEXT, ROWS = 256, 272
TOKENS = np.random.default_rng(0).integers(0, Llama.vocabulary, CONTEXT + 1)
VARIANTS = ("fp16", "int4", "fp16-portable", "int4-portable")


def model_file(decoder: Llama = Llama(), name: str = "llama") -> Path:  # noqa: B008
    if not (file := models.folder() / name / "model.onnx").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        decoder.save(file)
    return file


def feeds_for(start: int, end: int) -> dict[str, np.ndarray]:
    return {"input_ids": TOKENS[None, start:end], "attention_mask": np.ones((1, end), np.int64)}


def ours(device: devices.DeviceChoice, variant: str, tuning: str | None) -> race.Contender:
    target = description.describe(devices.select(device).device)
    if variant.endswith("portable"):
        target = replace(target, features=tuple(each for each in target.features if not each.startswith("ptx")))
    options = {"quantize": "int4" if variant.startswith("int4") else None, "tuning": tuning, "precision": "fp16"}
    model = texelc.compile(model_file(), device, target=target, state="auto", last_position=["logits"], **options)
    state, feeds = model.new_state(), feeds_for(CONTEXT, CONTEXT + 1)
    model.run(feeds_for(0, CONTEXT), state=state)

    def step() -> list[np.ndarray]:
        state.truncate(CONTEXT)
        return [model.run(feeds, state=state)["logits"].reshape(-1)]

    step()
    return race.Contender(step, step, {"weight_bytes": model.stats()["weight_bytes"]})


def with_torch(compiled: bool) -> Callable[[], list[np.ndarray]]:
    """Returns the step in fp16 if it is `compiled`, and else the plain one in fp32."""
    import torch
    import torch_peer
    from zoo.torch_llama import Decoder

    decoder = Decoder(Llama(), read_weights(model_file()), ROWS, torch.float16 if compiled else torch.float32)
    tokens, positions = torch.from_numpy(TOKENS).cuda(), torch.arange(CONTEXT + 1, device="cuda")
    decoder(tokens[:CONTEXT], positions[:CONTEXT])
    token, last = torch.from_numpy(TOKENS[CONTEXT:]), tokens[CONTEXT:].clone()
    module = torch.compile(decoder, dynamic=False, options={"freezing": False}) if compiled else decoder
    forward = torch.no_grad()(partial(module, last, positions[CONTEXT:]))
    replay = torch_peer.captured(forward) if compiled else forward

    def step() -> list[np.ndarray]:
        last.copy_(token)
        return [replay().cpu().numpy()]

    return step


def print_memory(device: devices.DeviceChoice) -> int:
    size = model_file().with_suffix(".data").stat().st_size
    ours(device, "fp16", None)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"the process peaked at {peak / 1e9:.2f} GB, {peak / size:.2f}x the {size / 1e9:.2f} GB of weights")
    return 0


def print_race(arguments: argparse.Namespace) -> int:
    entries = {variant: partial(ours, arguments.device, variant, arguments.tuning) for variant in arguments.variants}
    entries["torch"] = lambda: race.Contender(*[with_torch(compiled=True)] * 2)
    error = partial(checks.relative_error, expected=with_torch(compiled=False)())
    results = race.race(entries, error, lambda _: checks.TOLERANCES["fp16"], arguments.seconds)
    copy = measuring.bandwidth_gbs(devices.select(arguments.device))
    for name, result in results.items():
        line = f"{name:>14}: {result.milliseconds or 0:.3f} ms, {result.over(results['torch']) or 0:.2f}x of torch"
        if result.milliseconds and (weights := result.details.get("weight_bytes")):
            line += f", weights pass at {weights / result.milliseconds / 1e6 / copy:.0%} of a copy's {copy:g} GB/s"
        print(line + (f" FAILED ({result.failure})" if result.failure else ""))
    return int(any(result.failure for result in results.values()))


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--tuning", help="a file of tuning records")
    parser.add_argument("--memory", action="store_true", help="print the peak of host memory, and time nothing")
    arguments = race.parse_arguments(parser)
    print(race.describe(arguments.device), flush=True)
    return print_memory(arguments.device) if arguments.memory else print_race(arguments)


if __name__ == "__main__":
    race.exit_with(main)
