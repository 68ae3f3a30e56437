"""Runs a user's Python function on mapped device memory."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyopencl as cl

from texelc.runtime.common.errors import OptionError
from texelc.runtime.format.layouts import byte_range
from texelc.runtime.format.plan import HostCall, Port, Strided
from texelc.runtime.opencl import buffers


def _mapped(queue: cl.CommandQueue, memory: cl.Buffer, port: Port, flags: int, unmap: ExitStack) -> np.ndarray:
    whole, start = buffers.in_allocation(memory)
    data, _ = cl.enqueue_map_buffer(queue, whole, flags, start, (byte_range(port)[1],), np.uint8)
    unmap.callback(data.base.release, queue)
    offset, strides = (port.layout.offset, port.layout.strides) if isinstance(port.layout, Strided) else (0, None)
    array = np.ndarray(port.shape, port.dtype, data, offset, strides)
    array.flags.writeable = flags != cl.map_flags.READ
    return array


def run(queue: cl.CommandQueue, call: HostCall, function: Callable[..., Any], memories: Sequence[cl.Buffer]) -> None:
    """Waits for the queue. `memories` hold the inputs and then the outputs."""
    flags = [cl.map_flags.READ] * len(call.inputs) + [cl.map_flags.WRITE] * len(call.outputs)
    label = f'the Python op of "{", ".join(call.nodes)}"'
    with ExitStack() as unmap:
        arrays = [
            _mapped(queue, *each, unmap) for each in zip(memories, call.inputs + call.outputs, flags, strict=True)
        ]
        inputs, outputs = arrays[: len(call.inputs)], arrays[len(call.inputs) :]
        try:
            answer = function(*inputs)
            results = [np.asarray(each) for each in (answer if len(outputs) > 1 else [answer])]
        except Exception as error:  # It is the user's code.
            raise OptionError(f"{label} failed: {error!r}") from error
        if len(results) != len(outputs):
            raise OptionError(f"{label} returned {len(results)} arrays, not {len(outputs)}")
        for result, output in zip(results, outputs, strict=True):
            if result.shape != output.shape or not np.can_cast(result.dtype, output.dtype, "same_kind"):
                raise OptionError(
                    f"{label} returned {result.dtype}{list(result.shape)}, not {output.dtype}{list(output.shape)}"
                )
            output[...] = result
