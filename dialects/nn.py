"""The `nn` dialect: the tensor ops that have a fast schedule, and weights by name.

Shapes are in ONNX's logical order. Biases, scales and activations are separate `linalg` ops.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from texelc.dialects.attributes import get
from texelc.dialects.bindings import ext, ir
from texelc.dialects.custom import check_definition, definition_of
from texelc.dialects.types import Shape, dtype_of, is_float, shape_of, tensor_type
from texelc.dialects.verify import Complaints, verifier

Operand = ext.Operand[ir.RankedTensorType]
Result = ext.Result[ir.RankedTensorType]


class Dialect(ext.Dialect, name="nn"):
    pass


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))


def _check_window(op: ir.OpView, kernel: Shape) -> Complaints:
    source, result = shape_of(op.input), shape_of(op.output)
    strides, dilations, pads = (get(op, name) for name in ("strides", "dilations", "pads"))
    rank = len(source) - 2
    if {len(kernel), len(strides), len(dilations), len(pads), len(result) - 2} != {rank}:
        yield f"needs a kernel size, stride, dilation and pad for each of its {rank} spatial axes"
    if min((*kernel, *strides, *dilations), default=1) < 1:
        yield "needs positive kernel sizes, strides and dilations"
    if source[0] != result[0]:
        yield "cannot change the batch size"


def _check_rows(op: ir.OpView) -> Complaints:
    if op.input.type != op.output.type or not is_float(dtype_of(op.input)):
        yield "needs one floating-point type for input and result"
    if not 0 <= get(op, "axis") < len(shape_of(op.input)):
        yield f"has no axis {get(op, 'axis')}"


NOT_FINITE = "texelc.not_finite"


class WeightOp(Dialect.Operation, name="weight", traits=[ext.Pure]):
    """A constant in the weight store. No finite element is larger in magnitude than `bound`.

    It has the attribute `NOT_FINITE` if it holds NaN or an infinity.
    """

    key: ir.StringAttr
    bound: ir.FloatAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        if not get(self, "key"):
            yield "needs a key"


_DERIVATIONS = {
    "number": 0,
    "phases": 1,
    "interleave": 1,
    **dict.fromkeys(("reshape", "transpose", "broadcast", "cast", "sum", "unpack", "int4 scales", "int8 scales"), 1),
    **dict.fromkeys(("concat", "add", "mul", "div", "int4 codes", "int8 codes"), 2),
}
"""Each kind of `nn.derive` takes so many operands."""


class DeriveOp(Dialect.Operation, name="derive", traits=[ext.Pure]):
    """A constant made from up to two others. It is evaluated on the host, when the artifact is written.

    `axes` holds what the kind needs: axes, the value of a "number", the bits of each code that "unpack" finds in its
    bytes, the levels that "int4 scales" tries, or how often the pixels repeat for which "phases" makes filters. "cast"
    and "sum" take integers as signed. "interleave" takes the columns of the left and the right half in turn.
    """

    lhs: Operand | None
    rhs: Operand | None
    kind: ir.StringAttr
    axes: ir.ArrayAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        if _DERIVATIONS.get(get(self, "kind")) != len(self.operands):
            yield "must be a reshape or transpose of one constant, or a concat, add or mul of two, or the like"
        if not all(is_constant(operand) for operand in self.operands):
            yield "needs constant operands"


def is_constant(value: ir.Value) -> bool:
    return isinstance(value.owner, WeightOp | DeriveOp)


ROUNDS_INPUT = "texelc.rounds_input"


class DequantizeOp(Dialect.Operation, name="dequantize", traits=[ext.Pure]):
    """`(codes - zero - zeros) · scales`. A scale that is left out is 1. Integer zeros are `signed` as the codes are.

    Along each axis, `scales` and `zeros` have either one element, or one for each run of `blocks[axis]` codes.
    With the attribute `ROUNDS_INPUT`, a product with this weight may round its other operand to blocks of 8 bits.
    """

    codes: Operand
    scales: Operand | None
    zeros: Operand | None
    zero: ir.IntegerAttr
    signed: ir.IntegerAttr
    blocks: ir.ArrayAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        shape, blocks = shape_of(self.codes), get(self, "blocks")
        if is_float(dtype_of(self.codes)) or shape != shape_of(self.output):
            yield "needs integer codes of the shape of its result"
        if len(blocks) != len(shape) or min(blocks, default=1) < 1:
            yield "needs a positive block for each axis"
        for sizes in map(shape_of, list(self.operands)[1:]):
            counts = zip(sizes, shape, blocks, strict=False)
            if len(sizes) != len(shape) or any(size not in (1, -(-whole // block)) for size, whole, block in counts):
                yield f"cannot spread {sizes} over {shape} in blocks of {blocks}"


class QuantizeOp(Dialect.Operation, name="quantize", traits=[ext.Pure]):
    """`round(input / scale) + zero`, with ties to even, saturated to a `signed` or an unsigned byte."""

    input: Operand
    scale: ir.FloatAttr
    zero: ir.IntegerAttr
    signed: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        types = dtype_of(self.input), dtype_of(self.output)
        if types != ("float32", "int8") or shape_of(self.input) != shape_of(self.output):
            yield "takes f32 to i8 of the same shape"


class ReshapeOp(Dialect.Operation, name="reshape", traits=[ext.Pure]):
    """The same elements in the same row-major order."""

    input: Operand
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        before, after = ((prod(shape_of(value)), dtype_of(value)) for value in (self.input, self.output))
        if before != after:
            yield "must keep the number and type of elements"


BYTES = "texelc.bytes"
"""A product with this attribute multiplies unsigned bytes by signed ones, four channels at a time, into i32."""


def _check_bytes(op: ir.OpView, channels: int) -> Complaints:
    types = [dtype_of(value) for value in (*op.operands, op.output)]
    if BYTES in op.attributes and (types != ["int8", "int8", "int32"] or channels % 4):
        yield f"with {BYTES} needs i8 operands whose channels come in fours, and an i32 result"


class ConvOp(Dialect.Operation, name="conv", traits=[ext.Pure]):
    """Convolves `[N, G·I, *spatial]` with a `[G, O, I, *kernel]` weight into `[N, G·O, *spatial]`.

    `pads` are the leading pads; the result's shape implies the trailing ones. The input is zero outside its
    shape. Integer operands are signed, and are widened to the result's type. With an integer result, float operands
    promise to hold whole numbers whose partial sums float32 holds exactly.
    """

    input: Operand
    weight: Operand
    strides: ir.ArrayAttr
    dilations: ir.ArrayAttr
    pads: ir.ArrayAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        source, weight, result = (shape_of(value) for value in (self.input, self.weight, self.output))
        if len(source) < 2 or len(weight) != len(source) + 1:
            yield "needs an input [N, C, ...] and a weight [G, O, I, ...]"
        yield from _check_window(self, weight[3:])
        if (source[1], result[1]) != (weight[0] * weight[2], weight[0] * weight[1]):
            yield f"cannot take {source[1]} channels to {result[1]} with a weight of shape {weight}"
        yield from _check_bytes(self, weight[2])


class PoolOp(Dialect.Operation, name="pool", traits=[ext.Pure]):
    """The "max" or "sum" of the part of each window that lies inside the input. Integers are signed."""

    input: Operand
    kind: ir.StringAttr
    kernel: ir.ArrayAttr
    strides: ir.ArrayAttr
    dilations: ir.ArrayAttr
    pads: ir.ArrayAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        if get(self, "kind") not in ("max", "sum"):
            yield 'must be of kind "max" or "sum"'
        yield from _check_window(self, get(self, "kernel"))
        if shape_of(self.input)[1] != shape_of(self.output)[1]:
            yield "cannot change the number of channels"


class MatmulOp(Dialect.Operation, name="matmul", traits=[ext.Pure]):
    """`[*batch, M, K]` times `[*batch, K, N]`, with broadcast batches. Integers are as for `nn.conv`."""

    lhs: Operand
    rhs: Operand
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        lhs, rhs, result = (shape_of(value) for value in (self.lhs, self.rhs, self.output))
        if (
            min(len(lhs), len(rhs)) < 2
            or (lhs[-1], lhs[-2], rhs[-1]) != (rhs[-2], *result[-2:])
            or not all(_broadcasts(operand[:-2], result[:-2]) for operand in (lhs, rhs))
        ):
            yield f"cannot multiply {lhs} by {rhs} into {result}"
        yield from _check_bytes(self, lhs[-1])


class SoftmaxOp(Dialect.Operation, name="softmax", traits=[ext.Pure]):
    """Softmax along one axis, or its logarithm."""

    input: Operand
    axis: ir.IntegerAttr
    log: ir.IntegerAttr
    output: Result

    verify_invariants = verifier(_check_rows)


class NormOp(Dialect.Operation, name="norm", traits=[ext.Pure]):
    """`d / sqrt(mean(d²) + epsilon)` along one axis, where `d` is the input, less its mean if `center`."""

    input: Operand
    axis: ir.IntegerAttr
    epsilon: ir.FloatAttr
    center: ir.IntegerAttr
    output: Result

    verify_invariants = verifier(_check_rows)


class FoldedNormOp(Dialect.Operation, name="folded_norm", traits=[ext.Pure]):
    """Does as `nn.norm` along the last axis, for the product in its dispatch.

    If it is to `center`, then `sums` has the sum of each column of that product's weight, as the weight is stored.
    Its `nn.result` number 1 has two numbers for each row: the mean, and the factor that normalises the row.
    """

    input: Operand
    sums: Operand | None
    epsilon: ir.FloatAttr
    center: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        if self.input.type != self.output.type or dtype_of(self.input) != "float32":
            yield "needs one type of f32 for input and result"
        if bool(get(self, "center")) != (self.sums is not None and len(shape_of(self.sums)) == 1):
            yield "needs a vector of sums if it is to center, and else none"


def _check_summary(op: ir.OpView) -> Complaints:
    if get(op, "kind") not in ("norm", "rms", "softmax", "log_softmax"):
        yield f"has the unknown kind {get(op, 'kind')!r}"
    if get(op, "span") < 1 or dtype_of(op.output) not in ("float32", "float64"):
        yield "needs a positive span, and a result of f32 or f64"


class SummariseOp(Dialect.Operation, name="summarise", traits=[ext.Pure]):
    """Gives two numbers for each part of `span` elements along an axis: all the first ones, then all the second.

    For a "norm" they are the mean and the sum of squared distances from it; for "rms" the mean counts as 0. For a
    "softmax" or "log_softmax" they are the peak and `Σ exp(x - peak) - 1`. The last part may be short.
    """

    input: Operand
    kind: ir.StringAttr
    axis: ir.IntegerAttr
    span: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_summary(self)
        shape, axis = list(shape_of(self.input)), get(self, "axis")
        if not 0 <= axis < len(shape):
            yield f"has no axis {axis}"
        shape[axis] = 2 * -(-shape[axis] // get(self, "span"))
        if tuple(shape) != shape_of(self.output):
            yield f"needs a result of shape {tuple(shape)}"


class MergeSummariesOp(Dialect.Operation, name="merge_summaries", traits=[ext.Pure]):
    """Merges over `axes` what `nn.summarise` gave along the last of them, for an axis of `length`.

    That axis then holds a shift and a factor. A norm is `(x - shift) · factor`, a softmax `exp(x - shift) · factor`,
    and its logarithm `x - shift - factor`.
    """

    input: Operand
    kind: ir.StringAttr
    axes: ir.ArrayAttr
    span: ir.IntegerAttr
    length: Any
    epsilon: ir.FloatAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_summary(self)
        shape, axes = shape_of(self.input), get(self, "axes")
        if not axes or not set(axes) <= set(range(len(shape))):
            yield f"has no axes {list(axes)}"
        if shape[axes[-1]] != 2 * -(-get(self, "length") // get(self, "span")):
            yield "needs two numbers for each part"
        merged = tuple(2 if axis == axes[-1] else 1 if axis in axes else size for axis, size in enumerate(shape))
        if merged != shape_of(self.output):
            yield f"needs a result of shape {merged}"


def _check_runs(op: ir.OpView) -> Complaints:
    shape, run, keep = shape_of(op.input), get(op, "run"), get(op, "keep")
    if len(shape) != 2 or {dtype_of(op.input), dtype_of(op.output)} != {"int64"}:
        yield "needs a matrix of i64 keys"
    if not 0 < keep <= run or shape_of(op.output) != (shape[0], -(-shape[1] // run) * keep):
        yield f"cannot keep {keep} of every {run} keys of {shape} in {shape_of(op.output)}"


class SortOp(Dialect.Operation, name="sort", traits=[ext.Pure]):
    """Gives the `keep` least of each `run` consecutive keys in a row, in order. The greatest i64 fills a short run."""

    input: Operand
    run: ir.IntegerAttr
    keep: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_runs(self)
        if get(self, "run") < 2 or get(self, "run").bit_count() != 1:
            yield "needs a run that is a power of two, from 2"


class MergeOp(Dialect.Operation, name="merge", traits=[ext.Pure]):
    """Does what `nn.sort` does, where each half of a run is sorted already."""

    input: Operand
    run: ir.IntegerAttr
    keep: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_runs(self)
        if get(self, "run") % 2:
            yield "needs a run of two equal halves"


class SuppressOp(Dialect.Operation, name="suppress", traits=[ext.Pure]):
    """Marks with 1 the boxes of each row that overlap no earlier marked one by more than `threshold`.

    `boxes` is `[rows, 4, count]`, with the lower edges before the upper ones. Only the first `candidates` of each row
    take part, and at most `limit` are marked. An overlap is the area that two boxes share over the area of both.
    """

    boxes: Operand
    candidates: Operand
    limit: Operand
    threshold: Operand
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        shape = shape_of(self.output)
        wanted = [(*shape[:1], 4, *shape[1:]), shape[:1], (1,), (1,)]
        if len(shape) != 2 or list(map(shape_of, self.operands)) != wanted:
            yield "needs boxes of [rows, 4, count] for a result of [rows, count], a number for each row, and two more"
        if [dtype_of(each) for each in (*self.operands, self.output)] != [
            "float32",
            "int32",
            "int32",
            "float32",
            "int32",
        ]:
            yield "needs f32 boxes and threshold, and i32 for the rest"


CELLS = {"rnn": (1, 1), "gru": (3, 1), "gru_reset_first": (3, 1), "lstm": (4, 2)}
"""Each kind of recurrent cell has so many gates, and so many states."""


class RecurrentOp(Dialect.Operation, name="recurrent", traits=[ext.Pure]):
    """Takes all steps of a recurrent layer that has ONNX's default activations and order of gates.

    `weighted` is `[steps, batch, directions, gates, hidden]`. It holds the inputs' products with all biases but that
    of a GRU's last gate, `bias`. `recurrence` is `[directions, gates, hidden, hidden]`, with the summed axis last, and
    `initial` is `[states, directions, batch, hidden]`. The result has each step's output and then the last states.
    A second direction runs backwards, as does a single one with `backward`.
    """

    weighted: Operand
    recurrence: Operand
    bias: Operand
    initial: Operand
    lengths: Operand
    cell: ir.StringAttr
    backward: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        if get(self, "cell") not in CELLS or len(shape_of(self.weighted)) != 5:
            yield f"needs weighted inputs of 5 axes, and one of the cells {', '.join(CELLS)}"
            return
        (steps, batch, ways, _, hidden), (gates, states) = shape_of(self.weighted), CELLS[get(self, "cell")]
        wanted = [(steps, batch, ways, gates, hidden), (ways, gates, hidden, hidden), (ways, hidden)]
        wanted += [(states, ways, batch, hidden), (batch,), (steps + states, ways, batch, hidden)]
        if list(map(shape_of, (*self.operands, self.output))) != wanted:
            yield f"needs operands and a result of the shapes {wanted}"


GUARDED = "texelc.guarded"
MASKED = "texelc.masked"
CAP = "texelc.cap"
HIDING = -1e30
"""Adding a number at or below this to any ordinary score gives that number."""
SPAN_QUERIES = 16


def check_attention(op: ir.OpView) -> Complaints:
    query, key, value, result = (shape_of(v) for v in (op.query, op.key, op.value, op.output))
    if (
        min(len(query), len(key), len(value)) < 2
        or (query[-1], key[-2], query[-2], value[-1]) != (key[-1], value[-2], *result[-2:])
        or not all(_broadcasts(operand[:-2], result[:-2]) for operand in (query, key, value))
    ):
        yield f"cannot attend with {query} over {key} and {value} into {result}"
    if op.bias is not None and not _broadcasts(shape_of(op.bias), (*result[:-1], key[-2])):
        yield "needs a bias that broadcasts to the scores"


class AttentionOp(Dialect.Operation, name="attention", traits=[ext.Pure]):
    """`softmax(scale · query · keyᵀ + bias) · value` on `[*batch, length, depth]`, with broadcast batches.

    With the attribute `GUARDED`, a query whose weights are NaN, as when it sees no key, gives zeros.
    With `MASKED`, a bias at or below `HIDING` replaces its score, so that a hidden key may be NaN or infinite.
    With a `CAP`, a score is `cap · tanh(scale · query · keyᵀ)` before its bias.

    `spans` tells of the bias, so that a kernel may skip work. For each `SPAN_QUERIES` of its rows it has four numbers:
    those rows hide all keys but the last so many; they hide all from this one on; and their bias is zero from this
    key up to that one.
    """

    query: Operand
    key: Operand
    value: Operand
    bias: Operand | None
    spans: Operand | None
    scale: ir.FloatAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from check_attention(self)
        if self.spans is not None and (
            self.bias is None or shape_of(self.spans)[-1:] != (4,) or dtype_of(self.spans) != "int32"
        ):
            yield "takes spans only beside a bias, as rows of four i32"


class ScatterOp(Dialect.Operation, name="scatter", traits=[ext.Pure]):
    """`input`, with each of `updates` combined into the row that `positions` names. An update keeps its column.

    The last two axes of each operand are rows and columns. `positions` may have one column, which then serves all.
    `kind` is "set", "add", "mul", "max" or "min". Updates to one element apply in order, and a position outside the
    input is skipped. Integers are signed.
    """

    input: Operand
    positions: Operand
    updates: Operand
    kind: ir.StringAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        if get(self, "kind") not in ("set", "add", "mul", "max", "min"):
            yield f"has the unknown kind {get(self, 'kind')!r}"
        if self.input.type != self.output.type or dtype_of(self.updates) != dtype_of(self.input):
            yield "needs an input, updates and result of one element type"
        shape, positions, updates = map(shape_of, self.operands)
        if positions not in (updates, (*updates[:-1], 1)) or dtype_of(self.positions) != "int32":
            yield "needs one i32 position for each update, or for each row of them"
        if len(shape) < 2 or len(updates) != len(shape) or (*shape[:-2], updates[-2], shape[-1]) != updates:
            yield "needs updates that differ from the input in their number of rows alone"


class WriteRowsOp(Dialect.Operation, name="write_rows", traits=[ext.Pure]):
    """Writes `rows` into a `state` along `axis`, from the row in `starts`. That has one i32, or one for each of axis 0.

    The result must be an output that runs in place. Its other rows are what the caller's memory holds.
    It may have two further results, which can undo it: the rows that it writes over, and where each run of them starts.
    """

    rows: Operand
    starts: Operand
    axis: ir.IntegerAttr
    state: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        rows, result, axis = shape_of(self.rows), shape_of(self.output), get(self, "axis")
        if not 0 <= axis < len(rows) or rows[:axis] + rows[axis + 1 :] != result[:axis] + result[axis + 1 :]:
            yield f"cannot write {rows} into {result} along axis {axis}"
        if dtype_of(self.starts) != "int32" or shape_of(self.starts) not in ((1,), rows[:1]):
            yield "needs one i32 start, or one for each index of the first axis"


class CheckOp(Dialect.Operation, name="check", traits=[ext.Pure]):
    """Gives `value`, in the body of a `linalg.generic`. The run fails if it is ever computed where `holds` is false.

    `kind` is "index" or "overflow". For an index, `rule` ends the sentence "the index 7 ...".
    """

    value: ext.Operand[Any]
    holds: ext.Operand[ir.IntegerType]
    kind: ir.StringAttr
    rule: ir.StringAttr
    output: ext.Result[Any]

    @verifier
    def verify_invariants(self) -> Complaints:
        if self.value.type != self.output.type or dtype_of(self.holds) != "bool":
            yield "needs a value of the type of its result, and an i1"
        if get(self, "kind") != ("overflow" if is_float(dtype_of(self.value)) else "index"):
            yield 'needs the kind "index" for an integer, and "overflow" for a float'


class ExpressionOp(Dialect.Operation, name="expression", traits=[ext.Pure]):
    """A user's OpenCL expression, on f32 in the body of a `linalg.generic` and on vectors of it in a kernel."""

    inputs: Sequence[ext.Operand[Any]]
    definition: ir.DictAttr
    output: ext.Result[Any]

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from check_definition(self, len(self.operands))
        if dtype_of(self.output) != "float32" or {value.type for value in self.operands} != {self.output.type}:
            yield "needs inputs and a result of one type, f32 or a vector of it"


