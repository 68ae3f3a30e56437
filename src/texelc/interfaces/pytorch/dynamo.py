"""The backend "texelc" of `torch.compile`.

Dynamo hands over one graph for each stretch of code between graph breaks. AOTAutograd makes that graph pure: it
copies changes back to the inputs, and rebuilds the outputs that are views. The graph goes to ONNX at its first call,
with its weights as inputs. Each set of weights that it then meets is written into a copy, which becomes a `Model`.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.utils._python_dispatch import _disable_current_modes

from texelc._compile import compile
from texelc.interfaces.options import check_names
from texelc.interfaces.pytorch import programs
from texelc.interfaces.pytorch.assumptions import Assumptions, sizes_of
from texelc.interfaces.pytorch.weights import fingerprint
from texelc.interfaces.tensors import DTYPES, array_at
from texelc.runtime.common.errors import OptionError, UnsupportedError
from texelc.runtime.model import Model

_NAMES_TENSORS = "a graph's tensors and nodes have no lasting names. Use texelc.compile on an exported program"
_REFUSED = dict.fromkeys(("shapes", "layouts", "keep_fp32", "outputs", "state", "last_position"), _NAMES_TENSORS)
_WAY_OUT = "To run a function in PyTorch instead, wrap it in torch.compiler.disable"
_REMEMBERED_SIZES = 4096


def backend(graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: Any = None) -> Any:
    """Returns a function that runs one of Dynamo's graphs. `options` are keywords of `texelc.compile`."""
    if mode is not None:
        raise OptionError(f'the backend "texelc" has no mode {mode!r}: pass options=, such as {{"precision": "fp16"}}')
    check_names(options or {}, _REFUSED, 'the backend "texelc"')
    for_inference = functools.partial(_for_inference, options or {})
    return aot_autograd(inference_compiler=for_inference, fw_compiler=_for_training)(graph, examples)


def _for_training(graph: Any, examples: Sequence[Any]) -> Callable[..., Any]:
    def refuse(arguments: list[Any]) -> None:
        raise UnsupportedError(
            'this call needs gradients, and the backend "texelc" is for inference: '
            "make it inside torch.no_grad() or torch.inference_mode()"
        )

    return _boxed(refuse)


def _for_inference(options: Mapping[str, Any], graph: Any, examples: Sequence[Any]) -> Callable[..., Any]:
    facts = TracingContext.get().fw_metadata
    weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    compiled = _Graph(graph, weights, options)

    def run(arguments: list[Any]) -> list[Any]:
        try:
            with _disable_current_modes():  # AOTAutograd watches the first call with one that breaks the exporter.
                return compiled.run(arguments)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}. {_WAY_OUT}") from error.__cause__

    return _boxed(run)


def _boxed(function: Any) -> Any:
    """Tells AOTAutograd that a function takes its arguments as one list."""
    function._boxed_call = True
    return function


def _array_of(argument: Any) -> np.ndarray:
    """Returns a number or a tensor as an array. `Tensor.numpy` would forbid resizing the tensor from then on."""
    if not isinstance(argument, torch.Tensor):
        return np.asarray(argument)
    tensor = argument.detach().resolve_neg().contiguous()
    array = array_at(tensor.data_ptr(), np.dtype(_dtype_name(tensor)), tuple(tensor.shape))
    return array if tensor.data_ptr() == argument.data_ptr() else array.copy()


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _like(example: Any, array: np.ndarray) -> Any:
    """Returns a result in the type that PyTorch would give it, and with its axes in the same order in memory."""
    if not isinstance(example, torch.Tensor):
        return array.item()
    is_narrow = array.dtype.name == "bfloat16"
    tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_narrow else torch.from_numpy(array)
    strides = [each.node.hint if isinstance(each, torch.SymInt) else each for each in example.stride()]
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis] if all(strides) else 0)
    if order == sorted(order):
        return tensor.to(example.dtype)
    return torch.empty_permuted(tensor.shape, order, dtype=example.dtype).copy_(tensor)


class _Selection(torch.nn.Module):
    """It runs a graph on the arguments that are no sizes of other arguments, and returns some of its results."""

    def __init__(self, graph: Any, fed: Sequence[int], axes: Mapping[int, tuple[int, int]], results: Sequence[int]):
        super().__init__()
        self.inner, self._fed, self._axes, self._results = graph, fed, axes, results

    def forward(self, *given: Any) -> tuple[Any, ...]:
        arguments = dict(zip(self._fed, given, strict=True))
        arguments |= {n: arguments[tensor].shape[axis] for n, (tensor, axis) in self._axes.items()}
        results = self.inner(*(arguments[n] for n in range(len(arguments))))
        return tuple(results[n] for n in self._results)


@dataclass(frozen=True)
class _Compiled:
    """This is a model for one set of weights."""

    model: Model
    fingerprints: Mapping[int, object]
    """The model holds these arguments as constants, by their positions."""
    watchers: Sequence[object]
    """These weak references drop the model when one of its parameters is freed."""


