"""Measures what memory budgets cost in time, in fp32, and checks every output against onnxruntime.

    python benchmarks/budgets.py
    python benchmarks/budgets.py --models mobilenetv2 --chart docs/budgets.svg

Inputs and outputs stay on the device. A ratio is the median time over that of the unconstrained plan. The exit status
is 1 if an output is wrong or a budget is exceeded.
"""

import argparse
import math
import tempfile
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import checks
import models
import numpy as np
import onnx
import pyopencl as cl
import pyopencl.array
import race
from zoo import frame

import texelc
from texelc.runtime.common.byte_counts import format_size

MIB = 1 << 20
Options = dict[str, Any]
SMALLEST = {"optimize": "size"}
SETTINGS: dict[str, list[Options]] = {
    "mobilenetv2": [{}, *({"memory_budget": int(mib * MIB)} for mib in (4, 3, 2, 1.5, 1, 0.75)), SMALLEST],
    "resnet50": [{}, SMALLEST, {"weight_budget": 32 * MIB}],
    "frame": [{}, {"memory_budget": 64 * MIB}],
}
"""The unconstrained plan comes first."""


def label(options: Options) -> str:
    parts = (f"{name}={format_size(value) if isinstance(value, int) else value}" for name, value in options.items())
    return " ".join(parts) or "unconstrained"


def prepare(file: Path, x: np.ndarray, queue: cl.CommandQueue, options: Options) -> race.Contender:
    start = time.perf_counter()
    model = texelc.compile(file, device=queue, shapes={"input": x.shape}, **options)
    seconds, stats = time.perf_counter() - start, model.stats()
    for budget, spent in ("memory_budget", "activation_bytes"), ("weight_budget", "weight_bytes"):
        if stats[spent] > options.get(budget, math.inf):
            raise race.WrongOutput(f"{spent} is {stats[spent]}, over the budget")
    outputs = {name: cl.array.empty(queue, shape, np.float32) for name, shape in stats["outputs"].items()}
    binding = model.bind({"input": cl.array.to_device(queue, x)}, outputs)

    def results() -> list[np.ndarray]:
        binding.run().wait()
        return [output.get() for output in outputs.values()]

    details = {name: stats[name] for name in ("activation_bytes", "weight_bytes", "launches")}
    return race.Contender(lambda: binding.run().wait(), results, {**details, "compile_seconds": seconds})


def measure(model: str, file: Path, x: np.ndarray, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Races the settings of one model, and prints and returns a row for each."""
    context = cl.Context([arguments.device])  # Intel's runtime destroys a context that only a queue refers to.
    queue = cl.CommandQueue(context)
    results = race.race(
        {
            label(options): partial(prepare, file, x, queue, options | {"tuning": arguments.tuning})
            for options in SETTINGS[model]
        },
        partial(checks.relative_error, expected=checks.reference(file, {"input": x})),
        lambda _: checks.TOLERANCES["fp32"],
        arguments.seconds,
    )
    print(f"\n{model}, input {'x'.join(map(str, x.shape))}")
    rows = []
    for setting, result in results.items():
        ratio = result.over(results[label({})])
        print(f"  {setting:22}  {summary(result, ratio)}", flush=True)
        rows.append({"model": model, "setting": setting, "ratio": ratio, **asdict(result)})
    return rows


def summary(result: race.Result, ratio: float | None) -> str:
    if result.failure:
        return f"FAILED  {result.failure}"
    sizes = "{activation_bytes:13,} B activations  {weight_bytes:11,} B weights  {launches:4} launches"
    return (
        f"{result.milliseconds:9.3f} ms  {ratio or math.nan:5.2f}x  {sizes.format(**result.details)}  "
        f"error {result.error:.1e}  compiled in {result.details['compile_seconds']:.1f} s"
    )


def chart(rows: list[dict[str, Any]], device: str) -> str:
    """Latency against `activation_bytes`, as SVG."""
    points = sorted((row["details"]["activation_bytes"] / MIB, row["milliseconds"]) for row in rows)
    left, right, top, bottom = 60, 620, 60, 310
    widest, slowest = math.ceil(points[-1][0]), max(ms for _, ms in points)
    step = next(step for power in range(-3, 9) for n in (1, 2, 5) if (step := n * 10.0**power) * 6 > slowest)
    ticks = [step * number for number in range(int(slowest * 1.05 / step) + 2)]

    def at(mib: float, ms: float) -> tuple[float, float]:
        return round(left + (right - left) * mib / widest, 1), round(bottom - (bottom - top) * ms / ticks[-1], 1)

    def text(x: float, y: float, words: str, anchor: str = "middle", size: int = 12) -> str:
        return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 360" font-family="sans-serif" fill="#222">',
        '<rect width="640" height="360" fill="white"/>',
        text(left, 24, "MobileNetV2, fp32, batch 1: latency in ms against memory", "start", 15),
        text(left, 42, device, "start", 10),
        text((left + right) / 2, 350, "activation_bytes in MiB"),
        *(text(at(mib, 0)[0], bottom + 18, str(mib)) for mib in range(widest + 1)),
    ]
    for ms in ticks:
        y = at(0, ms)[1]
        parts += [f'<path d="M{left} {y}H{right}" stroke="#ddd"/>', text(left - 8, y + 4, f"{ms:g}", "end")]
    line = " ".join("{},{}".format(*at(*point)) for point in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="#1f5fa8" stroke-width="2"/>')
    for point in points:
        x, y = at(*point)
        parts += [f'<circle cx="{x}" cy="{y}" r="4" fill="#1f5fa8"/>', text(x + 5, y - 8, f"{point[1]:.3g}", "start")]
    return "\n".join([*parts, "</svg>\n"])


def workload(model: str, folder: str, arguments: argparse.Namespace) -> tuple[Path, np.ndarray]:
    if model != "frame":
        return models.path(model), models.feeds(model)["input"]
    onnx.save(frame.denoiser(), file := Path(folder, "frame.onnx"))
    return file, np.random.default_rng(0).random((1, 3, *arguments.frame[::-1]), np.float32)


def main() -> int:
    parser = race.argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    parser.add_argument("--frame", nargs=2, type=int, default=[3840, 2160], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--tuning", metavar="FILE", help="tuning records")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write MobileNetV2's curve here, as SVG")
    arguments = race.parse_arguments(parser)
    print(race.describe(arguments.device), flush=True)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for model in arguments.models:
            rows += measure(model, *workload(model, folder, arguments), arguments)
            race.save(arguments.json, arguments.device, results=rows)
    curve = [row for row in rows if row["model"] == "mobilenetv2" and not row["failure"]]
    if arguments.chart and curve:
        arguments.chart.write_text(chart(curve, race.describe(arguments.device)))
    return int(any(row["failure"] for row in rows))


if __name__ == "__main__":
    race.exit_with(main)
