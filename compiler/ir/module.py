"""The conventions of a texelc module: `@main`, its ports, and the attributes that carry target and options."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from texelc.compiler.settings.options import Options
from texelc.compiler.settings.targets import resolve
from texelc.dialects.attributes import from_attribute, get, put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.typical import assuming, typical
from texelc.runtime.common.errors import ModelError
from texelc.runtime.format import schema
from texelc.runtime.format.checks import Check
from texelc.runtime.format.layouts import Layout
from texelc.runtime.format.plan import Batch, Port, PortLayout, Strided, Texture
from texelc.runtime.format.signature import Carried, Signature
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import NotGeneral, Size, at, is_open, lower, symbol, upper

T = TypeVar("T")

MAIN = "main"
HIDDEN = "\N{SECTION SIGN}"
"""This starts the name of each port that no caller sees."""
GENERALITY = "texelc.generality"
SWITCHES = ("layers", "chains", "configs", "neighbours")
"""A model may be faster without each: two ways to join launches, recorded configs, and those of similar problems."""
WITHOUT = "texelc.without"
"""This attribute of a module lists the `SWITCHES` that are off."""
AFFORDABLE = "texelc.affordable"
"""A module's budget leaves room for tensors of so many bytes. Passes give up some speed to save larger ones."""
CHECKS = "texelc.checks"
"""This attribute of a module lists the `Check` of each word of the status buffer. Its nested modules share them."""
SLOT_LIMITS = "texelc.slot_limits"
"""This attribute of a module gives the bytes of its budget that each slot between its parts may take."""
PINNED = "texelc.pinned"
"""A module with this attribute serves only one value of each number that it reads."""
STATE = "texelc.state"
"""This attribute of `@main` lists the inputs and outputs that are `Carried`."""
BATCH = "texelc.batch"
"""This attribute of `@main` is the `Batch` of a model that runs many states at once."""


def _record(cls: type[T], fields: dict[str, Any], where: str) -> T:
    try:
        return schema.decode(cls, fields, where)
    except schema.Invalid as error:
        raise ModelError(f"the attribute {where} is invalid: {error}") from error


@dataclass(frozen=True)
class Interface:
    """What an artifact records of the model, beside its plans."""

    signature: Signature
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """The layouts that the user declared for inputs and outputs."""


@dataclass(frozen=True)
class StoredRecord:
    """A tuning record for the module's target."""

    family: str
    sizes: tuple[int, ...]
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Generality:
    """What a module whose types have open sizes knows about their symbols."""

    typical: Mapping[str, int] = field(default_factory=dict)
    """The configs are chosen for these values."""
    guards: tuple[Size, ...] = ()
    """The module is right only where each of these is at least 0."""
    serves_all: bool = True
    """Whether a pass must fail if it cannot serve all sizes. Otherwise it may add a guard."""
    stretches: Mapping[str, tuple[Size, ...]] = field(default_factory=dict)
    """The symbols that scale the arenas and images, each with what it must be at least."""
    work: Size = 1
    """This grows as the time of a run does."""
    tiers: tuple[Mapping[str, int], ...] = ()
    """It is yet to be copied for each of these typical sizes, the least first."""
    example: Mapping[str, int] = field(default_factory=dict)
    """In a tier, these are the typical sizes of the leaf that it was made from. Memory is planned for them."""

    @property
    def largest(self) -> Mapping[str, int]:
        """These are the typical sizes of its largest tier."""
        return self.tiers[-1] if self.tiers else self.typical

    def border(self, lesser: Mapping[str, int], larger: Mapping[str, int]) -> Size:
        """Returns a size that is positive where the work is nearer to that of the larger of two tiers."""
        return self.work - math.isqrt(at(self.work, lesser) * at(self.work, larger))


def root_of(module: ir.Module) -> ir.Module:
    """Returns the outermost module, which has the attributes that all nested ones share."""
    parent = module.operation.parent
    return module if parent is None else parent.opview


def _shared(module: ir.Module, name: str, default: Any = None) -> Any:
    return get(root_of(module).operation, name, default)


def is_general(module: ir.Module | ir.Operation) -> bool:
    """Returns whether any size is known only at run time."""
    return GENERALITY in module.operation.attributes


