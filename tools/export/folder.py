"""Writes the files of an exported model: a header, C source, the weights and a CMakeLists.txt."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from texelc.runtime import state_layout
from texelc.runtime.build import recordings
from texelc.runtime.common.errors import ArtifactError, OptionError
from texelc.runtime.common.files import replacing
from texelc.runtime.format import feeds, general, growth, steps
from texelc.runtime.format.checks import Check, message_parts
from texelc.runtime.format.files.artifact import Contents, weight_data
from texelc.runtime.format.pictures import Picture
from texelc.runtime.format.plan import DEFERRED, Plan, Port, Texture, Upload, Weight
from texelc.runtime.format.signature import Signature
from texelc.runtime.format.steps import is_probe
from texelc.runtime.opencl.drivers import LIBRARIES
from texelc.runtime.sizes.dim import is_open, text_of
from texelc.tools.export import kernels, ownership
from texelc.tools.export.ownership import HARNESS_FILES, WEIGHT_ALIGNMENT
from texelc.tools.export.plans import PlanWriter, texels
from texelc.tools.export.text import Checksum, array, indented, literal, template

PROJECT = "CMakeLists.txt"

_INCLUDES = "dlfcn errno errno fcntl stdarg stdio stdlib string strings sys/mman sys/stat time unistd"


class Harness(Protocol):
    def write(self, source: BinaryIO, data: BinaryIO, name: str, model_key: str) -> None:
        """Writes the harness's two files, for the code that has this key."""


def identifier(text: str) -> str:
    """Returns a prefix for C names that resembles a file's name."""
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def _ports(plan: Plan) -> tuple[Port, ...]:
    return *plan.inputs, *plan.outputs


def exportable(contents: Contents) -> list[Plan]:
    """Returns the plans, the exact ones first. They must take the same inputs, in layouts of one kind."""
    plans = sorted((each.plan for each in contents.programs), key=lambda plan: bool(general.symbols_of(plan)))
    if nodes := [node for plan in plans for call in steps.host_calls(plan) for node in call.nodes]:
        raise ArtifactError(f'a Python function computes "{nodes[0]}": write that op as a PointwiseOp or a KernelOp')
    if any(is_probe(plan) for plan in plans):
        raise ArtifactError("the plan depends on numbers that the model computes: export an artifact saved after a run")

    def kind(port: Port) -> object:
        return port.name, len(port.shape), port.layout if isinstance(port.layout, Texture) else port.layout is None

    if len({tuple(map(kind, _ports(plan))) for plan in plans}) > 1:
        raise ArtifactError("the plans differ in their inputs, ranks or layouts: export each kind on its own")
    return plans


def _write_weights(file: BinaryIO, weights: Sequence[Weight], contents: Contents) -> tuple[list[int], int]:
    """Returns where each weight starts and the file ends, and what `checksum` in types.c makes of the file."""
    sources = {key: evaluate for program in contents.programs for key, evaluate in program.weights.items()}
    offsets, checksum = [0], Checksum()
    for weight in (*weights, None):
        data = np.zeros(1, np.uint8) if weight is None else weight_data(weight, sources[weight.key])
        for start in range(0, data.size, 1 << 24):
            part = data[start : start + (1 << 24)]
            words = np.pad(part, (0, -part.size % WEIGHT_ALIGNMENT)).view("<u8")
            file.write(words.data)
            checksum.add(words)
        offsets.append(offsets[-1] + data.size + -data.size % WEIGHT_ALIGNMENT)
    return offsets, checksum.value


def _port_row(versions: Sequence[Port]) -> str:
    """A size that differs from plan to plan, or is open, is -1."""
    port, axes = versions[0], zip(*(each.shape for each in versions), strict=True)
    shape = [-1 if is_open(*sizes) or len(set(map(text_of, sizes))) > 1 else sizes[0] for sizes in axes]
    kind = texels(port.layout.dtype) if isinstance(port.layout, Texture) else 0
    return f'{{{literal(port.name)}, "{port.dtype}", {len(shape)}, {kind}, {{{", ".join(map(str, shape or [0]))}}}}}'


def _weight_row(weight: Weight, offset: int, is_resident: bool) -> str:
    flags = "0" if not is_resident else "CL_READ_WRITE" if weight.writable else "CL_READ_ONLY"
    image = weight.image
    shape = f"{texels(image.dtype)}, {image.width}, {image.height}" if image else "0, 0, 0"
    return f"{{{offset}u, {weight.size}u, {flags}, {shape}}}"


