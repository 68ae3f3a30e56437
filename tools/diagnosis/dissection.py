"""Compiles a model as `texelc.compile` does, and looks inside the plan as it runs."""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

import texelc
from texelc._compile import checked_layouts, chosen_target
from texelc.compiler.explain import ExplainingCompiler, Explanation, Layer, Stored
from texelc.dialects.layout import TEXEL
from texelc.plans.catalogue import Catalogue
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.common.progress import show_progress
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.executable import Executable
from texelc.runtime.execute.session import Session, Timing
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import feeds, general, steps
from texelc.runtime.format.general import Sizes
from texelc.runtime.format.signature import Signature
from texelc.runtime.opencl import buffers, devices, failures
from texelc.runtime.sizes.formulas import substituted
from texelc.tools.common import arrays

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Specimen:
    """One plan, with the inputs that it is for."""

    explanation: Explanation
    inputs: Arrays
    device: devices.DeviceChoice
    sizes: Sizes
    """These are the numbers that a run on the inputs computes."""

    @staticmethod
    def of(
        source: Any,
        args: argparse.Namespace,
        given: Mapping[str, Any],
        inputs: Arrays | None = None,
        may_run: bool = True,
    ) -> "Specimen":
        """Compiles with the keywords of `texelc.compile` in `given`. The flags choose the device and any inputs."""
        settings = dict(given)
        target, layouts = chosen_target(settings.pop("target", None), args.device), settings.pop("layouts", None)
        compiler = ExplainingCompiler(source, target, **settings)
        signature: Signature = compiler.signature
        catalogue = Catalogue(signature, compiler, declared=checked_layouts(signature, layouts), progress=show_progress)
        model = texelc.Model(catalogue, args.device)
        inputs = feeds.as_arrays(signature, arrays.inputs_for(model, args) if inputs is None else inputs)
        model.specialise(inputs)
        sizes: Sizes = {}
        if may_run and steps.has_flow(compiler.explanation.program.plan):  # Only a run tells which plan serves them.
            sizes = model._running(inputs, None, _computed_sizes)
        if steps.is_probe(plan := compiler.explanation.program.plan):
            raise UnsupportedError(
                "the plan depends on numbers that the model computes, so it needs a run: give --runs"
            )
        called = {id(call) for call in general.calls_at(plan, general.with_least_sizes(plan, sizes))}
        leaves = {number for number, call in enumerate(steps.calls(plan)) if steps.is_leaf(plan) or id(call) in called}
        return Specimen(compiler.explanation.of_leaves(leaves), inputs, args.device, sizes)

    def _start(self) -> tuple[cl.CommandQueue, Session]:
        workspace = Workspace(devices.select(self.device))
        (session := Session(self.explanation.program, workspace, show_progress)).resize({})
        return workspace.queue, session

    def profile(self, runs: int) -> list[list[Timing]]:
        with failures.driver_errors():
            return self._start()[1].profile(self.inputs, runs)

    def run(self, layers: Sequence[Layer] = (), see: Callable[[Layer, np.ndarray], None] = lambda *_: None) -> Arrays:
        """Runs the plan, and shows each layer's result as it lies in device memory, before anything reuses that.

        A cascade leaves out the rows that nothing reads. They are masked.
        """
        leaves = steps.leaves_of(self.explanation.program.plan)
        watched = {(id(leaves[layer.leaf]), step): layer for layer in layers for step in layer.steps}
        wholes: dict[int, np.ndarray] = {}

        @contextmanager
        def after(step: int, executable: Executable) -> Iterator[None]:
            yield
            if (layer := watched.get((id(executable.plan), step))) is None:
                return
            stored, last = substituted(layer.result, executable.sizes), max(layer.steps)
            if not all(stored.shape):
                return
            result = _read(queue, executable.attach().value(layer.place), stored)
            if layer.row_axis is not None:
                if last not in wholes:
                    wholes[last] = np.ma.masked_array(np.zeros(stored.shape, stored.dtype), mask=True)
                rows, stripe = np.array(layer.steps[step], int), result.swapaxes(0, layer.row_axis)
                rows = rows[rows < stored.shape[layer.row_axis]]
                wholes[last].swapaxes(0, layer.row_axis)[rows] = stripe[rows % len(stripe)]
            if step == last:
                see(layer, wholes.pop(last, result))

        with failures.driver_errors():
            queue, session = self._start()
            return session.run(self.inputs, after)


def _computed_sizes(session: Session, inputs: Arrays) -> Sizes:
    session.run(inputs, lambda *_: nullcontext())  # With an observer, an overflow does not change the plan.
    return dict(session.sizes)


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
