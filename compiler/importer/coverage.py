"""Finds the lowering of a node, and reports at once everything that a model needs and texelc lacks."""

import functools
import importlib
import inspect
import itertools
import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from texelc.compiler.importer import ops
from texelc.compiler.importer.lowering.registry import LOWERINGS, Lowering
from texelc.compiler.importer.reading import schemas
from texelc.compiler.importer.reading.files import dtype_name
from texelc.compiler.importer.reading.nodes import Node, blaming
from texelc.compiler.importer.reading.source import Source
from texelc.dialects.types import DTYPES
from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.runtime.format.layouts import NARROW_TYPES

Extras = Mapping[tuple[str, str], Lowering]
"""Lowerings for one compilation, by domain and op type. They come before all others."""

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
    return name if node.schema or node.domain else f"{name} (not an op of opset {node.opset})"


@functools.lru_cache(maxsize=1024)
def keywords_of(lowering: Lowering) -> frozenset[str]:
    """Returns the names of a lowering's parameters, with "**" if it takes any attribute."""
    parameters = inspect.signature(lowering).parameters.values()
    return frozenset("**" if each.kind == each.VAR_KEYWORD else each.name for each in parameters)


def _unsupported_attributes(node: Node, lowering: Lowering) -> Iterator[str]:
    if "**" not in (keywords := keywords_of(lowering)):
        yield from (f"the attribute {name} is not supported" for name in sorted(node.attributes.keys() - keywords))
    if _full_name(node) == "Cast" and isinstance(code := node.attributes.get("to"), int):
        with blaming(node.op_type, node.name):
            if dtype_name(code) not in (*DTYPES, *NARROW_TYPES):
                yield f"the element type {dtype_name(code)} is not supported"


def check_supported(source: Source, extras: Extras) -> None:
    """Raises one error that lists every op, attribute and type that can be seen to be lacking without any shapes."""
    missing = defaultdict(list)
    for node in source.nodes:
        defined = (node.domain, node.op_type) in extras or source.function_of(node) or built_in_lowering(node)
        if not defined and not (node.schema and node.schema.has_body and not _is_outdated(node)):
            missing[_describe(node)].append(f'"{node.name}"')
    for node in source.graph.nodes:  # What a subgraph asks of an op matters only if its branch is taken.
        is_replaced = (node.domain, node.op_type) in extras or source.function_of(node)
        if not is_replaced and (lowering := built_in_lowering(node)):
            for reason in _unsupported_attributes(node, lowering):
                missing[f"{_full_name(node)} ({reason})"].append(f'"{node.name}"')
    lines = []
    for description, names in sorted(missing.items()):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"\n  {description}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    if lines or source.unsupported_ports:
        kinds = " and ".join(kind for kind, found in (("ops", lines), ("types", source.unsupported_ports)) if found)
        lines += [f"\n  {sentence}" for sentence in source.unsupported_ports]
        raise UnsupportedError(f"the model uses unsupported {kinds}:{''.join(lines)}")
