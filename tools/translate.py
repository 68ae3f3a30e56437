"""`texelc-translate` crosses into and out of MLIR: from ONNX, and to OpenCL C or an artifact."""

import argparse
import sys
from collections.abc import Sequence

import numpy as np

from texelc.compiler.driver import Compiler
from texelc.compiler.emit.opencl import print_kernel
from texelc.compiler.emit.program import emit_program
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.launches import kernels_of
from texelc.compiler.ir.module import Interface, interface_of, options_of, set_interface
from texelc.compiler.ir.program import leaves_of
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.settings.targets import resolve
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.plans.catalogue import Catalogue
from texelc.runtime.common.errors import ModelError, OptionError, UnsupportedError
from texelc.runtime.common.files import replacing
from texelc.runtime.format import feeds, ranges
from texelc.runtime.format.files import artifact
from texelc.runtime.format.request import NeedsValue, Request
from texelc.runtime.format.signature import Declared, Signature
from texelc.runtime.opencl import description, devices
from texelc.runtime.sizes.formulas import dims_in
from texelc.tools import mlir_files
from texelc.tools.common import options
from texelc.tools.common.terminal import exit_status


def _request(compiler: Compiler, args: argparse.Namespace) -> Request:
    signature, declared = compiler.signature, dict(args.layouts or ())
    shapes = ranges.completed(signature, dict(args.shape))
    feeds.check_known(declared, (*signature.inputs, *signature.outputs), "port")
    if any(dims_in(shapes)):
        return Request(shapes, layouts=declared)
    catalogue = Catalogue(signature, compiler)
    layouts = {name: catalogue.resolve(name, layout, shapes, {}) for name, layout in declared.items()}
    return Request(shapes, layouts={name: layout for name, layout in layouts.items() if layout})


def _import_onnx(args: argparse.Namespace) -> None:
    given = options.compile_options(args)
    if args.device is None or args.target is not None:
        target = resolve(given.pop("target", "cpu"))
    else:
        target = description.describe(devices.select(args.device).device)
    given.pop("layouts", None)
    source = sys.stdin.buffer.read() if args.input == mlir_files.STREAM else args.input
    compiler = Compiler(source, target, **given)
    try:
        module, store = compiler.import_model(_request(compiler, args))
    except NeedsValue as need:
        raise UnsupportedError(
            f"the value of {feeds.quoted(need.names)} decides a shape or a branch: make it a constant of the model"
        ) from None
    set_interface(module, Interface(compiler.signature, dict(args.layouts or ())))
    if args.weights:
        with replacing(args.weights) as file:
            np.savez(file, allow_pickle=False, **store)
    mlir_files.write_text(args.output, mlir_files.module_text(module, args))


def _emit_opencl(args: argparse.Namespace) -> None:
    module = mlir_files.parse(mlir_files.read_text(args.input))
    if not (kernels := [each for leaf in leaves_of(module) for each in kernels_of(leaf).values()]):
        raise ModelError("the module has no kernels: run `texelc-opt --all` on it first")
    mlir_files.write_text(args.output, "\n".join(print_kernel(function).source for function in kernels))


def _emit_artifact(args: argparse.Namespace) -> None:
    if args.output == mlir_files.STREAM:
        raise OptionError("--emit-artifact writes a binary file: name it with -o")
    module = mlir_files.parse(mlir_files.read_text(args.input))
    program = emit_program(module, WeightStore.read(args.weights) if args.weights else WeightStore())
    inputs, outputs = (
        tuple(Declared(port.name, port.dtype, port.shape) for port in side)
        for side in (program.plan.inputs, program.plan.outputs)
    )
    interface = interface_of(module) or Interface(Signature(inputs, outputs))  # a module written by hand has none
    artifact.write(args.output, interface.signature, [program], options_of(module).memory_budget, interface.layouts)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="texelc-translate", description="Translate into and out of MLIR.")
    actions = parser.add_mutually_exclusive_group(required=True)
    for flag, action, help in (
        ("--import-onnx", _import_onnx, 'an ONNX model to MLIR, by default for the target "cpu"'),
        ("--emit-opencl", _emit_opencl, "the kernels of a module to OpenCL C"),
        ("--emit-artifact", _emit_artifact, "a module that has been through every pass to a .texelc file"),
    ):
        actions.add_argument(flag, dest="action", action="store_const", const=action, help=help)
    mlir_files.add_files(parser)
    parser.add_argument("--weights", metavar="FILE", help="the weight store: written on import, read for an artifact")
    options.add_compilation(parser)
    return parser


def _execute(args: argparse.Namespace) -> int:
    if args.action is not _import_onnx and (args.shape or options.compile_options(args)):
        raise OptionError("shapes and compiler options are part of the module: give them with --import-onnx")
    with mlir_context():
        try:
            args.action(args)
        except (ir.MLIRError, PassError) as error:
            for diagnostic in mlir_files.errors_of(error):
                diagnostic.report(args.input)
            return 1
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for an error. Wrong usage exits with 2."""
    parser = _parser()
    args = parser.parse_args(argv)
    return exit_status(parser.prog, lambda: _execute(args))


if __name__ == "__main__":
    sys.exit(main())
