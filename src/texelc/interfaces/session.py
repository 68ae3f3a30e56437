"""onnxruntime's `InferenceSession`, so that switching to texelc is a change of one line."""

import json
import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np

from texelc._compile import compile
from texelc.interfaces import hidden_options
from texelc.interfaces.io_binding import IOBinding, OrtValue, check_on_host, unwrapped
from texelc.interfaces.options import PROVIDER, TAKE_SMALL_PARTS, check_names, parse_provider_options
from texelc.interfaces.pytorch import as_onnx
from texelc.interfaces.tensors import dtype_from, type_name
from texelc.plans.catalogue import Catalogue
from texelc.runtime.common import forks
from texelc.runtime.common.errors import InputError, OptionError, UnsupportedError
from texelc.runtime.common.files import has_suffix, replacing
from texelc.runtime.format.feeds import as_shape, quoted
from texelc.runtime.format.signature import Declared, Metadata
from texelc.runtime.model import load

_PROVIDER = "CPUExecutionProvider"
"""Clients read the provider to learn where their tensors belong. A session takes host arrays, on any OpenCL device."""
_ONNXRUNTIME_KEYWORDS = ("enable_fallback", "disabled_optimizers", "read_config_from_model")


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Its `type` reads as onnxruntime's does: "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class MemoryInfo:
    """Says that an input or output lies in host memory."""

    name: str = "Cpu"
    device_id: int = 0
    device_vendor_id: int = 0


def _describe(port: Declared) -> NodeArg:
    return NodeArg(port.name, type_name(port.dtype), list(port.shape or ()))


def _options_for_texelc(providers: Any, provider_options: Any) -> dict[str, Any]:
    """Returns the keywords for `compile` among the options that a caller gave texelc's provider."""
    listed = zip(providers, provider_options, strict=False) if providers and provider_options else providers or ()
    given: Mapping[str, object] = next(
        (each[1] for each in listed if isinstance(each, tuple) and each[0] == PROVIDER), {}
    )
    # The provider's `state` shows nowhere in a session's inputs and outputs, as that of `compile` would.
    return {
        name: each for name, each in parse_provider_options(given).items() if name not in ("state", TAKE_SMALL_PARTS)
    }


