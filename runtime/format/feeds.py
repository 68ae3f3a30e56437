"""Checks what the caller passes against what the model declares."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from texelc.runtime.common.errors import InputError
from texelc.runtime.format.layouts import Shape, is_count
from texelc.runtime.format.plan import Port
from texelc.runtime.format.signature import Carried, Declared, Signature
from texelc.runtime.sizes.dim import Dim, is_open
from texelc.runtime.sizes.formulas import parse


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def range_of(size: Any) -> range:
    """Returns the values that an open size may take."""
    return range(size.low, size.high + 1, math.gcd(*(factor for atoms, factor in size.terms if atoms)))


def show_size(size: int | str | None) -> str:
    """Writes an open size as its range, such as "1..512", or "32..640 in steps of 32"."""
    if not isinstance(size, Dim):
        return "?" if size is None else str(size)
    return f"{size.low}..{size.high}" + (f" in steps of {step}" if (step := range_of(size).step) > 1 else "")


def show_shape(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join(map(show_size, shape))}]"


def check_known(given: Any, declared: Sequence[Declared], role: str) -> None:
    """`given` must map names of `declared` to something. `role` is "input" or "output"."""
    names = [each.name for each in declared]
    if not isinstance(given, Mapping):
        raise InputError(f"expected a dict keyed by {role} name ({quoted(names)}), not {type(given).__name__}")
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"the model has no {role} {quoted(unknown)}; its {role}s are {quoted(names)}")


def check_complete(signature: Signature, given: Collection[str]) -> None:
    if missing := [each.name for each in signature.inputs if not each.optional and each.name not in given]:
        raise InputError(f"missing input {quoted(missing)}")


def check_dtype(declared: Declared | Port, dtype: np.dtype) -> None:
    if dtype != declared.dtype:
        raise InputError(
            f'"{declared.name}" must be {declared.dtype}, not {dtype}: convert it with .astype("{declared.dtype}")'
        )


def as_arrays(signature: Signature, feeds: Any, *, complete: bool = True) -> dict[str, np.ndarray]:
    """The feeds as arrays of the declared types, in the model's order."""
    check_known(feeds, signature.inputs, "input")
    if complete:
        check_complete(signature, feeds)
    return {each.name: as_array(each, feeds[each.name]) for each in signature.inputs if each.name in feeds}


def as_array(declared: Declared, value: Any) -> np.ndarray:
    """Plain Python numbers and lists take the declared type. An array must have it already."""
    if type(value) is not np.ndarray:
        if type(value).__module__.startswith("pyopencl"):
            raise InputError(f'"{declared.name}" is in device memory: use Model.bind for that')
        try:
            array = np.asarray(value)
            if isinstance(value, int | float | list | tuple) and _converts(array, np.dtype(declared.dtype)):
                array = np.array(value, declared.dtype)
        except (ValueError, TypeError, OverflowError, RuntimeError) as error:
            raise InputError(f'"{declared.name}" is not an array of {declared.dtype}: {error}') from None
        value = array
    check_dtype(declared, value.dtype)
    return np.asarray(value)


def _converts(array: np.ndarray, dtype: np.dtype) -> bool:
    return not array.size or array.dtype.kind in {"b": "b", "f": "iuf"}.get(dtype.kind, "iu")


def as_shape(name: str, shape: Any) -> Shape:
    if not isinstance(shape, tuple | list) or not all(map(is_count, shape)):
        raise InputError(f'the shape of "{name}" must be a tuple of sizes, not {shape!r}')
    return tuple(size if is_open(size) else int(size) for size in shape)


def with_shapes_of(arrays: Mapping[str, np.ndarray], shapes: Mapping[str, Any]) -> dict[str, Shape]:
    for name, array in arrays.items():
        if as_shape(name, shapes.get(name, array.shape)) != array.shape:
            raise InputError(f'"{name}" is given the shape {list(shapes[name])} and an array of {list(array.shape)}')
    return {**shapes, **{name: array.shape for name, array in arrays.items()}}


