"""Runs a model on this machine's device, and notes what each launch writes, for the harness to compare with."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import pyopencl as cl

from texelc.runtime.common.errors import DeviceError, UnsupportedError
from texelc.runtime.entries import Values
from texelc.runtime.execute.executable import Executable
from texelc.runtime.execute.session import Session, as_stored
from texelc.runtime.format import steps
from texelc.runtime.format.files.artifact import Contents
from texelc.runtime.format.layouts import NARROW_TYPES
from texelc.runtime.format.plan import Kernel, Launch, Status
from texelc.runtime.model import Model
from texelc.runtime.opencl import buffers, devices, images
from texelc.runtime.plan_set import PlanSet
from texelc.runtime.sizes.dim import at
from texelc.tools.common.tolerances import Tolerances
from texelc.tools.export.harness.bundle import Bundle, Words, element_type, listed, real
from texelc.tools.export.kernels import key_of

SAMPLES = 4096
"""Of the elements that a launch changes in one argument, so many are kept."""
MOST_SAMPLED = 2000
"""So many launches get samples. A long loop has more."""

_ELEMENTS = {"half": "f2", "float": "f4", "double": "f8", "uchar": "u1", "ushort": "i2", "uint": "i4", "ulong": "i8"}
"""A kernel declares all integers unsigned. Wide ones are mostly small numbers of either sign."""
_WRITTEN = re.compile(rf"(?:__)?global ({'|'.join(_ELEMENTS)}) ?\*.*|(?:__)?write_only image2d_t .*", re.DOTALL)


def _written(kernel: Kernel) -> dict[int, str | None]:
    """Returns the position of each parameter that a kernel may write, with its element type if it is a buffer."""
    heading = re.search(rf"void {kernel.name}\s*\(([^)]*)\)", kernel.source)
    matches = (_WRITTEN.fullmatch(each.strip()) for each in heading[1].split(",")) if heading else ()
    return {position: _ELEMENTS.get(match[1]) for position, match in enumerate(matches) if match}


class _Watcher:
    """It reads a launch's memory before and after, and keeps some of the elements that differ."""

    def __init__(self, queue: cl.CommandQueue, bundle: Bundle) -> None:
        self._queue, self._bundle = queue, bundle
        self.launches: list[Words] = []

    def _content(self, memory: cl.MemoryObjectHolder, dtype: str | None) -> np.ndarray:
        if dtype is None:
            data = np.empty((memory.height, memory.width, 4), images.texel_type(memory))
            cl.enqueue_copy(self._queue, data, memory, origin=(0, 0), region=memory.shape)
        else:
            data, (whole, offset) = (
                np.empty(memory.size // np.dtype(dtype).itemsize, dtype),
                buffers.in_allocation(memory),
            )
            cl.enqueue_copy(self._queue, data, whole, src_offset=offset)
        return data

    def _sample(self, position: int, before: np.ndarray, after: np.ndarray) -> Words | None:
        """The harness reads a buffer from its first sample to its last, and an image from its corner."""
        bits = f"u{after.itemsize}"
        if not (changed := (before.view(bits) != after.view(bits)) & np.isfinite(after)).any():
            return None
        box: tuple[slice, ...]
        if after.ndim == 3:
            height, width = (np.flatnonzero(changed.any(axes))[-1] + 1 for axes in ((1, 2), (0, 2)))
            start, box = 0, np.s_[:height, :width]
        else:
            start, width, height = changed.argmax(), 0, 0
            box = np.s_[start : changed.size - changed[::-1].argmax(),]
        places = np.flatnonzero(changed[box])
        places = np.sort(np.random.default_rng(0).choice(places, min(SAMPLES, places.size), replace=False))
        extent = [int(start) * after.itemsize, after[box].nbytes, int(width), int(height)]
        values = self._bundle.blob(after[box].ravel()[places])
        return [position, element_type(after.dtype), *extent, *self._bundle.blob(places.astype("<u4")), *values]

    def _note(self, kernel: Kernel, launch: Launch, flops: int, samples: list[Words]) -> None:
        label = self._bundle.text(json.dumps(f"{kernel.name}: {', '.join(launch.nodes)}"[:200]))
        self.launches.append([*self._bundle.text(key_of(kernel)), *label, flops, *listed(samples)])

    @contextmanager
    def __call__(self, number: int, executable: Executable) -> Iterator[None]:
        plan, step = executable.plan, steps.unchained(executable.plan)[number]
        if not isinstance(step, Launch) or not all(at(size, executable.sizes) for size in step.global_size):
            yield
            return
        if chain := next((each for each in steps.chains(plan) if any(own is step for own in each.stages)), None):
            if chain.stages[0] is step:  # C launches the whole chain, whose inner results it cannot see.
                self._note(plan.kernels[chain.launch.kernel], step, 0, [])
            yield
            return
        kernel, arguments = plan.kernels[step.kernel], executable.attach()
        watched = {
            position: (memory, dtype, self._content(memory, dtype))
            for position, dtype in (_written(kernel) if len(self.launches) < MOST_SAMPLED else {}).items()
            if step.arguments[position] != Status() and (memory := arguments.value(step.arguments[position]))
        }
        yield
        samples = (self._sample(n, old, self._content(memory, dtype)) for n, (memory, dtype, old) in watched.items())
        self._note(kernel, step, at(step.flops, executable.sizes), list(filter(None, samples)))


def expected_run(
    bundle: Bundle,
    contents: Contents,
    inputs: Mapping[str, np.ndarray],
    device: devices.DeviceChoice,
    limits: Tolerances,
) -> list[Words]:
    """Returns the words for the inputs, the outputs and the launches of one run. A model's state starts empty."""
    signature, plan = contents.signature.without_state(), contents.programs[0].plan
    for port in (port for port in plan.outputs if port.name not in contents.signature.state_outputs):
        if port.layout is not None or port.dtype in NARROW_TYPES:
            raise UnsupportedError(f'the harness cannot compare "{port.name}": it has a layout, or a type that C lacks')
    plans = PlanSet(contents.signature, contents.programs, contents.layouts)
    with Model(plans, device, contents.memory_budget) as model, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fallback kernel")  # The board's device may well have what this one lacks.
        watcher = _Watcher(model.queue, bundle)

        def watched(session: Session, arrays: Values) -> dict[str, np.ndarray]:
            watcher.launches.clear()
            return session.run(arrays, watcher)

        try:
            # This run comes first: after another, a launch would write what its memory holds already.
            outputs = model._running(inputs, model.new_state() if model.has_state else None, watched)
            model.run(inputs, model.new_state() if model.has_state else None)  # Only this one reports an overflow.
        except DeviceError as error:
            raise DeviceError(
                f"the harness needs results from a device of this machine (see --device): {error}"
            ) from None
        entry = plans.last_used()
        given = [each.name for each in signature.inputs if each.name in entry.request.shapes]
        fed = (
            [*bundle.blob(np.array(inputs[name].shape, "<i8")), *bundle.blob(as_stored(entry.port(name), inputs[name]))]
            for name in given
        )
        results = [(outputs[each.name], limits.allowed(each.name, outputs[each.name])) for each in signature.outputs]
        inner = max(limits.allowed("", np.ones(1)), *(limit for _, limit in results))
        compared = ([element_type(array.dtype), real(limit), *bundle.blob(array)] for array, limit in results)
        return [listed(fed), listed(compared), [real(inner), *listed(watcher.launches)]]
