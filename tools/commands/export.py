"""Write a model as C source and a weights file, for programs that have no Python."""

import argparse
from pathlib import Path

from texelc.runtime.format import artifact
from texelc.runtime.model import contents_of
from texelc.tools.commands.compile import specialise
from texelc.tools.common import arrays, options
from texelc.tools.common.terminal import note, printable
from texelc.tools.export import folder


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an ONNX model or a .texelc artifact")
    options.add_destination(parser, "the folder (default: the name)")
    parser.add_argument("--name", help="it starts the names of the files and functions (default: that of MODEL)")
    arrays.add_inputs(parser, seeded=False)
    parser.epilog = "With --target, or from an artifact, it needs no OpenCL driver."


def execute(args: argparse.Namespace) -> int:
    name = folder.identifier(args.model.stem) if args.name is None else args.name
    output = args.output or Path(name)
    folder.check_destination(output, name)
    if options.is_artifact(args.model):
        options.refuse_compile_options(args, shapes=True)
        written = folder.write(output, name, artifact.read(args.model))
    else:
        with options.open_model(args) as model:
            specialise(model, args)
            written = folder.write(output, name, contents_of(model))
    print(printable(f"{output}: {', '.join(written[:-1])} and {written[-1]}"))
    if folder.PROJECT not in written:
        remedy = f"have it build {name}.c and link ${{CMAKE_DL_LIBS}}"
        note(f"{output / folder.PROJECT} is your own, and is unchanged: {remedy}")
    return 0
