"""Looks for cliffs: it runs each kind of kernel on awkward shapes, and gives its share of the device's roofline.

    python benchmarks/cliffs.py

The roofline is the time that the arithmetic or the traffic takes at the target's estimated rates, whichever is longer.
The slowest cases are listed first. Every output is checked against onnxruntime.
"""

import statistics
from collections.abc import Iterator
from typing import Any

import checks
import numpy as np
import race
from onnx import helper, numpy_helper

import texelc
from texelc.runtime.opencl import description

ROWS = (1, 4_000_037), (7, 500_009), (1_000_003, 3), (2053, 2039)
PICTURES = (
    (1, 1, 2039, 2053),
    (1, 3, 1080, 1920),
    (1, 67, 127, 131),
    (61, 509, 7, 5),
    (1, 31, 100_003),
    (1, 13, 31, 61, 67),
)
PRODUCTS = (1, 4099, 4093), (4099, 4093, 1), (67, 65_537, 71), (200_003, 7, 5), (1021, 1031, 1033)

Case = tuple[str, list[tuple[int, ...]], list[np.ndarray], dict[str, Any]]
"""An op, the shapes of its inputs, its constants and its attributes."""


def cases(rng: np.random.Generator) -> Iterator[Case]:
    for shape in ROWS:
        yield from (("Softmax", [shape], [], {"axis": axis}) for axis in (0, 1) if shape[axis] > 1)
        yield from (("ReduceMean", [shape], [np.array([axis])], {}) for axis in (0, 1) if shape[axis] > 1)
        yield "LayerNormalization", [shape], [np.ones(shape[1], "f")], {}
        yield "Transpose", [shape], [], {}
    for shape in PICTURES:
        channels, window = shape[1], [3] * (len(shape) - 2)
        pads = {"pads": [1] * 2 * len(window)}
        yield "Conv", [shape], [rng.random((5, channels, *window), "f")], pads
        yield "Conv", [shape], [rng.random((channels, 1, *window), "f")], pads | {"group": channels}
        yield "MaxPool", [shape], [], {"kernel_shape": window}
        yield "InstanceNormalization", [shape], [np.ones(channels, "f")] * 2, {}
    for m, k, n in PRODUCTS:
        yield "MatMul", [(m, k)], [rng.random((k, n), "f")], {}
    for queries, keys, width in (1, 8191, 64), (1499, 1499, 40), (4099, 7, 24):
        yield "Attention", [(1, 3, length, width) for length in (queries, keys, keys)], [], {}


def model_of(
    op_type: str, shapes: list[tuple[int, ...]], constants: list[np.ndarray], attributes: dict, dtype: str = "float32"
) -> bytes:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = [helper.make_tensor_value_info(f"x{n}", element, shape) for n, shape in enumerate(shapes)]
    weights = [numpy_helper.from_array(array, f"c{n}") for n, array in enumerate(constants)]
    node = helper.make_node(op_type, [each.name for each in (*inputs, *weights)], ["y"], **attributes)
    graph = helper.make_graph([node], "case", inputs, [helper.make_empty_tensor_value_info("y")], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11).SerializeToString()


def main() -> int:
    device = race.parse_arguments(race.argument_parser(__doc__)).device
    print(race.describe(device), flush=True)
    rng, target, rows = np.random.default_rng(0), description.describe(device), []
    for op_type, shapes, constants, attributes in cases(rng):
        source = model_of(op_type, shapes, constants, attributes)
        feeds = {f"x{number}": rng.standard_normal(shape, "f") for number, shape in enumerate(shapes)}
        with texelc.compile(source, device) as model:
            outputs, runs = list(model.run(feeds).values()), model.profile(feeds, 5)
            flops = model.stats()["flops"]
        error = checks.relative_error(outputs, checks.session(source, checks.HOST_THREADS).run(None, feeds))
        seconds = statistics.median(sum(launch.seconds for launch in run) for run in runs)
        traffic = sum(array.nbytes for array in (*feeds.values(), *constants, *outputs))
        label = f"{op_type} {shapes[0]} {attributes.get('axis', attributes.get('group', ''))}"
        rows.append((target.roofline(flops, traffic) / seconds if seconds else 1, label, seconds, error))
    for share, label, seconds, error in sorted(rows):
        print(f"{share:6.1%}  {1e3 * seconds:8.3f} ms  off by {error:.0e}  {label}")
    return int(not all(error <= 10 * checks.TOLERANCES["fp32"] for *_, error in rows))


if __name__ == "__main__":
    race.exit_with(main)
