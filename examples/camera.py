"""A camera pipeline with no copy: a 1080p NV12 frame in imported memory goes straight into a model.

The device converts the colours and letterboxes the frame. The model finds a red ball in it, and only two numbers come
back. A file in memory stands in for the dma-buf that a real camera gives, so this needs Linux.
"""

import mmap
import os

import numpy as np
import onnx
from onnx import helper, numpy_helper

import texelc

HEIGHT, WIDTH, STRIDE = 1080, 1920, 2048
SIDE = 320
"""The model takes a square of so many pixels."""


def ball_finder() -> onnx.ModelProto:
    """Returns a model that gives the centre of whatever is red, as x and y."""
    centres = np.indices((SIDE, SIDE), np.float32)[::-1].reshape(2, -1).T + 0.5
    weights = {"red": np.float32([1, -1, -1]).reshape(1, 3, 1, 1), "centres": centres}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "red"], ["difference"]),
            helper.make_node("Relu", ["difference"], ["redness"]),
            helper.make_node("Flatten", ["redness"], ["row"]),
            helper.make_node("MatMul", ["row", "centres"], ["moments"]),
            helper.make_node("ReduceSum", ["row"], ["mass"]),
            helper.make_node("Div", ["moments", "mass"], ["centre"]),
        ],
        "ball finder",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, (1, 3, SIDE, SIDE))],
        [helper.make_tensor_value_info("centre", onnx.TensorProto.FLOAT, (1, 2))],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def capture(frame: np.ndarray, x: int, y: int) -> None:
    """Plays the camera: it draws a red ball on grey. The chroma plane has a U and a V for each two by two pixels."""
    rows, columns = np.indices((HEIGHT // 2, WIDTH // 2)) * 2 + 1
    is_ball = np.hypot(columns - x, rows - y) < 90
    frame[:HEIGHT, :WIDTH] = np.where(is_ball, 81, 126).repeat(2, 0).repeat(2, 1)
    frame[HEIGHT:, :WIDTH] = np.where(is_ball[..., None], (90, 240), 128).reshape(HEIGHT // 2, WIDTH)


def main() -> None:
    picture = texelc.Picture("NV12", (HEIGHT, WIDTH), fit="letterbox", stride=STRIDE)
    model = texelc.compile(ball_finder(), pictures={"image": picture})

    descriptor, size = os.memfd_create("frame"), HEIGHT * 3 // 2 * STRIDE
    os.ftruncate(descriptor, size)
    frame = np.frombuffer(mmap.mmap(descriptor, size), np.uint8).reshape(-1, STRIDE)
    try:
        memory = model.import_memory(descriptor, size)
    except texelc.Error as error:  # A GPU takes only a true dma-buf.
        print(f"binding the frame as an array, since {error}")
        memory = frame
    centre = model.host_array("centre")
    binding = model.bind({"image": memory}, {"centre": centre})

    for step in range(5):
        x, y = 300 + 300 * step, 900 - 180 * step
        capture(frame, x, y)
        binding.run().wait()
        found = model.pictures["image"].to_frame(centre[0])
        print(f"frame {step}: ball at ({x}, {y}), found at ({found[0]:.0f}, {found[1]:.0f})")


if __name__ == "__main__":
    main()
