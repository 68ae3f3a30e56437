"""Compiles a model as `texelc.compile` does, and looks inside the plan as it runs."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

import texelc
from texelc._compile import checked_layouts, chosen_target
from texelc.compiler.explain import ExplainingCompiler, Explanation, Layer, Stored
from texelc.dialects.layout import TEXEL
from texelc.runtime.catalogue import Catalogue
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.executable import Executable
from texelc.runtime.execute.session import Session, Timing
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import feeds
from texelc.runtime.format.plan import Signature
from texelc.runtime.opencl import buffers, devices, failures
from texelc.tools.common import arrays
from texelc.tools.common.terminal import show_progress

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Specimen:
    """One plan, with the inputs that it is for."""

    explanation: Explanation
    inputs: Arrays
    device: devices.DeviceChoice

    @staticmethod
    def of(source: Any, args: argparse.Namespace, given: Mapping[str, Any], inputs: Arrays | None = None) -> "Specimen":
        """Compiles with the keywords of `texelc.compile` in `given`. The flags choose the device and any inputs."""
        settings = dict(given)
        target, layouts = chosen_target(settings.pop("target", None), args.device), settings.pop("layouts", None)
        compiler = ExplainingCompiler(source, target, **settings)
        signature: Signature = compiler.signature
        catalogue = Catalogue(signature, compiler, declared=checked_layouts(signature, layouts), progress=show_progress)
        model = texelc.Model(catalogue)
        inputs = feeds.as_arrays(signature, arrays.inputs_for(model, args) if inputs is None else inputs)
        model.specialise(inputs)
        return Specimen(compiler.explanation, inputs, args.device)

    def _start(self) -> tuple[cl.CommandQueue, Session]:
        workspace = Workspace(devices.select(self.device))
        workspace.check(self.explanation.program.plan)
        return workspace.queue, Session(self.explanation.program, workspace, show_progress)

    def profile(self, runs: int) -> list[list[Timing]]:
        with failures.driver_errors():
            return self._start()[1].profile(self.inputs, runs)

    def run(self, layers: Sequence[Layer] = (), see: Callable[[Layer, np.ndarray], None] = lambda *_: None) -> Arrays:
        """Runs the plan, and shows each layer's result as it lies in device memory, before anything reuses that.

        A cascade leaves out the rows that nothing reads. They are masked.
        """
        watched = {step: layer for layer in layers for step in layer.steps}
        wholes: dict[int, np.ndarray] = {}

        @contextmanager
        def after(step: int, executable: Executable) -> Iterator[None]:
            yield
            if (layer := watched.get(step)) is None:
                return
            stored, last = layer.result, max(layer.steps)
            result = _read(queue, executable.attach().value(layer.place), stored)
            if layer.row_axis is not None:
                if last not in wholes:
                    wholes[last] = np.ma.masked_array(np.zeros(stored.shape, stored.dtype), mask=True)
                rows, stripe = np.array(layer.steps[step], int), result.swapaxes(0, layer.row_axis)
                wholes[last].swapaxes(0, layer.row_axis)[rows] = stripe[rows % len(stripe)]
            if step == last:
                see(layer, wholes.pop(last, result))

        with failures.driver_errors():
            queue, session = self._start()
            return session.run(self.inputs, after)


def _read(queue: cl.CommandQueue, memory: Memory, stored: Stored) -> np.ndarray:
    if stored.layout.is_texture:
        width, height = stored.layout.image_size(stored.shape)
        data = np.empty(width * height * TEXEL, stored.dtype)
        cl.enqueue_copy(queue, data, memory, origin=(0, 0), region=(width, height))
    else:
        data = np.empty(stored.layout.elements(stored.shape), stored.dtype)
        whole, offset = buffers.in_allocation(memory)
        cl.enqueue_copy(queue, data, whole, src_offset=offset)
    return stored.view(data)
