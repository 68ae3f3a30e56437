"""RNN, GRU and LSTM. The inputs of all steps are multiplied by their weights at once.

One kernel then takes all steps of a usual layer. The steps of any other are spelled out, and repeated like a Scan's.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.indices import lengths_up_to
from texelc.compiler.importer.lowering.registry import Site, check, check_choice, check_rank, check_shape, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Value, dtype_of, part, pointwise, reshape, row
from texelc.compiler.importer.ops import activations as a
from texelc.compiler.importer.ops.control import counted
from texelc.compiler.importer.ops.linear import multiply, swap_last
from texelc.compiler.importer.reading.limits import most_of
from texelc.compiler.ir import tensors
from texelc.dialects import nn
from texelc.runtime.sizes.dim import is_open, upper

Function = Callable[[Scalar], Scalar]

_ACTIVATIONS: dict[str, tuple[a.Activation, int]] = {
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, 2),
    "elu": (a.elu, 1),
    "hardsigmoid": (a.hard_sigmoid, 2),
    "leakyrelu": (a.leaky_relu, 1),
    "relu": (a.relu, 0),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: s.tanh(x * beta) * alpha, 2),
    "sigmoid": (a.sigmoid, 0),
    "softplus": (a.softplus, 0),
    "softsign": (a.softsign, 0),
    "tanh": (s.tanh, 0),
    "thresholdedrelu": (a.thresholded_relu, 1),
}
"""Each with how many of alpha and beta it takes."""
_NODES_PER_STEP = 8
_KERNEL_ELEMENTS = 4096
"""The kernel keeps the gates and states of a step in local memory, and any device has room for so many."""


def _functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Function]:
    supplies = {"alpha": list(alphas), "beta": list(betas)}

    def bind(name: str) -> Function:
        check_choice("an activation", name.lower(), _ACTIVATIONS)
        function, count = _ACTIVATIONS[name.lower()]
        given = {key: supply.pop(0) for key, supply in list(supplies.items())[:count] if supply}
        return lambda x: function(x, **given)

    return list(map(bind, names))


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer."""

    number: int
    recurrence: Value
    """`[hidden, gates·hidden]`"""
    bias: Value
    """That of the recurrence."""
    functions: Sequence[Function]
    clip: float | None

    def gate(self, function: int, x: Scalar) -> Scalar:
        return self.functions[function](x if self.clip is None else s.clip(x, -self.clip, self.clip))

    def split(self, x: Value) -> list[Value]:
        hidden = self.recurrence.shape[0]
        return [part(x, len(x.shape) - 1, start, start + hidden) for start in range(0, x.shape[-1], hidden)]

    def mixed(self, x: Value, state: Value) -> list[Value]:
        """The input of each gate."""
        return self.split(pointwise(lambda h, b, w: h + b + w, multiply(state, self.recurrence), self.bias, x))


Step = Callable[..., list[Value]]
"""From a cell, the weighted input of one step and the states, the next states. The first is the output."""


def _in_steps(
    step: Step, cell: _Cell, weighted: Value, states: list[Value], lengths: Value | None, backward: bool, site: Site
) -> list[Value]:
    """Returns the outputs of all steps as one tensor, then the last states. A sequence that has ended gives zeros."""
    count = weighted.shape[0]

    def turn(number: int, before: list[Value]) -> tuple[int, list[Value], list[Value]]:
        time = count - 1 - number if backward else number
        after = step(cell, row(weighted, time), *before)
        if lengths is None:
            return 1, after, after[:1]
        live = pointwise(lambda length: length > time, reshape(lengths, (*lengths.shape, 1)), dtype="bool")
        pairs = zip([after[0], *after], [values.full((), 0, dtype_of(weighted)), *before], strict=True)
        output, *after = (pointwise(lambda new, old, on: select(on, new, old), *pair, live) for pair in pairs)
        return 1, after, [output]

    if not count:
        return [values.full((0, *states[0].shape), 0, dtype_of(weighted)), *states]
    states, (outputs,) = counted(count, states, turn, _NODES_PER_STEP, site)
    return [part(outputs, 0, count - 1, -1, -1) if backward else outputs, *states]


