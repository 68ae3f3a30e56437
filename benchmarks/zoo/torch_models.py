"""The models of cells.py: torchvision's and transformers' architectures with seeded weights, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision.models as vision
import transformers
from torch import Tensor, nn

from zoo import torch_heavy
from zoo.cnn import SHIFT


class UNet(nn.Module):
    """Each level has two 3×3 convolutions, each with GroupNorm and SiLU, and ConvTranspose leads back up."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._level, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(self._level(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 3, 1)

    @staticmethod
    def _level(channels: int, width: int) -> nn.Module:
        halves = ([nn.Conv2d(each, width, 3, 1, 1), nn.GroupNorm(8, width), nn.SiLU()] for each in (channels, width))
        return nn.Sequential(*(layer for half in halves for layer in half))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down[:-1]:
            skips.append(level(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class OneOutput(nn.Module):
    """Calls a model that returns a dictionary, and keeps the first entry."""

    def __init__(self, model: nn.Module, **options: object) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: Tensor) -> Tensor:
        return next(iter(self.model(x, **self.options).values()))


class Bert(nn.Module):
    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.model = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        if tokens.is_cuda:  # given a 2D mask, transformers would wait for the device to learn if there is any padding
            mask = mask.bool()[:, None, None, :].expand(-1, 1, tokens.shape[1], -1)
        return self.model(tokens, attention_mask=mask).last_hidden_state


def _whisper() -> nn.Module:
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    return OneOutput(WhisperEncoder(transformers.WhisperConfig(**sizes, attn_implementation="sdpa")))


def _deeplab() -> nn.Module:
    return OneOutput(vision.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None))


def _vit() -> nn.Module:
    model = vision.vit_b_16()
    nn.init.normal_(model.heads.head.weight, std=0.02)  # torchvision starts it at zero
    return model


def _gpt2() -> nn.Module:
    return OneOutput(transformers.GPT2Model(transformers.GPT2Config()), use_cache=False)


def _wav2vec2() -> nn.Module:
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config())
    nn.utils.parametrize.remove_parametrizations(model.encoder.pos_conv_embed.conv, "weight")
    return OneOutput(model)


def _segformer() -> nn.Module:
    return OneOutput(transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150)))


def _sam() -> nn.Module:
    model = transformers.SamVisionModel(transformers.SamVisionConfig(initializer_range=0.02))
    for name, parameter in model.named_parameters():
        if "pos" in name:  # transformers starts them at zero
            nn.init.normal_(parameter, std=0.02)
    return OneOutput(model)


