"""An upscaler and the two halves of a latent diffusion model, in plain PyTorch."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(channels: int, width: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(channels, width, 3, stride, 1)


def _doubled(channels: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), _conv(channels, channels))


def _norm_and_conv(channels: int, width: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, channels), nn.SiLU(), _conv(channels, width))


class DenseBlock(nn.Module):
    """Each of its five convolutions reads the results of all before it."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.inner = nn.ModuleList(_conv(width + number * growth, growth) for number in range(4))
        self.last = _conv(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for conv in self.inner:
            parts.append(functional.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(parts, 1))


class Esrgan(nn.Module):
    """It has twelve dense blocks, and makes a picture four times as wide."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.body = _conv(3, 64), nn.Sequential(*(DenseBlock() for _ in range(12)), _conv(64, 64))
        layers = _doubled(64), _doubled(64), _conv(64, 64)
        self.head = nn.Sequential(*(each for layer in layers for each in (layer, nn.LeakyReLU(0.2))), _conv(64, 3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.head(x + self.body(x))


class Residual(nn.Module):
    def __init__(self, channels: int, width: int, time_width: int = 0) -> None:
        super().__init__()
        self.first, self.second = _norm_and_conv(channels, width), _norm_and_conv(width, width)
        self.shortcut = nn.Identity() if channels == width else nn.Conv2d(channels, width, 1)
        self.time = nn.Linear(time_width, width) if time_width else None

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        y = self.first(x)
        y = y if self.time is None else y + self.time(time)[..., None, None]
        return self.shortcut(x) + self.second(y)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context_width: int) -> None:
        super().__init__()
        self.heads, self.out = heads, nn.Linear(width, width)
        self.projections = nn.ModuleList(nn.Linear(each, width, bias=False) for each in (width, *[context_width] * 2))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        pairs = zip(self.projections, (x, context, context), strict=True)
        heads = (project(each).unflatten(2, (self.heads, -1)).transpose(1, 2) for project, each in pairs)
        return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class PixelAttention(nn.Module):
    """Each pixel attends to all others, with one head."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.GroupNorm(32, width), Attention(width, 1, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).mT
        return x + self.attention(tokens, tokens).mT.reshape(x.shape)


def vae_decoder() -> nn.Module:
    """It has Stable Diffusion's widths, with one block at each level."""
    layers = [_conv(4, 512), Residual(512, 512), PixelAttention(512), Residual(512, 512)]
    for channels, width in itertools.pairwise((512, 512, 512, 256)):
        layers += [Residual(channels, width), _doubled(width)]
    return nn.Sequential(*layers, Residual(256, 128), _norm_and_conv(128, 3))


class Transformer(nn.Module):
    """The pixels attend to each other and to a text, and pass through a gated MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = Attention(width, 8, width), Attention(width, 8, 768)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        tokens = self.enter(x).flatten(2).mT
        normal = self.norms[0](tokens)
        tokens = tokens + self.own(normal, normal)
        tokens = tokens + self.cross(self.norms[1](tokens), text)
        value, gate = self.up(self.norms[2](tokens)).chunk(2, -1)
        tokens = tokens + self.down(value * functional.gelu(gate))
        return x + self.leave(tokens.mT.reshape(x.shape))


class Level(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.residual, self.transformer = Residual(channels, width, 1280), Transformer(width)

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        return self.transformer(self.residual(x, time), text)


class DiffusionUNet(nn.Module):
    """It has Stable Diffusion 1.5's widths, with one block at each level. `time` is the step's embedding."""

    def __init__(self, widths: tuple[int, ...] = (320, 640, 1280)) -> None:
        super().__init__()
        self.stem, self.head = _conv(4, widths[0]), _norm_and_conv(widths[0], 4)
        self.down = nn.ModuleList(map(Level, (widths[0], *widths), widths))
        self.halve = nn.ModuleList(_conv(width, width, 2) for width in widths)
        self.middle = Level(widths[-1], widths[-1])
        below = (widths[-1], *widths[:0:-1])
        self.enlarge = nn.ModuleList(map(_doubled, below))
        self.up = nn.ModuleList(Level(a + b, b) for a, b in zip(below, widths[::-1], strict=True))

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for level, halve in zip(self.down, self.halve, strict=True):
            skips.append(level(x, time, text))
            x = halve(skips[-1])
        x = self.middle(x, time, text)
        for enlarge, level in zip(self.enlarge, self.up, strict=True):
            x = level(torch.cat([enlarge(x), skips.pop()], 1), time, text)
        return self.head(x)
