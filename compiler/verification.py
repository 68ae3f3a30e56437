"""Checks what MLIR's verifier cannot: the attributes of texelc, and that every dimension has a size."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.dispatch import CONSTANTS, FITS_HALF, LIMIT, STRIPE, TIED, WIDE_OPERANDS, Dispatch, Stripe, Tie
from texelc.compiler.ir.module import (
    AFFORDABLE,
    BATCH,
    CHECKS,
    GENERALITY,
    PINNED,
    SLOT_LIMITS,
    STATE,
    SWITCHES,
    WITHOUT,
    Generality,
    Interface,
    StoredPort,
    StoredRecord,
    body_of,
)
from texelc.compiler.settings.options import Options
from texelc.compiler.settings.targets import resolve
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.host import LEAF, SLOTS, TIER
from texelc.dialects.mem import ROOM
from texelc.dialects.nn import BYTES, CAP, GUARDED, MASKED, NOT_FINITE, ROUNDS_INPUT
from texelc.dialects.ocl import EXACT
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.verify import Complaints
from texelc.runtime.common.errors import ArtifactError, OptionError
from texelc.runtime.format import checks
from texelc.runtime.format.files.profiles import check_target
from texelc.runtime.format.plan import Batch
from texelc.runtime.format.schema import Invalid, decode_as
from texelc.runtime.format.signature import Carried
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import Size, upper

Check = Callable[[ir.OpView, Any], Complaints]
"""Takes an op and the decoded value of one of its attributes."""


@dataclass(frozen=True)
class _Rule:
    """An attribute may stand on the op called `op`, with a value of the annotation `hint` that passes `check`."""

    op: str
    hint: Any
    check: Check | None = None


@dataclass(frozen=True)
class _Estimate:
    registers: int
    pace: tuple[int, ...]


@dataclass(frozen=True)
class _Alternative:
    kernel: str
    groups: Size
    items: int


@dataclass(frozen=True)
class _Members:
    kernels: tuple[str, ...]
    together: tuple[int, ...]
    row: int


def _count(op: ir.OpView, number: int) -> Complaints:
    if upper(number) < 0:
        yield "must not be negative"


def _target(op: ir.OpView, target: Any) -> Complaints:
    check_target(resolve(target) if isinstance(target, str) else decode_as(Target, target, "target"))
    yield from ()


def _memories(function: ir.OpView, numbers: Iterable[int]) -> Complaints:
    arguments = list(body_of(function).arguments)
    for number in numbers:
        if not 0 <= number < len(arguments) or not isinstance(arguments[number].type, ir.MemRefType):
            yield f"names the argument {number}, which is no memref of the function"


def _ties(function: ir.OpView, ties: Sequence[Tie]) -> Complaints:
    yield from _memories(function, (number for tie in ties for number in (tie.result, tie.input)))
    signature = Dispatch(function).signature
    if any(tie.result not in signature.results or tie.input not in signature.inputs for tie in ties):
        yield "must tie results to inputs"


def _stripe(function: ir.OpView, stripe: Stripe) -> Complaints:
    dispatch = Dispatch(function)
    shape = shape_of(dispatch.computed)
    if not 0 <= stripe.axis < len(shape) or not 0 < stripe.rows <= upper(shape[stripe.axis]):
        yield f"does not fit a result of shape {list(shape)}"
    if len([each for each in dispatch.arguments if dtype_of(each) == "index"]) < len(dispatch.signature.scalars):
        yield "needs the index arguments `first` and `end`"


def _config(op: ir.OpView, fields: Mapping[str, Any]) -> Complaints:
    """The schedule checks the values, when it is asked to build with them."""
    if not isinstance(fields.get("schedule"), str) or not all(
        isinstance(fields[key], int) for key in fields.keys() - {"schedule"}
    ):
        yield "must name a schedule, and give it whole numbers"


def _records(op: ir.OpView, records: Sequence[StoredRecord]) -> Complaints:
    for record in records:
        yield from _config(op, record.config)
        if min(record.sizes, default=1) < 1:
            yield "must have positive sizes"


def _switches(op: ir.OpView, names: Sequence[str]) -> Complaints:
    if not set(names) <= set(SWITCHES):
        yield f"may list only {', '.join(SWITCHES)}"


def _estimate(op: ir.OpView, estimate: _Estimate) -> Complaints:
    if len(estimate.pace) != 2 or min(estimate.registers, *estimate.pace) < 0:
        yield "must give registers and two times, none of them negative"


def _slots(op: ir.OpView, slots: Sequence[int]) -> Complaints:
    if len(slots) != len(op.results) or min(slots, default=0) < 0:
        yield "must give each result a slot"


_WITH_SLOTS = "func.call", "host.carry", "host.append", "host.draw", "scf.if", "scf.while", "tensor.empty"
_MODULE, _FUNCTION, _CALL, _KERNEL, _LAUNCH = "builtin.module", "func.func", "func.call", "gpu.func", "gpu.launch_func"

RULES: dict[str, tuple[_Rule, ...]] = {
    "texelc.target": (_Rule(_MODULE, Any, _target),),
    "texelc.options": (_Rule(_MODULE, Options),),
    "texelc.interface": (_Rule(_MODULE, Interface),),
    "texelc.records": (_Rule(_MODULE, tuple[StoredRecord, ...], _records),),
    GENERALITY: (_Rule(_MODULE, Generality),),
    WITHOUT: (_Rule(_MODULE, tuple[str, ...], _switches),),
    AFFORDABLE: (_Rule(_MODULE, int, _count),),
    CHECKS: (_Rule(_MODULE, tuple[checks.Check, ...]),),
    SLOT_LIMITS: (_Rule(_MODULE, tuple[int, ...]),),
    PINNED: (_Rule(_MODULE, bool),),
    SLOTS: tuple(_Rule(name, tuple[int, ...], _slots) for name in _WITH_SLOTS),
    LEAF: (_Rule(_MODULE, str), _Rule(_CALL, bool)),
    TIER: (_Rule("scf.if", bool),),
    "texelc.regions": (_Rule(_MODULE, int, _count),),
    "texelc.inputs": (_Rule(_FUNCTION, tuple[StoredPort, ...]),),
    "texelc.outputs": (_Rule(_FUNCTION, tuple[StoredPort, ...]),),
    STATE: (_Rule(_FUNCTION, tuple[Carried, ...]),),
    BATCH: (_Rule(_FUNCTION, Batch),),
    "texelc.region": (_Rule(_FUNCTION, bool), _Rule(_CALL, int, _count)),
    "texelc.config": (_Rule(_FUNCTION, Mapping[str, Any], _config),),
    CONSTANTS: (_Rule(_FUNCTION, tuple[int, ...], _memories),),
    STRIPE: (_Rule(_FUNCTION, Stripe, _stripe),),
    TIED: (_Rule(_FUNCTION, tuple[Tie, ...], _ties),),
    LIMIT: (_Rule(_FUNCTION, float, _count),),
    FITS_HALF: (_Rule(_FUNCTION, bool),),
    WIDE_OPERANDS: (_Rule(_FUNCTION, bool),),
    "texelc.cascade": (_Rule(_CALL, int, _count),),
    "texelc.recompute": tuple(_Rule(name, bool) for name in (ops.GENERIC, "nn.norm", "tensor.concat")),
    ops.STORED: tuple(_Rule(name, bool) for name in (ops.GENERIC, "tensor.pad")),
    ops.PACKED: (_Rule(ops.GENERIC, int, _count),),
    "texelc.estimate": (_Rule(_KERNEL, _Estimate, _estimate),),
    "texelc.alternatives": (_Rule(_KERNEL, tuple[_Alternative, ...]),),
    "texelc.chain": (_Rule(_LAUNCH, int, _count),),
    "texelc.joins_wave": (_Rule(_LAUNCH, bool),),
    "texelc.family": (_Rule(_LAUNCH, str),),
    GUARDED: (_Rule("nn.attention", bool), _Rule("nn.ragged_attention", bool)),
    MASKED: (_Rule("nn.attention", bool), _Rule("nn.ragged_attention", bool)),
    CAP: (_Rule("nn.attention", float), _Rule("nn.ragged_attention", float)),
    NOT_FINITE: (_Rule("nn.weight", bool),),
    ROUNDS_INPUT: (_Rule("nn.dequantize", bool),),
    BYTES: (_Rule("nn.conv", bool), _Rule("nn.matmul", bool)),
    ROOM: (_Rule("mem.view", Size, _count),),
    "texelc.flops": (_Rule(_LAUNCH, Size, _count),),
    "texelc.traffic": (_Rule(_LAUNCH, Size, _count),),
    "ocl.aliased": (_Rule(_KERNEL, bool), _Rule(_FUNCTION, bool)),
    "ocl.any_group": (_Rule(_KERNEL, bool),),
    "ocl.bordered": (_Rule("ocl.read_image", bool),),
    EXACT: tuple(_Rule(name, bool) for name in ("arith.mulf", "arith.divf", "math.sqrt", "math.log", "math.powf")),
    "ocl.half": (_Rule(_KERNEL, bool),),
    "ocl.hidden_counts": (_Rule(_KERNEL, bool),),
    "ocl.max_registers": (_Rule(_KERNEL, int, _count),),
    "ocl.members": (_Rule(_KERNEL, _Members),),
    "ocl.offsets": (_Rule(_KERNEL, bool),),
    "ocl.unroll": (_Rule("scf.for", int, _count),),
    "ocl.vector": (_Rule(_KERNEL, int, _count),),
}


def _attribute_complaints(op: ir.OpView, name: str) -> Complaints:
    rules = RULES.get(name, ())
    rule = next((each for each in rules if each.op == ops.name_of(op)), None)
    if rule is None:
        yield f"{name} belongs on '{rules[0].op}'" if rules else f"{name} is no attribute of texelc"
        return
    try:
        value = decode_as(rule.hint, get(op, name), name)
        yield from (f"{name} {complaint}" for complaint in (rule.check(op, value) if rule.check else ()))
    except (Invalid, OptionError, ArtifactError) as error:
        yield f"{name} is invalid: {error}"
    except (AttributeError, IndexError, ValueError):
        yield f"{name} has a value that does not fit its op"


def _has_its_capacity(value: ir.Value) -> bool:
    try:
        return [upper(size) for size in shape_of(value)] == list(value.type.shape)
    except (ValueError, TypeError, AttributeError):
        return False
    except KeyError:  # the ops that use an unknown element type complain of it
        return True


def _type_complaints(op: ir.OpView) -> Complaints:
    blocks = (block for region in op.regions for block in region.blocks)
    for value in (*op.results, *(argument for block in blocks for argument in block.arguments)):
        if isinstance(value.type, ir.ShapedType) and not value.type.has_static_shape:
            yield f"has the type {value.type}, but every dimension needs a size"
        elif isinstance(value.type, ir.RankedTensorType | ir.MemRefType) and not _has_its_capacity(value):
            yield f"has the type {value.type}, whose extents are no formulas that reach its sizes"


def verify(module: ir.Module) -> None:
    """Raises a `PassError` at the first op that is invalid. It visits every op, so it is for modules from text."""
    for op in (module.operation, *ops.nested(module.operation)):
        names = (name for name in op.attributes if name.startswith(("texelc.", "ocl.")))
        for complaint in chain(_type_complaints(op), *(_attribute_complaints(op, name) for name in names)):
            raise PassError(op, f"'{ops.name_of(op)}' op: {complaint}")