def generality_of(module: ir.Module) -> Generality:
    return _generality(module.operation.attributes[GENERALITY]) if is_general(module) else Generality()


@functools.lru_cache(maxsize=64)
def _generality(attribute: ir.Attribute) -> Generality:
    return _record(Generality, from_attribute(attribute), GENERALITY)


def require(module: ir.Module, fact: Size, complaint: str) -> None:
    """Makes sure that a general plan runs only where `fact` is at least 0."""
    generality = generality_of(module)
    if lower(fact) < 0:
        if generality.serves_all:
            raise NotGeneral(f"at its greatest sizes {complaint}")
        put(module.operation, GENERALITY, replace(generality, guards=(*generality.guards, fact)))


def new_stretch(module: ir.Module, needs: Iterable[Size]) -> Size:
    """Returns a size that is at least each of `needs` at run time, and changes less often than they do."""
    generality, needs = generality_of(module), tuple(dict.fromkeys(needs))
    name = f"stretch{len(generality.stretches)}"
    stretch = symbol(name, max(1, *map(lower, needs)), max(1, *map(upper, needs)))
    if is_open(stretch):
        put(module.operation, GENERALITY, replace(generality, stretches={**generality.stretches, name: needs}))
    return stretch


def set_interface(module: ir.Module, interface: Interface) -> None:
    put(module.operation, "texelc.interface", schema.encode(interface))


def interface_of(module: ir.Module) -> Interface | None:
    fields = get(module.operation, "texelc.interface")
    return None if fields is None else _record(Interface, fields, "texelc.interface")


def state_of(main: ir.OpView) -> list[Carried]:
    return [_record(Carried, fields, STATE) for fields in get(main, STATE, ())]


def batch_of(main: ir.OpView) -> Batch | None:
    fields = get(main, BATCH)
    return None if fields is None else _record(Batch, fields, BATCH)


def checks_of(module: ir.Module) -> list[Check]:
    return [_record(Check, fields, CHECKS) for fields in _shared(module, CHECKS, ())]


def records_of(module: ir.Module) -> list[StoredRecord]:
    """Returns the tuning records, of which the earlier of two for one problem is the better."""
    stored = () if is_turned_off(module, "configs") else _shared(module, "texelc.records", ())
    return [_record(StoredRecord, each, "texelc.records") for each in stored]


def planned(module: ir.Module, size: Size) -> int:
    """Returns the value for which memory is planned: the greatest if the module serves all, and else the typical."""
    if not is_open(size) or (generality := generality_of(module)).serves_all:
        return upper(size)
    with assuming(generality.example or generality.typical):
        return typical(size)


def reserved_bytes(module: ir.Module) -> int:
    """Returns how much of the `memory_budget` is set aside for the tensors between parts."""
    return sum(_shared(module, SLOT_LIMITS, ()))


def budget_of(module: ir.Module) -> int | None:
    """Returns the most bytes that a leaf's temporaries may take."""
    budget = options_of(module).memory_budget
    return None if budget is None else budget - reserved_bytes(module)


def is_short_of_memory(module: ir.Module, size: Size) -> bool:
    """Tells whether tensors of so many bytes are likely to need stripes."""
    usual = 0 if options_of(module).optimize == "size" else target_of(module).max_allocation
    return planned(module, size) > get(module.operation, AFFORDABLE, _shared(module, AFFORDABLE, usual))


def is_turned_off(module: ir.Module, name: str) -> bool:
    """Tells whether the module is to go without one of the `SWITCHES`."""
    return name in _shared(module, WITHOUT, ())


def describe_compilation(module: ir.Module, target: Target, options: Options) -> None:
    put(module.operation, "texelc.target", target)
    put(module.operation, "texelc.options", options)


def target_of(module: ir.Module) -> Target:
    """Returns the module's target: it gives all the fields, or a built-in name. The default is the generic CPU."""
    attributes = root_of(module).operation.attributes
    return _target(attributes["texelc.target"]) if "texelc.target" in attributes else resolve("cpu")


@functools.lru_cache(maxsize=16)
def _target(attribute: ir.Attribute) -> Target:
    target = from_attribute(attribute)
    return resolve(target) if isinstance(target, str) else _record(Target, target, "texelc.target")


def options_of(module: ir.Module) -> Options:
    return _record(Options, _shared(module, "texelc.options", {}), "texelc.options")