def _llama() -> nn.Module:
    """These are four layers of Llama-3.2-1B, with a smaller table of tokens."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, max_position_embeddings=4096)
    return OneOutput(transformers.LlamaModel(config), use_cache=False)


def _mobilevit() -> nn.Module:
    import timm

    return timm.create_model("mobilevitv2_050")


def _diffusion_inputs(batch: int) -> list[Tensor]:
    return [torch.randn(batch, *shape) for shape in ((4, 64, 64), (1280,), (77, 768))]


def _noise(*shape: int) -> Callable[[int], list[Tensor]]:
    return lambda batch: [torch.randn(batch, *shape)]


def _tokens(length: int, masked: bool = True) -> Callable[[int], list[Tensor]]:
    """Each row keeps a half to seven eighths of its tokens, and the rest is padding."""

    def inputs(batch: int) -> list[Tensor]:
        mask = torch.arange(length) < torch.randint(length // 2, length * 7 // 8, (batch, 1))
        return [torch.randint(1000, 30000, (batch, length)), *([mask.long()] if masked else [])]

    return inputs


_PICTURES = _noise(3, 224, 224)


@dataclass(frozen=True)
class Recipe:
    module: Callable[[], nn.Module]
    inputs: Callable[[int], list[Tensor]] = _PICTURES


RECIPES = {
    "mobilenetv2": Recipe(vision.mobilenet_v2),
    "efficientnet-b0": Recipe(vision.efficientnet_b0),
    "deeplabv3": Recipe(_deeplab, _noise(3, 512, 512)),
    "convnext-t": Recipe(partial(vision.convnext_tiny, layer_scale=0.3)),
    "resnet50": Recipe(vision.resnet50),
    "densenet121": Recipe(vision.densenet121),
    "swin-t": Recipe(vision.swin_t),
    "minilm": Recipe(partial(Bert, hidden_size=384, num_hidden_layers=6, intermediate_size=1536), _tokens(128)),
    "vit-b16": Recipe(_vit),
    "bert-base": Recipe(Bert, _tokens(384)),
    "whisper-base": Recipe(_whisper, _noise(80, 3000)),
    "unet": Recipe(UNet, _noise(3, 512, 512)),
    "gpt2": Recipe(_gpt2, _tokens(256, masked=False)),
    "wav2vec2": Recipe(_wav2vec2, _noise(80_000)),
    "segformer-b0": Recipe(_segformer, _noise(3, 512, 512)),
    "regnet-y-1.6gf": Recipe(vision.regnet_y_1_6gf),
    "r3d-18": Recipe(vision.video.r3d_18, _noise(3, 16, 112, 112)),
    "vgg16": Recipe(vision.vgg16),
    "inception-v3": Recipe(partial(vision.inception_v3, aux_logits=False, init_weights=False), _noise(3, 299, 299)),
    "esrgan": Recipe(torch_heavy.Esrgan, _noise(3, 256, 256)),
    "vae-decoder": Recipe(torch_heavy.vae_decoder, _noise(4, 64, 64)),
    "sam-b": Recipe(_sam, _noise(3, 1024, 1024)),
    "llama-prompt": Recipe(_llama, _tokens(4096, masked=False)),
    "diffusion-unet": Recipe(torch_heavy.DiffusionUNet, _diffusion_inputs),
    "mobilevitv2": Recipe(_mobilevit, _noise(3, 256, 256)),
}


def calibrate(module: nn.Module, /, *inputs: Tensor, **named: Tensor) -> None:
    """Gives each batch norm the scale of its input, so that activations neither fade nor blow up.

    A mean of zero and a positive shift keep the network from magnifying its rounding errors layer by layer.
    """

    def fit(norm: nn.Module, arguments: tuple[Tensor]) -> None:
        norm.running_var.fill_(arguments[0].square().mean())
        nn.init.normal_(norm.weight, 1, 0.1)
        nn.init.normal_(norm.bias, SHIFT / 4, 0.2)

    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)]
    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    if hooks:
        module(*inputs, **named)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def seeded(name: str, batch: int) -> tuple[nn.Module, list[Tensor]]:
    """Returns a model on the CPU, and inputs for it. Both are the same in every process."""
    recipe = RECIPES[name]
    torch.manual_seed(0)
    module = recipe.module().eval().requires_grad_(False)
    for parameter_name, parameter in module.named_parameters():
        if parameter_name.endswith("bias"):  # an exporter would drop one that is all zeros
            nn.init.normal_(parameter, std=0.02)
        elif parameter.dim() == 1:
            parameter *= 1 + 0.1 * torch.randn_like(parameter)
    calibrate(module, *recipe.inputs(1))
    return module, recipe.inputs(batch)


def export(module: nn.Module, inputs: list[Tensor], file: str, **options: Any) -> None:
    names = [f"input{number}" for number in range(len(inputs))]
    torch.onnx.export(module, tuple(inputs), file, input_names=names, external_data=False, verbose=False, **options)


def with_open_batch(name: str, folder: Path) -> tuple[Path, list[dict[str, np.ndarray]]]:
    """Exports a model for any batch. Returns its file, and its inputs at batches of 1 and 2."""
    module, inputs = seeded(name, 2)
    if not (file := folder / f"{name}-open.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        export(module, inputs, str(file), dynamic_shapes=[{0: "batch"}] * len(inputs))
    return file, [{f"input{number}": each[:batch].numpy() for number, each in enumerate(inputs)} for batch in (1, 2)]
