"""Times one token of a Llama-3.2-1B-shaped decoder on an NVIDIA GPU, after 256 tokens of context.

    python benchmarks/llama.py
    python benchmarks/llama.py --large       # Llama-3.1-8B's shape, from a file in 4 bits; the peer stays in fp16
    python benchmarks/llama.py --states      # sixteen states in one `run_batch`, against one token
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
from zoo.llama import LLAMA_8B, Llama, read_weights

import texelc
from texelc.runtime.execute import measuring
from texelc.runtime.opencl import description, devices

CONTEXT, ROWS = 256, 272
TOKENS = np.random.default_rng(0).integers(0, Llama.vocabulary, 2048)
LENGTHS = [int(each) for each in np.linspace(50, 2000, 16)]
VARIANTS = ("fp16", "int4", "fp16-portable", "int4-portable")


def model_file(decoder: Llama = Llama(), name: str = "llama") -> Path:  # noqa: B008
    if not (file := models.folder() / name / "model.onnx").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        decoder.save(file)
    return file


def feeds_for(start: int, end: int) -> dict[str, np.ndarray]:
    return {"input_ids": TOKENS[None, start:end], "attention_mask": np.ones((1, end), np.int64)}


def opened(file: Path, device: devices.DeviceChoice, variant: str, tuning: str | None) -> texelc.Model:
    target = description.describe(devices.select(device).device)
    if variant.endswith("portable"):
        target = replace(target, features=tuple(each for each in target.features if not each.startswith("ptx")))
    options = {"tuning": tuning, "precision": "fp16"}
    file = model_file(Llama(is_packed=True), "llama-packed") if variant.startswith("int4") else file
    return texelc.compile(file, device, target=target, state="auto", last_position=["logits"], **options)


def ours(model: texelc.Model) -> race.Contender:
    state, feeds = model.new_state(), feeds_for(CONTEXT, CONTEXT + 1)
    model.run(feeds_for(0, CONTEXT), state=state)

    def step() -> list[np.ndarray]:
        state.truncate(CONTEXT)
        return [model.run(feeds, state=state)["logits"].reshape(-1)]

    step()
    return race.Contender(step, step, {"weight_bytes": model.stats()["weight_bytes"]})


def with_torch(shape: Llama, file: Path, compiled: bool) -> Callable[[], list[np.ndarray]]:
    """Returns the step in fp16 if it is `compiled`, and else the plain one in fp32."""
    import torch
    import torch_peer
    from zoo.torch_llama import Decoder

    decoder = Decoder(shape, read_weights(file), ROWS, torch.float16 if compiled else torch.float32)
    tokens, positions = torch.from_numpy(TOKENS[: CONTEXT + 1]).cuda(), torch.arange(CONTEXT + 1, device="cuda")
    decoder(tokens[:CONTEXT], positions[:CONTEXT])
    token, last = torch.from_numpy(TOKENS[CONTEXT : CONTEXT + 1]), tokens[CONTEXT:].clone()
    module = torch.compile(decoder, dynamic=False, options={"freezing": False}) if compiled else decoder
    forward = torch.no_grad()(partial(module, last, positions[CONTEXT:]))
    replay = torch_peer.captured(forward) if compiled else forward

    def step() -> list[np.ndarray]:
        last.copy_(token)
        return [replay().cpu().numpy()]

    return step


def print_memory(device: devices.DeviceChoice) -> int:
    size = model_file().with_suffix(".data").stat().st_size
    ours(opened(model_file(), device, "fp16", None))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"the process peaked at {peak / 1e9:.2f} GB, {peak / size:.2f}x the {size / 1e9:.2f} GB of weights")
    return 0


def print_states(arguments: argparse.Namespace) -> int:
    """Each state's logits in the batch are checked against those that it gives alone."""
    model = opened(model_file(), arguments.device, arguments.variants[0], arguments.tuning)
    one, feeds, states, alone = ours(model), [], [], []
    for length in LENGTHS:
        states.append(state := model.new_state())
        for start in range(0, length, CONTEXT):
            model.run(feeds_for(start, min(length, start + CONTEXT)), state=state)
        feeds.append(feeds_for(length, length + 1))
        alone.append(model.run(feeds[-1], state=state.copy())["logits"])

    def step() -> list[np.ndarray]:
        for state, length in zip(states, LENGTHS, strict=True):
            state.truncate(length)
        return [each["logits"] for each in model.run_batch(feeds, states)]

    entries = {"one": lambda: replace(one, outputs=step), "batch": lambda: race.Contender(step, step)}
    error = partial(checks.relative_error, expected=alone)
    single, batch = race.race(entries, error, lambda _: checks.TOLERANCES["fp16"], arguments.seconds).values()
    if batch.failure or single.failure:
        raise SystemExit(f"error: {batch.failure or single.failure}")
    print(f"{len(LENGTHS)} states: {batch.milliseconds:.3f} ms, {batch.over(single):.2f}x one token's", end="")
    print(f"; off by {batch.error:.0e}")
    return 0


def print_race(arguments: argparse.Namespace) -> int:
    shape, file = (LLAMA_8B, model_file(LLAMA_8B, "llama-8b")) if arguments.large else (Llama(), model_file())

    def entry(variant: str) -> race.Contender:
        return ours(opened(file, arguments.device, variant, arguments.tuning))

    entries = {variant: partial(entry, variant) for variant in (["packed"] if arguments.large else arguments.variants)}
    entries["torch"] = lambda: race.Contender(*[with_torch(shape, file, compiled=True)] * 2)
    error = partial(checks.relative_error, expected=with_torch(shape, file, compiled=False)())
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
    parser.add_argument("--large", action="store_true", help="take Llama-3.1-8B's shape in 4 bits")
    parser.add_argument("--states", action="store_true", help="time a batch of states, in the first variant")
    parser.add_argument("--memory", action="store_true", help="print the peak of host memory, and time nothing")
    arguments = race.parse_arguments(parser)
    print(race.describe(arguments.device), flush=True)
    if arguments.memory:
        return print_memory(arguments.device)
    return print_states(arguments) if arguments.states else print_race(arguments)


if __name__ == "__main__":
    race.exit_with(main)
