"""Puts the dispatches of each region back in `@main`, marked with its number, so that they can be scheduled.

%b = call @region_0(%x)    ->    %a = call @conv(%x) {texelc.region = 0}
                                 %b = call @pool(%a) {texelc.region = 0}
"""

from texelc.compiler.ir.module import body_of, callee_of, calls_in, functions, main_of
from texelc.compiler.ir.rewriting import copy_op
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir


def run(module: ir.Module) -> None:
    regions = {name: op for name, op in functions(module).items() if "texelc.region" in op.attributes}
    calls = [call for call in calls_in(main_of(module)) if callee_of(call) in regions]
    for number, call in enumerate(calls):
        body = body_of(regions[callee_of(call)])
        copies = dict(zip(body.arguments, call.operands, strict=True))
        *inner, terminator = body.operations
        with ir.InsertionPoint(call):
            for op in inner:
                put(copy_op(op, copies), "texelc.region", number)
        for old, new in zip(call.results, terminator.operands, strict=True):
            old.replace_all_uses_with(copies[new])
        call.erase()
    for region in regions.values():
        region.erase()
    put(module.operation, "texelc.regions", len(calls))
