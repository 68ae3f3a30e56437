"""Finds the lowering of a node, and reports all nodes that have none."""

import importlib
import inspect
import itertools
import pkgutil
from collections import defaultdict
from collections.abc import Mapping, Sequence

from texelc.compiler.importer import ops
from texelc.compiler.importer.lowering.registry import LOWERINGS, Lowering
from texelc.compiler.importer.reading import schemas
from texelc.compiler.importer.reading.nodes import Node
from texelc.compiler.importer.reading.source import Source
from texelc.runtime.common.errors import ModelError, UnsupportedError

Extras = Mapping[tuple[str, str], Lowering]
"""Lowerings for one compilation, by domain and op type. They come before all others."""

_DATA_DEPENDENT = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_UNOFFICIAL = {"LayerNormalization", "SimplifiedLayerNormalization"}
"""onnxruntime's tools write these into the standard domain at any opset."""
_NAMES_SHOWN = 5

for _family in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_family.name)


def _is_outdated(node: Node) -> bool:
    """Tells whether the op changed between the node's opset and the oldest that is supported."""
    if node.domain or node.opset >= schemas.OLDEST_OPSET:
        return False
    oldest = schemas.find("", node.op_type, schemas.OLDEST_OPSET)
    return oldest is not None and oldest.version > node.opset


def _full_name(node: Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def built_in_lowering(node: Node) -> Lowering | None:
    """Returns texelc's own lowering of the node's op at the node's opset, if there is one."""
    if not (node.schema or node.domain or node.op_type in _UNOFFICIAL) or _is_outdated(node):
        return None
    versions = LOWERINGS.get(_full_name(node), {})
    return versions.get(max((since for since in versions if since <= node.opset), default=0))


def check_signature(lowering: Lowering, operands: Sequence[object], attributes: Mapping[str, object]) -> None:
    """Raises if a node that has no schema lacks something that its lowering needs, or has inputs that it does not."""
    parameters = inspect.signature(lowering).parameters.values()
    inputs = [each for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    for parameter, operand in zip(inputs, itertools.chain(operands, itertools.repeat(None)), strict=False):
        if operand is None and parameter.default is parameter.empty and "None" not in str(parameter.annotation):
            raise ModelError(f"the input {parameter.name} is missing")
    for each in parameters:
        if each.kind == each.KEYWORD_ONLY and each.default is each.empty and each.name not in (*attributes, "site"):
            raise ModelError(f"the attribute {each.name} is missing")
    if len(operands) > len(inputs) and all(each.kind != each.VAR_POSITIONAL for each in parameters):
        raise UnsupportedError(f"has {len(operands)} inputs, and only the first {len(inputs)} are supported")


def _describe(node: Node) -> str:
    name = _full_name(node)
    if _is_outdated(node):
        return f"{name} of opset {node.opset} (convert the model to opset {schemas.OLDEST_OPSET} or later)"
    if name in _DATA_DEPENDENT:
        return f"{name} (the shape of its result depends on computed data)"
    return name if node.schema or node.domain else f"{name} (not an op of opset {node.opset})"


def check_supported(source: Source, extras: Extras) -> None:
    missing = defaultdict(list)
    for node in source.nodes:
        defined = (node.domain, node.op_type) in extras or source.function_of(node) or built_in_lowering(node)
        if not defined and not (node.schema and node.schema.has_body and not _is_outdated(node)):
            missing[_describe(node)].append(f'"{node.name}"')
    lines = []
    for description, names in sorted(missing.items()):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"\n  {description}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    if lines:
        raise UnsupportedError(f"the model uses unsupported ops:{''.join(lines)}")
