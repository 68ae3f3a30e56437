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
    Launch,
    Output,
    Plan,
    PooledImage,
    Scalar,
    Slice,
    Table,
    Texture,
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
        self._plan, (self._inputs, self._outputs), self._weights = tenant.plan, ports, weights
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
            case Scalar(value):
                return np.int32(value)
            case Table(values):
                return np.array(values, np.int64).tobytes()

    def of(self, launch: Launch) -> list[Value]:
        """What a launch's kernel takes."""
        if not self._plan.kernels[launch.kernel].takes_offsets:
            return [self.value(argument) for argument in launch.arguments]
        values, offsets = [], []
        for argument in launch.arguments:
            if isinstance(argument, Slice):
                values.append(self.arenas[argument.arena])
                offsets.append(argument.offset)
            else:
                values.append(self.value(argument))
                offsets += [0] * is_buffer(argument, self._plan)
        return [*values, *map(np.uint64, offsets)]


def is_buffer(argument: Argument, plan: Plan) -> bool:
    match argument:
        case Input(index):
            return not isinstance(plan.inputs[index].layout, Texture)
        case Output(index):
            return not isinstance(plan.outputs[index].layout, Texture)
        case Weight(image=image):
            return image is None
    return isinstance(argument, Slice)
