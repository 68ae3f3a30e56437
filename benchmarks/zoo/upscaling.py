"""Networks that enlarge pictures, and the way from a camera's frame to a classifier's input. Weights are seeded."""

import numpy as np
import onnx
from onnx import numpy_helper


def _model(text: str, shapes: dict[str, tuple[int, ...]]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = rng.standard_normal(shape, np.float32) * np.float32(2 / np.prod(shape[1:] or 200)) ** 0.5
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


def espcn() -> onnx.ModelProto:
    """It enlarges the brightness of a frame three times."""
    return _model(
        """espcn (float[1, 1, height, width] input) => (float[1, 1, ?, ?] output) {
            a = Conv<pads = [2, 2, 2, 2]>(input, u)  b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, v)  d = Relu(c)
            e = Conv<pads = [1, 1, 1, 1]>(d, w)  f = Relu(e)
            g = Conv<pads = [1, 1, 1, 1]>(f, x)
            output = DepthToSpace<blocksize = 3, mode = "CRD">(g)
        }""",
        {"u": (64, 1, 5, 5), "v": (64, 64, 3, 3), "w": (32, 64, 3, 3), "x": (9, 32, 3, 3)},
    )


def unet(widths: tuple[int, ...] = (16, 32, 64, 128), kernel: int = 2) -> onnx.ModelProto:
    """Each level has two convolutions on the way down, and a ConvTranspose, its skip and two more on the way up."""
    lines, shapes = [], {}

    def convolved(name: str, x: str, inputs: int, outputs: int) -> None:
        for step, (source, channels) in enumerate(((x, inputs), (f"{name}_0", outputs))):
            shapes[f"{name}_w{step}"], shapes[f"{name}_b{step}"] = (outputs, channels, 3, 3), (outputs,)
            lines.append(f"{name}_c{step} = Conv<pads = [1, 1, 1, 1]>({source}, {name}_w{step}, {name}_b{step})")
            lines.append(f"{name}_{step} = Relu({name}_c{step})")

    convolved("down0", "input", 3, widths[0])
    for level, width in enumerate(widths[1:], 1):
        lines.append(f"pool{level} = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(down{level - 1}_1)")
        convolved(f"down{level}", f"pool{level}", widths[level - 1], width)
    x, pad, extra = f"down{len(widths) - 1}_1", (kernel - 1) // 2, kernel % 2
    for level, width in reversed(list(enumerate(widths[:-1]))):
        shapes[f"t{level}"], shapes[f"tb{level}"] = (widths[level + 1], width, kernel, kernel), (width,)
        attributes = f"strides = [2, 2], pads = {[pad] * 4}, output_padding = {[extra] * 2}"
        lines.append(f"wide{level} = ConvTranspose<{attributes}>({x}, t{level}, tb{level})")
        lines.append(f"both{level} = Concat<axis = 1>(down{level}_1, wide{level})")
        convolved(f"up{level}", f"both{level}", 2 * width, width)
        x = f"up{level}_1"
    body = "\n".join([*lines, f"output = Conv({x}, last)"])
    heading = "unet (float[1, 3, height, width] input) => (float[1, 3, height, width] output)"
    return _model(f"{heading} {{ {body} }}", shapes | {"last": (3, widths[0], 1, 1)})


def from_nv12() -> onnx.ModelProto:
    """It turns the two planes of a frame into RGB at 224 by 224."""
    return _model(
        """nv12 (uint8[1, 1, height, width] luma, uint8[1, half_height, half_width, 2] chroma)
        => (float[1, 3, 224, 224] rgb)
        <float[4] twice = {1, 1, 2, 2}, float[3, 1, 1] middle = {16, 128, 128}, float black = {0}, float white = {255},
         float[3, 3, 1, 1] bt601 = {1.164, 0, 1.596, 1.164, -0.392, -0.813, 1.164, 2.017, 0},
         int64[4] size = {1, 3, 224, 224}>
        {
            y = Cast<to = 1>(luma)  planes = Transpose<perm = [0, 3, 1, 2]>(chroma)  small = Cast<to = 1>(planes)
            uv = Resize<mode = "nearest">(small, "", twice)
            yuv = Concat<axis = 1>(y, uv)  centred = Sub(yuv, middle)
            colours = Conv(centred, bt601)  clipped = Clip(colours, black, white)
            rgb = Resize<mode = "linear">(clipped, "", "", size)
        }""",
        {},
    )