class ResultOp(Dialect.Operation, name="result", traits=[ext.Pure]):
    """A further result of the op that gives `first`. The bindings allow no list of results whose types differ."""

    first: Operand
    number: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        owner, number = self.first.owner, get(self, "number")
        if getattr(owner, "name", "") in ("nn.write_rows", "nn.write_lines") and number in (1, 2):
            rows = shape_of(owner.rows)
            wanted = owner.rows.type if number == 1 else tensor_type(rows[: get(owner, "axis", 1)], "int32")
            if self.output.type != wanted:
                yield f"must be {wanted}, but is {self.output.type}"
            return
        if isinstance(owner, FoldedNormOp) and number == 1:
            if self.output.type != (wanted := tensor_type((*shape_of(self.first)[:-1], 2), "float32")):
                yield f"must be {wanted}, but is {self.output.type}"
            return
        if not isinstance(owner, CustomOp) or not 0 < number < len(definition_of(owner).outputs):
            yield f"needs the first result of an op that has a result number {number}"
        defined = definition_of(owner).outputs[number]
        if tensor_type(defined.shape, defined.dtype) != self.output.type:
            yield f"is defined as {defined.dtype}{list(defined.shape)}, but is {self.output.type}"


class OperandOp(Dialect.Operation, name="operand"):
    """An input of the `nn.custom` around it. The bindings allow no list of operands whose types differ."""

    input: Operand

    @verifier
    def verify_invariants(self) -> Complaints:
        if self.operation.parent.name != "nn.custom":
            yield "must be inside an 'nn.custom'"


class CustomOp(Dialect.Operation, name="custom", traits=[ext.Pure, ir.NoTerminatorTrait]):
    """A user's OpenCL kernel or Python function. `nn.result` gives the outputs after the first."""

    definition: ir.DictAttr
    output: Result
    inputs: ir.Region

    @verifier
    def verify_invariants(self) -> Complaints:
        inner = [op for block in self.regions[0].blocks for op in block.operations]
        if len(self.regions[0].blocks) != 1 or not all(isinstance(op, OperandOp) for op in inner):
            yield "needs one block that holds only 'nn.operand'"
        yield from check_definition(self, len(inner))
        definition = definition_of(self)
        if not definition.outputs or not (definition.function or (definition.kernel and definition.global_size)):
            yield "needs an output, and a function or a kernel with its launch size"
        values = [*(op.input for op in inner), self.output]
        for each, value in zip(definition.inputs + definition.outputs, values, strict=False):
            if tensor_type(each.shape, each.dtype) != value.type:
                yield f"defines {each.name} as {each.dtype}{list(each.shape)}, but it is {value.type}"
