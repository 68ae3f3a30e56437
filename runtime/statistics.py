"""What a plan takes from a device: launches, memory and capabilities."""

import itertools
from dataclasses import replace
from typing import Any

from texelc.runtime.format.layouts import byte_range, image_bytes
from texelc.runtime.format.plan import (
    ArenaImage,
    Plan,
    Weight,
)
from texelc.runtime.format.steps import (
    arena_range,
    arguments,
    calls,
    enqueued,
    host_calls,
    is_leaf,
    launches,
    leaves_of,
    unchained,
)


def statistics(plan: Plan) -> dict[str, Any]:
    """Describes an exact plan. Each call in it counts once, however often it runs."""
    if is_leaf(plan):
        return _of_steps(plan)
    leaves = leaves_of(plan)
    parts = list(map(_of_steps, leaves))
    summed = {key: sum(part[key] for part in parts) for key in ("launches", "python_calls", "regions", "flops")}
    weights = {each for leaf in leaves for each in arguments(leaf) if isinstance(each, Weight)}
    streamed = max((sum(each.size for each in leaf.arenas if each.holds_weights) for leaf in leaves), default=0)
    usage: dict[str, list[int]] = {space: [] for part in parts for space in part["usage"]}
    for leaf, (space, live) in itertools.product(leaves, usage.items()):
        live += leaf.usage.get(space, [0] * len(unchained(leaf)))
    return (
        _of_steps(replace(plan, steps=()))
        | summed
        | {
            "kernels": len({leaf.kernels[launch.kernel] for leaf in leaves for launch in enqueued(leaf)}),
            "activation_bytes": max((part["activation_bytes"] for part in parts), default=0) + _bytes_in_slots(plan),
            "weight_bytes": sum(weight.size for weight in weights) + streamed,
            "texture_bytes": max((part["texture_bytes"] for part in parts), default=0),
            "usage": usage,
        }
    )


def _bytes_in_slots(plan: Plan) -> int:
    """Returns what the tensors take that pass from one call to another."""
    sizes: dict[int, int] = {}
    for call in calls(plan):
        for slot, port in zip(call.outputs, call.plan.outputs, strict=True):
            sizes[slot] = max(sizes.get(slot, 0), byte_range(port)[1])
    return sum(size for slot, size in sizes.items() if slot >= len(plan.inputs) + len(plan.outputs))


def _of_steps(plan: Plan) -> dict[str, Any]:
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
        "precision": plan.precision,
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
