"""Run a model once, and optionally check its results."""

import argparse
from pathlib import Path

import numpy as np

from texelc.runtime.common.errors import OptionError
from texelc.tools.common import arrays, options, reference, tolerances
from texelc.tools.common.terminal import print_table

_VALUES_SHOWN = 4


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    arrays.add_inputs(parser)
    options.add_destination(parser, "save the outputs as .npz or .npy")
    parser.add_argument("--check", action="store_true", help="compare with onnxruntime, or else onnx.reference")
    parser.add_argument("--reference", type=Path, metavar="ONNX", help="check an artifact against this model")
    tolerances.add_flag(parser)


def execute(args: argparse.Namespace) -> int:
    if args.check and args.reference is None and options.is_artifact(args.model):
        raise OptionError("an artifact does not hold its ONNX model: name that with --reference")
    if args.check or args.reference:
        options.require_whole_outputs(args, "a check")
        options.require_own_inputs(args, "a check")
    options.spare_model(args, args.output)
    with options.open_model(args) as model:
        if args.reference and model.pictures:
            raise OptionError("the artifact takes frames, which its ONNX model does not, so it cannot be checked")
        inputs = arrays.inputs_for(model, args)
        outputs = model.run(inputs, model.new_state() if model.has_state else None)
        precision = model.stats()["precision"]
    if args.output is not None:
        arrays.write_outputs(args.output, outputs)
    rows = [[name, str(each.dtype), str(list(each.shape)), _preview(each)] for name, each in outputs.items()]
    print_table([["output", "type", "shape", "values"], *rows], "<<<<")
    if not args.check and args.reference is None:
        return 0
    source = args.reference or args.model
    expected = reference.evaluate(source, inputs, list(outputs))
    limits = tolerances.Tolerances(args.tolerance, precision, reference.outline(source))
    print()
    return 0 if reference.print_check(outputs, expected, limits) else 1


def _preview(array: np.ndarray) -> str:
    first = array.flat[:_VALUES_SHOWN].tolist()
    shown = " ".join(f"{value:.5g}" if isinstance(value, float) else str(value) for value in first)
    return f"{shown} ... (from {array.min():.5g} to {array.max():.5g})" if array.size > len(first) else shown
