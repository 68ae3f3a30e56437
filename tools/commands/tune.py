"""Search for the fastest kernels of a model, and keep them in tuning records."""

import argparse
import re

from texelc._compile import importing_compiler
from texelc._tune import tune
from texelc.runtime.common.progress import printable, show_progress
from texelc.runtime.format import feeds
from texelc.tools.common import arrays, options

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def _duration(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+\.?[0-9]*) ?(s|m|min|h|)", text)):
        raise argparse.ArgumentTypeError(f'"{text}" is not a time, such as 60s or 5m')
    return float(match[1]) * _SECONDS[match[2]]


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an ONNX model")
    parser.add_argument(
        "--budget", type=_duration, default=60, metavar="TIME", help="how long to search (default: 60s)"
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="time on the workers of this Dask cluster")
    arrays.add_inputs(parser, seeded=False)
    parser.epilog = (
        "The records go to --tuning FILE, by default MODEL's name with .tuning. Ctrl-C keeps what was found."
    )


def execute(args: argparse.Namespace) -> int:
    options.require_onnx(args)
    with importing_compiler():
        from texelc.compiler.importer.reading.source import Source

    given = options.compile_options(args)
    path = given.pop("tuning", None) or args.model.with_suffix(".tuning").name
    given.pop("layouts", None)  # records do not depend on them
    signature = Source(
        args.model, args.outputs, given.get("state"), pictures=given.get("pictures")
    ).signature.without_state()
    inputs = arrays.read_inputs(signature.inputs, args)
    shapes = [
        arrays.fill_open_sizes(signature, feeds.with_shapes_of(inputs, each))
        for each in options.shape_sets(args.shape) or [{}]
    ]
    common = {"device": args.device, "scheduler": args.scheduler, "progress": show_progress}
    result = tune(args.model, path, args.budget, shapes=shapes, inputs=inputs, **common, **given)
    print(
        printable(f"{path}: {result['problems']} problems, {result['trials']} trials, {result['failures']} failed;"),
        f"kernel time {result['default_us'] / 1000:.3f} ms untuned, {result['tuned_us'] / 1000:.3f} ms tuned",
    )
    return 0
