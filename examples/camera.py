"""A camera pipeline that never leaves the device.

Our own kernel fills a padded NHWC frame, a model finds the edges in it, and a second kernel of ours
locates them. The three chain through events; only two numbers a frame come back to the host.
"""

import warnings

import numpy as np
import onnx
import pyopencl as cl
from onnx import helper, numpy_helper

import texelc

HEIGHT, WIDTH = 240, 320
SHAPE = (1, 3, HEIGHT, WIDTH)
# In NHWC order `right` pads the channels, here from RGB to RGBX, and `bottom` pads each row of pixels.
LAYOUT = texelc.Padded(right=1, bottom=16, order="NHWC")

KERNELS = """
kernel void capture(global float4 *frame, int pixels_per_row, float x, float y) {
  int column = get_global_id(0), row = get_global_id(1);
  float ball = hypot(column - x, row - y) < 20.0f;
  frame[row * pixels_per_row + column] = (float4)(ball, 0.5f * ball, 0.0f, NAN);
}

kernel void locate(global const float *edges, int width, int height, global float2 *centre) {
  float3 sum = 0.0f;
  for (int row = 0; row < height; row++)
    for (int column = 0; column < width; column++)
      sum += edges[row * width + column] * (float3)(column, row, 1.0f);
  *centre = sum.xy / sum.z;
}
"""


def edge_detector() -> onnx.ModelProto:
    """Sobel filters, and the sum of their magnitudes."""
    sobel = np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32)
    weights = {
        "sobel": np.stack([sobel, sobel.T])[:, None].repeat(3, axis=1),
        "sum": np.ones((1, 2, 1, 1), np.float32),
    }
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["frame", "sobel"], ["gradients"], pads=[1, 1, 1, 1]),
            helper.make_node("Abs", ["gradients"], ["magnitudes"]),
            helper.make_node("Conv", ["magnitudes", "sum"], ["edges"]),
        ],
        "edge detector",
        [helper.make_tensor_value_info("frame", onnx.TensorProto.FLOAT, SHAPE)],
        [helper.make_tensor_value_info("edges", onnx.TensorProto.FLOAT, (1, 1, HEIGHT, WIDTH))],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    model = texelc.compile(edge_detector(), layouts={"frame": LAYOUT})
    context = model.queue.context
    queue = cl.CommandQueue(context)
    # Intel's runtime writes a log for every build, which pyopencl turns into a warning.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        program = cl.Program(context, KERNELS).build()
    capture, locate = program.capture, program.locate

    frame = cl.Buffer(context, cl.mem_flags.READ_WRITE, LAYOUT.nbytes(SHAPE, np.float32))
    edges = cl.Buffer(context, cl.mem_flags.READ_WRITE, HEIGHT * WIDTH * 4)
    centre = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 8)
    binding = model.bind({"frame": frame}, {"edges": edges})

    found = np.empty(2, np.float32)
    for step in range(5):
        x, y = np.float32([60 + 50 * step, 200 - 30 * step])
        captured = capture(queue, (WIDTH, HEIGHT), None, frame, np.int32(WIDTH + LAYOUT.bottom), x, y)
        detected = binding.run(wait_for=[captured])
        locate(queue, (1,), None, edges, np.int32(WIDTH), np.int32(HEIGHT), centre, wait_for=[detected])
        cl.enqueue_copy(queue, found, centre)
        print(f"frame {step}: ball at ({x:.0f}, {y:.0f}), found at ({found[0]:.0f}, {found[1]:.0f})")


if __name__ == "__main__":
    main()
