"""What a plan takes from a device: launches, memory and capabilities."""

import itertools
from typing import Any

from texelc.runtime.format.actions import Run, nested
from texelc.runtime.format.layouts import byte_range, image_bytes
from texelc.runtime.format.plan import (
    ArenaImage,
    Plan,
    Weight,
)
from texelc.runtime.format.steps import arena_range, arguments, enqueued, host_calls, launches, unchained


def statistics(plan: Plan) -> dict[str, Any]:
    """Describes an exact plan. Each part of one counts once, however often it runs."""
    if not plan.parts:
        return _of_steps(plan)
    parts = list(map(_of_steps, plan.parts))
    summed = {key: sum(part[key] for part in parts) for key in ("launches", "python_calls", "regions", "flops")}
    weights = {each for part in plan.parts for each in arguments(part) if isinstance(each, Weight)}
    usage: dict[str, list[int]] = {space: [] for part in parts for space in part["usage"]}
    for part, (space, live) in itertools.product(plan.parts, usage.items()):
        live += part.usage.get(space, [0] * len(unchained(part)))
    return (
        _of_steps(plan)
        | summed
        | {
            "kernels": len({part.kernels[launch.kernel] for part in plan.parts for launch in enqueued(part)}),
            "activation_bytes": max(part["activation_bytes"] for part in parts) + _bytes_between_parts(plan),
            "weight_bytes": sum(weight.size for weight in weights),
            "texture_bytes": max(part["texture_bytes"] for part in parts),
            "usage": usage,
        }
    )


def _bytes_between_parts(plan: Plan) -> int:
    runs = (each for each in nested(plan.flow) if isinstance(each, Run))
    ports = {slot: port for run in runs for slot, port in zip(run.outputs, plan.parts[run.part].outputs, strict=True)}
    return sum(byte_range(port)[1] for slot, port in ports.items() if slot >= len(plan.inputs) + len(plan.outputs))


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
