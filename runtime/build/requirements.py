"""Compares what a plan needs with what a device has."""

import math
from collections.abc import Iterator

from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import OUT_OF_MEMORY_ADVICE
from texelc.runtime.format.layouts import byte_range, image_bytes, image_for, texel_bytes
from texelc.runtime.format.plan import (
    ArenaImage,
    Argument,
    ImageSpec,
    Plan,
    Slice,
    Texture,
    Weight,
)
from texelc.runtime.format.steps import arguments, enqueued
from texelc.runtime.format.target import Target


def lacking(plan: Plan, device: Target, total_memory: int) -> list[str]:
    """Everything that a plan needs and a device does not have."""
    used = arguments(plan)
    over_arena = [argument for argument in used if isinstance(argument, ArenaImage)]
    features = {*plan.features, *(["image_from_buffer"] if over_arena else [])}
    missing = [f'the feature "{name}"' for name in sorted(features - set(device.features))]
    if (group := least_work_group(plan)) > device.max_work_group:
        missing.append(f"work-groups of {group} items (it has {device.max_work_group})")
    if plan.local_memory > device.local_memory:
        missing.append(f"{plan.local_memory} bytes of local memory (it has {device.local_memory})")
    if any(isinstance(part, Slice | ArenaImage) and part.offset % device.alignment for part in used):
        missing.append(f"sub-buffers at a finer alignment than its {device.alignment} bytes")
    return [
        *missing,
        *_lacking_for_images(_images(plan, used), over_arena, device),
        *_lacking_memory(plan, used, device, total_memory),
    ]


def least_work_group(plan: Plan) -> int:
    """Returns the least limit on work-groups under which each launch has a choice."""
    least = (min(math.prod(each.local_size or ()) for each in launch.choices) for launch in enqueued(plan))
    return max(least, default=1)


def _images(plan: Plan, used: list[Argument]) -> list[ImageSpec]:
    ports = (*plan.inputs, *plan.outputs)
    return [
        *plan.images,
        *(part.image for part in used if isinstance(part, ArenaImage | Weight) and part.image),
        *(image_for(port.shape, port.layout.dtype) for port in ports if isinstance(port.layout, Texture)),
    ]


def _lacking_for_images(images: list[ImageSpec], over_arena: list[ArenaImage], device: Target) -> Iterator[str]:
    if not images:
        return
    width, height = max(image.width for image in images), max(image.height for image in images)
    if not device.max_image_width:
        yield "images"
    elif width > device.max_image_width or height > device.max_image_height:
        yield f"images of {width}×{height} texels (it has {device.max_image_width}×{device.max_image_height})"
    pitch, base = device.image_pitch_alignment or 1, device.image_base_alignment or 1
    if any(each.pitch % (pitch * texel_bytes(each.image.dtype)) for each in over_arena):
        yield f"image rows at a finer alignment than its {pitch} texels"
    if any(each.offset % (base * texel_bytes(each.image.dtype)) for each in over_arena):
        yield f"images that start at a finer alignment than its {base} texels"


def _lacking_memory(plan: Plan, used: list[Argument], device: Target, total_memory: int) -> Iterator[str]:
    sizes = [
        *(arena.size for arena in plan.arenas),
        *map(image_bytes, plan.images),
        *(weight.size for weight in used if isinstance(weight, Weight)),
        *(byte_range(port)[1] for port in (*plan.inputs, *plan.outputs)),
    ]
    if max(sizes, default=0) > device.max_allocation:
        needed, limit = format_size(max(sizes)), format_size(device.max_allocation)
        yield f"{needed} in one allocation (it allows {limit}): {OUT_OF_MEMORY_ADVICE}"
    elif sum(sizes) > total_memory:
        needed, limit = format_size(sum(sizes)), format_size(total_memory)
        yield f"{needed} of memory (it has {limit}): {OUT_OF_MEMORY_ADVICE}"
