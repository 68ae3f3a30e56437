"""Runs one part of a session's graph. What texelc refuses only once it sees the shapes goes to the CPU then."""

import copy
import json
import logging
import tempfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import EncodeError

from texelc._compile import compile
from texelc.interfaces.options import PROVIDER, TAKE_SMALL_PARTS
from texelc.interfaces.provider import appending, device_tensors
from texelc.interfaces.provider.caches import Caches, Pairs, UnfitForState, find_pairs
from texelc.interfaces.provider.device_tensors import Buffers, Tensor, on_host
from texelc.interfaces.provider.graphs import node_names
from texelc.interfaces.tensors import array_at, dtype_numbered
from texelc.runtime.common import forks
from texelc.runtime.common.errors import Error, InputError, ModelError, OptionError, UnsupportedError
from texelc.runtime.format import feeds, ranges
from texelc.runtime.format.signature import Signature
from texelc.runtime.model import Model
from texelc.runtime.sizes.dim import NotGeneral

REFUSED = "texelc.refused_nodes"
"""This entry of an inner session's configuration has the nodes that texelc has refused, with the reasons."""
_REFUSALS = UnsupportedError, ModelError, InputError
_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4

log = logging.getLogger("texelc.provider")


@dataclass(frozen=True)
class Settings:
    """These are the choices of one session."""

    options: Mapping[str, Any]
    """These are the provider's options."""
    refused: Mapping[str, str]
    """These nodes, by name, must stay on the CPU for some reason."""
    may_use_cpu: bool

    def for_part(self, graph: onnx.GraphProto) -> "Settings":
        """Returns the settings without the names of nodes and tensors that a part lacks."""
        inputs, outputs = ({each.name for each in side} for side in (graph.input, graph.output))
        options = dict(self.options)
        for option, known in ("keep_fp32", node_names(graph)), ("last_position", outputs):
            options[option] = [name for name in options.get(option) or () if name in known]
        if isinstance(state := options.get("state"), dict):
            options["state"] = {name: each for name, each in state.items() if name in inputs and each in outputs}
        if shapes := options.pop("shapes", None):
            listed = shapes if isinstance(shapes, list) else [shapes]
            options["shapes"] = [{name: each[name] for name in each if name in inputs} for each in listed]
        return replace(self, options=options)


class _OnDevice:
    """It runs a part as one `Model`."""

    def __init__(self, model: Model, pairs: Pairs | None) -> None:
        self.model, self.buffers = model, Buffers(model.queue)
        self.caches = pairs and Caches(model, self.buffers, pairs)

    def run(self, inputs: Mapping[str, Tensor], staying: Collection[str]) -> Mapping[str, Tensor]:
        if self.caches:
            return self.caches.run(inputs, staying)
        return device_tensors.run(self.model, self.buffers, inputs, staying)


