"""Finds the tensors that onnxruntime's options carry: replaced initializers, and the weights of LoRA adapters.

Neither can be read from the options. So onnxruntime is given them with a *probe*: a model that has the real one's
initializers by name, each a placeholder, and that returns them. Whatever comes back changed, the options have set.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from texelc._compile import importing_compiler
from texelc.runtime.common.errors import InputError, UnsupportedError
from texelc.runtime.format.feeds import quoted
from texelc.runtime.format.signature import Declared

_PLACEHOLDER = (0, 0, 0, 0, 0, 0, 0)
"""No real initializer has this shape."""
_FATAL_ONLY = 4


def _is_onnxruntimes(options: object, kind: str) -> bool:
    return isinstance(options, getattr(sys.modules.get("onnxruntime"), kind, ()))


def _probe(element_types: Mapping[str, int], options: Any, *, overridable: bool) -> Any:
    """Returns a session of onnxruntime whose outputs are some initializers, after one of its own."""
    import onnxruntime
    from onnx import TensorProto, helper

    tensors = [TensorProto(name=name, data_type=code, dims=_PLACEHOLDER) for name, code in element_types.items()]
    ports = [helper.make_tensor_value_info(name, code, None) for name, code in element_types.items()]
    # A graph must have a node and an output.
    node = helper.make_node("Constant", [], ["texelc.probe"], value_int=0)
    outputs = [helper.make_tensor_value_info("texelc.probe", TensorProto.INT64, None), *ports]
    graph = helper.make_graph([node], "probe", ports if overridable else [], outputs, tensors)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)


@contextmanager
def _without_effects(options: Any) -> Iterator[Any]:
    """Keeps a probe from writing files or warnings."""
    quiet = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": _FATAL_ONLY}
    own = {name: getattr(options, name) for name in quiet}
    try:
        for name, value in quiet.items():
            setattr(options, name, value)
        yield options
    finally:
        for name, value in own.items():
            setattr(options, name, value)


def _initializer_types(source: Any) -> dict[str, int]:
    """Returns the element type of each initializer of a model."""
    with importing_compiler():
        from texelc.compiler.importer.reading.files import parse_model, read_model

    if isinstance(source, str | os.PathLike):
        source = read_model(Path(source))
    elif isinstance(source, bytes | bytearray | memoryview):
        source = parse_model(bytes(source), "the data")
    # `compile` names the fault of any other source.
    return {each.name: each.data_type for each in source.graph.initializer} if hasattr(source, "graph") else {}


def refuse_replaced_initializers(source: Any, options: object) -> None:
    """Raises if onnxruntime's session options give any initializer of an ONNX model another value."""
    if not _is_onnxruntimes(options, "SessionOptions"):
        return
    way_out = "write the values into the model, or run it in onnxruntime with texelc.provider"
    types = _initializer_types(source)
    try:
        with _without_effects(options):
            values = _probe(types, options, overridable=False).run_with_ort_values(None, {})[1:]
    except Exception as error:  # onnxruntime's errors share no other base.
        raise UnsupportedError(
            f"the session's options bring tensors or providers that texelc.InferenceSession cannot use: {way_out}. "
            f"onnxruntime says: {error}"
        ) from None
    if replaced := [name for name, value in zip(types, values, strict=True) if tuple(value.shape()) != _PLACEHOLDER]:
        raise UnsupportedError(
            f"texelc.InferenceSession cannot honour add_initializer for {quoted(replaced)}: {way_out}"
        )


class Adapters:
    """It reads the LoRA adapters that are active in a run. Their weights are values for a model's optional inputs."""

    def __init__(self, inputs: Sequence[Declared]) -> None:
        self._optional = [each for each in inputs if each.optional]
        self._session: Any = None

    def feeds(self, run_options: object) -> dict[str, np.ndarray]:
        if not _is_onnxruntimes(run_options, "RunOptions") or not (self._optional or find_spec("onnx")):
            return {}
        if self._session is None:
            self._session = self._start()
        try:
            arrays = self._session.run(None, {}, run_options)[1:]
        except Exception as error:  # onnxruntime's errors share no other base.
            raise InputError(f"the LoRA adapter in run_options does not fit the model: {error}") from None
        pairs = zip(self._optional, arrays, strict=True)
        return {port.name: array for port, array in pairs if array.shape != _PLACEHOLDER}

    def _start(self) -> Any:
        with importing_compiler():
            from onnx import helper
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
        types = {each.name: helper.np_dtype_to_tensor_dtype(np.dtype(each.dtype)) for each in self._optional}
        return _probe(types, options, overridable=True)