def _picture_row(picture: Picture | None) -> str:
    if picture is None:
        return "{NO_PICTURE, 0, 0, {0, 0}, {0, 0}}"
    sides = (", ".join(str(side or 0) for side in pair) for pair in (picture.size, picture.input_size((0, 0))))
    return "{{{}_FIT, {:d}, {:d}, {{{}}}, {{{}}}}}".format(
        picture.fit.upper(), picture.has_chroma, picture.is_batched, *sides
    )


def _check_row(check: Check) -> str:
    return f"{{{check.kind.upper()}_CHECK, {', '.join(map(literal, message_parts(check)))}}}"


def _slots(plan: Plan) -> tuple[Mapping[str, int], Mapping[str, int]]:
    inputs = {port.name: slot for slot, port in enumerate(plan.inputs)}
    return inputs, {port.name: slot for slot, port in enumerate(plan.outputs, len(inputs))}


def _public(signature: Signature, plan: Plan) -> tuple[list[int], list[int]]:
    """Returns the slots of the inputs and the outputs that the caller deals with."""
    (inputs, outputs), given = _slots(plan), signature.without_state()
    return [inputs[each.name] for each in given.inputs if each.name in inputs], [
        outputs[each.name] for each in given.outputs
    ]


def _tables(signature: Signature, plans: Sequence[Plan], writer: PlanWriter, offsets: Sequence[int]) -> Iterator[str]:
    inputs, outputs = _slots(plans[0])
    yield array("port_spec port_specs", map(_port_row, zip(*map(_ports, plans), strict=True)), '{"", "", 0, 0, {0}}')
    yield array("int public_ports", (str(slot) for side in _public(signature, plans[0]) for slot in side), "0")
    pictures = {each.name: each.picture for each in signature.inputs}
    yield array("picture_spec picture_specs", (_picture_row(pictures[name]) for name in inputs), _picture_row(None))
    axes = state_layout.batch_axes(signature) or [None] * len(signature.state)
    shapes = {each.name: each.shape or () for each in signature.inputs}
    carried = (
        f"{{{inputs[each.input]}, {outputs[each.output]}, {-1 if each.axis is None else each.axis}, "
        f"{int(each.grows)}, {int(each.recurs)}, {outputs[each.journal[0]] if each.journal else -1}, "
        f"{-1 if batch is None else batch}, {int(batch is not None and isinstance(shapes[each.input][batch], int))}}}"
        for each, batch in zip(signature.state, axes, strict=True)
    )
    yield array("carried_spec carried_specs", carried, "{0, 0, 0, 0, 0, 0, 0, 0}")
    yield array("check_spec check_specs", map(_check_row, writer.checks), "{INDEX_CHECK, NULL, NULL}")
    weights = (_weight_row(each, offsets[number], each in writer.resident) for each, number in writer.weights.items())
    yield array("weight_spec weight_specs", weights, "{0, 0, 0, 0, 0, 0}")
    yield from kernels.tables(writer)


def _served(signature: Signature, plans: Sequence[Plan]) -> str:
    """Describes the shapes of the caller's inputs, and of the first cache."""
    hidden = [each.input for each in signature.state][1:]
    shapes = ((port for port in plan.inputs if port.name not in hidden) for plan in plans)
    return "; or ".join(", ".join(f"{port.name}={feeds.show_shape(port.shape)}" for port in each) for each in shapes)


def _enumeration(numbers: Mapping[str, float]) -> str:
    return "".join(f"#define {name} {number}\n" for name, number in numbers.items())


