"""Has whatever feeds a rounding, a comparison or a periodic function computed as on a CPU.

    %q = arith.divf %x, %d      ->    %q = arith.divf %x, %d {ocl.exact}
    %y = math.floor %q                %y = math.floor %q

On a GPU, 41k / 41 may be a little less than k. That matters to no layer, but here the last bit changes the result by
much. The marks reach back to the nearest product, whose order of addition differs anyway.
"""

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.module import HIDDEN, body_of, ports_of, state_of
from texelc.compiler.memory.precision import DELICATE, Steps, averages, feeders
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.ocl import EXACT
from texelc.dialects.types import describe, dtype_of, is_float

_INEXACT = ("arith.mulf", "arith.divf", "math.sqrt", "math.log", "math.powf")
_APPROXIMATE = ("math.exp", "math.expm1", "math.erf", "math.tanh")
"""CPUs differ among themselves in these, so nothing is gained by exactness in a formula that holds one."""


def _is_delicate(op: ir.OpView, scalar: ir.OpView) -> bool:
    """A comparison with zero, as in an activation, sees only a sign. That is right however a result is rounded."""
    if ops.name_of(scalar) == "arith.cmpf" and is_float(dtype_of(op.result)):
        return 0 not in map(ops.scalar_constant, scalar.operands) and scalar.operands[0] != scalar.operands[1]
    return ops.name_of(scalar) in DELICATE


def _read_elsewhere(flow: Dataflow) -> list[ir.Value]:
    """Returns the outputs that a later part of the plan reads, or a later run. Their uses cannot be seen from here."""
    arguments = list(body_of(flow.main).arguments)[len(get(flow.main, "texelc.inputs", ())) :]
    ports = ports_of(flow.main, "outputs", [describe(each.type) for each in arguments])
    recurring = {each.output for each in state_of(flow.main) if each.recurs}
    pairs = zip(arguments, ports, strict=True)
    return [memory for memory, port in pairs if port.name.startswith(HIDDEN) or port.name in recurring]


def run(module: ir.Module) -> None:
    flow = Dataflow(module)
    steps, feeding = Steps(flow), set(_read_elsewhere(flow))
    for op in reversed(steps.ops):
        is_feeding = steps.held(op.result) in feeding and is_float(dtype_of(op.result)) and not averages(op)
        if ops.traits_of(op).compares or (is_feeding and ops.name_of(op) != ops.GENERIC):
            feeding.update(map(steps.held, ops.tensor_inputs(op)))
        if ops.name_of(op) != ops.GENERIC or any(name in _APPROXIMATE for name in ops.body_names(op)):
            continue
        roots = [each for scalar in ops.nested(op) if _is_delicate(op, scalar) for each in scalar.operands]
        scalars, tensors = feeders(op, [*roots, *[ops.yielded(op)] * is_feeding])
        feeding.update(map(steps.held, tensors))
        for scalar in () if ops.is_reduction(op) else scalars:
            if ops.name_of(scalar) in _INEXACT and dtype_of(scalar.result) != "float64":
                scalar.attributes[EXACT] = ir.UnitAttr.get()
