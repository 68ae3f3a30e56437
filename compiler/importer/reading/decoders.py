"""Finds what a decoder's graph does with its state, and where it can skip all positions but the last."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from texelc.compiler.importer.reading.nodes import Graph, Node, reads_of
from texelc.compiler.ir.module import HIDDEN
from texelc.compiler.settings.options import Options
from texelc.runtime.common.errors import OptionError
from texelc.runtime.format import feeds
from texelc.runtime.format.signature import Carried, Declared, Signature

_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")
"""These ops append to keys and values of `[batch, heads, length, depth]`."""
_PRODUCTS = ("MatMul", "MatMulNBits")
_MOVES = frozenset(
    """Cast CastLike Concat Expand Flatten Gather Identity Pad Reshape Slice Split Squeeze TensorScatter Tile
    Transpose Unsqueeze""".split()  # noqa: SIM905
)
_SCALINGS = ("Add", "Div", "Mul", "Neg", "Sub", "Where")
_AVERAGING = (*_ATTENTION, *_PRODUCTS, "Conv", "Einsum", "FusedMatMul", "Gemm")
"""These ops mix so many elements that it does not matter if each was rounded to half."""
_NAMINGS = (("past_key_values", "present"), ("past", "present"))


@dataclass(frozen=True)
class StateUse:
    carried: Carried
    writers: frozenset[Node]
    """These nodes make the output from the input, and may do so in the input's own memory."""
    nodes: tuple[str, ...] = ()
    """These nodes make the output, or lie between the input and the nearest products."""
    bears_half: bool = False
    """Only products read it."""
    has_placeholder: bool = False
    """A branch gives a constant for the output. An empty one means "as it was", as in Whisper's merged decoder."""


def _producers(graph: Graph, name: str) -> Iterator[tuple[Graph, Node]]:
    """Yields the nodes that may compute a tensor, looking through Identity and into each branch of an If."""
    for node in graph.nodes:
        if name not in node.outputs:
            continue
        if node.op_type == "If":
            for branch in node.subgraphs:
                yield from _producers(branch, branch.outputs[node.outputs.index(name)])
        elif node.op_type == "Identity":
            yield from _producers(graph, node.inputs[0])
        else:
            yield graph, node


def _readers(graph: Graph, name: str) -> list[Node]:
    return [node for node in graph.nodes if node.op_type != "Shape" and name in reads_of(node)]


def _paired_by_name(signature: Signature) -> dict[str, str]:
    outputs = {each.name for each in signature.outputs}
    names = ((each.name, each.name.replace(*naming, 1)) for each in signature.inputs for naming in _NAMINGS)
    if pairs := {name: output for name, output in names if output != name and output in outputs}:
        return pairs
    raise OptionError(
        'state="auto" found no input named "past..." with an output named "present...": '
        'name the pairs, as in state={"input": "output"}'
    )


def _checked_pairs(signature: Signature, state: object) -> Mapping[str, str]:
    if isinstance(state, str) and state == "auto":
        return _paired_by_name(signature)
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in (*state, *state.values())):
        raise OptionError(f'state must be "auto" or a dict from input names to output names, not {state!r:.80}')
    for names, ports, side in (state, signature.inputs, "input"), (state.values(), signature.outputs, "output"):
        known = [each.name for each in ports]
        if unknown := [name for name in names if name not in known]:
            raise OptionError(f'state names the {side} "{unknown[0]}", but the model has only {feeds.quoted(known)}')
    if len(set(state.values())) < len(state):
        raise OptionError("state pairs one output with two inputs")
    return state


def _appending_axis(node: Node, rank: int) -> int | None:
    """Returns the axis along which a node joins other rows to an operand of this rank."""
    if node.op_type == "Concat" and rank:
        return node.attributes["axis"] % rank
    return rank - 2 if node.op_type in _ATTENTION and rank in (4, 5) else None


