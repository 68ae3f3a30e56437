"""The flags that choose a model and say how to compile it."""

import argparse
import os
import re
import runpy
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import texelc
from texelc.runtime.common.byte_counts import format_size, parse_size
from texelc.runtime.common.errors import Error, OptionError
from texelc.runtime.common.files import has_suffix
from texelc.runtime.common.progress import show_progress
from texelc.runtime.custom import CustomOp
from texelc.runtime.format.layouts import Layout, Shape
from texelc.runtime.format.pictures import settled
from texelc.tools.common import pictures

_COMPILE_OPTIONS = (
    "target",
    "precision",
    "memory",
    "optimize",
    "memory_budget",
    "weight_budget",
    "custom_ops",
    "tuning",
    "keep_fp32",
    "outputs",
    "layouts",
    "quantize",
    "state",
    "last_position",
    "pictures",
)
"""Each is the destination of a flag and a keyword of `texelc.compile`."""


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="an index from `texelc devices`, or part of a name (default: the best)")


def add_model(parser: argparse.ArgumentParser, help: str = "an ONNX model or a .texelc artifact") -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help=help)
    add_compilation(parser)


def add_compilation(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=named_shape,
        metavar="NAME=1x3x224x224",
        help="the shape of an open input, whose sizes may be ranges such as 1..512 or 32..640:32; may be repeated",
    )
    group = parser.add_argument_group("compiler options")
    group.add_argument("--target", help="a built-in profile, or a file from `texelc devices --json`")
    group.add_argument(
        "--precision", type=str.lower, choices=("fp32", "fp16"), help="how tensors are stored (default: fp32)"
    )
    group.add_argument("--quantize", choices=("int8", "int4"), help="store float weights in so many bits")
    group.add_argument("--memory", choices=("auto", "buffer", "texture"), help="where tensors live (default: auto)")
    group.add_argument("--optimize", choices=("performance", "size"), help="the goal (default: performance)")
    group.add_argument("--memory-budget", type=_size, metavar="SIZE", help="for activations, such as 64MiB")
    group.add_argument("--weight-budget", type=_size, metavar="SIZE", help="for weights on the device")
    group.add_argument(
        "--custom-ops", action="append", type=Path, metavar="FILE", help="a Python file that defines custom ops"
    )
    group.add_argument("--tuning", type=Path, metavar="FILE", help="tuning records")
    group.add_argument(
        "--keep-fp32", action="append", metavar="NODE", help="a node that fp16 and --quantize leave alone"
    )
    group.add_argument(
        "--output", action="append", dest="outputs", metavar="NAME", help="cut the graph at a tensor; may be repeated"
    )
    group.add_argument(
        "--state", action="append", metavar="auto|INPUT=OUTPUT", help="keep inputs on the device; may be repeated"
    )
    group.add_argument(
        "--last-position", action="append", metavar="NAME", help="an output of which only the last position is wanted"
    )
    group.add_argument(
        "--layout",
        action="append",
        type=_layout,
        dest="layouts",
        metavar="NAME=LAYOUT",
        help="how an input or output will be bound: texture[:TYPE], or NCHW or NHWC[:TOP,RIGHT,BOTTOM,LEFT]",
    )
    pictures.add_flags(group)


