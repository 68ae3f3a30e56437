"""Gives the examples ONNX exports of models from Hugging Face."""

import sys
import tempfile
from pathlib import Path


def exported(repository: str, task: str) -> Path:
    """Returns the folder of a model's export, which optimum makes the first time."""
    folder = Path.home() / ".cache" / "texelc-examples" / repository
    if not folder.exists():
        try:
            import onnxruntime  # noqa: F401  Without it, optimum fails only at the end of its export.
            from optimum.exporters.onnx import main_export
        except ModuleNotFoundError:
            sys.exit(f"error: to export {repository}, pip install 'optimum-onnx[onnxruntime]'; or pass --model")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as drafts:
            main_export(repository, Path(drafts, "model"), task=task, do_validation=False)
            Path(drafts, "model").rename(folder)
    return folder
