"""What a plan takes from a device: launches, memory and capabilities."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from texelc.runtime.drivers import OUT_OF_MEMORY_ADVICE
from texelc.runtime.layouts import byte_range, image_bytes, image_for, texel_bytes
from texelc.runtime.plan import ArenaImage, Argument, HostCall, ImageSpec, Launch, Plan, Slice, Step, Texture, Weight
from texelc.runtime.sizes import format_size
from texelc.runtime.target import Target


def _with_work(steps: Iterable[Step]) -> list[Launch]:
    """OpenCL 1.2 refuses an empty launch."""
    return [step for step in steps if isinstance(step, Launch) and all(step.global_size)]


def launches(plan: Plan) -> list[Launch]:
    """The steps that launch a kernel, whether or not they are chained."""
    return _with_work(plan.steps)


def enqueued(plan: Plan) -> list[Launch]:
    """The launches of a run, with each chain in place of its steps."""
    steps = list(plan.steps)
    for chain in reversed(plan.chains):
        steps[chain.first : chain.first + chain.count] = [chain.launch]
    return _with_work(steps)


def host_calls(plan: Plan) -> list[HostCall]:
    return [step for step in plan.steps if isinstance(step, HostCall)]


def arguments(plan: Plan) -> list[Argument]:
    """Each distinct argument of the plan's launches and host calls."""
    steps: list[Launch | HostCall] = [*launches(plan), *(chain.launch for chain in plan.chains), *host_calls(plan)]
    return list(dict.fromkeys(argument for step in steps for argument in step.arguments))


def arena_range(part: Slice | ArenaImage) -> range:
    size = part.size if isinstance(part, Slice) else part.pitch * part.image.height
    return range(part.offset, part.offset + size)


def statistics(plan: Plan) -> dict[str, Any]:
    weights = [argument for argument in arguments(plan) if isinstance(argument, Weight)]
    pooled = sum(map(image_bytes, plan.images))
    return {
        "launches": len(enqueued(plan)),
        "kernels": len({launch.kernel for launch in enqueued(plan)}),
        "python_calls": len(host_calls(plan)),
        "regions": plan.regions,
        "activation_bytes": pooled + sum(arena.size for arena in plan.arenas if not arena.holds_weights),
        "weight_bytes": sum(weight.size for weight in weights)
        + sum(arena.size for arena in plan.arenas if arena.holds_weights),
        "texture_bytes": pooled + _bytes_under_images(plan) + sum(weight.size for weight in weights if weight.image),
        "flops": sum(launch.flops for launch in launches(plan)),
        "usage": {space: list(live) for space, live in plan.usage.items()},
        "inputs": {port.name: port.shape for port in plan.inputs},
        "outputs": {port.name: port.shape for port in plan.outputs},
        "target": plan.target,
    }


def _bytes_under_images(plan: Plan) -> int:
    """Arena bytes that some image covers at some time."""
    images = [argument for argument in arguments(plan) if isinstance(argument, ArenaImage)]
    total, covered = 0, dict.fromkeys(range(len(plan.arenas)), 0)
    for image in sorted(images, key=lambda image: image.offset):
        end = max(arena_range(image).stop, covered[image.arena])
        total += end - max(image.offset, covered[image.arena])
        covered[image.arena] = end
    return total


def lacking(plan: Plan, device: Target, total_memory: int) -> list[str]:
    """Everything that a plan needs and a device does not have."""
    used = arguments(plan)
    over_arena = [argument for argument in used if isinstance(argument, ArenaImage)]
    features = {*plan.features, *(["image_from_buffer"] if over_arena else [])}
    missing = [f'the feature "{name}"' for name in sorted(features - set(device.features))]
    group = max((math.prod(launch.local_size or ()) for launch in enqueued(plan)), default=1)
    if group > device.max_work_group:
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