def add_destination(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("-o", dest="output", type=Path, metavar="FILE", help=help)


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number')
    return int(text)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def named_shape(text: str) -> tuple[str, tuple[int | range, ...]]:
    name, _, sizes = text.rpartition("=")
    size = r"([0-9]{1,18})(?: ?\.\. ?([0-9]{1,18})(?::([1-9][0-9]{0,17}))?)?"
    if not name or not re.fullmatch(rf"({size}( ?[xX×,] ?{size})*)?", sizes.strip("[]() ")):
        raise argparse.ArgumentTypeError(
            f'"{text}" is not a name and a shape, such as input=1x3x224x224 or input_ids=1..8x1..512'
        )
    return name, tuple(
        range(int(least), int(most) + 1, int(step or 1)) if most else int(least)
        for least, most, step in re.findall(size, sizes)
    )


def _layout(text: str) -> tuple[str, Layout]:
    name, _, form = text.rpartition("=")
    if name and (match := re.fullmatch(r"texture(?::(float32|float16|uint8))?", form)):
        return name, texelc.Texture(match[1] or "float32")
    if name and (match := re.fullmatch(r"(NCHW|NHWC)(?::(\d+),(\d+),(\d+),(\d+))?", form.upper())):
        top, right, bottom, left = map(int, match.groups("0")[1:])
        return name, texelc.Padded(top, right, bottom, left, "NHWC" if match[1] == "NHWC" else "NCHW")
    raise argparse.ArgumentTypeError(f'"{text}" is not a name and a layout, such as input=NHWC:1,0,1,0')


def shape_sets(pairs: Sequence[tuple[str, Shape]]) -> list[dict[str, Shape]]:
    """Groups the `--shape` flags. A name that comes again starts another set of shapes."""
    sets: list[dict[str, Shape]] = []
    for name, shape in pairs:
        if not sets or name in sets[-1]:
            sets.append({})
        sets[-1][name] = shape
    return sets


def is_artifact(path: Path) -> bool:
    if has_suffix(path, ".texelc"):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"PK\x03\x04"
    except OSError:
        return False


def require_onnx(args: argparse.Namespace) -> None:
    if is_artifact(args.model):
        raise OptionError(f'"{args.model}" is compiled already: pass the ONNX model')


def spare_model(args: argparse.Namespace, output: Path | None) -> None:
    if output is not None and os.path.realpath(output) == os.path.realpath(args.model):
        raise OptionError(f'the output would replace the model "{args.model}": choose another file')


def output_path(args: argparse.Namespace, suffix: str) -> Path:
    """Returns the file of `-o`, or else the model's name with `suffix`, in the current folder."""
    output = args.output or Path(args.model.stem + suffix)
    spare_model(args, output)
    return output


def _custom_ops_in(path: Path) -> list[CustomOp]:
    """Runs a Python file, and takes the ops that its variables hold, alone or in lists."""
    try:
        variables = runpy.run_path(str(path), run_name="custom_ops")
    except Exception as error:  # It is the user's code.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {lines[-1]}" if lines else ""
        raise OptionError(f'cannot run "{path}"{where}: {type(error).__name__}: {error}') from None
    held = (each for value in variables.values() for each in (value if isinstance(value, list | tuple) else [value]))
    ops = {id(each): each for each in held if isinstance(each, CustomOp)}
    if not ops:
        raise OptionError(f'"{path}" defines no custom op: assign a PointwiseOp, KernelOp or PythonOp to a variable')
    return list(ops.values())


def _state(flags: Sequence[str]) -> str | dict[str, str]:
    if list(flags) == ["auto"]:
        return "auto"
    if lone := [text for text in flags if "=" not in text]:
        raise OptionError(f'--state takes "auto" alone, or pairs such as h=hn, not "{lone[0]}"')
    return dict(text.split("=", 1) for text in flags)


def require_whole_outputs(args: argparse.Namespace, purpose: str) -> None:
    if args.state or args.last_position:
        raise OptionError(f"{purpose} needs all inputs and outputs: leave out --state and --last-position")


def require_own_inputs(args: argparse.Namespace, purpose: str) -> None:
    if args.pictures:
        raise OptionError(f"{purpose} feeds the same arrays to a reference, which takes no frames: leave out --picture")


def compile_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords for `texelc.compile` that the flags set."""
    given = {name: getattr(args, name) for name in _COMPILE_OPTIONS if getattr(args, name) is not None}
    if args.custom_ops:
        given["custom_ops"] = [op for path in args.custom_ops for op in _custom_ops_in(path)]
    if args.state:
        given["state"] = _state(args.state)
    if args.pictures:  # From here on, --shape describes the frames.
        normalised = {name: replace(each, mean=args.mean or (0,), std=args.std or (1,)) for name, each in args.pictures}
        given["pictures"], sets = settled(normalised, shape_sets(args.shape) or [{}])
        args.pictures = list(given["pictures"].items())
        args.shape = [pair for each in sets for pair in each.items()]
    return given | ({"layouts": dict(args.layouts)} if args.layouts else {})


def refuse_compile_options(args: argparse.Namespace, shapes: bool = False) -> None:
    """Raises if a flag is given that an artifact cannot follow."""
    given = [name for name in _COMPILE_OPTIONS if getattr(args, name) is not None] + ["shape"] * bool(
        shapes and args.shape
    )
    if given:
        flag = given[0][:-1] if given[0] in ("layouts", "outputs", "pictures") else given[0].replace("_", "-")
        raise OptionError(f'"{args.model}" is compiled already, so --{flag} cannot apply: pass the ONNX model')


def open_model(args: argparse.Namespace) -> texelc.Model:
    """Loads an artifact, or opens an ONNX model, which compiles when it is first used."""
    if not is_artifact(args.model):
        return texelc.compile(args.model, args.device, shapes=[], progress=show_progress, **compile_options(args))
    refuse_compile_options(args)
    return texelc.load(args.model, args.device, progress=show_progress)


def summary(model: texelc.Model) -> str:
    stats = model.stats()
    return (
        f"{stats['launches']} launches, {format_size(stats['activation_bytes'])} of activations, "
        f"{format_size(stats['weight_bytes'])} of weights"
    )