def _in_one_kernel(
    cell: str, x: Value, parameters: Sequence[Value], states: Sequence[Value], lengths: Value | None, backward: bool
) -> list[Value]:
    """Returns the outputs of all steps and then the last states, for both directions."""
    (weight, recurrence, bias), (steps, batch, width) = map(values.widened, parameters), x.shape
    ways, gates, hidden = recurrence.shape[0], nn.CELLS[cell][0], recurrence.shape[2]
    biases = reshape(bias, (ways, 2, gates, hidden))

    def joined(at: list[Scalar], read: values.Reader) -> Scalar:
        is_apart = at[1].eq(2 if cell.startswith("gru") else -1)
        return read(at[0], 0, *at[1:]) + select(is_apart, 0, read(at[0], 1, *at[1:]))

    products = multiply(x, swap_last(reshape(weight, (ways * gates * hidden, width))))
    added = reshape(values.indexed((ways, gates, hidden), "float32", joined, biases), [ways * gates * hidden])
    operands = (
        reshape(pointwise(operator.add, products, added), (steps, batch, ways, gates, hidden)),
        reshape(recurrence, (ways, gates, hidden, hidden)),
        row(row(biases, 1, 1), gates - 1, 1),
        values.stack(list(map(values.widened, states)), 0),
        values.full([batch], most_of(steps), "int32") if lengths is None else lengths,
    )
    shape = steps + len(states), ways, batch, hidden
    result = tensors.build(
        "nn.recurrent", shape, "float32", list(map(values.tensor, operands)), cell=cell, backward=int(backward)
    )
    return [part(result, 0, 0, steps), *(row(result, steps + number) for number in range(len(states)))]


def _layer(
    step: Step,
    kind: str | None,
    gates: int,
    default_activations: list[str],
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: list[Value | None],
    site: Site,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Value]:
    """`kind` is the cell of `nn.recurrent` that `step` amounts to with the default activations, if there is one."""
    x, weight, recurrence, bias, lengths = operands
    check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    check_rank(x, "X", 3, 3)
    check_rank(recurrence, "R", 3, 3)

    def batch_second(value: Value) -> Value:
        return values.transpose(value, (1, 0, 2)) if layout else value

    dtype, x = dtype_of(x), batch_second(values.widened(x))
    (count, batch, width), hidden = x.shape, hidden_size or recurrence.shape[2]
    directions, each = 2 if direction == "bidirectional" else 1, len(default_activations)
    bias = values.full((directions, 2 * gates * hidden), 0, dtype) if bias is None else bias
    zeros = values.full((directions, batch, hidden), 0, dtype)
    states = [zeros if state is None else batch_second(state) for state in initial]
    check_shape(weight, "W", (directions, gates * hidden, width))
    check_shape(recurrence, "R", (directions, gates * hidden, hidden))
    check_shape(bias, "B", (directions, 2 * gates * hidden))
    for state in states:
        check_shape(state, "an initial state", zeros.shape)
    if lengths is not None:
        check_shape(lengths, "sequence_lens", [batch])
        lengths = values.cast(lengths_up_to(count).all_of(lengths), "int32")
    functions = _functions(activations or default_activations * directions, activation_alpha, activation_beta)
    check(len(functions) >= each * directions, f"needs {each * directions} activations, not {len(functions)}")

    def one_way(number: int) -> list[Value]:
        w, r, b, *start = (values.widened(row(value, number)) for value in (weight, recurrence, bias, *states))
        input_bias, own_bias = part(b, 0, 0, gates * hidden), part(b, 0, gates * hidden, 2 * gates * hidden)
        cell = _Cell(number, swap_last(r), own_bias, functions[number * each :], clip)
        weighted = pointwise(operator.add, multiply(x, swap_last(w)), input_bias)
        return _in_steps(step, cell, weighted, start, lengths, number == 1 or direction == "reverse", site)

    is_usual = clip is None and list(activations)[: each * directions] in ([], default_activations * directions)
    fits = dtype_of(x) == "float32" and not is_open(hidden) and 0 < (gates + 2) * hidden <= _KERNEL_ELEMENTS
    if kind and is_usual and fits and upper(count) > 1 and batch:
        y, *finals = _in_one_kernel(kind, x, (weight, recurrence, bias), states, lengths, direction == "reverse")
    else:
        outputs, *lasts = zip(*map(one_way, range(directions)), strict=True)
        y, finals = values.stack(outputs, 1), [values.stack(last, 0) for last in lasts]
    y = values.transpose(y, (2, 0, 1, 3)) if layout else y
    return [values.cast(value, dtype) for value in (y, *map(batch_second, finals))]


