"""On a GPU, replaces erf, exp and sin, and on a mobile one tanh, by short formulas where their errors cannot show.

    erf(y)    ->    2 / (1 + exp2(-y · (a + b·y² + c·y⁴))) - 1

A mobile GPU's library takes hundreds of instructions for each. NVIDIA's GPUs have one for tanh, which does the work of
a power and a reciprocal in half the time. docs/precision.md states the errors.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial, reduce

from texelc.compiler.builder.values import Val, apply, building, select
from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import body_of, options_of, target_of
from texelc.compiler.ir.rewriting import erase_unused, operands_of, same
from texelc.compiler.memory.precision import DELICATE, averages, feeders
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of

Formula = Callable[..., Val]

_COEFFICIENTS = -3.254833, -0.301285, 0.0055697
_LAST_SQUARE = 16
"""Erf is 1 from here on, and the polynomials would turn back."""
_LOG_OF_REST = (
    -4.53511129e-5,
    4.45445912e-4,
    -1.48924207e-3,
    -7.74953049e-4,
    0.0282539595,
    -0.148481742,
    -0.918416381,
    -1.62790859,
)
"""This polynomial, highest power first, is `log2(1 - erf(y)) / y` from 0 to 4."""
_SINE_OF_TURNS = 12.108551, -38.077541, 67.039627, -64.834663, 25.132734
"""This polynomial in `t²`, highest power first, is `sin(2π·t) / (t · (1/4 - t²))` for half a turn each way."""
_BOUNDS = {"arith.maximumf": "ocl.quick_maximum", "arith.minimumf": "ocl.quick_minimum"}
_SMALL = 1 / 64
"""Below this, tanh is its argument to within a sixth of a half's last place."""


def _exponent_of_erf(y: Val, factor: float = 1) -> Val:
    square, (a, b, c) = apply("arith.minnumf", y * y, _LAST_SQUARE), (each * factor for each in _COEFFICIENTS)
    return y * ((square * c + b) * square + a)


def _erf_for_half(y: Val) -> Val:
    return 2 / (apply("math.exp2", _exponent_of_erf(y)) + 1) - 1


def _erf_for_gelu(y: Val) -> Val:
    size = apply("math.absf", y)
    near = apply("arith.minnumf", size, math.sqrt(_LAST_SQUARE))
    slope = reduce(lambda total, term: total * near + term, _LOG_OF_REST[2:], near * _LOG_OF_REST[0] + _LOG_OF_REST[1])
    return apply("math.copysign", 1 - apply("math.exp2", slope * size), y)


def _exp(x: Val) -> Val:
    return apply("math.exp2", x * math.log2(math.e))


def _tanh(x: Val) -> Val:
    return select(apply("math.absf", x) < _SMALL, x, 1 - 2 / (_exp(x * 2) + 1))


def _sine(x: Val) -> Val:
    """It rounds the angle once more, in turns. That is less than the error of a product that gave the angle."""
    turns = x * (1 / math.tau)
    turns -= apply("math.roundeven", turns)
    square, (first, second, *rest) = turns * turns, _SINE_OF_TURNS
    return reduce(lambda total, term: total * square + term, rest, square * first + second) * turns * (0.25 - square)


def _after_product(dispatch: Dispatch, op: ir.OpView) -> Formula | None:
    """A library's sine takes any angle, with a long branch that would stand in each copy of an epilogue."""
    if ops.name_of(op) != "math.sin" or not dispatch.traits.is_product or not averages(dispatch.products[0]):
        return None
    angles = feeders(ops.outermost(op), op.operands)[1]
    return _sine if any(dispatch.computed in dispatch.made_from(each) for each in angles) else None


def _meets_one(value: ir.Value) -> bool:
    """Tells whether 1 is added to a value wherever it is used. Then only its absolute error counts."""
    users = ops.users(value)
    return all(ops.name_of(user) == "arith.addf" and 1 in map(ops.scalar_constant, user.operands) for user in users)


def _portable(is_mobile: bool, in_halves: bool, op: ir.OpView) -> Formula | None:
    name = ops.name_of(op)
    if name == "math.erf" and in_halves:
        return _erf_for_half
    if name == "math.erf" and is_mobile:
        return _erf_for_gelu if _meets_one(op.result) else None
    return {"math.exp": _exp, "math.tanh": _tanh if is_mobile else None}.get(name) if in_halves else None


def _is_number(value: ir.Value) -> bool:
    return (number := ops.scalar_constant(value)) is not None and not math.isnan(number)


def _negated_by_sigmoid(op: ir.OpView) -> ir.Value | None:
    """Returns `u`, if an op is the division of `1 / (1 + exp(-u))`."""
    if ops.name_of(op) != "arith.divf" or ops.scalar_constant(op.operands[0]) != 1:
        return None
    total = ops.producer(op.operands[1], "arith.addf")
    for term in total.operands if total is not None else ():
        if (power := ops.producer(term, "math.exp")) is not None and _meets_one(term):
            return negation.operands[0] if (negation := ops.producer(power.operands[0], "arith.negf")) else None
    return None


