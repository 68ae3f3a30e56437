"""Questions about the steps of a plan."""

from collections.abc import Iterable

from texelc.runtime.format.general import leaves_of
from texelc.runtime.format.plan import ArenaImage, Argument, Chain, HostCall, Launch, Plan, Slice, Step, Upload, Weight

PlainStep = Launch | Upload | HostCall


def unchained(plan: Plan) -> list[PlainStep]:
    """Returns the steps with the stages of each chain in its place. The number of a step is its position here."""
    return [each for step in plan.steps for each in (step.stages if isinstance(step, Chain) else (step,))]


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
    return [step for part in plan.parts or (plan,) for step in part.steps if isinstance(step, HostCall)]


def arguments(plan: Plan) -> list[Argument]:
    """Returns each distinct argument of the plan's launches and host calls."""
    steps: list[Launch | HostCall] = [*_with_work(every_step(plan)), *host_calls(plan)]
    return list(dict.fromkeys(argument for step in steps for argument in step.arguments))


def weights_of(plan: Plan) -> list[Weight]:
    """Returns each weight that a plan names, whether it is resident or streamed."""
    named = (
        each
        for tier in leaves_of(plan)
        for step in every_step(tier)
        for each in ((step.weight,) if isinstance(step, Upload) else step.arguments)
    )
    return list(dict.fromkeys(each for each in named if isinstance(each, Weight)))


def arena_range(part: Slice | ArenaImage) -> range:
    size = part.size if isinstance(part, Slice) else part.pitch * part.image.height
    return range(part.offset, part.offset + size)
