"""Builds each dispatch's kernel by its schedule and config. Identical dispatches share one.

call @dispatch(%x, %y)    ->    gpu.launch_func @kernel_0::@conv blocks in (...) threads in (...) args(%x, %y)
"""

from dataclasses import dataclass

from texelc.compiler.builder.values import building
from texelc.compiler.dispatch import Dataflow, Dispatch
from texelc.compiler.kernels.kernel import Kernel
from texelc.compiler.kernels.schedules import configured
from texelc.compiler.module import target_of
from texelc.dialects import mem
from texelc.dialects.attributes import put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import value_type
from texelc.runtime.target import Target


@dataclass(frozen=True)
class _Built:
    symbol: ir.Attribute
    groups: int
    items: int
    flops: int
    traffic: int


def _build(dispatch: Dispatch, name: str, target: Target) -> _Built:
    schedule, config = configured(dispatch, target)
    types = [argument.type for argument in dispatch.arguments]
    program = ir.Operation.create("gpu.module", attributes={"sym_name": to_attribute(name)}, regions=1)
    attributes = {
        "sym_name": to_attribute(dispatch.kind),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
        "kernel": ir.UnitAttr.get(),
    }
    with ir.InsertionPoint(program.regions[0].blocks.append()):
        function = ir.Operation.create("gpu.func", attributes=attributes, regions=1)
    block = function.regions[0].blocks.append(*types)
    with building(block):
        kernel = Kernel(dispatch, block)
        schedule.build(kernel, config)
        ir.Operation.create("gpu.return")
    put(function, "known_block_size", ir.DenseI32ArrayAttr.get([kernel.items, 1, 1]))
    # Any width turns off a driver's vectoriser, which a lone work-item cannot use and on which Intel's can crash.
    put(function, "ocl.vector", max(schedule.explicit_lanes(config), 2 if kernel.items == 1 else 1))
    if "texelc.in_place" in dispatch.function.attributes:
        put(function, "ocl.aliased", ir.UnitAttr.get())
    traffic = sum(mem.size_of(argument) for argument in dispatch.arguments[: dispatch.output_number + 1])
    return _Built(ir.SymbolRefAttr.get([name, dispatch.kind]), kernel.groups, kernel.items, schedule.flops, traffic)


def _launch(call: ir.OpView, built: _Built) -> None:
    def index(number: int) -> ir.Value:
        attributes = {"value": ir.IntegerAttr.get(value_type("index"), number)}
        return ir.Operation.create("arith.constant", [value_type("index")], attributes=attributes).result

    groups, items, one = index(built.groups), index(built.items), index(1)
    attributes = {
        "kernel": built.symbol,
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, *[1] * 6, 0, 0, 0, 0, len(call.operands), 0]),
        "texelc.flops": to_attribute(built.flops),
        "texelc.traffic": to_attribute(built.traffic),
    }
    operands = [groups, one, one, items, one, one, *call.operands]
    ir.Operation.create("gpu.launch_func", operands=operands, attributes=attributes)


def run(module: ir.Module) -> None:
    target, flow = target_of(module), Dataflow(module)
    put(module.operation, "gpu.container_module", ir.UnitAttr.get())
    by_text: dict[str, _Built] = {}
    built: dict[Dispatch, _Built] = {}
    for call in flow.calls:
        dispatch = flow.dispatch(call)
        if dispatch not in built:
            if (text := dispatch.text) not in by_text:
                with ir.InsertionPoint(flow.main):
                    by_text[text] = _build(dispatch, f"kernel_{len(by_text)}", target)
            built[dispatch] = by_text[text]
        with ir.InsertionPoint(call), call.location:
            _launch(call, built[dispatch])
    for op in (*flow.calls, *(dispatch.function for dispatch in built)):
        op.erase()
