"""The conventions of a texelc module: `@main`, its ports, and the attributes that carry target and options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from texelc.compiler.ir.options import Options
from texelc.compiler.ir.targets import resolve
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.runtime.common.errors import ModelError
from texelc.runtime.format.plan import Port, PortLayout, Strided, Texture
from texelc.runtime.format.target import Target

T = TypeVar("T")

MAIN = "main"


def _record(cls: type[T], fields: dict[str, Any], where: str) -> T:
    try:
        return cls(**fields)
    except TypeError as error:
        raise ModelError(f"the attribute {where} is invalid: {error}") from error


def describe_compilation(module: ir.Module, target: Target, options: Options) -> None:
    put(module.operation, "texelc.target", target)
    put(module.operation, "texelc.options", options)


def target_of(module: ir.Module) -> Target:
    """The module's target: all its fields, or the name of a built-in one. By default the generic CPU."""
    target = get(module.operation, "texelc.target", "cpu")
    return resolve(target) if isinstance(target, str) else _record(Target, target, "texelc.target")


def options_of(module: ir.Module) -> Options:
    return _record(Options, get(module.operation, "texelc.options", {}), "texelc.options")


def functions(module: ir.Module) -> dict[str, ir.OpView]:
    return {get(op, "sym_name"): op for op in module.body.operations if op.operation.name == "func.func"}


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


def create_index(number: int) -> ir.Value:
    value = ir.IntegerAttr.get(ir.IndexType.get(), number)
    return ir.Operation.create("arith.constant", [value.type], attributes={"value": value}).result


def calls_in(function: ir.OpView) -> list[ir.OpView]:
    return [op for op in body_of(function).operations if op.operation.name == "func.call"]


def callee_of(call: ir.OpView) -> str:
    return get(call, "callee")


@dataclass(frozen=True)
class _StoredPort:
    name: str
    dtype: str
    strided: Strided | None = None
    texture: Texture | None = None
    value: tuple[float, ...] | None = None


def set_ports(main: ir.OpView, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    """Records the model's inputs and outputs, which are the arguments and results of `@main`, in order."""

    def stored(port: Port) -> _StoredPort:
        layout = port.layout
        strided, texture = (layout, None) if isinstance(layout, Strided) else (None, layout)
        return _StoredPort(port.name, port.dtype, strided, texture, port.value)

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
        ports.append(Port(fields["name"], fields["dtype"], shape, layout, fields.get("value")))
    return ports
