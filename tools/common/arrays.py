"""Reads inputs from `.npy`, `.npz`, PNG and JPEG files, makes up the others, and writes outputs."""

import argparse
import math
import re
import shlex
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import texelc
from texelc.runtime.common.errors import InputError, ModelError, OptionError
from texelc.runtime.common.files import has_suffix, replacing
from texelc.runtime.format import feeds, ranges
from texelc.runtime.format.layouts import MAX_ELEMENTS, Shape
from texelc.runtime.format.signature import Declared, Signature
from texelc.runtime.sizes.dim import is_open
from texelc.tools.common import decoding, options, pictures
from texelc.tools.common.terminal import note

_EXAMPLE_SIZE = 640


def add_inputs(parser: argparse.ArgumentParser, *, seeded: bool = True) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy, PNG or JPEG file for one input, or a .npz file of several; may be repeated",
    )
    if seeded:
        parser.add_argument("--seed", type=options.count, default=0, help="for the inputs without a file (default: 0)")


def inputs_for(model: texelc.Model, args: argparse.Namespace) -> dict[str, np.ndarray]:
    """Returns the inputs that have files, and seeded data for the rest."""
    signature = Signature(model.inputs, model.outputs)
    is_saved = options.is_artifact(args.model)
    compiled_for = model.stats()["inputs"] if is_saved and not model.has_state else {}
    arrays = read_inputs(model.inputs, args, compiled_for)
    feeds.check_known(arrays, model.inputs, "input")
    shapes, *others = options.shape_sets(args.shape) or [{}]
    if others:
        raise OptionError("--shape names an input twice, and a run has one shape for each")
    if has_ranges := any(isinstance(size, range) for shape in shapes.values() for size in shape):
        if not is_saved:
            model.specialise({}, shapes=fill_open_sizes(signature, shapes))
        shapes = {name: middle(name, shape) for name, shape in shapes.items() if name not in arrays}
    shapes = feeds.with_shapes_of(arrays, shapes)
    shapes = shapes or compiled_for
    decodes = model.has_state and any(each.name == decoding.TOKENS for each in model.inputs)
    if decodes and decoding.TOKENS in shapes:
        shapes = {
            each.name: shapes[decoding.TOKENS] for each in model.inputs if each.name in decoding.FOLLOWERS
        } | shapes
    filled = fill_open_sizes(signature, shapes)
    guessed = [each for each in model.inputs if each.name in filled and each.name not in shapes]
    shapes = feeds.complete_shapes(signature, filled)
    random = np.random.default_rng(args.seed)
    missing = (each for each in model.inputs if each.name in shapes and each.name not in arrays)
    inputs = {each.name: _seeded(random, each, shapes[each.name]) for each in missing} | arrays
    if decodes and inputs[decoding.TOKENS].ndim == 2:
        inputs = decoding.after(0, inputs, inputs[decoding.TOKENS].shape[1]) | arrays
    if guessed and not (is_saved or has_ranges or model.has_state):
        _try_guesses(model, inputs, guessed)
    return {each.name: inputs[each.name] for each in model.inputs if each.name in inputs}


def _try_guesses(model: texelc.Model, inputs: Mapping[str, np.ndarray], guessed: Sequence[Declared]) -> None:
    """Compiles for sizes that nobody asked for. If the model is invalid at those, as detectors are, asks for others."""
    try:
        model.specialise(inputs)
    except ModelError as error:
        described = " and ".join(f'"{each.name}" is {feeds.show_shape(each.shape or ())}' for each in guessed)
        flags = " ".join(f"--shape {shlex.quote(f'{each.name}={_example_shape(each)}')}" for each in guessed)
        raise InputError(
            f"give a shape, as in {flags}, or a file with --input: {described}, and the model cannot run with 1 "
            f"for each open size ({error})"
        ) from None


def _example_shape(declared: Declared) -> str:
    """Returns a shape to suggest: a batch of one, three channels in a picture, and a size that halves many times."""
    sizes = list(declared.shape or ())
    usual = [1, 3 if len(sizes) == 4 and not isinstance(sizes[3], int) else _EXAMPLE_SIZE]
    usual += [_EXAMPLE_SIZE] * len(sizes)
    return "x".join(str(size if isinstance(size, int) else each) for size, each in zip(sizes, usual, strict=False))


def middle(name: str, shape: Sequence[int | range]) -> Shape:
    """Returns a shape near the geometric middle of some ranges."""
    chosen = tuple(size[math.isqrt(len(size)) - 1] if isinstance(size, range) and size else size for size in shape)
    if chosen != tuple(shape):
        note(f'running "{name}" at {list(chosen)}, which --input changes')
    return feeds.as_shape(name, chosen)


