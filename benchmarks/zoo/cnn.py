"""ResNet-50 v1.5 and MobileNetV2, as torchvision lays them out, with their batch norms left in."""

import numpy as np
import onnx
from onnx import helper

from zoo.builder import Builder, parameter
from zoo.calibration import SIDE, calibrate, pictures

CLASSES = 1000
# Unlike a trained network, a random one amplifies rounding errors at each layer, until no fp16 run could
# pass a check. Quiet residual branches and mostly open activations keep it as tame as a trained one.
BRANCH_GAIN = 0.25
SHIFT = 1.0


def resnet50() -> onnx.ModelProto:
    b = Builder()
    x = b.op("/stem", "Relu", _conv_norm(b, "/stem/conv", "input", 3, 64, kernel=7, stride=2))
    x = b.op("/stem", "MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, (width, blocks, stride) in enumerate([(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)], 1):
        for block in range(blocks):
            x = _bottleneck(b, f"/layer{stage}.{block}", x, channels, width, 1 if block else stride)
            channels = 4 * width
    return _classifier(b, "resnet50", x, channels)


def mobilenetv2() -> onnx.ModelProto:
    b = Builder()
    x = _relu6(b, "/stem", _conv_norm(b, "/stem/conv", "input", 3, 32, kernel=3, stride=2))
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    channels = 32
    for stage, (width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            scope, hidden = f"/stage{stage}.{block}", channels * (6 if stage else 1)
            x = _inverted_residual(b, scope, x, channels, hidden, width, 1 if block else stride)
            channels = width
    x = _relu6(b, "/head", _conv_norm(b, "/head/conv", x, channels, 1280))
    return _classifier(b, "mobilenetv2", x, 1280)


def _bottleneck(b: Builder, scope: str, x: str, channels: int, width: int, stride: int) -> str:
    y = b.op(scope, "Relu", _conv_norm(b, f"{scope}/conv1", x, channels, width))
    y = b.op(scope, "Relu", _conv_norm(b, f"{scope}/conv2", y, width, width, kernel=3, stride=stride))
    y = _conv_norm(b, f"{scope}/conv3", y, width, 4 * width, gain=BRANCH_GAIN, shift=0.0)
    if channels != 4 * width:
        x = _conv_norm(b, f"{scope}/downsample", x, channels, 4 * width, stride=stride)
    return b.op(scope, "Relu", b.op(scope, "Add", y, x))


def _inverted_residual(b: Builder, scope: str, x: str, channels: int, hidden: int, width: int, stride: int) -> str:
    y = x if hidden == channels else _relu6(b, scope, _conv_norm(b, f"{scope}/expand", x, channels, hidden))
    y = _conv_norm(b, f"{scope}/depthwise", y, hidden, hidden, kernel=3, stride=stride, group=hidden)
    residual = stride == 1 and width == channels
    gain = BRANCH_GAIN if residual else 1.0
    y = _conv_norm(b, f"{scope}/project", _relu6(b, scope, y), hidden, width, gain=gain, shift=0.0)
    return b.op(scope, "Add", x, y) if residual else y


def _conv_norm(
    b: Builder,
    scope: str,
    x: str,
    channels: int,
    width: int,
    *,
    kernel: int = 1,
    stride: int = 1,
    group: int = 1,
    gain: float = 1.0,
    shift: float = SHIFT,
) -> str:
    shape = (width, channels // group, kernel, kernel)
    weight = b.normal(parameter(scope, "weight"), shape, np.prod(shape[1:]) ** -0.5)
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [kernel // 2] * 4}
    x = b.op(scope, "Conv", x, weight, group=group, **window)
    scale = b.normal(parameter(scope, "norm.weight"), [width], 0.1 * gain, gain)
    bias = b.normal(parameter(scope, "norm.bias"), [width], 0.2 * gain, shift)
    mean = b.weight(parameter(scope, "norm.running_mean"), np.zeros(width, np.float32))
    variance = b.weight(parameter(scope, "norm.running_var"), np.ones(width, np.float32))
    return b.op(scope, "BatchNormalization", x, scale, bias, mean, variance, epsilon=1e-5)


def _relu6(b: Builder, scope: str, x: str) -> str:
    return b.op(scope, "Clip", x, b.constant(scope, 0.0), b.constant(scope, 6.0))


def _classifier(b: Builder, name: str, x: str, channels: int) -> onnx.ModelProto:
    x = b.op("/pool", "Flatten", b.op("/pool", "GlobalAveragePool", x), axis=1)
    weight = b.normal("fc.weight", (CLASSES, channels), channels**-0.5)
    b.op("/fc", "Gemm", x, weight, b.normal("fc.bias", [CLASSES], 0.1), transB=1)
    image = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", CLASSES])
    model = b.model(name, [image], logits, opset=17)
    calibrate(model, {"input": pictures(b.rng, 4)})
    return model
