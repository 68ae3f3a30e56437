"""Write one HTML page on a model's regions, kernels and memory plan."""

import argparse

from texelc._compile import importing_compiler
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import OptionError
from texelc.runtime.common.files import read_bytes, replacing
from texelc.runtime.common.progress import printable
from texelc.runtime.opencl import devices
from texelc.tools.common import arrays, options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, "an ONNX model")
    options.add_destination(parser, "the page (default: MODEL's name with .html)")
    arrays.add_inputs(parser)
    parser.add_argument(
        "--runs",
        type=options.count,
        metavar="N",
        help="timed runs (default: 10, or 0 with --target and no --device, which then needs no driver)",
    )


def execute(args: argparse.Namespace) -> int:
    options.require_onnx(args)
    options.require_whole_outputs(args, "a report")
    output = options.output_path(args, ".html")
    if args.output is None and output.is_file() and b": texelc report</title>" not in read_bytes(output, 1 << 30):
        raise OptionError(f'"{output}" exists, and is not an earlier report: name the page with -o')
    with importing_compiler():
        from texelc.tools.diagnosis.dissection import Specimen
        from texelc.tools.diagnosis.page import page

    given = options.compile_options(args)
    is_elsewhere = args.target is not None and args.device is None
    runs = (0 if is_elsewhere else 10) if args.runs is None else args.runs
    specimen = Specimen.of(args.model, args, given, may_run=runs > 0)
    timings = specimen.profile(runs) if runs else []
    device = devices.label(devices.select(args.device).device) if runs else ""
    settings = {name: value for name, value in given.items() if name not in ("custom_ops", "target")}
    settings |= {name: format_size(value) for name, value in settings.items() if name.endswith("_budget")}
    with replacing(output) as file:
        file.write(page(args.model.name, settings, specimen.explanation, specimen.sizes, timings, device).encode())
    print(printable(str(output)))
    return 0
