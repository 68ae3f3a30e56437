"""What the IR records of a user's op at one node: the attribute `definition`."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from texelc.dialects.attributes import from_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import DTYPES, Shape
from texelc.dialects.verify import Complaints

LAYOUTS = ("dense", "channels-last", "strided", "texture")

COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)

Constant = float | tuple[float, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: str = "float32"
    shape: Shape = ()
    layouts: tuple[str, ...] = ("dense",)
    """Those that the op accepts."""


@dataclass(frozen=True)
class Definition:
    label: str
    """What a build log calls the source."""
    inputs: tuple[Parameter, ...] = ()
    outputs: tuple[Parameter, ...] = ()
    source: str = ""
    constants: Mapping[str, Constant] = field(default_factory=dict)
    vectorised: bool = True
    """Whether an expression computes on whole vectors."""
    cost: int | None = None
    """The operations in an expression, if all are cheap."""
    kernel: str = ""
    global_size: tuple[int, ...] = ()
    local_size: tuple[int, ...] = ()
    """Empty if the driver chooses."""
    scratch: tuple[int, ...] = ()
    """The bytes of each scratch buffer."""
    function: str = ""
    """In place of a kernel, the key of a Python function."""


@functools.lru_cache(maxsize=256)
def _definition(attribute: ir.Attribute) -> Definition:
    fields = from_attribute(attribute)
    sides = {side: tuple(Parameter(**each) for each in fields.get(side, ())) for side in ("inputs", "outputs")}
    return Definition(**(fields | sides))


def has_definition(op: ir.OpView) -> bool:
    return "definition" in op.attributes


def definition_of(op: ir.OpView) -> Definition:
    return _definition(op.attributes["definition"])


def check_definition(op: ir.OpView, inputs: int) -> Complaints:
    try:
        definition = definition_of(op)
    except TypeError as error:
        yield f"has an invalid definition: {error}"
        return
    parameters = definition.inputs + definition.outputs
    if len(definition.inputs) != inputs:
        yield f"has {inputs} inputs, but its definition has {len(definition.inputs)}"
    names = [*(each.name for each in parameters), *definition.constants, definition.kernel or "none"]
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in names):
        yield "has a name that is no C identifier"
    if any(each.dtype not in DTYPES or not each.layouts or set(each.layouts) - set(LAYOUTS) for each in parameters):
        yield "has a parameter of an unknown type or layout"