@op("RNN")
def rnn(
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    site: Site,
    **attributes: Any,
) -> list[Value]:
    def step(cell: _Cell, weighted: Value, h: Value) -> list[Value]:
        return [pointwise(lambda total: cell.gate(0, total), *cell.mixed(weighted, h))]

    return _layer(step, "rnn", 1, ["Tanh"], (x, weight, recurrence, bias, lengths), [initial_h], site, **attributes)


@op("GRU")
def gru(
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    site: Site,
    **attributes: Any,
) -> list[Value]:
    def step(cell: _Cell, weighted: Value, h: Value) -> list[Value]:
        fed, carried = (
            cell.split(weighted),
            cell.split(pointwise(operator.add, multiply(h, cell.recurrence), cell.bias)),
        )
        update, reset = (pointwise(lambda p, q: cell.gate(0, p + q), fed[i], carried[i]) for i in (0, 1))
        if linear_before_reset:
            memory = pointwise(operator.mul, reset, carried[2])
        else:
            memory = multiply(pointwise(operator.mul, reset, h), cell.split(cell.recurrence)[2])
            memory = pointwise(operator.add, memory, cell.split(cell.bias)[2])
        return [pointwise(lambda z, p, q, old: (1 - z) * cell.gate(1, p + q) + z * old, update, fed[2], memory, h)]

    operands = x, weight, recurrence, bias, lengths
    kind = "gru" if linear_before_reset else "gru_reset_first"
    return _layer(step, kind, 3, ["Sigmoid", "Tanh"], operands, [initial_h], site, **attributes)


@op("LSTM")
def lstm(
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    site: Site,
    **attributes: Any,
) -> list[Value]:
    def peeping(cell: _Cell, gate: int, total: Value, c: Value) -> Value:
        if peepholes is None:
            return total
        return pointwise(lambda t, state, p: t + state * p, total, c, cell.split(row(peepholes, cell.number))[gate])

    def step(cell: _Cell, weighted: Value, h: Value, c: Value) -> list[Value]:
        def remember(admit: Scalar, forget: Scalar, new: Scalar, old: Scalar) -> Scalar:
            admitted = cell.gate(0, admit)
            return (1 - admitted if input_forget else cell.gate(0, forget)) * old + admitted * cell.gate(1, new)

        admit, show, forget, new = cell.mixed(weighted, h)
        c = pointwise(remember, peeping(cell, 0, admit, c), peeping(cell, 2, forget, c), new, c)
        return [pointwise(lambda o, state: cell.gate(0, o) * cell.functions[2](state), peeping(cell, 1, show, c), c), c]

    operands = x, weight, recurrence, bias, lengths
    kind = "lstm" if peepholes is None and not input_forget else None
    return _layer(step, kind, 4, ["Sigmoid", "Tanh", "Tanh"], operands, [initial_h, initial_c], site, **attributes)