def check_shapes(signature: Signature, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Checks ranks and fixed sizes, and returns the first size that each name of a dimension has.

    Names are hints, as in onnxruntime: two axes of one name may differ.
    """
    symbols: dict[str, int] = {}
    for declared in signature.inputs:
        name, shape = declared.name, shapes.get(declared.name)
        if shape is None or declared.shape is None:
            continue
        if len(shape) != len(declared.shape):
            raise InputError(
                f'input "{name}" must have rank {len(declared.shape)}, as {show_shape(declared.shape)}, '
                f"not rank {len(shape)}, as {show_shape(shape)}"
            )
        for axis, (size, wanted) in enumerate(zip(shape, declared.shape, strict=True)):
            if isinstance(wanted, int) and size != wanted:
                raise InputError(
                    f'input "{name}" must have the shape {show_shape(declared.shape)}, '
                    f"not {show_shape(shape)}: axis {axis} differs"
                )
            if isinstance(wanted, str):
                symbols.setdefault(wanted, size)
    return symbols


def clash_of_names(signature: Signature, shapes: Mapping[str, Shape]) -> str | None:
    """Describes two axes of one name and different sizes, if there are such."""
    first: dict[object, tuple[int, str]] = {}
    for each in signature.inputs:
        for size, name in zip(shapes.get(each.name, ()), each.shape or (), strict=False):
            if isinstance(name, str) and first.setdefault(name, (size, each.name))[0] != size:
                return f'the dimension "{name}" is {first[name][0]} in "{first[name][1]}" but {size} in "{each.name}"'
    return None


def _named_size(name: str, symbols: Mapping[str, int]) -> int | None:
    """Exporters name a dimension after the others that it follows from, as in "past + new"."""
    if name not in symbols:
        with suppress(ValueError):
            return parse(name, symbols) if any(other in name for other in symbols) else None
    return symbols.get(name)


def known_shape(declared: Declared, symbols: Mapping[str, int]) -> Shape | None:
    """Returns the declared shape, if every dimension of it is known."""
    if declared.shape is None:
        return None
    sizes = [_named_size(size, symbols) if isinstance(size, str) else size for size in declared.shape]
    return None if None in sizes else tuple(size for size in sizes if size is not None)


def complete_shapes(signature: Signature, given: Any, also: Collection[str] = ()) -> dict[str, Shape]:
    """Adds the shapes that follow from the model, for required inputs and the optional ones in `also`."""
    check_known(given, signature.inputs, "input")
    shapes = {name: as_shape(name, shape) for name, shape in given.items()}
    symbols = check_shapes(signature, shapes)
    complete = {}
    for declared in signature.inputs:
        if declared.optional and declared.name not in shapes and declared.name not in also:
            continue
        shape = shapes.get(declared.name, known_shape(declared, symbols))
        if shape is None:
            form = "of any rank" if declared.shape is None else show_shape(declared.shape)
            raise InputError(f'input "{declared.name}" is {form}: give its shape')
        complete[declared.name] = shape
    return complete


def first_shape(
    signature: Signature, carried: Carried, given: Mapping[str, Shape], planned: Sequence[Mapping[str, Shape]] = ()
) -> Shape:
    """Returns the shape with which an input of the state starts, beside other inputs of the `given` shapes.

    An open size is that of another input with its name, or else the one that it has in the `planned` shapes. A size
    without a name is taken for the batch, if that of the first input is open.
    """
    inputs, symbols = {each.name: each for each in signature.inputs}, check_shapes(signature, given)
    first = next((each for each in signature.inputs if each.name in given and each.shape), None)
    batch = given[first.name][0] if first and first.shape and not isinstance(first.shape[0], int) else None
    declared, shape = inputs[carried.input].shape or (), []
    for axis, size in enumerate(declared):
        sizes = [0 if axis == carried.axis else None, _named_size(size, symbols) if isinstance(size, str) else size]
        sizes += [each[carried.input][axis] for each in planned if not is_open(each[carried.input][axis])]
        sizes += [batch if size is None or "batch" in str(size).lower() else None]
        if (found := next((each for each in sizes if each is not None), None)) is None:
            raise InputError(f'the state "{carried.input}" is {show_shape(declared)}: give its shape in shapes=')
        shape.append(found)
    return tuple(shape)
