"""A model with two layers that ONNX lacks, written in OpenCL and checked against numpy prototypes.

The activation fuses into the convolution before it, and the median filter is one more launch. No data leaves the
device. The command line takes this file too: `texelc run model.onnx --custom-ops examples/custom_layer.py`.
"""

import numpy as np
import onnx
import onnx.parser
from numpy.lib.stride_tricks import sliding_window_view
from onnx import numpy_helper

import texelc

SHAPE = (1, 3, 48, 64)

SNAKE = texelc.PointwiseOp(
    "Snake",
    "T s = sin(frequency * x); return x + s * s / frequency;",
    domain="example",
    attributes={"frequency": 1.0},
)

MEDIAN = texelc.KernelOp(
    "Median",
    """
    kernel void median(global const float *x, global float *y) {
      int w = get_global_id(0), h = get_global_id(1), n = get_global_id(2) / Y_DIM1, c = get_global_id(2) % Y_DIM1;
      float sorted[WINDOW * WINDOW];
      for (int i = 0; i < WINDOW * WINDOW; i++) {
        float value = x[X_AT(n, c, h + i / WINDOW, w + i % WINDOW)];
        int j = i;
        for (; j > 0 && sorted[j - 1] > value; j--) sorted[j] = sorted[j - 1];
        sorted[j] = value;
      }
      y[Y_AT(n, c, h, w)] = sorted[WINDOW * WINDOW / 2];
    }
    """,
    domain="example",
    # With "strided", the compiler picks the layout and the macros X_AT and Y_AT follow it.
    inputs=[texelc.Operand("x", layouts="strided")],
    outputs=[texelc.Operand("y", layouts="strided")],
    attributes={"window": 3},
    shape=lambda node: (*node.inputs[0][:2], *(size - node.attributes["window"] + 1 for size in node.inputs[0][2:])),
    global_size=lambda node: (node.outputs[0][3], node.outputs[0][2], node.outputs[0][0] * node.outputs[0][1]),
)


def prototypes() -> list[texelc.PythonOp]:
    def snake(x: np.ndarray, frequency: float) -> np.ndarray:
        return x + np.sin(frequency * x) ** 2 / frequency

    def median(x: np.ndarray, window: int) -> np.ndarray:
        return np.median(sliding_window_view(x, (window, window), axis=(2, 3)), axis=(4, 5))

    return [
        texelc.PythonOp("Snake", snake, domain="example"),
        texelc.PythonOp("Median", median, domain="example", shape=MEDIAN.shape),
    ]


def network() -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17, "example" : 1]>
        denoiser (float{list(SHAPE)} image) => (float[1, 3, ?, ?] clean) {{
            features = Conv<pads = [1, 1, 1, 1]>(image, encoder)
            active = example.Snake<frequency = 2.0>(features)
            filtered = example.Median<window = 3>(active)
            clean = Conv(filtered, decoder)
        }}""")
    random = np.random.default_rng(0)
    for name, shape in {"encoder": (16, 3, 3, 3), "decoder": (3, 16, 1, 1)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.standard_normal(shape, np.float32) / 5, name))
    return model


def main() -> None:
    feeds = {"image": np.random.default_rng(1).random(SHAPE, np.float32)}
    results = []
    for label, ops in (("Python", prototypes()), ("OpenCL", [SNAKE, MEDIAN])):
        with texelc.compile(network(), custom_ops=ops) as model:
            results.append(model.run(feeds)["clean"])
            stats = model.stats()
        print(f"{label}: {stats['launches']} launches, {stats['python_calls']} Python calls")
    print("the results", "agree" if np.allclose(*results, atol=1e-4) else "DIFFER")


if __name__ == "__main__":
    main()
