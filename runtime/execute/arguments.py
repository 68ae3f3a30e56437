"""What the arguments of a plan stand for on a device."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pyopencl as cl

from texelc.runtime.execute.workspace import Held, Tenant, Workspace
from texelc.runtime.format.plan import (
    Arena,
    ArenaImage,
    Argument,
    Input,
    Output,
    PooledImage,
    Scalar,
    Slice,
    Status,
    Table,
    Weight,
    WholeArena,
)
from texelc.runtime.opencl import images
from texelc.runtime.opencl.sub_buffers import SubBuffers
from texelc.runtime.sizes.formulas import substituted

Memory: TypeAlias = cl.MemoryObjectHolder | None
"""None stands for an empty tensor."""

Value: TypeAlias = Memory | np.integer | bytes


class Arguments:
    """It is valid until the workspace's arenas and images move."""

    def __init__(
        self,
        tenant: Tenant,
        workspace: Workspace,
        ports: Mapping[Input | Output | Status, Memory],
        weights: Mapping[Weight, Held],
        stretches: Mapping[str, int],
    ) -> None:
        self._ports, self._weights, self._stretches = ports, weights, stretches
        blocks, arenas = workspace.reserve(tenant), sum(isinstance(block, Arena) for block in tenant.blocks)
        self.arenas, self._images = blocks[:arenas], blocks[arenas:]
        self._sub_buffers = SubBuffers(workspace.queue, workspace.target)
        self._tallest = workspace.target.max_image_height
        self._known: dict[Argument, Value] = {}

    def value(self, argument: Argument) -> Value:
        """A sub-buffer or an image over one is made when first asked for."""
        if isinstance(argument, Input | Output | Status):
            return self._ports[argument]
        if argument not in self._known:
            self._known[argument] = self._resolve(substituted(argument, self._stretches))
        return self._known[argument]

    def _resolve(self, argument: Argument) -> Value:
        match argument:
            case Slice(arena, offset, size):
                return self._sub_buffers.create(self.arenas[arena], offset, size) if size else None
            case WholeArena(index):
                return self.arenas[index]
            case PooledImage(index):
                return self._images[index]
            case ArenaImage(arena, offset, pitch, image):
                image = replace(image, height=min(image.height, self._tallest))  # a stretch may leave spare rows
                buffer = self._sub_buffers.create(self.arenas[arena], offset, pitch * image.height)
                return images.create_over(buffer, image, pitch)
            case Weight():
                return self._weights[argument].data
            case Scalar(value, dtype):
                return np.dtype(dtype).type(value)
            case Table(values):
                return np.array(values, np.int64).tobytes()
        raise AssertionError(argument)