def _gates_its_own_input(sigmoid: ir.OpView, argument: ir.Value) -> bool:
    """Tells whether a sigmoid serves only to scale what it is computed from, as in SiLU.

    As in GELU, its error then counts beside that input, and not beside its own size.
    """
    outer = sigmoid.parent.opview
    if ops.name_of(outer) != ops.GENERIC:
        return False
    scalars, tensors = feeders(outer, [argument])
    if ops.yielded(outer) != sigmoid.result:
        terms = [argument, *(term for each in scalars for term in each.operands)]
        own = {term for term in terms if ops.scalar_constant(term) is None}
        users = ops.users(sigmoid.result)
        return all(ops.name_of(user) == "arith.mulf" and not own.isdisjoint(user.operands) for user in users)
    products = [operands_of(user.result, "arith.mulf") if user.results else [] for user in ops.users(outer.result)]
    return all(any(same(factor, each) for factor, _ in orders for each in tensors) for orders in products)


def _later_ops(op: ir.OpView) -> Iterator[ir.OpView]:
    """Yields the scalar ops that come after one in its body, and all those of the ops that its result reaches."""
    outer = ops.outermost(op)
    yield from itertools.islice(itertools.dropwhile(lambda each: each != op, ops.nested(outer)), 1, None)
    reached = {outer.result}
    for user in body_of(outer.parent.opview).operations:
        if user.results and not reached.isdisjoint(ops.tensor_inputs(user)):
            reached.add(user.result)
            yield from ops.nested(user)


def _magnifies(op: ir.OpView) -> bool:
    """Tells whether an op may make much of a small error, such as that of `1 - tanh(x)` for a large `x`."""
    is_quotient = ops.name_of(op) == "arith.divf" and ops.scalar_constant(op.operands[1]) is None
    return is_quotient or ops.name_of(op) in (*DELICATE, "math.log", "math.log1p", "math.sqrt", "math.powf")


def _with_quick_tanh(op: ir.OpView) -> Formula | None:
    formula = _as_tanh(op)
    return None if formula is None or any(map(_magnifies, _later_ops(op))) else formula


def _as_tanh(op: ir.OpView) -> Formula | None:
    if ops.name_of(op) == "math.tanh":
        return partial(apply, "ocl.quick_tanh")
    if ops.name_of(op) == "math.erf":
        return lambda y: apply("ocl.quick_tanh", _exponent_of_erf(y, -math.log(2) / 2))
    if (argument := _negated_by_sigmoid(op)) is not None and _gates_its_own_input(op, argument):
        return lambda *_: apply("ocl.quick_tanh", Val.of(argument) * 0.5) * 0.5 + 0.5
    return None


def _in_ptx(op: ir.OpView) -> Formula | None:
    """Gives one instruction to each bound of a clip, and to each of the two steps of `x / (1 + 2ʸ)`.

    NVIDIA's compiler takes two for a bound, and its library three and eight for the steps.
    """
    if ops.name_of(op) in _BOUNDS and _is_number(op.operands[1]):
        return partial(apply, _BOUNDS[ops.name_of(op)])
    if ops.name_of(op) == "math.exp2" and _meets_one(op.result):
        return partial(apply, "ocl.quick_exp2")
    total = ops.producer(op.operands[1], "arith.addf") if ops.name_of(op) == "arith.divf" else None
    if total is not None and any(ops.producer(term, "ocl.quick_exp2") for term in total.operands):
        return lambda dividend, divisor: dividend * apply("ocl.quick_reciprocal", divisor)
    return None


def _replace(dispatch: Dispatch, choose: Callable[[ir.OpView], Formula | None]) -> None:
    for outer in dispatch.ops:
        has_changed = False
        for op in [each for each in ops.nested(outer) if len(each.results) == 1]:
            if dtype_of(op.result) == "float32" and (formula := choose(op)):
                with building(op.operation.block, before=op), op.location:
                    op.result.replace_all_uses_with(formula(*map(Val.of, op.operands)).value)
                op.erase()
                has_changed = True
        if has_changed and ops.name_of(outer) == ops.GENERIC:
            erase_unused(body_of(outer))


def run(module: ir.Module) -> None:
    if (target := target_of(module)).kind == "cpu":
        return
    for dispatch in Dataflow(module).dispatches.values():
        in_halves = options_of(module).precision == "fp16" and dtype_of(dispatch.output) == "float16"
        if has_ptx := in_halves and target.has("ptx_mma"):
            _replace(dispatch, _with_quick_tanh)
        if in_halves:
            _replace(dispatch, partial(_after_product, dispatch))
        _replace(dispatch, partial(_portable, target.kind == "mobile", in_halves))
        if has_ptx:
            _replace(dispatch, _in_ptx)