def fill_open_sizes(signature: Signature, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the shapes of the other inputs, with 1 for each size that is still open. A size may be a range."""
    feeds.check_known(shapes, signature.inputs, "input")
    symbols, filled = feeds.check_shapes(signature, ranges.with_symbols(signature, shapes)), dict(shapes)
    for each in signature.inputs:
        if each.name in shapes or each.optional or each.shape is None:
            continue
        if feeds.known_shape(each, symbols) is None:
            sizes = [size if isinstance(size, int) else symbols.get(size or "", 1) for size in each.shape]
            filled[each.name] = tuple(feeds.range_of(size) if is_open(size) else size for size in sizes)
            declared, chosen = feeds.show_shape(each.shape), feeds.show_shape(sizes)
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


def read_inputs(
    declared: Sequence[Declared], args: argparse.Namespace, compiled_for: Mapping[str, Shape] | None = None
) -> dict[str, np.ndarray]:
    """Reads the files of `--input`. An array or a picture without a name goes to the first input that has none yet.

    A picture is stretched to the shape in `--shape`, or else in `compiled_for`, or else to the declared one.
    """
    ports = {each.name: each for each in declared}
    required = [each.name for each in declared if not each.optional]
    named: dict[str, np.ndarray | pictures.PictureFile] = {}
    unnamed: list[np.ndarray | pictures.PictureFile] = []
    for spec in args.input:
        name, path = _split(spec, list(ports))
        content = _read(path)
        if name is not None:
            named[name] = _member(content, name, path) if isinstance(content, dict) else content
        elif not isinstance(content, dict):
            unnamed.append(content)
        else:
            for key, array in content.items():
                # `np.savez` makes up such names. With one array and one input, no name can be a mistake.
                if key not in ports and (re.fullmatch("arr_[0-9]+", key) or len(content) == len(required) == 1):
                    unnamed.append(array)
                else:
                    named[key] = array
    free = [name for name in required if name not in named]
    if len(unnamed) > len(free):
        raise InputError(f"there are more files than inputs ({feeds.quoted(ports)}), counting each array of a .npz")
    named |= dict(zip(free, unnamed, strict=False))
    feeds.check_known(named, declared, "input")
    if (
        (args.mean or args.std)
        and not args.pictures
        and not any(isinstance(each, pictures.PictureFile) for each in named.values())
    ):
        raise OptionError("--mean and --std apply to pictures, and no --input is one, nor is there a --picture")
    ports |= {name: replace(ports[name], shape=shape) for name, shape in (compiled_for or {}).items()}
    return {
        name: each.to_array(ports[name], args) if isinstance(each, pictures.PictureFile) else each
        for name, each in named.items()
    }


def _member(arrays: Mapping[str, np.ndarray], name: str, path: str) -> np.ndarray:
    """Returns the array of a `.npz` file that is meant for an input: the one of that name, or else the only one."""
    if name not in arrays and len(arrays) != 1:
        raise InputError(f'"{path}" has no array "{name}", only {feeds.quoted(arrays)}: pass it without "{name}="')
    return arrays.get(name, next(iter(arrays.values())))


def _split(spec: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Splits NAME=FILE. Both a name and a path may hold "="."""
    for name in sorted(names, key=len, reverse=True):
        if spec.startswith(f"{name}="):
            return name, spec[len(name) + 1 :]
    name, equals, path = spec.partition("=")
    return (name, path) if equals and not Path(spec).exists() else (None, spec)


def _read(path: str) -> np.ndarray | dict[str, np.ndarray] | pictures.PictureFile:
    """Reads a file in the format that its content shows, whatever it is called."""
    try:
        with open(path, "rb") as file:
            if file.peek(4).startswith(pictures.SIGNATURES):
                return pictures.PictureFile(path)
            content = np.load(file, allow_pickle=False)
            return _native(content) if isinstance(content, np.ndarray) else {k: _native(v) for k, v in content.items()}
    except OSError as error:
        raise InputError(f'cannot read "{path}": {error.strerror or error}') from None
    except (ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f'cannot read "{path}": it is not a valid .npy or .npz file of numbers, nor a PNG or JPEG'
        ) from None


def _native(content: np.ndarray | bytes) -> np.ndarray:
    """Returns an array in this machine's byte order."""
    array = np.asarray(content)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """Writes a `.npy` file for a single output, and else a `.npz` file."""
    if has_suffix(path, ".npy") and len(outputs) != 1:
        raise OptionError(f"the model has {len(outputs)} outputs, and a .npy file holds one: write a .npz file")
    with replacing(path) as file:
        if has_suffix(path, ".npy"):
            np.save(file, next(iter(outputs.values())))
            return
        # `np.savez` takes names as keywords, so it cannot store one called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
