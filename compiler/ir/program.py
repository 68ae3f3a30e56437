"""A module in which the host takes part: its `@main` branches, loops, and calls nested modules.

Each nested module is a *leaf*, with a `@main` of its own that has only the device's work. A module without any is its
own leaf. Most passes run on each leaf.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import (
    GENERALITY,
    MAIN,
    body_of,
    create_call,
    create_function,
    create_return,
    functions,
    generality_of,
    main_of,
    members_of,
)
from texelc.dialects import host
from texelc.dialects.attributes import get, put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import value_type
from texelc.runtime.sizes.dim import Size

_OF_MAIN = ("texelc.inputs", "texelc.outputs", "texelc.state", "texelc.batch")


def is_of_host(op: ir.OpView | ir.Block) -> bool:
    """Tells whether an op of `@main`, or of a branch or a loop there, is the host's."""
    return ops.name_of(op).startswith(("host.", "scf.")) or is_leaf_call(op)


def is_leaf_call(op: Any) -> bool:
    return ops.name_of(op) == "func.call" and host.LEAF in op.attributes


def has_host_ops(module: ir.Module) -> bool:
    return any(map(is_of_host, body_of(main_of(module)).operations))


def blocks_in(op: ir.OpView) -> list[ir.Block]:
    """Returns the blocks of a function, a branch or a loop. Any other op has none that the host enters."""
    is_entered = ops.name_of(op) in ("func.func", "scf.if", "scf.while")
    return [block for region in op.regions for block in region.blocks] if is_entered else []


def walk(op: ir.OpView) -> Iterator[ir.OpView]:
    """Yields the ops of a function, a branch or a loop, and those of the branches and loops inside."""
    for block in blocks_in(op):
        for inner in block.operations:
            yield inner
            yield from walk(inner)


def leaves_of(module: ir.Module) -> list[Any]:
    nested = [op for op in members_of(module) if ops.name_of(op) == "builtin.module"]
    has_main = any(get(op, "sym_name") == MAIN for op in members_of(module))
    return nested or ([] if has_main and _only_the_host_works(module) else [module])


def _only_the_host_works(module: ir.Module) -> bool:
    own = (op for op in walk(main_of(module)) if ops.name_of(op) not in ("tensor.empty", "func.return"))
    return is_of_host(next(own, main_of(module))) and all(map(is_of_host, own))


def name_of(leaf: ir.Module) -> str:
    return get(leaf.operation, host.LEAF)


def create_op(name: str, operands: Sequence[ir.Value] = (), types: Sequence[ir.Type] = (), **attributes: Any) -> Any:
    """Builds an op without regions, from plain values for its attributes."""
    converted = {key: to_attribute(value) for key, value in attributes.items()}
    return ir.Operation.create(name, list(types), list(operands), converted)


def create_positive(*sizes: Size) -> ir.Value:
    return create_op("host.positive", types=[value_type("bool")], sizes=sizes).result


def create_leaf(module: ir.Module, name: str) -> ir.OpView:
    """Returns an empty module, nested in another before its `@main`."""
    with ir.InsertionPoint(main_of(module)):
        leaf = ir.Operation.create("builtin.module", attributes={host.LEAF: to_attribute(name)}, regions=1)
    leaf.regions[0].blocks.append()
    return leaf.opview


def create_leaf_call(leaf: ir.Module, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> ir.OpView:
    """The callee is declared beside the leaf, if it is not yet."""
    if name_of(leaf) not in functions(leaf.operation.parent):
        signature = ir.TypeAttr.get(ir.FunctionType.get([each.type for each in operands], list(types)))
        fields = {"sym_name": name_of(leaf), "sym_visibility": "private", "function_type": signature}
        attributes = {key: to_attribute(value) for key, value in fields.items()}
        ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(leaf.operation))
    put(call := create_call(name_of(leaf), operands, types), host.LEAF, ir.UnitAttr.get())
    return call


def nest(module: ir.Module) -> Any:
    """Moves all of a leaf on tensors into a nested module, which a new `@main` calls. Returns that module."""
    old, members = main_of(module), members_of(module)
    types = [argument.type for argument in body_of(old).arguments]
    results = [value.type for value in body_of(old).operations[-1].operands]
    leaf = create_leaf(module, "part0")
    for op in members:
        body_of(leaf).append(op)
    put(leaf.operation, GENERALITY, generality_of(module))
    put(module.operation, GENERALITY, replace(generality_of(module), guards=()))
    with ir.InsertionPoint(body_of(module.operation)):
        main = create_function(MAIN, types, results)
    for name in (name for name in _OF_MAIN if name in old.attributes):
        main.attributes[name] = old.attributes[name]
    with ir.InsertionPoint(body_of(main)):
        call = create_leaf_call(leaf, list(body_of(main).arguments), results)
        put(call, host.SLOTS, list(range(len(types), len(types) + len(results))))
        create_return(list(call.results))
    return leaf


def copy_of(leaf: ir.Module) -> Any:
    """Returns a copy of a nested module beside it, under a name of its own. Nothing calls it yet."""
    names = {name_of(each) for each in leaves_of(leaf.operation.parent)}
    copy = leaf.operation.clone(ir.InsertionPoint(main_of(leaf.operation.parent)))
    stem = name_of(leaf).partition("_")[0]
    put(copy, host.LEAF, next(name for n in range(1, len(names) + 1) if (name := f"{stem}_tier{n}") not in names))
    return copy


def add_tier(leaf: ir.Module, lesser: ir.Module, condition: Size) -> None:
    """Has the host call a leaf only where `condition` is positive, and a copy of it elsewhere."""
    calls = (op for op in walk(main_of(leaf.operation.parent)) if is_leaf_call(op))
    call = next(op for op in calls if get(op, "callee") == name_of(leaf))
    operands, types = list(call.operands), [each.type for each in call.results]
    with ir.InsertionPoint(call), call.location:
        branch = ir.Operation.create("scf.if", types, [create_positive(condition)], regions=2)
        put(branch, host.TIER, ir.UnitAttr.get())
        branch.attributes[host.SLOTS] = call.attributes[host.SLOTS]
        for region, callee in zip(branch.regions, (leaf, lesser), strict=True):
            with ir.InsertionPoint(region.blocks.append()):
                side = create_leaf_call(callee, operands, types)
                side.attributes[host.SLOTS] = call.attributes[host.SLOTS]
                create_op("scf.yield", list(side.results))
    for old, new in zip(call.results, branch.results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()
