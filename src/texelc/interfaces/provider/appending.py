"""Makes GroupQueryAttention safe to run on a cache in place.

That op writes its new rows where its inputs say. Mostly that is just after the last row, but in a padded batch or a
buffer with room to spare it is over earlier ones, which a caller may still hold. Only the device knows which. So the
model is rewritten to append in any case, and gets an output that says whether that was right.
"""

from collections.abc import Collection
from typing import Any

import onnx
from onnx import TensorProto, helper

OP = "GroupQueryAttention"
ERROR = "texelc.distance_from_appending"
"""This output is all zeros if each op was to append anyway."""

_QUERY, _PAST_KEY, _LAST_ROWS, _TOTAL = 0, 3, 5, 6
_OLDEST_OPSET = 13


def can_force(model: onnx.ModelProto, names: Collection[str]) -> bool:
    """Tells whether the nodes of these names lie in the main graph, and the model's opset has the ops to add."""
    opset = max(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    return opset >= _OLDEST_OPSET and set(names) <= {node.name for node in model.graph.node}


def force(model: onnx.ModelProto, names: Collection[str]) -> None:
    """Makes the nodes of these names append, and adds the output `ERROR`."""
    graph, errors = model.graph, []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(op_type, inputs, [name := f"texelc.{len(graph.node)}"], name, **attributes))
        return name

    def extent(tensor: str, axis: int) -> str:
        return add("Cast", add("Gather", add("Shape", tensor), add("Constant", value_int=axis)), to=TensorProto.INT32)

    one = add("Cast", add("Constant", value_int=1), to=TensorProto.INT32)
    for node in [each for each in graph.node if each.name in names]:
        total = add("Add", extent(node.input[_PAST_KEY], 2), extent(node.input[_QUERY], 1))
        last = add("Sub", total, one)
        errors += [add("Abs", add("Sub", node.input[n], wanted)) for n, wanted in ((_LAST_ROWS, last), (_TOTAL, total))]
        batch = add("Shape", node.input[_LAST_ROWS])
        node.input[_LAST_ROWS], node.input[_TOTAL] = add("Expand", last, batch), total
    graph.node.append(helper.make_node("Max", errors, [ERROR]))
    graph.output.append(helper.make_tensor_value_info(ERROR, TensorProto.INT32, None))
