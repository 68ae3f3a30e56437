"""Inputs and outputs on the command line: `.npy` and `.npz` files, or seeded data."""

import argparse
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import texelc
from texelc.runtime.common.errors import InputError, OptionError
from texelc.runtime.common.files import replacing
from texelc.runtime.format import feeds
from texelc.runtime.format.layouts import MAX_ELEMENTS, Shape
from texelc.runtime.format.plan import Declared, Signature
from texelc.tools.common import options
from texelc.tools.common.terminal import note


def add_inputs(parser: argparse.ArgumentParser, *, seeded: bool = True) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy file for one input, or a .npz file of several; may be repeated",
    )
    if seeded:
        parser.add_argument("--seed", type=options.count, default=0, help="for the inputs without a file (default: 0)")


def inputs_for(model: texelc.Model, args: argparse.Namespace) -> dict[str, np.ndarray]:
    """The inputs in files, and seeded ones for the rest."""
    signature = Signature(model.inputs, model.outputs)
    arrays = read_inputs(model.inputs, args.input)
    feeds.check_known(arrays, model.inputs, "input")
    shapes, *others = options.shape_sets(args.shape) or [{}]
    if others:
        raise OptionError("--shape names an input twice, and a run has one shape for each")
    shapes = feeds.with_shapes_of(arrays, shapes)
    if not shapes and options.is_artifact(args.model):
        shapes = model.stats()["inputs"]
    shapes = feeds.complete_shapes(signature, fill_open_sizes(signature, shapes))
    random = np.random.default_rng(args.seed)
    return {
        each.name: arrays[each.name] if each.name in arrays else _seeded(random, each, shapes[each.name])
        for each in model.inputs
        if each.name in shapes
    }


def fill_open_sizes(signature: Signature, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Adds the shapes of the other inputs, with 1 for each size that is still open."""
    feeds.check_known(shapes, signature.inputs, "input")
    symbols, filled = feeds.check_shapes(signature, shapes), dict(shapes)
    for each in signature.inputs:
        if each.name in shapes or each.optional or each.shape is None:
            continue
        filled[each.name] = tuple(size if isinstance(size, int) else symbols.get(size or "", 1) for size in each.shape)
        if feeds.known_shape(each, symbols) is None:
            declared, chosen = feeds.show_shape(each.shape), list(filled[each.name])
            note(f'"{each.name}" is {declared}: using {chosen}, which --shape changes')
    return filled


def _seeded(random: np.random.Generator, declared: Declared, shape: Shape) -> np.ndarray:
    """Wide integers are 0 or 1, which is valid as an index, a token and a mask."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f'"{declared.name}" of shape {list(shape)} is past the limit of {MAX_ELEMENTS} elements')
    dtype = np.dtype(declared.dtype)
    try:
        if dtype.kind == "f":
            return np.asarray(random.standard_normal(shape, np.float32), dtype)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype in ("int8", "uint8") else (0, 1)
        return np.asarray(random.integers(low, high, shape, endpoint=True), dtype)
    except (ValueError, MemoryError):
        raise InputError(f'"{declared.name}" of shape {list(shape)} does not fit in memory') from None


def read_inputs(declared: Sequence[Declared], specs: Sequence[str]) -> dict[str, np.ndarray]:
    """A `.npy` file without a name goes to the first input that has no file yet."""
    arrays: dict[str, np.ndarray] = {}
    unnamed = []
    for spec in specs:
        name, path = _split(spec, [each.name for each in declared])
        content = _read(path)
        if isinstance(content, dict):
            if name is not None:
                raise InputError(f'"{path}" names its own arrays: pass it without "{name}="')
            arrays |= content
        elif name is None:
            unnamed.append(content)
        else:
            arrays[name] = content
    free = [each.name for each in declared if each.name not in arrays and not each.optional]
    if len(unnamed) > len(free):
        raise InputError(f"there are more files than inputs ({feeds.quoted(each.name for each in declared)})")
    return arrays | dict(zip(free, unnamed, strict=False))


def _split(spec: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Both a name and a path may hold "="."""
    for name in sorted(names, key=len, reverse=True):
        if spec.startswith(f"{name}="):
            return name, spec[len(name) + 1 :]
    name, equals, path = spec.partition("=")
    return (name, path) if equals and not Path(spec).exists() else (None, spec)


def _read(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else {k: np.asarray(v) for k, v in content.items()}
    except OSError as error:
        raise InputError(f'cannot read "{path}": {error.strerror or error}') from None
    except (ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise InputError(f'cannot read "{path}": it is not a valid .npy or .npz file of numbers') from None


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """Writes a `.npy` file for a single output, and else a `.npz` file."""
    if path.suffix == ".npy" and len(outputs) != 1:
        raise OptionError(f"the model has {len(outputs)} outputs, and a .npy file holds one: write a .npz file")
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(outputs.values())))
            return
        # `np.savez` takes names as keywords, so it cannot store one called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
