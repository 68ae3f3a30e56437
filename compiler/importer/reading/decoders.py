"""Finds what a decoder's graph does with its state, and where it can skip all positions but the last."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from texelc.compiler.importer.reading.nodes import Graph, Node, reads_of
from texelc.runtime.common.errors import OptionError
from texelc.runtime.format import feeds
from texelc.runtime.format.plan import Carried, Declared, Signature

_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")
"""These ops append to keys and values of `[batch, heads, length, depth]`."""
_PRODUCTS = ("MatMul", "MatMulNBits")
_NAMINGS = (("past_key_values", "present"), ("past", "present"))


@dataclass(frozen=True)
class StateUse:
    carried: Carried
    writers: frozenset[Node]
    """These nodes make the output from the input, and may do so in the input's own memory."""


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


def _growing_axis(node: Node, past: Declared) -> int | None:
    """Returns the axis along which a node adds rows to `past`, if the model leaves that open."""
    shape = past.shape or ()
    if node.op_type == "Concat" and node.inputs[0] == past.name and shape:
        axis = node.attributes["axis"] % len(shape)
    elif node.op_type in _ATTENTION and len(shape) == 4:
        axis = 2
    else:
        return None
    return None if isinstance(shape[axis], int) else axis


def _empty_axis(past: Declared, present: Declared, known: set[object]) -> int | None:
    """Guesses from names alone the axis of a cache that is written in some other way, or only once."""
    after = present.shape or ()
    for axis, size in reversed(list(enumerate(past.shape or ()))):
        is_renamed = axis < len(after) and isinstance(size, str) and after[axis] != size
        if axis and not isinstance(size, int) and size not in known and (is_renamed or "past" in past.name):
            return axis
    return None


def find_state(graph: Graph, signature: Signature, state: object) -> dict[str, StateUse]:
    """Returns how each input of the option `state` is used."""
    pairs = {} if state is None else _checked_pairs(signature, state)
    inputs, outputs = ({each.name: each for each in side} for side in (signature.inputs, signature.outputs))
    known: set[object] = {size for name, each in inputs.items() if name not in pairs for size in each.shape or ()}
    uses = {}
    for name, output in pairs.items():
        past, present = inputs[name], outputs[output]
        if past.shape is None or present.dtype not in ("", past.dtype):
            raise OptionError(f'"{name}" and "{output}" cannot be state: that needs a declared shape, and one type')
        producers = list(_producers(graph, output))
        found = [(inner, node) for inner, node in producers if name in node.inputs]
        axes = [axis for _, node in found if (axis := _growing_axis(node, past)) is not None]
        is_static = any(node.op_type == "TensorScatter" for _, node in found)
        axis = axes[0] if axes else None if is_static else _empty_axis(past, present, known - {None})
        # All but Concat may write over old rows, which nothing else may then read.
        writers = (node for inner, node in found if node.op_type == "Concat" or _readers(inner, name) == [node])
        recurs = not axes and any(
            pairs.keys() & inner.sources_of(each) for inner, node in producers for each in node.outputs
        )
        uses[name] = StateUse(Carried(name, output, axis, bool(axes), recurs), frozenset(writers))
    return uses


def with_state(signature: Signature, state: Sequence[Carried], in_halves: bool) -> Signature:
    """Returns the signature of the plans. No caller sees a cache, so it may be stored `in_halves`."""
    carried = {each.input for each in state}
    halved = {name for each in state if in_halves and not each.recurs for name in (each.input, each.output)}

    def stored(port: Declared) -> Declared:
        dtype = "float16" if port.name in halved and port.dtype == "float32" else port.dtype
        return replace(port, dtype=dtype, optional=port.optional and port.name not in carried)

    inputs, outputs = (tuple(map(stored, side)) for side in (signature.inputs, signature.outputs))
    return Signature(inputs, outputs, signature.metadata, tuple(state))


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
