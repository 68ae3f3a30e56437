"""Runs a model on memory that is full of NaN, and plans one without building its kernels."""

from contextlib import contextmanager

import numpy as np
import pyopencl as cl
import pytest

import texelc
from texelc.compiler import pipeline
from texelc.compiler.driver import Compiler
from texelc.compiler.ir.module import body_of, main_of
from texelc.compiler.pipeline import run_passes
from texelc.dialects import mem
from texelc.dialects.context import mlir_context
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format.layouts import image_bytes
from texelc.runtime.format.plan import Arena
from texelc.runtime.format.request import Request


@contextmanager
def dirty_memory():
    """Fills each new arena and pooled image with bytes that are NaN in any floating-point type."""
    create = Workspace._create

    def dirtied(workspace, block):
        memory = create(workspace, block)
        if not isinstance(block, Arena):
            filling = np.full(image_bytes(block), 0xFF, np.uint8)
            cl.enqueue_copy(workspace.queue, memory, filling, origin=(0, 0), region=(block.width, block.height))
        elif block.size:
            cl.enqueue_copy(workspace.queue, memory, np.full(block.size, 0xFF, np.uint8))
        return memory

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "_create", dirtied)
        yield


def run_dirty(model, feeds, expected, **options):
    """Checks the outputs of a first run on dirty memory and of a second one, and returns the statistics."""
    with dirty_memory(), texelc.compile(model, **options) as compiled:
        for _ in range(2):
            for actual, wanted in zip(compiled.run(feeds).values(), expected, strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max())
        return compiled.stats()


def planned_bytes(model, shapes, target, **options):
    """The size of the arenas and images of a plan that has passed the audit."""
    with mlir_context():
        module, _ = Compiler(model, target, **options).import_model(Request(shapes))
        run_passes(module, pipeline.between(stop="build-kernels"))
        body = body_of(main_of(module)).operations
        return sum(mem.size_of(op.output) for op in body if isinstance(op, mem.ArenaOp | mem.ImageOp))


def needed_bytes(attempt):
    """The budget that the error of `attempt()` names."""
    with pytest.raises(texelc.Error, match=r"is too small: the smallest plan needs .*, peaking at") as refusal:
        attempt()
    return int(str(refusal.value).partition("(")[2].split()[0])
