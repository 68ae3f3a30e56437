"""What the arguments of a plan stand for on a device."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyopencl as cl

from texelc.runtime.execute.workspace import Held, Tenant, Workspace
from texelc.runtime.format.plan import (
    ArenaImage,
    Argument,
    Input,
    Output,
    PooledImage,
    Scalar,
    Slice,
    Table,
    Weight,
    WholeArena,
)
from texelc.runtime.opencl import images
from texelc.runtime.opencl.sub_buffers import SubBuffers

Memory: TypeAlias = cl.MemoryObjectHolder | None
"""None stands for an empty tensor."""

Value: TypeAlias = Memory | np.integer | bytes


class Arguments:
    """Valid until the workspace's arenas and images move."""

    def __init__(
        self,
        tenant: Tenant,
        workspace: Workspace,
        ports: tuple[Sequence[Memory], Sequence[Memory]],
        weights: Mapping[Weight, Held],
    ) -> None:
        (self._inputs, self._outputs), self._weights = ports, weights
        self.arenas, self._images = workspace.reserve(tenant)
        self._sub_buffers = SubBuffers(workspace.queue, workspace.target)
        self._known: dict[Argument, Value] = {}

    def value(self, argument: Argument) -> Value:
        """A sub-buffer or an image over one is made when first asked for."""
        if argument not in self._known:
            self._known[argument] = self._resolve(argument)
        return self._known[argument]

    def _resolve(self, argument: Argument) -> Value:
        match argument:
            case Input(index):
                return self._inputs[index]
            case Output(index):
                return self._outputs[index]
            case Slice(arena, offset, size):
                return self._sub_buffers.create(self.arenas[arena], offset, size) if size else None
            case WholeArena(index):
                return self.arenas[index]
            case PooledImage(index):
                return self._images[index]
            case ArenaImage(arena, offset, pitch, image):
                buffer = self._sub_buffers.create(self.arenas[arena], offset, pitch * image.height)
                return images.create_over(buffer, image, pitch)
            case Weight():
                return self._weights[argument].data
            case Scalar(value, dtype):
                return np.dtype(dtype).type(value)
            case Table(values):
                return np.array(values, np.int64).tobytes()