def _growing_axis(node: Node, past: Declared) -> int | None:
    """Returns the axis along which a node adds rows after those of `past`, if the model leaves that open."""
    shape = past.shape or ()
    is_plain = node.inputs[0] == past.name if node.op_type == "Concat" else len(shape) == 4
    axis = _appending_axis(node, len(shape)) if is_plain else None
    return None if axis is None or isinstance(shape[axis], int) else axis


def _downstream(graph: Graph, name: str, passes: Callable[[Node], bool]) -> Iterator[tuple[Node, str]]:
    """Yields each node that reads a tensor, or what nodes that `passes` make of it, with the name that it reads."""
    reached = {name}
    for node in graph.nodes:
        for read in sorted(reached.intersection(reads_of(node))) if node.op_type not in ("Shape", "Size") else ():
            if node.op_type != "If":
                yield node, read
                reached.update(filter(None, node.outputs if passes(node) else ()))
                continue
            for branch in node.subgraphs:
                yield from (inner := list(_downstream(branch, read, passes)))
                made = {read, *(each for reader, _ in inner if passes(reader) for each in reader.outputs)}
                reached.update(outer for outer, own in zip(node.outputs, branch.outputs, strict=False) if own in made)


def _joined_axis(graph: Graph, past: Declared) -> int | None:
    """Returns the open axis of `past` to which other rows are joined, after any ops that keep its axes."""
    shape = past.shape or ()
    orders: dict[str, Sequence[int]] = {past.name: range(len(shape))}

    def keeps_axes(node: Node) -> bool:
        return node.op_type in ("Cast", "CastLike", "Gather", "Identity", "Slice", "Transpose", *_SCALINGS)

    for node, read in _downstream(graph, past.name, keeps_axes):
        order = orders.get(read, range(len(shape)))
        if (axis := _appending_axis(node, len(shape))) is not None and not isinstance(shape[order[axis]], int):
            return order[axis]
        moved = node.attributes.get("perm", range(len(shape))[::-1]) if node.op_type == "Transpose" else None
        if moved is not None and sorted(moved) != list(range(len(shape))):
            return None
        orders |= dict.fromkeys(node.outputs, order if moved is None else [order[each] for each in moved])
    return None


def _unnamed_axis(past: Declared, known: set[object]) -> int | None:
    """Returns the last open axis, after the batch, whose size no other input gives."""
    axes = (
        axis for axis, size in enumerate(past.shape or ()) if axis and not isinstance(size, int) and size not in known
    )
    return max(axes, default=None)


def _has_placeholder(graph: Graph, name: str, varying: Collection[str]) -> bool:
    """Tells whether a branch of an If gives a tensor that depends on none of the `varying` names."""
    node = next((node for node in graph.nodes if name in node.outputs), None)
    if node is None or node.op_type != "If":
        return node is not None and node.op_type == "Identity" and _has_placeholder(graph, node.inputs[0], varying)
    for branch in node.subgraphs:
        own = branch.outputs[node.outputs.index(name)]
        captured = [each for each in branch.captures if not graph.sources_of(each).isdisjoint(varying)]
        if branch.sources_of(own).isdisjoint(captured) or _has_placeholder(branch, own, captured):
            return True
    return False


def _use_of(graph: Graph, past: Declared, output: str, pairs: Mapping[str, str], known: set[object]) -> StateUse:
    name, producers = past.name, list(_producers(graph, output))
    found = [(inner, node) for inner, node in producers if name in node.inputs]
    axes = [axis for _, node in found if (axis := _growing_axis(node, past)) is not None]
    # All but Concat may write over old rows, which nothing else may then read.
    writers = [node for inner, node in found if node.op_type == "Concat" or _readers(inner, name) == [node]]
    recurs = not axes and any(
        pairs.keys() & inner.sources_of(each) for inner, node in producers for each in node.outputs
    )
    # It starts with no rows only if the graph adds some, or writes them all anew. A name alone shows neither.
    axis = axes[0] if axes else _joined_axis(graph, past) if recurs else _unnamed_axis(past, known)
    overwrites = not axes and any(node.op_type in ("TensorScatter", *_ATTENTION) for node in writers)
    journal = (f"{HIDDEN}old rows of {name}", f"{HIDDEN}offsets in {name}") if overwrites else ()
    readers = [node for node, _ in _downstream(graph, name, lambda node: node.op_type in (*_MOVES, *_SCALINGS))]
    ends = [node.op_type for node in readers if node.op_type not in (*_MOVES, *_SCALINGS)]
    return StateUse(
        Carried(name, output, axis, bool(axes), recurs, journal),
        frozenset(writers),
        tuple(dict.fromkeys(node.name for node in (*(node for _, node in producers), *readers))),
        not recurs and bool(ends) and set(ends) <= set(_AVERAGING),
        _has_placeholder(graph, output, set(graph.inputs).difference(graph.constants)),
    )