def members_of(module: ir.Module) -> list[ir.OpView]:
    """Returns a module's functions, kernels and nested modules."""
    return list(body_of(module.operation).operations)


def functions(module: ir.Module) -> dict[str, ir.OpView]:
    return {get(op, "sym_name"): op for op in members_of(module) if op.operation.name == "func.func"}


def main_of(module: ir.Module) -> ir.OpView:
    if (main := functions(module).get(MAIN)) is None:
        raise ModelError(f"the module has no function @{MAIN}")
    return main


def body_of(op: ir.OpView) -> ir.Block:
    return op.regions[0].blocks[0]


def create_function(name: str, inputs: Sequence[ir.Type], results: Sequence[ir.Type] = ()) -> ir.OpView:
    """A function with an empty body. All but `@main` are private."""
    op = ir.Operation.create("func.func", regions=1)
    put(op, "sym_name", name)
    if name != MAIN:
        put(op, "sym_visibility", "private")
    op.regions[0].blocks.append(*inputs)
    update_signature(op, results)
    return op.opview


def update_signature(function: ir.OpView, results: Sequence[ir.Type] = ()) -> None:
    """Makes a function's type agree with its block arguments and `results`."""
    inputs = [argument.type for argument in body_of(function).arguments]
    put(function, "function_type", ir.TypeAttr.get(ir.FunctionType.get(inputs, list(results))))


def create_call(callee: str, operands: Sequence[ir.Value], results: Sequence[ir.Type] = ()) -> ir.OpView:
    attributes = {"callee": ir.FlatSymbolRefAttr.get(callee)}
    return ir.Operation.create("func.call", list(results), list(operands), attributes).opview


def create_return(values: Sequence[ir.Value] = ()) -> None:
    ir.Operation.create("func.return", operands=list(values))


def create_index(size: Size) -> ir.Value:
    if is_open(size):
        return ir.Operation.create("size.value", [ir.IndexType.get()], attributes={"value": to_attribute(size)}).result
    value = ir.IntegerAttr.get(ir.IndexType.get(), size)
    return ir.Operation.create("arith.constant", [value.type], attributes={"value": value}).result


def calls_in(function: ir.OpView) -> list[ir.OpView]:
    return [op for op in body_of(function).operations if op.operation.name == "func.call"]


def callee_of(call: ir.OpView) -> str:
    return get(call, "callee")


@dataclass(frozen=True)
class StoredPort:
    name: str
    dtype: str
    strided: Strided | None = None
    texture: Texture | None = None
    value: tuple[float, ...] | None = None
    in_place: bool = False
    unchanged: bool = False


def set_ports(main: ir.OpView, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    """Records the model's inputs and outputs, which are the arguments and results of `@main`, in order."""

    def stored(port: Port) -> StoredPort:
        layout = port.layout
        strided, texture = (layout, None) if isinstance(layout, Strided) else (None, layout)
        return StoredPort(port.name, port.dtype, strided, texture, port.value, port.in_place, port.unchanged)

    put(main, "texelc.inputs", [stored(port) for port in inputs])
    put(main, "texelc.outputs", [stored(port) for port in outputs])


def ports_of(main: ir.OpView, side: str, types: Sequence[tuple[tuple[int, ...], str]]) -> list[Port]:
    """The ports of one `side`, "inputs" or "outputs", given their shapes and dtypes. Unnamed ones get numbers."""
    unnamed = [{"name": f"{side[:-1]}{number}", "dtype": dtype} for number, (_, dtype) in enumerate(types)]
    stored = get(main, f"texelc.{side}", unnamed)
    if len(stored) != len(types):
        raise ModelError(f"@{MAIN} has {len(types)} {side}, but texelc.{side} describes {len(stored)}")
    ports = []
    for fields, (shape, _) in zip(stored, types, strict=True):
        layout: PortLayout | None = None
        if "strided" in fields:
            layout = _record(Strided, fields["strided"], f"texelc.{side}")
        elif "texture" in fields:
            layout = _record(Texture, fields["texture"], f"texelc.{side}")
        roles = (fields.get(name, False) for name in ("in_place", "unchanged"))
        ports.append(Port(fields["name"], fields["dtype"], shape, layout, fields.get("value"), *roles))
    return ports
