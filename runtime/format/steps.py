"""Questions about the steps of a plan."""

from collections.abc import Iterable

from texelc.runtime.format.plan import ArenaImage, Argument, HostCall, Launch, Plan, Slice, Step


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
