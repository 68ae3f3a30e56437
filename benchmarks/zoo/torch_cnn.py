"""ResNet-18, MobileNetV3-Large and EfficientNet-B0 in plain PyTorch, for export.py."""

from collections import OrderedDict

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from zoo.calibration import pictures
from zoo.cnn import BRANCH_GAIN, CLASSES, SHIFT

Activation = type[nn.Module]


class BasicBlock(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv_norm(channels, width, 3, stride)
        self.conv2, self.bn2 = _conv_norm(width, width, 3)
        self.downsample = _conv_norm(channels, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int, activation: Activation, gate: Activation) -> None:
        super().__init__()
        reduce, expand = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), reduce, activation(), expand, gate())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class InvertedResidual(nn.Module):
    def __init__(
        self,
        channels: int,
        hidden: int,
        width: int,
        kernel: int,
        stride: int,
        activation: Activation,
        excite: nn.Module,
    ) -> None:
        super().__init__()
        self.residual = stride == 1 and channels == width
        expand = [] if hidden == channels else [_conv_norm(channels, hidden, 1), activation()]
        depthwise = _conv_norm(hidden, hidden, kernel, stride, groups=hidden)
        project = _conv_norm(hidden, width, 1, gain=BRANCH_GAIN if self.residual else 1.0, shift=0.0)
        self.block = nn.Sequential(*expand, depthwise, activation(), excite, project)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x) if self.residual else self.block(x)


def resnet18() -> nn.Module:
    """With timm's pretrained weights, hence these layer names."""
    conv, norm = _conv_norm(3, 64, 7, 2)
    layers = OrderedDict(conv1=conv, bn1=norm, relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for stage, (channels, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        first = BasicBlock(channels, width, width // channels)
        layers[f"layer{stage}"] = nn.Sequential(first, BasicBlock(width, width, 1))
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, CLASSES))
    model = nn.Sequential(layers)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def mobilenetv3() -> nn.Module:
    # Kernel, hidden channels, width, stride, and the channels of squeeze-and-excite where there is one.
    early = [(3, 16, 16, 1, 0), (3, 64, 24, 2, 0), (3, 72, 24, 1, 0), (5, 72, 40, 2, 24)]
    early += [(5, 120, 40, 1, 32)] * 2
    late = [(3, 240, 80, 2, 0), (3, 200, 80, 1, 0), (3, 184, 80, 1, 0), (3, 184, 80, 1, 0)]
    late += [(3, 480, 112, 1, 120), (3, 672, 112, 1, 168), (5, 672, 160, 2, 168)]
    late += [(5, 960, 160, 1, 240)] * 2
    model = nn.Sequential(_conv_norm(3, 16, 3, 2), nn.Hardswish())
    channels = 16
    for activation, blocks in [(nn.ReLU, early), (nn.Hardswish, late)]:
        for kernel, hidden, width, stride, squeezed in blocks:
            excite = SqueezeExcite(hidden, squeezed, nn.ReLU, nn.Hardsigmoid) if squeezed else nn.Identity()
            model.append(InvertedResidual(channels, hidden, width, kernel, stride, activation, excite))
            channels = width
    model.extend([_conv_norm(channels, 960, 1), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    model.extend([nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, CLASSES)])
    return _calibrated(model)


def efficientnet_b0() -> nn.Module:
    # Kernel, width, blocks, stride.
    stages = [(3, 16, 1, 1), (3, 24, 2, 2), (5, 40, 2, 2), (3, 80, 3, 2), (5, 112, 3, 1), (5, 192, 4, 2)]
    stages += [(3, 320, 1, 1)]
    model = nn.Sequential(_conv_norm(3, 32, 3, 2), nn.SiLU())
    channels = 32
    for stage, (kernel, width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            hidden, step = channels * (6 if stage else 1), 1 if block else stride
            excite = SqueezeExcite(hidden, channels // 4, nn.SiLU, nn.Sigmoid)
            model.append(InvertedResidual(channels, hidden, width, kernel, step, nn.SiLU, excite))
            channels = width
    model.extend([_conv_norm(channels, 1280, 1), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    return _calibrated(model.append(nn.Linear(1280, CLASSES)))


def _conv_norm(
    channels: int,
    width: int,
    kernel: int,
    stride: int = 1,
    *,
    groups: int = 1,
    gain: float = 1.0,
    shift: float = SHIFT,
) -> nn.Sequential:
    conv = nn.Conv2d(channels, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(width, momentum=1.0)
    nn.init.normal_(norm.weight, gain, 0.1 * gain)
    nn.init.normal_(norm.bias, shift, 0.2 * gain)
    return nn.Sequential(conv, norm)


def _calibrated(model: nn.Module) -> nn.Module:
    """With a momentum of 1, one pass in training mode leaves each batch norm its input's statistics."""
    with torch.no_grad():
        model.train()(torch.from_numpy(pictures(np.random.default_rng(0), 4)))
    return model