class _Export:
    """This is a graph in ONNX, with its weights as inputs, and the models that were made of it."""

    def __init__(self, program: Any, weights: Sequence[int], options: Mapping[str, Any]) -> None:
        self.assumptions = Assumptions(program.exported_program)
        self._onnx, self._weights, self._options = program.model_proto, weights, options
        self._compiled: dict[tuple[int, ...], _Compiled] = {}

    def for_weights(self, arguments: Sequence[Any]) -> _Compiled:
        """Returns the model for the weights of a call. Other instances of a module's class share its graph."""
        parameters = {n: arguments[n] for n in self._weights if isinstance(arguments[n], torch.nn.Parameter)}
        known = self._compiled.get(key := tuple(map(id, parameters.values())))
        found = {n: fingerprint(arguments[n]) for n in (known.fingerprints if known else self._weights)}
        if known and known.fingerprints == found:
            return known
        if known:  # A buffer that has changed once is likely to change at every call, so it becomes an input.
            found = {n: new for n, new in found.items() if n in parameters or new == known.fingerprints[n]}
        model = compile(_with_constants(self._onnx, {f"x{n}": arguments[n] for n in found}), **self._options)
        table = self._compiled
        watchers = [weakref.ref(each, lambda _: table.pop(key, None)) for each in parameters.values()]
        table[key] = compiled = _Compiled(model, found, watchers)
        return compiled


class _Graph:
    """It runs one pure graph. `weights` are the positions of the arguments that belong to a module."""

    def __init__(self, graph: Any, weights: Collection[int], options: Mapping[str, Any]) -> None:
        self._options, self._lock = options, threading.Lock()
        inputs = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        outputs = list(graph.graph.output_node().args[0])
        nodes = list(dict.fromkeys(each for each in outputs if isinstance(each, torch.fx.Node)))
        self._examples = [node.meta["val"] for node in nodes]
        self._outputs = [(nodes.index(each), None) if each in nodes else (None, each) for each in outputs]
        """Each output is one of the model's, by its position, or else a constant."""
        self._tensors = [each for each in (*inputs, *self._examples) if isinstance(each, torch.Tensor)]
        self._open_axes = {n: _open_axes(each) for n, each in enumerate(inputs) if isinstance(each, torch.Tensor)}
        self._weights = [n for n in sorted(weights) if self._open_axes.get(n) == {}]
        places = {size: (n, axis) for n, axes in self._open_axes.items() for axis, size in axes.items()}
        symbols = {n: each.node.expr for n, each in enumerate(inputs) if isinstance(each, torch.SymInt)}
        axes = {n: places[size] for n, size in symbols.items() if size in places}
        self._fed = [n for n in range(len(inputs)) if n not in axes]
        self._varying = [n for n in self._fed if self._open_axes.get(n) != {}]
        self._module = _Selection(graph, self._fed, axes, [outputs.index(node) for node in nodes]).eval()
        self._exports: list[_Export] = []
        self._export_for: dict[tuple[int, ...], _Export] = {}
        """This has the export for each of the sizes that the graph has met lately."""

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        results = []
        if self._examples:
            with self._lock:
                compiled = self._fitting(arguments).for_weights(arguments)
            feeds = {f"x{n}": _array_of(arguments[n]) for n in self._fed if n not in compiled.fingerprints}
            results = list(map(_like, self._examples, compiled.model.run(feeds).values()))
        return [constant if n is None else results[n] for n, constant in self._outputs]

    def _fitting(self, arguments: Sequence[Any]) -> _Export:
        """Returns an export that is right for the sizes of a call. Most graphs need only one."""
        if (key := sizes_of([arguments[n] for n in self._varying])) not in self._export_for:
            sizes = sizes_of([arguments[n] for n in self._fed])
            if not (export := next((each for each in self._exports if each.assumptions.hold_for(sizes)), None)):
                self._exports.append(export := _Export(self._export(arguments), self._weights, self._options))
            if len(self._export_for) >= _REMEMBERED_SIZES:
                self._export_for.clear()
            self._export_for[key] = export
        return self._export_for[key]

    def _export(self, arguments: Sequence[Any]) -> Any:
        """Returns the graph as an `ONNXProgram`."""
        for tensor in self._tensors:
            if tensor.device.type != "cpu":
                raise UnsupportedError(
                    f'the backend "texelc" takes tensors on the CPU, not on "{tensor.device}": '
                    "it copies them to the OpenCL device itself"
                )
            if _dtype_name(tensor) not in DTYPES.values() or tensor.layout != torch.strided:
                raise UnsupportedError(f"texelc has no tensors of {tensor.dtype} in {tensor.layout}")
        auto = torch.export.Dim.AUTO
        shapes = [dict.fromkeys(self._open_axes[n], auto) if n in self._open_axes else auto for n in self._fed]
        return programs.export(
            self._module,
            tuple(arguments[n] for n in self._fed),
            input_names=[f"x{n}" for n in self._fed],
            output_names=[f"y{n}" for n in range(len(self._examples))],
            dynamic_shapes=(tuple(shapes),) if any(shapes) else None,
        )


def _open_axes(tensor: torch.Tensor) -> dict[int, Any]:
    """Returns the formula of each size that Dynamo has left open, by its axis."""
    return {axis: size.node.expr for axis, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt)}


def _with_constants(model: onnx.ModelProto, tensors: Mapping[str, torch.Tensor]) -> onnx.ModelProto:
    """Returns a copy of a model in which some inputs are initializers."""
    (made := onnx.ModelProto()).CopyFrom(model)
    del made.graph.input[:]
    made.graph.input.extend(each for each in model.graph.input if each.name not in tensors)
    for name, tensor in tensors.items():
        # Reading a weight's own memory would clear its mark.
        clone = tensor.clone()
        made.graph.initializer.append(onnx.numpy_helper.from_array(_array_of(clone), name))
    return made