def find_state(graph: Graph, signature: Signature, state: object) -> dict[str, StateUse]:
    """Returns how each input of the option `state` is used."""
    pairs = {} if state is None else _checked_pairs(signature, state)
    inputs, outputs = ({each.name: each for each in side} for side in (signature.inputs, signature.outputs))
    known: set[object] = {size for name, each in inputs.items() if name not in pairs for size in each.shape or ()}
    for name, output in pairs.items():
        if inputs[name].shape is None or outputs[output].dtype not in ("", inputs[name].dtype):
            raise OptionError(f'"{name}" and "{output}" cannot be state: that needs a declared shape, and one type')
    return {name: _use_of(graph, inputs[name], output, pairs, known - {None}) for name, output in pairs.items()}


def with_state(signature: Signature, uses: Collection[StateUse], options: Options) -> Signature:
    """Returns the signature of the plans. No caller sees a cache, so under fp16 it may be stored in half."""
    state = {use.carried.input: use.carried for use in uses}
    in_halves = (
        use.carried for use in uses if options.precision == "fp16" and use.bears_half and not options.keeps(use.nodes)
    )
    halved = {name for each in in_halves for name in (each.input, each.output)}

    def stored(port: Declared) -> Declared:
        dtype = "float16" if port.name in halved and port.dtype == "float32" else port.dtype
        return replace(port, dtype=dtype, optional=port.optional and port.name not in state)

    inputs, outputs = (tuple(map(stored, side)) for side in (signature.inputs, signature.outputs))
    journals = (
        Declared(name, dtype, None)
        for port in inputs
        if port.name in state
        for name, dtype in zip(state[port.name].journal, (port.dtype, "int32"), strict=False)
    )
    return Signature(inputs, (*outputs, *journals), signature.metadata, tuple(state.values()))


def _final_products(graph: Graph, name: str) -> Iterator[Node]:
    """Yields the products whose rows only become those of a tensor."""
    for inner, node in _producers(graph, name):
        if len(_readers(inner, node.outputs[0])) + inner.outputs.count(node.outputs[0]) > 1:
            continue
        if node.op_type in _PRODUCTS:
            yield node
        elif node.op_type == "Cast":
            yield from _final_products(inner, node.inputs[0])
        elif node.op_type == "Add" and (bias := _bias(inner, node)) is not None:
            yield from _final_products(inner, node.inputs[1 - bias])


def _bias(graph: Graph, node: Node) -> int | None:
    """Returns which operand of a node is a constant vector."""
    constants = (graph.constants.get(name) for name in node.inputs)
    return next((number for number, each in enumerate(constants) if each is not None and each.ndim == 1), None)


def find_last_positions(graph: Graph, names: object) -> tuple[frozenset[str], frozenset[Node]]:
    """Returns the outputs of the option `last_position`, and the products that need only their last row for them."""
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise OptionError(f"last_position must be a list of output names, not {names!r:.80}")
    if unknown := [name for name in names if name not in graph.outputs]:
        raise OptionError(f'last_position names "{unknown[0]}", but the outputs are {feeds.quoted(graph.outputs[:8])}')
    products = (node for name in names if not _readers(graph, name) for node in _final_products(graph, name))
    return frozenset(names), frozenset(products)