class InferenceSession:
    """Runs an ONNX model, or an artifact whose path ends in ".texelc".

    Keywords that onnxruntime lacks go to `texelc.compile` or `texelc.load`, whose result is the attribute `model`.
    So do the options of texelc's provider. Other providers, and options that cannot change a result, have no effect,
    except for profiling. Options that replace initializers are refused.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **kwargs: Any,
    ) -> None:
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = sess_options
        self._profiling_start_time_ns = time.time_ns() if getattr(sess_options, "enable_profiling", False) else 0
        self._profile: list[dict[str, Any]] | None = [] if self._profiling_start_time_ns else None
        self._background = ThreadPoolExecutor(1, "texelc-run")  # Its thread starts at the first `run_async`.
        keywords = {name: value for name, value in kwargs.items() if name not in _ONNXRUNTIME_KEYWORDS}
        options = _options_for_texelc(providers, provider_options) | keywords
        is_artifact = self._model_path is not None and has_suffix(self._model_path, ".texelc")
        if is_artifact:
            if unknown := sorted(options.keys() - {"device", "progress"}):
                raise OptionError(f'"{self._model_path}" is compiled already, so {quoted(unknown)} cannot apply')
            self.model = load(path_or_bytes, **options)
        else:
            check_names(options, {}, "texelc.InferenceSession")
            hidden_options.refuse_replaced_initializers(source := as_onnx(path_or_bytes), sess_options)
            self.model = compile(source, **options)
        self._adapters = hidden_options.Adapters(self.model.inputs)
        # A client library cannot give ranges, and its second shape may come long after its start.
        sizes = (size for each in self.model.inputs for size in each.shape or ())
        if isinstance(catalogue := self.model._plans, Catalogue):
            catalogue.expects_many_shapes = sum(not isinstance(size, int) for size in sizes) > 1

    def __reduce__(self) -> Any:
        forks.refuse_pickling("a session")

    # What the model is.

    def get_inputs(self) -> list[NodeArg]:
        """Returns the inputs that must be fed."""
        return [_describe(port) for port in self.model.inputs if not port.optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_describe(port) for port in self.model.inputs if port.optional]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(port) for port in self.model.outputs]

    def get_modelmeta(self) -> Metadata:
        return self.model.metadata

    # Running it.

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[np.ndarray]:
        """Returns the outputs named, in that order, or with no names all of them."""
        names = self._checked_names(output_names)
        results = self._run(input_feed, run_options)
        return [results[name] for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Runs in another thread, which then calls `callback` with the outputs, `user_data` and any error's text."""
        forks.check_driver()
        names = self._checked_names(output_names)
        feed = dict(input_feed) if isinstance(input_feed, Mapping) else input_feed

        def work() -> None:
            try:
                results, failure = self.run(names, feed, run_options), ""
            except Exception as error:  # The caller waits for the callback, whatever went wrong.
                results, failure = [], str(error) or type(error).__name__
            try:
                callback(results, user_data, failure)
            except Exception as error:  # The pool would hide it.
                thread = threading.current_thread()
                threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, thread)))

        self._background.submit(work)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[OrtValue]:
        return [OrtValue(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        """Runs on one of onnxruntime's `OrtValueVector`s, and appends the outputs to another."""
        import onnxruntime

        if len(fetches) or len(feeds) != len(feed_names):
            raise InputError("feeds must have a value for each name, and fetches must be empty")
        for array in self.run(fetch_names, {name: feeds[n] for n, name in enumerate(feed_names)}, run_options):
            # A value that wraps an array would not keep it alive inside the vector.
            value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype)
            value.update_inplace(array)
            fetches.push_back(value._get_c_value())

    def io_binding(self) -> IOBinding:
        return IOBinding(self.model)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._model is not self.model:
            raise InputError("the binding must come from this session's io_binding()")
        iobinding._deliver(self._run(iobinding._inputs, run_options))

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_on_host(device_type)
        return OrtValue(np.zeros(as_shape("the value", shape), dtype_from(element_type)))

    def _checked_names(self, output_names: Sequence[str] | None) -> list[str]:
        known = [port.name for port in self.model.outputs]
        if isinstance(output_names, str) or not isinstance(output_names, Collection | None):
            raise InputError(f'output_names must be a list, as in ["{output_names}"], or None')
        if unknown := [name for name in output_names or () if name not in known]:
            raise InputError(f"the model has no output {quoted(unknown)}; its outputs are {quoted(known)}")
        return list(output_names or known)

    def _run(self, input_feed: Mapping[str, Any], run_options: Any) -> dict[str, np.ndarray]:
        if getattr(run_options, "terminate", False):
            raise InputError("the run was not started, because run_options.terminate is set")
        if isinstance(input_feed, Mapping):
            input_feed = {name: unwrapped(value) for name, value in input_feed.items()} | self._adapters.feeds(
                run_options
            )
        start = time.time_ns()
        results = self.model.run(input_feed)
        if (profile := self._profile) is not None:
            times = {"ts": (start - self._profiling_start_time_ns) // 1000, "dur": (time.time_ns() - start) // 1000}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            profile.append({"cat": "Session", "name": "model_run", "ph": "X", "args": {}, **place, **times})
        return results

    # Options and profiling.

    def get_session_options(self) -> Any:
        """Returns the options given, or else onnxruntime's defaults if it is installed."""
        if self._sess_options is None and find_spec("onnxruntime") is not None:
            import onnxruntime

            self._sess_options = onnxruntime.SessionOptions()
        return self._sess_options or SimpleNamespace(enable_profiling=False)

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Writes the time of each run as a trace, and returns the file's name, which is empty if profiling is off."""
        if self._profile is None:
            return ""
        path = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{id(self):x}.json"
        with replacing(path) as file:
            file.write(json.dumps(self._profile).encode())
        self._profile = None
        return path

    # Execution providers. texelc has no others to choose from, to fall back to or to configure.

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def get_input_memory_infos(self) -> list[MemoryInfo]:
        return [MemoryInfo() for _ in self.get_inputs()]

    def get_output_memory_infos(self) -> list[MemoryInfo]:
        return [MemoryInfo() for _ in self.get_outputs()]

    def get_input_epdevices(self) -> list[None]:
        """Returns None for each input, as onnxruntime does for one that none of its devices reads."""
        return [None for _ in self.get_inputs()]

    def get_provider_graph_assignment_info(self) -> Any:
        raise UnsupportedError("no node runs on one of onnxruntime's providers: `texelc report` lists the kernels")

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """Returns no results, as onnxruntime does on the CPU. texelc's own are in the file that `tuning=` names."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise UnsupportedError("onnxruntime's tuning results do not apply: pass tuning= a file from texelc.tune")

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Has no effect: the keyword `device` chooses where a session runs."""
        if options := _options_for_texelc(providers, provider_options):
            raise UnsupportedError(f"a session cannot change {quoted(options)}: make a new one")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Has no effect."""

    def enable_fallback(self) -> None:
        """Has no effect: nothing falls back to the host."""

    def disable_fallback(self) -> None:
        """Has no effect: nothing falls back to the host."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Has no effect: only onnxruntime's GPU providers capture graphs."""
