"""Turns PyTorch's programs into ONNX, with PyTorch's own exporter."""

import warnings
from importlib.util import find_spec
from typing import Any

import onnx
import torch

from texelc.runtime.common.errors import ModelError, UnsupportedError

OPSET = 23
"""This is the first opset with ops for attention, RMS norms and rotary embeddings."""


def onnx_of(source: Any) -> onnx.ModelProto:
    """Returns the ONNX model of an `ExportedProgram` or an `ONNXProgram`."""
    if isinstance(source, torch.onnx.ONNXProgram):
        _check_faithful(source.exported_program)
        return source.model_proto
    if not isinstance(source, torch.export.ExportedProgram):
        raise ModelError(
            f"texelc.compile cannot take a {type(source).__name__}: pass torch.export.export(module, example_inputs), "
            'or call torch.compile(module, backend="texelc")'
        )
    return export(source).model_proto


def export(source: Any, *arguments: Any, **options: Any) -> Any:
    """Returns the `ONNXProgram` for a program or a module. The other arguments are `torch.onnx.export`'s."""
    if find_spec("onnxscript") is None:
        raise UnsupportedError("PyTorch needs onnxscript to hand a model over: pip install onnxscript")
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # They are about PyTorch's own code.
            # The exporter's optimiser takes long, and texelc folds the same constants.
            settings = {"dynamo": True, "opset_version": OPSET, "optimize": False, "verbose": False}
            program = torch.onnx.export(source, *arguments, **settings, **options)
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch cannot express the model in ONNX: {reason}") from error
    _check_faithful(program.exported_program)
    return program


def _check_faithful(program: Any) -> None:
    """Raises for what the exporter translates into a model that does something else."""
    if program is None:
        return
    signature = program.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]
    if changed := [*changed, *signature.parameters_to_mutate.values()]:
        raise UnsupportedError(
            f'the program changes "{changed[0]}" in place, which ONNX cannot express: export the module in eval '
            'mode, return the new value, or use torch.compile(module, backend="texelc")'
        )
    for node in program.graph.nodes:
        if "as_strided" in str(node.target) and node.op == "call_function":
            viewed = node.args[0].meta["val"]
            if not viewed.is_contiguous() or viewed.storage_offset() != 0:
                raise UnsupportedError(
                    f'"{node.name}" reads the memory of a tensor that is a view, and ONNX has no strides: '
                    "call as_strided on a clone in contiguous format"
                )
