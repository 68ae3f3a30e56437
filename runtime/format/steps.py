"""Questions about the steps of a plan."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from texelc.runtime.format.host_steps import Assign, Read
from texelc.runtime.format.plan import (
    ArenaImage,
    Argument,
    Branch,
    Call,
    Chain,
    DeviceStep,
    HostCall,
    Launch,
    Loop,
    Plan,
    Slice,
    Step,
    Upload,
    Weight,
)
from texelc.runtime.sizes.dim import Size

PlainStep = Launch | Upload | HostCall


def nested(steps: Iterable[Step]) -> Iterator[Step]:
    """Yields the steps in order, each branch or loop before those inside it. It enters no inner plan."""
    for step in steps:
        yield step
        if isinstance(step, Branch | Loop):
            yield from nested(step.body if isinstance(step, Loop) else step.then + step.otherwise)


def is_leaf(plan: Plan) -> bool:
    """Tells whether a plan's steps are the device's, and not the host's."""
    return not plan.steps or isinstance(plan.steps[0], DeviceStep)


def host_steps(plan: Plan) -> tuple[Step, ...]:
    """Returns what the host does to run a plan. For a leaf, that is one call."""
    if not is_leaf(plan):
        return plan.steps
    inputs, ports = len(plan.inputs), len(plan.inputs) + len(plan.outputs)
    return (Call(plan, tuple(range(inputs)), tuple(range(inputs, ports))),)


def calls(plan: Plan) -> list[Call]:
    return [step for step in nested(host_steps(plan)) if isinstance(step, Call)]


def leaves_of(plan: Plan) -> list[Plan]:
    """Returns the plans whose steps are the device's: a plan itself, or else those that it calls."""
    return [call.plan for call in calls(plan)]


def with_leaves(plan: Plan, change: Callable[[Plan], Plan]) -> Plan:
    """Returns a plan with each of its leaves changed."""

    def changed(step: Step) -> Step:
        match step:
            case Call():
                return replace(step, plan=change(step.plan))
            case Branch():
                return replace(step, then=tuple(map(changed, step.then)), otherwise=tuple(map(changed, step.otherwise)))
            case Loop():
                return replace(step, body=tuple(map(changed, step.body)))
        return step

    return change(plan) if is_leaf(plan) else replace(plan, steps=tuple(map(changed, plan.steps)))


def has_flow(plan: Plan) -> bool:
    """Tells whether the host does more in a run than choose a tier and call it."""
    own = host_steps(plan)
    return len(own) > 1 or not (isinstance(own[0], Call) or (isinstance(own[0], Branch) and own[0].chooses_tier))


def reads(plan: Plan) -> list[Read]:
    return [step for step in nested(host_steps(plan)) if isinstance(step, Read)]


def is_probe(plan: Plan) -> bool:
    """Tells whether a plan only finds some numbers, for which the real plan is then compiled."""
    return any(len(each.into) < each.count for each in reads(plan))


def targets_of(step: Step) -> tuple[Size, ...]:
    """Returns the sizes that a step gives values to."""
    return step.into if isinstance(step, Read) else (step.into,) if isinstance(step, Assign) else ()


def unchained(plan: Plan) -> list[PlainStep]:
    """Returns a leaf's steps with the stages of each chain in its place. The number of a step is its position here."""
    own = (step for step in plan.steps if isinstance(step, DeviceStep))
    return [each for step in own for each in (step.stages if isinstance(step, Chain) else (step,))]


def every_step(plan: Plan) -> list[PlainStep]:
    """Returns the unchained steps, and then the launch of each chain."""
    return [*unchained(plan), *(chain.launch for chain in chains(plan))]


def chains(plan: Plan) -> list[Chain]:
    return [step for step in plan.steps if isinstance(step, Chain)]


def _with_work(steps: Iterable[Step]) -> list[Launch]:
    """OpenCL 1.2 refuses an empty launch."""
    return [step for step in steps if isinstance(step, Launch) and all(step.global_size)]


def launches(plan: Plan) -> list[Launch]:
    """Returns the launches that a profile makes: one for each stage of a chain."""
    return _with_work(unchained(plan))


def enqueued(plan: Plan) -> list[Launch]:
    """Returns the launches that a run makes: one for each chain."""
    return _with_work(step.launch if isinstance(step, Chain) else step for step in plan.steps)


def host_calls(plan: Plan) -> list[HostCall]:
    return [step for leaf in leaves_of(plan) for step in leaf.steps if isinstance(step, HostCall)]


def arguments(plan: Plan) -> list[Argument]:
    """Returns each distinct argument of a leaf's launches and host calls."""
    steps: list[Launch | HostCall] = [*_with_work(every_step(plan)), *host_calls(plan)]
    return list(dict.fromkeys(argument for step in steps for argument in step.arguments))


def weights_of(plan: Plan) -> list[Weight]:
    """Returns each weight that a plan names, whether it is resident or streamed."""
    named = (
        each
        for leaf in leaves_of(plan)
        for step in every_step(leaf)
        for each in ((step.weight,) if isinstance(step, Upload) else step.arguments)
    )
    return list(dict.fromkeys(each for each in named if isinstance(each, Weight)))


def arena_range(part: Slice | ArenaImage) -> range:
    size = part.size if isinstance(part, Slice) else part.pitch * part.image.height
    return range(part.offset, part.offset + size)