class _InSession:
    """It runs a part in a session of its own: on the CPU alone, or with texelc again for all but some refused nodes."""

    buffers = None

    def __init__(self, source: bytes | onnx.ModelProto, settings: Settings, refused: Mapping[str, str] | None) -> None:
        options, providers = onnxruntime.SessionOptions(), list[Any]([_CPU])
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Other threads have work to do.
        self._last_position = settings.options["last_position"]
        if refused is not None:
            options.add_session_config_entry(REFUSED, json.dumps(refused))
            providers.insert(0, (PROVIDER, {**settings.options, "last_position": []}))
        with ExitStack() as stack:
            if not isinstance(source, bytes):  # It is too large for one file.
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "part.onnx")
                onnx.save(copy.deepcopy(source), path, save_as_external_data=True)
            given = source if isinstance(source, bytes) else path
            self._session = onnxruntime.InferenceSession(given, options, providers, enable_fallback=0)

    def run(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        values = {name: _ort_value(on_host(tensor)) for name, tensor in inputs.items()}
        outputs = zip(self._session.get_outputs(), self._session.run_with_ort_values(None, values), strict=True)
        results = {port.name: _array(value) for port, value in outputs}
        return results | {name: results[name][:, -1:] for name in self._last_position}


def _ort_value(array: np.ndarray) -> Any:
    if array.dtype.name == "bfloat16":
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx.TensorProto.BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _array(value: Any) -> np.ndarray:
    return array_at(value.data_ptr(), dtype_numbered(value.element_type()), tuple(value.shape())).copy()


class Part:
    """It runs on the device with its caches in a state. After a refusal, it does without the state, or the node."""

    def __init__(self, model: onnx.ModelProto, settings: Settings) -> None:
        self._settings = settings.for_part(model.graph)
        self._labels = {f'{node.op_type} "{node.name}"': node.name for node in model.graph.node}
        self._source: bytes | onnx.ModelProto = model
        with suppress(EncodeError):  # Protobuf cannot write more than 2 GiB.
            self._source = model.SerializeToString()
        self._lock = forks.new_lock()
        self._runner: _OnDevice | _InSession
        try:
            self._runner = self._compiled(find_pairs(model, self._settings.options.get("state", "auto")))
        except _REFUSALS as refusal:
            self._runner = self._without(refusal)

    @property
    def buffers(self) -> Buffers | None:
        """An input that is to stay on the device gets its memory here."""
        return self._runner.buffers

    def _compiled(self, pairs: Pairs | None) -> _OnDevice:
        options = {name: each for name, each in self._settings.options.items() if name != TAKE_SMALL_PARTS}
        options["state"] = pairs and dict(pairs.outputs)
        shapes = options.pop("shapes", None)
        source = self._source
        if pairs and pairs.overwriting:
            source = onnx.ModelProto.FromString(source) if isinstance(source, bytes) else copy.deepcopy(source)
            appending.force(source, pairs.overwriting)
        model = compile(source, **options, shapes=[] if shapes else None)
        for each in shapes or ():
            _check_shapes(Signature(model.inputs, model.outputs), each)
            try:
                model.specialise({}, shapes=each)
            except NotGeneral as error:
                raise OptionError(f"no plan serves the ranges in shapes: {error}") from None
            except InputError as error:  # A part may have inputs whose shapes only a run can tell.
                log.info("a part waits for its first run to compile: %s", error)
        return _OnDevice(model, pairs)

    def _without(self, refusal: Error) -> _InSession:
        """Returns a session that leaves the node of a refusal to the CPU, or the whole part if it names none."""
        if not self._settings.may_use_cpu:
            raise refusal
        label, _, reason = str(refusal).partition('": ')
        name = self._labels.get(f'{label}"')
        if name is None or name in self._settings.refused:
            log.warning("a part of %d nodes moves to the CPU: %s", len(self._labels), refusal)
            return _InSession(self._source, self._settings, None)
        log.warning("a node moves to the CPU: %s", refusal)
        return _InSession(self._source, self._settings, {**self._settings.refused, name: reason})

    def run(self, inputs: Mapping[str, Tensor], staying: Collection[str]) -> Mapping[str, Tensor]:
        """Returns the outputs. Those in `staying` are left on the device, and so are caches."""
        runner = self._runner
        if isinstance(runner, _InSession):
            return _rejecting(runner, inputs)
        try:
            return runner.run(inputs, staying)
        except UnfitForState as error:
            self._step_down(runner, error)
            return self.run(inputs, staying)
        except _REFUSALS as error:
            if not self._settings.may_use_cpu:
                raise
            refusal = error
        try:
            results = _InSession(self._source, self._settings, None).run(inputs)
        except Exception:  # The CPU cannot do it either, so the inputs are at fault. Its errors share no other base.
            raise refusal from None
        self._step_down(runner, refusal)
        return results

    def _step_down(self, runner: _OnDevice, refusal: Error) -> None:
        """Replaces a runner that has refused a valid run, unless another thread has done so."""
        with self._lock:
            if self._runner is runner and runner.caches:
                log.warning("a part's caches are copied at each run from now on: %s", refusal)
                self._runner = self._compiled(None)
            elif self._runner is runner:
                self._runner = self._without(refusal)

    def close(self) -> None:
        if isinstance(self._runner, _OnDevice):
            self._runner.model.close()


def _check_shapes(signature: Signature, shapes: Mapping[str, Any]) -> None:
    try:
        sizes = ranges.with_symbols(signature, shapes)
        feeds.check_shapes(signature, {name: feeds.as_shape(name, shape) for name, shape in sizes.items()})
    except InputError as error:
        raise OptionError(f"shapes does not fit the model: {error}") from None


def _rejecting(runner: _InSession, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Runs an inner session, and passes its error on without a traceback."""
    try:
        return runner.run(inputs)
    except Exception as error:
        raise InputError(str(error)) from None
