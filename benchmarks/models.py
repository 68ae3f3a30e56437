"""Real models for benchmarks and tests: `path(name)` is the ONNX file, `feeds(name)` its seeded inputs.

Files are built or downloaded once, into `TEXELC_MODELS_DIR` (default: ~/.cache/texelc-models). Nothing here
needs PyTorch, but the models in `EXPORTED` exist only after export.py has run. Run as a script, this fills
the cache.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from zoo import bert, classic, cnn, quantized
from zoo.calibration import pictures

# Raise this when a builder changes, so that no cache serves the old file.
_REVISION = 1

_CLASSIC = {f"classic-{name}": name for name in classic.INPUTS}
_BUILDERS: dict[str, Callable[[], onnx.ModelProto]] = {
    "resnet50": cnn.resnet50,
    "mobilenetv2": cnn.mobilenetv2,
    "minilm-seeded": bert.minilm,
    **{name: partial(classic.classic, graph) for name, graph in _CLASSIC.items()},
}
_DOWNLOADS = {"minilm": "onnx/model.onnx", "minilm-quantized": "onnx/model_quantized.onnx"}
_QUANTIZED = {
    f"{name}-{form}{'-7bit' * (bits == 7)}": (name, form, bits)
    for name in ("resnet50", "mobilenetv2")
    for form in ("qdq", "qoperator")
    for bits in (8, 7)
}
_EXPORTS = ("resnet18", "mobilenetv3", "efficientnet-b0", "vit-base", "whisper-tiny-encoder")

CLASSIC = tuple(_CLASSIC)
# A plain name comes from PyTorch's current exporter, a "-traced" one from the TorchScript exporter.
EXPORTED = (*_EXPORTS, "distilgpt2", *(f"{name}-traced" for name in _EXPORTS))
QUANTIZED = tuple(_QUANTIZED)
NAMES = (*_BUILDERS, *_DOWNLOADS, *QUANTIZED, *EXPORTED)


class Unavailable(Exception):
    """The model is not in the cache, and cannot be made here."""


def path(name: str) -> Path:
    """The model's ONNX file, built or downloaded on first use."""
    file = _file(name)
    if file.exists():
        return file
    if name in EXPORTED:
        raise Unavailable(f"{name} is not exported yet: run `python benchmarks/export.py {name}`")
    with writing(name) as draft:
        if name in _DOWNLOADS:
            shutil.copyfile(_download(name), draft)
        elif name in _QUANTIZED:
            source, form, bits = _QUANTIZED[name]
            quantized.static(path(source), draft, (feeds(source, seed=seed) for seed in range(1, 5)), form, bits)
        else:
            onnx.save(_BUILDERS[name](), draft)
    return file


def feeds(name: str, batch: int = 1, length: int = 128, seed: int = 0) -> dict[str, np.ndarray]:
    """Seeded inputs. `length` counts tokens, padding included, and matters to text models only."""
    _check_name(name)
    rng = np.random.default_rng(seed)
    if name in _CLASSIC:
        if batch != 1:
            raise ValueError(f"{name} has a fixed batch of 1, not {batch}")
        return {classic.INPUTS[_CLASSIC[name]]: pictures(rng, 1)}
    if name.startswith("minilm"):
        return _sentences(rng, batch, length)
    if name == "distilgpt2":
        return {key: value for key, value in _sentences(rng, batch, length).items() if key != "token_type_ids"}
    if name.startswith("whisper"):
        return {"input": 0.5 * rng.standard_normal((batch, 80, 3000), np.float32)}
    return {"input": pictures(rng, batch)}


@contextmanager
def writing(name: str) -> Iterator[Path]:
    """A file to write the model to, which enters the cache only if the block succeeds."""
    file = _file(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        yield draft
        draft.replace(file)


def _check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"no model is called {name!r}; choose from {', '.join(NAMES)}")


def folder() -> Path:
    return Path(os.environ.get("TEXELC_MODELS_DIR") or Path.home() / ".cache" / "texelc-models", f"v{_REVISION}")


def _file(name: str) -> Path:
    _check_name(name)
    return folder() / f"{name}.onnx"


def _download(name: str) -> str:
    source = ("Xenova/all-MiniLM-L6-v2", _DOWNLOADS[name])
    try:
        import huggingface_hub as hub

        if isinstance(cached := hub.try_to_load_from_cache(*source), str):
            return cached
        # With no network this fails at once, where a download would retry for a long while.
        hub.get_hf_file_metadata(hub.hf_hub_url(*source), timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return hub.hf_hub_download(*source)
    except Exception as error:  # The hub's errors and those of its HTTP client share no other base.
        raise Unavailable(f"{name} cannot be downloaded ({type(error).__name__})") from error


def _sentences(rng: np.random.Generator, batch: int, length: int) -> dict[str, np.ndarray]:
    """Random words, of which each row keeps a half to seven eighths; the rest is padding."""
    words = np.maximum(1, (length * rng.uniform(0.5, 0.875, (batch, 1))).astype(np.int64))
    mask = (np.arange(length) < words).astype(np.int64)
    tokens = rng.integers(1000, bert.VOCABULARY, (batch, length), np.int64) * mask
    second_half = mask * (np.arange(length) > words // 2)
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": second_half}


if __name__ == "__main__":
    for model in (*_BUILDERS, *_DOWNLOADS):
        print(path(model))
