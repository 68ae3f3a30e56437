"""Under the option `batches`, turns the model for one state into the model for many, each of its own length.

    attention(q: 9x1x64, cache: 3x{past}x64)    ->    ragged_attention(q: {states}x9x1x64, lines of a pool, lengths)

Whatever differs between states gains a first axis, so a product with a weight reads that once for all. The sizes that
set a run's new rows are common to the batch. The others are ragged: a state has its own, and tensors are padded to the
greatest. Each input of the state becomes a pool, and a last input has each state's sizes and its lines in the pools.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from texelc.compiler.batching.padding import Padding
from texelc.compiler.batching.pools import Pool
from texelc.compiler.batching.rules import Batcher, refuse
from texelc.compiler.ir import ops
from texelc.compiler.ir.module import (
    BATCH,
    GENERALITY,
    HIDDEN,
    STATE,
    body_of,
    create_return,
    generality_of,
    main_of,
    options_of,
    ports_of,
    set_ports,
    state_of,
    update_signature,
)
from texelc.compiler.ir.quantized import Quantized
from texelc.compiler.ir.rewriting import erase_unused
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, describe, dtype_of, shape_of, tensor_type
from texelc.runtime import state_layout
from texelc.runtime.format.layouts import MAX_ELEMENTS
from texelc.runtime.format.plan import Batch, Port
from texelc.runtime.format.signature import Carried
from texelc.runtime.sizes.dim import Size, size_of, symbol, symbols_in

TYPICAL_STATES, TYPICAL_LENGTH = 16, 512
"""The kernels are chosen for a batch of so many states of this length, which each take one token."""


def _rows_of_products(block: ir.Block) -> list[Size]:
    """Returns how many rows each product with a weight has."""
    products = (op for op in block.operations if isinstance(op, nn.ConvOp | nn.MatmulOp))
    weighted = (op for op in products if nn.is_constant(op.operands[1]) or Quantized.weight(op.operands[1]))
    return [ops.elements(op.result) // shape_of(op.result)[ops.traits_of(op).channel_axis or 0] for op in weighted]


def _describe(block: ir.Block, inputs: Sequence[Port], state: Sequence[Carried]) -> Batch:
    shapes, every = {port.name: port.shape for port in inputs}, symbols_in(n for port in inputs for n in port.shape)
    lengths = set(symbols_in(shapes[each.input][each.axis or 0] for each in state if each.has_rows))
    rows = [each for each in dict.fromkeys(_rows_of_products(block)) if lengths.isdisjoint(symbols_in([each]))]
    written = [size for op in block.operations if isinstance(op, nn.WriteRowsOp) for size in shape_of(op.rows)]
    widths = [state_layout.line_width(each, shapes[each.input]) for each in state]
    common = [each for each in symbols_in([*rows, *written, *widths]) if each not in lengths]
    return Batch(tuple(map(size_of, common)), tuple(size_of(each) for each in every if each not in common), tuple(rows))


def _typical(batch: Batch, kinds: Sequence[int]) -> dict[str, int]:
    sizes = {each.name: max(each.low, 1) for each in symbols_in(batch.common)}
    sizes |= {each.name: min(max(each.low, TYPICAL_LENGTH), each.high) for each in symbols_in(batch.ragged)}
    sizes |= dict.fromkeys(map(state_layout.lines_symbol, kinds), TYPICAL_STATES * TYPICAL_LENGTH)
    return sizes | {state_layout.COUNT: TYPICAL_STATES}


def run(module: ir.Module) -> None:
    main = main_of(module)
    if not options_of(module).batches or not (state := state_of(main)):
        return
    block = body_of(main)
    arguments, original, terminator = list(block.arguments), list(block.operations)[:-1], block.operations[-1]
    inputs = ports_of(main, "inputs", [describe(each.type) for each in arguments])
    outputs = ports_of(main, "outputs", [describe(each.type) for each in terminator.operands])
    batch = _describe(block, inputs, state)
    ragged = symbols_in(batch.ragged)
    count, kinds = symbol(state_layout.COUNT, 1, state_layout.MAX_STATES), state_layout.kinds(state)
    carried = {name: number for number, each in enumerate(state) for name in (each.input, each.output)}

    def argument(shape: Shape, dtype: str) -> Tensor:
        return Tensor(block.add_argument(tensor_type(shape, dtype), main.location), shape, dtype)

    def shape_for(port: Port) -> Shape:
        if (number := carried.get(port.name)) is None:
            return count, *port.shape
        lines = symbol(state_layout.lines_symbol(kinds[number]), 1, MAX_ELEMENTS)
        return lines, state_layout.line_width(state[number], port.shape)

    fed = {port.name: argument(shape_for(port), dtype_of(old)) for port, old in zip(inputs, arguments, strict=True)}
    padding = Padding(argument((count, len(ragged) + 2 * (max(kinds) + 1)), "int32"), ragged)
    known: dict[Hashable, Tensor] = {}
    pools = [Pool(padding, each, n, fed[each.input], len(ragged) + 2 * kinds[n], known) for n, each in enumerate(state)]
    batcher = Batcher(padding, pools)
    with ir.InsertionPoint.at_block_begin(block), main.location:
        for port, old in zip(inputs, arguments, strict=True):
            batcher.batched[old] = (
                pools[carried[port.name]].read(port.shape) if port.name in carried else fed[port.name]
            )
    for op in original:
        batcher.add(op)

    journals, results = {name for each in state for name in each.journal}, []
    with ir.InsertionPoint(terminator), main.location:
        for port, value in zip(outputs, terminator.operands, strict=True):
            if port.name in journals or (port.name in carried and not all(port.shape)):
                results.append(batcher.batched.get(value) or Tensor.of(value))
            elif port.name in carried:
                results.append(batcher.written.get(value) or pools[carried[port.name]].write(batcher.spread(value)))
            else:
                results.append(batcher.spread(value))
        create_return([each.value for each in results])
    _check_kinds(list(zip(outputs, terminator.operands, strict=True)), carried, kinds)
    terminator.erase()
    erase_unused(block)
    for _ in arguments:
        block.erase_argument(0)
    update_signature(main, [each.value.type for each in results])
    table = Port(f"{HIDDEN}sizes and lines", "int32", padding.table.shape)
    set_ports(
        main,
        [*(Port(port.name, port.dtype, fed[port.name].shape) for port in inputs), table],
        [replace(port, shape=new.shape, layout=None) for port, new in zip(outputs, results, strict=True)],
    )
    put(main, STATE, [replace(each, axis=None, grows=False) for each in state])
    put(main, BATCH, batch)
    put(module.operation, GENERALITY, replace(generality_of(module), typical=_typical(batch, kinds), serves_all=False))


def _check_kinds(outputs: Sequence[tuple[Port, ir.Value]], carried: dict[str, int], kinds: Sequence[int]) -> None:
    """The tensors of one kind lie at the same lines of their pools, so either all move in a run, or none does."""
    stays: dict[int, bool] = {}
    for port, value in outputs:
        if port.name in carried and stays.setdefault(kinds[carried[port.name]], own := port.stays) != own:
            refuse(value.owner, f'only some of the tensors that are like "{port.name}" are updated in place')
