"""onnxruntime's `InferenceSession`, so that switching to texelc is a change of one line."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from texelc._compile import compile
from texelc.runtime.common.errors import InputError
from texelc.runtime.format.feeds import quoted
from texelc.runtime.format.plan import Declared
from texelc.runtime.model import load

_TYPE_NAMES = {"float32": "float", "float64": "double", "": "undefined"}


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Its `type` reads as onnxruntime's does: "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


def _describe(port: Declared) -> NodeArg:
    return NodeArg(port.name, f"tensor({_TYPE_NAMES.get(port.dtype, port.dtype)})", list(port.shape or ()))


class InferenceSession:
    """Runs an ONNX model, or an artifact whose path ends in ".texelc".

    onnxruntime's own options and providers are accepted and have no effect. Other keywords go to `texelc.compile`
    or `texelc.load`, whose result is the attribute `model`.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **options: Any,
    ) -> None:
        saved = isinstance(path_or_bytes, str | os.PathLike) and os.fspath(path_or_bytes).endswith(".texelc")
        self.model = load(path_or_bytes, **options) if saved else compile(path_or_bytes, **options)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed."""
        return [_describe(port) for port in self.model.inputs if not port.optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_describe(port) for port in self.model.inputs if port.optional]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self.model.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[np.ndarray]:
        """The outputs named, in that order. With no names, all of them."""
        known = [port.name for port in self.model.outputs]
        if isinstance(output_names, str) or not isinstance(output_names, Collection | None):
            raise InputError(f'output_names must be a list, as in ["{output_names}"], or None')
        if unknown := [name for name in output_names or () if name not in known]:
            raise InputError(f"the model has no output {quoted(unknown)}; its outputs are {quoted(known)}")
        results = self.model.run(input_feed)
        return [results[name] for name in output_names or known]
