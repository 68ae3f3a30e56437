"""Exports PyTorch models into the model cache, checking each with onnxruntime.

pip install torch transformers onnxscript onnxruntime
python benchmarks/export.py [NAME...]
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import checks
import models
import torch
import transformers
from torch import Tensor, nn
from zoo import torch_cnn


class FirstOutput(nn.Module):
    """A transformers model as a function from positional tensors to one tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


class Logits(FirstOutput):
    """A language model's pass over a whole prompt, with no key-value cache."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def _vit() -> nn.Module:
    return FirstOutput(transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"))


def _whisper_encoder() -> nn.Module:
    return FirstOutput(transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder)


def _distilgpt2() -> nn.Module:
    return Logits(transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2"))


MODULES: dict[str, Callable[[], nn.Module]] = {
    "resnet18": torch_cnn.resnet18,
    "mobilenetv3": torch_cnn.mobilenetv3,
    "efficientnet-b0": torch_cnn.efficientnet_b0,
    "vit-base": _vit,
    "whisper-tiny-encoder": _whisper_encoder,
    "distilgpt2": _distilgpt2,
}


def export(name: str) -> float:
    """Caches the model if onnxruntime agrees with PyTorch on it, and returns their difference."""
    torch.manual_seed(0)
    module = MODULES[name.removesuffix("-traced")]().eval()
    # Checking at other sizes than those of the export shows that the dimensions stayed symbolic.
    feeds = models.feeds(name, batch=1, length=24)
    with torch.no_grad():
        expected = module(*map(torch.from_numpy, feeds.values())).numpy()
    with models.writing(name) as draft:
        _write(name, module, draft)
        error = checks.relative_error(checks.reference(draft, feeds), [expected])
        if not error <= checks.TOLERANCES["fp32"]:
            raise RuntimeError(f"onnxruntime differs from PyTorch by {error:.1e}")
    return error


def _write(name: str, module: nn.Module, file: Path) -> None:
    feeds = models.feeds(name, batch=2, length=16)
    axes = {0: "batch", 1: "length"} if "input_ids" in feeds else {0: "batch"}
    if name.endswith("-traced"):
        options = {
            "dynamo": False,
            "opset_version": 17,
            "dynamic_axes": dict.fromkeys([*feeds, "output"], axes),
        }
    else:
        options = {"dynamo": True, "external_data": False, "dynamic_shapes": tuple(axes for _ in feeds)}
    example = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(
        module, example, str(file), input_names=list(feeds), output_names=["output"], verbose=False, **options
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(models.EXPORTED)}")
    names = parser.parse_args().names or models.EXPORTED
    if unknown := [name for name in names if name not in models.EXPORTED]:
        parser.error(f"cannot export {', '.join(unknown)}; choose from {', '.join(models.EXPORTED)}")
    failed = False
    for name in names:
        try:
            print(f"{name}: exported; onnxruntime differs from PyTorch by {export(name):.1e}", flush=True)
        except Exception as error:
            print(f"{name}: failed: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
