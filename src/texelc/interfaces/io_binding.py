"""onnxruntime's `OrtValue` and `IOBinding`, for tensors in host memory. `Model.bind` is for device memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from texelc.interfaces.tensors import DTYPES, array_at, dtype_from, type_name
from texelc.runtime.common.errors import InputError
from texelc.runtime.format import feeds
from texelc.runtime.model import Model


def check_on_host(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise InputError(f'a session takes "cpu" memory, not {device_type!r}: session.model.bind takes OpenCL memory')


class OrtValue:
    """A tensor that shares the memory of a numpy array. A session takes onnxruntime's own values too."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def numpy(self) -> np.ndarray:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype.name)

    def element_type(self) -> int:
        return next(code for code, name in DTYPES.items() if name == self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: Any) -> None:
        _check_fits("the value", self._array, array := np.asarray(unwrapped(data)))
        self._array[...] = array


def unwrapped(value: Any) -> Any:
    """Returns the memory of an `OrtValue`, ours or onnxruntime's, as an array. Anything else is returned as it is."""
    if not hasattr(value, "is_sparse_tensor"):
        return value
    check_on_host(value.device_name())
    if not value.is_tensor():
        raise InputError("an OrtValue must hold a dense tensor")
    return value.numpy()


def _array_at(address: int, element_type: Any, shape: Sequence[int], name: str) -> np.ndarray:
    dtype, shape = dtype_from(element_type), feeds.as_shape(name, shape)
    if math.prod(shape) and (not isinstance(address, int) or address <= 0):
        raise InputError(f'the buffer_ptr of "{name}" is not an address: {address!r:.80}')
    return array_at(address, dtype, shape)


def _check_fits(label: str, memory: np.ndarray, array: np.ndarray) -> None:
    if (memory.dtype, memory.shape) != (array.dtype, array.shape):
        raise InputError(f"{label} holds {memory.dtype}{list(memory.shape)}, not {array.dtype}{list(array.shape)}")


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`. Each run reads and writes the bound memory."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, np.ndarray | None] = {}
        """An output without memory of the caller's gets a new array at each run."""
        self._results: dict[str, np.ndarray] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        feeds.check_known({name: None}, self._model.inputs, "input")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        check_on_host(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape, name))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        feeds.check_known({name: None}, self._model.outputs, "output")
        self._outputs[name] = unwrapped(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_on_host(device_type)
        memory = None if buffer_ptr is None else _array_at(buffer_ptr, element_type, shape, name)
        self.bind_ortvalue_output(name, memory)

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """Does nothing, since a run reads the inputs itself."""

    def synchronize_outputs(self) -> None:
        """Does nothing, since a run returns only once its outputs are written."""

    def get_outputs(self) -> list[OrtValue]:
        """Returns the outputs of the last run, in the order in which they were bound."""
        arrays = {name: self._results.get(name) if each is None else each for name, each in self._outputs.items()}
        if waiting := [name for name, array in arrays.items() if array is None]:
            raise InputError(f"the output {feeds.quoted(waiting)} has no value before the first run")
        return [OrtValue(array) for array in arrays.values() if array is not None]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def _deliver(self, results: dict[str, np.ndarray]) -> None:
        """Writes a run's results to the bound memory: to all of it, or if any does not fit, to none."""
        bound = {name: memory for name, memory in self._outputs.items() if memory is not None}
        for name, memory in bound.items():
            _check_fits(f'the memory bound to "{name}"', memory, results[name])
        for name, memory in bound.items():
            memory[...] = results[name]
        self._results = results