def _source(name: str, contents: Contents, plans: Sequence[Plan], weights: BinaryIO) -> str:
    signature, writer = contents.signature, PlanWriter(contents.signature, contents.memory_budget is not None)
    rows = list(map(writer.write, plans))
    offsets, checksum = _write_weights(weights, list(writer.weights), contents)
    counts = {
        "PLANS": len(plans),
        "PLAN_INPUTS": len(plans[0].inputs),
        "PORTS": len(_ports(plans[0])),
        "CARRIED": len(signature.state),
        "SLOTS": writer.slots,
        "NUMBERS": writer.numbers,
        "ARGUMENTS": writer.arguments,
        "LAUNCHES": len(writer.launches),
        "SEQUENCES": writer.sequences,
        "MEMORY_BUDGET": -1 if contents.memory_budget is None else min(contents.memory_budget, 1 << 62),
        **{name: getattr(growth, name) for name in ("HEADROOM", "CACHE_ROWS", "CACHE_FACTOR")},
        "FEATURES": len(kernels.FEATURE_TESTS),
        "IS_STREAMED": int(
            any(isinstance(step, Upload) for plan in plans for leaf in steps.leaves_of(plan) for step in leaf.steps)
        ),
        **{
            kind.upper(): len(getattr(writer, kind))
            for kind in ("programs", "choices", "weights", "symbols", "stretches", "blocks", "views", "checks")
        },
    }
    sections = [
        f"{ownership.heading(name)} Export it again instead of editing this. */\n"
        "#ifndef _POSIX_C_SOURCE\n#define _POSIX_C_SOURCE 200809L\n#endif\n"
        f'#include "{name}.h"\n\n' + "".join(f"#include <{each}.h>\n" for each in _INCLUDES.split()),
        _enumeration(counts) + f"#define WEIGHT_BYTES {offsets[-1]}u\n#define WEIGHT_CHECKSUM {checksum:#x}ull\n"
        f"#define DEFERRED {literal(DEFERRED)}\n#define SERVED {literal(_served(signature, plans))}\n",
        template("types.c", name),
        "/* ---- The model's tables ---- */\n",
        *_tables(signature, plans, writer, offsets),
        template("device.c", name).replace("@DRIVERS@", ",\n".join(indented(map(literal, LIBRARIES)))),
        template("programs.c", name),
        template("launches.c", name).replace("@COUNT@", literal(recordings.COUNT.source)),
        template("steps.c", name),
        "/* ---- The model's plans ---- */\n",
        "\n".join(["static void check_device(model *m) {", *indented(kernels.device_checks(plans)), "}\n"]),
        *writer.functions,
        array("plan plans", rows, "{NULL, NULL, 0, 0, 0}"),
        template("api.c", name),
        template("imports.c", name),
        template("state.c", name),
    ]
    return "\n".join(sections)


def _project(names: Sequence[str]) -> str:
    """Returns a CMakeLists.txt with a library for each of these models."""
    first, *others = (template("CMakeLists.txt", name) for name in names)
    return first + "".join(each[each.index("\nadd_library") :] for each in others)


def _may_replace_project(path: Path) -> bool:
    """A CMakeLists.txt is the user's if it differs at all from what an export writes."""
    text, names = ownership.libraries_in(path)
    return text == _project(names) if names else not os.path.lexists(path)


def check_destination(folder: Path, name: str, with_harness: bool = False) -> None:
    """Raises if a model cannot be exported under this name, or only by replacing a user's file."""
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise OptionError(f'the name "{name}" cannot start the names of C functions: use letters, digits and "_"')
    if with_harness and name.lower() == "harness":
        raise OptionError('the harness has a file of the name "harness" itself: choose another --name')
    ownership.check_replaceable(folder, name, with_harness)


def write(folder: Path, name: str, contents: Contents, harness: Harness | None = None) -> list[str]:
    """Writes all the files or none, and returns their names. The folder is made if it is missing.

    The CMakeLists.txt covers every model in the folder. If the user has one of their own there, that stays as it is.
    """
    check_destination(folder, name, harness is not None)
    plans = exportable(contents)
    inputs, outputs = _public(contents.signature, plans[0])
    rank = max(1, *(len(port.shape) for port in _ports(plans[0])))
    counts = {f"{name}_INPUTS": len(inputs), f"{name}_OUTPUTS": len(outputs), f"{name}_MAX_RANK": rank}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArtifactError(f'cannot write to "{folder}": {error.strerror}') from None
    names = [f"{name}.h", f"{name}.c", f"{name}.weights"]
    names += [PROJECT] if _may_replace_project(folder / PROJECT) else []
    names += HARNESS_FILES if harness else []
    with ExitStack() as stack:
        drafts = {each: stack.enter_context(replacing(folder / each)) for each in names}
        header, source, weights, *_ = drafts.values()
        source.write(text := _source(name, contents, plans, weights).encode("ascii"))
        key = f"0x{hashlib.sha256(text).hexdigest()[:15]}"
        source.write(
            f"\n/* A harness knows by this that it is for this very code. */\n#define MODEL_KEY {key}\n".encode()
        )
        header.write(template("api.h", name).replace("@COUNTS@\n", _enumeration(counts)).encode("ascii"))
        if PROJECT in drafts:
            drafts[PROJECT].write(_project(sorted({name, *ownership.models_in(folder)})).encode())
        if harness:
            program, data = (drafts[each] for each in HARNESS_FILES)
            harness.write(program, data, name, key)
        for each in drafts.values():  # A full disk must show before the first draft takes its place.
            each.flush()
            os.fsync(each.fileno())
    return names
