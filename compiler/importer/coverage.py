"""Finds the lowering of a node, and reports all nodes that have none."""

import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Mapping

from texelc.compiler.importer import ops
from texelc.compiler.importer.lowering.registry import LOWERINGS, Lowering
from texelc.compiler.importer.reading import schemas
from texelc.compiler.importer.reading.nodes import Node
from texelc.compiler.importer.reading.source import Source
from texelc.runtime.common.errors import UnsupportedError

Extras = Mapping[tuple[str, str], Lowering]
"""Lowerings for one compilation, by domain and op type. They come before all others."""

_DATA_DEPENDENT = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_NAMES_SHOWN = 5

for _family in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_family.name)


def _is_outdated(node: Node) -> bool:
    """Whether the op changed between the node's opset and the oldest that is supported."""
    if node.domain or node.opset >= schemas.OLDEST_OPSET:
        return False
    oldest = schemas.find("", node.op_type, schemas.OLDEST_OPSET)
    return oldest is not None and oldest.version > node.opset


def standard_lowering(node: Node) -> Lowering | None:
    if node.domain or node.schema is None or _is_outdated(node):
        return None
    versions = LOWERINGS.get(node.op_type, {})
    return versions.get(max((since for since in versions if since <= node.opset), default=0))


def _describe(node: Node) -> str:
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    if _is_outdated(node):
        return f"{name} of opset {node.opset} (convert the model to opset {schemas.OLDEST_OPSET} or later)"
    if name in _DATA_DEPENDENT:
        return f"{name} (the shape of its result depends on computed data)"
    return name if node.schema or node.domain else f"{name} (not an op of opset {node.opset})"


def check_supported(source: Source, extras: Extras) -> None:
    missing = defaultdict(list)
    for node in source.nodes:
        defined = (node.domain, node.op_type) in extras or source.function_of(node) or standard_lowering(node)
        if not defined and not (node.schema and node.schema.has_body and not _is_outdated(node)):
            missing[_describe(node)].append(f'"{node.name}"')
    lines = []
    for description, names in sorted(missing.items()):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"\n  {description}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    if lines:
        raise UnsupportedError(f"the model uses unsupported ops:{''.join(lines)}")
