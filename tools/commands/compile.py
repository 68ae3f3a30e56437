"""Compile an ONNX model to a .texelc artifact."""

import argparse

import texelc
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import InputError
from texelc.runtime.common.progress import printable
from texelc.tools.common import arrays, options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an ONNX model")
    options.add_destination(parser, "the artifact (default: MODEL's name with .texelc)")
    arrays.add_inputs(parser, seeded=False)
    parser.epilog = (
        "A name that comes again in --shape starts another plan in the same artifact. "
        "Use --input where the value of an input decides a shape or a branch."
    )


def execute(args: argparse.Namespace) -> int:
    options.require_onnx(args)
    output = options.output_path(args, ".texelc")
    with options.open_model(args) as model:
        specialise(model, args)
        model.save(output)
        size, target = format_size(output.stat().st_size), model.stats()["target"]
        print(printable(f"{output}: {size} for {target}; {options.summary(model)}"))
    return 0


def specialise(model: texelc.Model, args: argparse.Namespace) -> None:
    """Compiles a plan for each set of shapes that the flags give."""
    values = arrays.read_inputs(model.inputs, args)
    for shapes in options.shape_sets(args.shape) or [{}]:
        try:
            model.specialise(values, shapes=shapes)
        except InputError as error:
            raise InputError(f"{error} (see --shape and --input)") from None
