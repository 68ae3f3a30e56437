"""Write a model as C source and a weights file, for programs that have no Python."""

import argparse
import copy
from pathlib import Path

import numpy as np

import texelc
from texelc._compile import chosen_target, importing_compiler
from texelc.runtime.common.errors import OptionError
from texelc.runtime.common.progress import printable, show_progress
from texelc.runtime.format.files import artifact
from texelc.runtime.format.target import Target
from texelc.runtime.model import contents_of
from texelc.tools.commands.compile import specialise
from texelc.tools.common import arrays, options, reference, tolerances
from texelc.tools.common.terminal import note
from texelc.tools.export import folder
from texelc.tools.export.harness.bundle import Bundle
from texelc.tools.export.harness.expectations import expected_run
from texelc.tools.export.harness.program import Harness, Tuning

_CANDIDATES = 8


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an ONNX model or a .texelc artifact")
    options.add_destination(parser, "the folder (default: the name)")
    parser.add_argument("--name", help="it starts the names of the files and functions (default: that of MODEL)")
    arrays.add_inputs(parser)
    group = parser.add_argument_group("harness")
    group.add_argument("--harness", action="store_true", help="add a program that checks, times and tunes on a board")
    group.add_argument(
        "--candidates",
        type=options.count,
        metavar="N",
        help=f"it tries so many for each kernel (default: {_CANDIDATES})",
    )
    tolerances.add_flag(group)
    parser.epilog = "With --target, or from an artifact, it needs no OpenCL driver. --harness needs one, of any kind."


def _example_inputs(model: texelc.Model, args: argparse.Namespace) -> dict[str, np.ndarray]:
    """Returns the files of --input, and seeded data at the first shapes, in the middle of any ranges."""
    own, (shapes, *_) = copy.copy(args), options.shape_sets(args.shape) or [{}]
    given = arrays.read_inputs(model.inputs, args) if args.input and not options.is_artifact(args.model) else {}
    names = {each.name for each in model.inputs} - given.keys()
    own.shape = [(name, arrays.middle(name, shape)) for name, shape in shapes.items() if name in names]
    return arrays.inputs_for(model, own)


def _harness(model: texelc.Model, contents: artifact.Contents, args: argparse.Namespace) -> Harness:
    bundle, plan, is_saved = Bundle(), folder.exportable(contents)[0], options.is_artifact(args.model)
    limits = tolerances.Tolerances(args.tolerance, plan.precision, None if is_saved else reference.outline(args.model))
    run = expected_run(bundle, contents, _example_inputs(model, args), args.device, limits)
    if is_saved:  # It holds no target, but the probes need only one of about the same kind.
        from texelc.compiler.settings.targets import BUILT_IN  # Running an artifact must load none of the compiler.

        note("an artifact cannot be tuned, so its harness only checks and times")
        target = BUILT_IN.get(plan.target) or Target(plan.target, "mobile", compute_units=2)
        return Harness(bundle, target, run, Tuning([0]))
    given = options.compile_options(args)
    target, count = chosen_target(given.pop("target", None), args.device), args.candidates
    if count == 0:
        return Harness(bundle, target, run, Tuning([0]))
    with importing_compiler():
        from texelc.tools.export.harness.candidates import tuning

    given.pop("layouts", None)  # Records do not depend on them.
    shapes, values = options.shape_sets(args.shape) or [{}], arrays.read_inputs(model.inputs, args)
    tasks = tuning(bundle, args.model, target, given, shapes, values, count or _CANDIDATES, show_progress)
    return Harness(bundle, target, run, tasks)


def execute(args: argparse.Namespace) -> int:
    name = folder.identifier(args.model.stem) if args.name is None else args.name
    output, is_saved = args.output or Path(name), options.is_artifact(args.model)
    if not args.harness and (args.candidates, args.tolerance) != (None, None):
        raise OptionError("--candidates and --tolerance apply only with --harness")
    folder.check_destination(output, name, args.harness)
    if is_saved and not args.harness:
        options.refuse_compile_options(args, shapes=True)
        written = folder.write(output, name, artifact.read(args.model))
    else:
        with options.open_model(args) as model:
            if not is_saved:
                specialise(model, args)
            contents = contents_of(model)
            written = folder.write(output, name, contents, _harness(model, contents, args) if args.harness else None)
    print(printable(f"{output}: {', '.join(written[:-1])} and {written[-1]}"))
    if folder.PROJECT not in written:
        remedy = f"have it build {name}.c and link ${{CMAKE_DL_LIBS}}"
        note(f"{output / folder.PROJECT} is your own, and is unchanged: {remedy}")
    return 0
