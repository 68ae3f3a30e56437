"""A small network for large frames: eight 3×3 convolutions with one long skip connection."""

from itertools import pairwise

import onnx
from onnx import TensorProto, helper

from zoo.builder import Builder

CHANNELS = (3, *[32] * 7, 3)


def denoiser() -> onnx.ModelProto:
    """The first convolution's result is added to the seventh's. Height and width are open."""
    builder = Builder()
    results = ["input"]
    for number, (inputs, outputs) in enumerate(pairwise(CHANNELS), 1):
        scope = f"/conv{number}"
        weight = builder.normal(f"conv{number}.weight", (outputs, inputs, 3, 3), (2 / (9 * inputs)) ** 0.5)
        bias = builder.normal(f"conv{number}.bias", (outputs,), 0.1)
        x = builder.op(scope, "Conv", results[-1], weight, bias, pads=[1] * 4)
        if number == 7:
            x = builder.op(scope, "Add", x, results[1])
        results.append(x if number == 8 else builder.op(scope, "Relu", x))
    frame, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 3, "height", "width"])
        for name in ("input", "output")
    )
    return builder.model("denoiser", [frame], output, 17)
