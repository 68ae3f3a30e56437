"""Times onnxruntime with texelc's execution provider against texelc's own API, on the same device.

    python benchmarks/provider.py                               # MiniLM and ResNet-50, against Model.run
    python benchmarks/provider.py --decoder smollm2/model.onnx  # a token with IO binding, against one with State
    python benchmarks/provider.py --small                       # what a part costs however small it is
    python benchmarks/provider.py --sessions 1000               # what sessions leave behind

The two sides of a ratio take short turns, so that a busy machine slows both alike.
"""

import gc
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import checks
import decoding
import models
import numpy as np
import onnx
import onnxruntime
import pyopencl as cl
import race

import texelc
from texelc.runtime.opencl import devices

LAYER = """<ir_version: 10, opset_import: ["" : 21]>
    g (float[{0}, {0}] x, float[{0}, {0}] w) => (float[{0}, {0}] y) {{ y = MatMul(x, w) }}"""
LEAST_CALLS = 40
TURN = 5
"""One side makes so many calls in a row, as a user would."""


def session(source: Path | bytes, device: cl.Device, **options: Any) -> onnxruntime.InferenceSession:
    """Returns a session that fails rather than give a node to the CPU."""
    texelc.provider.register()
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [(texelc.provider.get_ep_name(), {"device": devices.available().index(device), **options})]
    return onnxruntime.InferenceSession(source, settings, providers, enable_fallback=0)


def medians(runs: Sequence[Callable[[], object]], seconds: float, most: float = np.inf) -> list[float]:
    """Returns the median seconds of each function, over at most so many calls."""
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds * len(runs)
    while len(times[0]) < most and (len(times[0]) < LEAST_CALLS or time.perf_counter() < deadline):
        for run, taken in zip(runs, times, strict=True):
            for _ in range(TURN):
                start = time.perf_counter()
                run()
                taken.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def require_close(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    tolerance = checks.TOLERANCES["fp16" if expected[0].dtype == np.float16 else "fp32"]
    if not (error := checks.relative_error(outputs, expected)) <= tolerance:
        raise SystemExit(f"error: the outputs are off by {error:.1e}")


def against_run(source: Path | bytes, feeds: dict[str, np.ndarray], device: cl.Device, seconds: float) -> str:
    ours, model = session(source, device), texelc.compile(source, device)
    runs = [lambda: ours.run(None, feeds), lambda: list(model.run(feeds).values())]
    for run in runs:
        run()
    through, direct = medians(runs, seconds)
    for run in runs:
        require_close(run(), checks.reference(source, feeds))
    return f"{through / direct:.3f}x of {1e3 * direct:.3f} ms, or {1e6 * through:.0f} µs in all"


def with_io_binding(file: Path, device: cl.Device) -> decoding.Step:
    """Returns a step that binds each present to the device, and gives it back as the next past."""
    ours = session(file, device, last_position=["logits"])
    inputs, binding = ours.get_inputs(), ours.io_binding()
    pasts, outputs = (
        [each for each in inputs if each.name.startswith("past")],
        [each.name for each in ours.get_outputs()],
    )
    for each in pasts:
        dtype = np.float16 if "float16" in each.type else np.float32
        binding.bind_cpu_input(each.name, np.zeros((1, each.shape[1], 0, each.shape[3]), dtype))

    def step(tokens: np.ndarray, held: int) -> np.ndarray:
        for name, array in decoding._feeds(inputs, tokens, held).items():
            binding.bind_cpu_input(name, array)
        for name in outputs:
            binding.bind_output(name, "cpu" if name == "logits" else "gpu")
        ours.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        for past, present in zip(pasts, presents, strict=True):
            binding.bind_ortvalue_input(past.name, present)
        return logits.numpy()[0, -1]

    return step


def against_state(file: Path, device: cl.Device) -> None:
    model = texelc.compile(file, device, state="auto", last_position=["logits"])
    steps, tokens, held = [with_io_binding(file, device), decoding.with_texelc(model)], np.arange(4096) % 997 + 9, 0
    for context in decoding.CONTEXTS:
        for start in range(held, context, decoding.PROMPT):
            for step in steps:
                step(tokens[start : min(context, start + decoding.PROMPT)], start)
        logits: list[list[np.ndarray]] = [[], []]

        def taking(step: decoding.Step, given: list[np.ndarray]) -> Callable[[], None]:
            return lambda: given.append(step(tokens[(at := context + len(given)) : at + 1], at))

        through, direct = medians(list(map(taking, steps, logits)), 0, LEAST_CALLS)
        require_close(*logits)
        held = context + LEAST_CALLS
        print(f"a token after {context}: {through / direct:.3f}x of {1e3 * direct:.2f} ms", flush=True)


def leftovers(count: int, device: cl.Device) -> None:
    """Makes, runs and drops sessions, and prints what the process holds. The first tenth fills the caches."""
    source, x = onnx.parser.parse_model(LAYER.format(256)).SerializeToString(), np.eye(256, dtype=np.float32)
    for made in range(-count // 10, count + 1):
        if made >= 0 and made % max(1, count // 4) == 0:
            gc.collect()
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            files, threads = (len(os.listdir(f"/proc/self/{each}")) for each in ("fd", "task"))
            held = f"{resident / 2**20:.1f} MiB, {len(gc.get_objects())} objects, {files} files, {threads} threads"
            print(f"after {made} sessions: {held}", flush=True)
        require_close(session(source, device).run(None, {"x": x, "w": x}), [x])


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("--decoder", type=Path, metavar="FILE", help="an export from optimum or genai")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--sessions", type=int, metavar="COUNT")
    arguments = race.parse_arguments(parser)
    device, seconds = arguments.device, arguments.seconds
    print(f"{race.describe(device)}; onnxruntime {onnxruntime.__version__}; load {os.getloadavg()[0]:.1f}", flush=True)
    if arguments.decoder:
        against_state(arguments.decoder, device)
    elif arguments.sessions:
        leftovers(arguments.sessions, device)
    elif arguments.small:
        source, x = onnx.parser.parse_model(LAYER.format(4)).SerializeToString(), np.eye(4, dtype=np.float32)
        print("a product of 4 by 4:", against_run(source, {"x": x, "w": x}, device, seconds))
    else:
        for name in "minilm", "resnet50":
            print(f"{name}:", against_run(models.path(name), models.feeds(name), device, seconds), flush=True)
    return 0


if __name__ == "__main__":
    race.exit_with(main)
