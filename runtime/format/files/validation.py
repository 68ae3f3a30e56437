"""Checks that a plan from a file makes sense, before any of it reaches a driver."""

import math
import re
import sys
from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np

from texelc.runtime.format import feeds, general, layouts, steps
from texelc.runtime.format.host_steps import Read
from texelc.runtime.format.plan import (
    BATCHED,
    Alternative,
    ArenaImage,
    Argument,
    Branch,
    Call,
    DeviceStep,
    HostCall,
    HostStep,
    ImageSpec,
    Input,
    Output,
    Plan,
    PooledImage,
    Port,
    Scalar,
    Slice,
    Status,
    Table,
    Upload,
    Weight,
    WholeArena,
)
from texelc.runtime.format.schema import Invalid
from texelc.runtime.format.signature import Signature
from texelc.runtime.format.steps import arena_range, arguments, every_step
from texelc.runtime.sizes.dim import symbol, symbols_in
from texelc.runtime.sizes.formulas import dims_in

_DTYPES = (
    {"bool", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
    | layouts.NARROW_TYPES.keys()
)
_MAX_RANK = 32
_MAX_SIZE = 1 << 48
_MAX_READ = 1 << 16


def validate(plan: Plan, signature: Signature) -> None:
    """Raises `Invalid`, or `InputError` for a port that no caller could pass."""
    _require(not plan.symbols and plan.batch is None, "it has a size that no input gives")
    _check_status(plan)
    if general.symbols_of(plan):
        general.Fit(plan)
    if not steps.is_leaf(plan):
        _check_host_steps(plan)
        plan = replace(plan, steps=(), symbols=tuple(dims_in(plan.outputs)))
    for exact in _samples(plan):
        _check_signature(exact, signature)
        _check_steps(exact)


def validate_batched(plan: Plan, single: Plan, signature: Signature) -> None:
    """Does as `validate` does, for the plan that runs many states as `single` runs one."""
    _require(
        plan.batch is not None and bool(signature.state) and not steps.has_flow(plan), "it is for no batch of states"
    )
    _check_status(plan)
    names = [[port.name for port in side] for side in (plan.inputs[:-1], plan.outputs, single.inputs, single.outputs)]
    pools = {each.input for each in signature.state}
    has_pools = all(len(port.shape) == 2 for port in plan.inputs if port.name in pools)
    _require(names[:2] == names[2:] and has_pools, "the inputs and outputs of a batch are not the model's")
    added = set(general.symbols_of(plan)).difference(general.symbols_of(single))
    _require(all(each.name.startswith(BATCHED) for each in added), "it has a size that no input gives")
    _check_host_steps(plan)


def _check_status(plan: Plan) -> None:
    has_status = any(Status() in arguments(leaf) for leaf in steps.leaves_of(plan))
    _require(bool(plan.checks) or not has_status, "it has a status buffer, but no checks")


def _samples(leaf: Plan) -> Iterator[Plan]:
    """Yields a leaf as an exact plan, at its least sizes and in the middle of its ranges."""
    symbols = general.symbols_of(leaf)
    _require(all(leaf.stretches.values()), "a stretch has no size")
    _require(set(symbols_in(dims_in(leaf.stretches))) <= set(symbols), "it has an unknown size")
    for values in dict.fromkeys(zip(*((each.low, each.middle) for each in symbols), strict=True)) or [()]:
        exact = general.exact_at(leaf, sizes := {each.name: n for each, n in zip(symbols, values, strict=True)})
        _require(next(dims_in(exact), None) is None, "it has a size that no input gives")
        if general.meets_guards(leaf, general.stretched(leaf, sizes)):
            yield exact


def _check_call(call: Call, plan: Plan) -> None:
    leaf, ports = call.plan, (*plan.inputs, *plan.outputs)
    counts = (len(call.inputs), len(call.outputs)), (len(leaf.inputs), len(leaf.outputs))
    _require(counts[0] == counts[1], "an inner plan does not get a slot for each port")
    for slot, port in zip(call.inputs + call.outputs, leaf.inputs + leaf.outputs, strict=True):
        _require(slot >= len(ports) or (slot >= 0 and port == ports[slot]), f'a call takes "{port.name}" for another')
    _require(all(isinstance(step, DeviceStep) for step in leaf.steps), "an inner plan has steps of the host")
    for exact in _samples(leaf):
        _check_steps(exact)
        for port in (*exact.inputs, *exact.outputs):
            _check_port(port)


def _check_host_steps(plan: Plan) -> None:
    """The sizes of the slots between calls are checked in each run."""
    known = set(general.symbols_of(plan))
    for step in steps.nested(steps.host_steps(plan)):
        _require(isinstance(step, HostStep), "it has steps of the host as well as of the device")
        for target in steps.targets_of(step):
            names = symbols_in([target])
            _require(all(isinstance(target - symbol(*astuple(each)), int) for each in names), "it assigns to a formula")
            known.update(names)
        used: object = step.condition if isinstance(step, Branch) else getattr(step, "conditions", step)
        if isinstance(step, Call):
            _check_call(step, plan)
            used = step.plan.inputs, step.plan.symbols
        if isinstance(step, Read):
            _require(len(step.into) <= step.count <= _MAX_READ and step.count > 0, "it reads too much or nothing")
        _require(known.issuperset(symbols_in(dims_in(used))), "it uses a size before that is known")
    _require(known.issuperset(symbols_in(dims_in(plan.outputs))), "an output has a size that nothing gives")


def _check_steps(plan: Plan) -> None:
    _require(
        all(isinstance(step, DeviceStep) for step in plan.steps), "it has steps of the host as well as of the device"
    )
    for arena in plan.arenas:
        _require(0 <= arena.size < _MAX_SIZE, f"an arena has {arena.size} bytes")
    for image in plan.images:
        _require(_is_image(image), f"{image} is not a valid image")
    tests = [kernel.self_test for kernel in plan.kernels if kernel.self_test]
    _require(not any(each.self_test for each in tests), "a self-test has a self-test")
    for kernel in (*plan.kernels, *tests):
        _require(bool(re.fullmatch(r"[A-Za-z_]\w*", kernel.name, re.ASCII)), "a kernel has no valid name")
        _require(kernel.options.isascii() and kernel.options.isprintable(), "a kernel has invalid build options")
    uploads = 0
    for index, step in enumerate(every_step(plan)):
        if isinstance(step, HostCall):
            raise Invalid(f"its plan is invalid: step {index} calls a Python function")
        if isinstance(step, Upload):
            _require(0 <= step.weight.size <= step.to.size, f"step {index} uploads more than fits")
            uploads += 1
        else:
            for choice in step.choices:
                _require(0 <= choice.kernel < len(plan.kernels), f"step {index} launches a kernel that is not there")
                _require(_has_valid_sizes(choice), f"step {index} has invalid launch sizes")
            _require(all(0 <= each < uploads for each in step.awaits), f"step {index} awaits no earlier upload")
        for argument in (step.to,) if isinstance(step, Upload) else step.arguments:
            if not _is_in_bounds(argument, plan):
                raise Invalid(f"its plan is invalid: in step {index}, {argument} is out of bounds")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Invalid(f"its plan is invalid: {problem}")


def _check_signature(plan: Plan, signature: Signature) -> None:
    # A model need not declare the type of an output.
    for declared in (*signature.inputs, *(each for each in signature.outputs if each.dtype)):
        _require(declared.dtype in _DTYPES, f'"{declared.name}" has the unknown type {declared.dtype!r:.40}')
    types = {each.name: each.dtype for each in signature.inputs}
    shapes = {port.name: port.shape for port in plan.inputs}
    _require(
        len(shapes) == len(plan.inputs)
        and all(types.get(port.name) == port.dtype for port in plan.inputs)
        and [port.name for port in plan.outputs] == [each.name for each in signature.outputs],
        "its inputs and outputs are not the model's",
    )
    feeds.check_complete(signature, shapes)
    results = {port.name: port for port in plan.outputs}
    for pair in signature.state:
        is_pair = pair.input in shapes and pair.output in results and results[pair.output].dtype == types[pair.input]
        _require(is_pair, f'the state "{pair.input}" is no input and output of one type')
        is_journal = len(pair.journal) in (0, 2) and results.keys() >= set(pair.journal)
        _require(is_journal, f'the journal of the state "{pair.input}" is no pair of outputs')
        has_axis = not pair.grows if pair.axis is None else 0 <= pair.axis < len(shapes[pair.input])
        _require(has_axis, f'the state "{pair.input}" lacks its axis')
    feeds.check_shapes(signature, shapes)
    for port in (*plan.inputs, *plan.outputs):
        _check_port(port)


def _check_port(port: Port) -> None:
    name, shape = port.name, port.shape
    _require(port.dtype in _DTYPES, f'"{name}" has the unknown type {port.dtype!r:.40}')
    if port.dtype in layouts.NARROW_TYPES and "ml_dtypes" not in sys.modules:
        raise Invalid(f'"{name}" is {port.dtype}, which numpy has only after `import ml_dtypes`')
    _require(
        len(shape) <= _MAX_RANK and min(shape, default=0) >= 0 and math.prod(filter(None, shape)) < _MAX_SIZE,
        f'"{name}" has an impossible shape',
    )
    layouts.resolve(port.layout, name, shape, port.dtype)
    _require(port.layout is None or all(shape), f'"{name}" is empty but has a layout')
    _require(0 <= layouts.byte_range(port)[1] < _MAX_SIZE, f'"{name}" has impossible strides')
    if port.value is not None:
        _require(len(port.value) == math.prod(shape), f'the value of "{name}" does not have its shape')
        try:
            with np.errstate(all="raise"):
                np.array(port.value, port.dtype)
        except (ValueError, ArithmeticError):
            raise Invalid(f'its plan is invalid: the value of "{name}" is not {port.dtype}') from None


def _is_image(image: ImageSpec) -> bool:
    return image.dtype in (*layouts.TEXEL_TYPES, "uint32") and 0 < image.width < 1 << 31 and 0 < image.height < 1 << 31


def _has_valid_sizes(launch: Alternative) -> bool:
    total, group = launch.global_size, launch.local_size
    if not 1 <= len(total) <= 3 or not all(0 <= size < _MAX_SIZE for size in total):
        return False
    return group is None or (
        len(group) == len(total)
        and all(0 < part < _MAX_SIZE and size % part == 0 for size, part in zip(total, group, strict=True))
    )


def _is_in_bounds(argument: Argument, plan: Plan) -> bool:
    match argument:
        case Input(index):
            return 0 <= index < len(plan.inputs)
        case Output(index):
            return 0 <= index < len(plan.outputs)
        case PooledImage(index):
            return 0 <= index < len(plan.images)
        case WholeArena(index):
            return 0 <= index < len(plan.arenas)
        case Slice():
            return _is_in_arena(argument, plan)
        case ArenaImage(pitch=pitch, image=image):
            fits = _is_image(image) and image.width * layouts.texel_bytes(image.dtype) <= pitch
            return fits and _is_in_arena(argument, plan)
        case Weight(size=size, image=image):
            return size >= 0 if image is None else _is_image(image) and layouts.image_bytes(image) == size
        case Scalar(value, dtype):
            return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        case Status():
            return True
        case Table(values):
            return bool(values) and all(0 <= value < 1 << 63 for value in values)


def _is_in_arena(part: Slice | ArenaImage, plan: Plan) -> bool:
    span = arena_range(part)
    return 0 <= part.arena < len(plan.arenas) and 0 <= span.start <= span.stop <= plan.arenas[part.arena].size
