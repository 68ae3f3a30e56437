"""Operators that the user writes, for `custom_ops=`. These only describe; the compiler reads them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

from texelc.runtime.common.errors import OptionError
from texelc.runtime.format.layouts import Shape

LayoutName = Literal["dense", "channels-last", "strided", "texture"]

_KINDS = (float, int, str, list)


@dataclass(frozen=True)
class CustomNode:
    """An ONNX node, as the functions of its custom op see it."""

    inputs: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    """Of the inputs."""
    attributes: Mapping[str, Any]
    outputs: tuple[Shape, ...] = ()
    """Empty for the shape function, which decides them."""


ShapeFunction = Callable[[CustomNode], Sequence[int] | Sequence[Sequence[int]]]
Sizes = int | Sequence[int] | Callable[[CustomNode], int | Sequence[int]]


@dataclass(frozen=True)
class Operand:
    """An input or output of a `KernelOp`."""

    name: str
    """In capitals, it starts the names of the operand's macros."""
    dtype: str | None = "float32"
    """None stands for any type in an input, and for the first input's type in an output."""
    layouts: LayoutName | Sequence[LayoutName] = "dense"
    """All that the kernel can handle."""


@dataclass(frozen=True)
class PointwiseOp:
    """An OpenCL C expression of one element of each input. It fuses into its neighbours as an activation does."""

    op_type: str
    expression: str
    """Or statements that end in a `return`."""
    _: KW_ONLY
    domain: str = ""
    inputs: Sequence[str] = ("x",)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Each that the node may have, with its default, or with its type if the node must have it."""
    vectorised: bool = True
    """Whether the inputs are vectors of floats, of the type `T`. Otherwise they are floats, which is slower."""

    def __post_init__(self) -> None:
        _check_identity(self)
        _require(self, isinstance(self.expression, str) and self.expression.strip(), "needs an expression")
        _require(self, _is_list(self.inputs) and self.inputs, "needs a list of names as its inputs")
        _check_attributes(self)
        _check_names(self, [*self.inputs, *self.attributes])


@dataclass(frozen=True)
class KernelOp:
    """A whole OpenCL kernel. Its arguments are the inputs, the outputs and the scratch buffers, in that order."""

    op_type: str
    source: str | os.PathLike[str]
    """The text, or a `Path` to it."""
    _: KW_ONLY
    domain: str = ""
    inputs: Sequence[str | Operand] = ("x",)
    outputs: Sequence[str | Operand] = ("y",)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Each that the node may have, with its default, or with its type if the node must have it."""
    shape: ShapeFunction | None = None
    """Gives the shape of the output, or a list of shapes. By default all are the first input's."""
    global_size: Sizes | None = None
    """By default, one work-item for each element of the first output."""
    local_size: Sizes | None = None
    """By default the driver chooses."""
    scratch: Sizes = ()
    """The bytes of each scratch buffer."""
    defines: Callable[[CustomNode], Mapping[str, float | Sequence[float]]] | None = None
    """Gives more numbers to define as macros."""
    kernel: str | None = None
    """The kernel's name, if the source has several."""

    def __post_init__(self) -> None:
        _check_identity(self)
        _require(self, isinstance(self.source, str | os.PathLike), "needs the text of its source, or a Path")
        lists = _is_list(self.inputs) and _is_list(self.outputs)
        _require(self, lists and self.outputs, "needs lists of inputs and outputs, and at least one output")
        _check_attributes(self)
        _check_functions(self, "shape", "defines")
        operands = [as_operand(each) for each in (*self.inputs, *self.outputs)]
        _check_names(self, [*(each.name for each in operands), *self.attributes])
        _check_names(self, [] if self.kernel is None else [self.kernel])
        known = get_args(LayoutName)
        for each in operands:
            valid = _is_list(each.layouts) and each.layouts and all(name in known for name in each.layouts)
            _require(self, valid, f"gives {each.name} the layouts {each.layouts!r}: choose from {', '.join(known)}")


@dataclass(frozen=True)
class PythonOp:
    """A Python function on mapped device memory, for prototyping. A run waits for it, and it cannot be saved."""

    op_type: str
    function: Callable[..., Any]
    """Takes the input arrays, and the node's attributes as keywords. Returns an array, or a tuple of them."""
    _: KW_ONLY
    domain: str = ""
    shape: ShapeFunction | None = None
    """Gives the shape of the output, or a list of shapes. By default there is one, of the first input's."""
    dtypes: Sequence[str] | None = None
    """Of the outputs. By default all are the first input's."""

    def __post_init__(self) -> None:
        _check_identity(self)
        _require(self, callable(self.function), "needs a function")
        _require(self, self.dtypes is None or _is_list(self.dtypes), "needs a list as its dtypes")
        _check_functions(self, "shape")


CustomOp = PointwiseOp | KernelOp | PythonOp


def as_operand(given: str | Operand) -> Operand:
    """With its layouts as a sequence."""
    operand = given if isinstance(given, Operand) else Operand(given)
    return Operand(operand.name, operand.dtype, (operand.layouts,)) if isinstance(operand.layouts, str) else operand


def kind_of(attribute: Any) -> type | None:
    """The type of an attribute's value, or of its declaration."""
    if isinstance(attribute, type):
        return attribute if attribute in _KINDS else None
    return list if _is_list(attribute) else next((kind for kind in _KINDS if isinstance(attribute, kind)), None)


def is_identifier(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) is not None


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _require(op: CustomOp, condition: object, complaint: str) -> None:
    if not condition:
        raise OptionError(f'the custom op "{op.op_type}" {complaint}')


def _check_identity(op: CustomOp) -> None:
    valid = isinstance(op.op_type, str) and op.op_type and isinstance(op.domain, str)
    _require(op, valid, "needs an op type and a domain that are strings")


def _check_functions(op: CustomOp, *names: str) -> None:
    for name in names:
        _require(op, getattr(op, name) is None or callable(getattr(op, name)), f"needs a function as its {name}")


def _check_attributes(op: PointwiseOp | KernelOp) -> None:
    _require(op, isinstance(op.attributes, Mapping), "needs a dict as its attributes")
    for name, default in op.attributes.items():
        _require(op, kind_of(default), f"must declare {name} as a float, int, str or list, not as {default!r}")


def _check_names(op: CustomOp, names: Sequence[str]) -> None:
    for name in names:
        _require(op, is_identifier(name), f"has the name {name!r}, which is no C identifier")
    _require(op, len({name.upper() for name in names}) == len(names), f"repeats a name in {', '.join(names)}")
