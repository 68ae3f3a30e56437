"""Times what the borders of a model cost, and checks every output against onnxruntime.

frame: a filter on a 1080p frame, through `Model.run`'s copies and bound to the caller's memory.
activations: MobileNetV2 with its own, beside the same as a custom pointwise op and as a Python function.

    python benchmarks/custom_ops.py

The exit status is 1 if anything failed.
"""

import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import checks
import models
import numpy as np
import onnx
import pyopencl as cl
import pyopencl.array
import race
from onnx import helper
from race import Contender
from zoo.builder import Builder

import texelc

FRAME = (1, 3, 1080, 1920)
PADDING = texelc.Padded(top=1, right=32, bottom=1, left=32)
DOMAIN = "custom"
POINTWISE = texelc.PointwiseOp("Relu6", "T y = x < 0 ? 0 : x; return y > 6 ? 6 : y;", domain=DOMAIN)
"""The same two steps as the built-in Clip, so that only the cost of being a custom op is compared."""
PYTHON = texelc.PythonOp("Relu6", lambda x: np.clip(x, 0, 6), domain=DOMAIN)

Feeds = dict[str, np.ndarray]
Entries = dict[str, Callable[[], Contender]]


def with_custom_activations(original: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    for node in model.graph.node:
        if node.op_type == "Clip":
            node.op_type, node.domain = "Relu6", DOMAIN
            del node.input[1:]
    return model


def frame_filter() -> onnx.ModelProto:
    """A 3×3 filter on each colour and a ReLU: light work, as much image processing is."""
    b = Builder()
    b.op("/filter", "Relu", b.op("/filter", "Conv", "x", b.normal("k", (3, 1, 3, 3), 1 / 3), pads=[1] * 4, group=3))
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, FRAME) for name in "xy")
    return b.model("filter", [x], y, opset=17)


def details(model: texelc.Model, **more: Any) -> dict[str, Any]:
    return {key: model.stats()[key] for key in ("launches", "python_calls")} | more


def copied(source: onnx.ModelProto, feeds: Feeds, **options: Any) -> Contender:
    model = texelc.compile(source, shapes={name: array.shape for name, array in feeds.items()}, **options)
    return Contender(lambda: model.run(feeds), lambda: list(model.run(feeds).values()), details(model))


def bound(model: texelc.Model, x: Any, y: Any, read: Callable[[], np.ndarray]) -> Contender:
    binding = model.bind({model.inputs[0].name: x}, {model.outputs[0].name: y})

    def outputs() -> list[np.ndarray]:
        binding.run().wait()
        return [read()]

    return Contender(lambda: binding.run().wait(), outputs, details(model, copies=list(binding.copies)))


def on_device(source: onnx.ModelProto, feeds: Feeds, **options: Any) -> Contender:
    model = texelc.compile(source, shapes={name: array.shape for name, array in feeds.items()}, **options)
    (array,), (shape,) = feeds.values(), model.stats()["outputs"].values()
    y = cl.array.empty(model.queue, shape, np.float32)
    return bound(model, cl.array.to_device(model.queue, array), y, y.get)


def padded(source: onnx.ModelProto, feeds: Feeds, **options: Any) -> Contender:
    model = texelc.compile(source, layouts={"x": PADDING, "y": PADDING}, **options)
    rows, columns = (PADDING.top, PADDING.bottom), (PADDING.left, PADDING.right)
    frame = np.pad(feeds["x"], [(0, 0), (0, 0), rows, columns], constant_values=np.nan)
    x, y = (cl.array.to_device(model.queue, frame) for _ in "xy")
    return bound(model, x.data, y.data, lambda: y.get()[..., rows[0] : -rows[1], columns[0] : -columns[1]])


def on_host(source: onnx.ModelProto, feeds: Feeds, **options: Any) -> Contender:
    model = texelc.compile(source, **options)
    x, y = model.host_array("x"), model.host_array("y")
    x[...] = feeds["x"]
    return bound(model, x, y, y.copy)


def activations(device: cl.Device) -> tuple[Entries, list[np.ndarray]]:
    file, feeds = models.path("mobilenetv2"), models.feeds("mobilenetv2")
    original = onnx.load(file)
    custom = with_custom_activations(original)
    entries: Entries = {
        "original": partial(on_device, original, feeds, device=device),
        "pointwise op": partial(on_device, custom, feeds, device=device, custom_ops=[POINTWISE]),
        "Python op": partial(on_device, custom, feeds, device=device, custom_ops=[PYTHON]),
    }
    return entries, checks.reference(file, feeds)


def frames(device: cl.Device) -> tuple[Entries, list[np.ndarray]]:
    source, feeds = frame_filter(), {"x": np.random.default_rng(0).random(FRAME, np.float32)}
    ways = {"copied": copied, "bound buffers": on_device, "bound padded buffers": padded, "bound host arrays": on_host}
    entries: Entries = {name: partial(way, source, feeds, device=device) for name, way in ways.items()}
    return entries, checks.reference(source.SerializeToString(), feeds)


def announce(name: str, entry: Callable[[], Contender]) -> Contender:
    """A driver with no cached binaries takes a while over each model."""
    print(f"  preparing: {name}", file=sys.stderr, flush=True)
    return entry()


def summary(result: race.Result, ratio: float | None) -> str:
    if result.failure or ratio is None:
        return f"FAILED  {result.failure}" if result.failure else f"{result.milliseconds:9.3f} ms"
    counts = "{launches} launches, {python_calls} Python calls".format_map(result.details)
    copies = ", copied in each run" if result.details.get("copies") else ""
    return f"{result.milliseconds:9.3f} ms  {ratio:6.3f}x  error {result.error:.1e}  ({counts}{copies})"


def main() -> int:
    parts = {"frame": ("1080p frame", frames), "activations": ("MobileNetV2's activations", activations)}
    parser = race.argument_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts), help="default: both")
    arguments = race.parse_arguments(parser)
    print(race.describe(arguments.device), flush=True)
    rows = []
    for title, prepare in (parts[name] for name in arguments.parts):
        print(f"\n{title}, as a multiple of the first", flush=True)
        entries, expected = prepare(arguments.device)
        announced = {name: partial(announce, name, entry) for name, entry in entries.items()}
        error = partial(checks.relative_error, expected=expected)
        results = race.race(announced, error, lambda _: checks.TOLERANCES["fp32"], arguments.seconds)
        for name, result in results.items():
            ratio = result.over(next(iter(results.values())))
            print(f"  {name:20}  {summary(result, ratio)}", flush=True)
            rows.append({"benchmark": title, "name": name, "ratio": ratio, **asdict(result)})
        race.save(arguments.json, arguments.device, results=rows)
    return int(any(row["failure"] for row in rows))


if __name__ == "__main__":
    race.exit_with(main)
